"""One stage's view of a run: its inputs, its tasks, and its report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import isfinite
from typing import Any, NamedTuple

import numpy as np

from cutstan.execution.draw_table import Block, BlockTable
from cutstan.execution.hashing import derive_stream_key, normalize_program
from cutstan.execution.protocols import TaskStore
from cutstan.execution.results import SAMPLER_STATISTICS, Failure, StageReport
from cutstan.execution.scheduler import Result, TaskCoroutine, run_task, run_tasks
from cutstan.execution.task import FloatArray, Task, TaskResult
from cutstan.inference import thresholds
from cutstan.inference.config import IDENTITY_TRANSFORM, Inits
from cutstan.inference.operations import DescribeStage, FindDependentOutputs
from cutstan.inference.worker import Operation, OperationTask, get_gradient_count, has_fast_mode_mismatch
from cutstan.plan import Stage, Variable
from cutstan.settings import Options, Settings

_SOLVER_PREFIXES = ("ode_", "integrate_", "solve_", "algebra_", "dae")


class TuningInputs(NamedTuple):
    """Upstream draws that are selected for tuning, one to a column, with their rows in the table."""

    rows: list[int]
    inputs: FloatArray

    def take_first(self, count: int) -> "TuningInputs":
        return TuningInputs(self.rows[:count], self.inputs[:, :count])


class StageRun:
    """The mutable state of a running stage: its counters and its report."""

    def __init__(
        self,
        stage: Stage,
        key: str,
        settings: Settings,
        table: BlockTable,
        store: TaskStore,
        get_variable: Callable[[int], Variable],
        report_progress: Callable[[str, int], None],
    ) -> None:
        self.stage, self.key, self.settings, self.store = stage, key, settings, store
        self.options = settings.get_options(stage.module)
        self.report_progress = report_progress  # takes the phase, and the change in the number of finished draws
        self.input_columns, self.output_columns = stage.input_columns, stage.output_columns
        self.seconds, self.finished_draw_count = 0.0, 0
        self.task_keys: set[str] = set()
        self._table, self._get_variable = table, get_variable
        self._reset(is_reference_mode=False)

    def _reset(self, is_reference_mode: bool) -> None:
        self.report: StageReport = {
            "stage": self.stage.name,
            "module": self.stage.module,
            "gradients": 0,
            "failures": [],
        }
        self.is_reference_mode, self._has_fast_mode_mismatch = is_reference_mode, False
        self._label_count = 0

    def sample_with_fast_mode_fallback(self, sample: Callable[[], TaskCoroutine[Result]]) -> TaskCoroutine[Result]:
        """Restarts `sample` in reference mode as soon as a task finds the engine's fast mode wrong."""
        coroutine = sample()
        try:
            batch = next(coroutine)
            while True:
                results = yield batch
                if self._has_fast_mode_mismatch:
                    break
                batch = coroutine.send(results)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        self.begin_phase("tuning")
        self._reset(is_reference_mode=True)
        return (yield from sample())

    def read_inputs(self, start: int, stop: int) -> FloatArray:
        """One column for each of these rows of the table."""
        return self._table.read(self.input_columns, start, stop).T

    def make_label(self, prefix: str) -> str:
        """A new task label. Labels seed the random streams, so their text and their order determine the draws."""
        self._label_count += 1
        return f"{prefix}{self._label_count}"

    def record_task_result(self, task: Task[Any], result: TaskResult) -> None:
        assert task.key not in self.task_keys, f"duplicate task key {task.key}"
        self.task_keys.add(task.key)
        self.report["gradients"] += get_gradient_count(result)
        self._has_fast_mode_mismatch |= has_fast_mode_mismatch(result)
        self.seconds += result.seconds
        if task.draw_count:
            self.finished_draw_count += task.draw_count
            self.report_progress("sampling", task.draw_count)

    def begin_phase(self, phase: str) -> None:
        """Any draws made so far no longer count as progress."""
        self.report_progress(phase, -self.finished_draw_count)
        self.finished_draw_count = 0

    def is_parameter(self, output: int) -> bool:
        return self._get_variable(self.output_columns[output]).role in ("parameter", "copy")

    def get_output_name(self, outputs: Sequence[int]) -> str:
        """The column name of the first of these outputs that is a parameter, or else of the first."""
        if not outputs:
            return ""
        column = int(self.output_columns[next(filter(self.is_parameter, outputs), outputs[0])])
        variable = self._get_variable(column)
        return variable.get_labels()[column - variable.start]

    def add_failure(self, variable: str, problem: str, advice: str) -> None:
        self.report["failures"].append(Failure(self.stage.name, variable, problem, advice).to_json())


@dataclass(frozen=True, eq=False)
class StageContext:
    """A running stage in one system of coordinates. It makes the stage's tasks; a new transform makes a new context."""

    run: StageRun
    dimension: int = 0
    gradient_weight: float = 1.0  # roughly what a gradient costs, in those of a tiny model
    inits: Inits = field(default_factory=lambda: Inits(np.empty(0)))
    transform: FloatArray = field(default_factory=lambda: IDENTITY_TRANSFORM)

    @property
    def options(self) -> Options:
        return self.run.options

    @property
    def draw_count(self) -> int:
        return self.run.settings.draws

    @property
    def is_transformed(self) -> bool:
        return bool(self.transform.size)

    def make_task(
        self,
        label: str,
        operation: Operation[Result],
        *,
        stream_label: str = "",
        rows: Sequence[int] | None = None,
        draw_count: int = 0,
    ) -> Task[Result]:
        """`label` is unique within the stage. Tasks with one `stream_label` share a family of random streams."""
        run = self.run
        return OperationTask(
            key=f"{run.key}/{'plain-' * run.is_reference_mode}{label}",
            stage=run.stage.name,
            draw_count=draw_count,
            operation=operation,
            stream=derive_stream_key(run.settings.seed, run.stage.name, stream_label or label),
            rows=rows,
            transform=self.transform,
            is_reference_mode=run.is_reference_mode,
        )

    def choose_block_size(self, gradients_per_draw: float, row_count: int, block_count: int = 16) -> int:
        """How many of `row_count` rows to make in one task. It depends on counts alone, never on a clock."""
        min_size, max_size = (
            work / (self.gradient_weight * max(gradients_per_draw, 1)) for work in thresholds.BLOCK_GRADIENTS
        )
        width = len(self.run.input_columns) + len(self.run.output_columns) + len(SAMPLER_STATISTICS)
        size = max(1, int(min(max(row_count / block_count, min_size), max_size, thresholds.MAX_BLOCK_VALUES / width)))
        return -(-row_count // -(-row_count // size))  # blocks of equal size

    def map_tuning_inputs(
        self,
        label: str,
        make_operation: Callable[[FloatArray, int], Operation[Result]],
        tuning_inputs: TuningInputs,
        block_size: int,
        stream_label: str = "",
    ) -> TaskCoroutine[list[Result]]:
        """Runs `make_operation(inputs, first)` on each block of the tuning inputs."""
        rows, inputs = tuning_inputs
        return run_tasks(
            self.make_task(
                f"{label}-{first}",
                make_operation(inputs[:, first : first + block_size], first),
                stream_label=stream_label or label,
                rows=rows[first : first + block_size],
            )
            for first in range(0, len(rows), block_size)
        )

    def draw_all_rows(
        self, label: str, make_operation: Callable[[FloatArray, int], Operation[Result]], gradients_per_draw: float
    ) -> TaskCoroutine[tuple[list[Block], list[Result]]]:
        """Runs `make_operation(inputs, first)` on each block of the table's rows."""
        self.run.begin_phase("sampling")
        size = self.choose_block_size(gradients_per_draw, self.draw_count)
        blocks: list[Block] = []

        def generate_tasks() -> Iterator[Task[Result]]:
            for start in range(0, self.draw_count, size):
                rows = range(start, min(start + size, self.draw_count))
                operation = make_operation(self.run.read_inputs(start, rows.stop), start)
                task = self.make_task(
                    f"{label}-{start}", operation, stream_label=label, rows=rows, draw_count=len(rows)
                )
                blocks.append(Block(task.key, start, rows.stop))
                yield task

        results = yield from run_tasks(generate_tasks())
        return blocks, results

    def find_variable_for_coordinate(
        self, inputs: FloatArray, point: FloatArray, coordinate: int
    ) -> TaskCoroutine[str]:
        """The column name of the variable that an unconstrained coordinate belongs to."""
        untransformed = replace(self, transform=IDENTITY_TRANSFORM)  # a transform mixes the coordinates
        operation = FindDependentOutputs(inputs[:, None], point, coordinate)
        outputs = yield from run_task(untransformed.make_task(self.run.make_label("dependent-outputs"), operation))
        return self.run.get_output_name(outputs)


def create_stage_context(run: StageRun) -> TaskCoroutine[StageContext]:
    """Constructs the stage's model, for its dimension and its unconstrained inits."""
    inits = run.options.inits
    values = inits if isinstance(inits, Mapping) else {}
    first_inputs = run.read_inputs(0, 1)[:, 0] if values and run.stage.inputs else None
    description = yield from run_task(StageContext(run).make_task("describe", DescribeStage(values, first_inputs)))
    run.report |= {"dimension": description.dimension, "engine": description.engine}
    radius = inits if isinstance(inits, float) else thresholds.DEFAULT_INIT_RADIUS
    weight = _estimate_gradient_weight(run.stage, description.dimension)
    return StageContext(run, description.dimension, weight, Inits(description.unconstrained_inits, radius))


def to_finite_or_none(value: float) -> float | None:
    return float(value) if isfinite(value) else None


def _estimate_gradient_weight(stage: Stage, dimension: int) -> float:
    weight = (
        1
        + (_count_values(stage.data) + thresholds.VALUES_PER_PARAMETER * dimension)
        / thresholds.VALUES_PER_GRADIENT_WEIGHT
    )
    code = normalize_program(stage.program)
    return weight * (thresholds.SOLVER_GRADIENT_WEIGHT if any(prefix in code for prefix in _SOLVER_PREFIXES) else 1)


def _count_values(data: Any) -> int:
    if isinstance(data, Mapping):
        return sum(map(_count_values, data.values()))
    return sum(map(_count_values, data)) if isinstance(data, list) else int(getattr(data, "size", 1))
