// Reads the named tuples of inference/config.py into the structures of the same names.
#pragma once

#include <pybind11/eigen.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "sampler/conditional/rejection.hpp"

namespace cutstan {

namespace py = pybind11;

template <class Value>
Value get_field(py::handle object, const char* name) {
  return object.attr(name).cast<Value>();
}

inline Funnel to_funnel(py::handle move, double level = 0) {
  return {get_field<Index>(move, "scale_index"),
          get_field<double>(move, "exponent"),
          level,
          get_field<std::vector<Index>>(move, "group_indices"),
          get_field<Vector>(move, "origin"),
          get_field<Matrix>(move, "basis"),
          get_field<Matrix>(move, "dual_basis")};
}

inline ScaleMove to_scale_move(py::handle move) {
  return {to_funnel(move), get_field<Vector>(move, "small_scale_point"), get_field<Vector>(move, "small_scale_sd"),
          get_field<bool>(move, "is_confirmed_funnel")};
}

inline std::vector<ScaleMove> to_scale_moves(py::handle moves) {
  std::vector<ScaleMove> result;
  for (const py::handle move : moves) result.push_back(to_scale_move(move));
  return result;
}

inline KernelConfig to_kernel_config(py::handle kernel) {
  KernelConfig result(get_field<double>(kernel, "step_size"), get_field<int>(kernel, "steps"),
                      get_field<int>(kernel, "step_jitter"), get_field<int>(kernel, "max_depth"));
  result.nuts_probability = get_field<double>(kernel, "nuts_probability");
  result.scale_moves = to_scale_moves(kernel.attr("scale_moves"));
  return result;
}

inline AdaptationConfig to_adaptation_config(py::handle adaptation) {
  return {get_field<int>(adaptation, "iterations"), get_field<int>(adaptation, "max_depth"),
          get_field<double>(adaptation, "target_accept"), get_field<std::string>(adaptation, "metric"),
          get_field<bool>(adaptation, "may_end_early")};
}

inline ProposalMixture to_proposal_mixture(py::handle mixture) {
  return {get_field<double>(mixture, "width"), get_field<double>(mixture, "tail_weight")};
}

inline Inits to_inits(py::handle inits) {
  return {get_field<Vector>(inits, "values"), get_field<double>(inits, "radius")};
}

inline ChainConfig to_chain_config(py::handle config) {
  return {static_cast<InitializationStrategy>(get_field<int>(config, "initialization")),
          Metric::unpack(get_field<Vector>(config, "metric")),
          Predictor::unpack(get_field<Vector>(config, "predictor")),
          Predictor::unpack(get_field<Vector>(config, "precision")),
          get_field<Matrix>(config, "pilot_residuals"),
          get_field<Matrix>(config, "pilot_gradients"),
          get_field<Matrix>(config, "mode_initial_points"),
          to_kernel_config(config.attr("kernel")),
          to_kernel_config(config.attr("nuts_kernel")),
          to_adaptation_config(config.attr("adaptation")),
          to_inits(config.attr("inits")),
          get_field<int>(config, "length"),
          get_field<std::vector<Index>>(config, "heavy_tailed_indices"),
          get_field<bool>(config, "has_tail_mass"),
          get_field<double>(config, "max_lp_increase"),
          get_field<double>(config, "max_lp_deficit")};
}

}  // namespace cutstan
