"""One typed request and result for each unit of work. Matrices hold one draw per column.

An operation with `inputs` and `first` gives column k the random stream `first + k`, so that the division into tasks
changes no draw. Results are stored by position: reordering fields needs a new SAMPLER_VERSION.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cutstan.execution.task import FloatArray
from cutstan.inference import _sampler
from cutstan.inference.config import AdaptationConfig, ChainConfig, Inits, ProposalMixture, ScaleMove, ScaleMoves
from cutstan.inference.diagnostics import Convergence, diagnose_chains
from cutstan.inference.worker import Invocation, Operation


class StageDescription(NamedTuple):
    dimension: int
    engine: str
    unconstrained_inits: FloatArray


@dataclass(frozen=True)
class DescribeStage(Operation[StageDescription]):
    inits: Mapping[str, Any]
    inputs: FloatArray | None
    result_type = StageDescription

    def run(self, call: Invocation) -> StageDescription:
        context, name, values = call.context, call.stage.name, np.empty(0)
        if self.inits:
            with context.lock:
                values = context.engines.unconstrain(call.stage, self.inits, self.inputs)
        return StageDescription(context.get_target(name).dimension, context.engines.used[name], values)


@dataclass(frozen=True)
class DiagnoseChains(Operation[Convergence]):
    columns: FloatArray
    chain_count: int
    result_type = Convergence
    needs_model = False

    def run(self, call: Invocation) -> Convergence:
        return diagnose_chains(self.columns, self.chain_count)


@dataclass(frozen=True)
class FindDependentOutputs(Operation[list[int]]):
    """The outputs that change with one unconstrained coordinate."""

    inputs: FloatArray
    point: FloatArray
    coordinate: int

    def run(self, call: Invocation) -> list[int]:
        return _sampler.find_dependent_outputs(call.density, self.inputs, self.point, self.coordinate)


class WarmupChain(NamedTuple):
    points: FloatArray  # from the second half of warm-up
    gradients: FloatArray
    metric: FloatArray
    iterations: int
    mean_lp: float
    log_evidence: float  # a rough estimate of its mode's mass, up to a constant


@dataclass(frozen=True)
class WarmUp(Operation[WarmupChain]):
    inputs: FloatArray
    inits: Inits
    adaptation: AdaptationConfig
    result_type = WarmupChain

    def run(self, call: Invocation) -> WarmupChain:
        return WarmupChain(*_sampler.warm_up(call.density, call.stream, self.inputs, self.inits, self.adaptation))


class StepSizeCalibration(NamedTuple):
    step_size: float
    mean_steps: float  # per transition of NUTS
    final_points: FloatArray


@dataclass(frozen=True)
class CalibrateStepSize(Operation[StepSizeCalibration]):
    inputs: FloatArray
    initial_points: FloatArray
    metric: FloatArray
    adaptation: AdaptationConfig
    result_type = StepSizeCalibration

    def run(self, call: Invocation) -> StepSizeCalibration:
        arguments = self.inputs, self.initial_points, self.metric, self.adaptation
        return StepSizeCalibration(*_sampler.calibrate_step_size(call.density, call.stream, *arguments))


@dataclass(frozen=True)
class EstimateJumpDistance(Operation[float]):
    """The expected squared jump distance of a scale move's scale coordinate."""

    inputs: FloatArray
    points: FloatArray
    move: ScaleMove

    def run(self, call: Invocation) -> float:
        return _sampler.estimate_jump_distance(call.density, call.stream, self.inputs, self.points, self.move)


@dataclass(frozen=True)
class DetectFunnels(Operation[ScaleMoves]):
    inputs: FloatArray
    centers: FloatArray  # a typical point for each upstream draw
    sd: FloatArray
    scale_indices: list[int]
    candidates: list[ScaleMove]

    def run(self, call: Invocation) -> ScaleMoves:
        arguments = self.inputs, self.centers, self.sd, self.scale_indices, self.candidates
        return tuple(ScaleMove(*fields) for fields in _sampler.detect_funnels(call.density, *arguments))

    def restore(self, stored: Any) -> ScaleMoves:
        return tuple(ScaleMove(*fields) for fields in stored)


@dataclass(frozen=True)
class EstimateLogMass(Operation[float]):
    """Laplace's estimate from the Hessian's diagonal, up to a constant."""

    point: FloatArray
    max_sd: FloatArray

    def run(self, call: Invocation) -> float:
        return _sampler.estimate_log_mass(call.density, self.point, self.max_sd)


class Optima(NamedTuple):
    points: FloatArray
    lp: FloatArray
    has_converged: FloatArray  # 1 or 0


@dataclass(frozen=True)
class MaximizeFromRandomPoints(Operation[Optima]):
    metric: FloatArray
    known_mode: FloatArray
    count: int
    result_type = Optima

    def run(self, call: Invocation) -> Optima:
        rows = _sampler.maximize_from_random_points(call.density, call.stream, self.metric, self.known_mode, self.count)
        return Optima(rows[:-2], rows[-2], rows[-1])


class ModeSearchResult(NamedTuple):
    """See geometry/mode_search.hpp."""

    metric: FloatArray
    mode_initial_points: FloatArray
    best_modes: FloatArray
    precisions: FloatArray
    min_precision: float
    new_mode_count: int
    is_multimodal: bool
    has_all_modes: bool


@dataclass(frozen=True)
class SearchModes(Operation[ModeSearchResult]):
    inputs: FloatArray
    first: int
    inits: Inits
    metric: FloatArray | None
    known_modes: FloatArray
    random_start_count: int
    result_type = ModeSearchResult

    def run(self, call: Invocation) -> ModeSearchResult:
        arguments = self.inputs, self.first, self.inits, self.metric, self.known_modes, self.random_start_count
        return ModeSearchResult(*_sampler.search_modes(call.density, call.stream, *arguments))


class GaussianFit(NamedTuple):
    metric: FloatArray
    origin: FloatArray
    is_hessian_per_draw: bool


@dataclass(frozen=True)
class FitGaussian(Operation[GaussianFit | None]):
    """None unless the conditional is Gaussian at every one of `inputs`."""

    inputs: FloatArray
    inits: Inits
    result_type = GaussianFit

    def run(self, call: Invocation) -> GaussianFit | None:
        fields = _sampler.fit_gaussian(call.density, call.stream, self.inputs, self.inits)
        return None if fields is None else GaussianFit(*fields)


class EnvelopeEvaluation(NamedTuple):
    """The rows of each sample are the squared distance from the mode, the log density less the mode's, and a weight."""

    importance_samples: FloatArray
    mcmc_samples: FloatArray
    initialization_cost: int  # in gradients
    mode_failure_count: int


@dataclass(frozen=True)
class EvaluateEnvelope(Operation[EnvelopeEvaluation]):
    inputs: FloatArray
    first: int
    config: ChainConfig
    transition_count: int
    result_type = EnvelopeEvaluation

    def run(self, call: Invocation) -> EnvelopeEvaluation:
        arguments = self.inputs, self.first, self.config, self.transition_count
        return EnvelopeEvaluation(*_sampler.evaluate_envelope(call.density, call.stream, *arguments))


class PairedChainSums(NamedTuple):
    """See conditional/bias.hpp."""

    difference: FloatArray
    difference_squares: FloatArray
    autocovariance: FloatArray
    autocovariance_squares: FloatArray
    stuck_fraction: FloatArray
    final_points: FloatArray
    final_gradients: FloatArray
    moments: FloatArray
    lp_increases: FloatArray
    lp_deficits: FloatArray
    initialization_cost: int
    transition_cost: int


@dataclass(frozen=True)
class RunPairedChains(Operation[PairedChainSums]):
    inputs: FloatArray
    first: int
    config: ChainConfig
    burn_in: int
    record_count: int
    stride: int
    result_type = PairedChainSums

    def run(self, call: Invocation) -> PairedChainSums:
        arguments = self.inputs, self.first, self.config, self.burn_in, self.record_count, self.stride
        return PairedChainSums(*_sampler.run_paired_chains(call.density, call.stream, *arguments))


class ChainSegment(NamedTuple):
    final_point: FloatArray
    divergence_count: int
    max_treedepth_count: int
    accept_sum: float
    gradient_count: int


@dataclass(frozen=True)
class RunChain(Operation[ChainSegment]):
    """The `rows` of a parent's chain, with each draw in `repeat` consecutive rows."""

    config: ChainConfig
    initial_point: FloatArray
    rows: range
    repeat: int
    result_type = ChainSegment

    def run(self, call: Invocation) -> ChainSegment:
        arguments = self.config, self.initial_point, self.rows.start, len(self.rows), self.repeat
        call.draws, fields = _sampler.run_chain(call.density, call.stream, *arguments)
        return ChainSegment(*fields)


class McmcStatistics(NamedTuple):
    drift: FloatArray  # the summed change in each feature over the second halves of the inner chains
    drift_squares: FloatArray
    divergence_count: int
    max_treedepth_count: int
    stuck_count: int
    retried_count: int
    accept_sum: float
    gradient_count: int


@dataclass(frozen=True)
class DrawByMcmc(Operation[McmcStatistics]):
    inputs: FloatArray
    first: int
    config: ChainConfig
    result_type = McmcStatistics

    def run(self, call: Invocation) -> McmcStatistics:
        call.draws, fields = _sampler.draw_by_mcmc(call.density, call.stream, self.inputs, self.first, self.config)
        return McmcStatistics(*fields)


class RejectionStatistics(NamedTuple):
    missing_weight: FloatArray  # by feature: the summed importance weight above 1, times the feature's size
    failure_count: int


@dataclass(frozen=True)
class DrawByRejection(Operation[RejectionStatistics]):
    inputs: FloatArray
    first: int
    config: ChainConfig
    proposal: ProposalMixture
    envelope_constant: float
    result_type = RejectionStatistics

    def run(self, call: Invocation) -> RejectionStatistics:
        arguments = self.inputs, self.first, self.config, self.proposal, self.envelope_constant
        call.draws, fields = _sampler.draw_by_rejection(call.density, call.stream, *arguments)
        return RejectionStatistics(*fields)


class DrawFailures(NamedTuple):
    failure_count: int
    first_failure: int  # a column of the inputs
    reason: str


@dataclass(frozen=True)
class DrawGaussian(Operation[DrawFailures]):
    inputs: FloatArray
    first: int
    fit: GaussianFit
    result_type = DrawFailures

    def run(self, call: Invocation) -> DrawFailures:
        call.draws, fields = _sampler.draw_gaussian(call.density, call.stream, self.inputs, self.first, *self.fit)
        return DrawFailures(*fields)


@dataclass(frozen=True)
class EvaluateProgram(Operation[DrawFailures]):
    inputs: FloatArray
    first: int
    result_type = DrawFailures

    def run(self, call: Invocation) -> DrawFailures:
        call.draws, fields = _sampler.evaluate_program(call.density, call.stream, self.inputs, self.first)
        return DrawFailures(*fields)
