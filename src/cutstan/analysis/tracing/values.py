"""Abstract values: the numbers of a Stan value where the data determine them, and its data-flow graph nodes.

A scalar is a (number or None, node) tuple, because loops create millions of them. A Stan tuple is a list of values.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cutstan.analysis.passes.type_inference import CORE_RANK
from cutstan.analysis.tracing.dataflow_graph import CONSTANT, UNOBSERVED, DataflowGraph, Nodes

# An ordinary NaN represents an unknown number. A NaN with this payload is a value that is known to be NaN.
_DATA_NAN_BITS = 0x7FF8_0000_0000_DA7A
_DATA_NAN_BYTES = struct.pack("Q", _DATA_NAN_BITS)
DATA_NAN: float = struct.unpack("d", _DATA_NAN_BYTES)[0]
_pack_double = struct.Struct("d").pack


class Array:
    """A container. Unless `is_exact` is set, NaN represents an unknown number."""

    __slots__ = ("is_exact", "kind", "nodes", "numbers")

    def __init__(self, kind: str, numbers: NDArray[np.float64], nodes: Nodes, is_exact: bool = False) -> None:
        self.kind, self.numbers, self.nodes, self.is_exact = kind, numbers, nodes, is_exact

    @property
    def shape(self) -> tuple[int, ...]:
        return self.numbers.shape

    @property
    def is_known(self) -> bool:
        return self.is_exact or not np.isnan(self.numbers).any()

    def get_element(self, position: Any) -> "Scalar":
        number = self.numbers.item(position)
        if number != number:
            is_known_nan = self.is_exact or _pack_double(number) == _DATA_NAN_BYTES
            return (number if is_known_nan else None), self.nodes.item(position)
        return (int(number) if self.kind == "int" else number), self.nodes.item(position)


class Opaque:
    """A value of unknown shape, all of whose elements share one node.

    An assignment's target must match all `shapes`: those of a conditional's branches or a ragged array's elements.
    """

    __slots__ = ("node", "shapes")

    def __init__(self, node: int, shapes: Sequence[tuple[int, ...]] = ()) -> None:
        self.node, self.shapes = node, shapes


Scalar: TypeAlias = tuple[Any, int]
Value: TypeAlias = Any  # Scalar, Array, Opaque, or a list of these; hot paths dispatch on type()


class EvaluationError(Exception):
    """Stan would raise an error here. It is reported only if the statement certainly executes."""


class ShapeError(EvaluationError):
    """Sizes do not match. stanli might reshape the value silently, so this is reported even if it may not execute."""


def find_known_nans(value: Value) -> Any:
    """Returns a mask of the elements that are known to be NaN, or one flag for the entire value."""
    if type(value) is not Array or value.kind == "int":
        return type(value) is tuple and value[0] != value[0]
    return np.isnan(value.numbers) if value.is_exact else value.numbers.view(np.uint64) == _DATA_NAN_BITS


def copy_untracked(value: Value, is_writable: bool = False) -> Value:
    """Returns a value with the same numbers and no dependence."""
    if type(value) is list:
        return [copy_untracked(slot, is_writable) for slot in value]
    if type(value) is not Array:
        return (value[0], CONSTANT) if type(value) is tuple else Opaque(CONSTANT)
    if is_writable:
        return Array(value.kind, value.numbers.copy(), np.zeros(value.shape, np.int64), value.is_exact)
    return Array(value.kind, value.numbers, np.broadcast_to(CONSTANT, value.shape), value.is_exact)


def promote_value(kind: str, value: Value) -> Value:
    """Applies Stan's promotion of `value` to `kind`, which determines whether a later division truncates."""
    if kind.startswith("complex") and type(value) is tuple:
        return None, value[1]
    if kind.startswith("complex") and type(value) is Array:
        return make_unknown_array("real" if value.kind == "int" else value.kind, value.shape, value.nodes)
    if kind.startswith("complex") and type(value) is list:
        return [promote_value(kind, slot) for slot in value]
    if kind == "real" and type(value) is tuple and type(value[0]) is int:
        return float(value[0]), value[1]
    if kind == "real" and type(value) is Array and value.kind == "int":
        return Array(kind, value.numbers, value.nodes, value.is_exact)
    return value


def make_unknown_array(kind: str, shape: tuple[int, ...], nodes: Any) -> Array:
    return Array(kind, np.broadcast_to(np.nan, shape), np.broadcast_to(nodes, shape))


def make_constant(kind: str, numbers: Any, node: int = CONSTANT) -> Value:
    numbers = np.asarray(numbers, float)
    return make_value(kind, numbers, np.broadcast_to(node, numbers.shape), is_exact=True)


def make_value(kind: str, numbers: Any, nodes: Any, is_exact: bool = False) -> Value:
    """Returns an Array, or a scalar pair if `numbers` has no dimensions."""
    array = Array(kind, np.asarray(numbers, float), np.asarray(nodes), is_exact)
    return array if array.shape else array.get_element(())


def as_array(value: Value) -> Array:
    """Converts a scalar or an Opaque value to a zero-dimensional Array."""
    if type(value) is Array:
        return value
    number, node = value if type(value) is tuple else (None, value.node)
    kind = "int" if type(number) is int else "real"
    return Array(kind, np.array(np.nan if number is None else number, float), np.array(node), number is not None)


def merge_nodes(dataflow: DataflowGraph, value: Value) -> int:
    """Returns one node that depends on every element of `value`."""
    if type(value) is tuple:
        return int(value[1])
    if type(value) is list:
        return dataflow.merge([merge_nodes(dataflow, slot) for slot in value] or [CONSTANT])
    return int(value.node) if type(value) is Opaque else dataflow.merge(value.nodes)


def make_opaque(dataflow: DataflowGraph, *values: Value) -> Opaque:
    return Opaque(merge_nodes(dataflow, list(values)))


def apply_elementwise(dataflow: DataflowGraph, compute: Callable[..., Any] | None, operands: Sequence[Value]) -> Value:
    """Applies `compute` to matching elements. A result is known only where all the operands are known."""
    containers = [operand for operand in operands if type(operand) is Array]
    if not containers and any(type(operand) is Opaque for operand in operands):
        return make_opaque(dataflow, *operands)
    shape = containers[0].shape if containers else ()
    if any(container.shape != shape for container in containers):
        raise ShapeError(
            "the sizes " + " and ".join(str(list(container.shape)) for container in containers) + " do not match"
        )
    arrays = [as_array(operand) for operand in operands]
    kind = next((container.kind for container in containers if CORE_RANK[container.kind]), "real")
    nodes = dataflow.join_elementwise(shape, [array.nodes for array in arrays])
    is_exact = all(array.is_exact for array in arrays)
    if compute is None:
        return make_value(kind, np.broadcast_to(np.nan, shape), nodes)
    numbers = np.asarray(compute(*(array.numbers for array in arrays)), float)
    for array in arrays:
        if not array.is_exact:
            numbers = np.where(np.isnan(array.numbers), np.nan, numbers)
    return make_value(kind, numbers, nodes, is_exact)


def multiply_elementwise(dataflow: DataflowGraph, left: Value, right: Value, is_division: bool = False) -> Value:
    """Traces an elementwise product or quotient. A known zero removes the dependence on the other operand."""
    result = apply_elementwise(dataflow, np.divide if is_division else np.multiply, [left, right])
    if type(result) is not Array or result.is_exact:
        return result
    for operand in [as_array(left)] if is_division else [as_array(left), as_array(right)]:
        if (is_zero := operand.numbers == 0).any():
            result = Array(
                result.kind, np.where(is_zero, 0, result.numbers), np.where(is_zero, operand.nodes, result.nodes)
            )
    return result


def join_values(dataflow: DataflowGraph, first: Value, second: Value, control: int) -> Value:
    """Returns the join (phi function) of two values, one of which the unknown condition `control` selects."""
    if type(first) is tuple and type(second) is tuple:
        return (first[0] if first[0] == second[0] else None), dataflow.add_control_dependence(
            dataflow.join(first[1], second[1]), control
        )
    if type(first) is list and type(second) is list:
        return [join_values(dataflow, *pair, control) for pair in zip(first, second, strict=True)]
    if type(first) is Array and type(second) is Array and first.shape == second.shape:
        nodes = dataflow.add_elementwise_control(
            dataflow.join_elementwise(first.shape, [first.nodes, second.nodes]), control
        )
        return Array(first.kind, np.where(first.numbers == second.numbers, first.numbers, np.nan), nodes)
    candidates = [value for value in (first, second) if type(value) in (Array, Opaque)]
    shapes = [shape for value in candidates for shape in ([value.shape] if type(value) is Array else value.shapes)]
    return Opaque(dataflow.add_control_dependence(merge_nodes(dataflow, [first, second]), control), shapes)


def add_control_dependence(dataflow: DataflowGraph, value: Value, control: int) -> Value:
    """Returns `value` with a control dependence on the node `control`."""
    if control <= UNOBSERVED:
        return value
    if type(value) is tuple:
        return value[0], dataflow.add_control_dependence(value[1], control)
    if type(value) is list:
        return [add_control_dependence(dataflow, slot, control) for slot in value]
    if type(value) is Opaque:
        return Opaque(dataflow.add_control_dependence(value.node, control), value.shapes)
    return Array(value.kind, value.numbers, dataflow.add_elementwise_control(value.nodes, control), value.is_exact)


def havoc_value(value: Value, node: int) -> Value:
    """Returns a value of the same shape whose numbers are unknown and whose elements have the node `node`."""
    if type(value) is list:
        return [havoc_value(slot, node) for slot in value]
    if type(value) is Array:
        return Array(value.kind, np.full(value.shape, np.nan), np.full(value.shape, node))
    return (None, node) if type(value) is tuple else Opaque(node)
