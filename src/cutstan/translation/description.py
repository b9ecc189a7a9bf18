"""Summarizes and formats a plan, and explains why a parameter belongs to its module."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import TypeVar

import numpy as np

from cutstan.analysis.attribution.explain import find_dependency_lines
from cutstan.analysis.attribution.observations import compile_selector, format_elements, resolve_variable_name
from cutstan.codegen.planner import ProgramWriter
from cutstan.cut import Cut
from cutstan.graph import Factor
from cutstan.graph.factors import Factorisation
from cutstan.graph.structure import Structure
from cutstan.metadata import PlanEdge, PlanStep, PlanSummary

Item = TypeVar("Item")
_TITLE_BY_ROLE = {"prior": "From the prior alone (prior_only)", "rest": "Informed by no data, and drawn last"}


def _abbreviate_items(items: Sequence[Item], max_count: int) -> Sequence[Item | None]:
    """Shortens `items` to the first `max_count - 1`, None and the last, if that omits at least two."""
    return items if len(items) <= max_count + 1 else [*items[: max_count - 1], None, items[-1]]


def _format_list(names: Iterable[str]) -> str:
    return ", ".join(name or "..." for name in _abbreviate_items(list(names), 12))


def _format_factor(structure: Structure, factor: Factor) -> Iterator[str]:
    yield _TITLE_BY_ROLE.get(factor.role, f"Module {factor.name}")
    nodes_by_producer: dict[str, list[str]] = {}
    for node, producer in factor.given.items():
        nodes_by_producer.setdefault(producer, []).append(node)
    given_labels = (f"{_format_list(nodes)} (from {producer})" for producer, nodes in nodes_by_producer.items())
    rows = {
        "observes": _format_list(structure.observes.get(factor.name, ())),
        "reads": _format_list(factor.covariates),
        "given": _format_list(given_labels),
        "infers": _format_list(node + " (a throw-away copy)" * (node in factor.copies) for node in factor.infers)
        or "nothing",
        "influence": _format_list(
            f"{name} at {power:g}" for name, power in factor.powers.items() if name != factor.name
        ),
    }
    yield from (f"  {label:<10}{text}" for label, text in rows.items() if text)


def format_plan(writer: ProgramWriter, factorisation: Factorisation, has_data: bool) -> str:
    lines: list[str] = []
    for _, group in groupby(factorisation.factors, lambda factor: writer.get_declared_module(factor.name)):
        factors = list(group)
        for factor in _abbreviate_items(factors, 3):
            lines += (
                _format_factor(writer.dependence.structure, factor)
                if factor
                else [f"... {len(factors) - 3:,} more steps ..."]
            )
    lines += ["", "Order"]
    for _, edges in groupby(factorisation.edges, lambda edge: writer.get_declared_module(edge.child)):
        for edge in _abbreviate_items(list(edges), 6):
            reason = "fixed by the graph" if edge and edge.fixed else "the listing's choice"
            lines.append(
                f"  {edge.parent} -> {edge.child}: {reason}; they share {_format_list(edge.shares)}"
                if edge
                else "  ..."
            )
    if not factorisation.edges:
        lines.append(
            "  The modules share nothing, so they are unordered." if len(writer.step_indices) > 1 else "  One module."
        )
    lines += ["", "Cut posterior", f"  {factorisation.formula()}"]
    notes = list(factorisation.notes)
    if not has_data:
        notes.append("Without the data, a container counts as one variable and every branch as taken.")
    return "\n".join([*lines, *(["", "Notes", *(f"  {note}" for note in notes)] if notes else [])])


def summarize_plan(writer: ProgramWriter, factorisation: Factorisation, has_data: bool) -> PlanSummary:
    structure = writer.dependence.structure
    steps = tuple(
        PlanStep(
            factor.name,
            list(structure.observes.get(factor.name, ())),
            list(factor.infers),
            sorted(factor.copies),
            list(factor.given),
            {module: power for module, power in factor.powers.items() if module != factor.name},
        )
        for factor in factorisation.factors
    )
    edges = tuple(PlanEdge(edge.parent, edge.child, list(edge.shares), edge.fixed) for edge in factorisation.edges)
    parents = {node: sorted(node_parents) for node, node_parents in structure.parents.items()}
    text = format_plan(writer, factorisation, has_data)
    return PlanSummary(text, factorisation.formula(), list(factorisation.notes), parents, steps, edges)


def format_explanation(writer: ProgramWriter, factorisation: Factorisation, cut: Cut, name: str) -> str:
    """Returns text that says which module infers each part of the parameter `name`, and why."""
    trace, dependence = writer.trace, writer.dependence
    parameter = trace.parameters[
        resolve_variable_name(name, cut, trace.program, trace.program.parameters, "parameters")
    ]
    nodes = np.unique(compile_selector(name, cut, trace)(0))
    factors, blocks = {factor.name: factor for factor in factorisation.factors}, list(dependence.blocks)
    lines = []
    for block_index in _abbreviate_items(np.unique(dependence.block_indices[nodes]).tolist(), 6):
        if block_index is None:
            lines.append("...")
            continue
        block_nodes = nodes[dependence.block_indices[nodes] == block_index]
        label, factor = (
            format_elements(parameter, block_nodes),
            factors[factorisation.reporting_factors[blocks[block_index]]],
        )
        if factor.role != "module":
            reason = (
                "it is prior_only, or an ancestor of one that is" if factor.role == "prior" else "no data depend on it"
            )
            lines.append(f"{label} is drawn from its prior: {reason}.")
            continue
        step = writer.step_indices[factor.name]
        reason = (
            "the first module that depends on it"
            if dependence.first_step[block_nodes[0]] == step
            else "as the cut decides"
        )
        lines.append(f"{label} is inferred in {factor.name}, {reason}:")
        lines += [f"  {line}: {line.text.strip()}" for line in find_dependency_lines(dependence, step, block_nodes[0])]
        if readers := [reader.name for reader in factors.values() if blocks[block_index] in reader.given]:
            lines.append(f"  It is then given to {_format_list(readers)}.")
    return "\n".join(lines) or f"{name} has no elements."
