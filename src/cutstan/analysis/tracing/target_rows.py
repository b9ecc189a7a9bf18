"""Traces the statements that increment the target, and records a node for each row that they add."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cutstan.analysis.passes.split_terms import PLACEHOLDER, AccumulatorAdd, Summand, Term, substitute_placeholder
from cutstan.analysis.passes.type_inference import Scope
from cutstan.analysis.tracing.accumulators import EMPTY_ENTRY, TARGET_ENTRY, AccumulatorGraph, NotAnAccumulatorError
from cutstan.analysis.tracing.dataflow_graph import CONSTANT, CONTROL, ELEMENT, UNOBSERVED
from cutstan.analysis.tracing.expressions import CompiledExpression
from cutstan.analysis.tracing.interpreter_state import Frame, InterpreterState
from cutstan.analysis.tracing.sites import Site
from cutstan.analysis.tracing.values import Array, Opaque, as_array, merge_nodes
from cutstan.errors import CutstanError
from cutstan.syntax.ast import Call, CallStatement, Collection, Expression, Increment, Literal, Tilde
from cutstan.syntax.printer import format_stan
from cutstan.syntax.traversal import get_assigned_roots

InstanceTracer = Callable[[Frame, int], str | None]


def _format_number(number: Any) -> str:
    return f"{number:.10g}"


class TargetRowTracer:
    def __init__(self, state: InterpreterState, scope: Scope, accumulators: frozenset[str]) -> None:
        self.state, self.scope, self.accumulators = state, scope, accumulators
        self.dataflow, self.expressions = state.dataflow, state.expressions
        self.accumulator_graph = AccumulatorGraph()

    def compile_term(self, statement: Tilde | Term | Increment, site: Site | None) -> InstanceTracer:
        dataflow, evaluate_weight = self.dataflow, None
        if isinstance(statement, Tilde):
            evaluate = self._compile_tilde(statement)
        else:
            summand = statement.summand if isinstance(statement, Term) else Summand(statement.value)
            evaluate = self._compile_row_nodes(summand.value)
            evaluate_weight = self._compile_weight(summand) if summand.linear_form != PLACEHOLDER else None
        if site is None:
            effect_nodes = self.state.effect_nodes
            return lambda frame, control: effect_nodes.append(
                dataflow.add_control_dependence(dataflow.merge(evaluate(frame.variables)), control)
            )
        rows, edges = site.rows, dataflow.edges[ELEMENT]
        accumulate = (
            self._compile_accumulation(statement.sink, site) if isinstance(statement, Term) and statement.sink else None
        )

        def execute(frame: Frame, instance: int) -> None:
            weight, weight_node = evaluate_weight(frame.variables) if evaluate_weight else (1, CONSTANT)
            nodes: Any = weight != 0 and evaluate(frame.variables)
            if weight_node > UNOBSERVED:
                edges.extend((instance, weight_node))
            if weight == 0:
                rows.extend((instance, instance, 0))
            elif type(nodes) is int:
                edges.extend((instance, nodes))
                rows.extend((instance, instance, 1))
            else:
                rows.extend((instance, dataflow.node_count, len(nodes)))
                row_nodes = dataflow.add_nodes(nodes.shape)
                dataflow.add_edges(ELEMENT, row_nodes, nodes)
                dataflow.add_edges(CONTROL, row_nodes, instance)
            if accumulate:
                accumulate(frame)

        return execute

    def _compile_weight(self, summand: Summand) -> CompiledExpression:
        return self.expressions.compile_scalar(substitute_placeholder(summand.linear_form, Literal("1.0")))

    def _compile_row_nodes(self, value: Expression) -> Callable[[Any], Any]:
        """Returns a closure that computes the node of each row of `value`, or a single node for a scalar."""
        if isinstance(value, Call) and (
            trace_rows := self.expressions.compile_density_rows(value.name, value.arguments)
        ):
            return trace_rows
        evaluate = self.expressions.compile(value)

        def evaluate_row_nodes(variables: Any) -> Any:
            result = evaluate(variables)
            return (
                result.nodes if type(result) is Array and len(result.shape) == 1 else merge_nodes(self.dataflow, result)
            )

        return evaluate_row_nodes

    def _compile_tilde(self, tilde: Tilde) -> Callable[[Any], Any]:
        name, arguments = self.scope.get_density_name(tilde.distribution), (tilde.variate, *tilde.arguments)
        bounds = tuple(filter(None, (tilde.truncation.low, tilde.truncation.high))) if tilde.truncation else ()
        if trace_rows := self.expressions.compile_density_rows(name, arguments + bounds):
            return trace_rows
        return self._compile_row_nodes(
            Collection("(", (Call(name, arguments), *bounds, *(tilde.arguments if bounds else ())))
        )

    def compile_rejection(self, statement: CallStatement, site: Site | None) -> InstanceTracer:
        """Compiles `reject`: a term that depends on its conditions or, in a function, the end of the path."""

        def execute(frame: Frame, instance: int) -> str | None:
            if not self.state.uncertain_depth:
                message = "".join(self._format_printable(argument, frame) for argument in statement.call.arguments)
                cause = f"With these data, the program always calls {statement.call.name}: {message}"
                raise CutstanError(cause, statement.location, "Check the data.")
            if site:
                site.rows.extend((instance, instance, 1))
            else:
                self.state.effect_nodes.append(instance)
            return None if site else "reject"

        return execute

    def _format_printable(self, expression: Expression, frame: Frame) -> str:
        """Formats one argument of `reject`: a string literal, a known value, or else the source text."""
        if isinstance(expression, Literal):
            return expression.text.strip('"')
        value = self.expressions.compile(expression)(frame.variables)
        if type(value) is Array and value.is_known:
            return np.array2string(value.numbers, separator=",", threshold=20, formatter={"all": _format_number})
        return _format_number(value[0]) if type(value) is tuple and value[0] is not None else format_stan(expression)

    def wrap_with_effects(self, execute: InstanceTracer, site: Site) -> InstanceTracer:
        """Wraps `execute` to record one row for all the terms and rejections inside the functions that it calls."""
        effect_nodes, dataflow = self.state.effect_nodes, self.dataflow

        def collect_effects(frame: Frame, instance: int) -> str | None:
            effect_nodes.clear()
            jump = execute(frame, instance)
            effect_node = dataflow.merge([CONSTANT, *effect_nodes])
            if len(site.rows) and site.rows[-3] == instance:
                dataflow.edges[ELEMENT].extend((instance, effect_node))
            else:
                site.rows.extend((instance, dataflow.add_control_dependence(effect_node, instance), 1))
            return jump

        return collect_effects

    def _read_entries(self, value: Any, names: list[str]) -> list[int]:
        if type(value) is Opaque:
            raise NotAnAccumulatorError(*names)
        return [int(entry) for entry in np.nan_to_num(as_array(value).numbers).ravel()]

    def _compile_entry_store(self, sink: Expression) -> Callable[[Frame, int], None]:
        """Returns a closure that stores an AccumulatorGraph entry as the value of `sink`."""
        store, read_accumulator, names = (
            self.state.compile_store(sink),
            self.expressions.compile(sink),
            get_assigned_roots(sink),
        )

        def set_entry(frame: Frame, entry: int) -> None:
            weakly_updated, frame.weakly_updated = frame.weakly_updated, set()
            store(frame, (entry, CONSTANT))
            frame.weakly_updated = weakly_updated
            if type(stored_value := read_accumulator(frame.variables)) is Opaque or (
                type(stored_value) is tuple and stored_value[0] is None
            ):
                raise NotAnAccumulatorError(*names)

        return set_entry

    def _compile_accumulation(self, sink: Expression, site: Site) -> Callable[[Frame], None]:
        accumulator_graph, read_accumulator, set_entry = (
            self.accumulator_graph,
            self.expressions.compile_scalar(sink),
            self._compile_entry_store(sink),
        )
        entries = accumulator_graph.entries_by_site[site] = []

        def accumulate(frame: Frame) -> None:
            entries.append(accumulator_graph.add_entry())
            accumulator_graph.edges.append(
                (entries[-1], int(read_accumulator(frame.variables)[0] or EMPTY_ENTRY), 1.0, CONSTANT)
            )
            set_entry(frame, entries[-1])

        return accumulate

    def compile_accumulator_add(self, statement: AccumulatorAdd) -> InstanceTracer:
        """Compiles a weighted sum of accumulators. The weights must be known and the execution certain."""
        sink, accumulator_graph = statement.sink, self.accumulator_graph
        summands = statement.summands + ((Summand(sink),) if sink and statement.keeps_sink else ())
        compiled_summands = [
            (self.expressions.compile(summand.value), self._compile_weight(summand), summand.value != sink)
            for summand in summands
        ]
        names = [name for summand in summands for name in get_assigned_roots(summand.value)] + (
            get_assigned_roots(sink) if sink else []
        )
        transferred_names = {
            name for summand in summands if summand.value != sink for name in get_assigned_roots(summand.value)
        }
        if sink and not any(summand == Summand(sink) for summand in summands):
            transferred_names.update(get_assigned_roots(sink))
        set_entry = sink and self._compile_entry_store(sink)

        def execute(frame: Frame, _: int) -> None:
            if transferred_names & frame.weakly_updated:
                raise NotAnAccumulatorError(*names)
            entry = accumulator_graph.add_entry() if sink else TARGET_ENTRY
            for read_accumulator, evaluate_weight, is_transferred in compiled_summands:
                weight, weight_node = evaluate_weight(frame.variables)
                if weight is None or weight_node > UNOBSERVED:
                    raise NotAnAccumulatorError(*names)
                control = frame.control if is_transferred else CONSTANT
                accumulator_graph.edges.extend(
                    (entry, operand_entry, weight, control)
                    for operand_entry in self._read_entries(read_accumulator(frame.variables), names)
                )
            if set_entry:
                set_entry(frame, entry if compiled_summands else EMPTY_ENTRY)

        return execute
