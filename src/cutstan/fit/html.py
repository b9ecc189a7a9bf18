"""Renders fits as HTML, for Jupyter and for the report. All user-provided text is escaped."""

from collections.abc import Sequence
from html import escape

from cutstan._util.tables import MAX_NOTEBOOK_ROWS, render_table
from cutstan.execution.results import RunResult
from cutstan.fit import summary
from cutstan.metadata import ModelMetadata


def render_fit(run: RunResult, metadata: ModelMetadata) -> str:
    rows, note = summary.summarize_first_scalars(run, metadata, MAX_NOTEBOOK_ROWS)
    return (
        f"<div><p>{escape(summary.format_heading(run, metadata))}</p>{render_status(run.failures)}"
        f"{render_table(rows)}<p>{note}</p>{render_table(summary.tabulate_diagnostics(run))}</div>"
    )


def render_status(failures: Sequence[object]) -> str:
    colour = "#c0392b" if failures else "#1e8449"
    status_line = summary.format_status_line(failures)
    items = "".join(f"<li>{escape(str(failure))}</li>" for failure in failures[:MAX_NOTEBOOK_ROWS])
    return (
        f'<div class="status" style="border-left: 6px solid {colour}; padding: 0.4em 1em; margin: 0.8em 0">'
        f"<strong>{status_line}</strong>{f'<ul>{items}</ul>' if items else ''}</div>"
    )
