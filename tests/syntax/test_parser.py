import pytest

from cutstan.errors import CutstanError, Location
from cutstan.syntax.ast import Assignment, Binary, Increment, Name, Unary
from cutstan.syntax.parser import MAX_DEPTH, parse, parse_expression
from cutstan.syntax.printer import format_stan
from cutstan.syntax.traversal import rewrite


def format_parenthesized(node):
    match node:
        case Binary():
            return f"({format_parenthesized(node.left)} {node.operator} {format_parenthesized(node.right)})"
        case Unary():
            return (
                f"({format_parenthesized(node.operand)}')"
                if node.operator == "'"
                else f"({node.operator}{format_parenthesized(node.operand)})"
            )
    return format_stan(node)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a - b - c", "((a - b) - c)"),
        ("a ^ b ^ c", "(a ^ (b ^ c))"),
        ("-a ^ b", "(-(a ^ b))"),
        ("a ^ -b * c", "((a ^ (-b)) * c)"),
        ("-a * b", "((-a) * b)"),
        ("a * b \\ c", "(a * (b \\ c))"),
        ("a * b %/% c", "(a * (b %/% c))"),
        ("a * b .* c % d", "(((a * b) .* c) % d)"),
        ("a .^ b'", "(a .^ (b'))"),
        ("!a == b < c", "((!a) == (b < c))"),
        ("a || b && c", "(a || (b && c))"),
        ("2.*a", "(2. * a)"),
        ("a<-b", "(a < (-b))"),
    ],
)
def test_operator_precedence_matches_stan(text, expected):
    assert format_parenthesized(parse_expression(text)) == expected


def parse_statements(text):
    return parse(f"model {{ {text} }}").model


def test_else_belongs_to_the_nearest_if():
    assert parse_statements("if (a) if (b) f(); else g();") == parse_statements("if (a) { if (b) f(); else g(); }")


def test_jacobian_is_a_variable_only_where_one_is_declared():
    nested_block, outer_statement = parse_statements("{ real jacobian = 0; jacobian += 1; } jacobian += 1;")
    assert (type(nested_block.body[1]), type(outer_statement)) == (Assignment, Increment)


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_locations_and_comments_are_independent_of_line_endings(line_ending):
    lines = ["\ufeff// modèle", "model {", "\t/* déjà", " vu */", "\ty ~ normal(0, // µ", "1); // σ", "}"]
    program = parse(line_ending.join(lines), "m.stan")
    [statement] = program.model
    assert program.comments == ("// modèle",)
    assert statement.location == Location("m.stan", 5, 2, "\ty ~ normal(0, // µ")
    assert (statement.comments, statement.remark) == (("/* déjà\n vu */", "// µ"), "// σ")


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("data {\n int N\n real y;\n}", 2, "expected ';', but found 'real' on line 3"),
        ("data {\n real y[3];\n}", 2, r"array\[N\] real y"),
        ("data {\n vectr[3] y;\n}", 2, "Did you mean vector"),
        ("data {\n matrix[3] y;\n}", 2, "takes 2 sizes"),
        ("data {\n real y = 1;\n}", 2, "expected ';'"),
        ("data {\n real model;\n}", 2, "reserved"),
        ("data {\n real y;\nmodel {\n}", 3, "line 1 is never closed"),
        ("data {}\nparamters {}", 2, "Did you mean parameters"),
        ("model {}\ndata {}", 2, "cannot follow"),
        ("model {\n y ~ normal(0, 1;\n}", 2, "expected ',' or '\\)'"),
        ("model { if (a) {\n f()\n} g(); }", 2, "expected ';'"),
        ("model {\n y <- 1;\n}", 2, "not <-"),
        ("model {\n y + 1 = 2;\n}", 2, "can be assigned"),
        ("model {\n # note\n}", 2, "Write //"),
        ("model {\n y ~ normal(−1, 1);\n}", 2, "U\\+2212"),
        ('model {\n print("a);\n}', 2, "string is never closed"),
        ("model {\n /* a\n}", 2, "comment is never closed"),
        ("model {\n y =", 2, "the end of the text"),
        ("model {\n y = " + "(" * 5000, 2, "nested more than"),
        ("model {\n y = " + "-" * 5000, 2, "nested more than"),
        ("model {\n y = " + "2^" * 5000, 2, "nested more than"),
        ("model {\n" + "{" * 5000, 2, "nested more than"),
        ("model {\n y = 1" + " + 1" * 5000 + ";\n}", 2, "chains more than"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_syntax_error_reports_line_and_cause(text, line, message):
    with pytest.raises(CutstanError, match=message) as error_info:
        parse(text, "m.stan")
    assert error_info.value.location[:2] == ("m.stan", line)
    assert error_info.value.location.text == text.split("\n")[line - 1]


def test_expression_error_is_reported_at_given_location():
    with pytest.raises(CutstanError, match=r"cut\.toml, line 7"):
        parse_expression("y[1:N", Location("cut.toml", 7))


@pytest.mark.parametrize("chain_template", ["{} + a", "{} ? a : a", "{}[a]", "if (a) f(); else {}"])
def test_recursive_passes_handle_chains_of_maximum_depth(chain_template):
    text = "f();" if "if" in chain_template else "a"
    for _ in range(MAX_DEPTH - 10):
        text = chain_template.format(text)
    program = parse(f"model {{ {text} }}" if "if" in chain_template else f"model {{ y = {text}; }}")
    renamed = rewrite(program, lambda node: Name("b") if node == Name("a") else node)
    assert format_stan(parse(format_stan(renamed))) == format_stan(renamed) != format_stan(program)
