"""Reads a stored run without translating or hashing its inputs. Draws are read lazily."""

import os
from pathlib import Path

import numpy as np

from cutstan._util.files import PathLike
from cutstan.errors import CutstanError, Location
from cutstan.execution.draw_table import Block, BlockTable
from cutstan.execution.results import SAMPLER_STATISTICS, RunResult
from cutstan.metadata import ModelMetadata
from cutstan.settings import Settings
from cutstan.storage import layout
from cutstan.storage.data import StoredData
from cutstan.storage.inputs import RunInputs
from cutstan.storage.parquet import BlockReader


def read_run(directory: PathLike) -> tuple[RunResult, ModelMetadata]:
    """Reads the finished run in `directory`, which may also be a run's `revision-N` directory."""
    revision_directory = _find_finished_revision(layout.resolve_run_directory(directory))
    try:
        metadata = ModelMetadata.from_json(
            layout.read_json(revision_directory / layout.PLAN_FILE), StoredData(revision_directory)
        )
        return _read_result(revision_directory, sum(variable.size for variable in metadata.variables)), metadata
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise layout.DamagedFileError(
            f"The stored run is damaged: {error!r}.", Location(str(revision_directory))
        ) from None


def _find_finished_revision(directory: Path) -> Path:
    location, resolved_directory = Location(str(directory)), directory.resolve()
    if (
        os.path.isfile(directory / layout.INPUTS_FILE)
        and layout.read_current_revision(resolved_directory.parent) is not None
    ):
        revision_directory = resolved_directory
    elif (revision_number := layout.read_current_revision(directory)) is not None:
        revision_directory = layout.get_revision_directory(directory, revision_number)
    elif layout.is_run_directory(directory):
        cause = "This file of the stored run is missing or damaged."
        raise layout.DamagedFileError(cause, Location(str(directory / layout.MANIFEST_FILE)))
    else:
        exists = os.path.exists(directory)
        cause = "This is not the directory of a stored run." if exists else "There is no such directory."
        raise CutstanError(cause, location, "Give the directory that --output or output_dir= named.")
    if (revision_directory / layout.RESULT_FILE).exists():
        return revision_directory
    finished_revisions = sorted(
        map(str, (path.parent for path in revision_directory.parent.glob(f"revision-*/{layout.RESULT_FILE}")))
    )
    alternatives = f" Finished revisions: {', '.join(finished_revisions)}." if finished_revisions else ""
    if (revision_directory / layout.ERROR_FILE).exists():
        message = (revision_directory / layout.ERROR_FILE).read_text(encoding="utf-8", errors="replace")
        raise CutstanError("The run ended in an error.", location, f"{message}{alternatives.strip()}")
    hint = f"If it has stopped, repeat the command that started it, which resumes it.{alternatives}"
    raise CutstanError("The run has not finished.", location, hint)


def _read_result(revision_directory: Path, column_count: int) -> RunResult:
    settings = Settings.from_json(
        RunInputs.from_json(layout.read_json(revision_directory / layout.INPUTS_FILE)).settings
    )
    stages, block_reader = (
        layout.read_json(revision_directory / layout.RESULT_FILE)["stages"],
        BlockReader(revision_directory.parent),
    )
    table, statistics = BlockTable(block_reader, settings.draws, column_count), {}
    for name, stage in stages.items():
        blocks = [Block(file, start, stop) for file, start, stop in stage["blocks"]]
        table.add_columns(np.array(stage["columns"], np.int64), blocks)
        if stage["diagnostics"]["kind"] == "parent":
            statistics[name] = BlockTable(block_reader, settings.draws, len(SAMPLER_STATISTICS))
            statistics[name].add_columns(
                np.array([*map(SAMPLER_STATISTICS.index, stage["statistics"])]), blocks, len(stage["columns"])
            )
    reports = {name: stage["diagnostics"] for name, stage in stages.items()}
    timing = layout.read_json(revision_directory / layout.TIMING_FILE)
    return RunResult(settings, table, reports, statistics, {name: float(timing[name]) for name in stages})
