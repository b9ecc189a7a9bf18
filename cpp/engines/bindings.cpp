// cutstan.engines._native: the two engines, as Python assembles and tests them.
#include <pybind11/functional.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "engines/cmdstan/instance.hpp"
#include "engines/csv.hpp"
#include "engines/json.hpp"
#include "engines/per_draw_target.hpp"
#include "engines/stanli/fixed_input_target.hpp"
#include "engines/stanli/instance.hpp"
#include "engines/stanli/v0_24/native/error_text.hpp"
#include "gil.hpp"

namespace py = pybind11;

namespace cutstan {
namespace {

using Numbers = py::array_t<double, py::array::f_style | py::array::forcecast>;
using Indices = py::array_t<std::size_t, py::array::f_style | py::array::forcecast>;
using Source = std::shared_ptr<StanliSource>;
using ReleaseGil = py::call_guard<GilRelease>;

template <typename Function>
auto call_without_gil(Function function) {
  const GilRelease release;
  return function();
}

template <typename NumPyArray>
auto to_vector(const NumPyArray& array) {
  return std::vector(array.data(), array.data() + array.size());
}

Array make_array(std::string name, std::vector<std::size_t> shape, bool is_integer, const Numbers& values) {
  std::size_t size = 1;
  for (const std::size_t length : shape) size *= length;
  if (size != static_cast<std::size_t>(values.size())) throw py::value_error(name + " does not fill its shape");
  return {std::move(name), std::move(shape), is_integer, to_vector(values)};
}

Input make_input(Array array, const Indices& sources, const Indices& positions) {
  Input input{std::move(array), to_vector(sources), to_vector(positions)};
  const auto is_outside = [&](std::size_t position) { return position >= input.array.values.size(); };
  if (sources.size() != positions.size() || std::ranges::any_of(input.positions, is_outside)) {
    throw py::value_error("the positions of " + input.array.name + " do not fit its template");
  }
  return input;
}

// Python's view of a model, which checks the sizes that C++ callers are trusted with.
class CheckedModel {
 public:
  explicit CheckedModel(std::shared_ptr<Target> target) : target_(std::move(target)), model_(target_->borrow()) {}

  bool bind(const Numbers& inputs) {
    const double* values = get_checked_data(inputs, target_->input_size());
    return call_without_gil([&] { return model_->bind(values); });
  }

  py::tuple log_density(const Numbers& q) {
    Numbers gradient(target_->dimension());
    const double* point = get_checked_data(q, target_->dimension());
    double* elements = gradient.mutable_data();
    const double value = call_without_gil([&] { return model_->log_density(point, elements); });
    if (value == kRejected) std::fill_n(elements, gradient.size(), std::nan(""));
    return py::make_tuple(value, gradient);
  }

  std::optional<Numbers> write(const Numbers& q, std::uint64_t seed) {
    Numbers outputs(target_->output_size());
    const double* point = get_checked_data(q, target_->dimension());
    double* elements = outputs.mutable_data();
    if (!call_without_gil([&] { return model_->write(point, seed, elements); })) return std::nullopt;
    return outputs;
  }

  bool confirm() { return model_->confirm(); }
  std::string failure() { return model_->failure(); }

 private:
  static const double* get_checked_data(const Numbers& values, std::size_t size) {
    if (static_cast<std::size_t>(values.size()) == size) return values.data();
    throw py::value_error("expected " + std::to_string(size) + " values, not " + std::to_string(values.size()));
  }

  std::shared_ptr<Target> target_;
  std::shared_ptr<Model> model_;
};

py::bytes compile_program(const std::string& library, const std::string& text) {
  return call_without_gil([&] {
    stanli::load_library(library);
    return stanli::compile_program(text);
  });
}

py::bytes csv_text(const Numbers& table) {
  const std::size_t rows = table.shape(0), width = table.shape(1);
  return call_without_gil([&] { return format_csv_rows(table.data(), width, rows); });
}

void bind_values(py::module_& module) {
  py::class_<Array>(module, "Array").def(py::init(&make_array)).def("to_json_member", [](const Array& array) {
    std::string text;
    append_json_member(array, text);
    return py::bytes(text);
  });
  py::class_<Input>(module, "Input").def(py::init(&make_input));
  py::class_<Output>(module, "Output").def(py::init([](std::string name, const Indices& positions) {
    return Output{std::move(name), to_vector(positions)};
  }));
  py::class_<IoMapping>(module, "IoMapping").def(py::init<std::string, std::vector<Input>, std::vector<Output>>());
}

void bind_targets(py::module_& module) {
  py::class_<CheckedModel>(module, "Model")
      .def("bind", &CheckedModel::bind)
      .def("log_density", &CheckedModel::log_density)
      .def("write", &CheckedModel::write)
      .def("confirm", &CheckedModel::confirm, ReleaseGil())
      .def("failure", &CheckedModel::failure, ReleaseGil());
  py::class_<Target, std::shared_ptr<Target>>(module, "Target")
      .def_property_readonly("dimension", &Target::dimension)
      .def_property_readonly("input_size", &Target::input_size)
      .def_property_readonly("output_size", &Target::output_size)
      .def("borrow", [](std::shared_ptr<Target> target) { return CheckedModel(std::move(target)); }, ReleaseGil());
  py::class_<PerDrawTarget, Target, std::shared_ptr<PerDrawTarget>>(module, "PerDrawTarget")
      .def("unconstrain", &PerDrawTarget::unconstrain, ReleaseGil());
  py::class_<FixedInputTarget, Target, std::shared_ptr<FixedInputTarget>>(module, "FixedInputTarget")
      .def(py::init<FixedInputProgram, std::optional<FixedInputProgram>, IoMapping>(), ReleaseGil())
      .def_property_readonly("fixed_size", &FixedInputTarget::fixed_size);
}

void bind_stanli(py::module_& module) {
  module.attr("REJECT_MARKER") = stanli::kRejectMarker;
  module.attr("FATAL_MARKER") = stanli::kFatalMarker;
  Py_AtExit(&stanli::skip_destructors_if_constructing);
  module.def("compile_program", &compile_program);
  py::class_<OptimizerCheck, std::shared_ptr<OptimizerCheck>>(module, "OptimizerCheck")
      .def(py::init([](bool uses_control_passes, std::size_t fast_parameter_limit, bool compares_rows,
                       bool has_fixed_parameters) {
        const stanli::Passes passes{.graph = true, .control = uses_control_passes};
        return std::make_shared<OptimizerCheck>(passes, fast_parameter_limit, compares_rows, has_fixed_parameters);
      }));
  py::class_<StanliSource, Source>(module, "StanliSource")
      .def(py::init<std::string, std::string, std::string, bool, bool, std::shared_ptr<OptimizerCheck>, ErrorLocator>())
      .def_property_readonly("is_optimized", &StanliSource::is_optimized)
      .def_property_readonly("is_fast", &StanliSource::is_fast);
  py::class_<FixedInputProgram>(module, "FixedInputProgram")
      .def(py::init([](Source source, const std::vector<std::pair<std::string, std::size_t>>& fixed_parameters) {
        FixedInputProgram program{std::move(source), {}};
        for (const auto& [name, array_rank] : fixed_parameters) program.fixed_parameters.push_back({name, array_rank});
        return program;
      }));
  module.def(
      "make_stanli_target",
      [](Source source, IoMapping mapping, std::size_t dimension) {
        const auto construct = [source](const auto& inputs) {
          return std::make_unique<StanliInstance>(source, inputs);
        };
        return std::make_shared<PerDrawTarget>(construct, std::move(mapping), dimension);
      },
      ReleaseGil());
}

std::shared_ptr<PerDrawTarget> make_cmdstan_target(std::string library, std::string symbol, std::vector<Array> data,
                                                   std::map<int, std::string> origins, bool writes_derived,
                                                   IoMapping mapping, std::size_t dimension) {
  Constructor construct = make_cmdstan_constructor(
      {mapping.title, std::move(library), std::move(symbol), std::move(data), std::move(origins), writes_derived});
  return std::make_shared<PerDrawTarget>(std::move(construct), std::move(mapping), dimension);
}

}  // namespace
}  // namespace cutstan

PYBIND11_MODULE(_native, module) {
  using namespace cutstan;
  module.doc() = "stanli and CmdStan behind the interface that the sampler calls.";
  const py::object user_error = py::module_::import("cutstan.errors").attr("CutstanError");
  py::register_exception<ProgramError>(module, "ProgramError", user_error);
  py::register_exception<UnsupportedProgramError>(module, "UnsupportedProgramError", user_error);
  bind_values(module);
  bind_targets(module);
  bind_stanli(module);
  module.def("csv_text", &csv_text);
  module.def("make_cmdstan_target", &make_cmdstan_target, ReleaseGil());
}
