"""Compiles Stan programs into shared libraries, and keeps them by content."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cutstan.engines.cmdstan.processes import CommandError, open_process_group
from cutstan.engines.cmdstan.toolchain import Toolchain
from cutstan.errors import CutstanError

_TBB_HEADERS = (
    *("blocked_range", "concurrent_unordered_map", "global_control", "parallel_for", "parallel_reduce"),
    *("task_arena", "task_scheduler_init", "task_scheduler_observer", "tbb_stddef"),
)
_MAX_COMPILERS = 4  # each takes over 1 GB
_POLL_SECONDS = 0.1


def get_cache_directory() -> Path:
    if configured := os.environ.get("CUTSTAN_CACHE"):
        return Path(configured).expanduser().absolute()
    from platformdirs import user_cache_path

    return user_cache_path("cutstan")


class Builder:
    """`poll` is called often while we wait, and may raise to stop the build."""

    def __init__(self, toolchain: Toolchain, threads: int, poll: Callable[[], None]) -> None:
        self._tools, self._jobs, self._poll = toolchain, min(threads, _MAX_COMPILERS), poll
        self._cache = get_cache_directory()

    def make_name(self, text: str) -> str:
        """The name of a program's library, of its class, and of the symbol that exports it."""
        return "stan_" + hashlib.sha256(f"{self._tools.identity}\0{text}".encode()).hexdigest()[:32]

    def get_library_path(self, name: str) -> Path:
        return self._cache / f"{name}.so"

    def build(self, programs: Mapping[str, str]) -> None:
        """Makes the library of each program, by name, that the cache lacks."""
        missing = [name for name in sorted(programs) if not self.get_library_path(name).exists()]
        if not missing:
            return
        try:
            self._cache.mkdir(parents=True, exist_ok=True)
            with ExitStack() as locks:
                for name in missing:  # in one order for every process, to avoid a deadlock
                    locks.enter_context(self._acquire_lock(name))
                if missing := [name for name in missing if not self.get_library_path(name).exists()]:
                    with tempfile.TemporaryDirectory(prefix="building-", dir=self._cache) as directory:
                        self._build({name: programs[name] for name in missing}, Path(directory))
        except OSError as error:
            hint = f"The cache is {self._cache}. Set CUTSTAN_CACHE to choose another directory."
            raise CutstanError(f"Cannot compile with CmdStan: {error}", hint=hint) from None

    def _build(self, programs: Mapping[str, str], directory: Path) -> None:
        (directory / "tbb").mkdir()
        for header in _TBB_HEADERS:
            (directory / "tbb" / f"{header}.h").write_text('#include "serial_tbb.hpp"\n')
        for name, text in programs.items():
            (directory / f"{name}.stan").write_text(text, encoding="utf-8")
        self._run([self._tools.make_stanc_command(name) for name in programs], directory)

        # Most of a compilation goes on Stan's headers, so each compiler takes several programs at once.
        names = list(programs)
        batches = {f"batch{job}": names[job :: self._jobs] for job in range(min(self._jobs, len(names)))}
        for batch, members in batches.items():
            (directory / f"{batch}.cpp").write_text(_make_batch_source(members))
        self._run([self._tools.make_compile_command(f"{batch}.cpp") for batch in batches], directory)
        for batch, members in batches.items():
            library = self._link(batch, directory)
            for name in members:
                try:
                    os.link(library, directory / name)
                except OSError:  # a file system without hard links
                    shutil.copy(library, directory / name)
                os.replace(directory / name, self.get_library_path(name))

    def _link(self, batch: str, directory: Path) -> Path:
        objects = [f"{batch}.o"]
        if b"SUNContext_Create" in (directory / objects[0]).read_bytes():
            objects += map(str, sorted(self._build_sundials().glob("*.o")))
        try:
            self._run([self._tools.make_link_command(objects, f"{batch}.so", self_contained=True)], directory)
        except CutstanError:  # some systems ship no static C++ runtime
            self._run([self._tools.make_link_command(objects, f"{batch}.so", self_contained=False)], directory)
        return directory / f"{batch}.so"

    def _build_sundials(self) -> Path:
        """The directory with the solvers' object files, built the first time that a program calls one."""
        built = self._cache / self.make_name("").replace("stan", "sundials")
        with self._acquire_lock(built.name):
            if not built.exists():
                with tempfile.TemporaryDirectory(prefix="building-", dir=self._cache) as scratch:
                    directory, sources = Path(scratch, "objects"), self._tools.list_sundials_sources()
                    directory.mkdir()
                    groups = (sources[job :: self._jobs] for job in range(self._jobs))
                    self._run([self._tools.make_sundials_command(group) for group in groups], directory)
                    directory.rename(built)
        return built

    @contextmanager
    def _acquire_lock(self, name: str) -> Iterator[None]:
        from filelock import FileLock, Timeout

        lock = FileLock(self._cache / f"{name}.lock")
        while not lock.is_locked:
            self._poll()
            with suppress(Timeout):
                lock.acquire(timeout=_POLL_SECONDS)
        try:
            yield
        finally:
            lock.release()

    def _run(self, commands: Sequence[list[str]], directory: Path) -> None:
        try:
            with open_process_group(directory) as group:
                for first in range(0, len(commands), self._jobs):
                    group.run_all(commands[first:][: self._jobs], self._poll)
        except CommandError as error:
            raise self._make_error(error.output, error.status) from None

    def _make_error(self, output: str, status: int) -> CutstanError:
        lines = output.strip().splitlines()
        relevant_lines = (
            [line for line in lines if "error:" in line][:3] or lines[-12:] or [f"It ended with status {status}."]
        )
        cause = f"CmdStan {self._tools.version} cannot compile a module's program."
        return CutstanError(cause, hint="\n".join(line[:400] for line in relevant_lines))


def _make_batch_source(names: Sequence[str]) -> str:
    lines = ['#include "shim.hpp"']
    for name in names:
        lines += [
            f"#define stan_model {name}_model",  # each file gives its class this alias
            f'#include "{name}.hpp"',
            "#undef stan_model",
            f'extern "C" __attribute__((visibility("default"))) const CutstanShim {name}',
            f"    = cutstan::shim_of<{name}_model>;",
        ]
    return "\n".join([*lines, ""])
