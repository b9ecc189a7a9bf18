"""The benchmark cases, as joint and manually split programs, and the types that all tools share."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import simulate

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
Draws = dict[str, np.ndarray]  # variable name -> array of shape (draws, ...)
Data = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """`cases/NAME` has the peers' programs. The joint program is there too, or else among the examples."""

    name: str
    upstream_names: tuple[str, ...]  # the parent's variables that the child conditions on
    inner_length: int = 10  # transitions of a tuned peer's child chain, before the one state that is kept
    frozen_inner_length: int = 10  # the same for stanli_frozen in a short run, where a small bias is negligible
    leapfrog_count: int = 4  # in each of NumPyro's transitions
    dense: bool = True  # the metric that the peers learn for the child
    delta: float = 0.8  # target acceptance rate for NUTS
    thin: int = 1  # of the parent, to avoid child fits for highly correlated draws
    fast_math: tuple[str, ...] = ()  # the programs that stanli runs faster in its fast mode
    per_step_data: tuple[str, ...] = ()  # the data of which each step of a chain takes its own row
    size: int = 0  # of simulated data; 0 for an example, which has its own

    @property
    def directory(self) -> Path:
        return (
            BENCHMARK_DIRECTORY / "cases" / self.name if self.size else BENCHMARK_DIRECTORY.parent / "stan" / self.name
        )

    def read_reference(self) -> Data | None:
        return None if self.size else json.loads((self.directory / "reference.json").read_text(encoding="utf-8"))

    def build_data_json(self, size: int | None = None) -> str:
        if not self.size:
            return (self.directory / "data.json").read_text(encoding="utf-8")
        data = getattr(simulate, self.name)(np.random.default_rng(1), size or self.size)
        return json.dumps(data, default=np.ndarray.tolist)

    def read_source(self, program: str) -> str:
        return (BENCHMARK_DIRECTORY / "cases" / self.name / f"{program}.stan").read_text(encoding="utf-8")

    def select_data(self, program: str, data: Data) -> Data:
        """Returns the entries of `data` whose names occur in `program`."""
        identifiers = set(re.findall(r"\w+", self.read_source(program)))
        return {name: value for name, value in data.items() if name in identifiers}

    def sample_cut(
        self, data: Data, draws: int, parent: Callable[[], Draws], child: Callable[[Data, Draws], Draws]
    ) -> Draws:
        """Joins a peer's parent and child draws. `child` takes extra data and returns one draw per upstream draw."""
        upstream = parent()
        return upstream | child({}, {name: upstream[name] for name in self.upstream_names})


class SequentialCase(Case):
    """A child for each time point, and no parent."""

    def sample_cut(self, data, draws, parent, child):
        fits = [{"theta_t": np.zeros(draws)}]
        for step in self._iterate_steps(data):
            fits.append(child(step, {"theta_prev": fits[-1]["theta_t"]}))
        return {name: np.stack([fit[f"{name}_t"] for fit in fits[1:]], axis=1) for name in ("a", "theta")}

    def _iterate_steps(self, data: Data) -> Iterator[Data]:
        for t in range(data["T"]):
            yield {"t": t + 1} | {f"{name}_t": data[name][t] for name in self.per_step_data}


CASES = {
    case.name: case
    for case in (
        Case("hpv", ("phi",), frozen_inner_length=3),
        Case("propensity", ("alpha", "gamma")),
        Case("pkpd", ("ka", "CL", "V"), inner_length=20, leapfrog_count=10, delta=0.9, thin=5, fast_math=("parent",)),
        Case("small_child", ("line",), size=12),
        Case("large_child", ("line",), leapfrog_count=16, dense=False, fast_math=("parent",), size=300),
        Case("gaussian_process", ("amplitude", "range"), leapfrog_count=16, dense=False, size=100),
        Case("ode", ("Vmax", "Km"), size=48),
        Case("large_parent", ("log_odds",), size=1000),
        Case("observations", ("gamma",), fast_math=("parent",), size=100_000),
        SequentialCase("longitudinal", ("theta_prev",), fast_math=("frozen",), per_step_data=("X", "P", "Q")),
        Case("misclassification", ("sensitivity", "specificity"), size=10),
        Case("growth", ("bias", "noise"), leapfrog_count=24, dense=False, fast_math=("parent",), size=400),
        Case("spatial", ("range",), leapfrog_count=16, dense=False, size=80),
        Case("epidemic", ("contact", "recovery"), size=60),
        Case("item_response", ("ability",), size=400),
        Case("instruments", ("gamma",), fast_math=("parent", "frozen"), size=100_000),
        SequentialCase("surveillance", ("theta_prev",), per_step_data=("count",), size=150),
    )
}


@dataclass(frozen=True)
class Job:
    """One measurement. Every tool reads `data_file` within its time."""

    case: Case
    data_file: Path
    draws: int
    threads: int
    seed: int

    def read_data(self) -> Data:
        return json.loads(self.data_file.read_text(encoding="utf-8"))


@dataclass(frozen=True)
class ToolOutput:
    """Joint draws, and the wall-clock seconds of two parts of the run."""

    draws: Draws
    setup: float  # compilation, tracing, or reading and dividing the program
    child_seconds: float = 0.0  # the part that grows with the draws, by which a short run is scaled
    get_extra_metrics: Callable[[], Data] = dict  # evaluated after the timed section
