"""Hierarchies, against quadrature: transforms if they are non-centered, and scale moves for their funnels otherwise."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.integrate import cumulative_trapezoid
from support.plans import assert_follows, make_program, sample_child_of_normal, sample_stages

from cutstan.execution.results import SAMPLER_STATISTICS
from cutstan.inference import _sampler

Y = np.array([1.2, -0.4, 2.1, 0.3, -1.6, 0.9, -0.2, 1.4, -1.1, 0.5])
PARAMETERS, SHAPES = "real<lower=0> tau; vector[10] x;", {"tau": (), "x": (10,)}


def make_hierarchy(is_centered, noise, factor="1"):
    prior, mean = ("normal(0, tau)", "x") if is_centered else ("std_normal()", "tau * x")
    return f"tau ~ std_normal(); x ~ {prior}; {Y.tolist()}' * {factor} ~ normal({mean}, {noise});"


def compute_scale_cdf(tau, noise, factors=1.0):
    """The probability of a smaller tau, given the data times each factor."""
    grid = np.linspace(0, 5, 801)
    variance = grid**2 + noise**2
    density = np.exp(-(grid**2) / 2 - np.outer(np.square(factors) * (Y @ Y), 0.5 / variance)) / variance**5
    cumulative = np.broadcast_to(cumulative_trapezoid(density, initial=0), (len(tau), len(grid)))
    return np.array([np.interp(value, grid, row) / row[-1] for value, row in zip(tau, cumulative, strict=True)])


def test_a_noncentered_parent_is_transformed_and_keeps_its_distribution_and_log_density():
    run, draws = sample_stages(("m", make_program(PARAMETERS, make_hierarchy(False, 0.4)), SHAPES), draws=20_000)
    assert run.reports["m"]["warped"]
    assert run.reports["m"]["gradients"] < 8 * 20_000
    assert_follows(compute_scale_cdf(draws["tau"], 0.4), stats.uniform())
    tau, x = draws["tau"], run.table.read()[:, 1:]
    lp = np.log(tau) - (tau**2 + (x**2 + ((Y - tau[:, None] * x) / 0.4) ** 2).sum(axis=1)) / 2
    assert np.ptp(run.statistics["m"].read([SAMPLER_STATISTICS.index("lp__")])[:, 0] - lp) < 1e-8


def test_a_noncentered_child_is_transformed_and_keeps_its_distribution():
    run, draws = sample_child_of_normal(PARAMETERS, make_hierarchy(False, 0.4, "exp(phi / 20)"), SHAPES, draws=10_000)
    assert run.reports["m"]["warped"]
    assert not run.failures
    assert_follows(compute_scale_cdf(draws["tau"], 0.4, np.exp(draws["phi"] / 20)), stats.uniform())


def test_a_funnel_that_only_some_upstream_draws_have_is_sampled():
    scores = []
    for seed in range(1, 13):
        run, draws = sample_child_of_normal(PARAMETERS, make_hierarchy(True, 0.6, "exp(phi / 4)"), SHAPES, seed=seed)
        assert not run.failures
        scores += list(
            stats.norm.ppf(compute_scale_cdf(draws["tau"], 0.6, np.exp(draws["phi"] / 4)).clip(1e-6, 1 - 1e-6))
        )
    assert abs(np.mean(scores)) * np.sqrt(len(scores)) < 3.5


@pytest.mark.parametrize(
    ("mean", "scale"),
    [("b[1] + b[2] * linspaced_vector(8, -1, 2)", "tau"), ("b[1] + b[2]", "sqrt(tau)")],
    ids=["about a regression", "by its variance"],
)
def test_a_parent_reaches_the_small_scales_of_a_centered_hierarchy(mean, scale):
    model = f"tau ~ std_normal(); b ~ std_normal(); x ~ normal({mean}, {scale});"
    stage = "m", make_program("real<lower=0> tau; vector[2] b; vector[8] x;", model), {"tau": (), "b": (2,)}
    run, draws = sample_stages(stage)
    assert run.reports["m"]["warped"]
    assert not run.failures
    assert_follows(draws["tau"], stats.halfnorm())
    assert_follows(draws["b[2]"], stats.norm())


def test_a_funnel_that_no_transform_removes_is_sampled_by_scale_moves():
    model = "tau ~ std_normal(); mu ~ std_normal(); x ~ normal(exp(mu / 2), tau);"
    run, draws = sample_stages(("m", make_program("real<lower=0> tau; real mu; vector[8] x;", model), {"tau": ()}))
    assert "stretches" in run.reports["m"]["method"]
    assert not run.reports["m"]["warped"]
    assert_follows(draws["tau"], stats.halfnorm())


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.floats(0.5, 3), st.floats(-1, 1), st.floats(-1, 1), st.integers(0, 1000))
def test_a_transform_gives_the_gradient_of_the_density_that_it_implies(shape, scaling, curvature, seed):
    def log_density(points):
        conditioner, target = points
        inner = (target - curvature * np.tanh(conditioner) ** 2) / np.exp(scaling * np.tanh(conditioner))
        return shape * conditioner - np.exp(conditioner) - inner**2 / 2 - scaling * np.tanh(conditioner)

    def differentiate(function, points, step):
        moves = step * np.eye(2)[:, :, None]
        return np.array([(function(points + move) - function(points - move)) / (2 * step) for move in moves])

    random = np.random.default_rng(seed)
    conditioner = np.log(random.gamma(shape, size=500))
    points = np.array(
        [
            conditioner,
            curvature * np.tanh(conditioner) ** 2 + np.exp(scaling * np.tanh(conditioner)) * random.normal(size=500),
        ]
    )
    gradients = differentiate(log_density, points, 1e-6)
    transform, _ = _sampler.fit_transform(np.empty(0), points, gradients, [500])
    assert transform.size

    def compute_jacobians(points):
        return differentiate(
            lambda moved: _sampler.invert_transform(transform, moved, gradients)[0], points, 1e-5
        ).transpose(2, 0, 1)

    expected = differentiate(
        lambda moved: log_density(moved) - np.log(np.linalg.det(compute_jacobians(moved))), points, 1e-3
    )
    actual = np.einsum(
        "kij,jk->ik", compute_jacobians(points), _sampler.invert_transform(transform, points, gradients)[1]
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)
