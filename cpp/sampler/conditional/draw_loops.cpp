#include "sampler/conditional/draw_loops.hpp"

namespace cutstan {
namespace {

constexpr Index kStatisticCount = 7;

struct ChainOutcome {
  bool has_moved = false, is_divergent = false;
};

ChainOutcome advance_chain(InnerChain& chain, int length, Point& midpoint, TransitionCounts& counts, Rng& rng) {
  ChainOutcome outcome;
  for (int step_count = 0; step_count < length; ++step_count) {
    if (step_count == length / 2) {
      midpoint.q = chain.point().q;
      midpoint.lp = chain.point().lp;
    }
    const Transition transition = chain.step(rng);
    outcome.has_moved |= transition.has_moved;
    outcome.is_divergent |= transition.is_divergent;
    counts.max_treedepth_count += transition.hit_max_depth;
    counts.accept += transition.accept;
  }
  return outcome;
}

// Adds each feature's change from `before` to the chain's point, clipped so that one outlier cannot dominate.
void add_drift(const InnerChain& chain, const Point& before, DrawBlock& block) {
  const Index d = before.q.size();
  const auto add = [&](Index feature, double change) {
    block.drift[feature] += change;
    block.drift_squares[feature] += change * change;
  };
  for (Index i = 0; i < d; ++i) {
    const double inverse_scale = 1 / chain.scale()[i];
    const double from =
        std::clamp((before.q[i] - chain.center()[i]) * inverse_scale, -kMaxStandardScore, kMaxStandardScore);
    const double to =
        std::clamp((chain.point().q[i] - chain.center()[i]) * inverse_scale, -kMaxStandardScore, kMaxStandardScore);
    add(i, to - from);
    add(d + i, std::abs(to) - std::abs(from));
  }
  const double max_change = kMaxStandardScore + static_cast<double>(d);
  add(2 * d, std::clamp(chain.point().lp - before.lp, -max_change, max_change));
}

}  // namespace

ChainSegment run_chain(Density& density, const ChainConfig& config, const Vector& initial_point, std::uint64_t key,
                       Index first, Index count, int repeat) {
  ChainSegment segment{RowMajorMatrix(density.output_size() + kStatisticCount, count), {}, {}};
  InnerChain chain(density, config);
  chain.resume(initial_point);
  const Point& point = chain.point();
  Vector outputs(density.output_size());
  for (Index draw = 0; draw < count; draw += repeat) {
    const Index draw_index = (first + draw) / repeat;
    Rng rng(key, draw_index);
    Transition last;
    const KernelConfig* kernel = &config.kernel;
    bool is_divergent = false;
    for (int i = 0; i < config.length; ++i) {
      kernel = (draw_index * config.length + i) % kParentNutsInterval ? &config.kernel : &config.nuts_kernel;
      last = chain.step(*kernel, rng);
      is_divergent |= last.is_divergent;
      segment.counts.divergence_count += last.is_divergent;
      segment.counts.accept += last.accept;
      segment.counts.max_treedepth_count += last.hit_max_depth;
    }
    if (!density.write(point.q, rng, outputs))
      throw ProgramRejection(RejectionSite::kWrite, draw, density.get_failure_reason());
    segment.draws.col(draw).head(outputs.size()) = outputs;
    segment.draws.col(draw).tail<kStatisticCount>() << point.lp - density.log_jacobian(), last.accept,
        kernel->step_size, last.depth, last.steps, is_divergent, last.energy;
    for (Index row = draw + 1; row < std::min(draw + repeat, count); ++row)
      segment.draws.col(row) = segment.draws.col(draw);
  }
  segment.last = point.q;
  return segment;
}

DrawBlock draw_by_mcmc(Density& density, const Matrix& inputs, const ChainConfig& config, std::uint64_t key,
                       Index first) {
  DrawBlock block;
  block.draws.resize(density.output_size(), inputs.cols());
  block.drift = block.drift_squares = Vector::Zero(2 * density.size() + 1);
  InnerChain chain(density, config);
  Vector outputs(density.output_size());
  Point midpoint(density.size());
  for (Index draw = 0; draw < inputs.cols(); ++draw) {
    Rng rng(key, first + draw);
    density.bind(inputs, draw);
    for (int attempt = 0;; ++attempt) {
      chain.initialize(inputs, draw, false, rng);
      const double lp_start = chain.point().lp;
      ChainOutcome outcome = advance_chain(chain, config.length, midpoint, block.counts, rng);
      block.counts.stuck_count += !outcome.has_moved;
      // Outliers are rare, or validation fails. But a single one far in a tail would spoil an sd.
      const bool is_outlier = chain.point().lp - lp_start > config.max_lp_increase ||
                              chain.get_lp_deficit(lp_start) > config.max_lp_deficit ||
                              (!outcome.has_moved && !chain.step(config.nuts_kernel, rng).has_moved);
      if (is_outlier) {
        TransitionCounts discarded_counts;
        chain.restart_with_adaptation(rng);
        outcome = advance_chain(chain, std::max(config.length, kMinRestartLength), midpoint, discarded_counts, rng);
      }
      if (!density.write(chain.point().q, rng, outputs)) {
        if (attempt == kMaxWriteRetries) density.reject(RejectionSite::kWrite);
        continue;
      }
      add_drift(chain, midpoint, block);
      block.counts.divergence_count += outcome.is_divergent;
      block.counts.retried_count += attempt > 0 || is_outlier || chain.was_retried();
      break;
    }
    block.draws.col(draw) = outputs;
  }
  return block;
}

DrawBlock draw_gaussian(Density& density, const Matrix& inputs, const GaussianFit& fit, std::uint64_t key,
                        Index first) {
  DrawBlock block;
  block.draws.setZero(density.output_size(), inputs.cols());
  GaussianSampler gaussian(density, fit.metric, fit.origin, fit.is_hessian_per_draw);
  Vector q(density.size()), outputs(density.output_size());
  for (Index draw = 0; draw < inputs.cols(); ++draw) {
    Rng rng(key, first + draw);
    density.bind(inputs, draw);
    if (!gaussian.find_mean() || ((first + draw) % kGaussianProbeInterval == 0 && !gaussian.probe(rng, q)) ||
        !gaussian.draw(rng, 1, q) || !density.write(q, rng, outputs)) {
      block.first_failure = draw;
      block.failure_count = 1;
      break;
    }
    block.draws.col(draw) = outputs;
  }
  return block;
}

DrawBlock evaluate_program(Density& density, const Matrix& inputs, std::uint64_t key, Index first) {
  DrawBlock block;
  block.draws.resize(density.output_size(), inputs.cols());
  const Vector no_parameters = Vector::Zero(1);
  Vector outputs(density.output_size());
  for (Index draw = 0; draw < inputs.cols(); ++draw) {
    Rng rng(key, first + draw);
    if (!density.try_bind(inputs, draw) || !density.write(no_parameters, rng, outputs)) {
      outputs.setConstant(std::nan(""));
      if (block.failure_count++ == 0) block.first_failure = draw, block.reason = density.get_failure_reason();
    }
    block.draws.col(draw) = outputs;
  }
  return block;
}

std::vector<Index> find_dependent_outputs(Density& density, const Matrix& inputs, const Vector& q, Index coordinate) {
  constexpr Index kMaxOutputs = 1000;
  Vector perturbed = q, before(density.output_size()), after(density.output_size());
  perturbed[coordinate] += 1e-3 * (1 + std::abs(q[coordinate]));
  Rng rng(0, 0), same_rng = rng;
  std::vector<Index> outputs;
  if (!density.try_bind(inputs, 0) || !density.write(q, rng, before) || !density.write(perturbed, same_rng, after)) {
    return outputs;
  }
  for (Index i = 0; i < before.size() && std::ssize(outputs) < kMaxOutputs; ++i) {
    if (before[i] != after[i]) outputs.push_back(i);
  }
  return outputs;
}

}  // namespace cutstan
