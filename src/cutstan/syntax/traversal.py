"""Generic traversal and rewriting of the tree."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from operator import is_not
from typing import Any, TypeVar

from cutstan.syntax.ast import (
    Assignment,
    Call,
    Collection,
    Declaration,
    Expression,
    Function,
    Index,
    Jump,
    Literal,
    Name,
    Projection,
    Tilde,
)

Tree = TypeVar("Tree")
DENSITY_SUFFIXES = ("_lpdf", "_lpmf", "_lupdf", "_lupmf")
CDF_SUFFIXES = ("_lcdf", "_lccdf")


def _is_tree(value: object) -> bool:
    return type(value) is tuple or hasattr(value, "__dataclass_fields__")


def walk(tree: Any) -> Iterator[Any]:
    """Yields every node of `tree` (a node, or a tuple or list of nodes) in pre-order."""
    stack = [tuple(tree) if isinstance(tree, list) else tree]
    while stack:
        node = stack.pop()
        if (node_type := type(node)) is tuple:
            stack += node[::-1]
        elif node_type is Name or node_type is Literal:
            yield node
        elif node_type is not str and hasattr(node, "__dataclass_fields__"):
            yield node
            stack += filter(None, reversed(node.__dict__.values()))


def map_children(node: Tree, transform: Callable[[Any], Any]) -> Tree:
    """Applies `transform` to each child of `node`. Returns `node` itself if no child changed."""
    if type(node) is tuple:
        old_items: Any = node
        new_items: Any = tuple([transform(item) if _is_tree(item) else item for item in old_items])
        return new_items if any(map(is_not, new_items, old_items)) else node
    changed_fields = {}
    for name, old_value in node.__dict__.items():
        if old_value and type(old_value) is not str and _is_tree(old_value):
            new_value = map_children(old_value, transform) if type(old_value) is tuple else transform(old_value)
            if new_value is not old_value:
                changed_fields[name] = new_value
    return replace(node, **changed_fields) if changed_fields else node  # type: ignore[type-var]


def rewrite(tree: Tree, transform: Callable[[Any], Any]) -> Tree:
    """Applies `transform` to every node in post-order."""

    def visit(node: Any) -> Any:
        if (node_type := type(node)) is not Name and node_type is not Literal:
            node = map_children(node, visit)
        return node if node_type is tuple else transform(node)

    return visit(tree)  # type: ignore[no-any-return]


def collect_names(tree: Any) -> set[str]:
    """The variables that the tree reads or assigns, and the functions that it passes as arguments."""
    return {node.name for node in walk(tree) if type(node) is Name}


def collect_assigned_names(tree: Any) -> set[str]:
    """The variables that the tree declares or assigns."""
    names = set()
    for node in walk(tree):
        if type(node) is Declaration:
            names.add(node.name)
        elif type(node) is Assignment:
            names.update(get_assigned_roots(node.target))
    return names


def get_assigned_roots(target: Expression) -> list[str]:
    """The variables that an assignment to `target` changes."""
    while isinstance(target, Index | Projection):
        target = target.base
    if isinstance(target, Collection):
        return [name for item in target.items for name in get_assigned_roots(item)]
    return [target.name] if isinstance(target, Name) else []


def has_return(tree: Any) -> bool:
    return any(type(node) is Jump and node.keyword == "return" for node in walk(tree))


def get_defined_name(called_name: str) -> str:
    """The name under which a called function is defined: `_lupdf` is defined as `_lpdf`."""
    return called_name[:-4] + called_name[-3:] if called_name.endswith(("_lupdf", "_lupmf")) else called_name


def find_used_functions(tree: Any, functions: Iterable[Function]) -> tuple[Function, ...]:
    """Returns the `functions` that `tree` calls directly or transitively, in their original order."""
    functions = tuple(functions)
    used_names: set[str] = set()
    stack = [tree] if functions else []
    while stack:
        referenced_names = set()
        for node in walk(stack.pop()):
            if type(node) in (Call, Name):
                referenced_names.add(get_defined_name(node.name))
            elif type(node) is Tilde:
                suffixes = DENSITY_SUFFIXES + (CDF_SUFFIXES if node.truncation else ())
                referenced_names.update(node.distribution + suffix for suffix in suffixes)
        stack.extend(function for function in functions if function.name in referenced_names - used_names)
        used_names |= referenced_names
    return tuple(function for function in functions if function.name in used_names)
