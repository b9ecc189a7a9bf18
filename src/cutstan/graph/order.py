"""The partial order of modules (Liu and Goudie, Rules 2, 5 and 6)."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from cutstan.graph.factor import Factor
from cutstan.graph.structure import Structure, get_lowest_bit


class Edge(NamedTuple):
    """`child` uses the nodes `shares` of `parent`. `fixed` is true if the DAG allows only this direction."""

    parent: str
    child: str
    shares: tuple[str, ...]
    fixed: bool


def find_module_links(structure: Structure, factors: Iterable[Factor]) -> dict[tuple[str, str], tuple[str, ...]]:
    """Returns, per (parent, child) pair of modules, the nodes that the child conditions on, re-infers or reads.

    Modules that only condition on the same upstream node are not linked (Rule 5).
    """
    module_indices, observer = structure.module_indices, structure.observer
    shared_nodes: dict[tuple[str, str], set[str]] = {}
    # A prior factor is not a module, so a module that uses one inherits its (module, node) dependencies.
    prior_dependencies: dict[str, set[tuple[str, str]]] = {}
    last_producer: dict[str, str] = {}
    for factor in factors:
        density_nodes = {*factor.infers, *factor.informing, *structure.observes.get(factor.name, ())}
        parent_nodes = {parent for node in density_nodes for parent in structure.parents[node]}
        dependencies = {(observer[node], node) for node in factor.covariates if node in parent_nodes}
        dependencies.update((last_producer[node], node) for node in factor.infers if node in last_producer)
        for node, producer in factor.given.items():
            if (
                node in parent_nodes or node in density_nodes
            ):  # excludes nodes needed only for a later module's influence
                dependencies.update(prior_dependencies.get(producer, [(producer, node)]))
        if factor.role == "prior":
            prior_dependencies[factor.name] = dependencies
        elif factor.role == "module":
            last_producer.update(dict.fromkeys(factor.infers, factor.name))
            for parent, node in sorted(dependencies, key=lambda dependency: module_indices[dependency[0]]):
                if module_indices[parent] < module_indices[factor.name]:
                    shared_nodes.setdefault((parent, factor.name), set()).add(node)
    return {pair: structure.sort_nodes(nodes) for pair, nodes in shared_nodes.items()}


def find_predecessors(structure: Structure, child: str, candidates: int) -> int:
    """Rule 2: the `candidates` (a bit set of modules) that the graph places before `child`.

    That holds for a module if an edge runs from a node of both modules to a node of `child` alone. As in Rules 5 and 6,
    what a module before both has inferred belongs to neither. One search serves all the candidates.
    """
    child_index, containing_modules = structure.module_indices[child], structure.containing_modules
    predecessors = 0
    # Per node, the candidates for which a path from the child's data reaches it without entering the candidate.
    reaching_candidates = dict.fromkeys(structure.observes[child], candidates)
    pending = list(reaching_candidates)
    while pending:
        node = pending.pop()
        excluding_candidates = reaching_candidates[node] & ~containing_modules[node]
        for parent in structure.parents[node]:
            if (observer := structure.observer.get(parent)) is not None:
                predecessors |= excluding_candidates & (
                    containing_modules[parent] if observer == child else 1 << structure.module_indices[observer]
                )
                continue
            first_module = get_lowest_bit(containing_modules[parent])
            eligible = (
                reaching_candidates[node]
                if child_index <= first_module
                else reaching_candidates[node] & (2 << first_module) - 1
            )
            predecessors |= eligible & excluding_candidates & containing_modules[parent]
            if (
                new_candidates := eligible
                & ~containing_modules[parent]
                & ~reaching_candidates.get(parent, 0)
                & ~predecessors
            ):
                reaching_candidates[parent] = reaching_candidates.get(parent, 0) | new_candidates
                pending.append(parent)
    return predecessors


def find_fixed_pairs(structure: Structure, pairs: Collection[tuple[str, str]]) -> set[tuple[str, str]]:
    """The (parent, child) `pairs` that Rule 2 allows in that direction only."""
    neighbours: dict[str, int] = {}
    for pair in pairs:
        for module, neighbour in (pair, pair[::-1]):
            neighbours[module] = neighbours.get(module, 0) | 1 << structure.module_indices[neighbour]
    predecessors = {
        module: find_predecessors(structure, module, candidates) for module, candidates in neighbours.items()
    }
    return {
        (parent, child)
        for parent, child in pairs
        if predecessors[child] >> structure.module_indices[parent] & 1
        and not predecessors[parent] >> structure.module_indices[child] & 1
    }
