// The target that takes upstream values as data, and so constructs its program again for each draw.
#pragma once

#include <optional>

#include "engines/model_pool.hpp"

namespace cutstan {

class PerDrawTarget final : public PooledTarget {
 public:
  // `dimension` is needed only where there are inputs: nothing can be constructed before their first draw.
  PerDrawTarget(Constructor construct, IoMapping mapping, std::size_t dimension);

  std::size_t dimension() const override { return dimension_; }
  std::vector<double> unconstrain(const std::vector<Array>& values) const;

 private:
  class PerDrawModel;
  std::unique_ptr<Model> build_model() const override;
  std::unique_ptr<Instance> construct_without_inputs() const;

  Constructor construct_;
  std::size_t dimension_;
};

}  // namespace cutstan
