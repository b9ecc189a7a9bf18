#include "sampler/kernels/sampler.hpp"

namespace cutstan {
namespace {

double log_sum_exp(double a, double b) { return std::max(a, b) + std::log1p(std::exp(-std::abs(a - b))); }

double get_accept_probability(double energy_error) { return energy_error > 0 ? std::exp(-energy_error) : 1; }

}  // namespace

Sampler::Sampler(Density& density)
    : density_(density),
      integrator_(density),
      front_(density.size()),
      rear_(density.size()),
      tree_(density.size()),
      new_subtree_(density.size()) {}

void Sampler::sample_momentum(const Point& point, Rng& rng) {
  static_cast<Point&>(front_) = point;
  rng.fill_normal(front_.v);
  start_energy_ = front_.energy = front_.v.squaredNorm() / 2 - point.lp;
}

Transition Sampler::transition(const KernelConfig& kernel, const Metric& metric, Point& point, Rng& rng) {
  // A refined step never crosses a discontinuity, so some transitions are unrefined.
  const bool is_unrefined = rng.next_bits() % kUnrefinedTransitionInterval == 0;
  integrator_.prepare(metric, kernel.may_refine && !is_unrefined);
  sample_momentum(point, rng);
  result_ = {.energy = start_energy_};
  const bool is_hmc = kernel.steps && rng.uniform() >= kernel.nuts_probability;
  is_hmc ? run_hmc(kernel, point, rng) : run_nuts(kernel, point, rng);
  apply_scale_moves(kernel, metric, point, rng);
  if (kernel.may_refine && is_unrefined)
    result_.is_divergent = false;  // refined transitions reach where this one diverged
  return result_;
}

void Sampler::apply_scale_moves(const KernelConfig& kernel, const Metric& metric, Point& point, Rng& rng) {
  for (const ScaleMove& scale_move : kernel.scale_moves) {
    for (int i = 0; i < kScaleMoveRepeats; ++i) {
      const double accept_probability = scale_move.propose(density_, point, front_, rng);
      if (rng.uniform() >= accept_probability) continue;
      std::swap(point, static_cast<Point&>(front_));
      metric.whiten(point);
    }
  }
}

void Sampler::run_hmc(const KernelConfig& kernel, Point& point, Rng& rng) {
  const LeapfrogStep step = kernel.draw_jittered_step(rng);
  const long steps =
      kernel.steps + (kernel.step_jitter ? rng.uniform_index(2 * kernel.step_jitter + 1) - kernel.step_jitter : 0);
  while (result_.steps < steps) {
    ++result_.steps;
    const StepOutcome outcome = integrator_.advance(front_, step);
    result_.is_divergent = outcome == StepOutcome::kDivergent;
    if (outcome >= StepOutcome::kBlocked) return;
  }
  result_.accept = get_accept_probability(front_.energy - start_energy_);
  if (rng.uniform() >= result_.accept) return;
  std::swap(point, static_cast<Point&>(front_));
  result_.energy = front_.energy;
  result_.has_moved = true;
}

// Multinomial NUTS with biased progressive sampling (Hoffman and Gelman, 2014; Betancourt, 2017).
void Sampler::run_nuts(const KernelConfig& kernel, Point& point, Rng& rng) {
  const LeapfrogStep step = kernel.draw_jittered_step(rng);
  rear_ = front_;
  tree_.first = tree_.last = tree_.sum = front_.v;
  tree_.log_weight = 0;
  bool is_forward = true, can_extend = true;
  while (can_extend && result_.depth < kernel.max_depth) {
    if (rng.next_bits() % 2) {
      is_forward = !is_forward;
      tree_.first.swap(tree_.last);
    }
    if (std::ssize(subtrees_) < result_.depth) subtrees_.emplace_back(point.q.size());
    can_extend = build_subtree(is_forward ? front_ : rear_, is_forward ? step : step.reversed(), result_.depth,
                               new_subtree_, rng);
    if (!can_extend) break;
    ++result_.depth;
    if (rng.uniform() < get_accept_probability(tree_.log_weight - new_subtree_.log_weight)) {
      std::swap(point, new_subtree_.proposal);
      result_.energy = new_subtree_.energy;
      result_.has_moved = true;
    }
    can_extend = merge_subtrees(tree_, new_subtree_);
  }
  result_.hit_max_depth = can_extend;
  result_.accept /= result_.steps;
}

// Makes `subtree` the next 2^depth steps from `end`. False if they contain a U-turn or cannot be taken.
bool Sampler::build_subtree(PhasePoint& end, LeapfrogStep step, int depth, Subtree& subtree, Rng& rng) {
  if (depth == 0) {
    const StepOutcome outcome = integrator_.advance(end, step);
    ++result_.steps;
    result_.is_divergent = outcome == StepOutcome::kDivergent;
    if (outcome >= StepOutcome::kBlocked) return false;
    // A refined step counts as a failure, so that adaptation keeps refinement rare.
    if (outcome == StepOutcome::kUnrefined) result_.accept += get_accept_probability(end.energy - start_energy_);
    subtree.first = subtree.last = subtree.sum = end.v;
    subtree.proposal = end;
    subtree.energy = end.energy;
    subtree.log_weight = start_energy_ - end.energy;
    return true;
  }
  Subtree& later = subtrees_[depth - 1];
  if (!build_subtree(end, step, depth - 1, subtree, rng) || !build_subtree(end, step, depth - 1, later, rng))
    return false;
  if (!merge_subtrees(subtree, later)) return false;
  if (rng.uniform() < std::exp(later.log_weight - subtree.log_weight)) {
    std::swap(subtree.proposal, later.proposal);
    subtree.energy = later.energy;
  }
  return true;
}

// Appends `later`. False if the result makes a U-turn, or either part does when extended by one point of the other.
bool Sampler::merge_subtrees(Subtree& subtree, Subtree& later) {
  const auto has_no_u_turn = [](const auto& sum, const Vector& a, const Vector& b) {
    return sum.dot(a) > 0 && sum.dot(b) > 0;
  };
  bool can_extend = has_no_u_turn(subtree.sum + later.first, subtree.first, later.first) &&
                    has_no_u_turn(later.sum + subtree.last, subtree.last, later.last);
  subtree.sum += later.sum;
  subtree.last.swap(later.last);
  subtree.log_weight = log_sum_exp(subtree.log_weight, later.log_weight);
  return can_extend && has_no_u_turn(subtree.sum, subtree.first, subtree.last);
}

double Sampler::find_step_size(double initial_size, const Metric& metric, const Point& point, Rng& rng) {
  integrator_.prepare(metric, false);
  const auto is_accurate = [&](double size) {
    sample_momentum(point, rng);
    return integrator_.advance(front_, LeapfrogStep(std::tan(size / 2))) == StepOutcome::kUnrefined &&
           front_.energy - start_energy_ < kStepSearchEnergyError;
  };
  double step_size = std::min(initial_size, kMaxStepSize);
  if (is_accurate(step_size)) {
    while (2 * step_size < kMaxStepSize && is_accurate(2 * step_size)) step_size *= 2;
  } else {
    do step_size /= 2;
    while (step_size > kMinStepSize && !is_accurate(step_size));
  }
  return step_size;
}

}  // namespace cutstan
