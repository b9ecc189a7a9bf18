"""The persistent task store: draws in Parquet files, and other task results in a journal per stage."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cutstan._util.files import write_atomically
from cutstan.errors import CutstanError, Location, ResumableError
from cutstan.execution.results import SAMPLER_STATISTICS
from cutstan.execution.task import FloatArray, TaskResult
from cutstan.plan import IntArray
from cutstan.storage.journal import Journal
from cutstan.storage.layout import DRAWS_DIRECTORY, TUNING_DIRECTORY
from cutstan.storage.parquet import BlockReader, write_block

MAX_CACHE_BYTES = 64 << 20  # size of the cache of recent blocks, so that a small run never reads from disk


class StageDirectory(NamedTuple):
    name: str
    labels: Sequence[str]  # of the stage's outputs

    @property
    def draws_path(self) -> str:
        return f"{DRAWS_DIRECTORY}/{self.name}"

    @property
    def journal_path(self) -> str:
        return f"{TUNING_DIRECTORY}/{self.name}.jsonl"

    @staticmethod
    def from_stage(stage: str, key: str, labels: Sequence[str]) -> "StageDirectory":
        slug = re.sub(r"[^A-Za-z0-9]+", "_", stage)[:40].strip("_")
        return StageDirectory(f"{slug or 'module'}-{key[:16]}", labels)


@contextmanager
def report_disk_errors(directory: Path) -> Iterator[None]:
    """Converts an OSError into a resumable error that names `directory`."""
    try:
        yield
    except OSError as error:
        raise ResumableError(
            f"Cannot store the run: {error.strerror or error}.",
            Location(str(directory)),
            "Finished blocks are kept. Once the error is fixed, the same command resumes the run.",
        ) from None


class DiskTaskStore:
    """Stores `draws/<stage>/<task>.parquet` and `tuning/<stage>.jsonl`. `stages` is indexed by stage key.

    Writes are not synced: anything corrupted by a power failure fails its checksum and is recomputed.
    """

    def __init__(self, directory: Path, stages: Mapping[str, StageDirectory]) -> None:
        self.directory, self._stages = directory, stages
        self._block_reader = BlockReader(directory)
        self._journals: dict[str, Journal] = {}
        self._cache: OrderedDict[str, FloatArray] = OrderedDict()
        self._cache_bytes = 0

    def get_block_path(self, key: str) -> str:
        """Returns a block's relative path. Numbers are zero-padded, so that paths sort in row order."""
        stage_key, _, task_name = key.partition("/")
        name = re.sub(r"(?<=-)\d+", lambda match: match[0].zfill(9), task_name)
        return f"{self._stages[stage_key].draws_path}/{name}.parquet"

    def get(self, key: str) -> TaskResult | None:
        stage_key, _, task_name = key.partition("/")
        with report_disk_errors(self.directory):
            entry = self._get_journal(stage_key).read_entry(task_name)
        if entry is None or (entry.checksum is not None and not self._block_reader.is_intact(self.get_block_path(key))):
            return None
        return entry.result

    def put(self, key: str, result: TaskResult) -> None:
        """Stores a task's result. Raises if its draws differ from an earlier computation of the same block."""
        stage_key, _, task_name = key.partition("/")
        with report_disk_errors(self.directory):
            journal = self._get_journal(stage_key)
            if result.draws is None:
                journal.append_entry(task_name, result, None)
                return
            draws, block_path = np.ascontiguousarray(result.draws), self.get_block_path(key)
            checksum, entry = _compute_checksum(draws), journal.read_entry(task_name)
            is_stored = (self.directory / block_path).exists() and self._block_reader.is_intact(
                block_path
            )  # only the journal line was lost
            stored_checksum = (
                _compute_checksum(self._block_reader.read(block_path, None))
                if is_stored
                else entry.checksum
                if entry
                else checksum
            )
            if stored_checksum != checksum:
                raise CutstanError(
                    "The recomputed block differs from the original, so it would not match the stored draws.",
                    Location(str(self.directory / block_path)),
                    "Resume with the software and the processor type that started the run, or choose a new directory.",
                )
            with ExitStack() as pending_rename:
                if not is_stored:
                    path = self.directory / block_path
                    path.parent.mkdir(parents=True, exist_ok=True)
                    temporary_path = pending_rename.enter_context(write_atomically(path, is_locked=True))
                    write_block(
                        temporary_path,
                        block_path,
                        draws,
                        [*self._stages[stage_key].labels, *SAMPLER_STATISTICS][: len(draws)],
                    )
                if not entry:  # before the rename, so that every visible block has a journal entry
                    journal.append_entry(task_name, result, checksum)
        self._cache_block(key, draws)

    def read(self, key: str, columns: IntArray) -> FloatArray:
        draws = self._cache.get(key)
        return self._block_reader.read(self.get_block_path(key), columns) if draws is None else draws[columns]

    def delete(self, key: str) -> None:
        """Deletes a block but keeps its journal entry, so that repairing one block does not repeat the tuning."""
        self._evict_block(key)
        with report_disk_errors(self.directory):
            (self.directory / self.get_block_path(key)).unlink(missing_ok=True)

    def finalize_blocks(self, stage_key: str) -> list[tuple[str, int, int]]:
        """Returns (path, start row, stop row) for each block of a finished stage, and deletes obsolete blocks."""
        summary = self.get(f"{stage_key}/stage")
        assert summary is not None
        blocks = summary.scalars["blocks"]
        journal_keys = {f"{stage_key}/{task_name}" for task_name in self._get_journal(stage_key).task_names}
        for obsolete_key in journal_keys - {key for key, _, _ in blocks}:
            self.delete(obsolete_key)
        return [(self.get_block_path(key), start, stop) for key, start, stop in blocks]

    def _get_journal(self, stage_key: str) -> Journal:
        if stage_key not in self._journals:
            (self.directory / TUNING_DIRECTORY).mkdir(exist_ok=True)
            self._journals[stage_key] = Journal(self.directory / self._stages[stage_key].journal_path)
        return self._journals[stage_key]

    def _cache_block(self, key: str, draws: FloatArray) -> None:
        self._evict_block(key)
        self._cache[key] = draws
        self._cache_bytes += draws.nbytes
        while self._cache_bytes > MAX_CACHE_BYTES:
            self._evict_block(next(iter(self._cache)))

    def _evict_block(self, key: str) -> None:
        if key in self._cache:
            self._cache_bytes -= self._cache.pop(key).nbytes


def _compute_checksum(draws: FloatArray) -> int:
    return int(draws.view(np.uint64).sum())
