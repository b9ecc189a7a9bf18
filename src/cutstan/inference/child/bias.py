"""Estimates how quickly an inner chain's initialization bias decays, and so how long the chain must be.

Two independent chains run at each tuning input. Their difference D(t) needs no knowledge of the conditional: its mean
is the bias left after t transitions, and its autocorrelation is the chains'. A bias too small to observe is bounded by
extrapolating the decay that can be observed.
"""

from collections.abc import Sequence
from functools import partial
from math import ceil, inf, isfinite, log, sqrt
from typing import NamedTuple

import numpy as np

from cutstan.execution.scheduler import TaskCoroutine
from cutstan.execution.task import FloatArray
from cutstan.inference import thresholds
from cutstan.inference.config import ChainConfig
from cutstan.inference.operations import McmcStatistics, PairedChainSums, RunPairedChains
from cutstan.inference.stage import StageContext, TuningInputs
from cutstan.plan import IntArray


class BiasTerm(NamedTuple):
    transition: int
    size: float  # in conditional sds, after that transition
    decay_rate: float  # per later transition; 1 if no decay was observed


class BiasEstimate(NamedTuple):
    terms: list[BiasTerm]  # the first is at transition 0
    observed_length: int
    slowest_coordinate: int
    initialization_cost: float  # in gradients
    transition_cost: float
    max_lp_increase: float  # see ChainConfig
    max_lp_deficit: float
    final_points: FloatArray  # two for each upstream draw
    final_gradients: FloatArray
    heavy_tailed_indices: list[int]
    has_gaussian_tails: bool  # no skewness or kurtosis that would slow a chain

    def bound_bias(self, length: int) -> float:
        """The bound in sds after `length` transitions."""
        return max(size * rate ** max(length - transition, 0) for transition, size, rate in self.terms)

    def get_required_length(self, draw_count: int) -> float:
        """The transitions that bring the bias below BIAS_TOLERANCE."""
        if any(term.decay_rate >= 1 for term in self.terms):
            return inf
        tolerance = thresholds.BIAS_TOLERANCE / sqrt(draw_count)
        lengths = (start + log(tolerance / size) / log(rate) for start, size, rate in self.terms if size > tolerance)
        return max(ceil(max(lengths, default=2)), 2)


class Candidate(NamedTuple):
    """A chain configuration with its estimated cost."""

    config: ChainConfig
    length: float  # infinite if its chains were not seen to mix
    initialization_cost: float  # in gradients
    transition_cost: float
    estimate: BiasEstimate | None = None  # the latest
    failed_estimate_count: int = 0  # on all the tuning inputs

    @property
    def cost(self) -> float:
        return self.initialization_cost + self.length * self.transition_cost

    def with_estimate(self, estimate: BiasEstimate, draw_count: int) -> "Candidate":
        return self._replace(
            length=estimate.get_required_length(draw_count),
            initialization_cost=estimate.initialization_cost,
            transition_cost=estimate.transition_cost,
            estimate=estimate,
        )


def estimate_bias(
    stage: StageContext,
    label: str,
    config: ChainConfig,
    tuning_inputs: TuningInputs,
    length: int,
    transition_cost: float,
) -> TaskCoroutine[BiasEstimate]:
    """Observes paired chains for at least `length` transitions. The decay rates include the safety factors."""
    stride = ceil(length / thresholds.MAX_RECORD_COUNT)
    burn_in, pair_count = max(thresholds.MIN_BURN_IN, length // 2), len(tuning_inputs.rows)
    pair_cost = transition_cost * (2 * length + burn_in) + 20
    # Each block returns sums as large as a few dozen draws, so there are never many.
    block_size = max(stage.choose_block_size(pair_cost, pair_count, block_count=8), pair_count // 64)
    make_operation = partial(
        RunPairedChains, config=config, burn_in=burn_in, record_count=ceil(length / stride) + 1, stride=stride
    )
    blocks = yield from stage.map_tuning_inputs(label, make_operation, tuning_inputs, block_size)
    estimate = _fit_decay(blocks, pair_count, stride, stage.dimension)
    factor = _choose_safety_factor(stage, config, estimate)
    return estimate._replace(
        terms=[term._replace(decay_rate=term.decay_rate ** (1 / factor)) for term in estimate.terms]
    )


def _choose_safety_factor(stage: StageContext, config: ChainConfig, estimate: BiasEstimate) -> float:
    # Moves are accepted as readily when the chains never reach a long tail, so the shape itself must be Gaussian too.
    is_near_gaussian = (
        config.kernel.steps in (1, 2)
        and not config.kernel.step_jitter
        and estimate.has_gaussian_tails
        and estimate.terms[0].size <= thresholds.ASSUMED_INITIAL_BIAS
    )
    # A Gaussian initial point on any other shape is wrong in the same way at every draw, and most wrong for the few
    # upstream draws whose chains are slowest, which the averages hide.
    factor = (
        config.safety_factor
        if config.pilot_residuals.size or is_near_gaussian
        else thresholds.GAUSSIAN_INIT_SAFETY_FACTOR
    )
    # A transform speeds up the bulk, but not the tails that it was not fitted to. Only long chains show those.
    if stage.is_transformed and isfinite(length := estimate.get_required_length(stage.draw_count)):
        factor = max(
            factor, min(thresholds.TRANSFORM_SAFETY_FACTOR, 1 + thresholds.TRANSFORM_EXTRA_TRANSITIONS / length)
        )
    return factor


def _fit_decay(blocks: Sequence[PairedChainSums], pair_count: int, stride: int, dimension: int) -> BiasEstimate:
    def average(sums: list[FloatArray]) -> FloatArray:
        return np.sum(sums, axis=0) / pair_count  # type: ignore[no-any-return]

    def compute_magnitude_and_error(sums: list[FloatArray], squares: list[FloatArray]) -> tuple[FloatArray, FloatArray]:
        mean = average(sums)
        return np.abs(mean), np.sqrt(np.maximum(average(squares) - mean**2, 0) / (pair_count - 1))

    # Each is (features x records).
    difference, difference_error = compute_magnitude_and_error(
        [block.difference for block in blocks], [block.difference_squares for block in blocks]
    )
    autocovariance, autocovariance_error = compute_magnitude_and_error(
        [block.autocovariance for block in blocks], [block.autocovariance_squares for block in blocks]
    )
    variance = np.maximum(autocovariance[:, :1], 1e-3)
    autocorrelation = autocovariance[:, 1:] / variance
    lags = stride * np.arange(1, autocorrelation.shape[1] + 1)
    critical_z = sqrt(2 * log(100 * difference.size)) * (1 + 4 / pair_count)  # for the largest of so many estimates
    rates = _estimate_decay_rates(autocorrelation, autocovariance_error[:, 1:] / variance, lags, critical_z)

    biases = np.where(difference > critical_z * difference_error, difference, 0).max(axis=0)
    biases[0] = max(biases[0], thresholds.ASSUMED_INITIAL_BIAS)
    # A chain that never moved keeps all its initial bias.
    biases[1:] = np.maximum(biases[1:], average([block.stuck_fraction for block in blocks])[1:])
    terms = [BiasTerm(int(stride * t), float(biases[t]), float(rates.max())) for t in np.flatnonzero(biases)]

    slowdown = _estimate_tail_slowdown(average([block.moments for block in blocks]), pair_count)
    times = -1 / np.log(np.minimum(rates[:-1].reshape(2, -1).max(axis=0), 1 - 1e-9))  # of relaxation, by coordinate
    times += np.maximum(times - 1, 0) * (slowdown - 1)  # a chain that mixes in one transition does not diffuse
    terms.append(BiasTerm(0, thresholds.ASSUMED_TAIL_BIAS, float(np.exp(-1 / times.max()))))
    observed_length = int(lags[-1])
    return BiasEstimate(
        terms=terms,
        observed_length=observed_length,
        slowest_coordinate=int(np.argmax((autocorrelation.sum(axis=1) + difference.sum(axis=1))[:-1])) % dimension,
        initialization_cost=sum(block.initialization_cost for block in blocks) / pair_count,
        transition_cost=sum(block.transition_cost for block in blocks) / pair_count / observed_length,
        max_lp_increase=_compute_outlier_limit(np.hstack([block.lp_increases for block in blocks])),
        max_lp_deficit=_compute_outlier_limit(np.hstack([block.lp_deficits for block in blocks])),
        final_points=np.hstack([block.final_points for block in blocks]),
        final_gradients=np.hstack([block.final_gradients for block in blocks]),
        heavy_tailed_indices=np.flatnonzero(slowdown > thresholds.HEAVY_TAIL_SLOWDOWN).tolist(),
        has_gaussian_tails=bool(slowdown.max() <= 1),
    )


def _estimate_decay_rates(
    autocorrelation: FloatArray, error: FloatArray, lags: IntArray, critical_z: float
) -> FloatArray:
    """By feature: the rate at which the autocorrelation first falls to the noise, or slower if a later lag shows it."""
    upper_bound = np.clip(autocorrelation + error, thresholds.MIN_AUTOCORRELATION, 1)
    noise = np.maximum(thresholds.NOISE_AUTOCORRELATION, (sqrt(2 * log(2 * len(autocorrelation))) + 0.3) * error)
    has_decayed = (autocorrelation < noise) & (upper_bound < thresholds.MAX_DECAYED_AUTOCORRELATION)
    first = has_decayed.argmax(axis=1)
    rates = np.where(has_decayed.any(axis=1), upper_bound[np.arange(len(first)), first] ** (1 / lags[first]), 1)
    lower_bound = np.clip(autocorrelation - critical_z * error, 0, 1)
    rates = np.maximum(rates, (lower_bound ** (1 / lags)).max(axis=1))
    return np.where(np.isnan(rates), 1, rates)  # a chain that overflowed shows no decay


def _compute_outlier_limit(values: FloatArray) -> float:
    """A limit well above what the paired chains showed, even if a few of them were outliers themselves."""
    extreme = min(values.max(), thresholds.OUTLIER_DECILE_FACTOR * np.quantile(values, 0.9, method="higher"))
    return thresholds.OUTLIER_FACTOR * float(extreme) + thresholds.OUTLIER_MARGIN


def _estimate_tail_slowdown(moments: FloatArray, pair_count: int) -> FloatArray:
    """How much more slowly each coordinate's tail fills than its bulk mixes; paired chains are too few to show it.

    A diffusion with coefficient D relaxes at D / sd^2 in the bulk, but at D / (4 b^2) in an exponential tail of scale
    b. Such a tail gives a skewness of about 2 (b / sd)^3 and an excess kurtosis of 6 (b / sd)^4.
    """
    mean, square, cube, fourth = moments.T
    variance = np.maximum(square - mean**2, 1e-12)
    skewness = np.abs(cube - 3 * mean * square + 2 * mean**3) / variance**1.5
    kurtosis = (fourth - 4 * mean * cube + 6 * mean**2 * square - 3 * mean**4) / variance**2 - 3
    ratio_by_skewness = (np.maximum(skewness - 2 / sqrt(pair_count), 0) / 2) ** (2 / 3)
    ratio_by_kurtosis = np.sqrt(np.maximum(kurtosis - 8 / sqrt(pair_count), 0) / 6)
    slowdown: FloatArray = np.clip(
        4 * np.maximum(ratio_by_skewness, ratio_by_kurtosis), 1, thresholds.MAX_TAIL_SLOWDOWN
    )
    return slowdown


def measure_late_drift(blocks: Sequence[McmcStatistics]) -> tuple[float, int]:
    """How far all inner chains moved in their second halves, beyond chance and in MCSE units; and in which feature."""
    drift, squares = sum(block.drift for block in blocks), sum(block.drift_squares for block in blocks)
    scores = np.abs(drift) / np.sqrt(np.maximum(squares, 1e-300))
    return sqrt(2) * (float(scores.max()) - sqrt(2 * log(1000 * scores.size))), int(scores[:-1].argmax())
