"""Hashes: of a seed and names, for random streams, and of all that determines a stage's draws, for storage."""

import re
from collections.abc import Mapping
from functools import lru_cache
from hashlib import blake2b
from typing import Any

import numpy as np

from cutstan.plan import Stage
from cutstan.settings import Settings

SAMPLER_VERSION = 3  # increment it with any change that alters a draw, so that stored work is not mixed with new


def derive_stream_key(seed: int, stage: str, label: str) -> int:
    """No feedback: a stage's random numbers depend on its name, not on its index in the plan or on any other stage."""
    return int.from_bytes(blake2b(repr((seed, stage, label)).encode(), digest_size=8).digest())


@lru_cache(maxsize=256)
def normalize_program(program: str) -> str:
    """Without comments or layout, so that editing those loses no stored work."""
    return re.sub(r'("[^"\n]*")|(?:\s|//[^\n]*|/\*(?s:.*?)\*/)+', lambda found: found[1] or " ", program).strip()


class ContentHasher:
    def __init__(self) -> None:
        # The steps of an `each` module share their data. Holding an array keeps its id from being reused.
        self._arrays: dict[int, tuple[Any, bytes]] = {}

    def hash_stage(self, stage: Stage, settings: Settings, sources: Any) -> str:
        """`sources` identifies the values that the stage takes. Table columns are left out: they vary between plans."""
        return self.compute_digest(
            [
                (
                    SAMPLER_VERSION,
                    settings.draws,
                    settings.chains,
                    settings.seed,
                    settings.child_draws,
                    settings.engine,
                ),
                (stage.name, stage.module, stage.kind, normalize_program(stage.program), stage.data),
                repr(sorted(settings.get_options(stage.module).to_json().items())),
                [(item.name, item.template, item.positions) for item in stage.inputs],
                [(item.name, item.positions) for item in stage.outputs],
                sources,
            ]
        ).hex()

    def compute_digest(self, value: Any) -> bytes:
        if isinstance(value, np.ndarray):
            if id(value) not in self._arrays:
                hasher = blake2b(repr((value.dtype.str, value.shape)).encode(), digest_size=16)
                hasher.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
                self._arrays[id(value)] = value, hasher.digest()
            return self._arrays[id(value)][1]
        if isinstance(value, Mapping):
            value = [(name, value[name]) for name in sorted(value)]
        if isinstance(value, list | tuple):
            return blake2b(b"[" + b"".join(map(self.compute_digest, value)), digest_size=16).digest()
        builtin_value = value.item() if isinstance(value, np.generic) else value
        return blake2b(repr(builtin_value).encode(), digest_size=16).digest()
