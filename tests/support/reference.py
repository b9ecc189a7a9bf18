"""Compares draws with a case's known answer, within Monte Carlo error."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

CASES = Path(__file__).parents[1] / "cases"
EXAMPLES = Path(__file__).parents[2] / "stan"
Z_LIMIT = 4.5  # about one false alarm in 150,000 comparisons
MIN_RELATIVE_ESS = 0.1  # a sample cannot pass by being too autocorrelated to judge
MAX_KURTOSIS = 12.0  # past this, second moments converge too slowly to compare
QUANTILES = {"q05": 0.05, "q50": 0.5, "q95": 0.95}


def case(name: str) -> Path:
    """The directory of a case with a known answer: one of the examples, or one kept for the tests."""
    return EXAMPLES / name if (EXAMPLES / name).is_dir() else CASES / name


def list_case_names(pattern: str = "*") -> list[str]:
    return sorted(path.parent.name for root in (EXAMPLES, CASES) for path in root.glob(f"{pattern}/cut.toml"))


def estimate_ess(values: np.ndarray) -> float:
    """Effective sample size of the mean, by Geyer's initial positive sequence."""
    count = len(values)
    centered = values - values.mean()
    if not centered.any():
        return float(count)
    covariance = np.fft.irfft(np.abs(np.fft.rfft(centered, 2 * count)) ** 2)[:count]
    pairs = (covariance / covariance[0])[: count - count % 2].reshape(-1, 2).sum(axis=1)
    positive = pairs[: np.argmax(pairs < 0)] if (pairs < 0).any() else pairs
    return count / max(2 * positive.sum() - 1, 1.0)


def estimate_mean_error(values: np.ndarray, reference_draws: float, sd: float | None = None) -> float:
    """Standard error of a sample mean's difference from the reference's."""
    scale = values.std() if sd is None else sd
    return float(scale * np.sqrt(1 / estimate_ess(values) + 1 / reference_draws))


def find_scalar_mismatches(values: np.ndarray, expected: dict[str, float], reference_draws: float) -> Iterator[str]:
    if not np.isfinite(values).all():
        yield "has draws that are not finite"
        return
    if expected["sd"] == 0:
        if not np.allclose(values, expected["mean"]):
            yield f"should be constant at {expected['mean']:.5g}"
        return
    if values.std() == 0:
        yield "is constant"
        return
    if (size := estimate_ess(values)) < MIN_RELATIVE_ESS * len(values):
        yield f"effective size {size:.0f} of {len(values)} draws"
    if abs(values.mean() - expected["mean"]) > Z_LIMIT * estimate_mean_error(values, reference_draws, expected["sd"]):
        yield f"mean {values.mean():.5g}, should be {expected['mean']:.5g} (sd {expected['sd']:.3g})"
    squares = ((values - expected["mean"]) / expected["sd"]) ** 2
    is_light_tailed = (squares**2).mean() / squares.mean() ** 2 < MAX_KURTOSIS
    if is_light_tailed and abs(squares.mean() - 1) > Z_LIMIT * estimate_mean_error(squares, reference_draws):
        yield f"sd {values.std():.4g}, should be {expected['sd']:.4g}"
    for key, level in QUANTILES.items():
        below, up_to = (values < expected[key]).astype(float), (values <= expected[key]).mean()
        tolerance = Z_LIMIT * estimate_mean_error(below, reference_draws, np.sqrt(level * (1 - level)))
        if not below.mean() - tolerance <= level <= up_to + tolerance:
            yield f"{below.mean():.1%} of draws below its {level:.0%} quantile"


def find_correlation_mismatch(
    first: np.ndarray, second: np.ndarray, expected: float, reference_draws: float
) -> str | None:
    if first.std() == 0 or second.std() == 0:
        return "is undefined"
    x, y = ((values - values.mean()) / values.std() for values in (first, second))
    actual = float((x * y).mean())
    influence = x * y - actual * (x**2 + y**2) / 2
    if abs(actual - expected) > Z_LIMIT * estimate_mean_error(influence, reference_draws) + 1e-3:
        return f"{actual:.3f}, should be {expected:.3f}"
    return None


def find_mismatches(draws: pd.DataFrame, reference: dict[str, Any]) -> list[str]:
    """Every way in which the draws disagree with the reference beyond Monte Carlo error."""
    size, pairs = reference["effective_draws"], reference.get("correlations", [])
    required = {*reference["parameters"], *(name for pair in pairs for name in pair[:2])}
    if missing := sorted(required - set(draws.columns)):
        return [f"no column {name}" for name in missing]
    column = {name: draws[name].to_numpy(dtype=float) for name in required}
    mismatches = [
        f"{name}: {mismatch}"
        for name, expected in reference["parameters"].items()
        for mismatch in find_scalar_mismatches(column[name], expected, size)
    ]
    for first, second, expected in pairs:
        if mismatch := find_correlation_mismatch(column[first], column[second], expected, size):
            mismatches.append(f"cor({first}, {second}) {mismatch}")
    return mismatches
