"""Rejects likelihood rows whose module is ambiguous, although the attribution rules assign one."""

import numpy as np

from cutstan.analysis.attribution.ownership import Ownership
from cutstan.analysis.tracing.dataflow_graph import Nodes
from cutstan.errors import CutstanError
from cutstan.syntax.ast import If
from cutstan.syntax.traversal import walk


def validate_attribution(ownership: Ownership, censored_steps: Nodes) -> None:
    """Raises CutstanError for an ambiguous row. `censored_steps` observe the bounds of censored parameters."""
    if len(ownership.steps) > 1:
        _validate_likelihood_exists(ownership, censored_steps)
        _validate_single_density(ownership)
        _validate_branch_terms(ownership)


def _validate_likelihood_exists(ownership: Ownership, censored_steps: Nodes) -> None:
    """Rejects a module that has no likelihood row, but whose data are an argument of some density.

    In `mu ~ normal(y, 1)`, y would update mu in whichever module infers mu.
    """
    module_names = np.array([step.module.name for step in ownership.steps])
    modules_with_likelihood = module_names[np.concatenate([ownership.step[ownership.step >= 0], censored_steps])]
    last_step_read = np.concatenate([ownership.observer[ownership.ranked_observations], [-1]])[ownership.read_ranks[1]]
    reads_data_without_likelihood = (
        (last_step_read >= 0)
        & ~np.isin(module_names, modules_with_likelihood)[last_step_read]
        & ownership.reads_parameter
    )
    for row in np.flatnonzero(reads_data_without_likelihood)[:1]:
        name = ownership.format_data_elements(ownership.ranked_observations[ownership.read_ranks[1][[row]]]).partition(
            "["
        )[0]
        raise CutstanError(
            f"Module {module_names[last_step_read[row]]} observes {name}, but no term is a density of its data.",
            ownership.get_site(row).statement.location,
            f"If this is its likelihood, make {name} the variate. If it is a covariate, leave it out of the cut.",
        )


def _validate_single_density(ownership: Ownership) -> None:
    """Rejects a second density of an observation that reads a later module's data.

    A copula has this form, and could equally be a density of the later data.
    """
    is_likelihood = (ownership.step >= 0) & ~ownership.is_handwritten
    last_step_read = np.concatenate([ownership.observer[ownership.ranked_observations], [-1]])[ownership.read_ranks[1]]
    reads_later = is_likelihood & (last_step_read > ownership.step) & ownership.reads_parameter
    has_other_density = np.isin(ownership.observation, ownership.observation[is_likelihood & ~reads_later])
    for row in np.flatnonzero(reads_later & has_other_density)[:1]:
        raise ownership.make_indivisible_error(row, (ownership.step[row], last_step_read[row]))


def _validate_branch_terms(ownership: Ownership) -> None:
    """Rejects a term attributed only through its branch condition, if the `if` also holds another module's term.

    Under `if (censored[n])`, a term without a variate may belong with the other branch rather than with `censored`.
    """
    trace, is_likelihood = ownership.trace, ownership.step >= 0
    has_density = np.isin(ownership.observation, ownership.observation[is_likelihood & ~ownership.is_handwritten])
    is_indirectly_attributed = is_likelihood & ownership.is_handwritten & has_density & ownership.reads_parameter
    variable_indices = np.searchsorted(
        [variable.first_node for variable in trace.observed], ownership.observation, "right"
    )
    for site_index in np.unique(ownership.site[is_indirectly_attributed]):
        rows = np.flatnonzero(is_indirectly_attributed & (ownership.site == site_index))
        for branch in (site.statement for site in trace.sites if type(site.statement) is If):
            branch_node_ids = {id(node) for node in walk(branch)}
            if id(trace.sites[site_index].statement) in branch_node_ids:
                is_in_branch = np.array([id(site.statement) in branch_node_ids for site in trace.sites])[ownership.site]
                is_conflicting = (
                    is_likelihood
                    & is_in_branch
                    & ~np.isin(variable_indices, variable_indices[rows])
                    & ~np.isin(ownership.step, ownership.step[rows])
                )
                for conflicting_row in np.flatnonzero(is_conflicting)[:1]:
                    condition_step = ownership.get_step_name(ownership.step[rows[0]])
                    other_step = ownership.get_step_name(ownership.step[conflicting_row])
                    raise CutstanError(
                        f"This term could belong to {condition_step}, whose data select its branch, "
                        f"or to {other_step}, like another term of the same `if` statement.",
                        trace.sites[site_index].statement.location,
                        "Give it a variate that one of them observes, such as the censoring time.",
                    )
