// cutstan.inference._sampler. Stan code always runs with the GIL released. Matrices hold one draw per column.
// A tuple that is returned has the field order of its result type in inference/operations.py.
#include "gil.hpp"
#include "sampler/adaptation/funnel_detection.hpp"
#include "sampler/conditional/bias.hpp"
#include "sampler/conditional/rejection.hpp"
#include "sampler/conversions.hpp"
#include "sampler/diagnostics/convergence.hpp"
#include "sampler/geometry/mode_search.hpp"
#include "sampler/geometry/transform_fit.hpp"

using namespace cutstan;

namespace {

using Key = std::uint64_t;

template <class Function>
auto call_without_gil(Function function) {
  const GilRelease release;
  return function();
}

void bind_tuning(py::module_& module) {
  module.def("warm_up", [](Density& density, Key key, const Matrix& inputs, py::handle inits, py::handle adaptation) {
    const WarmupResult result =
        call_without_gil([&, initial = to_inits(inits), config = to_adaptation_config(adaptation)] {
          Rng rng(key, 0);
          Point point(density.size());
          Sampler sampler(density);
          density.bind(inputs, 0);
          density.find_initial_point(initial, rng, point);
          if (config.iterations > 0) Laplace(density).approach_typical_set(point);
          return warm_up(sampler, point, config, nullptr, rng);
        });
    return py::make_tuple(result.draws, result.gradients, result.metric.pack(), result.iterations, result.mean_lp,
                          result.mean_lp + result.metric.log_volume());
  });
  module.def("calibrate_step_size", [](Density& density, Key key, const Matrix& inputs, const Matrix& initial_points,
                                       const Vector& metric, py::handle adaptation) {
    const StepSizeCalibration result = call_without_gil([&, config = to_adaptation_config(adaptation)] {
      Rng rng(key, 0);
      return calibrate_step_size(density, inputs, initial_points, Metric::unpack(metric), config, rng);
    });
    return py::make_tuple(result.step_size, result.steps, result.last);
  });
  module.def("estimate_jump_distance",
             [](Density& density, Key key, const Matrix& inputs, const Matrix& points, py::handle move) {
               return call_without_gil([&, scale_move = to_scale_move(move)] {
                 Rng rng(key, 0);
                 return estimate_jump_distance(density, inputs, points, scale_move, rng);
               });
             });
  module.def("run_paired_chains", [](Density& density, Key key, const Matrix& inputs, Index first,
                                     py::handle chain_config, int burn_in, int record_count, int stride) {
    const PairedChainSums sums = call_without_gil([&, config = to_chain_config(chain_config)] {
      return run_paired_chains(density, inputs, config, burn_in, record_count, stride, key, first);
    });
    return py::make_tuple(sums.difference, sums.difference_squares, sums.autocovariance, sums.autocovariance_squares,
                          sums.stuck_fraction, sums.final_points, sums.final_gradients, sums.moments, sums.lp_increases,
                          sums.lp_deficits, sums.initialization_cost, sums.transition_cost);
  });
  module.def("evaluate_envelope", [](Density& density, Key key, const Matrix& inputs, Index first,
                                     py::handle chain_config, int transition_count) {
    const EnvelopeEvaluation result = call_without_gil([&, config = to_chain_config(chain_config)] {
      return evaluate_envelope(density, inputs, config, transition_count, key, first);
    });
    return py::make_tuple(result.importance_samples, result.mcmc_samples, result.initialization_cost,
                          result.mode_failure_count);
  });
  module.def("fit_gaussian", [](Density& density, Key key, const Matrix& inputs, py::handle inits) -> py::object {
    const auto fit = call_without_gil([&, initial = to_inits(inits)] {
      Rng rng(key, 0);
      return fit_gaussian(density, inputs, initial, rng);
    });
    if (!fit) return py::none();
    return py::make_tuple(fit->metric.pack(), fit->origin, fit->is_hessian_per_draw);
  });
}

void bind_geometry(py::module_& module) {
  const py::call_guard<GilRelease> release;
  module.def("detect_funnels", [](Density& density, const Matrix& inputs, const Matrix& centers, const Vector& sd,
                                  const std::vector<Index>& scale_indices, py::handle candidates) {
    const auto moves = call_without_gil([&, candidate_moves = to_scale_moves(candidates)] {
      return detect_funnels(density, inputs, centers, sd, scale_indices, candidate_moves);
    });
    py::list result;
    for (const ScaleMove& move : moves) {
      const Funnel& funnel = move.funnel;
      result.append(py::make_tuple(funnel.scale_index, funnel.exponent, funnel.group_indices, funnel.origin,
                                   funnel.basis, funnel.dual_basis, move.small_scale_point, move.small_scale_sd,
                                   move.is_confirmed_funnel));
    }
    return result;
  });
  module.def("search_modes", [](Density& density, Key key, const Matrix& inputs, Index first, py::handle inits,
                                const std::optional<Vector>& packed_metric, const Matrix& known_modes,
                                int random_start_count) {
    const ModeSearchResult result = call_without_gil([&, initial = to_inits(inits)] {
      const auto metric = packed_metric ? std::optional(Metric::unpack(*packed_metric)) : std::nullopt;
      return search_modes(density, inputs, initial, metric, known_modes, random_start_count, key, first);
    });
    return py::make_tuple(result.metric.pack(), result.mode_initial_points, result.best_modes, result.precisions,
                          result.min_precision, result.new_mode_count, result.is_multimodal, result.has_all_modes);
  });
  module.def(
      "estimate_log_mass",
      [](Density& density, const Vector& q, const Vector& max_sd) {
        Point point(density.size());
        point.q = q;
        return density.evaluate(point) ? Laplace(density).estimate_log_mass(point, max_sd) : -kInfinity;
      },
      release);
  module.def(
      "maximize_from_random_points",
      [](Density& density, Key key, const Vector& metric, const Vector& known_mode, int count) {
        Rng rng(key, 0);
        return maximize_from_random_points(density, Metric::unpack(metric), known_mode, count, rng);
      },
      release);
  module.def("find_dependent_outputs", &find_dependent_outputs, release);
}

// Each function returns the draws, and a tuple of their statistics.
void bind_draw_loops(py::module_& module) {
  module.def("run_chain", [](Density& density, Key key, py::handle chain_config, const Vector& initial_point,
                             Index first, Index count, int repeat) {
    ChainSegment segment = call_without_gil([&, config = to_chain_config(chain_config)] {
      return run_chain(density, config, initial_point, key, first, count, repeat);
    });
    const TransitionCounts& counts = segment.counts;
    return py::make_tuple(std::move(segment.draws),
                          py::make_tuple(segment.last, counts.divergence_count, counts.max_treedepth_count,
                                         counts.accept, density.evaluation_count()));
  });
  module.def("draw_by_mcmc", [](Density& density, Key key, const Matrix& inputs, Index first, py::handle chain_config) {
    DrawBlock block = call_without_gil(
        [&, config = to_chain_config(chain_config)] { return draw_by_mcmc(density, inputs, config, key, first); });
    const TransitionCounts& counts = block.counts;
    return py::make_tuple(
        std::move(block.draws),
        py::make_tuple(block.drift, block.drift_squares, counts.divergence_count, counts.max_treedepth_count,
                       counts.stuck_count, counts.retried_count, counts.accept, density.evaluation_count()));
  });
  module.def("draw_by_rejection", [](Density& density, Key key, const Matrix& inputs, Index first,
                                     py::handle chain_config, py::handle proposal, double envelope_constant) {
    DrawBlock block =
        call_without_gil([&, config = to_chain_config(chain_config), mixture = to_proposal_mixture(proposal)] {
          return draw_by_rejection(density, inputs, config, mixture, envelope_constant, key, first);
        });
    return py::make_tuple(std::move(block.draws), py::make_tuple(block.missing_weight, block.failure_count));
  });
  module.def("draw_gaussian", [](Density& density, Key key, const Matrix& inputs, Index first, const Vector& metric,
                                 const Vector& origin, bool is_hessian_per_draw) {
    const GaussianFit fit{Metric::unpack(metric), origin, is_hessian_per_draw};
    DrawBlock block = call_without_gil([&] { return draw_gaussian(density, inputs, fit, key, first); });
    return py::make_tuple(std::move(block.draws),
                          py::make_tuple(block.failure_count, block.first_failure, block.reason));
  });
  module.def("evaluate_program", [](Density& density, Key key, const Matrix& inputs, Index first) {
    DrawBlock block = call_without_gil([&] { return evaluate_program(density, inputs, key, first); });
    return py::make_tuple(std::move(block.draws),
                          py::make_tuple(block.failure_count, block.first_failure, block.reason));
  });
}

// NumPy's linear algebra may vary with the number of threads, so all that decides a draw is done here.
void bind_linear_algebra(py::module_& module) {
  const py::call_guard<GilRelease> release;
  module.def(
      "fit_metric",
      [](const std::string& kind, const Matrix& points, const Matrix& gradients) {
        return Metric::fit(kind, points, gradients).pack();
      },
      release);
  module.def("get_metric_scale", [](const Vector& metric) { return Metric::unpack(metric).scale(); });
  module.def("get_metric_kind", [](const Vector& metric) { return Metric::unpack(metric).kind(); });
  module.def("make_noncentering_transform", [](py::sequence moves, const std::vector<double>& levels) {
    std::vector<Funnel> funnels;
    for (std::size_t k = 0; k < levels.size(); ++k) funnels.push_back(to_funnel(moves[k], levels[k]));
    return Transform(std::move(funnels), {}).pack();
  });
  // Returns the new layers alone, and composed with the funnels of `outer`.
  module.def(
      "fit_transform",
      [](const Vector& outer, const Matrix& points, const Matrix& gradients, const std::vector<Index>& lengths) {
        const std::vector<Layer> layers = fit_layers(points, gradients, lengths);
        return std::pair(Transform({}, layers).pack(), Transform::unpack(outer).with_layers(layers).pack());
      },
      release);
  module.def(
      "invert_transform",
      [](const Vector& transform, Matrix points, Matrix gradients) {
        Transform::unpack(transform).invert(points, gradients);
        return std::pair(points, gradients);
      },
      release);
  module.def("find_min_envelope_constant", [](const std::vector<EnvelopeSamples>& sample_sets, Index dimension,
                                              py::handle proposal, double tolerance) {
    return call_without_gil([&, mixture = to_proposal_mixture(proposal)] {
      return find_min_envelope_constant(sample_sets, dimension, mixture, tolerance);
    });
  });
  module.def(
      "fit_predictor",
      [](const Matrix& inputs, const Matrix& locations, Index group_count) {
        return Predictor::fit(inputs, locations, group_count).pack();
      },
      release);
  module.def("predict_locations", [](const Vector& packed, const Matrix& inputs) {
    const Predictor predictor = Predictor::unpack(packed);
    Matrix locations(predictor.mean.size(), inputs.cols());
    Vector location;
    for (Index draw = 0; draw < inputs.cols(); ++draw) {
      predictor.predict(inputs, draw, location);
      locations.col(draw) = location;
    }
    return locations;
  });
  module.def("compute_convergence", &compute_convergence, release);
}

}  // namespace

PYBIND11_MODULE(_sampler, module) {
  // Eigen sizes its blocks, and so orders its sums, by the caches that it finds. Every worker must agree.
  Eigen::setCpuCacheSizes(32 << 10, 512 << 10, 4 << 20);

  static const py::handle rejection_type = py::exception<ProgramRejection>(module, "ProgramRejection").release();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const ProgramRejection& error) {
      py::set_error(rejection_type, py::make_tuple(static_cast<int>(error.site), error.draw, error.what()));
    }
  });

  py::class_<CancellationFlag>(module, "CancellationFlag").def(py::init()).def("set", [](CancellationFlag& flag) {
    flag.is_set = true;
  });
  py::class_<Density>(module, "Density")
      .def(py::init([](const Target& target, const CancellationFlag& cancellation, const Vector& transform) {
             return call_without_gil(
                 [&] { return std::make_unique<Density>(target, cancellation, Transform::unpack(transform)); });
           }),
           py::keep_alive<1, 2>(), py::keep_alive<1, 3>())
      .def("verify_fast_mode", &Density::verify_fast_mode, py::call_guard<GilRelease>())
      .def_property_readonly("evaluation_count", &Density::evaluation_count);
  module.def("seconds_in_stan", [] { return 1e-9 * static_cast<double>(Density::nanoseconds_in_stan); });
  bind_tuning(module);
  bind_geometry(module);
  bind_draw_loops(module);
  bind_linear_algebra(module);
}
