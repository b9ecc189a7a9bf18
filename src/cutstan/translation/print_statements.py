"""Runs the user's print statements, which the modules' programs leave out: one may read variables of several."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cutstan.engines import Engines
from cutstan.errors import CutstanError
from cutstan.plan import Output, Stage
from cutstan.syntax.ast import Call, Declaration, Literal, Program, Type
from cutstan.syntax.printer import format_stan_program
from cutstan.syntax.traversal import walk

_MARKER = Declaration(Type("int"), "cutstan_printed", Literal("1"))  # an output, so that generated quantities run


def run_print_statements(program: Program, data: Mapping[str, Any], engines: Engines) -> None:
    """Evaluates every block of the joint program once, with all unconstrained parameters at 0.1."""
    if not any(type(node) is Call and node.name == "print" for node in walk(program)):
        return
    text, origins = format_stan_program(replace(program, generated_quantities=(*program.generated_quantities, _MARKER)))
    output = Output(_MARKER.name, np.arange(1), np.arange(1))
    try:
        target = engines.target(
            Stage("the joint program", "the joint program", "sample", text, data, (), (output,), origins)
        )
        model, q = target.borrow(), np.full(target.dimension, 0.1)
        model.log_density(q)
        model.write(q, 1)
    except CutstanError as error:
        # The modules may run although the joint program does not, and their own errors are raised later.
        print(f"Not every print statement was run. {error}", file=sys.stderr)
