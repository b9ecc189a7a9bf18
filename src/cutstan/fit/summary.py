"""Summaries of a run, as columns and as text. Avoids pandas, whose import would slow the command line."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from cutstan._util.parallel import map_in_threads
from cutstan._util.tables import Columns, format_table
from cutstan.errors import CutstanError
from cutstan.execution.results import RunResult
from cutstan.fit.indexing import list_names, select_columns
from cutstan.metadata import ModelMetadata
from cutstan.plan import IntArray

_VALUES_PER_CHUNK = 4_000_000
_VALUES_PER_THREAD = 200_000
_DIAGNOSTIC_TITLES = {
    "kind": "Kind",
    "r_hat": "R_hat",
    "ess_bulk": "ESS_bulk",
    "ess_tail": "ESS_tail",
    "e_bfmi": "E-BFMI",
    "divergences": "Divergences",
    "treedepth_hits": "Depth hits",
    "inner_length": "Inner length",
    "bias_bound": "Bias/MCSE",
    "stuck_draws": "Stuck",
}


def compute_statistics(
    run: RunResult, metadata: ModelMetadata, columns: IntArray, percentiles: Sequence[float] = (5, 50, 95)
) -> dict[str, Any]:
    """Computes CmdStanPy's summary statistics for `columns`, and names the module that inferred each.

    MCSE and ESS account for child draws that share an upstream draw.
    """
    from cutstan.inference.diagnostics import compute_convergence_table

    if not all(0 <= percentile <= 100 for percentile in percentiles):
        raise CutstanError(f"Percentiles must lie from 0 to 100, not {list(percentiles)}.")
    statistic_names = [
        "Mean",
        "MCSE",
        "StdDev",
        *(f"{percentile:g}%" for percentile in percentiles),
        "ESS_bulk",
        "ESS_tail",
        "R_hat",
    ]
    draw_count = run.table.shape[0]

    def iterate_chunks() -> Iterator[Any]:
        columns_per_read, columns_per_task = (
            max(_VALUES_PER_CHUNK // draw_count, 1),
            max(_VALUES_PER_THREAD // draw_count, 1),
        )
        for start in range(0, len(columns), columns_per_read):
            values = run.table.read(columns[start : start + columns_per_read])
            yield from (
                values[:, offset : offset + columns_per_task] for offset in range(0, values.shape[1], columns_per_task)
            )

    def summarize_chunk(values: Any) -> list[Any]:
        diagnostics = compute_convergence_table(values, run.settings)
        with np.errstate(all="ignore"):  # a generated quantity may be infinite
            mean = values.mean(axis=0)
            sd = np.sqrt(((values - mean) ** 2).sum(axis=0) / (len(values) - 1))
            rows = [mean, diagnostics["mcse_mean"], sd, *_compute_percentiles(values, percentiles)]
        return [*rows, diagnostics["ess_bulk"], diagnostics["ess_tail"], diagnostics["r_hat"]]

    thread_count = run.settings.thread_count if draw_count * len(columns) > _VALUES_PER_THREAD else 1
    table = np.hstack(
        [np.empty((len(statistic_names), 0)), *map_in_threads(summarize_chunk, iterate_chunks(), thread_count)]
    )
    return {
        **dict(zip(statistic_names, table, strict=True)),
        "Module": [metadata.inferred_in[column] for column in columns],
    }


def summarize_first_scalars(run: RunResult, metadata: ModelMetadata, limit: int) -> tuple[Columns, str]:
    """Summarizes at most `limit` scalars, divided evenly among the variables, with a note on the omitted ones."""
    variables = [metadata.variables_by_name[name] for name in list_names(metadata, None)]
    ranked_columns = sorted((i, variable.start + i) for variable in variables for i in range(min(variable.size, limit)))
    display_columns = np.array(sorted(column for _, column in ranked_columns[:limit]), np.int64)
    labels, columns = select_columns(metadata)
    label_by_column = dict(zip(columns.tolist(), labels, strict=True))
    omitted_count = len(labels) - len(display_columns)
    table = {
        "": [label_by_column[column] for column in display_columns],
        **compute_statistics(run, metadata, display_columns),
    }
    return table, f"{omitted_count:,} more scalars are not shown." if omitted_count else ""


def _compute_percentiles(values: Any, percentiles: Sequence[float]) -> Any:
    """Computes column percentiles. Uses the nearest draw where interpolation next to an infinite draw gives NaN."""
    values = np.sort(values, axis=0)  # a vectorised sort first is faster than the partition in np.percentile
    interpolated = np.percentile(values, percentiles, axis=0)
    if np.isnan(interpolated).any():
        return np.where(np.isnan(interpolated), np.percentile(values, percentiles, 0, method="nearest"), interpolated)
    return interpolated


def tabulate_diagnostics(run: RunResult) -> dict[str, list[Any]]:
    """Returns the main diagnostics, one row per module, with None where a diagnostic does not apply."""
    rows = run.summarize_modules()
    columns = {title: [row.get(key) for row in rows.values()] for key, title in _DIAGNOSTIC_TITLES.items()}
    return {
        "Module": list(rows),
        "Verdict": ["passed" if row["passed"] else "FAILED" for row in rows.values()],
        **{title: values for title, values in columns.items() if any(value is not None for value in values)},
    }


def format_diagnostics(run: RunResult) -> str:
    return format_table(tabulate_diagnostics(run))


def format_status_line(failures: Sequence[object]) -> str:
    return "Diagnostics FAILED: do not rely on these draws." if failures else "Diagnostics passed."


def format_status(run: RunResult) -> str:
    return "\n".join([format_status_line(run.failures), *(f"- {failure}" for failure in run.failures)])


def format_run_size(run: RunResult) -> str:
    draw_count, chain_count = run.settings.draws, len(run.settings.chain_lengths)
    draws_text = f"{draw_count:,} draw{'s' * (draw_count > 1)}"
    return f"{draws_text} in {chain_count} chain{'s' * (chain_count > 1)}, seed {run.settings.seed}."


def format_heading(run: RunResult, metadata: ModelMetadata) -> str:
    return f"Cut posterior of {metadata.name}: {format_run_size(run)}"


def join_with_and(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
