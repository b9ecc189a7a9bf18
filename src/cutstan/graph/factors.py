"""The cut distribution of a DAG, as one factor per module (Liu and Goudie, Rules 3 and 4, Definition 5)."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from cutstan._util.caching import cached_property
from cutstan.graph.factor import Factor
from cutstan.graph.order import Edge, find_fixed_pairs, find_module_links
from cutstan.graph.structure import Structure

__all__ = ["Factor", "Factorisation", "Structure"]


@dataclass(frozen=True)
class Factorisation:
    """The factors in execution order. Every module has one, even if it infers nothing. Properties are lazy."""

    structure: Structure
    factors: tuple[Factor, ...]
    prior_only: frozenset[str] = frozenset()

    @cached_property
    def reporting_factors(self) -> dict[str, str]:
        """The factor that produces the reported version of each parameter node."""
        return {node: factor.name for factor in self.factors for node in factor.infers if node not in factor.copies}

    @cached_property
    def edges(self) -> tuple[Edge, ...]:
        """The partial order of the modules (Rules 2, 5 and 6). Its transitive closure gives the ancestors."""
        shared_nodes = find_module_links(self.structure, self.factors)
        fixed_pairs = find_fixed_pairs(self.structure, shared_nodes)
        return tuple(Edge(*pair, nodes, pair in fixed_pairs) for pair, nodes in shared_nodes.items())

    def format_factor(self, factor: Factor) -> str:
        """Formats `factor`. `theta~b` is module b's auxiliary copy of theta, and `y^0.5` a tempered likelihood."""

        def format_version(node: str, producer: str) -> str:
            return str(node) if self.reporting_factors[node] == producer else f"{node}~{producer}"

        variates = [format_version(node, factor.name) for node in factor.infers + factor.auxiliary]
        conditions = [format_version(node, producer) for node, producer in factor.given.items()]
        for module, power in factor.powers.items():
            data = self.structure.sort_nodes(self.structure.observes[module])
            conditions += [str(node) if power == 1 else f"{node}^{power:g}" for node in data]
        conditions += map(str, factor.covariates)
        return f"p({_format_names(variates, 30)}{' | ' * bool(conditions)}{_format_names(conditions, 30)})"

    def formula(self, max_factors: int = 12) -> str:
        """Formats the product of the factors (Rule 4, Definition 5), eliding the middle ones above `max_factors`."""
        factors = [factor for factor in self.factors if factor.infers]
        if len(factors) > max_factors:
            head_count = max(max_factors - 2, 0)
            return " ".join(
                [*map(self.format_factor, factors[:head_count]), "...", *map(self.format_factor, factors[-2:])]
            )
        return " ".join(map(self.format_factor, factors)) or "1"

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """Warnings about consequences of the cut that may be unintended."""
        return (
            *self._describe_order_conflicts(),
            *self._describe_uninformative_data(),
            *self._describe_prior_ancestors(),
        )

    def _describe_order_conflicts(self) -> Iterable[str]:
        structure = self.structure
        linked_pairs = {(edge.parent, edge.child) for edge in self.edges}
        pairs: dict[tuple[str, str], None] = {}
        for factor in self.factors:
            for node in factor.covariates if factor.role == "module" else ():
                if structure.module_indices[later := structure.observer[node]] > structure.module_indices[factor.name]:
                    pairs[factor.name, later] = None
        fixed_pairs = find_fixed_pairs(structure, [pair[::-1] for pair in pairs])
        conflicts = [pair for pair in pairs if pair[::-1] in fixed_pairs]
        for earlier, later in conflicts[:3]:
            effect = "" if (earlier, later) in linked_pairs else " They share no parameter, so the draws are the same."
            yield (
                f"The listing goes against the graph (Liu and Goudie, Rule 2): {earlier} reads the data of {later}, "
                f"which makes {later} its parent, yet {earlier} is listed first.{effect}"
            )
        if len(conflicts) > 3:
            yield f"The listing goes against Rule 2 for {len(conflicts) - 3:,} more pairs of modules."

    def _describe_uninformative_data(self) -> Iterable[str]:
        """Reports data whose likelihood is constant in every factor that includes it (Liu and Goudie, 3.1)."""
        structure = self.structure
        required_factors = set(self.reporting_factors.values())
        informative: set[str] = set()
        for factor in reversed(self.factors):
            if factor.name in required_factors:
                required_factors.update(factor.given.values())
                free_nodes = {*factor.infers, *factor.auxiliary}
                data = (node for module in factor.powers for node in structure.observes[module])
                informative.update(node for node in data if not free_nodes.isdisjoint(structure.parents[node]))
        if uninformative := structure.sort_nodes(structure.observer.keys() - informative):
            modules = list(dict.fromkeys(structure.observer[node] for node in uninformative))
            yield (
                f"The data {_format_names(uninformative)} (module {_format_names(modules)}) inform nothing: "
                "every parameter that they depend on is taken from elsewhere."
            )

    def _describe_prior_ancestors(self) -> Iterable[str]:
        prior_factors = (factor for factor in self.factors if factor.role == "prior")
        if ancestors := [node for factor in prior_factors for node in factor.infers if node not in self.prior_only]:
            yield (
                f"No data update {_format_names(ancestors)} either: "
                "a prior_only parameter is drawn along with its ancestors."
            )


def _format_names(names: Collection[str], max_count: int = 6) -> str:
    labels = list(map(str, names))
    return ", ".join(labels if len(labels) <= max_count else [*labels[: max_count - 1], "...", labels[-1]])
