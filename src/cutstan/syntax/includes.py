"""Reads Stan source files and expands their `#include` directives."""

import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from cutstan.errors import CutstanError, Location, suggest_name

MAX_CHARACTERS = 2_000_000
MAX_INCLUDES = 1_000
MAX_INCLUDE_DEPTH = 30

# Resolves an included name, given the stack of open files (outermost first), to a file name and its text.
IncludeResolver: TypeAlias = Callable[[str, Sequence[str]], tuple[str, str]]

# Comments and strings are matched so that an `#include` inside one is skipped.
_DIRECTIVE_PATTERN = r"""//[^\n]*|/\*(?s:.*?)\*/|"[^"\n]*"|(/\*)|\#include\b\s*(?:"([^"\n]*)"|<([^>\n]*)>|(\S*))"""


def read_program(path: str | PathLike[str]) -> str:
    """Returns the text of a Stan file. Invalid UTF-8 is replaced: the lexer allows it only in comments and strings."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read(MAX_CHARACTERS + 1)  # enough for `expand_includes` to reject a longer file
    except OSError as error:
        raise CutstanError(f"cannot read the Stan program: {error.strerror}", Location(str(path))) from None


class DiskIncludeResolver:
    """Searches `paths` and the program's directory, as CmdStanPy does, then the including file's directory."""

    def __init__(self, paths: Iterable[str | PathLike[str]] = ()) -> None:
        self.paths = tuple(Path(path) for path in paths)

    def __call__(self, name: str, include_stack: Sequence[str]) -> tuple[str, str]:
        directories = dict.fromkeys([*self.paths, Path(include_stack[0]).parent, Path(include_stack[-1]).parent])
        for directory in directories:
            # stanc appends the name to the directory even if it starts with a slash.
            for path in (directory / name.lstrip("/"), directory / name):
                if posixpath.isfile(path):
                    return str(path), read_program(path)
        searched = ", ".join(map(str, directories))
        raise CutstanError(
            f"cannot find the included file {name}",
            hint=f"Looked in: {searched}. Put it there, or add its directory to the include paths.",
        )


class MemoryIncludeResolver:
    """Resolves names only among `files`, without file system access."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self.files = {posixpath.normpath(name): text for name, text in files.items()}

    def __call__(self, name: str, include_stack: Sequence[str]) -> tuple[str, str]:
        for directory in ("", posixpath.dirname(include_stack[0]), posixpath.dirname(include_stack[-1])):
            file = posixpath.normpath(posixpath.join(directory, name.lstrip("/")))
            if file in self.files:
                return file, self.files[file]
        raise CutstanError(
            f"the included file {name} is not among the files given", hint=suggest_name(name, self.files)
        )


def expand_includes(
    text: str, file: str = "<string>", includes: IncludeResolver | None = None
) -> tuple[str, dict[int, Location]]:
    """Returns the source with its includes expanded, and the origin of each line."""
    expansion = _Expansion(includes or DiskIncludeResolver())
    expansion.append_text(text, (file,))
    return "\n".join(expansion.lines), dict(enumerate(expansion.origins, start=1))


class _Expansion:
    def __init__(self, includes: IncludeResolver) -> None:
        self.includes = includes
        self.lines: list[str] = []
        self.origins: list[Location] = []
        self.character_count = self.include_count = 0
        self.function_files: set[str] = set()

    def append_text(self, text: str, include_stack: tuple[str, ...]) -> None:
        """Appends `text`, the contents of the last file of `include_stack`, expanding its includes."""
        file = include_stack[-1]
        self.character_count += len(text)
        if self.character_count > MAX_CHARACTERS:
            raise CutstanError(
                f"the program is longer than {MAX_CHARACTERS:,} characters, the limit",
                Location(file),
                "If it contains literal data, move them to the data file.",
            )
        text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        source_lines = text.split("\n")
        line, position = 1, 0

        def copy_until(end: int) -> None:
            nonlocal line
            copied_lines = text[position:end].split("\n")
            self.lines += copied_lines
            self.origins += [
                Location(file, line_number, 0, source_lines[line_number - 1])
                for line_number in range(line, line + len(copied_lines))
            ]
            line += len(copied_lines) - 1

        for match in re.finditer(_DIRECTIVE_PATTERN, text) if "#include" in text or len(include_stack) > 1 else ():
            if match.lastindex is None:
                continue
            copy_until(match.start())
            location = self.origins[-1]
            if match[1]:
                raise CutstanError("syntax error: this comment is never closed", location, "End it with */.")
            self.include_file(match[match.lastindex], include_stack, location)
            line += match[0].count("\n")
            position = match.end()
        copy_until(len(text))

    def include_file(self, name: str, include_stack: tuple[str, ...], location: Location) -> None:
        self.include_count += 1
        if not name:
            raise CutstanError("syntax error: #include names no file", location)
        if self.include_count > MAX_INCLUDES:
            raise CutstanError(f"the program includes more than {MAX_INCLUDES:,} files, the limit", location)
        if len(include_stack) > MAX_INCLUDE_DEPTH:
            raise CutstanError(f"includes are nested more than {MAX_INCLUDE_DEPTH} deep, the limit", location)
        try:
            file, text = self.includes(name, include_stack)
        except CutstanError as error:
            raise CutstanError(error.cause, error.location or location, error.hint) from None
        if file.endswith(".stanfunctions"):  # Stan reads such a file only once
            if (path := posixpath.abspath(file)) in self.function_files:
                return
            self.function_files.add(path)
        if posixpath.normpath(file) in map(posixpath.normpath, include_stack):
            raise CutstanError(f"{name} includes itself: {' -> '.join([*include_stack, file])}", location)
        self.append_text(text, (*include_stack, file))
