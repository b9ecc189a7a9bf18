"""A child's pilot run: chains with a full warm-up at a few upstream draws, which initialize all other chains."""

from typing import NamedTuple

import numpy as np

from cutstan.execution.scheduler import TaskCoroutine, run_task, run_tasks
from cutstan.inference import _sampler, thresholds
from cutstan.inference.child.bias import BiasEstimate, estimate_bias
from cutstan.inference.config import (
    AdaptationConfig,
    ChainConfig,
    InitializationStrategy,
    Inits,
    KernelConfig,
    ScaleMoves,
)
from cutstan.inference.geometry.funnels import DrawsWithGradients, find_heavy_tailed_indices, select_scale_moves
from cutstan.inference.geometry.improper import check_flat_directions
from cutstan.inference.geometry.mode_search import ConditionalModes
from cutstan.inference.geometry.modes import filter_negligible_modes, fit_pooled_metric
from cutstan.inference.operations import CalibrateStepSize, WarmUp, WarmupChain
from cutstan.inference.stage import StageContext, TuningInputs


class PilotRun(NamedTuple):
    chains: list[WarmupChain]
    input_indices: list[int]  # of each chain's upstream draw among the tuning inputs


def get_child_adaptation(stage: StageContext) -> AdaptationConfig:
    return AdaptationConfig.from_options(stage.options, thresholds.PILOT_WARMUP_ITERATIONS)


def run_pilot(stage: StageContext, tuning_inputs: TuningInputs, modes: ConditionalModes) -> TaskCoroutine[PilotRun]:
    """Two chains at each upstream draw, so that a second mode is not mistaken for a shift."""
    (rows, inputs), adaptation = tuning_inputs.take_first(thresholds.PILOT_INPUT_COUNT), get_child_adaptation(stage)

    def get_mode_inits(index: int) -> Inits:
        """The only significant mode, if there is one: it keeps half of the chains out of negligible modes."""
        is_known = modes.initial_points.shape[1] == 1 and np.isfinite(modes.best_modes[:, index]).all()
        return Inits(modes.best_modes[:, index]) if is_known else stage.inits

    all_chains = yield from run_tasks(
        stage.make_task(f"pilot{index}-{k}", WarmUp(inputs[:, index : index + 1], inits, adaptation), rows=[row])
        for index, row in enumerate(rows)
        for k, inits in enumerate((get_mode_inits(index), stage.inits))
    )
    pilot = PilotRun([], [])
    for index in range(len(rows)):
        pair = all_chains[2 * index : 2 * index + 2]
        yield from check_flat_directions(stage, pair, inputs[:, index])
        for chain in filter_negligible_modes(pair, stage.dimension):
            pilot.chains.append(chain)
            pilot.input_indices.append(index)
    return pilot


def tune_pilot_config(
    stage: StageContext,
    tuning_inputs: TuningInputs,
    modes: ConditionalModes,
    pilot: PilotRun,
    funnels: ScaleMoves,
    has_tail_mass: bool,
) -> TaskCoroutine[tuple[ChainConfig, float]]:
    """NUTS from pilot draws that are shifted by a regression on the inputs, and its mean gradients per transition."""
    label, adaptation, chains = stage.run.make_label("pilot-config"), get_child_adaptation(stage), pilot.chains
    inputs, metric = tuning_inputs.inputs[:, pilot.input_indices], fit_pooled_metric(chains, adaptation.metric)
    final_points = np.column_stack([chain.points[:, -1] for chain in chains])
    short_adaptation = adaptation._replace(iterations=thresholds.PILOT_CALIBRATION_TRANSITIONS * len(chains))
    operation = CalibrateStepSize(inputs, final_points, metric, short_adaptation)
    calibration = yield from run_task(stage.make_task(f"{label}-step", operation))
    nuts = KernelConfig(calibration.step_size, max_depth=adaptation.max_depth)

    means = np.column_stack([chain.points.mean(axis=1) for chain in chains])
    predictor = _sampler.fit_predictor(inputs, means, thresholds.PILOT_INPUT_COUNT)
    centers, thinned = _sampler.predict_locations(predictor, inputs), slice(None, None, -thresholds.PILOT_THIN)
    config = ChainConfig(InitializationStrategy.PILOT, metric, predictor, nuts, nuts, adaptation, stage.inits)._replace(
        pilot_residuals=np.hstack([chain.points[:, thinned] - centers[:, k : k + 1] for k, chain in enumerate(chains)]),
        pilot_gradients=np.hstack([chain.gradients[:, thinned] for chain in chains]),
        mode_initial_points=modes.initial_points,
        heavy_tailed_indices=tuple(range(stage.dimension)) if has_tail_mass else find_heavy_tailed_indices(chains),
        has_tail_mass=has_tail_mass,
    )
    # Short chains at many more upstream draws show how the location depends on them.
    subset = tuning_inputs.take_first(
        max(thresholds.MIN_REGRESSION_INPUTS, thresholds.REGRESSION_INPUTS_PER_COLUMN * len(inputs))
    )
    estimate = yield from estimate_bias(
        stage, f"{label}-regression", config, subset, thresholds.REGRESSION_CHAIN_LENGTH, calibration.mean_steps
    )
    draws = DrawsWithGradients(estimate.final_points, estimate.final_gradients, np.repeat(subset.inputs, 2, axis=1))
    scale_moves = yield from select_scale_moves(
        stage, label, chains, inputs, funnels, thresholds.CHILD_MIN_JUMP_RATIO, draws
    )
    nuts = nuts._replace(scale_moves=scale_moves)
    config = refit_initial_points(config._replace(kernel=nuts, nuts_kernel=nuts), subset, estimate)
    return config, calibration.mean_steps


def refit_initial_points(config: ChainConfig, tuning_inputs: TuningInputs, estimate: BiasEstimate) -> ChainConfig:
    """Fits the location regression and its residuals to the final points of a bias estimate's chains."""
    inputs = np.repeat(tuning_inputs.inputs, 2, axis=1)
    predictor = _sampler.fit_predictor(inputs, estimate.final_points, len(set(tuning_inputs.rows)))
    return config._replace(
        predictor=predictor,
        pilot_residuals=estimate.final_points - _sampler.predict_locations(predictor, inputs),
        pilot_gradients=estimate.final_gradients,
        heavy_tailed_indices=tuple(sorted({*config.heavy_tailed_indices, *estimate.heavy_tailed_indices})),
    )
