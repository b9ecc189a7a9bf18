"""Searches for a child's modes at a sample of upstream draws."""

from typing import NamedTuple

import numpy as np

from cutstan.execution.scheduler import TaskCoroutine, run_tasks
from cutstan.execution.task import FloatArray, Task
from cutstan.inference import thresholds
from cutstan.inference.config import EMPTY_MATRIX
from cutstan.inference.operations import ModeSearchResult, SearchModes
from cutstan.inference.stage import StageContext, TuningInputs


class ConditionalModes(NamedTuple):
    inputs: FloatArray
    metric: FloatArray  # from the Hessians at the best modes
    initial_points: FloatArray  # from which maximization reaches each mode; one mode that moves far also gets several
    best_modes: FloatArray  # at each upstream draw, or NaN
    precisions: FloatArray  # the negative Hessians there, if there are few dimensions
    max_scale_ratio: float  # of the widest conditional to the metric
    is_multimodal: bool  # whether one upstream draw has two modes
    has_all_modes: bool


def search_modes(
    stage: StageContext, tuning_inputs: TuningInputs, known_mode: FloatArray = EMPTY_MATRIX
) -> TaskCoroutine[ConditionalModes]:
    """A first task finds the metric and the modes, and the others check them. Several modes start a longer search.

    Given a `known_mode`, it only follows that mode across the upstream draws.
    """
    random_start_count = 0 if known_mode.size else thresholds.CHILD_RANDOM_START_COUNT
    label, (min_count, max_count) = stage.run.make_label("mode-search"), thresholds.MODE_SEARCH_INPUT_RANGE
    count = max(min_count, min(max_count, thresholds.MODE_SEARCH_VALUES // stage.dimension))
    rows, inputs = tuning_inputs

    def make_task(first: int, stop: int, metric: FloatArray | None, known_modes: FloatArray) -> Task[ModeSearchResult]:
        operation = SearchModes(inputs[:, first:stop], first, stage.inits, metric, known_modes, random_start_count)
        return stage.make_task(f"{label}-{first}-{stop}", operation, stream_label=label, rows=rows[first:stop])

    first_count = max(2, count // 6)
    results = yield from run_tasks([make_task(0, first_count, None, known_mode)])
    metric, initial_points = results[0].metric, results[0].mode_initial_points
    if initial_points.shape[1] == 1:
        size = -(-(count - first_count) // thresholds.MODE_SEARCH_TASK_COUNT)
        results += yield from run_tasks(
            make_task(first, min(first + size, count), metric, initial_points)
            for first in range(first_count, count, size)
        )
    if any(result.new_mode_count for result in results):
        distinct = dict.fromkeys(tuple(point) for result in results for point in result.mode_initial_points.T)
        results = yield from run_tasks(
            [make_task(0, thresholds.MULTIMODAL_SEARCH_FACTOR * count, None, np.array([*distinct]).T)]
        )
    best_modes, initial_points = np.hstack([result.best_modes for result in results]), results[0].mode_initial_points
    return ConditionalModes(
        inputs=inputs[:, : best_modes.shape[1]],
        metric=results[0].metric,
        initial_points=initial_points[:, : thresholds.MAX_MODE_COUNT],
        best_modes=best_modes,
        precisions=np.hstack([result.precisions for result in results]),
        max_scale_ratio=min(result.min_precision for result in results) ** -0.5,
        is_multimodal=results[0].is_multimodal and initial_points.shape[1] > 1,
        has_all_modes=results[0].has_all_modes and initial_points.shape[1] <= thresholds.MAX_MODE_COUNT,
    )
