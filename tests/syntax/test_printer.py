from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.reference import case, list_case_names

from cutstan.engines import check_program
from cutstan.syntax import ast
from cutstan.syntax.includes import read_program
from cutstan.syntax.parser import parse, parse_expression
from cutstan.syntax.precedence import ASSIGNMENT_OPERATORS, PRECEDENCE
from cutstan.syntax.printer import MAX_LINE_WIDTH, format_stan, format_stan_program

PROPERTY_SETTINGS = settings(max_examples=200, derandomize=True, deadline=None, database=None)
ALL_SYNTAX_PATH = Path(__file__).with_name("whole_language.stan")


def make_tuple_strategy(items, min_size=1):
    return st.lists(items, min_size=min_size, max_size=3).map(tuple)


def make_range_strategy(endpoints):
    return st.builds(ast.Range, st.none() | endpoints, st.none() | endpoints)


names = st.sampled_from(["a", "T", "e1", "i", "a_rather_long_name_that_fills_the_line"])
expression_trees = st.recursive(
    st.builds(ast.Name, names) | st.builds(ast.Literal, st.sampled_from(["1", "2.", ".5", "1e-3", "2i", "1_000"])),
    lambda children: st.one_of(
        st.builds(ast.Binary, st.sampled_from(list(PRECEDENCE)), children, children),
        st.builds(ast.Unary, st.sampled_from("-+!'"), children),
        st.builds(ast.Conditional, children, children, children),
        st.builds(ast.Call, st.sampled_from(["f", "f_lpdf", "f_cdf"]), make_tuple_strategy(children, 0)),
        st.builds(ast.Index, children, make_tuple_strategy(children | make_range_strategy(children))),
        st.builds(ast.Projection, children, st.integers(1, 12)),
        st.builds(ast.Collection, st.sampled_from("([{"), make_tuple_strategy(children)),
    ),
    max_leaves=8,
)
expressions = st.just(None).flatmap(lambda _: expression_trees)  # hides the long repr, which is slow to build
types = st.builds(
    ast.Type,
    st.just("vector"),
    st.tuples(expressions),
    make_tuple_strategy(expressions, 0),
    *[st.none() | expressions] * 2,
)
comment_strategies = {
    "comments": make_tuple_strategy(st.sampled_from(["// a", "/* b\n * c */"]), 0),
    "remark": st.sampled_from(["", "// d", "\n// e"]),
}
statements = st.recursive(
    st.one_of(
        st.builds(ast.Declaration, types, names, st.none() | expressions, **comment_strategies),
        st.builds(
            ast.Assignment,
            st.builds(ast.Name, names),
            st.sampled_from(sorted(ASSIGNMENT_OPERATORS)),
            expressions,
            **comment_strategies,
        ),
        st.builds(
            ast.Tilde,
            expressions,
            names,
            make_tuple_strategy(expressions, 0),
            st.none() | make_range_strategy(expressions),
            **comment_strategies,
        ),
        st.builds(ast.Increment, expressions, st.sampled_from(["target", "jacobian"]), **comment_strategies),
        st.builds(ast.Jump, st.just("return"), st.none() | expressions, **comment_strategies),
    ),
    lambda children: st.one_of(
        st.builds(
            ast.If,
            expressions,
            make_tuple_strategy(children, 0),
            make_tuple_strategy(children, 0),
            **comment_strategies,
        ),
        st.builds(ast.While, expressions, make_tuple_strategy(children, 0), **comment_strategies),
        st.builds(
            ast.For,
            names,
            expressions | st.builds(ast.Range, expressions, expressions),
            make_tuple_strategy(children, 0),
            **comment_strategies,
        ),
        st.builds(ast.Block, make_tuple_strategy(children, 0), st.sampled_from(["", '"name"']), **comment_strategies),
    ),
    max_leaves=4,
)


@PROPERTY_SETTINGS
@given(expressions)
def test_expressions_round_trip(expression):
    assert parse_expression(format_stan(expression)) == expression


@settings(PROPERTY_SETTINGS, max_examples=100)
@given(make_tuple_strategy(statements))
def test_statements_round_trip(body):
    program = ast.Program(model=body)
    assert parse(format_stan(program)) == program


def test_case_programs_round_trip():
    files = [case(name) / "model.stan" for name in list_case_names() if name != "refuse_syntax_error"]
    assert files
    for file in files:
        program = parse(read_program(file), str(file))
        assert parse(format_stan(program)) == program


def test_all_syntax_round_trips_with_comments_and_is_accepted_by_stanc():
    program = parse(read_program(ALL_SYNTAX_PATH), str(ALL_SYNTAX_PATH))
    text, origins = format_stan_program(program)
    assert parse(text) == program
    assert format_stan(parse(text)) == text
    assert all(comment in text for comment in ("// Every", "* A density", "N;  // two at once", "// The last word."))
    assert all(
        "tilt_lp" in origins[line_number].text
        for line_number, line in enumerate(text.split("\n"), 1)
        if "tilt_lp" in line
    )
    check_program(text, origins)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("((a*b))+(c)", "a * b + c"),
        ("a-(b-c)", "a - (b - c)"),
        ("(-a)^2 + -(a^2)", "(-a)^2 + -a^2"),
        ("(a')[1]", "(a')[1]"),
        ("normal_cdf(y,0,1)", "normal_cdf(y | 0, 1)"),
        ("y[ , n+1 : N]", "y[:, (n + 1):N]"),
    ],
)
def test_expressions_are_printed_in_conventional_style(source, expected):
    assert format_stan(parse_expression(source)) == expected


def test_long_lines_break_between_terms():
    terms = [f"beta[{k}] * normal_lpdf(y[{k}] | mu, sigma)" for k in range(40)]
    lines = format_stan(parse(f"model {{ target += {' + '.join(terms)}; }}")).splitlines()
    assert max(map(len, lines)) <= MAX_LINE_WIDTH + 1
    assert all(line.startswith("      + beta[") for line in lines[2:-1])
