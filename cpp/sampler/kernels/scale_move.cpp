#include "sampler/kernels/scale_move.hpp"

namespace cutstan {

Point maximize_in_subspace(Density& density, const Vector& initial_point, const Vector& scale, double tolerance) {
  Point point(density.size());
  Vector mode(density.size());
  point.q = initial_point;
  if (density.evaluate(point)) Laplace(density).maximize(Metric(scale), point, kSubspaceEvaluations, tolerance, mode);
  return point;
}

double ScaleMove::move(Density& density, const Point& from, double log_factor, Point& to) const {
  if (origin_bind_count != density.bind_count()) {
    if (small_scale_point.size())
      funnel.origin =
          maximize_in_subspace(density, small_scale_point, small_scale_sd).q(as_index_array(funnel.group_indices));
    origin_bind_count = density.bind_count();
  }
  to.q = from.q;
  to.q[funnel.scale_index] += log_factor / funnel.exponent;
  funnel.scale_residuals(to.q.data(), std::exp(log_factor));
  return density.evaluate(to) ? std::min(1.0, std::exp(to.lp - from.lp + funnel.rank() * log_factor)) : 0;
}

double ScaleMove::propose(Density& density, const Point& from, Point& to, Rng& rng) const {
  const double width = kScaleMoveWidths[rng.uniform_index(std::ssize(kScaleMoveWidths))];
  return move(density, from, width * rng.normal(), to);
}

double estimate_jump_distance(Density& density, const Matrix& inputs, const Matrix& points, const ScaleMove& scale_move,
                              Rng& rng) {
  Point from(density.size()), to(density.size());
  double sum = 0;
  for (Index k = 0; k < points.cols(); ++k) {
    density.bind(inputs, k);
    from.q = points.col(k);
    if (!density.evaluate(from)) continue;
    for (int i = 0; i < kJumpDistanceProposals; ++i) {
      const double accept_probability = scale_move.propose(density, from, to, rng);
      sum +=
          accept_probability * std::pow(to.q[scale_move.funnel.scale_index] - from.q[scale_move.funnel.scale_index], 2);
    }
  }
  return sum / kJumpDistanceProposals / static_cast<double>(points.cols());
}

}  // namespace cutstan
