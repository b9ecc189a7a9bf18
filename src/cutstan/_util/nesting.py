"""The limit on the nesting depth of user input, checked before any recursive code reads it."""

from collections.abc import Collection, Mapping
from typing import Any

from cutstan.errors import CutstanError, Location

MAX_NESTING_DEPTH = 32  # the most dimensions that NumPy's iterators support
_SCALAR_TYPES = {int, float, bool, str}


def check_nesting_depth(value: Any, description: str, location: Location | None = None) -> None:
    """Raises CutstanError if `value` is nested deeper than MAX_NESTING_DEPTH, or is cyclic."""
    current_level = [value]
    for _ in range(MAX_NESTING_DEPTH + 1):
        if any(getattr(item, "ndim", 0) > MAX_NESTING_DEPTH for item in current_level):
            break
        containers = {id(item): children for item in current_level if (children := _get_children(item)) is not None}
        if not containers:
            return
        # The test on types skips a long list of numbers without a loop in Python.
        current_level = [
            child for items in containers.values() if set(map(type, items)) - _SCALAR_TYPES for child in items
        ]
    raise CutstanError(
        f"{description} is nested too deeply: the limit is {MAX_NESTING_DEPTH} levels.",
        location,
        "Remove the extra brackets or tables.",
    )


def _get_children(value: Any) -> Collection[Any] | None:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if getattr(value, "dtype", None) == "object" and hasattr(value, "tolist"):  # a NumPy array or pandas Series
        return _get_children(value.tolist())
    return None
