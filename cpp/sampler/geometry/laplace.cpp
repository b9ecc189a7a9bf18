#include "sampler/geometry/laplace.hpp"

namespace cutstan {

Laplace::Laplace(Density& density)
    : density_(density),
      trial_(density.size()),
      direction_(density.size()),
      steps_(density.size(), kLbfgsHistory),
      gradient_changes_(density.size(), kLbfgsHistory) {}

// Nocedal's two-loop recursion over the latest of `count` pairs.
void Laplace::compute_direction(const Vector& whitened_gradient, int count, double scale) {
  double weights[kLbfgsHistory];
  const int oldest = std::max(0, count - kLbfgsHistory);
  direction_ = whitened_gradient;
  for (int i = count - 1; i >= oldest; --i) {
    const int k = i % kLbfgsHistory;
    weights[k] = steps_.col(k).dot(direction_) / curvatures_[k];
    direction_ -= weights[k] * gradient_changes_.col(k);
  }
  direction_ *= scale;
  for (int i = oldest; i < count; ++i) {
    const int k = i % kLbfgsHistory;
    direction_ += (weights[k] - gradient_changes_.col(k).dot(direction_) / curvatures_[k]) * steps_.col(k);
  }
}

bool Laplace::maximize(const Metric& metric, Point& point, int max_evaluations, double tolerance, Vector& next_point) {
  metric.whiten(point);
  int count = 0;
  double scale = 1;
  while (max_evaluations > 0) {
    compute_direction(point.whitened_gradient, count, scale);
    const double decrement = direction_.dot(point.whitened_gradient);
    if (!std::isfinite(decrement)) break;
    if (decrement < tolerance) {
      metric.move(point.q, 1, direction_, next_point);
      return true;
    }
    double step = 1;
    bool has_increased = false;
    while (!has_increased && max_evaluations-- > 0) {
      metric.move(point.q, step, direction_, trial_.q);
      density_.evaluate(trial_);
      const double gain = trial_.lp - point.lp, linear = step * decrement;
      has_increased = gain > kArmijoFraction * linear;
      if (!has_increased) step *= std::clamp(linear / (2 * (linear - gain)), 0.05, 0.5);
    }
    if (!has_increased) break;
    metric.whiten(trial_);
    const double curvature = step * direction_.dot(point.whitened_gradient - trial_.whitened_gradient);
    if (curvature > kMinRelativeCurvature * step * decrement) {
      const int k = count++ % kLbfgsHistory;
      steps_.col(k) = step * direction_;
      gradient_changes_.col(k) = point.whitened_gradient - trial_.whitened_gradient;
      curvatures_[k] = curvature;
      scale = curvature / gradient_changes_.col(k).squaredNorm();
    } else {  // linear or convex: lengthen the step
      count = 0;
      scale = 4 * step * direction_.norm() / trial_.whitened_gradient.norm();
    }
    std::swap(point, trial_);
  }
  next_point = point.q;
  return false;
}

void Laplace::approach_typical_set(Point& point) {
  Vector unused_mode(point.q.size());
  const double tolerance = kApproachTolerance + kApproachSlope * static_cast<double>(point.q.size());
  for (int round = 0; round < kApproachRounds; ++round) {
    const double previous_lp = point.lp;
    maximize(Metric::from_gradient(point), point, kApproachEvaluations, tolerance, unused_mode);
    if (point.lp - previous_lp < tolerance) return;
  }
}

bool Laplace::compute_precision(const Metric& base_metric, Point& point, double step, Matrix& result) {
  const Index d = density_.size();
  result.resize(d, d);
  base_metric.whiten(point);
  direction_.setZero();
  for (Index j = 0; j < d; ++j) {
    direction_[j] = 1;
    base_metric.move(point.q, step, direction_, trial_.q);
    direction_[j] = 0;
    if (!density_.evaluate(trial_)) return false;
    base_metric.whiten(trial_);
    result.col(j) = (point.whitened_gradient - trial_.whitened_gradient) / step;
    for (Index i = 0; i < j; ++i) result(i, j) = result(j, i) = (result(i, j) + result(j, i)) / 2;
  }
  return true;
}

bool Laplace::fit_local_metric(const Metric& base_metric, Point& point, double step, Metric& local_metric) {
  if (!compute_precision(base_metric, point, step, precision_) || !local_metric.refine(base_metric, precision_))
    return false;
  local_metric.whiten(point);
  return true;
}

double Laplace::estimate_log_mass(const Point& point, const Vector& max_sd) {
  double sum = point.lp;
  for (Index j = 0; j < max_sd.size(); ++j) {
    if (max_sd[j] == 0) continue;
    const double step = 1e-5 * max_sd[j];
    trial_.q = point.q;
    trial_.q[j] += step;
    const double curvature = density_.evaluate(trial_) ? (point.gradient[j] - trial_.gradient[j]) / step : 0;
    sum += std::log(std::min(max_sd[j], 1 / std::sqrt(std::abs(curvature))));
  }
  return sum;
}

int Laplace::add_mode(const Metric& base_metric, const Vector& initial_point, int max_evaluations,
                      std::vector<Mode>& modes) {
  Point point(density_.size());
  Mode mode;
  point.q = initial_point;
  mode.q.resize(initial_point.size());
  if (!density_.evaluate(point) || !maximize(base_metric, point, max_evaluations, kModeSearchTolerance, mode.q))
    return -1;
  const auto find_mode_index = [&] {
    const auto is_same_mode = [&](const Mode& other) { return other.squared_distance(mode.q) < kSameModeDistance; };
    return static_cast<int>(std::find_if(modes.begin(), modes.end(), is_same_mode) - modes.begin());
  };
  if (find_mode_index() < std::ssize(modes)) return find_mode_index();
  if (!fit_local_metric(base_metric, point, kModeSearchTolerance, mode.metric)) return -1;
  if (point.whitened_gradient.squaredNorm() > kModeTolerance) {  // the preconditioner was too narrow to tell
    const Metric approximate_metric = mode.metric;
    if (!maximize(approximate_metric, point, max_evaluations, kModeSearchTolerance, mode.q) ||
        !fit_local_metric(approximate_metric, point, kModeSearchTolerance, mode.metric))
      return -1;
    if (point.whitened_gradient.squaredNorm() > kModeTolerance) return -1;
    if (find_mode_index() < std::ssize(modes)) return find_mode_index();
  }
  mode.inverse = mode.metric.inverse();
  mode.log_volume = mode.metric.log_volume();
  mode.log_evidence = point.lp + mode.log_volume;
  modes.push_back(std::move(mode));
  return static_cast<int>(modes.size()) - 1;
}

}  // namespace cutstan
