// Rank normalization, for R-hat and the effective sample size.
#pragma once

#include "sampler/core/linear_algebra.hpp"

namespace cutstan {

using Order = Eigen::Matrix<Index, Eigen::Dynamic, 1>;  // the indices that sort a series

// Serves any number of finite series of one even length. `sorted[k]` is element `order[k]` of the series.
class RankNormalizer {
 public:
  explicit RankNormalizer(Index count);

  // Writes the normal scores of the ranks, in the order of the series.
  void normalize(const Vector& sorted, const Order& order, Vector& scores) const;
  // The same for the distances from the median.
  void normalize_folded(const Vector& sorted, const Order& order, Vector& scores);

 private:
  Vector rank_scores_, distances_;
  Order distance_order_;
};

}  // namespace cutstan
