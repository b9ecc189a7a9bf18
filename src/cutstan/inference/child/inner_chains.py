"""Chooses an inner chain length by a bias estimate, makes every draw, and validates the draws against the estimate."""

from collections.abc import Sequence
from functools import partial
from math import ceil, inf, isfinite, sqrt

from cutstan.execution.results import StageReport
from cutstan.execution.scheduler import TaskCoroutine
from cutstan.inference import _sampler, thresholds
from cutstan.inference.child.bias import BiasEstimate, Candidate, estimate_bias, measure_late_drift
from cutstan.inference.child.geometry import Geometry
from cutstan.inference.child.interface import ChildDraws, Evidence, Rejected, ValidationFailure
from cutstan.inference.child.pilot import refit_initial_points
from cutstan.inference.config import ChainConfig, InitializationStrategy
from cutstan.inference.operations import DrawByMcmc
from cutstan.inference.stage import StageContext, to_finite_or_none


def sample_cheapest_candidate(
    geometry: Geometry, candidates: Sequence[Candidate], evidence: Evidence, max_length: float = inf
) -> TaskCoroutine[ChildDraws | Rejected]:
    """Estimates the bias of whichever candidate seems cheapest, until one passes and its draws confirm the estimate."""
    stage, reason = geometry.stage, "no chain's bias decays within the limits on length and cost"
    while candidates := [
        candidate
        for candidate in candidates
        if candidate.length <= max_length
        and candidate.cost <= thresholds.CHILD_MAX_GRADIENTS_PER_DRAW
        and candidate.failed_estimate_count < thresholds.MAX_BIAS_ESTIMATES
    ]:
        stage.run.begin_phase("audit")
        best, *candidates = sorted(candidates, key=lambda candidate: candidate.cost)
        config, observed_length = (
            best.config,
            max(ceil(thresholds.OBSERVED_LENGTH_FACTOR * best.length) + 1, thresholds.MIN_OBSERVED_LENGTH),
        )
        estimate = yield from estimate_bias(
            stage, stage.run.make_label("bias"), config, geometry.tuning_inputs, observed_length, best.transition_cost
        )
        best = best.with_estimate(estimate, stage.draw_count)
        has_passed = best.length <= min(thresholds.MAX_EXTRAPOLATION * estimate.observed_length, max_length)
        record_bias_estimate(stage, config, estimate, has_passed)
        if not has_passed:
            if config.pilot_residuals.size:
                config = refit_initial_points(config, geometry.tuning_inputs, estimate)
            length = best.length if isfinite(best.length) else thresholds.LENGTH_GROWTH * estimate.observed_length
            candidates.append(
                best._replace(config=config, length=length, failed_estimate_count=best.failed_estimate_count + 1)
            )
            continue
        config = config._replace(max_lp_increase=estimate.max_lp_increase, max_lp_deficit=estimate.max_lp_deficit)
        fixed_length = stage.options.inner_length
        for length in [fixed_length] if fixed_length else [int(best.length), 2 * int(best.length)]:
            draws = yield from draw_and_validate(stage, config._replace(length=length), estimate)
            if not draws.failure:
                return _check_mode_count(geometry, config, draws)
            if fixed_length:
                return draws
            reason, evidence = draws.failure.problem.removesuffix("."), evidence._replace(failed_draws=draws)
    return Rejected(reason, evidence)


def record_bias_estimate(stage: StageContext, config: ChainConfig, estimate: BiasEstimate, has_passed: bool) -> None:
    length = int(min(estimate.get_required_length(stage.draw_count), 4 * estimate.observed_length))
    lengths = range(1, max(length, estimate.observed_length) + 1)
    stage.run.report["audits"].append(
        {
            "method": config.report_name,
            "inner_length": length,
            "upstream_draws": estimate.final_points.shape[1] // 2,
            "bias": [float(f"{estimate.bound_bias(t) * sqrt(stage.draw_count):.3g}") for t in lengths],
            "passed": has_passed,
        }
    )


def draw_and_validate(stage: StageContext, config: ChainConfig, estimate: BiasEstimate) -> TaskCoroutine[ChildDraws]:
    length, inverse_mcse = config.length, sqrt(stage.draw_count)
    cost = estimate.initialization_cost + length * estimate.transition_cost
    blocks, results = yield from stage.draw_all_rows(
        stage.run.make_label("draws"), partial(DrawByMcmc, config=config), cost
    )
    stuck_count = sum(result.stuck_count for result in results)
    divergence_count = sum(result.divergence_count for result in results)
    drift, drifting_feature = measure_late_drift(results)
    bias = max(estimate.bound_bias(length) * inverse_mcse, stuck_count / inverse_mcse)
    problem, coordinate = "", estimate.slowest_coordinate
    if drift > max(estimate.bound_bias(length // 2) * inverse_mcse, thresholds.MAX_BIAS):
        bias, coordinate = max(bias, drift), drifting_feature % stage.dimension
        problem = f"inner chains of {length} still drift as they end."
    elif stuck_count > thresholds.MAX_BIAS * inverse_mcse:
        problem = f"{stuck_count} inner chains of length {length} never moved."
    elif bias > thresholds.MAX_BIAS:
        problem = f"inner chains of length {length} may leave a bias of {bias:.1f} times the MCSE."
    elif divergence_count / length > inverse_mcse / 2:
        problem = f"the inner chains of {divergence_count} draws diverged."
    report: StageReport = {
        "method": config.report_name,
        "metric": _sampler.get_metric_kind(config.metric),
        "step_size": None if config.initialization == InitializationStrategy.ADAPTIVE else config.kernel.step_size,
        "warped": stage.is_transformed,
        "inner_length": length,
        "bias_bound": to_finite_or_none(bias),
        "divergences": divergence_count,
        "treedepth_hits": sum(result.max_treedepth_count for result in results),
        "stuck_draws": stuck_count,
        "retried_draws": sum(result.retried_count for result in results),
    }
    return ChildDraws(blocks, report, ValidationFailure(problem, coordinate, estimate) if problem else None)


def _check_mode_count(geometry: Geometry, config: ChainConfig, draws: ChildDraws) -> ChildDraws:
    if config.initialization == InitializationStrategy.MODE_MIXTURE and not geometry.modes.has_all_modes:
        return draws._replace(failure=ValidationFailure("it has too many modes for their weights to be estimated."))
    return draws
