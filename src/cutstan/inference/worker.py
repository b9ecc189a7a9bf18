"""Runs an operation on a worker thread, and serializes its result."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, Generic

import numpy as np

from cutstan._util.progress import Progress
from cutstan.engines import Engines, _native
from cutstan.errors import CutstanError
from cutstan.execution.task import FloatArray, Result_co, Task, TaskResult, WorkerContext
from cutstan.inference import _sampler
from cutstan.plan import Plan, Stage
from cutstan.settings import Settings


class EngineContext:
    """The WorkerContext of a run: each stage's target, constructed on first use."""

    def __init__(self, plan: Plan, settings: Settings, progress: Progress | None = None) -> None:
        self.stages = {stage.name: stage for stage in plan.stages}
        self.engines = Engines(settings.engine, settings.threads, progress, to_sample=True)
        self.cancellation = _sampler.CancellationFlag()
        self.lock = threading.RLock()  # guards `engines`
        self._targets: dict[tuple[str, bool], _native.Target] = {}

    def prepare(self) -> None:
        self.engines.prepare(self.stages.values())

    def get_target(self, stage: str, is_reference_mode: bool = False) -> _native.Target:
        """A target in reference mode never uses the engine's fast mode."""
        if (target := self._targets.get((stage, is_reference_mode))) is None:
            with self.lock:
                engines = Engines(self.engines.engine) if is_reference_mode else self.engines
                target = self._targets.get((stage, is_reference_mode)) or engines.target(self.stages[stage])
                self._targets[stage, is_reference_mode] = target
        return target

    def release(self, stage: str) -> None:
        for is_reference_mode in (False, True):
            self._targets.pop((stage, is_reference_mode), None)

    def cancel(self) -> None:
        self.cancellation.set()


class Invocation:
    """One execution of an operation: what it may read, and the draws that it writes."""

    def __init__(self, context: EngineContext, task: "OperationTask[Any]") -> None:
        self.context, self.stage, self.stream = context, context.stages[task.stage], task.stream
        self.draws: FloatArray | None = None
        self.acquired_density: _sampler.Density | None = None
        self._task = task

    @property
    def density(self) -> _sampler.Density:
        if self.acquired_density is None:
            target = self.context.get_target(self._task.stage, self._task.is_reference_mode)
            self.acquired_density = _sampler.Density(target, self.context.cancellation, self._task.transform)
        return self.acquired_density


class Operation(ABC, Generic[Result_co]):
    """A request for work on one stage. A result is stored by position, so no field name enters the stored format."""

    needs_model: ClassVar[bool] = True
    result_type: ClassVar[Callable[..., Any] | None] = None  # the named tuple that `run` returns, if any

    @abstractmethod
    def run(self, call: Invocation) -> Result_co: ...

    def restore(self, stored: Any) -> Result_co:
        """The result of `run`, from its stored form, in which every tuple is a list."""
        result_type = type(self).result_type
        result: Result_co = stored if result_type is None or stored is None else result_type(*stored)
        return result


@dataclass(frozen=True, eq=False)
class OperationTask(Task[Result_co]):
    operation: Operation[Result_co]
    stream: int  # the key of its random numbers
    rows: Sequence[int] | None  # the table's row for each upstream draw in the operation, for error messages
    transform: FloatArray  # in whose inner coordinates the operation and its result are
    is_reference_mode: bool

    @property
    def operation_name(self) -> str:
        return type(self.operation).__name__

    @property
    def needs_model(self) -> bool:
        return self.operation.needs_model

    def run(self, context: WorkerContext) -> TaskResult:
        assert isinstance(context, EngineContext)
        start_time, call = time.thread_time(), Invocation(context, self)
        try:
            result = self.operation.run(call)
        except _sampler.ProgramRejection as rejection:
            site, draw, reason = rejection.args
            row = None if self.rows is None else int(self.rows[draw])
            raise make_rejection_error(call.stage, RejectionSite(site), row, reason) from None
        density, arrays = call.acquired_density, dict[str, FloatArray]()
        scalars = {
            "result": _extract_arrays(result, arrays),
            "gradients": density.evaluation_count if density else 0,
            # Rounding matters near the draws, where the engine's own test points need not have been.
            "fast_mode_mismatch": bool(density and not density.verify_fast_mode()),
        }
        return TaskResult(scalars, arrays, call.draws, time.thread_time() - start_time)

    def deserialize(self, stored: TaskResult) -> Result_co:
        return self.operation.restore(_insert_arrays(stored.scalars["result"], stored))


def get_gradient_count(stored: TaskResult) -> int:
    return int(stored.scalars["gradients"])


def has_fast_mode_mismatch(stored: TaskResult) -> bool:
    return bool(stored.scalars["fast_mode_mismatch"])


def _extract_arrays(value: Any, arrays: dict[str, FloatArray]) -> Any:
    """`value` as JSON, in which each array is a reference into `arrays`."""
    if isinstance(value, np.ndarray):
        arrays[key := str(len(arrays))] = value
        return {"array": key}
    return [_extract_arrays(item, arrays) for item in value] if isinstance(value, tuple | list) else value


def _insert_arrays(value: Any, stored: TaskResult) -> Any:
    if isinstance(value, dict):
        return stored.arrays[value["array"]]
    return [_insert_arrays(item, stored) for item in value] if isinstance(value, list) else value


class RejectionSite(IntEnum):
    """The call of the model that failed. Mirrors core/density.hpp."""

    BIND = 0
    INITIALIZE = 1
    WRITE = 2


def make_rejection_error(stage: Stage, site: RejectionSite, row: int | None, reason: str) -> CutstanError:
    draw = "" if row is None else f" for draw {row + 1}"
    cause, hint = {
        RejectionSite.BIND: (
            f"rejects the upstream values{draw}",
            "Dropping that draw would change the earlier modules. Bound or rescale the values that this module takes.",
        ),
        RejectionSite.INITIALIZE: (
            f"has no valid starting point{draw}",
            "Check that the data are possible under the model and that each parameter is declared with its bounds, "
            "or give this module inits.",
        ),
        RejectionSite.WRITE: (
            f"cannot compute its results{draw}",
            "Check the constraints on transformed parameters and generated quantities.",
        ),
    }[site]
    return CutstanError(f"Module {stage.name} {cause}. {reason}", hint=hint)
