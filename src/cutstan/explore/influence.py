"""Semi-modular inference over a grid of influence values, from the cut (0) to full Bayes (1)."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from cutstan.errors import CutstanError
from cutstan.explore.candidates import replace_influence, validate_module_names
from cutstan.explore.cross_validation import DEFAULT_FOLDS, CrossValidator, FoldCount
from cutstan.explore.fit_cache import FitCache
from cutstan.explore.results import (
    ExplorationResult,
    collect_failures,
    format_frame,
    select_variables,
    summarize_marginals,
)
from cutstan.explore.selection import Selection, rank_candidates
from cutstan.explore.stacking import MIN_PROBABILITY_BETTER, estimate_probability_better
from cutstan.fit.indexing import Names
from cutstan.model import CutModel

MAX_GRID_POINTS = 1001


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(ExplorationResult):
    """The fits of a cut at each influence value of the tempered `modules`.

    `path` holds each scalar's marginal at each value, and `scores` each module's elpd. `scores` also has `waic`, on the
    elpd scale, for comparison with published sweeps. The ranking does not use it.
    """

    modules: tuple[str, ...]
    path: pd.DataFrame
    scores: pd.DataFrame | None
    selection: Selection | None

    @property
    def table(self) -> pd.DataFrame:
        """One row per influence value, with the three means that vary most and the scores."""
        means, sds = (
            self.path.pivot(index="influence", columns="variable", values=statistic) for statistic in ("mean", "sd")
        )
        table = means[((means.max() - means.min()) / sds.iloc[0]).nlargest(3).index]
        if self.scores is not None:
            for score_name in ("elpd", "waic"):
                scores = self.scores.pivot(index="influence", columns="module", values=score_name)
                table = table.join(scores[self.scores["module"].unique()].add_prefix(f"{score_name} "))
        return table.rename_axis(columns=None).reset_index()

    def get_json_fields(self) -> dict[str, Any]:
        return super().get_json_fields() | {
            "modules": self.modules,
            "path": self.path,
            "scores": self.scores,
            "selection": self.selection,
        }

    def format_paragraphs(self) -> list[str]:
        table = self.table
        text = format_frame(table, {title: 1 for title in table if str(title).startswith(("elpd ", "waic "))})
        paragraphs = [f"The means that vary most with the influence of {', '.join(self.modules)}.", text]
        if self.scores is None or self.selection is None:
            return paragraphs
        lines = [self._describe_preference(self.selection, module) for module in self.selection.modules]
        best_waic_rows = self.scores.loc[self.scores.groupby("module", sort=False)["waic"].idxmax()]
        maxima_text = " and ".join(f"{row.influence:g} for {row.module}" for row in best_waic_rows.itertuples())
        lines.append(f"WAIC is highest at {maxima_text}. It is only approximate for a cut, and the ranking ignores it.")
        return [*paragraphs, "\n".join(lines), *self.selection.format_paragraphs()]

    def _describe_preference(self, selection: Selection, module: str) -> str:
        rows = selection.pointwise[selection.pointwise["module"] == module]
        elpd = rows["elpd"].to_numpy().reshape(len(self.fits), -1)
        best_index, grid = elpd.sum(axis=1).argmax(), list(self.fits)
        text = f"The data of {module} are predicted best at influence {grid[best_index]:g}"
        probabilities = estimate_probability_better(elpd.T, [range(elpd.shape[1])], self.seed)
        if tied_values := [
            f"{value:g}"
            for i, value in enumerate(grid)
            if probabilities[i] >= MIN_PROBABILITY_BETTER and i != best_index
        ]:
            text += f", and not clearly worse at {', '.join(tied_values)}"
        return text + "."


def sweep(
    model: CutModel,
    data: Any = None,
    influence: int | Iterable[float] = 11,
    *,
    temper: str | Iterable[str] | None = None,
    scores: bool = True,
    predict: str | Iterable[str] | None = None,
    folds: FoldCount = DEFAULT_FOLDS,
    vars: Names = None,
    **sampling: Any,
) -> Sweep:
    """Fits the cut at each `influence`: a list of values, or the number of grid points from 0 to 1.

    The influence applies to the modules in `temper`, by default all that have a parent. If `scores` is set, the values
    are ranked as by `select`, with its arguments `predict` and `folds`.
    """
    grid = _build_grid(influence)
    with FitCache.open(model, data, sampling) as fit_cache:
        cut, children = fit_cache.declared.cut, fit_cache.get_child_modules()
        modules = children if temper is None else validate_module_names(cut, temper)
        if not set(modules) & set(children):
            raise CutstanError(
                "Influence would change nothing: no module to be tempered has a parent to feed back to.",
                hint=f"Temper {' or '.join(children)}." if children else "",
            )
        validator = CrossValidator(fit_cache, predict, folds) if scores else None
        influence_by_name = {f"influence {value:.15g}": value for value in grid}
        candidates = {name: replace_influence(cut, modules, value) for name, value in influence_by_name.items()}
        fit_cache.add_expected_fits(len(grid) * (1 + (len(validator.folds) if validator else 0)))
        fits = {influence_by_name[name]: fit_cache.fit_cut(candidate) for name, candidate in candidates.items()}
        variables = select_variables(fits[grid[0]], vars)
        selection = score_table = None
        if validator:
            selection = rank_candidates(
                validator, candidates, {name: validator.score_cut(candidate) for name, candidate in candidates.items()}
            )
            score_table = _index_by_influence(selection.by_module, influence_by_name)
            score_table["waic"] = [
                waic for candidate in candidates.values() for waic in validator.compute_waic(candidate)
            ]
    path = pd.concat({value: summarize_marginals(fit, variables) for value, fit in fits.items()}, names=["influence"])
    failures = collect_failures(fits, "influence {:.15g}") + (selection.failures if selection else ())
    return Sweep(
        modules,
        path.reset_index(),
        score_table,
        selection,
        fits=fits,
        notes=selection.notes if selection else (),
        failures=tuple(dict.fromkeys(failures)),
        seed=fit_cache.settings.seed,
    ).warn_if_failed()


def _build_grid(influence: int | Iterable[float]) -> list[float]:
    values: list[Any] = []
    if isinstance(influence, Iterable):
        values = list(influence)
    elif isinstance(influence, int | np.integer) and 2 <= influence <= MAX_GRID_POINTS:
        values = [index / (influence - 1) for index in range(influence)]
    if not 0 < len(values) <= MAX_GRID_POINTS or not all(isinstance(v, Real) and 0 <= float(v) <= 1 for v in values):
        raise CutstanError(f"influence must be a list of values from 0 to 1, or a count from 2 to {MAX_GRID_POINTS}.")
    return sorted(set(map(float, values)))


def _index_by_influence(by_module: pd.DataFrame, influence_by_name: Mapping[str, float]) -> pd.DataFrame:
    return by_module.assign(cut=by_module["cut"].map(influence_by_name)).rename(columns={"cut": "influence"})
