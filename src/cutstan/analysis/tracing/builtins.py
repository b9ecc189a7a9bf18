"""Traces calls of Stan's built-in functions."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from cutstan.analysis.passes.type_inference import CORE_RANK
from cutstan.analysis.tracing import linear_algebra
from cutstan.analysis.tracing.builtin_shapes import ResultType, SizedType, UnknownSizeError, infer_result_type
from cutstan.analysis.tracing.dataflow_graph import CONSTANT, MAX_NODES, DataflowGraph, make_graph_size_error
from cutstan.analysis.tracing.indexing import read_indexed
from cutstan.analysis.tracing.nan_data import check_not_nan, propagate_nans
from cutstan.analysis.tracing.values import (
    Array,
    EvaluationError,
    Opaque,
    ShapeError,
    Value,
    add_control_dependence,
    apply_elementwise,
    as_array,
    make_constant,
    make_opaque,
    make_unknown_array,
    make_value,
    merge_nodes,
    multiply_elementwise,
)
from cutstan.syntax import builtin_tables

# These may return a number for a NaN argument. Among the others, NaN is propagated mainly by unary functions.
_ABSORBS_NAN = frozenset({*builtin_tables.RETURNS_INT, "log_sum_exp", "max", "min", "sd", "step", "variance"})


def trace_call(dataflow: DataflowGraph, name: str, arguments: Sequence[Value]) -> Value:
    """Checks and traces a call of the built-in function `name`."""
    try:
        result = _dispatch_call(dataflow, name, arguments)
    except EvaluationError as error:
        raise type(error)(f"{error} in {name}") from None
    if name.endswith(("_rng", "_cdf")):
        check_not_nan(name, arguments)
    elif dataflow.has_nan_data and name not in _ABSORBS_NAN:
        is_unary = len(arguments) == 1 and (name in builtin_tables.ELEMENTWISE or name in ("dot_self", "mean", "sum"))
        if is_unary or name in ("dot_product", "fma"):
            return propagate_nans(dataflow, result, arguments)
    return result


def _dispatch_call(dataflow: DataflowGraph, name: str, arguments: Sequence[Value]) -> Value:
    if not arguments and name in builtin_tables.CONSTANTS:
        return builtin_tables.CONSTANTS[name], CONSTANT
    if name in builtin_tables.SIZE_FUNCTIONS or name == "dims":
        return _trace_size_query(name, arguments[0])
    if name == "lmultiply":
        return multiply_elementwise(dataflow, arguments[0], _dispatch_call(dataflow, "log", arguments[1:]))
    are_scalars = all(type(argument) is tuple for argument in arguments)
    if name in builtin_tables.ELEMENTWISE or (name == "log_sum_exp" and len(arguments) == 2):
        compute = builtin_tables.ELEMENTWISE.get(name)
        if are_scalars:
            return _trace_scalar_function(dataflow, name, compute, arguments)
        return _cast_integer_result(name, arguments, apply_elementwise(dataflow, compute, arguments))
    if name in ("min", "max") and len(arguments) == 2:
        return _trace_scalar_function(dataflow, name, min if name == "min" else max, arguments)
    if are_scalars and name.endswith("_rng") and not name.startswith("lkj"):
        return None, merge_nodes(dataflow, list(arguments))
    result_type = None
    if all(type(argument) in (tuple, Array) for argument in arguments):
        result_type = infer_result_type(name, [as_array(argument) for argument in arguments])
        if name in _TRACING_RULES:
            with suppress(UnknownSizeError):
                return _TRACING_RULES[name](dataflow, *arguments)
    if name in builtin_tables.REDUCTIONS or name.endswith("_cdf"):
        reduction, operand = builtin_tables.REDUCTIONS.get(name), arguments[0]
        number = (
            float(reduction(operand.numbers)) if reduction and type(operand) is Array and operand.is_known else None
        )
        return _cast_integer_result(name, arguments, (number, merge_nodes(dataflow, list(arguments))))
    if result_type is None and name in builtin_tables.PRESERVES_SHAPE and type(arguments[0]) is Array:
        result_type = SizedType(arguments[0].kind, arguments[0].shape)
    return _make_unknown(result_type, merge_nodes(dataflow, list(arguments)))


def _make_unknown(result_type: ResultType, node: int) -> Value:
    if result_type is None:
        return Opaque(node)
    if isinstance(result_type, list):
        return [_make_unknown(slot, node) for slot in result_type]
    return make_unknown_array(*result_type, node) if result_type.shape else (None, node)


def trace_collection(dataflow: DataflowGraph, bracket: str, items: Sequence[Value]) -> Value:
    """Traces an array `{a, b}`, a row vector or matrix `[a, b]`, or a tuple `(a, b)`."""
    if bracket == "(":
        return list(items)
    if any(type(item) in (Opaque, list) for item in items):
        return make_opaque(dataflow, *items)
    arrays = [as_array(item) for item in items]
    if not items:
        return make_constant("row_vector", [])
    if len(shapes := dict.fromkeys(array.shape for array in arrays)) > 1:
        if bracket == "[":
            raise ShapeError(f"the rows of a matrix have the sizes {' and '.join(str(shape[0]) for shape in shapes)}")
        return Opaque(merge_nodes(dataflow, list(items)), [(len(items), *shape) for shape in shapes])
    kind = "real" if any(array.kind == "real" for array in arrays) else arrays[0].kind
    if bracket == "[":
        kind = "matrix" if arrays[0].shape else "row_vector"
    return _rearrange_elements(kind, lambda *elements: np.stack(elements), *arrays)


def _require_known_integer(value: Value) -> int:
    if type(value) is not tuple or value[0] is None:
        raise UnknownSizeError
    return int(value[0])


def _trace_scalar_function(dataflow: DataflowGraph, name: str, compute: Any, arguments: Sequence[Value]) -> Value:
    if any(type(argument) is not tuple for argument in arguments):
        return None, merge_nodes(dataflow, list(arguments))
    node, numbers = CONSTANT, []
    for number, argument_node in arguments:
        node = dataflow.join(node, argument_node)
        numbers.append(number)
    if compute is None or None in numbers:
        return None, node
    return _cast_integer_result(name, arguments, (float(compute(*map(np.float64, numbers))), node))


def _cast_integer_result(name: str, arguments: Sequence[Value], result: Value) -> Value:
    """Casts `result` to an integer if the Stan function `name` returns one for these `arguments`."""
    preserves_int = name in builtin_tables.PRESERVES_INT and all(
        type(argument) is not Opaque and as_array(argument).kind == "int" for argument in arguments
    )
    if name in builtin_tables.RETURNS_INT or preserves_int:
        if type(result) is Array:
            result.kind = "int"
        elif type(result) is tuple and result[0] is not None:
            return (int(result[0]) if np.isfinite(result[0]) else None), result[1]
    return result


def _trace_size_query(name: str, value: Value) -> Value:
    if type(value) not in (tuple, Array):
        return Opaque(CONSTANT) if name == "dims" else (None, CONSTANT)
    array = as_array(value)
    if name == "dims":
        core_shape = {"vector": (*array.shape[-1:], 1), "row_vector": (1, *array.shape[-1:])}.get(array.kind)
        return make_constant("int", array.shape[:-1] + core_shape if core_shape else array.shape)
    if name in ("rows", "cols"):
        return linear_algebra.as_matrix(array).shape[name == "cols"], CONSTANT
    is_array = len(array.shape) > CORE_RANK[array.kind]
    return (array.shape[0] if name == "size" and is_array else array.numbers.size), CONSTANT


def _rearrange_elements(kind: str, rearrange: Callable[..., Any], *values: Value) -> Value:
    """Applies the same permutation or concatenation to the numbers and to the nodes of `values`."""
    arrays = [as_array(value) for value in values]
    numbers, nodes = rearrange(*(array.numbers for array in arrays)), rearrange(*(array.nodes for array in arrays))
    return make_value(kind, numbers, nodes, all(array.is_exact for array in arrays))


def _make_range_index(dataflow: DataflowGraph, start: Value, count: Value) -> slice:
    return slice(
        start, (_require_known_integer(start) + _require_known_integer(count) - 1, dataflow.join(start[1], count[1]))
    )


def _trace_segment(dataflow: DataflowGraph, values: Array, start: Value, count: Value) -> Value:
    if start[0] is None:
        return make_unknown_array(
            values.kind,
            (_require_known_integer(count), *values.shape[1:]),
            merge_nodes(dataflow, [values, start, count]),
        )
    return read_indexed(dataflow, values, [_make_range_index(dataflow, start, count)])


def _trace_tail(dataflow: DataflowGraph, values: Array, count: Value) -> Value:
    return read_indexed(
        dataflow,
        values,
        [slice((values.shape[0] - _require_known_integer(count) + 1, count[1]), (values.shape[0], CONSTANT))],
    )


def _repeat_value(kind: str, value: Value, *sizes: Value) -> Value:
    shape = tuple(map(_require_known_integer, sizes))
    if np.prod(shape, dtype=float) > MAX_NODES:
        raise make_graph_size_error()
    return _rearrange_elements(kind, lambda array: np.broadcast_to(array, shape + array.shape), value)


def _trace_rep_matrix(_: DataflowGraph, value: Value, *sizes: Value) -> Value:
    repeated = _repeat_value("matrix", value, *sizes)
    return linear_algebra.transpose(repeated) if as_array(value).kind == "vector" else repeated


def _trace_to_matrix(_: DataflowGraph, value: Array, *sizes: Value) -> Value:
    if not sizes and len(value.shape) == 2:
        matrix = Array("matrix", value.numbers, value.nodes, value.is_exact)
        # Each vector of an array becomes a column.
        return linear_algebra.transpose(matrix) if value.kind == "vector" else matrix
    if not sizes:
        return linear_algebra.as_matrix(value)
    shape, is_column_major = (
        (_require_known_integer(sizes[0]), _require_known_integer(sizes[1])),
        len(sizes) == 2 or _require_known_integer(sizes[2]),
    )
    if is_column_major:
        return _rearrange_elements("matrix", lambda array: array.reshape(shape, order="F"), value)
    return _rearrange_elements("matrix", lambda array: array.ravel("F").reshape(shape), value)


def _trace_append(axis: int, first: Value, second: Value) -> Value:
    vector_kind = ("vector", "row_vector")[axis]
    if all(type(value) is tuple or value.kind == vector_kind for value in (first, second)):
        return _rearrange_elements(vector_kind, lambda *operands: np.concatenate(operands, axis=None), first, second)
    matrices = linear_algebra.as_matrix(first), linear_algebra.as_matrix(second)
    return _rearrange_elements("matrix", lambda *operands: np.concatenate(operands, axis), *matrices)


def _trace_append_array(_: DataflowGraph, first: Array, second: Array) -> Value:
    # The inner sizes of an empty array do not count.
    non_empty_arrays = [array for array in (first, second) if array.shape[0]] or [first]
    return _rearrange_elements(
        first.kind if second.kind == "int" else second.kind,
        lambda *operands: np.concatenate(operands),
        *non_empty_arrays,
    )


def _scale_rows(dataflow: DataflowGraph, scales: Array, matrix: Array) -> Value:
    return multiply_elementwise(
        dataflow,
        matrix,
        _rearrange_elements("matrix", lambda array: np.broadcast_to(array[:, None], matrix.shape), scales),
    )


def _scale_columns(dataflow: DataflowGraph, matrix: Array, scales: Array) -> Value:
    return linear_algebra.transpose(_scale_rows(dataflow, scales, linear_algebra.transpose(matrix)))


def _trace_rows_dot_product(dataflow: DataflowGraph, left: Array, right: Array) -> Value:
    terms = multiply_elementwise(dataflow, linear_algebra.as_matrix(left), linear_algebra.as_matrix(right))
    return Array("vector", terms.numbers.sum(axis=1), dataflow.merge_last_axis(terms.nodes), terms.is_exact)


def _trace_columns_dot_product(dataflow: DataflowGraph, left: Array, right: Array) -> Value:
    return linear_algebra.transpose(
        _trace_rows_dot_product(dataflow, linear_algebra.transpose(left), linear_algebra.transpose(right))
    )


def _trace_dot_product(dataflow: DataflowGraph, left: Array, right: Array) -> Value:
    return _dispatch_call(dataflow, "sum", [multiply_elementwise(dataflow, left, right)])


def _trace_csr_product(
    dataflow: DataflowGraph,
    row_count: Value,
    _: Value,
    weights: Array,
    columns: Array,
    row_starts: Array,
    vector: Array,
) -> Value:
    if not (columns.is_known and row_starts.is_known):
        raise UnknownSizeError
    return linear_algebra.trace_sparse_product(
        dataflow, _require_known_integer(row_count), weights, columns, row_starts, vector
    )


def _trace_quad_form(dataflow: DataflowGraph, matrix: Array, factor: Array) -> Value:
    return linear_algebra.trace_multiplication(
        dataflow, linear_algebra.trace_multiplication(dataflow, linear_algebra.transpose(factor), matrix), factor
    )


def _make_linspaced_rule(kind: str) -> Callable[..., Value]:
    def trace_linspaced(dataflow: DataflowGraph, size: Value, low: Value, high: Value) -> Value:
        count = _require_known_integer(size)
        if low[0] is None or high[0] is None or (kind == "int" and high[0] - low[0] != count - 1):
            raise UnknownSizeError
        numbers = np.linspace(low[0], high[0], count) if count > 1 else [high[0]] * count
        return add_control_dependence(dataflow, make_constant(kind, numbers), dataflow.join(low[1], high[1]))

    return trace_linspaced


def _make_fill_rule(kind: str, number: float) -> Callable[..., Value]:
    return lambda _, size: _repeat_value(kind, (number, CONSTANT), size)


def _get_element_kind(value: Array) -> str:
    return "int" if value.kind == "int" else "real"


_FULL_RANGE, _FIRST_INDEX = slice(None), (1, CONSTANT)
_TRACING_RULES: dict[str, Callable[..., Value]] = {
    "append_array": _trace_append_array,
    "append_col": lambda _, left, right: _trace_append(1, left, right),
    "append_row": lambda _, left, right: _trace_append(0, left, right),
    "block": lambda dataflow, matrix, row, column, row_count, columns: read_indexed(
        dataflow, matrix, [_make_range_index(dataflow, row, row_count), _make_range_index(dataflow, column, columns)]
    ),
    "cholesky_decompose": linear_algebra.trace_cholesky,
    "col": lambda dataflow, matrix, column: read_indexed(dataflow, matrix, [_FULL_RANGE, column]),
    "columns_dot_product": _trace_columns_dot_product,
    "columns_dot_self": lambda dataflow, matrix: _trace_columns_dot_product(dataflow, matrix, matrix),
    "crossprod": lambda dataflow, matrix: linear_algebra.trace_multiplication(
        dataflow, linear_algebra.transpose(matrix), matrix
    ),
    "csr_matrix_times_vector": _trace_csr_product,
    "cumulative_sum": lambda dataflow, vector: Array(
        vector.kind, np.cumsum(vector.numbers), linear_algebra.merge_prefixes(dataflow, vector.nodes), vector.is_exact
    ),
    "diag_matrix": lambda _, vector: _rearrange_elements("matrix", np.diag, vector),
    "diag_post_multiply": _scale_columns,
    "diag_pre_multiply": _scale_rows,
    "diagonal": lambda _, matrix: _rearrange_elements("vector", np.diagonal, matrix),
    "dot_product": _trace_dot_product,
    "head": lambda dataflow, vector, count: read_indexed(dataflow, vector, [slice(_FIRST_INDEX, count)]),
    "identity_matrix": lambda _, size: make_constant("matrix", np.eye(_require_known_integer(size))),
    "inverse": linear_algebra.trace_power_series,
    "inverse_spd": linear_algebra.trace_power_series,
    "linspaced_array": _make_linspaced_rule("real"),
    "linspaced_int_array": _make_linspaced_rule("int"),
    "linspaced_row_vector": _make_linspaced_rule("row_vector"),
    "linspaced_vector": _make_linspaced_rule("vector"),
    "matrix_exp": linear_algebra.trace_power_series,
    "matrix_exp_multiply": lambda dataflow, left, right: linear_algebra.trace_multiplication(
        dataflow, linear_algebra.trace_power_series(dataflow, left), right
    ),
    "matrix_power": lambda dataflow, left, power: add_control_dependence(
        dataflow, linear_algebra.trace_power_series(dataflow, left), power[1]
    ),
    "scale_matrix_exp_multiply": lambda dataflow, scale, left, right: _TRACING_RULES["matrix_exp_multiply"](
        dataflow, multiply_elementwise(dataflow, scale, left), right
    ),
    "mdivide_left": lambda dataflow, left, right: linear_algebra.trace_multiplication(
        dataflow, linear_algebra.trace_power_series(dataflow, left), right
    ),
    "multiply_lower_tri_self_transpose": lambda dataflow, matrix: _TRACING_RULES["tcrossprod"](
        dataflow, _rearrange_elements("matrix", np.tril, matrix)
    ),
    "ones_array": _make_fill_rule("real", 1.0),
    "ones_int_array": _make_fill_rule("int", 1),
    "ones_row_vector": _make_fill_rule("row_vector", 1.0),
    "ones_vector": _make_fill_rule("vector", 1.0),
    **dict.fromkeys(("quad_form", "quad_form_sym"), _trace_quad_form),
    "quad_form_diag": lambda dataflow, matrix, vector: _scale_columns(
        dataflow, _scale_rows(dataflow, vector, matrix), vector
    ),
    "rep_array": lambda _, value, *sizes: _repeat_value(as_array(value).kind, value, *sizes),
    "rep_matrix": _trace_rep_matrix,
    "rep_row_vector": lambda _, value, size: _repeat_value("row_vector", value, size),
    "rep_vector": lambda _, value, size: _repeat_value("vector", value, size),
    "reverse": lambda _, vector: _rearrange_elements(vector.kind, lambda array: array[::-1], vector),
    "row": lambda dataflow, matrix, row: read_indexed(dataflow, matrix, [row]),
    "rows_dot_product": _trace_rows_dot_product,
    "rows_dot_self": lambda dataflow, matrix: _trace_rows_dot_product(dataflow, matrix, matrix),
    "segment": _trace_segment,
    "sub_col": lambda dataflow, matrix, row, column, count: read_indexed(
        dataflow, matrix, [_make_range_index(dataflow, row, count), column]
    ),
    "sub_row": lambda dataflow, matrix, row, column, count: read_indexed(
        dataflow, matrix, [row, _make_range_index(dataflow, column, count)]
    ),
    "tail": _trace_tail,
    "tcrossprod": lambda dataflow, matrix: linear_algebra.trace_multiplication(
        dataflow, matrix, linear_algebra.transpose(matrix)
    ),
    "to_array_1d": lambda _, vector: _rearrange_elements(
        _get_element_kind(vector), lambda elements: elements.ravel("F" if vector.kind == "matrix" else "C"), vector
    ),
    "to_array_2d": lambda _, matrix: _rearrange_elements("real", np.asarray, matrix),
    "to_matrix": _trace_to_matrix,
    "to_row_vector": lambda _, vector: _rearrange_elements("row_vector", lambda array: array.ravel("F"), vector),
    "to_row_vector_array": lambda _, matrix: _rearrange_elements("row_vector", np.asarray, matrix),
    "to_vector_array": lambda _, matrix: _rearrange_elements("vector", np.transpose, matrix),
    "to_vector": lambda _, vector: _rearrange_elements("vector", lambda array: array.ravel("F"), vector),
    "transpose": lambda _, vector: linear_algebra.transpose(vector),
    "zeros_array": _make_fill_rule("real", 0.0),
    "zeros_int_array": _make_fill_rule("int", 0),
    "zeros_row_vector": _make_fill_rule("row_vector", 0.0),
    "zeros_vector": _make_fill_rule("vector", 0.0),
}


def has_numeric_implementation(name: str) -> bool:
    """Returns whether the tracer can compute the numeric result of the function `name` without an engine."""
    if name in _TRACING_RULES:
        return not name.startswith(("cholesky", "csr", "inverse", "matrix_", "mdivide", "scale_"))
    return (
        bool(builtin_tables.ELEMENTWISE.get(name) or builtin_tables.REDUCTIONS.get(name))
        or name in builtin_tables.SIZE_FUNCTIONS
    )
