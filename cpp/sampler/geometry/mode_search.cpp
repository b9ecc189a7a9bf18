#include "sampler/geometry/mode_search.hpp"

namespace cutstan {
namespace {

// An initial point for the search for other modes: mirrored, near zero, or far from the known mode.
Vector draw_overdispersed_point(const Metric& metric, const Vector& known_mode, long attempt, Rng& rng) {
  Vector point = known_mode;
  if (attempt % 4 == 0) {
    const bool mirrors_all = rng.uniform_index(2);
    for (double& value : point) value = mirrors_all || rng.uniform_index(2) ? -value : value;
  } else if (attempt % 4 == 1) {
    const double radius = rng.uniform_index(2) ? 2 : 2 * std::pow(10.0, rng.uniform(0, 1.5));
    for (double& value : point) value = rng.uniform(-radius, radius);
  } else if (attempt % 8 == 6) {  // along one coordinate, or all alike
    const double distance = std::pow(10.0, rng.uniform(0.5, 2)) * (rng.uniform_index(2) ? 1 : -1);
    const Index coordinate = rng.uniform_index(2 * known_mode.size());
    for (Index i = 0; i < known_mode.size(); ++i)
      point[i] += (i == coordinate || coordinate >= known_mode.size()) * distance * metric.scale()[i];
  } else {
    const double distance = std::pow(10.0, rng.uniform(0.5, attempt % 8 == 7 ? 3 : 1.5));
    metric.move(known_mode, distance, draw_normal_vector(known_mode.size(), rng), point);
  }
  return point;
}

const Mode& get_best_mode(const std::vector<Mode>& modes) {
  return *std::ranges::max_element(modes, {}, &Mode::log_evidence);
}

// `inverses` has the inverse metric at each upstream draw's best mode. If `is_pooled`, their mean sets the result's.
void summarize_hessians(const std::vector<std::pair<Index, Matrix>>& inverses, bool is_pooled,
                        ModeSearchResult& result) {
  const Index d = result.metric.size();
  if (is_pooled) {
    Matrix total = Matrix::Zero(d, d);
    for (const auto& entry : inverses) {
      const Matrix root = result.metric.whiten(entry.second.transpose());
      total += root * root.transpose() / static_cast<double>(inverses.size());
    }
    result.metric.refine(Metric(result.metric), total);
  }
  result.precisions.setZero(d <= kMaxPredictedHessianDimension ? d * d : 0, result.best_modes.cols());
  for (const auto& [draw, inverse] : inverses) {
    const Matrix root = result.metric.whiten(inverse.transpose());
    result.min_precision = std::min(result.min_precision, root.rowwise().squaredNorm().minCoeff());
    if (d <= kMaxPredictedHessianDimension) result.precisions.col(draw) = Matrix(root * root.transpose()).reshaped();
  }
}

}  // namespace

Matrix maximize_from_random_points(Density& density, const Metric& metric, const Vector& known_mode, int count,
                                   Rng& rng) {
  Matrix optima = Matrix::Constant(density.size() + 2, count, -kInfinity);
  Laplace laplace(density);
  Point point(density.size());
  Vector next_point(density.size());

  for (int attempt = 0; attempt < count; ++attempt) {
    point.q = draw_overdispersed_point(metric, known_mode, attempt % 4 ? 1 : rng.uniform_index(8), rng);
    if (!density.evaluate(point)) continue;
    // The known mode's metric may be quite wrong for another, or lead back to the known one.
    laplace.approach_typical_set(point);
    const bool has_converged =
        laplace.maximize(Metric::from_gradient(point), point, kModeEvaluations, kModeSearchTolerance, next_point) ||
        laplace.maximize(metric, point, kModeEvaluations, 1e-3, next_point);
    optima.col(attempt) << point.q, point.lp, has_converged;
  }
  return optima;
}

ModeSearchResult search_modes(Density& density, const Matrix& inputs, const Inits& inits,
                              const std::optional<Metric>& metric, const Matrix& known_modes, int random_start_count,
                              std::uint64_t key, Index first) {
  const Index d = density.size();
  ModeSearchResult result{
      metric.value_or(Metric(Vector::Ones(d))), Matrix(d, 0), Matrix::Constant(d, inputs.cols(), std::nan("")), {}};
  if (d > kMaxHessianDimension) return result;
  Laplace laplace(density);
  std::vector<Mode> modes;
  std::vector<Vector> mode_initial_points(known_modes.colwise().begin(), known_modes.colwise().end());
  Point point(d);
  if (!metric && !mode_initial_points.empty()) {
    density.bind(inputs, 0);
    if (laplace.add_mode(result.metric, mode_initial_points[0], kFirstModeEvaluations, modes) >= 0)
      result.metric = modes[0].metric;
  }
  for (Index attempt = 0; attempt < kFirstModeAttempts && mode_initial_points.empty(); ++attempt) {
    Rng rng(~key, attempt);
    density.bind(inputs, attempt % inputs.cols());
    density.find_initial_point(inits, rng, point);
    if (laplace.add_mode(result.metric, point.q, kFirstModeEvaluations, modes) < 0) continue;
    mode_initial_points.push_back(modes[0].q);
    result.metric = modes[0].metric;
  }
  if (mode_initial_points.empty()) return result;

  const Metric base_metric = result.metric;
  const Index known_count = std::ssize(mode_initial_points);
  std::vector<bool> is_significant(known_count);
  std::vector<std::pair<Index, Matrix>> inverses;
  for (Index draw = 0; draw < inputs.cols(); ++draw) {
    Rng rng(key, first + draw);
    density.bind(inputs, draw);
    modes.clear();
    std::vector<int> mode_indices;
    for (const Vector& initial_point : mode_initial_points)
      mode_indices.push_back(laplace.add_mode(base_metric, initial_point, kModeEvaluations, modes));
    for (long attempt = random_start_count * (first + draw); attempt < random_start_count * (first + draw + 1);
         ++attempt) {
      const auto previous_count = std::ssize(modes);
      point.q = draw_overdispersed_point(base_metric, previous_count ? get_best_mode(modes).q : mode_initial_points[0],
                                         attempt, rng);
      const bool ignores_metric =
          attempt % 4 == 1;  // without the known mode's metric, which may be quite wrong for another
      if (ignores_metric && density.evaluate(point)) laplace.approach_typical_set(point);
      const int mode_index = laplace.add_mode(base_metric, point.q, kRandomStartEvaluations, modes);
      if (mode_index < previous_count ||
          modes[mode_index].log_evidence < get_best_mode(modes).log_evidence - kNegligibleModeLogMass)
        continue;
      if (++result.new_mode_count >= kMaxModeCount) {
        result.has_all_modes = false;
        continue;
      }
      mode_initial_points.push_back(modes[mode_index].q);
      is_significant.push_back(true);
      mode_indices.push_back(mode_index);
    }
    if (modes.empty()) continue;
    const Mode& best = get_best_mode(modes);
    result.is_multimodal |= modes.size() > 1;
    for (std::size_t k = 0; k < mode_indices.size(); ++k) {
      const bool is_duplicate =
          std::find(mode_indices.begin(), mode_indices.begin() + k, mode_indices[k]) != mode_indices.begin() + k;
      if (mode_indices[k] < 0 || is_duplicate) continue;
      if (modes[mode_indices[k]].log_evidence > best.log_evidence - kNegligibleModeLogMass) is_significant[k] = true;
    }
    result.best_modes.col(draw) = best.q;
    inverses.emplace_back(draw, best.inverse);
  }
  for (std::size_t k = 0; k < mode_initial_points.size(); ++k) {
    if (!is_significant[k]) continue;
    result.mode_initial_points.conservativeResize(d, result.mode_initial_points.cols() + 1);
    result.mode_initial_points.rightCols(1) = mode_initial_points[k];
  }
  summarize_hessians(inverses, !metric, result);
  return result;
}

}  // namespace cutstan
