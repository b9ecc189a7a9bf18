"""Implements Stan's indexing on traced values. A range index is a `slice` whose bounds are scalars or None."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cutstan.analysis.passes.type_inference import CORE_RANK, infer_indexed_kind
from cutstan.analysis.tracing.dataflow_graph import CONSTANT, UNOBSERVED, DataflowGraph, is_tracked
from cutstan.analysis.tracing.values import (
    Array,
    EvaluationError,
    Opaque,
    ShapeError,
    Value,
    add_control_dependence,
    as_array,
    make_opaque,
    make_unknown_array,
    make_value,
    merge_nodes,
)


class ResolvedIndex(NamedTuple):
    key: tuple[Any, ...]  # a NumPy index; an unknown index selects its entire axis
    kind: str
    is_resolved: bool
    control_node: int  # the node of the scalar indices
    index_array_nodes: Any = CONSTANT  # the nodes of an array of indices on the first axis


def _check_bounds(low: float, high: float, size: int) -> None:
    if low < 1 or high > size:
        raise EvaluationError(f"index {int(low if low < 1 else high)} is outside 1 to {size}")


def resolve_indices(dataflow: DataflowGraph, container: Array, indices: Sequence[Value]) -> ResolvedIndex:
    """Checks the bounds of Stan `indices` into `container`, and converts them to a NumPy key."""
    key: list[Any] = []
    is_resolved, control, index_array_nodes = True, CONSTANT, CONSTANT
    array_rank = len(container.shape) - CORE_RANK[container.kind]
    for axis, (index, size) in enumerate(zip(indices, container.shape, strict=False)):
        index_bounds = [index]
        if type(index) is slice:
            index_bounds = [index.start or (1, CONSTANT), index.stop or (size, CONSTANT)]
        if type(index) is Array and not key and index.is_known and is_tracked(index.nodes):
            index_array_nodes = index.nodes  # type: ignore[assignment]
        else:
            for component in index_bounds:
                control = dataflow.join(control, merge_nodes(dataflow, component))
        if type(index) is Array and index.is_known:
            _check_bounds(index.numbers.min(initial=1), index.numbers.max(initial=0), size)
            key.append(index.numbers.astype(np.int64) - 1)
        elif all(type(component) is tuple and component[0] is not None for component in index_bounds):
            low, high = int(index_bounds[0][0]), int(index_bounds[-1][0])
            # `x[low:high]` is empty if high < low. In `x[low:]`, only an array allows low to be one past the end.
            is_open_ended = type(index) is slice and index.start is not None and index.stop is None
            if low <= high or (is_open_ended and low > size + (axis < array_rank)):
                _check_bounds(low, max(low, high), size)
            key.append(low - 1 if len(index_bounds) == 1 else slice(low - 1, high) if low <= high else slice(0, 0))
        else:
            is_resolved = False
            key.append(slice(None))
    kind = infer_indexed_kind(container.kind, len(container.shape), [type(index) is tuple for index in indices])
    if len(key) > 1 and any(isinstance(component, np.ndarray) for component in key):
        # Stan takes the Cartesian product of index arrays, whereas NumPy would zip them.
        sliced_axes = [axis for axis, component in enumerate(key) if type(component) is not int]
        grids = np.ix_(*(np.arange(container.shape[axis])[key[axis]] for axis in sliced_axes))
        for axis, grid in zip(sliced_axes, grids, strict=True):
            key[axis] = grid
    return ResolvedIndex(tuple(key), kind, is_resolved, control, index_array_nodes)


def _align_to_first_axis(nodes: Any, rank: int) -> Any:
    return nodes if np.ndim(nodes) == 0 else np.reshape(nodes, (-1,) + (1,) * (rank - 1))


def read_indexed(dataflow: DataflowGraph, container: Value, indices: Sequence[Value]) -> Value:
    if type(container) is not Array:
        dataflow.has_imprecise_index = True
        index_values = [
            bound
            for index in indices
            for bound in ((index.start, index.stop) if type(index) is slice else (index,))
            if bound
        ]
        return add_control_dependence(dataflow, make_opaque(dataflow, container), merge_nodes(dataflow, index_values))
    key, kind, is_resolved, control, index_array_nodes = resolve_indices(dataflow, container, indices)
    nodes = np.asarray(container.nodes[key])
    if not is_resolved:
        dataflow.has_imprecise_index = True
        node = dataflow.add_control_dependence(
            dataflow.merge(nodes), dataflow.join(control, dataflow.merge(index_array_nodes))
        )
        shape: Any = tuple(_infer_selected_shape(container, indices))
        if None in shape or any(type(index) is Opaque for index in indices):
            return Opaque(node)
        return make_unknown_array(kind, shape, node) if shape else (None, node)
    if type(index_array_nodes) is not int:
        nodes = dataflow.add_elementwise_control(nodes, _align_to_first_axis(index_array_nodes, nodes.ndim))
    return add_control_dependence(
        dataflow, make_value(kind, container.numbers[key], nodes, container.is_exact), control
    )


def locate_element(
    dataflow: DataflowGraph, container: Value, indices: Sequence[Value]
) -> tuple[tuple[int, ...], int] | None:
    """Returns the zero-based position and the control node if `indices` select one known element, else None.

    This is the fast path of indexing.
    """
    if type(container) is not Array or len(indices) != len(shape := container.numbers.shape):
        return None
    position: tuple[int, ...] = ()
    control = CONSTANT
    for index in indices:
        if type(index) is not tuple or type(index[0]) is not int or not 0 < index[0] <= shape[len(position)]:
            return None
        position += (index[0] - 1,)
        if index[1] > UNOBSERVED:
            control = dataflow.join(control, index[1])
    return position, control


def _infer_selected_shape(container: Array, indices: Sequence[Value]) -> list[int | None]:
    """The shape of `base[indices]`, which unknown indices may still determine. None is an unknown size."""
    sizes: list[int | None] = []
    for index, size in zip(indices, container.shape, strict=False):
        if type(index) is slice:
            low, high = (
                default if bound is None else bound[0] if type(bound) is tuple else None
                for bound, default in ((index.start, 1), (index.stop, size))
            )
            sizes.append(None if low is None or high is None else max(int(high) - int(low) + 1, 0))
        elif type(index) is not tuple:
            sizes.append(index.shape[0] if type(index) is Array else None)
    return [*sizes, *container.shape[len(indices) :]]


def _check_assigned_shape(expected: list[int | None], actual: tuple[int, ...]) -> None:
    if len(expected) != len(actual):  # an index of unknown shape was a scalar
        return
    for expected_size, actual_size in zip(expected, actual, strict=True):
        if expected_size not in (None, actual_size) and not (0 in expected and 0 in actual):
            sizes = ", ".join("?" if size is None else str(size) for size in expected)
            raise ShapeError(f"a value of size {list(actual)} cannot be assigned to one of size [{sizes}]")


def write_indexed(
    dataflow: DataflowGraph, container: Array, indices: Sequence[Value], value: Value, is_certain: bool
) -> None:
    """Assigns `value` in place. An uncertain write or an unknown index is a weak update: the old dependence remains."""
    if is_certain and type(value) is tuple and (location := locate_element(dataflow, container, indices)):
        container.numbers[location[0]] = np.nan if value[0] is None else value[0]
        container.nodes[location[0]] = dataflow.add_control_dependence(value[1], location[1])
        container.is_exact = False
        return
    key, _, is_resolved, control, index_array_nodes = resolve_indices(dataflow, container, indices)
    old_nodes = np.asarray(container.nodes[key])
    for shape in [value.shape] if type(value) is Array else value.shapes if type(value) is Opaque else ():
        _check_assigned_shape(_infer_selected_shape(container, indices), shape)
    if type(value) is Array and not old_nodes.size:
        return
    new_value = as_array(value if is_resolved else make_opaque(dataflow, value))
    nodes = dataflow.add_elementwise_control(
        np.broadcast_to(new_value.nodes, old_nodes.shape), _align_to_first_axis(index_array_nodes, old_nodes.ndim)
    )
    nodes = dataflow.add_elementwise_control(nodes, control)
    if is_certain and is_resolved:
        container.numbers[key], container.nodes[key] = new_value.numbers, nodes
        container.is_exact = new_value.is_exact and (container.is_exact or not indices)
    else:
        container.numbers[key], container.nodes[key], container.is_exact = (
            np.nan,
            dataflow.join_elementwise(old_nodes.shape, [old_nodes, nodes]),
            False,
        )
