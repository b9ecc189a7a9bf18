"""The size limits in docs/limits.md: a program at a limit runs, and one above it is rejected with a line number."""

import pytest

from cutstan import CutModel
from cutstan.errors import CutstanError

# Per construct, its limit and a function from a size to statements that set `mu` to `a`.
CONSTRUCTS = {
    "sum": (1000, lambda size: "mu = a" + " - a + a" * ((size - 1) // 2) + " - 0" * ((size - 1) % 2) + ";"),
    "conjunction": (1000, lambda size: f"mu = a * ({' && '.join(['y < 9'] * size)});"),
    "product": (200, lambda size: "mu = a" + " * y" * (size - 1) + ";"),
    "conditional": (200, lambda size: "mu = " + "y > 9 ? 0 : " * size + "a;"),
    "else if": (100, lambda size: "if (y > 9) mu = 0; else " * size + "mu = a;"),
    "calls": (100, lambda size: "mu = " + "minus(" * size + "a" + ")" * size + ";"),
    "statements": (100, lambda size: "if (y < 9) " * size + "mu = a;"),
}


def make_model(statements):
    code = f"data {{ real y; }} parameters {{ real a; }} model {{ real mu;\n{statements}\ny ~ normal(mu, 1); }}"
    return CutModel(stan_code=code, cut={"only": ["y"]})


@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_a_program_at_a_limit_runs(construct):
    limit, write_statements = CONSTRUCTS[construct]
    fit = make_model(write_statements(limit)).sample({"y": 1}, draws=1000, seed=1, engine="stanli", show_progress=False)
    assert fit.stan_variable("a").mean() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_a_program_above_a_limit_is_rejected(construct):
    limit, write_statements = CONSTRUCTS[construct]
    with pytest.raises(CutstanError, match="the limit") as raised:
        make_model(write_statements(limit + 20)).plan({"y": 1})
    assert raised.value.location.line == 2


def test_a_while_loop_is_limited_by_its_iterations():
    with pytest.raises(CutstanError, match="more than 1,000,000 iterations"):
        make_model("int i = 0; while (i < 1000001) i += 1; mu = a;").plan({"y": 1})


@pytest.mark.parametrize(
    "statement", ["vector[200000001] v;", "mu = sum(rep_vector(a, 200000001));", "for (i in 1:200000001) mu = a;"]
)
def test_too_many_elements_are_rejected(statement):
    with pytest.raises(CutstanError, match="more than 200,000,000 elements") as raised:
        make_model(statement).plan({"y": 1})
    assert raised.value.location.line == 2
