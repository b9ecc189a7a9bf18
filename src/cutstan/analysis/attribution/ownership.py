"""Attributes each row of the log density to the observations, or else the parameters, that it is a density of.

A row is one scalar contribution to the target: one element of one execution of a term.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cutstan._util.caching import cached_property
from cutstan.analysis.attribution.observations import Step, format_elements
from cutstan.analysis.attribution.truncation import find_truncation_constants
from cutstan.analysis.passes.split_terms import Term
from cutstan.analysis.tracing.dataflow_graph import (
    CONTROL,
    ELEMENT,
    NO_NODES,
    REDUCTION,
    UNOBSERVED,
    Mask,
    Nodes,
    find_reachable,
    find_reachable_by_group,
    propagate_label_range,
)
from cutstan.analysis.tracing.densities import BUILT_IN
from cutstan.analysis.tracing.sites import Site, concatenate_ranges
from cutstan.analysis.tracing.trace import Trace
from cutstan.errors import CutstanError
from cutstan.syntax.ast import Call, Statement, Tilde
from cutstan.syntax.traversal import DENSITY_SUFFIXES, collect_names, get_assigned_roots, get_defined_name, walk

PRIOR, NO_OWNER = -1, -2


class IndivisibleTermError(CutstanError):
    """A term that two modules share. Inlining the user-defined `function`, if set, may separate it."""

    function = ""


class Ownership:
    """The rows of the log density, as parallel arrays.

    Per row: `node` is its data-flow node; `site`, `instance` and `iteration` are its statement, the execution of that
    statement and the loop iteration; `index` is its offset within that execution; `step` is the step that observes it,
    PRIOR, or NO_OWNER for a constant; `observation` is the observed node that it is a density of, or -1. `has_prior`
    marks rows that contain a density of parameters, and `is_handwritten` rows with no density of parameters or
    observations.

    Per node: `observer` is the step that observes it, or -1.
    """

    def __init__(self, trace: Trace, steps: Sequence[Step]) -> None:
        self.trace, self.steps, dataflow = trace, steps, trace.dataflow
        self._build_row_arrays()
        self.density_table = density_table = np.concatenate(
            [find_truncation_constants(trace), trace.densities.get_record_table()]
        )
        self.observer = self._map_observers()
        # `consumer_graph` leads from a node to the nodes computed from it, and
        # `operand_graph` to its operands. The value graphs omit dependence through indices and conditions.
        self.value_consumer_graph = dataflow.build_subgraph(REDUCTION, reverse=True)
        self.consumer_graph = dataflow.build_subgraph(CONTROL, reverse=True)
        self.value_operand_graph, self.operand_graph = (
            dataflow.build_subgraph(REDUCTION),
            dataflow.build_subgraph(CONTROL),
        )
        self.is_parameter = dataflow.make_mask(trace.parameter_nodes)
        # An observation's rank is its index in step order, so the minimum and maximum ranks that reach a node bound the
        # steps that it reads.
        observed_nodes = np.flatnonzero(self.observer >= 0)
        self.ranked_observations = observed_nodes[np.argsort(self.observer[observed_nodes], kind="stable")]
        self.reads_parameter = self._mark_reachable(self.consumer_graph, trace.parameter_nodes)[self.node]
        self.is_from_parameter = self._mark_reachable(self.value_consumer_graph, trace.parameter_nodes)
        self.is_from_data = self._mark_reachable(self.value_consumer_graph, self.ranked_observations)
        self._assign_rows(density_table)

    def _build_row_arrays(self) -> None:
        sites = [site for site in self.trace.sites if site.rows.size]
        # One column per execution of a term: its instance, its first row node and its row count.
        rows = np.concatenate([np.empty((3, 0), np.int64), *(site.rows for site in sites)], axis=1)
        execution_counts = [site.rows.shape[1] for site in sites]
        site_indices = np.repeat([site.index for site in sites], execution_counts).astype(np.int64)
        iterations = np.concatenate(
            [NO_NODES, *(site.instances[1][np.searchsorted(site.instances[0], site.rows[0])] for site in sites)]
        )
        self.node = concatenate_ranges(rows[1], rows[2])
        self.site, self.iteration, self.instance, first_nodes = (
            np.repeat(column, rows[2]) for column in (site_indices, iterations, rows[0], rows[1])
        )
        self.index = self.node - first_nodes

    def _map_observers(self) -> Nodes:
        """Returns the observing step of each node, or -1. Raises CutstanError if two steps observe one node."""
        observer = self.trace.dataflow.make_labels()
        for step_index, step in enumerate(self.steps):
            if (duplicates := step.nodes[(observer[step.nodes] >= 0)]).size:
                other_step = self.steps[observer[duplicates[0]]]
                variable = next(
                    candidate
                    for candidate in self.trace.observed
                    if candidate.first_node + candidate.size > duplicates[0]
                )
                raise CutstanError(
                    f"{self.format_data_elements(duplicates)} is observed by both {other_step.name} and {step.name}.",
                    variable.declaration.location,
                    "Each observation belongs to one module: remove it from one `observes`.",
                )
            observer[step.nodes] = step_index
        return observer

    def format_data_elements(self, nodes: Nodes) -> str:
        nodes = np.unique(nodes)
        parts = (
            (variable, nodes[(nodes >= variable.first_node) & (nodes < variable.first_node + variable.size)])
            for variable in self.trace.observed
        )
        return ", ".join(format_elements(variable, part) for variable, part in parts if part.size)

    def _mark_reachable(self, graph: Any, seeds: Nodes) -> Mask:
        return graph.spread(seeds, np.zeros(len(seeds), np.int64)) >= 0  # type: ignore[no-any-return]

    def propagate_ranks(self, graph: Any) -> tuple[Nodes, Nodes]:
        """Returns, per node, the minimum and maximum rank of the observations that reach it in `graph`, or -1."""
        ranks = np.arange(len(self.ranked_observations))
        return propagate_label_range(graph, self.ranked_observations, ranks, ranks)

    def _assign_rows(self, density_table: Nodes) -> None:
        """Sets `step` and `observation` for each row. `density_table` has a (node, variate, role) row per density."""
        dataflow, (nodes, variates, roles) = self.trace.dataflow, density_table.T
        # Elementwise dependence takes precedence: `y2 - mean(y1)` is a variate of y2.
        elementwise_ranks = [
            ranks[variates] for ranks in self.propagate_ranks(dataflow.build_subgraph(ELEMENT, reverse=True))
        ]
        min_rank, max_rank = (
            np.where(elementwise_ranks[0] >= 0, elementwise_rank, value_ranks[variates])
            for elementwise_rank, value_ranks in zip(
                elementwise_ranks, self.propagate_ranks(self.value_consumer_graph), strict=True
            )
        )
        # Classify each density by its variate.
        unobserved_nodes = self.trace.get_observed_nodes()
        self.unobserved_nodes = unobserved_nodes = unobserved_nodes[self.observer[unobserved_nodes] < 0]
        has_observed_variate = min_rank >= 0
        has_parameter_variate = ~has_observed_variate & self.is_from_parameter[variates]
        unobserved_seeds = np.concatenate([unobserved_nodes, [UNOBSERVED]])
        is_from_unobserved = self._mark_reachable(self.value_consumer_graph, unobserved_seeds)[variates]
        has_unobserved_variate = ~has_observed_variate & ~has_parameter_variate & is_from_unobserved
        # Propagation stops at an attributable density, so one nested in its arguments does not affect the row.
        is_attributable = has_observed_variate | has_parameter_variate | has_unobserved_variate
        self.prior_densities = nodes[has_parameter_variate], variates[has_parameter_variate]
        self.is_closed = dataflow.make_mask(nodes[is_attributable])

        def propagate_flag(flag: Mask) -> Any:
            """Returns, per row, whether it contains an attributable density for which `flag` is set."""
            order = np.argsort(~flag[is_attributable], kind="stable")
            return (
                self.value_consumer_graph.spread(
                    nodes[is_attributable][order], flag[is_attributable][order].astype(np.int64), True
                )[self.node]
                == 1
            )

        # Propagate the rank range from the densities to the rows that contain them.
        observation_count = len(self.ranked_observations)
        propagated_min, propagated_max = propagate_label_range(
            self.value_consumer_graph,
            nodes[is_attributable],
            np.where(has_observed_variate, min_rank, observation_count)[is_attributable],
            max_rank[is_attributable] + 1,
            True,
        )
        min_rank, max_rank = propagated_min[self.node], propagated_max[self.node] - 1
        has_data, self.has_prior = max_rank >= 0, propagate_flag(has_parameter_variate)
        self.is_handwritten = ~has_data & ~self.has_prior
        # A row without a density is attributed by all the observations that it reads.
        self.read_ranks = read_ranks = [ranks[self.node] for ranks in self.propagate_ranks(self.consumer_graph)]
        min_rank, max_rank = (
            np.where(self.is_handwritten, read_ranks[0], min_rank),
            np.where(self.is_handwritten, read_ranks[1], max_rank),
        )
        has_observation = max_rank >= 0
        is_unobserved = propagate_flag(has_unobserved_variate & (roles == BUILT_IN)) | (
            self.is_handwritten & propagate_flag(has_unobserved_variate) & ~has_observation
        )
        is_unobserved |= (
            self.is_handwritten
            & ~has_observation
            & self.reads_parameter
            & self._mark_reachable(self.consumer_graph, unobserved_nodes)[self.node]
        )
        self._validate_observed(is_unobserved & self.reads_parameter)
        self._assign_steps(min_rank, max_rank)

    def _assign_steps(self, min_rank: Nodes, max_rank: Nodes) -> None:
        """Assigns rows to steps from their range of observation ranks. Raises if a row spans two steps."""
        has_observation, observation_count = max_rank >= 0, len(self.ranked_observations)
        # The padding keeps rank -1 a valid index when there are no observations.
        ranked_observations = np.concatenate([self.ranked_observations, [0]])
        self.observation = np.where(has_observation, ranked_observations[min_rank], -1)
        self.step = np.where(
            has_observation,
            self.observer[ranked_observations[min_rank]],
            np.where(self.reads_parameter, PRIOR, NO_OWNER),
        )
        is_shared = has_observation & (self.step != self.observer[ranked_observations[max_rank]])
        # A residual of one new observation and of earlier ones that have their densities is a conditional density.
        row_counts = np.bincount(max_rank[has_observation], minlength=observation_count + 1)
        is_conditional = is_shared & (row_counts[max_rank] == 1) & (row_counts[min_rank] > 0)
        self.observation[is_conditional] = ranked_observations[max_rank[is_conditional]]
        self.step[is_conditional] = self.observer[self.observation[is_conditional]]
        is_shared &= ~is_conditional
        self.step[is_shared & ~self.reads_parameter] = NO_OWNER
        for row in np.flatnonzero(is_shared & self.reads_parameter)[:1]:
            raise self.make_indivisible_error(row, self.observer[ranked_observations[[min_rank[row], max_rank[row]]]])

    def get_step_name(self, step: int) -> str:
        return self.steps[step].name if step < len(self.steps) else "the last stage"

    def get_site(self, row: int) -> Site:
        return self.trace.sites[int(self.site[row])]

    def make_indivisible_error(self, row: int, steps: Any, description: str = "") -> IndivisibleTermError:
        """Builds the error for a `row` shared by two `steps`. `description` defaults to the data that it reads."""
        first_name, second_name = map(self.get_step_name, steps)
        if not description:
            variates = self.density_table[self.density_table[:, 0] == self.node[row], 1]
            nodes = find_reachable(self.operand_graph, np.concatenate([variates, [self.node[row]]]), self.observer >= 0)
            description = " and ".join(
                f"{self.format_data_elements(nodes[self.observer[nodes] == step])} ({self.steps[step].name})"
                for step in steps
            )
        error = IndivisibleTermError(
            f"This term cannot be divided between the modules {first_name} and {second_name}: "
            f"it is one density of {description}.",
            self.get_site(row).statement.location,
            "Write it as a sum with one term for each module, such as the marginal density of the first's part and the "
            "conditional density of the second's. Or put both in one module.",
        )
        error.function = self.get_user_function(row)
        return error

    def get_user_function(self, row: int) -> str:
        """Returns the user-defined function whose call is the entire term of `row`, or an empty string."""
        statement, name = self.get_site(row).statement, ""
        if isinstance(statement, Tilde):
            name = self.trace.scope.get_density_name(statement.distribution)
        elif isinstance(statement, Term) and isinstance(statement.summand.value, Call):
            name = get_defined_name(statement.summand.value.name)
        return name if name in self.trace.scope.functions else ""

    def _validate_observed(self, is_unobserved: Mask) -> None:
        for row in np.flatnonzero(is_unobserved)[:1]:
            is_same_site = is_unobserved & (self.site == self.site[row])
            element_names = self.format_data_elements(
                find_reachable(
                    self.operand_graph, self.node[is_same_site], self.trace.dataflow.make_mask(self.unobserved_nodes)
                )
            )
            raise self.make_unobserved_error(
                row,
                element_names
                or ", ".join(self.find_unobserved_variate_data(row) or self.find_unobserved_variate_data(row, True)),
            )

    def make_unobserved_error(self, row: int, names: str) -> CutstanError:
        error = IndivisibleTermError(
            f"This is a density of {names or 'data'}, which no module observes.",
            self.get_site(row).statement.location,
            "Add it to a module's `observes`. A censoring time counts as observed.",
        )
        error.function = self.get_user_function(row)
        return error

    def find_unobserved_variate_data(self, row: int, search_program: bool = False) -> list[str]:
        """Returns the unobserved data variables, other than sizes, in the variates of the statement of `row`.

        With `search_program`, also includes the rest of the statement and the variates of all density calls.
        """
        trace, statement = self.trace, self.get_site(row).statement
        variates: list[Any] = [
            node.arguments[:1]
            for node in walk(statement)
            if type(node) is Call and node.name.endswith(DENSITY_SUFFIXES)
        ]
        variates += [statement.variate] if isinstance(statement, Tilde) else [statement] if search_program else []
        names = trace.transformed_data.slice_backward(collect_names(variates))[1]
        if search_program:
            names |= {
                name
                for call in walk(trace.program)
                if type(call) is Call and call.name.endswith(DENSITY_SUFFIXES)
                for name in collect_names(call.arguments[:1])
            }
        excluded_names = {variable.declaration.name for variable in trace.observed} | collect_names(
            [declaration.type for declaration in walk(trace.program) if hasattr(declaration, "type")]
        )
        return [declaration.name for declaration in trace.program.data if declaration.name in names - excluded_names]

    @cached_property
    def has_own_prior(self) -> Mask:
        """Per node, whether it is the only parameter in some variate, or is in a variate that is a bare variable."""
        rows, parameter_nodes = self.find_prior_variates(np.flatnonzero((self.step < 0) & self.has_prior))
        is_bare_variate = np.array(
            [_get_variate_name(site.statement) in self.trace.parameters for site in self.trace.sites], bool
        )
        return self.trace.dataflow.make_mask(
            parameter_nodes[(np.bincount(rows)[rows] == 1) | is_bare_variate[self.site[rows]]]
        )

    def find_prior_variates(self, rows: Nodes) -> tuple[Nodes, Nodes]:
        """Returns (row, parameter node) pairs: the variates of each row, or all that it reads if it has no variate."""
        density_rows, handwritten_rows = rows[self.has_prior[rows]], rows[~self.has_prior[rows]]
        nodes, variates = self.prior_densities
        density_variates = self.trace.dataflow.make_labels()
        density_variates[nodes] = variates
        containing_rows, densities = find_reachable_by_group(
            self.value_operand_graph, density_rows, self.node[density_rows], density_variates > 0, self.is_closed
        )
        variate_pairs = find_reachable_by_group(
            self.value_operand_graph, containing_rows, density_variates[densities], self.is_parameter
        )
        read_pairs = find_reachable_by_group(
            self.operand_graph, handwritten_rows, self.node[handwritten_rows], self.is_parameter
        )
        return np.concatenate([variate_pairs[0], read_pairs[0]]), np.concatenate([variate_pairs[1], read_pairs[1]])


def _get_variate_name(statement: Statement) -> str:
    call = statement.summand.value if isinstance(statement, Term) else None
    variates = call.arguments[:1] if isinstance(call, Call) and call.name.endswith(DENSITY_SUFFIXES) else ()
    return "".join(
        name
        for variate in (*variates, getattr(statement, "variate", None))
        if variate
        for name in get_assigned_roots(variate)
    )
