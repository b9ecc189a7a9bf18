"""`cutstan sample`."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import click

from cutstan._util.tables import format_table
from cutstan.cli.options import (
    EXIT_DIAGNOSTICS_FAILED,
    create_output_guard,
    load_model,
    model_options,
    parse_sampling_flags,
    sampling_options,
)
from cutstan.errors import CutstanError


@click.command()
@model_options
@click.option("--csv", metavar="FILE", help="Write the draws as one table; - is stdout.")
@click.option("--output", "output_dir", metavar="DIR", help="Store the run. The same command resumes it.")
@click.option("--stan-csv", metavar="DIR", help="Write the draws as Stan CSV files, one per chain.")
@click.option(
    "--upstream",
    metavar="MODULE=FILE",
    multiple=True,
    help="Use these draws instead of fitting the module. Repeat it, or quote a pattern, for a file per chain.",
)
@click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")
@click.option(
    "--rows",
    "row_count",
    type=click.IntRange(0),
    default=40,
    metavar="N",
    help="Rows of summary to print.  [default: 40]",
)
@sampling_options
def sample(
    stan_file: str,
    cut: str | None,
    data: str | None,
    include_paths: tuple[str, ...],
    csv: str | None,
    stan_csv: str | None,
    upstream: tuple[str, ...],
    row_count: int,
    **flags: Any,
) -> None:
    """Sample the cut posterior, and print its summary and diagnostics.

    \b
    Examples:
      cutstan sample model.stan --cut cut.toml --data data.json --csv draws.csv
      cutstan sample model.stan --cut cut.toml --data data.json --seed 1 --output run
      cutstan sample model.stan --cut cut.toml --data data.json --upstream 'prevalence=fit/*.csv'
    """
    from cutstan.fit import summary
    from cutstan.fit.csv import iterate_csv_chunks, prepare_stan_csv_paths, write_csv

    arguments, input_files = parse_sampling_flags(flags)
    if csv == "/dev/stdout":
        csv = "-"
    if sources := _parse_upstream(upstream):
        from cutstan.io.draws import expand_patterns

        arguments["upstream"] = sources
        input_files += [path for patterns in sources.values() for path in expand_patterns(patterns)]
    model = load_model(stan_file, cut, include_paths)
    guard = create_output_guard(model, [data, *input_files], flags["output_dir"])
    if csv == "-" and sys.stdout is None:
        raise CutstanError("--csv - needs stdout, which is closed.")
    if csv and csv != "-":
        guard.check_file(csv)
    if stan_csv:
        prepare_stan_csv_paths(model.name, stan_csv, model.build_settings(chains=flags["chains"]).chains, guard)
    fit = model.sample(data=data, **arguments)

    if csv and csv != "-":
        write_csv(fit.run, fit.metadata, csv)
    if stan_csv:
        fit.save_csvfiles(stan_csv)
    if csv == "-":  # last, so that a stdout failure cannot prevent writing the files
        sys.stdout.buffer.writelines(iterate_csv_chunks(fit.run, fit.metadata))
        sys.stdout.buffer.flush()
    sections = [summary.format_heading(fit.run, fit.metadata)]
    if row_count:
        table, note = summary.summarize_first_scalars(fit.run, fit.metadata, row_count)
        sections.append(format_table(table) + (note and f"\n{note} Use --rows for more."))
    click.echo("\n\n".join([*sections, summary.format_diagnostics(fit.run)]) + "\n", err=csv == "-")
    click.echo(summary.format_status(fit.run), err=csv == "-" or not fit.passed)
    if not fit.passed:
        raise click.exceptions.Exit(EXIT_DIAGNOSTICS_FAILED)


def _parse_upstream(upstream: Sequence[str]) -> dict[str, list[str]]:
    sources: dict[str, list[str]] = {}
    for assignment in upstream:
        module, _, path = assignment.partition("=")
        if not module or not path:
            raise CutstanError(
                f"Cannot read --upstream {assignment}.", hint="Write it as --upstream prevalence=draws.csv."
            )
        sources.setdefault(module, []).append(os.path.expanduser(path))
    return sources
