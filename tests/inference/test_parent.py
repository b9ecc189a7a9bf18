"""The parents' sampler, against exact answers and against Stan's own."""

import json

import numpy as np
import pytest
import stanli
from scipy import stats
from support.fits import load_case_model
from support.plans import assert_follows, make_program, sample_stages
from support.reference import case, estimate_mean_error

from cutstan.errors import CutstanError
from cutstan.execution.results import SAMPLER_STATISTICS
from cutstan.inference.run import run_plan
from cutstan.settings import Settings


def make_parent(parameters, model, shapes, data=""):
    return "m", make_program(parameters, model, data), shapes


@pytest.mark.parametrize("options", [{}, {"adapt_delta": 0.8}, {"metric": "diag"}, {"metric": "low_rank"}])
def test_skewed_and_bounded_parameters_have_their_exact_distributions(options):
    stage = make_parent(
        "real<lower=0> a; real<lower=0, upper=1> b; real c;",
        "a ~ gamma(1.5, 2); b ~ beta(0.7, 4); c ~ student_t(7, 3 * a, 0.5);",
        {"a": (), "b": (), "c": ()},
    )
    run, draws = sample_stages(stage, draws=20_000, defaults=options)
    assert not run.failures
    assert_follows(draws["a"], stats.gamma(1.5, scale=0.5))
    assert_follows(draws["b"], stats.beta(0.7, 4))
    assert_follows(draws["c"] - 3 * draws["a"], stats.t(7, scale=0.5))


@pytest.mark.parametrize(("metric", "expected_kind"), [(None, "dense"), ("dense", "dense"), ("diag", "diag")])
def test_a_correlated_gaussian_of_unequal_scales_is_whitened(metric, expected_kind):
    scales = np.logspace(-3, 3, 8)
    covariance = 0.9 ** np.abs(np.subtract.outer(range(8), range(8))) * np.outer(scales, scales)
    stage = make_parent("vector[8] x;", "x ~ multi_normal(rep_vector(5, 8), S);", {"x": (8,)}, "matrix[8, 8] S;")
    run, _ = sample_stages(stage, data={"S": covariance}, defaults={"metric": metric})
    for column in np.linalg.solve(np.linalg.cholesky(covariance), run.table.read().T - 5):
        assert_follows(column, stats.norm())
    assert run.reports["m"]["metric"] == expected_kind
    assert expected_kind == "diag" or run.reports["m"]["gradients"] < 5 * 4000


def test_a_large_parent_with_one_long_direction_gets_a_low_rank_metric():
    stage = make_parent("vector[80] x;", "x ~ std_normal(); mean(x) ~ normal(0, 0.002);", {"x": (80,)})
    run, _ = sample_stages(stage, draws=2000)
    assert run.reports["m"]["metric"] == "low_rank"
    assert run.reports["m"]["gradients"] < 60_000  # a diagonal metric needs over a hundred per transition
    assert_follows(run.table.read().mean(axis=1), stats.norm(0, (80 + 0.002**-2) ** -0.5))


def test_draws_agree_with_stans_sampler():
    text = make_program(
        "real mu; real<lower=0> tau; vector[6] z;",
        "mu ~ normal(0, 3); tau ~ cauchy(0, 1); z ~ std_normal(); y ~ poisson_log(mu + tau * z);",
        "array[6] int y;",
    )
    data = {"y": [0, 3, 1, 7, 2, 4]}
    run, _ = sample_stages(("m", text, {"mu": (), "tau": (), "z": (6,)}), data=data, draws=8000)
    stan_fit = stanli.Model(stan_code=text, data=data).sample(chains=2, samples=4000, seed=1, delta=0.95, refresh=0)
    for name, actual in zip(("mu", "tau", "z[1]"), run.table.read([0, 1, 2]).T, strict=True):
        expected = np.ravel(stan_fit[name])
        for level in np.quantile(expected, [0.1, 0.5, 0.9]):
            a, b = (actual < level).astype(float), (expected < level).astype(float)
            assert abs(a.mean() - b.mean()) < 4.5 * np.hypot(
                estimate_mean_error(a, np.inf), estimate_mean_error(b, np.inf)
            )


def test_a_centered_funnel_is_sampled_at_all_scales():
    stage = make_parent("real v; vector[9] x;", "v ~ normal(0, 3); x ~ normal(0, exp(v / 2));", {"v": (), "x": (9,)})
    run, draws = sample_stages(stage)
    assert not run.failures
    assert run.reports["m"]["warped"]
    assert_follows(draws["v"], stats.norm(0, 3))


def test_undeclared_bounds_and_jumps_in_the_density_are_sampled():
    run, draws = sample_stages(make_parent("real x;", "x ~ uniform(0, 1); if (x > 0.5) target += -2;", {"x": ()}))
    assert not run.failures
    upper = (draws["x"] > 0.5).astype(float)
    assert abs(upper.mean() - 1 / (1 + np.e**2)) < 4.5 * estimate_mean_error(upper, np.inf)


def test_separate_modes_are_found_at_every_seed_and_get_their_true_weights():
    model = "target += log_mix(0.2, normal_lpdf(x | -3, 0.1), normal_lpdf(x | 2, 0.3));"
    indicators = []
    for seed in range(1, 31):
        run, draws = sample_stages(make_parent("vector[2] x;", model, {"x": (2,)}), draws=1000, seed=seed)
        assert "mode jumps" in run.reports["m"]["method"]
        assert not run.failures
        indicators.append(draws["x[1]"] < 0)
    lower = np.concatenate(indicators).astype(float)
    assert abs(lower.mean() - 0.2) < 4.5 * estimate_mean_error(lower, np.inf)


@pytest.mark.parametrize("seed", range(1, 17))
def test_a_negligible_mode_that_attracts_most_chains_is_dropped(seed):
    """The full HPV posterior has a mode of negligible mass at a slope of -110."""
    data = json.loads((case("hpv") / "data.json").read_text())
    fit = load_case_model("hpv", {"all": ["nhpv", "ncases"]}).sample(data=data, draws=400, seed=seed)
    assert fit.stan_variable("theta")[:, 1].min() > 10


@pytest.mark.parametrize("seed", range(1, 9))
def test_a_negligible_mode_that_overlaps_the_main_one_is_dropped(seed):
    cut = {"prevalence": ["nhpv"], "cancer": {"observes": ["ncases"], "influence": 0.3}}
    plan = load_case_model("hpv", cut).plan(case("hpv") / "data.json", held_out={"prevalence": [11]}).plan
    assert run_plan(plan, Settings(draws=1000, seed=seed)).table.read([plan.get_labels().index("theta[2]")]).min() > 10


def test_inits_choose_the_mode():
    model = "target += log_mix(0.5, normal_lpdf(x | -30, 1), normal_lpdf(x | 30, 1));"
    for start in (-30, 30):
        _, draws = sample_stages(make_parent("real x;", model, {"x": ()}), draws=200, defaults={"inits": {"x": start}})
        assert np.abs(draws["x"] - start).max() < 6


def test_a_flat_direction_raises_as_improper():
    with pytest.raises(CutstanError, match=r"Module m has an improper posterior: [ab] drifts"):
        sample_stages(make_parent("real a; real b;", "a + b ~ normal(1, 0.5);", {"a": (), "b": ()}))


@pytest.mark.parametrize(
    ("parameters", "model"),
    [
        ("real a; real b;", "a * b ~ normal(1, 0.5);"),
        ("real<lower=0> a; real b;", "b ~ std_normal(); 1 ~ normal(0, a);"),
    ],
)
def test_other_improper_posteriors_never_pass(parameters, model):
    try:
        message = str(sample_stages(make_parent(parameters, model, {"a": (), "b": ()}), draws=400)[0].failures[0])
    except CutstanError as error:
        message = str(error)
    assert "Module m" in message
    assert "improper" in message


def test_a_proper_posterior_in_huge_units_is_not_called_improper():
    run, draws = sample_stages(make_parent("real x;", "x ~ normal(3e13, 1e12);", {"x": ()}))
    assert not run.failures
    assert_follows(draws["x"], stats.norm(3e13, 1e12))


def test_slow_chains_are_thinned_unless_the_user_says_otherwise():
    stage = make_parent("real a; real b;", "a ~ std_normal(); b ~ normal(a, 0.05);", {"a": (), "b": ()})
    options = {"metric": "diag", "max_treedepth": 3}
    run, _ = sample_stages(stage, defaults=options)
    assert run.reports["m"]["thin"] > 3
    assert not run.failures
    run, _ = sample_stages(stage, defaults=options | {"thin": 1})
    assert run.reports["m"]["thin"] == 1
    assert run.failures[0][:2] in (("m", "a"), ("m", "b"))


def test_no_valid_initial_point_raises_with_stans_message():
    with pytest.raises(CutstanError, match=r"(?s)Module m has no valid starting point.*never here"):
        sample_stages(make_parent("real x;", 'reject("never here");', {"x": ()}))


@pytest.mark.parametrize(
    ("model", "options", "is_full_length"),
    [
        ("x ~ normal(3, 2);", {}, False),
        ("x ~ normal(3, 2);", {"iter_warmup": 300}, True),
        ("x ~ cauchy(0, 1);", {}, True),
    ],
)
def test_warm_up_ends_early_only_on_a_gaussian_and_by_default(model, options, is_full_length):
    run, _ = sample_stages(make_parent("vector[3] x;", model, {"x": (3,)}), draws=200, defaults=options)
    assert (run.reports["m"]["iter_warmup"] >= 300) == is_full_length


def test_sampler_statistics_belong_to_their_draws():
    run, draws = sample_stages(make_parent("real x;", "x ~ std_normal();", {"x": ()}), draws=403)
    statistics = dict(zip(SAMPLER_STATISTICS, run.statistics["m"].read().T, strict=True))
    assert np.ptp(statistics["lp__"] + draws["x"] ** 2 / 2) < 1e-9
    assert (statistics["energy__"] >= -statistics["lp__"]).all()
    assert (statistics["n_leapfrog__"] >= 1).all()
