"""Runs coroutines concurrently. Each yields batches of tasks or coroutines, and is sent their results, in order."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

from cutstan.execution.protocols import Executor, TaskStore
from cutstan.execution.task import Task, TaskResult

Result = TypeVar("Result")
TaskCoroutine: TypeAlias = Generator[Iterable[Any], list[Any], Result]
_Callback = Callable[[Any], None]


def run_task(task: Task[Result]) -> TaskCoroutine[Result]:
    return (yield from run_tasks([task]))[0]


def run_tasks(tasks: Iterable[Task[Result]]) -> TaskCoroutine[list[Result]]:
    """`tasks` is consumed only as workers become free, which bounds memory."""
    return (yield tasks)


def run_coroutines(coroutines: Iterable[TaskCoroutine[Result]]) -> TaskCoroutine[list[Result]]:
    return (yield coroutines)


class _CoroutineState:
    """A coroutine, and the batch that it last yielded."""

    def __init__(self, coroutine: TaskCoroutine[Any], on_return: _Callback) -> None:
        self.coroutine, self.on_return = coroutine, on_return
        self.batch: Iterator[Any] | None = None
        self.results: list[Any] = []
        self.pending_count, self.has_started = 0, False


class Scheduler:
    def __init__(
        self,
        store: TaskStore,
        executor: Executor,
        before_submit: Callable[[], None],
        on_result: Callable[[Task[Any], TaskResult], None],
    ) -> None:
        self._store, self._executor, self._before_submit, self._on_result = store, executor, before_submit, on_result
        self._runnable: list[_CoroutineState] = []  # a stack, so that few stages are open at once
        self._in_flight: dict[str, _Callback] = {}

    def add(self, coroutine: TaskCoroutine[Result], on_return: Callable[[Result], None]) -> None:
        self._runnable.append(_CoroutineState(coroutine, on_return))

    def run(self) -> None:
        while self._runnable or self._in_flight:
            if self._runnable and (not self._in_flight or len(self._in_flight) < self._executor.capacity):
                self._advance(self._runnable[-1])
            else:
                task, result = self._executor.wait()
                self._store.put(task.key, result)
                self._finish_task(task, result, self._in_flight.pop(task.key))

    def _advance(self, state: _CoroutineState) -> None:
        if state.batch is None:
            self._resume(state)
        elif (item := next(state.batch, None)) is not None:
            self._start_item(item, self._reserve_result(state))
        else:
            state.batch = None
            if state.pending_count:
                self._runnable.pop()

    def _resume(self, state: _CoroutineState) -> None:
        results, state.results = state.results, []
        try:
            state.batch = iter(state.coroutine.send(results) if state.has_started else next(state.coroutine))
            state.has_started = True
        except StopIteration as finished:
            self._runnable.pop()
            state.on_return(finished.value)

    def _reserve_result(self, state: _CoroutineState) -> _Callback:
        index = len(state.results)
        state.results.append(None)
        state.pending_count += 1

        def set_result(result: Any) -> None:
            state.results[index] = result
            state.pending_count -= 1
            if state.batch is None and not state.pending_count:
                self._runnable.append(state)

        return set_result

    def _start_item(self, item: Task[Any] | TaskCoroutine[Any], callback: _Callback) -> None:
        if not isinstance(item, Task):
            self.add(item, callback)
        elif (result := self._store.get(item.key)) is not None:
            self._finish_task(item, result, callback)
        else:
            self._before_submit()
            self._in_flight[item.key] = callback
            self._executor.submit(item)

    def _finish_task(self, task: Task[Any], result: TaskResult, callback: _Callback) -> None:
        self._on_result(task, result)
        callback(task.deserialize(result))
