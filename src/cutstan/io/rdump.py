"""Rdump files, as R's `dump`, `dput` and RStan's `stan_rdump` write them. Nothing in them is evaluated.

CmdStanPy's reader supports no ranges, comments, empty vectors or R 4's `dim =`, and turns integers into reals.
"""

import re
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutstan._util.files import locate_offset
from cutstan._util.nesting import MAX_NESTING_DEPTH
from cutstan.errors import CutstanError, Location

MAX_EXPANDED_ELEMENTS = 200_000_000  # elements per file, from expanding ranges and zero-filled vectors

_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_NAME = re.compile(r"""["'`]([^"'`\n]+)["'`]|([^\W\d][\w.]*|\.[\w.]+)""")
_KEY = re.compile(rf"\s*(?:{_NAME.pattern})\s*(?:<-|=)")
_CALL = re.compile(r"\s*([A-Za-z][\w.]*)\s*\(")
_ATOM = re.compile(rf"\s*({_STRING}|[+-]?[ \t]*[\w.][\w.+-]*(?:[ \t]*:[ \t]*-?\d+L?)?)")
_PLAIN_NUMBERS = re.compile(r"((?:[-+.\deEL,\s]++|Infinity|Inf|NaN)*+)\)")
_SPACE = re.compile(r"\s*")
_BOOLEAN_LITERALS = {"TRUE": 1, "T": 1, "FALSE": 0, "F": 0}


def parse_rdump(text: str, file: str) -> dict[str, Any]:
    """Returns the values by variable name. Strings are preserved, and R's NA becomes None."""
    parser = _RdumpParser(text, file)
    values: dict[str, Any] = {}
    try:
        while not parser.is_at_end():
            start, name = parser.offset, parser.parse_key()
            if name is None:
                raise parser.create_error("Expected a line such as N <- 3.")
            if name in values:
                raise CutstanError(f"{name} is given twice.", locate_offset(file, text, start), "Remove one of them.")
            values[name] = parser.parse_value()
            parser.consume_token(";")
    except (ValueError, TypeError, OverflowError):
        raise parser.create_error("Cannot read this value.") from None
    if not values and text.strip():
        raise CutstanError("The data file has no variables.", Location(file))
    return values


class _RdumpParser:
    """A recursive-descent parser over `text`, positioned at `offset`."""

    def __init__(self, text: str, file: str) -> None:
        self.depth = 0  # of nested calls
        self.file, self.offset, self.expanded_count = file, 0, 0
        self.text = (
            re.sub(rf"({_STRING})|#.*", lambda match: match[1] or " " * len(match[0]), text) if "#" in text else text
        )

    def create_error(self, cause: str) -> CutstanError:
        self.consume_pattern(_SPACE)
        location = locate_offset(self.file, self.text, min(self.offset, len(self.text.rstrip())))
        return CutstanError(f"Not valid Rdump. {cause}", location, "A data file must be JSON or Rdump.")

    def consume_pattern(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.offset):
            self.offset = match.end()
        return match

    def consume_token(self, token: str) -> bool:
        self.consume_pattern(_SPACE)
        is_match = self.text.startswith(token, self.offset)
        self.offset += is_match
        return is_match

    def is_at_end(self) -> bool:
        self.consume_pattern(_SPACE)
        return self.offset == len(self.text)

    def parse_key(self) -> str | None:
        match = self.consume_pattern(_KEY)
        return (match[1] or match[2]) if match else None

    def parse_value(self) -> Any:
        if call := self.consume_pattern(_CALL):
            if call[1] == "c" and (number_list := self.consume_pattern(_PLAIN_NUMBERS)):
                items = number_list[1].replace("L", "").split(",") if number_list[1].strip() else []
                numbers = np.array(items, dtype=np.float64)
                is_integer = not re.search("[.eEIN]", number_list[1]) and np.abs(numbers).max(initial=0) < 2**53
                return numbers.astype(np.int64) if is_integer else numbers
            return self.convert_call(call[1], self.parse_arguments())
        if atom := self.consume_pattern(_ATOM):
            return self.parse_atom(atom[1])
        raise self.create_error("Expected a value.")

    def parse_arguments(self) -> list[tuple[str | None, Any]]:
        self.depth += 1
        if self.depth > 2 * MAX_NESTING_DEPTH:  # a level may be a list within a structure
            raise CutstanError("The data are nested too deeply.", Location(self.file))
        arguments: list[tuple[str | None, Any]] = []
        while not self.consume_token(")"):
            if arguments and not self.consume_token(","):
                raise self.create_error("Expected a comma or a closing bracket.")
            arguments.append((self.parse_key(), self.parse_value()))
        self.depth -= 1
        return arguments

    def convert_call(self, function: str, arguments: list[tuple[str | None, Any]]) -> Any:
        values, named_arguments = [value for _, value in arguments], dict(arguments)
        if function == "c":
            items = [item for value in values for item in (value.flat if isinstance(value, np.ndarray) else [value])]
            return np.array(items, dtype=object)
        if function in ("integer", "double", "numeric", "logical") and len(values) <= 1:
            return np.zeros(self.reserve_elements(int(values[0]) if values else 0), np.int64)
        if function == "structure" and values:
            sizes = named_arguments.get(".Dim", named_arguments.get("dim"))
            return values[0] if sizes is None else self.reshape(np.ravel(values[0]), np.ravel(sizes))
        if function in ("as.integer", "as.numeric", "as.double", "as.vector") and values:
            numbers = np.ravel(values[0]).astype(np.float64)
            return np.trunc(numbers) if "integer" in (function[3:], named_arguments.get("mode")) else numbers
        if function in ("list", "character"):
            return f"an R {function}"
        raise self.create_error(f"{function}() is R code, and only values can be read.")

    def reshape(self, items: NDArray[Any], sizes: NDArray[Any]) -> NDArray[Any]:
        shape = [int(size) for size in sizes]
        if prod(shape) != items.size:
            self.offset -= 1
            raise self.create_error(f"{items.size} values do not fill the dimensions {' x '.join(map(str, shape))}.")
        return items.reshape(shape, order="F")

    def parse_atom(self, token: str) -> Any:
        if token[0] in "\"'":
            return token[1:-1]
        token = token.replace(" ", "")
        if token in _BOOLEAN_LITERALS or token in ("NA", "NA_integer_", "NA_real_", "NA_character_", "NULL"):
            return _BOOLEAN_LITERALS.get(token)
        if ":" in token:
            first, last = (int(end.rstrip("L")) for end in token.split(":"))
            return first + np.arange(self.reserve_elements(abs(last - first) + 1)) * (1 if last >= first else -1)
        return int(token.rstrip("L")) if re.fullmatch(r"[+-]?\d+L?", token) else float(token.rstrip("L"))

    def reserve_elements(self, count: int) -> int:
        """Adds `count` to the total of expanded elements, checks the limit, and returns `count`."""
        self.expanded_count += count
        if self.expanded_count > MAX_EXPANDED_ELEMENTS:
            raise self.create_error(f"Its ranges expand to more than {MAX_EXPANDED_ELEMENTS:,} values.")
        return count
