"""Finds hand-written truncation constants, and attributes them to the variates that they normalise."""

from typing import Any

import numpy as np

from cutstan.analysis.passes.split_terms import Term
from cutstan.analysis.tracing.dataflow_graph import NO_NODES, Nodes
from cutstan.analysis.tracing.densities import BUILT_IN
from cutstan.analysis.tracing.sites import Site, concatenate_ranges
from cutstan.analysis.tracing.trace import Trace
from cutstan.syntax import builtin_tables
from cutstan.syntax.ast import Call, Statement, Tilde
from cutstan.syntax.traversal import CDF_SUFFIXES, DENSITY_SUFFIXES, walk


def _get_density_signature(statement: Statement) -> Any:
    """Returns (family, arguments) if `statement` adds one density or one censored tail probability, else None."""
    if isinstance(statement, Tilde):
        return statement.distribution, statement.arguments
    if isinstance(statement, Term) and not statement.summand.is_negative:
        call = statement.summand.value
        if isinstance(call, Call) and builtin_tables.get_density_family(call.name):
            return builtin_tables.get_density_family(call.name), call.arguments[1:]
    return None


def find_subtracted_tails(statement: Statement) -> set[Any]:
    """Returns (family, arguments) of each log tail probability that `statement` subtracts, if it has no density."""
    if not (isinstance(statement, Term) and statement.summand.is_negative):
        return set()
    calls = [node for node in walk(statement.summand.value) if type(node) is Call]
    if any(call.name.endswith(DENSITY_SUFFIXES) for call in calls):
        return set()
    return {
        (call.name.rpartition("_")[0], call.arguments[1:])
        for call in calls
        if call.name.endswith((*CDF_SUFFIXES, "_cdf"))
    }


def find_truncation_constants(trace: Trace) -> Nodes:
    """Returns density table records that give each constant's rows the variates of the density it normalises."""
    term_sites = [site for site in trace.sites if site.rows.size]
    tails = {site: signatures for site in term_sites if (signatures := find_subtracted_tails(site.statement))}
    records = [np.empty((0, 3), np.int64)]
    for site in tails:
        if densities := _find_normalised_densities(site, term_sites, tails):
            records.append(_build_density_records(trace, site, densities))
    return np.concatenate(records)


def _find_normalised_densities(site: Site, term_sites: list[Site], tails: dict[Site, set[Any]]) -> list[Site]:
    """Returns the densities that `site` normalises: those in its statement, else its loop, else the preceding one.

    If several remain, all are returned, and attribution fails later if they are in different modules.
    """
    densities = [candidate for candidate in term_sites if _get_density_signature(candidate.statement)]
    matching_densities = [
        candidate for candidate in densities if _get_density_signature(candidate.statement) in tails[site]
    ]
    group = getattr(site.statement, "group", None)
    statement_densities = [candidate for candidate in densities if getattr(candidate.statement, "group", None) == group]
    if local_densities := statement_densities or [
        candidate for candidate in densities if site.loop and candidate.loop is site.loop
    ]:
        return [candidate for candidate in local_densities if candidate in matching_densities] or local_densities
    previous_site = term_sites[term_sites.index(site) - 1]
    if previous_site.index > site.index or previous_site not in densities:
        return matching_densities
    earlier_matches = (candidate for candidate in matching_densities if candidate.index < previous_site.index)
    return [
        previous_site,
        *(candidate for candidate in earlier_matches if term_sites[term_sites.index(candidate) + 1] not in tails),
    ]


def _build_density_records(trace: Trace, site: Site, densities: list[Site]) -> Nodes:
    """Returns a (node, variate, role) record for each row of `site`, with the variates of `densities`."""
    dataflow, density_table = trace.dataflow, trace.densities.get_record_table()
    all_instances = np.sort(
        np.concatenate([[dataflow.node_count], *(traced_site.instances[0] for traced_site in trace.sites)])
    )
    variates, iterations = NO_NODES, NO_NODES
    for density in densities:
        # Density nodes are created last: directly before the statement's rows or, if it has one row, before the next
        # statement instance.
        instances, starts, counts = density.rows
        ends = density_table[:, 0].searchsorted(
            np.where(starts == instances, all_instances[all_instances.searchsorted(instances, "right")], starts)
        )
        variates = np.concatenate(
            [variates, density_table[np.maximum(concatenate_ranges(ends - counts, counts), 0), 1]]
        )
        iterations = np.concatenate([iterations, np.repeat(density.instances[1], counts)])
    row_variates: Any = variates
    # Unless the rows correspond one to one, use all the variates of the same loop iteration.
    if not (len(densities) == 1 and np.array_equal(densities[0].rows[2], site.rows[2])):
        order = iterations.argsort(kind="stable")
        range_starts, range_ends = (
            iterations[order].searchsorted(site.instances[1], "left"),
            iterations[order].searchsorted(site.instances[1], "right"),
        )
        all_variates_node = dataflow.merge(variates)
        pooled_nodes = [
            dataflow.merge(variates[order[start:end]]) if start < end else all_variates_node
            for start, end in zip(range_starts, range_ends, strict=True)
        ]
        row_variates = np.repeat(pooled_nodes, site.rows[2])
    return np.stack(np.broadcast_arrays(site.get_row_nodes(), row_variates, BUILT_IN), axis=1)
