"""Elementwise dependence of matrix operations, using the known zeros of their operands."""

from typing import Any

import numpy as np

from cutstan.analysis.tracing.dataflow_graph import ELEMENT, REDUCTION, DataflowGraph, Nodes, is_tracked
from cutstan.analysis.tracing.nan_data import propagate_nans
from cutstan.analysis.tracing.values import (
    DATA_NAN,
    Array,
    ShapeError,
    Value,
    find_known_nans,
    make_opaque,
    make_unknown_array,
    make_value,
    multiply_elementwise,
)

# Above this many scalar products, zeros are ignored. Numerical verification then detects a spurious dependence.
MAX_PRODUCTS = 200_000_000
MAX_POWER_SERIES_SIZE = 64


def _trace_product_operand(dataflow: DataflowGraph, operand: Array, other_numbers: Any) -> Nodes:
    """Returns the nodes (m by n, or m by 1) that `operand` (m by k) contributes when times `other_numbers` (k by n)."""
    if not is_tracked(operand.nodes) or operand.nodes.size * other_numbers.shape[1] > MAX_PRODUCTS:
        return dataflow.merge_last_axis(operand.nodes)[:, None]
    is_nonzero = other_numbers != 0
    is_dense_row = is_nonzero.all(axis=1)
    # A zero is always a dependence, because the statement that assigned it must execute.
    shared_nodes = dataflow.merge_last_axis(np.where(is_dense_row | (operand.numbers == 0), operand.nodes, 0))[:, None]
    if is_dense_row.all():
        return shared_nodes
    nodes = dataflow.add_nodes((operand.shape[0], other_numbers.shape[1]))
    inner_indices, columns = np.nonzero(is_nonzero & ~is_dense_row[:, None])
    dataflow.add_edges(REDUCTION, nodes, shared_nodes)
    dataflow.add_edges(REDUCTION, nodes[:, columns], operand.nodes[:, inner_indices])
    return nodes


def transpose(value: Value) -> Value:
    if type(value) is not Array:
        return value
    kind = {"vector": "row_vector", "row_vector": "vector"}.get(value.kind, value.kind)
    return Array(kind, value.numbers.T, value.nodes.T, value.is_exact)


def as_matrix(value: Array) -> Array:
    key = {"vector": np.s_[:, None], "row_vector": np.s_[None, :]}.get(value.kind, np.s_[...])
    return Array("matrix", value.numbers[key], value.nodes[key], value.is_exact)


def trace_multiplication(dataflow: DataflowGraph, left: Value, right: Value) -> Value:
    """Traces Stan's `*` operator."""
    if type(left) is tuple or type(right) is tuple:
        return propagate_nans(dataflow, multiply_elementwise(dataflow, left, right), [left, right])
    if type(left) is not Array or type(right) is not Array:
        return make_opaque(dataflow, left, right)
    left_matrix, right_matrix = as_matrix(left), as_matrix(right)
    if left_matrix.shape[1] != right_matrix.shape[0]:
        raise ShapeError(f"{left_matrix.shape[1]} columns cannot multiply {right_matrix.shape[0]} rows")
    shape = (left_matrix.shape[0], right_matrix.shape[1])
    nodes = dataflow.join_elementwise(
        shape,
        [
            _trace_product_operand(dataflow, left_matrix, right_matrix.numbers),
            _trace_product_operand(dataflow, transpose(right_matrix), left_matrix.numbers.T).T,
        ],
    )
    if is_exact := left_matrix.is_known and right_matrix.is_known:
        numbers = left_matrix.numbers @ right_matrix.numbers
    else:
        numbers = np.where(
            (left_matrix.numbers != 0).astype(np.float32) @ (right_matrix.numbers != 0).astype(np.float32), np.nan, 0
        )
    if dataflow.has_nan_data:
        numbers = np.where(
            find_known_nans(left_matrix).any(axis=1)[:, None] | find_known_nans(right_matrix).any(axis=0),
            DATA_NAN,
            numbers,
        )
    is_axis_dropped = (left.kind == "row_vector", right.kind == "vector")
    key = tuple(0 if is_dropped else slice(None) for is_dropped in is_axis_dropped)
    return make_value(
        [["matrix", "vector"], ["row_vector", "real"]][is_axis_dropped[0]][is_axis_dropped[1]],
        numbers[key],
        nodes[key],
        is_exact,
    )


def trace_power_series(dataflow: DataflowGraph, matrix: Array) -> Array:
    """Traces a power series such as the exponential or inverse: entry (i, j) depends on the paths from i to j."""
    size = matrix.shape[0]
    if size > MAX_POWER_SERIES_SIZE:
        return make_unknown_array("matrix", matrix.shape, dataflow.merge(matrix.nodes))
    adjacency = matrix.numbers != 0
    reachability = adjacency | np.eye(size, dtype=bool)
    for _ in range(size.bit_length()):
        reachability = reachability @ reachability
    # Each entry of row i depends on the entries of that row that have an edge to it.
    nodes = dataflow.add_nodes(matrix.shape)
    row, intermediate, column = np.nonzero(reachability[:, :, None] & adjacency[None, :, :])
    dataflow.add_edges(REDUCTION, nodes[row, column], nodes[row, intermediate])
    dataflow.add_edges(REDUCTION, nodes[row, column], matrix.nodes[intermediate, column])
    dataflow.add_edges(REDUCTION, nodes, dataflow.merge(matrix.nodes[~adjacency]))
    return Array("matrix", np.where(reachability, np.nan, 0), nodes)


def trace_cholesky(dataflow: DataflowGraph, matrix: Array) -> Array:
    """Traces `cholesky_decompose`: row i depends on the leading i by i block."""
    is_lower = np.tri(matrix.shape[0], dtype=bool)
    row_nodes = merge_prefixes(dataflow, dataflow.merge_last_axis(np.where(is_lower, matrix.nodes, 0)))
    return Array("matrix", np.where(is_lower, np.nan, 0), np.where(is_lower, row_nodes[:, None], 0))


def merge_prefixes(dataflow: DataflowGraph, nodes: Nodes) -> Nodes:
    """Returns for each element a node that depends on it and on all earlier elements."""
    if not is_tracked(nodes):
        return np.maximum.accumulate(nodes)
    prefix_nodes = dataflow.add_nodes(nodes.shape)
    dataflow.add_edges(ELEMENT, prefix_nodes, nodes)
    dataflow.add_edges(REDUCTION, prefix_nodes[1:], prefix_nodes[:-1])
    return prefix_nodes


def trace_sparse_product(
    dataflow: DataflowGraph, row_count: int, weights: Array, column_indices: Array, row_starts: Array, vector: Array
) -> Array:
    """Traces `csr_matrix_times_vector`."""
    row_indices = np.repeat(np.arange(row_count), np.diff(row_starts.numbers).astype(np.int64))
    nodes = dataflow.add_nodes((row_count,))
    dataflow.add_edges(REDUCTION, nodes[row_indices], weights.nodes)
    dataflow.add_edges(
        REDUCTION,
        nodes[row_indices],
        np.where(weights.numbers != 0, vector.nodes[column_indices.numbers.astype(int) - 1], 0),
    )
    dataflow.add_edges(REDUCTION, nodes, dataflow.merge(np.concatenate([column_indices.nodes, row_starts.nodes])))
    return make_unknown_array("vector", (row_count,), nodes)
