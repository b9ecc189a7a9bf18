"""The Plan: the one value that passes from the translator to the sampler.

A run fills one table, with a row per draw and a column per scalar. Each stage reads some columns and writes others.
Positions within a variable count from 0 in the order of Stan's CSV files, first index fastest.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from cutstan.errors import Location

IntArray = NDArray[np.int64]


@dataclass(frozen=True)
class Variable:
    """A variable in the draw table's columns `start` to `start + size`.

    The role `copy` is an auxiliary copy of a parameter that `module` infers, reported only on request. The role `data`
    is an imputed data set.
    """

    name: str
    shape: tuple[int, ...]
    start: int
    role: Literal["parameter", "transformed", "generated", "copy", "data"] = "parameter"
    is_integer: bool = False
    module: str = ""
    component_labels: tuple[
        str, ...
    ] = ()  # the column names of a tuple or complex variable, whose shape is (len(parts),)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def get_labels(self) -> list[str]:
        """CmdStanPy's column names: `theta[1]`, `Sigma[1,2]`."""
        if self.component_labels or not self.shape:
            return list(self.component_labels or [self.name])
        indices = product(*([str(i + 1) for i in range(size)] for size in reversed(self.shape)))
        return [f"{self.name}[{','.join(reversed(index))}]" for index in indices]


@dataclass(frozen=True, eq=False)
class Input:
    """A variable of the program's data block that changes with each draw.

    Its value is `template`, which gives the shape and type, with the table's `columns` written at `positions`.
    """

    name: str
    template: NDArray[Any]
    positions: IntArray
    columns: IntArray


@dataclass(frozen=True, eq=False)
class Output:
    """Copies the elements at `positions` of the program's variable `name` to the table's `columns`."""

    name: str
    positions: IntArray
    columns: IntArray


@dataclass(frozen=True, eq=False)
class Stage:
    """One Stan program with its fixed data, inputs and outputs.

    A `sample` stage is a parent if it has no inputs and a child otherwise. A `generate` stage has no parameters and is
    evaluated once per draw. A `supplied` stage has no program: its outputs are external draws.
    """

    name: str  # unique in the plan: "cancer", or "step[3]" for a step of an `each` module
    module: str  # the name in the cut, which all steps of an `each` module share
    kind: Literal["sample", "generate", "supplied"]
    program: str
    data: Mapping[str, Any]  # NumPy arrays and numbers; a Stan tuple is a dict with the keys "1", "2", ...
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    origins: Mapping[int, Location] = field(default_factory=dict)  # line of `program` -> the user's line

    @property
    def input_columns(self) -> IntArray:
        return np.concatenate([np.empty(0, np.int64), *(stage_input.columns for stage_input in self.inputs)])

    @property
    def output_columns(self) -> IntArray:
        return np.concatenate([np.empty(0, np.int64), *(output.columns for output in self.outputs)])


@dataclass(frozen=True, eq=False)
class Plan:
    """Stages in an order in which each reads only columns that earlier ones wrote.

    Every column is written by one stage, except that a copy may have columns that none writes, which hold NaN.
    """

    variables: tuple[Variable, ...]
    stages: tuple[Stage, ...]

    @property
    def column_count(self) -> int:
        return sum(variable.size for variable in self.variables)

    def get_labels(self) -> list[str]:
        return [label for variable in self.variables for label in variable.get_labels()]
