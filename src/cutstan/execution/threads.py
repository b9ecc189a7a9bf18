"""The default executor: threads of this process, which hold the GIL only between tasks.

The calling thread never runs Stan code, so it can always handle a signal. The workers are daemon threads: one that is
in an infinite Stan loop is abandoned, and does not delay process exit.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from cutstan._util.progress import Progress
from cutstan.execution.task import ContextFactory, Task, TaskResult

POLL_INTERVAL = 0.1  # seconds; a signal delivered to another thread does not interrupt a blocking wait
JOIN_TIMEOUT = 0.4  # seconds, for all workers together


class _ProgressUpdate(NamedTuple):
    module: str
    phase: str
    done: int
    total: int


class _PreparationResult:
    """The event that ends `open`."""


_Event = tuple[Task[Any], TaskResult] | _PreparationResult | _ProgressUpdate | BaseException


class _ProgressForwarder:
    """Passes a worker's progress updates to the calling thread. After `close` it raises, which ends a compilation."""

    def __init__(self, events: SimpleQueue[_Event], closed: threading.Event) -> None:
        self._events, self._closed = events, closed

    def update(self, module: str, phase: str, done: int, total: int) -> None:
        if self._closed.is_set():
            raise CancelledError
        self._events.put(_ProgressUpdate(module, phase, done, total))


class ThreadExecutor:
    def __init__(self, progress: Progress | None = None) -> None:
        self._thread_count, self._progress = 1, progress

    @property
    def capacity(self) -> int:
        return 2 * self._thread_count  # so that no thread waits for the scheduler

    def open(self, create_context: ContextFactory, thread_count: int) -> None:
        self._thread_count = thread_count
        self._calls: SimpleQueue[Callable[[], _Event] | None] = SimpleQueue()
        self._events: SimpleQueue[_Event] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._in_flight_count, self._closed = 0, threading.Event()
        self._context = create_context(_ProgressForwarder(self._events, self._closed))
        try:
            self._enqueue(self._prepare_context)  # constructing a model runs its transformed data block
            self._wait_for_result()
        except BaseException:
            self.close()
            raise

    def submit(self, task: Task[Any]) -> None:
        self._enqueue(partial(self._run_task, task))

    def wait(self) -> tuple[Task[Any], TaskResult]:
        result = self._wait_for_result()
        assert not isinstance(result, _PreparationResult)
        return result

    def release(self, stage: str) -> None:
        self._context.release(stage)

    def close(self) -> None:
        self._closed.set()
        self._context.cancel()
        for _ in self._threads:
            self._calls.put(None)
        deadline = time.monotonic() + JOIN_TIMEOUT
        for thread in self._threads:
            if thread.is_alive():
                thread.join(max(deadline - time.monotonic(), 0))

    def _prepare_context(self) -> _PreparationResult:
        self._context.prepare()
        return _PreparationResult()

    def _run_task(self, task: Task[Any]) -> tuple[Task[Any], TaskResult]:
        return task, task.run(self._context)

    def _enqueue(self, call: Callable[[], _Event]) -> None:
        self._in_flight_count += 1
        self._calls.put(call)
        if len(self._threads) < min(self._thread_count, self._in_flight_count):
            self._threads.append(threading.Thread(target=self._run_worker, name="cutstan", daemon=True))
            self._threads[-1].start()

    def _wait_for_result(self) -> tuple[Task[Any], TaskResult] | _PreparationResult:
        while True:
            try:
                event = self._events.get(timeout=POLL_INTERVAL)
            except Empty:
                continue
            if isinstance(event, _ProgressUpdate):
                if self._progress:
                    self._progress.update(*event)
                continue
            self._in_flight_count -= 1
            if isinstance(event, BaseException):
                raise event
            return event

    def _run_worker(self) -> None:
        while (call := self._calls.get()) is not None and not self._closed.is_set():
            try:
                self._events.put(call())
            except BaseException as error:
                self._events.put(error)
