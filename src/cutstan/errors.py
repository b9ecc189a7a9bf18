"""User-facing exceptions and warnings."""

from collections.abc import Iterable
from typing import NamedTuple


class Location(NamedTuple):
    """A position in a user's file. `text` is the source line."""

    file: str
    line: int = 0
    column: int = 0
    text: str = ""

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" if self.line else self.file


class CutstanError(Exception):
    """Invalid input or an invalid cut, with its cause, location and a hint. The command line exits with 2."""

    def __init__(self, cause: str, location: Location | None = None, hint: str = "") -> None:
        super().__init__(cause, location, hint)
        self.cause, self.location, self.hint = cause, location, hint

    def __str__(self) -> str:
        lines = [self.cause]
        if self.location:
            lines = [f"{self.location}: {self.cause}"]
            if self.location.text:
                lines.append(f"{self.location.line:>6} | {self.location.text.strip()[:200]}")
        return "\n".join([*lines, self.hint]).rstrip()


class ResumableError(CutstanError):
    """A disk or cluster failure, unrelated to the inputs. A stored run can be resumed after it."""


class DiagnosticsWarning(UserWarning):
    """The draws were written but failed their diagnostics. The command line exits with 3."""


def create_missing_extra_error(
    extra: str, purpose: str, error: ImportError, location: Location | None = None
) -> CutstanError:
    """Returns the error for a missing optional dependency. `purpose` is the subject of its message."""
    return CutstanError(f"{purpose} needs cutstan[{extra}]: {error}.", location, f'Run: pip install "cutstan[{extra}]"')


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Returns a hint for the misspelt `name`: the closest of `valid_names`, or else a list of them."""
    from difflib import get_close_matches

    names = list(valid_names)
    if close_matches := get_close_matches(name, names, n=1):
        return f"Did you mean {close_matches[0]}?"
    return f"The choices are: {', '.join(names[:30])}." if names else ""
