#include "sampler/adaptation/funnel_detection.hpp"

#include <algorithm>
#include <optional>

#include "sampler/core/decompositions.hpp"

namespace cutstan {
namespace {

// At a funnel's small scales the group's gradients grow as the inverse square of the scale.
std::optional<Funnel> detect_gradient_growth(Density& density, const Vector& center, const Vector& sd,
                                             Index scale_index, double direction) {
  Point near_point(center.size()), far_point(center.size());
  near_point.q = far_point.q = center;
  near_point.q[scale_index] += direction * kFunnelProbeStep;
  far_point.q[scale_index] += direction * 2 * kFunnelProbeStep;
  if (!density.evaluate(near_point) ||
      (near_point.gradient.cwiseProduct(sd).array().abs() > kMinFunnelGradient).count() < 3)
    return std::nullopt;
  if (!density.evaluate(far_point)) return std::nullopt;
  const Eigen::ArrayXd exponents =
      (far_point.gradient.array() / near_point.gradient.array()).abs().log() / (2 * kFunnelProbeStep);
  std::vector<Index> group_indices;
  for (Index i = 0; i < exponents.size(); ++i) {
    if (i != scale_index && exponents[i] > kMinFunnelExponent && exponents[i] < kMaxFunnelExponent)
      group_indices.push_back(i);
  }
  if (group_indices.size() < 2) return std::nullopt;
  Vector sorted = exponents(as_index_array(group_indices));
  std::sort(sorted.begin(), sorted.end());
  return Funnel{scale_index, -direction * std::round(2 * sorted[sorted.size() / 2]) / 2, 0, group_indices, {}, {}, {}};
}

// The slice of the density where the group's scale is exp(-depth) of that at the edge of the bulk.
struct FunnelSlice {
  FunnelSlice(Density& density, const Funnel& funnel, Vector point, const Vector& sd, double depth)
      : depth(depth), scale(sd), maximum(0) {
    const double log_scale_decrease = 2 * sd[funnel.scale_index] * std::abs(funnel.exponent) + depth;
    point[funnel.scale_index] -= log_scale_decrease / funnel.exponent;
    // Under a heavy-tailed prior, coordinates that start far from the mean subspace would stay there.
    if (funnel.basis.size()) Funnel(funnel).scale_residuals(point.data(), std::exp(-log_scale_decrease));
    scale(as_index_array(funnel.group_indices)) *= std::exp(-depth);
    scale[funnel.scale_index] = 0;
    maximum = maximize_in_subspace(density, point, scale);
  }

  // The negative Hessian at the maximum, in the units of `scale`.
  std::optional<Matrix> compute_precision(Density& density) {
    Matrix result;
    if (!maximum.is_valid() || !Laplace(density).compute_precision(Metric(scale), maximum, kHessianStep, result))
      return std::nullopt;
    return result;
  }

  // Laplace's estimate, up to a constant. Maximization in a curved funnel may stop early, so the curvature may have any
  // sign, and no direction is taken to be much wider than in the bulk.
  double estimate_slice_log_mass(Density& density) {
    if (density.size() > kMaxHessianDimension)
      return Laplace(density).estimate_log_mass(maximum, scale * 3 * std::exp(depth));
    const std::optional<Matrix> curvature = compute_precision(density);
    if (!curvature) return std::nan("");
    const Vector units = (scale.array() > 0).select(scale, std::exp(-depth));
    const Vector curvatures = eigenvalues(*curvature).cwiseAbs().cwiseMax(0.1 * std::exp(-2 * depth));
    return maximum.lp + units.array().log().sum() - curvatures.array().log().sum() / 2;
  }

  double depth;
  Vector scale;
  Point maximum;
};

// A centered funnel's density rises as its scale falls. At a boundary, or in a non-centered funnel, it falls.
bool has_small_scale_mass(Density& density, const Funnel& funnel, const Vector& center, const Vector& sd) {
  FunnelSlice edge(density, funnel, center, sd, 0), inner(density, funnel, center, sd, 2);
  if (!(inner.maximum.lp > edge.maximum.lp - kNegligibleFunnelLogMass)) return false;
  if (!(FunnelSlice(density, funnel, center, sd, 3).maximum.lp > inner.maximum.lp)) return false;
  return !(inner.estimate_slice_log_mass(density) < edge.estimate_slice_log_mass(density) - kNegligibleFunnelLogMass);
}

// The mean subspace is spanned by the directions whose curvature stays bounded as the scale falls.
std::optional<ScaleMove> fit_mean_subspace(Density& density, Funnel funnel, const Vector& center, const Vector& sd) {
  if (density.size() > kMaxHessianDimension) return std::nullopt;
  FunnelSlice slice(density, funnel, center, sd, kSubspaceProbeDepth);
  const auto precision = slice.compute_precision(density);
  if (!precision || !precision->allFinite()) return std::nullopt;
  const Vector curvatures = precision->diagonal();
  const double min_curvature = kMinGroupCurvature * curvatures(as_index_array(funnel.group_indices)).maxCoeff();
  if (!(min_curvature > 0)) return std::nullopt;
  std::erase_if(funnel.group_indices, [&](Index index) { return curvatures[index] < min_curvature; });
  const auto constrained = as_index_array(funnel.group_indices);
  const Vector units = curvatures(constrained).cwiseSqrt().cwiseInverse(),
               scale = units.cwiseProduct(slice.scale(constrained));
  const Matrix null_basis =
      null_space(units.asDiagonal() * (*precision)(constrained, constrained) * units.asDiagonal(), kSubspaceEigenvalue);
  funnel.basis = scale.asDiagonal() * null_basis;
  funnel.dual_basis = scale.cwiseInverse().asDiagonal() * null_basis;
  Vector small_scale_sd = Vector::Zero(sd.size());
  small_scale_sd(as_index_array(funnel.group_indices)) = scale;
  const Vector point = maximize_in_subspace(density, slice.maximum.q, small_scale_sd, 1e-5).q;
  funnel.origin = point(as_index_array(funnel.group_indices));
  return ScaleMove{funnel, point, small_scale_sd, true};
}

ScaleMove make_move_about_mean(Funnel funnel) {
  funnel.origin = Vector::Zero(std::ssize(funnel.group_indices));
  funnel.basis = Vector::Ones(funnel.origin.size());
  funnel.dual_basis = funnel.basis / static_cast<double>(funnel.origin.size());
  return {funnel, {}, {}, true};
}

// About the true subspace the group's gradients grow as the inverse of the scale, and otherwise as the inverse square.
bool is_subspace_valid(Density& density, const Matrix& inputs, const Matrix& centers, const ScaleMove& scale_move) {
  Point center(centers.rows()), scaled(centers.rows());
  const auto get_scaled_gradient_norm = [&](double depth) {
    scale_move.move(density, center, -depth, scaled);
    return scaled.is_valid()
               ? scaled.gradient(as_index_array(scale_move.funnel.group_indices)).norm() * std::exp(-depth)
               : std::nan("");
  };
  for (Index draw = 0; draw < centers.cols(); ++draw) {
    density.bind(inputs, draw);
    center.q = centers.col(draw);
    if (!(std::abs(std::log(get_scaled_gradient_norm(kSubspaceProbeDepth) / get_scaled_gradient_norm(3))) <
          kSubspaceLogTolerance))
      return false;
  }
  return true;
}

}  // namespace

std::vector<ScaleMove> detect_funnels(Density& density, const Matrix& inputs, const Matrix& centers, const Vector& sd,
                                      const std::vector<Index>& scale_indices,
                                      const std::vector<ScaleMove>& candidates) {
  std::vector<Funnel> funnels;
  density.bind(inputs, 0);
  for (const Index scale_index : scale_indices) {
    for (const double direction : {-1, 1}) {
      if (auto funnel = detect_gradient_growth(density, centers.col(0), sd, scale_index, direction))
        funnels.push_back(std::move(*funnel));
    }
  }
  std::vector<ScaleMove> scale_moves;
  const auto add_if_significant = [&](const Funnel& funnel) {
    for (Index draw = 0; draw < centers.cols() && scale_moves.size() < kMaxFunnelCount; ++draw) {
      density.bind(inputs, draw);
      if (!has_small_scale_mass(density, funnel, centers.col(draw), sd)) continue;
      const auto scale_move = fit_mean_subspace(density, funnel, centers.col(draw), sd);
      const bool is_valid_subspace = scale_move && is_subspace_valid(density, inputs, centers, ScaleMove(*scale_move));
      return scale_moves.push_back(is_valid_subspace ? *scale_move : make_move_about_mean(funnel));
    }
  };
  for (const Funnel& funnel : funnels) add_if_significant(funnel);
  for (const ScaleMove& candidate : candidates) {
    if (scale_moves.empty() && !std::ranges::count(funnels, candidate.funnel.scale_index, &Funnel::scale_index))
      add_if_significant(candidate.funnel);
  }
  return scale_moves;
}

}  // namespace cutstan
