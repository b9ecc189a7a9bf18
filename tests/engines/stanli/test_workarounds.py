"""Constructs that stanli alone gets wrong, against their exact values."""

import numpy as np
import pytest
from scipy.stats import norm, poisson
from support.stages import make_stage

from cutstan.engines import Engines, _native

FUNCTIONS = """
void first_two_lp(vector v, real m) { for (i in 1:3) { if (i > 2) return; target += m * v[i]; } }
void unless_positive_lp(real m) { if (m > 0) return; target += m; }
void with_prior_lp(real x, real m) { target += std_normal_lpdf(m); target += x; }
real partial_sum(vector v) {
  real total = 0; int i = 0;
  while (i < 3) { i += 1; if (i == 3) return 2 * total; total += v[i]; }
  return total;
}
vector first_negative(vector v) { int i = 1; while (i < 3) { if (v[i] < 0) return i * v; i += 1; } return v; }
"""
K = np.array([1, 3, 2])


def compute_truncated_density(y, mean, low=-np.inf, high=np.inf):
    return np.sum(norm.logpdf(y, mean) - np.log(norm.cdf(high, mean) - norm.cdf(low, mean)))


EXACT = {
    "first_two_lp(v, a);": lambda a, v: a * v[:2].sum(),
    "unless_positive_lp(a);": lambda a, v: min(a, 0),
    "target += partial_sum(v);": lambda a, v: 2 * v[:2].sum(),
    "for (x in v) target += a * x;": lambda a, v: a * v.sum(),
    "real t = 0; for (x in [v', a * v']) t = 2 * t + x; target += t;": lambda a, v: np.polyval([*v, *(a * v)], 2),
    "for (x in k) target += a * x;": lambda a, v: a * K.sum(),
    "for (row in {v, 2 * v}) for (x in row) target += x;": lambda a, v: 3 * v.sum(),
    "v ~ normal(a, 1) T[-1, ];": lambda a, v: compute_truncated_density(v, a, low=-1),
    "v ~ normal(a, 1) T[ , 1];": lambda a, v: compute_truncated_density(v, a, high=1),
    "v ~ normal(a * v, 1) T[-1, 1];": lambda a, v: compute_truncated_density(v, a * v, -1, 1),
    "a ~ normal(v, 1) T[-1, ];": lambda a, v: compute_truncated_density(a, v, low=-1),
    "v ~ normal(a, 1) T[2, ];": lambda a, v: -np.inf,
    "k ~ poisson(exp(a)) T[1, ];": lambda a, v: np.sum(poisson.logpmf(K, np.exp(a)) - poisson.logsf(0, np.exp(a))),
    "vector[3] u = v; u[1] = a; vector[3] w = u; w[3] = 1; u[1] = 7; target += w + u;": lambda a, v: (
        a + 2 * v[1] + v[2]
    ),
    "array[2, 3] int j; for (i in 1:2) j[i] = k; for (i in 1:j[2, 3]) target += v[i];": lambda a, v: v[:2].sum(),
    "target += sum(diag_pre_multiply(v, [[1, 2], [3, 4], [5, a]]));": lambda a, v: v @ [3, 7, 5 + a],
    "{ real t = a; target += t; } { real t; t = v[1]; target += t; }": lambda a, v: a + v[0],
    "for (i in 1:4) a ~ normal(0, 1);": lambda a, v: 4 * norm.logpdf(a),
    "for (i in 1:3) for (j in 1:2) v[i] ~ normal(a, 1);": lambda a, v: 2 * norm.logpdf(v, a).sum(),
    "for (i in 1:3) with_prior_lp(v[i], a);": lambda a, v: 3 * norm.logpdf(a) + v.sum(),
}


def make_model(statements):
    program = f"""functions {{ {FUNCTIONS} }} data {{ array[3] int k; }}
    parameters {{ real a; vector[3] v; }} model {{ {statements} }}"""
    return Engines("stanli", to_sample=True).target(make_stage(program, {"k": K})).borrow()


@pytest.mark.parametrize("condition", ["", "if (a > -5)"])
@pytest.mark.parametrize("statements", EXACT)
def test_the_density_is_exact_up_to_a_constant(statements, condition):
    try:
        model = make_model(f"{condition} {{ {statements} }}")
    except _native.UnsupportedProgramError:
        assert condition  # fewer forms are verified under varying control
        return
    points = np.random.default_rng(1).uniform(-1, 1, (12, 4))
    actual = np.array([model.log_density(q)[0] for q in points])
    exact = np.array([EXACT[statements](q[0], q[1:]) for q in points])
    np.testing.assert_allclose(actual, exact + (actual[0] - exact[0] if np.isfinite(exact[0]) else 0), atol=1e-9)


@pytest.mark.parametrize(
    "statements",
    [
        "array[3] int j = k; if (a > 0) j[1] = 3; target += v[j];",
        "array[3] int j = k; real b = 2 * a; for (i in 1:3) { if (b > 0) break; j[i] = 3; } target += v[j];",
        "target += first_negative(v);",
        "vector[3] w = v; for (x in w) { w[3] = a; target += x; }",
    ],
)
def test_what_cannot_be_rewritten_is_refused(statements):
    with pytest.raises(_native.UnsupportedProgramError):
        make_model(statements)


def test_integers_assigned_under_a_condition_on_data_are_not_refused():
    model = make_model("array[3] int j = k; if (k[1] > 0) j[1] = 3; target += v[j];")
    assert list(model.log_density(np.zeros(4))[1]) == [0, 0, 1, 2]
