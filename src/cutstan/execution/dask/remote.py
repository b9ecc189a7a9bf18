"""What runs on the cluster, and the form in which tasks and their results are sent."""

import asyncio
import pickle
import threading
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
from distributed import SchedulerPlugin, WorkerPlugin, get_worker
from numpy.typing import NDArray

from cutstan._version import __version__
from cutstan.errors import CutstanError, ResumableError
from cutstan.execution.hashing import SAMPLER_VERSION
from cutstan.execution.task import ContextFactory, FloatArray, Task, TaskResult, WorkerContext

MAX_OPEN_STAGES = 32  # a worker is not told when a stage ends, so it keeps the models of the latest ones


def describe_software() -> str:
    return f"cutstan {__version__} (sampler {SAMPLER_VERSION}) and stanli {version('stanli')}"


class ContextPlugin(WorkerPlugin):
    """The plan with its data. Dask sends a plugin once to each worker, also to one that joins later."""

    def __init__(self, create_context: ContextFactory) -> None:
        self.software, self.pickled = describe_software(), pickle.dumps(create_context)

    def setup(self, worker: Any) -> None:
        self._lock = threading.Lock()
        self._context: WorkerContext | None = None
        self._open_stages: dict[str, None] = {}

    def teardown(self, worker: Any) -> None:
        if self._context:
            self._context.cancel()

    def get_context(self, stage: str) -> WorkerContext:
        with self._lock:
            if self._context is None:
                if describe_software() != self.software:
                    cause = f"A Dask worker has {describe_software()}, but this process has {self.software}."
                    raise ResumableError(cause, hint="Install the same versions on both.")
                context = pickle.loads(self.pickled)(None)
                context.prepare()
                self._context, self.pickled = context, b""
            self._open_stages[stage] = self._open_stages.pop(stage, None)
            if len(self._open_stages) > MAX_OPEN_STAGES:
                del self._open_stages[oldest := next(iter(self._open_stages))]
                self._context.release(oldest)
            return self._context


class CleanupPlugin(SchedulerPlugin):
    """Unregisters the plugins of a client that disconnected without doing so. One serves all runs."""

    name = "cutstan"
    idempotent = True

    def __init__(self) -> None:
        self._cleanups: set[asyncio.Future[Any]] = set()

    def remove_client(self, scheduler: Any, client: str) -> None:
        for name in [name for name in scheduler.worker_plugins if name.startswith(get_plugin_prefix(client))]:
            cleanup = asyncio.ensure_future(scheduler.unregister_worker_plugin(None, name))
            self._cleanups.add(cleanup)
            cleanup.add_done_callback(self._cleanups.discard)


def get_plugin_prefix(client: str) -> str:
    return f"cutstan-{client}-"


def serialize_task(task: Task[Any]) -> NDArray[np.uint8]:
    """Dask passes an array on without copying it, and does not search it for keys."""
    return np.frombuffer(pickle.dumps(task), np.uint8)


def run_task(plugin: str, pickled: NDArray[np.uint8]) -> tuple[bytes, FloatArray | None]:
    """The pickled result or user error, and the draws, which are sent separately to avoid a copy."""
    task: Task[Any] = pickle.loads(pickled.data)
    context_plugin = get_worker().plugins[plugin]
    assert isinstance(context_plugin, ContextPlugin)
    try:
        result = task.run(context_plugin.get_context(task.stage))
    except CutstanError as error:
        error_type = ResumableError if isinstance(error, ResumableError) else CutstanError
        return pickle.dumps(error_type(error.cause, error.location, error.hint)), None
    return pickle.dumps(replace(result, draws=None)), result.draws


def deserialize_result(pickled: bytes, draws: FloatArray | None) -> TaskResult | CutstanError:
    outcome: TaskResult | CutstanError = pickle.loads(pickled)
    return replace(outcome, draws=draws) if isinstance(outcome, TaskResult) else outcome
