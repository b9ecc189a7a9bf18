"""The interface of a conditional sampler, which makes one draw for each upstream draw."""

from typing import NamedTuple, Protocol

from cutstan.execution.draw_table import Block
from cutstan.execution.results import StageReport
from cutstan.execution.scheduler import TaskCoroutine
from cutstan.inference.child.bias import BiasEstimate, Candidate
from cutstan.inference.child.geometry import Geometry, add_pilot_run, analyze_modes, transform_geometry
from cutstan.inference.stage import StageContext


class ValidationFailure(NamedTuple):
    problem: str
    coordinate: int | None = None  # the unconstrained coordinate that shows it
    estimate: BiasEstimate | None = None


class ChildDraws(NamedTuple):
    blocks: list[Block]
    report: StageReport  # the entries that describe these draws
    failure: ValidationFailure | None = None


class Evidence(NamedTuple):
    """What rejected samplers found, for the later ones."""

    has_tail_mass: bool = False  # far beyond Laplace's approximation, where chains are slow to arrive
    candidates: tuple[Candidate, ...] = ()  # screened without a transform; the first has the pilot's initial points
    failed_draws: ChildDraws | None = None  # the latest that those candidates made


class Rejected(NamedTuple):
    reason: str
    evidence: Evidence


class GeometryCache:
    """Runs each analysis of a child when a sampler first needs it."""

    def __init__(self, stage: StageContext) -> None:
        self.stage = stage
        self._geometry: Geometry | None = None
        self._transformed: Geometry | str | None = None

    def get_with_modes(self) -> TaskCoroutine[Geometry]:
        """Includes the pilot run and the funnels that it showed, if an earlier sampler has needed it."""
        if self._geometry is None:
            self._geometry = yield from analyze_modes(self.stage)
        return self._geometry

    def get_with_pilot(self) -> TaskCoroutine[Geometry]:
        geometry = yield from self.get_with_modes()
        if geometry.pilot is None:
            geometry = self._geometry = yield from add_pilot_run(geometry)
        return geometry

    def get_transformed(self, evidence: Evidence) -> TaskCoroutine[Geometry | str]:
        """The geometry under a transform, or the reason why there is none."""
        geometry = yield from self.get_with_pilot()
        if geometry.funnels or evidence.has_tail_mass or geometry.modes.is_multimodal:
            return "a transform would hide the slow mixing of a funnel, a distant tail or a second mode"
        if self._transformed is None:
            self._transformed = (yield from transform_geometry(geometry)) or "no transform improves the pilot run"
        return self._transformed


class ConditionalSampler(Protocol):
    @property
    def name(self) -> str:
        """Identifies it in a report's `rejected_samplers`."""

    def sample(self, geometries: GeometryCache, evidence: Evidence) -> TaskCoroutine[ChildDraws | Rejected]:
        """Checks that it applies, tunes, makes every draw and validates them. Returning draws ends the search."""
