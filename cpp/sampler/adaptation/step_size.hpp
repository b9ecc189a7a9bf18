// Step size adaptation.
#pragma once

#include <algorithm>
#include <cmath>

#include "sampler/core/thresholds.hpp"

namespace cutstan {

// Robbins-Monro on the log step size, with its later iterates averaged.
class StepSizeAdapter {
 public:
  StepSizeAdapter(double step_size, double target_accept)
      : log_step_size_(std::log(step_size)), mean_log_step_size_(log_step_size_), target_accept_(target_accept) {}

  void update(double accept) {
    ++count_;
    // Acceptance flattens out towards 1, so a high target needs a higher gain.
    const double change = (accept - target_accept_) / std::sqrt((1 - target_accept_) * (count_ + 2));
    log_step_size_ = std::clamp(log_step_size_ + std::max(change, -1.0), -70.0, std::log(kMaxStepSize));
    mean_log_step_size_ += (log_step_size_ - mean_log_step_size_) * 2 / (count_ + 1);
  }

  double get_current() const { return std::exp(log_step_size_); }
  double get_averaged() const { return std::exp(mean_log_step_size_); }

 private:
  double log_step_size_, mean_log_step_size_, target_accept_, count_ = 0;
};

}  // namespace cutstan
