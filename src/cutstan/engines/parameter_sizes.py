"""How many unconstrained values each parameter has, found without an upstream draw."""

from dataclasses import replace

from cutstan.engines.rewrites import join_operands, prune_program
from cutstan.syntax.ast import Collection, Declaration, Expression, Literal, Name, Program, Type
from cutstan.syntax.parser import parse_expression
from cutstan.syntax.slicing import slice_statements
from cutstan.syntax.traversal import collect_names, rewrite
from cutstan.syntax.types import unconstrained

SIZES_VARIABLE = "cutstan_sizes_"

# Stan's reference manual, "Constraint Transforms". m is the type's first size and n its last.
_UNCONSTRAINED_COUNTS = {
    "real": "1",
    **dict.fromkeys(("vector", "row_vector", "ordered", "positive_ordered", "unit_vector"), "n"),
    **dict.fromkeys(("simplex", "sum_to_zero_vector"), "max(n - 1, 0)"),
    **dict.fromkeys(("corr_matrix", "cholesky_factor_corr"), "(n * (n - 1)) %/% 2"),
    **dict.fromkeys(("complex_vector", "complex_row_vector"), "2 * n"),
    "matrix": "m * n",
    "cov_matrix": "(n * (n + 1)) %/% 2",
    "cholesky_factor_cov": "(n * (n + 1)) %/% 2 + (m - n) * n",
    "sum_to_zero_matrix": "max(m - 1, 0) * max(n - 1, 0)",
    "row_stochastic_matrix": "m * max(n - 1, 0)",
    "column_stochastic_matrix": "max(m - 1, 0) * n",
    "complex": "2",
    "complex_matrix": "2 * m * n",
}


def _count_unconstrained(declared: Type) -> Expression:
    if declared.slots:
        element = join_operands("+", map(_count_unconstrained, declared.slots))
    else:
        sizes = {Name("m"): declared.sizes[0], Name("n"): declared.sizes[-1]} if declared.sizes else {}
        element = rewrite(parse_expression(_UNCONSTRAINED_COUNTS[declared.kind]), lambda node: sizes.get(node, node))
    return join_operands("*", (element, *declared.array_sizes))


def make_sizes_program(program: Program) -> Program:
    """A program whose one generated quantity, SIZES_VARIABLE, has the count for each parameter."""
    counts = Collection("{", tuple(_count_unconstrained(variable.type) for variable in program.parameters))
    sizes = Declaration(Type("int", array_sizes=(Literal(str(len(counts.items))),)), SIZES_VARIABLE, counts)
    data = tuple(replace(variable, type=unconstrained(variable.type)) for variable in program.data)
    needed = slice_statements(program.transformed_data, collect_names(counts))
    return prune_program(Program(program.functions, data, needed, generated_quantities=(sizes,)))
