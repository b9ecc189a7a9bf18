import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from support.stages import bind_model, make_stage

from cutstan.engines import Engines, _native
from cutstan.errors import CutstanError, Location
from cutstan.plan import Input, Output


def make_target(*arguments, **keywords):
    return Engines("stanli").target(make_stage(*arguments, **keywords))


def test_the_log_density_has_its_jacobian_and_gradient():
    model = make_target("parameters { real<lower=0> s; } model { s ~ exponential(2); }", outputs={"s": 1}).borrow()
    value, gradient = model.log_density([0.3])
    assert value == pytest.approx(0.3 - 2 * np.exp(0.3))
    assert gradient == pytest.approx([1 - 2 * np.exp(0.3)])
    assert model.write([0.3], 1) == pytest.approx([np.exp(0.3)])


def test_a_program_without_parameters_has_a_log_density():
    target = make_target("data { real y; real m; } model { target += normal_lpdf(y | m, 2); }", {"y": 1.0}, {"m": 0.0})
    assert bind_model(target, [3.0]).log_density([])[0] == pytest.approx(stats.norm.logpdf(1, 3, 2))


def test_data_arrive_exactly_with_nan_infinities_and_empty_shapes():
    values = np.array([np.nan, np.inf, -np.inf, 0.1, 5e-324, 1.7976931348623157e308, 3000000001.0, 2.0])
    program = """data { vector[8] x; matrix[0, 3] m; array[2] vector[0] v; array[0] int k; }
    generated quantities { vector[8] y = x; int n = cols(m) + 10 * size(v) + size(k); }"""
    data = {"x": values, "m": np.zeros((0, 3)), "v": np.zeros((2, 0)), "k": np.zeros(0, int)}
    written = make_target(program, data, outputs={"y": 8, "n": 1}).borrow().write([], 1)
    np.testing.assert_array_equal(written, [*values, 23])


def test_a_draw_fills_only_its_positions_and_outputs_keep_their_order():
    stage = make_stage("data { matrix[2, 2] m; } generated quantities { matrix[2, 2] twice = 2 * m; }")
    given = Input("m", np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([2, 1]), np.array([0, 1]))
    stage = replace(stage, inputs=(given,), outputs=(Output("twice", np.array([3, 2, 1]), np.arange(3)),))
    assert list(bind_model(Engines().target(stage), [10, 20]).write([], 1)) == [8, 20, 40]


def test_random_quantities_depend_on_all_of_the_seed_and_on_nothing_else():
    model = make_target("generated quantities { real z = normal_rng(0, 1); }", outputs={"z": 1}).borrow()
    seeds = [*range(10_000), *(high << 32 for high in range(1, 10_000))]
    draws = np.array([model.write([], seed)[0] for seed in seeds])
    assert model.write([], 17)[0] == draws[17]
    assert len(set(draws)) == len(seeds)
    assert stats.kstest(draws, "norm").pvalue > 1e-4
    assert abs(np.corrcoef(draws[:-1], draws[1:])[0, 1]) < 4.5 / len(seeds) ** 0.5


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("a ~ normal(0, -a);", "Scale parameter is -1"),
        ('if (a > 0) reject("index out of range: ", a);', "index out of range: 1"),
        ("target += log(-a);", "not a number"),
    ],
)
def test_a_rejected_point_has_no_density_and_a_reason(statement, reason):
    model = make_target(f"parameters {{ real a; }} model {{ {statement} }}").borrow()
    assert model.log_density([1.0])[0] == -np.inf
    assert reason in model.failure()
    assert np.isfinite(model.log_density([-1.0])[0])


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ("model { a ~ normal(x[a > 0 ? 3 : 1], 1); }", "out of range"),
        ("model { a ~ normal(x[3], 1); }", "out of bounds"),
        ("model { x ~ normal([a, a, a], 1); }", "same size"),
        ('model { if (a > 0) fatal_error("must be positive"); }', "must be positive"),
        ("generated quantities { real b = x[a > 0 ? 3 : 1]; }", "out of"),
    ],
)
def test_an_error_in_the_program_ends_the_run(blocks, message):
    outputs = {"b": 1} if "generated" in blocks else {}
    with pytest.raises(_native.ProgramError, match=f"In module child.*{message}"):
        stage = make_stage(f"data {{ vector[2] x; }} parameters {{ real a; }} {blocks}", {"x": np.ones(2)}, {}, outputs)
        model = Engines().target(stage).borrow()
        model.log_density([1.0])
        model.write([1.0], 1)


def test_data_that_break_a_constraint_are_the_users_error():
    with pytest.raises(CutstanError, match="x is -1"):
        Engines().target(make_stage("data { real<lower=0> x; } parameters { real a; }", {"x": -1.0}))


@pytest.mark.parametrize("kind", ["real", "int"])
def test_a_rejected_draw_fails_to_bind_and_leaves_the_model_usable(kind):
    program = f"""data {{ {kind} s; }} transformed data {{ real<lower=0> t = s; }}
    parameters {{ real a; }} model {{ a ~ normal(t, 1); }}"""
    model = make_target(program, inputs={"s": 0}).borrow()
    assert not model.bind([-1])
    assert "is -1" in model.failure()
    assert model.log_density([0.0])[0] == -np.inf
    assert model.bind([2])
    assert model.log_density([0.0])[1] == [2]


def make_located_stage(program, data=None, outputs=None):
    origins = {line: Location("mine.stan", 10 * line) for line in range(1, program.count("\n") + 2)}
    return make_stage(program, data, outputs=outputs, origins=origins)


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ("model {\n tuple(real, real) pair = (a, a); target += pair.1; }", "tuples"),
        ("generated quantities {\n real b = quantile({a, 1.0}, 0.5); }", r"quantile\(real\[\], real\)"),
        ("model { int n = 1 + (a > 0);\n vector[n] v = rep_vector(a, n); target += v; }", "varying size"),
    ],
)
def test_an_unverified_form_is_refused_with_its_line(blocks, message):
    stage = make_located_stage(f"parameters {{ real a; }} {blocks}", outputs={"b": 1} if "real b" in blocks else {})
    with pytest.raises(_native.UnsupportedProgramError, match=f"mine.stan, line 20: .*not verified.*{message}"):
        Engines("stanli").target(stage)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("x ~ normal(a, 1);", "nan"),
        ("a ~ normal(0, -a);", "Scale parameter"),
        ('if (a > 0) reject("my reason");', "my reason"),
        ("target += log(-a);", "not a number"),
        ("for (i in 1:2) { target += a; a ~ normal(0, 1.5 - i); }", "Scale parameter"),
    ],
)
def test_a_rejection_names_its_line(statement, message):
    lines = ["data { real x; } parameters { real a; } model {", "a ~ normal(0, 2);", statement, "a ~ normal(0, 3); }"]
    model = Engines("stanli").target(make_located_stage("\n".join(lines), {"x": np.nan})).borrow()
    assert model.log_density([1.0])[0] == -np.inf
    assert message in model.failure()
    assert model.failure().endswith("(mine.stan, line 30)")


def test_a_violated_constraint_names_its_declaration():
    program = "parameters { real a; } generated quantities {\n real<lower=0> b;\n b = -a; }"
    model = Engines("stanli").target(make_located_stage(program, outputs={"b": 1})).borrow()
    assert model.write([1.0], 1) is None
    assert model.failure().endswith("(mine.stan, line 20)")


def test_print_goes_to_standard_error_once(capfd):
    model = make_target('parameters { real a; } model { print("a is ", a); a ~ normal(0, -a); }').borrow()
    model.log_density([1.0])
    assert capfd.readouterr() == ("", "a is 1\n")


NESTED_AUTODIFF = """
import threading
from cutstan.engines import Engines
from support.stages import make_stage
program = '''functions { vector f(real t, vector y, real k) { return -k * y; } }
data { real k; } transformed data { real start = ode_bdf(f, [1]', 0, {1.0}, k)[1, 1]; }
parameters { cov_matrix[2] a; } model { target += start * log_determinant(matrix_exp(a)); }'''
def evaluate():
    print(Engines("stanli").target(make_stage(program, {"k": 1.0})).borrow().log_density([0.1, 0.2, 0.3])[0])
for _ in range(3):
    thread = threading.Thread(target=evaluate)
    thread.start()
    thread.join()
evaluate()
"""


def test_any_thread_can_construct_and_differentiate():
    """In a process of its own, where the thread that loads stanli ends first, and freed memory is overwritten."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MALLOC_PERTURB_": "165"}
    done = subprocess.run([sys.executable, "-c", NESTED_AUTODIFF], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == done.stdout.split()[:1] * 4
