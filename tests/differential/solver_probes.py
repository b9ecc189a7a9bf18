"""Probes of the functions that take a user's function."""

from dataclasses import replace

import numpy as np

from cutstan.engines.form_table import Form
from differential.probes import Probe
from differential.stan_text import VALUE_TYPES, count_axes, format_loops, format_unsized_type, is_integer

# The two engines run the same solvers, but may take other steps for the derivatives.
SOLVER_TOLERANCE = 1e-5
OLD_DATA = "data array[] real x_r, data array[] int x_i"
ODE = "vector decay(real t, vector y, real k, vector c) { return [-k * y[1] + c[1] * t, k * y[1] - c[2] * y[2]]'; }"
OLD_ODE = f"""array[] real old_decay(real t, array[] real y, array[] real k, {OLD_DATA}) {{
  return {{-k[1] * y[1] + x_r[x_i[1]] * t, k[1] * y[1] - k[2] * y[2]}};
}}"""
DAE = """vector residual(real t, vector y, vector dy, real k) { return [dy[1] + k * y[1], y[2] - 2 * y[1]]'; }"""
SYSTEM = "vector system(vector y, real k, vector c) { return [y[1] + k * y[1]^3 - c[1], y[2] - y[1] * c[2]]'; }"
OLD_SYSTEM = f"""vector old_system(vector y, vector c, {OLD_DATA}) {{
  return [y[1] + x_r[x_i[1]] * y[1]^3 - c[1], y[2] - y[1] * c[2]]';
}}"""
INTEGRAND = f"""real integrand(real x, real xc, array[] real k, {OLD_DATA}) {{
  return exp(-k[1] * x^2) * (k[2] + x_r[x_i[1]] * x);
}}"""
SHARD = f"""vector shard(vector shared, vector own, {OLD_DATA}) {{
  return [shared[1] * own[2] + x_r[x_i[1]], exp(shared[2]) * own[1]]';
}}"""


def _make_probe(name, result, functions, arguments, data_indices=(), suffix=""):
    """`arguments` has the type and a typical value of each."""

    def make_input(rng):
        values = [np.asarray(value) for _, value in arguments]
        return [value if value.dtype.kind == "i" else np.asarray(value * rng.uniform(0.9, 1.1)) for value in values]

    operands = [functions.split("(")[0].split()[-1], *(f"{{{index}}}" for index in range(len(arguments)))]
    if suffix:
        position, text = suffix
        operands.insert(position, text)
    return Probe(
        Form("solver", (name,)),
        tuple(value_type for value_type, _ in arguments),
        result,
        f"{name}({', '.join(operands)})",
        "DMmGg",
        make_input,
        data_indices=data_indices,
        functions=functions,
        tolerance=SOLVER_TOLERANCE,
    )


def iterate_solver_probes():
    times, extra = [("real", 0.1), ("real[]", [0.5, 1.0, 2.0])], [("real", 0.7), ("vector", [0.4, 1.3])]
    old_data, controls = [("real[]", [0.3, 0.6]), ("int[]", [2])], "1e-9, 1e-9, 10000"
    for method in ("rk45", "ckrk", "adams", "bdf"):
        arguments = [("vector", [1.0, 0.5]), *times, *extra]
        yield _make_probe(f"ode_{method}", "vector[]", ODE, arguments)
        yield _make_probe(f"ode_{method}_tol", "vector[]", ODE, arguments, suffix=(4, controls))
    for method in ("rk45", "adams", "bdf"):
        arguments = [("real[]", [1.0, 0.5]), *times, ("real[]", [0.7, 1.3]), *old_data]
        for suffix in ("", (7, controls)):
            yield _make_probe(f"integrate_ode_{method}", "real[][]", OLD_ODE, arguments, (4,), suffix)
    for method in ("newton", "powell"):
        arguments = [("vector", [1.0, 0.5]), *extra]
        yield _make_probe(f"solve_{method}", "vector", SYSTEM, arguments)
        yield _make_probe(f"solve_{method}_tol", "vector", SYSTEM, arguments, suffix=(2, "1e-8, 1e-8, 1000"))
    for name in ("algebra_solver", "algebra_solver_newton"):
        yield _make_probe(name, "vector", OLD_SYSTEM, [("vector", [1.0, 0.5]), extra[1], *old_data], (2,))
    for name, controls_text in ("dae", ""), ("dae_tol", f"{controls}, "):
        template = f"{name}(residual, [{{0}}, 2 * {{0}}]', [-{{1}} * {{0}}, 0]', 0.0, {{2}}, {controls_text}{{1}})"
        probe = _make_probe(name, "vector[]", DAE, [("real", 1.0), extra[0], times[1]], (2,))
        yield replace(probe, template=template)
    arguments = [("real", -0.5), ("real", 1.5), ("real[]", [0.7, 1.3]), *old_data]
    for suffix in ("", (6, "1e-8")):
        yield _make_probe("integrate_1d", "real", INTEGRAND, arguments, (3,), suffix)
    shards = [("vector[]", [[1.0, 2.0], [0.3, 0.4], [0.5, 0.9]]), ("real[][]", [[0.3, 0.6]] * 3)]
    yield _make_probe("map_rect", "vector", SHARD, [extra[1], *shards, ("int[][]", [[2], [1], [2]])], (2,))
    for value_type in VALUE_TYPES:
        if count_axes(value_type) <= 2:
            yield _make_argument_probe(value_type)


def _make_argument_probe(value_type):
    shape = (3, 2)[: count_axes(value_type)]
    name = "rate_" + value_type.replace("[]", "s")
    total = format_loops(shape, "total = total / 2 + k@;")
    function = f"""vector {name}(real t, vector y, {format_unsized_type(value_type)} k) {{
      real total = 0; {total} return -0.1 * total * y; }}"""
    values = np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape) * (1 if is_integer(value_type) else 0.3)
    arguments = [("vector", [1.0, 0.5]), ("real", 0.1), ("real[]", [0.5, 1.0]), (value_type, values)]
    probe = _make_probe("ode_rk45", "vector[]", function, arguments)
    varying = () if is_integer(value_type) else (Form("solver argument", (value_type, "varying")),)
    return replace(probe, form=Form("solver argument", (value_type, "constant")), extra_forms=varying)
