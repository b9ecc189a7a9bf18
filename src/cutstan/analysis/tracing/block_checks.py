"""Checks the blocks that are not part of the density: transformed data and generated quantities.

They need sizes and indices but no dependence, so they run on an interpreter that records no data-flow graph.
"""

from cutstan.analysis.passes.type_inference import Scope
from cutstan.analysis.tracing.expressions import Environment
from cutstan.analysis.tracing.interpreter_state import Frame
from cutstan.analysis.tracing.statements import StatementTracer, make_checker
from cutstan.analysis.tracing.values import copy_untracked
from cutstan.syntax.ast import Body, Program

# How many loop iterations are checked one by one, at about 10 microseconds each. The engine itself checks assignments
# in transformed data, so that block gets fewer.
TRANSFORMED_DATA_ITERATIONS = 20_000
GENERATED_QUANTITIES_ITERATIONS = 250_000


def check_transformed_data(program: Program, data: Environment, has_nan_data: bool) -> None:
    """Runs before an engine evaluates the block, so that a loop that never ends is reported instead of run."""
    checker = make_checker(Scope(program), TRANSFORMED_DATA_ITERATIONS, has_nan_data)
    # A condition that is unknown here may be determined by the data, and make the branch unreachable.
    checker.state.rejects_uncertain_mismatch = False
    _check_block(checker, program.transformed_data, data)


def check_generated_quantities(
    program: Program, body: Body, variables: Environment, has_nan_data: bool, has_all_data: bool
) -> None:
    """Checks the statements in `body`, which may read `variables`."""
    checker = make_checker(Scope(program), GENERATED_QUANTITIES_ITERATIONS, has_nan_data)
    checker.state.rejects_uncertain_mismatch = has_all_data
    _check_block(checker, body, variables)


def _check_block(checker: StatementTracer, body: Body, variables: Environment) -> None:
    variables = {name: copy_untracked(value) for name, value in variables.items()} if body else {}
    for statement in body:
        checker.state.uncertain_depth = 0  # no jump can skip a top-level statement
        checker.compile_body((statement,), records_sites=False)(Frame(variables))
