import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.stages import bind_model, make_stage, measure_difference

from cutstan.engines import Engines, _native
from cutstan.engines.stanli import backend

quick_settings = settings(derandomize=True, deadline=None, max_examples=60)


def make_both_targets(stage):
    lifted = backend.make_lifted_target(stage)
    assert lifted is not None
    return lifted, backend.make_direct_target(stage, lambda _: lifted.dimension)


@quick_settings
@given(st.lists(st.integers(0, 3), max_size=2), st.sampled_from(["real", "vector", "row_vector", "matrix"]), st.data())
def test_every_shape_passes_through_the_prelude_in_csv_order(array_sizes, kind, data):
    sizes = [data.draw(st.integers(1, 3)) for _ in range({"real": 0, "matrix": 2}.get(kind, 1))]
    declared = f"{f'array{array_sizes}' if array_sizes else ''} {kind}{sizes or ''}"
    program = f"""data {{ {declared} x; }} transformed data {{ {declared} y = x; }}
    generated quantities {{ {declared} from_x = x; {declared} from_y = y; }}"""
    template = np.zeros(array_sizes + sizes)
    values = np.arange(1.0, template.size + 1)
    for target in make_both_targets(
        make_stage(program, {}, {"x": template}, dict.fromkeys(("from_x", "from_y"), template.size))
    ):
        assert list(bind_model(target, values).write([], 1)) == [*values, *values]


@pytest.mark.parametrize("declared", ["array[2, 3] vector[2]", "array[2] matrix[3, 2]", "array[2, 3, 2] real"])
def test_an_element_is_the_one_that_its_indices_name(declared):
    program = f"""data {{ {declared} x; }} transformed data {{ {declared} y = x; }}
    generated quantities {{ vector[2] picked = [x[2, 1, 2], y[1, 3, 1]]'; }}"""
    values = np.arange(12.0).reshape(2, 3, 2)
    for target in make_both_targets(make_stage(program, {}, {"x": 0 * values}, {"picked": 2})):
        assert list(bind_model(target, values.ravel(order="F")).write([], 1)) == [values[1, 0, 1], values[0, 2, 0]]


VARIABLES, OPERANDS = st.sampled_from("abcd"), st.sampled_from([*"abcd", "fixed", "drawn[1]", "drawn[2]", "0.5"])
STEPS = st.sampled_from(
    [
        "{0} = {1} - {2};",
        "{0} += 0.5 * {1};",
        "for (i in 1:2) {{ real t = i * {1}; {0} = 0.3 * t + {2}; }}",
        "if ({1} > 0.2) {0} = {2};",
    ]
)


@quick_settings
@given(st.lists(st.builds(str.format, STEPS, VARIABLES, OPERANDS, OPERANDS), max_size=7))
def test_splitting_transformed_data_keeps_the_density(steps):
    program = f"""data {{ real fixed; vector[2] drawn; }}
    transformed data {{ real a = 1; real b = fixed; real c = -1; real d = 2; {" ".join(steps)} }}
    parameters {{ vector[4] x; }} model {{ x ~ normal([a, b, c, d], 1); }}"""
    rng = np.random.default_rng(1)
    stage = make_stage(program, {"fixed": 0.7}, {"drawn": np.zeros(2)}, {"x": 4})
    assume(backend.make_lifted_target(stage))  # a test of a value that a branch may replace is not verified
    assert measure_difference(*make_both_targets(stage), rng.normal(size=(3, 2)), rng) < 1e-12


def test_bounds_and_sizes_may_read_inputs():
    program = """data { int N; simplex[N] p; } transformed data { int n = rows(p); real least = min(p); }
    parameters { vector<lower=least, upper=1 + p[1]>[n] x; } transformed parameters { real total = sum(x); }
    model { total ~ normal(p[2], 1); }"""
    rng = np.random.default_rng(1)
    for outputs in ({"x": 3}, {"total": 1}):
        stage = make_stage(program, {"N": 3}, {"p": np.zeros(3)}, outputs)
        assert measure_difference(*make_both_targets(stage), rng.dirichlet([1, 1, 1], 3), rng) < 1e-12


@pytest.mark.parametrize(
    ("functions", "derived", "mean"),
    [
        ("", "int group = 1 + (x > 0);", "[-1, 1][group]"),
        ("real twice(data real x) { return 2 * x; }", "", "twice(x) / 4"),
    ],
)
def test_inputs_that_cannot_be_parameters_are_data(functions, derived, mean):
    program = f"""functions {{ {functions} }} data {{ real x; }} transformed data {{ {derived} }}
    parameters {{ real a; }} model {{ a ~ normal({mean}, 1); }}"""
    target = Engines("stanli").target(make_stage(program, inputs={"x": 0.0}))
    assert isinstance(target, _native.PerDrawTarget)
    assert [bind_model(target, [x]).log_density([0.0])[1][0] for x in (-2, 2)] == [-1, 1]


def test_a_number_of_parameters_that_changes_with_the_draw_is_an_error():
    target = Engines("stanli").target(make_stage("data { int n; } parameters { vector[n] a; }", inputs={"n": 1}))
    with pytest.raises(_native.ProgramError, match="number of parameters changes"):
        target.borrow().bind([2])


@pytest.mark.parametrize(("size", "kind"), [(5, _native.FixedInputTarget), (100, _native.PerDrawTarget)])
def test_a_large_matrix_is_data_rather_than_differentiated_at_every_gradient(size, kind):
    program = """data { int N; array[N] real t; real range; }
    transformed data { matrix[N, N] L = cholesky_decompose(gp_exponential_cov(t, 1.0, range)); }
    parameters { vector[N] f; } model { f ~ multi_normal_cholesky(rep_vector(0, N), L); }"""
    stage = make_stage(program, {"N": size, "t": np.arange(float(size))}, {"range": 0.0})
    assert type(Engines("stanli").target(stage)) is kind
