"""stanli's optimized and fast modes, against its reference mode."""

import numpy as np
import pytest
from support.stages import bind_model, make_stage, measure_difference

from cutstan import CutModel
from cutstan.engines import Engines, _native
from cutstan.engines.marshalling import make_native_arrays
from cutstan.engines.stanc import try_compile
from cutstan.engines.stanli import backend
from cutstan.syntax.printer import format_stan_program

ROWS = 400
HEAD = """data { int N; vector[N] x; array[N] int g; vector[N] y; vector[N] share; array[N] int k; array[N] int b;
  real phi; }
parameters { real a; real s; vector[3] u; }
"""
# The parameters have no bounds, so that many points lie outside a distribution's domain.
LIKELIHOODS = [
    "y ~ normal(a + phi * x + u[g], s);",
    "y ~ lognormal(a + phi * u[g], s);",
    "for (n in 1:N) y[n] ~ normal(phi + a * x[n], s);",
    "target += normal_lpdf(y | a + phi * x, s);",
    "y ~ exponential(phi + u[g]);",
    "y ~ gamma(s, phi + u[g]);",
    "y ~ inv_gamma(s, phi + u[g]);",
    "share ~ beta(s, phi + u[g]);",
    "k ~ poisson(phi + u[g]);",
    "k ~ poisson_log(a + phi * u[g]);",
    "b ~ bernoulli(phi + u[g] / 2);",
    "b ~ bernoulli_logit(a + phi * u[g]);",
    "k ~ binomial(30, phi + u[g] / 2);",
    "k ~ binomial_logit(30, a + phi * u[g]);",
    "y ~ student_t(4, a + phi * u[g], s);",
    "for (n in 1:N) if (a > 0) b[n] ~ bernoulli_logit(u[g[n]]); else b[n] ~ bernoulli_logit(phi);",
]


def make_data(rng, rows=ROWS):
    return {
        "N": rows,
        "x": rng.normal(size=rows),
        "g": rng.integers(1, 4, rows),
        "y": rng.lognormal(size=rows),
        "share": rng.uniform(size=rows),
        "k": rng.poisson(3, rows),
        "b": rng.integers(0, 2, rows),
    }


def make_fast_and_reference_targets(likelihood, data):
    stage = make_stage(f"{HEAD} model {{ {likelihood} }}", data, {"phi": 0.0}, {"a": 1, "u": 3})
    return [Engines("stanli", to_sample=to_sample).target(stage) for to_sample in (True, False)]


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_a_reduced_density_has_the_reference_values_and_rejects_the_same_points(likelihood):
    rng = np.random.default_rng(1)
    assert (
        measure_difference(*make_fast_and_reference_targets(likelihood, make_data(rng)), [[0.4], [0.7]], rng, points=60)
        < 1e-9
    )


def test_data_outside_the_support_are_still_rejected():
    data = make_data(np.random.default_rng(1))
    data["y"][7] = -1
    for target in make_fast_and_reference_targets("y ~ gamma(s, phi + u[g]);", data):
        assert bind_model(target, [1.0]).log_density(np.ones(5))[0] == -np.inf


@pytest.mark.parametrize("seed", range(8))
def test_a_long_regression_with_collinear_columns_keeps_its_digits(seed):
    """stanli's fast mode is wrong by thousands for about half of such data."""
    rng = np.random.default_rng(seed)
    targets = make_fast_and_reference_targets("y ~ normal(a + phi * x + u[g], s);", make_data(rng, rows=20_000))
    assert measure_difference(*targets, [[0.4]], rng, points=12) < 1e-8


@pytest.mark.parametrize(
    ("loop", "expected_gradient"),
    [
        ("for (n in 1:40) { real term = normal_lpdf(y[n] | u[1], 1); target += term; target += term; }", [80, 0, 0]),
        ("for (n in 1:40) u ~ normal(y[n], 1);", [40, 40, 40]),
    ],
)
def test_loops_that_stanli_optimizes_wrongly_keep_their_exact_gradient(loop, expected_gradient):
    program = f"data {{ vector[40] y; }} parameters {{ vector[3] u; }} model {{ {loop} }}"
    y = np.random.default_rng(1).normal(size=40)
    model = Engines("stanli", to_sample=True).target(make_stage(program, {"y": y})).borrow()
    assert model.log_density(np.zeros(3))[1] == pytest.approx(np.multiply(expected_gradient, y.mean()))


def make_miscompiled_source(correct, miscompiled, members=b""):
    """A source whose models run `miscompiled`, while the check has chosen its mode and reference with `correct`."""
    check = _native.OptimizerCheck(True, 0, True, False)
    first, second = (_native.StanliSource("", mir, members, True, True, check, None) for mir in (correct, miscompiled))
    _native.make_stanli_target(first, _native.IoMapping("", [], []), 0)
    return second


@pytest.mark.parametrize(
    ("model_block", "quantity", "is_confirmed"),
    [
        ("target += -a^2;", "normal_rng(a, 1)", True),
        ("target += -1.01 * a^2;", "normal_rng(a, 1)", False),
        ("target += -a^2 + 0.1 * (a - 2);", "normal_rng(a, 1)", False),
        ('target += -a^2; if (a > 1) reject("reject: ");', "normal_rng(a, 1)", False),
        ("target += -a^2;", "normal_rng(a, 1.01)", False),
    ],
)
def test_confirmation_compares_value_gradient_support_and_outputs(model_block, quantity, is_confirmed):
    template = "parameters {{ real a; }} model {{ {} }} generated quantities {{ real z = {}; }}"
    programs = template.format("target += -a^2;", "normal_rng(a, 1)"), template.format(model_block, quantity)
    source = make_miscompiled_source(*map(try_compile, programs))
    model = _native.make_stanli_target(source, _native.IoMapping("", [], []), 0).borrow()
    model.log_density([2.0])
    model.write([2.0], 1)
    assert model.confirm() == is_confirmed


@pytest.mark.parametrize("statement", ["normal(a, 1)", "normal(a + b, 1)", "a + 2 * b"])
def test_a_stage_whose_optimized_model_is_wrong_runs_again_in_the_reference_mode(statement, monkeypatch):
    program = """data { real y; real z; } parameters { real a; real b; }
    model { y ~ normal(a, 1); z ~ normal(a + b, 1); } generated quantities { real c = a + 2 * b; }"""
    make_source, miscompiled_stages = backend._make_source, []

    def make_wrong_source(stage, variant, optimizes, *arguments, **keywords):
        text = format_stan_program(variant.program)[0]
        if not optimizes or statement not in text:
            return make_source(stage, variant, optimizes, *arguments, **keywords)
        miscompiled_stages.append(stage.name)
        members = b"".join(array.to_json_member() for array in make_native_arrays(variant.data, stage.data))
        wrong_text = text.replace(statement, statement.replace("(a", "(5 + a").replace("2 *", "3 *"))
        return make_miscompiled_source(variant.mir, try_compile(wrong_text), members)

    monkeypatch.setattr(backend, "_make_source", make_wrong_source)
    fit = CutModel(stan_code=program, cut={"up": ["y"], "down": ["z"]}).sample({"y": 1, "z": 3}, seed=1)
    draws = fit.draws_pd()
    assert miscompiled_stages
    assert draws[["a", "b"]].mean().to_numpy() == pytest.approx([1, 2], abs=0.15)
    assert draws["c"].to_numpy() == pytest.approx(draws["a"] + 2 * draws["b"])
