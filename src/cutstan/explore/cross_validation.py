"""The expected log predictive density of a cut, by exact cross-validation.

Importance-sampling leave-one-out and WAIC both assume that an observation informs every parameter that it depends on.
In a cut it does not, so the belief update is refitted for each fold, without that fold's likelihood.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from cutstan.cut import Cut
from cutstan.errors import CutstanError
from cutstan.execution.task import FloatArray
from cutstan.explore.candidates import validate_module_names
from cutstan.explore.fit_cache import FitCache
from cutstan.inference.diagnostics import compute_convergence_table
from cutstan.plan import Output, Plan
from cutstan.settings import Settings

DEFAULT_FOLDS = 5
MIN_FOLD_DRAWS = 1000  # a fold uses max(draws // 4, MIN_FOLD_DRAWS) draws, capped at `draws`
MIN_EFFECTIVE_DRAWS = 10
_VALUES_PER_CHUNK = 4_000_000

FoldCount: TypeAlias = int | Literal["loo"]


@dataclass(frozen=True, eq=False)
class CandidateScore:
    pointwise: pd.DataFrame  # module, observation, elpd, mcse, unreliable
    by_module: pd.DataFrame  # module, elpd, se, mcse, unreliable
    mcse: float
    failures: tuple[str, ...]


class _ElpdEstimate(NamedTuple):
    """Pointwise estimates. `draw_errors` holds each draw's first-order contribution to the error of their sum."""

    elpd: FloatArray
    mcse: FloatArray
    effective_draws: FloatArray
    draw_errors: FloatArray


class CrossValidator:
    """Scores candidates on the same folds. A row is one observation of a declared module named in `predict`."""

    def __init__(self, fit_cache: FitCache, predict: str | Iterable[str] | None, folds: FoldCount) -> None:
        self.fit_cache, cut = fit_cache, fit_cache.declared.cut
        if folds != "loo" and not (isinstance(folds, Integral) and int(folds) >= 2):
            raise CutstanError(f"folds must be an integer of at least 2, or loo, not {folds!r}.")
        names = validate_module_names(cut, [module.name for module in cut.modules] if predict is None else predict)
        self.labels: list[str] = []
        self.rows_by_module: dict[str, range] = {}
        for module in names:
            if labels := fit_cache.declared.get_observation_labels(module):
                self.rows_by_module[module] = range(len(self.labels), len(self.labels) + len(labels))
                self.labels += labels
        if not self.labels:
            raise CutstanError("There are no observations to predict.")
        self.modules, draw_count = tuple(self.rows_by_module), fit_cache.settings.draws
        self.settings = replace(fit_cache.settings, draws=min(draw_count, max(draw_count // 4, MIN_FOLD_DRAWS)))
        self.module_by_row = [module for module, rows in self.rows_by_module.items() for _ in rows]
        self.folds = self._assign_folds(len(self.labels) if folds == "loo" else min(folds, len(self.labels)))
        scheme = "leave-one-out" if len(self.folds) == len(self.labels) else f"{len(self.folds)}-fold"
        self.method = f"exact {scheme} cross-validation"

    def _assign_folds(self, fold_count: int) -> list[list[int]]:
        """Assigns each module's shuffled rows to the folds in round-robin order, which stratifies by module.

        Modules of equal size often describe the same units. They get the same permutation but a different first fold,
        so that no fold holds out all the data of one unit.
        """
        folds: list[list[int]] = [[] for _ in range(fold_count)]
        first_fold = 0
        for rows in self.rows_by_module.values():
            for offset, row in enumerate(
                np.random.default_rng(self.fit_cache.settings.seed).permutation(rows).tolist()
            ):
                folds[(first_fold + offset) % fold_count].append(row)
            first_fold += len(rows) % fold_count or 1
        return folds

    def compute_standard_error(self, elpd: FloatArray) -> FloatArray:
        """Returns the standard error of each column sum of `elpd`, with the modules as strata."""
        with np.errstate(invalid="ignore"):
            variances = [
                len(rows) * elpd[rows].var(axis=0, ddof=1) for rows in self.rows_by_module.values() if len(rows) > 1
            ]
        return np.sqrt(np.sum(variances, axis=0)) if variances else np.full(elpd.shape[1], np.nan)

    def score_cut(self, cut: Cut) -> CandidateScore:
        """Refits `cut` without each fold, and evaluates the log predictive density of the held-out rows."""
        locations, settings = self._locate_rows(cut), self.settings
        elpd, mcse, effective_draws = np.empty((3, len(self.labels)))
        errors_by_module = {module: np.zeros(settings.draws) for module in self.rows_by_module}
        failures: dict[tuple[str, str], str] = {}
        for fold in self.folds:
            context = f"With {', '.join(self.labels[row] for row in fold[:3])}{', ...' * (len(fold) > 3)} held out: "
            try:
                for rows, plan in self._build_fold_plans(cut, {row: locations[row] for row in fold}):
                    run = self.fit_cache.run_scoring_plan(cut, plan, settings.draws)
                    estimate = _estimate_elpd(run.table.read(plan.stages[-1].output_columns), settings)
                    elpd[rows], mcse[rows], effective_draws[rows], draw_errors = estimate
                    errors_by_module[self.module_by_row[rows[0]]] += draw_errors
                    failures = {failure[:2]: context + str(failure) for failure in run.failures} | failures
            except CutstanError as error:
                raise CutstanError(context + error.cause, error.location, error.hint) from None
            self.fit_cache.report_progress()
        is_unreliable = effective_draws < MIN_EFFECTIVE_DRAWS
        pointwise = pd.DataFrame(
            {
                "module": self.module_by_row,
                "observation": self.labels,
                "elpd": elpd,
                "mcse": mcse,
                "unreliable": is_unreliable,
            }
        )
        # Folds share their random numbers, so their errors are added draw by draw and not in quadrature.
        *module_mcse, total_mcse = _compute_mcse(
            np.column_stack([*errors_by_module.values(), sum(errors_by_module.values())]), settings
        )
        groups = pointwise.groupby("module", sort=False)
        by_module = groups[["elpd"]].sum().assign(se=groups["elpd"].std() * np.sqrt(groups.size()), mcse=module_mcse)
        by_module = by_module.assign(unreliable=groups["unreliable"].sum()).reset_index()
        return CandidateScore(pointwise, by_module, total_mcse, tuple(failures.values()))

    def compute_waic(self, cut: Cut) -> Iterator[float]:
        """Yields each module's WAIC, by which Carmona and Nicholls choose influence. `cut` has the declared modules.

        If an observation has its own parameter, WAIC approximates the prediction of a second observation of the same
        unit, whereas cross-validation measures the prediction of a new unit.
        """
        translation, settings = self.fit_cache.translate(cut), self.fit_cache.settings
        for module, rows in self.rows_by_module.items():
            scoring_plan, total = translation.build_log_likelihood_plan(module), 0.0
            for indices in self._split_batches(range(len(rows))):
                plan = _restrict_to_scores(scoring_plan, indices)
                log_lik = self.fit_cache.run_scoring_plan(cut, plan, settings.draws).table.read(
                    plan.stages[-1].output_columns
                )
                with np.errstate(invalid="ignore"):
                    total += (_estimate_elpd(log_lik, settings).elpd - log_lik.var(axis=0)).sum()
            yield total if np.isfinite(total) else -np.inf

    def _split_batches(self, indices: Sequence[int]) -> Iterator[list[int]]:
        batch_size = _VALUES_PER_CHUNK // self.fit_cache.settings.draws + 1
        return (list(indices[start : start + batch_size]) for start in range(0, len(indices), batch_size))

    def _locate_rows(self, cut: Cut) -> list[tuple[str, int]]:
        """Returns each row's module in `cut`, and its index among that module's observations."""
        translation = self.fit_cache.translate_and_verify(cut)
        locations = {
            label: (module.name, i)
            for module in cut.modules
            for i, label in enumerate(translation.get_observation_labels(module.name))
        }
        if missing_labels := [label for label in self.labels if label not in locations]:
            raise CutstanError(f"A candidate has no observation {missing_labels[0]}, so its score cannot be compared.")
        return [locations[label] for label in self.labels]

    def _build_fold_plans(self, cut: Cut, fold: Mapping[int, tuple[str, int]]) -> Iterator[tuple[list[int], Plan]]:
        """Yields plans that hold out all of `fold`, each with the rows of one declared module that it scores."""
        held_out: dict[str, list[int]] = {}
        rows_by_module_pair: dict[tuple[str, str], list[int]] = {}
        for row, (module, index) in sorted(fold.items(), key=lambda item: item[1]):
            held_out.setdefault(module, []).append(index)
            rows_by_module_pair.setdefault((module, self.module_by_row[row]), []).append(row)
        translation = self.fit_cache.translate(cut, held_out)
        for (module, _), rows in rows_by_module_pair.items():
            scoring_plan = translation.build_log_likelihood_plan(module)
            for batch in self._split_batches(rows):
                yield batch, _restrict_to_scores(scoring_plan, [fold[row][1] for row in batch])


def _restrict_to_scores(plan: Plan, indices: list[int]) -> Plan:
    """Restricts the final, scoring stage of `plan` to the observations at `indices`, and drops unused stages."""
    scoring_stage, (output,) = plan.stages[-1], plan.stages[-1].outputs
    stages = [
        replace(scoring_stage, outputs=(Output(output.name, output.positions[indices], output.columns[indices]),))
    ]
    is_needed = np.zeros(plan.column_count, bool)
    is_needed[scoring_stage.input_columns] = True
    for stage in reversed(plan.stages[:-1]):
        if is_needed[stage.output_columns].any():
            stages.append(stage)
            is_needed[stage.input_columns] = True
    return replace(plan, stages=tuple(reversed(stages)))


def _estimate_elpd(log_lik: FloatArray, settings: Settings) -> _ElpdEstimate:
    """Estimates the log mean density of each column. A NaN in `log_lik` (a rejection) counts as density 0."""
    log_lik = np.where(np.isnan(log_lik), -np.inf, log_lik)
    max_log_lik = log_lik.max(axis=0)
    is_finite = np.isfinite(max_log_lik)
    density = np.where(is_finite, np.exp(log_lik - np.where(is_finite, max_log_lik, 0)), 1)
    mean_density = density.mean(axis=0)
    relative_density = density / mean_density
    effective_draws = is_finite * len(relative_density) / (relative_density**2).mean(axis=0)  # Kish's ESS
    return _ElpdEstimate(
        max_log_lik + np.log(mean_density),
        _compute_mcse(relative_density, settings),
        effective_draws,
        relative_density.sum(axis=1),
    )


def _compute_mcse(values: FloatArray, settings: Settings) -> FloatArray:
    return np.where(np.ptp(values, axis=0) > 0, compute_convergence_table(values, settings)["mcse_mean"], 0.0)
