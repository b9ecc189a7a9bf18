"""Array slices: a step of an `each` module declares only the subrange of a long container that it indexes."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cutstan.analysis.tracing.dataflow_graph import CONSTANT, Nodes
from cutstan.analysis.tracing.trace import Trace, get_known_numbers
from cutstan.analysis.tracing.values import EvaluationError
from cutstan.codegen.auxiliary_data import AuxiliaryData
from cutstan.syntax.ast import Binary, Declaration, Expression, For, If, Index, Literal, Name, Range, Type
from cutstan.syntax.traversal import collect_names, get_assigned_roots, map_children, rewrite
from cutstan.syntax.types import unconstrained

ArraySlice = tuple[int, int]  # (offset, length) on the first axis


@dataclass(frozen=True)
class _IndexUse:
    """One index expression on the first axis of a container."""

    index: Expression
    loop_variable: str  # the loop variable that `index` reads, or ""
    values_name: str  # the auxiliary array that holds the values of that variable
    guard_flags: tuple[str, ...]


class ArraySlices:
    """Finds the containers in `tree` whose first index is computable from data, and slices them for each stage."""

    def __init__(self, trace: Trace, auxiliary_data: AuxiliaryData, tree: Any, sizes: Mapping[str, int]) -> None:
        """`sizes` maps each candidate variable to the size of its first axis."""
        self.trace, self.sizes = trace, dict(sizes)
        self.auxiliary_names = {declaration.name for declaration in auxiliary_data.declarations}
        self.uses: dict[str, set[_IndexUse]] = {}
        self._collect_uses(tree, {}, ())
        self.uses = {name: uses for name, uses in self.uses.items() if name in self.sizes}
        self.compiled_indices = {
            use.index: trace.expressions.compile(use.index) for uses in self.uses.values() for use in uses
        }
        self.slice_variables = {
            name: (
                auxiliary_data.add_integer(f"{name}_skip", f"how many entries of {name} are left out"),
                auxiliary_data.add_integer(f"n_{name}", ""),
            )
            for name in self.uses
        }
        self.environment = dict(trace.variables)

    def _collect_uses(self, node: Any, loop_arrays: dict[str, str], guard_flags: tuple[str, ...]) -> Any:
        """Records the index uses in `node`, and removes from `sizes` the variables that cannot be sliced.

        `loop_arrays` maps each enclosing loop variable to its auxiliary array. `guard_flags` are the enclosing guards.
        """
        match node:
            case Index(Name(name), (first_index, *_)) if name in self.sizes:
                for end in self._iterate_endpoints(first_index, name):
                    variables = collect_names(end) - self.trace.values.keys()
                    if len(variables) > 1 or not variables <= loop_arrays.keys() or self._is_multi_index(end):
                        self.sizes.pop(name, None)
                        break
                    variable = min(variables, default="")
                    self.uses.setdefault(name, set()).add(
                        _IndexUse(end, variable, loop_arrays.get(variable, ""), guard_flags)
                    )
                self._collect_uses(node.indices, loop_arrays, guard_flags)
                return node
            case Name(name) | Declaration(name=name) if getattr(node, "value", True):
                self.sizes.pop(name, None)
            case For(variable, Name(values)) if values in self.auxiliary_names:
                loop_arrays = loop_arrays | {variable: values}
            case For(body=body):
                for statement in body:  # a loop over a subrange of an index array declares its variable in the body
                    if (
                        isinstance(statement, Declaration)
                        and statement.value
                        and self.auxiliary_names.intersection(get_assigned_roots(statement.value))
                    ):
                        loop_arrays = loop_arrays | {statement.name: get_assigned_roots(statement.value)[0]}
            case If(Name(flag)) if flag in self.auxiliary_names:
                guard_flags = (*guard_flags, flag)
        return map_children(node, lambda child: self._collect_uses(child, loop_arrays, guard_flags))

    def _iterate_endpoints(self, index: Expression | Range, name: str) -> Iterator[Expression]:
        """Yields `index`, or both ends of a range. An open end yields an undefined name, which prevents slicing."""
        for end in (index.low, index.high) if isinstance(index, Range) else (index,):
            yield end or Name(name + " as a whole")

    def _is_multi_index(self, index: Expression) -> bool:
        """Whether `index` may be a multi-index, from which Stan cannot subtract an offset."""
        match index:
            case Name(name):
                return np.ndim(self.trace.values.get(name, 0)) > 0
            case Index(Name(name), indices):
                is_single = not any(
                    isinstance(axis_index, Range) or self._is_multi_index(axis_index) for axis_index in indices
                )
                return not is_single or np.ndim(self.trace.values.get(name, 0)) != len(indices)
        return not isinstance(index, Binary | Literal)

    def shift_indices(self, tree: Any) -> Any:
        """Subtracts the slice offset from each first index in `tree`, and resizes the sliced declarations."""

        def shift_node(node: Any) -> Any:
            match node:
                case Index(Name(name), (first_index, *other_indices)) if name in self.slice_variables:
                    offset = self.slice_variables[name][0]
                    if isinstance(first_index, Range):
                        return Index(
                            node.base, (map_children(first_index, lambda end: Binary("-", end, offset)), *other_indices)
                        )
                    return Index(node.base, (Binary("-", first_index, offset), *other_indices))
                case Declaration(declared_type, name) if name in self.slice_variables:
                    return replace(node, type=self.narrow_type(name, declared_type))
            return node

        return rewrite(tree, shift_node)

    def narrow_type(self, name: str, declared_type: Type) -> Type:
        """Returns `declared_type` with the slice length as its first size, if the variable `name` is sliced."""
        if name not in self.slice_variables:
            return declared_type
        declared_type, length = unconstrained(declared_type), self.slice_variables[name][1]
        if declared_type.array_sizes:
            return replace(declared_type, array_sizes=(length, *declared_type.array_sizes[1:]))
        return replace(declared_type, sizes=(length, *declared_type.sizes[1:]))

    def compute_slices(
        self, data: dict[str, Any], extra_indices: Mapping[str, Collection[int]]
    ) -> dict[str, ArraySlice]:
        """Returns each variable's slice, including its `extra_indices`, and adds offsets and lengths to `data`."""
        array_slices, indices_by_use = {}, dict[_IndexUse, list[int]]()
        for name, uses in self.uses.items():
            indices = list(extra_indices.get(name, ()))
            for use in uses:
                if use not in indices_by_use:
                    indices_by_use[use] = self._evaluate_index(use, data)
                indices += indices_by_use[use]
            low, high = max(min(indices, default=1), 1), min(max(indices, default=1), self.sizes[name])
            low = min(low, self.sizes[name])
            array_slices[name] = low - 1, max(high - low + 1, 1)
            data.update(
                zip((size_name.name for size_name in self.slice_variables[name]), array_slices[name], strict=True)
            )
        return array_slices

    def _evaluate_index(self, use: _IndexUse, data: Mapping[str, Any]) -> list[int]:
        """Returns the values of the index in a stage with `data`. An unknown value spans the whole axis."""
        if not all(data[flag] for flag in use.guard_flags):
            return []
        values = data[use.values_name].tolist() if use.loop_variable else [0]
        if use.index == Name(use.loop_variable):
            return values
        indices = []
        for value in values:
            self.environment[use.loop_variable] = value, CONSTANT
            try:
                index = get_known_numbers(self.compiled_indices[use.index](self.environment))
            except EvaluationError:  # the index is not evaluated in this iteration
                continue
            indices += [1, 2**31] if index is None else [int(index)]
        return indices


def to_slice_positions(array_slice: ArraySlice | None, row_count: int, positions: Nodes) -> Nodes:
    """Converts column-major `positions` in a variable with `row_count` rows to positions in `array_slice`."""
    if array_slice is None:
        return positions
    other_indices, first_index = np.divmod(positions, row_count)
    return first_index - array_slice[0] + array_slice[1] * other_indices  # type: ignore[no-any-return]
