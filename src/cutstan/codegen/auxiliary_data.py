"""The data that cutstan adds to a program to select a stage's rows, loop iterations and elements."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cutstan.analysis.passes.simplify import NameGenerator
from cutstan.codegen.slicing import ProgramSlice
from cutstan.syntax.ast import Declaration, Literal, Name, Type


class AuxiliaryData:
    """Declarations of generated integer data, each with a function that computes its value for a slice."""

    def __init__(self, names: NameGenerator) -> None:
        self.names = names
        self.declarations: list[Declaration] = []
        self.value_functions: list[tuple[str, str, Callable[[ProgramSlice], Any]]] = []  # name, length name, function

    def add_integer(
        self, name_hint: str, comment: str, compute_value: Callable[[ProgramSlice], Any] | None = None
    ) -> Name:
        """Declares an integer. Without `compute_value`, the caller must supply its value."""
        name = self.names.make_unique(name_hint)
        self.declarations.append(Declaration(Type("int"), name, remark=comment and f"// {comment}"))
        if compute_value:
            self.value_functions.append((name, "", compute_value))
        return Name(name)

    def add_array(
        self, name_hint: str, comment: str, compute_value: Callable[[ProgramSlice], Any], *inner_sizes: Any
    ) -> tuple[Name, Name]:
        """Declares an integer array with further dimensions `inner_sizes`. Returns its name and its length's name."""
        name = self.names.make_unique(name_hint)
        length_name = self.add_integer(f"n_{name}", "")
        sizes = (length_name, *(Literal(str(size)) if isinstance(size, int) else size for size in inner_sizes))
        self.declarations.append(Declaration(Type("int", array_sizes=sizes), name, remark=f"// {comment}"))
        self.value_functions.append((name, length_name.name, compute_value))
        return Name(name), length_name

    def compute_values(self, program_slice: ProgramSlice) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, length_name, compute_value in self.value_functions:
            values[name] = np.asarray(compute_value(program_slice), np.int64)
            if length_name:
                values[length_name] = len(values[name])
        return values
