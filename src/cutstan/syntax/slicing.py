"""Def-use closures and backward slices over the top-level statements of one block."""

from collections.abc import Collection, Iterable

from cutstan.syntax.ast import Body, Declaration
from cutstan.syntax.traversal import collect_assigned_names, collect_names
from cutstan.syntax.types import unconstrained


class BlockSlicer:
    """A flow-insensitive slicer: a variable in a slice keeps every statement that assigns it, so a loop body is safe.

    `writes[i]` and `reads[i]` are the variables of statement i. Only variables declared at the top level of `body`, and
    the `outer_names`, count as written: nested scopes may reuse one name for unrelated variables.
    """

    def __init__(self, body: Body, outer_names: Collection[str] = ()) -> None:
        self.body = body
        self.declarations = {statement.name: statement for statement in body if isinstance(statement, Declaration)}
        variables = {*self.declarations, *outer_names}
        self.writes = [collect_assigned_names(statement) & variables for statement in body]
        self.reads = [collect_names(statement) for statement in body]

    def find_dependents(self, names: Iterable[str]) -> set[str]:
        """`names`, and every variable that is computed from them."""
        dependents, previous_count = set(names), -1
        while previous_count != len(dependents):
            previous_count = len(dependents)
            for writes, reads in zip(self.writes, self.reads, strict=True):
                if dependents & (reads | writes):
                    dependents |= writes
        return dependents

    def slice_backward(
        self, names: Iterable[str], given: Collection[str] = (), required_indices: Collection[int] = ()
    ) -> tuple[Body, set[str]]:
        """The statements that compute `names`, and every name that those statements use.

        The `given` variables need no statements. The statements at `required_indices` are always kept.
        """
        used, kept_indices, previous_count = set(names), set[int](), -1
        while previous_count != len(used):
            previous_count = len(used)
            for index in reversed(range(len(self.body))):
                if index in required_indices or any(name in used and name not in given for name in self.writes[index]):
                    kept_indices.add(index)
                    used |= self.writes[index] | self.reads[index]
            for name in used & self.declarations.keys():
                used |= collect_names(unconstrained(self.declarations[name].type))
        return tuple(self.body[index] for index in sorted(kept_indices)), used


def slice_statements(body: Body, names: Iterable[str], required_indices: Collection[int] = ()) -> Body:
    """The statements of `body` that compute `names`, with those at `required_indices` and all that they need."""
    return BlockSlicer(body).slice_backward(names, required_indices=required_indices)[0]
