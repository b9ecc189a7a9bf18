"""Decisions on shared parameters: which modules infer a version, which is kept, and which the others use."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_

from cutstan.cut import Decision
from cutstan.errors import CutstanError, suggest_name
from cutstan.graph.structure import Structure, get_lowest_bit, iterate_bits


@dataclass(frozen=True)
class ResolvedDecision:
    """A decision restricted to one node. `keep` is a module index, and the other modules are bit sets."""

    inferred_in: int
    keep: int
    given: tuple[tuple[int, int], ...]  # (consumer modules, the modules whose version they may use)
    early_modules: int  # modules that contain the node before any version exists, and infer an auxiliary copy

    def get_source(self, module: int) -> int | None:
        """Returns the module whose version `module` conditions on: the requested, else the kept, else the latest."""
        earlier_producers = self.inferred_in & ((1 << module) - 1)
        for consumers, sources in self.given:
            if consumers >> module & 1 and earlier_producers & sources:
                earlier_producers &= sources
        if earlier_producers >> self.keep & 1:
            return self.keep
        return earlier_producers.bit_length() - 1 if earlier_producers else None


def resolve_decisions(structure: Structure, decisions: Mapping[str, Decision]) -> dict[str, ResolvedDecision]:
    """Returns, per shared node, its variable's decision restricted to the modules that contain the node."""
    resolved = {}
    for variable, decision in decisions.items():
        if variable not in structure.variables:
            raise CutstanError(
                f"There is a decision on {variable}, which is not a parameter.",
                hint=suggest_name(str(variable), map(str, structure.variables)),
            )
        nodes = structure.variables[variable]
        modules_by_name = _resolve_module_names(structure, variable, decision)
        inferred_in = reduce(or_, (modules_by_name[name] for name in decision.inferred_in))
        version_sources = tuple(
            (modules_by_name[consumer], modules_by_name[source]) for consumer, source in decision.given.items()
        )
        for node in nodes:
            containing_modules = structure.containing_modules[node]
            if containing_modules.bit_count() > 1 and (producers := containing_modules & inferred_in):
                keep = next(
                    get_lowest_bit(kept_modules)
                    for name in (decision.keep, *decision.inferred_in)
                    if (kept_modules := modules_by_name[name] & producers)
                )
                resolved[node] = ResolvedDecision(
                    producers, keep, version_sources, containing_modules & ((1 << get_lowest_bit(producers)) - 1)
                )
    return resolved


def _resolve_module_names(structure: Structure, variable: str, decision: Decision) -> dict[str, int]:
    """Validates `decision` and maps each name in it to a bit set of modules. `step` matches every `step[t]`."""
    containing_modules = reduce(or_, (structure.containing_modules[node] for node in structure.variables[variable]))
    if not decision.inferred_in:
        raise CutstanError(f"The decision on {variable} needs inferred_in: the modules that infer it.")
    for version in (decision.keep, *decision.given.values()):
        if not {version, version.rpartition("[")[0]} & set(decision.inferred_in):
            raise CutstanError(f"{version} has no version of {variable}, as it is not in inferred_in.")
    modules_by_name = {}
    for name in (*decision.inferred_in, decision.keep, *decision.given, *decision.given.values()):
        steps = (
            [name]
            if name in structure.module_indices
            else [module for module in structure.modules if module.startswith(name + "[")]
        )
        if not steps:
            message = f"The decision on {variable} names {name}, which is not a module."
            raise CutstanError(message, hint=suggest_name(name, structure.modules))
        modules_by_name[name] = sum(1 << structure.module_indices[step] for step in steps)
        if not modules_by_name[name] & containing_modules:
            dependent_names = ", ".join(
                structure.modules[module_index] for module_index in list(iterate_bits(containing_modules))[:10]
            )
            raise CutstanError(
                f"The decision on {variable} names module {name}, whose data do not depend on {variable}.",
                hint=f"The modules that depend on it are: {dependent_names}."
                if dependent_names
                else "No module depends on it.",
            )
    for consumer, source in decision.given.items():
        if consumer in decision.inferred_in:
            raise CutstanError(f"{consumer} infers {variable}, so it cannot also be given a version of it.")
        if get_lowest_bit(modules_by_name[source] & containing_modules) >= get_lowest_bit(
            modules_by_name[consumer] & containing_modules
        ):
            raise CutstanError(
                f"Module {consumer} cannot be given {source}'s version of {variable}, as {source} comes later.",
                hint=f"List {source} before {consumer}, or give it an earlier version.",
            )
    return modules_by_name


def count_decisions(module_count: int) -> int:
    """Returns the number of decisions on a parameter shared by `module_count` ordered modules: 1, 3, 10, 37, ..."""
    return _build_completion_table(module_count - 1)[-1][1]


@cache
def _build_completion_table(module_count: int) -> list[list[int]]:
    """Returns a table whose entry [m][v] counts the ways to complete a decision with m modules left and v versions."""
    table = [list(range(module_count + 2))]
    for _ in range(module_count):
        previous_row = table[-1]
        # The next module either uses one of the existing versions or infers a new one.
        table.append(
            [
                version_count * previous_row[version_count] + previous_row[version_count + 1]
                for version_count in range(len(previous_row) - 1)
            ]
        )
    return table


def unrank_decision(containing_modules: tuple[str, ...], rank: int) -> Decision:
    """Returns the decision with index `rank` in `range(count_decisions(...))`, omitting default `given` entries.

    Rank 0 is the standard cut, in which only the first of `containing_modules` infers the parameter.
    """
    table = _build_completion_table(len(containing_modules) - 1)
    producers, version_sources = [containing_modules[0]], {}
    for module, completions in zip(containing_modules[1:], reversed(table[:-1]), strict=True):
        completion_count = completions[len(producers)]
        if rank < completion_count * len(producers):
            choice, rank = divmod(rank, completion_count)
            version_sources[module] = (producers[choice], tuple(producers))
        else:
            rank -= completion_count * len(producers)
            producers.append(module)
    keep = producers[rank]
    non_default_sources = {
        consumer: source
        for consumer, (source, available) in version_sources.items()
        if source != (keep if keep in available else available[-1])
    }
    return Decision(tuple(producers), keep, non_default_sources)
