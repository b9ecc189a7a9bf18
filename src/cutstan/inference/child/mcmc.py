"""The conditional samplers that run an inner chain for each draw."""

from cutstan.execution.scheduler import TaskCoroutine
from cutstan.inference import thresholds
from cutstan.inference.child.candidates import (
    generate_adaptive_candidates,
    generate_pilot_candidates,
    generate_quarter_period_candidates,
)
from cutstan.inference.child.inner_chains import draw_and_validate, record_bias_estimate, sample_cheapest_candidate
from cutstan.inference.child.interface import ChildDraws, Evidence, GeometryCache, Rejected, ValidationFailure
from cutstan.inference.child.pilot import get_child_adaptation
from cutstan.inference.child.rejection import list_rejection_configs
from cutstan.inference.config import InitializationStrategy


class QuarterPeriodSampler:
    """A few transitions of quarter-period HMC from Laplace's approximation."""

    name = "quarter-period HMC"

    def sample(self, geometries: GeometryCache, evidence: Evidence) -> TaskCoroutine[ChildDraws | Rejected]:
        geometry = yield from geometries.get_with_modes()
        if geometry.funnels:
            return Rejected("the conditional has a funnel", evidence)
        if evidence.has_tail_mass:
            return Rejected("the conditional has mass in a distant tail", evidence)
        if geometry.is_heterogeneous:
            return Rejected("a few conditionals are far wider than the rest", evidence)
        if geometry.stage.dimension <= thresholds.LOW_DIMENSION and list_rejection_configs(geometry):
            return Rejected("rejection sampling failed in few dimensions, which implies a heavy tail", evidence)
        if not (candidates := (yield from generate_quarter_period_candidates(geometry))):
            return Rejected("no Laplace approximation gives a high acceptance rate", evidence)
        return (
            yield from sample_cheapest_candidate(geometry, candidates, evidence, thresholds.MAX_QUARTER_PERIOD_LENGTH)
        )


class TransformedMcmcSampler:
    """Chains from pilot draws or Laplace's approximation, under a transform."""

    name = "transformed MCMC"

    def sample(self, geometries: GeometryCache, evidence: Evidence) -> TaskCoroutine[ChildDraws | Rejected]:
        geometry = yield from geometries.get_transformed(evidence)
        if isinstance(geometry, str):
            return Rejected(geometry, evidence)
        # The few upstream draws that one transform fits badly would hide in the bias estimate's averages.
        if not geometry.modes.max_scale_ratio <= thresholds.MAX_SCALE_RATIO:
            return Rejected("a few transformed conditionals are far wider than the rest", evidence)
        candidates = yield from generate_pilot_candidates(geometry, evidence.has_tail_mass)
        if candidates[0].config.kernel.scale_moves:
            return Rejected("the transform leaves a funnel", evidence)
        return (yield from sample_cheapest_candidate(geometry, candidates, evidence))


class McmcSampler:
    """Chains from pilot draws, Laplace's approximation or a mixture of modes; or adaptive ones, if those cost less."""

    name = "MCMC"

    def sample(self, geometries: GeometryCache, evidence: Evidence) -> TaskCoroutine[ChildDraws | Rejected]:
        geometry = yield from geometries.get_with_pilot()
        candidates = yield from generate_pilot_candidates(geometry, evidence.has_tail_mass)
        min_cost = min(candidate.cost for candidate in candidates)
        if min_cost > thresholds.ADAPTIVE_COST_FACTOR * get_child_adaptation(geometry.stage).iterations:
            candidates += yield from generate_adaptive_candidates(geometry, candidates[0].config, min_cost)
        evidence = Evidence(evidence.has_tail_mass, tuple(candidates))
        return (yield from sample_cheapest_candidate(geometry, candidates, evidence))


class AdaptiveSampler:
    """A full warm-up for each upstream draw. Follows McmcSampler."""

    name = "adaptive MCMC"

    def sample(self, geometries: GeometryCache, evidence: Evidence) -> TaskCoroutine[ChildDraws | Rejected]:
        if evidence.candidates[-1].config.initialization == InitializationStrategy.ADAPTIVE:
            return Rejected("it was among the candidates of the previous sampler", evidence)
        geometry, pilot_config = (yield from geometries.get_with_pilot()), evidence.candidates[0].config
        candidates = yield from generate_adaptive_candidates(
            geometry, pilot_config, thresholds.CHILD_MAX_GRADIENTS_PER_DRAW
        )
        return (yield from sample_cheapest_candidate(geometry, candidates, evidence))


class UnvalidatedSampler:
    """Draws that are marked as failed, and so are not worth long chains. Follows McmcSampler, and is never rejected."""

    name = "unvalidated MCMC"

    def sample(self, geometries: GeometryCache, evidence: Evidence) -> TaskCoroutine[ChildDraws | Rejected]:
        if evidence.failed_draws:
            return evidence.failed_draws
        stage, candidate = geometries.stage, min(evidence.candidates, key=lambda candidate: candidate.cost)
        estimate = candidate.estimate
        assert estimate
        record_bias_estimate(stage, candidate.config, estimate, has_passed=False)
        length = max(
            2, min(thresholds.UNVALIDATED_MAX_LENGTH, int(thresholds.UNVALIDATED_GRADIENTS / candidate.transition_cost))
        )
        config = candidate.config._replace(length=stage.options.inner_length or length)
        draws = yield from draw_and_validate(stage, config, estimate)
        problem = "chains from different starts do not come to agree, even with a warm-up for every upstream draw."
        failure = ValidationFailure(problem, estimate.slowest_coordinate, estimate)
        return ChildDraws(draws.blocks, draws.report | {"bias_bound": None}, failure)
