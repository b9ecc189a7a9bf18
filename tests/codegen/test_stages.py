"""Tests of the programs generated for stages."""

import numpy as np
import pytest
from scipy import stats
from support.fits import load_case_model
from support.reference import case, estimate_mean_error

from cutstan import CutModel
from cutstan.inference.run import run_plan
from cutstan.settings import Settings

TWO_MODULE_CUT = {"a": ["y1"], "b": ["y2"]}


def sample_two_modules(parameters, model, data, data_declarations="real y1; real y2;"):
    code = f"data {{ {data_declarations} }} parameters {{ {parameters} }} model {{ {model} }}"
    fit = CutModel(stan_code=code, cut=TWO_MODULE_CUT).sample(data, draws=8000, seed=1)
    assert fit.passed
    return fit


def assert_mean(values, expected, reference_draws=np.inf):
    assert abs(values.mean() - expected) < 4.5 * estimate_mean_error(values, reference_draws)


def test_child_infers_free_elements_of_simplex():
    model = "p ~ dirichlet([1, 2, 1, 3]); y1 ~ binomial(10, p[2]); y2 ~ multinomial(p);"
    p = sample_two_modules(
        "simplex[4] p;", model, {"y1": 6, "y2": [8, 0, 1, 2]}, "int y1; array[4] int y2;"
    ).stan_variable("p")
    np.testing.assert_allclose(p.sum(axis=1), 1)
    assert_mean(p[:, 1], 8 / 17)
    assert_mean(p[:, 0], 9 / 17 * 9 / 16)


@pytest.mark.parametrize("kind", ["ordered", "positive_ordered"])
def test_child_infers_free_elements_of_ordered_vector(kind):
    model = "c ~ normal(0, 1); y1 ~ normal(c[2], 0.5); y2 ~ normal(c[1] + c[3], 1);"
    c = sample_two_modules(f"{kind}[3] c;", model, {"y1": 0.8, "y2": 3}).stan_variable("c")
    rng, lower_bound = np.random.default_rng(0), 0 if kind == "positive_ordered" else -np.inf
    grid = np.linspace(max(lower_bound, -4) + 1e-3, 4, 4000)
    weights = (
        stats.norm.pdf(grid) * stats.norm.pdf(0.8, grid, 0.5) * (stats.norm.cdf(grid) - stats.norm.cdf(lower_bound))
    )
    weights *= stats.norm.sf(grid)
    second_element = rng.choice(grid, (4000, 1), p=weights / weights.sum())
    first_element = stats.norm.ppf(
        rng.uniform(stats.norm.cdf(lower_bound), stats.norm.cdf(second_element), (4000, 300))
    )
    third_element = stats.norm.ppf(rng.uniform(stats.norm.cdf(second_element), 1, (4000, 300)))
    likelihood = stats.norm.pdf(3, first_element + third_element)
    for column, values in enumerate((first_element, second_element + 0 * first_element, third_element)):
        assert_mean(c[:, column], np.average(values, axis=1, weights=likelihood).mean(), 4000)


def test_child_infers_free_elements_of_sum_to_zero_vector():
    model = "z ~ normal(0, 1); y1 ~ normal(z[1], 1); y2 ~ normal(z[2] - z[3], 1);"
    z = sample_two_modules("sum_to_zero_vector[3] z;", model, {"y1": 2, "y2": 3}).stan_variable("z")
    np.testing.assert_allclose(z.sum(axis=1), 0, atol=1e-12)
    assert_mean(z[:, 0], 2 / 2.5)
    assert_mean(z[:, 1] - z[:, 2], 3 / 1.5)


@pytest.mark.parametrize(
    ("matrix_type", "prior", "observed_element", "expected_squares"),
    [
        ("cov_matrix[3]", "wishart(5, identity_matrix(3))", "M[3, 3]", 5 + 30 * np.eye(3)),
        ("corr_matrix[3]", "lkj_corr(2)", "M[1, 3]", 1 / 6 + 5 / 6 * np.eye(3)),
        (
            "cholesky_factor_corr[3]",
            "lkj_corr_cholesky(2)",
            "M[2, 1]",
            [[1, 0, 0], [1 / 6, 5 / 6, 0], [1 / 6, 1 / 6, 4 / 6]],
        ),
        (
            "cholesky_factor_cov[3]",
            "wishart_cholesky(5, identity_matrix(3))",
            "M[1, 1]",
            [[5, 0, 0], [1, 4, 0], [1, 1, 3]],
        ),
    ],
)
def test_free_matrix_elements_follow_conditional_prior_with_uninformative_data(
    matrix_type, prior, observed_element, expected_squares
):
    model = f"M ~ {prior}; y1 ~ normal({observed_element}, 1e3); y2 ~ normal(sum(M), 1e3);"
    fit = sample_two_modules(f"{matrix_type} M;", model, {"y1": 0, "y2": 0})
    assert set(fit.metadata.inferred_in) == {"a", "b"}
    for values, expected in zip(fit.stan_variable("M").reshape(-1, 9).T, np.ravel(expected_squares), strict=True):
        if values.std() > 1e-9:
            assert_mean(values**2, expected)


def test_array_of_simplexes_is_split_between_modules():
    model = "y1 ~ multinomial(p[2]); for (p_k in p) { p_k ~ dirichlet([1, 1]); y2 ~ multinomial(p_k); }"
    fit = sample_two_modules(
        "array[2] simplex[2] p;", model, {"y1": [6, 0], "y2": [1, 7]}, "array[2] int y1; array[2] int y2;"
    )
    assert_mean(fit.stan_variable("p")[:, 1, 0], 7 / 8)
    assert_mean(fit.stan_variable("p")[:, 0, 0], 2 / 10)


def test_upstream_only_computation_is_hoisted_to_transformed_data():
    child_program = load_case_model("pkpd").plan(case("pkpd") / "data.json").plan.stages[1].program
    transformed_data, later_blocks = child_program[child_program.index("transformed data") :].split("\nparameters")
    assert "one_compartment(" in transformed_data and "one_compartment(" not in later_blocks


def test_ode_solve_in_loop_is_hoisted_to_transformed_data():
    code = """functions { vector decay(real t, vector c, real k) { return -k * c; } }
    data { real y1; matrix[3, 2] y2; } parameters { real<lower=0> k; real e; }
    model { y1 ~ normal(k, 1); for (j in 1:3) {
      array[2] vector[1] c = ode_rk45(decay, [1.0 * j]', 0, {1.0, 2.0}, k);
      y2[j] ~ normal(e * to_vector(c[:, 1]), 1); } }"""
    translation = CutModel(stan_code=code, cut=TWO_MODULE_CUT).plan({"y1": 1, "y2": np.ones((3, 2))})
    assert translation.verify()
    assert "ode_rk45" not in translation.plan.stages[1].program.split("\nparameters")[1]


def test_step_receives_only_its_array_slice_of_the_data():
    stages = load_case_model("longitudinal").plan(case("longitudinal") / "data.json").plan.stages
    assert len({stage.program for stage in stages}) == 1
    assert max(sum(np.size(value) for value in stage.data.values()) for stage in stages) < 400


def test_module_name_is_escaped_in_header_comment():
    name = "x #include other.stan } */ \\"
    cut = {name: ["nhpv"], "cancer": ["ncases"]}
    program = load_case_model("hpv", cut).plan(case("hpv") / "data.json").plan.stages[0].program
    assert program.splitlines()[1] == "data {" and "#" not in program


def test_pointwise_log_likelihood_is_normalised_and_held_out_rows_are_not_fitted():
    model, data = load_case_model("hpv"), case("hpv") / "data.json"
    translation = model.plan(data, held_out={"prevalence": [8]})
    assert translation.get_observation_labels("prevalence")[8] == "nhpv[9]"
    plan = translation.build_log_likelihood_plan("prevalence")
    table = run_plan(plan, Settings(seed=1)).table.read()
    phi, log_likelihood = table[:, :13], table[:, -13:]
    np.testing.assert_allclose(
        log_likelihood, stats.binom.logpmf(translation.data["nhpv"], translation.data["Npart"], phi)
    )
    assert_mean(phi[:, 8], 0.5)
