"""Writes a normal regression on an upstream prediction as one linear predictor, which stanli can reduce.

With `h = X * phi` computed once per draw, `y ~ normal(a + b * h, sigma)` still costs a pass over the rows at every
gradient. As `normal(a + X * (b * phi), sigma)` it has sufficient statistics that serve every draw.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from cutstan.analysis.passes.type_inference import Scope, is_scalar
from cutstan.engines.rewrites import get_declared_types, has_call, join_operands
from cutstan.engines.stanli.fixed_inputs import split_by_binding_time
from cutstan.syntax import ast
from cutstan.syntax.ast import (
    Binary,
    Body,
    Call,
    Declaration,
    Expression,
    Increment,
    Index,
    Literal,
    Name,
    Program,
    Statement,
    Tilde,
    Unary,
)
from cutstan.syntax.traversal import collect_assigned_names, collect_names, find_used_functions, get_defined_name
from cutstan.syntax.types import unconstrained

_FAMILIES = ("normal", "lognormal")
_ONE = Literal("1.0")  # real, so that no division of a weight is an integer's
_MAX_TERMS = 32


class _NotLinearError(Exception):
    pass


class _Term(NamedTuple):
    """A scalar `weight`, alone or times the vector `data`; or a matrix of `data` times a vector of weights."""

    weight: Expression
    data: Expression | None = None
    is_matrix: bool = False

    def scale(self, scalar: Expression) -> "_Term":
        return self._replace(weight=Binary("*", scalar, self.weight))

    def scale_rows(self, vector: Expression) -> "_Term":
        if self.data is None:
            return self._replace(data=vector)
        if self.is_matrix:  # stanli's diag_pre_multiply would build the whole square matrix
            vector = Call("rep_matrix", (vector, Call("cols", (self.data,))))
        return self._replace(data=Binary(".*", vector, self.data))


def _build_expression(terms: list[_Term]) -> Expression:
    """Terms with the same data become one. stanli would see through a `+` to two equal columns, and lose digits."""
    groups: dict[Expression | None, list[_Term]] = {}
    for term in terms:
        groups.setdefault(term.data, []).append(term)
    parts = []
    for data, group in groups.items():
        weights = tuple(term.weight for term in group)
        if len(group) == 1 or group[0].is_matrix:
            weight = join_operands("+", weights)
        else:
            weight = Call("sum", (ast.Collection("[", weights),))
        parts.append(weight if data is None else Binary("*", data, weight))
    return join_operands("+", parts)


def expand_linear_predictors(program: Program, inputs: Collection[str]) -> Program | None:
    """The same density without the vectors that it computes from each draw. None unless they can all go."""
    varying = get_declared_types(split_by_binding_time(program.transformed_data, inputs)[1])
    predictions = {name for name, declared in varying.items() if unconstrained(declared).sizes}
    if not predictions:
        return None
    fixed = get_declared_types(program.data + program.transformed_data).keys() - varying.keys() - {*inputs}
    expander = _PredictorExpander(program, fixed, predictions)
    program = replace(program, model=tuple(map(expander.expand_statement, program.model)))
    for name in reversed(expander.definitions):
        if name in expander.expanded and name not in collect_names(replace(program, functions=())):
            program = replace(program, transformed_data=_remove_declaration(name, program.transformed_data))
            program = replace(program, model=_remove_declaration(name, program.model))
    return None if predictions & get_declared_types(program.transformed_data).keys() else program


def _remove_declaration(name: str, body: Body) -> Body:
    return tuple(statement for statement in body if not (type(statement) is Declaration and statement.name == name))


def _find_definitions(program: Program) -> dict[str, Expression]:
    """The vectors that equal the expression in their declaration for as long as they exist, in their order."""
    definitions, changed_later = {}, set[str]()
    for block in (program.model, program.transformed_parameters, program.transformed_data):
        for statement in reversed(block):
            if type(statement) is Declaration and statement.value and block is not program.transformed_parameters:
                is_vector = statement.type == unconstrained(statement.type) and statement.type.kind == "vector"
                if (
                    is_vector
                    and not statement.type.array_sizes
                    and not changed_later & {statement.name, *collect_names(statement.value)}
                ):
                    definitions[statement.name] = statement.value
            changed_later |= collect_assigned_names(statement)
    return dict(reversed(definitions.items()))


class _PredictorExpander:
    def __init__(self, program: Program, fixed: set[str], predictions: set[str]) -> None:
        self.predictions, self.functions = predictions, program.functions
        self.fixed, self.definitions, self.scope = fixed, _find_definitions(program), Scope(program)
        self.scope.declare(program.model)
        self.expanded: set[str] = set()

    def expand_statement(self, statement: Statement) -> Statement:
        try:
            match statement:
                case Tilde(variate, family, (mean, scale), None) if self.is_expandable(
                    family + "_lpdf", variate, scale
                ):
                    return replace(statement, arguments=(self.expand_mean(mean), scale))
                case Increment(Call(name, (variate, mean, scale))) if self.is_expandable(
                    get_defined_name(name), variate, scale
                ):
                    return replace(statement, value=Call(name, (variate, self.expand_mean(mean), scale)))
        except _NotLinearError:
            pass
        return statement

    def is_expandable(self, density: str, variate: Expression, scale: Expression) -> bool:
        is_builtin = density in (f"{family}_lpdf" for family in _FAMILIES) and density not in self.scope.functions
        return is_builtin and collect_names(variate) <= self.fixed and is_scalar(self.scope.of(scale))

    def expand_mean(self, mean: Expression) -> Expression:
        # A user's function may print or add to the target, or be a solver's, and must run as often as it did.
        if self.calls_user_function(mean):
            raise _NotLinearError
        return _build_expression(self.expand_terms(mean))

    def calls_user_function(self, expression: Expression) -> bool:
        return bool(find_used_functions(expression, self.functions)) or has_call(expression, "target")

    def is_cheap(self, weight: Expression) -> bool:
        """Whether it may be computed at every gradient: the inputs are few, but the data are not."""
        return all(self.get_kind(Name(name)) == "scalar" for name in collect_names(weight) & self.fixed)

    def get_kind(self, expression: Expression) -> str:
        inferred = self.scope.of(expression)
        return "scalar" if is_scalar(inferred) else inferred.kind if inferred and not inferred.array_sizes else ""

    def is_data(self, expression: Expression, kind: str) -> bool:
        return collect_names(expression) <= self.fixed and self.get_kind(expression) == kind

    def expand_terms(self, expression: Expression) -> list[_Term]:
        if self.get_kind(expression) == "scalar":
            return [_Term(_ONE).scale(expression)]
        if self.is_data(expression, "vector"):
            return [_Term(_ONE, expression)]
        match expression:
            case Name(name) if name in self.definitions and not self.calls_user_function(self.definitions[name]):
                terms = self.expand_terms(self.definitions[name])
                if name not in self.predictions or all(self.is_cheap(term.weight) for term in terms):
                    self.expanded.add(name)
                    return terms
            case Index(Name(), (indices,)) if (
                self.get_kind(expression) == "vector" and collect_names(indices) <= self.fixed
            ):
                return [_Term(_ONE, expression)]  # the effects of groups
            case Unary("-", operand):
                return self.expand_scaled(operand, Unary("-", _ONE))
            case Binary("+" | "-" as sign, left, right):
                terms = self.expand_terms(left) + self.expand_terms(right if sign == "+" else Unary("-", right))
                if len(terms) <= _MAX_TERMS:
                    return terms
            case Binary("*", left, right) if self.is_data(left, "matrix") and self.get_kind(right) == "vector":
                return [_Term(right, left, is_matrix=True)]
            case Binary("/", left, right) if self.get_kind(right) == "scalar":
                return self.expand_scaled(left, Binary("/", _ONE, right))
            case Binary("*" | ".*", left, right) if "scalar" in (self.get_kind(left), self.get_kind(right)):
                return (
                    self.expand_scaled(right, left)
                    if self.get_kind(left) == "scalar"
                    else self.expand_scaled(left, right)
                )
            case Binary(".*", left, right):
                first, second = self.expand_terms(left), self.expand_terms(right)
                for (factor, *rest), others in (first, second), (second, first):
                    if not rest and factor.data and not factor.is_matrix:
                        return [term.scale(factor.weight).scale_rows(factor.data) for term in others]
        raise _NotLinearError

    def expand_scaled(self, expression: Expression, scalar: Expression) -> list[_Term]:
        return [term.scale(scalar) for term in self.expand_terms(expression)]
