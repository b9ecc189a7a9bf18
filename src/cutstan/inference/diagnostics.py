"""Convergence diagnostics on columns of draws."""

from collections.abc import Sequence
from math import log, sqrt
from typing import NamedTuple

import numpy as np

from cutstan.execution.task import FloatArray
from cutstan.inference import _sampler, thresholds
from cutstan.settings import Settings


class Convergence(NamedTuple):
    """An entry for each column: NaN if it is constant, not finite or too short."""

    r_hat: FloatArray
    ess_bulk: FloatArray
    ess_tail: FloatArray
    ess_mean: FloatArray


def compute_convergence_table(values: FloatArray, settings: Settings) -> dict[str, FloatArray]:
    """Rank-normalized split R-hat, ESS and the MCSE of the mean, for each column of a run's (rows x columns) values.

    Rows that share an upstream draw count as autocorrelation. The keys are the summary's column names.
    """
    lengths = settings.chain_lengths
    result = diagnose_chains(truncate_chains(np.asarray(values, np.float64).T, lengths), len(lengths))
    with np.errstate(all="ignore"):
        sd = np.std(values, axis=0, ddof=int(len(values) > 1))
    return {
        "r_hat": result.r_hat,
        "ess_bulk": result.ess_bulk,
        "ess_tail": result.ess_tail,
        "ess_mean": result.ess_mean,
        "mcse_mean": sd / np.sqrt(result.ess_mean),
    }


def diagnose_chains(columns: FloatArray, chain_count: int) -> Convergence:
    """Each row of `columns` holds `chain_count` chains of equal length, one after another."""
    length = columns.shape[1] // chain_count
    if length % 2:  # splitting drops the middle draw
        columns = np.delete(columns, np.arange(length // 2, columns.shape[1], length), axis=1)
    return Convergence(*_sampler.compute_convergence(columns, np.argsort(columns, axis=1), 2 * chain_count).T)


def truncate_chains(columns: FloatArray, lengths: Sequence[int]) -> FloatArray:
    """Truncates each chain in a (columns x rows) array to the length of the shortest."""
    if min(lengths) == max(lengths):
        return np.ascontiguousarray(columns)
    return np.hstack([columns[:, start : start + min(lengths)] for start in np.cumsum([0, *lengths[:-1]])])


def compute_r_hat_limit(draw_count: int, chain_count: int, column_count: int) -> float:
    """1.01, or as high as chance takes the worst of so many columns once in 1,000 runs whose ESS is draw_count / 3.

    Chance gives R-hat^2 - 1 = (X - k) / ESS, for X chi-squared on the k = 2 chains - 1 degrees of freedom; Laurent and
    Massart's bound gives the quantile.
    """
    degrees_of_freedom, log_odds = 2 * chain_count - 1, log(1000 * column_count)
    return max(
        thresholds.MAX_R_HAT, sqrt(1 + (2 * sqrt(degrees_of_freedom * log_odds) + 2 * log_odds) / (draw_count / 3))
    )


def compute_e_bfmi(energy: FloatArray) -> float:
    """Betancourt's energy Bayesian fraction of missing information, for one chain."""
    sum_of_squares = float(np.sum((energy - energy.mean()) ** 2))
    return float(np.sum(np.diff(energy) ** 2)) / sum_of_squares if sum_of_squares > 0 else float("nan")
