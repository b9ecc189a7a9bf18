"""Finds the data variables that have a density, by static analysis of the program."""

from typing import Any

from cutstan.syntax import builtin_tables
from cutstan.syntax.ast import Assignment, Call, Declaration, Index, Name, Program, Tilde
from cutstan.syntax.traversal import (
    DENSITY_SUFFIXES,
    collect_assigned_names,
    collect_names,
    get_defined_name,
    map_children,
    walk,
)


def _collect_value_names(tree: Any) -> set[str]:
    """Returns the names that `tree` takes values from, excluding those used only as indices or sizes."""
    match tree:
        case Name(name):
            return {name}
        case Index(base):
            return _collect_value_names(base)
        case Call("segment" | "head" | "tail" | "block" | "row" | "col" | "sub_col" | "sub_row", (container, *_)):
            return _collect_value_names(container)
        case Call(name) if name in builtin_tables.SIZE_FUNCTIONS:
            return set()
    names: set[str] = set()
    map_children(tree, lambda child: names.update(_collect_value_names(child)) or child)  # type: ignore[func-returns-value]
    return names


def _collect_variate_names(tree: Any, program: Program, callers: tuple[str, ...] = ()) -> set[str]:
    """Returns the names that flow into a variate in `tree`. `callers` is the call stack, which stops recursion."""
    names: set[str] = set()
    for node in walk(tree):
        if type(node) is Tilde:
            names |= _collect_value_names(node.variate)
        elif type(node) is Call:
            names |= _collect_value_names(node.arguments[:1]) if node.name.endswith(DENSITY_SUFFIXES) else set()
            for function in program.functions:
                if function.name == get_defined_name(node.name) and function.name not in callers:
                    callee_variates = _collect_variate_names(function.body, program, (*callers, function.name))
                    argument_pairs = zip(function.arguments, node.arguments, strict=False)
                    names |= _collect_value_names(
                        tuple(actual for formal, actual in argument_pairs if formal.name in callee_variates)
                    )
    # Follow assignments backwards to a fixed point.
    previous_count = -1
    while previous_count != len(names):
        previous_count = len(names)
        for node in walk(tree):
            if type(node) in (Assignment, Declaration) and node.value and collect_assigned_names(node) & names:
                names |= _collect_value_names(node.value)
    return names


def find_modelled_data(program: Program) -> list[str]:
    """Returns the data variables that flow into a variate and are not sizes, in declaration order."""
    variate_names = _collect_variate_names(
        (program.transformed_data, program.transformed_parameters, program.model), program
    )
    size_names = collect_names(
        [node.type for node in walk(program) if type(node) is Declaration and not node.type.upper]
    )
    return [declaration.name for declaration in program.data if declaration.name in variate_names - size_names]
