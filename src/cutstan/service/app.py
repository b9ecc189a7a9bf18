"""The FastAPI application and its routes. Route names are the OpenAPI operation ids, so they are fixed."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response, StreamingResponse
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from cutstan._version import __version__
from cutstan.errors import CutstanError
from cutstan.fit.csv import iterate_csv_chunks
from cutstan.service import results, schemas
from cutstan.service.jobs import JobQueue
from cutstan.service.limits import Limits
from cutstan.service.middleware import AuthMiddleware
from cutstan.service.request_parsing import describe_request_body, format_validation_errors, read_body
from cutstan.service.schemas import Job, JobRequest, ModelRequest
from cutstan.service.sync_requests import SyncRequestRunner
from cutstan.service.worker import REPORT_FILE, RUN_DIRECTORY
from cutstan.storage.parquet import DamagedBlockError

VariablesQuery = Annotated[list[str] | None, Query(description="A variable or one element. Repeat it for more.")]
_MEDIA_TYPES = {"csv": "text/csv", "parquet": "application/vnd.apache.parquet"}
_ERROR_DESCRIPTIONS = {
    400: "The form cannot be read.",
    401: "The token is missing or wrong.",
    404: "There is no such job.",
    409: "The job's state does not allow this operation.",
    413: "The request is too large.",
    422: "The input is invalid or exceeds a limit.",
    429: "The queue is full.",
}


def create_app(directory: Path, token: str, limits: Limits) -> FastAPI:
    """Creates the application. The caller must hold the lock on `directory`."""
    temp_directory = directory / ".scratch"
    shutil.rmtree(temp_directory, ignore_errors=True)
    temp_directory.mkdir(mode=0o700)
    (directory / "jobs").mkdir(mode=0o700, exist_ok=True)
    job_queue, sync_runner = (
        JobQueue(directory / "jobs", temp_directory, limits),
        SyncRequestRunner(temp_directory, limits),
    )

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        job_queue.dispatch()
        yield
        await job_queue.close()

    app = FastAPI(
        title="cutstan",
        version=__version__,
        summary="Cut posteriors from an unchanged joint Stan program.",
        lifespan=lifespan,
        docs_url=None,  # the interactive pages would load third-party scripts
        redoc_url=None,
        # Only for the OpenAPI document; AuthMiddleware checks the token.
        dependencies=[Depends(HTTPBearer(auto_error=False))],
        responses={
            status: {"model": schemas.Problem, "description": text} for status, text in _ERROR_DESCRIPTIONS.items()
        },
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(AuthMiddleware, token=token, max_body_megabytes=limits.max_body_megabytes)
    _add_error_handlers(app)
    for router in (
        _create_model_router(sync_runner, limits),
        _create_job_router(job_queue, limits),
        _create_result_router(job_queue, sync_runner),
    ):
        app.include_router(router)
    return app


def _add_error_handlers(app: FastAPI) -> None:
    def register_handler(error_type: type[Exception], status: int, format_detail: Callable[[Any], str]) -> None:
        def handle_error(_: Request, error: Exception) -> Response:
            return JSONResponse({"detail": format_detail(error).encode(errors="replace").decode()}, status)

        app.add_exception_handler(error_type, handle_error)

    register_handler(CutstanError, 422, str)
    register_handler(RequestValidationError, 422, lambda error: format_validation_errors(error.errors()))
    register_handler(
        DamagedBlockError, 409, lambda _: "A block of draws is missing or damaged. Resume the job to resample it."
    )
    register_handler(ClientDisconnect, 400, lambda _: "The client disconnected.")
    register_handler(OSError, 507, lambda error: f"The server cannot use its disk: {error.strerror}.")


def _create_model_router(sync_runner: SyncRequestRunner, limits: Limits) -> APIRouter:
    router = APIRouter()

    async def run_model_action(action: str, request: Request) -> Response:
        body = await read_body(request, ModelRequest, limits)
        return Response(await sync_runner.run_request(action, body), media_type="application/json")

    @router.post(
        "/plan", name="plan", response_model=schemas.PlanAnswer, openapi_extra=describe_request_body(ModelRequest)
    )
    async def create_plan(request: Request) -> Response:
        """The modules, their order and the factorisation."""
        return await run_model_action("plan", request)

    @router.post(
        "/translate", name="translate", response_model=schemas.Files, openapi_extra=describe_request_body(ModelRequest)
    )
    async def translate_model(request: Request) -> Response:
        """One standalone Stan program per module."""
        return await run_model_action("translate", request)

    return router


def _create_job_router(job_queue: JobQueue, limits: Limits) -> APIRouter:
    router = APIRouter(prefix="/jobs")

    @router.post("", name="submit", status_code=202, openapi_extra=describe_request_body(JobRequest))
    async def submit_job(request: Request, response: Response) -> Job:
        """Queues a run. An accepted job survives a server restart."""
        job_queue.check_capacity()
        job = await job_queue.submit(await read_body(request, JobRequest, limits))
        response.headers["Location"] = f"/jobs/{job.id}"
        return job

    @router.get("")
    async def list_jobs() -> list[Job]:
        """Every job, the oldest first."""
        return list(job_queue.jobs_by_id.values())

    @router.get("/{id}", name="follow")
    async def get_job(id: str, wait: Annotated[float, Query(ge=0, le=3600)] = 0) -> Job:
        """The job's state and progress. With `wait`, responds when the job stops, or after that many seconds."""
        await job_queue.wait_until_stopped(job := job_queue.get_job(id), wait)
        return job

    @router.get("/{id}/log", name="log", response_class=PlainTextResponse)
    async def get_log(id: str) -> str:
        """The tail of the worker's output, including any crash traceback."""
        return job_queue.read_log(job_queue.get_job(id)).decode(errors="replace")

    @router.post("/{id}/cancel", name="cancel")
    async def cancel_job(id: str) -> Job:
        """Stops the job and keeps its finished blocks. Has no effect on a stopped job."""
        await job_queue.cancel(job := job_queue.get_job(id))
        return job

    @router.post("/{id}/resume", name="resume")
    async def resume_job(id: str) -> Job:
        """Requeues a stopped job, which continues from its finished blocks."""
        job_queue.resume(job := job_queue.get_job(id))
        return job

    @router.delete("/{id}", name="delete", status_code=204)
    async def delete_job(id: str) -> None:
        """Stops the job, and removes it with its draws."""
        await job_queue.delete(job_queue.get_job(id))

    return router


def _create_result_router(job_queue: JobQueue, sync_runner: SyncRequestRunner) -> APIRouter:
    router = APIRouter(prefix="/jobs/{id}")
    summary_semaphore = asyncio.Semaphore(2)  # each summary of a large run needs hundreds of megabytes

    async def get_finished_job_directory(id: str) -> Path:
        job = job_queue.get_job(id)
        if job.state != "finished":
            raise HTTPException(409, f"The job has no results: its state is {job.state}. {job.error or ''}".strip())
        return job_queue.get_directory(job)

    @router.get("/summary", name="summary", response_model=schemas.Summary)
    async def get_summary(
        directory: Annotated[Path, Depends(get_finished_job_directory)], var: VariablesQuery = None
    ) -> Any:
        """Mean, MCSE, sd, quantiles, ESS and R-hat."""
        async with summary_semaphore:
            return await asyncio.to_thread(
                lambda: results.build_summary(results.open_fit(directory / RUN_DIRECTORY), var)
            )

    @router.get("/diagnostics", name="diagnostics", response_model=schemas.Diagnostics)
    def get_diagnostics(directory: Annotated[Path, Depends(get_finished_job_directory)]) -> Any:
        """The diagnostic status, a hint for each failure, and a row per module."""
        return results.build_diagnostics(results.open_fit(directory / RUN_DIRECTORY))

    @router.get(
        "/draws",
        name="draws",
        response_class=Response,
        responses={200: {"content": {media_type: {} for media_type in _MEDIA_TYPES.values()}}},
    )
    def get_draws(
        directory: Annotated[Path, Depends(get_finished_job_directory)],
        var: VariablesQuery = None,
        format: Literal["csv", "parquet"] = "csv",
    ) -> Response:
        """A row per draw, ordered by chain. The header Cutstan-Diagnostics is passed or failed."""
        fit = results.open_fit(directory / RUN_DIRECTORY)
        chunks = (
            iterate_csv_chunks(fit.run, fit.metadata, var)
            if format == "csv"
            else results.iterate_parquet_chunks(fit, var)
        )
        first_chunks = [next(chunks), next(chunks)]  # raise any error before the status line is sent
        headers = {
            "Cutstan-Diagnostics": "passed" if fit.passed else "failed",
            "Content-Disposition": f'attachment; filename="draws.{format}"',
        }
        return StreamingResponse(chain(first_chunks, chunks), headers=headers, media_type=_MEDIA_TYPES[format])

    @router.get("/report", name="report", response_class=HTMLResponse)
    async def get_report(directory: Annotated[Path, Depends(get_finished_job_directory)]) -> Response:
        """The self-contained HTML report."""
        if not (directory / REPORT_FILE).exists():
            await sync_runner.run_action("report", directory)
        if not (directory / REPORT_FILE).exists():
            raise HTTPException(404, "The job was deleted.")
        return HTMLResponse((directory / REPORT_FILE).read_bytes())

    return router
