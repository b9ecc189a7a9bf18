"""Liu and Goudie's framework, and the space of belief updates, for a networkx DAG with no Stan program.

A partition maps each module's name to the nodes that it observes, most trusted first. All other nodes are parameters.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import networkx as nx

from cutstan.cut import Decision
from cutstan.errors import CutstanError, suggest_name
from cutstan.graph.factorize import factorise
from cutstan.graph.factors import Factorisation
from cutstan.graph.space import Space
from cutstan.graph.structure import Structure

Partition: TypeAlias = Mapping[str, Collection[Any]]


def modules(dag: nx.DiGraph[Any], partition: Partition) -> dict[str, nx.DiGraph[Any]]:
    """Rule 1: each module's data and their ancestors, stopping at other modules' data.

    Each node has a `role`: "observed", "parameter", or "covariate" for another module's data.
    """
    structure = _build_structure(dag, partition)
    graphs = {}
    for module, data in structure.observes.items():
        roles = dict.fromkeys(data, "observed") | dict.fromkeys(structure.find_ancestors(data), "parameter")
        edges = [(parent, node) for node in structure.sort_nodes(roles) for parent in structure.parents[node]]
        roles = {parent: "covariate" for parent, _ in edges} | roles
        graph: nx.DiGraph[Any] = nx.DiGraph()
        graph.add_nodes_from((node, {**dag.nodes[node], "role": roles[node]}) for node in structure.sort_nodes(roles))
        graph.add_edges_from((*edge, dag.edges[edge]) for edge in edges)
        graphs[module] = graph
    return graphs


def order(dag: nx.DiGraph[Any], partition: Partition) -> nx.DiGraph[str]:
    """Rules 2, 5 and 6: the ordering plot, with an edge from each parent module to its child.

    An edge has `shares`, the nodes passed along it, and `fixed`, which is false if only the order of `partition`
    determines its direction. The graph's `notes` report conflicts with Rule 2 and uninformative data.
    """
    factorisation = cut_distribution(dag, partition)
    order_graph: nx.DiGraph[str] = nx.DiGraph(notes=factorisation.notes)
    order_graph.add_nodes_from(partition)
    order_graph.add_edges_from(
        (edge.parent, edge.child, {"shares": edge.shares, "fixed": edge.fixed}) for edge in factorisation.edges
    )
    return order_graph


def split(partition: Partition, module: str, parts: Partition) -> dict[str, Collection[Any]]:
    """Sequential splitting (section 2.6): returns `partition` with `module` replaced by `parts`, most trusted first."""
    if module not in partition:
        raise CutstanError(f"There is no module {module} to split.", hint=suggest_name(module, partition))
    if duplicate_names := [name for name in parts if name in partition and name != module]:
        raise CutstanError(f"Two modules would be named {duplicate_names[0]}.")
    part_nodes = [node for data in parts.values() for node in _normalise_nodes(data)]
    if len(set(part_nodes)) < len(part_nodes) or set(part_nodes) != set(_normalise_nodes(partition[module])):
        raise CutstanError(f"The parts must divide the data of {module}, with each node in exactly one of them.")
    replacements = (parts if name == module else {name: data} for name, data in partition.items())
    return {name: data for replacement in replacements for name, data in replacement.items()}


def cut_distribution(
    dag: nx.DiGraph[Any],
    partition: Partition,
    *,
    prior_only: Iterable[Any] = (),
    influence: Mapping[str, float] | None = None,
    decisions: Mapping[Any, Decision] | None = None,
) -> Factorisation:
    """Rule 4 and Definition 5: the factors of the cut distribution, and its `formula()`."""
    structure = _build_structure(dag, partition)
    return factorise(structure, prior_only=_normalise_nodes(prior_only), influence=influence, decisions=decisions)


def updates(dag: nx.DiGraph[Any], partition: Partition, *, prior_only: Iterable[Any] = (), merge: bool = True) -> Space:
    """Returns the space of belief updates over these modules. Iteration is lazy and yields each posterior once."""
    prior_only = cut_distribution(dag, partition, prior_only=prior_only).prior_only
    return Space(_build_structure(dag, partition), prior_only=prior_only, merge=merge)


def _normalise_nodes(nodes: Iterable[Any]) -> tuple[Any, ...]:
    """Returns `nodes` without duplicates. A string is treated as a single node."""
    return (nodes,) if isinstance(nodes, str) else tuple(dict.fromkeys(nodes))


def _build_structure(dag: nx.DiGraph[Any], partition: Partition) -> Structure:
    """Validates `dag` and `partition`, and converts them to a Structure."""
    if not isinstance(dag, nx.DiGraph) or dag.is_multigraph():
        raise CutstanError(f"The graph must be a networkx DiGraph, not a {type(dag).__name__}.")
    if not nx.is_directed_acyclic_graph(dag):
        cycle = [str(edge[0]) for edge in nx.find_cycle(dag)]
        raise CutstanError(f"The graph has a cycle: {' -> '.join([*cycle, cycle[0]])}.")
    observes = {module: _normalise_nodes(data) for module, data in partition.items()}
    for module, data in observes.items():
        if not isinstance(module, str):
            raise CutstanError(f"A module's name must be a string, not {module!r}.")
        if not data:
            raise CutstanError(f"Module {module} observes nothing.")
        for node in data:
            if node not in dag:
                message = f"Module {module} observes {node}, which is not in the graph."
                raise CutstanError(message, hint=suggest_name(str(node), map(str, dag)))
    return Structure({node: tuple(dag.predecessors(node)) for node in dag}, observes)
