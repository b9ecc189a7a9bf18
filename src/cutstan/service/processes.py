"""Runs a worker process, relays its progress, and terminates it on timeout or cancellation."""

import asyncio
import json
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from cutstan._util.signals import CLEANUP_TIMEOUT_SECONDS, TERMINATION_SIGNALS
from cutstan.service.limits import Limits

GRACE_PERIOD_SECONDS = CLEANUP_TIMEOUT_SECONDS + 0.1  # between SIGTERM and SIGKILL; a worker normally exits sooner
MAX_LOG_BYTES = 65_536  # only the tail of a worker's output is kept
# Idle thread pools and reserved arenas would count against the limit on memory.
_WORKER_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}


class WorkerResult(NamedTuple):
    passed: bool | None = None
    error: str | None = None
    is_interrupted: bool = False  # killed externally, so a retry may succeed


async def run_worker(
    action: str,
    directory: Path,
    limits: Limits,
    *,
    threads: int = 1,
    log: bytearray | None = None,
    on_progress: Callable[[str, dict[str, Any]], None] | None = None,
) -> WorkerResult:
    """Runs `action` on `directory` in a new process, which has exited when this returns or is cancelled.

    `log` receives the tail of the process's stderr. `on_progress` is called with a module's name and its progress.
    """
    timeout_seconds, flag_suffix = (
        (limits.job_timeout_seconds, "seconds") if action == "sample" else (limits.plan_timeout_seconds, "plan-seconds")
    )
    environment = {name: value for name, value in os.environ.items() if name != "CUTSTAN_TOKEN"} | _WORKER_ENVIRONMENT
    command = ["-P", "-m", "cutstan.service.worker", action, str(directory), json.dumps(asdict(limits)), str(threads)]
    try:
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            *command,
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            env=environment,
            start_new_session=True,
            limit=2**30,
        )
    except OSError as error:
        return WorkerResult(error=f"The server cannot start a process: {error.strerror}.")
    assert process.stdout and process.stderr
    log_task = asyncio.create_task(_capture_log_tail(process.stderr, bytearray() if log is None else log))
    last_message: dict[str, Any] = {}
    try:
        async with asyncio.timeout(timeout_seconds):
            async for line in process.stdout:
                last_message = json.loads(line) if line.endswith(b"\n") else {}
                if on_progress and "progress" in last_message:
                    on_progress(last_message["module"], last_message["progress"])
            await process.wait()
            await log_task
    except TimeoutError:
        return WorkerResult(
            error=f"Timed out: this server's limit is {timeout_seconds:,} seconds (--max-{flag_suffix})."
        )
    finally:
        await _terminate_process(process)
        log_task.cancel()
    return _build_worker_result(last_message, process.returncode or 0, limits)


async def _capture_log_tail(stream: asyncio.StreamReader, log: bytearray) -> None:
    while chunk := await stream.read(MAX_LOG_BYTES):
        log += chunk
        del log[:-MAX_LOG_BYTES]


async def _terminate_process(process: Process) -> None:
    """Sends SIGTERM to the process group, and SIGKILL after the grace period."""
    try:
        if process.returncode is None:
            with suppress(ProcessLookupError, TimeoutError):
                os.killpg(process.pid, signal.SIGTERM)
                await asyncio.wait_for(process.wait(), GRACE_PERIOD_SECONDS)
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()


def _build_worker_result(last_message: dict[str, Any], return_code: int, limits: Limits) -> WorkerResult:
    if "passed" in last_message or "error" in last_message:
        return WorkerResult(last_message.get("passed"), last_message.get("error"))
    signal_number = -return_code if return_code < 0 else return_code - 128
    if signal_number in (signal.SIGKILL, *TERMINATION_SIGNALS):
        return WorkerResult(
            error="The process was killed externally, possibly by the out-of-memory killer.", is_interrupted=True
        )
    reason = signal.strsignal(-return_code) if return_code < 0 else f"exit code {return_code}"
    return WorkerResult(
        error=f"The process crashed ({reason}). The program may have unbounded recursion, "
        f"or need more than {limits.max_memory_megabytes:,} MB, this server's limit (--max-memory)."
    )
