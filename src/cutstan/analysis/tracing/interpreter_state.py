"""The state of the abstract interpreter: variables, the call stack and assignment."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import numpy as np

from cutstan.analysis.passes.inline import has_effects
from cutstan.analysis.passes.type_inference import CORE_RANK, Scope, get_dimensions, make_sized_type
from cutstan.analysis.tracing import indexing
from cutstan.analysis.tracing.dataflow_graph import (
    CONSTANT,
    ELEMENT,
    EXECUTION,
    MAX_NODES,
    UNOBSERVED,
    DataflowGraph,
    make_graph_size_error,
)
from cutstan.analysis.tracing.densities import TAIL_PROBABILITY, USER_DEFINED, DensityRecorder
from cutstan.analysis.tracing.expressions import CompiledExpression, Environment, ExpressionTracer
from cutstan.analysis.tracing.values import (
    Array,
    EvaluationError,
    Opaque,
    ShapeError,
    Value,
    add_control_dependence,
    as_array,
    copy_untracked,
    havoc_value,
    join_values,
    make_opaque,
    merge_nodes,
    promote_value,
)
from cutstan.syntax import builtin_tables
from cutstan.syntax.ast import Body, Collection, Expression, Function, Index, Name, Projection, Type, UnsizedType
from cutstan.syntax.traversal import CDF_SUFFIXES, get_assigned_roots, walk
from cutstan.syntax.types import unconstrained

MAX_CALL_DEPTH = 40


class Frame:
    """The activation record of a block or function.

    `control` is the node on which execution of the current statement depends, and `iteration_node` is that of the
    innermost loop iteration. Writes to the `weakly_updated` variables may or may not execute.
    """

    __slots__ = ("control", "is_uncertain", "iteration_node", "return_values", "variables", "weakly_updated")

    def __init__(self, variables: Environment, control: int = CONSTANT) -> None:
        self.variables, self.control, self.iteration_node = variables, control, control
        self.weakly_updated: set[str] = set()
        self.is_uncertain = False
        self.return_values: list[Value] = []


CompiledStatement = Callable[[Frame], str | None]  # returns the keyword of the jump that it took, or None
CompiledStore = Callable[[Frame, Value], None]


def get_traced_kind(kind: str) -> str:
    """A complex value is traced as a real one of the same shape, whose numbers are unknown."""
    return "real" if kind == "complex" else kind.removeprefix("complex_")


def _matches_type(declared_type: UnsizedType, value: Value) -> bool:
    if type(value) in (list, Opaque):
        return type(value) is Opaque or declared_type.kind == "tuple"
    actual = as_array(value)
    kind = get_traced_kind(declared_type.kind)
    is_same_kind = actual.kind == kind or {actual.kind, kind} == {"int", "real"}
    return is_same_kind and len(actual.shape) == declared_type.array_rank + CORE_RANK[actual.kind]


def _get_promoted_kind(declared_type: Type | None) -> str:
    """Returns the kind to which a value is promoted on assignment to a variable of `declared_type`."""
    if declared_type is None:
        return "real"
    has_complex = any(type(node) is Type and node.kind.startswith("complex") for node in walk(declared_type))
    return "complex" if has_complex else "int" if declared_type.kind == "int" else "real"


class InterpreterState:
    """`get_checker` returns an interpreter of the same program that records no dependence."""

    def __init__(
        self,
        scope: Scope,
        dataflow: DataflowGraph,
        compile_body: Callable[[Body], CompiledStatement],
        get_checker: Callable[[], "InterpreterState"],
    ) -> None:
        self.scope, self.dataflow = scope, dataflow
        self.densities = DensityRecorder(dataflow)
        self.expressions = ExpressionTracer(self.densities, self)
        self.functions, self.compile_body, self.get_checker = scope.functions, compile_body, get_checker
        self.rejects_uncertain_mismatch = True
        self.compiled_bodies: dict[int, CompiledStatement] = {}
        self.call_stack: list[str] = []
        self.uncertain_depth = 0  # the number of enclosing parameter-dependent branches, over all frames
        self.effect_nodes: list[int] = []  # the terms added by `_lp` functions that were not inlined

    def is_fatal(self, error: EvaluationError) -> bool:
        """Returns whether to report `error`, rather than assume that the current statement never executes."""
        return not self.uncertain_depth or (isinstance(error, ShapeError) and self.rejects_uncertain_mismatch)

    def evaluate_uncertain(self, expression: CompiledExpression, variables: Environment) -> Value | None:
        self.uncertain_depth += 1
        try:
            return expression(variables)
        except EvaluationError as error:
            if self.is_fatal(error):
                raise
            return None
        finally:
            self.uncertain_depth -= 1

    def check_function(self, name: str, arguments: Sequence[Value]) -> Value:
        checker = self.get_checker()
        checker.uncertain_depth, checker.rejects_uncertain_mismatch = (
            self.uncertain_depth,
            self.rejects_uncertain_mismatch,
        )
        return checker.call_function(name, [copy_untracked(argument) for argument in arguments])

    def call_function(self, name: str, arguments: Sequence[Value]) -> Value:
        """Traces the overload that matches `arguments`. Ambiguous or unbounded calls have an opaque result."""
        overloads = [
            function
            for function in self.functions[name]
            if len(function.arguments) == len(arguments)
            and all(
                _matches_type(parameter.type, value)
                for parameter, value in zip(function.arguments, arguments, strict=True)
            )
        ]
        if (
            len(overloads) != 1
            or len(self.call_stack) > MAX_CALL_DEPTH
            or (self.uncertain_depth and name in self.call_stack)
        ):
            result = make_opaque(self.dataflow, *arguments)
            if has_effects(name):
                self.effect_nodes.append(result.node)
        else:
            result = self._execute_function(overloads[0], arguments)
        if builtin_tables.get_density_family(name):
            return None, self.densities.trace_user_density(
                result, arguments, TAIL_PROBABILITY if name.endswith(CDF_SUFFIXES) else USER_DEFINED
            )
        return result

    def _execute_function(self, function: Function, arguments: Sequence[Value]) -> Value:
        if id(function) not in self.compiled_bodies:
            outer_scope, self.scope = self.scope, copy(self.scope)
            self.scope.types = {argument.name: make_sized_type(argument.type) for argument in function.arguments}
            self.compiled_bodies[id(function)] = self.compile_body(function.body or ())
            self.scope = outer_scope
        frame = Frame(
            {
                parameter.name: promote_value(parameter.type.kind, value)
                for parameter, value in zip(function.arguments, arguments, strict=True)
            }
        )
        self.call_stack.append(function.name)
        saved_depth, self.expressions.is_in_function = self.uncertain_depth, True
        try:
            self.compiled_bodies[id(function)](frame)
        finally:
            self.call_stack.pop()
            self.uncertain_depth, self.expressions.is_in_function = saved_depth, bool(self.call_stack)
        result, *other_results = frame.return_values or [make_opaque(self.dataflow, *arguments)]
        for other_result in other_results:
            result = join_values(self.dataflow, result, other_result, CONSTANT)
        if type(result) is Opaque and function.returns in (UnsizedType("real"), UnsizedType("int")):
            return None, result.node
        return promote_value(function.returns.kind, result)

    def compile_allocation(self, declared_type: Type) -> Callable[[Frame], Value]:
        """Returns a closure that allocates an uninitialised variable of `declared_type`."""
        kind, dataflow = get_traced_kind(unconstrained(declared_type).kind), self.dataflow
        sizes = [self.expressions.compile_scalar(size) for size in get_dimensions(declared_type)]
        slots = [self.compile_allocation(slot) for slot in declared_type.slots]

        def allocate(frame: Frame) -> Value:
            if not sizes:
                return [slot(frame) for slot in slots] if slots else (None, CONSTANT)
            shape = []
            for size in sizes:
                number, node = size(frame.variables)
                shape.append(number)
                if node > UNOBSERVED and frame.control > UNOBSERVED:
                    dataflow.edges[EXECUTION].extend((frame.control, node))
            if None in shape or kind not in CORE_RANK:
                return Opaque(CONSTANT)
            if np.prod(shape, dtype=float) > MAX_NODES:
                raise make_graph_size_error()
            if min(shape) < 0:
                raise EvaluationError(f"a size is {min(shape)}")
            return Array(kind, np.full(shape, np.nan), np.zeros(shape, np.int64))

        return allocate

    def compile_store(self, target: Expression) -> CompiledStore:
        """Returns a closure that assigns to `target`."""
        dataflow = self.dataflow
        if isinstance(target, Collection):
            stores = [self.compile_store(item) for item in target.items]

            def store_slots(frame: Frame, value: Value) -> None:
                for slot, store in enumerate(stores):
                    store(frame, value[slot] if type(value) is list else value)

            return store_slots
        name = get_assigned_roots(target)[0]
        kind = _get_promoted_kind(self.scope.of(Name(name)))
        if isinstance(target, Name):

            def store_variable(frame: Frame, value: Value) -> None:
                frame.variables[name] = self._assign_value(
                    frame.variables[name], promote_value(kind, value), name not in frame.weakly_updated
                )

            return store_variable
        assert isinstance(target, Index | Projection)
        if isinstance(target, Index) and isinstance(target.base, Index):
            # Stan allows only single indices before the last brackets, so the two lists can be joined.
            return self.compile_store(Index(target.base.base, target.base.indices + target.indices))
        evaluate_base, store_base = self.expressions.compile(target.base), self.compile_store(target.base)
        indices: list[CompiledExpression] = [
            self.expressions.compile(index) for index in getattr(target, "indices", ())
        ]

        def store_component(frame: Frame, value: Value) -> None:
            container, is_certain = evaluate_base(frame.variables), name not in frame.weakly_updated
            index_values = [index(frame.variables) for index in indices]
            if kind.startswith("complex"):
                value = promote_value(kind, value)
            if type(container) is Array:
                indexing.write_indexed(dataflow, container, index_values, value, is_certain)
            elif type(container) is list and isinstance(target, Projection):
                container[target.slot - 1] = self._assign_value(container[target.slot - 1], value, is_certain)
            else:
                store_base(
                    frame,
                    make_opaque(
                        dataflow,
                        container,
                        indexing.read_indexed(dataflow, Opaque(merge_nodes(dataflow, value)), index_values),
                    ),
                )

        return store_component

    def _assign_value(self, old_value: Value, new_value: Value, is_certain: bool) -> Value:
        """Returns the value of a variable or tuple slot after `new_value` is assigned to all of it."""
        if type(old_value) is Array:
            indexing.write_indexed(self.dataflow, old_value, (), new_value, is_certain)
            return old_value
        if type(old_value) is list:
            return [
                self._assign_value(slot, new_value[slot_index] if type(new_value) is list else new_value, is_certain)
                for slot_index, slot in enumerate(old_value)
            ]
        if type(old_value) is Opaque:
            return (
                make_opaque(self.dataflow, new_value)
                if is_certain
                else make_opaque(self.dataflow, old_value, new_value)
            )
        if type(new_value) is not tuple:
            new_value = None, merge_nodes(self.dataflow, new_value)
        return new_value if is_certain else join_values(self.dataflow, old_value, new_value, CONSTANT)

    def havoc_variables(self, frame: Frame, names: Any) -> dict[str, int]:
        """Makes the variables `names` unknown, and returns for each a new node that depends on its old nodes."""
        havoc_nodes = {}
        for name in names:
            havoc_nodes[name] = node = self.dataflow.add_node()
            self.dataflow.edges[ELEMENT].extend((node, merge_nodes(self.dataflow, frame.variables[name])))
            frame.variables[name] = havoc_value(frame.variables[name], node)
        return havoc_nodes

    def add_scalar_control_dependence(self, frame: Frame, name: str, control: int) -> None:
        """Makes the scalar variable `name` depend on `control`, which decided not to assign it."""
        if type(value := frame.variables.get(name)) is tuple:
            frame.variables[name] = add_control_dependence(self.dataflow, value, control)
