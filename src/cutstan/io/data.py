"""Reads data in any form that CmdStanPy accepts: a JSON or Rdump file, or a dict of NumPy or pandas values."""

import json
import os
import re
from collections.abc import Collection, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutstan._util.files import PathLike, locate_offset, read_text
from cutstan._util.nesting import check_nesting_depth
from cutstan.errors import CutstanError, Location

DataSource = PathLike | Mapping[str, Any] | None

_NUMBER_TYPES = (float, int, np.bool_, Real)
_NON_FINITE_PATTERN = r"(?i)[+-]?(?:inf|infinity|nan)"
_STRING_OR_NON_FINITE_PATTERN = r'(?i)("(?:[^"\\]|\\.)*")|([+-]?\b(?:inf|infinity|nan)\b)'


class ConvertedData(dict[str, Any]):
    """Marks a result of `read_data` or `parse_data` that will not be mutated, so `read_data` need not convert it."""


def read_data(source: DataSource) -> dict[str, Any]:
    """Converts numbers to int64 or float64 arrays, and a tuple to a dict with the keys "1", "2", ...

    Other values are left unchanged, since the program may not declare them. If it does, `to_numeric_array` rejects
    them.
    """
    if source is None:
        return {}
    if isinstance(source, ConvertedData):
        return dict(source)
    if isinstance(source, str | os.PathLike):
        return parse_data(read_text(source, "data file"), str(source))
    if not hasattr(source, "items"):
        hint = "Give the path of a JSON or Rdump file, or a dict."
        raise CutstanError(f"The data cannot be a {type(source).__name__}.", hint=hint)
    return _convert_variables(source, None)


def _convert_variables(variables: Mapping[str, Any], location: Location | None) -> dict[str, Any]:
    for name, value in variables.items():
        check_nesting_depth(value, str(name), location)
    return {str(name): _convert_value(value) for name, value in variables.items()}


def parse_data(text: str, file: str = "data.json") -> dict[str, Any]:
    """Parses the text of a JSON or Rdump file. `file` selects the format and appears in errors."""
    try:
        if Path(file).suffix.lower() == ".json" or re.match(r"\s*[{\[]", text):
            return _convert_variables(_parse_json(text, file), Location(file))
        from cutstan.io.rdump import parse_rdump

        return _convert_variables(parse_rdump(text, file), Location(file))
    except RecursionError:
        raise CutstanError("The data are nested too deeply.", Location(file)) from None


def to_numeric_array(name: str, value: Any) -> NDArray[Any]:
    """Converts the variable `name` to an int64 or float64 array. Complex values get a last axis of size 2."""
    if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
        raise CutstanError(f"{name} has masked values, and Stan has no missing data.")
    if isinstance(value, Mapping):
        if list(value) != [str(slot_index + 1) for slot_index in range(len(value))]:
            raise CutstanError(f"{name} is a table of named values, where numbers are needed.")
        value = list(value.values())  # a Python tuple that was meant as an array
    try:
        array = np.asarray(value)
    except ValueError:
        raise CutstanError(f"{name} is ragged: its rows differ in length.") from None
    if array.dtype.kind in "bi" or (array.dtype.kind == "u" and array.max(initial=0) < 2**63):
        return array.astype(np.int64, order="C", copy=False)
    if array.dtype.kind in "uf":
        return array.astype(np.float64, order="C", copy=False)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1).astype(np.float64)
    if array.dtype.kind in "mM":
        raise CutstanError(f"{name} holds dates or durations.", hint="Convert them to numbers.")
    return _convert_object_array(name, np.asarray(value, dtype=object))


def _convert_object_array(name: str, items: NDArray[Any]) -> NDArray[Any]:
    if items.ndim and items.size and isinstance(items.flat[0], list | np.ndarray):  # such as a Series of rows
        return to_numeric_array(name, items.tolist())
    for flat_index, item in enumerate(items.flat):
        if isinstance(item, _NUMBER_TYPES) or (isinstance(item, str) and re.fullmatch(_NON_FINITE_PATTERN, item)):
            continue
        index = ",".join(str(i + 1) for i in np.unravel_index(flat_index, items.shape))
        label = f"{name}[{index}]" if index else name
        if item is None or str(item) in ("NA", "<NA>", ""):
            hint = "Stan has no missing data: leave the value out, or model it as a parameter."
            raise CutstanError(f"{label} is missing.", hint=hint)
        raise CutstanError(f"{label} is {repr(item)[:60]}, which is not a number.")
    is_integer = all(isinstance(item, int | np.integer | np.bool_) and abs(int(item)) < 2**63 for item in items.flat)
    try:
        return items.astype(np.int64 if is_integer else np.float64)
    except OverflowError:
        raise CutstanError(f"{name} has a number that is too large.") from None


def _convert_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _convert_value(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return {str(slot_index + 1): _convert_value(item) for slot_index, item in enumerate(value)}
    if _contains_tuples(value):
        return [_convert_value(item) for item in value]
    try:
        array = to_numeric_array("", value)
    except (CutstanError, TypeError, ValueError):
        return value
    # Copy, because the fit retains the data and the caller may mutate the original.
    return array if isinstance(value, list) else array.copy()


def _contains_tuples(value: Any) -> bool:
    first_element = value
    while isinstance(first_element, list) and first_element:
        first_element = first_element[0]
    return isinstance(first_element, tuple | Mapping) and isinstance(value, Collection)


def _parse_json(text: str, file: str) -> dict[str, Any]:
    def reject_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, value in pairs:
            if name in values and values[name] != value:
                location = locate_offset(file, text, max(text.rfind(f'"{name}"'), 0))
                raise CutstanError(f"{name} is given twice, with different values.", location, "Remove one of them.")
            values[name] = value
        return values

    try:
        try:
            values = json.loads(text, object_pairs_hook=reject_duplicates)
        except json.JSONDecodeError:  # Stan accepts an unquoted Inf, but Python does not
            normalized_text = re.sub(
                _STRING_OR_NON_FINITE_PATTERN, lambda match: match[1] or json.dumps(float(match[2])), text
            )
            values = json.loads(normalized_text, object_pairs_hook=reject_duplicates)
    except json.JSONDecodeError as error:
        raise CutstanError(f"Not valid JSON: {error.msg}.", locate_offset(file, error.doc, error.pos)) from None
    except ValueError:
        raise CutstanError("A number has too many digits.", Location(file)) from None
    if not isinstance(values, dict):
        raise CutstanError('The data must be one JSON object, such as {"N": 2, "y": [0, 1]}.', Location(file))
    return values
