"""Properties of Stan's built-in functions. An unlisted function is assumed to depend on all argument elements."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cutstan.syntax.traversal import CDF_SUFFIXES, DENSITY_SUFFIXES

NumericFunction = Callable[..., Any]


def _compute_binomial_coefficient(n: float, k: float) -> float:
    """NaN where Stan raises an error: for a negative argument, or a result that overflows an integer."""
    return math.comb(int(n), int(k)) if n >= 0 and k >= 0 and min(k, n - k) <= 17 and n < 2**31 else math.nan


# The function forms of operators.
OPERATORS = {
    **{"add": "+", "subtract": "-", "plus": "+", "minus": "-", "multiply": "*", "divide": "/", "modulus": "%"},
    **{"elt_multiply": ".*", "elt_divide": "./", "logical_negation": "!", "logical_eq": "==", "logical_neq": "!="},
    **{"logical_lt": "<", "logical_lte": "<=", "logical_gt": ">", "logical_gte": ">="},
}

# Elementwise functions, with a NumPy implementation where conditions, indices or zeros are likely to need one.
ELEMENTWISE: dict[str, NumericFunction | None] = {
    **dict.fromkeys(
        """acos acosh asin asinh atan atan2 atanh bessel_first_kind bessel_second_kind beta binary_log_loss cbrt cosh
        digamma erf erfc falling_factorial gamma_p gamma_q hypot inc_beta inv_Phi inv_cloglog inv_erfc inv_inc_beta
        lambert_w0 lambert_wm1 lbeta lchoose ldexp lgamma lmgamma lmultiply log1m_exp log1m_inv_logit log1p_exp
        log_diff_exp log_falling_factorial log_inv_logit log_inv_logit_diff log_modified_bessel_first_kind
        log_rising_factorial modified_bessel_first_kind modified_bessel_second_kind owens_t Phi Phi_approx
        rising_factorial sinh std_normal_log_qf std_normal_qf tgamma trigamma""".split()  # noqa: SIM905
    ),
    **{
        f"{transform}_{direction}": None
        for transform in ("lower_bound", "lower_upper_bound", "offset_multiplier", "upper_bound")
        for direction in ("constrain", "unconstrain")
    },
    **{
        name: getattr(np, name)
        for name in "abs ceil cos exp exp2 expm1 fabs floor fmax fmin fmod log log10 log1p log2 sin sqrt square tan "  # noqa: SIM905
        "tanh trunc".split()
    },
    "choose": np.vectorize(_compute_binomial_coefficient, otypes=[float]),
    "fdim": lambda x, y: np.maximum(x - y, 0),
    "fma": lambda x, y, z: x * y + z,
    "int_step": lambda x: x > 0,
    "inv": lambda x: 1 / x,
    "inv_logit": lambda x: 1 / (1 + np.exp(-x)),
    "inv_sqrt": lambda x: x**-0.5,
    "inv_square": lambda x: x**-2.0,
    "is_inf": np.isinf,
    "is_nan": np.isnan,
    "log1m": lambda x: np.log1p(-x),
    "logit": lambda x: np.log(x / (1 - x)),
    "pow": np.power,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "step": lambda x: x >= 0,
    "to_int": np.trunc,
}
RETURNS_INT = frozenset({"choose", "int_step", "is_inf", "is_nan", "to_int"})
PRESERVES_INT = frozenset({"abs", "falling_factorial", "rising_factorial", "max", "min", "prod", "sum"})
SIZE_FUNCTIONS = frozenset({"cols", "num_elements", "rows", "size"})

# Functions that return a scalar.
REDUCTIONS: dict[str, NumericFunction | None] = {
    **dict.fromkeys(
        """determinant distance dot_product hmm_marginal integrate_1d log_determinant log_determinant_spd log_mix
        log_sum_exp norm1 norm2 reduce_sum reduce_sum_static squared_distance trace trace_gen_quad_form
        trace_quad_form""".split()  # noqa: SIM905
    ),
    "dot_self": lambda x: np.sum(x * x),
    "max": lambda x: np.max(x, initial=-np.inf),
    "mean": lambda x: np.sum(x) / np.float64(x.size),
    "min": lambda x: np.min(x, initial=np.inf),
    "prod": np.prod,
    "sd": lambda x: np.std(x, ddof=1) if x.size > 1 else 0,
    "sum": np.sum,
    "variance": lambda x: np.var(x, ddof=1) if x.size > 1 else 0,
}
CONSTANTS = {
    "e": math.e,
    "log10": math.log(10),
    "log2": math.log(2),
    "machine_precision": 2.0**-52,
    "negative_infinity": -math.inf,
    "not_a_number": math.nan,
    "pi": math.pi,
    "positive_infinity": math.inf,
    "sqrt2": math.sqrt(2),
}

# Functions whose result has the type of their first argument.
PRESERVES_SHAPE = frozenset(
    """add_diag chol2inv cholesky_decompose cumulative_sum inverse inverse_spd log_softmax matrix_exp matrix_power
    quad_form_diag reverse softmax sort_asc sort_desc
    symmetrize_from_lower_tri""".split()  # noqa: SIM905
)
GP_KERNELS = frozenset(
    f"gp_{name}_cov" for name in ("dot_prod", "exp_quad", "exponential", "matern32", "matern52", "periodic")
)

# For each ODE solver, the number of arguments before those that it forwards to the system function.
ODE_SOLVERS = {
    **{f"ode_{method}": 4 for method in ("adams", "bdf", "ckrk", "rk45")},
    **{f"ode_{method}_tol": 7 for method in ("adams", "bdf", "ckrk", "rk45")},
    **{f"integrate_ode{method}": 4 for method in ("", "_adams", "_bdf", "_rk45")},
    "ode_adjoint_tol_ctl": 15,
}
ALGEBRAIC_SOLVERS = {
    **dict.fromkeys(("algebra_solver", "algebra_solver_newton", "solve_newton", "solve_powell"), 2),
    **dict.fromkeys(("solve_newton_tol", "solve_powell_tol"), 5),
}
DAE_SOLVERS = {"dae": 5, "dae_tol": 8}
QUADRATURES = {
    **dict.fromkeys(("integrate_1d", "integrate_1d_double_exponential", "integrate_1d_gauss_kronrod"), 3),
    **dict.fromkeys(("integrate_1d_double_exponential_tol", "integrate_1d_gauss_kronrod_tol"), 6),
}
# Every function whose result is accurate only to a tolerance.
SOLVERS = frozenset({*ODE_SOLVERS, *DAE_SOLVERS, *ALGEBRAIC_SOLVERS, *QUADRATURES})

# Per argument of a density, the variate first, the dimensions that one row takes. Equal letters must have equal sizes,
# and an argument with more dimensions is vectorised. A density that is not listed takes scalars.
DENSITY_DIMENSIONS = {
    **dict.fromkeys(("categorical", "categorical_logit", "poisson_binomial"), ("", "k")),
    **dict.fromkeys(("dirichlet", "dirichlet_multinomial", "multinomial", "multinomial_logit"), ("k", "k")),
    **dict.fromkeys(("ordered_logistic", "ordered_probit"), ("", "", "k")),
    **dict.fromkeys(("multi_normal", "multi_normal_cholesky", "multi_normal_prec"), ("k", "k", "kk")),
    **dict.fromkeys(("multi_student_t", "multi_student_t_cholesky"), ("k", "", "k", "kk")),
    **dict.fromkeys(("bernoulli_logit_glm", "poisson_log_glm"), ("", "k", "", "k")),
    **dict.fromkeys(("neg_binomial_2_log_glm", "normal_id_glm"), ("", "k", "", "k", "")),
    "binomial_logit_glm": ("", "", "k", "", "k"),
    "categorical_logit_glm": ("", "k", "c", "kc"),
    "ordered_logistic_glm": ("", "k", "k", "c"),
    **dict.fromkeys(("inv_wishart", "inv_wishart_cholesky", "wishart", "wishart_cholesky"), ("kk", "", "kk")),
    **dict.fromkeys(("lkj_corr", "lkj_corr_cholesky"), ("kk", "")),
    **dict.fromkeys(("multi_gp", "multi_gp_cholesky"), ("dn", "nn", "d")),
    "gaussian_dlm_obs": ("rt", "nr", "nn", "rr", "nn", "n", "nn"),
    "lkj_cov": ("kk", "k", "k", ""),
    "matrix_normal_prec": ("mn", "mn", "mm", "nn"),
}
BROADCASTS_ONE_VECTOR = frozenset({"ordered_logistic", "ordered_probit", "poisson_binomial"})
_ANY_RANK = 99
_DISCRETE_PREFIXES = (
    "bernoulli",
    "beta_binomial",
    "beta_neg_binomial",
    "binomial",
    "categorical",
    "dirichlet_multinomial",
)
DISCRETE_FAMILIES = (*_DISCRETE_PREFIXES, "discrete_range", "hypergeometric", "multinomial", "neg_binomial", "ordered_")


def is_discrete(family: str) -> bool:
    return family.startswith((*DISCRETE_FAMILIES, "poisson", "yule_simon"))


def get_row_ranks(family: str, argument_count: int) -> tuple[int, ...]:
    """Returns the rank of one row of each argument of a built-in density, starting with the variate."""
    if family in DENSITY_DIMENSIONS:
        return tuple(map(len, DENSITY_DIMENSIONS[family]))
    return (_ANY_RANK if family.startswith("laplace_marginal") else 0,) * argument_count


def get_density_family(name: str) -> str:
    """Returns `normal` for `normal_lpdf` or `normal_lccdf`, and "" if `name` is not a log density, CDF or CCDF."""
    return name.rpartition("_")[0] if name.endswith(DENSITY_SUFFIXES + CDF_SUFFIXES) else ""
