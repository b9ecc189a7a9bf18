"""Assigns the columns of the draw table to variables."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from cutstan.analysis.passes.type_inference import get_dimensions
from cutstan.analysis.tracing.dataflow_graph import Nodes
from cutstan.analysis.tracing.trace import Trace
from cutstan.plan import Variable
from cutstan.syntax.ast import Declaration, Type


class ColumnLayout:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.column_count = trace, 0
        self.variables: list[Variable] = []

    def add_variable(self, variable: Variable) -> Nodes:
        """Appends `variable` to the table, and returns its column indices."""
        self.variables.append(replace(variable, start=self.column_count))
        self.column_count += variable.size
        return np.arange(self.column_count - variable.size, self.column_count)

    def add_declaration(self, declaration: Declaration, role: Any) -> Nodes:
        """Appends the variable of `declaration`, flattening tuples and complex values. Returns its column indices."""
        declared_type, name = declaration.type, declaration.name
        if declared_type.slots or declared_type.kind.startswith("complex"):
            labels = tuple(self._iterate_labels(name, declared_type))
            return self.add_variable(Variable(name, (len(labels),), 0, role, component_labels=labels))
        return self.add_variable(
            Variable(
                name, self.trace.evaluate_shape(declared_type) or (), 0, role, is_integer=declared_type.kind == "int"
            )
        )

    def _iterate_labels(self, name: str, declared_type: Type) -> Iterator[str]:
        """Yields the column names of a tuple or complex variable, in the order of Stan's CSV files."""
        shape = (self.trace.evaluate_shape(declared_type) or ()) if get_dimensions(declared_type) else ()
        for label in Variable(name, shape, 0).get_labels():
            for slot, slot_type in enumerate(declared_type.slots, 1):
                yield from self._iterate_labels(f"{label}.{slot}", slot_type)
            if declared_type.kind.startswith("complex"):
                yield from (
                    f"{label[:-1]},{component}]" if shape else f"{label}[{component}]" for component in ("real", "imag")
                )
            elif not declared_type.slots:
                yield label
