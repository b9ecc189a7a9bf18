"""Formats named columns as a text or HTML table."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

Columns = Mapping[str, Sequence[Any]]
MAX_NOTEBOOK_ROWS = 30


def format_cell(title: str, value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if not isinstance(value, float):
        return str(value)
    if title.startswith("ESS"):
        return f"{value:.0f}"
    if title == "R_hat":
        return f"{value:.3f}"
    return format(value, ".2g" if title in ("MCSE", "Bias/MCSE", "E-BFMI") else ".4g")


def is_text(values: Sequence[Any]) -> bool:
    return any(isinstance(value, str) for value in values)


def format_table(columns: Columns) -> str:
    """Formats `columns` as text, with strings left-aligned and numbers right-aligned."""
    padded_columns = []
    for title, values in columns.items():
        cells = [title, *(format_cell(title, value) for value in values)]
        width = max(map(len, cells))
        justify = str.ljust if is_text(values) else str.rjust
        padded_columns.append([justify(cell, width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded_columns, strict=True))


def render_table(columns: Columns) -> str:
    cells = []
    for title, values in columns.items():
        style_attribute = f'style="text-align: {"left" if is_text(values) else "right"}"'
        body = (f"<td {style_attribute}>{escape(format_cell(title, value))}</td>" for value in values)
        cells.append([f"<th {style_attribute}>{escape(title)}</th>", *body])
    header_row, *rows = (f"<tr>{''.join(row)}</tr>" for row in zip(*cells, strict=True))
    return f"<table><thead>{header_row}</thead><tbody>{''.join(rows)}</tbody></table>"
