"""Synchronous requests: a plan, a translation or a report. They bypass the job queue."""

import asyncio
import tempfile
from pathlib import Path

from starlette.exceptions import HTTPException

from cutstan.errors import CutstanError
from cutstan.service.limits import Limits
from cutstan.service.processes import run_worker
from cutstan.service.schemas import ModelRequest
from cutstan.service.worker import REQUEST_FILE, RESPONSE_FILE


class SyncRequestRunner:
    def __init__(self, temp_directory: Path, limits: Limits) -> None:
        self._temp_directory, self._limits = temp_directory, limits
        self._semaphore, self._request_count = asyncio.Semaphore(limits.cores), 0

    async def run_action(self, action: str, directory: Path) -> None:
        """Runs `action` on `directory` in a worker process. Raises CutstanError if it fails."""
        if self._request_count >= self._limits.cores + self._limits.max_queue_length:
            raise HTTPException(
                429, f"{self._limits.max_queue_length:,} requests are waiting, this server's limit (--max-queue)."
            )
        self._request_count += 1
        try:
            async with self._semaphore:
                outcome = await run_worker(action, directory, self._limits)
        finally:
            self._request_count -= 1
        if outcome.error:
            raise CutstanError(outcome.error)

    async def run_request(self, action: str, request: ModelRequest) -> bytes:
        """Runs `action` on `request` in a temporary directory, and returns the JSON response."""
        with tempfile.TemporaryDirectory(dir=self._temp_directory) as directory:
            Path(directory, REQUEST_FILE).write_bytes(request.model_dump_json().encode())
            await self.run_action(action, Path(directory))
            return Path(directory, RESPONSE_FILE).read_bytes()
