"""Reads external draws, which replace the fit of a module or provide imputed data.

Each draw is used once, in chain order, unless the user requests fewer.
"""

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cutstan._util.caching import cached_property
from cutstan._util.nesting import check_nesting_depth
from cutstan.errors import CutstanError, Location, create_missing_extra_error, suggest_name
from cutstan.io.data import to_numeric_array
from cutstan.io.draws_csv import DrawsFile
from cutstan.plan import Variable

_CHAIN_COLUMNS = (".chain", "chain__", "chain", "chain_id", "chains")
_INDEX_COLUMNS = (*_CHAIN_COLUMNS, ".iteration", ".draw", ".log_weight", "")


class _Table(Protocol):
    origin: str
    names: list[str]

    def __len__(self) -> int: ...
    def read(self, columns: Sequence[int]) -> NDArray[np.float64]: ...


@dataclass(frozen=True, eq=False)
class ExternalDraws:
    """`rows[chain, draw]` is a row index into the concatenation of `tables`."""

    tables: tuple[_Table, ...]
    rows: NDArray[np.int64]

    @property
    def chain_count(self) -> int:
        return len(self.rows)

    @property
    def draw_count(self) -> int:
        """The total over all chains."""
        return self.rows.size

    @cached_property
    def variables(self) -> tuple[str, ...]:
        names = (name for name in self.tables[0].names if name.lower() not in _INDEX_COLUMNS and name[-2:] != "__")
        return tuple(dict.fromkeys(_parse_label(name)[0] for name in names))

    def read_columns(
        self, labels: Sequence[str], shapes: Mapping[str, Sequence[int]] | None = None
    ) -> NDArray[np.float64]:
        """Returns the draws of `labels`, such as `phi[1]`, ordered by chain.

        `shapes` has the declared shapes of variables that `labels` covers only in part.
        """
        if not labels:
            return np.empty((self.draw_count, 0))
        parts = [table.read(_find_columns(table, labels, shapes or {})) for table in self.tables]
        values: NDArray[np.float64] = np.concatenate(parts)[self.rows.ravel()]
        for row, column in np.argwhere(np.isnan(values))[:1]:
            cause = f"{labels[column]} is missing (NaN) in draw {row + 1}."
            raise CutstanError(cause, Location(self.tables[0].origin))
        return values

    def resize(self, draws: int | None = None, chains: int | None = None) -> "ExternalDraws":
        """Keeps the first `draws`, evenly over the chains, and splits them into `chains` consecutive parts."""
        draws, chains = draws or self.draw_count, chains or self.chain_count
        location = Location(self.tables[0].origin)
        if draws > self.draw_count:
            hint = "Leave the number of draws unset to use them all, or increase child_draws."
            raise CutstanError(
                f"There are {self.draw_count} upstream draws, but {draws} are requested.", location, hint
            )
        if chains % self.chain_count:
            cause = f"The upstream draws have {self.chain_count} chains, but {chains} are requested."
            raise CutstanError(cause, location, "Leave the number of chains unset to keep theirs.")
        if draws % chains:
            raise CutstanError(f"{draws} upstream draws do not divide into {chains} equal chains.", location)
        return replace(self, rows=self.rows[:, : draws // self.chain_count].reshape(chains, -1))


def align_draws(
    sources: Mapping[str, ExternalDraws], draws: int | None, chains: int | None
) -> dict[str, ExternalDraws]:
    """Resizes all `sources` to the requested numbers of draws and chains, or else to their common size."""
    counts = {name: source.draw_count for name, source in sources.items()}
    if draws is None and len(set(counts.values())) > 1:
        description = ", ".join(f"{name} has {count}" for name, count in counts.items())
        hint = f"Request {min(counts.values())} draws to use the first of each."
        raise CutstanError(f"The upstream draws differ in number: {description}.", hint=hint)
    chains = chains or max((source.chain_count for source in sources.values()), default=1)
    return {name: source.resize(draws, chains) for name, source in sources.items()}


def read_draws(source: Any) -> ExternalDraws:
    """Reads files, a CmdStanPy or cutstan fit, a DataFrame, ArviZ data, or a dict of arrays with a row per draw.

    Files are CSV, Parquet or ArviZ's NetCDF: a path, a list of paths, a pattern or a directory of CSV files.
    """
    if isinstance(source, ExternalDraws):
        return source
    if isinstance(source, str | os.PathLike):
        source = [source]
    if isinstance(source, list | tuple) and source and all(isinstance(path, str | os.PathLike) for path in source):
        tables = tuple(_read_file(path) for path in expand_patterns(source))
    else:
        tables = (_read_object(source, "the upstream draws"),)
    chains: list[NDArray[np.int64]] = []
    for table in tables:
        start = sum(map(len, chains))
        chains += [start + rows for rows in _group_rows_by_chain(table)]
    if len(lengths := {len(rows) for rows in chains}) > 1:
        cause = f"The chains differ in length, from {min(lengths)} to {max(lengths)} draws."
        hint = "Truncate them to one length, or give all the draws in one table with no chain column."
        raise CutstanError(cause, Location(", ".join(table.origin for table in tables)), hint)
    return ExternalDraws(tables, np.array(chains))


@dataclass
class _InMemoryTable:
    origin: str
    names: list[str]
    values: Sequence[Any]

    def __len__(self) -> int:
        return len(self.values[0]) if self.values else 0

    def read(self, columns: Sequence[int]) -> NDArray[np.float64]:
        return np.stack(
            [to_numeric_array(self.names[column], self.values[column]) for column in columns], axis=1, dtype=np.float64
        )


def expand_patterns(patterns: Iterable[Any]) -> list[str]:
    """Expands glob patterns and directories into file paths, each in natural sort order."""

    def get_natural_sort_key(path: str) -> list[Any]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]

    paths: list[str] = []
    for pattern in map(os.fspath, patterns):
        if Path(pattern).is_dir():
            pattern = os.path.join(glob.escape(pattern), "*.csv")
        matches = [] if Path(pattern).exists() else glob.glob(pattern)
        paths += sorted(matches, key=get_natural_sort_key) or [pattern]
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise CutstanError(f"A file of upstream draws is given twice: {', '.join(paths)}.")
    return paths


def _read_file(path: str) -> _Table:
    suffix = Path(path).suffix.lower()
    if suffix in (".rds", ".rdata", ".rda", ".xlsx", ".xls", ".ods"):
        hint = "Save the draws as CSV. In R: write.csv(posterior::as_draws_df(fit), file)."
        raise CutstanError(f"Draws cannot be read from {suffix} files.", Location(path), hint)
    if suffix not in (".parquet", ".nc"):
        return DrawsFile(path)
    try:
        if suffix == ".parquet":
            import pandas as pd

            return _read_object(pd.read_parquet(path), path)
        import xarray

        return _read_object(xarray.load_dataset(path, group="posterior"), path)
    except ImportError as error:
        raise create_missing_extra_error("arviz", "Reading NetCDF", error, Location(path)) from None
    except (OSError, ValueError) as error:
        raise CutstanError(f"Cannot read the draws: {str(error).splitlines()[0]}", Location(path)) from None


def _read_object(source: Any, origin: str) -> _Table:
    if hasattr(type(source), "optimized_params_np"):
        raise CutstanError("The upstream fit holds an optimum, not draws.", hint="Fit that module with sample().")
    if hasattr(source, "previous_fit"):  # generated quantities, which omit the parameters by default
        source = source.draws_pd(inc_sample=True)
    elif hasattr(source, "draws_pd"):
        source = source.draws_pd()
    elif hasattr(source, "variational_sample_pd"):
        source = source.variational_sample_pd
    elif hasattr(source, "stan_variables"):  # Pathfinder
        source = source.stan_variables()
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        frame = source.reset_index() if {*source.index.names} & {*_CHAIN_COLUMNS} - {*source.columns} else source
        return _InMemoryTable(origin, [str(name) for name in frame.columns], [column for _, column in frame.items()])
    source = getattr(source, "posterior", source)
    if hasattr(source, "data_vars"):
        return _flatten_arrays(_convert_xarray(source, origin), origin)
    if isinstance(source, Mapping):
        check_nesting_depth(source, "An array of upstream draws")
        return _flatten_arrays({str(name): to_numeric_array(name, value) for name, value in source.items()}, origin)
    hint = "Give CSV files, a CmdStanPy fit, a DataFrame, ArviZ data, or a dict of arrays with a row per draw."
    raise CutstanError(f"Upstream draws cannot be a {type(source).__name__}.", hint=hint)


def _convert_xarray(posterior: Any, origin: str) -> dict[str, NDArray[Any]]:
    if not {"chain", "draw"} <= set(posterior.sizes):
        raise CutstanError("The draws need the dimensions chain and draw.", Location(origin))
    arrays = {
        str(name): np.concatenate(variable.transpose("chain", "draw", ...).values)
        for name, variable in posterior.data_vars.items()
        if {"chain", "draw"} <= set(variable.dims)
    }
    return arrays | {"chain__": np.repeat(np.arange(posterior.sizes["chain"]), posterior.sizes["draw"])}


def _flatten_arrays(arrays: Mapping[str, NDArray[Any]], origin: str) -> _Table:
    if len(counts := {array.shape[:1] for array in arrays.values()}) > 1 or () in counts:
        description = ", ".join(f"{name} is {array.shape}" for name, array in arrays.items())
        raise CutstanError(f"Each array needs the same number of rows, one per draw: {description}.", Location(origin))
    names = [label for name, array in arrays.items() for label in Variable(name, array.shape[1:], 0).get_labels()]
    columns = [column for array in arrays.values() if array.size for column in array.T.reshape(-1, len(array))]
    return _InMemoryTable(origin, names, columns)


def _group_rows_by_chain(table: _Table) -> list[NDArray[np.int64]]:
    if not len(table):
        raise CutstanError("There are no draws.", Location(table.origin))
    names = [name.lower() for name in table.names]
    if ".log_weight" in names and np.ptp(table.read([names.index(".log_weight")])) != 0:
        raise CutstanError("The draws are weighted.", Location(table.origin), "Resample them first.")
    name = next((name for name in _CHAIN_COLUMNS if name in names), None)
    if name is None:
        return [np.arange(len(table))]
    _, first_rows, chain_indices = np.unique(
        table.read([names.index(name)])[:, 0], return_index=True, return_inverse=True
    )
    groups = np.split(np.argsort(chain_indices, kind="stable"), np.cumsum(np.bincount(chain_indices))[:-1])
    return [groups[chain] for chain in np.argsort(first_rows)]


def _parse_label(label: str) -> tuple[str, ...]:
    """Splits `Sigma[1,2]`, Stan's `Sigma.1.2` or R's `Sigma.1.2.` into the name and the indices."""
    return tuple(re.findall(r"[^\s.,:\[\]`']+", label)) or ("",)


def _compute_extents(keys: Iterable[tuple[str, ...]]) -> dict[str, tuple[int, ...]]:
    """Returns the largest index on each axis, by variable name."""
    extents: dict[str, tuple[int, ...]] = {}
    for name, *index in keys:
        if all(part.isdecimal() for part in index):
            sizes, previous_sizes = tuple(map(int, index)), extents.get(name, ())
            extents[name] = (
                tuple(map(max, sizes, previous_sizes))
                if len(previous_sizes) == len(sizes)
                else max(sizes, previous_sizes, key=len)
            )
    return extents


def _find_columns(table: _Table, labels: Sequence[str], shapes: Mapping[str, Sequence[int]]) -> list[int]:
    """Returns the column index of each label, after checking each variable against its declared shape."""
    location = Location(table.origin)
    requested_keys = [_parse_label(label) for label in labels]
    required_extents = _compute_extents(requested_keys)
    columns: dict[tuple[str, ...], int] = {}
    names = {key[0] for key in requested_keys}
    for column, label in enumerate(table.names):
        if (key := _parse_label(label))[0] in names and not label.startswith("."):
            if "0" in key[1:]:
                raise CutstanError(f"{label} counts from 0, but Stan counts from 1.", location, "Rename the columns.")
            if columns.setdefault(key, column) != column:
                raise CutstanError(f"There are two columns for {label}.", location, "Remove one of them.")
    actual_extents = _compute_extents(columns)
    for name, extent in required_extents.items():
        shape = tuple(shapes.get(name, extent))
        actual_extent = actual_extents.get(name, shape)
        if actual_extent == () and shape == (1,):  # R omits the index of a vector of length 1
            columns[name, "1"] = columns[name,]
        elif len(actual_extent) != len(shape) or not all(
            required_size <= actual_size <= declared_size
            for required_size, actual_size, declared_size in zip(extent, actual_extent, shape, strict=False)
        ):
            sizes = [" x ".join(map(str, dimensions)) or "a scalar" for dimensions in (actual_extent, shape)]
            raise CutstanError(f"{name} has size {sizes[0]} in the draws, but {sizes[1]} in the program.", location)
    if missing_labels := [
        (label, key[0]) for label, key in zip(labels, requested_keys, strict=True) if key not in columns
    ]:
        present_names = {key[0] for key in columns}
        absent_labels = list(dict.fromkeys(label if name in present_names else name for label, name in missing_labels))
        available_names = dict.fromkeys(
            _parse_label(name)[0] for name in table.names if name.lower() not in _INDEX_COLUMNS
        )
        hint = "" if missing_labels[0][1] in present_names else suggest_name(absent_labels[0], available_names)
        for available_name in available_names:
            if available_name != absent_labels[0] and available_name.lower() == absent_labels[0].lower():
                hint = f"There are draws of {available_name}, but Stan names are case-sensitive."
        raise CutstanError(
            f"There are no draws of {', '.join(absent_labels[:10])}{', ...' * (len(absent_labels) > 10)}.",
            location,
            hint,
        )
    return [columns[key] for key in requested_keys]
