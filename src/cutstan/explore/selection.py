"""Ranks candidate cuts by held-out predictive density, and stacks their draws into one sample."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from math import inf
from typing import Any

import numpy as np
import pandas as pd

from cutstan.cut import Cut
from cutstan.errors import CutstanError
from cutstan.explore.candidates import CutSources, CutSpace, read_named_cuts
from cutstan.explore.cross_validation import (
    DEFAULT_FOLDS,
    MIN_EFFECTIVE_DRAWS,
    CandidateScore,
    CrossValidator,
    FoldCount,
)
from cutstan.explore.fit_cache import FitCache
from cutstan.explore.results import ExplorationResult, collect_failures, format_frame
from cutstan.explore.stacking import (
    MIN_PROBABILITY_BETTER,
    allocate_draws,
    compute_stacking_weights,
    estimate_probability_better,
    mix_draws,
)
from cutstan.graph.mcmc import walk
from cutstan.graph.space import Update
from cutstan.model import CutModel

MAX_CANDIDATES = 200
_MAX_DISPLAY_ROWS = 20


@dataclass(frozen=True, eq=False, repr=False)
class Selection(ExplorationResult):
    """`table` ranks the candidates by elpd, the log predictive density of the held-out data of the `modules`.

    `se` and `diff_se` are standard errors over observations, and `mcse` is the Monte Carlo error. `p_better` is the
    probability of scoring at least as high as the best. `unreliable` counts the observations with fewer than
    MIN_EFFECTIVE_DRAWS effective draws. `stacked` mixes the `fits` by their stacking `weight`.
    """

    modules: tuple[str, ...]
    method: str
    cuts: Mapping[str, Cut]
    table: pd.DataFrame
    by_module: pd.DataFrame
    pointwise: pd.DataFrame
    stacked: pd.DataFrame

    @property
    def best(self) -> str:
        """The name of the candidate with the highest elpd."""
        return str(self.table["cut"].iloc[0])

    def get_json_fields(self) -> dict[str, Any]:
        return super().get_json_fields() | {
            "modules": self.modules,
            "method": self.method,
            "cuts": self.cuts,
            "table": self.table,
            "by_module": self.by_module,
            "pointwise": self.pointwise,
        }

    def format_paragraphs(self) -> list[str]:
        display_rows = self.table.head(_MAX_DISPLAY_ROWS)
        heading = f"Predicting the data of {', '.join(self.modules)}, by {self.method}."
        if len(self.table) > len(display_rows):
            heading += f" The best {len(display_rows)} of {len(self.table)} candidates:"
        other_rows = self.table.iloc[1:]
        tied_names = other_rows["cut"][other_rows["p_better"] >= MIN_PROBABILITY_BETTER].tolist()
        conclusion = f"The best is {self.best}."
        if tied_names:
            subject = f"{len(tied_names)} others are" if len(tied_names) > 1 else f"{tied_names[0]} is"
            conclusion += f" But {subject} not clearly worse."
        return [
            heading,
            format_frame(display_rows, decimals=dict.fromkeys(display_rows.select_dtypes(float), 2)),
            conclusion,
        ]


def select(
    model: CutModel,
    data: Any = None,
    cuts: CutSources | None = None,
    *,
    predict: str | Iterable[str] | None = None,
    folds: FoldCount = DEFAULT_FOLDS,
    merge: bool = True,
    limit: int = MAX_CANDIDATES,
    **sampling: Any,
) -> Selection:
    """Ranks `cuts`, by default every cut over the model's modules, by their elpd for the modules in `predict`.

    `folds` is the number of cross-validation folds, or "loo" for leave-one-out. `sampling` holds keyword arguments of
    `CutModel.sample`.
    """
    with FitCache.open(model, data, sampling) as fit_cache:
        validator = CrossValidator(fit_cache, predict, folds)
        candidates = read_named_cuts(
            CutSpace.from_translation(fit_cache.declared, merge).list_candidates(limit) if cuts is None else cuts
        )
        if not candidates:
            raise CutstanError("There is no cut to select from: cuts is empty.")
        fit_cache.add_expected_fits(len(candidates) * len(validator.folds))
        scores, notes = {}, []
        for name, cut in candidates.items():
            try:
                scores[name] = validator.score_cut(cut)
            except CutstanError as error:
                if cuts is not None or not scores:
                    raise
                notes.append(_describe_exclusion(name, error))
        return rank_candidates(validator, candidates, scores, notes).warn_if_failed()


def search(
    model: CutModel,
    data: Any = None,
    *,
    steps: int = 200,
    temperature: float = 1.0,
    predict: str | Iterable[str] | None = None,
    folds: FoldCount = DEFAULT_FOLDS,
    merge: bool = True,
    **sampling: Any,
) -> Selection:
    """Like `select`, for a space too large to enumerate: ranks the cuts evaluated in `steps` Metropolis steps.

    The target is the prior of `graph.mcmc.walk` times exp(elpd / temperature). The table gains the column `visits`.
    """
    if not isinstance(steps, int) or steps < 1 or not 0 < temperature < inf:
        raise CutstanError(f"steps must be at least 1 and temperature above 0, not {steps!r} and {temperature!r}.")
    name_by_fingerprint: dict[int, str] = {}
    candidates: dict[str, Cut] = {}
    scores: dict[str, CandidateScore] = {}
    notes = []
    with FitCache.open(model, data, sampling) as fit_cache:
        validator, space = (
            CrossValidator(fit_cache, predict, folds),
            CutSpace.from_translation(fit_cache.declared, merge),
        )

        def compute_log_weight(update: Update) -> float:
            name, cut, _ = space.build_candidate(update)
            name_by_fingerprint[space.updates.compute_fingerprint(update.factorisation)], candidates[name] = name, cut
            try:
                scores[name] = validator.score_cut(cut)
            except CutstanError as error:
                if not scores:
                    raise
                notes.append(_describe_exclusion(name, error))
                return -inf
            return float(scores[name].pointwise["elpd"].sum()) / temperature

        states = islice(walk(space.updates, compute_log_weight, fit_cache.settings.seed), steps)
        visit_counts = Counter(name_by_fingerprint[fingerprint] for fingerprint, _ in states)
        notes.append(
            f"The search scored {len(candidates)} distinct posteriors in {steps} steps, and may have missed the best."
        )
        selection = rank_candidates(validator, candidates, scores, notes)
    table = selection.table.assign(visits=[visit_counts[name] / steps for name in selection.table["cut"]])
    return replace(selection, table=table).warn_if_failed()


def _describe_exclusion(name: str, error: CutstanError) -> str:
    return f"{name} is excluded, as it cannot be fitted. {f'{error.location}: ' if error.location else ''}{error.cause}"


def rank_candidates(
    validator: CrossValidator, cuts: Mapping[str, Cut], scores: Mapping[str, CandidateScore], notes: Iterable[str] = ()
) -> Selection:
    """Ranks and stacks the scored `cuts`. Only candidates that contribute stacked draws are fitted to all the data."""
    fit_cache = validator.fit_cache
    pointwise = pd.concat({name: score.pointwise for name, score in scores.items()}, names=["cut"])
    pointwise = pointwise.reset_index("cut").reset_index(drop=True)
    elpd = np.column_stack([score.pointwise["elpd"] for score in scores.values()])
    is_unreliable = np.column_stack([score.pointwise["unreliable"] for score in scores.values()])
    best_index = int(elpd.sum(axis=0).argmax())
    weights = compute_stacking_weights(elpd)
    with np.errstate(invalid="ignore"):  # an elpd is -inf if a candidate gives an observation density 0
        differences = elpd - elpd[:, [best_index]]
    table = pd.DataFrame(
        {
            "cut": list(scores),
            "elpd": elpd.sum(axis=0),
            "se": validator.compute_standard_error(elpd),
            "elpd_diff": differences.sum(axis=0),
            "diff_se": validator.compute_standard_error(differences),
            "p_better": estimate_probability_better(elpd, validator.rows_by_module.values(), fit_cache.settings.seed),
            "mcse": [score.mcse for score in scores.values()],
            "unreliable": is_unreliable.sum(axis=0),
            "weight": weights,
        }
    )
    draw_counts = dict(zip(scores, allocate_draws(weights, fit_cache.settings.draws), strict=True))
    fits = {name: fit_cache.fit_cut(cuts[name]) for name, count in draw_counts.items() if count}
    failures = [f"{name}: {failure}" for name, score in scores.items() for failure in score.failures]
    return Selection(
        validator.modules,
        validator.method,
        {name: cuts[name] for name in scores},
        table.sort_values("elpd", ascending=False, kind="stable", ignore_index=True),
        pd.concat({name: score.by_module for name, score in scores.items()}, names=["cut"])
        .reset_index("cut")
        .reset_index(drop=True),
        pointwise,
        mix_draws(fits, draw_counts, fit_cache.settings.seed),
        fits=fits,
        notes=(*notes, *_describe_unreliable_scores(pointwise)),
        failures=(
            *_check_ranking_reliability(validator, table, elpd, is_unreliable),
            *collect_failures(fits),
            *failures,
        ),
        seed=fit_cache.settings.seed,
    )


def _describe_unreliable_scores(pointwise: pd.DataFrame) -> Iterator[str]:
    rows = pointwise[pointwise["unreliable"]]
    if labels := rows["observation"].unique().tolist():
        labels_text = ", ".join(labels[:5]) + ", ..." * (len(labels) > 5)
        yield (
            f"Under {rows['cut'].nunique()} of the candidates, {labels_text} had such a low predictive density "
            f"that fewer than {MIN_EFFECTIVE_DRAWS} effective draws determine the score. Those scores "
            "are unreliable and probably too low, by more than mcse indicates. Increase draws."
        )


def _check_ranking_reliability(
    validator: CrossValidator, table: pd.DataFrame, elpd: Any, is_unreliable: Any
) -> Iterator[str]:
    """Yields a failure if a candidate is clearly worse only because of its unreliable scores."""
    is_worse = (table["p_better"] < MIN_PROBABILITY_BETTER).to_numpy()
    optimistic_elpd = np.where(is_unreliable & is_worse, elpd.max(axis=1, keepdims=True), elpd)
    probabilities = estimate_probability_better(
        optimistic_elpd, validator.rows_by_module.values(), validator.settings.seed
    )
    if uncertain_names := table["cut"][
        is_worse & (probabilities >= MIN_PROBABILITY_BETTER) & is_unreliable.any(axis=0)
    ].tolist():
        yield f"The ranking depends on unreliable scores of {', '.join(uncertain_names[:5])}. Increase draws."
