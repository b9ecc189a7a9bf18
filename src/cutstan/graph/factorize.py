"""Derives the factors of the standard cut, the within-module cut, decisions and semi-modular inference."""

from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from cutstan.cut import Decision
from cutstan.errors import CutstanError, suggest_name
from cutstan.graph.decisions import ResolvedDecision, resolve_decisions
from cutstan.graph.factors import Factor, Factorisation
from cutstan.graph.order import find_module_links
from cutstan.graph.structure import Structure, iterate_bits


def factorise(
    structure: Structure,
    *,
    prior_only: Iterable[str] = (),
    influence: Mapping[str, float] | None = None,
    decisions: Mapping[str, Decision] | None = None,
) -> Factorisation:
    """Returns the cut distribution. `prior_only` names nodes, `influence` modules, and `decisions` variables.

    Each parameter is inferred by the first module that contains it, and later modules condition on it (Liu and Goudie,
    Rules 3 and 4). This takes linear time, since each module's search stops at nodes already inferred.
    """
    prior_only = frozenset(prior_only)
    for node in prior_only:
        if node in structure.observer or node not in structure.parents:
            hint = suggest_name(str(node), map(str, structure.variables))
            raise CutstanError(f"prior_only names {node}, which is not a parameter.", hint=hint)
    for module, power in (influence or {}).items():
        if module not in structure.module_indices:
            message = f"There is an influence for {module}, which is not a module."
            raise CutstanError(message, hint=suggest_name(module, structure.modules))
        if not 0 <= power <= 1:
            raise CutstanError(f"influence of module {module} must be a number from 0 to 1, not {power!r}.")
    resolved_decisions = resolve_decisions(structure, decisions or {})
    factors = _FactorBuilder(structure, prior_only, resolved_decisions).build()
    if influence and any(influence.values()):
        factors = _SemiModularBuilder(structure, prior_only, resolved_decisions, influence, factors).build()
    return Factorisation(structure, factors, prior_only)


class _FactorBuilder:
    """Builds the factors in module order. `current_index` is the index of the module being processed."""

    def __init__(
        self, structure: Structure, prior_only: frozenset[str], resolved_decisions: Mapping[str, ResolvedDecision]
    ) -> None:
        self.structure, self.prior_only, self.resolved_decisions = structure, prior_only, resolved_decisions
        self.factors: list[Factor] = []
        self.producers: dict[str, str] = {}  # for the nodes that no decision covers
        self.module_names = set(structure.modules)
        self.current_index = self.prior_count = 0
        # Per module index, the nodes that a decision requires it to infer.
        self.assigned_nodes: dict[int, set[str]] = {}
        for node, resolved_decision in resolved_decisions.items():
            for module_index in iterate_bits(resolved_decision.inferred_in | resolved_decision.early_modules):
                self.assigned_nodes.setdefault(module_index, set()).add(node)

    def build(self) -> tuple[Factor, ...]:
        for module in self.structure.modules:
            self.add_module(module)
            self.current_index += 1
        if remaining_nodes := [
            node for nodes in self.structure.variables.values() for node in nodes if self.is_uninferred(node)
        ]:
            self.add_factor(self.make_unique_name("rest"), "rest", remaining_nodes)
        return tuple(self.factors)

    def get_source(self, node: str) -> str | None:
        """Returns the factor whose version of `node` the current module conditions on, or None if there is none yet."""
        if node not in self.resolved_decisions:
            return self.producers.get(node)
        module_index = self.resolved_decisions[node].get_source(self.current_index)
        return None if module_index is None else self.structure.modules[module_index]

    def is_uninferred(self, node: str) -> bool:
        return self.get_source(node) is None

    def add_module(self, module: str) -> None:
        structure = self.structure
        assigned_nodes = self.assigned_nodes.get(self.current_index, set())
        inferred_nodes = assigned_nodes | structure.find_ancestors(
            [*structure.observes[module], *assigned_nodes], self.is_uninferred
        )
        inferred_nodes -= self.add_prior(inferred_nodes & self.prior_only)
        # The density of a given child reads a re-inferred node, and so informs it.
        child_nodes = {child for node in assigned_nodes for child in structure.children[node]} - inferred_nodes
        informing = [
            node for node in child_nodes if node not in structure.observer and structure.contains_node(module, node)
        ]
        powers, auxiliary = self.compute_feedback(inferred_nodes)
        self.add_factor(module, "module", inferred_nodes, auxiliary, informing, {module: 1.0, **powers})

    def compute_feedback(self, inferred_nodes: set[str]) -> tuple[dict[str, float], set[str]]:
        """Returns the likelihood powers and auxiliary nodes of later modules. Both are empty without influence."""
        return {}, set()

    def add_prior(self, nodes: set[str]) -> set[str]:
        """Adds a prior factor for `nodes` and their uninferred ancestors, and returns them (Liu and Goudie, 2.4)."""
        if not nodes:
            return nodes
        prior_nodes = nodes | self.structure.find_ancestors(nodes, self.is_uninferred)
        if conflicts := self.structure.sort_nodes(prior_nodes & self.resolved_decisions.keys()):
            raise CutstanError(
                f"{conflicts[0]} has a decision, but is prior_only or an ancestor drawn along with one.",
                hint="No module infers it. Remove the decision, or the name from prior_only.",
            )
        self.prior_count += 1
        self.add_factor(
            self.make_unique_name("prior" if self.prior_count == 1 else f"prior_{self.prior_count}"),
            "prior",
            prior_nodes,
        )
        return prior_nodes

    def make_unique_name(self, name: str) -> str:
        while name in self.module_names:
            name += "_"
        return name

    def add_factor(
        self,
        name: str,
        role: Literal["module", "prior", "rest"],
        infers: Collection[str],
        auxiliary: Collection[str] = (),
        informing: Collection[str] = (),
        powers: Mapping[str, float] | None = None,
    ) -> None:
        structure, powers = self.structure, powers or {}
        free_nodes = {*infers, *auxiliary}
        density_nodes = free_nodes.union(informing, *(structure.observes[module] for module in powers))
        conditioning_nodes = {parent for node in density_nodes for parent in structure.parents[node]}.union(
            informing
        ) - free_nodes
        given_versions, covariates = {}, []
        for node in structure.sort_nodes(conditioning_nodes):
            if node not in structure.observer:
                source = self.get_source(node)
                assert source is not None
                given_versions[node] = source
            elif structure.observer[node] not in powers:
                covariates.append(node)
        copies = frozenset(
            node
            for node in infers
            if node in self.resolved_decisions and self.resolved_decisions[node].keep != self.current_index
        )
        infers, auxiliary, informing = map(structure.sort_nodes, (infers, auxiliary, informing))
        self.factors.append(
            Factor(name, role, infers, copies, auxiliary, given_versions, informing, powers, tuple(covariates))
        )
        self.producers.update(dict.fromkeys(infers, name))


class _SemiModularBuilder(_FactorBuilder):
    """Semi-modular inference (Carmona and Nicholls) for any number of modules.

    `cut_factors` are the factors with every influence set to 0.
    """

    def __init__(
        self,
        structure: Structure,
        prior_only: frozenset[str],
        resolved_decisions: Mapping[str, ResolvedDecision],
        influence: Mapping[str, float],
        cut_factors: tuple[Factor, ...],
    ) -> None:
        super().__init__(structure, prior_only, resolved_decisions)
        self.influence = influence
        self.influential_modules = sum(
            1 << structure.module_indices[module] for module, power in influence.items() if power
        )
        self.prior_factor_nodes = {node for factor in cut_factors if factor.role == "prior" for node in factor.infers}
        self.descendants = [0] * len(structure.modules)
        for parent, child in reversed(find_module_links(structure, cut_factors)):
            module_index = structure.module_indices[child]
            self.descendants[structure.module_indices[parent]] |= self.descendants[module_index] | 1 << module_index

    def add_prior(self, nodes: set[str]) -> set[str]:
        prior_nodes = super().add_prior(nodes)
        if data_informed_nodes := self.structure.sort_nodes(prior_nodes - self.prior_factor_nodes):
            module = self.structure.modules[self.current_index]
            raise CutstanError(
                f"A later module cannot have influence on {module}: it needs the prior_only "
                f"{self.structure.sort_nodes(nodes)[0]}, "
                f"which cannot be drawn until {data_informed_nodes[0]} is inferred.",
                hint=f"Set that influence to 0, or add {data_informed_nodes[0]} to prior_only.",
            )
        return prior_nodes

    def compute_feedback(self, inferred_nodes: set[str]) -> tuple[dict[str, float], set[str]]:
        structure = self.structure
        descendants = self.descendants[self.current_index]
        # Candidates are the later modules, except descendants with influence 0. One is included if it contains a free
        # node, and its own uninferred parameters then become free too.
        candidate_modules = (
            (~descendants | self.influential_modules) >> (self.current_index + 1) << (self.current_index + 1)
        )
        included_modules = 0
        free_nodes, pending, pending_prior_nodes = set(inferred_nodes), list(inferred_nodes), set()
        while pending:
            reached_modules = structure.containing_modules[pending.pop()] & candidate_modules
            candidate_modules ^= reached_modules
            included_modules |= reached_modules
            for module_index in iterate_bits(reached_modules):
                data = structure.observes[structure.modules[module_index]]
                ancestors = structure.find_ancestors(
                    data, lambda node: node not in free_nodes and self.is_uninferred(node)
                )
                pending_prior_nodes |= ancestors & self.prior_factor_nodes
                pending += ancestors - self.prior_factor_nodes
                free_nodes.update(ancestors)
        self.add_prior(pending_prior_nodes)
        powers = {}
        for module_index in iterate_bits(included_modules):
            module = structure.modules[module_index]
            powers[module] = float(self.influence[module]) if descendants >> module_index & 1 else 1.0
        return powers, free_nodes - inferred_nodes - pending_prior_nodes
