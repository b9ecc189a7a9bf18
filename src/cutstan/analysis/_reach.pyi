from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

class Edges:
    def __init__(self, size: int, edges_by_kind: Sequence[NDArray[np.int32]]) -> None:
        """Each array of `edges_by_kind` holds source, target, source, target, ..."""

class Graph:
    def __init__(
        self,
        edges: Edges,
        max_edge_kind: int,
        reverse: bool,
        extra: Sequence[tuple[NDArray[np.int64], NDArray[np.int64]]],
    ) -> None:
        """A view of the edges of kinds up to `max_edge_kind`, plus the `extra` (sources, targets) edges."""

    def spread(
        self, seeds: NDArray[np.int64], labels: NDArray[np.int64], seeds_are_barriers: bool = False
    ) -> NDArray[Any]:
        """Returns per node the 32-bit label of the first seed that reaches it, or -1.

        If `seeds_are_barriers` is set, no label propagates through another seed.
        """

    def find_reachable(
        self,
        groups: NDArray[np.int64],
        seeds: NDArray[np.int64],
        output_mask: NDArray[np.bool_],
        barrier_mask: NDArray[np.bool_],
        max_result_size: int,
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns (group, node) for the nodes in `output_mask` that each run of equal `groups` reaches.

        The search does not follow edges out of the nodes in `barrier_mask`.
        """

    def predecessors(self, seeds: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns each node's predecessor on a shortest path from `seeds`, or -1. A seed is its own predecessor."""
