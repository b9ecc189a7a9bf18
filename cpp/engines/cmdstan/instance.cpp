#include "engines/cmdstan/instance.hpp"

#include <cstdlib>

#include "engines/cmdstan/shim/shim.h"
#include "engines/shared_library.hpp"

namespace cutstan {
namespace {

void append_views(const std::vector<Array>& arrays, std::vector<CutstanArray>& views) {
  for (const Array& element : arrays) {
    views.push_back({element.name.c_str(), element.shape.size(), element.shape.data(), element.values.size(),
                     element.values.data()});
  }
}

// Stan ends a message with "(in 'module', line 5, column 2 to column 9)". This names the user's file and line instead.
std::string replace_locations(std::string message, const std::map<int, std::string>& origins) {
  constexpr std::string_view kExceptionPrefix = "Exception: ", kLocationPrefix = " (in 'module', line ";
  while (message.starts_with(kExceptionPrefix)) message.erase(0, kExceptionPrefix.size());
  for (std::size_t position = message.find(kLocationPrefix); position != message.npos;
       position = message.find(kLocationPrefix, position)) {
    const auto origin = origins.find(std::atoi(message.c_str() + position + kLocationPrefix.size()));
    const std::string location = origin == origins.end() ? "" : " (" + origin->second + ")";
    message.replace(position, message.find(')', position) - position + 1, location);
    position += location.size();
  }
  return message;
}

class CmdStanInstance final : public Instance {
 public:
  CmdStanInstance(const CutstanShim& shim, std::shared_ptr<const CmdStanSource> source,
                  const std::vector<Array>& inputs)
      : shim_(shim), source_(std::move(source)) {
    std::vector<CutstanArray> data;
    data.reserve(inputs.size() + source_->data.size());
    append_views(inputs, data);
    append_views(source_->data, data);
    if (!check_status(shim_.construct(data.data(), data.size(), &handle_))) throw DataRejectedError(failure_);
  }
  CmdStanInstance(const CmdStanInstance&) = delete;
  ~CmdStanInstance() override { shim_.destroy(handle_); }

  std::size_t dimension() const override { return shim_.dimension(handle_); }

  double log_density(const double* q, double* gradient) override {
    double value;
    if (!check_status(shim_.log_density(handle_, q, &value, gradient))) return kRejected;
    return reject_nan(value);
  }

  std::vector<Span> get_spans() const override {
    std::vector<Span> spans;
    std::string_view columns = shim_.columns(handle_, source_->writes_derived);
    for (std::size_t comma; (comma = columns.find(',')) != columns.npos; columns.remove_prefix(comma + 1)) {
      add_column(spans, columns.substr(0, comma));
    }
    return spans;
  }

  const double* write_row(const double* q, std::uint64_t seed) override {
    const double* row = nullptr;
    return check_status(shim_.row(handle_, source_->writes_derived, q, seed, &row)) ? row : nullptr;
  }

  std::vector<double> unconstrain(const std::vector<Array>& values) override {
    std::vector<CutstanArray> views;
    append_views(values, views);
    std::vector<double> q(dimension());
    if (shim_.unconstrain(handle_, views.data(), views.size(), q.data()) == CUTSTAN_DONE) return q;
    throw ProgramError(source_->title + ", Stan rejects the initial values: " + replace_locations(shim_.message(), {}));
  }

 private:
  bool check_status(CutstanStatus status) {
    if (status == CUTSTAN_DONE) return true;
    failure_ = replace_locations(shim_.message(), source_->origins);
    if (status == CUTSTAN_BROKEN) throw ProgramError(source_->title + ", Stan stops: " + failure_);
    return false;
  }

  const CutstanShim& shim_;
  std::shared_ptr<const CmdStanSource> source_;
  void* handle_ = nullptr;
};

}  // namespace

Constructor make_cmdstan_constructor(CmdStanSource source) {
  const CutstanShim* shim;
  SharedLibrary(source.library).load_symbol(source.symbol.c_str(), shim);
  return [shim, shared = std::make_shared<const CmdStanSource>(std::move(source))](const std::vector<Array>& inputs) {
    return std::make_unique<CmdStanInstance>(*shim, shared, inputs);
  };
}

}  // namespace cutstan
