"""Draws a nearly Gaussian conditional by rejection, under a fitted envelope that every draw then tests."""

from dataclasses import dataclass
from functools import partial
from math import inf, sqrt
from typing import NamedTuple

import numpy as np

from cutstan.execution.results import BiasRecord, StageReport
from cutstan.execution.scheduler import TaskCoroutine
from cutstan.inference import _sampler, thresholds
from cutstan.inference.child.geometry import Geometry
from cutstan.inference.child.interface import ChildDraws, Evidence, GeometryCache, Rejected
from cutstan.inference.config import EMPTY_MATRIX, ChainConfig, InitializationStrategy, ProposalMixture
from cutstan.inference.operations import DrawByRejection, EvaluateEnvelope
from cutstan.inference.stage import StageContext, TuningInputs

_PROPOSALS = [
    *(ProposalMixture(width, thresholds.LIGHT_TAIL_WEIGHT) for width in thresholds.LIGHT_WIDTHS),
    *(ProposalMixture(width, thresholds.HEAVY_TAIL_WEIGHT) for width in thresholds.HEAVY_WIDTHS),
]


class _Envelope(NamedTuple):
    config: ChainConfig
    proposal: ProposalMixture
    constants: list[float]  # for each of ENVELOPE_BIAS_LEVELS
    initialization_cost: float  # in gradients
    has_tail_mass: bool


@dataclass(frozen=True)
class RejectionSampler:
    name: str
    max_envelope_constant: float
    uses_transform: bool = False

    def sample(self, geometries: GeometryCache, evidence: Evidence) -> TaskCoroutine[ChildDraws | Rejected]:
        geometry = (
            yield from geometries.get_transformed(evidence) if self.uses_transform else geometries.get_with_modes()
        )
        if isinstance(geometry, str):
            return Rejected(geometry, evidence)
        if geometry.funnels:
            return Rejected("the conditional has a funnel", evidence)
        stage, configs = geometry.stage, list_rejection_configs(geometry)
        reason = "the options, the dimension or the modes rule out a Laplace proposal"
        for config in configs:
            is_last, max_constant = config is configs[-1], self.max_envelope_constant
            if not is_last:  # the last computes a Hessian per draw, which is cheaper and safer than a high envelope
                max_constant = min(thresholds.SHARED_HESSIAN_ENVELOPE_CONSTANT + stage.dimension / 2, max_constant)
            subset = geometry.tuning_inputs.take_first(thresholds.ENVELOPE_SCREENING_INPUTS)
            envelope = yield from _fit_envelope(stage, config, subset, 0)
            has_tail_mass = envelope.has_tail_mass
            if envelope.constants[0] < max_constant:
                stage.run.begin_phase("audit")
                envelope = yield from _fit_envelope(
                    stage, config, geometry.tuning_inputs, thresholds.ENVELOPE_NUTS_TRANSITIONS
                )
            if is_last and (has_tail_mass or envelope.has_tail_mass):
                evidence = evidence._replace(has_tail_mass=True)
            if not envelope.constants[0] < max_constant:
                reason = f"the envelope constant is {envelope.constants[0]:.3g}, and its limit is {max_constant:.3g}"
            elif draws := (yield from _draw_and_validate(geometry, envelope)):
                return draws
            else:
                reason = "a draw failed, or the draws' importance weights show a bias above the tolerance"
        return Rejected(reason, evidence)


def list_rejection_configs(geometry: Geometry) -> list[ChainConfig]:
    """The ways to compute the proposal, the cheapest first."""
    stage = geometry.stage
    if stage.dimension > thresholds.MAX_HESSIAN_DIMENSION or stage.options.inner_length or geometry.modes.is_multimodal:
        return []
    return [
        config._replace(
            initialization=min(config.initialization, InitializationStrategy.LAPLACE), mode_initial_points=EMPTY_MATRIX
        )
        for config in geometry.list_laplace_configs()
    ]


def _fit_envelope(
    stage: StageContext, config: ChainConfig, tuning_inputs: TuningInputs, transition_count: int
) -> TaskCoroutine[_Envelope]:
    label, input_count = stage.run.make_label("envelope"), len(tuning_inputs.rows)
    block_size = stage.choose_block_size(6 + 4 * transition_count, input_count, block_count=8)
    make_operation = partial(EvaluateEnvelope, config=config, transition_count=transition_count)
    results = yield from stage.map_tuning_inputs(label, make_operation, tuning_inputs, block_size)
    importance_samples = np.hstack([result.importance_samples for result in results])
    sample_sets = [importance_samples, np.hstack([result.mcmc_samples for result in results])]
    mcse, levels = 1 / sqrt(stage.draw_count), thresholds.ENVELOPE_BIAS_LEVELS
    squared_distances, _, weights = importance_samples
    is_in_tail = squared_distances > (thresholds.TAIL_DISTANCE + 3 * sqrt(stage.dimension)) ** 2
    has_tail_mass = bool(weights[is_in_tail].sum() > levels[0] * mcse * weights.sum())
    if any(result.mode_failure_count for result in results):
        return _Envelope(config, _PROPOSALS[0], [inf], 0, has_tail_mass)

    def find_constant(proposal: ProposalMixture, level: float = levels[0]) -> float:
        return _sampler.find_min_envelope_constant(sample_sets, stage.dimension, proposal, level * mcse)

    proposal = min(_PROPOSALS, key=find_constant)
    cost = sum(result.initialization_cost for result in results) / input_count
    return _Envelope(config, proposal, [find_constant(proposal, level) for level in levels], cost, has_tail_mass)


def _draw_and_validate(geometry: Geometry, envelope: _Envelope) -> TaskCoroutine[ChildDraws | None]:
    """None unless every draw succeeds and the bias that the draws show is within the tolerance."""
    stage, constant = geometry.stage, envelope.constants[0]
    make_operation = partial(
        DrawByRejection, config=envelope.config, proposal=envelope.proposal, envelope_constant=constant
    )
    cost = envelope.initialization_cost + constant
    blocks, results = yield from stage.draw_all_rows(stage.run.make_label("draws"), make_operation, cost)
    bias = float(np.max(sum(result.missing_weight for result in results))) / sqrt(stage.draw_count)
    if any(result.failure_count for result in results) or not bias <= thresholds.BIAS_TOLERANCE:
        return None
    return ChildDraws(blocks, _make_report(geometry, envelope, constant, bias))


def _make_report(geometry: Geometry, envelope: _Envelope, constant: float, bias: float) -> StageReport:
    method = f"rejection, {envelope.config.initialization.report_name}"
    record: BiasRecord = {
        "method": method,
        "inner_length": 0,
        "upstream_draws": len(geometry.tuning_inputs.rows),
        "bias": [*thresholds.ENVELOPE_BIAS_LEVELS],
        "proposals": envelope.constants,
        "passed": True,
    }
    return {
        "method": method,
        "proposals": constant,
        "bias_bound": bias,
        "warped": geometry.stage.is_transformed,
        "audits": [record],  # replaces any of inner chains, which are not comparable
    }
