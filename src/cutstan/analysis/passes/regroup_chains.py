"""Bounds the depth of the syntax tree, and so of every generated program: stanli reads about 250 levels."""

from functools import reduce
from typing import Any

from cutstan.syntax.ast import Binary, Expression, Program, Unary
from cutstan.syntax.parser import check_depth
from cutstan.syntax.traversal import map_children

# Leaves room for the levels that code generation and the engines add.
MAX_REGROUPED_DEPTH = 200
# Regrouping a sum changes its rounding, so only chains of machine-generated length are regrouped.
MAX_CHAIN_LENGTH = 100
GROUP_LENGTH = 32
_ASSOCIATIVE_OPERATORS = (("+", "-"), ("&&",), ("||",))


def regroup_chains(program: Program) -> Program:
    """Parenthesises long sums and logical chains in groups, and rejects a program that is still too deep."""
    regrouped_program: Program = _regroup_node(program)
    check_depth(regrouped_program, MAX_REGROUPED_DEPTH, "operations, counting each branch as two", branch_depth=2)
    return regrouped_program


def _regroup_node(node: Any) -> Any:
    operators: tuple[str, ...] = next(
        (group for group in _ASSOCIATIVE_OPERATORS if type(node) is Binary and node.operator in group), ()
    )
    operands: list[tuple[str, Expression]] = []  # each with the operator before it
    first_operand = node
    while type(first_operand) is Binary and first_operand.operator in operators:
        operands.append((first_operand.operator, first_operand.right))
        first_operand = first_operand.left
    if len(operands) < MAX_CHAIN_LENGTH:
        return map_children(node, _regroup_node)
    operands = [
        (operator, _regroup_node(operand)) for operator, operand in [(operators[0], first_operand), *reversed(operands)]
    ]
    groups = [_build_chain(operands[start : start + GROUP_LENGTH]) for start in range(0, len(operands), GROUP_LENGTH)]
    return _build_chain([(operators[0], group) for group in groups])


def _build_chain(operands: list[tuple[str, Expression]]) -> Expression:
    (first_operator, first_operand), *other_operands = operands
    return reduce(
        lambda left, right: Binary(right[0], left, right[1]),
        other_operands,
        Unary("-", first_operand) if first_operator == "-" else first_operand,
    )
