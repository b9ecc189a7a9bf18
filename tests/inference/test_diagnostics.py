import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.signal import lfilter

from cutstan.inference.diagnostics import compute_convergence_table
from cutstan.settings import Settings


def generate_series(kind, chains, length):
    random = np.random.default_rng(1)
    autocorrelation = {"antithetic": -0.5, "slow": 0.995}.get(kind, 0.6)
    values = lfilter([1], [1, -autocorrelation], random.normal(size=(chains, length)))
    shift = np.arange(chains)[:, None]
    return {
        "ties": values.round(),
        "apart": values + shift,
        "wider": values * (1 + shift),
        "heavy": np.exp(3 * values),
        "offset": 1e9 + values / 1e3,
    }.get(kind, values)


@pytest.mark.parametrize("shape", [(4, 1000), (2, 333), (3, 4000), (4, 20_000)])
@pytest.mark.parametrize("kind", ["plain", "antithetic", "slow", "ties", "apart", "wider", "heavy", "offset"])
def test_r_hat_and_ess_agree_with_arviz(kind, shape):
    values = generate_series(kind, *shape)
    actual = compute_convergence_table(values.reshape(-1, 1), Settings(draws=values.size, chains=shape[0]))
    assert actual["r_hat"][0] == pytest.approx(array_stats.rhat(values), rel=1e-4)
    assert actual["ess_bulk"][0] == pytest.approx(array_stats.ess(values, method="bulk"), rel=0.01)
    assert actual["ess_tail"][0] == pytest.approx(array_stats.ess(values, method="tail", prob=(0.05, 0.95)), rel=0.02)
    assert actual["mcse_mean"][0] == pytest.approx(array_stats.mcse(values, method="mean"), rel=0.01)


@pytest.mark.parametrize("values", [np.ones(100), np.r_[np.arange(99.0), np.nan], np.arange(5.0)])
def test_constant_broken_and_very_short_columns_have_no_diagnostics(values):
    actual = compute_convergence_table(values[:, None], Settings(draws=len(values)))
    assert np.isnan(list(actual.values())).all()


def test_chains_of_unequal_length_are_kept_apart():
    settings = Settings(draws=403)
    values = np.repeat(np.arange(4.0), settings.chain_lengths)
    assert compute_convergence_table(values[:, None], settings)["r_hat"][0] > 1e6
