"""Errors that are certain for the given data are reported with a line number, and valid programs are accepted."""

import math
import re

import pytest

from cutstan import CutModel
from cutstan.errors import CutstanError

DATA = {
    "N": 3,
    "zero": 0,
    "y": [0.4, 1.1, 0.7],
    "z": [1.9, 0.8, 2.6],
    "X": [[1, 2], [3, 4], [5, 6]],
    "gappy": [1, math.nan, 2],
}
PROGRAM = """functions {{ {functions} }}
data {{ int N; int zero; vector[N] y; vector[N] z; matrix[N, 2] X; vector[N] gappy; }}
transformed data {{ {transformed_data} }}
parameters {{ real a; real b; vector[N] theta; }}
transformed parameters {{ {transformed_parameters} }}
model {{ a ~ std_normal(); b ~ std_normal(); theta ~ std_normal(); y ~ normal(a, 1); z ~ normal(a + b, 1);
  {model} }}
generated quantities {{ {generated_quantities} }}
"""
BLOCK_LINES = {
    "functions": 1,
    "transformed_data": 3,
    "transformed_parameters": 5,
    "model": 7,
    "generated_quantities": 8,
}
BLOCKS = list(BLOCK_LINES)[1:]


def make_plan(**blocks):
    code = PROGRAM.format(**dict.fromkeys(BLOCK_LINES, "") | blocks)
    return CutModel(stan_code=code, cut={"first": ["y"], "second": ["z"]}).plan(DATA)


def assert_rejected(message, error_block, **blocks):
    with pytest.raises(CutstanError, match=re.escape(message)) as raised:
        make_plan(**blocks)
    assert raised.value.location.line == BLOCK_LINES[error_block]


ERRORS = [
    ("vector[N - 1] v = y;", "size [3] cannot be assigned to one of size [2]"),
    ("matrix[2, 3] m = append_col(y, y);", "size [3, 2] cannot be assigned to one of size [2, 3]"),
    ("vector[N] v; v[1:2] = y;", "size [3] cannot be assigned to one of size [2]"),
    ("matrix[3, 3] m; m[{1, 2}, {1, 3}] = X;", "size [3, 2] cannot be assigned to one of size [2, 2]"),
    ("array[zero] real v = {1.0, 2.0};", "size [2] cannot be assigned to one of size [0]"),
    ("array[2, 2] real v = {{1.0, 2.0}, {3.0}};", "size [2, 1] cannot be assigned"),
    ("tuple(real, vector[2]) t = (1.0, y);", "size [3] cannot be assigned"),
    ("complex_vector[2] c = fft(y);", "size [3] cannot be assigned"),
    ("matrix[2, 2] m = [[1, 2], [3]];", "rows of a matrix have the sizes 2 and 1"),
    ("vector[N] v = y + y[1:2];", "sizes [3] and [2] do not match"),
    ("vector[N] v = X * y;", "2 columns cannot multiply 3 rows"),
    ("matrix[N, 2] m = diag_pre_multiply(y[1:1], X);", "1 and 3 do not match in diag_pre_multiply"),
    ("matrix[4, 2] m = append_row(X, y');", "do not match in append_row"),
    ("matrix[2, 2] m = to_matrix(y, 2, 2);", "do not match in to_matrix"),
    ("matrix[N, 2] m = cholesky_decompose(X);", "not square in cholesky_decompose"),
    ("matrix[N, 2] m = to_matrix({y, y})';", "size [2, 3] cannot be assigned"),
    ("real r = normal_lpdf(y | y[1:1], 1);", "sizes 3 and 1 do not match in normal"),
    ("real r = normal_cdf(y | y[1:2], 1);", "sizes 3 and 2 do not match in normal_cdf"),
    ("real r = multi_normal_lpdf(y | y, X' * X);", "do not match in multi_normal"),
    ("real r = multi_gp_lpdf(X | X * X', y);", "do not match in multi_gp"),
    ("real r = y[N + 1];", "index 4 is outside 1 to 3"),
    ("real r = sum(y[4:]);", "index 4 is outside 1 to 3"),
    ("real r = sum(segment(y, 2, 3));", "index 4 is outside 1 to 3 in segment"),
    ("real r = sum(rep_vector(1, -N));", "a size is -3"),
    ("real r = N / zero;", "divided by zero"),
    ("real r = N % zero;", "divided by zero"),
    ('if (N < 5) reject("need 5 rows, not ", N);', "always calls reject: need 5 rows, not 3"),
    ('if (N < 5) fatal_error("y is ", y);', "always calls fatal_error: y is [0.4,1.1,0.7]"),
    ("real r = normal_lpdf(gappy | 0, 1);", "element [2] of an argument of normal is NaN"),
]


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(("statement", "message"), ERRORS)
def test_an_error_is_reported_in_every_block(statement, message, block):
    assert_rejected(message, block, **{block: statement})


@pytest.mark.parametrize("block", ["transformed_data", "model"])
def test_an_infinite_loop_is_reported(block):
    statement = "int i = 1; real r = 0; while (i <= N) r += y[i];"
    assert_rejected("more than 1,000,000 iterations", block, **{block: statement})


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("array[N + 1] real r = normal_rng(a + b * y, 1);", "size [3] cannot be assigned to one of size [4]"),
        ("array[N] real r = normal_rng(theta, y[1:2]);", "sizes 3 and 2 do not match in normal_rng"),
        ("vector[2] r = multi_normal_rng(theta, X * X');", "size [3] cannot be assigned"),
        ("vector[0] r = dirichlet_rng(y[1:0]);", "empty vector in dirichlet_rng"),
        ("vector[2] r; if (a > 0) r = theta;", "size [3] cannot be assigned"),
        ("vector[2] r = a > 0 ? theta : theta[1:2];", "size [3] cannot be assigned"),
        ("row_vector[N] r = X[categorical_rng(softmax(y))];", "size [2] cannot be assigned"),
        ("matrix[N, 2] r; r[categorical_rng(softmax(y))] = y';", "size [3] cannot be assigned"),
        ("int r = poisson_rng(1) %/% zero;", "divided by zero"),
        ("real r = 0; for (i in 1:9000000) r += y[i %/% 3000000 + 1];", "index 4 is outside"),
    ],
)
def test_an_error_in_generated_quantities_is_reported(statement, message):
    assert_rejected(message, "generated_quantities", generated_quantities=statement)


@pytest.mark.parametrize(
    ("function", "statement"),
    [
        ("vector f(vector v) { vector[2] w = v; return w; }", "vector[2] r = f(theta);"),
        (
            "vector f(vector v, vector t, data array[] real r, data array[] int i) { vector[2] w = v; return w; }",
            "vector[2] r = map_rect(f, theta, {theta}, {{1.0}}, {{1}});",
        ),
    ],
)
def test_a_function_that_only_generated_quantities_call_is_checked(function, statement):
    assert_rejected("size [3] cannot be assigned", "functions", functions=function, generated_quantities=statement)


@pytest.mark.parametrize(
    "statement",
    [
        "z ~ normal(a + b * gappy, 1);",
        "for (i in 1:N) z[i] ~ normal(a + b * gappy[i], 1);",
        "vector[N] mu = exp(append_col(y, gappy) * theta[1:2]); for (i in 1:N) z[i] ~ normal(mu[i], 1);",
    ],
)
def test_nan_data_propagate_through_arithmetic_on_parameters(statement):
    assert_rejected("of normal is NaN", "model", model=statement)


@pytest.mark.parametrize("block", ["model", "generated_quantities"])
@pytest.mark.parametrize(
    "statement",
    [
        "real r = 0; if (a > 100) r = y[N + 1];",
        "real r = a > 100 ? y[N + 1] : 0;",
        "real r = a > 100 && N / zero > 1;",
        'if (a > 100) reject("a is ", a);',
        "real r = 0; for (i in 1:N) { if (a < 100) break; r += y[i + 1]; }",
        "real r = sum(y[N + 1:N]) + sum(to_array_1d(y)[N + 1:]) + sum(tail(y, 0)) + 1.0 * N / zero;",
        "array[0] vector[2] r = rep_array(y, 0);",
        "real r = ordered_logistic_lpmf({1, 2, 1} | theta, {[0, 1]'});",
        "real r = normal_lpdf(fmax(gappy + a, 0) | 0, 1);",
        "real r = 0; for (i in 1:N) if (!is_nan(gappy[i])) r += normal_lpdf(gappy[i] | 0, 1);",
        "vector[N] r = a * gappy; r[2] = b; real s = normal_lpdf(r | 0, 1);",
        "real r = 0; int i = 0; while (i < 5000) { i += 1; r += a; }",
    ],
)
def test_a_valid_program_is_accepted(statement, block):
    assert make_plan(**{block: statement}).factorisation.reporting_factors["a"] == "first"


@pytest.mark.parametrize(
    ("expression", "has_dependence"),
    [
        ("(N > 0 ? 1 : 0.5) / 2", True),
        ("(N < 0 ? 0.5 : 1) / 2", True),
        ("(N > 0 ? {1} : {0.5})[1] / 2", True),
        ("(N > 0 ? 1 : 3) / 2", False),
        ("(N > 0 ? 1 : sum(dims(X))) / 2", False),
    ],
)
def test_a_conditional_promotes_its_integer_branch(expression, has_dependence):
    translation = make_plan(model=f"y ~ normal(b * ({expression}), 1);")
    assert translation.factorisation.reporting_factors["b"] == ("first" if has_dependence else "second")


@pytest.mark.parametrize(
    "statements",
    [
        "for (i in 1:N) { if (a < 100) break; r += y[i + 1]; } y ~ normal(b, 1);",
        "int i = N; while (X[i, 1] > 0) { i += 1; if (a < 100) break; } y ~ normal(b, 1);",
        "for (i in 1:N) { if (a < 100 * (2 - i)) continue; r += X[i - 1, 1]; y[i] ~ normal(b, 1); }",
    ],
)
def test_tracing_continues_after_an_index_error_that_a_jump_may_skip(statements):
    assert make_plan(model=f"real r = 0; {statements}").factorisation.reporting_factors["b"] == "first"


def test_a_break_of_an_inner_loop_does_not_hide_a_later_index_error():
    statements = "real r = 0; if (a > 0) { for (i in 1:N) { r += a; break; } } r += y[N + 1];"
    assert_rejected("index 4 is outside 1 to 3", "model", model=statements)
