"""Runs a parent's chains, segment by segment, and diagnoses them."""

from collections.abc import Iterator, Sequence
from math import sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cutstan.execution.draw_table import Block, BlockTable
from cutstan.execution.results import SAMPLER_STATISTICS
from cutstan.execution.scheduler import TaskCoroutine, run_coroutines, run_task, run_tasks
from cutstan.execution.task import FloatArray, Task
from cutstan.inference import thresholds
from cutstan.inference.config import ChainConfig, KernelConfig
from cutstan.inference.diagnostics import Convergence, compute_e_bfmi, compute_r_hat_limit, truncate_chains
from cutstan.inference.operations import ChainSegment, DiagnoseChains, RunChain
from cutstan.inference.stage import StageContext


class ParentTuning(NamedTuple):
    stage: StageContext
    config: ChainConfig  # its length is the thinning
    mean_steps: float  # gradients per transition
    initial_points: list[FloatArray]

    def with_kernel(self, kernel: KernelConfig) -> "ParentTuning":
        return self._replace(config=self.config._replace(kernel=kernel))

    def with_nuts_only(self, nuts: KernelConfig) -> "ParentTuning":
        return self._replace(config=self.config._replace(kernel=nuts, nuts_kernel=nuts))

    def with_thin(self, thin: int) -> "ParentTuning":
        return self._replace(config=self.config._replace(length=thin))


class Chains(NamedTuple):
    """Draws with their diagnostics. The arrays have an entry for each output, then one for the log density."""

    blocks: list[Block]
    final_points: list[FloatArray]
    thin: int
    draw_count: int
    gradient_count: int
    divergence_count: int
    max_treedepth_count: int
    r_hat: FloatArray
    ess_bulk: FloatArray
    ess_tail: FloatArray
    r_hat_limit: float
    e_bfmi: float
    overflowed_outputs: list[int]  # the parameters that reached the limits of floating point

    @property
    def max_r_hat(self) -> float:
        return float(np.fmax.reduce(self.r_hat))

    @property
    def relative_ess(self) -> float:
        """The smallest ESS per draw. The tails and the log density count double, as they always mix more slowly."""
        sizes = np.concatenate([self.ess_bulk[:-1], 2 * self.ess_bulk[-1:], 2 * self.ess_tail])
        return float(np.fmin.reduce(sizes, initial=self.draw_count)) / self.draw_count

    def has_excess_divergences(self, final_draw_count: int) -> bool:
        """Whether the mass that divergences hide could matter beside the MCSE of `final_draw_count` draws."""
        limit = thresholds.MAX_DIVERGENCE_RATE / sqrt(final_draw_count) * self.draw_count * self.thin
        return self.divergence_count > max(1, limit)


def run_chains(tuning: ParentTuning, trial_length: int = 0) -> TaskCoroutine[Chains]:
    """A trial with chains of `trial_length`, or else the stage's final draws."""
    stage, run = tuning.stage, tuning.stage.run
    label = run.make_label("trial" if trial_length else "draws")
    run.begin_phase("tuning" if trial_length else "sampling")
    row_counts = [trial_length] * len(tuning.initial_points) if trial_length else run.settings.chain_lengths
    repeat = 1 if trial_length else run.settings.child_draws
    offsets, chain_count = np.cumsum([0, *row_counts]).tolist(), len(row_counts)
    lengths = [-(-row_count // repeat) for row_count in row_counts]  # in distinct draws

    def run_segments(chain: int) -> TaskCoroutine[list[tuple[Block, ChainSegment]]]:
        point, results, stream_label = tuning.initial_points[chain], [], f"{label}-{chain}"
        size = repeat * stage.choose_block_size(tuning.mean_steps * tuning.config.length, lengths[chain], block_count=1)
        for start in range(0, row_counts[chain], size):
            rows = range(start, min(start + size, row_counts[chain]))
            task = stage.make_task(
                f"{stream_label}-{start}",
                RunChain(tuning.config, point, rows, repeat),
                stream_label=stream_label,
                draw_count=0 if trial_length else len(rows),
            )
            segment = yield from run_task(task)
            point = segment.final_point
            results.append((Block(task.key, offsets[chain] + start, offsets[chain] + rows.stop), segment))
        return results

    chain_results = yield from run_coroutines(map(run_segments, range(chain_count)))
    blocks = [block for results in chain_results for block, _ in results]
    segments = [segment for results in chain_results for _, segment in results]
    output_count = len(run.output_columns)
    table = BlockTable(run.store, offsets[-1], output_count + len(SAMPLER_STATISTICS))
    table.add_columns(np.arange(table.shape[1]), blocks)

    def read_distinct_draws(columns: Sequence[int]) -> FloatArray:
        values = table.read(columns).T
        if repeat > 1:
            values = np.hstack([values[:, offsets[k] : offsets[k + 1] : repeat] for k in range(chain_count)])
        return truncate_chains(values, lengths)

    column_count, overflowed = output_count + 1, list[int]()  # the log density follows the outputs

    def generate_diagnostic_tasks() -> Iterator[Task[Convergence]]:
        width = max(1, min(thresholds.MAX_BLOCK_VALUES // offsets[-1], max(column_count // 4, 20_000 // offsets[-1])))
        for first in range(0, column_count, width):
            values = read_distinct_draws(range(first, min(first + width, column_count)))
            overflowed.extend((first + np.flatnonzero(_has_overflowed(values))).tolist())
            yield stage.make_task(f"{label}-diagnosis{first}", DiagnoseChains(values, chain_count))

    diagnostics = yield from run_tasks(generate_diagnostic_tasks())
    convergence = Convergence(*map(np.concatenate, zip(*diagnostics, strict=True)))
    draw_count = min(lengths) * chain_count
    energies = read_distinct_draws([output_count + SAMPLER_STATISTICS.index("energy__")]).reshape(chain_count, -1)
    return Chains(
        blocks=blocks,
        final_points=[results[-1][1].final_point for results in chain_results],
        thin=tuning.config.length,
        draw_count=draw_count,
        gradient_count=sum(segment.gradient_count for segment in segments),
        divergence_count=sum(segment.divergence_count for segment in segments),
        max_treedepth_count=sum(segment.max_treedepth_count for segment in segments),
        r_hat=convergence.r_hat,
        ess_bulk=convergence.ess_bulk,
        ess_tail=convergence.ess_tail,
        r_hat_limit=compute_r_hat_limit(draw_count, chain_count, column_count),
        e_bfmi=min(map(compute_e_bfmi, energies)),
        overflowed_outputs=[output for output in overflowed if output < output_count and run.is_parameter(output)],
    )


def _has_overflowed(values: FloatArray) -> NDArray[np.bool_]:
    """By row: whether a value nearly overflows, or a positive variable nearly underflows."""
    low, high = values.min(axis=1), values.max(axis=1)
    has_underflowed = (low >= 0) & (low < 1 / thresholds.OVERFLOW_MAGNITUDE) & (high > 0)
    return np.asarray((np.maximum(high, -low) > thresholds.OVERFLOW_MAGNITUDE) | has_underflowed)
