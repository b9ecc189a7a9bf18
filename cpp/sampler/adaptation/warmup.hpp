// Warm-up: learning a metric and a step size.
#pragma once

#include "sampler/kernels/sampler.hpp"

namespace cutstan {

struct AdaptationConfig {
  int iterations = 300, max_depth = 10;
  double target_accept = 0.8;
  std::string metric = "auto";
  bool may_end_early = false;  // once the metric whitens held-out draws
};

struct WarmupResult {
  Metric metric;
  double step_size = 1;
  Matrix draws, gradients;  // from the second half
  double mean_lp = 0;
  int iterations = 0;
};

// Moves the valid `point` into the typical set. `initial_guess` is the initial metric, and may be null.
WarmupResult warm_up(Sampler& sampler, Point& point, const AdaptationConfig& adaptation, const Metric* initial_guess,
                     Rng& rng);

struct StepSizeCalibration {
  double step_size = 0, steps = 0;  // of NUTS; the mean number per transition
  Matrix last;
};

// One step size for `metric` over the upstream draws `inputs`, each with its own valid initial point.
StepSizeCalibration calibrate_step_size(Density& density, const Matrix& inputs, const Matrix& initial_points,
                                        const Metric& metric, const AdaptationConfig& adaptation, Rng& rng);

}  // namespace cutstan
