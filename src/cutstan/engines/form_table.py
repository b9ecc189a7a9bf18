"""Tables keyed by a name and argument types, in a text format that is searched without parsing all of it.

A line is `name(a|b, c) -> value`. It stands for each combination of the alternatives: `name(a, c)` and `name(b, c)`.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import NamedTuple

from cutstan._util.caching import cached_property

Alternatives = tuple[frozenset[str], ...]


class Form(NamedTuple):
    """A function with its argument types, or a language construct with its variant. A type reads `vector[][]`."""

    name: str
    arguments: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.name}({', '.join(self.arguments)})"


class FormTable:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._rows: dict[str, list[tuple[Alternatives, str]]] = {}

    @cached_property
    def _text(self) -> str:
        return self.path.read_text(encoding="utf-8")

    def get_rows(self, name: str) -> list[tuple[Alternatives, str]]:
        """The alternatives of each argument, and the value, for each line of `name`. Those lines are adjacent."""
        if name not in self._rows:
            rows, prefix = [], f"\n{name}("
            start = self._text.find(prefix)
            while start >= 0 and self._text.startswith(prefix, start):
                end = self._text.index("\n", start + 1)
                arguments, _, value = self._text[start + len(prefix) : end].rpartition(") -> ")
                rows.append((tuple(frozenset(text.split("|")) for text in arguments.split(", ") if text), value))
                start = end
            self._rows[name] = rows
        return self._rows[name]

    def get_value(self, form: Form) -> str | None:
        for alternatives, value in self.get_rows(form.name):
            if len(alternatives) == len(form.arguments) and all(
                map(frozenset.__contains__, alternatives, form.arguments)
            ):
                return value
        return None

    def read_all(self) -> dict[Form, str]:
        names = dict.fromkeys(line.partition("(")[0] for line in self._text.splitlines() if not line.startswith("#"))
        return {
            Form(name, arguments): value
            for name in names
            for alternatives, value in self.get_rows(name)
            for arguments in product(*map(sorted, alternatives))
        }


def format_table(heading: str, entries: Mapping[Form, str]) -> str:
    """The text of a table. `heading` becomes its first line, as a comment."""
    groups = defaultdict(list)
    for form, value in entries.items():
        groups[form.name, len(form.arguments), value].append(tuple(frozenset([text]) for text in form.arguments))
    lines = sorted(
        (name, f"({', '.join('|'.join(sorted(options)) for options in row)}) -> {value}")
        for (name, arity, value), rows in groups.items()
        for row in _merge_rows(rows, arity)
    )
    return "".join([f"# {heading}\n", *(f"{name}{rest}\n" for name, rest in lines)])


def _merge_rows(rows: list[Alternatives], arity: int) -> Iterator[Alternatives]:
    """Joins rows that differ in one argument only."""
    for index in reversed(range(arity)):
        merged = defaultdict[Alternatives, frozenset[str]](frozenset)
        for row in rows:
            merged[row[:index] + row[index + 1 :]] |= row[index]
        rows = [(*others[:index], options, *others[index:]) for others, options in merged.items()]
    yield from rows
