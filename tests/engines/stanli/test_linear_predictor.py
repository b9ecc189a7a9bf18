"""Regressions on an upstream prediction, written as one linear predictor, against the programs as they were."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.stages import make_stage, measure_difference

from cutstan.engines.rewrites import parse_cached
from cutstan.engines.stanli import backend
from cutstan.engines.stanli.linear_predictor import expand_linear_predictors
from cutstan.syntax.printer import format_stan_program

ROWS = 200
_rng = np.random.default_rng(1)
DATA = {"N": ROWS, "k": 3, "X": _rng.normal(size=(ROWS, 2)), "W": _rng.normal(size=(ROWS, 2))}
DATA |= {"x": _rng.normal(size=ROWS), "y": _rng.lognormal(size=ROWS), "g": _rng.integers(1, 3, ROWS)}
DRAWS = [[0.3, -1.2], [2.0, 0.5]]


def format_program(model, derived="vector[N] h = X * phi;", functions=""):
    return f"""functions {{ {functions} }}
    data {{ int N; int k; matrix[N, 2] X; matrix[N, 2] W; vector[N] x; vector[N] y; array[N] int g; vector[2] phi; }}
    transformed data {{ {derived} }}
    parameters {{ real a; vector[2] b; real<lower=0> s; }}
    model {{ {model} }}"""


def make_child_stage(text):
    return make_stage(text, DATA, {"phi": np.zeros(2)}, {"a": 1, "b": 2})


def generate_linear_expressions(vectors, scalars):
    def combine(inner):
        forms = ["-({0})", "({0}) + ({1})", "({0}) - ({1})", "{2} * ({0})", "({0}) * {2}", "({0}) / {2}"]
        forms += ["{2} - ({0})", "({0}) + {2}", "x .* ({0})", "({0}) .* ({2} * x)"]
        return st.builds(str.format, st.sampled_from(forms), inner, inner, st.sampled_from(scalars))

    return st.recursive(st.sampled_from(vectors), combine, max_leaves=4)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    prediction=generate_linear_expressions(["X * phi", "phi[1] * x", "X * exp(phi)", "phi[g]"], ["2", "k", "phi[2]"]),
    mean=generate_linear_expressions(["h", "mu", "x", "W * b", "b[g]"], ["2", "k", "a", "b[1]", "exp(a)"]),
    statement=st.sampled_from(["y ~ normal({}, s);", "y ~ lognormal({}, 2);", "target += normal_lupdf(y | {}, s);"]),
)
def test_an_expanded_program_has_the_same_density(prediction, mean, statement):
    model = f"vector[N] mu = a + b[2] * h; {statement.format(f'mu + {mean}')}"
    text = format_program(model, f"vector[N] h = {prediction};")
    expanded = expand_linear_predictors(parse_cached(text), {"phi"})
    assert not expanded.transformed_data
    targets = [
        backend.make_lifted_target(make_child_stage(program)) for program in (text, format_stan_program(expanded)[0])
    ]
    assert measure_difference(*targets, DRAWS, np.random.default_rng(1)) < 1e-8


@pytest.mark.parametrize("derived", ["vector[N] h = X * phi;", "vector[N] h = phi[1] + phi[2] * x;"])
def test_a_regression_on_a_prediction_takes_only_the_upstream_values_for_each_draw(derived):
    stage = make_child_stage(format_program("y ~ normal(a + b[1] * h + b[2] * x .* h, s);", derived))
    expanded, reference = backend.make_expanded_target(stage), backend.make_lifted_target(stage)
    assert (expanded.fixed_size, reference.fixed_size) == (2, ROWS)
    assert measure_difference(expanded, reference, DRAWS, np.random.default_rng(1)) < 1e-9


@pytest.mark.parametrize(
    "parts",
    [
        ("y ~ normal(a * h .* h, s);",),
        ("y ~ normal(a * h, s * y);",),
        ("y ~ normal(a * h, s) T[0, ];",),
        ("y ~ student_t(4, a * h, s);",),
        ("y ~ normal(a * (h - mean(h)), s);",),
        ("y ~ normal(a * h, s); a ~ normal(h[1], 1);",),
        ("vector[N] mu = a * h; mu[1] = 0; y ~ normal(mu, s);",),
        ("real c = a; vector[N] mu = c * h; c = 0; y ~ normal(mu, s);",),
        ("y ~ normal(a * h, s);", "vector[N] h = inv_logit(X * phi);"),
        ("y ~ normal(a * h, s);", "vector<lower=0>[N] h = X * phi;"),
        ("y ~ normal(a * h, s);", "vector[N] z = x; vector[N] h = phi[1] * z; z[1] = 0;"),
        ("y ~ normal(a * h, s);", "vector[N] h = X * (X' * exp(W * phi));"),
        (
            "y ~ normal(a * h, s);",
            "vector[N] h = X * ode_rk45(f, phi, 0, {1.0})[1];",
            "vector f(real t, vector v) { return -v; }",
        ),
        ("y ~ normal(f_lp(a) * (h + x), s);", "vector[N] h = X * phi;", "real f_lp(real v) { target += v; return v; }"),
    ],
    ids=lambda parts: " ".join(parts[:2]),
)
def test_a_prediction_that_is_needed_row_by_row_stays(parts):
    assert expand_linear_predictors(parse_cached(format_program(*parts)), {"phi"}) is None
