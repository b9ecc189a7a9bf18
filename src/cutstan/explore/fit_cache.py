"""Fits many cuts of one model and data set, and reuses the draws of the stages that they share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from cutstan._util.files import get_absolute_paths
from cutstan._util.progress import Progress, open_progress_bars
from cutstan.cut import Cut
from cutstan.engines import Engines
from cutstan.errors import CutstanError
from cutstan.execution.draw_table import MemoryTaskStore
from cutstan.execution.results import RunResult
from cutstan.execution.task import TaskResult
from cutstan.fit.fit import CutFit
from cutstan.inference.run import run_plan
from cutstan.io.data import read_data
from cutstan.model import CutModel
from cutstan.plan import Plan
from cutstan.settings import Settings
from cutstan.translation.metadata_builder import build_metadata
from cutstan.translation.translation import Translation

_MAX_FOLD_CACHE_VALUES = 50_000_000  # limits the cross-validation draws cached for reuse by later candidates


class _LayeredStore(MemoryTaskStore):
    """A store that reads missing keys from `fallback`, without copying. `value_count` counts the draws' values."""

    fallback: MemoryTaskStore | None = None
    value_count = 0

    def get(self, key: str) -> TaskResult | None:
        if super().get(key) is None and self.fallback and (result := MemoryTaskStore.get(self.fallback, key)):
            super().put(key, result)
        return super().get(key)

    def put(self, key: str, result: TaskResult) -> None:
        self.value_count += 0 if result.draws is None else result.draws.size
        super().put(key, result)


class FitCache:
    """Uses one seed for every fit, so that identical stages have the same key in the task store."""

    def __init__(self, model: CutModel, data: Any, sampling: Mapping[str, Any], progress: Progress | None) -> None:
        self._model, self._data, self._progress = model, read_data(data), progress
        self.settings = model.build_settings(**sampling)
        self._input_paths = (*model.input_paths, *get_absolute_paths([data]))
        self._engines = Engines(self.settings.engine, self.settings.thread_count)
        self._sampling_options = {**sampling, "seed": self.settings.seed}
        self._task_store = _LayeredStore()
        self._reset_fold_cache()
        self._completed_count = self._expected_count = 0
        self.declared = self.translate(model.cut)
        module_names = [module.name for module in model.cut.modules] + [
            factor.name for factor in self.declared.factorisation.factors
        ]
        self.settings.validate_modules(module_names)

    @staticmethod
    @contextmanager
    def open(model: CutModel, data: Any, sampling: Mapping[str, Any]) -> Iterator["FitCache"]:
        sampling = dict(sampling)
        with open_progress_bars(sampling.pop("show_progress", None)) as progress:
            fit_cache = FitCache(model, data, sampling, progress)
            yield fit_cache
        fit_cache._reset_fold_cache()  # the fits reference the task store, which must release the folds' draws

    def _reset_fold_cache(self) -> None:
        self._fold_cache = self._task_store.fallback = _LayeredStore()
        self._fold_cache.fallback = self._task_store

    def translate(self, cut: Cut, held_out: Mapping[str, Sequence[int]] | None = None) -> Translation:
        """Translates `cut` like `CutModel.plan`, which would convert and copy the data again on every call."""
        joint, settings = self._model.joint_program, self.settings
        analysis = joint.analyse(cut, self._data, (), True, settings.seed, settings.engine)
        return Translation(joint, cut, analysis, held_out=held_out)

    def get_child_modules(self) -> tuple[str, ...]:
        """Returns the names of the declared modules that have a parent."""
        child_steps = {edge.child for edge in self.declared.factorisation.edges}
        child_modules = set(map(self.declared.writer.get_declared_module, child_steps))
        return tuple(module.name for module in self.declared.cut.modules if module.name in child_modules)

    def translate_and_verify(self, cut: Cut) -> Translation:
        """Translates `cut` and runs the checks of `CutModel.sample`. Samples only if a check needs draws."""
        translation = self.translate(cut)
        translation.verify(self._engines)
        translation.verify_draws(
            lambda count: self._run_translation(translation).table.read(None, 0, count), self._engines
        )
        return translation

    def fit_cut(self, cut: Cut) -> CutFit:
        translation = self.translate_and_verify(cut)
        input_paths = (*self._input_paths, *get_absolute_paths([cut.file or None]))
        fit = CutFit(self._run_translation(translation), build_metadata(translation, input_paths))
        self.report_progress()
        return fit

    def _run_translation(self, translation: Translation) -> RunResult:
        return run_plan(
            translation.plan, self._build_settings(translation.cut, translation.plan), store=self._task_store
        )

    def fit_plug_in(self) -> CutFit:
        """Fits the declared cut with each parent that a child conditions on fixed at its posterior mean."""
        plan, cut_fit = self.declared.plan, self.fit_cut(self.declared.cut)
        is_input_column = np.zeros(plan.column_count, bool)
        for stage in plan.stages:
            is_input_column[stage.input_columns] |= stage.kind == "sample"
        means = {
            stage.name: np.tile(cut_fit.run.table.read(stage.output_columns).mean(axis=0), (cut_fit.num_draws, 1))
            for stage in plan.stages
            if stage.kind == "sample" and not stage.inputs and is_input_column[stage.output_columns].any()
        }
        if not means:
            raise CutstanError("No module conditions on another.")
        stages = (replace(s, kind="supplied", program="", data={}) if s.name in means else s for s in plan.stages)
        plan = replace(plan, stages=tuple(stages))
        return CutFit(
            run_plan(plan, cut_fit.run.settings, external_draws=means, store=self._task_store), cut_fit.metadata
        )

    def run_scoring_plan(self, cut: Cut, plan: Plan, draw_count: int) -> RunResult:
        """Runs `plan`, reusing stages of earlier fits. New draws go to the fold cache, whose size is limited."""
        if self._fold_cache.value_count > _MAX_FOLD_CACHE_VALUES:
            self._reset_fold_cache()
        return run_plan(plan, replace(self._build_settings(cut, plan), draws=draw_count), store=self._fold_cache)

    def _build_settings(self, cut: Cut, plan: Plan) -> Settings:
        """Returns the settings for `cut`, without the options of modules that are not in `plan`."""
        settings, plan_modules = (
            self._model.with_cut(cut).build_settings(**self._sampling_options),
            {s.module for s in plan.stages},
        )
        return replace(
            settings, modules={name: options for name, options in settings.modules.items() if name in plan_modules}
        )

    def add_expected_fits(self, fit_count: int) -> None:
        """Adds `fit_count` to the total of the progress bar."""
        self._expected_count += fit_count

    def report_progress(self) -> None:
        """Counts one completed fit in the progress bar."""
        self._completed_count += 1
        if self._progress:
            self._progress.update(
                "fits", "sampling", self._completed_count, max(self._expected_count, self._completed_count)
            )
