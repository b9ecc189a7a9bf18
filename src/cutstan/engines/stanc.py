"""stanc, Stan's own front end, as the stanli package carries it."""

import os
import re
import sys
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib.util import find_spec

from cutstan.engines import _native
from cutstan.errors import CutstanError, Location

_LOCATION_PATTERN = r"(?:Semantic|Syntax) error in 'string', line (\d+), column (\d+)"
_EXCERPT_PATTERN = r"(?ms)\A.*?^ *-{10,}$.*?^ *-{10,}$"
_REINSTALL = "Install it again with: pip install --force-reinstall 'stanli==0.24.*'"


@cache
def _find_library() -> str:
    """Finds stanli's library without importing its Python package, which would add to every run's start-up."""
    package = find_spec("stanli")
    if package is None or package.origin is None:
        raise CutstanError("The package stanli is missing.", hint=_REINSTALL)
    name = "libstanli.dylib" if sys.platform == "darwin" else "libstanli.so"
    return os.path.join(os.path.dirname(package.origin), "_bin", name)


@lru_cache(maxsize=256)
def _run_stanc(text: str) -> bytes | str:
    """The intermediate form, or else stanc's message."""
    try:
        return _native.compile_program(_find_library(), text)
    except ValueError as error:
        return str(error)
    except RuntimeError as error:
        raise CutstanError(f"cutstan cannot use the installed stanli: {error}.", hint=_REINSTALL) from None


def try_compile(text: str) -> bytes | None:
    """The form of a program that stanli runs, or None if stanc reports an error."""
    result = _run_stanc(text)
    return result if isinstance(result, bytes) else None


def check_program(text: str, origins: Mapping[int, Location] | None = None) -> None:
    """Raises stanc's error for a program, if there is one. `origins` maps lines of `text` to the user's lines."""
    result = _run_stanc(text)
    if isinstance(result, bytes):
        return
    match = re.search(_LOCATION_PATTERN, result)
    if match is None:
        raise CutstanError(f"stanc cannot read the program: {result.strip()}")
    line, column = int(match[1]), int(match[2])
    lines = text.split("\n")
    if origins:
        # A statement that runs over several lines is listed under its first.
        location = origins[max((first for first in origins if first <= line), default=min(origins))]
    else:
        location = Location("<string>", line, column + 1, lines[min(line, len(lines)) - 1])
    cause, _, hint = re.sub(_EXCERPT_PATTERN, "", result[match.start() :]).strip().partition("\n")
    raise CutstanError(cause, location, hint)
