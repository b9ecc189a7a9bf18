"""Calls our own Stan function where stanli's built-in one is wrong, missing or needlessly large."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from cutstan.engines.expression_types import ExpressionTypes, format_type, promote_type
from cutstan.engines.rewrites import parse_cached
from cutstan.engines.unique_names import make_names_unique
from cutstan.syntax.ast import Call, Function, Program
from cutstan.syntax.traversal import find_used_functions, rewrite, walk

_PREFIX = "cutstan_"


@cache
def _read_source() -> str:
    return Path(__file__).with_name("replacements.stan").read_text(encoding="utf-8")


def _get_replacements() -> tuple[Function, ...]:
    return parse_cached(_read_source(), has_locations=False).functions


def replace_builtins(program: Program) -> Program:
    """`cutstan_NAME` in replacements.stan stands in for the built-in function NAME with the same argument types."""
    called = {node.name for node in walk(program) if type(node) is Call}
    called = {name for name in called if f" {_PREFIX}{name}(" in _read_source()}
    if not called:
        return program
    types, used = ExpressionTypes(program), dict[str, Function]()
    signatures = {
        (function.name, *(format_type(formal.type) for formal in function.arguments)): (index, function)
        for index, function in enumerate(_get_replacements())
    }

    def replace_call(node: Any) -> Any:
        if type(node) is not Call or node.name not in called or types.find_function(node):
            return node
        key = (_PREFIX + node.name, *map(promote_type, types.get_types(node.arguments)))
        if key not in signatures:
            return node
        # Each overload gets its own name, which keeps its suffix.
        index, function = signatures[key]
        name = f"{_PREFIX}{index}_{node.name}"
        types.functions[name] = [used.setdefault(name, replace(function, name=name))]
        return replace(node, name=name)

    program = rewrite(program, replace_call)
    helpers = find_used_functions(tuple(function.body for function in used.values()), _get_replacements())
    return make_names_unique(replace(program, functions=(*helpers, *used.values(), *program.functions)))
