"""Which way of running a program in stanli is the cheaper. Only counts decide, never a clock."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cutstan.engines.stanli.fixed_inputs import LiftedProgram
from cutstan.syntax.ast import Call, For, Tilde, While
from cutstan.syntax.traversal import collect_names, walk

# Rough costs in stanli, in units of one number copied. Only their ratios matter.
_CONSTRUCTION = 150_000
_NUMBER_PARSED = 150
_NUMBER_COMPUTED = 25
_NUMBER_INTERPRETED = 3_000  # construction runs the loops of `transformed data` in an interpreter
_NUMBER_FIXED = 2  # at every gradient
_CUBIC_DERIVATIVE = 0.3  # times n^3, at every gradient
_GRADIENTS_PER_DRAW = 30
_MIN_FAST_ROWS, _ROWS_PER_PARAMETER = 64, 4
_MAX_FACTORIZATION_COST = 7_000_000  # rows times squared columns, beyond which stanli leaves a regression as it is

# Their derivative by an n x n matrix takes n^3 steps, which data would not need.
_CUBIC = ("multi_normal", "multi_student_t", "multi_gp", "wishart")


def _count_rows(data: Iterable[Any]) -> int:
    return max((length for value in data for length in np.shape(value)), default=0)


def get_fast_parameter_limit(data: Iterable[Any]) -> int:
    """With more parameters, fixed ones included, these data are not worth reducing to sufficient statistics."""
    rows = _count_rows(data)
    return rows // _ROWS_PER_PARAMETER if rows >= _MIN_FAST_ROWS else 0


def may_reduce_regression(data: Collection[Any], columns: int) -> bool:
    return columns < get_fast_parameter_limit(data) and _count_rows(data) * columns**2 <= _MAX_FACTORIZATION_COST


@dataclass(frozen=True)
class CostModel:
    """Compares a child whose inputs are fixed parameters with one that is constructed for each draw."""

    has_loops: bool
    has_cubic_derivative: bool

    @classmethod
    def from_programs(cls, density: LiftedProgram, prelude: LiftedProgram | None) -> "CostModel":
        hoisted = (prelude.program.functions, prelude.program.generated_quantities) if prelude else ()
        matrices = {
            parameter.name
            for parameter in density.fixed_parameters
            if parameter.type.kind == "matrix" and not parameter.type.array_sizes
        }
        return cls(
            has_loops=any(type(node) in (For, While) for node in walk(hoisted)),
            has_cubic_derivative=any(
                any(word in (node.name if type(node) is Call else node.distribution) for word in _CUBIC)
                and collect_names(node.arguments[-1:]) & matrices
                for node in walk((density.program.transformed_parameters, density.program.model))
                if type(node) in (Call, Tilde)
            ),
        )

    def prefers_fixed_inputs(self, fixed_count: int, data_count: int) -> bool:
        """Given how many numbers are fixed parameters, and how many the data and the inputs hold."""
        computed = _NUMBER_INTERPRETED if self.has_loops else _NUMBER_COMPUTED
        per_gradient = _NUMBER_FIXED * fixed_count + self.has_cubic_derivative * _CUBIC_DERIVATIVE * fixed_count**1.5
        return bool(
            _GRADIENTS_PER_DRAW * per_gradient <= _CONSTRUCTION + _NUMBER_PARSED * data_count + computed * fixed_count
        )
