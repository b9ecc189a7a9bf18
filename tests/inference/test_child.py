"""The conditional sampler: correct on hard conditionals, or else failing its diagnostics."""

import numpy as np
import pytest
from scipy import stats
from support.fits import load_case_model
from support.plans import NORMAL_PARENT, assert_follows, make_program, sample_stages
from support.plans import sample_child_of_normal as child
from support.reference import case, estimate_mean_error, list_case_names

from cutstan.errors import CutstanError
from cutstan.inference.child.inner_chains import sample_cheapest_candidate
from cutstan.inference.child.pilot import refit_initial_points
from cutstan.inference.child.selection import SAMPLERS
from cutstan.inference.config import InitializationStrategy
from cutstan.inference.diagnostics import compute_convergence_table
from cutstan.inference.run import run_plan
from cutstan.settings import Settings


def run_case(name, **settings):
    plan = load_case_model(name).plan(case(name) / "data.json").plan
    return plan, run_plan(plan, Settings.from_json(settings))


@pytest.mark.parametrize("scale", ["2", "exp(phi)"])
def test_a_gaussian_conditional_is_drawn_exactly(scale):
    run, draws = child("real x;", f"x ~ normal(5 * phi, {scale});")
    assert run.reports["m"]["method"] == "exact Gaussian"
    sd = 2 if scale == "2" else np.exp(draws["phi"])
    assert_follows((draws["x"] - 5 * draws["phi"]) / sd, stats.norm())


def test_a_conditional_that_is_gaussian_for_most_upstream_draws_is_not_taken_for_one():
    run, draws = child("real x;", "if (phi < 2.2) x ~ std_normal(); else x ~ logistic(0, 2);", draws=20_000)
    assert run.reports["m"]["method"] != "exact Gaussian"
    assert_follows(draws["x"][draws["phi"] >= 2.2], stats.logistic(0, 2))


@pytest.mark.parametrize("seed", range(1, 13))
def test_a_long_tail_is_filled_though_moves_from_a_gaussian_start_are_accepted(seed):
    """A prevalence that false positives could explain has an exponential tail on the logit scale."""
    assay_program = make_program(
        "real<lower=0, upper=1> f; real<lower=0, upper=1> s;", "f ~ beta(3, 400); s ~ beta(106, 18);"
    )
    survey_program = make_program(
        "real<lower=0, upper=1> x;", "50 ~ binomial(3330, f + (s - f) * x);", "real f; real s;"
    )
    run, draws = sample_stages(
        ("up", assay_program, {"f": (), "s": ()}), ("m", survey_program, {"x": ()}), draws=20_000, seed=seed
    )
    false_rate, positive_rate, threshold = draws["f"], stats.beta(51, 3281), 0.001
    probability = 1 - positive_rate.sf(false_rate + (draws["s"] - false_rate) * threshold) / positive_rate.sf(
        false_rate
    )
    assert not run.reports["m"]["failures"]
    assert abs(np.sum((draws["x"] < threshold) - probability)) < 4 * np.sqrt(np.sum(probability * (1 - probability)))


def test_heterogeneous_conditionals_get_nuts_or_their_own_hessian_and_a_safety_factor(monkeypatch):
    """Averages over upstream draws pass shorter chains, which leave 3% of this case's draws below the 5% quantile."""
    choices = []

    def record_choice(geometry, candidates, *arguments):
        choices.append((geometry, candidates))
        return sample_cheapest_candidate(geometry, candidates, *arguments)

    monkeypatch.setattr("cutstan.inference.child.mcmc.sample_cheapest_candidate", record_choice)
    heterogeneous_count = 0
    for seed in range(1, 7):
        choices.clear()
        _, run = run_case("salmonella", seed=seed)
        geometry, candidates = choices[-1]
        if geometry.modes.max_scale_ratio <= 2.5:
            continue
        heterogeneous_count += 1
        (report,) = (report for report in run.reports.values() if report["kind"] == "child")
        reasons = {entry["sampler"]: entry["reason"] for entry in report["rejected_samplers"]}
        assert "quarter-period HMC" in reasons
        for config in (candidate.config for candidate in candidates):
            if config.initialization == InitializationStrategy.PILOT:
                assert config.kernel.steps == 0 and config.safety_factor > 1
    assert heterogeneous_count > 0


def test_the_report_says_why_each_earlier_sampler_was_rejected():
    run, _ = child("real x;", "x ~ uniform(phi, phi + 1);", draws=500)
    rejected = run.reports["m"]["rejected_samplers"]
    assert [entry["sampler"] for entry in rejected] == [sampler.name for sampler in SAMPLERS[: len(rejected)]]
    assert "not Gaussian" in rejected[0]["reason"] and "Laplace" in rejected[1]["reason"]


def sample_positive_rates(seed):
    """The child of this case has a plateau, a thousand below its mode, where an attack rate's logit saturates."""
    fit = load_case_model("three_sources").sample(data=case("three_sources") / "data.json", seed=seed)
    assert fit.passed
    return fit.stan_variable("p_positive")[:, 2], fit.diagnostics().loc["survey"]


def test_no_chain_is_left_on_a_distant_plateau():
    for seed in range(1, 31):
        assert sample_positive_rates(seed)[0].max() < 0.25  # 13 sds above the mean


def test_an_initial_point_on_a_plateau_restarts_even_if_the_bias_estimate_had_it(monkeypatch):
    def refit_with_outlier(*arguments):
        config = refit_initial_points(*arguments)
        residuals = config.pilot_residuals.copy()
        residuals[2, 0] = 12
        return config._replace(pilot_residuals=residuals)

    for module in ("pilot", "inner_chains"):
        monkeypatch.setattr(f"cutstan.inference.child.{module}.refit_initial_points", refit_with_outlier)
    monkeypatch.setattr("cutstan.inference.child.geometry._fit_laplace_config", lambda *_: None)
    monkeypatch.setattr("cutstan.inference.child.geometry.fit_transform", lambda *_: None)
    rates, report = sample_positive_rates(seed=1)
    assert rates.max() < 0.25
    assert "pilot starts" in report["method"] and report["retried_draws"] > 5


@pytest.mark.parametrize("seed", range(1, 5))
def test_a_bias_estimate_whose_chain_overflows_leads_to_another_sampler(seed):
    run, draws = child("real<lower=0> x;", "x ~ normal(4.5 + 2 * phi, 1);", draws=20_000, seed=seed)
    mean = 4.5 + 2 * draws["phi"]
    assert not run.reports["m"]["failures"]
    assert_follows(stats.truncnorm(-mean, np.inf, mean).cdf(draws["x"]), stats.uniform())


@pytest.mark.parametrize(
    ("parameters", "model", "residual", "distribution"),
    [
        ("real x;", "x ~ cauchy(phi, 1);", lambda x, phi: x - phi, stats.cauchy()),
        ("real x;", "x ~ student_t(5, 100 * phi, exp(phi));", lambda x, phi: (x - 100 * phi) / np.exp(phi), stats.t(5)),
        ("real x;", "x ~ double_exponential(phi, 1);", lambda x, phi: x - phi, stats.laplace()),
        ("real x;", "x ~ uniform(phi, phi + 1);", lambda x, phi: x - phi, stats.uniform()),
        ("real<lower=0> x;", "x ~ gamma(0.3, exp(3 * phi));", lambda x, phi: x * np.exp(3 * phi), stats.gamma(0.3)),
    ],
    ids=["heavy tails", "moving scale", "no curvature", "moving support", "skewed"],
)
def test_hard_conditionals_have_their_exact_distributions(parameters, model, residual, distribution):
    run, draws = child(parameters, model, draws=8000)
    assert not run.failures
    assert run.reports["m"]["bias_bound"] < 1
    assert_follows(residual(draws["x"], draws["phi"]), distribution)


def test_a_centered_hierarchy_reaches_its_small_scales():
    model = "tau ~ std_normal(); x ~ normal(phi, tau);"
    run, draws = child("real<lower=0> tau; vector[4] x;", model, {"tau": ()}, draws=6000)
    assert not run.failures
    assert_follows(draws["tau"], stats.halfnorm())


def test_each_upstream_draw_has_its_own_mode_weights():
    model = "target += log_mix(inv_logit(2 * phi), normal_lpdf(x | 12, 0.3), normal_lpdf(x | phi, 1));"
    run, draws = child("real x;", model)
    assert "mode jumps" in run.reports["m"]["method"]
    assert not run.failures
    residuals = (draws["x"] > 8) - 1 / (1 + np.exp(-2 * draws["phi"]))
    for values in (residuals, residuals * draws["phi"]):
        assert abs(values.mean()) < 4.5 * estimate_mean_error(values, np.inf)


@pytest.mark.parametrize(
    ("options", "cost_key"), [({"metric": "diag", "max_treedepth": 1}, "inner_length"), ({}, "proposals")]
)
def test_more_draws_demand_more_work_for_each(options, cost_key):
    """The chains are restricted so that even the small run's bias estimate measures how slowly they mix."""
    model = "real x; real y;", "x ~ student_t(20, phi, 1); y ~ normal(x, 0.5);"
    small_run_cost, large_run_cost = (
        child(*model, draws=draws, defaults=options)[0].reports["m"][cost_key] for draws in (100, 20_000)
    )
    assert small_run_cost < large_run_cost


@pytest.mark.parametrize("name", ["hard_banana", "hard_mode_at_boundary", "funnel_child"])
def test_an_inner_length_forced_too_short_fails_by_name(name):
    plan, run = run_case(name, seed=1, defaults={"inner_length": 1})
    (failure,) = run.failures
    assert failure.module == plan.stages[1].module
    assert failure.variable in plan.get_labels()
    assert "inner_length" in failure.advice


@pytest.mark.parametrize("name", ["hpv", "biased_normal", "three_sources", *list_case_names("hard_[bhms]*")])
def test_well_specified_runs_pass_their_diagnostics(name):
    plan = load_case_model(name).plan(case(name) / "data.json").plan
    assert not [failure for seed in range(6) for failure in run_plan(plan, Settings(draws=1000, seed=seed)).failures]


@pytest.mark.parametrize("child_draws", [1, 5])
def test_two_mcse_cover_the_truth_about_95_times_in_100(child_draws):
    covered = []
    for seed in range(100):
        run, draws = child("real x;", "x ~ gumbel(phi, 1);", draws=1000, seed=seed, child_draws=child_draws)
        mcse = compute_convergence_table(draws["x"][:, None], run.settings)["mcse_mean"][0]
        covered.append(abs(draws["x"].mean() - np.euler_gamma) < 2 * mcse)
    assert sum(covered) >= 88  # a true 95% falls short once in 700 times


def test_an_improper_conditional_raises():
    with pytest.raises(CutstanError, match="Module m has an improper posterior: x"):
        child("real x;", "1 ~ bernoulli_logit(x + phi);")


def test_an_upstream_draw_with_no_valid_point_is_named_and_never_dropped():
    phi = sample_stages(NORMAL_PARENT)[1]["phi"]
    model = f'if (phi > {np.sort(phi)[-2:].mean()}) reject("too far"); x ~ gumbel(phi, 1);'
    with pytest.raises(CutstanError, match=rf"(?s)Module m .* for draw {phi.argmax() + 1}\..*too far"):
        child("real x;", model)


def test_a_draw_unlike_the_pilot_is_retried_from_other_starts():
    run, draws = child("real x;", "x ~ uniform(phi > 2.8 ? 50 : 0, phi > 2.8 ? 60 : 1);")
    is_far = draws["phi"] > 2.8
    assert is_far.any()
    assert run.reports["m"]["retried_draws"] >= is_far.sum()
    assert (draws["x"][is_far] > 50).all()
    assert_follows(draws["x"][~is_far], stats.uniform())


def test_inits_for_some_parameters_leave_the_others_free_under_a_transform():
    model = 'target += sum(0.7 * x - exp(x)); w ~ std_normal(); if (phi > 2 && abs(z - 5) > 1) reject("out");'
    model += "z ~ normal(5 * (phi > 2), 0.2);"
    _, draws = child("vector[4] x; real w; real z;", model, {"z": ()}, draws=1000, defaults={"inits": {"w": 0.1}})
    assert_follows(draws["z"] - 5 * (draws["phi"] > 2), stats.norm(0, 0.2))
