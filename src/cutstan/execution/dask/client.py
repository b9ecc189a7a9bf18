"""Submits a run's tasks to Dask's scheduler, which assigns them and repeats those of a worker that is lost."""

import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any

import dask
from distributed import Client, Future, KilledWorker

from cutstan.errors import CutstanError, ResumableError
from cutstan.execution.dask.remote import (
    CleanupPlugin,
    ContextPlugin,
    deserialize_result,
    get_plugin_prefix,
    run_task,
    serialize_task,
)
from cutstan.execution.task import ContextFactory, Task, TaskResult

CONNECT_TIMEOUT = 10  # seconds
THREAD_COUNT_INTERVAL = 2.0  # seconds between queries of the cluster's size
RESUME_ADVICE = "With --output or output_dir=, finished work is kept, and the same command resumes the run."


class DaskExecutor:
    """On the user's `client`, which is left open, or on a connection of its own to `scheduler`."""

    def __init__(self, scheduler: str | None = None, client: Any = None) -> None:
        if scheduler is not None and client is not None:
            raise CutstanError("Give either scheduler or client.")
        if client is None and not (isinstance(scheduler, str) and scheduler.strip()):
            raise CutstanError(f"The scheduler must be an address, such as tcp://127.0.0.1:8786, not {scheduler!r}.")
        if client is not None and (not isinstance(client, Client) or client.asynchronous):
            raise CutstanError("client must be a blocking dask.distributed.Client.", hint="Pass Client(cluster).")
        self._address = scheduler
        self._client: Any = client
        self._thread_count, self._count_time = 0, 0.0
        self._has_no_workers = False

    @property
    def capacity(self) -> int:
        """Enough to hide the round trips, and to show an adaptive cluster that there is more to do."""
        return 3 * self._thread_count + 4

    def open(self, create_context: ContextFactory, thread_count: int) -> None:
        if self._address:
            self._client = _connect(self._address)
        self._plugin_name = get_plugin_prefix(self._client.id) + os.urandom(4).hex()
        self._task_counter = count()
        self._in_flight: dict[Any, Task[Any]] = {}
        self._unsent_tasks: list[Task[Any]] = []
        self._finished_futures: SimpleQueue[Any] = SimpleQueue()
        self._results: deque[tuple[Task[Any], TaskResult | CutstanError]] = deque()
        self._local_pool, self._context = ThreadPoolExecutor(thread_count), create_context(None)
        try:
            with self._translate_connection_errors():
                self._register_plugins(ContextPlugin(create_context))
                self._update_thread_count()
        except BaseException:
            self.close()
            raise

    def submit(self, task: Task[Any]) -> None:
        if not task.needs_model:
            self._track_future(self._local_pool.submit(task.run, self._context), task)
        else:
            self._unsent_tasks.append(task)

    def wait(self) -> tuple[Task[Any], TaskResult]:
        """Tasks leave and results come in batches, as a message costs Dask more than a small task does."""
        if not self._results:
            with self._translate_connection_errors():
                self._send_tasks()
                self._fetch_results(self._wait_for_futures())
        task, outcome = self._results.popleft()
        if isinstance(outcome, CutstanError):
            raise outcome
        return task, outcome

    def release(self, stage: str) -> None:
        """Each worker drops old stages by itself."""

    def close(self) -> None:
        self._local_pool.shutdown(wait=False, cancel_futures=True)
        if self._client.status == "running":
            with suppress(OSError, ValueError, CancelledError):  # the cluster has gone, and the plan with it
                if remote := [future for future in self._in_flight if isinstance(future, Future)]:
                    self._client.cancel(remote)
                self._client.unregister_worker_plugin(self._plugin_name)
        if self._address:
            self._client.close()

    def _track_future(self, future: Any, task: Task[Any]) -> None:
        self._in_flight[future] = task
        future.add_done_callback(self._finished_futures.put)

    def _send_tasks(self) -> None:
        tasks, self._unsent_tasks = self._unsent_tasks, []
        if tasks:
            # Dask learns how long tasks take by the first part of their keys.
            keys = [(f"cutstan_{task.operation_name}", self._plugin_name, next(self._task_counter)) for task in tasks]
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):  # each is sent but once
                futures = self._client.map(
                    run_task, [self._plugin_name] * len(tasks), list(map(serialize_task, tasks)), key=keys
                )
            for future, task in zip(futures, tasks, strict=True):
                self._track_future(future, task)

    def _wait_for_futures(self) -> list[Any]:
        while True:
            if time.monotonic() > self._count_time + THREAD_COUNT_INTERVAL:
                self._update_thread_count()
            with suppress(Empty):
                first = self._finished_futures.get(timeout=0.1)
                return [first, *(self._finished_futures.get() for _ in range(self._finished_futures.qsize()))]

    def _fetch_results(self, futures: list[Any]) -> None:
        remote = [future for future in futures if isinstance(future, Future)]
        try:
            results = dict(zip(remote, self._client.gather(remote), strict=True))
        except KilledWorker:
            stage = self._in_flight[next(future for future in remote if future.status == "error")].stage
            cause = f"One Dask worker after another died while running module {stage}."
            raise ResumableError(cause, hint=f"See the workers' logs and memory limit. {RESUME_ADVICE}") from None
        for future in futures:
            outcome = deserialize_result(*results[future]) if future in results else future.result()
            self._results.append((self._in_flight.pop(future), outcome))
        for future in remote:
            future.release()  # type: ignore[no-untyped-call]

    def _register_plugins(self, plugin: ContextPlugin) -> None:
        try:
            self._client.register_plugin(CleanupPlugin())
            try:
                self._client.register_plugin(plugin, name=self._plugin_name)
            except OSError:  # a worker was lost just then
                self._client.register_plugin(plugin, name=self._plugin_name)
        except ImportError as error:
            hint = "Install cutstan[dask] wherever the scheduler and the workers run."
            raise ResumableError(f"The Dask cluster cannot import cutstan: {error}.", hint=hint) from None

    def _update_thread_count(self) -> None:
        self._thread_count, self._count_time = sum(self._client.nthreads().values()), time.monotonic()
        if not self._thread_count and not self._has_no_workers:
            print("Waiting for Dask workers.", file=sys.stderr)
        self._has_no_workers = not self._thread_count

    @contextmanager
    def _translate_connection_errors(self) -> Iterator[None]:
        try:
            yield
        except CutstanError:
            raise
        except Exception as error:
            if self._client.status == "running" and not isinstance(error, OSError | CancelledError):
                raise
            raise ResumableError("The connection to the Dask scheduler is lost.", hint=RESUME_ADVICE) from None


def _connect(address: str) -> Any:
    try:
        return Client(address, timeout=CONNECT_TIMEOUT, set_as_default=False, name="cutstan")  # type: ignore[no-untyped-call]
    except (OSError, ValueError, TypeError) as error:
        hint = "Give the address that `dask scheduler` prints, such as tcp://127.0.0.1:8786."
        raise ResumableError(f"Cannot reach a Dask scheduler at {address}: {error}.", hint=hint) from None
