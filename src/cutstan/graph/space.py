"""The space of belief updates: partitions of the data, orientations of the module graph, and decision sets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import or_

from cutstan._util.caching import cached_property
from cutstan.cut import Decision
from cutstan.errors import CutstanError
from cutstan.graph.decisions import count_decisions, unrank_decision
from cutstan.graph.factorize import factorise
from cutstan.graph.factors import Factorisation
from cutstan.graph.fingerprint import Fingerprint
from cutstan.graph.structure import Structure, get_lowest_bit, iterate_bits

MAX_MODULES = 64
MAX_DESCRIPTIONS = 50_000


@dataclass(frozen=True)
class Update:
    """One belief update. `modules` maps each of its modules, most trusted first, to the declared modules it merges."""

    modules: Mapping[str, tuple[str, ...]]
    decisions: Mapping[str, Decision]
    factorisation: Factorisation

    def formula(self) -> str:
        return self.factorisation.formula(max_factors=MAX_MODULES)


class Space:
    """All updates over the declared modules and, with `merge`, their unions. Iteration yields each posterior once.

    A description of an update consists of its blocks (ordered bit sets of declared modules) and the rank of its
    decision on each shared variable. Many descriptions give the same posterior. The first is the declared cut.
    """

    def __init__(self, structure: Structure, *, prior_only: Iterable[str] = (), merge: bool = True) -> None:
        if len(structure.modules) > MAX_MODULES:
            raise CutstanError(
                f"There are {len(structure.modules):,} modules, and at most {MAX_MODULES} can be rearranged.",
                hint="Merge some in the cut first.",
            )
        self.structure, self.prior_only, self.merge = structure, frozenset(prior_only), merge
        self.compute_fingerprint = Fingerprint(structure)

    @cached_property
    def _sharing_sets(self) -> dict[str, set[int]]:
        """For each variable that can have a decision, the bit sets of declared modules that share one of its nodes."""
        containing_modules = self.structure.containing_modules
        sharing_sets = {
            variable: {containing_modules[node] for node in nodes if containing_modules[node].bit_count() > 1}
            for variable, nodes in self.structure.variables.items()
            if self.prior_only.isdisjoint(nodes)
        }
        return {variable: module_sets for variable, module_sets in sharing_sets.items() if module_sets}

    def find_sharing_blocks(self, blocks: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """Returns, for each variable shared by several of `blocks`, those blocks."""
        sharing_blocks = {}
        for variable, module_sets in self._sharing_sets.items():
            sharing_modules = reduce(
                or_,
                (
                    module_set
                    for module_set in module_sets
                    if not any(module_set & block == module_set for block in blocks)
                ),
                0,
            )
            if sharing_modules:
                sharing_blocks[variable] = tuple(block for block in blocks if block & sharing_modules)
        return sharing_blocks

    def build_update(self, blocks: Sequence[int], ranks: Mapping[str, int]) -> Update:
        """Builds the update for `blocks` and the decision `ranks`.

        Raises CutstanError if a decision applies to an ancestor that is drawn together with a `prior_only` node.
        """
        declared_structure = self.structure
        block_names: dict[int, str] = {}
        modules = {}
        for block in blocks:
            member_names = tuple(declared_structure.modules[module_index] for module_index in iterate_bits(block))
            name = "+".join(member_names)
            while len(member_names) > 1 and (name in declared_structure.module_indices or name in modules):
                name += "+"
            block_names[block], modules[name] = name, member_names
        observes = {
            name: [node for member_name in member_names for node in declared_structure.observes[member_name]]
            for name, member_names in modules.items()
        }
        decisions = {
            variable: unrank_decision(tuple(map(block_names.__getitem__, sharing_blocks)), ranks[variable])
            for variable, sharing_blocks in self.find_sharing_blocks(blocks).items()
            if ranks.get(variable)
        }
        structure = Structure(declared_structure.parents, observes, declared_structure.node_variables)
        return Update(modules, decisions, factorise(structure, prior_only=self.prior_only, decisions=decisions))

    def count(self, stop_above: int | None = None) -> int:
        """Counts the descriptions, an upper bound on the posteriors. Stops once the count exceeds `stop_above`."""
        total = 0
        for blocks in self._generate_partitions():
            decision_set_count = prod(
                count_decisions(len(sharing_blocks)) for sharing_blocks in self.find_sharing_blocks(blocks).values()
            )
            for _ in self._generate_orders(blocks):
                total += decision_set_count
                if stop_above is not None and total > stop_above:
                    return total
        return total

    def __iter__(self) -> Iterator[Update]:
        seen_fingerprints = set()
        for partition in self._generate_partitions():
            for blocks in self._generate_orders(partition):
                counts = {
                    variable: count_decisions(len(sharing_blocks))
                    for variable, sharing_blocks in self.find_sharing_blocks(blocks).items()
                }
                for combined_rank in range(prod(counts.values())):
                    ranks = {}
                    for variable, count in counts.items():
                        combined_rank, ranks[variable] = divmod(combined_rank, count)
                    try:
                        update = self.build_update(blocks, ranks)
                    except CutstanError:
                        continue
                    if (fingerprint := self.compute_fingerprint(update.factorisation)) not in seen_fingerprints:
                        seen_fingerprints.add(fingerprint)
                        yield update

    def listed(self, limit: int) -> list[Update]:
        """Returns all distinct updates. Raises CutstanError, without enumerating them all, if they exceed `limit`."""
        hint = "List fewer modules, leave out mergers (--no-merge), or search the space (cutstan select --search)."
        max_descriptions = max(MAX_DESCRIPTIONS, 10 * limit)
        if self.count(stop_above=max_descriptions) > max_descriptions:
            message = f"There are more than {max_descriptions:,} ways to merge, order and decide: too many to list."
            raise CutstanError(message, hint=hint)
        updates = []
        for update in self:
            updates.append(update)
            if len(updates) > limit:
                message = f"There are more than {limit:,} distinct cut posteriors, the limit."
                raise CutstanError(message, hint=f"Raise the limit (--limit). {hint}")
        return updates

    @cached_property
    def _neighbours(self) -> list[int]:
        """The undirected module graph, as a bit set per module of the modules that share a variable with it."""
        neighbours = [0] * len(self.structure.modules)
        for module_sets in self._sharing_sets.values():
            sharing_modules = reduce(or_, module_sets)
            for module_index in iterate_bits(sharing_modules):
                neighbours[module_index] |= sharing_modules
        return neighbours

    def _get_neighbours(self, block: int) -> int:
        return reduce(or_, (self._neighbours[module_index] for module_index in iterate_bits(block)))

    def _generate_partitions(self, remaining: int | None = None) -> Iterator[tuple[int, ...]]:
        """Yields the partitions of `remaining` into connected blocks, finest first.

        Disconnected blocks are skipped, since merging modules that share nothing changes no posterior.
        """
        if remaining is None:
            remaining = (1 << len(self.structure.modules)) - 1
        if not remaining:
            yield ()
            return
        for block in self._generate_connected_blocks(1 << get_lowest_bit(remaining), remaining if self.merge else 0):
            for other_blocks in self._generate_partitions(remaining & ~block):
                yield (block, *other_blocks)

    def _generate_connected_blocks(self, block: int, allowed: int) -> Iterator[int]:
        """Yields, once each, the connected sets that extend `block` by modules in `allowed`."""
        yield block
        for module_index in iterate_bits(self._get_neighbours(block) & allowed & ~block):
            allowed &= ~(1 << module_index)
            yield from self._generate_connected_blocks(block | 1 << module_index, allowed)

    def _generate_orders(self, blocks: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """Yields one order of `blocks` per acyclic orientation of their graph, starting with the input order."""
        block_count = len(blocks)
        edges = [(i, j) for j in range(block_count) for i in range(j) if self._get_neighbours(blocks[i]) & blocks[j]]
        pending = [(0, [0] * block_count)]  # the number of edges directed so far, and the ancestors of each block
        while pending:
            directed_count, ancestors = pending.pop()
            if directed_count == len(edges):
                yield tuple(blocks[i] for i in _sort_topologically(ancestors))
                continue
            for parent, child in (edges[directed_count][::-1], edges[directed_count]):
                if not ancestors[parent] >> child & 1:
                    new_ancestors = ancestors[parent] | 1 << parent
                    updated_ancestors = [
                        block_ancestors | new_ancestors
                        if i == child or block_ancestors >> child & 1
                        else block_ancestors
                        for i, block_ancestors in enumerate(ancestors)
                    ]
                    pending.append((directed_count + 1, updated_ancestors))


def _sort_topologically(ancestors: Sequence[int]) -> Iterator[int]:
    """Yields indices in topological order, lowest available first. `ancestors` holds a bit set per index."""
    remaining = (1 << len(ancestors)) - 1
    while remaining:
        next_index = next(i for i in iterate_bits(remaining) if not ancestors[i] & remaining)
        remaining ^= 1 << next_index
        yield next_index
