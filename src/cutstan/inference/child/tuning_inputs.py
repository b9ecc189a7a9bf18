"""Selects the upstream draws at which a child is tuned."""

from math import sqrt

import numpy as np

from cutstan.execution.task import FloatArray
from cutstan.inference import thresholds
from cutstan.inference.stage import StageRun, TuningInputs

_INVERSE_GOLDEN_RATIO = 0.6180339887498949  # its multiples modulo 1 are a low-discrepancy sequence
_MOMENT_DRAWS = 2000  # that standardize the inputs


def select_tuning_inputs(run: StageRun) -> TuningInputs:
    """Any leading part of the result is spread evenly over the rows. Every fourth is extreme, while those last."""
    draw_count, width = run.settings.draws, len(run.input_columns)
    min_count, max_count = thresholds.TUNING_INPUT_RANGE
    count = min(max(round(thresholds.TUNING_INPUTS_PER_ROOT_DRAW * sqrt(draw_count)), min_count), max_count)
    rows = (np.arange(count) * _INVERSE_GOLDEN_RATIO % 1 * draw_count).astype(np.int64)
    inputs = np.empty((width, count))
    block_size = max(thresholds.MAX_BLOCK_VALUES // width, 64)
    extremes: dict[int, tuple[float, FloatArray]] = {}  # by row: the largest standard score, and the inputs
    for start in range(0, draw_count, block_size):
        values = run.read_inputs(start, start + block_size)
        is_in_block = (rows >= start) & (rows < start + block_size)
        inputs[:, is_in_block] = values[:, rows[is_in_block] - start]
        if start == 0:
            mean, sd = values[:, :_MOMENT_DRAWS].mean(axis=1), values[:, :_MOMENT_DRAWS].std(axis=1)
        for offsets in (values.argmin(axis=1), values.argmax(axis=1)):
            scores = np.nan_to_num(np.abs(values[np.arange(width), offsets] - mean) / sd)
            for column in np.argsort(-scores, kind="stable")[: thresholds.EXTREME_INPUT_COUNT // 2]:
                extremes[start + int(offsets[column])] = scores[column], values[:, offsets[column]].copy()
        extremes = dict(sorted(extremes.items(), key=lambda item: -item[1][0])[: thresholds.EXTREME_INPUT_COUNT])
    for index, (row, (_, extreme)) in zip(range(3, count, 4), extremes.items(), strict=False):
        rows[index], inputs[:, index] = row, extreme
    return TuningInputs(rows.tolist(), inputs)
