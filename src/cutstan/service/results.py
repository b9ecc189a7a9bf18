"""Reads a finished job's results from its stored run, in chunks of bounded size."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import Any

from cutstan.errors import CutstanError
from cutstan.fit import summary
from cutstan.fit.fit import CutFit
from cutstan.fit.indexing import build_row_index, select_columns
from cutstan.fit.loading import load
from cutstan.storage.parquet import build_arrow_table, open_parquet_writer

_VALUES_PER_CHUNK = 4_000_000
_MAX_COLUMN_CHUNKS = 500_000  # columns times row groups; the writer buffers metadata for each


def open_fit(run_directory: Path) -> CutFit:
    """Loads the fit with one thread, because the cores are reserved for jobs."""
    fit = load(run_directory)
    return CutFit(replace(fit.run, settings=replace(fit.run.settings, threads=1)), fit.metadata)


def build_summary(fit: CutFit, vars: Sequence[str] | None) -> dict[str, Any]:
    labels, columns = select_columns(fit.metadata, vars)
    table = {"variable": labels, **summary.compute_statistics(fit.run, fit.metadata, columns)}
    rows = [dict(zip(table, map(_to_json_value, row), strict=True)) for row in zip(*table.values(), strict=True)]
    return _build_status(fit) | {"summary": rows}


def build_diagnostics(fit: CutFit) -> dict[str, Any]:
    return _build_status(fit) | {
        "modules": [{"module": name, **row} for name, row in fit.run.summarize_modules().items()]
    }


def iterate_parquet_chunks(fit: CutFit, vars: Sequence[str] | None) -> Iterator[bytes]:
    """Yields consecutive parts of one Parquet file with the same columns as the CSV output."""
    labels, columns = select_columns(fit.metadata, vars)
    row_index, sink = build_row_index(fit.run), _BufferSink()
    rows_per_chunk = max(_VALUES_PER_CHUNK // (len(labels) + 1), 64)
    if len(labels) * (fit.num_draws // rows_per_chunk + 1) > _MAX_COLUMN_CHUNKS:
        raise CutstanError(
            "These draws are too wide for one Parquet file.", hint="Use format=csv, or select variables with var=."
        )

    def read_rows(start: int, stop: int) -> Any:
        values = [*(column[start:stop] for column in row_index.values()), *fit.run.table.read(columns, start, stop).T]
        return build_arrow_table(values, [*row_index, *labels])

    with open_parquet_writer(sink, read_rows(0, 0).schema) as writer:
        for start in range(0, fit.num_draws, rows_per_chunk):
            writer.write_table(read_rows(start, start + rows_per_chunk))
            yield sink.drain()
        writer.add_key_value_metadata({"cutstan.diagnostics": "passed" if fit.passed else "failed"})
    yield sink.drain()


class _BufferSink(io.RawIOBase):
    """A write-only stream that buffers its bytes until they are drained."""

    def __init__(self) -> None:
        self._buffers: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        self._buffers.append(bytes(content))
        return len(self._buffers[-1])

    def drain(self) -> bytes:
        buffers, self._buffers = self._buffers, []
        return b"".join(buffers)


def _build_status(fit: CutFit) -> dict[str, Any]:
    return {"passed": fit.passed, "failures": list(map(str, fit.failures))}


def _to_json_value(value: Any) -> str | float | None:
    return value if isinstance(value, str) else float(value) if isfinite(value) else None
