"""Operator precedence, keywords and other grammar tables shared by the parser and the printer."""

CONDITIONAL, OR, AND, EQUALITY, COMPARISON, SUM, PRODUCT, DIVISION, PREFIX, POWER, TRANSPOSE, ATOM = range(12)

PRECEDENCE = {
    operator: precedence
    for precedence, operators in {
        OR: ["||"],
        AND: ["&&"],
        EQUALITY: ["==", "!="],
        COMPARISON: ["<", "<=", ">", ">="],
        SUM: ["+", "-"],
        PRODUCT: ["*", "/", "%", ".*", "./"],
        DIVISION: ["\\", "%/%"],
        POWER: ["^", ".^"],
    }.items()
    for operator in operators
}
ASSIGNMENT_OPERATORS = frozenset({"=", "+=", "-=", "*=", "/=", ".*=", "./="})
CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
BOUND_NAMES = ("lower", "upper", "offset", "multiplier")
CONDITIONAL_BAR_SUFFIXES = ("_lpdf", "_lupdf", "_lpmf", "_lupmf", "_cdf", "_lcdf", "_lccdf")

# Each kind of type, with the numbers of sizes that it may be declared with.
SIZE_COUNTS = {
    kind: counts
    for counts, kinds in {
        (0,): ["int", "real", "complex"],
        (1,): [
            *("vector", "row_vector", "complex_vector", "complex_row_vector"),
            *("ordered", "positive_ordered", "simplex", "unit_vector", "sum_to_zero_vector"),
            *("cholesky_factor_corr", "corr_matrix", "cov_matrix"),
        ],
        (2,): ["matrix", "complex_matrix", "sum_to_zero_matrix", "row_stochastic_matrix", "column_stochastic_matrix"],
        (1, 2): ["cholesky_factor_cov"],
    }.items()
    for kind in kinds
}
TYPE_KEYWORDS = frozenset({*SIZE_COUNTS, "array", "tuple"})
RESERVED_WORDS = TYPE_KEYWORDS | {
    *("functions", "data", "transformed", "parameters", "model", "generated", "quantities"),
    *("if", "else", "for", "in", "while", "break", "continue", "return", "void", "target"),
}

# The fields of a Program, in Stan's required block order.
BLOCK_NAMES = (
    *("functions", "data", "transformed_data", "parameters"),
    *("transformed_parameters", "model", "generated_quantities"),
)
