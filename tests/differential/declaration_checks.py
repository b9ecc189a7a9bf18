"""Compares the transforms of parameters, and the checks of declared constraints, for every kind of declaration."""

from itertools import product
from typing import NamedTuple

import numpy as np

from cutstan.analysis.passes.type_inference import CORE_RANK
from cutstan.engines.form_table import Form
from cutstan.errors import CutstanError
from differential.probe_inputs import GENERATORS
from differential.runners import (
    CRASHED,
    Outcome,
    are_close,
    call_in_subprocess,
    compare_both_modes,
    compile_batches,
    load_raw_stanli,
    load_reference,
    make_reference_target,
    set_stanli_switch,
)
from differential.stan_text import format_blocks, format_loops, format_sized_type, to_unconstrained_order

BATCH_SIZE = 160
# The declared sizes, the type without its constraint, and the generator of valid values.
STRUCTURED_TYPES = {
    "simplex": ((3,), "vector", "simplex"),
    "ordered": ((3,), "vector", "ordered"),
    "positive_ordered": ((3,), "vector", "ordered"),
    "unit_vector": ((3,), "vector", "unit vector"),
    "sum_to_zero_vector": ((3,), "vector", "centered"),
    "cov_matrix": ((3,), "matrix", "covariance"),
    "corr_matrix": ((3,), "matrix", "correlation"),
    "cholesky_factor_corr": ((3,), "matrix", "correlation factor"),
    "cholesky_factor_cov": ((3, 3), "matrix", "covariance factor"),
    "sum_to_zero_matrix": ((3, 3), "matrix", "centered"),
    "row_stochastic_matrix": ((3, 3), "matrix", "simplex"),
    "column_stochastic_matrix": ((3, 3), "matrix", "column simplex"),
}
BOUND_SETS = ("lower", "upper", "lower+upper", "offset", "multiplier", "offset+multiplier")


class Declared(NamedTuple):
    role: str  # parameter or constraint
    kind: str
    rank: int
    bounds: str
    container_bounds: tuple[bool, ...] = ()  # for each bound, whether it has the variable's shape
    sizes: tuple[int, ...] = ()

    @property
    def base_type(self):
        return STRUCTURED_TYPES.get(self.kind, (0, self.kind))[1] + "[]" * self.rank

    @property
    def shape(self):
        core = (self.sizes[0], self.sizes[-1]) if self.base_type.startswith("matrix") else self.sizes
        return (2, 3, 2)[: self.rank] + core

    def get_form(self, is_varying):
        bound_kind = "varying " * is_varying + ("container" if any(self.container_bounds) else "scalar")
        return Form(self.role, (self.kind + "[]" * self.rank, self.bounds, bound_kind))

    def list_bounds(self):
        """The keyword, the variable, the type and the shape of each bound."""
        scalar = "int" if self.kind == "int" else "real"
        return [
            (keyword, f"bound{index}", self.base_type if is_container else scalar, self.shape if is_container else ())
            for index, (keyword, is_container) in enumerate(
                zip(self.bounds.split("+"), self.container_bounds, strict=False)
            )
        ]

    def format_type(self, bound_values, outer=()):
        """`outer` adds a first axis."""
        bounds = ", ".join(f"{bound[0]}={value}" for bound, value in zip(self.list_bounds(), bound_values, strict=True))
        array_sizes = ", ".join(map(str, (*outer, *self.shape[: self.rank])))
        sizes = f"[{', '.join(map(str, self.sizes))}]" if self.sizes else ""
        return (f"array[{array_sizes}] " if array_sizes else "") + self.kind + (f"<{bounds}>" if bounds else "") + sizes


def list_declarations():
    declarations = []
    for role, rank in product(("parameter", "constraint"), range(3)):
        for kind, (sizes, *_) in STRUCTURED_TYPES.items():
            declarations.append(Declared(role, kind, rank, "none", (), sizes))
        if role == "parameter":
            declarations.append(Declared(role, "cholesky_factor_cov", rank, "none", (), (4, 2)))
        for (kind, axis_count), bounds in product(CORE_RANK.items(), BOUND_SETS):
            if kind == "int" and (role == "parameter" or bounds not in BOUND_SETS[:3]):
                continue
            for container_bounds in product((False, True)[: 1 + (axis_count + rank > 0)], repeat=bounds.count("+") + 1):
                declarations.append(Declared(role, kind, rank, bounds, container_bounds, (4, 2)[:axis_count]))
    for kind, bounds in product(("int", "real"), BOUND_SETS[:3]):
        declarations.append(Declared("constraint", kind, 3, bounds, (False,) * (bounds.count("+") + 1)))
    return declarations


def _format_terms(declared, name):
    weight = " + ".join(["0.3", *(f"{axis + 1}.1 * i{axis}" for axis in range(len(declared.shape)))])
    return format_loops(declared.shape, f"target += sin({weight}) * {name}@;")


def _format_reference(declarations):
    """Each variable has an extra first axis, whose length is 1 if it is the chosen one and else 0."""
    blocks = {"data": ["int which;"], "transformed_data": [], "parameters": [], "model": []}
    for number, declared in declarations.items():
        count, values = f"which == {number}", []
        block = "parameters" if declared.role == "parameter" else "data"
        for _, name, bound_type, shape in declared.list_bounds():
            blocks[block].append(f"{format_sized_type(bound_type + '[]', (count, *shape))} {name}_{number};")
            values.append(f"{name}_{number}" if shape else f"sum({name}_{number})")
        blocks[block].append(f"{declared.format_type(values, (count,))} x_{number};")
        if declared.role == "parameter":
            blocks["model"].append(f"if ({count}) {_format_terms(declared, f'x_{number}[1]')}")
    return format_blocks(**blocks)


def _draw_bounds(declared, rng, is_infinite):
    """Lower bounds lie in (-2, -1) and upper ones in (1, 2)."""
    values = {}
    for keyword, name, bound_type, shape in declared.list_bounds():
        value = rng.uniform(1, 2, shape) * (-1 if keyword in ("lower", "offset") else 1)
        if is_infinite and keyword in ("lower", "upper") and declared.kind != "int":
            value = np.where(rng.random(shape) < 0.5, value * np.inf, value)
        values[name] = np.asarray(value).round().astype(int) if bound_type.startswith("int") else np.asarray(value)
    return values


def _declare_bounds(declared):
    return [f"{format_sized_type(bound_type, shape)} {name};" for _, name, bound_type, shape in declared.list_bounds()]


def _flatten_bounds(declared, bounds):
    return [to_unconstrained_order(bound_type, bounds[name]) for _, name, bound_type, _ in declared.list_bounds()]


def _check_parameter(declared, library, number, rng, load):
    size, names = int(np.prod(declared.shape)), [bound[1] for bound in declared.list_bounds()]
    target = make_reference_target(library, {"which": number}, {f"x_{number}": size})
    reference = target.borrow()
    for is_varying, is_infinite in [(False, False), (False, True), (True, False)][: 3 if names else 1]:
        bounds = _draw_bounds(declared, rng, is_infinite)
        prefix = np.concatenate([[], *_flatten_bounds(declared, bounds)])
        blocks = {"data": [], "parameters": [], "model": [_format_terms(declared, "x")]}
        blocks["parameters" if is_varying else "data"] += _declare_bounds(declared)
        blocks["parameters"].append(f"{declared.format_type(names)} x;")
        points = [np.append(prefix, rng.normal(size=target.dimension - len(prefix))) for _ in range(3)]
        skipped = 0 if is_varying else len(prefix)

        def agrees(model, points=points, skipped=skipped):
            for q in points:
                (value, gradient), expected = model.log_density(q[skipped:]), reference.log_density(q)
                row = model.write(q[skipped:], 1)
                is_same_density = are_close(value, expected[0], 1e-9) and are_close(
                    gradient, expected[1][skipped:], 1e-7
                )
                if not is_same_density or row is None or not are_close(row, reference.write(q, 1), 1e-9):
                    return False
            return True

        text, data = format_blocks(**blocks), {} if is_varying else bounds
        for switch in ("", "STANLI_WA_FORCE_INTERP"):
            with set_stanli_switch(switch):
                outcome = compare_both_modes(lambda mode, t=text, d=data: load(t, d, {"x": size}, mode), agrees)
            yield from (((declared.get_form(is_varying), context), outcome) for context in "MG")


def _draw_constrained_values(declared, rng):
    """A valid value, and others of which most are not."""
    if declared.kind in STRUCTURED_TYPES:
        valid = GENERATORS[False][STRUCTURED_TYPES[declared.kind][2]](rng, declared.shape)
        valid = valid - valid.mean(axis=-2, keepdims=True) if declared.kind == "sum_to_zero_matrix" else valid
    else:
        valid = np.asarray(
            rng.integers(-1, 2, declared.shape) if declared.kind == "int" else rng.uniform(-1, 1, declared.shape)
        )
    values = [valid, -valid, 3 * valid]
    for change in (7, -7, *([] if declared.kind == "int" else [np.nan])):
        values.append(valid.copy())
        values[-1].flat[rng.integers(valid.size)] += change
    return values


def _check_constraint(declared, library, number, rng, load):
    bounds, names = _draw_bounds(declared, rng, False), [bound[1] for bound in declared.list_bounds()]
    source, checked = f"{format_sized_type(declared.base_type, declared.shape)} raw;", declared.format_type(names)
    is_integer = declared.kind == "int"
    # The block of the checked variable, its context, and whether its value and its bounds are parameters.
    settings = [("data", "D", False, False), ("transformed_data", "D", False, False)]
    settings += [("generated_quantities", "G", False, False)]
    for is_varying in () if is_integer else (False, True)[: 1 + bool(names)]:
        settings += [("transformed_parameters", "M", True, is_varying), ("generated_quantities", "G", True, is_varying)]
    for value in _draw_constrained_values(declared, rng):
        data = {f"{name}_{number}": array[None] for name, array in (bounds | {"x": value}).items()}
        try:
            is_valid = load_reference(library, data | {"which": number}, {}) is not None
        except CutstanError:
            is_valid = False
        for block, context, is_parameter, is_varying in settings:
            blocks = {"data": [], "parameters": ["real gate;"], "generated_quantities": []}
            blocks["parameters" if is_varying else "data"] += _declare_bounds(declared)
            blocks["parameters" if is_parameter else "data"].append(source)
            blocks.setdefault(block, []).append(f"{checked} x{'' if block == 'data' else ' = raw'};")
            blocks["generated_quantities"].append("real out = gate;")
            parts = [[1], *(_flatten_bounds(declared, bounds) if is_varying else [])]
            q = np.concatenate([*parts, to_unconstrained_order(declared.base_type, value) if is_parameter else []])
            for switch in ("", "STANLI_WA_FORCE_INTERP") if context == "G" else ("",):
                try:
                    with set_stanli_switch(switch):
                        model = load(format_blocks(**blocks), bounds | {"raw": value, "x": value}, {"out": 1}, False)
                    is_accepted = (
                        np.isfinite(model.log_density(q)[0]) if context == "M" else model.write(q, 1) is not None
                    )
                    outcome = Outcome.AGREES if is_accepted == is_valid else Outcome.DIFFERS
                except (CutstanError, RuntimeError):
                    outcome = Outcome.REFUSED
                if is_valid or outcome is Outcome.DIFFERS:
                    yield (declared.get_form(is_varying), context), outcome


def check_declarations(declarations, seed, load=load_raw_stanli, jobs=1):
    """The outcome for each form and context."""
    numbered = list(enumerate(declarations))
    batches = [dict(numbered[start : start + BATCH_SIZE]) for start in range(0, len(numbered), BATCH_SIZE)]
    outcomes = {}
    for number, library in compile_batches(batches, _format_reference, jobs).items():
        declared, rng = declarations[number], np.random.default_rng([seed, number])
        check = _check_parameter if declared.role == "parameter" else _check_constraint
        results = call_in_subprocess(lambda: list(check(declared, library, number, rng, load)), 60)  # noqa: B023
        if results is CRASHED:
            results = [((declared.get_form(flag), code), Outcome.DIFFERS) for flag in (False, True) for code in "DMG"]
        for key, outcome in results:
            outcomes[key] = max(outcome, outcomes.get(key, Outcome.REFUSED))
    return outcomes
