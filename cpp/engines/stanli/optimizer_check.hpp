// Chooses the fastest of stanli's modes that agrees with its unoptimized one, and goes on checking that choice.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

#include "engines/stanli/api.hpp"

namespace cutstan {

// Shared by all the instances of one program on one set of data. It keeps one reference model to compare them with.
class OptimizerCheck {
 public:
  // The fast mode is tried only for a program with fewer than `fast_parameter_limit` parameters.
  OptimizerCheck(stanli::Passes passes, std::size_t fast_parameter_limit, bool compares_rows, bool has_fixed_parameters)
      : passes_(passes),
        fast_parameter_limit_(fast_parameter_limit),
        compares_rows_(compares_rows),
        has_fixed_parameters_(has_fixed_parameters) {}

  // A model in the chosen mode. The first call chooses it. Null, with `error` set, if stanli fails.
  stanli::Handle construct_model(const std::string& mir, const std::string& json, std::string& error);

  bool is_optimized() const { return reference_ != nullptr; }
  bool is_fast() const { return mode_ && mode_->is_fast; }

  // Whether a model from `construct_model` has the reference's log density and gradient at q, or rejects q as it does.
  bool confirm_density(stanli::ModelHandle* model, const double* q);

  // Likewise for the row of outputs at q and `seed`.
  bool confirm_row(stanli::ModelHandle* model, const double* q, std::uint64_t seed);

 private:
  stanli::Handle choose_mode(const std::string& mir, const std::string& json, std::string& error);
  bool agrees_at_trial_points(stanli::ModelHandle* model) const;

  const stanli::Passes passes_;
  const std::size_t fast_parameter_limit_;
  const bool compares_rows_, has_fixed_parameters_;
  std::mutex mutex_;
  std::optional<stanli::Mode> mode_;
  stanli::Handle reference_;  // null if the chosen mode is the reference mode
};

}  // namespace cutstan
