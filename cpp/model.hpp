// The interface between the sampler and a Stan engine.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace cutstan {

// One thread's handle on a stage's program. No call touches Python or a file.
class Model {
 public:
  virtual ~Model() = default;

  // Conditions on one upstream draw of Target::input_size() values, and does the work that depends on it alone.
  // False if the program rejects the draw. A model without inputs is bound from the start.
  virtual bool bind(const double* inputs) = 0;

  // The log density at the unconstrained point q, with the Jacobian and up to a constant that may change with each
  // bind. Fills `gradient` unless it is null. Minus infinity where the program rejects q.
  virtual double log_density(const double* q, double* gradient) = 0;

  // Writes the Target::output_size() values that the stage outputs. Random quantities depend on `seed` alone.
  // False if the program rejects q.
  virtual bool write(const double* q, std::uint64_t seed, double* outputs) = 0;

  // False if the engine's fast mode computed the latest valid log density, and its reference mode disagrees.
  virtual bool confirm() = 0;

  // Stan's error message for the last call that failed. May be slow.
  virtual std::string failure() = 0;
};

// A stage's program with its fixed data. Immutable, and safe to share between threads.
class Target {
 public:
  virtual ~Target() = default;

  virtual std::size_t dimension() const = 0;
  virtual std::size_t input_size() const = 0;
  virtual std::size_t output_size() const = 0;

  // A model that one thread at a time may use. Models are pooled, so only the first few calls build one: bind
  // before use. Throws std::runtime_error if the engine cannot build it.
  virtual std::shared_ptr<Model> borrow() const = 0;
};

}  // namespace cutstan
