"""Compiles statements to closures that trace them.

A branch whose condition is known from the data is followed. Both branches of a parameter-dependent condition are
traced. A loop with a parameter-dependent trip count is traced once, with back edges from the variables that it assigns
to their final values.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from typing import Any

from cutstan.analysis.passes.inline import has_effects
from cutstan.analysis.passes.split_terms import AccumulatorAdd, Term
from cutstan.analysis.passes.type_inference import Scope
from cutstan.analysis.tracing import indexing
from cutstan.analysis.tracing.dataflow_graph import (
    CONSTANT,
    CONTROL,
    ELEMENT,
    EXECUTION,
    MAX_NODES,
    UNOBSERVED,
    DataflowGraph,
    UntrackedGraph,
    make_graph_size_error,
)
from cutstan.analysis.tracing.interpreter_state import CompiledStatement, Frame, InterpreterState
from cutstan.analysis.tracing.sites import Site
from cutstan.analysis.tracing.target_rows import TargetRowTracer
from cutstan.analysis.tracing.values import (
    Array,
    EvaluationError,
    Opaque,
    Value,
    add_control_dependence,
    copy_untracked,
    join_values,
    merge_nodes,
)
from cutstan.errors import CutstanError
from cutstan.syntax.ast import (
    Assignment,
    Binary,
    Block,
    Body,
    Call,
    CallStatement,
    Declaration,
    For,
    If,
    Increment,
    Index,
    Jump,
    Name,
    Range,
    Statement,
    Tilde,
    While,
)
from cutstan.syntax.slicing import BlockSlicer
from cutstan.syntax.traversal import collect_assigned_names, collect_names, get_assigned_roots, walk

# The second argument is the statement's instance node or, if the statement has no Site, its control node.
InstanceTracer = Callable[[Frame, int], str | None]
MAX_WHILE_ITERATIONS = 1_000_000
# At this iteration, termination is checked by running only the loop's control slice, which is much faster.
_LOOKAHEAD_ITERATION = 1_000
# The loop iterations that are checked in functions passed to `map_rect`, a DAE solver or a quadrature.
CALLBACK_ITERATION_BUDGET = 20_000
_SKIPPED_ITERATIONS = object()
_ERROR_HINT = "Check the data, and the sizes and indices on this line."


def is_rejection(statement: Statement) -> bool:
    return isinstance(statement, CallStatement) and statement.call.name in ("reject", "fatal_error")


def _find_assigned_outer_names(statement: Statement) -> list[str]:
    """Returns the variables that `statement` assigns but does not declare."""
    local_names = {node.name for node in walk(statement) if type(node) is Declaration}
    return sorted(collect_assigned_names(statement) - local_names)


def _can_jump_out(statement: Statement) -> bool:
    """Returns whether `statement` contains a `return`, or a `break` or `continue` of an enclosing loop."""
    if isinstance(statement, Jump):
        return True
    if isinstance(statement, For | While):
        return any(type(node) is Jump and node.keyword == "return" for node in walk(statement))
    return any(map(_can_jump_out, (*getattr(statement, "body", ()), *getattr(statement, "otherwise", ()))))


def make_checker(scope: Scope, iteration_budget: int, has_nan_data: bool = False) -> "StatementTracer":
    """Returns an interpreter that checks statements but records no dependence.

    After a total of `iteration_budget` loop iterations, it checks only the last iteration of each loop.
    """
    dataflow = UntrackedGraph()
    dataflow.has_nan_data = has_nan_data
    return StatementTracer(scope, frozenset(), dataflow, iteration_budget)


class StatementTracer:
    def __init__(
        self,
        scope: Scope,
        accumulators: frozenset[str],
        dataflow: DataflowGraph | None = None,
        iteration_budget: int | None = None,
    ) -> None:
        self.dataflow = dataflow or DataflowGraph()
        self.state = InterpreterState(
            scope, self.dataflow, lambda body: self.compile_body(body, records_sites=False), self._get_checker
        )
        self.expressions = self.state.expressions
        self.target_rows = TargetRowTracer(self.state, scope, accumulators)
        self.accumulators, self.iteration_budget = accumulators, iteration_budget
        self.sites: list[Site] = []
        self._checker: StatementTracer | None = None

    def _get_checker(self) -> InterpreterState:
        if self.iteration_budget is not None:
            return self.state
        self._checker = self._checker or make_checker(
            self.state.scope, CALLBACK_ITERATION_BUDGET, self.dataflow.has_nan_data
        )
        return self._checker.state

    def compile_body(self, body: Body, records_sites: bool, loop: Site | None = None) -> CompiledStatement:
        """Compiles `body`. If `records_sites` is set, as it is for the log density, each statement gets a Site."""
        compiled_statements = [
            (self._compile_statement(statement, records_sites, loop), statement.location) for statement in body
        ]

        def execute(frame: Frame) -> str | None:
            try:
                for execute_statement, location in compiled_statements:  # noqa: B007
                    if jump := execute_statement(frame):
                        return jump
            except EvaluationError as error:
                if self.state.is_fatal(error):
                    raise CutstanError(f"With these data, {error}.", location, _ERROR_HINT) from None
                return "reject"  # Stan would also reject if it took this branch
            except CutstanError as error:
                if error.location:
                    raise
                raise CutstanError(error.cause, location, error.hint) from None
            return None

        return execute

    def _compile_statement(self, statement: Statement, records_sites: bool, loop: Site | None) -> CompiledStatement:
        self.state.scope.declare([statement])
        if not records_sites:
            execute_unrecorded = self._compile_by_type(statement, None)
            return lambda frame: execute_unrecorded(frame, frame.control)
        site = Site(statement, len(self.sites), loop)
        self.sites.append(site)
        execute, dataflow, instance_records = self._compile_by_type(statement, site), self.dataflow, site.instances
        control_edges, validated_argument_nodes = dataflow.edges[CONTROL], self.expressions.validated_argument_nodes
        validated_argument_nodes.clear()
        has_effect_call = not hasattr(statement, "body") and any(
            type(node) is Call and has_effects(node.name) for node in walk(statement)
        )
        if has_effect_call or (type(statement) is CallStatement and not is_rejection(statement)):
            execute = self.target_rows.wrap_with_effects(execute, site)

        def execute_statement(frame: Frame) -> str | None:
            instance = dataflow.node_count
            dataflow.node_count = instance + 1
            control_edges.extend((instance, frame.control))
            instance_records.extend((instance, frame.iteration_node))
            jump = execute(frame, instance)
            while validated_argument_nodes:
                dataflow.edges[EXECUTION].extend((instance, validated_argument_nodes.pop()))
            return jump

        return execute_statement

    def _compile_by_type(self, statement: Statement, site: Site | None) -> InstanceTracer:
        match statement:
            case Declaration():
                return self._compile_declaration(statement)
            case Assignment():
                return self._compile_assignment(statement)
            case If():
                return self._compile_if(statement, site)
            case For() | While():
                return self._compile_loop(statement, site)
            case Block(inner_statements):
                body = self.compile_body(inner_statements, site is not None, site and site.loop)
                has_jump = any(type(node) is Jump for node in walk(inner_statements))
                return lambda frame, instance: _execute_block(frame, instance, body, has_jump)
            case Jump():
                return self._compile_jump(statement, site)
            case Tilde() | Term() | Increment():
                return self.target_rows.compile_term(statement, site)
            case AccumulatorAdd():
                return self.target_rows.compile_accumulator_add(statement)
        assert isinstance(statement, CallStatement)
        if is_rejection(statement):
            return self.target_rows.compile_rejection(statement, site)
        call = self.expressions.compile(statement.call)
        return lambda frame, _: call(frame.variables) and None

    def _compile_declaration(self, statement: Declaration) -> InstanceTracer:
        name, allocate = statement.name, self.state.compile_allocation(statement.type)
        assign = statement.value and self._compile_assignment(Assignment(Name(name), "=", statement.value))

        def execute(frame: Frame, instance: int) -> None:
            frame.variables[name] = allocate(frame)
            frame.weakly_updated.discard(name)
            if assign:
                assign(frame, instance)

        return execute

    def _compile_assignment(self, statement: Assignment) -> InstanceTracer:
        value = statement.value
        if statement.operator != "=":
            value = Binary(statement.operator[:-1], statement.target, value)
        evaluate_value, store = self.expressions.compile(value), self.state.compile_store(statement.target)
        dataflow = self.dataflow
        return lambda frame, instance: store(
            frame, add_control_dependence(dataflow, evaluate_value(frame.variables), instance)
        )

    def _compile_jump(self, statement: Jump, site: Site | None) -> InstanceTracer:
        keyword, value = statement.keyword, statement.value and self.expressions.compile(statement.value)

        def execute(frame: Frame, instance: int) -> str:
            if value:
                frame.return_values.append(add_control_dependence(self.dataflow, value(frame.variables), instance))
            elif site and site.loop:
                # A module that executes this iteration (for `break`, this loop) must also execute the jump.
                self.dataflow.edges[EXECUTION].extend(
                    (frame.iteration_node if keyword == "continue" else site.loop.instances[-2], instance)
                )
            return keyword

        return execute

    def _add_condition_dependence(self, site: Site | None, instance: int, condition_node: int) -> int:
        """Makes `instance` depend on `condition_node`, and returns the control node for the guarded statements."""
        if condition_node <= UNOBSERVED:
            return instance
        if site is None:
            return self.dataflow.add_control_dependence(instance, condition_node)
        self.dataflow.edges[CONTROL].extend((instance, condition_node))
        return instance

    def _compile_if(self, statement: If, site: Site | None) -> InstanceTracer:
        evaluate_condition, state = self.expressions.compile_scalar(statement.condition), self.state
        branches = [
            self.compile_body(branch_body, site is not None, site and site.loop)
            for branch_body in (statement.body, statement.otherwise)
        ]
        outer_names = [name for name in _find_assigned_outer_names(statement) if name not in self.accumulators]
        has_jump = any(type(node) is Jump for node in walk(statement))
        can_jump_out = _can_jump_out(statement)
        mark_skipped_writes = [self._compile_skipped_writes(body) for body in (statement.otherwise, statement.body)]

        def execute(frame: Frame, instance: int) -> str | None:
            condition_value, condition_node = evaluate_condition(frame.variables)
            saved_control = frame.control
            frame.control = control = (
                self._add_condition_dependence(site, instance, condition_node)
                if condition_node > UNOBSERVED
                else instance
            )
            if condition_value is None:
                jump = trace_both_branches(frame, control)
            else:
                if condition_node > UNOBSERVED:  # the variables of the skipped branch also depend on the condition
                    for name in outer_names:
                        state.add_scalar_control_dependence(frame, name, control)
                    mark_skipped_writes[not condition_value](frame, control)
                jump = branches[not condition_value](frame)
            if not (has_jump and (condition_node > UNOBSERVED or frame.control != control)):
                frame.control = saved_control
            return jump

        def trace_both_branches(frame: Frame, control: int) -> str | None:
            """Scalars are restored between the branches and then joined. Containers get weak updates instead."""
            weakly_updated, was_uncertain, saved_depth = frame.weakly_updated, frame.is_uncertain, state.uncertain_depth
            initial_scalars = {name: value for name in outer_names if type(value := frame.variables[name]) is tuple}
            final_scalars, jumps = [], []
            frame.is_uncertain = True
            for branch in branches:
                frame.weakly_updated = weakly_updated | (set(frame.variables) - set(initial_scalars))
                frame.control, state.uncertain_depth = control, saved_depth + 1
                frame.variables.update(initial_scalars)
                jumps.append(branch(frame))
                final_scalars.append({name: frame.variables[name] for name in initial_scalars})
            frame.variables.update(
                {
                    name: join_values(self.dataflow, final_scalars[0][name], final_scalars[1][name], control)
                    for name in initial_scalars
                }
            )
            if has_jump:  # the following statements may not execute
                frame.weakly_updated = set(frame.variables)
                if site and site.loop and "break" in {node.keyword for node in walk(statement) if type(node) is Jump}:
                    site.loop.has_dynamic_trip_count = True
                if not can_jump_out:  # the jumps belong to inner loops, so a later error is still certain
                    state.uncertain_depth = saved_depth
            else:
                frame.weakly_updated, frame.is_uncertain, state.uncertain_depth = (
                    weakly_updated,
                    was_uncertain,
                    saved_depth,
                )
            return "return" if set(jumps) <= {"return", "reject"} and site is None else None

        return execute

    def _compile_skipped_writes(self, body: Body) -> Callable[[Frame, int], None]:
        """Returns a closure that adds a control dependence to the elements that the skipped `body` would assign."""
        targets = [
            (get_assigned_roots(node.target)[0], [self.expressions.compile(index) for index in node.target.indices])
            for node in walk(body)
            if type(node) is Assignment and type(node.target) is Index and type(node.target.base) is Name
        ]

        def mark_elements(frame: Frame, control: int) -> None:
            for name, indices in targets:
                with suppress(KeyError, EvaluationError, CutstanError):  # the indices may exist only inside the branch
                    container = frame.variables[name]
                    if location := indexing.locate_element(
                        self.dataflow, container, [index(frame.variables) for index in indices]
                    ):
                        container.nodes[location[0]] = self.dataflow.add_control_dependence(
                            container.nodes.item(location[0]), control
                        )

        return mark_elements

    def _compile_loop(self, statement: For | While, site: Site | None) -> InstanceTracer:
        """Compiles a `for` or `while` loop. `_compile_iterations` describes the iterations that it consumes."""
        state, dataflow = self.state, self.dataflow
        execute_body = self.compile_body(statement.body, site is not None, site)
        outer_names = [name for name in _find_assigned_outer_names(statement) if name not in self.accumulators]
        jump_keywords = {node.keyword for node in walk(statement) if type(node) is Jump}
        start_iterations = self._compile_iterations(statement)
        loop_variable = getattr(statement, "variable", "")
        has_range = isinstance(getattr(statement, "over", None), Range)
        control_edges = dataflow.edges[CONTROL]

        def execute(frame: Frame, instance: int) -> str | None:
            saved_state = (
                frame.control,
                frame.iteration_node,
                frame.weakly_updated,
                frame.is_uncertain,
                state.uncertain_depth,
            )
            depth_at_entry = state.uncertain_depth
            if site and frame.is_uncertain:
                site.has_dynamic_trip_count = True
            trip_count_node, iterations = start_iterations(frame)
            control = self._add_condition_dependence(site, instance, trip_count_node)
            for name in outer_names if trip_count_node > UNOBSERVED else ():
                state.add_scalar_control_dependence(frame, name, control)
            variables, jump, havoc_nodes = frame.variables, None, {}
            for loop_value, condition_node in iterations:
                if loop_value is _SKIPPED_ITERATIONS:
                    state.havoc_variables(frame, outer_names)
                    state.uncertain_depth += bool(jump_keywords)  # a skipped iteration may have left the loop
                    continue
                if loop_value is None:  # any number of iterations may follow
                    frame.weakly_updated, frame.is_uncertain = set(variables), True
                    havoc_nodes = state.havoc_variables(frame, outer_names)
                    frame.weakly_updated -= set(outer_names) if not jump_keywords else set()
                    state.uncertain_depth += 1
                    if site:
                        site.has_dynamic_trip_count = True
                    continue
                variables[loop_variable], frame.control = loop_value, control
                if site:
                    frame.control = frame.iteration_node = iteration_node = dataflow.node_count
                    dataflow.node_count = iteration_node + 1
                    control_edges.extend((iteration_node, control))
                    site.iterations.extend((iteration_node, instance, loop_value[0] or 0 if has_range else 0))
                    if site.has_dynamic_trip_count or not has_range:
                        dataflow.edges[EXECUTION].extend((instance, iteration_node))
                if condition_node > UNOBSERVED:
                    frame.control = self._add_condition_dependence(site, frame.control, condition_node)
                # A conditional jump changes frame.control; later iterations inherit it unless the jump is `continue`.
                entry_control = frame.control
                jump = execute_body(frame)
                if jump == "reject" and "continue" in jump_keywords and state.uncertain_depth > depth_at_entry:
                    jump = None  # a `continue` may have skipped the error, so later iterations can execute
                if jump in ("break", "return", "reject") and not havoc_nodes:
                    break
                if frame.control != entry_control and jump_keywords != {"continue"}:
                    control = frame.control
            # Back edges: the values at the start of an iteration depend on those at the end of the previous one.
            for name, node in havoc_nodes.items():
                dataflow.edges[ELEMENT].extend((node, merge_nodes(dataflow, variables[name])))
            if havoc_nodes:
                state.havoc_variables(frame, outer_names)
                for name, node in havoc_nodes.items():
                    variables[name] = add_control_dependence(dataflow, variables[name], node)
                jump = None
            if jump == "reject" and state.uncertain_depth > depth_at_entry:
                jump = None  # an earlier iteration may have left the loop
            if "return" in jump_keywords and not site:
                frame.control = control
            else:
                frame.control, frame.iteration_node, frame.weakly_updated, frame.is_uncertain, state.uncertain_depth = (
                    saved_state
                )
            return jump if jump in ("return", "reject") else None

        return execute

    def _compile_iterations(self, loop: For | While) -> Callable[[Frame], tuple[int, Any]]:
        """Returns a closure that returns the trip count's node and a (loop value, condition node) pair per iteration.

        Two loop values are markers. None means that the next iteration represents any number of iterations.
        _SKIPPED_ITERATIONS means that all iterations before the last are skipped.
        """
        return self._compile_while_iterations(loop) if isinstance(loop, While) else self._compile_for_iterations(loop)

    def _is_budget_exhausted(self) -> bool:
        """Counts one loop iteration against the budget, if there is one."""
        if self.iteration_budget is None:
            return False
        self.iteration_budget -= 1
        return self.iteration_budget < 0

    def _compile_while_iterations(self, loop: While) -> Callable[[Frame], tuple[int, Any]]:
        dataflow, evaluate_condition = self.dataflow, self.expressions.compile_scalar(loop.condition)
        scope = copy(self.state.scope)
        scope.types = dict(scope.types)

        def iterate(frame: Frame, trip_count_node: int, was_uncertain: bool) -> Iterator[tuple[Any, int]]:
            depth_at_entry = self.state.uncertain_depth
            for iteration in range(MAX_WHILE_ITERATIONS + 1):
                try:
                    condition_value, condition_node = evaluate_condition(frame.variables)
                except EvaluationError as error:
                    if self.state.uncertain_depth == depth_at_entry or self.state.is_fatal(error):
                        raise
                    return  # a `break` may have avoided the error, so the statements after the loop can execute
                is_uncertain = condition_value is None or (condition_value and frame.is_uncertain != was_uncertain)
                if condition_value and not is_uncertain:
                    is_uncertain = self._is_budget_exhausted()
                    if is_uncertain or iteration == _LOOKAHEAD_ITERATION:
                        _check_termination(loop, scope, frame, MAX_WHILE_ITERATIONS - iteration)
                if is_uncertain:
                    yield None, CONSTANT
                    condition_value, condition_node = None, evaluate_condition(frame.variables)[1]
                dataflow.edges[ELEMENT].extend((trip_count_node, condition_node))
                if condition_value is None or condition_value:
                    yield (0, CONSTANT), condition_node
                if not condition_value:
                    return
            raise _make_iteration_limit_error(loop)

        def start_iterations(frame: Frame) -> tuple[int, Any]:
            trip_count_node = dataflow.add_node()
            return trip_count_node, iterate(frame, trip_count_node, frame.is_uncertain)

        return start_iterations

    def _compile_for_iterations(self, loop: For) -> Callable[[Frame], tuple[int, Any]]:
        dataflow, evaluate_iterable = self.dataflow, self.expressions.compile(loop.over)

        def iterate(indices: range, get_item: Callable[[int], Value]) -> Iterator[tuple[Any, int]]:
            for index in indices:
                if self._is_budget_exhausted() and index != indices[-1]:
                    yield _SKIPPED_ITERATIONS, CONSTANT
                    yield get_item(indices[-1]), CONSTANT
                    return
                yield get_item(index), CONSTANT

        def start_iterations(frame: Frame) -> tuple[int, Any]:
            items: Value = evaluate_iterable(frame.variables)
            if type(items) is slice:
                (low, low_node), (high, high_node) = (
                    bound if type(bound) is tuple else (None, bound.node) for bound in (items.start, items.stop)
                )
                node = dataflow.join(low_node, high_node)
                if low is None or high is None:
                    return node, [(None, CONSTANT), ((None, node), CONSTANT)]
                indices = range(int(low), int(high) + 1)
                if self.iteration_budget is not None:
                    return node, iterate(indices, lambda index: (index, CONSTANT))
                if len(indices) > MAX_NODES or dataflow.node_count > MAX_NODES:
                    raise make_graph_size_error()
                return node, (((index, CONSTANT), CONSTANT) for index in indices)
            if type(items) is not Array:
                return merge_nodes(dataflow, items), [
                    (None, CONSTANT),
                    (Opaque(merge_nodes(dataflow, items)), CONSTANT),
                ]
            if items.kind == "matrix" and len(items.shape) == 2:
                items = Array("vector", items.numbers.ravel("F"), items.nodes.ravel("F"), items.is_exact)
            indices = range(1, items.shape[0] + 1)
            return CONSTANT, list(
                iterate(indices, lambda index: indexing.read_indexed(dataflow, items, [(index, CONSTANT)]))
            )

        return start_iterations


def _make_iteration_limit_error(loop: While) -> CutstanError:
    return CutstanError(
        f"With these data, this loop runs more than {MAX_WHILE_ITERATIONS:,} iterations, the limit.",
        loop.location,
        "Check that its condition becomes false, or write it as a for loop.",
    )


def _check_termination(loop: While, scope: Scope, frame: Frame, iteration_limit: int) -> None:
    """Runs the slice of `loop` that controls it, on copies of the variables, and raises if it exceeds the limit."""
    outer_names = _find_assigned_outer_names(loop)
    exit_indices = [
        index
        for index, statement in enumerate(loop.body)
        if any(type(node) is Jump or is_rejection(node) for node in walk(statement))
    ]
    body, used_names = BlockSlicer(loop.body, outer_names).slice_backward(
        collect_names(loop.condition), required_indices=exit_indices
    )
    variables = {
        name: copy_untracked(frame.variables[name], is_writable=name in outer_names)
        for name in used_names & frame.variables.keys()
    }
    checker = make_checker(scope, MAX_WHILE_ITERATIONS)
    checker.state.uncertain_depth, checker.state.rejects_uncertain_mismatch = 1, False  # the real run reports errors
    evaluate_condition, execute_body = (
        checker.expressions.compile_scalar(loop.condition),
        checker.compile_body(body, records_sites=False),
    )
    lookahead_frame = Frame(variables)
    with suppress(EvaluationError):
        for _ in range(iteration_limit + 1):
            if (
                not evaluate_condition(variables)[0]
                or execute_body(lookahead_frame) not in (None, "continue")
                or lookahead_frame.is_uncertain
            ):
                return
        raise _make_iteration_limit_error(loop)


def _execute_block(frame: Frame, control: int, execute_body: CompiledStatement, has_jump: bool) -> str | None:
    """Executes a block under `control`, and keeps the control dependence that a conditional jump in it adds."""
    saved_control, frame.control = frame.control, control
    jump = execute_body(frame)
    if not has_jump or frame.control == control:
        frame.control = saved_control
    return jump
