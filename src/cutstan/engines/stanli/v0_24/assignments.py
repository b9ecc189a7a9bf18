"""Rewrites of assignments to containers."""

from dataclasses import replace
from typing import Any

from cutstan.engines.expression_types import SCALARS, UNKNOWN, ExpressionTypes, get_kind
from cutstan.engines.rewrites import rewrite_statements
from cutstan.engines.stanli.binding_times import get_children
from cutstan.engines.unique_names import NameGenerator
from cutstan.syntax.ast import (
    Assignment,
    Binary,
    Block,
    Call,
    Declaration,
    Expression,
    For,
    Index,
    Literal,
    Name,
    Program,
    Range,
    Statement,
    Type,
    While,
)
from cutstan.syntax.traversal import collect_assigned_names, collect_names, get_assigned_roots, map_children, walk

_ONE = Literal("1")


def _make_copy(value: Expression) -> Expression:
    """Negating twice is exact, and puts the result in new storage."""
    return Call("minus", (Call("minus", (value,)),))


def copy_overlapping_values(program: Program) -> Program:
    """Copies a value that reads the container that it is assigned to, as stanli may overwrite it while reading."""
    if not any(_reads_its_target(node) for node in walk(program)):
        return program
    types = ExpressionTypes(program)

    def copy_value(statement: Statement) -> Statement:
        if not isinstance(statement, Assignment) or types.get_type(statement.target) in (*SCALARS, UNKNOWN):
            return statement
        is_new_value = type(statement.target) is Name and type(statement.value) is Binary
        if is_new_value or not _reads_its_target(statement):
            return statement
        return replace(statement, value=_make_copy(statement.value))

    return rewrite_statements(program, copy_value)


def _reads_its_target(node: Any) -> bool:
    return type(node) is Assignment and not collect_names(node.value).isdisjoint(get_assigned_roots(node.target))


def expand_integer_row_assignments(program: Program) -> Program:
    """Assigns a row of a two-dimensional integer array element by element."""
    if not any(type(node) is Declaration and len(node.type.array_sizes) == 2 for node in walk(program)):
        return program
    types, names = ExpressionTypes(program), NameGenerator(program)

    def expand(statement: Statement) -> Statement:
        match statement:
            case Assignment(Index(Name() as array, (row,)), "=", value) if (
                types.get_type(array) == "int[][]" and not isinstance(row, Range) and types.get_type(row) == "int"
            ):
                index, values, column = (Name(names.make_name(prefix)) for prefix in ("row", "values", "column"))
                length = Call("size", (Index(array, (_ONE,)),))
                element = Assignment(Index(array, (index, column)), "=", Index(values, (column,)))
                return Block(
                    (
                        Declaration(Type("int"), index.name, row),
                        Declaration(Type("int", array_sizes=(length,)), values.name, value),
                        For(column.name, Range(_ONE, Call("size", (values,))), (element,)),
                    )
                )
        return statement

    return rewrite_statements(program, expand)


def copy_overwritten_containers(program: Program) -> Program:
    """Makes a real copy where a container is assigned to another, and an element of it is then assigned again.

    stanli drops the first of two stores to one element unless an operation reads the container between them, and does
    not count a copy as a read.
    """
    blocks = (program.functions, program.transformed_parameters, program.model, program.generated_quantities)
    if not any(type(node) is Assignment and type(node.target) is Index for node in walk(blocks)):
        return program
    types = ExpressionTypes(program)
    overwritten: set[str] = set()  # the containers with a store after the statement that is being rewritten

    def find_stores(tree: Any) -> set[str]:
        targets = (node.target for node in walk(tree) if type(node) is Assignment and type(node.target) is Index)
        return {
            name
            for target in targets
            for name in get_assigned_roots(target)
            if get_kind(types.variables[name]) != "int"
        }

    def copy_reads(node: Expression) -> Expression:
        """Arithmetic, and any built-in function with a scalar result, already reads its operands."""
        value_type = types.get_type(node) if not isinstance(node, Range) else "int"
        is_user_call = isinstance(node, Call) and types.find_function(node)
        if isinstance(node, Name | Index) and value_type not in SCALARS and overwritten & set(get_assigned_roots(node)):
            return _make_copy(node)
        if isinstance(node, Binary) or (value_type in SCALARS and not is_user_call):
            children = get_children(node)
            if not any(type(inner) is Call and types.find_function(inner) for inner in walk(children)):
                return node
        return map_children(node, copy_reads)

    def rewrite_backward(node: Any) -> Any:
        if type(node) is tuple:
            return tuple(reversed([rewrite_backward(child) for child in reversed(node)]))
        if isinstance(node, For | While):
            overwritten.update(
                find_stores(node) - {n for n in collect_assigned_names(node) if _is_declared_in(n, node)}
            )
        if isinstance(node, Declaration | Assignment) and node.value is not None:
            stores = find_stores(node)
            node = replace(node, value=copy_reads(node.value)) if overwritten else node
            overwritten.update(stores)
            return node
        fields = [field for field in ("otherwise", "body") if getattr(node, field, None)]
        return replace(node, **{field: rewrite_backward(getattr(node, field)) for field in fields}) if fields else node

    functions, parameters, model, quantities = rewrite_backward(blocks)
    return replace(
        program, functions=functions, transformed_parameters=parameters, model=model, generated_quantities=quantities
    )


def _is_declared_in(name: str, loop: Statement) -> bool:
    return any(type(node) is Declaration and node.name == name for node in walk(loop))
