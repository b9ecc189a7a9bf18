// Markov transitions that leave the density invariant: NUTS, and HMC of a fixed or jittered length.
#pragma once

#include <vector>

#include "sampler/kernels/integrator.hpp"
#include "sampler/kernels/scale_move.hpp"

namespace cutstan {

class KernelConfig {
 public:
  // `steps` is 0 for NUTS. Otherwise a trajectory has from steps - step_jitter to steps + step_jitter steps.
  explicit KernelConfig(double step_size = 1, int steps = 0, int step_jitter = 0, int max_depth = 10)
      : step_size(step_size),
        steps(steps),
        step_jitter(step_jitter),
        max_depth(max_depth),
        kick_(std::tan(step_size / 2)) {}

  LeapfrogStep draw_jittered_step(Rng& rng) const {
    const LeapfrogStep step(kick_ * rng.uniform(kMinStepJitter, kMaxStepJitter));
    return may_refine ? step : step.to_standard_leapfrog();
  }

  double step_size;
  int steps, step_jitter, max_depth;
  bool may_refine = true;              // false early in warm-up, for the standard leapfrog and no refinement
  double nuts_probability = 0;         // that an HMC transition is replaced by NUTS, which reaches far into heavy tails
  std::vector<ScaleMove> scale_moves;  // tried after each trajectory

 private:
  double kick_;
};

struct Transition {
  double accept = 0, energy = 0;
  int depth = 0, steps = 0;
  bool has_moved = false, is_divergent = false, hit_max_depth = false;
};

class Sampler {
 public:
  explicit Sampler(Density& density);

  // `point` must be valid, and whitened by `metric`.
  Transition transition(const KernelConfig& kernel, const Metric& metric, Point& point, Rng& rng);

  // The largest step size, of those a power of two from `initial_size`, with a small energy error from `point`.
  double find_step_size(double initial_size, const Metric& metric, const Point& point, Rng& rng);

 private:
  // Part of a trajectory: its velocities at both ends and summed, and one of its points drawn by weight.
  struct Subtree {
    explicit Subtree(Index size) : first(size), last(size), sum(size), proposal(size) {}
    Vector first, last, sum;
    Point proposal;
    double log_weight = 0, energy = 0;
  };

  void sample_momentum(const Point& point, Rng& rng);
  void run_hmc(const KernelConfig& kernel, Point& point, Rng& rng);
  void run_nuts(const KernelConfig& kernel, Point& point, Rng& rng);
  void apply_scale_moves(const KernelConfig& kernel, const Metric& metric, Point& point, Rng& rng);
  bool build_subtree(PhasePoint& end, LeapfrogStep step, int depth, Subtree& subtree, Rng& rng);
  static bool merge_subtrees(Subtree& subtree, Subtree& later);

  Density& density_;
  Integrator integrator_;
  PhasePoint front_, rear_;
  Subtree tree_, new_subtree_;
  std::vector<Subtree> subtrees_;  // scratch for each depth
  Transition result_;
  double start_energy_ = 0;
};

}  // namespace cutstan
