"""The analysis pipeline: computes the elementwise dependence for a program, its data and a cut."""

import numpy as np

from cutstan.analysis.attribution.dependence import Dependence
from cutstan.analysis.attribution.observations import (
    compile_selector,
    expand_steps,
    find_observed_variables,
    resolve_variable_name,
)
from cutstan.analysis.attribution.ownership import IndivisibleTermError, Ownership
from cutstan.analysis.passes.split_terms import split_density_terms
from cutstan.analysis.tracing.accumulators import NotAnAccumulatorError
from cutstan.analysis.tracing.dataflow_graph import NO_NODES
from cutstan.analysis.tracing.trace import Trace, TraceInputs
from cutstan.analysis.tracing.transformed_data import ProgramRunner
from cutstan.cut import Cut
from cutstan.errors import CutstanError
from cutstan.syntax.ast import Program


def partition_program(program: Program, cut: Cut, source: TraceInputs, run_program: ProgramRunner) -> Dependence:
    """Analyses a simplified `program`, retrying whenever an accumulator is invalid or a function spans two modules."""
    observed_names = find_observed_variables(cut, program)
    for selector_text in (*cut.prior_only, *cut.decisions):
        resolve_variable_name(selector_text, cut, program, program.parameters, "parameters")
    inlined_functions: set[str] = set()
    non_accumulators: set[str] = set()
    while True:
        try:
            trace = Trace(
                *split_density_terms(program, inlined_functions, non_accumulators), source, observed_names, run_program
            )
            steps = expand_steps(cut, trace)
            prior_only = np.concatenate(
                [NO_NODES, *(compile_selector(selector_text, cut, trace)(0) for selector_text in cut.prior_only)]
            )
            dependence = Dependence(Ownership(trace, steps), prior_only, cut.decisions, inlined_functions)
            trace.check_outputs(program)
            return dependence
        except NotAnAccumulatorError as error:
            assert not non_accumulators.issuperset(error.args)
            non_accumulators.update(error.args)
        except IndivisibleTermError as error:
            if not error.function or error.function in inlined_functions:
                raise CutstanError(error.cause, error.location, error.hint) from None
            inlined_functions.add(error.function)
