// A program constructed by stanli.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engines/instance.hpp"
#include "engines/stanli/api.hpp"
#include "engines/stanli/optimizer_check.hpp"

namespace cutstan {

// Evaluates a program, given as stanc's intermediate form, as a failed call did. Gives the error, or "" for none.
using Reproducer = std::function<std::string(const std::string& mir)>;

// Gives `message` with the user's line. stanli names none, so this reproduces the error on prefixes of the program.
using ErrorLocator = std::function<std::string(const std::string& message, const Reproducer& reproduce)>;

struct StanliSource {
  std::string title;
  std::string mir;
  std::string members;          // the fixed data, as append_json_member writes them
  bool writes_derived = false;  // whether rows must hold transformed parameters and generated quantities
  bool draws_randomly = false;
  std::shared_ptr<OptimizerCheck> optimizer;  // null if the program runs in the reference mode
  ErrorLocator locate_error;                  // may be empty

  bool is_optimized() const { return optimizer && optimizer->is_optimized(); }
  bool is_fast() const { return optimizer && optimizer->is_fast(); }
};

class StanliInstance final : public Instance {
 public:
  StanliInstance(std::shared_ptr<const StanliSource> source, const std::vector<Array>& inputs);

  std::size_t dimension() const override { return dimension_; }
  double log_density(const double* q, double* gradient) override;
  std::vector<Span> get_spans() const override;
  const double* write_row(const double* q, std::uint64_t seed) override;
  std::vector<double> unconstrain(const std::vector<Array>& values) override;
  bool confirm() override;
  std::string describe_failure() override;

 private:
  // The arguments of a call: of write_row if there is a seed, and else of log_density.
  struct Call {
    std::vector<double> q;
    std::optional<std::uint64_t> seed;
    bool is_recorded = false;

    void record(const double* point, std::size_t size, std::optional<std::uint64_t> row_seed = std::nullopt);
  };

  [[noreturn]] void throw_construction_error(const std::string& message) const;
  void handle_failed_call(const std::string& message);
  std::string add_location(const std::string& message, const Call* call) const;
  std::string query_density_error(const double* q);
  std::string query_row_error(const double* q);
  stanli::BridgeHandle* get_bridge();

  std::shared_ptr<const StanliSource> source_;
  std::string input_members_;
  stanli::Handle handle_;
  std::unique_ptr<stanli::BridgeHandle, void (*)(stanli::BridgeHandle*)> bridge_;
  std::size_t dimension_ = 0;
  bool has_write_array_ = false;
  std::vector<double> row_;
  Call last_density_, last_row_, last_failure_;
  bool is_failure_confirmed_ = true;
};

}  // namespace cutstan
