"""Constraining transforms for a constrained vector or matrix (an item) of which some elements are given.

Each Stan function maps unconstrained values to the free elements and adds the log Jacobian, up to a term that depends
only on the given elements. The functions are copied into generated programs.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from cutstan.analysis.attribution.constrained_types import BLOCKWISE_TYPES, ELEMENTWISE_TYPES
from cutstan.syntax.ast import Function, Literal, Statement
from cutstan.syntax.parser import parse
from cutstan.syntax.traversal import rewrite

_TRANSFORMS_SOURCE = """
functions {
  vector simplex_lp(vector given, array[] int is_free, vector raw) {
    vector[rows(given)] x = given;
    vector[rows(raw) + 1] share = softmax(append_row(0, raw));
    real left = 1;
    int used = 0;
    for (k in 1:rows(given)) if (!is_free[k]) left -= given[k];
    for (k in 1:rows(given)) if (is_free[k]) {
      used += 1;
      x[k] = left * share[used];
    }
    target += sum(log(share));
    return x;
  }
  vector sum_to_zero_vector_lp(vector given, array[] int is_free, vector raw) {
    vector[rows(given)] x = given;
    real left = -sum(raw);
    int used = 0;
    for (k in 1:rows(given)) if (!is_free[k]) left -= given[k];
    for (k in 1:rows(given)) if (is_free[k]) {
      used += 1;
      if (used <= rows(raw)) x[k] = raw[used]; else x[k] = left;
    }
    return x;
  }
  vector ordered_lp(vector given, array[] int is_free, vector raw, int is_positive) {
    vector[rows(given)] x = given;
    int used = 0;
    for (k in 1:rows(given)) if (is_free[k]) {
      int above = 0;
      real low = 0;
      used += 1;
      if (k > 1) low = x[k - 1];
      for (j in (k + 1):rows(given)) if (above == 0 && !is_free[j]) above = j;
      if (above > 0 && (k > 1 || is_positive)) {
        x[k] = low + (given[above] - low) * inv_logit(raw[used]);
        target += log(given[above] - low) + log_inv_logit(raw[used]) + log1m_inv_logit(raw[used]);
      } else {
        if (above > 0) x[k] = given[above] - exp(raw[used]); else x[k] = low + exp(raw[used]);
        target += raw[used];
      }
    }
    return x;
  }
  // Fills the free rows of a Cholesky factor: the matrix itself, or that of its rows and columns in the order `at`.
  matrix matrix_lp(matrix given, array[] int is_free, vector raw, int is_corr, int is_product, array[] int at) {
    int order = rows(given);
    int count = order - sum(is_free);
    matrix[order, order] factor = given;
    int used = 0;
    if (is_product) {
      matrix[count, count] known;
      for (j in 1:count) for (k in 1:count) known[j, k] = given[at[j], at[k]];
      factor = rep_matrix(0, order, order);
      factor[1:count, 1:count] = cholesky_decompose(known);
    }
    for (k in 1:order) if (is_free[at[k]]) {
      real left = 1;
      for (j in 1:(k - 1)) {
        used += 1;
        if (is_corr) {
          factor[k, j] = tanh(raw[used]) * sqrt(left);
          target += log1m(square(tanh(raw[used]))) + 0.5 * log(left);
          left *= 1 - square(tanh(raw[used]));
        } else {
          factor[k, j] = raw[used];
        }
      }
      if (is_corr) {
        factor[k, k] = sqrt(left);
        target += is_product * (order - k) * 0.5 * log(left);
      } else {
        used += 1;
        factor[k, k] = exp(raw[used]);
        target += (1 + is_product * (order - k + 1)) * raw[used];
      }
    }
    if (is_product) {
      matrix[order, order] product = multiply_lower_tri_self_transpose(factor);
      for (j in 1:order) for (k in 1:order) factor[at[j], at[k]] = product[j, k];
    }
    return factor;
  }
}
"""


@cache
def get_conditional_transform(kind: str) -> tuple[Function, tuple[Literal, ...]]:
    """Returns the transform for the type `kind`, and its constant arguments after `given`, `is_free` and `raw`."""
    name = kind.removeprefix("positive_") if kind in ELEMENTWISE_TYPES else "matrix"
    flags = {"ordered": [kind != "ordered"], "matrix": ["corr" in kind, kind in BLOCKWISE_TYPES]}.get(name, [])
    function = next(candidate for candidate in parse(_TRANSFORMS_SOURCE).functions if candidate.name == name + "_lp")
    function = rewrite(function, lambda node: replace(node, location=None) if isinstance(node, Statement) else node)
    return function, tuple(Literal(str(int(flag))) for flag in flags)


def compute_row_order(kind: str, is_free: Any) -> Any:
    """Returns the 1-based order in which each matrix's rows are factorised: a given block must come first."""
    return np.argsort(is_free * (kind in BLOCKWISE_TYPES), axis=1, kind="stable") + 1


def count_unconstrained_values(kind: str, is_free: Any) -> Any:
    """Returns the number of unconstrained values of each item.

    `is_free` has one row per item, which flags the free elements of a vector or the free rows of a matrix.
    """
    if kind in ELEMENTWISE_TYPES:
        return is_free.sum(axis=1) - (not kind.endswith("ordered"))
    row_lengths = np.arange(is_free.shape[1]) + ("corr" not in kind)
    return (np.sort(is_free, axis=1) if kind in BLOCKWISE_TYPES else is_free) @ row_lengths
