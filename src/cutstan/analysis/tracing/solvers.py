"""Dependence of the results of ODE solvers, algebraic solvers and other higher-order functions on their arguments."""

from collections.abc import Callable, Sequence

import numpy as np

from cutstan.analysis.tracing.dataflow_graph import CONSTANT, ELEMENT, REDUCTION, DataflowGraph, UntrackedGraph
from cutstan.analysis.tracing.indexing import read_indexed
from cutstan.analysis.tracing.values import (
    Array,
    Opaque,
    ShapeError,
    Value,
    as_array,
    make_opaque,
    make_unknown_array,
    merge_nodes,
)
from cutstan.syntax import builtin_tables


def trace_solver(
    dataflow: DataflowGraph, name: str, arguments: Sequence[Value], evaluate_system: Callable[[list[Value]], Value]
) -> Value:
    """Traces the system function once, and makes each state depend on its own derivative.

    An ODE state therefore depends only on the inputs of its equation, directly or through other states. For example, a
    concentration does not depend on the effect that it drives, although one solver call computes both.
    """
    initial_state = arguments[1]
    if type(initial_state) is not Array:
        return make_opaque(dataflow, *arguments)
    state_nodes = dataflow.add_nodes(initial_state.shape)
    state = make_unknown_array(initial_state.kind, initial_state.shape, state_nodes)
    if name in builtin_tables.ALGEBRAIC_SOLVERS:
        shared_arguments = arguments[builtin_tables.ALGEBRAIC_SOLVERS[name] :][
            : 3 if name.startswith("algebra") else None
        ]
        # Any equation may determine any unknown. The initial guess is a dependence because it must be computed.
        residuals = _check_system_size(name, evaluate_system([state, *shared_arguments]), initial_state)
        dataflow.add_edges(REDUCTION, state_nodes, merge_nodes(dataflow, [residuals, initial_state]))
        return state
    is_legacy_interface = name.startswith("integrate")
    shared_arguments = arguments[builtin_tables.ODE_SOLVERS[name] :][: 3 if is_legacy_interface else None]
    initial_time, times = arguments[2:4]
    derivatives = as_array(
        _check_system_size(name, evaluate_system([(None, CONSTANT), state, *shared_arguments]), initial_state)
    )
    dataflow.add_edges(ELEMENT, state_nodes, initial_state.nodes)
    dataflow.add_edges(
        REDUCTION,
        state_nodes,
        derivatives.nodes if derivatives.shape == initial_state.shape else merge_nodes(dataflow, derivatives),
    )
    dataflow.add_edges(
        REDUCTION,
        state_nodes,
        merge_nodes(dataflow, [initial_time, times, *arguments[4 : builtin_tables.ODE_SOLVERS[name]]]),
    )
    if type(times) is not Array:
        return make_opaque(dataflow, state)
    return make_unknown_array(initial_state.kind, times.shape + initial_state.shape, np.asarray(state_nodes))


def _check_system_size(name: str, result: Value, state: Value) -> Value:
    if type(result) is Array and type(state) is Array and result.shape != state.shape:
        raise ShapeError(
            f"the function passed to {name} returns {result.shape[0]} values for {state.shape[0]} unknowns"
        )
    return result


def infer_higher_order_result(
    dataflow: DataflowGraph, name: str, arguments: Sequence[Value], callback: Callable[[list[Value]], Value]
) -> Value:
    """Checks the `callback` of a DAE solver, a quadrature or `map_rect`. The result depends on every argument."""
    node, unknown_scalar = merge_nodes(dataflow, list(arguments)), (None, CONSTANT)
    if name in builtin_tables.QUADRATURES:
        # The integrand takes the point, its distance from the nearer limit, and then the caller's own arguments.
        callback(
            [
                unknown_scalar,
                unknown_scalar,
                *(arguments[3:6] if name == "integrate_1d" else arguments[builtin_tables.QUADRATURES[name] :]),
            ]
        )
        return None, node
    if not all(type(argument) is Array for argument in (*arguments[1:3], arguments[4])):
        return Opaque(node)
    if name in builtin_tables.DAE_SOLVERS:
        initial_state, initial_derivative, _, times = arguments[1:5]
        if initial_state.shape != initial_derivative.shape:
            raise ShapeError(f"the initial state and its derivative differ in size in {name}")
        state = make_unknown_array("vector", initial_state.shape, CONSTANT)
        _check_system_size(
            name, callback([unknown_scalar, state, state, *arguments[builtin_tables.DAE_SOLVERS[name] :]]), state
        )
        return make_unknown_array("vector", times.shape + state.shape, node)
    shared_arguments, *sharded_arguments = arguments[1:]
    if len(shard_counts := {argument.shape[0] for argument in sharded_arguments if type(argument) is Array}) > 1:
        raise ShapeError(f"the arguments of map_rect have {' and '.join(map(str, sorted(shard_counts)))} shards")
    untracked_graph = UntrackedGraph()
    results = [
        callback(
            [
                shared_arguments,
                *(
                    read_indexed(untracked_graph, argument, [(shard_index + 1, CONSTANT)])
                    for argument in sharded_arguments
                ),
            ]
        )
        for shard_index in range(shard_counts.pop())
    ]
    if any(type(result) is not Array for result in results):
        return Opaque(node)
    return make_unknown_array("vector", (sum(result.shape[0] for result in results),), node)
