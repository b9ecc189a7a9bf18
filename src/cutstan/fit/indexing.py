"""Maps variable names to the columns of a run's table, and chains to its rows."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutstan.errors import CutstanError, suggest_name
from cutstan.execution.results import RunResult
from cutstan.metadata import ModelMetadata
from cutstan.plan import IntArray, Variable

Names = str | Iterable[str] | None
INDEX_COLUMNS = ("chain__", "iter__", "draw__")


def get_variable(metadata: ModelMetadata, name: str) -> Variable:
    if name not in (variables := metadata.variables_by_name):
        raise CutstanError(f"The fit has no variable {name}.", hint=suggest_name(name, variables))
    return variables[name]


def list_names(metadata: ModelMetadata, vars: Names, inc_copies: bool = False) -> list[str]:
    """Returns `vars` as a list. None selects every variable, including auxiliary copies only if `inc_copies` is set."""
    if vars is None:
        return [name for name, variable in metadata.variables_by_name.items() if inc_copies or variable.role != "copy"]
    return [vars] if isinstance(vars, str) else list(vars)


def select_columns(metadata: ModelMetadata, vars: Names = None, inc_copies: bool = False) -> tuple[list[str], IntArray]:
    """Returns the labels of `vars`, which may name variables or elements, and their column indices in the table."""
    column_by_label: dict[str, int] = {}
    columns_by_variable: dict[str, dict[str, int]] = {}
    for name in list_names(metadata, vars, inc_copies):
        is_variable = name in metadata.variables_by_name
        variable = get_variable(metadata, name if is_variable else name.partition("[")[0].partition(".")[0])
        if variable.name not in columns_by_variable:
            columns_by_variable[variable.name] = {
                label: i for i, label in enumerate(variable.get_labels(), variable.start)
            }
        columns, label = columns_by_variable[variable.name], name.replace(" ", "")
        if not is_variable and label not in columns:
            raise CutstanError(f"The fit has no {name}: the shape of {variable.name} is {variable.shape}.")
        column_by_label |= columns if is_variable else {label: columns[label]}
    return list(column_by_label), np.fromiter(column_by_label.values(), np.int64, len(column_by_label))


def build_row_index(run: RunResult) -> dict[str, IntArray]:
    """Returns each row's chain, index in that chain and index in the table, all 1-based."""
    iterations = np.concatenate([np.arange(length) for length in run.settings.chain_lengths])
    return dict(
        zip(INDEX_COLUMNS, (run.chain_indices + 1, iterations + 1, np.arange(run.table.shape[0]) + 1), strict=True)
    )


def split_chains(run: RunResult, values: NDArray[Any]) -> NDArray[Any]:
    """Reshapes an array with a row per draw to (chains, draws, ...), truncating chains to the shortest."""
    chain_count, length = len(run.settings.chain_lengths), min(run.settings.chain_lengths)
    if extra_count := run.table.shape[0] - length * chain_count:
        warnings.warn(f"{extra_count} draws are left out, to give the {chain_count} chains one length.", stacklevel=3)
        values = values[build_row_index(run)["iter__"] <= length]
    return values.reshape(chain_count, length, *values.shape[1:])


def read_columns(run: RunResult, variable: Variable) -> NDArray[np.float64]:
    """Reads the draws of `variable` as an array of shape (draws, scalars)."""
    return run.table.read(np.arange(variable.start, variable.start + variable.size))
