#include "sampler/adaptation/warmup.hpp"

#include <deque>
#include <optional>

#include "sampler/adaptation/step_size.hpp"

namespace cutstan {
namespace {

// The latest draws and their gradients, within a bound on memory.
class DrawHistory {
 public:
  explicit DrawHistory(Index size)
      : size_(size), capacity_(std::clamp<Index>(kMaxHistoryValues / size, kMinHistoryDraws, kMaxHistoryDraws)) {}

  void add(const Point& point) {
    if (std::ssize(points_) == capacity_) points_.pop_front();
    points_.emplace_back(point.q, point.gradient);
  }

  std::pair<Matrix, Matrix> get_latest(Index count) const {
    count = std::min<Index>(count, std::ssize(points_));
    Matrix draws(size_, count), gradients(size_, count);
    for (Index k = 0; k < count; ++k) {
      const auto& [q, gradient] = points_[points_.size() - count + k];
      draws.col(k) = q;
      gradients.col(k) = gradient;
    }
    return {std::move(draws), std::move(gradients)};
  }

 private:
  Index size_, capacity_;
  std::deque<std::pair<Vector, Vector>> points_;
};

Matrix center_rows(const Matrix& values) { return values.colwise() - values.rowwise().mean(); }

// Whether held-out draws look, in every coordinate, like those of the Gaussian that the metric whitens.
bool is_whitened(const Metric& metric, const std::pair<Matrix, Matrix>& held_out) {
  const auto& [draws, gradients] = held_out;
  const Matrix whitened_gradients = metric.whiten(gradients);
  const auto count = static_cast<double>(draws.cols());
  const Vector divergences =
      (metric.solve(center_rows(draws)) + center_rows(whitened_gradients)).rowwise().squaredNorm() / count;
  return divergences.maxCoeff() < kWhitenedMaxDivergence && divergences.mean() < kWhitenedMeanDivergence &&
         whitened_gradients.rowwise().mean().cwiseAbs().maxCoeff() < kWhitenedMaxMeanGradient;
}

}  // namespace

// Gradients make a metric from a few draws useful, so the windows start short and grow by a third, each using the later
// half of the draws so far. The last sixth adapts only the step size.
WarmupResult warm_up(Sampler& sampler, Point& point, const AdaptationConfig& adaptation, const Metric* initial_guess,
                     Rng& rng) {
  int iteration_count = adaptation.iterations, last_update = iteration_count - iteration_count / 6,
      early_count = std::min(iteration_count / 5, kMaxEarlyIterations);
  WarmupResult warmup;
  warmup.metric = initial_guess ? *initial_guess : Metric::from_gradient(point);
  warmup.metric.whiten(point);
  StepSizeAdapter adapter(sampler.find_step_size(kInitialStepSize, warmup.metric, point, rng),
                          adaptation.target_accept);
  DrawHistory history(point.q.size());
  std::vector<double> log_densities;
  int next_update = kFirstMetricUpdate, previous_update = 0, move_count = 0;
  for (int iteration = 1; iteration <= iteration_count; ++iteration) {
    // Far from the typical set, and with a poor metric, long or exact trajectories are wasted.
    const int depth_limit = iteration <= early_count       ? kEarlyMaxDepth
                            : iteration <= 2 * early_count ? kMiddleMaxDepth
                                                           : adaptation.max_depth;
    KernelConfig kernel(adapter.get_current(), 0, 0, std::min(adaptation.max_depth, depth_limit));
    kernel.may_refine = iteration > 2 * early_count;
    const Transition transition = sampler.transition(kernel, warmup.metric, point, rng);
    adapter.update(transition.accept);
    history.add(point);
    move_count += transition.has_moved;
    log_densities.push_back(point.lp);
    if (iteration < next_update || iteration > last_update || move_count < kMinMovesPerUpdate) continue;

    if (adaptation.may_end_early && iteration - previous_update >= kMinHeldOutDraws &&
        is_whitened(warmup.metric, history.get_latest(iteration - previous_update))) {
      iteration_count = std::min(iteration_count, std::max(iteration + kFinalStepSizeIterations, kMinWarmupIterations));
      last_update = iteration;
      early_count = 0;
    }
    previous_update = iteration;
    const auto [draws, gradients] = history.get_latest(std::max(iteration / 2, 5));
    if (!center_rows(draws).isZero(0)) {
      warmup.metric = Metric::fit(iteration <= early_count ? "diag" : adaptation.metric, center_rows(draws),
                                  center_rows(gradients));
      warmup.metric.whiten(point);
      adapter = {sampler.find_step_size(adapter.get_averaged(), warmup.metric, point, rng), adaptation.target_accept};
    }
    move_count = 0;
    next_update = iteration + std::max(4, iteration / 3);
    if (next_update + next_update / 6 > last_update) next_update = last_update;
  }
  if (iteration_count == 0) history.add(point);
  for (int iteration = iteration_count / 2; iteration < iteration_count; ++iteration)
    warmup.mean_lp += log_densities[iteration] / (iteration_count - iteration_count / 2);
  warmup.iterations = iteration_count;
  warmup.step_size = adapter.get_averaged();
  std::tie(warmup.draws, warmup.gradients) = history.get_latest(std::max(iteration_count / 2, 1));
  return warmup;
}

StepSizeCalibration calibrate_step_size(Density& density, const Matrix& inputs, const Matrix& initial_points,
                                        const Metric& metric, const AdaptationConfig& adaptation, Rng& rng) {
  StepSizeCalibration result{.last = initial_points};
  Sampler sampler(density);
  std::optional<StepSizeAdapter> adapter;
  const int visit_count = adaptation.iterations / kCalibrationTransitions + 1;
  double sample_count = 0;
  for (int visit = 0; visit < visit_count; ++visit) {
    const Index draw = visit % initial_points.cols();
    density.bind(inputs, draw);
    Point point(density.size());
    point.q = result.last.col(draw);
    if (!density.evaluate(point)) density.reject(RejectionSite::kInitialize);
    metric.whiten(point);
    if (!adapter)
      adapter.emplace(sampler.find_step_size(kInitialStepSize, metric, point, rng), adaptation.target_accept);
    for (int i = 0; i < kCalibrationTransitions; ++i) {
      const KernelConfig kernel(adapter->get_current(), 0, 0, adaptation.max_depth);
      const Transition transition = sampler.transition(kernel, metric, point, rng);
      adapter->update(transition.accept);
      if (2 * visit + 1 >= visit_count) result.steps += (transition.steps - result.steps) / ++sample_count;
    }
    result.last.col(draw) = point.q;
  }
  result.step_size = adapter->get_averaged();
  return result;
}

}  // namespace cutstan
