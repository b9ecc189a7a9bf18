"""Computes the coefficient with which each term added to an accumulator contributes to the target."""

import math

from cutstan.analysis.passes.split_terms import Term
from cutstan.analysis.tracing.dataflow_graph import CONTROL, DataflowGraph
from cutstan.analysis.tracing.sites import Site
from cutstan.syntax.traversal import get_assigned_roots

EMPTY_ENTRY, TARGET_ENTRY = 0, 1


class NotAnAccumulatorError(Exception):
    """The variables named in `args` are not linear accumulators, and must be traced as ordinary variables."""


class AccumulatorGraph:
    """A DAG of weighted sums. An accumulator's traced value is the index of an entry: a sum of earlier entries."""

    def __init__(self) -> None:
        self.entry_count = 2
        self.edges: list[tuple[int, int, float, int]] = []  # entry, operand entry, weight, control node
        self.entries_by_site: dict[Site, list[int]] = {}  # the entry created by each statement instance

    def add_entry(self) -> int:
        self.entry_count += 1
        return self.entry_count - 1

    def propagate_coefficients(self, dataflow: DataflowGraph) -> None:
        """Sets each term's coefficient, and drops the instances that do not contribute to the target."""
        total_weights, control_nodes = [0.0] * self.entry_count, [0] * self.entry_count
        total_weights[TARGET_ENTRY] = 1.0
        for entry, operand_entry, weight, control in reversed(self.edges):
            total_weights[operand_entry] += weight * total_weights[entry]
            control_nodes[operand_entry] = dataflow.join(
                control_nodes[operand_entry], dataflow.join(control, control_nodes[entry])
            )
        for site, entries in self.entries_by_site.items():
            coefficients = {total_weights[entry] for entry in entries} - {0.0}
            site.coefficient = max(coefficients, default=1.0)
            if not all(math.isclose(coefficient, site.coefficient) for coefficient in coefficients):
                assert isinstance(site.statement, Term) and site.statement.sink
                raise NotAnAccumulatorError(*get_assigned_roots(site.statement.sink))
            for instance_index, entry in enumerate(entries):
                dataflow.edges[CONTROL].extend((site.rows[3 * instance_index], control_nodes[entry]))
                if not total_weights[entry]:
                    site.rows[3 * instance_index + 2] = 0
