import json

import numpy as np
import pytest
from scipy.stats import norm
from support import two_samples

from cutstan import CutModel, CutstanError, DiagnosticsWarning
from cutstan.explore import fit_cache, search, select
from cutstan.explore.candidates import replace_influence
from cutstan.explore.stacking import allocate_draws, compute_stacking_weights, estimate_probability_better

CUT_AND_FULL = {"cut": two_samples.CUT, "full": {"both": ["y", "z"]}}


def test_scores_match_exact_leave_one_out():
    model, data = two_samples.create_model(), two_samples.simulate_data(4, 5, bias=1.5)
    candidates = CUT_AND_FULL | {"partial": replace_influence(model.cut, ["suspect"], 0.3)}
    result = select(model, data, candidates, folds="loo", seed=1, draws=16_000)
    for name, influence in {"cut": 0, "partial": 0.3, "full": 1}.items():
        rows = result.pointwise[result.pointwise["cut"] == name]
        expected_elpd = rows["observation"].map(two_samples.compute_loo_elpd(data, influence))
        assert (abs(rows["elpd"] - expected_elpd) < 4.5 * rows["mcse"]).all()
        assert rows["mcse"].max() < 0.05
        total = result.table.set_index("cut").loc[name]
        assert abs(total["elpd"] - expected_elpd.sum()) < 4.5 * total["mcse"]
        assert total["se"] == pytest.approx(np.sqrt(4 * expected_elpd[:4].var() + 5 * expected_elpd[4:].var()), rel=0.1)
    assert result.passed and not result.notes
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["cuts"]["full"]["module"][0]["name"] == "both"


@pytest.mark.parametrize("seed", range(3))
def test_the_cut_is_preferred_when_the_child_is_biased(seed):
    data = two_samples.simulate_data(40, 200, bias=2, seed=seed)
    result = select(two_samples.create_model(), data, CUT_AND_FULL, predict="trusted", seed=seed, draws=1000)
    assert result.best == "cut"
    assert result.table["elpd_diff"][1] < -2 * result.table["diff_se"][1]
    assert abs(result.stacked["phi"].mean() - data["z"].mean()) < 0.2


def test_selection_is_no_worse_than_full_bayes_when_the_child_is_well_specified():
    """Compares the true expected log score of the trusted module, over data sets drawn from the model."""
    new_values = norm.ppf((np.arange(200) + 0.5) / 200)
    losses = []
    for seed in range(12):
        data = two_samples.simulate_data(
            40, 200, np.random.default_rng(100 + seed).normal(0, two_samples.BIAS_SD), seed
        )
        result = select(two_samples.create_model(), data, CUT_AND_FULL, predict="trusted", seed=seed, draws=400)
        mean, covariance = two_samples.compute_posterior(data["z"], data["y"], 1)
        stacked = np.log(norm.pdf(new_values[:, None], result.stacked["phi"].to_numpy()).mean(axis=1))
        losses.append(np.mean(norm.logpdf(new_values, mean[0], np.sqrt(1 + covariance[0, 0])) - stacked))
    assert np.mean(losses) < 2 * np.std(losses, ddof=1) / np.sqrt(len(losses)) + 0.005  # in nats an observation


def test_candidates_fit_a_shared_factor_once(monkeypatch):
    runs, run_plan = [], fit_cache.run_plan
    monkeypatch.setattr(
        fit_cache, "run_plan", lambda *args, **kwargs: runs.append(run_plan(*args, **kwargs)) or runs[-1]
    )
    result = select(
        two_samples.create_model(),
        two_samples.simulate_data(6, 6, 0),
        predict="suspect",
        merge=False,
        seed=1,
        draws=400,
    )
    reports = [run.reports["trusted"] for run in runs if "trusted" in run.reports]
    assert len(result.table) == 3
    assert len(reports) >= 5
    assert len(set(map(id, reports))) == 1


def test_search_covers_a_small_space_and_concentrates_on_high_elpd():
    model, data = two_samples.create_model(), two_samples.simulate_data(20, 60, bias=2)
    expected = select(model, data, seed=1, draws=400, folds=2, predict="trusted")
    actual = search(model, data, steps=300, seed=1, draws=400, folds=2, predict="trusted")
    np.testing.assert_allclose(actual.table["elpd"], expected.table["elpd"], rtol=0.05)
    assert actual.table["visits"].sum() == pytest.approx(1)
    assert actual.table["visits"][actual.table["elpd_diff"] < -10].sum() < 0.01


def test_a_score_with_few_effective_draws_is_flagged():
    code = two_samples.PROGRAM.replace("z ~ normal(phi, 1)", "z ~ normal(phi, 0.1)")
    data = two_samples.simulate_data(4, 4, 0) | {"z": np.array([0, 0, 0, 3.0])}
    result = select(CutModel(stan_code=code, cut=two_samples.CUT), data, [two_samples.CUT], predict="trusted", seed=1)
    assert result.pointwise["unreliable"].all()
    assert "unreliable" in result.notes[0] and result.notes[0] in str(result)


def test_a_ranking_that_depends_on_unreliable_scores_fails():
    data = two_samples.simulate_data(10, 200, bias=30)
    with pytest.warns(DiagnosticsWarning, match="depends on unreliable scores of full"):
        assert not select(two_samples.create_model(), data, CUT_AND_FULL, predict="trusted", seed=1, draws=400).passed


def test_probability_better_matches_the_normal_approximation_except_for_an_outlier():
    scores = norm.ppf((np.arange(400) + 0.5) / 400)
    outlier_scores = np.where(np.arange(400) == 0, -1e6, scores)
    probabilities = estimate_probability_better(
        np.column_stack([np.zeros(400), scores - 1 / 20, outlier_scores]), [range(400)], seed=0
    )
    np.testing.assert_allclose(probabilities, [1, norm.cdf(-1), 0], atol=0.03)


def test_stacking_recovers_the_weights_of_a_mixture():
    grid = (np.arange(1000) + 0.5) / 1000
    values = np.concatenate([norm.ppf(grid, -2), *[norm.ppf(grid, 2)] * 3])
    elpd = np.column_stack([norm.logpdf(values, centre) for centre in (-2, 2, 8)] + [np.full(len(values), -np.inf)])
    np.testing.assert_allclose(compute_stacking_weights(elpd), [0.25, 0.75, 0, 0], atol=2e-3)
    assert allocate_draws(np.array([1, 1, 1]) / 3, 100) == [33, 34, 33]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"predict": "trustd"}, "Did you mean trusted"), ({"folds": 1}, "at least 2"), ({"limit": 2}, "more than 2")],
)
def test_bad_arguments_are_rejected(arguments, message):
    with pytest.raises(CutstanError, match=message):
        select(two_samples.create_model(), two_samples.simulate_data(4, 4, 0), **arguments)


def test_stacking_weights_satisfy_the_optimality_conditions():
    rng = np.random.default_rng(0)
    for row_count, candidate_count, scale in [(1, 3, 1), (26, 11, 0.01), (26, 11, 500), (500, 200, 3), (5000, 2, 30)]:
        elpd = scale * rng.normal(size=(row_count, candidate_count))
        density = np.exp(elpd - elpd.max(axis=1, keepdims=True))
        gradient = (density / (density @ compute_stacking_weights(elpd))[:, None]).mean(axis=0)
        assert gradient.max() < 1 + 1e-4


def test_stacking_gives_a_small_weight_to_a_candidate_that_alone_predicts_one_observation():
    elpd = np.array([[0, -np.inf]] * 999 + [[-np.inf, 0]])
    np.testing.assert_allclose(compute_stacking_weights(elpd), [0.999, 0.001], rtol=1e-3)
