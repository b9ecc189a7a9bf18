"""Stores a run's data as Stan JSON, with large arrays in separate Parquet files, which are faster to write."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cutstan._util.caching import cached_property
from cutstan.errors import Location
from cutstan.io.data import read_data
from cutstan.storage.layout import DATA_FILE, DamagedFileError, encode_json, read_json
from cutstan.storage.parquet import build_arrow_table, open_parquet_writer

MAX_JSON_VALUES = 100_000  # a larger array is stored as Parquet


def encode_data(data: Mapping[str, Any]) -> Iterator[tuple[str, bytes]]:
    """Yields the name and content of each data file of a revision."""
    values: dict[str, Any] = {}
    for variable_number, (name, value) in enumerate(data.items(), 1):
        if isinstance(value, np.ndarray) and value.size > MAX_JSON_VALUES:
            values[name] = {"file": f"data-{variable_number}.parquet", "shape": value.shape}
            table, sink = build_arrow_table([value.ravel()], [name]), pa.BufferOutputStream()
            with open_parquet_writer(sink, table.schema) as writer:
                writer.write_table(table)
            yield values[name]["file"], sink.getvalue().to_pybytes()
        else:
            values[name] = _to_builtin(value)
    yield DATA_FILE, encode_json(values)


def _to_builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _to_builtin(item) for key, item in value.items()}
    return list(map(_to_builtin, value)) if isinstance(value, list) else np.asarray(value).tolist()


class StoredData(Mapping[str, Any]):
    """The data of a stored revision, read lazily, one variable at a time."""

    def __init__(self, revision_directory: Path) -> None:
        self._revision_directory = revision_directory

    @cached_property
    def _values(self) -> dict[str, Any]:
        return read_json(self._revision_directory / DATA_FILE)

    def __getitem__(self, name: str) -> Any:
        value = self._values[name]
        if isinstance(value, dict) and "file" in value:
            path = self._revision_directory / str(value["file"])
            try:
                with path.open("rb") as file:
                    table = pq.ParquetFile(file, page_checksum_verification=True).read()
                return table.column(0).to_numpy().reshape(value["shape"])
            except (OSError, pa.ArrowException, ValueError, LookupError, TypeError):
                raise DamagedFileError("This file of the stored run is damaged.", Location(str(path))) from None
        return read_data({name: value})[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
