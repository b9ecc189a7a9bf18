"""Converts a fit to ArviZ data: an InferenceData with ArviZ 0.x, and a DataTree from 1.0 on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cutstan._version import __version__
from cutstan.errors import CutstanError, create_missing_extra_error, suggest_name
from cutstan.execution.results import SAMPLER_STATISTICS, RunResult
from cutstan.fit.indexing import get_variable, read_columns, split_chains
from cutstan.metadata import ModelMetadata

_ARVIZ_STATISTICS = {
    "lp__": ("lp", float),
    "accept_stat__": ("acceptance_rate", float),
    "stepsize__": ("step_size", float),
    "treedepth__": ("tree_depth", int),
    "n_leapfrog__": ("n_steps", int),
    "divergent__": ("diverging", bool),
    "energy__": ("energy", float),
}


def to_arviz(
    run: RunResult,
    metadata: ModelMetadata,
    groups: Mapping[str, Sequence[str]],
    coords: Mapping[str, Any],
    dims: Mapping[str, Sequence[str]],
) -> Any:
    """Converts `run` to ArviZ data. `groups` maps each ArviZ group of draws to its variable names."""
    try:
        import arviz
        import xarray
    except ImportError as error:
        raise create_missing_extra_error("arviz", "to_arviz", error) from None

    data = metadata.data
    observed = {name: data[name] for name in metadata.observed if isinstance(data.get(name), np.ndarray)}
    valid_names = [*(name for names in groups.values() for name in names), *observed]
    for name in dims:
        if name not in valid_names and name not in data:
            raise CutstanError(f"dims names {name}, which is not in the fit.", hint=suggest_name(name, valid_names))

    def build_dataset(arrays: Mapping[str, Any], leading_dims: tuple[str, ...]) -> Any:
        variables = {}
        for name, array in arrays.items():
            dimension_names = [dims[name]] if isinstance(dims.get(name), str) else list(dims.get(name, ()))
            dimension_names += [
                f"{name}_dim_{axis}" for axis in range(len(dimension_names), array.ndim - len(leading_dims))
            ]
            variables[name] = ((*leading_dims, *dimension_names), array)
        try:
            result = xarray.Dataset(variables, attrs=attributes)
            return result.assign_coords({dim: coords.get(str(dim), np.arange(n)) for dim, n in result.sizes.items()})
        except ValueError as error:
            raise CutstanError(f"coords and dims do not fit the variables: {error}") from None

    attributes = {
        "inference_library": "cutstan",
        "inference_library_version": __version__,
        "diagnostics": "failed" if run.failures else "passed",
    }
    arrays_by_group = {group: _read_draws(run, metadata, names) for group, names in groups.items()} | {
        "sample_stats": _read_statistics(run)
    }
    datasets = {group: build_dataset(arrays, ("chain", "draw")) for group, arrays in arrays_by_group.items() if arrays}
    if observed:
        datasets["observed_data"] = build_dataset(observed, ())
    return (
        arviz.InferenceData(**datasets) if arviz.__version__.startswith("0.") else xarray.DataTree.from_dict(datasets)
    )


def _read_draws(run: RunResult, metadata: ModelMetadata, names: Sequence[str]) -> dict[str, Any]:
    """Reads `names` by chain. ArviZ supports only real arrays, so tuple and complex components become variables."""
    arrays: dict[str, Any] = {}
    for variable in (get_variable(metadata, name) for name in names):
        values = read_columns(run, variable)
        if variable.component_labels:
            arrays |= zip(variable.component_labels, values.T, strict=True)
        elif values.size:
            values = values.reshape(len(values), *variable.shape, order="F")
            is_integer = variable.is_integer and np.isfinite(values).all()
            arrays[variable.name] = values.astype(np.int64) if is_integer else values
    return {name: split_chains(run, values) for name, values in arrays.items()}


def _read_statistics(run: RunResult) -> dict[str, Any]:
    """Reads the parents' sampler statistics under ArviZ's names, with a module suffix for all but the first parent.

    `diverging` is true where any parent diverged.
    """
    arrays: dict[str, Any] = {}
    for index, (parent, table) in enumerate(run.statistics.items()):
        for statistic, values in zip(SAMPLER_STATISTICS, split_chains(run, table.read()).T, strict=True):
            name, dtype = _ARVIZ_STATISTICS[statistic]
            arrays[f"{name}_{parent.replace('/', '_')}" if index else name] = values.T.astype(dtype)
            if name == "diverging":
                arrays[name] = arrays[name] | (values.T != 0)
    return arrays
