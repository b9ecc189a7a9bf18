"""An append-only log of a stage's finished tasks, one JSON line each. Lines that fail their CRC are skipped."""

import io
import json
from base64 import b64decode, b64encode
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from cutstan.execution.task import FloatArray, TaskResult

_LINE_PREFIX = b'{"crc32": "%08x", "task": "'  # the CRC covers the rest of the line
_LINE_PREFIX_LENGTH = len(_LINE_PREFIX % 0)


class JournalEntry(NamedTuple):
    result: TaskResult  # without its draws
    checksum: int | None  # of its draws, if it has any


class Journal:
    """Indexes the valid lines of `path` by task name, and parses an entry only on request."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offsets: dict[str, int] = {}
        self._is_last_line_truncated = False
        if not path.exists():
            return
        with path.open("rb") as file:
            offset = 0
            for line in file:
                payload = line[_LINE_PREFIX_LENGTH:].removesuffix(b"\n")
                if payload and line.startswith(_LINE_PREFIX % crc32(payload)):
                    self._offsets[payload[: payload.index(b'"')].decode()] = offset
                offset += len(line)
                self._is_last_line_truncated = not line.endswith(b"\n")

    @property
    def task_names(self) -> list[str]:
        return list(self._offsets)

    def read_entry(self, task_name: str) -> JournalEntry | None:
        if task_name not in self._offsets:
            return None
        with self.path.open("rb") as file:
            file.seek(self._offsets[task_name])
            record = json.loads(file.readline())
        arrays = {name: np.load(io.BytesIO(b64decode(text))) for name, text in record["arrays"].items()}
        return JournalEntry(TaskResult(record["facts"], arrays, None, record["seconds"]), record["checksum"])

    def append_entry(self, task_name: str, result: TaskResult, checksum: int | None) -> None:
        values: dict[str, Any] = {"seconds": result.seconds, "checksum": checksum, "facts": result.scalars}
        arrays = b", ".join(
            b'"%s": "%s"' % (name.encode(), _encode_npy(array)) for name, array in result.arrays.items()
        )
        payload = b'%s", %s, "arrays": {%s}}' % (task_name.encode(), json.dumps(values)[1:-1].encode(), arrays)
        with self.path.open("ab") as file:
            file.write(b"\n" * self._is_last_line_truncated)
            offset = file.tell()
            file.writelines([_LINE_PREFIX % crc32(payload), payload, b"\n"])
        self._offsets[task_name], self._is_last_line_truncated = offset, False


def _encode_npy(array: FloatArray) -> bytes:
    """Encodes `array` as base64 .npy, which preserves the memory order and hence the rounding of sums."""
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return b64encode(buffer.getbuffer())
