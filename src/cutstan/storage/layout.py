"""The file names and JSON files of a stored run. docs/long-runs.md describes the format."""

import json
import os
import re
from pathlib import Path
from typing import Any

from cutstan._util.files import LOCK_FILE, PathLike, write_durably
from cutstan.errors import CutstanError, Location

FORMAT_NAME = "cutstan run"
FORMAT_VERSION = 1  # increment on any incompatible change; every earlier version must stay readable

MANIFEST_FILE = "run.json"
DRAWS_DIRECTORY = "draws"
TUNING_DIRECTORY = "tuning"
FINDINGS_DIRECTORY = "findings"  # saved results of compare, sweep and select
# Within a revision:
MODEL_FILE = "model.stan"
CUT_FILE = "cut.toml"
DATA_FILE = "data.json"
INPUTS_FILE = "inputs.json"
PLAN_FILE = "plan.json"
RESULT_FILE = "result.json"
TIMING_FILE = "timing.json"
ERROR_FILE = "error.txt"

REPAIR_HINT = "Repeat the command that created the run, which repairs it."

_REVISION_FILE_PATTERN = "|".join(
    map(re.escape, (MODEL_FILE, CUT_FILE, DATA_FILE, INPUTS_FILE, PLAN_FILE, RESULT_FILE, TIMING_FILE, ERROR_FILE))
)
_RESERVED_PATH_PATTERN = re.compile(
    rf"{re.escape(MANIFEST_FILE)}|{re.escape(LOCK_FILE)}|({DRAWS_DIRECTORY}|{TUNING_DIRECTORY})(/.*)?"
    rf"|(revision-\d+/)?{FINDINGS_DIRECTORY}(/.*\.json)?"
    rf"|revision-\d+(/({_REVISION_FILE_PATTERN}|data-\d+\.parquet))?",
    re.IGNORECASE | re.DOTALL,  # some file systems ignore case
)


class DamagedFileError(CutstanError):
    """A JSON file of a stored run is missing or corrupt."""

    def __init__(self, cause: str, location: Location | None = None, hint: str = REPAIR_HINT) -> None:
        super().__init__(cause, location, hint)


def resolve_run_directory(directory: PathLike) -> Path:
    """Returns an absolute path, because a fit reads its draws lazily and the working directory may change."""
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise CutstanError(f"A run's directory must be a path, not {directory!r}.")
    return Path(os.path.expanduser(directory)).absolute()


def is_reserved_path(relative_path: Path) -> bool:
    """Whether the format has a file or directory at this path within a run. Users may keep other files there."""
    return bool(_RESERVED_PATH_PATTERN.fullmatch(relative_path.as_posix()))


def is_run_directory(directory: Path) -> bool:
    """Whether `directory` holds a stored run, even one whose manifest is damaged."""
    if read_json_if_valid(directory / MANIFEST_FILE).get("format") == FORMAT_NAME:
        return True
    revisions = (get_revision_directory(directory, revision_number) for revision_number in list_revisions(directory))
    return any("cutstan" in read_json_if_valid(revision / INPUTS_FILE) for revision in revisions)


def get_revision_directory(directory: Path, revision_number: int) -> Path:
    return directory / f"revision-{revision_number}"


def list_revisions(directory: Path) -> list[int]:
    suffixes = (path.name.removeprefix("revision-") for path in directory.glob("revision-*") if os.path.isdir(path))
    return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())


def read_current_revision(directory: Path) -> int | None:
    """Returns the current revision number, or None if there is no run or its manifest is corrupt."""
    manifest = read_json_if_valid(directory / MANIFEST_FILE)
    version, revision_number = manifest.get("version"), manifest.get("revision")
    if manifest.get("format") != FORMAT_NAME or not isinstance(version, int):
        return None
    if version > FORMAT_VERSION:
        cause = f"This run has format {version}, and this cutstan reads formats up to {FORMAT_VERSION}."
        raise CutstanError(cause, Location(str(directory / MANIFEST_FILE)), "Upgrade cutstan.")
    return revision_number if isinstance(revision_number, int) else None


def write_manifest(directory: Path, revision_number: int) -> None:
    write_json(
        directory / MANIFEST_FILE, {"format": FORMAT_NAME, "version": FORMAT_VERSION, "revision": revision_number}
    )


def read_stored_seed(directory: Path) -> int | None:
    """Returns the seed of the run in `directory`, so that a command without a seed can resume it."""
    if not is_run_directory(directory):
        return None
    current_number = read_current_revision(directory)
    for revision_number in sorted(
        list_revisions(directory), key=lambda revision_number: (revision_number != current_number, -revision_number)
    ):
        settings = read_json_if_valid(get_revision_directory(directory, revision_number) / INPUTS_FILE).get("settings")
        if isinstance(settings, dict) and isinstance(seed := settings.get("seed"), int):
            return seed
    return None


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise DamagedFileError(f"Cannot read the stored run: {error.strerror}.", Location(str(path))) from None
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise DamagedFileError("This file of the stored run is damaged.", Location(str(path)))
    return values


def read_json_if_valid(path: Path) -> dict[str, Any]:
    """Returns the JSON object in `path`, or an empty dict if it is missing, corrupt or not a regular file."""
    try:
        return read_json(path) if os.path.isfile(path) else {}
    except DamagedFileError:
        return {}


def encode_json(values: Any) -> bytes:
    return json.dumps(values).encode() + b"\n"


def write_json(path: Path, values: Any) -> None:
    write_durably(path, encode_json(values))
