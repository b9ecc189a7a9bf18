"""Immutable tuning parameters, as the C++ core reads them. Matrices hold one draw per column."""

from collections.abc import Sequence
from enum import IntEnum
from math import ceil, inf, pi
from typing import NamedTuple

import numpy as np

from cutstan.execution.task import FloatArray
from cutstan.inference import thresholds
from cutstan.settings import Options

EMPTY_MATRIX = np.empty((0, 0))
NO_INPUTS = np.empty((0, 1))
IDENTITY_TRANSFORM = np.empty(0)


class Inits(NamedTuple):
    values: FloatArray  # unconstrained; NaN, or all absent, where they are to be drawn within `radius` of zero
    radius: float = thresholds.DEFAULT_INIT_RADIUS


class AdaptationConfig(NamedTuple):
    iterations: int
    max_depth: int
    target_accept: float
    metric: str
    may_end_early: bool = False  # once the metric whitens held-out draws

    @staticmethod
    def from_options(options: Options, default_iterations: int) -> "AdaptationConfig":
        return AdaptationConfig(
            default_iterations if options.iter_warmup is None else options.iter_warmup,
            options.max_treedepth or thresholds.DEFAULT_MAX_DEPTH,
            options.adapt_delta or thresholds.DEFAULT_TARGET_ACCEPT,
            options.metric or "auto",
        )


class ScaleMove(NamedTuple):
    """Shifts a log scale by s, and scales its group's residuals from an affine mean subspace by exp(exponent * s)."""

    scale_index: int
    exponent: float
    group_indices: list[int]
    origin: FloatArray
    basis: FloatArray  # the projection on the subspace is basis @ dual_basis.T @ (q[group_indices] - origin)
    dual_basis: FloatArray
    small_scale_point: FloatArray = np.empty(
        0
    )  # maximizing from it, with `small_scale_sd` as metric, reaches the subspace
    small_scale_sd: FloatArray = np.empty(0)
    is_confirmed_funnel: bool = False  # whether probes found mass at scales far below the bulk's

    @property
    def has_exact_subspace(self) -> bool:
        """Whether the mean subspace was fitted, and was valid wherever it was tested."""
        return bool(self.small_scale_point.size)

    @staticmethod
    def about_group_mean(scale_index: int, exponent: float, group: Sequence[int]) -> "ScaleMove":
        ones = np.ones((len(group), 1))
        return ScaleMove(scale_index, exponent, list(group), np.zeros(len(group)), ones, ones / len(group))


ScaleMoves = tuple[ScaleMove, ...]


class KernelConfig(NamedTuple):
    """NUTS if `steps` is 0, and otherwise HMC with `steps`, plus or minus up to `step_jitter`."""

    step_size: float
    steps: int = 0
    step_jitter: int = 0
    max_depth: int = thresholds.DEFAULT_MAX_DEPTH
    nuts_probability: float = 0.0
    scale_moves: ScaleMoves = ()

    @staticmethod
    def for_quarter_period(steps: int, integration_time: float = pi / 2) -> "KernelConfig":
        """A quarter period takes a whitened Gaussian to an independent draw."""
        return KernelConfig(integration_time / steps, steps)

    @staticmethod
    def for_laplace_metric(dimension: int, adaptation: AdaptationConfig) -> "KernelConfig":
        """NUTS under the metric of a mode's Hessian, which needs no tuning."""
        step_size = min(thresholds.LAPLACE_MAX_STEP_SIZE, thresholds.LAPLACE_STEP_SIZE_FACTOR * dimension**-0.25)
        return KernelConfig(step_size, max_depth=adaptation.max_depth)

    def to_jittered_hmc(self, nuts_steps: float) -> "KernelConfig":
        """NUTS builds about twice the trajectory that it travels; this HMC travels as far with no waste."""
        steps = max(2, round(0.5 * nuts_steps))
        return self._replace(steps=steps, step_jitter=steps // 2, nuts_probability=thresholds.NUTS_PROBABILITY)

    def to_quarter_period_hmc(self) -> "KernelConfig":
        """HMC for a little over a quarter period, in steps shorter than this NUTS takes."""
        steps = ceil(thresholds.QUARTER_PERIOD_NUTS_TIME / self.step_size)
        return self._replace(
            step_size=thresholds.QUARTER_PERIOD_TIME / steps, steps=steps, nuts_probability=thresholds.NUTS_PROBABILITY
        )

    @property
    def report_name(self) -> str:
        return ("HMC" if self.steps else "NUTS") + (" with stretches" if self.scale_moves else "")


class ProposalMixture(NamedTuple):
    """For rejection sampling: Laplace's approximation, widened, and mixed with much wider Gaussians."""

    width: float
    tail_weight: float  # of the wider components together


class InitializationStrategy(IntEnum):
    """What a chain computes for its upstream draw before its first transition. Mirrors conditional/chain.hpp."""

    PILOT = 0  # nothing: a pilot draw, shifted to the predicted location
    MODE = 1
    LAPLACE = 2  # the mode and its Hessian
    MODE_MIXTURE = 3  # every mode, with its Hessian and mass
    ADAPTIVE = 4  # a full warm-up

    @property
    def report_name(self) -> str:
        return ("pilot starts", "own mode", "own curvature", "mode jumps", "own warm-up")[self]


class ChainConfig(NamedTuple):
    """All that a chain needs besides its upstream draw and its random stream."""

    initialization: InitializationStrategy
    metric: FloatArray
    predictor: FloatArray  # of the location
    kernel: KernelConfig
    nuts_kernel: KernelConfig  # for the transitions that use NUTS whatever `kernel` is
    adaptation: AdaptationConfig
    inits: Inits
    length: int = 1
    precision: FloatArray = np.empty(0)  # a predictor of the negative Hessian at the mode
    pilot_residuals: FloatArray = (
        EMPTY_MATRIX  # pilot draws less their predicted locations; else initial points are normal
    )
    pilot_gradients: FloatArray = EMPTY_MATRIX
    mode_initial_points: FloatArray = EMPTY_MATRIX  # from which maximization reaches each mode
    heavy_tailed_indices: tuple[int, ...] = ()
    has_tail_mass: bool = False  # a dozen sds or more from the mode
    safety_factor: float = 1.0  # on the estimated length, for the few slow chains that the estimate's averages hide
    max_lp_increase: float = inf  # along a chain; beyond it the chain restarts with a full warm-up
    max_lp_deficit: float = inf  # the same, of both ends of a chain below the log density at its center

    @property
    def report_name(self) -> str:
        return f"{self.kernel.report_name}, {self.initialization.report_name}"
