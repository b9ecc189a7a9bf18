"""Blocks of draws as Parquet files. Every page has a checksum, which every read verifies."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from cutstan.errors import CutstanError, Location
from cutstan.execution.task import FloatArray
from cutstan.plan import IntArray

# Parquet has an overhead per column and file, so a wider stage is stacked into a single column.
MAX_COLUMNS = 256
_STACKED_ROW_GROUP_SIZE = 32_768  # values per row group: the smallest unit read from a stacked block
_BLOCK_METADATA_KEY, _SHAPE_METADATA_KEY = "cutstan.block", "cutstan.shape"


class DamagedBlockError(CutstanError):
    """A block's file is missing or corrupt."""


def build_arrow_table(columns: Sequence[NDArray[Any]], names: Sequence[str]) -> Any:
    """Wraps `columns` without copying, and without `pa.array`, which would import pandas."""
    arrow_types = {"i": pa.int64(), "f": pa.float64()}
    arrays = [
        pa.Array.from_buffers(
            arrow_types[array.dtype.kind], len(array), [None, pa.py_buffer(np.ascontiguousarray(array))]
        )
        for array in columns
    ]
    fields = [pa.field(name, array.type, nullable=False) for name, array in zip(names, arrays, strict=True)]
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def open_parquet_writer(sink: Any, schema: Any) -> Any:
    """Opens a writer with page checksums and no compression, because draws are incompressible."""
    return pq.ParquetWriter(
        sink,
        schema,
        compression="none",
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
        write_batch_size=65_536,
        store_schema=False,
    )


def write_block(path: Path, key: str, draws: FloatArray, labels: Sequence[str]) -> None:
    """Writes `draws`, of shape (columns, rows), deterministically. `key` is stored to detect misplaced files."""
    is_stacked = not 0 < len(draws) <= MAX_COLUMNS
    table = build_arrow_table([draws.ravel()], ["value"]) if is_stacked else build_arrow_table(list(draws), labels)
    with pa.OSFile(os.fsencode(path), "wb") as file, open_parquet_writer(file, table.schema) as writer:
        writer.write_table(table, row_group_size=_STACKED_ROW_GROUP_SIZE if is_stacked else max(len(table), 1))
        writer.add_key_value_metadata({_BLOCK_METADATA_KEY: key, _SHAPE_METADATA_KEY: f"{draws.shape[1]},{len(draws)}"})


class BlockReader:
    """Reads blocks by their path relative to `directory`. Thread-safe."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def read(self, key: str, columns: IntArray | None) -> FloatArray:
        """Returns an array of shape (columns, rows). `columns=None` selects every column."""
        path = self.directory / key
        try:
            with pa.OSFile(os.fsencode(path)) as file:
                return _read_columns(
                    pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True), key, columns
                )
        except MemoryError:
            raise
        except (OSError, pa.ArrowException, ValueError, LookupError) as error:
            raise DamagedBlockError(
                f"This block of draws is missing or damaged: {str(error).strip()}",
                Location(str(path)),
                "Repeat the command that created the run: only the damaged blocks are resampled.",
            ) from None

    def is_intact(self, key: str) -> bool:
        try:
            self.read(key, None)
        except DamagedBlockError:
            return False
        return True


def _read_columns(file: Any, key: str, columns: IntArray | None) -> FloatArray:
    metadata = file.metadata.metadata or {}
    if metadata.get(_BLOCK_METADATA_KEY.encode()) != key.encode():
        raise ValueError("the file is not this block")
    row_count, column_count = map(int, metadata[_SHAPE_METADATA_KEY.encode()].split(b","))
    requested_columns = np.arange(column_count) if columns is None else columns
    values = np.empty((len(requested_columns), row_count))
    if not values.size:
        return values
    if file.metadata.num_columns == column_count:
        # One column at a time, for cache locality.
        for row, column in zip(values, requested_columns.tolist(), strict=True):
            row[:] = _to_numpy(file.reader.read_column(column))
        return values
    # Stacked block: column j occupies values [j * row_count, (j + 1) * row_count). Read only their row groups.
    group_size = file.metadata.row_group(0).num_rows
    first_groups, last_groups = (
        requested_columns * row_count // group_size,
        (requested_columns * row_count + row_count - 1) // group_size,
    )
    groups = sorted({group for span in {*zip(first_groups, last_groups + 1, strict=True)} for group in range(*span)})
    stacked_values = _to_numpy(file.read_row_groups(groups, use_threads=False).column(0))
    start_offsets = np.searchsorted(groups, first_groups) * group_size + requested_columns * row_count % group_size
    return np.lib.stride_tricks.sliding_window_view(stacked_values, row_count)[start_offsets]  # type: ignore[no-any-return]


def _to_numpy(column: Any) -> FloatArray:
    chunks = [np.frombuffer(array.buffers()[1], np.float64, len(array), 8 * array.offset) for array in column.chunks]
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)
