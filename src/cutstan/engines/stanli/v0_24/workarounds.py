"""Rewrites a program into the forms that stanli 0.24 computes correctly. README.md lists the reason for each."""

from dataclasses import replace
from typing import Any

from cutstan.engines import _native
from cutstan.engines.expression_types import ExpressionTypes
from cutstan.engines.runtime_guards import guard_integer_division, limit_while_loops
from cutstan.engines.stanli.binding_times import BindingTimes
from cutstan.engines.stanli.v0_24.assignments import (
    copy_overlapping_values,
    copy_overwritten_containers,
    expand_integer_row_assignments,
)
from cutstan.engines.stanli.v0_24.control_flow import count_container_loops, guard_invariant_densities, merge_returns
from cutstan.engines.stanli.v0_24.replacements import replace_builtins
from cutstan.engines.stanli.v0_24.truncation import expand_truncations
from cutstan.engines.unique_names import make_names_unique
from cutstan.syntax.ast import Call, Literal, Program
from cutstan.syntax.traversal import rewrite, walk

_MARKERS = {"reject": _native.REJECT_MARKER, "fatal_error": _native.FATAL_MARKER}


def apply_workarounds(program: Program) -> Program:
    """The result has the same meaning, and no two of its variables share a name."""
    program = make_names_unique(program)
    for rewrite_program in (
        count_container_loops,
        expand_truncations,
        replace_builtins,
        merge_returns,
        limit_while_loops,
        expand_integer_row_assignments,
        copy_overlapping_values,
        copy_overwritten_containers,
        _guard_varying_divisions,
        guard_invariant_densities,
    ):
        program = rewrite_program(program)
    return rewrite(program, _mark_error)


def _guard_varying_divisions(program: Program) -> Program:
    """stanli checks the divisions that it evaluates at construction."""
    if not any(getattr(node, "operator", "")[:1] in ("/", "%") for node in walk(program)):
        return program
    return guard_integer_division(program, BindingTimes(program, ExpressionTypes(program)).is_varying)


def _mark_error(node: Any) -> Any:
    """Starts the text of each reject() and fatal_error() with a marker, since stanli reports all errors alike."""
    if type(node) is Call and node.name in _MARKERS:
        return replace(node, name="reject", arguments=(Literal(f'"{_MARKERS[node.name]}"'), *node.arguments))
    return node
