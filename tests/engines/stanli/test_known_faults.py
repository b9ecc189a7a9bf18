"""Programs of the kinds that stanli 0.24 alone computes wrongly. Each must be exact, or be left to CmdStan."""

from contextlib import suppress

import numpy as np
import pytest
from scipy import stats
from support.stages import make_stage

from cutstan.engines import Engines, _native

Y = np.random.default_rng(1).normal(size=40)
FUNCTIONS = """
real half_lpdf(real x) { return cauchy_lupdf(0.5 | 0.5, 0.5) + x; }
real bump_lp(real x) { target += x; return 0; }
int count_up(int n) { int i = 0; while (i < n) i += 1; return i; }
real first_positive(vector v) { for (i in 1:3) if (v[i] > 0) return v[i]; return -1; }
real unset(real x) { real y; return is_nan(y) ? x : 0; }
"""
# The model block, and its exact value at a and v.
DENSITIES = {
    "real high = 0; if (a > 0) high = 1; if (high == 1) target += a; else target += 2 * a;": lambda a, v: min(a, 2 * a),
    "vector[3] x = v; if (a > 0) x[2:3] = x[1:2]; target += x[3];": lambda a, v: v[1] if a > 0 else v[2],
    "for (i in 1:3) { if (v[i] < 0) continue; target += v[i]; break; }": lambda a, v: next(iter(v[v >= 0]), 0),
    "real x = 0; if (bump_lp(a) < a) x = 1; target += x * v[1];": lambda a, v: a + (a > 0) * v[0],
    "int w = 0; while (w < 3) { w += 1; if (w * 0.5 > 0.7) target += a; }": lambda a, v: 2 * a,
    "if (a > 0) for (i in 1:count_up(3)) target += v[i];": lambda a, v: v.sum() * (a > 0),
    "target += log_mix(0.5, half_lpdf(a), v[1]);": lambda a, v: np.logaddexp(a + stats.cauchy.logpdf(0, 0, 0.5), v[0]),
    "target += first_positive(v);": lambda a, v: next(iter(v[v > 0]), -1),
    "int k = 1; for (n in 1:40) if (a <= v[k]) k = k; k = 3; for (i in 1:3) { if (a > 0) break; "
    "k = a > 0.1 || a > 0.1 ? 1 : (k + 1) %/% 2; } for (i in 1:k) target += v[i];": lambda a, v: v[
        : 3 if a > 0 else 1
    ].sum(),
    "target += unset(a);": lambda a, v: a,
    "vector[40] m; for (n in 1:40) m[n] = a; target += m .* y;": lambda a, v: a * Y.sum(),
    "for (n in 1:40) if (size(y) < 0) target += a * y[n]; target += v[1];": lambda a, v: v[0],
    "int low = 1; for (n in low:3) { low = 3; target += v[n]; }": lambda a, v: v.sum(),
    "int k = 0; for (n in 1:40) { if (y[n] > a) k += 1; target += 0.01 * k * a; }": lambda a, v: (
        0.01 * a * np.cumsum(a < Y).sum()
    ),
    "vector[3] m = v; for (n in 1:40) { target += -dot_self(m); if (y[n] > a) m[1] = y[n]; }": lambda a, v: (
        -sum(np.append(v[0], Y[:n][Y[:n] > a])[-1] ** 2 + v[1:] @ v[1:] for n in range(40))
    ),
    "target += gp_exp_quad_cov({v, 2 * v}, 1, {1.0, 2.0, 3.0})[1, 2];": lambda a, v: np.exp(
        -np.sum((v / [1, 2, 3]) ** 2) / 2
    ),
    "target += a * student_t_lccdf(y[1:3] | 3, 0, 1);": lambda a, v: a * stats.t.logsf(Y[:3], 3).sum(),
    "[v', 2 * v'] ~ multi_gp(identity_matrix(3), [1, 1]');": lambda a, v: -2.5 * v @ v,
    "array[0] vector[4] none; target += a * size(dims(none));": lambda a, v: a,
}


@pytest.mark.parametrize("to_sample", [False, True])
@pytest.mark.parametrize("statements", DENSITIES)
def test_the_density_is_exact_or_the_program_is_refused(statements, to_sample):
    program = f"""functions {{ {FUNCTIONS} }} data {{ vector[40] y; }}
    parameters {{ real a; vector[3] v; }} model {{ {statements} }}"""
    try:
        model = Engines("stanli", to_sample=to_sample).target(make_stage(program, {"y": Y})).borrow()
    except _native.UnsupportedProgramError as error:
        assert "stanli" in error.cause
        return
    points = np.random.default_rng(1).uniform(-1, 1, (16, 4))
    differences = [model.log_density(q)[0] - DENSITIES[statements](q[0], q[1:]) for q in points]
    np.testing.assert_allclose(differences, differences[0], atol=1e-9)


def test_a_random_argument_is_drawn_once_or_the_program_is_refused():
    program = """functions { real subtract_self(vector x) { return sum(x) - x[1] - x[2]; } }
    generated quantities { real zero = subtract_self(to_vector(normal_rng([0, 0], 1))); }"""
    with suppress(_native.UnsupportedProgramError):
        model = Engines("stanli").target(make_stage(program, outputs={"zero": 1})).borrow()
        assert model.write([], 1) == pytest.approx([0])
