"""Densities that are NaN, infinite, flat, empty or overflowing end in a CutstanError or a failed diagnostic.

.ci/sanitize runs these tests under AddressSanitizer and UndefinedBehaviorSanitizer.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support.plans import NORMAL_PARENT, make_program, sample_stages

from cutstan import CutModel
from cutstan.errors import CutstanError
from cutstan.inference import _sampler
from cutstan.inference.diagnostics import compute_convergence_table
from cutstan.settings import Settings

# The constraint on x, and the model block. None of these is a proper density.
IMPROPER_DENSITIES = {
    "flat": ("", ""),
    "flat_positive": ("<lower=0>", ""),
    "flat_negative": ("<upper=0>", ""),
    "nan": ("", "target += sum(x) * not_a_number();"),
    "positive_infinity": ("", "target += sum(x) + positive_infinity();"),
    "negative_infinity": ("", "target += sum(x) + negative_infinity();"),
    "nan_gradient": ("", "target += sqrt(sum(x) - sum(x));"),
    "linear": ("", "target += sum(x);"),
    "convex": ("", "target += dot_self(x);"),
    "overflowing_density": ("", "target += sum(exp(exp(x)));"),
    "overflowing_gradient": ("", "target += 1e300 * sum(x);"),
    "pole": ("<lower=0>", "target += -2 * sum(log(x)) - sum(x);"),
}
# Few transitions, so that a chain that never makes a U-turn is cheap.
OPTIONS = {"iter_warmup": 100, "max_treedepth": 4, "thin": 1}
EXTREME_VALUES = st.sampled_from([0.0, 1.0, 5e-324, 1e-200, 1e200, 1e308, 1.7e308, -1e308, -1.7e308])


def sample_module(role, parameters, model, size, **settings):
    if role == "parent":
        return sample_stages(("m", make_program(parameters, model), {"x": (size,)}), draws=100, **settings)
    return sample_stages(
        NORMAL_PARENT, ("m", make_program(parameters, model, "real phi;"), {"x": (size,)}), draws=100, **settings
    )


@pytest.mark.parametrize(("role", "size"), [("parent", 1), ("parent", 70), ("child", 3)])
@pytest.mark.parametrize("name", IMPROPER_DENSITIES)
def test_an_improper_density_never_passes(name, role, size):
    constraint, model = IMPROPER_DENSITIES[name]
    try:
        run, _ = sample_module(role, f"vector{constraint}[{size}] x;", model, size, defaults=OPTIONS)
        message = " ".join(map(str, run.failures))
    except CutstanError as error:
        message = str(error)
    assert "Module m" in message


@pytest.mark.parametrize("role", ["parent", "child"])
def test_a_zero_dimensional_module_has_no_columns(role):
    run, draws = sample_module(role, "vector[0] x;", "x ~ std_normal();", 0)
    assert not run.failures
    assert set(draws) <= {"phi"}


@pytest.mark.parametrize("constraint", ["", "<lower=0>", "<upper=0>", "<lower=phi>"])
def test_prior_only_with_an_improper_prior_names_the_parameter(constraint, tmp_path):
    code = f"""
    data {{ real y; real z; }}
    parameters {{ real phi; real theta; real{constraint} noise; }}
    model {{ phi ~ std_normal(); theta ~ std_normal(); y ~ normal(phi, 1); z ~ normal(theta + phi, abs(noise)); }}
    """
    cut = tmp_path / "cut.toml"
    cut.write_text('prior_only = ["noise"]\nmodule = [{name = "a", observes = ["y"]}, {name = "b", observes = ["z"]}]')
    with pytest.raises(CutstanError, match="improper posterior: noise"):
        CutModel(stan_code=code, cut=cut).sample({"y": 0.3, "z": 1.2}, draws=200, seed=1)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(arrays(float, 16, elements=EXTREME_VALUES, fill=st.nothing()), st.booleans())
def test_bulk_ess_depends_on_ranks_alone_where_sums_overflow(values, is_positive):
    values = np.maximum(values, 1e308) if is_positive else values
    ranks = np.unique(values, return_inverse=True)[1]
    actual, expected = (
        compute_convergence_table(x[:, None], Settings(draws=16, chains=2))["ess_bulk"] for x in (values, ranks)
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("kind", ["auto", "diag", "dense", "low_rank"])
@pytest.mark.parametrize("shape", [(3, 40), (70, 12)])
def test_a_metric_fitted_to_extreme_values_has_finite_positive_scales(kind, shape):
    noise = np.random.default_rng(1).normal(size=(2, *shape))
    late_noise = noise * (np.arange(shape[1]) >= shape[1] // 2)  # a chain that starts to move halfway
    for draws, gradients in (noise, late_noise):
        for draw_scale in (0, 1e-200, 1, 1e150, 1e300, np.nan):
            for gradient_scale in (0, 1e-200, 1, 1e150, 1e300, np.nan):
                metric = _sampler.fit_metric(kind, draw_scale * draws, gradient_scale * gradients)
                scales = _sampler.get_metric_scale(metric)
                assert np.isfinite(scales).all() and (scales > 0).all(), (draw_scale, gradient_scale)
