// Puts the class that stanc generates behind shim.h. Include this, then stanc's C++, then export a `shim_of<Model>`.
#pragma once

// Stan's own base class would compile the log density sixteen times over, for its virtual functions. We call it once.
#define STAN_MODEL_MODEL_BASE_CRTP_HPP
#include <cstdio>
#include <cstring>
#include <stan/model/model_header.hpp>

#include "shim.h"

namespace stan::model {
template <typename Model>
struct model_base_crtp : prob_grad {
  using prob_grad::prob_grad;
};
}  // namespace stan::model

namespace cutstan {

// Reads the caller's arrays where they lie.
class Context : public stan::io::var_context {
 public:
  Context(const CutstanArray* arrays, size_t count) : begin_(arrays), end_(arrays + count) {}

  bool contains_r(const std::string& name) const override { return find(name) != end_; }
  bool contains_i(const std::string& name) const override { return contains_r(name); }
  std::vector<double> vals_r(const std::string& name) const override { return values<double>(name); }
  std::vector<int> vals_i(const std::string& name) const override { return values<int>(name); }
  std::vector<size_t> dims_i(const std::string& name) const override { return dims_r(name); }
  void names_r(std::vector<std::string>&) const override {}
  void names_i(std::vector<std::string>&) const override {}

  std::vector<std::complex<double>> vals_c(const std::string& name) const override {
    const std::vector<double> parts = vals_r(name);
    std::vector<std::complex<double>> numbers;
    for (size_t i = 0; i + 1 < parts.size(); i += 2) numbers.emplace_back(parts[i], parts[i + 1]);
    return numbers;
  }

  std::vector<size_t> dims_r(const std::string& name) const override {
    const CutstanArray* array = find(name);
    return array == end_ ? std::vector<size_t>{} : std::vector<size_t>(array->shape, array->shape + array->rank);
  }

  void validate_dims(const std::string&, const std::string& name, const std::string& type,
                     const std::vector<size_t>& declared) const override {
    const CutstanArray* array = find(name);
    const bool should_be_empty = std::count(declared.begin(), declared.end(), size_t{0}) > 0;
    if (should_be_empty && (array == end_ || array->size == 0)) return;
    if (array == end_) throw std::invalid_argument(name + " has no value");
    if (!std::equal(declared.begin(), declared.end(), array->shape, array->shape + array->rank)) {
      std::stringstream message;
      message << name << " is declared with the dimensions ";
      dims_msg(message, declared);
      message << " but has ";
      dims_msg(message, dims_r(name));
      throw std::invalid_argument(message.str());
    }
    const auto is_int = [](double value) { return value == std::trunc(value) && -0x1p31 <= value && value < 0x1p31; };
    if (type == "int" && !std::all_of(array->values, array->values + array->size, is_int)) {
      throw std::invalid_argument(name + " is declared int, but holds a value that is not one");
    }
  }

 private:
  const CutstanArray* find(const std::string& name) const {
    return std::find_if(begin_, end_, [&](const CutstanArray& array) { return name == array.name; });
  }

  template <typename Number>
  std::vector<Number> values(const std::string& name) const {
    const CutstanArray* array = find(name);
    return array == end_ ? std::vector<Number>{} : std::vector<Number>(array->values, array->values + array->size);
  }

  const CutstanArray *begin_, *end_;
};

struct ThreadState {
  stan::math::ChainableStack autodiff_stack;
  std::ostringstream printed;
  std::string message;
};

inline ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

// The one place where exceptions become statuses. As in Stan, a domain error rejects and any other ends the run.
template <typename Action>
CutstanStatus guarded(const Action& action) {
  ThreadState& state = this_thread();
  CutstanStatus status = CUTSTAN_DONE;
  try {
    action(&state.printed);
  } catch (const std::exception& error) {
    state.message = error.what();
    status = dynamic_cast<const std::domain_error*>(&error) ? CUTSTAN_REJECTED : CUTSTAN_BROKEN;
  }
  if (state.printed.tellp() > 0) {
    std::fputs(state.printed.str().c_str(), stderr);
    state.printed.str("");
  }
  return status;
}

template <typename Model>
class Instance {
 public:
  static CutstanStatus construct(const CutstanArray* data, size_t count, void** instance) {
    Context context(data, count);
    return guarded([&](std::ostream* printed) { *instance = new Instance(context, printed); });
  }

  static void destroy(void* instance) { delete &of(instance); }
  static size_t dimension(void* instance) { return of(instance).model_.num_params_r(); }

  // Stan drops constant terms only from autodiff values, so the value alone takes the same forward pass.
  static CutstanStatus log_density(void* instance, const double* q, double* value, double* gradient) {
    return guarded([&](std::ostream* printed) {
      const stan::math::nested_rev_autodiff scope;
      Eigen::Matrix<stan::math::var, -1, 1> point = Eigen::Map<const Eigen::VectorXd>(q, dimension(instance));
      stan::math::var total = of(instance).model_.template log_prob<true, true>(point, printed);
      *value = total.val();
      if (!gradient) return;
      total.grad();
      for (Eigen::Index i = 0; i < point.size(); ++i) gradient[i] = point[i].adj();
    });
  }

  static const char* columns(void* instance, bool derived) {
    Instance& self = of(instance);
    std::vector<std::string> names;
    self.model_.constrained_param_names(names, derived, derived);
    self.columns_.clear();
    for (const std::string& name : names) (self.columns_ += name) += ',';
    return self.columns_.c_str();
  }

  static CutstanStatus row(void* instance, bool derived, const double* q, uint64_t seed, const double** row) {
    return guarded([&](std::ostream* printed) {
      Instance& self = of(instance);
      self.point_ = Eigen::Map<const Eigen::VectorXd>(q, dimension(instance));
      // The two halves pick one of 2^64 streams, which do not overlap. Finding it takes time, so only if need be.
      static thread_local auto rng = stan::services::util::create_rng(0, 0);
      if (derived) rng = stan::services::util::create_rng(seed, seed >> 32);
      self.model_.write_array(rng, self.point_, self.row_, derived, derived, printed);
      *row = self.row_.size() > 0 ? self.row_.data() : &kNoValues;
    });
  }

  static CutstanStatus unconstrain(void* instance, const CutstanArray* values, size_t count, double* q) {
    return guarded([&](std::ostream* printed) {
      std::vector<int> unused;
      std::vector<double> point;
      of(instance).model_.transform_inits(Context(values, count), unused, point, printed);
      std::copy_n(point.begin(), dimension(instance), q);
    });
  }

  static const char* message() { return this_thread().message.c_str(); }

 private:
  static constexpr unsigned kDataSeed = 1;  // stanli's too
  static constexpr double kNoValues = 0;

  Instance(Context& context, std::ostream* printed) : model_(context, kDataSeed, printed) {}
  static Instance& of(void* instance) { return *static_cast<Instance*>(instance); }

  Model model_;
  Eigen::VectorXd point_, row_;
  std::string columns_;
};

template <typename Model, typename I = Instance<Model>>
constexpr CutstanShim shim_of = {I::construct, I::destroy, I::dimension,   I::log_density,
                                 I::columns,   I::row,     I::unconstrain, I::message};

}  // namespace cutstan

// What follows is stanc's C++, less its factory function and its overrides of the base class that we left out.
#define USING_R
#define final
