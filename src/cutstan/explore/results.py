"""The base class and formatting functions for the results of compare, sweep and select."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

import pandas as pd

from cutstan._util.tables import format_table
from cutstan.cut import Cut
from cutstan.errors import DiagnosticsWarning
from cutstan.fit.fit import CutFit
from cutstan.fit.indexing import Names, select_columns

_MAX_DEFAULT_VARIABLE_SIZE = 20
_MAX_DISPLAY_FAILURES = 8


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ExplorationResult:
    """`failures` is empty if every fit and score passed its diagnostics. `fits` holds the draws."""

    fits: Mapping[Any, CutFit]
    notes: tuple[str, ...] = ()
    failures: tuple[str, ...] = ()
    seed: int = 0

    @property
    def passed(self) -> bool:
        return not self.failures

    def format_status(self) -> str:
        if self.passed:
            return "Diagnostics passed."
        lines = ["Diagnostics FAILED: do not rely on this result.", *self.failures[:_MAX_DISPLAY_FAILURES]]
        if len(self.failures) > _MAX_DISPLAY_FAILURES:
            lines.append(f"and {len(self.failures) - _MAX_DISPLAY_FAILURES} more.")
        return "\n- ".join(lines)

    def warn_if_failed(self) -> Self:
        if not self.passed:
            warnings.warn(self.format_status(), DiagnosticsWarning, stacklevel=3)
        return self

    def format_paragraphs(self) -> list[str]:
        """Formats the result as paragraphs of sentences and aligned tables."""
        raise NotImplementedError

    def format_text(self) -> str:
        return "\n\n".join([*self.format_paragraphs(), *(f"Note: {note}" for note in self.notes)])

    def __repr__(self) -> str:
        return f"{self.format_text()}\n\n{self.format_status()}"

    def to_json(self) -> dict[str, Any]:
        """Serializes all but the draws. A table becomes a list of rows, with None for a non-finite number."""
        return {key: _to_json_value(value) for key, value in self.get_json_fields().items()}

    def get_json_fields(self) -> dict[str, Any]:
        """Returns the values that `to_json` serializes, by JSON key."""
        return {"notes": self.notes, "failures": self.failures, "seed": self.seed}


def _to_json_value(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return json.loads(value.to_json(orient="records", double_precision=15))
    if isinstance(value, Cut):
        return value.to_dict()
    if isinstance(value, ExplorationResult):
        return value.to_json()
    if isinstance(value, Mapping):
        return {key: _to_json_value(item) for key, item in value.items()}
    return list(value) if isinstance(value, tuple) else value


def select_variables(fit: CutFit, vars: Names) -> list[str]:
    """Returns the labels of `vars`, or by default the parameters and all small variables except auxiliary copies."""
    if vars is not None:
        return select_columns(fit.metadata, vars)[0]
    return [
        variable.name
        for variable in fit.metadata.variables
        if variable.role == "parameter" or (variable.role != "copy" and variable.size <= _MAX_DEFAULT_VARIABLE_SIZE)
    ]


def summarize_marginals(fit: CutFit, vars: Sequence[str]) -> pd.DataFrame:
    column_names = {"Mean": "mean", "MCSE": "mcse", "StdDev": "sd", "5%": "q5", "50%": "q50", "95%": "q95"}
    return fit.summary(vars)[list(column_names)].rename(columns=column_names).rename_axis("variable")


def format_frame(frame: pd.DataFrame, decimals: Mapping[Any, int]) -> str:
    """Formats `frame` as aligned text. Columns not named in `decimals` have four significant digits."""
    columns = {title: column.tolist() for title, column in frame.items()}
    for title, decimal_count in decimals.items():
        # Unlike a float, a Decimal is printed without further rounding.
        columns[title] = [Decimal(f"{value:z.{decimal_count}f}") for value in columns[title]]
    return format_table({str(title): values for title, values in columns.items()})


def collect_failures(fits: Mapping[Any, CutFit], label_format: str = "{}") -> tuple[str, ...]:
    return tuple(f"{label_format.format(name)}: {failure}" for name, fit in fits.items() for failure in fit.failures)
