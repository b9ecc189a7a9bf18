"""Terms that read only parameters and have no variate: Jacobians, hand-written priors and normalising constants.

Such a term is a prior, unless it is clearly part of a likelihood. If it could be either, and the choice would change
the posterior, CutstanError is raised.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from cutstan.analysis.attribution.ownership import PRIOR, Ownership
from cutstan.analysis.attribution.truncation import find_subtracted_tails
from cutstan.analysis.passes.split_terms import Summand, Term
from cutstan.analysis.passes.type_inference import get_dimensions
from cutstan.analysis.tracing.dataflow_graph import NO_NODES, Mask, Nodes, find_reachable, find_reachable_by_group
from cutstan.analysis.tracing.sites import Site
from cutstan.analysis.tracing.trace import Trace
from cutstan.errors import CutstanError
from cutstan.syntax import builtin_tables
from cutstan.syntax.ast import Assignment, Call, Declaration, Index, Name, Tilde
from cutstan.syntax.traversal import collect_assigned_names, collect_names, rewrite, walk


class Ambiguity(NamedTuple):
    """Rows that may belong to a later step than their parameters do.

    The later step is `step` if set, else the first to infer a variate of the rows `adjacent_priors`, else any step.
    `reads` is the condition under which the rows are ambiguous: they read "only" parameters of earlier steps, "any"
    such parameter, or "both" such parameters and those of the later step.
    """

    rows: Nodes
    reads: Literal["only", "any", "both"]
    step: int = -1
    adjacent_priors: Nodes = NO_NODES


def attribute_unattributed_rows(ownership: Ownership) -> list[Ambiguity]:
    """Reassigns rows that are part of a likelihood to its step, in place, and returns the possible ambiguities."""
    ambiguities: list[Ambiguity] = []
    is_unattributed, is_likelihood = (ownership.step == PRIOR) & ~ownership.has_prior, ownership.step >= 0
    handwritten_steps = np.unique(ownership.step[is_likelihood & ownership.is_handwritten & ownership.reads_parameter])
    for site_index in np.unique(ownership.site[is_unattributed]):
        site, rows = ownership.trace.sites[site_index], np.flatnonzero(is_unattributed & (ownership.site == site_index))
        if isinstance(site.statement, Term) and site.statement.is_transform_jacobian:
            continue  # certainly part of a prior
        if names := ownership.find_unobserved_variate_data(rows[0]):
            raise ownership.make_unobserved_error(rows[0], ", ".join(names))
        if isinstance(statement := site.statement, Tilde):
            name = ownership.trace.scope.get_density_name(statement.distribution)
            statement = Term(Summand(Call(name, (statement.variate, *statement.arguments))), 0)
        if isinstance(statement, Term):
            ambiguities += _attribute_term(ownership, site, statement, rows, is_likelihood, handwritten_steps)
    return ambiguities


def _attribute_term(
    ownership: Ownership, site: Site, term: Term, rows: Nodes, is_likelihood: Mask, handwritten_steps: Nodes
) -> Iterator[Ambiguity]:
    """Assigns the `rows` of `term` to a likelihood if the evidence suffices, and yields the remaining ambiguities."""
    trace, iterations = ownership.trace, _get_row_iterations(ownership, site.loop)
    sources = _collect_source_expressions(trace, term)
    function_names = [node.name for node in walk(sources) if type(node) is Call]
    # Neighbours are the rows of the same source statement or inlined function (a negative `group`).
    is_neighbour = np.isin(
        ownership.site,
        [other_site.index for other_site in trace.sites if getattr(other_site.statement, "group", None) == term.group],
    )
    # Evidence against a prior: its parameters already have priors, it is the probability of an event, or a loop repeats
    # it unchanged. Rows of the same loop iteration then count as neighbours too.
    statement_nodes = (
        ownership.node[is_neighbour & (ownership.step == PRIOR) & ~ownership.has_prior]
        if term.group
        else ownership.node[rows]
    )
    has_priors_already = ownership.has_own_prior[
        find_reachable(ownership.operand_graph, statement_nodes, ownership.is_parameter)
    ].all()
    is_probability = any(name.endswith(("pmf", "cdf")) or name.startswith(("Phi", "erf")) for name in function_names)
    is_loop_invariant = site.loop and not collect_names(term.summand) & _find_loop_variant_names(site.loop)
    if (
        site.loop
        and (has_priors_already or is_probability or is_loop_invariant)
        and not (is_neighbour & is_likelihood).any()
    ):
        is_neighbour |= np.isin(iterations, iterations[rows])
    neighbour_rows = np.flatnonzero(is_neighbour & is_likelihood)
    is_likelihood_part = term.group < 0 or site.loop is not None or bool(ownership.is_handwritten[neighbour_rows].any())
    is_tail, size_steps = bool(find_subtracted_tails(term)), _find_steps_by_size(ownership, sources, handwritten_steps)
    last_size_step = max(size_steps, default=-1)
    is_normalising_constant = (
        is_tail
        or last_size_step >= 0
        or site.loop
        or any(name.startswith(("log", "lgamma", "lbeta")) for name in function_names)
    )
    # First rule: the term joins the likelihood of its neighbours, if they are all in one step.
    if neighbour_rows.size:
        first_rows, last_rows = _find_neighbour_range(ownership, iterations, rows, neighbour_rows)
        earliest_steps, latest_steps = ownership.step[first_rows], ownership.step[last_rows]
        is_single_step = (earliest_steps == latest_steps).all()
        if is_single_step and (is_likelihood_part or is_tail):
            ownership.step[rows], ownership.observation[rows] = earliest_steps, ownership.observation[first_rows]
            if not is_normalising_constant and term.group >= 0:
                yield Ambiguity(rows, "only", int(latest_steps.max()))
            return
        if term.group < 0:
            row = np.argmax(earliest_steps != latest_steps)
            raise ownership.make_indivisible_error(
                rows[row], (earliest_steps[row], latest_steps[row]), "the data of both"
            )
        if is_single_step or (is_likelihood_part and is_normalising_constant):
            yield Ambiguity(rows, "only", int(latest_steps.max()))
    elif (prior_rows := np.flatnonzero(is_neighbour & ownership.has_prior)).size:
        yield Ambiguity(rows, "only", adjacent_priors=prior_rows)
    # Second rule: the term joins the only step whose observation count it reads, as in `-N * log(sigma)`.
    if (
        has_priors_already
        and len(size_steps) == 1
        and not neighbour_rows.size
        and (step_rows := np.flatnonzero(ownership.step == last_size_step)).size
    ):
        ownership.step[rows], ownership.observation[rows] = last_size_step, ownership.observation[step_rows[0]]
        return
    # Otherwise it remains a prior, subject to `validate_ambiguities`.
    if last_size_step >= 0:
        yield Ambiguity(rows, "any", last_size_step)
    data_names = {declaration.name for declaration in trace.program.data} - _collect_parameter_size_names(trace)
    if is_probability or (has_priors_already and collect_names(sources) & data_names):
        yield Ambiguity(rows, "any")
    for step in handwritten_steps[-1:]:
        yield Ambiguity(rows, "both", int(step))


def _find_loop_variant_names(loop: Site) -> set[str]:
    return {getattr(loop.statement, "variable", "")} | collect_assigned_names(loop.statement)


def _get_row_iterations(ownership: Ownership, loop: Site | None) -> Nodes:
    """Returns, per row, the iteration of `loop` in which it ran, at any nesting depth; 0 outside the loop."""
    if loop is None:
        return np.zeros(len(ownership.site), np.int64)
    loop_node_ids = {id(node) for node in walk(loop.statement)}
    is_in_loop = np.array([id(site.statement) in loop_node_ids for site in ownership.trace.sites])[ownership.site]
    return np.where(is_in_loop, loop.iterations[0][loop.iterations[0].searchsorted(ownership.instance) - 1], 0)


def _find_neighbour_range(
    ownership: Ownership, iterations: Nodes, rows: Nodes, neighbour_rows: Nodes
) -> tuple[Nodes, Nodes]:
    """Returns, per row, the neighbour rows with the first and the last step.

    Only neighbours in the same loop iteration count, if there are any.
    """
    neighbour_rows = neighbour_rows[np.lexsort((ownership.step[neighbour_rows], iterations[neighbour_rows]))]
    starts, ends = (
        iterations[neighbour_rows].searchsorted(iterations[rows], "left"),
        iterations[neighbour_rows].searchsorted(iterations[rows], "right"),
    )
    steps, has_neighbour = ownership.step[neighbour_rows], starts < ends
    first_rows = neighbour_rows[np.where(has_neighbour, starts, steps.argmin())]
    last_rows = neighbour_rows[np.where(has_neighbour, ends - 1, steps.argmax())]
    return first_rows, last_rows


def _collect_source_expressions(trace: Trace, term: Term) -> list[Any]:
    """Returns `term` and the expressions transitively assigned to its variables, with indices removed."""
    program = trace.program
    statements = walk((program.transformed_data, program.transformed_parameters, program.model))
    pending = [
        statement for statement in statements if type(statement) in (Assignment, Declaration) and statement.value
    ]
    expressions: list[Any] = [term.summand]
    while definitions := [
        statement
        for statement in pending
        if collect_assigned_names(statement) & collect_names(_strip_indices(expressions))
    ]:
        pending = [statement for statement in pending if statement not in definitions]
        expressions += [statement.value for statement in definitions]
    return _strip_indices(expressions)


def _strip_indices(trees: list[Any]) -> list[Any]:
    return [rewrite(tree, lambda node: node.base if type(node) is Index else node) for tree in trees]


def _collect_parameter_size_names(trace: Trace) -> set[str]:
    return collect_names([get_dimensions(variable.declaration.type) for variable in trace.parameters.values()])


def _find_steps_by_size(ownership: Ownership, sources: list[Any], handwritten_steps: Nodes) -> set[int]:
    """Returns the steps whose number of observations is read by the expressions `sources`."""
    trace, steps = ownership.trace, set[int]()
    scalar_names = collect_names(sources) & {
        declaration.name for declaration in trace.program.data if not get_dimensions(declaration.type)
    }
    size_arguments = {
        node.arguments[0] for node in walk(sources) if type(node) is Call and node.name in builtin_tables.SIZE_FUNCTIONS
    }
    for variable in trace.observed:
        observers = set(ownership.observer[variable.first_node : variable.first_node + variable.size].tolist()) - {-1}
        size_names = scalar_names & collect_names(get_dimensions(variable.declaration.type))
        if Name(variable.name) in size_arguments or (
            size_names if observers & set(handwritten_steps) else size_names - _collect_parameter_size_names(trace)
        ):
            steps |= observers
    return steps


def validate_ambiguities(
    ownership: Ownership, ambiguities: list[Ambiguity], first_steps: Nodes, last_steps: Nodes
) -> None:
    """Raises CutstanError for the first of `ambiguities` that would change the posterior.

    `first_steps` and `last_steps` are the earliest and the latest step that depend on each node.
    """
    for rows, reads, step, adjacent_priors in ambiguities:
        reading_rows, parameter_nodes = find_reachable_by_group(
            ownership.operand_graph, rows, ownership.node[rows], ownership.is_parameter
        )
        if adjacent_priors.size:
            step = int(first_steps[ownership.find_prior_variates(adjacent_priors)[1]].min(initial=len(ownership.steps)))
        later_step = step if step >= 0 else first_steps[parameter_nodes] + 1
        is_ambiguous = (first_steps[parameter_nodes] < later_step) & (
            (last_steps[parameter_nodes] >= later_step) | bool(adjacent_priors.size)
        )
        if reads == "both":
            is_ambiguous &= np.isin(reading_rows, reading_rows[first_steps[parameter_nodes] == step])
        elif reads == "only":
            is_ambiguous &= ~np.isin(
                reading_rows,
                reading_rows[first_steps[parameter_nodes] > first_steps[parameter_nodes[is_ambiguous]].max(initial=-1)],
            )
        for index in np.flatnonzero(is_ambiguous)[:1]:
            earlier_name, later_name = (
                ownership.get_step_name(first_steps[parameter_nodes[index]]),
                ownership.get_step_name(step if step >= 0 else last_steps[parameter_nodes[index]]),
            )
            raise CutstanError(
                f"This term has no variate, so it could be part of a prior in {earlier_name} "
                f"or of a density in {later_name}.",
                ownership.get_site(reading_rows[index]).statement.location,
                "Say what it is a density of: move it, with the rest of that density, into a function that ends in "
                "_lpdf; use T[ , ] for a truncation; or list a count or time that it reads in `observes`.",
            )
