"""Checks the user's data against the declarations of the data block."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cutstan.analysis.passes.type_inference import get_dimensions
from cutstan.errors import CutstanError, suggest_name
from cutstan.io.data import to_numeric_array
from cutstan.syntax.ast import Declaration, Expression, Type
from cutstan.syntax.printer import format_stan

ExpressionEvaluator = Callable[[Expression], Any]  # returns a number, an array, or None if unknown
MAX_INTEGER = 2**31 - 1


def make_missing_data_error(declaration: Declaration, data: Mapping[str, Any]) -> CutstanError:
    suggestion_text = suggest_name(declaration.name, data)
    hint = (
        f" They do have {suggestion_text.removeprefix('Did you mean ')[:-1]}."
        if suggestion_text.startswith("Did")
        else ""
    )
    return CutstanError(f"The data have no {declaration.name}.{hint}", declaration.location, "Add it to the data.")


def validate_variable(declaration: Declaration, value: Any, evaluate: ExpressionEvaluator) -> Any:
    """Validates `value` against `declaration`, and returns it in the declared shape and type."""
    try:
        return _validate_value(declaration.name, declaration.type, value, evaluate)
    except CutstanError as error:
        raise CutstanError(error.cause, declaration.location, error.hint or "Correct the data.") from None


def _validate_value(name: str, declared_type: Type, value: Any, evaluate: ExpressionEvaluator) -> Any:
    sizes = get_dimensions(declared_type)
    if declared_type.slots and sizes:
        if not isinstance(value, list | tuple | np.ndarray) or evaluate(sizes[0]) not in (len(value), None):
            raise CutstanError(f"{name} must be a list of {evaluate(sizes[0])} tuples.")
        element_type = Type("tuple", array_sizes=sizes[1:], slots=declared_type.slots)
        return [
            _validate_value(f"{name}[{position}]", element_type, element, evaluate)
            for position, element in enumerate(value, 1)
        ]
    if declared_type.slots:
        keys = [str(slot) for slot in range(1, len(declared_type.slots) + 1)]
        if not isinstance(value, Mapping) or sorted(value) != sorted(keys):
            raise CutstanError(f"{name} is a tuple, so it needs the keys {', '.join(keys)}.")
        return {
            key: _validate_value(f"{name}.{key}", slot_type, value[key], evaluate)
            for key, slot_type in zip(keys, declared_type.slots, strict=True)
        }
    numbers = to_numeric_array(name, value)
    shape = [evaluate(size) for size in sizes] + [2] * declared_type.kind.startswith("complex")
    if None not in shape and numbers.shape != tuple(shape):
        # R and JSON lose the dimensions of an empty container, and of one with a single element.
        if numbers.size > 1 or numbers.size != np.prod(shape) or min(shape, default=0) < 0:
            expected = f"size {shape}, from [{', '.join(map(format_stan, sizes))}]" if shape else "a single number"
            actual = f"size {list(numbers.shape)}" if numbers.shape else "a single number"
            raise CutstanError(f"{name} is declared with {expected}, but the data give {actual}.")
        numbers = numbers.reshape(shape)
    if declared_type.kind == "int":
        _require_elementwise(name, numbers, numbers == np.round(numbers), "a whole number")
        _require_elementwise(name, numbers, np.abs(numbers) <= MAX_INTEGER, f"at most {MAX_INTEGER:,} in size")
    for bound, compare, bound_text in (
        (declared_type.lower, np.greater_equal, "least"),
        (declared_type.upper, np.less_equal, "most"),
    ):
        if bound and (limit := evaluate(bound)) is not None and np.shape(limit) in ((), numbers.shape):
            _require_elementwise(name, numbers, compare(numbers, limit), f"at {bound_text} {format_stan(bound)}")
    return numbers.astype(np.int64 if declared_type.kind == "int" else np.float64, copy=False)


def _require_elementwise(name: str, numbers: Any, is_valid: Any, requirement: str) -> None:
    if not is_valid.all():
        position = tuple(np.argwhere(~is_valid)[0]) if numbers.shape else ()
        index = f"[{','.join(str(coordinate + 1) for coordinate in position)}]" if position else ""
        raise CutstanError(f"{name}{index} is {numbers[position]:.10g}, but must be {requirement}.")
