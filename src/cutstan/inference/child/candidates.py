"""Generates the chain configurations that may suit a child, each with a rough estimate of its cost."""

from functools import partial
from math import ceil, inf, log, sqrt

from cutstan.execution.scheduler import TaskCoroutine, run_coroutines
from cutstan.inference import thresholds
from cutstan.inference.child.bias import Candidate, estimate_bias
from cutstan.inference.child.geometry import Geometry
from cutstan.inference.child.pilot import tune_pilot_config
from cutstan.inference.config import ChainConfig, InitializationStrategy, KernelConfig
from cutstan.inference.operations import DrawByMcmc

_TRIAL_LENGTH = 2  # of the chains that measure an acceptance rate


def generate_quarter_period_candidates(geometry: Geometry) -> TaskCoroutine[list[Candidate]]:
    """The cheapest quarter-period HMC from Laplace's approximation that is nearly always accepted, if there is one."""
    candidates: list[Candidate] = []
    log_reduction = log(thresholds.BIAS_TOLERANCE / thresholds.ASSUMED_INITIAL_BIAS / sqrt(geometry.stage.draw_count))
    for steps in thresholds.CHILD_QUARTER_PERIOD_STEPS:
        kernel = KernelConfig.for_quarter_period(steps)
        configs = [config._replace(kernel=kernel, length=_TRIAL_LENGTH) for config in geometry.list_laplace_configs()]
        trials = yield from run_coroutines(
            _measure_accept_rate(geometry, f"quarter-period{steps}-{k}", config) for k, config in enumerate(configs)
        )
        if all(accept_rate < thresholds.MIN_ACCEPT_RATE.get(steps, 0) for accept_rate, _ in trials):
            break
        for config, (accept_rate, cost) in zip(configs, trials, strict=True):
            if accept_rate > thresholds.CHILD_QUARTER_PERIOD_MIN_ACCEPT:
                decay_rate = thresholds.BASE_DECAY_RATE + thresholds.DECAY_RATE_PER_REJECTION * (1 - accept_rate)
                length = max(2, ceil(log_reduction / log(decay_rate)))
                length *= 1 if steps < 3 else thresholds.GAUSSIAN_INIT_SAFETY_FACTOR  # as the bias estimate will
                candidates.append(Candidate(config, length, cost - _TRIAL_LENGTH * steps, steps))
        if any(candidate.length * steps <= 3 * (steps + 1) for candidate in candidates):
            break  # more steps could not cost less
    return sorted(candidates, key=lambda candidate: candidate.cost)[:1]


def _measure_accept_rate(geometry: Geometry, label: str, config: ChainConfig) -> TaskCoroutine[tuple[float, float]]:
    """The acceptance rate, and the gradients per draw."""
    stage, subset = geometry.stage, geometry.tuning_inputs.take_first(thresholds.SCREENING_INPUTS)
    count = len(subset.rows)
    block_size = stage.choose_block_size(40, count, block_count=4)
    make_operation = partial(DrawByMcmc, config=config)
    results = yield from stage.map_tuning_inputs(label, make_operation, subset, block_size, "quarter-period")
    accept_rate = sum(result.accept_sum for result in results) / config.length / count
    return accept_rate, sum(result.gradient_count for result in results) / count


def generate_pilot_candidates(geometry: Geometry, has_tail_mass: bool) -> TaskCoroutine[list[Candidate]]:
    """Chains from shifted pilot draws, which need no mode and come first, and from each upstream draw's own modes."""
    stage, laplace = geometry.stage, geometry.laplace_config
    assert geometry.pilot
    pilot_config, nuts_steps = yield from tune_pilot_config(
        stage, geometry.tuning_inputs, geometry.modes, geometry.pilot, geometry.funnels, has_tail_mass
    )
    if geometry.is_heterogeneous:  # the time to cross a conditional grows with the square of its width
        factor = min(
            (geometry.modes.max_scale_ratio / thresholds.MAX_SCALE_RATIO) ** 2, thresholds.GAUSSIAN_INIT_SAFETY_FACTOR
        )
        pilot_config = pilot_config._replace(safety_factor=factor)
    nuts = pilot_config.kernel
    is_mixture = laplace is not None and laplace.initialization == InitializationStrategy.MODE_MIXTURE
    if geometry.is_heterogeneous and not is_mixture:  # no fixed trajectory length suits all widths
        candidates = [Candidate(pilot_config, inf, 0, nuts_steps)]
    else:
        candidates = [Candidate(pilot_config._replace(kernel=nuts.to_jittered_hmc(nuts_steps)), inf, 0, nuts_steps / 2)]
        # Near a Gaussian, a longer trajectory only reaches the opposite side.
        hmc = nuts.to_quarter_period_hmc()
        if nuts_steps <= thresholds.NEAR_GAUSSIAN_NUTS_STEPS and hmc.steps <= thresholds.MAX_QUARTER_PERIOD_STEPS:
            candidates.append(Candidate(pilot_config._replace(kernel=hmc), inf, 0, hmc.steps))
    if laplace and (stage.dimension <= thresholds.MAX_HESSIAN_DIMENSION or is_mixture):
        laplace_nuts = laplace.kernel._replace(scale_moves=nuts.scale_moves)
        config = laplace._replace(
            kernel=laplace_nuts.to_jittered_hmc(thresholds.LAPLACE_TRAJECTORY_TIME / laplace_nuts.step_size),
            nuts_kernel=laplace_nuts,
            heavy_tailed_indices=pilot_config.heavy_tailed_indices,
            has_tail_mass=has_tail_mass,
        )
        candidates.append(Candidate(config, inf, 0, config.kernel.steps))
    candidates = yield from _screen_candidates(geometry, candidates)
    if min(candidate.length for candidate in candidates) <= thresholds.MAX_HMC_LENGTH:
        return candidates
    nuts_candidates = [
        candidate._replace(config=candidate.config._replace(kernel=candidate.config.nuts_kernel))
        for candidate in candidates
        if candidate.config.kernel.steps
    ]
    min_cost = min(candidate.cost for candidate in candidates)
    return candidates + (yield from _screen_candidates(geometry, nuts_candidates, min_cost))


def generate_adaptive_candidates(
    geometry: Geometry, pilot_config: ChainConfig, max_cost: float
) -> TaskCoroutine[list[Candidate]]:
    """A chain with a full warm-up for each upstream draw."""
    config = pilot_config._replace(
        initialization=InitializationStrategy.ADAPTIVE, kernel=pilot_config.nuts_kernel, safety_factor=1.0
    )
    return _screen_candidates(geometry, [Candidate(config, inf, 0, thresholds.ADAPTIVE_TRANSITION_COST)], max_cost)


def _screen_candidates(
    geometry: Geometry, candidates: list[Candidate], max_cost: float = inf
) -> TaskCoroutine[list[Candidate]]:
    """Bias estimates on few upstream draws, lengthened for each candidate until it mixes or cannot be the cheapest."""
    stage, subset, candidates = (
        geometry.stage,
        geometry.tuning_inputs.take_first(thresholds.SCREENING_INPUTS),
        list(candidates),
    )
    label, length, undecided = stage.run.make_label("screen"), thresholds.SCREENING_LENGTH, list(range(len(candidates)))
    while undecided:
        estimates = yield from run_coroutines(
            estimate_bias(
                stage, f"{label}-{k}-{length}", candidates[k].config, subset, length, candidates[k].transition_cost
            )
            for k in undecided
        )
        for k, estimate in zip(undecided, estimates, strict=True):
            candidates[k] = candidates[k].with_estimate(estimate, stage.draw_count)
        length *= thresholds.LENGTH_GROWTH
        max_length = thresholds.MAX_EXTRAPOLATION * length
        mixed_costs = [candidate.cost for candidate in candidates if candidate.length <= max_length]
        max_cost = min(max_cost, thresholds.CHILD_MAX_GRADIENTS_PER_DRAW, *mixed_costs)
        undecided = [
            k
            for k in undecided
            if candidates[k].length > max_length and max_length * candidates[k].transition_cost < max_cost
        ]
    return candidates
