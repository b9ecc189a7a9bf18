"""Stan text for values of any type. A type is a string such as `vector[]`, and a value is a NumPy array."""

from cutstan.analysis.passes.type_inference import CORE_RANK
from cutstan.engines.expression_types import get_array_rank, get_kind

MAX_AXES = 4
VALUE_TYPES = [
    kind + "[]" * rank for kind, axis_count in CORE_RANK.items() for rank in range(MAX_AXES - axis_count + 1)
]


def count_axes(value_type):
    return get_array_rank(value_type) + CORE_RANK[get_kind(value_type)]


def is_integer(value_type):
    return get_kind(value_type) == "int"


def format_unsized_type(value_type):
    rank = get_array_rank(value_type)
    return (f"array[{',' * (rank - 1)}] " if rank else "") + get_kind(value_type)


def format_sized_type(value_type, sizes, constraint=""):
    rank, sizes = get_array_rank(value_type), [str(size) for size in sizes]
    array = f"array[{', '.join(sizes[:rank])}] " if rank else ""
    return array + get_kind(value_type) + constraint + (f"[{', '.join(sizes[rank:])}]" if sizes[rank:] else "")


def format_loops(sizes, statement, prefix="i"):
    """Repeats `statement` for every element, last index fastest. `@` in it stands for the element's indices."""
    counters = [f"{prefix}{axis}" for axis in range(len(sizes))]
    loops = "".join(f"for ({counter} in 1:{size}) " for counter, size in zip(counters, sizes, strict=True))
    return loops + "{ " + statement.replace("@", f"[{', '.join(counters)}]" if counters else "") + " }"


def format_blocks(**blocks):
    order = ("functions", "data", "transformed_data", "parameters", "transformed_parameters", "model")
    return "\n".join(
        "\n".join([name.replace("_", " ") + " {", *blocks[name], "}"])
        for name in (*order, "generated_quantities")
        if blocks.get(name)
    )


def to_unconstrained_order(value_type, value):
    """The order of a parameter's elements: arrays last index fastest, over matrices first index fastest."""
    return (value.swapaxes(-1, -2) if get_kind(value_type) == "matrix" else value).ravel()
