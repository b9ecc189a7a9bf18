"""The size requirements and result shapes of Stan's built-in functions.

A rule takes the arguments as arrays (a scalar has no dimensions), raises ShapeError where Stan would report a size
mismatch, and returns the type of the result. Functions whose result `builtins` builds element by element need only the
check, so their rules may return None. A complex container has the kind of the matching real one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from cutstan.analysis.passes.type_inference import CORE_RANK
from cutstan.analysis.tracing.values import Array, EvaluationError, ShapeError
from cutstan.syntax import builtin_tables


class SizedType(NamedTuple):
    kind: str
    shape: tuple[int, ...] = ()


ResultType: TypeAlias = SizedType | list[SizedType] | None  # a list is a Stan tuple
ShapeRule: TypeAlias = Callable[..., ResultType]


class UnknownSizeError(Exception):
    """The data do not determine an integer argument that sets the size of the result."""


_REAL, _INT = SizedType("real"), SizedType("int")


def _make_vector_type(size: int) -> SizedType:
    return SizedType("vector", (size,))


def _make_matrix_type(row_count: int, column_count: int) -> SizedType:
    return SizedType("matrix", (row_count, column_count))


def _read_integer(argument: Array) -> int:
    if not argument.is_known:
        raise UnknownSizeError
    return int(argument.numbers)


def _read_size(argument: Array) -> int:
    if (size := _read_integer(argument)) < 0:
        raise EvaluationError(f"a size is {size}")
    return size


def _get_matrix_shape(argument: Array) -> tuple[int, ...]:
    return {"vector": (*argument.shape, 1), "row_vector": (1, *argument.shape)}.get(argument.kind, argument.shape)


def _require_equal(*sizes: object) -> None:
    if len(set(sizes)) > 1:
        texts = (str(list(size)) if isinstance(size, tuple) else str(size) for size in sizes)
        raise ShapeError(f"the sizes {' and '.join(texts)} do not match")


def _require_square(matrix: Array) -> int:
    """Returns the number of rows."""
    if matrix.shape[-1] != matrix.shape[-2]:
        raise ShapeError(f"a matrix of size {list(matrix.shape[-2:])} is not square")
    return matrix.shape[-1]


def _infer_same_type(argument: Array, *_: Array) -> SizedType:
    return SizedType(argument.kind, argument.shape)


def _infer_same_square_type(matrix: Array, *_: Array) -> SizedType:
    _require_square(matrix)
    return _infer_same_type(matrix)


def _infer_square_reduction(matrix: Array) -> SizedType:
    _require_square(matrix)
    return _REAL


def _infer_pair_reduction(left: Array, right: Array) -> SizedType:
    _require_equal(left.shape, right.shape)
    return _REAL


def _check_same_matrix_shape(left: Array, right: Array) -> None:
    _require_equal(_get_matrix_shape(left), _get_matrix_shape(right))


def _make_size_argument_check(first_index: int) -> ShapeRule:
    def check_sizes(*arguments: Array) -> None:
        for size in arguments[first_index:]:
            _read_size(size)

    return check_sizes


def _check_append(axis: int, first: Array, second: Array) -> None:
    if first.shape and second.shape:
        _require_equal(_get_matrix_shape(first)[1 - axis], _get_matrix_shape(second)[1 - axis])


def _check_append_array(first: Array, second: Array) -> None:
    if first.shape[0] and second.shape[0]:
        _require_equal(first.shape[1:], second.shape[1:])


def _check_to_matrix(source: Array, *sizes: Array) -> None:
    if sizes:
        _require_equal(source.numbers.size, _read_size(sizes[0]) * _read_size(sizes[1]))


def _infer_add_diag(matrix: Array, addend: Array) -> SizedType:
    if addend.shape:
        _require_equal(min(matrix.shape), addend.shape[0])
    return _infer_same_type(matrix)


def _infer_left_division(matrix: Array, right: Array) -> SizedType:
    _require_equal(_require_square(matrix), right.shape[0])
    return _infer_same_type(right)


def _infer_right_division(left: Array, matrix: Array) -> SizedType:
    _require_equal(left.shape[-1], _require_square(matrix))
    return _infer_same_type(left)


def _check_quadratic_form(matrix: Array, factor: Array) -> None:
    _require_equal(_require_square(matrix), factor.shape[0])


def _infer_trace_quadratic_form(*arguments: Array) -> SizedType:
    _check_quadratic_form(*arguments[-2:])
    if len(arguments) == 3:
        _require_equal(_require_square(arguments[0]), arguments[2].shape[1])
    return _REAL


def _infer_trace_dot(left: Array, right: Array) -> SizedType:
    _require_equal(left.shape, right.shape[::-1])
    return _REAL


def _infer_log_mix(weights: Array, log_densities: Array, *_: Array) -> SizedType:
    if weights.shape and (len(log_densities.shape) == 1 or log_densities.shape[0]):
        _require_equal(weights.shape[0], log_densities.shape[-1])
    return _REAL


def _infer_kernel(points: Array, *other_arguments: Array) -> SizedType:
    has_second_points = other_arguments[0].kind == points.kind and len(other_arguments[0].shape) == len(points.shape)
    second_points = other_arguments[0] if has_second_points else points
    if len(points.shape) == 2 and points.shape[0] and second_points.shape[0]:
        length_scales = [argument.shape[0] for argument in other_arguments[has_second_points:] if argument.shape]
        _require_equal(points.shape[1], second_points.shape[1], *length_scales)
    return _make_matrix_type(points.shape[0], second_points.shape[0])


def _check_hmm(log_densities: Array, transition: Array, initial: Array) -> tuple[int, ...]:
    _require_equal(log_densities.shape[0], _require_square(transition), initial.shape[0])
    return log_densities.shape


def _infer_hmm_marginal(*arguments: Array) -> SizedType:
    _check_hmm(*arguments)
    return _REAL


def _infer_csr_to_dense(
    row_count: Array, column_count: Array, weights: Array, indices: Array, row_starts: Array
) -> SizedType:
    _require_equal(_read_size(row_count) + 1, row_starts.shape[0])
    _require_equal(weights.shape, indices.shape)
    if row_starts.is_known:
        _require_equal(int(row_starts.numbers[-1]) - 1, weights.shape[0])
        if row_starts.numbers[0] != 1 or (row_starts.numbers[1:] < row_starts.numbers[:-1]).any():
            raise EvaluationError("the row starts of a sparse matrix do not increase from 1")
    if indices.is_known and ((indices.numbers < 1) | (indices.numbers > _read_size(column_count))).any():
        raise EvaluationError(f"a column index of a sparse matrix is outside 1 to {_read_size(column_count)}")
    return _make_matrix_type(_read_size(row_count), _read_size(column_count))


def _infer_csr_product(*arguments: Array) -> SizedType:
    row_count, column_count = _infer_csr_to_dense(*arguments[:5]).shape
    _require_equal(column_count, arguments[5].shape[0])
    return _make_vector_type(row_count)


def _count_nonzeros(matrix: Array) -> int:
    if not matrix.is_known:
        raise UnknownSizeError
    return int((matrix.numbers != 0).sum())


def _make_one_hot_rule(kind: str) -> ShapeRule:
    def infer_type(size: Array, index: Array) -> SizedType:
        if index.is_known and not 1 <= _read_integer(index) <= _read_size(size):
            raise EvaluationError(f"index {_read_integer(index)} is outside 1 to {_read_size(size)}")
        return SizedType(kind, (_read_size(size),))

    return infer_type


def _make_size_argument_rule(kind: str) -> ShapeRule:
    return lambda size, *_: SizedType(kind, (_read_size(size),))


def _infer_to_complex(*parts: Array) -> SizedType:
    containers = [part for part in parts if part.shape]
    _require_equal(*(container.shape for container in containers))
    return _infer_same_type(containers[0]) if containers else _REAL


def _make_tuple_rule(*names: str) -> ShapeRule:
    """Returns the rule for a function that returns a tuple of the results of the functions `names`."""
    return lambda matrix: [slot for name in names if isinstance(slot := _SHAPE_RULES[name](matrix), SizedType)]


def _count_triangle_elements(order: int) -> int:
    return order * (order + 1) // 2


def _replace_element_type(argument: Array, element_type: SizedType) -> SizedType:
    """Returns an array of `element_type` with the array dimensions of `argument`."""
    return SizedType(
        element_type.kind, argument.shape[: len(argument.shape) - CORE_RANK[argument.kind]] + element_type.shape
    )


def _make_resize_rule(*size_changes: int) -> ShapeRule:
    """Returns a rule that adds `size_changes` to the trailing dimensions: the last to a vector, both to a matrix."""

    def infer_type(argument: Array) -> SizedType:
        rank = CORE_RANK[argument.kind]
        sizes = (
            max(size + change, 0) for size, change in zip(argument.shape[-rank:], size_changes[-rank:], strict=True)
        )
        return _replace_element_type(argument, SizedType(argument.kind, tuple(sizes)))

    return infer_type


def _make_matrix_constrain_rule(count_unconstrained: Callable[[int, int], int]) -> ShapeRule:
    def infer_type(argument: Array, *sizes: Array) -> SizedType:
        shape = _read_size(sizes[0]), _read_size(sizes[-1])
        _require_equal(argument.shape[-1], count_unconstrained(*shape))
        return _replace_element_type(argument, _make_matrix_type(*shape))

    return infer_type


def _make_matrix_unconstrain_rule(count_unconstrained: Callable[[int, int], int]) -> ShapeRule:
    return lambda matrix: _replace_element_type(matrix, _make_vector_type(count_unconstrained(*matrix.shape[-2:])))


# Per matrix transform, the number of unconstrained values for a number of rows and columns.
_UNCONSTRAINED_SIZES: dict[str, Callable[[int, int], int]] = {
    "cholesky_factor_corr": lambda row_count, _: _count_triangle_elements(row_count - 1),
    "cholesky_factor_cov": lambda row_count, column_count: (
        _count_triangle_elements(column_count) + (row_count - column_count) * column_count
    ),
    "corr_matrix": lambda row_count, _: _count_triangle_elements(row_count - 1),
    "cov_matrix": lambda row_count, _: _count_triangle_elements(row_count),
}
# For the other transforms, the increase in the row count and in the last dimension.
_SIZE_CHANGES = {
    **dict.fromkeys(("ordered", "positive_ordered", "unit_vector"), (0, 0)),
    **dict.fromkeys(("simplex", "stochastic_row"), (0, 1)),
    "stochastic_column": (1, 0),
    "sum_to_zero": (1, 1),
}


def _register_rule(names: str, rule: ShapeRule) -> dict[str, ShapeRule]:
    """Maps each of the space-separated function `names` to `rule`."""
    return dict.fromkeys(names.split(), rule)


_SHAPE_RULES: dict[str, ShapeRule] = {
    **{
        f"{name}_constrain": _make_matrix_constrain_rule(count_unconstrained)
        for name, count_unconstrained in _UNCONSTRAINED_SIZES.items()
    },
    **{
        f"{name}_unconstrain": _make_matrix_unconstrain_rule(count_unconstrained)
        for name, count_unconstrained in _UNCONSTRAINED_SIZES.items()
    },
    **{f"{name}_constrain": _make_resize_rule(*size_changes) for name, size_changes in _SIZE_CHANGES.items()},
    **{
        f"{name}_unconstrain": _make_resize_rule(-row_count, -last_size_change)
        for name, (row_count, last_size_change) in _SIZE_CHANGES.items()
    },
    **{
        f"{prefix}_{suffix}": make_rule(kind)
        for suffix, kind in {
            "array": "real",
            "int_array": "int",
            "row_vector": "row_vector",
            "vector": "vector",
        }.items()
        for prefix, make_rule in {
            "one_hot": _make_one_hot_rule,
            **dict.fromkeys(("linspaced", "ones", "zeros"), _make_size_argument_rule),
        }.items()
    },
    **dict.fromkeys(builtin_tables.GP_KERNELS, _infer_kernel),
    **_register_rule(
        "conj fft fft2 get_imag get_real inv_fft inv_fft2 log_softmax softmax sort_asc sort_desc", _infer_same_type
    ),
    **_register_rule(
        "chol2inv cholesky_decompose inverse inverse_spd matrix_exp matrix_power", _infer_same_square_type
    ),
    **_register_rule(
        "complex_schur_decompose_t complex_schur_decompose_u eigenvectors eigenvectors_sym", _infer_same_square_type
    ),
    **_register_rule("eigenvalues eigenvalues_sym", lambda matrix: _make_vector_type(_require_square(matrix))),
    **_register_rule("determinant log_determinant log_determinant_spd", _infer_square_reduction),
    **_register_rule("distance dot_product squared_distance", _infer_pair_reduction),
    **_register_rule("columns_dot_product rows_dot_product", _check_same_matrix_shape),
    **_register_rule("matrix_exp_multiply mdivide_left mdivide_left_spd mdivide_left_tri_low", _infer_left_division),
    **_register_rule("mdivide_right mdivide_right_spd mdivide_right_tri_low", _infer_right_division),
    **_register_rule("quad_form quad_form_diag quad_form_sym", _check_quadratic_form),
    **_register_rule("trace_gen_quad_form trace_quad_form", _infer_trace_quadratic_form),
    **_register_rule("head rep_array rep_matrix rep_row_vector rep_vector tail", _make_size_argument_check(1)),
    **_register_rule("sort_indices_asc sort_indices_desc", lambda values: SizedType("int", values.shape)),
    **_register_rule("block sub_col sub_row", _make_size_argument_check(3)),
    **_register_rule(
        "arg hypergeometric_1F0 hypergeometric_2F1 hypergeometric_3F2 hypergeometric_pFq", lambda *_: _REAL
    ),
    **_register_rule("norm polar proj wiener_lccdf_unnorm wiener_lcdf_unnorm", lambda *_: _REAL),
    "add_diag": _infer_add_diag,
    "append_array": _check_append_array,
    "append_col": lambda first, second: _check_append(1, first, second),
    "append_row": lambda first, second: _check_append(0, first, second),
    "complex_schur_decompose": _make_tuple_rule("complex_schur_decompose_u", "complex_schur_decompose_t"),
    "csr_extract": _make_tuple_rule("csr_extract_w", "csr_extract_v", "csr_extract_u"),
    "csr_extract_u": lambda matrix: SizedType("int", (matrix.shape[0] + 1,)),
    "csr_extract_v": lambda matrix: SizedType("int", (_count_nonzeros(matrix),)),
    "csr_extract_w": lambda matrix: _make_vector_type(_count_nonzeros(matrix)),
    "csr_matrix_times_vector": _infer_csr_product,
    "csr_to_dense_matrix": _infer_csr_to_dense,
    "diag_post_multiply": lambda matrix, scales: _require_equal(matrix.shape[1], scales.shape[0]),
    "diag_pre_multiply": lambda scales, matrix: _require_equal(scales.shape[0], matrix.shape[0]),
    "eigendecompose": _make_tuple_rule("eigenvectors", "eigenvalues"),
    "eigendecompose_sym": _make_tuple_rule("eigenvectors_sym", "eigenvalues_sym"),
    "generalized_inverse": lambda matrix: _make_matrix_type(*matrix.shape[::-1]),
    "generate_laplace_options": lambda initial_value: [
        _make_vector_type(initial_value.shape[0] if initial_value.shape else _read_size(initial_value)),
        *(_REAL, _INT, _INT, _INT, _INT),
    ],
    "hmm_hidden_state_prob": lambda *arguments: _make_matrix_type(*_check_hmm(*arguments)),
    "hmm_latent_rng": lambda *arguments: SizedType("int", _check_hmm(*arguments)[1:]),
    "hmm_marginal": _infer_hmm_marginal,
    "identity_matrix": _make_size_argument_check(0),
    "log_mix": _infer_log_mix,
    "qr": _make_tuple_rule("qr_Q", "qr_R"),
    "qr_Q": lambda matrix: _make_matrix_type(matrix.shape[0], matrix.shape[0]),
    "qr_R": _infer_same_type,
    "qr_thin": _make_tuple_rule("qr_thin_Q", "qr_thin_R"),
    "qr_thin_Q": lambda matrix: _make_matrix_type(matrix.shape[0], min(matrix.shape)),
    "qr_thin_R": lambda matrix: _make_matrix_type(min(matrix.shape), matrix.shape[1]),
    "quantile": lambda _, probabilities: SizedType("real", probabilities.shape),
    "rank": lambda *_: _INT,
    "scale_matrix_exp_multiply": lambda _, matrix, right: _infer_left_division(matrix, right),
    "segment": _make_size_argument_check(2),
    "singular_values": lambda matrix: _make_vector_type(min(matrix.shape)),
    "svd": _make_tuple_rule("svd_U", "singular_values", "svd_V"),
    "svd_U": lambda matrix: _make_matrix_type(matrix.shape[0], min(matrix.shape)),
    "svd_V": lambda matrix: _make_matrix_type(matrix.shape[1], min(matrix.shape)),
    "symmetrize_from_lower_tri": _infer_same_square_type,
    "to_complex": _infer_to_complex,
    "to_matrix": _check_to_matrix,
    "trace_dot": _infer_trace_dot,
    "uniform_simplex": _make_size_argument_rule("vector"),
}


def check_density_shapes(family: str, arguments: Sequence[Array], first_index: int = 0) -> tuple[int, ...]:
    """Checks the arguments of a built-in density, and returns their vectorised dimensions.

    `first_index` is 1 if the variate is absent, as in an `_rng` call. Stan broadcasts scalars, but not containers of
    length 1.
    """
    if family.startswith("laplace"):
        return ()
    patterns = builtin_tables.DENSITY_DIMENSIONS.get(family, ())[first_index:]
    sizes_by_symbol: dict[str, list[int]] = {}
    outer_shapes = []
    for index, argument in enumerate(arguments):
        pattern = patterns[index] if index < len(patterns) else ""
        outer_shape = argument.shape[: max(len(argument.shape) - len(pattern), 0)]
        # Stan makes an exception for an array that holds one vector of cutpoints or of probabilities.
        is_broadcast = outer_shape == (1,) and pattern and family in builtin_tables.BROADCASTS_ONE_VECTOR
        if outer_shape and not is_broadcast:
            outer_shapes.append(outer_shape)
        if 0 not in outer_shape:
            for symbol, size in zip(pattern, argument.shape[len(outer_shape) :], strict=False):
                sizes_by_symbol.setdefault(symbol, []).append(size)
    _require_equal(*(shape[0] for shape in outer_shapes))
    for sizes in sizes_by_symbol.values():
        _require_equal(*sizes)
    return outer_shapes[0] if outer_shapes else ()


def _infer_rng(family: str, arguments: Sequence[Array]) -> SizedType | None:
    if family.startswith("laplace"):
        return None
    if family.startswith("lkj_corr"):
        return _make_matrix_type(_read_size(arguments[0]), _read_size(arguments[0]))
    outer_shape = check_density_shapes(family, arguments, first_index=1)
    variate_pattern, *patterns = builtin_tables.DENSITY_DIMENSIONS.get(family, ("",))
    sizes = {
        symbol: size
        for pattern, argument in zip(patterns, arguments, strict=False)
        for symbol, size in zip(reversed(pattern), reversed(argument.shape), strict=False)
    }
    if family == "dirichlet" and not sizes["k"]:  # Stan Math reads past the end of the vector
        raise ShapeError("the argument is an empty vector")
    kind = "int" if builtin_tables.is_discrete(family) else ("real", "vector", "matrix")[len(variate_pattern)]
    return SizedType(kind, outer_shape + tuple(sizes[symbol] for symbol in variate_pattern))


def infer_result_type(name: str, arguments: Sequence[Array]) -> ResultType:
    """Checks a call of the built-in function `name`. None means that this module does not know its result."""
    try:
        if rule := _SHAPE_RULES.get(name):
            return rule(*arguments)
        if name.endswith("_cdf"):
            check_density_shapes(name.removesuffix("_cdf"), arguments)
        return _infer_rng(name.removesuffix("_rng"), arguments) if name.endswith("_rng") else None
    except UnknownSizeError:
        return None
