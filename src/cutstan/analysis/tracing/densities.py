"""Traces density calls row by row, and records the variate of each row."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cutstan.analysis.tracing import linear_algebra
from cutstan.analysis.tracing.builtin_shapes import check_density_shapes
from cutstan.analysis.tracing.dataflow_graph import CONSTANT, ELEMENT, UNOBSERVED, DataflowGraph, Nodes
from cutstan.analysis.tracing.nan_data import check_not_nan
from cutstan.analysis.tracing.values import (
    Array,
    Opaque,
    ShapeError,
    Value,
    as_array,
    merge_nodes,
    multiply_elementwise,
)
from cutstan.syntax import builtin_tables

BUILT_IN, TAIL_PROBABILITY, USER_DEFINED = range(3)
# Each element depends on all of a larger covariance matrix, such as that of a Gaussian process.
MAX_ELEMENTWISE_COVARIANCE_SIZE = 30


class Marginal(NamedTuple):
    """Within a joint prior, the marginal density of each of `variates` depends on the matching node in `parents`."""

    variates: Nodes
    parents: Nodes
    is_variance: bool = False  # the parents determine a variance, which is independent of correlations


def _mask_zero_counts(dataflow: DataflowGraph, counts: Value, value: Value) -> Value:
    """Removes the dependence on the elements of `value` whose entry in `counts` is zero."""
    if type(counts) is tuple:
        return (0, CONSTANT) if counts[0] == 0 and type(value) is tuple else value
    return (
        multiply_elementwise(dataflow, counts, value) if type(counts) is Array and not counts.numbers.all() else value
    )


class DensityRecorder:
    def __init__(self, dataflow: DataflowGraph) -> None:
        self.dataflow = dataflow
        self.records = array("q")  # density node, variate node, role
        self.marginals: list[Marginal] = []

    def get_record_table(self) -> Nodes:
        return np.array(self.records, np.int64).reshape(-1, 3)

    def record_rows(self, nodes: Any, variates: Any, role: int) -> None:
        self.records.frombytes(np.stack(np.broadcast_arrays(nodes, variates, role), axis=-1, dtype=np.int64).tobytes())

    def trace_builtin_density(self, family: str, arguments: Sequence[Value], role: int) -> int | Nodes:
        """Returns a node per row of a built-in density, or one node if it is not vectorised. The variate is first."""
        dataflow = self.dataflow
        is_vectorised = False
        for argument in arguments:
            if type(argument) is not tuple:
                is_vectorised = True
        try:
            if is_vectorised:
                check_density_shapes(family, [as_array(value) for value in arguments if type(value) is not list])
        except ShapeError as error:
            raise ShapeError(f"{error} in {family}") from None
        check_not_nan(family, arguments)
        if family in ("binomial", "binomial_logit"):  # zero trials do not depend on the probability
            arguments = [*arguments[:2], _mask_zero_counts(dataflow, *arguments[1:3]), *arguments[3:]]
        if is_vectorised:
            return self._trace_vectorised_density(family, arguments, role)
        node, edges = dataflow.add_node(), dataflow.edges[ELEMENT]
        for _, argument_node in arguments:
            if argument_node > UNOBSERVED:
                edges.extend((node, argument_node))
        self.records.extend((node, arguments[0][1], role))
        return node

    def _trace_vectorised_density(self, family: str, arguments: Sequence[Value], role: int) -> int | Nodes:
        """A GLM's design matrix and coefficients are multiplied first, so that known zeros remove dependence."""
        dataflow = self.dataflow
        ranks = list(builtin_tables.get_row_ranks(family, len(arguments)))
        ranks += [0] * (len(arguments) - len(ranks))  # the bounds of a truncation
        values = [Opaque(merge_nodes(dataflow, value)) if type(value) is list else value for value in arguments]
        if family.endswith("_glm"):
            design_index = ranks.index(1)
            coefficient_index = design_index + 2 - (family == "ordered_logistic_glm")
            values[design_index], values[coefficient_index] = (
                linear_algebra.trace_multiplication(dataflow, values[design_index], values[coefficient_index]),
                (0, CONSTANT),
            )
            ranks[design_index] = ranks[coefficient_index] - 1
        arrays = [as_array(value) for value in values]
        argument_nodes = [
            self._merge_row_nodes(argument.nodes, rank) for argument, rank in zip(arrays, ranks, strict=True)
        ]
        shape = np.broadcast_shapes(*(np.shape(node_array) for node_array in argument_nodes))
        nodes = dataflow.add_nodes(shape)
        for node_array in argument_nodes:
            dataflow.add_edges(ELEMENT, nodes, node_array)
        self.record_rows(nodes, argument_nodes[0], role)
        if ranks[0] and type(values[0]) is Array and not values[0].is_known:
            self._record_marginals(family, arrays, dataflow.join_elementwise(shape, argument_nodes[1:]))
        return nodes if shape else int(nodes)

    def _merge_row_nodes(self, nodes: Nodes, rank: int) -> Any:
        if nodes.ndim <= rank:
            return self.dataflow.merge(nodes) if nodes.ndim else nodes
        return nodes if nodes.ndim == 1 else self.dataflow.merge_last_axis(nodes.reshape(len(nodes), nodes[:1].size))

    def _record_marginals(self, family: str, arrays: list[Array], parents: Nodes) -> None:
        """Records the dependence of each element of a multivariate variate, and of each pair of elements."""
        dataflow, variate, mean, scale = self.dataflow, arrays[0], arrays[-2 if len(arrays) > 1 else 0], arrays[-1]
        if not family.startswith(("multi_normal", "multi_student_t")):
            self.add_marginal(variate.nodes, parents[..., None] if parents.ndim else parents)
            return
        self.add_marginal(variate.nodes, mean.nodes)
        if family.startswith("multi_student_t"):
            self.add_marginal(variate.nodes, arrays[1].nodes)
        if family.endswith("_prec") and scale.shape:
            scale = linear_algebra.trace_power_series(dataflow, scale)
        if not scale.shape or scale.shape[0] > MAX_ELEMENTWISE_COVARIANCE_SIZE:
            self.add_marginal(variate.nodes, dataflow.merge(scale.nodes))
            return
        row_indices, column_indices = np.tril_indices(scale.shape[0], -1)
        pair_nodes = dataflow.join_elementwise(
            (*variate.shape[:-1], len(row_indices)),
            [variate.nodes[..., row_indices], variate.nodes[..., column_indices]],
        )
        if family.endswith("_cholesky"):
            row_nodes = dataflow.merge_last_axis(scale.nodes)
            self.add_marginal(variate.nodes, row_nodes, is_variance=True)
            self.add_marginal(
                pair_nodes,
                dataflow.join_elementwise(row_indices.shape, [row_nodes[row_indices], row_nodes[column_indices]]),
            )
        else:
            self.add_marginal(variate.nodes, np.diagonal(scale.nodes))
            self.add_marginal(pair_nodes, scale.nodes[row_indices, column_indices])

    def add_marginal(self, variates: Any, parents: Any, is_variance: bool = False) -> None:
        variates, parents = (node_array.ravel() for node_array in np.broadcast_arrays(variates, parents))
        if (is_tracked_pair := (variates > UNOBSERVED) & (parents > UNOBSERVED)).any():
            self.marginals.append(Marginal(variates[is_tracked_pair], parents[is_tracked_pair], is_variance))

    def trace_user_density(self, result: Value, arguments: Sequence[Value], role: int) -> int:
        """Returns the node for a call of a user-defined density whose body evaluated to `result`."""
        dataflow = self.dataflow
        variate, density_node = arguments[0], dataflow.add_node()
        self.records.extend((density_node, merge_nodes(dataflow, variate), role))
        dataflow.edges[ELEMENT].extend((density_node, self.records[-2]))
        if type(variate) is Array and not variate.is_known:
            self.add_marginal(variate.nodes, merge_nodes(dataflow, list(arguments[1:])))
        return dataflow.join(density_node, merge_nodes(dataflow, result))
