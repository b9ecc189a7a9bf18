"""Checks that we add to a program on either engine, where Stan would crash the process or never return."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cutstan.analysis.tracing.statements import MAX_WHILE_ITERATIONS
from cutstan.engines.expression_types import ExpressionTypes
from cutstan.engines.rewrites import make_error_statement, parse_cached, rewrite_statements
from cutstan.engines.unique_names import NameGenerator
from cutstan.syntax.ast import (
    Assignment,
    Binary,
    Block,
    Call,
    Declaration,
    If,
    Literal,
    Name,
    Program,
    Statement,
    Type,
    While,
)
from cutstan.syntax.traversal import find_used_functions, rewrite

# The processor traps on both of these divisions. Stan Math's modulus rejects a divisor of zero.
_CHECKED_DIVISION = """functions {
  int cutstan_divide(int cutstan_a, int cutstan_b) {
    if (cutstan_b == 0) fatal_error("Integer division of ", cutstan_a, " by zero.");
    if (cutstan_b == -1) {
      if (cutstan_a < -2147483647) fatal_error("Integer division of ", cutstan_a, " by -1 overflows.");
    }
    return cutstan_a %/% cutstan_b;
  }
  int cutstan_modulus(int cutstan_c, int cutstan_d) {
    if (cutstan_d == 0) reject("Integer modulus of ", cutstan_c, " by zero.");
    return cutstan_c % (cutstan_d + 2 * (cutstan_d == -1));
  }
}"""
_CHECKED_FUNCTIONS = {"/": "cutstan_divide", "%/%": "cutstan_divide", "%": "cutstan_modulus"}


def guard_integer_division(program: Program, needs_guard: Callable[[Binary], bool] = lambda _: True) -> Program:
    """Replaces each integer division whose divisor is not a positive literal by a checked call."""
    types = ExpressionTypes(program)
    types.functions |= {function.name: [function] for function in parse_cached(_CHECKED_DIVISION).functions}

    def guard(node: Any) -> Any:
        if type(node) is Assignment and node.operator == "/=" and types.get_type(node.target) == "int":
            quotient = guard(Binary("/", node.target, node.value))
            return replace(node, operator="=", value=quotient) if type(quotient) is Call else node
        if type(node) is not Binary or node.operator not in _CHECKED_FUNCTIONS:
            return node
        is_safe = type(node.right) is Literal and node.right.text.strip("0")
        if is_safe or (node.operator == "/" and types.get_type(node) != "int") or not needs_guard(node):
            return node
        return Call(_CHECKED_FUNCTIONS[node.operator], (node.left, node.right))

    guarded = rewrite(program, guard)
    if guarded is program:
        return program
    helpers = find_used_functions(guarded, parse_cached(_CHECKED_DIVISION, has_locations=False).functions)
    return replace(guarded, functions=helpers + guarded.functions)


def limit_while_loops(program: Program) -> Program:
    """Ends the run once a while loop has made MAX_WHILE_ITERATIONS iterations."""
    names, limit = NameGenerator(program), Literal(str(MAX_WHILE_ITERATIONS))

    def limit_loop(loop: Statement) -> Statement:
        if type(loop) is not While:
            return loop
        counter = Name(names.make_name("iteration"))
        condition = Binary("&&", Binary("<=", counter, limit), loop.condition)
        error = make_error_statement(
            "fatal_error", f"This while loop has not ended after {int(limit.text):,} iterations."
        )
        return Block(
            (
                Declaration(Type("int"), counter.name, Literal("0")),
                While(condition, (Assignment(counter, "+=", Literal("1")), *loop.body)),
                If(Binary(">", counter, limit), (error,)),
            )
        )

    return rewrite_statements(program, limit_loop)
