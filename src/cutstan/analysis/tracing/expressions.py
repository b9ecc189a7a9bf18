"""Compiles expressions to closures that trace them, because a loop may evaluate one millions of times."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from cutstan.analysis.passes.type_inference import INT, Scope
from cutstan.analysis.tracing import builtins, indexing, linear_algebra
from cutstan.analysis.tracing.dataflow_graph import CONSTANT, UNOBSERVED, DataflowGraph
from cutstan.analysis.tracing.densities import BUILT_IN, TAIL_PROBABILITY, DensityRecorder
from cutstan.analysis.tracing.nan_data import propagate_nans
from cutstan.analysis.tracing.solvers import infer_higher_order_result, trace_solver
from cutstan.analysis.tracing.values import (
    Array,
    EvaluationError,
    Value,
    add_control_dependence,
    apply_elementwise,
    join_values,
    make_opaque,
    merge_nodes,
    multiply_elementwise,
    promote_value,
)
from cutstan.syntax import builtin_tables
from cutstan.syntax.ast import (
    Binary,
    Call,
    Collection,
    Conditional,
    Expression,
    Index,
    Literal,
    Name,
    Projection,
    Range,
    Unary,
)
from cutstan.syntax.traversal import CDF_SUFFIXES, get_defined_name, walk

Environment = dict[str, Value]
CompiledExpression = Callable[[Environment], Value]


def _divide(left: Any, right: Any) -> Any:
    if type(left) is int and type(right) is int:
        return None if right == 0 else abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)
    return left / right if right else float(np.float64(left) / right)


def _compute_remainder(left: int, right: int) -> int | None:
    return left - right * _divide(left, right) if right else None


def _compute_power(left: Any, right: Any) -> float:
    return float(np.float64(left) ** right)


_SCALAR_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    ".*": operator.mul,
    "/": _divide,
    "./": _divide,
    "%/%": _divide,
    "%": _compute_remainder,
    "^": _compute_power,
    ".^": _compute_power,
    "==": lambda left, right: int(left == right),
    "!=": lambda left, right: int(left != right),
    "<": lambda left, right: int(left < right),
    "<=": lambda left, right: int(left <= right),
    ">": lambda left, right: int(left > right),
    ">=": lambda left, right: int(left >= right),
}
_ELEMENTWISE_OPERATORS = {"+": np.add, "-": np.subtract, "^": np.power, ".^": np.power}


class CallContext(Protocol):
    """The interpreter operations that expressions use."""

    scope: Scope  # the variables that are in scope where the expression is compiled

    def call_function(self, name: str, arguments: Sequence[Value]) -> Value:
        """Traces a user-defined function."""

    def check_function(self, name: str, arguments: Sequence[Value]) -> Value:
        """Runs a user-defined function for its checks and the shape of its result, with no dependence."""

    def evaluate_uncertain(self, expression: CompiledExpression, variables: Environment) -> Value | None:
        """Evaluates an expression that may not execute. None means that it would raise an error if it did."""


class ExpressionTracer:
    def __init__(self, densities: DensityRecorder, context: CallContext) -> None:
        self.dataflow: DataflowGraph = densities.dataflow
        self.densities, self.context, self.user_functions = densities, context, context.scope.functions
        # Arguments that the current statement passes to functions that may validate every element, even unused ones.
        self.validated_argument_nodes: list[int] = []
        self.is_in_function = False

    def compile(self, expression: Expression | Range) -> CompiledExpression:
        dataflow = self.dataflow
        match expression:
            case Name(name):
                return operator.itemgetter(name)
            case Literal(text):
                value: Value = None, CONSTANT  # an imaginary number or a string
                if text[-1] not in 'i"':
                    value = (int(text) if text.replace("_", "").isdigit() else float(text), CONSTANT)
                return lambda _: value
            case Range(low, high):
                evaluate_low, evaluate_high = (
                    self.compile(bound) if bound else lambda _: None for bound in (low, high)
                )
                return lambda variables: slice(evaluate_low(variables), evaluate_high(variables))
            case Unary("'", operand):
                evaluate_operand = self.compile(operand)
                return lambda variables: linear_algebra.transpose(evaluate_operand(variables))
            case Unary("!", operand):
                return self.compile(Binary("==", operand, Literal("0")))
            case Unary(symbol, operand):
                return self.compile(Binary(symbol, Literal("0"), operand))
            case Binary("&&" | "||"):
                return self._compile_logical(expression)
            case Binary():
                return self._compile_binary(expression)
            case Conditional():
                return self._compile_conditional(expression)
            case Index():
                return self._compile_indexing(expression)
            case Projection(base, slot):
                evaluate_operand = self.compile(base)
                return lambda variables: (
                    slots[slot - 1] if type(slots := evaluate_operand(variables)) is list else slots
                )
            case Collection(bracket, items):
                compiled_items = [self.compile(item) for item in items]
                return lambda variables: builtins.trace_collection(
                    dataflow, bracket, [item(variables) for item in compiled_items]
                )
        assert isinstance(expression, Call)
        return self._compile_call(expression)

    def _compile_binary(self, expression: Binary) -> CompiledExpression:
        """Scalar operands are (number, node) pairs. A known zero factor removes the dependence on the other operand."""
        symbol, evaluate_left, evaluate_right = (
            expression.operator,
            self.compile(expression.left),
            self.compile(expression.right),
        )
        compute, join = _SCALAR_OPERATORS.get(symbol), self.dataflow.join
        is_product, is_quotient = symbol in ("*", ".*"), symbol in ("/", "./")
        infer_type, dataflow = self.context.scope.of, self.dataflow
        divides_integers = symbol in ("%", "%/%") or (
            is_quotient and infer_type(expression.right) == INT and infer_type(expression.left) == INT
        )
        propagates_nan = is_product or is_quotient or symbol in ("+", "-")

        def evaluate(variables: Environment) -> Value:
            left, right = evaluate_left(variables), evaluate_right(variables)
            if divides_integers and type(right) is tuple and right[0] == 0:
                raise EvaluationError("an integer is divided by zero")
            if type(left) is not tuple or type(right) is not tuple or compute is None:
                return self._trace_container_operation(symbol, left, right)
            if left[0] is not None and right[0] is not None:
                return compute(left[0], right[0]), join(left[1], right[1])
            if dataflow.has_nan_data and propagates_nan and (left[0] != left[0] or right[0] != right[0]):
                return propagate_nans(dataflow, (None, join(left[1], right[1])), (left, right))
            if left[0] == 0 and (is_product or is_quotient):
                return 0.0, left[1]
            return (0.0, right[1]) if is_product and right[0] == 0 else (None, join(left[1], right[1]))

        return evaluate

    def _trace_container_operation(self, symbol: str, left: Value, right: Value) -> Value:
        dataflow = self.dataflow
        if symbol == "*":
            return linear_algebra.trace_multiplication(dataflow, left, right)
        if symbol in (".*", "./") or (symbol == "/" and tuple in (type(left), type(right))):
            return propagate_nans(
                dataflow, multiply_elementwise(dataflow, left, right, is_division=symbol != ".*"), (left, right)
            )
        if symbol in _ELEMENTWISE_OPERATORS:
            result = apply_elementwise(dataflow, _ELEMENTWISE_OPERATORS[symbol], [left, right])
            if symbol == "-" and type(left) is tuple and type(right) is Array:
                result.kind = right.kind
            return propagate_nans(dataflow, result, (left, right)) if symbol in ("+", "-") else result
        if symbol == "\\":
            return builtins.trace_call(dataflow, "mdivide_left", [left, right])
        if symbol == "/" and type(left) is Array and type(right) is Array:
            return builtins.trace_call(dataflow, "mdivide_right", [left, right])
        return make_opaque(dataflow, left, right) if symbol == "/" else (None, merge_nodes(dataflow, [left, right]))

    def compile_scalar(self, expression: Expression) -> CompiledExpression:
        """Compiles `expression` to a closure that always returns a scalar (number, node) pair."""
        evaluate_operand = self.compile(expression)
        return lambda variables: (
            value if type(value := evaluate_operand(variables)) is tuple else (None, merge_nodes(self.dataflow, value))
        )

    def _compile_logical(self, expression: Binary) -> CompiledExpression:
        evaluate_left, evaluate_right, short_circuit_value = (
            self.compile_scalar(expression.left),
            self.compile_scalar(expression.right),
            expression.operator == "||",
        )

        def evaluate(variables: Environment) -> Value:
            left, left_node = evaluate_left(variables)
            if left is not None and bool(left) == short_circuit_value:
                return int(short_circuit_value), left_node
            right_result = (
                evaluate_right(variables)
                if left is not None
                else self.context.evaluate_uncertain(evaluate_right, variables)
            )
            right, right_node = right_result or (None, CONSTANT)
            is_known = right is not None and (left is not None or bool(right) == short_circuit_value)
            return (int(bool(right)) if is_known else None), self.dataflow.join(left_node, right_node)

        return evaluate

    def _compile_conditional(self, expression: Conditional) -> CompiledExpression:
        evaluate_condition = self.compile_scalar(expression.condition)
        evaluate_then, evaluate_else = self.compile(expression.then), self.compile(expression.otherwise)

        def evaluate(variables: Environment) -> Value:
            condition_value, control = evaluate_condition(variables)
            if condition_value is None:
                then_value = self.context.evaluate_uncertain(evaluate_then, variables)
                else_value = (
                    evaluate_else(variables)
                    if then_value is None
                    else self.context.evaluate_uncertain(evaluate_else, variables)
                )
                return join_values(
                    self.dataflow,
                    else_value if then_value is None else then_value,
                    then_value if else_value is None else else_value,
                    control,
                )
            return add_control_dependence(
                self.dataflow, (evaluate_then if condition_value else evaluate_else)(variables), control
            )

        if self._is_certainly_real(expression):  # Stan promotes an integer branch to the type of the other branch
            return lambda variables: promote_value("real", evaluate(variables))
        return evaluate

    def _is_certainly_real(self, expression: Conditional) -> bool:
        """Type inference assumes that `sum`, `max` and the like of an untyped argument are real, so exclude those."""
        infer_type = self.context.scope.of
        return any(
            (branch_type := infer_type(branch)) is not None
            and branch_type.kind == "real"
            and not any(
                type(node) is Call
                and node.name in builtin_tables.PRESERVES_INT
                and infer_type(node.arguments[0]) is None
                for node in walk(branch)
            )
            for branch in (expression.then, expression.otherwise)
        )

    def _compile_indexing(self, expression: Index) -> CompiledExpression:
        evaluate_base, indices, dataflow = (
            self.compile(expression.base),
            [self.compile(index) for index in expression.indices],
            self.dataflow,
        )

        def evaluate(variables: Environment) -> Value:
            container = evaluate_base(variables)
            index_values = [index(variables) for index in indices]
            if (location := indexing.locate_element(dataflow, container, index_values)) is None:
                return indexing.read_indexed(dataflow, container, index_values)
            number, node = container.get_element(location[0])
            return number, node if location[1] <= UNOBSERVED else dataflow.add_control_dependence(node, location[1])

        if len(indices) > 1 or type(expression.base) is not Name or type(expression.indices[0]) is not Name:
            return evaluate
        container_name, index_name = expression.base.name, expression.indices[0].name

        def evaluate_simple_index(variables: Environment) -> Value:
            """The fast path for `y[n]`, which dominates long loops."""
            container, index = variables[container_name], variables[index_name]
            if type(container) is Array and container.is_exact and type(index) is tuple and not index[1]:
                position, numbers = index[0], container.numbers
                if type(position) is int and numbers.ndim == 1 and 0 < position <= numbers.size:
                    number = numbers.item(position - 1)
                    return int(number) if container.kind == "int" else number, container.nodes.item(position - 1)
            return evaluate(variables)

        return evaluate_simple_index

    def compile_density_rows(self, name: str, arguments: Sequence[Expression]) -> Callable[[Environment], Any] | None:
        """Returns a closure that computes the node of each row, or None if `name` is not a built-in density."""
        family = builtin_tables.get_density_family(name)
        if not family or get_defined_name(name) in self.user_functions:
            return None
        compiled_arguments, trace_density = (
            [self.compile(argument) for argument in arguments],
            self.densities.trace_builtin_density,
        )
        role = TAIL_PROBABILITY if name.endswith(CDF_SUFFIXES) else BUILT_IN
        return lambda variables: trace_density(family, [argument(variables) for argument in compiled_arguments], role)

    def _compile_call(self, call: Call) -> CompiledExpression:
        name, dataflow = call.name, self.dataflow
        if trace_rows := self.compile_density_rows(name, call.arguments):
            return lambda variables: (
                None,
                nodes if type(nodes := trace_rows(variables)) is int else dataflow.merge(nodes),
            )
        if (symbol := builtin_tables.OPERATORS.get(name)) and name not in self.user_functions:
            operands = call.arguments
            return self.compile(Unary(symbol, operands[0]) if len(operands) == 1 else Binary(symbol, *operands))
        callback_names = [
            argument.name
            for argument in call.arguments
            if type(argument) is Name and get_defined_name(argument.name) in self.user_functions
        ]
        compiled_arguments = [self.compile(argument) for argument in call.arguments]

        def evaluate_arguments(variables: Environment) -> list[Value]:
            if callback_names:  # a function and a variable may share a name
                variables = dict.fromkeys(callback_names, (0, CONSTANT)) | variables
            values = [argument(variables) for argument in compiled_arguments]
            if validates_arguments and not self.is_in_function:
                self.validated_argument_nodes += (merge_nodes(dataflow, value) for value in values)
            return values

        validates_arguments = (
            callback_names
            or get_defined_name(name) in self.user_functions
            or name.startswith(("chol", "inverse", "mdivide"))
        )
        if get_defined_name(name) in self.user_functions:
            return lambda variables: self.context.call_function(get_defined_name(name), evaluate_arguments(variables))
        if callback_names and (name in builtin_tables.ODE_SOLVERS or name in builtin_tables.ALGEBRAIC_SOLVERS):
            return lambda variables: trace_solver(
                dataflow, name, evaluate_arguments(variables), partial(self.context.call_function, callback_names[0])
            )
        if callback_names and (name in builtin_tables.SOLVERS or name == "map_rect"):
            check_callback = partial(self.context.check_function, callback_names[0])
            return lambda variables: infer_higher_order_result(
                dataflow, name, evaluate_arguments(variables), check_callback
            )
        return lambda variables: builtins.trace_call(dataflow, name, evaluate_arguments(variables))
