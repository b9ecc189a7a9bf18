"""Runs compilers so that none outlives this process, however it ends."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_POLL_SECONDS = 0.1
# It leads the compilers' process group, and its input ends only if this process dies without cleaning up.
_WATCHDOG = 'trap "" TERM; read line; kill -TERM 0; sleep 1; rm -rf -- "$1"'


class CommandError(Exception):
    def __init__(self, output: str, status: int) -> None:
        super().__init__(output, status)
        self.output, self.status = output, status


class ProcessGroup:
    def __init__(self, group_id: int, directory: Path) -> None:
        self._group_id, self._directory = group_id, directory
        self.processes: list[subprocess.Popen[bytes]] = []

    def run_all(self, commands: Sequence[list[str]], poll: Callable[[], None]) -> None:
        """Runs the commands concurrently. `poll` is called often, and may raise."""
        with ExitStack() as stack:
            logs = [stack.enter_context(tempfile.TemporaryFile(dir=self._directory)) for _ in commands]
            self.processes = []
            for command, log in zip(commands, logs, strict=True):
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                self.processes.append(
                    subprocess.Popen(command, cwd=self._directory, process_group=self._group_id, **streams)  # type: ignore[call-overload]
                )
            for process, log in zip(self.processes, logs, strict=True):
                while process.poll() is None:
                    poll()
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL_SECONDS)
                if process.returncode != 0:
                    log.seek(0)
                    raise CommandError(log.read().decode(errors="replace"), process.returncode)


@contextmanager
def open_process_group(directory: Path) -> Iterator[ProcessGroup]:
    """Commands run in `directory`, which is a temporary one. Leaving ends them, with all that they started."""
    command = ["/bin/sh", "-c", _WATCHDOG, "sh", str(directory)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0) as watchdog:
        group = ProcessGroup(watchdog.pid, directory)
        try:
            yield group
        finally:
            os.killpg(watchdog.pid, signal.SIGTERM)  # lets a compiler delete its temporary files
            for process in group.processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
            with suppress(PermissionError):  # macOS, for a group of zombies
                os.killpg(watchdog.pid, signal.SIGKILL)
            for process in group.processes:
                process.wait()
