"""The result of a run. The keys of the typed dictionaries are the stored and HTTP spellings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NotRequired, Protocol, TypedDict

import numpy as np

from cutstan.execution.task import FloatArray
from cutstan.plan import IntArray
from cutstan.settings import Settings

SAMPLER_STATISTICS = ("lp__", "accept_stat__", "stepsize__", "treedepth__", "n_leapfrog__", "divergent__", "energy__")


class Table(Protocol):
    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""

    def read(
        self, columns: Sequence[int] | IntArray | None = None, start: int = 0, stop: int | None = None
    ) -> FloatArray:
        """A new (rows x columns) array in Fortran order, of the rows `start` to `stop`."""


class Failure(NamedTuple):
    """A failed diagnostic. `variable` is a column's label, or empty if no single column is the cause."""

    module: str
    variable: str
    problem: str
    advice: str

    def to_json(self) -> list[str]:
        return [self.module, self.variable, self.problem, self.advice]

    @staticmethod
    def from_json(row: Sequence[str]) -> "Failure":
        return Failure(module=row[0], variable=row[1], problem=row[2], advice=row[3])

    def __str__(self) -> str:
        subject = f"Module {self.module}" + (f", {self.variable}" if self.variable else "")
        return f"{subject}: {self.problem} {self.advice}"


class BiasRecord(TypedDict):
    """One bias estimate of a child. `bias[t]` bounds the bias, in MCSE units, after t + 1 inner transitions.

    For rejection sampling it is the bias under an envelope that takes `proposals[t]` for each draw.
    """

    method: str
    inner_length: int
    upstream_draws: int
    bias: list[float]
    proposals: NotRequired[list[float]]
    passed: bool


class RejectedSampler(TypedDict):
    sampler: str
    reason: str


class StageReport(TypedDict, total=False):
    """One stage's diagnostics: JSON-serializable, finite or None, and the same for any number of threads."""

    stage: str
    module: str
    kind: str  # "parent", "child", "generate" or "supplied"
    method: str
    engine: str  # "stanli" or "cmdstan"
    dimension: int
    gradients: int
    failures: list[list[str]]  # each from Failure.to_json
    # Parents and children:
    divergences: int  # parents: divergent transitions; children: draws whose inner chain had one
    treedepth_hits: int
    step_size: float | None
    metric: str
    warped: bool  # whether the chains moved under a fitted transform
    # Parents:
    r_hat: float | None  # the worst over the stage's outputs, as are the next two
    ess_bulk: float | None
    ess_tail: float | None
    e_bfmi: float | None  # the smallest over chains
    iter_warmup: int
    adapt_delta: float
    thin: int
    # Children:
    inner_length: int
    proposals: float  # for each draw, by rejection sampling
    bias_bound: float | None  # in MCSE units
    stuck_draws: int
    retried_draws: int
    audits: list[BiasRecord]
    rejected_samplers: list[RejectedSampler]  # those tried before the one that made the draws


@dataclass(frozen=True, eq=False)
class RunResult:
    settings: Settings
    table: Table  # columns as in Plan.get_labels()
    reports: Mapping[str, StageReport]  # by stage, in the plan's order
    statistics: Mapping[str, Table]  # by parent stage, with the columns STATISTICS
    seconds: Mapping[str, float]  # CPU time by stage

    @property
    def failures(self) -> list[Failure]:
        """Empty if the diagnostics passed. The steps of an `each` module add at most three between them."""
        by_module: dict[str, list[Failure]] = {}
        for report in self.reports.values():
            if len(failures := by_module.setdefault(report["module"], [])) < 3:
                failures += map(Failure.from_json, report["failures"])
        return [failure for failures in by_module.values() for failure in failures]

    @property
    def chain_indices(self) -> IntArray:
        """Each row's chain, from 0."""
        lengths = self.settings.chain_lengths
        return np.repeat(np.arange(len(lengths)), lengths)

    @property
    def upstream_indices(self) -> IntArray:
        """Each row's upstream draw, from 0. Rows share one only if `child_draws` exceeds 1."""
        return self.settings.get_upstream_indices()

    def summarize_modules(self) -> dict[str, dict[str, Any]]:
        """One row of diagnostics per module: over its stages, counts are summed and the rest is the worst."""
        reducers: dict[str, Any] = dict.fromkeys(
            ("kind", "method", "engine", "metric"), lambda values: ", ".join(dict.fromkeys(values))
        )
        reducers |= dict.fromkeys(("dimension", "gradients", "divergences", "treedepth_hits"), sum)
        reducers |= dict.fromkeys(("r_hat", "iter_warmup", "adapt_delta", "thin", "inner_length", "bias_bound"), max)
        reducers |= {"proposals": max, "warped": any}
        reducers |= dict.fromkeys(("ess_bulk", "ess_tail", "e_bfmi", "step_size"), min)
        reducers |= dict.fromkeys(("stuck_draws", "retried_draws"), sum)
        stages: dict[str, list[Mapping[str, Any]]] = {}
        for report in self.reports.values():
            stages.setdefault(report["module"], []).append(report)
        rows = {}
        for module, reports in stages.items():
            columns = {name: [report[name] for report in reports if report.get(name) is not None] for name in reducers}
            rows[module] = {
                "passed": not any(report["failures"] for report in reports),
                "stages": len(reports),
                **{name: reducers[name](values) for name, values in columns.items() if values},
                "seconds": sum(self.seconds.get(report["stage"], 0.0) for report in reports),
            }
        return rows
