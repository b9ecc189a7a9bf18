"""A DAG with a partition of its data, and the modules that they define (Liu and Goudie, Rule 1)."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from cutstan._util.caching import cached_property
from cutstan.errors import CutstanError


@dataclass(frozen=True)
class Structure:
    """A DAG and a partition of its data. Nodes that no module observes are parameters.

    A node may represent many elements of one variable, so `parents` may have cycles among parameters. Modules are
    indexed from 0 in declaration order, and a set of modules is a bit set: an integer with those bits set.
    """

    parents: Mapping[str, Collection[str]]  # every node is a key
    observes: Mapping[str, Collection[str]]  # module -> its data, most trusted first
    node_variables: Mapping[str, str] = field(default_factory=dict)  # node -> declared variable; by default itself

    @cached_property
    def modules(self) -> tuple[str, ...]:
        return tuple(self.observes)

    @cached_property
    def module_indices(self) -> dict[str, int]:
        return {module: module_index for module_index, module in enumerate(self.observes)}

    @cached_property
    def observer(self) -> dict[str, str]:
        """The module that observes each data node."""
        observer: dict[str, str] = {}
        for module, data in self.observes.items():
            for node in data:
                if observer.setdefault(node, module) != module:
                    raise CutstanError(f"{node} is observed by both {observer[node]} and {module}.")
        return observer

    @cached_property
    def variables(self) -> dict[str, list[str]]:
        """The nodes of each parameter."""
        variables: dict[str, list[str]] = {}
        for node in self.parents:
            if node not in self.observer:
                variables.setdefault(self.node_variables.get(node, node), []).append(node)
        return variables

    @cached_property
    def children(self) -> dict[str, list[str]]:
        children: dict[str, list[str]] = {node: [] for node in self.parents}
        for node, parents in self.parents.items():
            for parent in parents:
                children[parent].append(node)
        return children

    @cached_property
    def _node_indices(self) -> dict[str, int]:
        return {node: index for index, node in enumerate(self.parents)}

    def sort_nodes(self, nodes: Iterable[str]) -> tuple[str, ...]:
        """Returns `nodes` in the order of the keys of `parents`."""
        return tuple(sorted(nodes, key=self._node_indices.__getitem__))

    def find_ancestors(self, nodes: Iterable[str], predicate: Callable[[str], bool] = lambda _: True) -> set[str]:
        """Returns the parameter ancestors of `nodes`, stopping at data and at nodes that fail `predicate`."""
        ancestors: set[str] = set()
        pending = list(nodes)
        while pending:
            for parent in self.parents[pending.pop()]:
                if parent not in ancestors and parent not in self.observer and predicate(parent):
                    ancestors.add(parent)
                    pending.append(parent)
        return ancestors

    @cached_property
    def containing_modules(self) -> dict[str, int]:
        """Per node, the bit set of the modules that contain it (Rule 1). Lazy, as a standard cut does not need it."""
        containing_modules = dict.fromkeys(self.parents, 0)
        for node, module in self.observer.items():
            containing_modules[node] |= 1 << self.module_indices[module]
            for parent in self.parents[node]:
                containing_modules[parent] |= 1 << self.module_indices[module]
        children_first = self._sort_parameters_children_first()
        changed = True
        while changed:  # one pass suffices unless there are cycles
            changed = False
            for node in children_first:
                for parent in self.parents[node]:
                    if (union := containing_modules[parent] | containing_modules[node]) != containing_modules[parent]:
                        containing_modules[parent], changed = union, True
        return containing_modules

    def _sort_parameters_children_first(self) -> list[str]:
        postorder, visited = [], set(self.observer)
        pending = [(node, False) for node in self.parents]
        while pending:
            node, is_finished = pending.pop()
            if is_finished:
                postorder.append(node)
            elif node not in visited:
                visited.add(node)
                pending += [(node, True), *((parent, False) for parent in self.parents[node])]
        return postorder[::-1]

    def contains_node(self, module: str, node: str) -> bool:
        return bool(self.containing_modules[node] >> self.module_indices[module] & 1)


def iterate_bits(bit_set: int) -> Iterator[int]:
    """Yields the indices of the set bits, in ascending order."""
    while bit_set:
        index = get_lowest_bit(bit_set)
        yield index
        bit_set ^= 1 << index


def get_lowest_bit(bit_set: int) -> int:
    """Returns the index of the lowest set bit, or -1 if there is none."""
    return (bit_set & -bit_set).bit_length() - 1
