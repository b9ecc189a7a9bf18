"""Writes out the terms of a truncated distribution, as Stan's reference manual gives them."""

from dataclasses import replace

from cutstan.engines.expression_types import SCALARS, ExpressionTypes, resolve_builtin
from cutstan.engines.rewrites import rewrite_statements
from cutstan.engines.unique_names import NameGenerator
from cutstan.syntax.ast import (
    Binary,
    Block,
    Call,
    Declaration,
    Expression,
    For,
    If,
    Increment,
    Index,
    Literal,
    Name,
    Program,
    Range,
    Statement,
    Tilde,
    Type,
    Unary,
)
from cutstan.syntax.traversal import walk

_ONE = Literal("1")


def expand_truncations(program: Program) -> Program:
    if not any(type(node) is Tilde and node.truncation for node in walk(program)):
        return program
    types, names = ExpressionTypes(program), NameGenerator(program)
    return rewrite_statements(program, lambda node: _expand(node, types, names) if type(node) is Tilde else node)


def _expand(tilde: Tilde, types: ExpressionTypes, names: NameGenerator) -> Statement:
    """A truncation that this cannot write out stays, and is then an unverified form."""
    if tilde.truncation is None:
        return tilde
    variate, low, high = tilde.variate, tilde.truncation.low, tilde.truncation.high
    density = types.make_density_call(tilde)
    is_scalar = [value_type in SCALARS for value_type in types.get_types(density.arguments)]
    is_vectorized = resolve_builtin(density.name, ("int",) * len(is_scalar))[1] == "real"
    if not all(is_scalar) and (types.find_function(density) or not is_vectorized):
        return tilde
    impossible = (Increment(Call("negative_infinity", ())),)
    checks = [
        If(Binary(operator, variate if is_scalar[0] else Call(extreme, (variate,)), bound), impossible)
        for operator, extreme, bound in (("<", "min", low), (">", "max", high))
        if bound is not None
    ]
    terms = _make_normalizing_terms(tilde, density.name.endswith("_lupmf"), is_scalar, types, names) if checks else []
    return Block((replace(tilde, truncation=None), *checks, *terms))


def _make_normalizing_terms(
    tilde: Tilde, is_discrete: bool, is_scalar: list[bool], types: ExpressionTypes, names: NameGenerator
) -> list[Statement]:
    """`is_scalar` has an entry for the variate, and then one for each argument."""
    assert tilde.truncation is not None
    low, high, arguments = tilde.truncation.low, tilde.truncation.high, list(tilde.arguments)
    below = Binary("-", low, _ONE) if low is not None and is_discrete else low

    def make_log_mass() -> Expression:
        """Of the interval. With one end open, it is summed over the elements of the arguments."""
        ends = [Call(f"{tilde.distribution}_lcdf", (end, *arguments)) for end in (high, below) if end is not None]
        if high is None:
            return replace(ends[0], name=f"{tilde.distribution}_lccdf")
        return ends[0] if below is None else Call("log_diff_exp", tuple(ends))

    container_indices = [index for index in range(len(arguments)) if not is_scalar[1 + index]]
    if not container_indices and not is_scalar[0]:
        return [Increment(Unary("-", Binary("*", Call("size", (tilde.variate,)), make_log_mass())))]
    if not container_indices or low is None or high is None:
        return [Increment(Unary("-", make_log_mass()))]

    # All containers have one length, which is cheapest to ask of a variable.
    containers = [arguments[index] for index in container_indices] + ([] if is_scalar[0] else [tilde.variate])
    length = Call("size", (next((node for node in containers if type(node) is Name), containers[0]),))
    counter, statements = Name(names.make_name("element")), list[Statement]()
    for index in container_indices:
        container = arguments[index]
        if type(container) is not Name and types.get_type(container) != "int[]":  # computed once, not per element
            temporary = Name(names.make_name("argument"))
            statements.append(Declaration(Type("vector", (length,)), temporary.name, Call("to_vector", (container,))))
            container = temporary
        arguments[index] = Index(container, (counter,))
    return [*statements, For(counter.name, Range(_ONE, length), (Increment(Unary("-", make_log_mass())),))]
