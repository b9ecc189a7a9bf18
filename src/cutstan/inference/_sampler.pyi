from collections.abc import Sequence

from cutstan.engines._native import Target
from cutstan.execution.task import FloatArray
from cutstan.inference.config import AdaptationConfig, ChainConfig, Inits, ProposalMixture, ScaleMove
from cutstan.plan import IntArray

class ProgramRejection(Exception): ...

class CancellationFlag:
    def set(self) -> None: ...

class Density:
    def __init__(self, target: Target, cancellation: CancellationFlag, transform: FloatArray, /) -> None: ...
    def verify_fast_mode(self) -> bool: ...
    @property
    def evaluation_count(self) -> int: ...

def seconds_in_stan() -> float: ...
def warm_up(
    density: Density, key: int, inputs: FloatArray, inits: Inits, adaptation: AdaptationConfig, /
) -> tuple[FloatArray, FloatArray, FloatArray, int, float, float]: ...
def calibrate_step_size(
    density: Density,
    key: int,
    inputs: FloatArray,
    initial_points: FloatArray,
    metric: FloatArray,
    adaptation: AdaptationConfig,
    /,
) -> tuple[float, float, FloatArray]: ...
def estimate_jump_distance(
    density: Density, key: int, inputs: FloatArray, points: FloatArray, move: ScaleMove, /
) -> float: ...
def run_paired_chains(
    density: Density,
    key: int,
    inputs: FloatArray,
    first: int,
    config: ChainConfig,
    burn_in: int,
    record_count: int,
    stride: int,
    /,
) -> tuple[
    FloatArray,
    FloatArray,
    FloatArray,
    FloatArray,
    FloatArray,
    FloatArray,
    FloatArray,
    FloatArray,
    FloatArray,
    FloatArray,
    int,
    int,
]: ...
def evaluate_envelope(
    density: Density, key: int, inputs: FloatArray, first: int, config: ChainConfig, transition_count: int, /
) -> tuple[FloatArray, FloatArray, int, int]: ...
def fit_gaussian(
    density: Density, key: int, inputs: FloatArray, inits: Inits, /
) -> tuple[FloatArray, FloatArray, bool] | None: ...
def detect_funnels(
    density: Density,
    inputs: FloatArray,
    centers: FloatArray,
    sd: FloatArray,
    scale_indices: list[int],
    candidates: list[ScaleMove],
    /,
) -> list[tuple[int, float, list[int], FloatArray, FloatArray, FloatArray, FloatArray, FloatArray, bool]]: ...
def search_modes(
    density: Density,
    key: int,
    inputs: FloatArray,
    first: int,
    inits: Inits,
    metric: FloatArray | None,
    known_modes: FloatArray,
    random_start_count: int,
    /,
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray, float, int, bool, bool]: ...
def estimate_log_mass(density: Density, q: FloatArray, max_sd: FloatArray, /) -> float: ...
def maximize_from_random_points(
    density: Density, key: int, metric: FloatArray, known_mode: FloatArray, count: int, /
) -> FloatArray: ...
def find_dependent_outputs(density: Density, inputs: FloatArray, q: FloatArray, coordinate: int, /) -> list[int]: ...
def run_chain(
    density: Density, key: int, config: ChainConfig, initial_point: FloatArray, first: int, count: int, repeat: int, /
) -> tuple[FloatArray, tuple[FloatArray, int, int, float, int]]: ...
def draw_by_mcmc(
    density: Density, key: int, inputs: FloatArray, first: int, config: ChainConfig, /
) -> tuple[FloatArray, tuple[FloatArray, FloatArray, int, int, int, int, float, int]]: ...
def draw_by_rejection(
    density: Density,
    key: int,
    inputs: FloatArray,
    first: int,
    config: ChainConfig,
    proposal: ProposalMixture,
    envelope_constant: float,
    /,
) -> tuple[FloatArray, tuple[FloatArray, int]]: ...
def draw_gaussian(
    density: Density,
    key: int,
    inputs: FloatArray,
    first: int,
    metric: FloatArray,
    origin: FloatArray,
    is_hessian_per_draw: bool,
    /,
) -> tuple[FloatArray, tuple[int, int, str]]: ...
def evaluate_program(
    density: Density, key: int, inputs: FloatArray, first: int, /
) -> tuple[FloatArray, tuple[int, int, str]]: ...
def fit_metric(kind: str, points: FloatArray, gradients: FloatArray, /) -> FloatArray: ...
def get_metric_scale(metric: FloatArray, /) -> FloatArray: ...
def get_metric_kind(metric: FloatArray, /) -> str: ...
def make_noncentering_transform(funnels: Sequence[ScaleMove], levels: list[float], /) -> FloatArray: ...
def fit_transform(
    outer: FloatArray, points: FloatArray, gradients: FloatArray, lengths: list[int], /
) -> tuple[FloatArray, FloatArray]: ...
def invert_transform(
    transform: FloatArray, points: FloatArray, gradients: FloatArray, /
) -> tuple[FloatArray, FloatArray]: ...
def find_min_envelope_constant(
    sample_sets: list[FloatArray], dimension: int, proposal: ProposalMixture, tolerance: float, /
) -> float: ...
def fit_predictor(inputs: FloatArray, locations: FloatArray, group_count: int, /) -> FloatArray: ...
def predict_locations(predictor: FloatArray, inputs: FloatArray, /) -> FloatArray: ...
def compute_convergence(values: FloatArray, orders: IntArray, half_chain_count: int, /) -> FloatArray: ...
