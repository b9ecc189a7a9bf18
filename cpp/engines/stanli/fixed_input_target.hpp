// The target that takes upstream values as fixed parameters, so that stanli constructs no model per draw.
#pragma once

#include <optional>

#include "engines/model_pool.hpp"
#include "engines/stanli/instance.hpp"

namespace cutstan {

// A program whose first parameters are unconstrained, and fixed to an input or to a result of the prelude.
struct FixedInputProgram {
  struct FixedParameter {
    std::string name;
    std::size_t array_rank;
  };
  std::shared_ptr<const StanliSource> source;
  std::vector<FixedParameter> fixed_parameters;
};

class FixedInputTarget final : public PooledTarget {
 public:
  // The prelude's generated quantities are the work that depends on the upstream draw alone.
  FixedInputTarget(FixedInputProgram density, std::optional<FixedInputProgram> prelude, IoMapping mapping);

  std::size_t dimension() const override { return dimension_; }
  std::size_t fixed_size() const { return density_.values.size(); }

 private:
  class FixedInputModel;

  // The sources of a program's fixed parameter values.
  struct FixedValues {
    std::shared_ptr<const StanliSource> source;
    std::vector<double> values;  // the inputs' templates
    IndexMap from_inputs, from_prelude;
  };

  FixedValues map_fixed_values(const FixedInputProgram& program, const Instance& instance,
                               const std::vector<Span>& results) const;
  std::unique_ptr<Model> build_model() const override;

  FixedValues density_, prelude_;
  IndexMap outputs_;
  std::size_t dimension_ = 0;
};

}  // namespace cutstan
