import numpy as np
import pytest
from support.stages import bind_model, make_stage

from cutstan.engines import Engines
from cutstan.errors import CutstanError

COMPLEX = "parameters { complex z; } model { target += -norm(z); }"
PARAMETERS = """data { int K; real top; } transformed data { int L = K + 1; } parameters {
  real<upper=top> a; simplex[L] p; array[2] cov_matrix[K] S; cholesky_factor_cov[L, K] C; corr_matrix[L] R;
  array[2, 0] real none; real<lower=a> b; sum_to_zero_vector[L] z; unit_vector[K] u;
}"""


def test_an_unknown_engine_is_named_with_the_nearest():
    with pytest.raises(CutstanError, match="Did you mean cmdstan"):
        Engines("cmdstn")


def test_the_engine_that_ran_each_stage_is_recorded():
    engines, stage = Engines(), make_stage("parameters { real a; }")
    engines.prepare([stage])
    engines.target(stage)
    assert engines.used == {"child": "stanli"}
    assert engines.versions()["stanli"].startswith("0.24.")


def test_targets_made_on_threads_come_in_order_and_so_do_their_errors():
    program = "data { int<lower=0> n; } parameters { vector[n] a; }"
    stages = [make_stage(program, {"n": n}) for n in [*range(20), -1, -2]]
    targets = Engines(threads=3).iterate_targets(stages)
    assert [next(targets).dimension for _ in range(20)] == list(range(20))
    with pytest.raises(CutstanError, match="-1"):
        next(targets)


def test_stanli_alone_refuses_and_names_the_other_engine():
    with pytest.raises(CutstanError, match="Use the engine cmdstan"):
        Engines("stanli").prepare([make_stage(COMPLEX)])


@pytest.mark.parametrize("engine", ["auto", "cmdstan"])
def test_without_cmdstan_the_error_says_how_to_get_it(engine, monkeypatch, tmp_path):
    monkeypatch.setenv("CMDSTAN", str(tmp_path / "absent"))
    with pytest.raises(CutstanError, match="conda install -c conda-forge cmdstan") as raised:
        Engines(engine).prepare([make_stage(COMPLEX)])
    assert ("stanli is not verified" in str(raised.value)) == (engine == "auto")


def test_initial_values_may_leave_parameters_out():
    engines, stage = Engines(), make_stage(PARAMETERS, {"K": 2}, {"top": 0.0}, {"a": 1, "p": 3, "b": 1})
    values = {"a": 1.0, "p": [0.2, 0.3, 0.5], "b": 4.0, "of_another_module": 1}
    q = engines.unconstrain(stage, values, np.array([3.0]))
    target = engines.target(stage)
    assert len(q) == target.dimension == 22
    assert np.isfinite(q).sum() == 4
    assert bind_model(target, [3.0]).write(np.nan_to_num(q, nan=0.5), 1) == pytest.approx([1, 0.2, 0.3, 0.5, 4])


@pytest.mark.parametrize(
    ("values", "message"),
    [({"b": 1.0}, "read a, which has no initial value"), ({"a": 9.0}, "initial values"), ({"p": [1.0]}, "initial")],
)
def test_unusable_initial_values_are_explained(values, message):
    with pytest.raises(CutstanError, match=message):
        Engines().unconstrain(make_stage(PARAMETERS, {"K": 2, "top": 3.0}), values)
