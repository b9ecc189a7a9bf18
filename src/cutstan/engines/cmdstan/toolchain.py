"""Finds CmdStan and a C++ compiler, and says how to call them."""

import os
import platform
import re
import shlex
import shutil
import sys
from pathlib import Path

from cutstan._util.caching import cached_property
from cutstan.errors import CutstanError

SHIM = Path(__file__).with_name("shim")

# No fused multiply-add: a seed must give the same draws on every worker.
_FLAGS = ("-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-w", "-Wno-narrowing")
_MODEL_FLAGS = ("-std=c++17", "-O3", "-pthread", "-DSTAN_THREADS", "-D_REENTRANT", "-DBOOST_DISABLE_ASSERTS")
_SUNDIALS_SOURCES = (
    *("cvodes/*.c", "idas/*.c", "kinsol/*.c", "sundials/*.c", "nvector/serial/nvector_serial.c"),
    *("sunmatrix/band/[!f]*.c", "sunmatrix/dense/[!f]*.c", "sunlinsol/band/[!f]*.c", "sunlinsol/dense/[!f]*.c"),
    *("sunnonlinsol/newton/[!f]*.c", "sunnonlinsol/fixedpoint/[!f]*.c"),
)
_MIN_VERSION = (2, 33)  # the first with tuples, and with only today's array syntax
_INSTALL_ADVICE = (
    "Install it with `conda install -c conda-forge cmdstan` or with `install_cmdstan`, "
    "or set CMDSTAN to the directory that holds it."
)


def _find_installation(reason: CutstanError | None) -> Path:
    home = os.environ.get("CMDSTAN", "")
    if home and Path(home, "bin", "stanc").is_file():
        return Path(home).absolute()  # as CmdStanPy would, without the half second that its import takes
    from cmdstanpy import cmdstan_path

    try:
        return Path(cmdstan_path()).absolute()
    except ValueError as error:
        need = f"{reason.cause}\nIt needs CmdStan" if reason else "The engine cmdstan needs CmdStan"
        detail = f" ({error})" if home else ""
        raise CutstanError(
            f"{need}, which was not found{detail}.", reason.location if reason else None, _INSTALL_ADVICE
        ) from None


class Toolchain:
    """Only CmdStan's stanc and its sources are used: nothing that it has built, and nothing is written into it."""

    def __init__(self, reason: CutstanError | None = None) -> None:
        """`reason` tells a user who did not ask for CmdStan why it is needed."""
        self.home = _find_installation(reason)
        self._math = self.home / "stan" / "lib" / "stan_math"
        try:
            makefile = (self.home / "makefile").read_text(encoding="utf-8")
            [self.version] = re.findall(r"^CMDSTAN_VERSION *:= *(\d+\.\d+\S*)", makefile, re.MULTILINE)
        except (OSError, ValueError):
            raise CutstanError(f"{self.home} is not a complete CmdStan installation.", hint=_INSTALL_ADVICE) from None
        if tuple(map(int, re.findall(r"\d+", self.version)[:2])) < _MIN_VERSION:
            cause = f"CmdStan {self.version} is too old: cutstan needs {_MIN_VERSION[0]}.{_MIN_VERSION[1]} or later."
            raise CutstanError(cause, hint=_INSTALL_ADVICE)

    @cached_property
    def identity(self) -> str:
        """All that decides a library's content and where it can run, but for its program."""
        shim = [path.read_text(encoding="utf-8") for path in sorted(SHIM.glob("*.h*"))]
        return repr((self.version, sys.platform, platform.machine(), platform.libc_ver(), _FLAGS, _MODEL_FLAGS, shim))

    @cached_property
    def compiler(self) -> list[str]:
        """CXX, or else the system's compiler, or else the one that conda installs with CmdStan."""
        configured = shlex.split(os.environ.get("CXX", ""))
        if configured and shutil.which(configured[0]):
            return configured
        conda_compilers = sorted([*self.home.parent.glob("*-conda-*-c++"), *self.home.parent.glob("*-apple-*-clang++")])
        for name in [] if configured else ["c++", "g++", "clang++", *map(str, conda_compilers)]:
            if path := shutil.which(name):
                return [path]
        cause = f"CXX names {configured[0]}, which was not found." if configured else "No C++ compiler was found."
        raise CutstanError(f"CmdStan needs a C++ compiler. {cause}", hint="Install g++ or clang++, or set CXX.")

    def _find_library(self, pattern: str) -> Path:
        matches = sorted(path for path in (self._math / "lib").glob(pattern) if path.is_dir())
        if not matches:
            raise CutstanError(
                f"{self.home} is not a complete CmdStan installation: it lacks {pattern}.", hint=_INSTALL_ADVICE
            )
        return matches[-1]

    def _get_sundials_includes(self) -> list[str]:
        sundials = self._find_library("sundials_*")
        return [f"-I{sundials / 'include'}", f"-I{sundials / 'src' / 'sundials'}"]

    def make_stanc_command(self, name: str) -> list[str]:
        """Translates NAME.stan into NAME.hpp, whose class is NAME."""
        stanc = str(self.home / "bin" / "stanc")
        return [stanc, f"--name={name}", "--filename-in-msg=module", f"--o={name}.hpp", f"{name}.stan"]

    def make_compile_command(self, source: str) -> list[str]:
        directories = [
            ".",
            SHIM,
            self.home / "stan" / "src",
            self._math,
            self._find_library("eigen_*"),
            self._find_library("boost_*"),
        ]
        includes = [*(f"-I{directory}" for directory in directories), *self._get_sundials_includes()]
        return [*self.compiler, *_FLAGS, *_MODEL_FLAGS, *includes, "-c", source]

    def list_sundials_sources(self) -> list[Path]:
        """CmdStan's own build of its differential-equation and algebraic solvers cannot go into a shared library."""
        directory = self._find_library("sundials_*") / "src"
        paths = (path for pattern in _SUNDIALS_SOURCES for path in sorted(directory.glob(pattern)))
        return [path for path in paths if path.name != "sundials_profiler.c"]

    def make_sundials_command(self, sources: list[Path]) -> list[str]:
        options = ["-O2", "-DNO_FPRINTF_OUTPUT", "-include", "stan_sundials_printf_override.hpp", "-x", "c", "-c"]
        return [*self.compiler, *_FLAGS, *self._get_sundials_includes(), *options, *map(str, sources)]

    def make_link_command(self, objects: list[str], library: str, *, self_contained: bool) -> list[str]:
        """A self-contained library brings its own C++ runtime, as Python's may be older than the compiler's."""
        linux = ["-static-libstdc++", "-Wl,--exclude-libs,ALL"] if self_contained and sys.platform == "linux" else []
        return [*self.compiler, "-shared", "-pthread", *linux, *objects, "-o", library]
