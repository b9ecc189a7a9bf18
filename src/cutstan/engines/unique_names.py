"""Renames local variables so that no two variables of a program share a name."""

from dataclasses import replace
from itertools import count
from typing import Any

from cutstan.syntax.ast import Argument, Block, Body, Declaration, For, Function, If, Name, Program, While
from cutstan.syntax.traversal import map_children, walk

_GLOBAL_BLOCKS = ("data", "transformed_data", "parameters", "transformed_parameters", "generated_quantities")


class NameGenerator:
    """Makes names that a program does not use."""

    def __init__(self, program: Program) -> None:
        nodes = list(walk(program))
        self._used = {node.name for node in nodes if type(node) in (Declaration, Argument, Function)}
        self._used |= {node.variable for node in nodes if type(node) is For}
        self._suffixes: dict[str, count[int]] = {}

    def make_name(self, prefix: str) -> str:
        suffixes = self._suffixes.setdefault(prefix, count(2))
        name = next(name for suffix in suffixes if (name := f"{prefix}_{suffix}") not in self._used)
        self._used.add(name)
        return name


def make_names_unique(program: Program) -> Program:
    """The variables of the blocks keep their names, and so does the first local variable of each name."""
    variables = [node for block in _GLOBAL_BLOCKS for node in getattr(program, block) if type(node) is Declaration]
    global_ids, declared = set(map(id, variables)), {variable.name for variable in variables}
    generator = NameGenerator(program)

    def declare(name: str, scope: dict[str, str]) -> str:
        if name in declared:
            scope[name] = generator.make_name(name)
        declared.add(name)
        return scope.get(name, name)

    def rename_body(body: Body, scope: dict[str, str]) -> Body:
        inner = dict(scope)
        return tuple(rename(statement, inner) for statement in body)

    def rename(node: Any, scope: dict[str, str]) -> Any:
        match node:
            case Name(name):
                return Name(scope[name]) if name in scope else node
            case Argument(name=name):
                return replace(node, name=declare(name, scope))
            case Declaration(name=name) if id(node) not in global_ids:
                name = declare(name, scope)
                return replace(map_children(node, lambda child: rename(child, scope)), name=name)
            case Function(arguments=arguments, body=body) if body is not None:
                inner: dict[str, str] = {}
                arguments = tuple(rename(argument, inner) for argument in arguments)
                return replace(node, arguments=arguments, body=rename_body(body, inner))
            case Function():
                return node
            case For(variable, over, body):
                inner = dict(scope)
                variable = declare(variable, inner)
                return replace(node, variable=variable, over=rename(over, scope), body=rename_body(body, inner))
            case If(condition, body, otherwise):
                body, otherwise = rename_body(body, scope), rename_body(otherwise, scope)
                return replace(node, condition=rename(condition, scope), body=body, otherwise=otherwise)
            case While(condition, body):
                return replace(node, condition=rename(condition, scope), body=rename_body(body, scope))
            case Block(body):
                return replace(node, body=rename_body(body, scope))
        return map_children(node, lambda child: rename(child, scope))

    blocks: dict[str, Any] = {name: rename_body(getattr(program, name), {}) for name in ("model", *_GLOBAL_BLOCKS)}
    return replace(program, **blocks, functions=rename_body(program.functions, {}))  # type: ignore[arg-type]
