"""Small rewrites of a stage's program that leave its density unchanged."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

from cutstan.syntax.ast import (
    Binary,
    Body,
    Call,
    CallStatement,
    Declaration,
    Expression,
    Increment,
    Literal,
    Program,
    Statement,
    Type,
)
from cutstan.syntax.parser import parse
from cutstan.syntax.slicing import slice_statements
from cutstan.syntax.traversal import collect_names, find_used_functions, rewrite, walk
from cutstan.syntax.types import unconstrained


@lru_cache(maxsize=256)
def parse_cached(text: str, has_locations: bool = True) -> Program:
    """Our own helper functions have no locations, so that their errors name the user's call."""
    if has_locations:
        return parse(text)
    return rewrite(parse(text), lambda node: replace(node, location=None) if isinstance(node, Statement) else node)


def get_declared_types(body: Body) -> dict[str, Type]:
    """The variables of a block, without its local ones."""
    return {statement.name: statement.type for statement in body if isinstance(statement, Declaration)}


def is_real_or_integer(declared: Type) -> bool:
    """False for tuples and complex types."""
    return not declared.slots and not declared.kind.startswith("complex")


def join_operands(operator: str, operands: Iterable[Expression]) -> Expression:
    """The operands, of which there is at least one, with the operator between them."""
    return reduce(lambda left, right: Binary(operator, left, right), operands)


def make_error_statement(function: str, message: str) -> Statement:
    """`function` is reject or fatal_error. `message` is our own text, with no quotation mark."""
    return CallStatement(Call(function, (Literal(f'"{message}"'),)))


def rewrite_statements(program: Program, change: Callable[[Statement], Statement]) -> Program:
    """Applies `change` to every statement, inner ones first. New statements get the location of the replaced one."""

    def change_statement(node: Any) -> Any:
        if not isinstance(node, Statement) or (changed := change(node)) is node:
            return node

        def set_location(new: Any) -> Any:
            return replace(new, location=node.location) if isinstance(new, Statement) and not new.location else new

        return rewrite(changed, set_location) if node.location else changed

    return rewrite(program, change_statement)


def has_call(tree: Any, suffix: str) -> bool:
    """Whether the tree calls a function with this suffix. Stan lets only functions so named call one in turn."""
    return any(type(node) is Call and node.name.endswith(suffix) for node in walk(tree))


def writes_derived(program: Program, outputs: Iterable[str]) -> bool:
    return not get_declared_types(program.parameters).keys() >= set(outputs)


def remove_unread_blocks(program: Program, outputs: Collection[str]) -> Program:
    """Removes the generated quantities, and makes the transformed parameters local, if no output needs them."""
    if get_declared_types(program.generated_quantities).keys() & outputs:
        return program
    program = replace(program, generated_quantities=())
    block = program.transformed_parameters
    is_needed = (
        writes_derived(program, outputs)
        or any(declared != unconstrained(declared) for declared in get_declared_types(block).values())
        or any(type(node) is Increment for node in walk(block))
        or has_call(block, "_jacobian")
    )
    return program if is_needed else replace(program, transformed_parameters=(), model=block + program.model)


def remove_unused_functions(program: Program) -> Program:
    return replace(program, functions=find_used_functions(replace(program, functions=()), program.functions))


def prune_program(program: Program) -> Program:
    """The program without the functions and data that it does not read."""
    names = collect_names(replace(program, functions=(), data=()))
    data = tuple(node for node in slice_statements(program.data, names) if isinstance(node, Declaration))
    return remove_unused_functions(replace(program, data=data))
