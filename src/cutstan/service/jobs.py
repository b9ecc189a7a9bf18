"""The job queue. Jobs start in FIFO order as cores become free. It runs on the event loop, so it needs no lock."""

import asyncio
import secrets
import shutil
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from cutstan._util.files import write_durably
from cutstan.errors import CutstanError
from cutstan.service.limits import Limits
from cutstan.service.processes import run_worker
from cutstan.service.schemas import Job, JobRequest, ModuleProgress
from cutstan.service.worker import REQUEST_FILE
from cutstan.settings import Options, Settings

JOB_FILE, LOG_FILE = "job.json", "log.txt"
MAX_ATTEMPTS = 3  # for a job whose worker is killed externally


class JobQueue:
    """Stores each job's request, state and run in `directory/<id>`.

    A job's directory is created and deleted atomically, by renaming from or into `temp_directory`.
    """

    def __init__(self, directory: Path, temp_directory: Path, limits: Limits) -> None:
        self._directory, self._temp_directory, self._limits = directory, temp_directory, limits
        self.jobs_by_id: dict[str, Job] = {
            job.id: job for job in sorted(_load_jobs(directory), key=lambda job: job.submitted)
        }
        self._queue = {job.id: job for job in self.jobs_by_id.values() if job.state == "queued"}
        self._running_tasks: dict[str, asyncio.Task[None]] = {}
        self._logs: dict[str, bytearray] = {}
        self._state_changed = asyncio.Event()
        self._free_cores, self._pending_count, self._is_closed = limits.cores, 0, False

    def get_job(self, job_id: str) -> Job:
        if job_id not in self.jobs_by_id:
            raise HTTPException(404, "There is no such job.")
        return self.jobs_by_id[job_id]

    def get_directory(self, job: Job) -> Path:
        return self._directory / job.id

    def check_capacity(self) -> None:
        if len(self._queue) + self._pending_count >= self._limits.max_queue_length:
            raise HTTPException(
                429, f"{self._limits.max_queue_length:,} jobs are waiting, this server's limit (--max-queue)."
            )

    async def submit(self, request: JobRequest) -> Job:
        """Validates and queues `request`. The job is persisted before its id is returned."""
        settings = _validate_settings(request, self._limits)
        request.seed, request.draws = settings.seed, settings.draws
        self.check_capacity()
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        job = Job(id=secrets.token_hex(8), name=request.name, submitted=now, seed=request.seed, threads=request.threads)
        self._pending_count += 1
        try:
            await asyncio.to_thread(self._persist_new_job, job, request)
        finally:
            self._pending_count -= 1
        self.jobs_by_id[job.id] = self._queue[job.id] = job
        self.dispatch()
        return job

    def dispatch(self) -> None:
        """Starts queued jobs, in order, while enough cores are free."""
        while self._queue and not self._is_closed:
            job = next(iter(self._queue.values()))
            cores = min(job.threads or max(self._free_cores // len(self._queue), 1), self._limits.cores)
            if cores > self._free_cores:
                return
            del self._queue[job.id]
            self._free_cores -= cores
            job.state = "running"  # not persisted, so the job is requeued after a server restart
            task = self._running_tasks[job.id] = asyncio.create_task(self._run_job(job, cores))
            task.add_done_callback(lambda _, job=job, cores=cores: self._release_job(job, cores))  # type: ignore[misc]

    async def wait_until_stopped(self, job: Job, timeout_seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                while job.state in ("queued", "running"):
                    await self._state_changed.wait()

    async def cancel(self, job: Job) -> None:
        """Stops `job` and waits for its worker to exit. Finished blocks are kept for `resume`."""
        if job.state in ("queued", "running"):
            self._queue.pop(job.id, None)
            self._set_state(job, "cancelled")
            if job.id in self._running_tasks:
                self._running_tasks[job.id].cancel()
            self.dispatch()
        if job.id in self._running_tasks:
            await asyncio.wait([self._running_tasks[job.id]])

    def resume(self, job: Job) -> None:
        if job.state in ("queued", "running") or job.id in self._running_tasks:
            raise HTTPException(409, "The job has not stopped.")
        self.check_capacity()
        job.passed = job.error = None
        self._set_state(job, "queued")
        self._queue[job.id] = job
        self.dispatch()

    async def delete(self, job: Job) -> None:
        del self.jobs_by_id[job.id]
        await self.cancel(job)
        await asyncio.to_thread(
            shutil.rmtree, self.get_directory(job).rename(self._temp_directory / job.id), ignore_errors=True
        )

    def read_log(self, job: Job) -> bytes:
        path = self.get_directory(job) / LOG_FILE
        return bytes(self._logs[job.id]) if job.id in self._logs else path.read_bytes() if path.exists() else b""

    async def close(self) -> None:
        self._is_closed = True
        for task in self._running_tasks.values():
            task.cancel()
        await asyncio.gather(*self._running_tasks.values(), return_exceptions=True)

    def _persist_new_job(self, job: Job, request: JobRequest) -> None:
        staging_directory = self._temp_directory / job.id
        try:
            staging_directory.mkdir()
            write_durably(staging_directory / REQUEST_FILE, request.model_dump_json().encode())
            write_durably(staging_directory / JOB_FILE, job.model_dump_json().encode())
            staging_directory.rename(self.get_directory(job))
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    async def _run_job(self, job: Job, cores: int) -> None:
        def update_progress(module: str, progress: dict[str, Any]) -> None:
            job.progress[module] = ModuleProgress(**progress)

        log = self._logs[job.id] = bytearray()
        for _ in range(MAX_ATTEMPTS):
            outcome = await run_worker(
                "sample", self.get_directory(job), self._limits, threads=cores, log=log, on_progress=update_progress
            )
            if not outcome.is_interrupted:
                break
        job.passed, job.error = outcome.passed, outcome.error
        self._set_state(job, "failed" if outcome.error else "finished")

    def _release_job(self, job: Job, cores: int) -> None:
        del self._running_tasks[job.id]
        self._free_cores += cores
        with suppress(OSError):
            (self.get_directory(job) / LOG_FILE).write_bytes(self._logs.pop(job.id, b""))
        self.dispatch()

    def _set_state(self, job: Job, state: Any) -> None:
        job.state = state
        try:
            write_durably(self.get_directory(job) / JOB_FILE, job.model_dump_json().encode())
        except OSError as error:
            print(f"Cannot record that job {job.id} is {state}: {error.strerror}.", file=sys.stderr)
        self._state_changed.set()
        self._state_changed = asyncio.Event()


def _validate_settings(request: JobRequest, limits: Limits) -> Settings:
    """Returns the settings of `request`, after every check that needs no plan."""
    options = {name: getattr(request, name) for name in vars(Options())}
    run_settings = {name: getattr(request, name) for name in ("draws", "chains", "seed", "child_draws", "modules")}
    settings = Settings.from_json(run_settings | {"defaults": options})
    if settings.draws > limits.max_draws:
        raise CutstanError(f"{settings.draws:,} draws exceed {limits.max_draws:,}, this server's limit (--max-draws).")
    if request.threads and request.threads > limits.cores:
        raise CutstanError(f"{request.threads} threads exceed {limits.cores}, this server's limit (--cores).")
    return settings


def _load_jobs(directory: Path) -> list[Job]:
    jobs = []
    for path in directory.glob(f"*/{JOB_FILE}"):
        try:
            jobs.append(Job.model_validate_json(path.read_bytes()).model_copy(update={"id": path.parent.name}))
        except (OSError, ValidationError):
            print(f"Skipping the corrupt job file {path}.", file=sys.stderr)
    return jobs
