#include "sampler/geometry/transform_fit.hpp"

#include <Eigen/Cholesky>
#include <algorithm>
#include <numeric>
#include <optional>

#include "sampler/core/metric.hpp"

namespace cutstan {
namespace {

using Series = Eigen::ArrayXd;  // an entry for each draw

class ConditionalGroups {
 public:
  explicit ConditionalGroups(const std::vector<Index>& lengths) : lengths_(lengths) {}

  Series centered(Series values) const {
    Index first = 0;
    for (const Index length : lengths_) {
      values.segment(first, length) -= values.segment(first, length).mean();
      first += length;
    }
    return values;
  }

  Matrix center_rows(Matrix values) const {
    Index first = 0;
    for (const Index length : lengths_) {
      auto group = values.middleCols(first, length);
      group.colwise() -= Vector(group.rowwise().mean());
      first += length;
    }
    return values;
  }

 private:
  const std::vector<Index>& lengths_;
};

double variance(const Series& values) { return (values - values.mean()).square().mean(); }

// Draws in the current coordinates, with their deviation from the best-fitting Gaussian.
struct DrawSet {
  DrawSet(Matrix all_points, Matrix all_gradients, const ConditionalGroups& groups)
      : points(std::move(all_points)), gradients(std::move(all_gradients)) {
    const Matrix centered = groups.center_rows(points), centered_gradients = groups.center_rows(gradients);
    const Metric metric = Metric::fit("auto", centered, centered_gradients);
    fisher_divergence = metric.fisher_divergence(centered, centered_gradients);
    gaussian_scores = metric.solve_transposed(metric.solve(centered));
    residuals = (centered_gradients + gaussian_scores).rowwise().norm().cwiseProduct(centered.rowwise().norm());
  }

  DrawSet apply_inverse(const Layer& layer, const ConditionalGroups& groups) const {
    Matrix inner = points, inner_gradients = gradients;
    Transform({}, {layer}).invert(inner, inner_gradients);
    return {std::move(inner), std::move(inner_gradients), groups};
  }

  Matrix points, gradients;
  Matrix gaussian_scores;  // the Gaussian's gradients, negated
  Vector residuals;        // how much of each coordinate's gradient the Gaussian leaves unexplained
  double fisher_divergence;
};

// One coordinate's draws and gradients.
struct Marginal {
  Series x, gradient;
};

// Newton steps on the likelihood of a Gaussian, each with the skew transform that gains most. Stein's identity makes
// the gradients a control variate, which removes nearly all the noise for a mild skew. `other_scores` is the part of
// the Gaussian's score from the other coordinates, and `precision_ratio` the factor by which they raise the precision.
double fit_skew_transforms(Index index, Marginal& marginal, const Series& other_scores, double precision_ratio,
                           double min_gain, const ConditionalGroups& groups, std::vector<SkewTransform>& skews) {
  constexpr std::pair<double, double> kSkewShapes[] = {{0, 3}, {-1.3, 1}, {1.3, 1}};  // knot and width, in sds
  const auto n = static_cast<double>(marginal.x.size());
  double total = 0;
  for (int round = 0; round < kMaxSkewTransforms; ++round) {
    const double mean = marginal.x.mean(), sd = std::sqrt(variance(marginal.x));
    const Series centered = groups.centered(marginal.x);
    const double within_variance = centered.square().mean();
    const Series gaussian_score = centered / within_variance + other_scores;
    SkewTransform best{};
    double best_gain = min_gain;
    for (const auto& [knot, width] : kSkewShapes) {
      const Series distance = marginal.x - (mean + knot * sd),
                   radius = (distance.square() + std::pow(width * sd, 2)).sqrt();
      Series displacement = groups.centered(radius);  // less what a change of location and scale would do
      const double linear = (displacement * centered).mean() / within_variance;
      displacement -= linear * centered;
      const Series displacement_derivative = distance / radius - linear,
                   raw_scores = displacement * gaussian_score - displacement_derivative,
                   control = displacement * marginal.gradient + displacement_derivative;
      const double weight =
          std::clamp(-((raw_scores - raw_scores.mean()) * control).mean() / variance(control), 0.0, 1.0);
      const Series scores = raw_scores + weight * control;
      const double score = scores.mean(),
                   information = precision_ratio * displacement.square().mean() / within_variance +
                                 displacement_derivative.square().mean();
      const double gain = score * score / information / 2;
      if (!(gain > best_gain && score * score * n > kSkewSignificance * kAutocorrelationTime * variance(scores)))
        continue;
      const double step = score / information,
                   tilt = std::clamp(step / std::max(1 - step * linear, 0.5), -kMaxSkewTilt, kMaxSkewTilt);
      best = {index, mean + knot * sd, width * sd, tilt, 0, 1};
      best_gain = gain;
    }
    if (best.tilt == 0) break;
    best.gain /= best(mean).derivative;  // so that the coordinate keeps its location and scale
    best.offset = mean - best(mean).outer;
    for (Index k = 0; k < marginal.x.size(); ++k) {
      const SkewTransform::Value value = best(marginal.x[k] = best.inverse(marginal.x[k]));
      marginal.gradient[k] = marginal.gradient[k] * value.derivative + value.log_derivative_gradient;
    }
    skews.push_back(best);
    total += best_gain;
  }
  return total;
}

// Gauss-Newton steps on one coordinate's Fisher divergence from a Gaussian. Adds the reduction to `gain`, and returns
// nothing if it is not significant.
std::optional<Coupling::Target> fit_coupling_target(Index index, const Marginal& marginal, const Matrix& terms,
                                                    const ConditionalGroups& groups, double& gain) {
  constexpr int kTerms = Coupling::kTerms, kParameterCount = 2 * kTerms + 1;
  const auto n = static_cast<double>(marginal.x.size());
  Coupling::Target target{index, marginal.x.mean(), Coupling::Terms::Zero(), Coupling::Terms::Zero()};
  std::optional<Coupling::Target> best;
  Eigen::Matrix<double, Eigen::Dynamic, kParameterCount> jacobian(marginal.x.size(), kParameterCount);
  Series scale = Series::Ones(marginal.x.size());
  double min_divergence = 0;
  for (int round = 0;; ++round) {
    const Series inner = (marginal.x - target.origin - (terms * target.shift).array()) / scale;
    const Series centered = groups.centered(inner), gradient = marginal.gradient * scale;
    const double sd = std::pow(centered.square().mean() / gradient.square().mean(), 0.25);
    const Vector residual = gradient * sd + centered / sd;
    const double fisher_divergence = residual.squaredNorm() / n;
    if (round > 0) {
      const double noise_level =
          best ? 0 : min_divergence * 3 * kParameterCount * kAutocorrelationTime / n + kMinCouplingGain;
      if (!(fisher_divergence < min_divergence - noise_level)) return best;
      best = target;
      gain += min_divergence - fisher_divergence;
      if (round == 3 || (round == 2 && fisher_divergence > 0.9 * min_divergence)) return best;
    }
    min_divergence = fisher_divergence;
    for (int k = 0; k < kTerms; ++k) {
      const auto term = terms.col(k).array();
      jacobian.col(k) = -groups.centered(term / scale);
      jacobian.col(kTerms + k) = term * gradient * sd - groups.centered(term * inner) / sd;
    }
    jacobian.col(kParameterCount - 1) = gradient * sd - centered / sd;
    Eigen::Matrix<double, kParameterCount, kParameterCount> normal_matrix = jacobian.transpose().lazyProduct(jacobian);
    normal_matrix.diagonal().array() += kCouplingRidge * n;
    const Eigen::Matrix<double, kParameterCount, 1> step = -normal_matrix.llt().solve(jacobian.transpose() * residual);
    target.shift += sd * step.head<kTerms>();
    target.log_scale += step.segment<kTerms>(kTerms);
    scale = (terms * target.log_scale).array().exp();
  }
}

// Removes the conditioner's skew, so that its terms spread evenly over its draws, and couples the others to it.
Layer fit_layer(Index conditioner_index, const DrawSet& draws, const ConditionalGroups& groups) {
  Layer layer;
  Marginal marginal{draws.points.row(conditioner_index), draws.gradients.row(conditioner_index)};
  fit_skew_transforms(conditioner_index, marginal, Series::Zero(marginal.x.size()), 1, kMinConditionerSkewGain, groups,
                      layer.skews);
  Coupling& coupling = layer.coupling = {conditioner_index, marginal.x.mean(), std::sqrt(variance(marginal.x)), {}};
  Matrix terms(marginal.x.size(), Coupling::kTerms);
  for (Index k = 0; k < terms.rows(); ++k) terms.row(k) = coupling.terms(marginal.x[k]).first;
  double gain = 0;
  for (Index index = 0; index < draws.points.rows(); ++index) {
    if (index == conditioner_index) continue;
    if (const auto target =
            fit_coupling_target(index, {draws.points.row(index), draws.gradients.row(index)}, terms, groups, gain)) {
      coupling.targets.push_back(*target);
    }
  }
  if (gain < kMinDivergenceReduction * draws.fisher_divergence) coupling.targets.clear();
  return layer;
}

}  // namespace

std::vector<Layer> fit_layers(const Matrix& points, const Matrix& gradients, const std::vector<Index>& lengths) {
  const ConditionalGroups groups(lengths);
  const Index d = points.rows();
  DrawSet draws(points, gradients, groups);
  std::vector<Layer> layers;
  std::vector<Index> untried(d);
  std::iota(untried.begin(), untried.end(), 0);
  if (!(draws.fisher_divergence > kMinTransformDivergence) || !draws.residuals.allFinite()) return {};
  for (int failure_count = 0;
       failure_count < kMaxFailedCouplings && std::ssize(layers) < kMaxCouplings && d > 1 && !untried.empty();) {
    const auto conditioner_index =
        std::ranges::max_element(untried, {}, [&](Index index) { return draws.residuals[index]; });
    const Layer layer = fit_layer(*conditioner_index, draws, groups);
    untried.erase(conditioner_index);
    std::optional<DrawSet> inner;
    if (!layer.coupling.targets.empty()) inner = draws.apply_inverse(layer, groups);
    if (inner && inner->fisher_divergence < (1 - kMinDivergenceReduction) * draws.fisher_divergence) {
      layers.push_back(layer);
      draws = std::move(*inner);
    } else {
      ++failure_count;
    }
  }

  Layer skew_layer;
  double gain = 0;
  const double min_gain =
      1e-5 * static_cast<double>(std::max<Index>(d, 30));  // slight skews cost little in many dimensions
  for (Index index = 0; index < d; ++index) {
    Marginal marginal{draws.points.row(index), draws.gradients.row(index)};
    const Series centered = groups.centered(marginal.x), gaussian_score = draws.gaussian_scores.row(index);
    const double within_variance = centered.square().mean();
    const Series other_scores = gaussian_score - centered * ((gaussian_score * centered).mean() / within_variance);
    gain += fit_skew_transforms(index, marginal, other_scores, 1 + other_scores.square().mean() * within_variance,
                                min_gain, groups, skew_layer.skews);
  }
  if (gain > kMinSkewLayerGain) layers.push_back(std::move(skew_layer));
  return layers;
}

}  // namespace cutstan
