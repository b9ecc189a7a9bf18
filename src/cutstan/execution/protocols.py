"""The interfaces that run tasks and store their results."""

from typing import Any, Protocol

from cutstan.execution.task import ContextFactory, FloatArray, Task, TaskResult
from cutstan.plan import IntArray


class BlockReader(Protocol):
    def read(self, key: str, columns: IntArray) -> FloatArray:
        """`result.draws[columns]`, which the caller must not modify."""


class TaskStore(BlockReader, Protocol):
    """Stores the results of finished tasks. Called from one thread only.

    A key is `<hash>/<task>`, both parts safe as file names. The hash covers all that determines the stage's draws: its
    program, data and settings, and its upstream stages. So one store can serve many runs.
    """

    def get(self, key: str) -> TaskResult | None:
        """The result, whose `draws` may be omitted; None if any part of it is missing or corrupt."""

    def put(self, key: str, result: TaskResult, /) -> None: ...

    def delete(self, key: str) -> None:
        """Frees the draws of an obsolete block. A finished stage never reads them again."""


class Executor(Protocol):
    """An executor of tasks. Called from one thread only. A worker calls `task.run(context)`."""

    @property
    def capacity(self) -> int:
        """How many tasks to have in flight at once."""

    def open(self, create_context: ContextFactory, thread_count: int) -> None:
        """Called before the first task, and not at all if every result is stored. `thread_count` is for this host."""

    def submit(self, task: Task[Any]) -> None: ...

    def wait(self) -> tuple[Task[Any], TaskResult]:
        """Blocks until any submitted task has finished. Raises what the task raised."""

    def release(self, stage: str) -> None:
        """No more tasks of this stage will be submitted."""

    def close(self) -> None:
        """Cancels the tasks in flight, promptly. Always called after `open` has returned."""
