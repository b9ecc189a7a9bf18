"""Enumerates the alternatives to the cut that the user declared."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from cutstan.cut import Cut, Module, read_cut
from cutstan.errors import CutstanError, suggest_name
from cutstan.graph.space import Space, Update
from cutstan.model import CutModel
from cutstan.translation.translation import Translation

CutSources: TypeAlias = Mapping[str, Any] | Iterable[Any]


class Candidate(NamedTuple):
    name: str
    cut: Cut
    formula: str


@dataclass(frozen=True)
class CutSpace:
    """The belief updates of a Stan program. Iteration is lazy and yields each distinct posterior once."""

    declared_cut: Cut
    updates: Space

    @staticmethod
    def from_translation(translation: Translation, merge: bool) -> "CutSpace":
        cut = translation.cut
        if repeated_module := next((module for module in cut.modules if module.each), None):
            raise CutstanError(
                f"The steps of module {repeated_module.name} cannot be merged and reordered.",
                cut.locate(repeated_module.each or ""),
                "List the blocks of steps that you want rearranged as modules of their own, without each.",
            )
        return CutSpace(cut, Space(translation.structure, prior_only=translation.factorisation.prior_only, merge=merge))

    def count(self, stop_above: int | None = None) -> int:
        """Counts the combinations of merger, order and decisions: an upper bound on the distinct posteriors."""
        return self.updates.count(stop_above)

    def list_candidates(self, limit: int = 1000) -> list[Candidate]:
        """Returns all candidates. Raises CutstanError if there are more than `limit`."""
        return list(map(self.build_candidate, self.updates.listed(limit)))

    def __iter__(self) -> Iterator[Candidate]:
        return map(self.build_candidate, self.updates)

    def build_candidate(self, update: Update) -> Candidate:
        modules_by_name = {module.name: module for module in self.declared_cut.modules}
        modules = tuple(
            replace(modules_by_name[name], influence=0.0)
            if len(member_names) == 1
            else _merge_modules(name, map(modules_by_name.__getitem__, member_names))
            for name, member_names in update.modules.items()
        )
        cut = Cut(modules, self.declared_cut.prior_only, update.decisions)
        return Candidate(describe_cut(cut), cut, update.formula())


def cuts(model: CutModel, data: Any = None, *, merge: bool = True, engine: str = "auto") -> CutSpace:
    """Enumerates the cut posteriors over the declared modules and, if `merge` is set, their mergers.

    Candidates differ in the partition of the data, the module order and the decisions. All have influence 0, and the
    declared cut comes first.
    """
    return CutSpace.from_translation(model.plan(data, engine=engine), merge)


def _merge_modules(name: str, modules: Iterable[Module]) -> Module:
    return Module(name, tuple(selector for module in modules for selector in module.observes))


def build_full_bayes_cut(translation: Translation) -> Cut:
    """Returns a cut with no `prior_only` variables and a single module that observes all the data."""
    modules = translation.cut.modules
    if any(module.each for module in modules):
        return Cut((Module("all", tuple(translation.observed)),))
    return Cut((_merge_modules("+".join(module.name for module in modules), modules),))


def replace_influence(cut: Cut, modules: Collection[str], influence: float) -> Cut:
    return replace(
        cut,
        modules=tuple(
            replace(module, influence=influence) if module.name in modules else module for module in cut.modules
        ),
    )


def validate_module_names(cut: Cut, names: str | Iterable[str]) -> tuple[str, ...]:
    """Returns `names` without duplicates. Raises CutstanError if one is not a module of `cut`."""
    valid_names = [module.name for module in cut.modules]
    names = (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
    for name in names:
        if name not in valid_names:
            raise CutstanError(f"The cut has no module {name}.", hint=suggest_name(name, valid_names))
    return names


def describe_cut(cut: Cut) -> str:
    """Formats `cut` as a short name, such as `a > b; theta in a, [b]`. Brackets mark the reported version."""
    parts = [" > ".join(module.name + (f"^{module.influence:g}" if module.influence else "") for module in cut.modules)]
    for variable, decision in cut.decisions.items():
        producers = ", ".join(f"[{name}]" if name == decision.keep else name for name in decision.inferred_in)
        conditions = "".join(f" ({consumer} given {source})" for consumer, source in decision.given.items())
        parts.append(f"{variable} in {producers}{conditions}")
    return "; ".join(parts)


def read_named_cuts(sources: CutSources) -> dict[str, Cut]:
    """Reads cuts from a mapping of names to cuts, or from a list of Candidates or values that `cut=` accepts."""
    if isinstance(sources, Mapping):
        return {str(name): read_cut(cut) for name, cut in sources.items()}
    cuts_by_name: dict[str, Cut] = {}
    for source in [sources] if isinstance(sources, str | PathLike | Cut | Candidate) else sources:
        cut = source.cut if isinstance(source, Candidate) else read_cut(source)
        stem = name = Path(fspath(source)).stem if isinstance(source, str | PathLike) else describe_cut(cut)
        suffix_number = 1
        while name in cuts_by_name:
            suffix_number += 1
            name = f"{stem} ({suffix_number})"
        cuts_by_name[name] = cut
    return cuts_by_name
