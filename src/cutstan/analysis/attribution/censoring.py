"""Bounded parameters that represent observations, as in censoring, rounding and probit models.

No likelihood reads such a parameter. The observation is that it lies within its bounds. Its density, which is not
normalised over those bounds, is the likelihood of that observation.
"""

import numpy as np

from cutstan.analysis.attribution.ownership import Ownership
from cutstan.analysis.tracing.dataflow_graph import ELEMENT, NO_NODES, Mask, Nodes, find_reachable
from cutstan.analysis.tracing.trace import VariableNodes
from cutstan.errors import CutstanError
from cutstan.syntax.ast import Literal, Tilde
from cutstan.syntax.traversal import collect_names

# Name prefixes of the distributions whose support is positive.
_POSITIVE_FAMILIES = "beta chi_square exponential frechet gamma inv_ lognormal loglogistic rayleigh scaled_inv weibull"


def find_censoring_links(ownership: Ownership, rows: Nodes, variates: Nodes, is_unused: Nodes) -> tuple[Nodes, Nodes]:
    """Returns parallel arrays of censored parameter nodes and the observation nodes that they represent.

    `rows[i]` is a prior row of the parameter node `variates[i]`. `is_unused` marks nodes that no module depends on.
    """
    trace, links = ownership.trace, [(NO_NODES, NO_NODES)]
    bounded_variables = [
        variable for variable in trace.parameters.values() if variable.name in trace.bound_nodes and variable.size
    ]
    if not bounded_variables:
        return links[0]
    elementwise_ranks, dependency_ranks = (
        ownership.propagate_ranks(trace.dataflow.build_subgraph(ELEMENT, reverse=True))[1],
        ownership.propagate_ranks(ownership.consumer_graph)[1],
    )
    for variable in bounded_variables:
        is_in_variable = (variates >= variable.first_node) & (variates < variable.first_node + variable.size)
        prior_rows, nodes = rows[is_in_variable], variates[is_in_variable]
        bound_nodes, size_node = trace.bound_nodes[variable.name]
        offsets = nodes - variable.first_node
        needs_observation = is_unused[nodes] & _is_unnormalised(ownership, variable, prior_rows)
        # Prefer the observation that is the element's bound. Otherwise use the last one that its bounds, its size or
        # its density read.
        indirect_ranks = np.maximum(
            np.maximum(dependency_ranks[bound_nodes[offsets]], dependency_ranks[size_node]),
            dependency_ranks[ownership.node[prior_rows]],
        )
        ranks = np.where(
            elementwise_ranks[bound_nodes[offsets]] >= 0,
            elementwise_ranks[bound_nodes[offsets]],
            np.where(needs_observation, indirect_ranks, -1),
        )
        # A single module must give the full posterior, so it infers the parameter in any case.
        if len(ownership.steps) == 1 and len(ownership.ranked_observations):
            ranks[needs_observation & (ranks < 0)] = 0
        links.append((nodes[ranks >= 0], ownership.ranked_observations[ranks[ranks >= 0]]))
        if is_unused[variable.nodes].all() and (needs_observation & (ranks < 0)).any():
            _validate_observed(ownership, variable, prior_rows)
    return np.concatenate([pair[0] for pair in links]), np.concatenate([pair[1] for pair in links])


def _is_unnormalised(ownership: Ownership, variable: VariableNodes, rows: Nodes) -> Mask:
    """Returns, per row, whether the bounds may truncate a probability mass that depends on other parameters."""
    declared_type, sites = variable.declaration.type, ownership.trace.sites
    has_natural_bounds = declared_type.lower == Literal("0") and declared_type.upper in (None, Literal("1"))
    normalised_sites = [
        site_index
        for site_index in np.unique(ownership.site[rows])
        if isinstance(statement := sites[site_index].statement, Tilde)
        and (
            statement.truncation
            or (has_natural_bounds and statement.distribution.startswith(tuple(_POSITIVE_FAMILIES.split())))
        )
    ]
    parameters_read = find_reachable(ownership.operand_graph, ownership.node[rows], ownership.is_parameter)
    reads_other_parameters = bool(
        ((parameters_read < variable.first_node) | (parameters_read >= variable.first_node + variable.size)).any()
    )
    return ~np.isin(ownership.site[rows], normalised_sites) & reads_other_parameters


def _validate_observed(ownership: Ownership, variable: VariableNodes, rows: Nodes) -> None:
    """Raises CutstanError if the bounds of `variable` read data, which the caller has found to be unobserved."""
    trace, declared_type = ownership.trace, variable.declaration.type
    bound_dependencies = trace.transformed_data.slice_backward(
        collect_names([declared_type.lower, declared_type.upper])
    )[1]
    if names := [declaration.name for declaration in trace.program.data if declaration.name in bound_dependencies]:
        raise CutstanError(
            f"{variable.name} represents values censored at {', '.join(names)}, which no module observes.",
            ownership.get_site(rows[0]).statement.location,
            "Add it to a module's `observes`: a censoring time counts as observed. If this is a truncated prior, "
            "say so with T[ , ].",
        )
