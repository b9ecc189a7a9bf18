// Exact draws from a Gaussian conditional.
#pragma once

#include <optional>

#include "sampler/geometry/laplace.hpp"

namespace cutstan {

// Independent draws from a Gaussian conditional, each checked against the program's own log density.
class GaussianSampler {
 public:
  // The covariance is the metric's, or with `is_hessian_per_draw` is computed for each upstream draw.
  GaussianSampler(Density& density, Metric metric, const Vector& origin, bool is_hessian_per_draw);

  // Finds the mean for the upstream draw that the density is bound to.
  bool find_mean();
  // False if the density at the draw is not the Gaussian's. A `dispersion` above 1 tests the tails.
  bool draw(Rng& rng, double dispersion, Vector& q);
  bool matches_density_at(const Vector& q);
  // Tests the density at a point distant enough to detect another mode.
  bool probe(Rng& rng, Vector& q) { return draw(rng, std::pow(kMaxGaussianProbeSds, std::pow(rng.uniform(), 1.5)), q); }

 private:
  const Metric& metric() const { return is_hessian_per_draw_ ? local_metric_ : base_metric_; }
  bool matches_density_at(const Vector& q, double squared_distance);

  Density& density_;
  Laplace laplace_;
  Metric base_metric_, local_metric_;
  bool is_hessian_per_draw_;
  Point origin_;
  Vector noise_;
};

struct GaussianFit {
  Metric metric;
  Vector origin;
  bool is_hessian_per_draw;
};

std::optional<GaussianFit> fit_gaussian(Density& density, const Matrix& inputs, const Inits& inits, Rng& rng);

}  // namespace cutstan
