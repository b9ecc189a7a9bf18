"""Built-in functions and distributions that the analysis handles as special cases."""

import numpy as np
import pytest
from scipy import stats
from support.reference import Z_LIMIT, estimate_ess

from cutstan import CutModel
from cutstan.analysis.passes.simplify import simplify_program
from cutstan.engines import Engines
from cutstan.plan import Stage
from cutstan.syntax.parser import parse
from cutstan.syntax.printer import format_stan


def evaluate_log_density(code, point):
    model = Engines().target(Stage("model", "model", "sample", code, {}, (), (), {})).borrow()
    return model.log_density(point)[0]


@pytest.mark.parametrize(
    ("declared", "raw", "call", "free_count"),
    [
        ("real<lower=2>", "real", "lower_bound_jacobian(raw, 2)", 1),
        ("vector<upper=[1, 2]'>[2]", "vector[2]", "upper_bound_jacobian(raw, [1, 2]')", 2),
        pytest.param(
            "matrix<lower=1, upper=4>[2, 3]",
            "matrix[2, 3]",
            "lower_upper_bound_jacobian(raw, 1, 4)",
            6,
            marks=pytest.mark.cmdstan,
        ),
        pytest.param(
            "real<lower=1>",
            "real",
            "lower_upper_bound_jacobian(raw, 1, positive_infinity())",
            1,
            marks=pytest.mark.cmdstan,
        ),
        pytest.param(
            "array[2] real<offset=1, multiplier=3>",
            "array[2] real",
            "offset_multiplier_jacobian(raw, 1, 3)",
            2,
            marks=pytest.mark.cmdstan,
        ),
        ("array[2] ordered[3]", "array[2] vector[3]", "ordered_jacobian(raw)", 6),
        ("positive_ordered[3]", "vector[3]", "positive_ordered_jacobian(raw)", 3),
        ("simplex[4]", "vector[3]", "simplex_jacobian(raw)", 3),
        ("sum_to_zero_vector[3]", "vector[2]", "sum_to_zero_jacobian(raw)", 2),
        ("unit_vector[3]", "vector[3]", "unit_vector_jacobian(raw)", 3),
        ("cholesky_factor_corr[4]", "vector[6]", "cholesky_factor_corr_jacobian(raw, 4)", 6),
        ("corr_matrix[4]", "vector[6]", "corr_matrix_jacobian(raw, 4)", 6),
        ("cholesky_factor_cov[4, 3]", "vector[9]", "cholesky_factor_cov_jacobian(raw, 4, 3)", 9),
        ("cov_matrix[3]", "vector[6]", "cov_matrix_jacobian(raw, 3)", 6),
    ],
)
def test_a_builtin_jacobian_equals_that_of_the_constrained_type(declared, raw, call, free_count):
    point = np.random.default_rng(0).normal(size=free_count)
    lowered = simplify_program(
        parse(f"parameters {{ {raw} raw; }} transformed parameters {{ {declared} x = {call}; }}")
    )
    expected = evaluate_log_density(f"parameters {{ {declared} x; }}", point)
    assert evaluate_log_density(format_stan(lowered), point) == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize(("axis", "raw"), [("column", "matrix[2, 1]"), ("row", "matrix[1, 2]")])
def test_the_jacobian_of_a_stochastic_matrix_is_that_of_its_simplex(axis, raw):
    point = np.array([0.3, -1.2])
    code = f"parameters {{ {raw} raw; }} transformed parameters {{ real x = sum(stochastic_{axis}_jacobian(raw)); }}"
    expected = evaluate_log_density("parameters { simplex[3] x; }", point)
    assert evaluate_log_density(format_stan(simplify_program(parse(code))), point) == pytest.approx(expected, abs=1e-10)


def assert_mean(draws, expected):
    assert abs(draws.mean() - expected) < Z_LIMIT * draws.std() / np.sqrt(estimate_ess(draws))


def test_builtin_jacobians_are_assigned_to_the_module_of_each_element():
    code = """data { array[2] int y; real L; } parameters { vector[2] raw; }
        transformed parameters { vector[2] rate = lower_bound_jacobian(raw, L); }
        model { rate ~ gamma(2, 1); y[1] ~ poisson(rate[1]); y[2] ~ poisson(rate[1] * rate[2]); }"""
    model = CutModel(stan_code=code, cut={"first": ["y[1]"], "second": ["y[2]"]})
    rate = model.sample({"y": [3, 1], "L": 0}, draws=4000, seed=1, show_progress=False).stan_variable("rate")
    assert_mean(rate[:, 0], 5 / 2)
    assert_mean(rate[:, 1], stats.gamma(5, scale=1 / 2).expect(lambda first: 3 / (1 + first)))


def test_each_vector_of_an_array_is_a_column_of_to_matrix():
    code = """data { real y; real z; } parameters { real a; real b; }
        model { matrix[2, 2] m = to_matrix({[0, a]', [b, 0]'}); a ~ std_normal(); b ~ std_normal();
          y ~ normal(m[2, 1], 1); z ~ normal(m[1, 2] + a, 1); }"""
    translation = CutModel(stan_code=code, cut={"first": ["y"], "second": ["z"]}).plan({"y": 0, "z": 0})
    assert translation.factorisation.reporting_factors == {"a": "first", "b": "second"}


@pytest.mark.cmdstan
def test_multi_gp_takes_a_non_square_variate():
    code = """data { matrix[2, 3] y; } parameters { real<lower=0> w; }
        model { w ~ gamma(2, 1); y ~ multi_gp(identity_matrix(3), [w, w]'); }"""
    y = np.arange(6.0).reshape(2, 3) / 4
    model = CutModel(stan_code=code, cut={"only": ["y"]})
    fit = model.sample({"y": y}, draws=4000, seed=1, engine="cmdstan", show_progress=False)
    assert_mean(fit.stan_variable("w"), (2 + 3) / (1 + (y**2).sum() / 2))


@pytest.mark.parametrize("variate", ["y[1]", "y"])
def test_a_truncated_poisson_binomial_has_a_row_per_variate(variate):
    code = f"""data {{ array[2] int y; }} parameters {{ vector<lower=0, upper=1>[3] p; }}
        model {{ {variate} ~ poisson_binomial(p) T[1, 2]; }}"""
    translation = CutModel(stan_code=code, cut={"only": ["y"]}).plan({"y": [1, 2]})
    scoring_program = translation.build_log_likelihood_plan("only").stages[-1].program
    assert len(translation.get_observation_labels("only")) == (2 if variate == "y" else 1)
    assert "p[" not in scoring_program
