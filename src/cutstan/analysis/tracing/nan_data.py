"""Propagates NaN values in the data to the densities that use them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cutstan.analysis.tracing.dataflow_graph import DataflowGraph
from cutstan.analysis.tracing.values import DATA_NAN, Array, EvaluationError, Value, find_known_nans


def tag_nans(dataflow: DataflowGraph, numbers: Any) -> Any:
    """Returns `numbers` with each NaN replaced by DATA_NAN, and enables NaN propagation if there is one."""
    is_nan = np.isnan(numbers)
    if not is_nan.any():
        return numbers
    dataflow.has_nan_data = True
    return np.where(is_nan, DATA_NAN, numbers)


def propagate_nans(dataflow: DataflowGraph, result: Value, operands: Sequence[Value]) -> Value:
    """Returns the elementwise `result` with DATA_NAN wherever one of its `operands` is known to be NaN."""
    if not dataflow.has_nan_data:
        return result
    for operand in operands:
        if np.any(is_nan := find_known_nans(operand)):
            if type(result) is Array:
                result = Array(result.kind, np.where(is_nan, DATA_NAN, result.numbers), result.nodes, result.is_exact)
            elif type(result) is tuple:
                result = DATA_NAN, result[1]
    return result


def check_not_nan(family: str, arguments: Sequence[Value]) -> None:
    """Stan's distributions reject NaN in every argument."""
    for argument in arguments:
        if type(argument) is tuple:
            if argument[0] != argument[0]:
                raise EvaluationError(f"an argument of {family} is NaN")
        elif np.any(is_nan := find_known_nans(argument)):
            index = ",".join(str(position + 1) for position in np.argwhere(is_nan)[0])
            raise EvaluationError(f"element [{index}] of an argument of {family} is NaN")
