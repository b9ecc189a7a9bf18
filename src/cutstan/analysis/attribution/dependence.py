"""Builds the DAG of a traced program. Each DAG node is a block of elements that the same modules depend on."""

from collections.abc import Collection, Sequence

import numpy as np

from cutstan._util.caching import cached_property
from cutstan.analysis._reach import Graph
from cutstan.analysis.attribution.ambiguity import validate_attribution
from cutstan.analysis.attribution.censoring import find_censoring_links
from cutstan.analysis.attribution.constrained_types import find_completing_edges
from cutstan.analysis.attribution.observations import format_elements
from cutstan.analysis.attribution.ownership import PRIOR, IndivisibleTermError, Ownership
from cutstan.analysis.attribution.unattributed_terms import attribute_unattributed_rows, validate_ambiguities
from cutstan.analysis.tracing.dataflow_graph import (
    CONTROL,
    NO_NODES,
    Mask,
    Nodes,
    find_reachable_by_group,
    propagate_label_range,
)
from cutstan.analysis.tracing.trace import VariableNodes
from cutstan.graph import Structure

Edges = tuple[Nodes, Nodes]


def _concatenate_edges(pairs: Sequence[Edges]) -> Edges:
    return np.concatenate([NO_NODES, *(pair[0] for pair in pairs)]), np.concatenate(
        [NO_NODES, *(pair[1] for pair in pairs)]
    )


def _compute_group_maximum(groups: Nodes, values: Nodes) -> Nodes:
    """Returns, for each element of `values`, the maximum over the elements with the same entry in `groups`."""
    maxima = np.full(groups.max(initial=0) + 1, np.iinfo(values.dtype).min, values.dtype)
    np.maximum.at(maxima, groups, values)
    return maxima[groups]


def _split_by_key(keys: Nodes, values: Nodes, key_count: int) -> list[Nodes]:
    """Returns one array of `values` for each key in `range(key_count)`, preserving their order."""
    order = np.argsort(keys, kind="stable")
    boundaries = np.searchsorted(keys[order], np.arange(key_count + 1)).tolist()
    values = values[order]
    return [values[boundaries[key] : boundaries[key + 1]] for key in range(key_count)]


class Dependence:
    """The dependence of each step (module) on each data-flow node, and the resulting DAG `structure`.

    `first_step` and `last_step` give, per node, the first and last step that depends on it; if none does, they are
    `step_count` and -1. `likelihood_rows` lists the rows of each step. `prior_rows` and `prior_variates` pair prior
    rows with their variate nodes. `blocks` maps each DAG node's name to its data-flow nodes, and `block_indices` is the
    inverse, by index.
    """

    def __init__(
        self,
        ownership: Ownership,
        prior_only: Nodes,
        decided_variables: Collection[str],
        inlined_functions: Collection[str],
    ) -> None:
        self.ownership, self.trace, self.step_count = ownership, ownership.trace, len(ownership.steps)
        ambiguities = attribute_unattributed_rows(ownership)
        self.likelihood_rows = _split_by_key(ownership.step, np.arange(len(ownership.step)), self.step_count)
        self.censoring_links: Edges = (
            NO_NODES,
            NO_NODES,
        )  # censored parameters, and the observations that they represent
        self.prior_rows, self.prior_variates = ownership.find_prior_variates(np.flatnonzero(ownership.step == PRIOR))
        self._link_priors(decided_variables, prior_only)
        self.censoring_links = find_censoring_links(
            ownership, self.prior_rows, self.prior_variates, self.first_step == self.step_count
        )
        if self.censoring_links[0].size:
            self._link_priors(decided_variables, prior_only)
        seeds, steps = self._get_seeds()
        self.last_step = propagate_label_range(self.graph, seeds, steps, steps)[1]
        self._validate_unmixed_rows(inlined_functions)
        validate_attribution(ownership, ownership.observer[self.censoring_links[1]])
        validate_ambiguities(ownership, ambiguities, self.first_step, self.last_step)
        self._build_structure(prior_only)

    def _get_seeds(self) -> tuple[Nodes, Nodes]:
        """Returns the nodes that steps depend on directly, and the step of each, sorted by step."""
        ownership, rows = self.ownership, np.concatenate(self.likelihood_rows)
        steps = np.concatenate([ownership.step[rows], ownership.observer[self.censoring_links[1]]])
        order = steps.argsort(kind="stable")
        return np.concatenate([ownership.node[rows], self.censoring_links[0]])[order], steps[order]

    def _propagate_first_steps(self, graph: Graph, steps: Sequence[int]) -> Nodes:
        """Returns, per node, the first of the consecutive `steps` that depends on it, or `step_count`."""
        seeds, labels = self._get_seeds()
        seed_range = slice(*labels.searchsorted((steps[0], steps[-1] + 1)))
        first_steps = graph.spread(seeds[seed_range], labels[seed_range])
        first_steps[first_steps < 0] = self.step_count
        return first_steps

    def _link_priors(self, decided_variables: Collection[str], prior_only: Nodes) -> None:
        """Adds an edge from each parameter to its prior, and computes `graph` and `first_step`.

        A joint prior is linked to those of its variates that are inferred last. Earlier variates have its marginal, and
        depend only on what that marginal is known to read. If only some variates have a prior of their own, those are
        treated as arguments of the joint prior.
        """
        trace, ownership = self.trace, self.ownership
        # Candidate edges run from `parameter_nodes` to `targets`. A group is one prior row or one marginal.
        groups, parameter_nodes, targets = self._find_marginal_dependencies()
        groups = np.concatenate([self.prior_rows, groups + len(ownership.node)])
        parameter_nodes, targets = (
            np.concatenate([self.prior_variates, parameter_nodes]),
            np.concatenate([ownership.node[self.prior_rows], targets]),
        )
        # Keep each group's variates of highest priority: without a prior of their own, then not prior_only.
        is_prior_only = trace.dataflow.make_mask(prior_only)
        has_own_prior = ownership.has_own_prior | trace.dataflow.make_mask(
            parameter_nodes[np.bincount(groups)[groups] == 1]
        )
        has_own_prior[parameter_nodes[groups >= len(ownership.node)]] = True
        priority = 2 * ~has_own_prior[parameter_nodes] + ~is_prior_only[parameter_nodes]
        groups, parameter_nodes, targets = (
            column[priority == _compute_group_maximum(groups, priority)]
            for column in (groups, parameter_nodes, targets)
        )
        # A group with one variate is resolved. The others depend on which variate is inferred last.
        is_sole_variate = (np.bincount(groups)[groups] == 1) | (self.step_count == 1)
        resolved_edges = [*trace.support_edges, (parameter_nodes[is_sole_variate], targets[is_sole_variate])]
        groups, parameter_nodes, targets = (
            groups[~is_sole_variate],
            parameter_nodes[~is_sole_variate],
            targets[~is_sole_variate],
        )
        first_steps = self._solve_first_steps(resolved_edges, groups, parameter_nodes, targets)
        if trace.constrained_block_nodes:
            for name in trace.constrained_block_nodes:
                source_nodes, target_nodes = find_completing_edges(
                    ownership, trace.parameters[name], first_steps, name in decided_variables
                )
                resolved_edges.append(
                    (source_nodes[~is_prior_only[source_nodes]], target_nodes[~is_prior_only[source_nodes]])
                )
            first_steps = self._solve_first_steps(resolved_edges, groups, parameter_nodes, targets)
        is_latest = first_steps[parameter_nodes] == _compute_group_maximum(groups, first_steps[parameter_nodes])
        self.prior_edges = _concatenate_edges([*resolved_edges, (parameter_nodes[is_latest], targets[is_latest])])
        self.graph = trace.dataflow.build_subgraph(CONTROL, extra=[self.prior_edges])
        self.first_step = self._propagate_first_steps(self.graph, range(self.step_count))
        prior_nodes = ownership.node[self.prior_rows]
        constraint_links = [
            np.broadcast_arrays(trace.parameters[name].constrained_blocks, nodes[:, None])
            for name, nodes in trace.constrained_block_nodes.items()
        ]
        self.closure_edges = [
            *trace.support_edges,
            (self.prior_variates, prior_nodes),
            (prior_nodes, self.prior_variates),
        ]
        self.closure_edges += [(element_nodes.ravel(), nodes.ravel()) for element_nodes, nodes in constraint_links]

    def _solve_first_steps(self, edges: list[Edges], groups: Nodes, parameter_nodes: Nodes, targets: Nodes) -> Nodes:
        """Returns, per node, the first step that depends on it, by fixed-point iteration.

        The `targets` of a group become dependencies at the step that infers the last of its `parameter_nodes`.
        """
        graph, (seeds, steps) = self.trace.dataflow.build_subgraph(CONTROL, extra=edges), self._get_seeds()
        group_steps = np.full(len(groups), self.step_count)
        while True:
            order = np.concatenate([steps, group_steps]).argsort(kind="stable")
            first_steps = graph.spread(
                np.concatenate([seeds, targets])[order], np.concatenate([steps, group_steps])[order]
            )
            first_steps[first_steps < 0] = self.step_count
            previous_group_steps = group_steps
            group_steps = _compute_group_maximum(groups, first_steps[parameter_nodes])
            if np.array_equal(previous_group_steps, group_steps):
                return first_steps

    def _find_marginal_dependencies(self) -> tuple[Nodes, Nodes, Nodes]:
        """Returns (group, parameter node, node that its marginal prior reads) for the multivariate priors."""
        ownership, trace = self.ownership, self.trace
        correlation_nodes = [
            variable.nodes
            for variable in trace.parameters.values()
            if variable.declaration.type.kind == "cholesky_factor_corr"
        ]
        pairs = [
            (marginal.variates, marginal.parents) for marginal in trace.densities.marginals if not marginal.is_variance
        ]
        variates, parents = _concatenate_edges(
            [(marginal.variates, marginal.parents) for marginal in trace.densities.marginals if marginal.is_variance]
        )
        can_affect_variance = ownership.is_parameter & ~trace.dataflow.make_mask(*correlation_nodes)
        pairs.append(find_reachable_by_group(ownership.operand_graph, variates, parents, can_affect_variance))
        variates, parents = _concatenate_edges(pairs)
        prior_indices = np.flatnonzero(~ownership.is_from_data[variates])
        groups, parameter_nodes = find_reachable_by_group(
            ownership.value_operand_graph, prior_indices, variates[prior_indices], ownership.is_parameter
        )
        return groups, parameter_nodes, parents[groups]

    def _validate_unmixed_rows(self, inlined_functions: Collection[str]) -> None:
        """Raises IndivisibleTermError if one row combines terms of different modules.

        That is a prior inside a later module's likelihood row, or a user-defined function that holds several terms and
        is not yet in `inlined_functions`.
        """
        ownership = self.ownership
        rows, parameter_nodes = ownership.find_prior_variates(
            np.flatnonzero((ownership.step >= 0) & ownership.has_prior)
        )
        for index in np.flatnonzero(self.first_step[parameter_nodes] < ownership.step[rows])[:1]:
            name = self.find_parameter(parameter_nodes[index]).name
            raise ownership.make_indivisible_error(
                rows[index],
                (self.first_step[parameter_nodes[index]], ownership.step[rows[index]]),
                f"{name} and later data",
            )
        steps = self.first_step[self.prior_variates]
        variable_indices = np.searchsorted(
            [variable.first_node for variable in self.trace.parameters.values()], self.prior_variates, "right"
        )
        is_mixed = np.isin(
            self.prior_rows,
            self.prior_rows[variable_indices != _compute_group_maximum(self.prior_rows, variable_indices)],
        )
        mixed_rows = np.concatenate(
            [rows, self.prior_rows[is_mixed & (steps != _compute_group_maximum(self.prior_rows, steps))]]
        )
        for row in mixed_rows[np.unique(ownership.site[mixed_rows], return_index=True)[1]]:
            if (function := ownership.get_user_function(row)) and function not in inlined_functions:
                error = IndivisibleTermError("A function contains terms of different modules.")
                error.function = function
                raise error

    def find_parameter(self, node: int) -> VariableNodes:
        """Returns the parameter variable that contains `node`."""
        return next(
            variable for variable in self.trace.parameters.values() if variable.first_node + variable.size > node
        )

    def _classify_parameters(self, prior_only: Nodes) -> Nodes:
        """Returns a class index per parameter node. Nodes of one class have the same first step in every module."""
        ownership, parameter_nodes = self.ownership, self.trace.parameter_nodes
        steps_by_module: dict[str, list[int]] = {}
        for step_index, step in enumerate(ownership.steps):
            steps_by_module.setdefault(step.module.name, []).append(step_index)
        classes = np.isin(parameter_nodes, prior_only).astype(np.int64)
        for steps in steps_by_module.values():
            keys = classes * (self.step_count + 1) + self._propagate_first_steps(self.graph, steps)[parameter_nodes]
            classes = np.unique(keys, return_inverse=True)[1]
        return classes

    def _build_structure(self, prior_only: Nodes) -> None:
        """Splits each variable into blocks, by parameter class or by observing step, and builds their DAG."""
        trace, ownership = self.trace, self.ownership
        classes = self._classify_parameters(prior_only)
        self.blocks: dict[str, Nodes] = {}
        self.block_indices = trace.dataflow.make_labels()
        block_variables, observed_blocks = {}, {step.name: list[str]() for step in ownership.steps}
        for variable in (*trace.parameters.values(), *trace.observed):
            nodes = np.arange(variable.first_node, variable.first_node + variable.size)
            is_parameter = trace.parameters.get(variable.name) is variable
            keys = classes[nodes - trace.first_parameter_node] if is_parameter else ownership.observer[nodes]
            unique_keys, key_indices = np.unique(keys, return_inverse=True)
            keyed_blocks = zip(unique_keys.tolist(), _split_by_key(key_indices, nodes, len(unique_keys)), strict=True)
            for key, block_nodes in sorted(keyed_blocks, key=lambda pair: pair[1][0]):
                if key >= 0:
                    self.block_indices[block_nodes] = len(self.blocks)
                    self.blocks[name := format_elements(variable, block_nodes)] = block_nodes
                    block_variables[name] = variable.name
                    if not is_parameter:
                        observed_blocks[ownership.steps[key].name].append(name)
        self.structure = Structure(self._find_block_parents(), observed_blocks, block_variables)
        names = list(self.blocks)
        self.prior_only = [names[block] for block in np.unique(self.block_indices[prior_only])]

    def _find_block_parents(self) -> dict[str, list[str]]:
        """Returns, for each block, the other blocks that its density reads."""
        ownership = self.ownership
        names, rows = list(self.blocks), np.concatenate(self.likelihood_rows)
        children = self.block_indices[
            np.concatenate([self.prior_edges[0], ownership.observation[rows], self.censoring_links[1]])
        ]
        seeds = np.concatenate([self.prior_edges[1], ownership.node[rows], self.censoring_links[0]])
        children, parent_nodes = find_reachable_by_group(
            ownership.operand_graph, children, seeds, self.block_indices >= 0
        )
        parents: dict[str, list[str]] = {name: [] for name in names}
        for encoded_edge in np.unique(children * len(names) + self.block_indices[parent_nodes]).tolist():
            child, parent = divmod(encoded_edge, len(names))
            if child != parent:
                parents[names[child]].append(names[parent])
        return parents

    @cached_property
    def closure_graph(self) -> Graph:
        """The data-flow graph with edges from each parameter to all its priors and to its whole constrained value."""
        return self.trace.dataflow.build_subgraph(CONTROL, extra=self.closure_edges)

    @cached_property
    def is_hyperparameter(self) -> Mask:
        """Per node, whether the prior of another parameter of the same step reads it."""
        children, parents = find_reachable_by_group(
            self.ownership.operand_graph, *self.prior_edges, self.ownership.is_parameter
        )
        return self.trace.dataflow.make_mask(
            parents[(parents != children) & (self.first_step[parents] == self.first_step[children])]
        )
