"""Fits coordinates in which a stage's posterior is nearer to a Gaussian."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cutstan.execution.task import FloatArray
from cutstan.inference import _sampler, thresholds
from cutstan.inference.config import ScaleMoves
from cutstan.inference.operations import WarmupChain
from cutstan.inference.stage import StageContext

Transformed = tuple[StageContext, list[WarmupChain]]  # the stage and the chains, both in the new coordinates


def fit_transform(
    stage: StageContext, chains: Sequence[WarmupChain], input_indices: Sequence[int]
) -> Transformed | None:
    """Extends the stage's transform. None if that does not help.

    The chains share one mode. Adjacent ones with the same entry in `input_indices` share an upstream draw.
    """
    draw_count = sum(chain.points.shape[1] for chain in chains)
    if draw_count < thresholds.MIN_TRANSFORM_DRAWS:
        return None
    stride = max(
        1, draw_count // max(thresholds.MIN_TRANSFORM_DRAWS, thresholds.MAX_TRANSFORM_VALUES // stage.dimension)
    )
    points = [chain.points[:, ::stride] for chain in chains]
    gradients = [chain.gradients[:, ::stride] for chain in chains]
    lengths = np.bincount(input_indices, [part.shape[1] for part in points]).astype(int).tolist()
    added, composed = _sampler.fit_transform(stage.transform, np.hstack(points), np.hstack(gradients), lengths)
    return _change_coordinates(stage, chains, added, composed) if added.size else None


def noncenter_funnels(stage: StageContext, chains: Sequence[WarmupChain], funnels: ScaleMoves) -> Transformed | None:
    """None unless there are funnels, each has an exact mean subspace, and no two share a coordinate."""
    coordinates = [index for funnel in funnels for index in (funnel.scale_index, *funnel.group_indices)]
    if (
        not funnels
        or not all(funnel.has_exact_subspace for funnel in funnels)
        or len({*coordinates}) < len(coordinates)
    ):
        return None
    points = np.hstack([chain.points for chain in chains])
    transform = _sampler.make_noncentering_transform(funnels, [points[funnel.scale_index].mean() for funnel in funnels])
    return _change_coordinates(stage, chains, transform, transform)


def _change_coordinates(
    stage: StageContext, chains: Sequence[WarmupChain], added: FloatArray, composed: FloatArray
) -> Transformed:
    inner_chains = []
    for chain in chains:
        points, gradients = _sampler.invert_transform(added, chain.points, chain.gradients)
        inner_chains.append(chain._replace(points=points, gradients=gradients))
    inits = stage.inits
    if inits.values.size:  # the user chose the mode that the chains are in
        inits = inits._replace(values=np.where(np.isnan(inits.values), np.nan, inner_chains[0].points[:, -1]))
    return replace(stage, transform=composed, inits=inits), inner_chains
