#include "engines/stanli/optimizer_check.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

namespace cutstan {
namespace {

using stanli::get_api;
using stanli::ModelHandle;
using Values = std::vector<double>;

struct Tolerance {
  double value;     // absolute, for the log density
  double gradient;  // relative to the largest element of the gradient
};

// At a trial point only rounding may differ. Near the posterior, where large terms cancel, the limit is an error that
// changes no acceptance probability noticeably.
constexpr Tolerance kTrialTolerance{1e-8, 1e-7}, kPosteriorTolerance{1e-3, 1e-3};
constexpr double kValueRounding = 1e-11, kRowTolerance = 1e-8;

struct Evaluation {
  double value;  // NaN where the point is rejected
  Values gradient;

  bool operator==(const Evaluation&) const = default;
};

Evaluation evaluate_density(ModelHandle* model, const double* q) {
  Evaluation result{0, Values(1 + get_api().n_unconstrained(model))};
  if (get_api().grad(model, q, &result.value, result.gradient.data()) != 0 || !std::isfinite(result.value)) {
    result.value = NAN;
  }
  return result;
}

bool are_close(double actual, double expected, double tolerance) {
  return actual == expected || (std::isnan(actual) && std::isnan(expected)) || std::abs(actual - expected) <= tolerance;
}

bool have_same_density(ModelHandle* model, ModelHandle* reference, const double* q, Tolerance tolerance) {
  const Evaluation actual = evaluate_density(model, q), expected = evaluate_density(reference, q);
  if (!are_close(actual.value, expected.value, tolerance.value + kValueRounding * std::abs(expected.value)))
    return false;
  if (std::isnan(expected.value)) return true;
  double scale = 1;
  for (const double element : expected.gradient)
    scale = std::max(scale, std::isfinite(element) ? std::abs(element) : 0);
  // An element that is not finite depends on the order of summation, and the sampler rejects it in any case.
  return std::ranges::equal(actual.gradient, expected.gradient, [&](double left, double right) {
    return !std::isfinite(right) || are_close(left, right, tolerance.gradient * scale);
  });
}

// Empty where the point is rejected.
Values evaluate_row(ModelHandle* model, const double* q, std::uint64_t seed) {
  Values row(1 + get_api().wa_n_columns(model));
  if (row.size() == 1) return row;
  get_api().wa_seed_chain(model, seed, seed >> 32);
  return get_api().wa_row(model, q, row.data()) == 0 ? row : Values{};
}

bool have_same_row(ModelHandle* model, ModelHandle* reference, const double* q, std::uint64_t seed) {
  return std::ranges::equal(evaluate_row(model, q, seed), evaluate_row(reference, q, seed),
                            [](double actual, double expected) {
                              return are_close(actual, expected, kRowTolerance * (1 + std::abs(expected)));
                            });
}

// A low-discrepancy sequence. Fixed parameters have no bounds, so some points suit scales and probabilities.
std::vector<Values> make_trial_points(ModelHandle* model) {
  std::vector<Values> points;
  double phase = 0;
  for (const double low : {-1.0, -1.0, 0.0, 0.0, 0.4}) {
    for (double& element : points.emplace_back(1 + get_api().n_unconstrained(model))) {
      element = low + (0.95 - low) * (phase = std::fmod(phase + std::numbers::phi, 1));
    }
  }
  return points;
}

// Where not even the rounding differs, the fast mode has found nothing to reduce.
bool differs_in_rounding(ModelHandle* fast, ModelHandle* optimized) {
  return std::ranges::any_of(make_trial_points(fast), [&](const Values& q) {
    const Evaluation expected = evaluate_density(optimized, q.data());
    return !std::isnan(expected.value) && evaluate_density(fast, q.data()) != expected;
  });
}

}  // namespace

stanli::Handle OptimizerCheck::construct_model(const std::string& mir, const std::string& json, std::string& error) {
  std::unique_lock lock(mutex_);
  if (!mode_) return choose_mode(mir, json, error);
  lock.unlock();
  const stanli::PrintSuppressor suppressor;
  return stanli::construct_model(mir, json, *mode_, error);
}

stanli::Handle OptimizerCheck::choose_mode(const std::string& mir, const std::string& json, std::string& error) {
  reference_ = stanli::construct_model(mir, json, {}, error);
  if (!reference_) return nullptr;

  const stanli::PrintSuppressor suppressor;
  std::string ignored_error;
  stanli::Handle optimized = stanli::construct_model(mir, json, {passes_}, ignored_error);
  // Fixed parameters have lost their bounds, and a solver may run for very long on values outside them. Such a model
  // is compared only at the points that the sampler reaches.
  if (!optimized || get_api().wa_n_columns(optimized.get()) != get_api().wa_n_columns(reference_.get()) ||
      (!has_fixed_parameters_ && !agrees_at_trial_points(optimized.get()))) {
    mode_.emplace();
    return std::move(reference_);
  }
  mode_ = {passes_};
  if (static_cast<std::size_t>(get_api().n_unconstrained(reference_.get())) >= fast_parameter_limit_) return optimized;

  stanli::Handle fast = stanli::construct_model(mir, json, {passes_, true}, ignored_error);
  if (!fast || !differs_in_rounding(fast.get(), optimized.get()) || !agrees_at_trial_points(fast.get()))
    return optimized;
  mode_->is_fast = true;
  return fast;
}

bool OptimizerCheck::agrees_at_trial_points(ModelHandle* model) const {
  return std::ranges::all_of(make_trial_points(model), [&](const Values& q) {
    return have_same_density(model, reference_.get(), q.data(), kTrialTolerance) &&
           (!compares_rows_ || has_fixed_parameters_ || have_same_row(model, reference_.get(), q.data(), 1));
  });
}

bool OptimizerCheck::confirm_density(ModelHandle* model, const double* q) {
  const std::lock_guard lock(mutex_);
  const stanli::PrintSuppressor suppressor;
  return have_same_density(model, reference_.get(), q, kPosteriorTolerance);
}

bool OptimizerCheck::confirm_row(ModelHandle* model, const double* q, std::uint64_t seed) {
  const std::lock_guard lock(mutex_);
  const stanli::PrintSuppressor suppressor;
  return !compares_rows_ || have_same_row(model, reference_.get(), q, seed);
}

}  // namespace cutstan
