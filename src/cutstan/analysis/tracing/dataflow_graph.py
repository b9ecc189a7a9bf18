"""The data-flow graph: a node per computed element, with edges to the nodes that it was computed from."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutstan._util.caching import cached_property
from cutstan.analysis._reach import Edges, Graph
from cutstan.errors import CutstanError

Nodes = NDArray[np.int64]
Mask = NDArray[np.bool_]

# Sentinel nodes for untracked values: constants, and data that no module observes. A join with another node is that
# node.
CONSTANT, UNOBSERVED = 0, 1
# Edge kinds, from the strongest dependence to the weakest: the matching element of an operand; one of many inputs of a
# reduction; an index or a condition; a statement that must also execute, although it contributes no value.
ELEMENT, REDUCTION, CONTROL, EXECUTION = range(4)

MAX_NODES = 200_000_000
NO_NODES: Nodes = np.empty(0, np.int64)
_NO_BARRIERS: Mask = np.empty(0, bool)


def make_graph_size_error() -> CutstanError:
    return CutstanError(
        f"One evaluation of this program computes more than {MAX_NODES:,} elements, the limit.",
        hint="Check the sizes and the loop bounds, and vectorise the longest loops.",
    )


def _collapse_broadcast(nodes: Any) -> Nodes:
    """Returns `nodes` with each broadcast axis reduced to length one."""
    nodes = np.asarray(nodes)
    if 0 in nodes.strides:
        nodes = nodes[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in nodes.strides)]
    return nodes  # type: ignore[no-any-return]


def is_tracked(nodes: Any) -> bool:
    """Returns whether any of `nodes` is other than CONSTANT and UNOBSERVED."""
    return bool(_collapse_broadcast(nodes).max(initial=CONSTANT) > UNOBSERVED)


class DataflowGraph:
    def __init__(self) -> None:
        self.node_count = 2
        self.has_imprecise_index = False  # whether an unknown index was approximated by the entire container
        self.has_nan_data = False
        self.edges = [array("i") for _ in range(4)]  # per kind: source, target, source, target, ...

    def add_node(self) -> int:
        self.node_count += 1
        return self.node_count - 1

    def add_nodes(self, shape: tuple[int, ...]) -> Nodes:
        start = self.node_count
        self.node_count += int(np.prod(shape, dtype=float))
        if self.node_count > MAX_NODES:
            raise make_graph_size_error()
        return np.arange(start, self.node_count).reshape(shape)

    def add_edges(self, kind: int, sources: Any, targets: Any) -> None:
        """Adds edges between two arrays of nodes, broadcast together."""
        sources, targets = np.broadcast_arrays(sources, targets)
        is_nonconstant = targets > CONSTANT
        self.edges[kind].frombytes(
            np.stack([sources[is_nonconstant], targets[is_nonconstant]], axis=1, dtype=np.int32).tobytes()
        )

    def join(self, first: int, second: int) -> int:
        """Returns a node that depends on both `first` and `second`, reusing one of them where possible."""
        if first <= UNOBSERVED or second <= UNOBSERVED or first == second:
            return first if first > second else second
        node = self.node_count
        self.node_count = node + 1
        self.edges[ELEMENT].extend((node, first, node, second))
        return node

    def add_control_dependence(self, value: int, control: int) -> int:
        """Returns a node with a data dependence on `value` and a control dependence on `control`."""
        if control <= UNOBSERVED:
            return value
        node = self.add_node()
        self.edges[ELEMENT].extend((node, value))
        self.edges[CONTROL].extend((node, control))
        return node

    def add_elementwise_control(self, values: Nodes, control: Any) -> Nodes:
        if not is_tracked(control):
            return values
        nodes = self.add_nodes(values.shape)
        self.add_edges(ELEMENT, nodes, values)
        self.add_edges(CONTROL, nodes, control)
        return nodes

    def join_elementwise(self, shape: tuple[int, ...], operands: Sequence[Any]) -> Nodes:
        """Joins the node arrays in `operands` element by element, broadcast to `shape`."""
        operands = [_collapse_broadcast(nodes) for nodes in operands]
        tracked_nodes = [nodes for nodes in operands if is_tracked(nodes)]
        if len(tracked_nodes) > 1:
            joined_nodes = self.add_nodes(np.broadcast_shapes(*(nodes.shape for nodes in tracked_nodes)))
            for nodes in tracked_nodes:
                self.add_edges(ELEMENT, joined_nodes, nodes)
        elif tracked_nodes:
            joined_nodes = tracked_nodes[0]
        else:
            joined_nodes = np.asarray(max((nodes.max(initial=CONSTANT) for nodes in operands), default=CONSTANT))
        return joined_nodes if joined_nodes.shape == shape else np.broadcast_to(joined_nodes, shape)

    def merge(self, nodes: Any) -> int:
        """Returns one node that depends on all of `nodes`."""
        nodes = _collapse_broadcast(nodes)
        if nodes.size <= 32:
            tracked_nodes = [node for node in nodes.ravel().tolist() if node > UNOBSERVED]
            if len(tracked_nodes) > 1:
                self.edges[REDUCTION].extend(
                    [endpoint for node in tracked_nodes for endpoint in (self.node_count, node)]
                )
                return self.add_node()
        elif is_tracked(nodes):
            self.add_edges(REDUCTION, self.node_count, nodes)
            return self.add_node()
        return int(nodes.max(initial=CONSTANT))

    def merge_last_axis(self, nodes: Nodes) -> Nodes:
        """Merges `nodes` along the last axis, as a reduction does."""
        distinct_nodes = _collapse_broadcast(nodes)
        if is_tracked(distinct_nodes):
            merged_nodes = self.add_nodes(distinct_nodes.shape[:-1])
            self.add_edges(REDUCTION, merged_nodes[..., None], distinct_nodes)
        else:
            merged_nodes = distinct_nodes.max(axis=-1, initial=CONSTANT)
        return np.broadcast_to(merged_nodes, nodes.shape[:-1])

    @cached_property
    def _packed_edges(self) -> Edges:
        try:
            packed_edges = Edges(self.node_count, [np.frombuffer(edges, np.int32) for edges in self.edges])
        except OverflowError:
            raise make_graph_size_error() from None
        for edges in self.edges:
            del edges[:]
        return packed_edges

    def build_subgraph(
        self, max_edge_kind: int, *, reverse: bool = False, extra: Sequence[tuple[Nodes, Nodes]] = ()
    ) -> Graph:
        """Returns the subgraph of kinds up to `max_edge_kind`, plus the `extra` (sources, targets) edges.

        No edge may be added after the first call.
        """
        graph = Graph(self._packed_edges, max_edge_kind, reverse, extra)
        assert not any(self.edges)
        return graph

    def make_labels(self) -> NDArray[Any]:
        """Returns a label array of -1 per node. Labels have 32 bits because they dominate the memory use."""
        return np.full(self.node_count, -1, np.int32)

    def make_mask(self, *node_sets: Any) -> Mask:
        node_mask = np.zeros(self.node_count, bool)
        for nodes in node_sets:
            node_mask[nodes] = True
        return node_mask


class UntrackedGraph(DataflowGraph):
    """Records nothing: every value gets the node CONSTANT."""

    def add_node(self) -> int:
        return CONSTANT

    def add_nodes(self, shape: tuple[int, ...]) -> Nodes:
        return np.broadcast_to(CONSTANT, shape)

    def add_edges(self, kind: int, sources: Any, targets: Any) -> None:
        pass

    def join_elementwise(self, shape: tuple[int, ...], operands: Sequence[Any]) -> Nodes:
        return self.add_nodes(shape)

    def merge(self, nodes: Any) -> int:
        return CONSTANT


def find_reachable_by_group(
    graph: Graph, groups: Nodes, seeds: Nodes, output_mask: Mask, barrier_mask: Mask = _NO_BARRIERS
) -> tuple[Nodes, Nodes]:
    """Returns (group, node) for the nodes in `output_mask` that are reachable from each group of seeds.

    The result is sorted by group. The search does not follow edges out of the nodes in `barrier_mask`.
    """
    order = np.argsort(groups, kind="stable")
    try:
        return graph.find_reachable(groups[order], seeds[order], output_mask, barrier_mask, MAX_NODES)
    except OverflowError:
        raise make_graph_size_error() from None


def find_reachable(graph: Graph, seeds: Nodes, output_mask: Mask, barrier_mask: Mask = _NO_BARRIERS) -> Nodes:
    """Returns the sorted nodes in `output_mask` that are reachable from `seeds`."""
    return np.sort(graph.find_reachable(np.zeros(len(seeds), np.int64), seeds, output_mask, barrier_mask, MAX_NODES)[1])


def propagate_label_range(
    graph: Graph, seeds: Nodes, low_labels: Nodes, high_labels: Nodes, seeds_are_barriers: bool = False
) -> tuple[Nodes, Nodes]:
    """Returns per node the minimum low label and the maximum high label of the seeds that reach it, or -1."""
    ascending_order, descending_order = np.argsort(low_labels, kind="stable"), np.argsort(-high_labels, kind="stable")
    return graph.spread(seeds[ascending_order], low_labels[ascending_order], seeds_are_barriers), graph.spread(
        seeds[descending_order], high_labels[descending_order], seeds_are_barriers
    )
