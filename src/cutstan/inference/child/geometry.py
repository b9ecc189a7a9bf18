"""What is known of a child's conditionals, in one system of coordinates. Each analysis returns a new Geometry."""

from dataclasses import dataclass, replace

import numpy as np

from cutstan.execution.scheduler import TaskCoroutine
from cutstan.inference import _sampler, thresholds
from cutstan.inference.child.pilot import PilotRun, get_child_adaptation, run_pilot
from cutstan.inference.child.tuning_inputs import select_tuning_inputs
from cutstan.inference.config import EMPTY_MATRIX, ChainConfig, InitializationStrategy, KernelConfig, ScaleMoves
from cutstan.inference.geometry.funnels import detect_funnels, detect_funnels_near_chains
from cutstan.inference.geometry.mode_search import ConditionalModes, search_modes
from cutstan.inference.geometry.transforms import fit_transform
from cutstan.inference.stage import StageContext, TuningInputs


@dataclass(frozen=True, eq=False)
class Geometry:
    stage: StageContext  # holds the transform
    tuning_inputs: TuningInputs
    modes: ConditionalModes
    laplace_config: ChainConfig | None  # NUTS from Laplace's approximation; None if maximization often fails
    funnels: ScaleMoves = ()
    pilot: PilotRun | None = None

    @property
    def is_heterogeneous(self) -> bool:
        """Whether a few conditionals are far wider than the shared metric."""
        return self.laplace_config is not None and self.modes.max_scale_ratio > thresholds.MAX_SCALE_RATIO

    def list_laplace_configs(self) -> list[ChainConfig]:
        """The ways to compute Laplace's approximation, the cheapest first. None if the user has set NUTS's options."""
        config, options, dimension = self.laplace_config, self.stage.options, self.stage.dimension
        if config is None or options.adapt_delta or options.max_treedepth or options.metric:
            return []
        if config.initialization == InitializationStrategy.MODE_MIXTURE:
            return [config]
        configs = []
        # A few slow chains hide in a bias estimate's averages, and wide conditionals weigh most in an sd, so a shared
        # Hessian must suit them all. Multiplying by it must not take longer than the gradient either.
        is_cheap = dimension**2 < thresholds.MAX_DENSE_METRIC_ENTRIES * self.stage.gradient_weight
        if self.modes.max_scale_ratio < thresholds.MAX_SHARED_HESSIAN_SCALE_RATIO and is_cheap:
            configs.append(config._replace(initialization=InitializationStrategy.MODE))
        if dimension <= thresholds.MAX_HESSIAN_DIMENSION:
            configs.append(config)
        return configs


def analyze_modes(stage: StageContext) -> TaskCoroutine[Geometry]:
    """Searches for modes, and for funnels beside them: a mode can look Gaussian and still have one."""
    tuning_inputs = select_tuning_inputs(stage.run)
    modes = yield from search_modes(stage, tuning_inputs)
    geometry = Geometry(stage, tuning_inputs, modes, _fit_laplace_config(stage, modes))
    if not geometry.list_laplace_configs():
        return geometry
    columns = np.flatnonzero(np.isfinite(modes.best_modes).all(axis=0))[: thresholds.FUNNEL_PROBE_INPUTS]
    inputs, centers, sd = (
        modes.inputs[:, columns],
        modes.best_modes[:, columns],
        _sampler.get_metric_scale(modes.metric),
    )
    return replace(geometry, funnels=(yield from detect_funnels(stage, inputs, centers, sd, range(stage.dimension))))


def add_pilot_run(geometry: Geometry) -> TaskCoroutine[Geometry]:
    pilot = yield from run_pilot(geometry.stage, geometry.tuning_inputs, geometry.modes)
    inputs = geometry.tuning_inputs.inputs[:, pilot.input_indices]
    funnels = geometry.funnels or (yield from detect_funnels_near_chains(geometry.stage, pilot.chains, inputs))
    return replace(geometry, pilot=pilot, funnels=funnels)


def transform_geometry(geometry: Geometry) -> TaskCoroutine[Geometry | None]:
    """The geometry under a transform that is fitted to the pilot run. None if no transform helps."""
    assert geometry.pilot
    transformed = fit_transform(geometry.stage, geometry.pilot.chains, geometry.pilot.input_indices)
    if transformed is None:
        return None
    stage, chains = transformed
    if stage.dimension > thresholds.MAX_HESSIAN_DIMENSION:  # its modes would not be used
        modes = geometry.modes._replace(initial_points=EMPTY_MATRIX, best_modes=geometry.modes.best_modes * np.nan)
    else:
        modes = yield from search_modes(stage, geometry.tuning_inputs, chains[0].points[:, -1:])
    pilot = geometry.pilot._replace(chains=chains)
    return Geometry(stage, geometry.tuning_inputs, modes, _fit_laplace_config(stage, modes), pilot=pilot)


def _fit_laplace_config(stage: StageContext, modes: ConditionalModes) -> ChainConfig | None:
    has_mode = np.isfinite(modes.best_modes).all(axis=0)
    if has_mode.mean() <= thresholds.MIN_MODE_SUCCESS_RATE:
        return None
    inputs, count, adaptation = modes.inputs[:, has_mode], int(has_mode.sum()), get_child_adaptation(stage)
    predictor = _sampler.fit_predictor(inputs, modes.best_modes[:, has_mode], count)
    nuts = KernelConfig.for_laplace_metric(stage.dimension, adaptation)
    is_mixture = modes.initial_points.shape[1] > 1
    initialization = InitializationStrategy.MODE_MIXTURE if is_mixture else InitializationStrategy.LAPLACE
    config = ChainConfig(
        initialization,
        modes.metric,
        predictor,
        nuts,
        nuts,
        adaptation,
        stage.inits,
        mode_initial_points=modes.initial_points,
    )
    if modes.precisions.size:
        return config._replace(precision=_sampler.fit_predictor(inputs, modes.precisions[:, has_mode], count))
    return config
