"""The exact type of each expression, by the overload resolution that stanc performs.

A type is a string: `real`, `vector[]`, `int[][]`. It is UNKNOWN for tuples, complex values and what is computed from
them, and for functions that stan_signatures.txt lacks.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from cutstan.analysis.passes.type_inference import CORE_RANK, infer_indexed_kind
from cutstan.engines.form_table import Form, FormTable
from cutstan.syntax.ast import (
    Argument,
    Binary,
    Call,
    Collection,
    Conditional,
    Declaration,
    Expression,
    For,
    Function,
    Index,
    Literal,
    Name,
    Program,
    Range,
    Tilde,
    Type,
    Unary,
    UnsizedType,
)
from cutstan.syntax.traversal import get_defined_name, walk
from cutstan.syntax.types import unconstrained

SIGNATURES = FormTable(Path(__file__).with_name("stan_signatures.txt"))
UNKNOWN = "unknown"
SCALARS = ("int", "real")

# stanc does not list functions with a variable number of arguments. The first argument of each is a user's function.
_ODE_SOLVERS = [f"ode_{method}{suffix}" for method in ("rk45", "ckrk", "adams", "bdf") for suffix in ("", "_tol")]
HIGHER_ORDER_RESULTS = {
    **dict.fromkeys([*_ODE_SOLVERS, "ode_adjoint_tol_ctl", "dae", "dae_tol"], "vector[]"),
    **dict.fromkeys([f"integrate_ode_{method}" for method in ("rk45", "adams", "bdf")], "real[][]"),
    **dict.fromkeys(["solve_newton", "solve_newton_tol", "solve_powell", "solve_powell_tol"], "vector"),
    **dict.fromkeys(["algebra_solver", "algebra_solver_newton", "map_rect"], "vector"),
    "integrate_1d": "real",
}


def get_kind(value_type: str) -> str:
    """The type of an array's innermost elements."""
    return value_type.rstrip("[]")


def get_array_rank(value_type: str) -> int:
    return value_type.count("[")


def format_type(declared: Type | UnsizedType) -> str:
    if isinstance(declared, Type):
        kind, rank = unconstrained(declared).kind, len(declared.array_sizes)
    else:
        kind, rank = declared.kind, declared.array_rank
    return kind + "[]" * rank if kind in CORE_RANK or kind == "void" else UNKNOWN


def format_operator(operator: str) -> str:
    """An operator's name in a table."""
    return "operator " + {"||": "or"}.get(operator, operator)


def promote_type(value_type: str) -> str:
    return value_type.replace("int", "real")


def _count_promotions(actual: Sequence[str], alternatives: Sequence[Iterable[str]]) -> int | None:
    """None if the arguments do not fit."""
    if len(actual) != len(alternatives):
        return None
    promoted = [(given, options) for given, options in zip(actual, alternatives, strict=True) if given not in options]
    return len(promoted) if all(promote_type(given) in options for given, options in promoted) else None


@lru_cache(maxsize=4096)
def resolve_builtin(name: str, actual: tuple[str, ...]) -> tuple[Form, str]:
    """The signature that needs the fewest promotions, and its result type."""
    candidates = [
        (count, index, alternatives, result)
        for index, (alternatives, result) in enumerate(SIGNATURES.get_rows(get_defined_name(name)))
        if (count := _count_promotions(actual, alternatives)) is not None
    ]
    if not candidates:
        return Form(name, actual), UNKNOWN
    _, _, alternatives, result = min(candidates)
    pairs = zip(actual, alternatives, strict=True)
    return Form(name, tuple(given if given in options else promote_type(given) for given, options in pairs)), result


def get_indexed_type(base: str, is_single: Sequence[bool]) -> str:
    """`is_single` says of each index whether it is one integer, which removes its axis."""
    kind, rank = get_kind(base), get_array_rank(base)
    if kind not in CORE_RANK:
        return UNKNOWN
    kind = infer_indexed_kind(kind, rank + CORE_RANK[kind], is_single)
    return kind + "[]" * (rank - sum(is_single[:rank]))


class ExpressionTypes:
    """For a program in which no two variables share a name."""

    def __init__(self, program: Program) -> None:
        self.functions: dict[str, list[Function]] = {}
        for function in program.functions:
            if function.body is not None:
                self.functions.setdefault(function.name, []).append(function)
        self.variables: dict[str, str] = {}
        self._cache: dict[int, tuple[Expression, str]] = {}  # holding the node keeps its id from being reused
        for node in walk(program):
            if type(node) in (Declaration, Argument):
                self.variables[node.name] = format_type(node.type)
            elif type(node) is For:
                self.variables[node.variable] = self._get_loop_variable_type(node)

    def _get_loop_variable_type(self, loop: For) -> str:
        if isinstance(loop.over, Range):
            return "int"
        container = self.get_type(loop.over)
        return container[:-2] if get_array_rank(container) else UNKNOWN if container == UNKNOWN else "real"

    def get_type(self, expression: Expression) -> str:
        if id(expression) not in self._cache:
            self._cache[id(expression)] = expression, self._infer_type(expression)
        return self._cache[id(expression)][1]

    def get_types(self, expressions: Iterable[Expression]) -> tuple[str, ...]:
        return tuple(map(self.get_type, expressions))

    def find_function(self, call: Call) -> Function | None:
        """The user's function that `call` resolves to, if any."""
        overloads = self.functions.get(get_defined_name(call.name))
        if not overloads:
            return None
        actual = self.get_types(call.arguments)
        candidates = [
            (count, index)
            for index, function in enumerate(overloads)
            if (count := _count_promotions(actual, [[format_type(formal.type)] for formal in function.arguments]))
            is not None
        ]
        if not candidates:
            return None
        builtin, result = resolve_builtin(call.name, actual)
        is_builtin_closer = result != UNKNOWN and sum(map(str.__ne__, builtin.arguments, actual)) < min(candidates)[0]
        return None if is_builtin_closer else overloads[min(candidates)[1]]

    def make_density_call(self, tilde: Tilde) -> Call:
        """The unnormalized call that a distribution statement stands for."""
        name = tilde.distribution
        is_discrete = f"{name}_lpmf" in self.functions or SIGNATURES.get_rows(f"{name}_lpmf")
        return Call(f"{name}_lupmf" if is_discrete else f"{name}_lupdf", (tilde.variate, *tilde.arguments))

    def resolve_operator(self, node: Unary | Binary) -> tuple[Form, str]:
        operands = (node.operand,) if isinstance(node, Unary) else (node.left, node.right)
        return resolve_builtin(format_operator(node.operator), self.get_types(operands))

    def _infer_type(self, expression: Any) -> str:
        match expression:
            case Literal(text):
                return "int" if text.replace("_", "").isdigit() else UNKNOWN if text[-1] in 'i"' else "real"
            case Name(name):
                return self.variables.get(name, UNKNOWN)
            case Unary() | Binary():
                return self.resolve_operator(expression)[1]
            case Conditional(_, then, otherwise):
                return self._get_common_type((then, otherwise))
            case Call(name, arguments):
                if function := self.find_function(expression):
                    return format_type(function.returns)
                return HIGHER_ORDER_RESULTS.get(name) or resolve_builtin(name, self.get_types(arguments))[1]
            case Index(base, indices):
                is_single = [not isinstance(index, Range) and self.get_type(index) == "int" for index in indices]
                return get_indexed_type(self.get_type(base), is_single)
            case Collection("{", items) if (item_type := self._get_common_type(items)) != UNKNOWN:
                return item_type + "[]"
            case Collection("[", items):
                item_type = self._get_common_type(items) if items else "real"
                return "row_vector" if item_type in SCALARS else "matrix" if item_type == "row_vector" else UNKNOWN
        return UNKNOWN

    def _get_common_type(self, expressions: Iterable[Expression]) -> str:
        types = set(self.get_types(expressions))
        types = types if len(types) == 1 else set(map(promote_type, types))
        return types.pop() if len(types) == 1 else UNKNOWN
