"""Binds external draws to the stages that they replace, and validates them against the declared constraints."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cutstan.analysis.tracing.trace import Trace, VariableNodes, get_known_numbers
from cutstan.analysis.tracing.values import make_constant
from cutstan.codegen.planner import IMPUTED_STAGE_NAME
from cutstan.errors import CutstanError
from cutstan.io.draws import ExternalDraws
from cutstan.plan import Variable
from cutstan.syntax.ast import Declaration, Expression
from cutstan.syntax.printer import format_stan
from cutstan.syntax.traversal import collect_names
from cutstan.syntax.types import unconstrained
from cutstan.translation.translation import Translation

ROUNDING_TOLERANCE = 1e-4  # CSV files often have six significant digits


def bind_external_draws(
    translation: Translation, module_draws: Mapping[str, ExternalDraws], imputed_draws: Mapping[str, ExternalDraws]
) -> dict[str, Any]:
    """Returns a (draws, outputs) array for each stage of kind "supplied"."""
    plan, trace, get_declared_module = translation.plan, translation.trace, translation.writer.get_declared_module
    variables = {variable.name: variable for variable in plan.variables}
    _validate_external_stages(translation, {stage.name for stage in plan.stages if stage.kind == "supplied"})
    stage_draws, draws_by_variable = {}, dict[str, Any]()
    for stage in (stage for stage in plan.stages if stage.kind == "supplied"):
        sources = imputed_draws if stage.name == IMPUTED_STAGE_NAME else {}
        module_source = module_draws.get(stage.name) or module_draws.get(get_declared_module(stage.name))
        column_blocks = [np.empty((next(iter({**module_draws, **imputed_draws}.values())).draw_count, 0))]
        for output in stage.outputs:
            source, variable = sources.get(output.name) or module_source, variables[output.name]
            assert source
            labels = variable.get_labels()
            column_blocks.append(
                source.read_columns(
                    [labels[position] for position in output.positions], {variable.name: variable.shape}
                )
            )
            variable_draws = draws_by_variable.setdefault(
                output.name, np.full((len(column_blocks[0]), variable.size), np.nan)
            )
            variable_draws[:, output.positions] = column_blocks[-1]
        stage_draws[stage.name] = np.hstack(column_blocks)
    for declaration in (*trace.program.data, *trace.program.parameters):
        if declaration.name in draws_by_variable:
            _validate_draws(trace, declaration, variables, draws_by_variable)
    return stage_draws


def _validate_external_stages(translation: Translation, external_stages: set[str]) -> None:
    """Rejects external draws for a module that depends on a fitted module, or is influenced by another."""
    for factor in translation.factorisation.factors:
        if factor.name in external_stages:
            for producer in set(factor.given.values()) - external_stages:
                raise CutstanError(
                    f"{factor.name} is conditional on {producer}, so it needs the matching draws of that module.",
                    hint=f"Supply {producer} too, from the same fit.",
                )
            for child_module in factor.powers.keys() - {factor.name}:
                raise CutstanError(
                    f"{child_module} has influence on {factor.name}, whose draws are supplied and cannot be changed.",
                    hint=f"Set the influence of {child_module} to 0, or let cutstan fit {factor.name}.",
                )


def _validate_draws(
    trace: Trace, declaration: Declaration, variables: Mapping[str, Variable], draws_by_variable: Mapping[str, Any]
) -> None:
    """Checks the draws of one variable against its declared type and bounds. NaN marks absent elements."""
    variable, declared_type, draws = variables[declaration.name], declaration.type, draws_by_variable[declaration.name]
    violations = [(draws != np.round(draws), "a whole number")] if declared_type.kind == "int" else []
    for bound, is_outside, relation in (
        (declared_type.lower, np.less, "at least"),
        (declared_type.upper, np.greater, "at most"),
    ):
        if bound:
            violations.append(
                (
                    is_outside(draws, _evaluate_bound(trace, bound, variables, draws_by_variable)),
                    f"{relation} {format_stan(bound)}",
                )
            )
    if (
        (variable_nodes := trace.parameters.get(declaration.name))
        and variable_nodes.is_structured
        and variable_nodes.size
    ):
        violations += [
            (is_invalid, f"part of a valid {declared_type.kind}")
            for is_invalid in _find_constraint_violations(variable_nodes, draws)
        ]
    for is_invalid, requirement in violations:
        for row, column in np.argwhere(is_invalid & ~np.isnan(draws))[:1]:
            raise CutstanError(
                f"In upstream draw {row + 1}, {variable.get_labels()[column]} is {draws[row, column]:.6g}, "
                f"but must be {requirement}.",
                declaration.location,
                "Supply draws of this variable, on the scale on which it is declared.",
            )


def _evaluate_bound(
    trace: Trace, bound: Expression, variables: Mapping[str, Variable], draws_by_variable: Mapping[str, Any]
) -> Any:
    """Evaluates `bound`, with a row per draw if it depends on other external draws. Unknown values are NaN."""
    dependencies, evaluate, environment = (
        collect_names(bound) & draws_by_variable.keys(),
        trace.expressions.compile(bound),
        dict(trace.variables),
    )
    rows = []
    for row in range(len(draws_by_variable[min(dependencies)]) if dependencies else 1):
        for name in dependencies:
            kind = unconstrained(trace.scope.types[name]).kind
            environment[name] = make_constant(
                kind, draws_by_variable[name][row].reshape(variables[name].shape, order="F")
            )
        bound_values = get_known_numbers(evaluate(environment))
        rows.append(np.ravel(np.nan if bound_values is None else bound_values, order="F"))
    return np.array(rows)


def _find_constraint_violations(variable_nodes: VariableNodes, draws: Any) -> Iterator[Any]:
    """Yields a mask over `draws` of the elements that violate a constrained type, such as simplex."""
    kind, columns = variable_nodes.declaration.type.kind, variable_nodes.constrained_blocks - variable_nodes.first_node
    blocks = draws[:, columns]
    violation_tests = {
        "simplex": lambda x: (x < 0).any(-1) | (abs(x.sum(-1) - 1) > ROUNDING_TOLERANCE),
        "ordered": lambda x: (np.diff(x) < 0).any(-1),
        "positive_ordered": lambda x: (np.diff(x, prepend=0) < 0).any(-1),
        "unit_vector": lambda x: abs((x * x).sum(-1) - 1) > ROUNDING_TOLERANCE,
        "sum_to_zero_vector": lambda x: abs(x.sum(-1)) > ROUNDING_TOLERANCE * (1 + abs(x).sum(-1)),
    }
    if kind in violation_tests:
        is_invalid_block = violation_tests[kind](blocks)
    elif kind.startswith(("cholesky", "cov", "corr")):
        matrices = blocks.reshape(*blocks.shape[:2], *variable_nodes.shape[-2:])
        is_complete = ~np.isnan(blocks).any(-1)
        if kind.startswith("cholesky"):
            is_invalid_block, diagonal = (np.triu(matrices, 1) != 0).any((-1, -2)), (matrices * matrices).sum(-1)
        else:
            is_invalid_block = ~np.isclose(matrices, matrices.swapaxes(-1, -2), ROUNDING_TOLERANCE).all((-1, -2))
            is_invalid_block |= np.linalg.eigvalsh(np.nan_to_num(matrices)).min(-1) < -ROUNDING_TOLERANCE
            diagonal = np.diagonal(matrices, axis1=-2, axis2=-1)
        is_invalid_block = is_complete & (
            is_invalid_block | ("corr" in kind) & (abs(diagonal - 1) > ROUNDING_TOLERANCE).any(-1)
        )
    else:
        return
    is_invalid = np.zeros(draws.shape, bool)
    is_invalid[:, columns] = is_invalid_block[..., None]
    yield is_invalid
