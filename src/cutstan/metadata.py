"""The model metadata of a fit: enough to label its draws and write reports without translating again.

The `to_json` and `from_json` functions define plan.json of a stored run.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from cutstan._util.caching import cached_property
from cutstan._version import __version__
from cutstan.cut import Cut, read_cut
from cutstan.plan import Variable


class PlanStep(NamedTuple):
    """One factor of the cut posterior, in the names of the DAG's nodes."""

    name: str
    observes: Sequence[str]
    infers: Sequence[str]
    copies: Sequence[str]  # those of `infers` that are auxiliary copies
    given: Sequence[str]
    influence: Mapping[str, float]  # the likelihood power of each later module in this factor


class PlanEdge(NamedTuple):
    parent: str
    child: str
    shares: Sequence[str]
    is_fixed: bool  # True if the graph forces the order, False if the cut's listing does


@dataclass(frozen=True)
class PlanSummary:
    """A human-readable description of a plan: its text, formula, model DAG and module order."""

    text: str
    formula: str
    notes: Sequence[str]
    parents: Mapping[str, Sequence[str]]
    steps: tuple[PlanStep, ...]
    edges: tuple[PlanEdge, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "formula": self.formula,
            "notes": self.notes,
            "parents": self.parents,
            "steps": [
                [step.name, step.observes, step.infers, step.copies, step.given, step.influence] for step in self.steps
            ],
            "edges": [[edge.parent, edge.child, edge.shares, edge.is_fixed] for edge in self.edges],
        }

    @staticmethod
    def from_json(values: Mapping[str, Any]) -> "PlanSummary":
        steps = tuple(
            PlanStep(name=name, observes=observes, infers=infers, copies=copies, given=given, influence=influence)
            for name, observes, infers, copies, given, influence in values["steps"]
        )
        edges = tuple(
            PlanEdge(parent=parent, child=child, shares=shares, is_fixed=is_fixed)
            for parent, child, shares, is_fixed in values["edges"]
        )
        return PlanSummary(values["text"], values["formula"], values["notes"], values["parents"], steps, edges)


@dataclass(frozen=True, eq=False)
class ModelMetadata:
    name: str  # of the joint program's file
    source: str
    cut: Cut
    data: Mapping[str, Any]
    observed: tuple[str, ...]  # the data variables that some module observes
    variables: tuple[Variable, ...]
    inferred_in: Sequence[str]  # per column of the table
    programs: Mapping[str, str]  # by the first stage that runs each
    summarize_plan: Callable[[], PlanSummary]
    stored_versions: Mapping[str, str] = field(default_factory=dict)
    input_paths: tuple[Path, ...] = ()  # the files that the run was read from; not stored

    @cached_property
    def variables_by_name(self) -> dict[str, Variable]:
        return {variable.name: variable for variable in self.variables}

    @cached_property
    def plan_summary(self) -> PlanSummary:
        """Computed lazily, because it can take longer than sampling a small run."""
        return self.summarize_plan()

    def __getstate__(self) -> dict[str, Any]:
        """Pickles the plan summary instead of the translation that `summarize_plan` references."""
        summarize_plan = partial(PlanSummary.from_json, self.plan_summary.to_json())
        return vars(self) | {"summarize_plan": summarize_plan, "stored_versions": self.versions, "data": {**self.data}}

    @property
    def versions(self) -> Mapping[str, str]:
        """The versions of the software that produced the draws."""
        from importlib.metadata import version

        return self.stored_versions or {
            "cutstan": __version__,
            "stanli": version("stanli"),
            "NumPy": version("numpy"),
            "Python": sys.version.split()[0],
        }

    def to_json(self) -> dict[str, Any]:
        """Serializes every stored field except `data`."""
        return {
            "name": self.name,
            "source": self.source,
            "cut": self.cut.to_dict(),
            "observed": self.observed,
            "variables": list(map(_variable_to_json, self.variables)),
            "inferred_in": [[module, len(list(columns))] for module, columns in groupby(self.inferred_in)],
            "programs": dict(self.programs),
            "outline": self.plan_summary.to_json(),
            "versions": dict(self.versions),
        }

    @staticmethod
    def from_json(values: Mapping[str, Any], data: Mapping[str, Any]) -> "ModelMetadata":
        plan_summary = PlanSummary.from_json(values["outline"])  # eagerly, to detect corruption on load
        return ModelMetadata(
            name=values["name"],
            source=values["source"],
            cut=read_cut(dict(values["cut"])),
            data=data,
            observed=tuple(values["observed"]),
            variables=tuple(map(_variable_from_json, values["variables"])),
            inferred_in=tuple(module for module, count in values["inferred_in"] for _ in range(count)),
            programs=values["programs"],
            summarize_plan=lambda: plan_summary,
            stored_versions=values["versions"],
        )


def _variable_to_json(variable: Variable) -> dict[str, Any]:
    return {
        "name": variable.name,
        "shape": variable.shape,
        "start": variable.start,
        "role": variable.role,
        "is_integer": variable.is_integer,
        "module": variable.module,
        "parts": variable.component_labels,
    }


def _variable_from_json(values: Mapping[str, Any]) -> Variable:
    return Variable(
        name=values["name"],
        shape=tuple(values["shape"]),
        start=values["start"],
        role=values["role"],
        is_integer=values["is_integer"],
        module=values["module"],
        component_labels=tuple(values["parts"]),
    )
