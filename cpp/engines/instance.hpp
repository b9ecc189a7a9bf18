// The interface of both engines: a program constructed on one set of data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace cutstan {

inline constexpr double kRejected = -std::numeric_limits<double>::infinity();

// An error in the user's program or data, such as an index out of range. It ends the run.
struct ProgramError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A valid program that stanli cannot run.
struct UnsupportedProgramError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The program rejects the data that it is constructed on.
struct DataRejectedError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A data variable, first index fastest.
struct Array {
  std::string name;
  std::vector<std::size_t> shape;
  bool is_integer = false;
  std::vector<double> values;
};

// The columns of a row that hold one variable.
struct Span {
  std::string name;
  std::size_t start = 0;
  std::size_t size = 0;
  std::string last_column;  // "m.2.3", which gives the shape of a plain container
};

// Adds the column with this name in Stan's CSV files to the end of a row.
inline void add_column(std::vector<Span>& spans, std::string_view column) {
  const std::string_view name = column.substr(0, column.find_first_of(".:"));
  if (spans.empty() || spans.back().name != name) {
    spans.push_back({std::string(name), spans.empty() ? 0 : spans.back().start + spans.back().size, 0, {}});
  }
  ++spans.back().size;
  spans.back().last_column = column;
}

// One thread at a time may use an instance. Any call throws ProgramError for an error in the user's program.
class Instance {
 public:
  virtual ~Instance() = default;

  virtual std::size_t dimension() const = 0;
  virtual double log_density(const double* q, double* gradient) = 0;

  // The variables of a row, except those of size zero.
  virtual std::vector<Span> get_spans() const = 0;

  // The row of Stan's CSV file for q, valid until the next call. Null if the program rejects q.
  virtual const double* write_row(const double* q, std::uint64_t seed) = 0;

  virtual std::vector<double> unconstrain(const std::vector<Array>& values) = 0;

  // As Model::confirm.
  virtual bool confirm() { return true; }

  // The reason for the last failed call. May be slow.
  virtual std::string describe_failure() { return failure_; }

 protected:
  // Stan rejects a point whose log density is not a number.
  double reject_nan(double value) {
    if (value > kRejected) return value;
    failure_ = value == kRejected ? "The log density is minus infinity." : "The log density is not a number.";
    return kRejected;
  }

  std::string failure_;
};

// Constructs a program on its fixed data and these inputs, on any thread. Throws one of the three errors above.
using Constructor = std::function<std::unique_ptr<Instance>(const std::vector<Array>& inputs)>;

}  // namespace cutstan
