"""Draws a Gaussian conditional exactly."""

from functools import partial

from cutstan.execution.scheduler import TaskCoroutine, run_task
from cutstan.inference import thresholds
from cutstan.inference.child.interface import ChildDraws, Evidence, GeometryCache, Rejected
from cutstan.inference.operations import DrawGaussian, FitGaussian


class GaussianSampler:
    name = "exact Gaussian"

    def sample(self, geometries: GeometryCache, evidence: Evidence) -> TaskCoroutine[ChildDraws | Rejected]:
        stage = geometries.stage
        stride = stage.run.settings.child_draws
        operation = FitGaussian(
            stage.run.read_inputs(0, thresholds.GAUSSIAN_FIT_INPUTS * stride)[:, ::stride], stage.inits
        )
        fit = yield from run_task(stage.make_task("gaussian", operation, rows=range(0, stage.draw_count, stride)))
        if fit is None:
            return Rejected("the conditional is not Gaussian, or is too large for a Hessian", evidence)
        cost = 2 + stage.dimension * fit.is_hessian_per_draw
        blocks, results = yield from stage.draw_all_rows("exact", partial(DrawGaussian, fit=fit), cost)
        if any(result.failure_count for result in results):
            return Rejected("the log density at a draw is not the Gaussian's", evidence)
        return ChildDraws(blocks, {"method": self.name})
