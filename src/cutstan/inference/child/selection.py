"""Samples a child with the first conditional sampler that applies and whose draws pass validation."""

from math import isfinite

from cutstan.execution.draw_table import Block
from cutstan.execution.scheduler import TaskCoroutine
from cutstan.inference import thresholds
from cutstan.inference.child.gaussian import GaussianSampler
from cutstan.inference.child.interface import ConditionalSampler, Evidence, GeometryCache, Rejected, ValidationFailure
from cutstan.inference.child.mcmc import (
    AdaptiveSampler,
    McmcSampler,
    QuarterPeriodSampler,
    TransformedMcmcSampler,
    UnvalidatedSampler,
)
from cutstan.inference.child.rejection import RejectionSampler
from cutstan.inference.stage import StageContext

# In order of increasing cost per draw.
SAMPLERS: tuple[ConditionalSampler, ...] = (
    GaussianSampler(),
    RejectionSampler("rejection", thresholds.LOW_ENVELOPE_CONSTANT),
    QuarterPeriodSampler(),
    RejectionSampler("transformed rejection", thresholds.HIGH_ENVELOPE_CONSTANT, uses_transform=True),
    TransformedMcmcSampler(),
    RejectionSampler("high-envelope rejection", thresholds.HIGH_ENVELOPE_CONSTANT),
    McmcSampler(),
    AdaptiveSampler(),
    UnvalidatedSampler(),
)
_REPARAMETERIZE_ADVICE = (
    "Try a non-centred parameterisation or firmer priors, or order the components of a mixture. "
    "Check that the module is proper given its upstream values."
)


def sample_child(stage: StageContext) -> TaskCoroutine[list[Block]]:
    run, geometries, evidence = stage.run, GeometryCache(stage), Evidence()
    run.report |= {"inner_length": 0, "bias_bound": 0.0, "divergences": 0, "treedepth_hits": 0}
    run.report |= {"stuck_draws": 0, "retried_draws": 0, "audits": [], "rejected_samplers": []}
    for sampler in SAMPLERS:
        run.begin_phase("tuning")
        outcome = yield from sampler.sample(geometries, evidence)
        if isinstance(outcome, Rejected):
            run.report["rejected_samplers"].append({"sampler": sampler.name, "reason": outcome.reason})
            evidence = outcome.evidence
            continue
        run.report |= outcome.report
        if outcome.failure:
            yield from _report_failure(geometries, outcome.failure)
        return outcome.blocks
    raise AssertionError("the last sampler is never rejected")


def _report_failure(geometries: GeometryCache, failure: ValidationFailure) -> TaskCoroutine[None]:
    stage, variable, advice = geometries.stage, "", _REPARAMETERIZE_ADVICE
    if failure.estimate and failure.coordinate is not None:
        inputs = (yield from geometries.get_with_modes()).tuning_inputs.inputs[:, 0]
        point, fixed_length = failure.estimate.final_points[:, 0], stage.options.inner_length
        variable = yield from stage.find_variable_for_coordinate(inputs, point, failure.coordinate)
        if fixed_length and isfinite(required := failure.estimate.get_required_length(stage.draw_count)):
            advice = f"Leave inner_length unset, or raise it to {max(required, 2 * fixed_length):.0f}."
    stage.run.add_failure(variable, failure.problem, advice)
