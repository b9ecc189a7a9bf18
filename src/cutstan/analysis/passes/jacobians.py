"""Rewrites Jacobian adjustments as `target +=` inside `_lp` functions.

A sampler always counts the Jacobian, and Stan allows `jacobian +=` and `_jacobian` functions only in the transformed
parameters block. As ordinary terms they can be assigned to modules and moved to the model block.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any

from cutstan.analysis.passes.type_inference import Scope, is_scalar, make_sized_type
from cutstan.errors import CutstanError, Location
from cutstan.syntax.ast import (
    Argument,
    Call,
    CallStatement,
    Function,
    Increment,
    Name,
    Program,
    Statement,
    Type,
    UnsizedType,
)
from cutstan.syntax.parser import parse
from cutstan.syntax.printer import format_stan
from cutstan.syntax.traversal import find_used_functions, map_children, rewrite, walk

# The log Jacobian determinant of each built-in transform. {0} is one element of the unconstrained argument, and {1} and
# {2} are the matching elements of the others. An infinite bound is no bound.
_ELEMENT_JACOBIANS = {
    "lower_bound": "target += is_inf({1}) ? 0.0 : {0};",
    "upper_bound": "target += is_inf({1}) ? 0.0 : {0};",
    "lower_upper_bound": """target += is_inf({1}) ? (is_inf({2}) ? 0.0 : {0})
        : is_inf({2}) ? {0} : log({2} - {1}) + log_inv_logit({0}) + log1m_inv_logit({0});""",
    "offset_multiplier": "target += log({2});",
}
# The same, where {0} is one vector or matrix of the unconstrained argument, and {1} and {2} are the result's sizes.
_CONTAINER_JACOBIANS = {
    "ordered": "for (k in 2:rows({0})) target += {0}[k];",
    "positive_ordered": "target += {0};",
    "simplex": "target += sum(log(simplex_constrain({0}))) + 0.5 * log(rows({0}) + 1);",
    "stochastic_column": "target += sum(log(stochastic_column_constrain({0}))) + 0.5 * cols({0}) * log(rows({0}) + 1);",
    "stochastic_row": "target += sum(log(stochastic_row_constrain({0}))) + 0.5 * rows({0}) * log(cols({0}) + 1);",
    "sum_to_zero": "",
    "unit_vector": "target += -0.5 * dot_self({0});",
    "cholesky_factor_corr": """for (j in 2:{1}) for (k in 1:(j - 1))
        target += 0.5 * (j - k + 1) * log1m(square(tanh({0}[choose(j - 1, 2) + k])));""",
    "corr_matrix": """for (k in 1:({1} - 1)) for (j in (k + 1):{1})
        target += 0.5 * ({1} - k + 1) * log1m(square(tanh({0}[(k - 1) * {1} - choose(k + 1, 2) + j])));""",
    "cholesky_factor_cov": "for (k in 1:{2}) target += {0}[choose(k + 1, 2)];",
    "cov_matrix": "for (k in 1:{1}) target += log2() + ({1} - k + 2) * {0}[choose(k + 1, 2)];",
}
_JACOBIAN_SUFFIX = "_jacobian"


def lower_jacobians(program: Program, make_unique_name: Callable[[str], str]) -> Program:
    """Returns `program` without `jacobian +=` statements and calls of built-in `_jacobian` functions."""
    if not _adjusts_jacobian(program, Scope(program)):
        return program
    return _JacobianLowering(program, make_unique_name).lower_program()


def _is_builtin_jacobian(node: Any, scope: Scope) -> bool:
    if type(node) is not Call or not node.name.endswith(_JACOBIAN_SUFFIX) or node.name in scope.functions:
        return False
    return node.name.removesuffix(_JACOBIAN_SUFFIX) in _ELEMENT_JACOBIANS | _CONTAINER_JACOBIANS


def _adjusts_jacobian(tree: Any, scope: Scope) -> bool:
    return any(
        (type(node) is Increment and node.total == "jacobian") or _is_builtin_jacobian(node, scope)
        for node in walk(tree)
    )


class _JacobianLowering:
    def __init__(self, program: Program, make_unique_name: Callable[[str], str]) -> None:
        self.program, self.make_unique_name, self.scope = program, make_unique_name, Scope(program)
        self.helpers: list[Function] = []
        self.new_names = {
            function.name: self.make_unique_name(function.name + "_lp")
            for function in program.functions
            if _adjusts_jacobian((function, find_used_functions(function.body, program.functions)), self.scope)
        }

    def lower_program(self) -> Program:
        block = self._lower_node(self.program.transformed_parameters, self.scope, None, is_in_function=False)
        functions = []
        for function in self.program.functions:
            scope = copy(self.scope)
            scope.types = {argument.name: make_sized_type(argument.type) for argument in function.arguments}
            functions.append(self._lower_node(function, scope, None, is_in_function=True))
        return replace(self.program, functions=(*functions, *self.helpers), transformed_parameters=block)

    def _lower_node(self, node: Any, scope: Scope, location: Location | None, is_in_function: bool) -> Any:
        """Types are inferred on the original node, since `scope` knows the functions by their original names."""
        if isinstance(node, Statement):
            scope.declare([node])
            location = node.location
        lowered_node = map_children(node, lambda child: self._lower_node(child, scope, location, is_in_function))
        if _is_builtin_jacobian(node, scope):
            return replace(lowered_node, name=self._add_transform_helper(node, scope, location))
        if type(node) in (Call, Function) and node.name in self.new_names:
            return replace(lowered_node, name=self.new_names[node.name])
        if type(node) is not Increment:
            return lowered_node
        if is_in_function:
            return replace(lowered_node, total="target")
        value_type = scope.of(node.value) or Type("real")
        kind = "real" if value_type.kind == "int" else value_type.kind
        name = self.make_unique_name(f"add_jacobian_{len(self.helpers) + 1}_lp")
        increment_argument = Argument(UnsizedType(kind, len(value_type.array_sizes)), "amount")
        self.helpers.append(
            Function(UnsizedType("void"), name, (increment_argument,), (Increment(Name("amount"), location=location),))
        )
        return CallStatement(Call(name, (lowered_node.value,)), location=location)

    def _add_transform_helper(self, call: Call, scope: Scope, location: Location | None) -> str:
        """Defines an `_lp` function that is equivalent to `call` for its argument types, and returns its name."""
        argument_types = []
        for argument in call.arguments:
            if (argument_type := scope.of(argument)) is None:
                cause = f"The type of {format_stan(argument)}, an argument of {call.name}, cannot be inferred."
                raise CutstanError(cause, location, "Assign that expression to a variable first.")
            argument_types.append(argument_type)
        transform = call.name.removesuffix(_JACOBIAN_SUFFIX)
        name = self.make_unique_name(f"{transform}_{len(self.helpers) + 1}_lp")

        def annotate_node(node: Any) -> Any:
            if type(node) is Increment:
                return replace(node, location=location, is_transform_jacobian=True)
            return replace(node, location=location) if isinstance(node, Statement) else node

        self.helpers.append(rewrite(parse(_write_helper(name, transform, argument_types)).functions[0], annotate_node))
        return name


def _write_helper(name: str, transform: str, argument_types: list[Type]) -> str:
    is_elementwise, unconstrained_type = transform in _ELEMENT_JACOBIANS, argument_types[0]
    formal_names = ["raw", "first", "second"][: len(argument_types)]
    formal_types = [
        UnsizedType(
            "real" if is_elementwise and argument_type.kind == "int" else argument_type.kind,
            len(argument_type.array_sizes),
        )
        for argument_type in argument_types
    ]
    size_functions = ["size"] * len(unconstrained_type.array_sizes)
    if is_elementwise:
        size_functions += (
            ["rows", "cols"] if unconstrained_type.kind == "matrix" else ["size"] * len(unconstrained_type.sizes)
        )
    loops, indices, container = "", list[str](), "raw"
    for size_function in size_functions:
        if size_function != "cols" and indices:
            container = f"raw[{', '.join(indices)}]"
        indices.append(f"i{len(indices) + 1}")
        loops += f"for ({indices[-1]} in 1:{size_function}({container})) "
    operands = [
        formal_name if is_scalar(argument_type) or not indices else f"{formal_name}[{', '.join(indices)}]"
        for formal_name, argument_type in zip(formal_names, argument_types, strict=True)
    ]
    template = (_ELEMENT_JACOBIANS | _CONTAINER_JACOBIANS)[transform]
    adjustment = loops + template.format(*operands) if template else ""
    has_sizes = not is_elementwise and len(argument_types) > 1
    result_type = replace(formal_types[0], kind="matrix") if has_sizes else formal_types[0]
    signature = ", ".join(map(format_stan, map(Argument, formal_types, formal_names)))
    result = f"{transform}_constrain({', '.join(formal_names)})"
    return f"functions {{ {format_stan(result_type)} {name}({signature}) {{ {adjustment} return {result}; }} }}"
