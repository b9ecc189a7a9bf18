#include "sampler/diagnostics/convergence.hpp"

#include <algorithm>
#include <bit>
#include <unsupported/Eigen/FFT>
#include <vector>

#include "sampler/diagnostics/ranks.hpp"

namespace cutstan {
namespace {

// Half chains, centered in place.
class SplitChains {
 public:
  SplitChains(Vector& values, Index count) : x_(values.data(), values.size() / count, count), n_(x_.rows()) {
    const Eigen::RowVectorXd means = x_.colwise().mean();
    for (Index chain = 0; chain < count; ++chain) x_.col(chain).array() -= means[chain];
    const double variance = autocovariance(0);
    within_ = variance * n_ / (n_ - 1);
    pooled_ = variance + (means.array() - means.mean()).square().sum() / static_cast<double>(count - 1);
  }

  double compute_r_hat() const { return std::sqrt(pooled_ / within_); }

  // Geyer's initial monotone sequence.
  double compute_ess() {
    const auto total = static_cast<double>(x_.size());
    if (!(pooled_ > 0)) return total;
    const auto correlation = [&](Index lag) { return 1 - (within_ - autocovariance(lag)) / pooled_; };
    double even = 1, pair = even + correlation(1), min_pair = kInfinity, sum = 0;
    for (Index lag = 2; lag < x_.rows() - 2 && pair > 0; lag += 2) {
      sum += min_pair = std::min(min_pair, pair);
      even = correlation(lag);
      pair = even + correlation(lag + 1);
    }
    return total / std::max(2 * sum - 1 + (even > 0 || pair >= 0 ? even : 0), 1 / std::log10(total));
  }

 private:
  double autocovariance(Index lag) {
    if (lag < 200) {  // cheaper than an FFT for chains that mix
      double sum = 0;
      for (const auto& chain : x_.colwise()) sum += chain.head(x_.rows() - lag).dot(chain.tail(x_.rows() - lag));
      return sum / static_cast<double>(x_.size());
    }
    if (all_lags_.empty()) compute_all_lags();
    return all_lags_[lag] / static_cast<double>(x_.size());
  }

  void compute_all_lags() {
    Eigen::FFT<double> fft;
    std::vector<double> padded(std::bit_ceil(static_cast<std::size_t>(2 * x_.rows())));
    std::vector<std::complex<double>> spectrum, power(padded.size());
    for (const auto& chain : x_.colwise()) {
      std::copy(chain.begin(), chain.end(), padded.begin());
      fft.fwd(spectrum, padded);
      for (std::size_t k = 0; k < power.size(); ++k) power[k] += std::norm(spectrum[k]);
    }
    fft.inv(all_lags_, power);
  }

  Eigen::Map<Matrix> x_;
  double n_, within_ = 0, pooled_ = 0;
  std::vector<double> all_lags_;
};

}  // namespace

RowMajorMatrix compute_convergence(const Eigen::Ref<const RowMajorMatrix>& values,
                                   const Eigen::Ref<const Orders>& orders, Index half_chain_count) {
  RowMajorMatrix result = RowMajorMatrix::Constant(values.rows(), 4, std::nan(""));
  const Index count = values.cols();
  if (count < 2 * half_chain_count) return result;
  RankNormalizer normalizer(count);
  Vector x(count), sorted(count), scores(count);
  for (Index row = 0; row < values.rows(); ++row) {
    x = values.row(row);
    if (!x.allFinite() || x.minCoeff() == x.maxCoeff()) continue;
    const Order order = orders.row(row);
    for (Index i = 0; i < count; ++i) sorted[i] = x[order[i]];
    normalizer.normalize(sorted, order, scores);
    SplitChains bulk(scores, half_chain_count);
    const double r_hat = bulk.compute_r_hat(), ess_bulk = bulk.compute_ess();
    normalizer.normalize_folded(sorted, order, scores);
    const double r_hat_folded = SplitChains(scores, half_chain_count).compute_r_hat();
    double ess_tail = kInfinity;
    for (const double level : {0.05, 0.95}) {
      scores = (x.array() <= sorted[static_cast<Index>(level * static_cast<double>(count - 1))]).cast<double>();
      ess_tail = std::min(ess_tail, SplitChains(scores, half_chain_count).compute_ess());
    }
    result.row(row) << std::fmax(r_hat, r_hat_folded), ess_bulk, ess_tail,
        SplitChains(x, half_chain_count).compute_ess();
  }
  return result;
}

}  // namespace cutstan
