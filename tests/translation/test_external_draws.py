"""External draws that replace a module or provide imputed data."""

import numpy as np
import pandas as pd
import pytest
from support.fits import load_case_model
from support.reference import case, estimate_mean_error

from cutstan import CutModel
from cutstan.errors import CutstanError
from cutstan.io.data import read_data

PROGRAM = """data { int N1; vector[N1] y1; real x; real y2; }
parameters { real<lower=0> top; real<upper=top> phi; vector[N1] effect; real theta; }
model { top ~ exponential(1); phi ~ normal(0, 1); effect ~ normal(phi, 1); for (n in 1:N1) y1[n] ~ normal(effect[n], 1);
  theta ~ normal(0, 1); y2 ~ normal(phi + x + theta, 1); }"""
CUT = {"a": ["y1"], "b": ["y2"]}
EXTERNAL_DRAWS = pd.DataFrame({"phi": np.random.default_rng(1).normal(1, 0.3, 2000)})


def test_replaced_module_requires_neither_data_nor_unused_variables():
    fit = CutModel(stan_code=PROGRAM, cut=CUT).sample({"x": 0, "y2": 5}, upstream={"a": EXTERNAL_DRAWS}, seed=1)
    assert list(fit.stan_variables()) == ["phi", "theta"]
    np.testing.assert_array_equal(fit.stan_variable("phi"), EXTERNAL_DRAWS["phi"])
    residual = fit.stan_variable("theta") - (5 - EXTERNAL_DRAWS["phi"].to_numpy()) / 2
    assert abs(residual.mean()) < 4.5 * estimate_mean_error(residual, np.inf)


def test_child_conditions_on_each_imputed_data_set():
    imputed_draws = EXTERNAL_DRAWS.rename(columns={"phi": "x"}) * 10
    fit = CutModel(stan_code=PROGRAM, cut=CUT).sample(
        {"N1": 1, "y1": [0], "y2": 5}, upstream={"x": imputed_draws}, seed=1
    )
    residual = fit.stan_variable("theta") - (5 - fit.stan_variable("phi") - imputed_draws["x"].to_numpy()) / 2
    assert abs(residual.mean()) < 4.5 * estimate_mean_error(residual, np.inf) and residual.std() < 0.8


@pytest.mark.parametrize(
    ("data", "upstream", "expected_message"),
    [
        ({"x": 0, "y2": 5}, {"a": EXTERNAL_DRAWS.assign(top=1.2)}, "must be at most top"),
        ({"x": 0, "y2": 5}, {"a": EXTERNAL_DRAWS.assign(top=-1.0)}, "draw 1, top is -1, but must be at least 0"),
        ({"y2": 5}, {"a": EXTERNAL_DRAWS}, "The data have no x"),
        ({"x": 0, "y2": 5}, {"aa": EXTERNAL_DRAWS}, "neither a module nor a data variable"),
        ({"N1": 1, "y1": [0], "x": 0}, {"b": EXTERNAL_DRAWS.assign(theta=0.0)}, "conditional on a"),
    ],
)
def test_invalid_external_draws_are_rejected(data, upstream, expected_message):
    with pytest.raises(CutstanError, match=expected_message):
        CutModel(stan_code=PROGRAM, cut=CUT).sample(data, upstream=upstream)


def test_invalid_simplex_is_rejected():
    draws = pd.DataFrame({f"share[{k}]": [0.3] * 8 for k in (1, 2, 3)})
    with pytest.raises(CutstanError, match="valid simplex"):
        load_case_model("slice_simplex").sample(
            read_data(case("slice_simplex") / "data.json"), upstream={"survey": draws}
        )
