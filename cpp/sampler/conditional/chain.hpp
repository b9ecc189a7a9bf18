// The inner chain: one child draw as a pure function of its upstream draw, a ChainConfig and a random stream.
#pragma once

#include <span>

#include "sampler/adaptation/warmup.hpp"
#include "sampler/core/predictor.hpp"
#include "sampler/geometry/laplace.hpp"

namespace cutstan {

// What a chain computes for its upstream draw before its first transition. Mirrors the enum in inference/config.py.
enum class InitializationStrategy {
  kPilot,        // nothing: the predicted location and the pilot's metric
  kMode,         // the mode
  kLaplace,      // the mode, and the Hessian there
  kModeMixture,  // the mode reached from each of `mode_initial_points`, with its Hessian and mass
  kAdaptive,     // a metric and a step size, by a full warm-up
};

struct ChainConfig {
  InitializationStrategy initialization = InitializationStrategy::kPilot;
  Metric metric;
  Predictor predictor;
  Predictor precision;     // of the negative Hessian at the mode, whitened by the metric; may be empty
  Matrix pilot_residuals;  // pilot draws less their predicted locations; if empty, initial points are Gaussian
  Matrix pilot_gradients;  // their gradients
  Matrix mode_initial_points;
  KernelConfig kernel;
  KernelConfig nuts_kernel;  // for the transitions that use NUTS whatever `kernel` is
  AdaptationConfig adaptation;
  Inits inits;
  int length = 1;
  std::vector<Index> heavy_tailed_indices;
  bool has_tail_mass = false;  // a dozen sds or more from the mode
  // A chain that exceeds either is an outlier among those of the bias estimate, and restarts with adaptation.
  double max_lp_increase = kInfinity, max_lp_deficit = kInfinity;
};

class InnerChain {
 public:
  InnerChain(Density& density, const ChainConfig& config);

  // The density must be bound to this draw. An overdispersed initial point is for bias estimates.
  void initialize(const Matrix& inputs, Index draw, bool is_overdispersed, Rng& rng);
  // The two halves of `initialize`. The first is false if it reached no mode.
  bool find_center(const Matrix& inputs, Index draw);
  void draw_initial_point(bool is_overdispersed, Rng& rng);
  // For a parent, whose one chain continues from `q`.
  void resume(const Vector& q);
  Transition step(Rng& rng) { return step(is_adapted() ? adapted_kernel_ : config_.kernel, rng); }
  Transition step(const KernelConfig& kernel, Rng& rng);

  // Moves the chain to a funnel's small scales or a distant tail, if the configuration has one. Leaving such a region
  // is as slow as entering it, so a bias estimate can observe the rate.
  bool initialize_in_tail(Rng& rng);

  // Runs a full warm-up from the current point.
  void restart_with_adaptation(Rng& rng);

  const Point& point() const { return point_; }
  const Vector& center() const { return center_; }
  const Metric& metric() const { return *metric_; }
  double mode_lp() const { return mode_lp_; }
  // How far both the initial and the current log density are below the center's. It is large on a plateau.
  double get_lp_deficit(double lp_start) const { return std::max(0.0, mode_lp_ - std::max(lp_start, point_.lp)); }
  const Vector& scale() const { return modes_.size() > 1 ? config_.metric.scale() : metric_->scale(); }
  bool was_retried() const { return was_retried_; }
  bool is_adapted() const { return metric_ == &adapted_metric_; }

 private:
  bool find_mode(const Matrix& inputs, Index draw);
  void find_modes();
  void set_mode(std::size_t mode);
  bool try_initial_point(double dispersion, Rng& rng);
  void match_gradient(const Vector& expected_gradient);
  void adapt(const Metric* initial_guess, Rng& rng);
  std::size_t draw_mode_index(Rng& rng) const;
  std::size_t find_nearest_mode(const Vector& q) const;
  bool apply_mode_jump(Rng& rng);
  void apply_radial_move(bool all, Rng& rng);
  double propose_radial_scaling(std::span<const Index> coordinates, double log_factor);

  Density& density_;
  const ChainConfig& config_;
  Sampler sampler_;
  Laplace laplace_;
  KernelConfig adapted_kernel_;
  Metric local_metric_, adapted_metric_;
  const Metric* metric_;
  Point point_, proposal_;
  Vector center_, noise_, scratch_;
  Matrix precision_;
  std::vector<Mode> modes_;
  std::vector<double> mode_weights_;  // how often each mode is proposed
  std::size_t mode_index_ = 0;
  double mode_lp_ = 0;  // at the mode, or at the predicted location; minus infinity with neither
  bool was_retried_ = false;
};

}  // namespace cutstan
