"""Dynamic slicing of the trace: a stage's parameters and target rows, and the statement instances that they need."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from cutstan.analysis.attribution.dependence import Dependence
from cutstan.analysis.tracing.dataflow_graph import EXECUTION, NO_NODES, Mask, Nodes, find_reachable
from cutstan.analysis.tracing.sites import Site, concatenate_ranges
from cutstan.syntax.ast import For, Range, While


def find_key_ranges(sorted_keys: Nodes, query_keys: Nodes) -> tuple[Nodes, Nodes]:
    """Returns the start index and the number of occurrences of each of `query_keys` in `sorted_keys`."""
    starts = sorted_keys.searchsorted(query_keys, "left")
    return starts, sorted_keys.searchsorted(query_keys, "right") - starts


def group_by_key(keys: Nodes, values: Nodes) -> dict[int, Nodes]:
    order = keys.argsort(kind="stable")
    keys, values = keys[order], values[order]
    starts = [0, *((keys[1:] != keys[:-1]).nonzero()[0] + 1).tolist(), len(keys)] if len(keys) else [0]
    return {int(keys[start]): values[start:end] for start, end in pairwise(starts)}


def has_static_trip_count(loop: Site | None) -> bool:
    """Whether data alone determine the trip counts of `loop` and of the loops around it."""
    return loop is None or (not loop.has_dynamic_trip_count and has_static_trip_count(loop.loop))


def can_restrict(loop: Site) -> bool:
    """Whether iterations of `loop` can be omitted: it must run over a range with a static trip count."""
    return has_static_trip_count(loop) and isinstance(getattr(loop.statement, "over", None), Range)


@dataclass(frozen=True, eq=False)
class ProgramSlice:
    """The trace nodes that one stage runs.

    `free_nodes` are the sampled parameter nodes and `given_nodes` the other ones that it reads. `rows` is keyed by site
    index and weight name (empty for weight 1); `instances` and `iterations` by site index. `checked_variables` are the
    transformed parameters whose constraints it enforces. `root` is the single iteration around the top-level
    statements.
    """

    free_nodes: Nodes
    given_nodes: Nodes
    rows: Mapping[tuple[int, str], Nodes]
    instances: Mapping[int, Nodes]
    iterations: Mapping[int, Nodes]
    checked_variables: Collection[str]
    root: Nodes

    def get_enclosing_iterations(self, site: Site) -> Nodes:
        """Returns the slice's iterations of the loop around `site`."""
        return self.iterations.get(site.loop.index, NO_NODES) if site.loop else self.root

    def get_reached_instances(self, site: Site) -> Nodes:
        """Returns all instances of `site` in those iterations, whether or not the slice needs them."""
        indices = concatenate_ranges(*find_key_ranges(site.instances[1], self.get_enclosing_iterations(site)))
        return site.instances[0][indices]  # type: ignore[no-any-return]


class Slicer:
    def __init__(self, dependence: Dependence) -> None:
        self.dependence, self.ownership, self.trace = dependence, dependence.ownership, dependence.trace
        dataflow, self.sites = self.trace.dataflow, self.trace.sites
        self.graph = dataflow.build_subgraph(EXECUTION)
        self.site_keys = dataflow.make_labels()  # 2 * site index for an instance, plus 1 for an iteration
        for site in self.sites:
            self.site_keys[site.instances[0]], self.site_keys[site.iterations[0]] = 2 * site.index, 2 * site.index + 1
        self.is_needed = (self.site_keys >= 0) | self.ownership.is_parameter
        self.prior_row_by_node = dataflow.make_labels()
        self.prior_row_by_node[self.ownership.node[dependence.prior_rows]] = dependence.prior_rows
        self.is_closure_node = (self.prior_row_by_node >= 0) | self.ownership.is_parameter
        self.bounds_graph_and_mask = (
            dataflow.build_subgraph(-1, extra=self.trace.transform_edges),
            np.ones(dataflow.node_count, bool),
        )
        self.unrestrictable_loops = [
            site for site in self.sites if isinstance(site.statement, For | While) and not can_restrict(site)
        ]

    def find_prior_closure(self, seeds: Nodes, is_closed: Mask) -> tuple[Nodes, Nodes]:
        """Returns the parameter nodes and prior rows reachable from `seeds`, stopping at `is_closed` nodes."""
        nodes = find_reachable(self.dependence.closure_graph, seeds, self.is_closure_node, is_closed)
        is_parameter = self.ownership.is_parameter[nodes]
        return nodes[is_parameter], self.prior_row_by_node[nodes[~is_parameter]].astype(np.int64)

    def compute_slice(
        self,
        free_nodes: Nodes,
        rows_by_weight: Mapping[str, Nodes],
        checked_variables: Collection[str] = (),
        extra_seeds: Iterable[Nodes] = (),
    ) -> ProgramSlice:
        """Returns the backward slice from `rows_by_weight`, the constraints of `checked_variables`, and `extra_seeds`.

        Its `given_nodes` are all parameter nodes that are read and not free, whether or not they have been inferred.
        """
        ownership = self.ownership
        seeds = [ownership.node[rows] for rows in rows_by_weight.values()] + [
            np.array([self.trace.constraint_check_nodes[variable_name] for variable_name in checked_variables], int)
        ]
        if self.trace.transform_edges:
            seeds.append(find_reachable(self.bounds_graph_and_mask[0], free_nodes, self.bounds_graph_and_mask[1]))
        nodes = find_reachable(self.graph, np.concatenate([*seeds, *extra_seeds]), self.is_needed)
        keys = self.site_keys[nodes]
        nodes_by_key = group_by_key(keys, nodes)
        read_parameters = nodes_by_key.pop(-1, NO_NODES)
        program_slice = ProgramSlice(
            free_nodes,
            np.setdiff1d(read_parameters, free_nodes, assume_unique=True),
            {
                (site_index, name): np.sort(group)
                for name, rows in rows_by_weight.items()
                for site_index, group in group_by_key(ownership.site[rows], rows).items()
            },
            instances := {key // 2: group for key, group in nodes_by_key.items() if key % 2 == 0},
            iterations := {key // 2: group for key, group in nodes_by_key.items() if key % 2},
            checked_variables,
            np.array([self.trace.root_node]),
        )
        # A loop that cannot be restricted runs all of its iterations.
        for loop in self.unrestrictable_loops:
            if loop.index in instances:
                loop_instances = (
                    instances[loop.index]
                    if has_static_trip_count(loop.loop)
                    else program_slice.get_reached_instances(loop)
                )
                iterations[loop.index] = loop.iterations[0][
                    concatenate_ranges(*find_key_ranges(loop.iterations[1], loop_instances))
                ]
        return program_slice
