"""Resolves the cut's `observes` and `prior_only` entries to data-flow nodes."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cutstan.analysis.tracing import indexing
from cutstan.analysis.tracing.dataflow_graph import CONSTANT, NO_NODES, Nodes
from cutstan.analysis.tracing.trace import Trace, VariableNodes, get_known_numbers
from cutstan.analysis.tracing.values import Array, EvaluationError, Opaque, Value, as_array, make_constant
from cutstan.cut import Cut, Module
from cutstan.errors import CutstanError, suggest_name
from cutstan.syntax.ast import Binary, Declaration, Expression, Index, Name, Program, Range, Unary
from cutstan.syntax.parser import parse_expression
from cutstan.syntax.traversal import collect_assigned_names, collect_names, get_assigned_roots

MAX_STEPS = 1_000_000
_BOOLEAN_OPERATORS = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "&&": np.logical_and,
    "||": np.logical_or,
}


@dataclass(frozen=True, eq=False)
class Step:
    """A declared module, or one step of an `each` module, with the nodes of the data that it observes."""

    name: str
    module: Module
    nodes: Nodes


class _MissingDataError(Exception):
    """A selection depends on data that were not supplied."""


def resolve_variable_name(entry: str, cut: Cut, program: Program, block: Iterable[Declaration], block_name: str) -> str:
    """Returns the variable that a cut `entry` names, which must be declared in `block` (called `block_name`)."""
    location, declared_names = cut.locate(entry), [declaration.name for declaration in block]
    root_names = get_assigned_roots(parse_expression(entry, location))
    if len(root_names) != 1:
        raise CutstanError(
            f'"{entry}" is not a variable or a part of one.', location, 'Write "y", "y[1:10]" or "y[g == 1]".'
        )
    if root_names[0] not in declared_names:
        is_transformed_data = block_name == "data" and root_names[0] in collect_assigned_names(program.transformed_data)
        hint = (
            "Name the data that it is computed from."
            if is_transformed_data
            else suggest_name(root_names[0], declared_names)
        )
        raise CutstanError(f"{root_names[0]} is not declared in the program's {block_name} block.", location, hint)
    return root_names[0]


def find_observed_variables(cut: Cut, program: Program) -> dict[str, tuple[str, ...]]:
    """Returns, for each observed variable, the modules that observe any of its elements."""
    observers: dict[str, dict[str, None]] = {}
    for module in cut.modules:
        for entry in module.observes:
            observers.setdefault(resolve_variable_name(entry, cut, program, program.data, "data"), {})[module.name] = (
                None
            )
    return {name: tuple(modules) for name, modules in observers.items()}


def expand_steps(cut: Cut, trace: Trace) -> list[Step]:
    """Returns one Step per module, or per value of the loop variable of an `each` module."""
    steps = []
    for module in cut.modules:
        step_variable, values = _evaluate_each_clause(module, cut, trace) if module.each else ("", [0])
        selectors = [compile_selector(entry, cut, trace, step_variable) for entry in module.observes]
        for value in values:
            nodes = np.concatenate([NO_NODES, *(select_nodes(value) for select_nodes in selectors)])
            steps.append(Step(f"{module.name}[{value}]" if module.each else module.name, module, nodes))
    if len({step.name for step in steps}) < len(steps):
        raise CutstanError("Two modules or steps have the same name.", hint="Rename one, or list each value once.")
    return steps


def _evaluate_each_clause(module: Module, cut: Cut, trace: Trace) -> tuple[str, list[int]]:
    """Returns the loop variable and the values of a clause such as `t in 1:T`."""
    assert module.each
    location = cut.locate(module.each)
    if not (match := re.fullmatch(r"\s*([A-Za-z]\w*)\s+in\b(.+)", module.each, re.DOTALL)):
        raise CutstanError(f'each = "{module.each}" has invalid syntax.', location, 'Write it as "t in 1:T".')
    # A range parses only as an index, so wrap it in one.
    index_expression = parse_expression(f"x[{match[2]}]", location)
    assert isinstance(index_expression, Index)
    domain = index_expression.indices[0]
    _validate_names(domain, module.each, cut, trace, "")
    bounds: list[Any] = [
        bound and trace.evaluate(bound)
        for bound in ((domain.low, domain.high) if isinstance(domain, Range) else (domain,))
    ]
    if any(bound is None for bound in bounds):
        raise CutstanError(
            f'The data are needed to determine the steps of "{module.each}".', location, "Supply the data."
        )
    if isinstance(domain, Range) and all(type(bound) is int for bound in bounds):
        values: Any = range(bounds[0], bounds[1] + 1)
    elif np.ndim(bounds[0]) == 1 and len(bounds) == 1:
        values = bounds[0].astype(int).tolist()
    else:
        raise CutstanError(f'"{module.each}" must run over a range or an array of integers.', location)
    if not 0 < len(values) <= MAX_STEPS:
        raise CutstanError(f'"{module.each}" has {len(values):,} steps, but needs 1 to {MAX_STEPS:,}.', location)
    return match[1], list(values)


def _validate_names(tree: Any, entry: str, cut: Cut, trace: Trace, step_variable: str) -> None:
    declared_names = [
        *(declaration.name for declaration in trace.program.data),
        *trace.transformed_data.declarations,
        *filter(None, [step_variable]),
    ]
    for name in sorted(collect_names(tree) - set(declared_names)):
        raise CutstanError(
            f'{name}, in "{entry}", is not among the data.', cut.locate(entry), suggest_name(name, declared_names)
        )


def compile_selector(entry: str, cut: Cut, trace: Trace, step_variable: str = "") -> Callable[[int], Nodes]:
    """Compiles `entry` to a function from the value of `step_variable` to the selected nodes."""
    expression, indices = parse_expression(entry), list[tuple[Expression | Range, ...]]()
    while isinstance(expression, Index):
        indices.insert(0, expression.indices)
        expression = expression.base
    _validate_names(tuple(indices), entry, cut, trace, step_variable)
    base = trace.expressions.compile(expression)(trace.variables)
    if isinstance(expression, Name) and (variable := trace.parameters.get(expression.name)) and type(base) is Array:
        base = Array(base.kind, base.numbers, variable.nodes)
    compiled_indices = [
        [_compile_index(index, trace, step_variable) for index in index_group] for index_group in indices
    ]
    environment = dict(trace.variables)

    def select_nodes(value: int) -> Nodes:
        environment[step_variable], selected = (value, CONSTANT), base
        try:
            for index_group in compiled_indices:
                selected = _apply_indices(trace, selected, [index(environment) for index in index_group])
        except _MissingDataError:
            raise CutstanError(
                f'The data are needed to determine what "{entry}" selects.', cut.locate(entry), "Supply the data."
            ) from None
        except (EvaluationError, ValueError, TypeError, IndexError) as error:
            raise CutstanError(
                f'"{entry}" does not fit the data: {error}.', cut.locate(entry), "Check its indices."
            ) from None
        return _flatten_nodes(selected)

    return select_nodes


def _flatten_nodes(value: Value) -> Nodes:
    return (
        np.concatenate([_flatten_nodes(slot) for slot in value])
        if type(value) is list
        else as_array(value).nodes.ravel()
    )


def _apply_indices(trace: Trace, base: Value, indices: list[Any]) -> Value:
    """Indexes `base` as Stan does, after converting each boolean filter to integer indices."""
    if type(base) is Opaque:
        raise _MissingDataError
    shape = base.shape if type(base) is Array else ()
    if len(indices) > len(shape):
        raise EvaluationError(f"it has {len(shape)} dimensions, not {len(indices)}")
    for axis, index in enumerate(indices):
        if type(index) is _Filter:
            if len(indices) == 1 and index.shape == shape and len(shape) > 1:
                nodes = base.nodes.flat[index.positions]
                return Array("real", np.zeros(len(nodes)), nodes)
            if index.shape != (shape[axis],):
                raise EvaluationError(f"the filter has size {list(index.shape)}, where {shape[axis]} is needed")
            indices[axis] = make_constant("int", index.positions + 1)
    return indexing.read_indexed(trace.expressions.dataflow, base, indices)


@dataclass(frozen=True)
class _Filter:
    """A boolean index: its shape, and the flat positions at which it is true."""

    shape: tuple[int, ...]
    positions: Nodes


def _compile_index(index: Expression | Range, trace: Trace, step_variable: str) -> Callable[[Any], Any]:
    """Compiles `index` to a function from an environment to a slice, a _Filter or an integer value."""
    if isinstance(index, Range):
        bounds = [bound and _compile_index(bound, trace, step_variable) for bound in (index.low, index.high)]
        return lambda environment: slice(*(bound and bound(environment) for bound in bounds))
    if isinstance(index, Binary) and index.operator == "==" and index.right == Name(step_variable):
        # For `group == t`, sort once so that each step needs a binary search rather than a linear scan.
        keys = None if step_variable in collect_names(index.left) else trace.evaluate(index.left)
        if keys is not None:
            order = np.argsort(keys, axis=None, kind="stable")
            sorted_keys = np.ravel(keys)[order]
            return lambda environment: _Filter(
                np.shape(keys),
                order[
                    slice(
                        *(
                            np.searchsorted(sorted_keys, environment[step_variable][0], side)
                            for side in ("left", "right")
                        )
                    )
                ],
            )
    evaluate_numbers = _compile_numeric_expression(index, trace)

    def evaluate_index(environment: Any) -> Any:
        numbers = np.asarray(evaluate_numbers(environment))
        if numbers.dtype == bool:
            return _Filter(numbers.shape, np.flatnonzero(numbers))
        if numbers.ndim > 1 or (numbers != np.round(numbers)).any():
            raise EvaluationError("an index is not an integer")
        return make_constant("int", numbers)

    return evaluate_index


def _compile_numeric_expression(expression: Expression, trace: Trace) -> Callable[[Any], Any]:
    """Compiles a Stan expression, applying comparisons and logical operators elementwise as R and NumPy do."""
    if isinstance(expression, Binary) and expression.operator in _BOOLEAN_OPERATORS:
        apply_operator, left, right = (
            _BOOLEAN_OPERATORS[expression.operator],
            _compile_numeric_expression(expression.left, trace),
            _compile_numeric_expression(expression.right, trace),
        )
        return lambda environment: apply_operator(left(environment), right(environment))
    if isinstance(expression, Unary) and expression.operator == "!":
        operand = _compile_numeric_expression(expression.operand, trace)
        return lambda environment: np.logical_not(operand(environment))
    evaluate_expression = trace.expressions.compile(expression)
    is_predicate = getattr(expression, "name", "") in ("is_nan", "is_inf")

    def evaluate_numbers(environment: Any) -> Any:
        if (numbers := get_known_numbers(evaluate_expression(environment))) is None:
            raise _MissingDataError
        return np.asarray(numbers, bool) if is_predicate else numbers

    return evaluate_numbers


def format_elements(variable: VariableNodes, nodes: Nodes) -> str:
    """Formats the sorted `nodes` of `variable` as a short label: `y`, `y[1:6]`, `X[3]`, `Sigma[1,2; 2,2]`."""
    if len(nodes) == variable.size:
        return variable.name
    positions, row_count = nodes - variable.first_node, variable.shape[0]
    selected_row_count = len(nodes) * row_count // variable.size
    # Whole rows are written as ranges of the first index; any other selection element by element.
    if (
        selected_row_count * variable.size == len(nodes) * row_count
        and (positions.reshape(-1, selected_row_count) % row_count == positions[:selected_row_count]).all()
    ):
        row_indices = positions[:selected_row_count] + 1
        breaks = np.flatnonzero(np.diff(row_indices) != 1).tolist() if selected_row_count > 1 else []
        ranges = zip(
            [0, *(break_index + 1 for break_index in breaks[:4])], [*breaks[:5], selected_row_count - 1], strict=False
        )
        parts, separator = (
            [
                f"{row_indices[start]}:{row_indices[end]}" if start < end else str(row_indices[start])
                for start, end in ranges
            ],
            ",",
        )
    else:
        indices = np.transpose(np.unravel_index(positions[:5], variable.shape, order="F")) + 1
        parts, separator = [",".join(map(str, index)) for index in indices], "; "
    separator = "; " if len(variable.shape) > 1 else separator
    return f"{variable.name}[{separator.join(parts[:4] + ['...'] * (len(parts) > 4))}]"
