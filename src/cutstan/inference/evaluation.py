"""Evaluates a stage that has no parameters, once per draw."""

from cutstan.execution.draw_table import Block
from cutstan.execution.scheduler import TaskCoroutine
from cutstan.inference.operations import EvaluateProgram
from cutstan.inference.stage import StageContext
from cutstan.inference.worker import RejectionSite, make_rejection_error


def evaluate_stage(stage: StageContext) -> TaskCoroutine[list[Block]]:
    """Like Stan, it writes NaN where generated quantities reject a draw."""
    run = stage.run
    blocks, results = yield from stage.draw_all_rows("draws", EvaluateProgram, gradients_per_draw=4)
    run.report["method"] = "evaluation"
    if failure_count := sum(result.failure_count for result in results):
        block, result = next(pair for pair in zip(blocks, results, strict=True) if pair[1].failure_count)
        row = block.start + result.first_failure
        if failure_count == stage.draw_count or run.stage.kind != "generate":
            raise make_rejection_error(run.stage, RejectionSite.WRITE, row, result.reason)
        problem = f"{failure_count} draws are rejected and hold NaN; the first is draw {row + 1}. {result.reason}"
        run.add_failure("", problem, "Guard that computation against extreme values.")
    return blocks
