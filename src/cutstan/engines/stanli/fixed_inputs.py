"""Rewrites a child so that stanli, which cannot change a model's data, need not construct it for every draw.

The inputs become fixed parameters, which the sampler never changes. The part of `transformed data` that depends on
them becomes the generated quantities of a second program, the prelude, which runs once per draw. Its results are fixed
likewise.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cutstan.engines.rewrites import get_declared_types, has_call, is_real_or_integer, prune_program
from cutstan.syntax.ast import Assignment, Block, Body, Call, Declaration, Name, Program, Statement, Type
from cutstan.syntax.slicing import slice_statements
from cutstan.syntax.traversal import collect_assigned_names, collect_names, rewrite
from cutstan.syntax.types import unconstrained


@dataclass(frozen=True)
class LiftedProgram:
    """A program whose first parameters are `fixed_parameters`."""

    program: Program
    fixed_parameters: tuple[Declaration, ...]


def lift_inputs(program: Program, inputs: Collection[str]) -> tuple[LiftedProgram, LiftedProgram | None] | None:
    """The density and its prelude, or None if a value that changes with the draw cannot be a parameter.

    stanc decides the rest: it rejects a size, or an argument marked `data`, that now depends on a parameter.
    """
    data = tuple(statement for statement in program.data if statement.name not in inputs)
    if collect_names(data) & set(inputs) or has_call(program.transformed_data, "_rng"):
        return None
    types = get_declared_types(program.data + program.transformed_data)
    program = _substitute_declared_sizes(program, types)
    fixed, varying = split_by_binding_time(program.transformed_data, inputs)
    changing = [*(name for name in types if name in inputs), *get_declared_types(varying)]

    def declare_fixed(tree: Any, names: list[str]) -> tuple[Declaration, ...]:
        read = collect_names(tree)
        return tuple(Declaration(unconstrained(types[name]), name) for name in names if name in read)

    rest = replace(program, functions=(), data=(), transformed_data=())
    fixed_parameters, prelude_parameters = (
        declare_fixed(rest, changing),
        declare_fixed(varying, changing[: len(inputs)]),
    )
    if any(
        statement.type.kind == "int" or not is_real_or_integer(statement.type)
        for statement in fixed_parameters + prelude_parameters
    ):
        return None

    for_prelude = slice_statements(fixed, collect_names((varying, prelude_parameters)))
    shared = set(map(id, for_prelude))
    others = {index for index, statement in enumerate(fixed) if id(statement) not in shared}
    for_density = slice_statements(fixed, collect_names((rest, fixed_parameters)), others)
    density = replace(
        program, data=data, transformed_data=for_density, parameters=fixed_parameters + program.parameters
    )
    if not varying:
        return LiftedProgram(prune_program(density), fixed_parameters), None
    results = _make_generated_quantities(varying, {statement.name for statement in fixed_parameters})
    prelude = Program(program.functions, data, for_prelude, prelude_parameters, generated_quantities=results)
    return LiftedProgram(prune_program(density), fixed_parameters), LiftedProgram(
        prune_program(prelude), prelude_parameters
    )


def _substitute_declared_sizes(program: Program, types: Mapping[str, Type]) -> Program:
    """Puts `N` for `rows(x)`, since to ask for an input's size is not to depend on its draw."""
    fixed = get_declared_types(program.data)

    def substitute_size(node: Any) -> Any:
        if type(node) is not Call or len(node.arguments) != 1 or type(node.arguments[0]) is not Name:
            return node
        if node.arguments[0].name not in types:
            return node
        shape = unconstrained(types[node.arguments[0].name])
        sizes = shape.array_sizes + shape.sizes
        axis = {
            "size": 0 if shape.array_sizes or len(sizes) == 1 else None,
            "num_elements": 0 if len(sizes) == 1 and is_real_or_integer(shape) else None,
            "rows": 0 if shape.kind in ("vector", "matrix") and not shape.array_sizes else None,
            "cols": -1 if shape.kind in ("row_vector", "matrix") and not shape.array_sizes else None,
        }.get(node.name)
        # A size that reads transformed data may have changed since the declaration.
        return node if axis is None or not collect_names(sizes[axis]) <= fixed.keys() else sizes[axis]

    return replace(rewrite(replace(program, functions=()), substitute_size), functions=program.functions)


def split_by_binding_time(body: Body, inputs: Collection[str]) -> tuple[Body, Body]:
    """The statements that can run before any draw is known, and the others."""
    variables = get_declared_types(body).keys()
    writes = [collect_assigned_names(statement) & variables for statement in body]
    uses = [collect_names(statement) | written for statement, written in zip(body, writes, strict=True)]
    last_write = {name: index for index, written in enumerate(writes) for name in written}
    changing, count = set(inputs), -1
    while count != len(changing):
        count = len(changing)
        for index, used_names in enumerate(uses):
            if used_names & changing:
                # Fixed statements will all run first, so what this one reads must have its last value by now.
                changing |= {name for name in used_names if last_write.get(name, -1) >= index}
    return (
        tuple(statement for statement, used_names in zip(body, uses, strict=True) if not used_names & changing),
        tuple(statement for statement, used_names in zip(body, uses, strict=True) if used_names & changing),
    )


def _make_generated_quantities(body: Body, results: Collection[str]) -> Body:
    """Keeps local, and so out of the row, each variable that is neither a result nor has a constraint to check."""
    written: list[Statement] = []
    steps: list[Statement] = []
    for statement in body:
        if isinstance(statement, Declaration) and (
            statement.name in results or statement.type != unconstrained(statement.type)
        ):
            written.append(replace(statement, value=None))
            steps.extend([] if statement.value is None else [Assignment(Name(statement.name), "=", statement.value)])
        else:
            steps.append(statement)
    if collect_names(written) & get_declared_types(body).keys():
        return body
    return (*written, Block(tuple(steps)))
