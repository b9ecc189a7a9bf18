"""Groups warm-up chains by mode, and pools their metric."""

from collections.abc import Sequence

import numpy as np

from cutstan.execution.task import FloatArray
from cutstan.inference import _sampler, thresholds
from cutstan.inference.operations import WarmupChain


def group_by_mode(chains: Sequence[WarmupChain]) -> list[list[WarmupChain]]:
    """Groups the chains whose draws overlap in every coordinate, in order of decreasing mass."""
    modes: list[list[WarmupChain]] = []
    for chain in sorted(chains, key=lambda chain: -chain.log_evidence):
        overlapping_modes = (
            mode
            for mode in modes
            if any(not is_separated(other, chain.points.mean(axis=1), chain.points.std(axis=1)) for other in mode)
            and not all(_has_lower_density(chain, other) for other in mode)
        )
        if (mode := next(overlapping_modes, None)) is None:
            modes.append(mode := [])
        mode.append(chain)
    return modes


def is_separated(chain: WarmupChain, center: FloatArray, sd: FloatArray | None = None) -> bool:
    """Whether, in some coordinate, the chain's draws are far from a distribution with this center and sd."""
    chain_sd = chain.points.std(axis=1)
    limit = thresholds.MODE_SEPARATION_SDS * (chain_sd + (chain_sd if sd is None else sd))
    is_far = np.abs(chain.points.mean(axis=1) - center) > limit
    return chain.points.shape[1] >= thresholds.MIN_CHAIN_DRAWS and bool(is_far.any())


def _has_lower_density(chain: WarmupChain, other: WarmupChain) -> bool:
    """A wide minor mode can overlap the main one in every coordinate, but not in density."""
    margin = thresholds.NEGLIGIBLE_LOG_MASS + len(chain.points)
    return chain.mean_lp < other.mean_lp - margin and chain.log_evidence < other.log_evidence - margin


def filter_negligible_modes(chains: Sequence[WarmupChain], dimension: int) -> list[WarmupChain]:
    """Drops the chains in modes of negligible mass. The margin grows with the dimension, like the error."""
    min_evidence = max(chain.log_evidence for chain in chains) - thresholds.NEGLIGIBLE_LOG_MASS - dimension / 4
    kept = [chain for mode in group_by_mode(chains) if not mode[0].log_evidence < min_evidence for chain in mode]
    return [
        chain for chain in kept if not chain.log_evidence < min_evidence - thresholds.UNCONVERGED_LOG_MASS - dimension
    ]


def fit_pooled_metric(chains: Sequence[WarmupChain], kind: str) -> FloatArray:
    if chains[0].points.shape[1] < thresholds.MIN_METRIC_DRAWS:
        return chains[0].metric
    points = np.hstack([chain.points - chain.points.mean(axis=1, keepdims=True) for chain in chains])
    gradients = np.hstack([chain.gradients - chain.gradients.mean(axis=1, keepdims=True) for chain in chains])
    return _sampler.fit_metric(kind, points, gradients)
