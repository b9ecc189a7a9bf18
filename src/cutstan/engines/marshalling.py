"""A stage's data, inputs and outputs in the forms that the engines take."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutstan.engines import _native
from cutstan.engines.rewrites import is_real_or_integer
from cutstan.plan import Input, IntArray, Stage
from cutstan.syntax.ast import Type


@dataclass(frozen=True)
class TupleLeaf:
    """A variable, or one slot of a tuple, as Stan's generated code reads it.

    `values` has the order in which it is read, and `positions` gives each value's index in the variable's CSV order.
    """

    name: str
    shape: tuple[int, ...]
    values: NDArray[Any]
    positions: IntArray

    def to_native(self) -> _native.Array:
        """Only CmdStan takes leaves, and it goes by the declared type to tell integers from reals."""
        return _native.Array(self.name, self.shape, False, self.values)


def split_leaves(name: str, declared: Type, value: Any) -> list[TupleLeaf]:
    """The leaves of a value: a dict is a tuple, and a complex number is a last axis of length 2."""
    containers: dict[str, list[tuple[tuple[int, ...], NDArray[Any], IntArray]]] = {}
    start = 0
    for leaf, shape, values in _iterate_containers(name, declared, value, ()):
        containers.setdefault(leaf, []).append((shape, values, np.arange(start, start + values.size)))
        start += values.size
    return [
        TupleLeaf(
            leaf, parts[0][0], np.concatenate([part[1] for part in parts]), np.concatenate([part[2] for part in parts])
        )
        for leaf, parts in containers.items()
    ]


def _iterate_containers(
    name: str, declared: Type, value: Any, outer: tuple[int, ...]
) -> Iterator[tuple[str, tuple[int, ...], NDArray[Any]]]:
    """The plain containers within a value, in CSV order, each with the name and the whole shape of its leaf."""
    if declared.slots:
        tuples = np.asarray(value, dtype=object)
        for element in tuples.ravel(order="F"):
            for slot, slot_type in enumerate(declared.slots, 1):
                yield from _iterate_containers(f"{name}.{slot}", slot_type, element[str(slot)], outer + tuples.shape)
        return
    array = np.asarray(value)
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    pairs_first = np.moveaxis(array, -1, 0) if declared.kind.startswith("complex") and array.ndim else array
    yield name, outer + array.shape, pairs_first.ravel(order="F")


def make_native_arrays(types: Mapping[str, Type], values: Mapping[str, Any]) -> list[_native.Array]:
    """Those of the declared variables that have values. The engine names any that is missing."""
    arrays = []
    for name, declared in types.items():
        if name not in values:
            continue
        if is_real_or_integer(declared):
            array = np.asarray(values[name])
            arrays.append(_native.Array(name, array.shape, declared.kind == "int", array))
        else:
            arrays.extend(leaf.to_native() for leaf in split_leaves(name, declared, values[name]))
    return arrays


def _make_native_inputs(stage_input: Input, declared: Type, start: int) -> Iterator[_native.Input]:
    sources = np.arange(start, start + len(stage_input.positions))
    if is_real_or_integer(declared):
        [template] = make_native_arrays({stage_input.name: declared}, {stage_input.name: stage_input.template})
        yield _native.Input(template, sources, stage_input.positions)
        return
    for leaf in split_leaves(stage_input.name, declared, stage_input.template):
        is_in_leaf = np.isin(stage_input.positions, leaf.positions)
        yield _native.Input(
            leaf.to_native(), sources[is_in_leaf], np.searchsorted(leaf.positions, stage_input.positions[is_in_leaf])
        )


def format_title(stage: Stage) -> str:
    return (
        f"In {stage.name}" if stage.kind == "generate" or stage.name.startswith("the ") else f"In module {stage.name}"
    )


def make_io_mapping(stage: Stage, types: Mapping[str, Type]) -> _native.IoMapping:
    """`types` are those of the program's data block."""
    inputs: list[_native.Input] = []
    start = 0
    for stage_input in stage.inputs:
        inputs.extend(_make_native_inputs(stage_input, types[stage_input.name], start))
        start += len(stage_input.positions)
    return _native.IoMapping(
        format_title(stage), inputs, [_native.Output(output.name, output.positions) for output in stage.outputs]
    )


def bind_inputs(stage: Stage, inputs: NDArray[np.float64] | None) -> dict[str, Any]:
    """The stage's data with one upstream draw put into its plain inputs, or with their bare templates."""
    data = dict(stage.data)
    start = 0
    for stage_input in stage.inputs:
        data[stage_input.name] = stage_input.template
        if inputs is not None and np.asarray(stage_input.template).dtype.kind in "fi":
            filled = np.array(stage_input.template, dtype=float).flatten(order="F")
            filled[stage_input.positions] = inputs[start : start + len(stage_input.positions)]
            data[stage_input.name] = filled.reshape(np.shape(stage_input.template), order="F")
        start += len(stage_input.positions)
    return data
