"""The one loop that runs every plan: each stage starts once the stages that it reads have finished."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from cutstan._util.progress import Progress
from cutstan.errors import CutstanError, ResumableError
from cutstan.execution.draw_table import Block, BlockTable, MemoryTaskStore
from cutstan.execution.hashing import ContentHasher
from cutstan.execution.protocols import Executor, TaskStore
from cutstan.execution.results import SAMPLER_STATISTICS, Failure, RunResult, StageReport
from cutstan.execution.scheduler import Scheduler, TaskCoroutine
from cutstan.execution.task import FloatArray, Task, TaskResult
from cutstan.execution.threads import ThreadExecutor
from cutstan.inference import thresholds
from cutstan.inference.child.selection import sample_child
from cutstan.inference.evaluation import evaluate_stage
from cutstan.inference.geometry.improper import check_saturation
from cutstan.inference.parent.sampler import sample_parent
from cutstan.inference.stage import StageRun, create_stage_context
from cutstan.inference.worker import EngineContext
from cutstan.plan import Plan, Stage, Variable
from cutstan.settings import Settings


def run_plan(
    plan: Plan,
    settings: Settings,
    *,
    external_draws: Mapping[str, FloatArray] | None = None,
    progress: Progress | None = None,
    store: TaskStore | None = None,
    executor: Executor | None = None,
    stage_keys: Mapping[str, str] | None = None,
) -> RunResult:
    """Draws the plan's table.

    `external_draws` has, for each stage of kind "supplied", a row per draw or per upstream draw. `stage_keys` is the
    result of `compute_stage_keys`, if the caller has it, so that the data are not hashed again.
    """
    settings.validate_modules(dict.fromkeys(stage.module for stage in plan.stages))
    runner = _PlanRunner(plan, settings, external_draws or {}, progress, store, executor or ThreadExecutor(progress))
    if stage_keys is not None:
        runner.keys = {index: stage_keys[stage.name] for index, stage in enumerate(plan.stages)}
    return runner.run()


def compute_stage_keys(
    plan: Plan, settings: Settings, external_draws: Mapping[str, FloatArray], hasher: ContentHasher
) -> dict[str, str]:
    """The hash under which `run_plan` would store each stage."""
    runner = _PlanRunner(plan, settings, external_draws, None, MemoryTaskStore(), ThreadExecutor())
    runner.hasher = hasher
    for index in range(len(plan.stages)):
        runner.keys[index] = runner.compute_stage_key(index)
    return {stage.name: runner.keys[index] for index, stage in enumerate(plan.stages)}


class _StageResult(NamedTuple):
    report: StageReport
    blocks: list[Block]
    seconds: float

    def serialize(self) -> TaskResult:
        blocks = [[block.key, block.start, block.stop] for block in self.blocks]
        return TaskResult({"report": self.report, "blocks": blocks}, seconds=self.seconds)

    @staticmethod
    def deserialize(stored: TaskResult) -> "_StageResult":
        blocks = [Block(key, start, stop) for key, start, stop in stored.scalars["blocks"]]
        return _StageResult(stored.scalars["report"], blocks, stored.seconds)


class _PlanRunner:
    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        external_draws: Mapping[str, FloatArray],
        progress: Progress | None,
        store: TaskStore | None,
        executor: Executor,
    ) -> None:
        self.plan, self.settings, self.progress, self.executor = plan, settings, progress, executor
        self.external_draws = {
            stage.name: _expand_external_draws(stage, external_draws, settings)
            for stage in plan.stages
            if stage.kind == "supplied"
        }
        self.hasher = None if store is None else ContentHasher()  # a private store serves no other run
        self.store = MemoryTaskStore() if store is None else store
        self.table = BlockTable(self.store, settings.draws, plan.column_count)
        self.scheduler = Scheduler(self.store, executor, self.open_executor, self.record_task_result)
        self.variables = sorted(filter(lambda variable: variable.size, plan.variables), key=attrgetter("start"))
        self.is_executor_open = False
        self.keys: dict[int, str] = {}
        self.running: dict[str, StageRun] = {}
        self.reports: dict[str, StageReport] = {}
        self.seconds: dict[str, float] = {}
        self.statistics: dict[str, BlockTable] = {}
        self.stage_counts = Counter(stage.module for stage in plan.stages)  # by module, as are the next two
        self.unfinished_counts, self.finished_draw_counts = self.stage_counts.copy(), Counter[str]()
        self.link_stages()

    def link_stages(self) -> None:
        """Finds the stage and the output that write each column, and the dependencies between stages."""
        self.column_writers, self.column_outputs = (
            np.full(self.plan.column_count, -1),
            np.zeros(self.plan.column_count, np.int64),
        )
        self.dependents: list[list[int]] = [[] for _ in self.plan.stages]
        self.dependency_counts: list[int] = []
        for index, stage in enumerate(self.plan.stages):
            upstream = set(self.column_writers[stage.input_columns].tolist()) - {-1}
            for writer in upstream:
                self.dependents[writer].append(index)
            self.dependency_counts.append(len(upstream))
            columns = stage.output_columns
            self.column_writers[columns], self.column_outputs[columns] = index, np.arange(len(columns))

    def run(self) -> RunResult:
        for index in reversed([index for index, count in enumerate(self.dependency_counts) if count == 0]):
            self.start_stage(index)
        try:
            with np.errstate(all="ignore"):  # tuning treats NaN and infinity as evidence of a degenerate density
                self.scheduler.run()
        except CutstanError as error:
            failures = [Failure.from_json(row) for report in self.reports.values() for row in report["failures"]]
            if not failures or isinstance(error, ResumableError):
                raise
            hint = f"{error.hint}\nAn earlier failure may be the cause. {failures[0]}".strip()
            raise CutstanError(error.cause, error.location, hint) from None
        finally:
            if self.is_executor_open:
                self.executor.close()
        names = [stage.name for stage in self.plan.stages]
        statistics = {name: self.statistics[name] for name in names if name in self.statistics}
        return RunResult(
            self.settings, self.table, {name: self.reports[name] for name in names}, statistics, self.seconds
        )

    def open_executor(self) -> None:
        if not self.is_executor_open:
            self.executor.open(partial(EngineContext, self.plan, self.settings), self.settings.thread_count)
            self.is_executor_open = True

    def record_task_result(self, task: Task[Any], result: TaskResult) -> None:
        self.running[task.stage].record_task_result(task, result)

    def report_progress(self, module: str, phase: str, draw_count_change: int) -> None:
        self.finished_draw_counts[module] += draw_count_change
        if self.progress:
            total = self.stage_counts[module] * self.settings.draws
            self.progress.update(module, phase, self.finished_draw_counts[module], total)

    def get_variable(self, column: int) -> Variable:
        return self.variables[bisect_right(self.variables, column, key=attrgetter("start")) - 1]

    def start_stage(self, index: int) -> None:
        self.scheduler.add(self.load_or_sample_stage(index), partial(self.finish_stage, index))

    def compute_stage_key(self, index: int) -> str:
        stage = self.plan.stages[index]
        if self.hasher is None:
            return str(index)
        columns = stage.input_columns
        writers, writer_indices = np.unique(self.column_writers[columns], return_inverse=True)
        upstream_keys = [self.keys.get(writer, "") for writer in writers.tolist()]
        ranks = np.argsort(np.argsort(upstream_keys))[writer_indices]  # independent of the order of the plan
        sources = [sorted(upstream_keys), ranks, self.column_outputs[columns], self.external_draws.get(stage.name)]
        return self.hasher.hash_stage(stage, self.settings, sources)

    def load_or_sample_stage(self, index: int) -> TaskCoroutine[_StageResult]:
        stage = self.plan.stages[index]
        key = self.keys[index] = self.keys.get(index) or self.compute_stage_key(index)
        report_progress = partial(self.report_progress, stage.module)
        if stored := self.store.get(f"{key}/stage"):
            result = _StageResult.deserialize(stored)
            if all(self.store.get(block.key) for block in result.blocks):
                report_progress("sampling", self.settings.draws)
                return result
        run = StageRun(stage, key, self.settings, self.table, self.store, self.get_variable, report_progress)
        self.running[stage.name] = run
        blocks = yield from run.sample_with_fast_mode_fallback(partial(self.sample_stage, run))
        report_progress("sampling", self.settings.draws - run.finished_draw_count)
        result = _StageResult(run.report, blocks, run.seconds)
        self.store.put(f"{key}/stage", result.serialize())
        for obsolete_key in sorted(run.task_keys - {block.key for block in blocks}):
            self.store.delete(obsolete_key)
        del self.running[stage.name]
        if self.is_executor_open:
            self.executor.release(stage.name)
        return result

    def sample_stage(self, run: StageRun) -> TaskCoroutine[list[Block]]:
        if run.stage.kind == "supplied":
            run.report |= {"kind": "supplied", "method": "supplied", "dimension": 0}
            return self.store_external_draws(run.key, self.external_draws[run.stage.name])
        stage = yield from create_stage_context(run)
        if stage.dimension == 0 or not len(run.output_columns):
            run.report |= {"kind": "generate", "method": "none"}
            return (yield from evaluate_stage(stage)) if len(run.output_columns) else []
        run.report["kind"] = "child" if len(run.input_columns) else "parent"
        blocks = yield from (sample_child if len(run.input_columns) else sample_parent)(stage)
        check_saturation(run, blocks)
        return blocks

    def store_external_draws(self, key: str, values: FloatArray) -> list[Block]:
        size = max(thresholds.MAX_BLOCK_VALUES // max(values.shape[1], 1), 1)
        starts = range(0, len(values), size)
        blocks = [Block(f"{key}/draws-{start}", start, min(start + size, len(values))) for start in starts]
        for block in blocks:
            self.store.put(block.key, TaskResult({}, draws=values[block.start : block.stop].T.copy()))
        return blocks

    def finish_stage(self, index: int, result: _StageResult) -> None:
        stage = self.plan.stages[index]
        self.reports[stage.name], self.seconds[stage.name] = result.report, result.seconds
        self.table.add_columns(stage.output_columns, result.blocks)
        if result.report["kind"] == "parent":
            statistics = self.statistics[stage.name] = BlockTable(
                self.store, self.settings.draws, len(SAMPLER_STATISTICS)
            )
            statistics.add_columns(np.arange(len(SAMPLER_STATISTICS)), result.blocks, first=len(stage.output_columns))
        self.unfinished_counts[stage.module] -= 1
        if not self.unfinished_counts[stage.module]:
            self.report_progress(stage.module, "done", 0)
        for dependent in reversed(self.dependents[index]):
            self.dependency_counts[dependent] -= 1
            if not self.dependency_counts[dependent]:
                self.start_stage(dependent)


def _expand_external_draws(stage: Stage, external_draws: Mapping[str, FloatArray], settings: Settings) -> FloatArray:
    """One row for each of the table's."""
    if stage.name not in external_draws:
        raise CutstanError(f"Module {stage.name} takes external draws, but none are given.")
    values = np.asarray(external_draws[stage.name], np.float64)
    upstream_count, width = sum(settings.upstream_lengths), len(stage.output_columns)
    if values.shape not in ((upstream_count, width), (settings.draws, width)):
        raise CutstanError(
            f"Module {stage.name} needs {upstream_count} draws of {width} values, not an array {values.shape}."
        )
    return values if len(values) == settings.draws else values[settings.get_upstream_indices()]
