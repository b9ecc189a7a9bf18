"""Inlines user-defined functions, so that their terms can be assigned to different modules."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cutstan.analysis.passes.simplify import NameGenerator
from cutstan.analysis.passes.type_inference import UNKNOWN_SIZE, Scope, is_scalar, make_sized_type
from cutstan.syntax.ast import (
    Block,
    Body,
    Call,
    Declaration,
    Expression,
    For,
    Function,
    If,
    Jump,
    Name,
    Statement,
    While,
)
from cutstan.syntax.traversal import find_used_functions, has_return, rewrite, walk

ReturnRewriter = Callable[[Expression, Statement], Body]


def has_effects(name: str) -> bool:
    return name.endswith("_lp")


def can_inline(function: Function | None, scope: Scope) -> bool:
    """Returns False if `function` is unresolved, is recursive, or returns from inside a loop."""
    if function is None:
        return False
    all_functions = [overload for overloads in scope.functions.values() for overload in overloads]
    return function not in find_used_functions(function.body, all_functions) and not any(
        isinstance(node, For | While) and has_return(node) for node in walk(function.body)
    )


def inline_call(
    call: Call, function: Function, rewrite_return: ReturnRewriter, scope: Scope, name_generator: NameGenerator
) -> Body:
    """Returns the body of `function` with unique local names and `rewrite_return(value, statement)` for each return."""
    bindings: dict[str, Expression] = {}
    prelude: list[Statement] = []
    for formal, actual in zip(function.arguments, call.arguments, strict=True):
        declared_type, actual_type = make_sized_type(formal.type), scope.of(actual)
        if actual_type and not is_scalar(actual_type) and UNKNOWN_SIZE not in list(walk(actual_type)):
            declared_type = replace(actual_type, kind=declared_type.kind)
        can_substitute = (
            not any(type(node) is Call for node in walk(actual))
            and actual_type
            and actual_type.kind == declared_type.kind
        )
        if can_substitute or formal.data_only or UNKNOWN_SIZE in list(walk(declared_type)):
            bindings[formal.name] = actual
        else:
            bindings[formal.name] = local_variable = Name(name_generator.make_unique(formal.name))
            prelude.append(Declaration(declared_type, local_variable.name, actual, location=function.location))
    declared_names = (
        node.name if type(node) is Declaration else node.variable
        for node in walk(function.body)
        if type(node) in (Declaration, For)
    )
    new_names = {name: name_generator.make_unique(name) for name in dict.fromkeys(declared_names)}
    bindings |= {old_name: Name(new_name) for old_name, new_name in new_names.items()}

    def rename_node(node: Any) -> Any:
        if type(node) is Name:
            return bindings.get(node.name, node)
        if type(node) is Declaration:
            return replace(node, name=new_names[node.name])
        return replace(node, variable=new_names[node.variable]) if type(node) is For else node

    return (*prelude, *_replace_returns(rewrite(function.body or (), rename_node), rewrite_return))


def _replace_returns(body: Body, rewrite_return: ReturnRewriter) -> Body:
    """Rewrites each return, and moves the statements after it into the branches that do not return."""
    for index, statement in enumerate(body):
        if not has_return(statement):
            continue
        remaining_statements = body[index + 1 :]
        match statement:
            case Jump(value=value):
                return body[:index] + (rewrite_return(value, statement) if value else ())
            case If():
                then_branch, else_branch = (
                    _replace_returns(branch + remaining_statements, rewrite_return)
                    for branch in (statement.body, statement.otherwise)
                )
                return (*body[:index], replace(statement, body=then_branch, otherwise=else_branch))
            case Block():
                return (
                    *body[:index],
                    replace(statement, body=_replace_returns(statement.body + remaining_statements, rewrite_return)),
                )
    return body
