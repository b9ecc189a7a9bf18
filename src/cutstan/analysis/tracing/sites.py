"""Records every execution of a statement in the log density."""

from array import array
from typing import Any

import numpy as np

from cutstan.analysis.tracing.dataflow_graph import Nodes
from cutstan.syntax.ast import Statement


class Site:
    """A statement of the transformed parameters or model block. Each execution, or instance, is a graph node.

    Loop iterations are nodes too. Nodes are numbered in execution order. The records are flat arrays during tracing;
    `freeze` converts each to a matrix with one row per field.
    """

    def __init__(self, statement: Statement, index: int, loop: "Site | None") -> None:
        self.statement, self.index, self.loop = statement, index, loop
        self.instances: Any = array("q")  # instance node, iteration node of the enclosing loop
        self.iterations: Any = array("q")  # iteration node, loop instance node, value of the loop variable
        self.rows: Any = array("q")  # instance node, node of its first row, row count
        self.has_dynamic_trip_count = False  # whether the iteration count depends on parameters
        self.coefficient = 1.0  # the weight of an accumulated term in the target

    def freeze(self) -> None:
        self.instances = np.frombuffer(self.instances, np.int64).reshape(-1, 2).T.copy()
        self.iterations = np.frombuffer(self.iterations, np.int64).reshape(-1, 3).T.copy()
        self.rows = np.frombuffer(self.rows, np.int64).reshape(-1, 3).T.copy()

    def get_row_nodes(self) -> Nodes:
        return concatenate_ranges(self.rows[1], self.rows[2])


def concatenate_ranges(starts: Nodes, counts: Nodes) -> Nodes:
    """Returns the concatenation of `range(start, start + count)` for each of `starts` and `counts`."""
    return np.arange(counts.sum()) + np.repeat(starts - np.cumsum(counts) + counts, counts)
