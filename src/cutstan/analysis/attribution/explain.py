"""Finds the source lines through which a module depends on a parameter."""

import numpy as np

from cutstan.analysis.attribution.dependence import Dependence
from cutstan.errors import Location


def find_dependency_lines(dependence: Dependence, step: int, parameter_node: int) -> list[Location]:
    """Returns the lines on a shortest path from `parameter_node` to the likelihood of `step`."""
    trace, ownership = dependence.trace, dependence.ownership
    predecessors = dependence.graph.predecessors(ownership.node[dependence.likelihood_rows[step]])
    instances = np.concatenate([site.instances[0] for site in trace.sites])
    site_indices = np.repeat(np.arange(len(trace.sites)), [site.instances.shape[1] for site in trace.sites])[
        np.argsort(instances)
    ]
    instances.sort()
    locations: dict[Location | None, None] = {}
    node = parameter_node
    while predecessors[node] not in (-1, node):
        previous_node, node = node, predecessors[node]
        if node > trace.root_node:  # a node belongs to the last statement instance that precedes it
            locations[trace.sites[site_indices[np.searchsorted(instances, node, "right") - 1]].statement.location] = (
                None
            )
        elif (
            ownership.is_parameter[node] and previous_node < trace.root_node
        ):  # the dependence is through a declared bound
            locations[dependence.find_parameter(node).declaration.location] = None
    return list(dict.fromkeys(location._replace(column=0) for location in locations if location))
