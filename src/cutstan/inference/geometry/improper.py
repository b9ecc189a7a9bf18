"""Detects improper posteriors."""

from collections.abc import Sequence

import numpy as np

from cutstan.errors import CutstanError
from cutstan.execution.draw_table import Block, BlockTable
from cutstan.execution.scheduler import TaskCoroutine
from cutstan.execution.task import FloatArray
from cutstan.inference import thresholds
from cutstan.inference.diagnostics import diagnose_chains, truncate_chains
from cutstan.inference.operations import WarmupChain
from cutstan.inference.stage import StageContext, StageRun

IMPROPER_ADVICE = (
    "A module is fitted without the later ones, so its own data and priors must identify each of its parameters. "
    "Give them proper priors, or merge this module with the one that identifies them."
)


def check_flat_directions(
    stage: StageContext, chains: Sequence[WarmupChain], inputs: FloatArray
) -> TaskCoroutine[None]:
    """Along a flat direction each window of warm-up widens the metric, so the chains separate quickly."""
    points = np.hstack([chain.points for chain in chains])
    ranges = np.ptp(points, axis=1)
    coordinate = int(np.argmax(ranges))
    if ranges[coordinate] < thresholds.IMPROPER_RANGE:
        return
    values = truncate_chains(points[coordinate : coordinate + 1], [chain.points.shape[1] for chain in chains])
    if diagnose_chains(values, len(chains)).r_hat[0] < thresholds.IMPROPER_R_HAT:
        return  # a proper posterior in huge units
    variable = yield from stage.find_variable_for_coordinate(inputs, np.zeros(stage.dimension), coordinate)
    raise _make_improper_error(stage.run, variable)


def check_saturation(run: StageRun, blocks: Sequence[Block]) -> None:
    """Raises if most of a parameter's draws nearly overflow or underflow.

    Stan rejects values beyond those limits, so on a density that grows towards one the chains converge.
    """
    width = len(run.output_columns)
    table = BlockTable(run.store, run.settings.draws, width)
    table.add_columns(np.arange(width), blocks)
    magnitudes = np.abs(table.read(stop=thresholds.SATURATION_CHECK_DRAWS))
    is_saturated = (magnitudes > thresholds.SATURATED_MAGNITUDE) | (
        (magnitudes > 0) & (magnitudes < 1 / thresholds.SATURATED_MAGNITUDE)
    )
    outputs = np.flatnonzero(is_saturated.sum(axis=0) > max(len(magnitudes) / 2, thresholds.MIN_SATURATED_DRAWS))
    if parameters := list(filter(run.is_parameter, outputs.tolist())):
        raise _make_improper_error(run, run.get_output_name(parameters))


def _make_improper_error(run: StageRun, variable: str) -> CutstanError:
    return CutstanError(
        f"Module {run.stage.name} has an improper posterior: {variable or 'a parameter'} drifts without limit.",
        hint=IMPROPER_ADVICE,
    )
