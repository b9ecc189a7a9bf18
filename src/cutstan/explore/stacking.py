"""Compares candidates by their pointwise elpd, and computes the mixture with the best log score (stacking)."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from cutstan.execution.task import FloatArray
from cutstan.fit.fit import CutFit

MIN_PROBABILITY_BETTER = 0.025  # a candidate with a lower p_better is reported as clearly worse
_BOOTSTRAP_RESAMPLES = 2000
_MIN_WEIGHT = 1e-12  # keeps the log density of the mixture finite


def compute_stacking_weights(elpd: FloatArray) -> FloatArray:
    """Returns the weights that maximise the mixture's log score. `elpd` has shape (observations, candidates)."""
    elpd = elpd[np.isfinite(elpd.max(axis=1))]  # a row with density 0 under every candidate is uninformative
    density = np.exp(elpd - elpd.max(axis=1, keepdims=True))
    row_count, candidate_count = density.shape
    uniform_weights = np.full(candidate_count, 1 / candidate_count)
    if row_count == 0 or candidate_count == 1:
        return uniform_weights
    from scipy.optimize import minimize  # a slow import, which only stacking needs

    def compute_objective(weights: FloatArray) -> tuple[float, FloatArray]:
        """Returns sum(w) - mean(log(density @ w)) and its gradient. Its minimum has sum(w) = 1, so bounds suffice."""
        mixture_density = density @ weights
        return weights.sum() - np.log(mixture_density).mean(), 1 - (1 / mixture_density) @ density / row_count

    bounds = [(_MIN_WEIGHT, 1.0)] * candidate_count
    options = {"ftol": 0.0, "gtol": 1e-9, "maxls": 100}
    result = minimize(compute_objective, uniform_weights, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return np.asarray(result.x / result.x.sum())


def estimate_probability_better(elpd: FloatArray, strata: Iterable[range], seed: int) -> FloatArray:
    """Estimates the probability that each column's expected score is at least that of the best column.

    Uses the Bayesian bootstrap within `strata`. A normal approximation would mislead: one extremely low score makes the
    standard error as large as the difference.
    """
    rng, clipped_elpd = np.random.default_rng(seed), np.maximum(elpd, -1e100)
    differences = clipped_elpd - clipped_elpd[:, [clipped_elpd.sum(axis=0).argmax()]]
    totals = np.zeros((_BOOTSTRAP_RESAMPLES, elpd.shape[1]))
    for rows in strata:
        for batch_totals in np.array_split(totals, min(len(rows) // 1000 + 1, _BOOTSTRAP_RESAMPLES)):
            weights = rng.standard_exponential((len(batch_totals), len(rows)))
            batch_totals += weights @ differences[rows.start : rows.stop] / weights.mean(axis=1, keepdims=True)
    return np.asarray((totals >= 0).mean(axis=0))


def allocate_draws(weights: FloatArray, draw_count: int) -> list[int]:
    """Splits `draw_count` into integers proportional to `weights`."""
    return list(map(int, np.diff(np.rint(np.cumsum([0, *weights]) * draw_count))))


def mix_draws(fits: Mapping[str, CutFit], draw_counts: Mapping[str, int], seed: int) -> pd.DataFrame:
    """Samples `draw_counts[name]` draws from each fit and shuffles them. The column `cut__` names their source."""
    rng = np.random.default_rng(seed)
    frames = []
    for name, fit in fits.items():
        rows = rng.choice(fit.num_draws, draw_counts[name], replace=False)
        frame = pd.DataFrame(fit.draws(concat_chains=True)[rows], columns=list(fit.column_names))
        frame.insert(0, "cut__", name)
        frames.append(frame)
    return pd.concat(frames).sample(frac=1, random_state=rng, ignore_index=True)
