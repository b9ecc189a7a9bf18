"""A parent's warm-up, and the search for what its chains may have missed: funnels and other modes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cutstan.execution.scheduler import TaskCoroutine, run_task, run_tasks
from cutstan.execution.task import FloatArray
from cutstan.inference import thresholds
from cutstan.inference.config import NO_INPUTS, AdaptationConfig, Inits, ScaleMoves
from cutstan.inference.geometry.funnels import detect_funnels_near_chains, is_right_skewed
from cutstan.inference.geometry.improper import check_flat_directions
from cutstan.inference.geometry.modes import filter_negligible_modes, group_by_mode, is_separated
from cutstan.inference.geometry.transforms import fit_transform, noncenter_funnels
from cutstan.inference.operations import EstimateLogMass, MaximizeFromRandomPoints, WarmUp, WarmupChain
from cutstan.inference.stage import StageContext


class ParentGeometry(NamedTuple):
    stage: StageContext  # with the transform that was fitted, if any
    modes: list[list[WarmupChain]]  # the chains by mode, in the stage's coordinates
    funnels: ScaleMoves  # those that the transform does not remove
    is_right_skewed: bool  # before the transform removed the skew


def warm_up_parent(
    stage: StageContext, label: str, chain_count: int, adaptation: AdaptationConfig
) -> TaskCoroutine[ParentGeometry]:
    chains = yield from _warm_up_chains(stage, label, [stage.inits] * chain_count, adaptation)
    funnels = yield from _detect_main_mode_funnels(stage, chains)
    if noncentered := noncenter_funnels(stage, chains, funnels):  # now the chains can reach the small scales
        (stage, chains), funnels = noncentered, ()
        inits = [Inits(chain.points[:, -1]) for chain in chains]
        chains = yield from _warm_up_chains(stage, f"{label}-noncentered", inits, adaptation)
    other_chains = yield from _warm_up_other_modes(stage, label, chains, adaptation)
    if other_chains and len(group_by_mode(chains + other_chains)) > len(group_by_mode(chains)):
        funnels = yield from _detect_main_mode_funnels(stage, chains + other_chains)
    modes = group_by_mode(filter_negligible_modes(chains + other_chains, stage.dimension))
    is_skewed = is_right_skewed(modes[0])
    # A transform would speed up the bulk, and so hide how slowly a funnel mixes.
    if len(modes) == 1 and not funnels and (transformed := fit_transform(stage, modes[0], [0] * len(modes[0]))):
        stage, modes[0] = transformed
    return ParentGeometry(stage, modes, funnels, is_skewed)


def _warm_up_chains(
    stage: StageContext, label: str, chain_inits: Sequence[Inits], adaptation: AdaptationConfig
) -> TaskCoroutine[list[WarmupChain]]:
    chains = yield from run_tasks(
        stage.make_task(f"{label}-{k}", WarmUp(NO_INPUTS, inits, adaptation)) for k, inits in enumerate(chain_inits)
    )
    yield from check_flat_directions(stage, chains, NO_INPUTS[:, 0])
    return chains


def _detect_main_mode_funnels(stage: StageContext, chains: Sequence[WarmupChain]) -> TaskCoroutine[ScaleMoves]:
    main_mode = group_by_mode(filter_negligible_modes(chains, stage.dimension))[0]
    return detect_funnels_near_chains(stage, main_mode, np.empty((0, len(main_mode))))


def _warm_up_other_modes(
    stage: StageContext, label: str, chains: Sequence[WarmupChain], adaptation: AdaptationConfig
) -> TaskCoroutine[list[WarmupChain]]:
    """A few chains often all converge to one minor mode. Maximizing from many more points is cheap, and finds others.

    A user who gives initial values has chosen the mode.
    """
    if stage.inits.values.size or adaptation.iterations < thresholds.MIN_WARMUP_FOR_MODE_SEARCH:
        return []
    best_chain, new_chains = max(chains, key=lambda chain: chain.log_evidence), list[WarmupChain]()
    narrow_modes, dimension = _NarrowModeFilter(stage, best_chain), stage.dimension
    is_cheap = stage.gradient_weight <= thresholds.CHEAP_GRADIENT_WEIGHT and dimension <= thresholds.CHEAP_DIMENSION
    for count in thresholds.CHEAP_RANDOM_START_COUNTS if is_cheap else thresholds.RANDOM_START_COUNTS:
        operation = MaximizeFromRandomPoints(best_chain.metric, best_chain.points.mean(axis=1), count)
        results = yield from run_tasks(
            stage.make_task(f"{label}-maximize{count}-{k}", operation) for k in range(thresholds.MODE_SEARCH_TASK_COUNT)
        )
        points, lp, has_converged = map(np.hstack, zip(*results, strict=True))
        escaped_count = 0  # of chains that left their optimum, as they do from a funnel's small scales
        for k in np.argsort(-lp, kind="stable"):
            point, is_mode, known_chains = points[:, k], has_converged[k] > 0, [*chains, *new_chains]
            lp_gain = lp[k] - max(chain.mean_lp for chain in known_chains)
            min_gain = (
                -thresholds.MAX_LOWER_MODE_GAP - dimension
                if is_mode
                else thresholds.MIN_HIGHER_MODE_GAP + 2 * dimension
            )
            if not lp_gain > min_gain:
                continue
            is_higher = lp_gain > thresholds.MIN_HIGHER_MODE_GAP + dimension
            is_new = (is_mode and is_higher) or all(is_separated(chain, point) for chain in known_chains)
            if not is_new or (is_higher and (yield from narrow_modes.is_negligible(point))):
                continue
            if len(new_chains) <= thresholds.MAX_MODE_COUNT and escaped_count < thresholds.MAX_ESCAPED_CHAINS:
                task = stage.make_task(f"{label}-mode{len(new_chains)}", WarmUp(NO_INPUTS, Inits(point), adaptation))
                new_chains.append((yield from run_task(task)))
                escaped_count += len(group_by_mode([*chains, *new_chains])) == len(group_by_mode(known_chains))
        if len(group_by_mode([*chains, *new_chains])) == 1:
            break
    return new_chains


class _NarrowModeFilter:
    """Recognizes optima of high density and negligible mass, as at a funnel's small scales. Warm-up is slow there."""

    def __init__(self, stage: StageContext, chain: WarmupChain) -> None:
        self._stage, self._mean, self._sd = stage, chain.points.mean(axis=1), chain.points.std(axis=1) + 1e-300
        inverse_sd = chain.gradients.std(axis=1) + 1 / self._sd / thresholds.MAX_MODE_WIDTH_RATIO
        self._log_mass = chain.mean_lp + stage.dimension / 2 - np.log(inverse_sd).sum()
        self._negligible: set[tuple[int, bool]] = set()  # each by its most extreme coordinate, and that one's sign

    def is_negligible(self, point: FloatArray) -> TaskCoroutine[bool]:
        scores = (point - self._mean) / self._sd
        coordinate = int(np.abs(scores).argmax())
        direction = coordinate, bool(scores[coordinate] > 0)
        if direction not in self._negligible:
            operation = EstimateLogMass(point, thresholds.MAX_MODE_WIDTH_RATIO * self._sd)
            log_mass = yield from run_task(self._stage.make_task(self._stage.run.make_label("log-mass"), operation))
            if log_mass < self._log_mass - thresholds.NEGLIGIBLE_LOG_MASS:
                self._negligible.add(direction)
        return direction in self._negligible
