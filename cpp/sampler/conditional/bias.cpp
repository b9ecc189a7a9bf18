#include "sampler/conditional/bias.hpp"

namespace cutstan {
namespace {

using Traces = Eigen::ArrayXXd;  // (coordinates and the log density) x records

// Fills `trace`, and adds to `stuck_fraction` the intervals of each length without a move.
void record_trace(InnerChain& chain, int stride, Rng& rng, Traces& trace, Vector& stuck_fraction) {
  const Index record_count = trace.cols();
  Index stuck_length = 0;
  for (Index t = 0; t < record_count; ++t) {
    bool has_moved = t == 0;
    for (int i = 0; t > 0 && i < stride; ++i) has_moved |= chain.step(rng).has_moved;
    stuck_length = has_moved ? 0 : stuck_length + 1;
    for (Index lag = 1; lag <= stuck_length; ++lag)
      stuck_fraction[lag] += 0.5 / static_cast<double>(record_count - lag);
    trace.col(t) << chain.point().q, chain.point().lp;
  }
}

void add_final_state(const InnerChain& chain, const Traces& trace, Index column, PairedChainSums& sums) {
  sums.final_points.col(column) = chain.point().q;
  sums.final_gradients.col(column) = chain.point().gradient;
  const Index tail_length = trace.cols() / 2;
  for (Index t = trace.cols() - tail_length; t < trace.cols(); ++t) {
    for (Index i = 0; i < sums.moments.rows(); ++i) {
      const double x =
          std::clamp((trace(i, t) - chain.center()[i]) / chain.scale()[i], -kMaxStandardScore, kMaxStandardScore);
      sums.moments.row(i) +=
          Eigen::RowVector4d(x, x * x, x * x * x, x * x * x * x) / static_cast<double>(2 * tail_length);
    }
  }
}

// Centering and scaling treat both chains alike, so D(t) is symmetric about zero if they have the same distribution.
Traces standardize_differences(const Traces& first, const Traces& second) {
  const Index rows = first.rows(), d = rows - 1, tail_length = first.cols() - first.cols() / 3;
  Traces result(2 * d + 1, first.cols());
  for (Index i = 0; i < rows; ++i) {
    const auto a = first.row(i), b = second.row(i);
    const double mean = (a.tail(tail_length).mean() + b.tail(tail_length).mean()) / 2;
    const double variance =
        ((a.tail(tail_length) - mean).square().mean() + (b.tail(tail_length) - mean).square().mean()) / 2;
    const double inverse_sd = variance > 0 && std::isfinite(variance) ? 1 / std::sqrt(variance) : 0;
    for (Index t = 0; t < first.cols(); ++t) {
      const double x = std::clamp((a[t] - mean) * inverse_sd, -kMaxPairedScore, kMaxPairedScore),
                   y = std::clamp((b[t] - mean) * inverse_sd, -kMaxPairedScore, kMaxPairedScore);
      result(i < d ? i : 2 * d, t) = x - y;
      if (i < d) result(d + i, t) = (std::abs(x) - std::abs(y)) / 0.6;  // the sd of |x| for a normal x
    }
  }
  return result;
}

}  // namespace

PairedChainSums run_paired_chains(Density& density, const Matrix& inputs, const ChainConfig& config, int burn_in,
                                  int record_count, int stride, std::uint64_t key, Index first) {
  const Index d = density.size(), features = 2 * d + 1;
  PairedChainSums sums;
  sums.difference = sums.difference_squares = sums.autocovariance = sums.autocovariance_squares =
      Matrix::Zero(features, record_count);
  sums.stuck_fraction = Vector::Zero(record_count);
  sums.moments = Matrix::Zero(d, 4);
  sums.final_points = sums.final_gradients = Matrix::Zero(d, 2 * inputs.cols());
  sums.lp_increases = sums.lp_deficits = Vector::Zero(inputs.cols());
  InnerChain chain(density, config);
  Traces primary_trace(d + 1, record_count), reference_trace(d + 1, record_count);
  Eigen::ArrayXd product(features);
  for (Index draw = 0; draw < inputs.cols(); ++draw) {
    Rng rng(key, first + draw);
    density.bind(inputs, draw);
    const long count_before = density.evaluation_count();
    chain.initialize(inputs, draw, false, rng);
    const long count_initialized = density.evaluation_count();
    record_trace(chain, stride, rng, primary_trace, sums.stuck_fraction);
    sums.initialization_cost += count_initialized - count_before;
    sums.transition_cost += density.evaluation_count() - count_initialized;
    add_final_state(chain, primary_trace, 2 * draw, sums);
    sums.lp_deficits[draw] = chain.get_lp_deficit(primary_trace(d, 0));

    chain.initialize(inputs, draw, true, rng);
    for (int i = 0; i < burn_in && !chain.is_adapted(); ++i)
      i < kNutsBurnIn ? chain.step(config.nuts_kernel, rng) : chain.step(rng);
    const bool starts_in_tail = (first + draw) % 2 && chain.initialize_in_tail(rng);
    record_trace(chain, stride, rng, reference_trace, sums.stuck_fraction);
    add_final_state(chain, reference_trace, 2 * draw + 1, sums);
    if (starts_in_tail) {  // later initial points are drawn from these, and must not be biased to the tail
      sums.final_points.col(2 * draw + 1) = sums.final_points.col(2 * draw);
      sums.final_gradients.col(2 * draw + 1) = sums.final_gradients.col(2 * draw);
    }
    sums.lp_increases[draw] =
        std::max(primary_trace.row(d).maxCoeff() - primary_trace(d, 0),
                 (primary_trace.row(d) - reference_trace.row(d)).tail(record_count / 2).abs().maxCoeff());

    const Traces difference = standardize_differences(primary_trace, reference_trace);
    sums.difference.array() += difference;
    sums.difference_squares.array() += difference.square();
    for (Index lag = 0; lag < record_count; ++lag) {
      product.setZero();
      for (Index t = lag; t < record_count; ++t) product += difference.col(t) * difference.col(t - lag);
      product /= static_cast<double>(record_count - lag);
      sums.autocovariance.col(lag).array() += product;
      sums.autocovariance_squares.col(lag).array() += product.square();
    }
  }
  return sums;
}

}  // namespace cutstan
