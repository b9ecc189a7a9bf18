"""Children drawn by rejection: exact where the envelope covers them, and never kept where it does not."""

import numpy as np
import pytest
from scipy import stats
from support.plans import NORMAL_PARENT, assert_follows, make_program, sample_child_of_normal, sample_stages


@pytest.mark.parametrize(
    ("parameters", "model", "cdf"),
    [
        ("real x;", "x ~ gumbel(phi, 1);", lambda x, phi: stats.gumbel_r.cdf(x - phi)),
        ("real x;", "x ~ student_t(20, 100 * phi, 1);", lambda x, phi: stats.t.cdf(x - 100 * phi, 20)),
        (
            "real<lower=0> x;",
            "x ~ gamma(30 * exp(phi / 2), 1);",
            lambda x, phi: stats.gamma.cdf(x, 30 * np.exp(phi / 2)),
        ),
    ],
    ids=["skewed", "far apart", "changing curvature"],
)
def test_nearly_gaussian_conditionals_have_their_exact_distributions_for_a_few_gradients(parameters, model, cdf):
    run, draws = sample_child_of_normal(parameters, model, draws=50_000)
    report = run.reports["m"]
    assert report["method"].startswith("rejection")
    assert report["bias_bound"] <= 0.25
    assert report["gradients"] < 8 * 50_000
    assert_follows(cdf(draws["x"], draws["phi"]), stats.uniform())


@pytest.mark.parametrize("seed", range(1, 5))
@pytest.mark.parametrize(("size", "width"), [(1, 12), (1, 50), (6, 3)])
def test_a_wide_component_gets_its_small_weight(size, width, seed):
    """Short chains neither enter nor leave it, and agree with each other all the same."""
    model = f"target += log_mix(0.01, normal_lpdf(x | phi, {width}), normal_lpdf(x | phi, 1));"
    run, draws = sample_child_of_normal(f"vector[{size}] x;", model, {"x": (size,)}, draws=40_000, seed=seed)
    is_far = np.abs(draws["x[1]"] - draws["phi"]) > 4
    probability = 2 * (0.01 * stats.norm.sf(4 / width) + 0.99 * stats.norm.sf(4))
    assert not run.failures
    assert abs(is_far.mean() - probability) < 4 * np.sqrt(probability / len(is_far))


def test_the_draws_expose_a_conditional_that_the_tuning_inputs_missed():
    """It is rare and its upstream value is not extreme, so only the draws' own weights can show it."""
    rare = "abs(phi - 0.3) < 0.005"
    model = f"x ~ student_t(200, 0, 1); if ({rare}) target += normal_lpdf(x | 0, 3) - student_t_lpdf(x | 200, 0, 1);"
    tail_indicators = []
    for seed in range(1, 5):
        run, draws = sample_child_of_normal("real x;", model, draws=40_000, seed=seed)
        assert not run.failures
        tail_indicators += list(np.abs(draws["x"][np.abs(draws["phi"] - 0.3) < 0.005]) > 3)
    assert abs(np.mean(tail_indicators) - 2 * stats.norm.sf(1)) < 4 * np.sqrt(0.22 / len(tail_indicators))


def test_a_set_inner_length_gets_chains_of_that_length():
    run, _ = sample_child_of_normal("real x;", "x ~ student_t(20, phi, 1);", defaults={"inner_length": 9})
    assert run.reports["m"]["inner_length"] == 9
    assert "proposals" not in run.reports["m"]


def test_a_regression_with_an_unknown_scale_has_its_exact_distribution():
    model = "target += -log(s); y ~ normal(a + b * (t + phi * square(t) / 4), s);"
    stage = (
        "m",
        make_program("real a; real b; real<lower=0> s;", model, "real phi; vector[60] t; vector[60] y;"),
        {"s": ()},
    )
    t = np.linspace(-1, 1, 60)
    y = t + np.random.default_rng(1).normal(0, 0.5, 60)
    run, draws = sample_stages(NORMAL_PARENT, stage, data={"t": t, "y": y}, draws=20_000)
    x = t + np.outer(draws["phi"], t**2 / 4)
    x, y = x - x.mean(axis=1, keepdims=True), y - y.mean()
    squares = y @ y - (x @ y) ** 2 / (x**2).sum(axis=1)
    assert run.reports["m"]["method"].startswith("rejection")
    assert_follows(squares / draws["s"] ** 2, stats.chi2(58))


@pytest.mark.parametrize("seed", range(1, 5))
def test_a_negligible_mode_stays_dropped_after_a_transform(seed):
    modes = "log_sum_exp(normal_lpdf(z | 6, 0.3), -25 + normal_lpdf(z | 0, 0.3))"
    model = f"target += sum(0.7 * (x - 0.1 * phi) - exp(x - 0.1 * phi)) + {modes};"
    run, draws = sample_child_of_normal("vector[4] x; real z;", model, {"z": ()}, seed=seed)
    assert run.reports["m"]["warped"]
    assert_follows(draws["z"], stats.norm(6, 0.3))


@pytest.mark.parametrize("seed", range(1, 5))
def test_a_sharp_switch_between_modes_is_followed(seed):
    model = "target += log_sum_exp(normal_lpdf(x | -3, 0.1) + 20000 * (abs(phi) - 0.8), normal_lpdf(x | 3, 0.1));"
    _, draws = sample_child_of_normal("vector[3] x;", model, {"x": (3,)}, seed=seed)
    is_clear = np.abs(np.abs(draws["phi"]) - 0.8) > 0.001
    assert np.array_equal(draws["x[1]"][is_clear] < 0, np.abs(draws["phi"][is_clear]) > 0.8)
