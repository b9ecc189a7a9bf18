"""The structure of one program that can run any of several program slices, selected by auxiliary data."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from cutstan.analysis.tracing.dataflow_graph import NO_NODES, Nodes
from cutstan.analysis.tracing.trace import VariableNodes
from cutstan.codegen.slicing import ProgramSlice, Slicer, can_restrict, find_key_ranges
from cutstan.syntax.ast import For, While

TermKey = tuple[int, str]  # (site index of a term, name of its weight)


@dataclass(frozen=True)
class SliceTemplate:
    kept_sites: frozenset[int]  # statements that some slice runs
    guarded: frozenset[int | TermKey]  # statements and terms that omit some of their reached instances
    restricted_loops: frozenset[int]  # loops that omit iterations
    term_keys: tuple[TermKey, ...]
    split_terms: frozenset[TermKey]  # terms that omit rows
    whole_parameters: frozenset[str]  # parameters that are sampled as declared
    partial_parameters: frozenset[str]  # parameters of which only some elements are sampled
    conditioned_parameters: frozenset[str]  # constrained parameters with a partly given vector or matrix
    checked_variables: frozenset[str]  # transformed parameters that keep their constraints


def get_variable_nodes(parameter: VariableNodes, nodes: Nodes) -> Nodes:
    """Returns those of the sorted `nodes` that belong to `parameter`."""
    return nodes[nodes.searchsorted(parameter.first_node) : nodes.searchsorted(parameter.first_node + parameter.size)]


def find_whole_parameters(slicer: Slicer, program_slice: ProgramSlice) -> frozenset[str]:
    """Returns the names of the parameters whose elements are all free in `program_slice`."""
    parameters = slicer.trace.parameters.values()
    return frozenset(
        parameter.name
        for parameter in parameters
        if parameter.size and len(get_variable_nodes(parameter, program_slice.free_nodes)) == parameter.size
    )


def find_free_items(parameter: VariableNodes, free_nodes: Nodes) -> tuple[Nodes, Nodes]:
    """Returns the positions of the vectors or matrices of `parameter` with `free_nodes`, and a mask for each."""
    item_count = int(np.prod(parameter.shape[: len(parameter.declaration.type.array_sizes)]))
    element_indices, item_positions = np.divmod(
        get_variable_nodes(parameter, free_nodes) - parameter.first_node, item_count
    )
    unique_positions, item_indices = np.unique(item_positions, return_inverse=True)
    is_free = np.zeros((len(unique_positions), parameter.size // item_count), np.int64)
    is_free[item_indices, element_indices] = 1
    return unique_positions, is_free


def build_template(
    slicer: Slicer, program_slices: Sequence[ProgramSlice], masked_sites: Collection[int] = ()
) -> SliceTemplate:
    """Merges `program_slices` into one template.

    The rows of `masked_sites` are always selected by data, so that holding some out does not change the program text.
    """
    sites, ownership, parameters = slicer.sites, slicer.ownership, slicer.trace.parameters
    kept_sites = {site_index for program_slice in program_slices for site_index in program_slice.instances}
    term_keys = sorted({term_key for program_slice in program_slices for term_key in program_slice.rows})
    guarded: set[int | TermKey] = set()
    restricted_loops, split_terms, partial_parameters, conditioned_parameters = set(), set(), set(), set()
    whole_parameters = find_whole_parameters(slicer, program_slices[0])
    loops = [
        sites[index]
        for index in kept_sites
        if isinstance(sites[index].statement, For | While) and can_restrict(sites[index])
    ]
    other_parameters = [parameter for name, parameter in parameters.items() if name not in whole_parameters]
    # A statement, loop or term needs auxiliary data if any slice uses fewer instances, iterations or rows than it
    # would run unmodified. `Site` documents the layout of `runs`, `turns` and `rows`.
    for program_slice in program_slices:
        for site_index in kept_sites - guarded:
            site = sites[site_index]
            _, instance_counts = find_key_ranges(site.instances[1], program_slice.get_enclosing_iterations(site))
            if instance_counts.sum() != len(program_slice.instances.get(site_index, ())):
                guarded.add(site_index)
        for loop in loops:
            if loop.index not in restricted_loops:
                _, trip_counts = find_key_ranges(loop.iterations[1], program_slice.get_reached_instances(loop))
                if trip_counts.sum() != len(program_slice.iterations.get(loop.index, ())):
                    restricted_loops.add(loop.index)
        for term_key in term_keys:
            site, rows = sites[term_key[0]], program_slice.rows.get(term_key, NO_NODES)
            if term_key not in split_terms and (len(rows) or term_key not in guarded):
                instances = np.unique(ownership.instance[rows])
                reached_instances = program_slice.get_reached_instances(site)
                has_no_rows = site.rows[2][site.rows[0].searchsorted(reached_instances)] == 0
                has_no_sink = site.statement.sink is None if hasattr(site.statement, "sink") else True
                if len(instances) != len(reached_instances) - (has_no_rows.sum() if has_no_sink else 0):
                    guarded.add(term_key)
                if len(rows) != site.rows[2][site.rows[0].searchsorted(instances)].sum():
                    split_terms.add(term_key)
        for parameter in other_parameters:
            if len(get_variable_nodes(parameter, program_slice.free_nodes)):
                partial_parameters.add(parameter.name)
                if parameter.is_structured and not find_free_items(parameter, program_slice.free_nodes)[1].all():
                    conditioned_parameters.add(parameter.name)
    split_terms |= {
        term_key for term_key in term_keys if term_key[0] in masked_sites and sites[term_key[0]].rows[2].max() > 1
    }
    guarded |= {term_key for term_key in term_keys if term_key[0] in masked_sites}
    checked_variables = frozenset(program_slices[0].checked_variables) if len(program_slices) == 1 else frozenset()
    return SliceTemplate(
        frozenset(kept_sites),
        frozenset(guarded - split_terms),
        frozenset(restricted_loops),
        tuple(term_keys),
        frozenset(split_terms),
        whole_parameters,
        frozenset(partial_parameters),
        frozenset(conditioned_parameters),
        checked_variables,
    )
