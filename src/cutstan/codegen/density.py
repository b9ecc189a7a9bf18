"""Rewrites of one density statement: selecting some of its rows, or converting it to an expression."""

from dataclasses import replace

from cutstan.analysis.passes.split_terms import PLACEHOLDER, Term, substitute_placeholder
from cutstan.analysis.passes.type_inference import ONE, UNKNOWN_SIZE, Scope, get_dimensions, is_scalar, make_sum
from cutstan.syntax import builtin_tables
from cutstan.syntax.ast import Binary, Call, Conditional, Expression, Index, Literal, Name, Range, Tilde, Type, Unary
from cutstan.syntax.traversal import get_defined_name

MINUS_INFINITY = Call("negative_infinity", ())


class UnknownTypeError(Exception):
    """Type inference failed for the expression in `args[0]`, so it is unknown whether it is vectorised."""


def _require_type(expression: Expression, scope: Scope) -> Type:
    if (inferred_type := scope.of(expression)) is None:
        raise UnknownTypeError(expression)
    return inferred_type


def build_indexed(expression: Expression, rows: Expression | Range, scope: Scope) -> Expression:
    """Returns `expression[rows]`, with the index pushed into the operands so that other rows are never computed."""
    if is_scalar(_require_type(expression, scope)):
        return expression
    is_single_row = not isinstance(rows, Range) and is_scalar(scope.of(rows))

    def index_operand(subexpression: Expression) -> Expression:
        return build_indexed(subexpression, rows, scope)

    match expression:
        case Unary("-" | "+" as operator, operand):
            return Unary(operator, index_operand(operand))
        case Binary(operator, left, right) if (left_type := scope.of(left)) and (right_type := scope.of(right)):
            if operator in ("+", "-", ".*", "./", ".^") or is_scalar(left_type) or is_scalar(right_type):
                return Binary(
                    operator.lstrip(".") if is_single_row else operator, index_operand(left), index_operand(right)
                )
            if operator == "*" and left_type.kind == "matrix":
                return Binary(operator, index_operand(left), right)
        case Call(name, arguments) if name in builtin_tables.ELEMENTWISE and all(map(scope.of, arguments)):
            return Call(name, tuple(map(index_operand, arguments)))
        case Call("to_vector", (container,)) if (inferred_type := scope.of(container)) and len(
            get_dimensions(inferred_type)
        ) == 1:
            if is_single_row:
                return (
                    Binary("*", Literal("1.0"), index_operand(container))
                    if inferred_type.kind == "int"
                    else index_operand(container)
                )
            return Call("to_vector", (index_operand(container),))
        case Index(base, indices) if all(isinstance(index, Range) or scope.of(index) for index in indices):
            for axis, index in enumerate((*indices, Range(None, None))):
                if not isinstance(index, Range):
                    if is_scalar(scope.of(index)):
                        continue
                    row_index: Expression | Range = index_operand(index)
                elif index.low in (None, ONE):
                    row_index = rows
                elif is_single_row and index.low and not isinstance(rows, Range):
                    row_index = make_sum(rows, index.low, -1)
                else:
                    break
                return Index(base, (*indices[:axis], row_index, *indices[axis + 1 :]))
    return Index(expression, (rows,))


def _select_argument_rows(
    family: str, arguments: tuple[Expression, ...], rows: Expression, scope: Scope
) -> tuple[Expression, ...]:
    """Indexes the vectorised `arguments` of the distribution `family` by `rows`."""
    row_index = Range(rows, rows) if family.endswith("_glm") and is_scalar(scope.of(rows)) else rows
    ranks = builtin_tables.get_row_ranks(family, len(arguments))
    return tuple(
        build_indexed(argument, row_index, scope)
        if len(get_dimensions(_require_type(argument, scope))) > rank
        else argument
        for argument, rank in zip(arguments, ranks, strict=True)
    )


def select_rows(statement: Tilde | Term, rows: Expression, scope: Scope) -> Tilde | Term:
    """Restricts `statement` to `rows`, which is an integer or an integer array."""
    if isinstance(statement, Tilde):
        variate, *arguments = _select_argument_rows(
            statement.distribution, (statement.variate, *statement.arguments), rows, scope
        )
        return replace(statement, variate=variate, arguments=tuple(arguments))
    value = statement.summand.value
    if (
        isinstance(value, Call)
        and builtin_tables.get_density_family(value.name)
        and get_defined_name(value.name) not in scope.functions
    ):
        value = Call(
            value.name,
            _select_argument_rows(builtin_tables.get_density_family(value.name), value.arguments, rows, scope),
        )
    else:
        value = build_indexed(value, rows, scope)
    is_reduced_by_sum = statement.summand.is_summed and not is_scalar(scope.of(rows))
    return replace(statement, summand=replace(statement.summand, value=value, is_summed=is_reduced_by_sum))


def build_row_count(tilde: Tilde, scope: Scope) -> Expression | None:
    """Returns an expression for the number of rows of `tilde`, or None if it is not vectorised."""
    arguments = (tilde.variate, *tilde.arguments)
    if scope.get_density_name(tilde.distribution) in scope.functions:  # a user-defined density is not vectorised
        return None
    for argument, rank in zip(arguments, builtin_tables.get_row_ranks(tilde.distribution, len(arguments)), strict=True):
        if len(sizes := get_dimensions(_require_type(argument, scope))) > rank:
            return Call("size", (argument,)) if sizes[0] == UNKNOWN_SIZE else sizes[0]
    return None


def build_target_increment(
    statement: Tilde | Term, scope: Scope, keep_constants: bool, is_summed: bool = True
) -> Expression:
    """Returns the value that `statement` adds to the target. A truncated statement must have one row."""
    if isinstance(statement, Term):
        value, term_form, is_reduced_by_sum = (
            statement.summand.value,
            statement.summand.linear_form,
            statement.summand.is_summed,
        )
        return substitute_placeholder(
            term_form, Call("sum", (value,)) if is_reduced_by_sum and (is_summed or term_form != PLACEHOLDER) else value
        )
    name, variate = scope.get_density_name(statement.distribution), statement.variate
    density = Call(name if keep_constants else name[:-3] + "u" + name[-3:], (variate, *statement.arguments))
    low, high = (statement.truncation.low, statement.truncation.high) if statement.truncation else (None, None)
    if not (low or high):
        return density

    def build_cdf_call(suffix: str, bound: Expression) -> Expression:
        return Call(statement.distribution + suffix, (bound, *statement.arguments))

    # The support includes `low`, so a discrete CDF is evaluated one below it.
    cdf_lower_bound = low and (Binary("-", low, ONE) if name.endswith("_lpmf") else low)
    log_mass = (
        build_cdf_call("_lccdf", cdf_lower_bound) if cdf_lower_bound else build_cdf_call("_lcdf", high or Name(""))
    )
    out_of_bounds = [Binary(comparison, variate, limit) for comparison, limit in (("<", low), (">", high)) if limit]
    if cdf_lower_bound and high:
        log_mass, out_of_bounds = (
            Call("log_diff_exp", (build_cdf_call("_lcdf", high), build_cdf_call("_lcdf", cdf_lower_bound))),
            [Binary("||", *out_of_bounds)],
        )
    return Conditional(out_of_bounds[0], MINUS_INFINITY, Binary("-", density, log_mass))
