"""Finds inputs for a probe by trying kinds of value and shapes on CmdStan."""

from typing import NamedTuple

import numpy as np

from cutstan.syntax.precedence import CONDITIONAL_BAR_SUFFIXES
from differential.probe_reference import MAX_RESULT_SIZE, NO_REFERENCE, Expected
from differential.stan_text import count_axes, is_integer

SEARCH_ATTEMPTS, SHAPE_ATTEMPTS, LONG = 400, 25, 40  # stanli has separate kernels for over 32 elements
MIN_LOG_PROBABILITY = -20  # per element


def _make_covariance(rng, shape):
    factor = rng.normal(size=shape)
    return factor @ factor.swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1])


def _make_correlation(rng, shape):
    covariance = _make_covariance(rng, shape)
    scales = np.sqrt(np.einsum("...ii->...i", covariance))
    return covariance / (scales[..., None] * scales[..., None, :])


def _normalize(values, axis=-1, order=1):
    return values / np.linalg.norm(values, order, axis, keepdims=True)


def _center(values):
    return values - values.mean(axis=-1, keepdims=True)


INTEGERS = {
    "index": lambda rng, shape: rng.integers(1, 4, shape),
    "binary": lambda rng, shape: rng.integers(0, 2, shape),
    "large": lambda rng, shape: rng.integers(4, 9, shape),
    "small": lambda rng, shape: rng.integers(1, 3, shape),
    "signed": lambda rng, shape: rng.integers(1, 9, shape) * rng.choice([-1, 1], shape),
}
REALS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "unit": lambda rng, shape: rng.uniform(0.1, 0.9, shape),
    "above one": lambda rng, shape: rng.uniform(2.2, 4.5, shape),
    "small": lambda rng, shape: rng.uniform(0.02, 0.1, shape),
    "negative": lambda rng, shape: rng.uniform(-0.35, -0.05, shape),
}
VECTORS = {
    "simplex": lambda rng, shape: _normalize(rng.uniform(0.2, 1, shape)),
    "ordered": lambda rng, shape: np.cumsum(rng.uniform(0.2, 1, shape), axis=-1),
    "unit vector": lambda rng, shape: _normalize(rng.normal(size=shape), order=2),
    "centered": lambda rng, shape: _center(rng.normal(size=shape)),
}
MATRICES = {
    "covariance": _make_covariance,
    "correlation": _make_correlation,
    "covariance factor": lambda rng, shape: np.linalg.cholesky(_make_covariance(rng, shape)),
    "correlation factor": lambda rng, shape: np.linalg.cholesky(_make_correlation(rng, shape)),
    "column simplex": lambda rng, shape: _normalize(rng.uniform(0.2, 1, shape), axis=-2),
}
EDGE_REALS = {
    "whole": lambda rng, shape: rng.integers(1, 4, shape).astype(float),
    "zero": lambda rng, shape: rng.integers(0, 2, shape).astype(float),
    "wide": lambda rng, shape: rng.normal(0, 4, shape),
}
GENERATORS = {True: INTEGERS, False: REALS | VECTORS | MATRICES | EDGE_REALS}


class Case(NamedTuple):
    values: list
    expected: Expected | None  # None where Stan rejects the values
    generators: tuple = ()
    has_derivative: bool = True  # false at ties and boundaries, where either one-sided derivative is acceptable


def _is_far_in_tail(probe, values, expected):
    """There CmdStan's own result underflows, and is no reference."""
    if not probe.form.name.endswith(CONDITIONAL_BAR_SUFFIXES):
        return False
    log_value = np.log(max(expected.value, 1e-300)) if probe.form.name.endswith("_cdf") else expected.value
    return log_value < MIN_LOG_PROBABILITY * max(1, *(value.size for value in values))


class InputSearch:
    """The generators that suit one signature of a function are tried first on its other signatures."""

    def __init__(self, reference, rng):
        self._evaluate, self._rng, self._successes = reference, rng, []

    def find_cases(self, probe, count, is_exhaustive):
        """Valid cases: `count` ordinary ones and then edge cases if `is_exhaustive`, and else only one."""
        if probe.make_input:
            inputs = [probe.make_input(self._rng) for _ in range(count)]
            return [Case(values, expected) for values in inputs if (expected := self._evaluate(probe, values))]
        cases = [case for index in range(count if is_exhaustive else 1) if (case := self._search(probe, index))]
        return cases + self._find_edge_cases(probe, cases[0]) if cases and is_exhaustive else cases

    def find_invalid_cases(self, probe, case):
        """Each argument in turn gets values of another kind, so that some lie outside its domain.

        Stan Math's series for some distribution functions take very long to give up on NaN.
        """
        cases, is_distribution = [], probe.form.name.endswith(CONDITIONAL_BAR_SUFFIXES)
        for index, (text, value) in enumerate(zip(probe.arguments, case.values, strict=True)):
            others = [-np.abs(value) - 1, value * 0, value + 7, np.flip(value)]
            for other in (
                others if is_integer(text) else [*others, *([] if "cdf" in probe.form.name else [value + np.nan])]
            ):
                values = [*case.values[:index], np.asarray(other), *case.values[index + 1 :]]
                if not is_integer(text) or is_distribution:
                    expected = self._evaluate(probe, values)
                    if expected is not NO_REFERENCE:
                        cases.append(Case(values, expected, has_derivative=False))
        return cases

    def redraw(self, probe, case, indices):
        """The case with new values at these argument indices, or else the case itself."""
        if case.generators:
            values = self._draw(probe, case.generators, [value.shape for value in case.values])
            values = [
                new if i in indices else old for i, (old, new) in enumerate(zip(case.values, values, strict=True))
            ]
            if expected := self._evaluate(probe, values):
                return case._replace(values=values, expected=expected)
        return case

    def _draw(self, probe, generators, shapes):
        arguments = zip(probe.arguments, generators, shapes, strict=True)
        return [np.asarray(GENERATORS[is_integer(text)][name](self._rng, shape)) for text, name, shape in arguments]

    def _try(self, probe, generators, shapes, scalars_from=None):
        for text, name, shape in zip(probe.arguments, generators, shapes, strict=True):
            is_square = len(shape) > 1 and shape[-1] == shape[-2] > 0
            fits = (name not in VECTORS or (shape and shape[-1] > 0)) and (name not in MATRICES or is_square)
            if not fits or name not in GENERATORS[is_integer(text)] or np.prod(shape) > MAX_RESULT_SIZE:
                return None
        values = self._draw(probe, generators, shapes)
        if scalars_from:  # a reference that repeats scalars zero times cannot check them
            values = [new if new.ndim else old for new, old in zip(values, scalars_from.values, strict=True)]
        expected = self._evaluate(probe, values)
        if expected and _is_far_in_tail(probe, values, expected):
            return None
        has_derivative = not EDGE_REALS.keys() & set(generators)
        return expected and Case(values, expected, generators, has_derivative)

    def _choose_generator(self, text, attempt):
        if is_integer(text):
            return str(self._rng.choice(list(INTEGERS)))
        # Structured values come later, as they test less.
        names = [*REALS, *(VECTORS if count_axes(text) and attempt > 20 else ())]
        names += [*MATRICES] * 3 if text.startswith("matrix") and attempt > 20 else []
        return str(self._rng.choice(names))

    def _search(self, probe, index):
        shapes = [(3,) * count_axes(text) for text in probe.arguments]
        known = [names for names in self._successes if len(names) == len(shapes)]
        for attempt in range(-len(known[index:]), SEARCH_ATTEMPTS):
            generators = (
                known[attempt] if attempt < 0 else tuple(self._choose_generator(t, attempt) for t in probe.arguments)
            )
            if case := self._try(probe, generators, shapes):
                if generators not in self._successes:
                    self._successes.append(generators)
                return self._vary_shapes(probe, case)
        return None

    def _vary_shapes(self, probe, case):
        """Prefers axes of unequal lengths, which expose a confusion of rows and columns."""
        if max(map(count_axes, probe.arguments), default=0) < 2:
            return case
        for attempt in range(SHAPE_ATTEMPTS):
            common = self._rng.permutation([2, 3, 4, 5])
            shapes = [
                tuple(self._rng.choice([3, 4], count_axes(text)) if attempt else common[: count_axes(text)])
                for text in probe.arguments
            ]
            is_uneven = any(len(set(shape)) > 1 for shape in shapes)
            if is_uneven and (varied := self._try(probe, case.generators, shapes)):
                return varied
        return case

    def _find_edge_cases(self, probe, case):
        """Containers of length 0, 1 and LONG; whole numbers, which may be passed as integers; zeros; and tails."""
        shapes = [value.shape for value in case.values]
        first = next((shape[0] for shape in shapes if shape), None)
        trials = [
            (case.generators, [tuple(length if size == first else size for size in shape) for shape in shapes])
            for length in ((0, 1, LONG) if first else ())
        ]
        edge_cases = [self._try(probe, *trial, scalars_from=case) for trial in trials]
        for name in EDGE_REALS:
            edge_case = case
            for index, text in enumerate(probe.arguments):
                if not is_integer(text):
                    generators = (*edge_case.generators[:index], name, *edge_case.generators[index + 1 :])
                    edge_case = self._try(probe, generators, shapes) or edge_case
            edge_cases.append(None if edge_case is case else edge_case)
        return [edge_case for edge_case in edge_cases if edge_case]
