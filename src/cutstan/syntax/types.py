"""Removes the constraints from declared types."""

from cutstan.syntax.ast import Type

_CONSTRAINED_VECTOR_KINDS = {"simplex", "unit_vector", "sum_to_zero_vector", "ordered", "positive_ordered"}
_CONSTRAINED_MATRIX_KINDS = {
    *("cov_matrix", "corr_matrix", "cholesky_factor_cov", "cholesky_factor_corr"),
    *("sum_to_zero_matrix", "row_stochastic_matrix", "column_stochastic_matrix"),
}


def unconstrained(declared_type: Type) -> Type:
    """Returns the unconstrained type of the same shape as `declared_type`: a simplex becomes a vector."""
    kind, sizes = declared_type.kind, declared_type.sizes
    if kind in _CONSTRAINED_VECTOR_KINDS:
        kind = "vector"
    elif kind in _CONSTRAINED_MATRIX_KINDS:
        kind, sizes = "matrix", (sizes[0], sizes[-1])
    return Type(kind, sizes, declared_type.array_sizes, slots=tuple(map(unconstrained, declared_type.slots)))
