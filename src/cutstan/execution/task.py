"""A task, its result, and the context in which a worker runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from cutstan._util.progress import Progress

FloatArray = NDArray[np.float64]
Result_co = TypeVar("Result_co", covariant=True)


@dataclass(frozen=True)
class TaskResult:
    """A task's result, in the form that is stored and sent between processes."""

    scalars: Mapping[str, Any]  # JSON-serializable; may hold infinities and NaN
    arrays: Mapping[str, FloatArray] = field(default_factory=dict)  # small, of any shape
    draws: FloatArray | None = None  # a block of the table, as (columns x rows)
    seconds: float = 0.0  # CPU time: the only part that differs between two runs of the task


class WorkerContext(Protocol):
    """What one process needs to run a plan's tasks. Its threads share it."""

    def prepare(self) -> None:
        """Called once on a worker thread, before any task that needs a model. May run Stan code and compilers."""

    def release(self, stage: str) -> None:
        """Frees the stage's models. A later task of the stage constructs them again."""

    def cancel(self) -> None:
        """Makes every running task raise at its next gradient."""


ContextFactory = Callable[[Progress | None], WorkerContext]  # must be picklable


@dataclass(frozen=True, eq=False)
class Task(ABC, Generic[Result_co]):
    """Picklable, with a result that depends on its own fields and the plan alone."""

    key: str  # in the task store
    stage: str
    draw_count: int  # how many of the stage's final draws it makes

    @property
    @abstractmethod
    def operation_name(self) -> str:
        """Shared by tasks of similar duration."""

    @property
    @abstractmethod
    def needs_model(self) -> bool:
        """If false, the task runs on an unprepared context, and is cheaper to run than to send to a cluster."""

    @abstractmethod
    def run(self, context: WorkerContext) -> TaskResult: ...

    @abstractmethod
    def deserialize(self, stored: TaskResult) -> Result_co:
        """The typed result, without the draws, which are read from the task store."""
