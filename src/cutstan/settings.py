"""What the user may choose about a run."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from cutstan.errors import CutstanError, suggest_name
from cutstan.plan import IntArray

ENGINES = ("auto", "stanli", "cmdstan")
METRICS = ("diag", "dense", "low_rank")
COUNT_LIMITS = {
    "draws": (1, 1_000_000_000),
    "chains": (1, 1024),
    "seed": (0, 2**63 - 1),
    "threads": (1, 4096),
    "child_draws": (1, 100_000),
    "iter_warmup": (0, 1_000_000),
    "max_treedepth": (1, 20),
    "inner_length": (1, 100_000),
    "thin": (1, 10_000),
}
# The stored and HTTP keys, each with the field that holds it.
_OPTION_FIELDS = {
    "iter_warmup": "iter_warmup",
    "adapt_delta": "adapt_delta",
    "max_treedepth": "max_treedepth",
    "metric": "metric",
    "inits": "inits",
    "inner_length": "inner_length",
    "thin": "thin",
}
_SETTING_FIELDS = {
    "draws": "draws",
    "chains": "chains",
    "seed": "seed",
    "threads": "threads",
    "engine": "engine",
    "child_draws": "child_draws",
    "defaults": "defaults",
    "modules": "modules",
}


def _validate_counts(instance: object) -> None:
    """Raises if a count is outside LIMITS, and converts NumPy's integers to int."""
    for name, (minimum, maximum) in COUNT_LIMITS.items():
        if (value := getattr(instance, name, None)) is None:
            continue
        if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
            raise CutstanError(f"{name} must be a whole number from {minimum:,} to {maximum:,}, not {value!r}.")
        object.__setattr__(instance, name, int(value))


def _validate_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise CutstanError(f"There is no {name} {value!r}.", hint=suggest_name(str(value), choices))


def _normalize_inits(inits: object) -> float | dict[str, Any]:
    if isinstance(inits, Real) and not isinstance(inits, bool) and 0 <= float(inits) < float("inf"):
        return float(inits)
    if not isinstance(inits, Mapping):
        raise CutstanError(f"inits must be a radius of 0 or more, or values by parameter name, not {inits!r}.")
    try:
        return {str(name): np.asarray(value, dtype=float).tolist() for name, value in inits.items()}
    except (TypeError, ValueError) as error:
        raise CutstanError(f"inits must hold numbers or rectangular arrays of numbers: {error}") from None


@dataclass(frozen=True)
class Options:
    """How one module is sampled. None leaves the choice to the sampler, which never overrides a value given here."""

    iter_warmup: int | None = None
    adapt_delta: float | None = None
    max_treedepth: int | None = None
    metric: str | None = None
    inits: float | Mapping[str, Any] | None = None  # a radius on the unconstrained scale, or constrained values
    inner_length: int | None = None  # children only
    thin: int | None = None  # parents only

    def __post_init__(self) -> None:
        _validate_counts(self)
        if self.adapt_delta is not None:
            if not isinstance(self.adapt_delta, Real) or not 0 < float(self.adapt_delta) < 1:
                raise CutstanError(f"adapt_delta must lie between 0 and 1, not {self.adapt_delta!r}.")
            object.__setattr__(self, "adapt_delta", float(self.adapt_delta))
        if self.metric is not None:
            _validate_choice("metric", self.metric, METRICS)
        if self.inits is not None:
            object.__setattr__(self, "inits", _normalize_inits(self.inits))

    @staticmethod
    def from_json(values: "Options | Mapping[str, Any]") -> "Options":
        if isinstance(values, Options):
            return values
        if not isinstance(values, Mapping):
            raise CutstanError(f"A module's options must be given by name, not as {values!r}.")
        for key in values:
            _validate_choice("option", key, tuple(_OPTION_FIELDS))
        return Options(**{_OPTION_FIELDS[key]: value for key, value in values.items()})

    def to_json(self) -> dict[str, Any]:
        """The options that are set."""
        return {key: value for key, name in _OPTION_FIELDS.items() if (value := getattr(self, name)) is not None}


@dataclass(frozen=True)
class Settings:
    """A run has exactly `draws` rows, chain after chain. Each upstream draw fills `child_draws` consecutive rows."""

    draws: int = 4000
    chains: int = 4
    seed: int = field(default_factory=lambda: int.from_bytes(os.urandom(4)) >> 1)
    threads: int | None = None  # None is every core that the process may use; never changes a draw
    engine: str = "auto"
    child_draws: int = 1
    defaults: Options = field(default_factory=Options)
    modules: Mapping[str, Options] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("draws", "chains", "seed", "child_draws"):
            if getattr(self, name) is None:
                raise CutstanError(f"{name} must be a whole number, not None.")
        _validate_counts(self)
        _validate_choice("engine", self.engine, ENGINES)
        if not isinstance(self.modules, Mapping):
            raise CutstanError(f"Options must be given by module name, not as {self.modules!r}.")
        object.__setattr__(self, "defaults", Options.from_json(self.defaults))
        object.__setattr__(self, "modules", {name: Options.from_json(values) for name, values in self.modules.items()})

    @staticmethod
    def from_json(values: Mapping[str, Any]) -> "Settings":
        """The inverse of `to_json`. A value that is None or absent takes its default; options may be plain dicts."""
        for key in values:
            _validate_choice("setting", key, tuple(_SETTING_FIELDS))
        return Settings(**{_SETTING_FIELDS[key]: value for key, value in values.items() if value is not None})

    def to_json(self) -> dict[str, Any]:
        modules = {name: options.to_json() for name, options in self.modules.items()}
        values = {key: getattr(self, name) for key, name in _SETTING_FIELDS.items()}
        return {**values, "defaults": self.defaults.to_json(), "modules": modules}

    def validate_modules(self, known: Collection[str]) -> None:
        for name in self.modules:
            if name not in known:
                hint = suggest_name(name, known)
                raise CutstanError(f"Options are given for {name}, which is no module.", hint=hint)

    def get_options(self, module: str) -> Options:
        if module not in self.modules:
            return self.defaults
        return Options.from_json(self.defaults.to_json() | self.modules[module].to_json())

    @property
    def thread_count(self) -> int:
        available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self.threads or available or 1

    @property
    def chain_lengths(self) -> list[int]:
        """The rows of each chain that has any. The first chains take the remainder."""
        length, remainder = divmod(self.draws, self.chains)
        return [length + (chain < remainder) for chain in range(min(self.chains, self.draws))]

    @property
    def upstream_lengths(self) -> list[int]:
        """The distinct upstream draws in each chain."""
        return [-(-length // self.child_draws) for length in self.chain_lengths]

    def get_upstream_indices(self) -> IntArray:
        """Each row's upstream draw, from 0."""
        offsets = np.concatenate([np.arange(length) for length in self.chain_lengths])
        groups: IntArray = np.cumsum(offsets % self.child_draws == 0) - 1
        return groups
