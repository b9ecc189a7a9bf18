"""Reconstructs a partly sampled parameter from its free elements and the elements given by upstream modules."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cutstan.analysis.passes.type_inference import INT, ONE, Scope, is_scalar, make_sum
from cutstan.analysis.tracing.trace import VariableNodes
from cutstan.codegen.auxiliary_data import AuxiliaryData
from cutstan.codegen.conditional_transforms import (
    compute_row_order,
    count_unconstrained_values,
    get_conditional_transform,
)
from cutstan.codegen.density import build_indexed
from cutstan.codegen.slice_template import find_free_items, get_variable_nodes
from cutstan.codegen.slicing import ProgramSlice
from cutstan.errors import CutstanError
from cutstan.syntax.ast import (
    Assignment,
    Binary,
    Call,
    Declaration,
    Expression,
    For,
    Function,
    Index,
    Literal,
    Name,
    Range,
    Statement,
    Type,
)


@dataclass
class Reconstruction:
    """The declarations of the free elements, the statements that copy them into the variable, and helper functions."""

    parameters: list[Declaration] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)


def _build_element_reference(
    parameter: VariableNodes, index_array: Expression, rank: int, offset: Expression | None, entry_index: Name
) -> Expression:
    """Returns the element or item of `parameter` at row `entry_index` of `index_array`, less the slice `offset`."""
    indices: list[Expression] = [Index(index_array, (entry_index, Literal(str(axis + 1)))) for axis in range(rank)]
    indices = [Index(index_array, (entry_index,))] if rank == 1 else indices
    if offset:
        indices[0] = Binary("-", indices[0], offset)
    return Index(Name(parameter.name), tuple(indices)) if rank else Name(parameter.name)


def _add_index_array(
    auxiliary_data: AuxiliaryData, name_hint: str, shape: tuple[int, ...], get_positions: Any
) -> tuple[Name, Name]:
    """Declares an array of the 1-based indices in `shape` of `get_positions(slice)`. Returns it and its length."""

    def compute_indices(program_slice: ProgramSlice) -> Any:
        positions = get_positions(program_slice)
        return positions + 1 if len(shape) < 2 else np.transpose(np.unravel_index(positions, shape, order="F")) + 1

    return auxiliary_data.add_array(
        name_hint, "the places of those sampled here", compute_indices, *([len(shape)] if len(shape) > 1 else [])
    )


def reconstruct_by_element(
    parameter: VariableNodes,
    declared_type: Type,
    auxiliary_data: AuxiliaryData,
    scope: Scope,
    offset: Expression | None,
) -> Reconstruction:
    """Samples the free elements as one vector or array, with the bounds of the corresponding elements."""
    rank, name = len(parameter.shape), parameter.name
    index_array, free_count = _add_index_array(
        auxiliary_data,
        f"{name}_at",
        parameter.shape,
        lambda program_slice: get_variable_nodes(parameter, program_slice.free_nodes) - parameter.first_node,
    )
    scope.types[index_array.name] = replace(INT, array_sizes=(free_count,))
    bounds = {}
    for bound_name in ("lower", "upper", "offset", "multiplier"):
        if (bound := getattr(declared_type, bound_name)) and not is_scalar(scope.of(bound)):
            if rank > 1 or scope.of(bound) is None:
                message = (
                    f"The elements of {name} go to different modules, so its {bound_name} must be a number or a vector."
                )
                raise CutstanError(
                    message, parameter.declaration.location, "Declare a parameter for each module's part."
                )
            bound = build_indexed(bound, index_array, scope)
        bounds[bound_name] = bound
    free_name = Name(auxiliary_data.names.make_unique(f"{name}_free"))
    free_type = (
        Type("real", (), (free_count,)) if rank == 1 and declared_type.array_sizes else Type("vector", (free_count,))
    )
    free_type = replace(free_type, kind="row_vector") if rank == 1 and declared_type.kind == "row_vector" else free_type
    statement: Statement = Assignment(Index(Name(name), (index_array,)), "=", free_name)
    if rank > 1 or offset:
        entry_index = Name(auxiliary_data.names.make_unique("i"))
        reference = _build_element_reference(parameter, index_array, rank, offset, entry_index)
        statement = For(
            entry_index.name, Range(ONE, free_count), (Assignment(reference, "=", Index(free_name, (entry_index,))),)
        )
    return Reconstruction(
        [replace(parameter.declaration, type=replace(free_type, **bounds), name=free_name.name)], [statement]
    )


def reconstruct_by_item(
    parameter: VariableNodes, auxiliary_data: AuxiliaryData, offset: Expression | None, has_partial_items: bool
) -> Reconstruction:
    """Reconstructs a constrained vector or matrix (an item), or an array of them.

    Entirely free items keep their declared type. With `has_partial_items`, some items have both given and free
    elements, and use a conditional transform.
    """
    declared_type, name, reconstruction = parameter.declaration.type, parameter.name, Reconstruction()
    rank, entry_index = len(declared_type.array_sizes), Name(auxiliary_data.names.make_unique("i"))

    def select_items(program_slice: ProgramSlice, is_entirely_free: bool) -> tuple[Any, Any]:
        """Returns the positions and free-element flags of the entirely free items, or of the partly free ones."""
        positions, is_free = find_free_items(parameter, program_slice.free_nodes)
        is_selected = is_free.all(axis=1) == is_entirely_free
        # For a matrix, each diagonal element represents its row.
        stride = parameter.shape[-1] + 1 if len(parameter.shape) - rank == 2 else 1
        return positions[is_selected], is_free[is_selected, ::stride]

    if rank:
        index_array, free_count = _add_index_array(
            auxiliary_data,
            f"{name}_at",
            parameter.shape[:rank],
            lambda program_slice: select_items(program_slice, True)[0],
        )
        free_name = auxiliary_data.names.make_unique(f"{name}_free")
        reconstruction.parameters.append(
            replace(parameter.declaration, type=replace(declared_type, array_sizes=(free_count,)), name=free_name)
        )
        assignment = Assignment(
            _build_element_reference(parameter, index_array, rank, offset, entry_index),
            "=",
            Index(Name(free_name), (entry_index,)),
        )
        reconstruction.statements.append(For(entry_index.name, Range(ONE, free_count), (assignment,)))
    if has_partial_items:
        transform, flags = get_conditional_transform(declared_type.kind)

        def compute_starts(program_slice: ProgramSlice) -> Any:
            counts = count_unconstrained_values(declared_type.kind, select_items(program_slice, False)[1])
            return np.cumsum(np.concatenate([[1], counts]))

        index_array, free_count = _add_index_array(
            auxiliary_data,
            f"{name}_part_at",
            parameter.shape[:rank],
            lambda program_slice: select_items(program_slice, False)[0],
        )
        is_free = auxiliary_data.add_array(
            f"{name}_is_free",
            "which elements",
            lambda program_slice: select_items(program_slice, False)[1],
            parameter.shape[-1],
        )[0]
        starts = auxiliary_data.add_array(f"{name}_start", "where each one's raw values start", compute_starts)[0]
        unconstrained_count = auxiliary_data.add_integer(
            f"n_{name}_raw", "", lambda program_slice: compute_starts(program_slice)[-1] - 1
        )
        unconstrained_name = Name(auxiliary_data.names.make_unique(f"{name}_raw"))
        function = replace(transform, name=auxiliary_data.names.make_unique(f"complete_{name}") + "_lp")
        index_range = Range(
            Index(starts, (entry_index,)), make_sum(Index(starts, (make_sum(entry_index, ONE),)), Literal("0"), -1)
        )
        reference = _build_element_reference(parameter, index_array, rank, offset, entry_index)
        arguments: tuple[Expression, ...] = (
            reference,
            Index(is_free, (entry_index,)),
            Index(unconstrained_name, (index_range,)),
            *flags,
        )
        if len(parameter.shape) - rank == 2:
            row_order_names = auxiliary_data.add_array(
                f"{name}_order",
                "given rows first",
                lambda program_slice: compute_row_order(declared_type.kind, select_items(program_slice, False)[1]),
                parameter.shape[-1],
            )
            arguments += (Index(row_order_names[0], (entry_index,)),)
        reconstruction.parameters.append(
            replace(parameter.declaration, type=Type("vector", (unconstrained_count,)), name=unconstrained_name.name)
        )
        assignment = Assignment(reference, "=", Call(function.name, arguments), location=parameter.declaration.location)
        reconstruction.statements.append(For(entry_index.name, Range(ONE, free_count), (assignment,)))
        reconstruction.functions.append(function)
    return reconstruction
