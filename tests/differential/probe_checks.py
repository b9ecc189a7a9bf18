"""Runs probes on stanli in each context, and compares values and gradients with CmdStan's."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from cutstan.engines.expression_types import resolve_builtin
from cutstan.engines.stanli.forms import VARYING
from differential.probe_inputs import Case, InputSearch
from differential.probe_reference import NO_REFERENCE, get_weights
from differential.probes import Probe, takes_varying_integers
from differential.runners import (
    CRASHED,
    SEED,
    CrashGuard,
    Outcome,
    are_close,
    call_in_subprocess,
    compare_both_modes,
    load_raw_stanli,
    set_stanli_switch,
)
from differential.stan_text import (
    count_axes,
    format_blocks,
    format_loops,
    format_sized_type,
    format_unsized_type,
    is_integer,
    to_unconstrained_order,
)

BATCH_SIZE, CASE_COUNT, MAX_CRASHES = 16, 3, 8
# stanli carries a later Stan Math, which approximates some derivatives differently and is more accurate in the tails.
GRADIENT_TOLERANCE, EDGE_TOLERANCE = 1e-4, 1e-5
# A function with more signatures gets every setting and case on a few of them. Each of the others gets a random
# setting in every context or, if the function is vectorized, in some.
MAX_EXHAUSTIVE_SIGNATURES, REPRESENTATIVE_COUNT, SETTINGS_PER_VECTORIZED_SIGNATURE = 10, 3, 2
COMPILED, INTERPRETED = "STANLI_NO_INTERPRETER", "STANLI_WA_FORCE_INTERP"


class Setting(NamedTuple):
    context: str
    levels: str  # which real arguments are parameters: all, none, even or odd; or promoted: odd, with integer data
    switch: str = ""  # selects one of stanli's evaluators where it would choose for itself
    has_varying_integers: bool = False


SETTINGS = [
    Setting("D", "none"),
    Setting("D", "promoted"),
    *(Setting(context, levels) for context in "Mm" for levels in ("all", "none", "even", "odd", "promoted")),
    *(Setting(context, levels, COMPILED) for context in "Gg" for levels in ("all", "none", "odd", "promoted")),
    *(Setting(context, "none", INTERPRETED) for context in "Gg"),
    *(Setting("C", levels, COMPILED) for levels in ("all", "odd")),
    Setting("C", "all"),
    *(Setting(context, "all", "", True) for context in "MmC"),
    *(Setting(context, "all", COMPILED, True) for context in "Gg"),
]


class Use(NamedTuple):
    """A probe within a program, with the declared type of each argument and the indices of the parameters."""

    probe: Probe
    case: Case
    types: tuple
    parameters: tuple


def _make_use(probe, case, setting):
    """None if the setting does not apply."""
    data_indices = probe.data_indices if setting.context in "MmC" else ()
    choose = {"all": lambda i: True, "none": lambda i: False, "even": lambda i: i % 2 == 0}.get(
        setting.levels, lambda i: i % 2 == 1 and setting.context != "D"
    )
    reals = [index for index, text in enumerate(probe.arguments) if not is_integer(text) and index not in data_indices]
    parameters, types = tuple(filter(choose, reals)), probe.arguments
    if setting.levels == "promoted":
        types = tuple(
            text.replace("real", "int") if index not in parameters and (value == value.round()).all() else text
            for index, (text, value) in enumerate(zip(probe.arguments, case.values, strict=True))
        )
        if types == probe.arguments or resolve_builtin(probe.form.name, types)[0] != probe.form:
            return None
    is_redundant = setting.levels in ("even", "odd") and len(parameters) in (0, len(reals))
    is_constant_term = not probe.is_exact and not parameters
    if is_redundant or is_constant_term or (probe.fixes_levels and setting.levels != "all"):
        return None
    if setting.has_varying_integers and not takes_varying_integers(probe):
        return None
    return Use(probe, case, types, parameters)


def _format_program(uses, setting):
    """Every size is data, so one compilation serves all cases. `gate` is 1, but stanli cannot know that."""
    blocks, context = defaultdict(list), setting.context
    blocks["parameters"].append("real gate;")
    setup, body, formals = [], [], []
    for number, (probe, _, types, parameters) in enumerate(uses):
        operands = []
        for index, text in enumerate([*types, probe.result]):
            name = f"a{number}_{index}"
            sizes = [f"{name}_size{axis}" for axis in range(count_axes(text))]
            blocks["data"] += [f"int {size};" for size in sizes]
            if index == len(types):
                break
            blocks["parameters" if index in parameters else "data"].append(f"{format_sized_type(text, sizes)} {name};")
            formals += [("data ", "int", size) for size in sizes]
            formals.append(("" if index in parameters else "data ", text, name))
            if setting.has_varying_integers and is_integer(text):
                setup.append(f"{format_sized_type(text, sizes)} {name}v;")
                setup.append(format_loops(sizes, f"{name}v@ = {name}@ + (gate < 0);"))
                name += "v"
            operands.append(name)
        result, declared = f"r{number}", format_sized_type(probe.result, sizes)
        statement = probe.template.format(*operands, r=result)
        statement = statement if probe.is_term or "{r}" in probe.template else f"{result} = {statement};"
        if probe.is_term:
            body.append(statement)
        elif context in "MmC":
            weights = format_sized_type("real" + "[]" * len(sizes), sizes)
            blocks["parameters"].append(f"{weights} w{number};")
            formals += [*(("data ", "int", size) for size in sizes), ("", "real" + "[]" * len(sizes), f"w{number}")]
            total = "total" if context == "C" else "target"
            body += [f"{declared} {result};", statement, format_loops(sizes, f"{total} += w{number}@ * {result}@;")]
        else:
            setup.append(f"{declared} {result};")
            body.append(statement)
            if context == "D":
                blocks["generated_quantities"].append(f"{declared} {result}_copy = {result};")
    blocks["functions"] = list(dict.fromkeys(use.probe.functions for use in uses))
    if context == "C":
        declared = "".join(f", {level}{format_unsized_type(text)} {name}" for level, text, name in formals)
        header = f"vector rate(real t, vector y, real gate{declared}) {{ real total = 0;"
        blocks["functions"] += [header, *setup, *body, "return [total]'; }"]
        actual = "".join(f", {name}" for *_, name in formals)
        blocks["model"] = [f"target += ode_rk45(rate, [0]', 0, {{1.0}}, gate{actual})[1, 1];"]
    else:
        block = {"D": "transformed_data", "M": "model", "G": "generated_quantities"}[context.upper()]
        blocks[block] = [*setup, *(["if (gate > 0) {", *body, "}"] if context.islower() else body)]
    return format_blocks(**blocks)


def _project_gradient(gradient, generator):
    """Only directions that keep a structured argument valid have a defined derivative."""
    if generator in ("covariance", "correlation"):
        return np.tril(gradient + gradient.swapaxes(-1, -2), -(generator == "correlation"))
    return np.tril(gradient) if generator.endswith("factor") else gradient


class _Evaluation:
    """The data and the point for a list of uses, and the comparison of a model on them."""

    def __init__(self, uses, setting):
        self.uses, self.setting = uses, setting
        self.data, self.outputs = {}, {}
        for number, (_, case, types, parameters) in enumerate(uses):
            result = case.expected.value if case.expected else np.zeros(())
            for index, value in enumerate([*case.values, result]):
                self.data |= {f"a{number}_{index}_size{axis}": size for axis, size in enumerate(value.shape)}
                if index < len(types) and index not in parameters:
                    self.data[f"a{number}_{index}"] = value.astype(int) if is_integer(types[index]) else value
            if setting.context in "DGg":
                self.outputs[f"r{number}" + "_copy" * (setting.context == "D")] = result.size

    def _make_point(self, cases):
        parts = [np.ones(1)]
        for use, case in zip(self.uses, cases, strict=True):
            parts += [to_unconstrained_order(use.types[index], case.values[index]) for index in use.parameters]
            if self.setting.context in "MmC" and not use.probe.is_term:
                parts.append(get_weights(case.expected.value.shape if case.expected else ()).ravel())
        return np.concatenate(parts)

    def agrees(self, model, redraw):
        cases = [use.case for use in self.uses]
        q, tolerance = self._make_point(cases), self.uses[0].probe.tolerance
        tolerance = tolerance if all(case.has_derivative for case in cases) else EDGE_TOLERANCE
        if self.outputs:
            row = model.write(q, SEED)
            if cases[0].expected is None:
                return row is None or not np.isfinite(row).all()
            parts = [] if row is None else np.split(row, np.cumsum(list(self.outputs.values()))[:-1])
            expected = [case.expected.value.ravel("F") for case in cases]
            return row is not None and all(map(are_close, parts, expected, [tolerance] * len(parts)))
        value, gradient = model.log_density(q)
        if cases[0].expected is None or not np.isfinite(value):
            return cases[0].expected is None and not np.isfinite(value)
        if self.uses[0].probe.is_term:
            total = sum(case.expected.value for case in cases)
            if not self.uses[0].probe.is_exact:
                others = [redraw(use.probe, use.case, use.parameters) for use in self.uses]
                value -= model.log_density(self._make_point(others))[0]
                total -= sum(case.expected.value for case in others)
            if not are_close(value, total, max(tolerance, 1e-7)):
                return False
        return self._has_expected_gradient(gradient, tolerance)

    def _has_expected_gradient(self, gradient, tolerance):
        """The derivative by a result's weights is that result."""
        offset = 1
        for probe, case, types, parameters in self.uses:
            for index in parameters:
                value = case.values[index]
                order = to_unconstrained_order(types[index], np.arange(value.size).reshape(value.shape))
                actual = np.empty(value.size)
                actual[order] = gradient[offset : offset + value.size]
                offset += value.size
                expected = np.asarray(case.expected.gradients[index]) / (get_weights(()) if probe.is_term else 1)
                generator = case.generators[index] if case.generators else ""
                pair = [_project_gradient(array, generator) for array in (actual.reshape(value.shape), expected)]
                is_defined = case.has_derivative and np.isfinite(expected).all()
                if is_defined and not are_close(*pair, GRADIENT_TOLERANCE):
                    return False
            if not probe.is_term:
                expected = case.expected.value.ravel()
                if not are_close(gradient[offset : offset + expected.size], expected, tolerance):
                    return False
                offset += expected.size
        return True


def _get_crash_key(values):
    """Most crashes are on empty containers."""
    return any(value.size == 0 for value in values)


def _is_vectorized(probe):
    return (probe.reference or probe).broadcasts


def _has_containers(probe):
    return any(map(count_axes, probe.arguments))


class GroupCheck:
    """Checks probes of one function. `differences` has an example for each form and context that differs."""

    def __init__(self, reference, seed, load=load_raw_stanli, guard=None):
        self._reference, self._load, self._guard = reference, load, guard or CrashGuard()
        self._rng = np.random.default_rng(seed)
        self._search = InputSearch(self._evaluate_reference, self._rng)
        self.outcomes, self.differences, self.comparison_count = {}, {}, 0

    def _evaluate_reference(self, probe, values):
        result = self._guard.call(
            lambda: self._reference.evaluate(probe, values), ("reference", _get_crash_key(values))
        )
        return NO_REFERENCE if result is CRASHED else result

    def run(self, probes, settings=SETTINGS):
        probes = sorted(
            filter(self._reference.has_probe, probes), key=lambda probe: sum(map(count_axes, probe.arguments))
        )
        representatives = probes
        if len(probes) > MAX_EXHAUSTIVE_SIGNATURES and (probes[0].make_input or _is_vectorized(probes[-1])):
            chosen = self._rng.choice(len(probes), REPRESENTATIVE_COUNT - 2)
            representatives = list(dict.fromkeys(probes[index] for index in (0, -1, *chosen)))
        cases = {probe: self._search.find_cases(probe, CASE_COUNT, probe in representatives) for probe in probes}
        probes = [probe for probe in probes if cases[probe]]
        selected = defaultdict(list)
        for probe in probes:
            for setting, uses in self._select_uses(probe, cases[probe], settings, probe in representatives):
                selected[setting].append(uses)
        size = 1 if any(probe.is_random or probe.functions for probe in probes) else BATCH_SIZE
        for setting, uses in selected.items():
            for start in range(0, len(uses), size):
                self._check_batch(uses[start : start + size], setting, probes)
        self._check_domains([probe for probe in probes if probe in representatives], probes, cases, settings)
        return self

    def _select_uses(self, probe, cases, settings, is_representative):
        """The settings in which to compare a probe, each with the uses of its cases."""
        options = defaultdict(list)
        for setting in (setting for setting in settings if setting.context in probe.contexts):
            uses = [use for case in cases if (use := _make_use(probe, case, setting))]
            if uses:
                is_uniform = setting.levels in ("all", "none") and not setting.has_varying_integers
                options[setting._replace(levels="")].append(
                    (setting, uses if is_uniform or probe.make_input else uses[:2])
                )
        groups = list(options.values())
        if is_representative:
            return [option for group in groups for option in group]
        chosen = [group[self._rng.integers(len(group))] for group in groups]
        if _is_vectorized(probe):
            return [chosen[index] for index in self._rng.permutation(len(chosen))[:SETTINGS_PER_VECTORIZED_SIGNATURE]]
        return chosen

    def _check_domains(self, representatives, probes, cases, settings):
        """A check of its domain that a function omits is taken to be missing from all its signatures."""
        scalar = [probe for probe in representatives if not count_axes(probe.result) and not probe.make_input]
        for probe in dict.fromkeys(scalar[:1] + scalar[-1:]):
            for case in self._search.find_invalid_cases(probe, cases[probe][0]):
                has_nan = any(np.isnan(value).any() for value in case.values)
                for setting in settings:
                    # A solver rejects NaN itself.
                    is_applicable = setting.context in probe.contexts and not (has_nan and setting.context == "C")
                    use = is_applicable and setting.levels in ("all", "none") and _make_use(probe, case, setting)
                    if use and self._compare([use], setting) is Outcome.DIFFERS:
                        for other in self._get_relatives(probe, probes) if case.expected else probes:
                            self._record(other, setting, Outcome.DIFFERS, use)

    def _check_batch(self, uses_by_probe, setting, family):
        """Compares the probes together, and one by one where they do not all agree."""
        for index in range(max(map(len, uses_by_probe))):
            uses = [uses[index] for uses in uses_by_probe if index < len(uses)]
            outcomes = [Outcome.AGREES] * len(uses)
            if len(uses) == 1 or self._compare(uses, setting) is not Outcome.AGREES:
                outcomes = [self._compare([use], setting) for use in uses]
            for use, outcome in zip(uses, outcomes, strict=True):
                if self.outcomes.get(self._get_key(use.probe, setting), -1) < outcome or use.probe.extra_forms:
                    for probe in self._get_relatives(use.probe, family):
                        self._record(probe, setting, outcome, use)
            if index == 0 and max(outcomes) is Outcome.REFUSED:
                return

    def _get_relatives(self, probe, family):
        """The signatures of a vectorized function that take containers share one implementation, and one outcome."""
        if not _is_vectorized(probe) or not _has_containers(probe):
            return [probe]
        return [other for other in family if _is_vectorized(other) and _has_containers(other)]

    def _compare(self, uses, setting):
        self.comparison_count += len(uses)
        text, evaluation = _format_program(uses, setting), _Evaluation(uses, setting)

        def compare():
            with set_stanli_switch(setting.switch):
                return compare_both_modes(
                    lambda optimizes: self._load(text, evaluation.data, evaluation.outputs, optimizes),
                    lambda model: evaluation.agrees(model, self._search.redraw),
                    setting == Setting("M", "all"),
                    uses[0].case.expected is not None and self._load is load_raw_stanli,
                )

        outcome = self._guard.call(compare, ("stanli", _get_crash_key([v for use in uses for v in use.case.values])))
        return Outcome.DIFFERS if outcome is CRASHED else outcome

    def _get_key(self, probe, setting, form=None):
        form = form or probe.form
        return form._replace(name=form.name + VARYING * setting.has_varying_integers), setting.context

    def _record(self, probe, setting, outcome, use):
        if setting.has_varying_integers and not takes_varying_integers(probe):
            return
        for form in (probe.form, *probe.extra_forms):
            key = self._get_key(probe, setting, form)
            self.outcomes[key] = max(outcome, self.outcomes.get(key, Outcome.REFUSED))
            if outcome is Outcome.DIFFERS:
                self.differences.setdefault(key, (setting, use.probe.form, use.case))


def check_group(reference, probes, seed, load=load_raw_stanli, settings=SETTINGS):
    """The outcome for each form and context, the differences, and the number of comparisons.

    After a crash the group runs again, with calls like the one that crashed in subprocesses.
    """
    guard = CrashGuard()

    def check():
        result = GroupCheck(reference, seed, load, guard).run(probes, settings)
        return result.outcomes, result.differences, result.comparison_count

    for _ in range(MAX_CRASHES):
        if (result := call_in_subprocess(check, 600)) is not CRASHED:
            return result
        guard.record_crash()
    print(f"  {probes[0].form.name} crashes too often, and stays unverified", flush=True)
    return {}, {}, 0
