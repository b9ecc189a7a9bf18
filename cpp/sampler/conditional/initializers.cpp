// The InitializationStrategy implementations of InnerChain.

#include <numeric>

#include "sampler/conditional/chain.hpp"

namespace cutstan {

void InnerChain::initialize(const Matrix& inputs, Index draw, bool is_overdispersed, Rng& rng) {
  find_center(inputs, draw);
  draw_initial_point(is_overdispersed, rng);
}

bool InnerChain::find_center(const Matrix& inputs, Index draw) {
  metric_ = &config_.metric;
  mode_lp_ = -kInfinity;
  modes_.clear();
  config_.predictor.predict(inputs, draw, center_);
  if (config_.initialization == InitializationStrategy::kMode ||
      config_.initialization == InitializationStrategy::kLaplace)
    return find_mode(inputs, draw);
  if (config_.initialization == InitializationStrategy::kModeMixture) find_modes();
  if (config_.initialization == InitializationStrategy::kPilot) mode_lp_ = density_.log_density(center_);
  return !modes_.empty();
}

void InnerChain::draw_initial_point(bool is_overdispersed, Rng& rng) {
  if (!modes_.empty()) set_mode(is_overdispersed ? rng.uniform_index(std::ssize(modes_)) : draw_mode_index(rng));

  const double dispersion =
      is_overdispersed ? 1 + std::min(1.0, 2 / std::sqrt(static_cast<double>(center_.size()))) : 1;
  int attempts = 0;
  while (attempts < kMaxInitializationAttempts && !try_initial_point(dispersion, rng)) ++attempts;
  was_retried_ = attempts > 0;
  if (!point_.is_valid()) {  // the pilot's draws are invalid here
    modes_.clear();
    density_.find_initial_point(config_.inits, rng, point_);
    return adapt(nullptr, rng);
  }
  if (is_overdispersed && modes_.empty() &&
      config_.mode_initial_points.cols() > 1) {  // tests whether this configuration can leave any mode
    proposal_.q = config_.mode_initial_points.col(rng.uniform_index(config_.mode_initial_points.cols()));
    if (density_.evaluate(proposal_) &&
        laplace_.maximize(*metric_, proposal_, kModeEvaluations, kModeTolerance, noise_))
      std::swap(point_, proposal_);
  }
  if (modes_.size() > 1) set_mode(find_nearest_mode(point_.q));
  metric_->whiten(point_);
  if (config_.initialization == InitializationStrategy::kAdaptive) adapt(metric_, rng);
}

bool InnerChain::find_mode(const Matrix& inputs, Index draw) {
  point_.q = center_;
  if (!density_.evaluate(point_)) return false;
  const double tolerance = 1 + std::sqrt(static_cast<double>(center_.size()));  // one Newton step covers the rest
  if (config_.initialization == InitializationStrategy::kMode && config_.precision.mean.size()) {
    config_.precision.predict(inputs, draw, scratch_);
    precision_ = scratch_.reshaped(center_.size(), center_.size());
    if (local_metric_.refine(config_.metric, precision_)) metric_ = &local_metric_;
  }
  bool has_converged = laplace_.maximize(*metric_, point_, kCenterEvaluations, tolerance, center_);
  // The Hessian shows whether the shared metric misjudged the distance to the mode; if so, continue from there.
  for (int round = 0; round < kMaxHessianRounds && config_.initialization == InitializationStrategy::kLaplace;
       ++round) {
    const bool is_concave = laplace_.fit_local_metric(config_.metric, point_, kHessianStep, local_metric_);
    if (is_concave) metric_ = &local_metric_;
    if (is_concave && point_.whitened_gradient.squaredNorm() < 2 * tolerance) {
      local_metric_.move(point_.q, 1, point_.whitened_gradient, center_);
      has_converged = true;
      break;
    }
    has_converged =
        laplace_.maximize(*metric_, point_, kCenterRetryEvaluations, is_concave ? kModeTolerance : 1e-10, center_);
  }
  mode_lp_ = point_.lp + point_.gradient.dot(center_ - point_.q) / 2;
  return has_converged;
}

void InnerChain::find_modes() {
  for (const auto& initial_point : config_.mode_initial_points.colwise())
    laplace_.add_mode(config_.metric, initial_point, kModeEvaluations, modes_);
  if (modes_.empty()) return;
  const auto best = std::ranges::max_element(modes_, {}, &Mode::log_evidence);
  double total = 0;
  mode_weights_.clear();
  for (const Mode& mode : modes_)
    total += mode_weights_.emplace_back(std::exp(mode.log_evidence - best->log_evidence) + kMinModeWeight);
  for (double& weight : mode_weights_) weight /= total;
  center_ = best->q;
}

bool InnerChain::try_initial_point(double dispersion, Rng& rng) {
  if (config_.pilot_residuals.size()) {
    const Index pilot_index = rng.uniform_index(config_.pilot_residuals.cols());
    point_.q = center_ + dispersion * config_.pilot_residuals.col(pilot_index);
    if (density_.evaluate(point_)) match_gradient(scratch_ = dispersion * config_.pilot_gradients.col(pilot_index));
    return point_.is_valid();
  }
  rng.fill_normal(noise_);
  // Where the density falls far faster than Laplace's approximation, a chain would take long to return.
  const double min_lp = mode_lp_ - kInitialLpSlack - kInitialLpSlope * dispersion * dispersion * noise_.squaredNorm();
  for (int halvings = 0; halvings < kMaxInitialHalvings; ++halvings, dispersion /= 2) {
    metric_->move(modes_.empty() ? center_ : modes_[mode_index_].q, dispersion, noise_, point_.q);
    if (!density_.evaluate(point_) || point_.lp > min_lp) return point_.is_valid();
  }
  point_.lp = -kInfinity;  // the center itself is wrong, as after a Newton step under a nearly singular Hessian
  return false;
}

// Newton steps towards the point whose gradient is the pilot draw's. They correct a predicted location that is wrong by
// many sds. A tighter tolerance would bias a hierarchy's scale downwards.
void InnerChain::match_gradient(const Vector& expected_gradient) {
  const auto get_squared_error = [&](Point& point) {
    noise_ = point.gradient - expected_gradient;
    metric_->whiten(noise_, point.whitened_gradient);
    return point.whitened_gradient.squaredNorm();
  };
  double error = get_squared_error(point_), step = 1;
  const double tolerance =
      kGradientMatchTolerance + kGradientMatchSlope * static_cast<double>(expected_gradient.size());
  for (int i = 0; i < kMaxGradientMatchSteps && error > tolerance && step > 0.1; ++i) {
    metric_->move(point_.q, step, point_.whitened_gradient, proposal_.q);
    // The gradient is small on a plateau too, such as a saturated logit's, so a step must also go uphill.
    const double proposal_error =
        density_.evaluate(proposal_) && proposal_.lp > point_.lp ? get_squared_error(proposal_) : kInfinity;
    if (proposal_error < error) std::swap(point_, proposal_);
    if (!(proposal_error < error / 2)) step /= 2;
    error = std::min(error, proposal_error);
  }
}

void InnerChain::adapt(const Metric* initial_guess, Rng& rng) {
  if (!initial_guess) laplace_.approach_typical_set(point_);
  WarmupResult warmup = warm_up(sampler_, point_, config_.adaptation, initial_guess, rng);
  adapted_metric_ = std::move(warmup.metric);
  metric_ = &adapted_metric_;
  center_ = warmup.draws.rowwise().mean();
  adapted_kernel_ = KernelConfig(warmup.step_size, 0, 0, config_.adaptation.max_depth);
  adapted_kernel_.scale_moves = config_.nuts_kernel.scale_moves;
}

bool InnerChain::initialize_in_tail(Rng& rng) {
  std::vector<const ScaleMove*> funnels;
  for (const ScaleMove& scale_move : config_.nuts_kernel.scale_moves) {
    if (scale_move.is_confirmed_funnel) funnels.push_back(&scale_move);
  }
  bool has_proposal = false;
  if (!funnels.empty()) {
    const ScaleMove& funnel = *funnels[rng.uniform_index(std::ssize(funnels))];
    funnel.move(density_, point_, -rng.uniform(1, 3), proposal_);
    has_proposal = proposal_.is_valid();
  }
  std::vector<Index> all_indices(point_.q.size());
  std::iota(all_indices.begin(), all_indices.end(), 0);
  for (int i = 0; i < 3 && !has_proposal && config_.has_tail_mass; ++i) {  // the farthest first
    const auto indices = rng.uniform_index(2)
                             ? std::span(all_indices)
                             : std::span(all_indices).subspan(rng.uniform_index(std::ssize(all_indices)), 1);
    has_proposal = propose_radial_scaling(indices, kTailLogFactorStep * (3 - i + rng.uniform())) > kMinTailLogRatio;
  }
  if (!has_proposal) return false;
  std::swap(point_, proposal_);
  if (modes_.size() > 1) set_mode(find_nearest_mode(point_.q));
  metric_->whiten(point_);
  return true;
}

void InnerChain::restart_with_adaptation(Rng& rng) {
  modes_.clear();
  adapt(nullptr, rng);
}

}  // namespace cutstan
