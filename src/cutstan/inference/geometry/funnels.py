"""Detects the shapes that Hamiltonian moves cross slowly: funnels and heavy tails."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from cutstan.execution.scheduler import TaskCoroutine, run_task, run_tasks
from cutstan.execution.task import FloatArray, Task
from cutstan.inference import thresholds
from cutstan.inference.config import ScaleMove, ScaleMoves
from cutstan.inference.operations import DetectFunnels, EstimateJumpDistance, WarmupChain
from cutstan.inference.stage import StageContext


class DrawsWithGradients(NamedTuple):
    points: FloatArray
    gradients: FloatArray
    inputs: FloatArray


def detect_funnels(
    stage: StageContext,
    inputs: FloatArray,
    centers: FloatArray,
    sd: FloatArray,
    scale_indices: Sequence[int],
    candidates: Sequence[ScaleMove] = (),
) -> TaskCoroutine[ScaleMoves]:
    """Probes for the funnels of centered hierarchies. `inputs` and `centers` have a column for each upstream draw."""
    if stage.dimension < thresholds.MIN_FUNNEL_DIMENSION:
        return ()
    operation = DetectFunnels(inputs, centers, sd, list(scale_indices), list(candidates))
    return (yield from run_task(stage.make_task(stage.run.make_label("funnels"), operation)))


def detect_funnels_near_chains(
    stage: StageContext, chains: Sequence[WarmupChain], inputs: FloatArray
) -> TaskCoroutine[ScaleMoves]:
    """`inputs` has a column for each chain."""
    if not _can_show_funnel(stage, chains):
        return ()
    sd = np.mean([chain.points.std(axis=1) for chain in chains], axis=0)
    # A scale's gradient sums over its group, so it varies far more than the scale's own sd implies.
    gradient_variation = sd * np.mean([chain.gradients.std(axis=1) for chain in chains], axis=0)
    scale_indices = np.argsort(-gradient_variation, kind="stable")[: thresholds.MAX_PROBED_SCALES].tolist()
    # Under a prior with heavy tails the gradients level off, and only the draws suggest the funnel.
    candidates = _propose_scale_moves(
        np.hstack([chain.points for chain in chains]), np.hstack([chain.gradients for chain in chains])
    )
    largest_groups = [next(moves) for _, moves in groupby(candidates, key=lambda move: move.scale_index)][:2]
    # Each chain's draw that is most typical in the likeliest scales.
    centers = np.column_stack(
        [
            chain.points[:, np.abs(_standardize(chain.points[scale_indices[:4]])).max(axis=0).argmin()]
            for chain in chains
        ]
    )
    return (yield from detect_funnels(stage, inputs, centers, sd, scale_indices, largest_groups))


def select_scale_moves(
    stage: StageContext,
    label: str,
    chains: Sequence[WarmupChain],
    inputs: FloatArray,
    funnels: ScaleMoves,
    min_jump_ratio: float,
    *extra_draws: DrawsWithGradients,
) -> TaskCoroutine[ScaleMoves]:
    """The moves for `funnels`, and any other efficient ones that the draws suggest. `inputs` has a column per chain.

    A wrong choice costs time and never correctness: each move is Metropolis.
    """
    if not _can_show_funnel(stage, chains):
        return funnels
    thinned = [(chain.points[:, ::2], chain.gradients[:, ::2]) for chain in chains]
    parts = [(points, gradients, inputs[:, [k] * points.shape[1]]) for k, (points, gradients) in enumerate(thinned)]
    draws = DrawsWithGradients(*map(np.hstack, zip(*parts, *extra_draws, strict=True)))
    exact_scales = {funnel.scale_index for funnel in funnels if funnel.has_exact_subspace}
    moves = [
        move for move in _propose_scale_moves(draws.points, draws.gradients) if move.scale_index not in exact_scales
    ]

    def make_trial(index: int, move: ScaleMove) -> Task[float]:
        """From the fifth of the draws with the smallest scale, where the move is needed."""
        order = np.argsort(move.exponent * draws.points[move.scale_index], kind="stable")
        columns = order[np.linspace(0, len(order) // 5, thresholds.SCALE_MOVE_TRIAL_POINTS).astype(int)]
        operation = EstimateJumpDistance(draws.inputs[:, columns], draws.points[:, columns], move)
        return stage.make_task(f"{label}-scale-move{index}", operation)

    distances = yield from run_tasks(make_trial(index, move) for index, move in enumerate(moves))
    best_moves: dict[int, ScaleMove] = {}
    for distance, move in sorted(zip(distances, moves, strict=True), key=lambda pair: pair[0]):
        nuts_distance = np.mean([np.mean(np.diff(chain.points[move.scale_index]) ** 2) for chain in chains])
        if distance > min_jump_ratio * nuts_distance:
            best_moves[move.scale_index] = move
    return (*funnels, *best_moves.values())


def find_heavy_tailed_indices(chains: Sequence[WarmupChain]) -> tuple[int, ...]:
    """The coordinates whose mean absolute deviation is small relative to their sd."""
    points = np.stack([chain.points for chain in chains], axis=1)
    ratios = np.abs(points - np.median(points, axis=2, keepdims=True)).mean(axis=2) / points.std(axis=2)
    return tuple(np.flatnonzero(ratios.mean(axis=1) < thresholds.HEAVY_TAIL_DEVIATION_RATIO).tolist())


def is_right_skewed(chains: Sequence[WarmupChain]) -> bool:
    """Whether some coordinate has a long upper tail, which a lower bound's exp() makes longer still."""
    scores = _standardize(np.hstack([chain.points for chain in chains]))
    return bool(
        (scores**3).mean(axis=1).max()
        > thresholds.MIN_RIGHT_SKEWNESS + thresholds.RIGHT_SKEWNESS_SLOPE * np.log(len(scores))
    )


def _can_show_funnel(stage: StageContext, chains: Sequence[WarmupChain]) -> bool:
    return (
        stage.dimension >= thresholds.MIN_FUNNEL_DIMENSION and chains[0].points.shape[1] >= thresholds.MIN_CHAIN_DRAWS
    )


def _propose_scale_moves(points: FloatArray, gradients: FloatArray) -> list[ScaleMove]:
    """As a funnel's scale falls its group's gradients grow, so their log magnitudes correlate with the log scale."""
    scores, log_magnitudes = _standardize(points), _standardize(np.log(np.abs(gradients) + 1e-300))
    dimension, draw_count = scores.shape
    min_correlation = max(
        thresholds.MIN_FUNNEL_CORRELATION + 2 / np.sqrt(draw_count),
        thresholds.FUNNEL_NOISE_FACTOR * np.sqrt(2 * np.log(dimension) / draw_count),
    )
    # einsum, unlike a matrix product, sums in an order that does not depend on the number of threads.
    total_correlations = np.abs(np.einsum("ik,k->i", scores, log_magnitudes.sum(axis=0)))
    moves = []
    for scale_index in np.argsort(-total_correlations, kind="stable")[: thresholds.MAX_CANDIDATE_SCALES].tolist():
        correlations = np.einsum("ik,k->i", log_magnitudes, scores[scale_index]) / draw_count
        correlations[scale_index] = 0
        sign = np.sign(correlations[np.argmax(np.abs(correlations))])
        second_largest = np.sort(sign * correlations)[-2]
        if second_largest < min_correlation:
            continue
        # In a small group a chance omission matters, and in a large one a chance inclusion, so try several thresholds.
        groups = {
            tuple(np.flatnonzero(sign * correlations > fraction * second_largest).tolist())
            for fraction in (0, 0.25, 0.5)
        }
        moves += [
            ScaleMove.about_group_mean(scale_index, -float(sign) * exponent, group)
            for group in sorted(groups, key=len, reverse=True)
            for exponent in (1, 0.5)  # the scale is an sd or a variance
        ]
    return moves


def _standardize(values: FloatArray) -> FloatArray:
    centered = values - values.mean(axis=1, keepdims=True)
    scores: FloatArray = np.nan_to_num(centered / centered.std(axis=1, keepdims=True), posinf=0, neginf=0)
    return scores
