"""The in-memory task store, and the table of draws over the blocks of any store."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cutstan.execution.protocols import BlockReader
from cutstan.execution.task import FloatArray, TaskResult
from cutstan.plan import IntArray


class MemoryTaskStore:
    """Pass one to several runs, and they share the stages that they have in common."""

    def __init__(self) -> None:
        self._results: dict[str, TaskResult] = {}

    def get(self, key: str) -> TaskResult | None:
        return self._results.get(key)

    def put(self, key: str, result: TaskResult) -> None:
        self._results[key] = result

    def read(self, key: str, columns: IntArray) -> FloatArray:
        draws = self._results[key].draws
        assert draws is not None
        return draws[_to_slice_if_contiguous(columns)]

    def delete(self, key: str) -> None:
        self._results.pop(key, None)


class Block(NamedTuple):
    """The stored result `key` holds the rows `start` to `stop` of a stage's outputs."""

    key: str
    start: int
    stop: int


class BlockTable:
    """A table whose columns stay in the store until they are read."""

    def __init__(self, reader: BlockReader, rows: int, width: int) -> None:
        self.shape = (rows, width)
        self.parts: list[tuple[IntArray, Sequence[Block]]] = []
        self._reader = reader
        self._column_parts = np.full(width, -1)
        self._column_offsets = np.zeros(width, np.int64)

    def add_columns(self, columns: IntArray, blocks: Sequence[Block], first: int = 0) -> None:
        """The blocks, in order of rows, hold the table's `columns`, from their own column `first` on."""
        self._column_parts[columns] = len(self.parts)
        self._column_offsets[columns] = first + np.arange(len(columns))
        self.parts.append((columns, blocks))

    def read(
        self, columns: Sequence[int] | IntArray | None = None, start: int = 0, stop: int | None = None
    ) -> FloatArray:
        requested = np.arange(self.shape[1]) if columns is None else np.asarray(columns, np.int64)
        stop = self.shape[0] if stop is None else min(stop, self.shape[0])
        values = np.empty((len(requested), max(stop - start, 0)))
        for part, indices in self._group_by_part(requested):
            if part < 0:
                values[indices] = np.nan
                continue
            blocks, offsets, rows = (
                self.parts[part][1],
                self._column_offsets[requested[indices]],
                _to_slice_if_contiguous(indices),
            )
            for index in range(bisect_right(blocks, start, key=lambda block: block.stop), len(blocks)):
                key, first, last = blocks[index]
                if first >= stop:
                    break
                low, high = max(first, start), min(last, stop)
                stored = self._reader.read(key, offsets)
                values[rows, low - start : high - start] = stored[:, low - first : high - first]
        return values.T

    def _group_by_part(self, requested: IntArray) -> Iterator[tuple[int, IntArray]]:
        parts = self._column_parts[requested]
        order = np.argsort(parts, kind="stable")
        edges = [0, *(np.flatnonzero(np.diff(parts[order])) + 1).tolist(), len(order)]
        for low, high in pairwise(edges):
            if high > low:
                yield int(parts[order[low]]), order[low:high]


def _to_slice_if_contiguous(indices: IntArray) -> IntArray | slice:
    """Indexing by a slice copies nothing."""
    is_contiguous = len(indices) and (np.diff(indices) == 1).all()
    return slice(int(indices[0]), int(indices[-1]) + 1) if is_contiguous else indices
