"""Placeholder values for the elements that a stage neither receives nor needs.

Stan differentiates every operation that runs, so a NaN in an unused element would propagate to the whole gradient.
"""

from typing import Any

import numpy as np

from cutstan.analysis.tracing.trace import Trace, VariableNodes
from cutstan.syntax.ast import Call, Collection, Expression, Literal, Type


def make_parameter_placeholder(trace: Trace, parameter: VariableNodes) -> Any:
    """Returns a value that satisfies the constraints of `parameter` and broadcasts to any first array size."""
    declared_type, shape = parameter.declaration.type, parameter.shape
    if parameter.is_structured and parameter.size:
        if "matrix" in declared_type.kind or "cholesky" in declared_type.kind:
            if "stochastic" in declared_type.kind:
                return 1 / shape[-2 if declared_type.kind.startswith("column") else -1]
            return 0.0 if declared_type.kind == "sum_to_zero_matrix" else np.eye(shape[-2], shape[-1])
        value_by_kind = {"simplex": 1 / shape[-1], "unit_vector": shape[-1] ** -0.5, "sum_to_zero_vector": 0.0}
        return value_by_kind.get(declared_type.kind, np.arange(1, shape[-1] + 1) / (shape[-1] + 1))
    # Golden-ratio spacing gives each parameter a distinct value, because programs divide by their differences.
    fraction = 0.4 + 0.2 * (list(trace.parameters).index(parameter.name) * 0.618 % 1)
    bounds = (trace.evaluate(bound) if bound else None for bound in (declared_type.lower, declared_type.upper))
    lower, upper = (
        None if limit is None or not np.isfinite(limit).all() or not np.size(limit) else limit for limit in bounds
    )
    if lower is not None and upper is not None:
        return np.max(lower) + fraction * (np.min(upper) - np.max(lower))
    return (
        max(np.max(lower), 0) + fraction
        if lower is not None
        else fraction
        if upper is None
        else min(np.min(upper), 1) - fraction
    )


def make_local_placeholder(declared_type: Type) -> Expression | None:
    """Returns an expression that initialises every element of a local variable of `declared_type`."""
    value: Expression = Literal("1" if declared_type.kind == "int" else "0.5")
    if declared_type.slots:
        slots = tuple(filter(None, map(make_local_placeholder, declared_type.slots)))
        if len(slots) < len(declared_type.slots):
            return None
        value = Collection("(", slots)
    elif declared_type.sizes:
        value = Call("rep_" + declared_type.kind.removeprefix("complex_"), (value, *declared_type.sizes))
    for size in reversed(declared_type.array_sizes):
        value = Call("rep_array", (value, size))
    return value
