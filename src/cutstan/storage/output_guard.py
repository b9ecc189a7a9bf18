"""Validates output paths before any computation, so that no output overwrites a user's file."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from cutstan._util.files import PathLike
from cutstan.errors import CutstanError, Location
from cutstan.storage import layout

PROGRAM_SUFFIXES = (".stan", ".stanfunctions")
# For reports and plots: a stored run or a plan does not record which files it was read from.
INPUT_SUFFIXES = (*PROGRAM_SUFFIXES, ".toml", ".json", ".r", ".rdump", ".csv", ".parquet", ".nc")


@dataclass(frozen=True)
class OutputGuard:
    """Protects `input_paths`, the files of every stored run, and Stan programs.

    `run_directory` is a run that the same command will store, and that may not exist yet.
    """

    input_paths: Collection[PathLike] = ()
    run_directory: PathLike | None = None

    def check_file(self, path: PathLike, protected_suffixes: Collection[str] = PROGRAM_SUFFIXES) -> None:
        """Rejects an output file that cannot be written, or whose directory is missing, or that is protected."""
        parent = Path(path).parent
        will_be_created = self.run_directory is not None and _resolve_path(parent) == self._resolve_run_directory()
        if not os.path.isdir(parent) and not will_be_created:
            raise CutstanError(f"The directory {parent} does not exist.", Location(str(path)))
        self.check_files([path], protected_suffixes)

    def check_files(self, paths: Iterable[PathLike], protected_suffixes: Collection[str] = PROGRAM_SUFFIXES) -> None:
        """Like `check_file`, for files whose directory will be created if it is missing.

        An existing file with one of `protected_suffixes` is assumed to be user-written.
        """
        for path in paths:
            target, location = _resolve_path(path), Location(str(path))
            if os.path.isdir(path):
                raise CutstanError("This is a directory, where a file name is needed.", location)
            self.check_not_input(path)
            self._check_outside_runs(target, location)
            if os.path.isfile(path) and {Path(path).suffix.lower(), target.suffix.lower()} & {*protected_suffixes}:
                description = "a Stan program" if target.suffix.lower() in PROGRAM_SUFFIXES else "a file"
                raise CutstanError(
                    f"The output would overwrite {description} that cutstan did not write, or that was edited since.",
                    location,
                    "Choose another path, or remove the file.",
                )
            existing_ancestor = next(ancestor for ancestor in (Path(path), *target.parents) if os.path.exists(ancestor))
            if not os.access(existing_ancestor, os.W_OK):
                raise CutstanError("Cannot write here: permission denied.", location)

    def check_not_input(self, path: PathLike) -> None:
        if self.is_input(path):
            raise CutstanError("The output would overwrite an input.", Location(str(path)), "Choose another path.")

    def is_input(self, path: PathLike) -> bool:
        """Compares inodes, so that links and other spellings of a path are recognised."""
        existing_inputs = filter(os.path.isfile, self.input_paths)
        return os.path.isfile(path) and any(os.path.samefile(path, input_path) for input_path in existing_inputs)

    def _check_outside_runs(self, target: Path, location: Location) -> None:
        for directory in target.parents:
            if layout.is_reserved_path(target.relative_to(directory)) and (
                directory == self._resolve_run_directory() or layout.is_run_directory(directory)
            ):
                cause = f"The output would overwrite a part of the stored run {directory}."
                raise CutstanError(cause, location, "Choose another path.")

    def _resolve_run_directory(self) -> Path | None:
        return None if self.run_directory is None else _resolve_path(layout.resolve_run_directory(self.run_directory))


def check_run_directory(directory: Path) -> None:
    """Rejects `directory` if it is inside another run, or has unrelated files at a run's reserved paths."""
    OutputGuard()._check_outside_runs(_resolve_path(directory), Location(str(directory)))
    if os.path.isdir(directory) and not layout.is_run_directory(directory):
        reserved_names = [
            layout.MANIFEST_FILE,
            layout.DRAWS_DIRECTORY,
            layout.TUNING_DIRECTORY,
            layout.FINDINGS_DIRECTORY,
        ]
        for name in (*reserved_names, *(path.name for path in directory.glob("revision-*"))):
            if os.path.lexists(directory / name):
                cause = f"The directory holds no cutstan run, and its {name} conflicts with one."
                raise CutstanError(cause, Location(str(directory)), "Choose another directory.")


def _resolve_path(path: PathLike) -> Path:
    return Path(os.path.realpath(path))
