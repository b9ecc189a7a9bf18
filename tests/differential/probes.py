"""A probe is one use of a signature, an index or a solver, as a template over its arguments."""

import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from cutstan.engines.cmdstan.toolchain import Toolchain
from cutstan.engines.expression_types import (
    SCALARS,
    SIGNATURES,
    format_operator,
    get_indexed_type,
    promote_type,
)
from cutstan.engines.form_table import Form
from cutstan.engines.stanc import try_compile
from cutstan.engines.stanli.forms import get_index_form
from cutstan.syntax.precedence import CONDITIONAL_BAR_SUFFIXES
from differential.stan_text import VALUE_TYPES, count_axes, format_unsized_type, is_integer

OPERATOR_FUNCTIONS = {
    "+": ("add", "plus"),
    "-": ("subtract", "minus"),
    "*": ("multiply",),
    "/": ("divide", "mdivide_right"),
    "%/%": ("divide",),
    "%": ("modulus",),
    "\\": ("mdivide_left",),
    ".*": ("elt_multiply",),
    "./": ("elt_divide",),
    "^": ("pow",),
    ".^": ("pow",),
    "'": ("transpose",),
    "!": ("logical_negation",),
    **{"||": ("logical_or",), "&&": ("logical_and",), "==": ("logical_eq",), "!=": ("logical_neq",)},
    **{"<": ("logical_lt",), "<=": ("logical_lte",), ">": ("logical_gt",), ">=": ("logical_gte",)},
}
# Results that are not finite cannot pass through a log density, and random inputs are all finite.
SPECIAL_TEMPLATES = {
    "not_a_number": "is_nan(not_a_number())",
    "positive_infinity": "atan(positive_infinity())",
    "negative_infinity": "atan(negative_infinity())",
    "is_nan": "is_nan({0}) + 2 * is_nan({0} + not_a_number())",
    "is_inf": "is_inf({0}) + 2 * is_inf({0} + negative_infinity())",
}
DATA_ONLY_PREFIXES = ("hmm_hidden", "linspaced", "quantile", "to_int", "wiener")
# Other functions are probed on up to three axes, or on two if they have several arguments.
CONTAINER_FUNCTIONS = (
    "dims",
    "size",
    "num_elements",
    "to_array_1d",
    "rep_array",
    "append_array",
    "head",
    "tail",
    "segment",
)


@dataclass(frozen=True)
class Probe:
    form: Form
    arguments: tuple[str, ...]
    result: str
    template: str  # an expression of {0}, {1} and so on; or statements that set {r}, which has the shape of {0}
    contexts: str = "DMmGgC"
    make_input: Callable | None = field(default=None, compare=False)  # from a random generator; else it is searched for
    reference: "Probe | None" = None  # what CmdStan computes in its place, from the same numbers
    broadcasts: bool = False  # as a reference: whether it takes flat containers, with scalars repeated to fill them
    is_term: bool = False  # whether the template is a statement that adds to the target
    is_exact: bool = True  # false if it may differ from the reference by a constant
    data_indices: tuple[int, ...] = ()  # the real arguments that are data in every test
    fixes_levels: bool = False  # whether all the other real arguments are parameters in every test
    functions: str = ""
    tolerance: float = 1e-9
    extra_forms: tuple[Form, ...] = ()

    @property
    def is_random(self):
        return self.form.name.endswith("_rng")


def _parse_type(text):
    match = re.fullmatch(r"(?:data )?(?:array\[(,*)\] )?(\w+)", text)
    return match and match[2] + "[]" * (0 if match[1] is None else len(match[1]) + 1)


def format_call(name, arguments):
    if name.startswith("operator"):
        operator = {"or": "||"}.get(name.split()[1], name.split()[1])
        if len(arguments) == 2:
            return f"({arguments[0]} {operator} {arguments[1]})"
        return f"({arguments[0]}')" if operator == "'" else f"({operator}{arguments[0]})"
    if name.endswith(CONDITIONAL_BAR_SUFFIXES):
        return f"{name}({arguments[0]} | {', '.join(arguments[1:])})"
    return f"{name}({', '.join(arguments)})"


def format_formals(types, data_indices=()):
    return ", ".join(f"{'data ' * (i in data_indices)}{format_unsized_type(text)} a{i}" for i, text in enumerate(types))


def list_stan_signatures():
    """The result type of each function and operator on real and integer values of up to four axes, from stanc."""
    command = [Toolchain().home / "bin" / "stanc", "--dump-stan-math-signatures"]
    signatures = {}
    for line in subprocess.check_output(command, text=True).splitlines():
        if match := re.fullmatch(r"(\w+)\(([^()]*)\) => ([^()]*)", line):
            types = tuple(_parse_type(text) for text in [*filter(None, match[2].split(", ")), match[3]])
            if set(types) <= set(VALUE_TYPES):
                signatures[Form(match[1], types[:-1])] = types[-1]
    for operator, functions in OPERATOR_FUNCTIONS.items():
        for form, result in [item for item in signatures.items() if item[0].name in functions]:
            call = format_call(format_operator(operator), [f"a{index}" for index in range(len(form.arguments))])
            function = f"{format_unsized_type(result)} f({format_formals(form.arguments)}) {{ return {call}; }}"
            if try_compile(f"functions {{ {function} }}"):
                signatures[form._replace(name=format_operator(operator))] = result
    return signatures


def _find_data_arguments(form):
    """The arguments that stanc allows only as data."""
    operands = [f"a{index}" for index in range(len(form.arguments))]

    def is_accepted(data_indices):
        formals = format_formals(form.arguments, data_indices)
        return try_compile(f"functions {{ void f_rng({formals}) {{ print({format_call(form.name, operands)}); }} }}")

    every = set(range(len(operands)))
    return () if is_accepted(()) else tuple(index for index in sorted(every) if not is_accepted(every - {index}))


def _make_call_probe(form, result):
    template = format_call(form.name, [f"{{{index}}}" for index in range(len(form.arguments))])
    probe = Probe(form, form.arguments, result, SPECIAL_TEMPLATES.get(form.name, template))
    if form.name.startswith(DATA_ONLY_PREFIXES) and len(form.arguments) != 5:
        probe = replace(probe, data_indices=_find_data_arguments(form))
    if form.name.startswith("csr_") and len(form.arguments) > 1:
        return replace(probe, make_input=lambda rng: _make_sparse_input(rng)[: len(form.arguments)])
    return replace(probe, contexts="Gg") if probe.is_random else probe


def _make_sparse_input(rng):
    columns, row_starts = np.array([1, 3, 2, 3, 4]), np.array([1, 3, 3, 6])
    return [np.array(3), np.array(4), rng.normal(size=5), columns, row_starts, rng.normal(size=4)]


def _is_elementwise(form, signatures):
    kinds = product(("real[][]", "int[][]"), repeat=len(form.arguments))
    maps_arrays = any(signatures.get(form._replace(arguments=arrays), "").endswith("[][]") for arrays in kinds)
    return maps_arrays and count_axes(signatures[form]) == max(map(count_axes, form.arguments), default=0) > 0


def _find_vectorized_reference(form, signatures):
    """An elementwise function or a univariate distribution is defined by its signature that takes all vectors."""
    is_univariate = (
        form.name.endswith((*CONDITIONAL_BAR_SUFFIXES, "_rng")) and max(map(count_axes, form.arguments), default=2) < 2
    )
    if not is_univariate and not _is_elementwise(form, signatures):
        return None
    scalars = tuple("int" if is_integer(text) else "real" for text in form.arguments)
    if form._replace(arguments=scalars) not in signatures:
        return None
    arguments = list(scalars)
    for index in range(len(arguments)):
        for option in ("vector", "int[]"):
            candidate = form._replace(arguments=(*arguments[:index], option, *arguments[index + 1 :]))
            if candidate in signatures and (option == "vector" or scalars[index] == "int"):
                arguments[index] = option
                break
    canonical = form._replace(arguments=tuple(arguments))
    return replace(_make_call_probe(canonical, signatures[canonical]), broadcasts=True)


def _iterate_signature_probes():
    signatures = SIGNATURES.read_all()
    for form, result in signatures.items():
        max_axes = 4 if form.name in CONTAINER_FUNCTIONS else 3 if len(form.arguments) == 1 else 2
        if form.name.endswith("_jacobian") or max(map(count_axes, form.arguments), default=0) > max_axes:
            continue
        probe = replace(_make_call_probe(form, result), reference=_find_vectorized_reference(form, signatures))
        yield probe
        if form.name.endswith(("_lpdf", "_lpmf")):
            name, operands = form.name[:-4] + "lu" + form.name[-3:], [f"{{{i}}}" for i in range(len(form.arguments))]
            term = replace(probe, form=form._replace(name=name), contexts="Mm", is_term=True)
            term = replace(term, template=f"{{0}} ~ {form.name[:-5]}({', '.join(operands[1:])});")
            yield replace(term, reference=probe.reference or probe, is_exact=False)
            if probe.reference and probe.reference.form == form and len(operands) <= 4:
                yield from _iterate_dropped_constant_probes(term, format_call(name, operands))


def _iterate_dropped_constant_probes(term, call):
    choices = [("data",) if is_integer(text) else ("data", "parameter") for text in term.arguments]
    for levels in product(*choices):
        data_indices = tuple(index for index, level in enumerate(levels) if level == "data")
        probe = replace(term, data_indices=data_indices, fixes_levels=True, contexts="m", reference=None)
        probe = replace(probe, form=Form(f"dropped constants of {term.form.name}", levels))
        yield replace(probe, reference=replace(probe, template=call, is_term=False))


def _iterate_value_probes():
    for text in VALUE_TYPES:
        yield Probe(Form("declaration", (text,)), (text,), text, "{0}")
        yield Probe(Form("conditional", (text,)), ("int", text, text), text, "({0} > 1 ? {1} : {2})")
        if is_integer(text):
            yield Probe(Form("promotion", (text,)), (text,), promote_type(text), "{0}")
        if text + "[]" in VALUE_TYPES:
            yield Probe(Form("literal", (text + "[]",)), (text,) * 3, text + "[]", "{{{0}, {1}, {2}}}")
        total = Probe(Form("sum", (text,)), (text,), "real", "sum(flatten({{{0}}})[5:])")
        yield Probe(Form("target +=", (text,)), (text,), "real", "target += {0};", "Mm", None, total, is_term=True)
    for item, result in ("real", "row_vector"), ("row_vector", "matrix"):
        yield Probe(Form("literal", (result,)), (item,) * 3, result, "[{0}, {1}, {2}]")


def _iterate_index_probes():
    for base in VALUE_TYPES:
        rng = np.random.default_rng(0)
        axis_count = count_axes(base)
        choices = {3: ("i", "array", ":", "range"), 4: ("i", ":", "range")}.get(axis_count)
        for length in range(1, axis_count + 1):
            for kinds in product(choices or ("i", "array", ":", "a:", ":b", "a:b"), repeat=length):
                kinds = [str(rng.choice(["a:", ":b", "a:b"])) if kind == "range" else kind for kind in kinds]
                yield from _make_index_probes(base, kinds)


def _make_index_probes(base, kinds):
    operands, indices = [], []
    for kind in kinds:
        text = kind.replace("array", "i")
        for letter in re.findall("[iab]", text):
            operands.append("int[]" if kind == "array" else "int")
            text = text.replace(letter, f"{{{len(operands)}}}")
        indices.append(text)
    selected = get_indexed_type(base, [kind == "i" for kind in kinds])
    subscript = f"[{', '.join(indices)}]"

    def make_input(rng, has_value):
        def draw(shape):
            return rng.integers(-9, 99, shape) if is_integer(base) else rng.normal(size=shape)

        shape = tuple(rng.permutation([3, 4, 5, 2])[: count_axes(base)])
        values, selected_shape = [], []
        for kind, size in zip(kinds, shape, strict=False):
            low, high = np.sort(rng.integers(1, size + 1, 2))
            if kind == "a:b" and rng.random() < 0.15:
                high = low - 1
            many = rng.integers(1, size + 1, rng.integers(1, 5))
            values += {"i": [low], "array": [many], ":": [], "a:": [low], ":b": [high], "a:b": [low, high]}[kind]
            lengths = {"array": len(many), ":": size, "a:": size - low + 1, ":b": high, "a:b": high - low + 1}
            selected_shape += [] if kind == "i" else [lengths[kind]]
        value = [draw((*selected_shape, *shape[len(kinds) :]))] if has_value else []
        return [np.asarray(item) for item in (draw(shape), *values, *value)]

    def add_reference(probe, has_value):
        """Within range, an index selects the same elements of every type of container."""
        array, result = ("real" + "[]" * count_axes(text) for text in (base, probe.result))
        value = ("real" + "[]" * count_axes(selected),) * has_value
        reference = Probe(Form("array"), (array, *operands, *value), result, probe.template)
        return replace(probe, make_input=lambda rng: make_input(rng, has_value), reference=reference)

    read = Probe(get_index_form("index", base, kinds), (base, *operands), selected, "{0}" + subscript)
    yield add_reference(read, has_value=False)
    statements = f"{{r}} = {{0}}; {{r}}{subscript} = {{{len(operands) + 1}}};"
    write = Probe(get_index_form("indexed assignment", base, kinds), (base, *operands, selected), base, statements)
    yield add_reference(write, has_value=True)


def list_probes():
    return [*_iterate_signature_probes(), *_iterate_value_probes(), *_iterate_index_probes()]


def takes_varying_integers(probe):
    """An integer that decides the shape of the result has to be known at construction."""
    if not any(map(is_integer, probe.arguments)) or probe.fixes_levels or probe.functions:
        return False
    if probe.form.name in ("index", "indexed assignment"):
        return set(probe.form.arguments[1:]) <= {"i", ":", "array"}
    name = probe.form.name
    keeps_shape = name in ("conditional", "promotion", "literal") or name.startswith("operator")
    return (
        probe.result in SCALARS or keeps_shape or "int" not in probe.arguments or (probe.reference or probe).broadcasts
    )
