"""CmdStan's value and gradient for each probe. One build holds hundreds of probes, chosen by a data switch."""

from typing import NamedTuple

import numpy as np

from cutstan.engines.expression_types import get_kind
from cutstan.errors import CutstanError
from differential.probes import format_formals
from differential.runners import SEED, compile_batches, load_reference
from differential.stan_text import (
    MAX_AXES,
    VALUE_TYPES,
    count_axes,
    format_blocks,
    format_loops,
    format_sized_type,
    format_unsized_type,
    is_integer,
)

BATCH_SIZE, MAX_RESULT_SIZE = 200, 1700
WEIGHTS = np.concatenate([np.zeros(MAX_AXES), np.random.default_rng(0).uniform(0.5, 1.5, MAX_RESULT_SIZE)])
NO_REFERENCE = False  # where CmdStan crashes, or rounds a tail probability to zero that stanli need not


class Expected(NamedTuple):
    value: np.ndarray
    gradients: list  # of the sum of the value's elements times WEIGHTS, by each argument


def get_weights(shape):
    return WEIGHTS[MAX_AXES:][: np.prod(shape, dtype=int)].reshape(shape)


def _get_reader_name(value_type):
    return "read_" + value_type.replace("[]", "s")


def _format_helpers(value_type):
    """`layout` is an offset and then the sizes. `flatten` gives the sizes, and then the elements."""
    source = "array[] int" if is_integer(value_type) else "vector"
    sizes = [f"layout[{axis + 2}]" for axis in range(count_axes(value_type))]
    read = f"""{format_unsized_type(value_type)} {_get_reader_name(value_type)}({source} x, array[] int layout) {{
      {format_sized_type(value_type, sizes)} v; int n = layout[1];
      {format_loops(sizes, "n += 1; v@ = x[n];")} return v; }}"""
    sizes = [f"shape[{axis + 1}]" for axis in range(count_axes(value_type))]
    # dims() gives two sizes for a vector, and for a row vector the first is 1.
    axes = [axis + 2 + (get_kind(value_type) == "row_vector" and axis == len(sizes) - 1) for axis in range(len(sizes))]
    copies = " ".join(
        f"if (size(dims(v)) >= {axis}) {size} = dims(v)[{axis}];" for size, axis in zip(sizes, axes, strict=True)
    )
    return f"""{read} vector flatten({format_unsized_type(value_type + "[]")} v) {{
      array[{MAX_AXES}] int shape = zeros_int_array({MAX_AXES}); int n = {MAX_AXES}; {copies}
      vector[{" * ".join(["1", *sizes])} + n] x; x[1:n] = to_vector(shape);
      {format_loops(sizes, "n += 1; x[n] = v[1]@;")} return x; }}"""


def _get_function_name(number, probe):
    return f"case_{number}_" + ("rng" if probe.is_random else "lp")


def _format_function(number, probe):
    operands = [f"a{index}" for index in range(len(probe.arguments))]
    formals = format_formals(probe.arguments, probe.data_indices)
    if probe.fixes_levels:  # only a density function may call an unnormalized one
        return f"real case_{number}_lpdf(real unused, {formals}) {{ return {probe.template.format(*operands)}; }}"
    body = f"return flatten({{{probe.template.format(*operands, r='r')}}});"
    if "{r}" in probe.template:
        sizes = [f"dims(a0)[{axis + 1}]" for axis in range(count_axes(probe.result))]
        statements = probe.template.format(*operands, r="r")
        body = f"{format_sized_type(probe.result, sizes)} r; {statements} return flatten({{r}});"
    return f"vector {_get_function_name(number, probe)}({formals}) {{ {body} }}"


def _format_program(probes):
    calls = {True: [], False: []}
    for number, probe in probes.items():
        sources = [
            "k" if is_integer(text) else "data_x" if index in probe.data_indices else "x"
            for index, text in enumerate(probe.arguments)
        ]
        reads = [f"{_get_reader_name(text)}({sources[i]}, layout[{i + 1}])" for i, text in enumerate(probe.arguments)]
        call = f"{_get_function_name(number, probe)}({', '.join(reads)})"
        if probe.fixes_levels:
            call = f"flatten({{case_{number}_lupdf(0.0 | {', '.join(reads)})}})"
        statement = f"store({call})" if probe.is_random else f"add_lp({call}, w)"
        calls[probe.is_random].append(f"if (which == {number}) {'out = ' * probe.is_random}{statement};")
    length = len(WEIGHTS)
    return format_blocks(
        functions=[
            *map(_format_helpers, VALUE_TYPES),
            "void add_lp(vector v, vector w) { target += dot_product(head(w, size(v)), v); }",
            f"vector store(vector v) {{ return append_row(v, zeros_vector({length} - size(v))); }}",
            *dict.fromkeys(probe.functions for probe in probes.values()),
            *(_format_function(number, probe) for number, probe in probes.items()),
        ],
        data=[
            "int which; int real_count; int integer_count; int argument_count;",
            f"vector[real_count] data_x; array[integer_count] int k; array[argument_count, {MAX_AXES + 1}] int layout;",
        ],
        parameters=[f"vector[{length}] w; vector[real_count] x;"],
        model=calls[False],
        generated_quantities=[f"vector[{length}] out;", *calls[True]],
    )


class ProbeReference:
    def __init__(self, probes, jobs=1):
        references = list(dict.fromkeys(probe.reference or probe for probe in probes))
        self._numbers = {probe: number for number, probe in enumerate(references)}
        starts = range(0, len(references), BATCH_SIZE)
        batches = [dict(enumerate(references[start : start + BATCH_SIZE], start)) for start in starts]
        self._libraries = compile_batches(batches, _format_program, jobs)

    def has_probe(self, probe):
        return self._numbers[probe.reference or probe] in self._libraries

    def evaluate(self, probe, values):
        """None if Stan rejects the values, stops, or gives a result that is not finite."""
        reference = probe.reference or probe
        try:
            if not reference.broadcasts or not any(map(count_axes, reference.arguments)):
                return self._evaluate_probe(reference, values)
            shape = max((value.shape for value in values), key=len)
            if any(value.shape not in ((), shape) for value in values):
                return None
            pairs = zip(reference.arguments, values, strict=True)
            flat = [np.broadcast_to(value, shape).ravel() if count_axes(text) else value for text, value in pairs]
            result = self._evaluate_probe(reference, flat)
        except CutstanError:
            return None
        if not result:
            return result
        pairs = zip(result.gradients, values, strict=True)
        gradients = [gradient.reshape(value.shape) if value.ndim else gradient.sum() for gradient, value in pairs]
        return Expected(result.value.reshape(shape if count_axes(probe.result) else ()), gradients)

    def _evaluate_probe(self, probe, values):
        elements, layout = {True: [], False: []}, np.zeros((len(values), MAX_AXES + 1), int)
        for index, (text, value) in enumerate(zip(probe.arguments, values, strict=True)):
            layout[index, : 1 + value.ndim] = len(elements[is_integer(text)]), *value.shape
            elements[is_integer(text)] += value.ravel().tolist()
        reals, integers, number = np.array(elements[False], float), np.array(elements[True], int), self._numbers[probe]
        data = {"which": number, "real_count": len(reals), "integer_count": len(integers), "data_x": reals}
        data |= {"argument_count": len(values), "k": integers, "layout": layout}
        model = load_reference(self._libraries[number], data, {"out": len(WEIGHTS)})
        q = np.concatenate([WEIGHTS, reals])
        if probe.is_random:
            flat, by_reals = model.write(q, SEED), np.zeros(len(reals))
        else:
            total, gradient = model.log_density(q)
            if probe.form.name.endswith("cdf") and not np.isfinite(total) and "minus infinity" in model.failure():
                return NO_REFERENCE
            flat, by_reals = np.split(gradient, [len(WEIGHTS)]) if np.isfinite(total) else (None, None)
        if flat is None or not np.isfinite(flat).all():
            return None
        shape = tuple(flat[: count_axes(probe.result)].astype(int))
        gradients = [
            np.zeros(value.shape) if is_integer(text) else by_reals[offset:][: value.size].reshape(value.shape)
            for text, value, offset in zip(probe.arguments, values, layout[:, 0], strict=True)
        ]
        return Expected(flat[MAX_AXES:][: np.prod(shape, dtype=int)].reshape(shape), gradients)
