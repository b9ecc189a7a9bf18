#include "sampler/conditional/gaussian.hpp"

namespace cutstan {
namespace {

bool is_gradient_linear(Density& density, const Point& middle, Rng& rng) {
  const Vector offset = draw_normal_vector(density.size(), rng);
  Point left = middle, right = middle;
  left.q -= offset;
  right.q += offset;
  if (!density.evaluate(left) || !density.evaluate(right)) return false;
  const Eigen::ArrayXd size = left.gradient.array().abs() + right.gradient.array().abs();
  return ((left.gradient + right.gradient - 2 * middle.gradient).array().abs() <=
          kLinearGradientTolerance * size + 1e-12)
      .all();
}

bool is_gaussian(Density& density, const Matrix& inputs, const GaussianFit& fit, Rng& rng) {
  GaussianSampler gaussian(density, fit.metric, fit.origin, fit.is_hessian_per_draw);
  Vector q(density.size());
  for (Index draw = 0; draw < inputs.cols(); ++draw) {
    density.bind(inputs, draw);
    if (!gaussian.find_mean()) return false;
    for (int i = 0; i < kGaussianFitProbes; ++i) {
      if (!gaussian.probe(rng, q)) return false;
    }
    if (draw < 2 &&
        !(gaussian.matches_density_at(-fit.origin) && gaussian.matches_density_at(draw_normal_vector(q.size(), rng))))
      return false;
  }
  return true;
}

}  // namespace

GaussianSampler::GaussianSampler(Density& density, Metric metric, const Vector& origin, bool is_hessian_per_draw)
    : density_(density),
      laplace_(density),
      base_metric_(std::move(metric)),
      is_hessian_per_draw_(is_hessian_per_draw),
      origin_(density.size()),
      noise_(density.size()) {
  origin_.q = origin;
}

bool GaussianSampler::find_mean() {
  if (!density_.evaluate(origin_)) return false;
  if (is_hessian_per_draw_) return laplace_.fit_local_metric(base_metric_, origin_, 1, local_metric_);
  base_metric_.whiten(origin_);
  return true;
}

bool GaussianSampler::draw(Rng& rng, double dispersion, Vector& q) {
  rng.fill_normal(noise_);
  const double squared_distance = dispersion * dispersion * noise_.squaredNorm();
  noise_ = origin_.whitened_gradient + dispersion * noise_;
  metric().move(origin_.q, 1, noise_, q);
  return matches_density_at(q, squared_distance);
}

bool GaussianSampler::matches_density_at(const Vector& q) {
  return matches_density_at(q, (metric().inverse() * (q - origin_.q) - origin_.whitened_gradient).squaredNorm());
}

bool GaussianSampler::matches_density_at(const Vector& q, double squared_distance) {
  const double mode_lp_gain = origin_.whitened_gradient.squaredNorm() / 2,
               expected = origin_.lp + mode_lp_gain - squared_distance / 2;
  const double rounding = std::min(1e-4, 1e-12 * (std::abs(origin_.lp) + mode_lp_gain));
  return std::abs(density_.log_density(q) - expected) <= kGaussianLpTolerance * (1 + squared_distance) + rounding;
}

std::optional<GaussianFit> fit_gaussian(Density& density, const Matrix& inputs, const Inits& inits, Rng& rng) {
  Point point(density.size());
  density.bind(inputs, 0);
  density.find_initial_point(inits, rng, point);
  if (density.size() > kMaxHessianDimension || !is_gradient_linear(density, point, rng)) return std::nullopt;
  Laplace laplace(density);
  GaussianFit fit{Metric(Vector::Ones(density.size())), {}, false};
  for (int pass = 0; pass < 2; ++pass) {  // the second, at the mean and on its scale, removes rounding error
    if (!laplace.fit_local_metric(Metric(fit.metric), point, 1, fit.metric)) return std::nullopt;
    fit.metric.move(point.q, 1, point.whitened_gradient, point.q);
    if (!density.evaluate(point)) return std::nullopt;
  }
  fit.origin = point.q;
  for (const bool is_hessian_per_draw : {false, true}) {
    fit.is_hessian_per_draw = is_hessian_per_draw;
    if (is_gaussian(density, inputs, fit, rng)) return fit;
  }
  return std::nullopt;
}

}  // namespace cutstan
