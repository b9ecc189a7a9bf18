"""Places each random snippet in every block that allows it, and compares stanli's results with CmdStan's."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cutstan.engines.rewrites import has_call
from cutstan.engines.stanli.variants import get_variants
from cutstan.errors import CutstanError
from cutstan.syntax.ast import Assignment, Block, Call, CallStatement, Function, Name
from cutstan.syntax.parser import parse
from cutstan.syntax.printer import format_stan_program
from cutstan.syntax.traversal import get_assigned_roots, rewrite
from differential.probe_checks import GRADIENT_TOLERANCE
from differential.random_programs import DATA, PARAMETERS, generate_snippet
from differential.runners import (
    CRASHED,
    SEED,
    Outcome,
    are_close,
    call_in_subprocess,
    compare_both_modes,
    compile_batches,
    load_product,
    load_reference,
    set_stanli_switch,
)
from differential.stan_text import format_blocks

BATCH_SIZE, POINT_COUNT, DATA_POINT_COUNT, TOLERANCE = 500, 10, 3, 1e-8
MAX_GRADIENT = 1e6
_rng = np.random.default_rng(0)
DATA_VALUES = {
    **{"N": 4, "c": 0.6, "d": np.array([0.8, -1.1, 0.35, 1.7]), "X": _rng.normal(size=(4, 3))},
    **{"idx": np.array([3, 1, 3, 4]), "table": np.array([[2, 4, 1, 1], [4, 3, 2, 3]])},
    **{"long_d": _rng.normal(size=40), "long_idx": _rng.integers(1, 5, 40)},
}
PLACEMENTS = {
    "value": ("model", "transformed parameters", "generated quantities", "interpreter", "transformed data", "solver"),
    "density": ("model", "_lp function"),
    "random": ("generated quantities", "interpreter"),
}


class Result(NamedTuple):
    seed: int
    placement: str
    outcome: Outcome
    unverified: frozenset  # the forms, with their contexts, that the table lacked


def _format_body(snippet):
    return " ".join([*snippet.declarations, snippet.statements, snippet.sums])


def _format_reference(snippets):
    """Stan's semantics are the same in every block, so CmdStan computes each snippet in one."""

    def format_cases(is_random):
        selected = {seed: snippet for seed, snippet in snippets.items() if (snippet.kind == "random") == is_random}
        return [f"if (which == {seed}) {{ {_format_body(snippet)} }}" for seed, snippet in selected.items()]

    return format_blocks(
        functions=[snippet.functions for snippet in snippets.values()],
        data=["int which;", DATA],
        parameters=[PARAMETERS, "real w;"],
        model=["real out = 0;", *format_cases(False), "target += w * out;"],
        generated_quantities=["real out = 0;", *format_cases(True)],
    )


def format_placement(snippet, placement):
    blocks = {"functions": [snippet.functions], "data": [DATA], "parameters": [PARAMETERS, "real w;"]}
    body, start, add = _format_body(snippet), "real out = 0;", "target += w * out;"
    formals = "real a, real b, vector v, matrix P, int N, real c, vector d, matrix X, array[] int idx, "
    formals += "array[,] int table, vector long_d, array[] int long_idx"
    actual = ", ".join(formal.split()[-1] for formal in formals.split(", "))
    if placement == "_lp function":
        blocks["functions"].append(f"real body_lp({formals}) {{ {start} {body} return out; }}")
        blocks |= {"transformed_parameters": [f"real out = body_lp({actual});"], "model": [add]}
    elif placement == "model":
        blocks["model"] = [start, body, add]
    elif placement == "transformed parameters":
        has_integers = "int t" in body
        blocks |= {"transformed_parameters": [start, f"{{ {body} }}" if has_integers else body], "model": [add]}
    elif placement == "transformed data":
        blocks |= {"data": [DATA, PARAMETERS], "parameters": ["real w;"], "model": [start, snippet.sums, add]}
        blocks["transformed_data"] = [*snippet.declarations, snippet.statements]
        blocks["generated_quantities"] = [start, snippet.sums]
    elif placement == "solver":
        blocks["functions"].append(f"vector rate(real t, vector y, {formals}) {{ {start} {body} return [out]'; }}")
        blocks["model"] = [f"target += w * ode_rk45(rate, [0]', 0, {{1.0}}, {actual})[1, 1];"]
    else:
        blocks["generated_quantities"] = [start, body]
    return format_blocks(**blocks)


def _evaluate_reference(library, seed, snippet, points):
    """For each point the log density, its gradient and `out`; or None where Stan rejects it."""
    model, results = load_reference(library, DATA_VALUES | {"which": seed}, {"out": 1}), []
    for q in points:
        if snippet.kind == "random":
            row = model.write(q, SEED)
            results.append(None if row is None else (0, None, row))
        else:
            value, gradient = model.log_density(q)
            results.append((value, gradient, gradient[-1:]) if np.isfinite(value) else None)
            if np.isfinite(value) and not np.abs(gradient).max() < MAX_GRADIENT:
                raise CutstanError("The snippet magnifies rounding errors too much to be compared.")
    return results


def _agrees(model, points, expected, has_density, has_output):
    offsets = []
    for q, result in zip(points, expected, strict=True):
        if has_output:
            row = model.write(q, SEED)
            if (row is None) != (result is None) or (result and not are_close(row, result[2], TOLERANCE)):
                return False
        if has_density:
            value, gradient = model.log_density(q)
            if np.isfinite(value) != (result is not None):
                return False
            if result:
                offsets.append(value - result[0])
                is_same_gradient = np.abs(gradient - result[1][-len(gradient) :]).max() <= GRADIENT_TOLERANCE * (
                    1 + np.abs(result[1]).max()
                )
                if not is_same_gradient or abs(offsets[-1] - offsets[0]) > TOLERANCE * (10 + abs(value)):
                    return False
    return True


def _check_placement(text, placement, points, expected):
    has_density = placement not in ("generated quantities", "interpreter")
    outputs = {} if placement in ("model", "solver") else {"out": 1}
    runs = [(DATA_VALUES, points, expected)]
    if placement == "transformed data":
        valid = [(q, result) for q, result in zip(points, expected, strict=True) if result][:DATA_POINT_COUNT]
        runs = [
            (DATA_VALUES | {"a": q[0], "b": q[1], "v": q[2:6], "P": q[6:18].reshape(3, 4).T}, [q[-1:]], [result])
            for q, result in valid
        ]
    with set_stanli_switch("STANLI_WA_FORCE_INTERP" if placement == "interpreter" else ""):
        return max(
            (
                compare_both_modes(
                    lambda optimizes, data=data: load_product(text, data, outputs, optimizes),
                    lambda model, run=run: _agrees(model, *run, has_density, bool(outputs)),
                )
                for data, *run in runs
            ),
            default=Outcome.REFUSED,
        )


def check_snippet(library, seed, admits, placements=None):
    """`admits` says which forms to run although the table lacks them."""
    snippet = generate_snippet(seed)
    points = np.random.default_rng(seed).normal(0, 0.8, (POINT_COUNT, 19))
    try:
        expected = _evaluate_reference(library, seed, snippet, points)
    except CutstanError:
        return []
    results = []
    for placement in PLACEMENTS[snippet.kind] if placements is None else placements:
        text = format_placement(_add_print_statements(snippet) if seed % 10 == 0 else snippet, placement)
        outcome, unverified = _check_admitted(text, placement, points, expected, admits)
        if outcome is Outcome.DIFFERS and snippet.kind == "random":
            retried, _ = _check_admitted(_use_every_random_number(text), placement, points, expected, lambda *_: True)
            outcome = Outcome.AGREES if retried is Outcome.AGREES else outcome
        results.append(Result(seed, placement, outcome, unverified))
    return results


def _check_admitted(text, placement, points, expected, admits):
    variant = get_variants(text, frozenset(), frozenset(() if placement in ("model", "solver") else ["out"])).direct
    unverified = frozenset(variant.unverified)
    variant.unverified = {use: None for use in unverified if not admits(*use)}
    outcome = _check_placement(text, placement, points, expected)
    variant.unverified = dict.fromkeys(unverified)
    return outcome, unverified


def _add_print_statements(snippet):
    """They change no value, so CmdStan's results stay as they are."""
    return replace(snippet, statements='print("a is ", a); ' + snippet.statements.replace(") { ", ") { print(v); "))


def _use_every_random_number(text):
    """stanc removes a draw that is never read. That changes the later numbers, but not their distribution."""

    def print_target(statement):
        if type(statement) is Function:  # a draw may be an argument that is never read
            arguments = tuple(Name(argument.name) for argument in statement.arguments)
            return replace(statement, body=(CallStatement(Call("print", arguments)), *statement.body))
        if type(statement) is not Assignment or not has_call(statement, "_rng"):
            return statement
        return Block((statement, CallStatement(Call("print", tuple(map(Name, get_assigned_roots(statement.target)))))))

    return format_stan_program(rewrite(parse(text), print_target))[0]


def compile_snippets(seeds, jobs=1):
    starts = range(0, len(seeds), BATCH_SIZE)
    batches = [{seed: generate_snippet(seed) for seed in seeds[start : start + BATCH_SIZE]} for start in starts]
    return compile_batches(batches, _format_reference, jobs)


def check_snippets(libraries, admits=lambda *_: False):
    """A crash counts as a difference. `libraries` is from compile_snippets."""

    def check_seeds(seeds, placements=None):
        return call_in_subprocess(
            lambda: [result for seed in seeds for result in check_snippet(libraries[seed], seed, admits, placements)],
            5 + len(seeds),
        )

    if (results := check_seeds(list(libraries))) is not CRASHED:
        return results
    if len(libraries) > 1:
        items = list(libraries.items())
        halves = items[: len(items) // 2], items[len(items) // 2 :]
        return [result for half in halves for result in check_snippets(dict(half), admits)]
    [seed], results = libraries, []
    if call_in_subprocess(lambda: check_snippet(libraries[seed], seed, admits, placements=()), 10) is CRASHED:
        return []  # CmdStan itself crashes
    for placement in PLACEMENTS[generate_snippet(seed).kind]:
        if (result := check_seeds([seed], [placement])) is CRASHED:
            text = format_placement(generate_snippet(seed), placement)
            outputs = frozenset(() if placement in ("model", "solver") else ["out"])
            unverified = frozenset(get_variants(text, frozenset(), outputs).direct.unverified)
            result = [Result(seed, placement, Outcome.DIFFERS, unverified)]
        results += result
    return results
