#include "sampler/diagnostics/ranks.hpp"

#include <numbers>
#include <numeric>

namespace cutstan {
namespace {

// The normal score of a zero-based rank, by Halley's method, whose error is about its last change cubed.
double normal_score(double rank, Index count, double initial_guess) {
  const double above = 1 - (rank + 0.625) / (static_cast<double>(count) + 0.25);
  double z = initial_guess;
  for (double change = 1; std::abs(change) > 1e-4;) {
    const double density = std::exp(-z * z / 2) * std::numbers::inv_sqrtpi / std::numbers::sqrt2;
    const double newton = (std::erfc(z / std::numbers::sqrt2) / 2 - above) / density;
    z += change = newton / (1 - z * newton / 2);
  }
  return z;
}

}  // namespace

RankNormalizer::RankNormalizer(Index count) : rank_scores_(count), distances_(count), distance_order_(count) {
  double z = 0;
  for (Index rank = count / 2; rank < count; ++rank) {
    rank_scores_[rank] = z = normal_score(static_cast<double>(rank), count, z);
    rank_scores_[count - 1 - rank] = -z;
  }
}

void RankNormalizer::normalize(const Vector& sorted, const Order& order, Vector& scores) const {
  const Index count = sorted.size();
  for (Index first = 0, end = 0; first < count; first = end) {
    for (end = first + 1; end < count && sorted[end] == sorted[first];) ++end;
    const Index middle = (first + end - 1) / 2;  // ties share their mean rank
    double score = rank_scores_[middle];
    if ((end - first) % 2 == 0) score = normal_score(static_cast<double>(middle) + 0.5, count, score);
    for (Index i = first; i < end; ++i) scores[order[i]] = score;
  }
}

// Merging outwards from the middle sorts the distances.
void RankNormalizer::normalize_folded(const Vector& sorted, const Order& order, Vector& scores) {
  const Index count = sorted.size();
  const double median = std::midpoint(sorted[count / 2 - 1], sorted[count / 2]);  // their sum may overflow
  for (Index below = count / 2 - 1, above = count / 2, k = 0; k < count; ++k) {
    // A distance may overflow too, so the indices decide whether a side is exhausted.
    const bool is_below = above == count || (below >= 0 && median - sorted[below] < sorted[above] - median);
    const Index next = is_below ? below : above;
    distance_order_[k] = order[next];
    distances_[k] = std::abs(sorted[next] - median);
    below -= is_below;
    above += !is_below;
  }
  normalize(distances_, distance_order_, scores);
}

}  // namespace cutstan
