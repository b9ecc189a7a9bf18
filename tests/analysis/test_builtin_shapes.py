"""The traced result of each built-in function has the type that stanc declares and the size that Stan computes."""

import itertools
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from cutstan import CutModel
from cutstan.analysis.passes.type_inference import CORE_RANK, Scope
from cutstan.analysis.tracing.statements import make_checker
from cutstan.analysis.tracing.values import Array, EvaluationError, make_constant
from cutstan.syntax.ast import Call, Name, Program
from cutstan.syntax.parser import parse_expression

_TYPE_PATTERN = re.compile(r"(?:array\[(,*)\] )?(\w+)")
# The arguments of a product of a sparse identity matrix with a vector.
SPARSE_ARGUMENTS = [2, 2, [1, 1], [1, 2], [1, 2, 3], [1, 1]]


def parse_type(text):
    """Returns the traced kind and the number of dimensions."""
    commas, kind = _TYPE_PATTERN.fullmatch(text).groups()
    kind = "real" if kind == "complex" else kind.removeprefix("complex_")
    return kind, CORE_RANK[kind] + (0 if commas is None else len(commas) + 1)


def split_types(text):
    return re.findall(r"(?:array\[,*\] )?\w+", text)


def make_argument_lists(name, types):
    """Yields candidate argument lists, at least one of them valid: equally sized containers and small integers."""
    if name in ("csr_matrix_times_vector", "csr_to_dense_matrix"):
        yield [make_constant(kind, value) for (kind, _), value in zip(types, SPARSE_ARGUMENTS, strict=False)]
    integer_count = types.count(("int", 0))
    for size in (1, 2):
        for integers in map(iter, itertools.product((1, 2), repeat=integer_count)):
            yield [
                make_constant(kind, next(integers) if (kind, rank) == ("int", 0) else np.ones((size,) * rank))
                for kind, rank in types
            ]


def describe_value(value):
    if type(value) is list:
        return [describe_value(slot)[0] for slot in value]
    return [(value.kind, len(value.shape)) if type(value) is Array else "scalar" if type(value) is tuple else "unknown"]


@pytest.mark.cmdstan
def test_every_container_valued_function_has_a_result_shape():
    stanc = Path(os.environ["CMDSTAN"], "bin", "stanc")
    signatures = subprocess.run(
        [stanc, "--dump-stan-math-signatures"], capture_output=True, text=True, check=True
    ).stdout
    expressions, failures, checked_count = make_checker(Scope(Program()), 0).expressions, {}, 0
    for name, arguments, result in re.findall(r"(?m)^(\w+)\(([^()]*)\) => (.*)$", signatures):
        result_types = [parse_type(text) for text in split_types(result.removeprefix("tuple"))]
        if ",,," in arguments or not (name.endswith("_rng") or any(rank for _, rank in result_types)):
            continue
        expected = [result_type if result_type[1] else "scalar" for result_type in result_types]
        # These become calls of the matching `_constrain` function before tracing.
        traced_name, actual = name.replace("_jacobian", "_constrain"), None
        for values in make_argument_lists(name, [parse_type(text) for text in split_types(arguments)]):
            variables = {f"x{index}": value for index, value in enumerate(values)}
            try:
                with np.errstate(all="ignore"):
                    actual = describe_value(
                        expressions.compile(Call(traced_name, tuple(map(Name, variables))))(variables)
                    )
                break
            except EvaluationError:
                continue
        checked_count += 1
        if actual != expected:
            failures.setdefault(name, (arguments, expected, actual))
    assert checked_count > 3000
    assert failures == {}


EXPRESSIONS = """qr_Q(W); qr_R(W); qr_thin_Q(W); qr_thin_R(W); qr_thin_Q(W'); svd_U(W); svd_V(W); singular_values(W);
    generalized_inverse(W); multiply_lower_tri_self_transpose(W); diagonal(W); to_matrix({v', v'}); W / (W' * W);
    simplex_constrain(v); sum_to_zero_constrain(W); corr_matrix_constrain(v, 3); stochastic_row_constrain(W);
    stochastic_column_constrain(W); cov_matrix_constrain(v, 2); {linspaced_int_array(3, 1, 9)};
    gp_exp_quad_cov({v, v}, {v}, 1.0, 1.0); {v', v'}""".split(";")  # noqa: SIM905


@pytest.mark.cmdstan
def test_traced_sizes_match_stan():
    sizes = ", ".join(f"dims({expression})[1:2]" for expression in EXPRESSIONS)
    code = f"""data {{ matrix[3, 2] W; vector[3] v; real y; }} parameters {{ real a; }} model {{ y ~ normal(a, 1); }}
        generated quantities {{ array[{len(EXPRESSIONS)}, 2] int sizes = {{{sizes}}}; }}"""
    data = {"y": 0, "W": [[1, 2], [3, 5], [2, 9]], "v": [1, 2, 3]}
    model = CutModel(stan_code=code, cut={"only": ["y"]})
    expected_sizes = model.sample(data, draws=1000, seed=1, show_progress=False).stan_variable("sizes")[0]
    assert model.plan(data).trace.evaluate(parse_expression(f"{{{sizes}}}")).tolist() == expected_sizes.tolist()
