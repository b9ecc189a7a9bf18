// Modes and Hessians, for Laplace's approximation.
#pragma once

#include <vector>

#include "sampler/core/metric.hpp"

namespace cutstan {

struct Mode {
  Vector q;
  Metric metric;
  Matrix inverse;           // of the metric
  double log_volume = 0;    // of the metric
  double log_evidence = 0;  // Laplace's estimate of the mass, up to a constant

  double squared_distance(const Vector& other) const { return (inverse * (other - q)).squaredNorm(); }
};

class Laplace {
 public:
  explicit Laplace(Density& density);

  // L-BFGS from the valid `point`, preconditioned by `metric`. True once the Newton decrement is below `tolerance`.
  // `next_point` is where the next step would lead, or the point itself on failure.
  bool maximize(const Metric& metric, Point& point, int max_evaluations, double tolerance, Vector& next_point);

  // Moves a distant point near the typical set, stopping well short of the mode.
  void approach_typical_set(Point& point);

  // The negative Hessian at `point` in the whitened coordinates of `base_metric`, by finite differences of `step`.
  bool compute_precision(const Metric& base_metric, Point& point, double step, Matrix& result);

  // Makes `local_metric` whiten the density at `point`, and whitens the point. False if it is not concave there.
  bool fit_local_metric(const Metric& base_metric, Point& point, double step, Metric& local_metric);

  // Laplace's estimate of the mass around the valid `point`, from the Hessian's diagonal, up to a constant. No axis
  // counts as wider than `max_sd`, and those where that is zero are left out.
  double estimate_log_mass(const Point& point, const Vector& max_sd);

  // Adds the mode reached from `initial_point`, unless `modes` has it. Returns its index in `modes`, or -1 if none.
  int add_mode(const Metric& base_metric, const Vector& initial_point, int max_evaluations, std::vector<Mode>& modes);

 private:
  void compute_direction(const Vector& whitened_gradient, int count, double scale);

  Density& density_;
  Point trial_;
  Vector direction_;
  Matrix steps_, gradient_changes_, precision_;
  double curvatures_[kLbfgsHistory] = {};
};

}  // namespace cutstan
