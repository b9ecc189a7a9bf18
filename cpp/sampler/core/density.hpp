// A Model as the sampler uses it: transformed, counted, cancellable, and with a finite or -infinity log density.
#pragma once

#include <atomic>
#include <chrono>
#include <stdexcept>
#include <string>

#include "model.hpp"
#include "sampler/core/rng.hpp"
#include "sampler/core/thresholds.hpp"
#include "sampler/core/transform.hpp"

namespace cutstan {

// Set from any thread to cancel the running tasks at their next evaluation.
struct CancellationFlag {
  std::atomic<bool> is_set{false};
};

// The Model call that failed. Mirrors RejectionSite in inference/worker.py.
enum class RejectionSite { kBind, kInitialize, kWrite };

// The program rejected a value, and retrying cannot help.
struct ProgramRejection : std::runtime_error {
  ProgramRejection(RejectionSite site, Index draw, const std::string& reason)
      : std::runtime_error(reason), site(site), draw(draw) {}
  RejectionSite site;
  Index draw;  // the column of the task's inputs
};

struct Point {
  explicit Point(Index size) : q(Vector::Zero(size)), gradient(size), whitened_gradient(size) {}
  Vector q, gradient;
  Vector whitened_gradient;  // the gradient in the metric's whitened coordinates
  double lp = -kInfinity;

  bool is_valid() const { return lp > -kInfinity; }
};

// The initial point is `values`, and where those are NaN, uniform within `radius` of zero.
struct Inits {
  Vector values;
  double radius = 2;
};

inline Vector draw_normal_vector(Index size, Rng& rng) {
  Vector values(size);
  rng.fill_normal(values);
  return values;
}

class Density {
 public:
  Density(const Target& target, const CancellationFlag& cancellation, Transform transform)
      : model_(target.borrow()),
        cancellation_(cancellation),
        transform_(std::move(transform)),
        size_(target.dimension()),
        output_size_(target.output_size()) {}

  ~Density() {
    nanoseconds_in_stan += timed_call_count_ ? timed_nanoseconds_ / timed_call_count_ * evaluation_count_ : 0;
  }

  // Time spent in Stan's log density and gradient by this process, estimated from a sample of calls. For benchmarks.
  static inline std::atomic<long> nanoseconds_in_stan = 0;

  Index size() const { return size_; }
  Index output_size() const { return output_size_; }
  long evaluation_count() const { return evaluation_count_; }
  long bind_count() const { return bind_count_; }
  bool verify_fast_mode() { return model_->confirm(); }
  std::string get_failure_reason() { return model_->failure(); }

  bool try_bind(const Matrix& inputs, Index draw) {
    throw_if_cancelled();
    draw_ = draw;
    ++bind_count_;
    return inputs.rows() == 0 || model_->bind(inputs.col(draw).data());
  }

  void bind(const Matrix& inputs, Index draw) {
    if (!try_bind(inputs, draw)) reject(RejectionSite::kBind);
  }

  double log_density(const Vector& q) { return call_model(q, nullptr); }

  // Fills in the point's log density and gradient. False if either is not finite.
  bool evaluate(Point& point) {
    point.lp = call_model(point.q, point.gradient.data());
    if (point.is_valid() && !std::isfinite(point.gradient.sum())) point.lp = -kInfinity;
    return point.is_valid();
  }

  bool write(const Vector& q, Rng& rng, Vector& outputs) {
    return model_->write(to_stan_coordinates(q), rng.next_bits(), outputs.data());
  }

  // The transform's log Jacobian at the point last written.
  double log_jacobian() const { return log_jacobian_; }

  // Tries Stan's default initialization, then smaller and larger radii, for supports that exclude (-radius, radius).
  void find_initial_point(const Inits& inits, Rng& rng, Point& point) {
    for (int attempt = 0; attempt < kBaseInitAttempts + kExtraInitValues / (size_ + 1); ++attempt) {
      const double radius = inits.radius * (attempt < kDefaultInitAttempts ? 1 : std::pow(10.0, rng.uniform(-3, 3)));
      const int sign = attempt < kDefaultInitAttempts ? 0 : attempt % 3 - 1;
      for (Index i = 0; i < size_; ++i) {
        const double random = rng.uniform(sign > 0 ? 0 : -radius, sign < 0 ? 0 : radius);
        point.q[i] = inits.values.size() && !std::isnan(inits.values[i]) ? inits.values[i] : random;
      }
      if (evaluate(point)) return;
    }
    point.q = point.q.cwiseMax(-inits.radius).cwiseMin(inits.radius);  // so that Stan's reason is a typical one
    if (inits.values.size()) point.q = inits.values.array().isNaN().select(point.q, inits.values);
    if (!evaluate(point)) reject(RejectionSite::kInitialize);
  }

  [[noreturn]] void reject(RejectionSite site) { throw ProgramRejection(site, draw_, get_failure_reason()); }

 private:
  using Clock = std::chrono::steady_clock;

  void throw_if_cancelled() const {
    if (cancellation_.is_set.load(std::memory_order_relaxed)) throw std::runtime_error("The run was stopped.");
  }

  double call_model(const Vector& q, double* gradient) {
    throw_if_cancelled();
    const double* point = to_stan_coordinates(q);
    const bool is_timed = ++evaluation_count_ % kTimingInterval == 2;
    const auto start_time = is_timed ? Clock::now() : Clock::time_point();
    const double lp = model_->log_density(point, gradient);
    if (is_timed)
      timed_nanoseconds_ += std::chrono::nanoseconds(Clock::now() - start_time).count(), ++timed_call_count_;
    if (!std::isfinite(lp + log_jacobian_)) return -kInfinity;
    if (gradient) transform_.pullback(gradient);
    return lp + log_jacobian_;
  }

  const double* to_stan_coordinates(const Vector& q) {
    if (transform_.empty()) return q.data();
    log_jacobian_ = transform_.forward((stan_point_ = q).data());
    return stan_point_.data();
  }

  std::shared_ptr<Model> model_;
  const CancellationFlag& cancellation_;
  Transform transform_;
  Vector stan_point_;
  double log_jacobian_ = 0;
  Index size_, output_size_, draw_ = 0;
  long evaluation_count_ = 0, bind_count_ = 0, timed_call_count_ = 0, timed_nanoseconds_ = 0;
};

}  // namespace cutstan
