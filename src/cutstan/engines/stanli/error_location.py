"""Finds the statement behind an error, for which stanli names no line, as the shortest prefix that reproduces it."""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from cutstan.engines.stanc import try_compile
from cutstan.errors import Location
from cutstan.syntax.ast import Body, Declaration, Program, Statement, While
from cutstan.syntax.printer import format_stan_program
from cutstan.syntax.types import unconstrained

_BLOCKS = ("transformed_data", "transformed_parameters", "model", "generated_quantities")
_NUMBER_PATTERN = r"-?(?:\d+\.?\d*(?:e[-+]?\d+)?|\binf\b|\bnan\b)"


class ErrorLocator:
    """`origins` maps the lines of `program` to the user's."""

    def __init__(self, program: Program, origins: Mapping[int, Location]) -> None:
        self._program, self._origins = program, origins
        self._locations: dict[str, Location | None] = {}

    def add_location(self, message: str, reproduce: Callable[[bytes], str]) -> str:
        """`reproduce` repeats the failed call on another program, and gives its error."""
        key = _remove_numbers(message)
        if key not in self._locations:

            def has_error(step_count: int) -> bool:
                mir = try_compile(format_stan_program(take_prefix(self._program, step_count)[0])[0])
                return mir is not None and key in _remove_numbers(reproduce(mir))

            steps = take_prefix(self._program, None)[1]
            step_count = bisect_left(range(len(steps) + 1), True, key=has_error)
            location = steps[step_count - 1].location if 0 < step_count <= len(steps) else None
            self._locations[key] = location and self._origins.get(location.line)
        return f"{message} ({self._locations[key]})" if self._locations[key] else message


def _remove_numbers(message: str) -> str:
    return re.sub(_NUMBER_PATTERN, "", message)


def take_prefix(program: Program, step_count: int | None) -> tuple[Program, list[Statement]]:
    """The program up to its first `step_count` steps, and those steps.

    A step is a statement or, at the end of a block, the check of a declared constraint. A while loop is one step, as a
    part of it might never end.
    """
    steps: list[Statement] = []

    def take_step(statement: Statement) -> bool:
        if len(steps) == step_count:
            return False
        steps.append(statement)
        return True

    def take_body(body: Body) -> Body:
        return tuple(take_nested(statement) for statement in body if take_step(statement))

    def take_nested(statement: Any) -> Any:
        fields = (
            [] if isinstance(statement, While) else [name for name in ("body", "otherwise") if hasattr(statement, name)]
        )
        return replace(statement, **{name: take_body(getattr(statement, name)) for name in fields})

    def take_constraint(statement: Statement) -> Statement:
        if not isinstance(statement, Declaration) or statement.type == unconstrained(statement.type):
            return statement
        return statement if take_step(statement) else replace(statement, type=unconstrained(statement.type))

    blocks: dict[str, Any] = {name: tuple(map(take_constraint, take_body(getattr(program, name)))) for name in _BLOCKS}
    return replace(program, **blocks), steps
