"""Writes a run directory under an exclusive lock. Revisions are added or repaired, never overwritten."""

import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from cutstan._util.files import create_directory, lock_directory, write_durably
from cutstan.errors import CutstanError, Location, ResumableError
from cutstan.execution.results import SAMPLER_STATISTICS, RunResult
from cutstan.metadata import ModelMetadata
from cutstan.plan import Plan
from cutstan.storage import layout
from cutstan.storage.data import encode_data
from cutstan.storage.inputs import RunInputs
from cutstan.storage.output_guard import OutputGuard, check_run_directory
from cutstan.storage.task_store import DiskTaskStore, StageDirectory, report_disk_errors


@contextmanager
def open_run(directory: Path, plan: Plan, metadata: ModelMetadata, inputs: RunInputs) -> Iterator["RunWriter"]:
    """Starts a run, resumes it, or adds a revision to it."""
    with report_disk_errors(directory):
        check_run_directory(directory)
    create_directory(directory)
    writer = RunWriter(directory, plan, metadata, inputs)
    with lock_directory(directory, "Another process is writing this run."):
        with report_disk_errors(directory):
            writer.open_revision()
        try:
            yield writer
        except CutstanError as error:
            if not isinstance(error, ResumableError) and not (writer.revision_directory / layout.RESULT_FILE).exists():
                with suppress(OSError):
                    write_durably(writer.revision_directory / layout.ERROR_FILE, f"{error}\n".encode(errors="replace"))
            raise


class RunWriter:
    def __init__(self, directory: Path, plan: Plan, metadata: ModelMetadata, inputs: RunInputs) -> None:
        self._directory, self._plan, self._metadata, self._inputs = directory, plan, metadata, inputs
        self.revision_directory = directory  # until `open_revision`
        labels = plan.get_labels()
        self._stage_directories = {
            stage.name: StageDirectory.from_stage(
                stage.name, inputs.stage_keys[stage.name], [labels[column] for column in stage.output_columns]
            )
            for stage in plan.stages
        }
        directories_by_key = {inputs.stage_keys[name]: stage for name, stage in self._stage_directories.items()}
        self.task_store = DiskTaskStore(directory, directories_by_key)

    def open_revision(self) -> None:
        """Makes the revision with these inputs the current one, creating or repairing its files."""
        previous_number = layout.read_current_revision(self._directory)
        inputs_by_revision = {
            revision_number: self._read_inputs(revision_number)
            for revision_number in layout.list_revisions(self._directory)
        }
        revision_number = next(
            (
                revision_number
                for revision_number, inputs in inputs_by_revision.items()
                if self._is_same_run(revision_number, inputs)
            ),
            None,
        )
        if revision_number is None:
            self._validate_new_revision(inputs_by_revision, previous_number)
            revision_number = max(inputs_by_revision, default=0) + 1
        self.revision_directory = self._get_revision_directory(revision_number)
        if previous_number not in (None, revision_number):
            _move_exploration_results(self._directory, self._get_revision_directory(previous_number))
        layout.write_manifest(self._directory, revision_number)
        if revision_number in inputs_by_revision:
            self._write_inputs(self.revision_directory, inputs_by_revision[revision_number] or self._inputs)
        else:
            staging_directory = self._directory / ".revision.partial"
            shutil.rmtree(staging_directory, ignore_errors=True)
            staging_directory.mkdir()
            self._write_inputs(staging_directory, self._inputs)
            staging_directory.rename(self.revision_directory)
        _move_exploration_results(self.revision_directory, self._directory)
        (self.revision_directory / layout.ERROR_FILE).unlink(missing_ok=True)

    def write_result(self, run: RunResult) -> None:
        """Marks the revision as finished. Files that are already correct are not touched."""
        with report_disk_errors(self._directory):
            stages = {
                stage.name: {
                    "folder": self._stage_directories[stage.name].draws_path,
                    "names": self._stage_directories[stage.name].labels,
                    "statistics": SAMPLER_STATISTICS if stage.name in run.statistics else (),
                    "columns": stage.output_columns.tolist(),
                    "blocks": self.task_store.finalize_blocks(self._inputs.stage_keys[stage.name]),
                    "diagnostics": run.reports[stage.name],
                }
                for stage in self._plan.stages
            }
            timing = layout.read_json_if_valid(self.revision_directory / layout.TIMING_FILE)
            if timing.keys() != stages.keys() or not all(isinstance(value, int | float) for value in timing.values()):
                layout.write_json(
                    self.revision_directory / layout.TIMING_FILE, {name: run.seconds[name] for name in stages}
                )
            layout.write_json(
                self.revision_directory / layout.RESULT_FILE, {"passed": not run.failures, "stages": stages}
            )

    def _get_revision_directory(self, revision_number: int) -> Path:
        return layout.get_revision_directory(self._directory, revision_number)

    def _read_inputs(self, revision_number: int) -> RunInputs | None:
        """None if the revision's inputs.json is damaged."""
        try:
            return RunInputs.from_json(
                layout.read_json(self._get_revision_directory(revision_number) / layout.INPUTS_FILE)
            )
        except (CutstanError, KeyError, TypeError, ValueError):
            return None

    def _is_same_run(self, revision_number: int, stored_inputs: RunInputs | None) -> bool:
        if stored_inputs:
            return self._inputs.is_same_run(stored_inputs)
        # Without inputs.json, the program, the cut and the stages' directories, which are named by hash, identify it.
        revision_directory = self._get_revision_directory(revision_number)
        plan = layout.read_json_if_valid(revision_directory / layout.PLAN_FILE)
        if (plan.get("source"), plan.get("cut")) != (self._metadata.source, self._metadata.cut.to_dict()):
            return False
        if not (revision_directory / layout.RESULT_FILE).exists():
            return any((self._directory / stage.journal_path).exists() for stage in self._stage_directories.values())
        try:
            stored_paths = [
                stage["folder"]
                for stage in layout.read_json(revision_directory / layout.RESULT_FILE)["stages"].values()
            ]
        except (CutstanError, AttributeError, KeyError, TypeError):
            return False
        return stored_paths == [stage.draws_path for stage in self._stage_directories.values()]

    def _validate_new_revision(
        self, inputs_by_revision: Mapping[int, RunInputs | None], current_number: int | None
    ) -> None:
        """Rejects inputs that are incompatible with the stored run. Failed revisions are ignored."""
        revision_numbers = [
            revision_number
            for revision_number in inputs_by_revision
            if not (self._get_revision_directory(revision_number) / layout.ERROR_FILE).exists()
        ]
        if not revision_numbers:
            return
        revision_number = current_number if current_number in revision_numbers else revision_numbers[-1]
        revision_directory, stored_inputs = (
            self._get_revision_directory(revision_number),
            inputs_by_revision[revision_number],
        )
        if stored_inputs is None:
            raise CutstanError(
                "This file of the stored run is damaged, and the run's other files do not match these inputs.",
                Location(str(revision_directory / layout.INPUTS_FILE)),
                "Nothing was changed. Give the stored run's inputs and seed to repair it, or choose another directory.",
            )
        if incompatibility := self._inputs.find_incompatibility(stored_inputs):
            raise CutstanError(
                f"The directory holds a run with {incompatibility}.",
                Location(str(self._directory)),
                "Nothing was changed. Choose another directory, or give the stored run's inputs to resume it.",
            )
        shared_stages = self._inputs.find_shared_stages(stored_inputs)
        names = ", ".join(shared_stages[:5]) + (f" and {len(shared_stages) - 5} more" if len(shared_stages) > 5 else "")
        print(
            f"The model is edited. Reusing the stored {names}; the earlier run stays in {revision_directory}.",
            file=sys.stderr,
        )

    def _write_inputs(self, revision_directory: Path, inputs: RunInputs) -> None:
        """Writes the revision's input files that are missing or differ, except those that this run reads."""
        guard = OutputGuard(self._metadata.input_paths)
        for name, content in self._encode_inputs(revision_directory, inputs):
            if not guard.is_input(revision_directory / name):
                write_durably(revision_directory / name, content)

    def _encode_inputs(self, revision_directory: Path, inputs: RunInputs) -> Iterator[tuple[str, bytes]]:
        yield layout.MODEL_FILE, self._metadata.source.encode(errors="replace")
        yield layout.CUT_FILE, self._metadata.cut.to_toml().encode(errors="replace")
        yield from encode_data(self._metadata.data)
        plan = self._metadata.to_json()
        if isinstance(
            versions := layout.read_json_if_valid(revision_directory / layout.PLAN_FILE).get("versions"), dict
        ):
            plan["versions"] = versions  # keep the versions that started the run
        yield layout.PLAN_FILE, layout.encode_json(plan)
        yield layout.INPUTS_FILE, layout.encode_json(inputs.to_json())


def _move_exploration_results(source: Path, target: Path) -> None:
    if (source / layout.FINDINGS_DIRECTORY).is_dir() and target.is_dir():
        (source / layout.FINDINGS_DIRECTORY).rename(target / layout.FINDINGS_DIRECTORY)
