"""Rewrites of loops and returns."""

from dataclasses import replace
from typing import Any

from cutstan.engines.expression_types import SCALARS, ExpressionTypes, format_type
from cutstan.engines.rewrites import has_call, rewrite_statements
from cutstan.engines.unique_names import NameGenerator
from cutstan.syntax.ast import (
    Assignment,
    Binary,
    Block,
    Body,
    Call,
    CallStatement,
    Declaration,
    For,
    Function,
    If,
    Increment,
    Index,
    Jump,
    Literal,
    Name,
    Program,
    Range,
    Statement,
    Tilde,
    Type,
    Unary,
    While,
)
from cutstan.syntax.traversal import (
    CDF_SUFFIXES,
    DENSITY_SUFFIXES,
    collect_assigned_names,
    collect_names,
    has_return,
    rewrite,
    walk,
)

_ZERO, _ONE = Literal("0"), Literal("1")


def count_container_loops(program: Program) -> Program:
    """Turns `for (x in container)` into a loop over indices. A loop that changes its container stays."""
    if not any(type(node) is For and type(node.over) is not Range for node in walk(program)):
        return program
    types, names = ExpressionTypes(program), NameGenerator(program)

    def count_loop(loop: Statement) -> Statement:
        if not isinstance(loop, For) or isinstance(container := loop.over, Range):
            return loop
        if (
            collect_names(container) & collect_assigned_names(loop.body)
            or has_call(container, "_rng")
            or has_call(container, "_lp")
        ):
            return loop
        # A matrix is traversed row by row, as in Stan.
        lengths = ("rows", "cols") if types.get_type(container) == "matrix" else ("size",)
        if len(lengths) > 1 and any(type(node) is Jump and node.keyword == "break" for node in walk(loop.body)):
            return loop
        counters = tuple(Name(names.make_name(loop.variable)) for _ in lengths)
        body = rewrite(loop.body, lambda node: Index(container, counters) if node == Name(loop.variable) else node)
        for counter, length in reversed(list(zip(counters, lengths, strict=True))):
            body = (For(counter.name, Range(_ONE, Call(length, (container,))), body),)
        return body[0]

    return rewrite_statements(program, count_loop)


def guard_invariant_densities(program: Program) -> Program:
    """Puts a condition that always holds on a density that a loop repeats, so that stanc leaves the loop as it is."""

    def guard_loop(loop: Any) -> Any:
        if type(loop) is not For:
            return loop
        always = Binary(">", Name(loop.variable), Literal("-2147483647"))

        def guard_statement(statement: Statement) -> Statement:
            if isinstance(statement, Block):
                return replace(statement, body=tuple(map(guard_statement, statement.body)))
            is_density = isinstance(statement, Tilde) or (
                isinstance(statement, Increment)
                and any(has_call(statement, suffix) for suffix in DENSITY_SUFFIXES + CDF_SUFFIXES)
            )
            may_add_density = isinstance(statement, CallStatement | Assignment | Increment) and has_call(
                statement, "_lp"
            )
            if may_add_density or (is_density and loop.variable not in collect_names(statement)):
                return If(always, (statement,), location=statement.location)
            return statement

        return replace(loop, body=tuple(map(guard_statement, loop.body)))

    return rewrite(program, guard_loop)


def merge_returns(program: Program) -> Program:
    """Gives one exit to each void function, and to each scalar function that returns from a loop."""
    if not program.functions:
        return program
    names = NameGenerator(program)
    return rewrite_statements(program, lambda node: _merge_returns(node, names) if type(node) is Function else node)


def _merge_returns(function: Function, names: NameGenerator) -> Function:
    body, result_type = function.body or (), format_type(function.returns)
    loops = [node for node in walk(body) if type(node) in (For, While)]
    if result_type not in (*SCALARS, "void") or not has_return(body if result_type == "void" else loops):
        return function
    flag, result = Name(names.make_name("has_returned")), Name(names.make_name("result"))
    body = (Declaration(Type("int"), flag.name, _ZERO), *_replace_returns(body, flag, result, is_in_loop=False))
    if result_type != "void":
        body = (Declaration(Type(result_type), result.name), *body, Jump("return", result))
    return replace(function, body=body)


def _replace_returns(body: Body, flag: Name, result: Name, is_in_loop: bool) -> Body:
    """Inside a loop a return sets `flag` and breaks, and so does each loop around it. Outside, the rest is skipped."""
    index = next((index for index, statement in enumerate(body) if has_return(statement)), None)
    if index is None:
        return body
    before, first = body[:index], body[index]
    loop_exit = (Jump("break"),) if is_in_loop else ()
    if isinstance(first, Jump):
        store = () if first.value is None else (Assignment(result, "=", first.value, location=first.location),)
        return (*before, *store, Assignment(flag, "=", _ONE), *loop_exit)
    assert isinstance(first, Block | If | For | While)
    is_loop = isinstance(first, For | While)
    first = replace(first, body=_replace_returns(first.body, flag, result, is_in_loop or is_loop))
    if isinstance(first, If):
        first = replace(first, otherwise=_replace_returns(first.otherwise, flag, result, is_in_loop))
    rest = _replace_returns(body[index + 1 :], flag, result, is_in_loop)
    if is_in_loop:
        return (*before, first, *([If(flag, loop_exit)] if is_loop else []), *rest)
    return (*before, first, *([If(Unary("!", flag), rest)] if rest else []))
