"""`cutstan cuts`, `compare`, `sweep` and `select`."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cutstan._util.files import create_directory, open_output, write_output
from cutstan.cli.options import (
    EXIT_DIAGNOSTICS_FAILED,
    combine_decorators,
    create_output_guard,
    engine_option,
    load_model,
    model_options,
    parse_sampling_flags,
    sampling_options,
)
from cutstan.errors import CutstanError, Location
from cutstan.storage.output_guard import OutputGuard

if TYPE_CHECKING:
    from cutstan.explore import Selection

_CUT_NAME_COLUMNS = ("cut", "cut__")

_merge_option = click.option(
    "--merge/--no-merge", default=True, help="Whether modules may be merged.  [default: merge]"
)
_vars_option = click.option(
    "--var", "vars", metavar="NAME", multiple=True, help="A variable to show.  [default: parameters]"
)
_plots_option = click.option("--plots", metavar="DIR", help="Save the plots in this directory.")
_scoring_options = combine_decorators(
    click.option("--predict", metavar="MODULE", multiple=True, help="A module whose data are scored.  [default: all]"),
    click.option("--folds", default="5", metavar="K|loo", help="Cross-validation folds.  [default: 5]"),
    click.option("--stacked", metavar="FILE", help="Write the stacked draws as CSV."),
    click.option("--best", metavar="FILE", help="Write the best cut as TOML."),
)
_result_options = combine_decorators(
    click.option("--csv", metavar="FILE", help="Write the whole table."),
    click.option("--json", metavar="FILE", help="Write the whole result, without draws."),
    click.option("--output", metavar="RUN", help="Store the listed cut's run with this result, for cutstan report."),
    sampling_options,
)


@click.command()
@model_options
@engine_option
@_merge_option
@click.option("--output", metavar="DIR", help="Write one .toml for each cut posterior.")
@click.option(
    "--limit", type=click.IntRange(1), default=1000, metavar="N", help="Maximum number of cuts.  [default: 1000]"
)
def cuts(
    stan_file: str,
    cut: str | None,
    data: str | None,
    include_paths: tuple[str, ...],
    engine: str,
    merge: bool,
    output: str | None,
    limit: int,
) -> None:
    """List each distinct cut posterior over the listed modules and their mergers.

    \b
    Example:
      cutstan cuts model.stan --cut cut.toml --data data.json --output cuts
    """
    from cutstan import explore

    model = load_model(stan_file, cut, include_paths)
    space = explore.cuts(model, data, merge=merge, engine=engine)
    candidates = space.list_candidates(limit)
    file_stems = [f"cut_{number:0{len(str(len(candidates)))}}" for number in range(1, len(candidates) + 1)]
    if output:
        texts = (
            f"# {candidate.name}\n# {' '.join(candidate.formula.split())}\n\n{candidate.cut.to_toml()}"
            for candidate in candidates
        )
        _write_cuts(Path(output), dict(zip(file_stems, texts, strict=True)), create_output_guard(model, [data]))
    click.echo(f"Distinct cut posteriors: {len(candidates):,}. Ways to merge, order and decide: {space.count():,}.")
    for name, candidate in zip(file_stems, candidates, strict=True):
        click.echo(f"\n{name}: {candidate.name}\n  {candidate.formula}")


def _write_cuts(directory: Path, texts: Mapping[str, str], guard: OutputGuard) -> None:
    """Writes the missing cut files. Raises if `directory` has a cut file that differs from `texts`."""
    for path in sorted(directory.glob("cut_[0-9]*.toml")):
        if not path.is_file() or path.read_bytes() != texts.get(path.stem, "").encode():
            raise CutstanError(
                "The directory holds other cuts.", Location(str(path)), "Remove them, or choose a new directory."
            )
    missing_files = {path: text for name, text in texts.items() if not (path := directory / f"{name}.toml").exists()}
    guard.check_files(missing_files)
    create_directory(directory)
    for path, text in missing_files.items():
        write_output(path, text.encode())


@click.command()
@model_options
@click.option("--with", "other_cuts", metavar="CUT", multiple=True, help="A cut file, or a directory of them.")
@_vars_option
@_plots_option
@_result_options
def compare(other_cuts: tuple[str, ...], vars: tuple[str, ...], **flags: Any) -> None:
    """Compare the cut with full Bayes and plug-in, or with other cuts.

    \b
    Examples:
      cutstan compare model.stan --cut cut.toml --data data.json
      cutstan compare model.stan --cut cut.toml --data data.json --with other.toml --csv shifts.csv
    """
    from cutstan import explore

    command = _ExploreCommand(flags, other_cuts)
    result = explore.compare(command.model, command.data, command.cuts, vars=vars or None, **command.sampling_arguments)
    command.write_results(result, result.table)


@click.command()
@model_options
@click.option("--influence", default="11", metavar="N|A,B,...", help="A number of points, or values.  [default: 11]")
@click.option("--temper", metavar="MODULE", multiple=True, help="A module to temper.  [default: all with a parent]")
@click.option("--scores/--no-scores", default=True, help="Whether to score each value.  [default: scores]")
@_scoring_options
@_vars_option
@_plots_option
@_result_options
def sweep(
    influence: str,
    temper: tuple[str, ...],
    scores: bool,
    predict: tuple[str, ...],
    folds: str,
    vars: tuple[str, ...],
    **flags: Any,
) -> None:
    """Sweep the influence from the cut (influence 0) to full Bayes (1), and rank the values.

    \b
    Examples:
      cutstan sweep model.stan --cut cut.toml --data data.json --plots plots
      cutstan sweep model.stan --cut cut.toml --data data.json --influence 0,0.1,0.5,1 --predict cancer
    """
    from cutstan import explore

    if not scores and (predict or flags["stacked"] or flags["best"]):
        raise CutstanError("--predict, --stacked and --best need the scores.", hint="Drop --no-scores.")
    command = _ExploreCommand(flags)
    arguments: dict[str, Any] = {"temper": temper or None, "predict": predict or None, "vars": vars or None}
    result = explore.sweep(
        command.model,
        command.data,
        _parse_grid(influence),
        scores=scores,
        folds=_parse_folds(folds),
        **arguments,
        **command.sampling_arguments,
    )
    command.write_results(result, result.path, result.selection)


def _parse_folds(text: str) -> Any:
    return int(text) if text.isdecimal() else text


def _parse_grid(text: str) -> int | list[float]:
    try:
        return int(text) if text.isdigit() and int(text) > 1 else [float(value) for value in text.split(",")]
    except ValueError:
        raise CutstanError(f"Cannot read --influence {text}.", hint="Write it as 11, or as 0,0.1,0.5,1.") from None


@click.command()
@model_options
@click.option("--among", metavar="CUT", multiple=True, help="A cut file, or a directory of them.  [default: every cut]")
@click.option(
    "--search", type=click.IntRange(1), metavar="STEPS", help="Search the cuts by MCMC, and do not list them."
)
@click.option("--temperature", default=1.0, metavar="T", help="Higher values explore more widely.  [default: 1]")
@click.option(
    "--limit", type=click.IntRange(1), default=200, metavar="N", help="Maximum number of cuts.  [default: 200]"
)
@_merge_option
@_scoring_options
@_result_options
def select(
    among: tuple[str, ...],
    search: int | None,
    temperature: float,
    limit: int,
    merge: bool,
    predict: tuple[str, ...],
    folds: str,
    **flags: Any,
) -> None:
    """Rank cuts by how well they predict held-out data, and stack them. For influence, see sweep.

    \b
    Examples:
      cutstan select model.stan --cut cut.toml --data data.json --predict trusted --stacked draws.csv
      cutstan select model.stan --cut cut.toml --data data.json --search 200 --best best.toml
    """
    from cutstan import explore

    if among and search:
        raise CutstanError("--among names the candidates, so there is nothing to --search.")
    command = _ExploreCommand(flags, among)
    arguments = {"predict": predict or None, "folds": _parse_folds(folds), "merge": merge, **command.sampling_arguments}
    if search:
        result = explore.search(command.model, command.data, steps=search, temperature=temperature, **arguments)
    else:
        result = explore.select(command.model, command.data, command.cuts, limit=limit, **arguments)
    command.write_results(result, result.table, result)


class _ExploreCommand:
    """The inputs and outputs of an exploration command. Output paths are validated before sampling."""

    def __init__(self, flags: dict[str, Any], cut_paths: Sequence[str] = ()) -> None:
        stan_file, cut, self.data = flags.pop("stan_file"), flags.pop("cut"), flags.pop("data")
        self.model = load_model(stan_file, cut, flags.pop("include_paths"))
        self.cuts = [file for path in cut_paths for file in _list_cut_files(path)] or None
        self.plot_directory, self.run_directory = flags.pop("plots", None), flags.pop("output")
        self.output_paths = {
            name: path for name in ("csv", "json", "stacked", "best") if (path := flags.pop(name, None))
        }
        self.sampling_arguments, inits_files = parse_sampling_flags(flags)
        if len(set(map(os.path.realpath, self.output_paths.values()))) < len(self.output_paths):
            raise CutstanError("Two outputs would be written to the same file.")
        guard = create_output_guard(self.model, [self.data, *(self.cuts or ()), *inits_files], self.run_directory)
        if self.plot_directory:
            from cutstan.report.output_files import check_plot_paths

            check_plot_paths(guard, self.plot_directory, ["comparison", "influence"])
            create_directory(self.plot_directory)
        for path in self.output_paths.values():
            guard.check_file(path)
        self.stored_fit = self.run_directory and self.model.sample(
            data=self.data, output_dir=self.run_directory, **self.sampling_arguments
        )
        if self.stored_fit:
            self.sampling_arguments["seed"] = self.stored_fit.seed

    def write_results(self, result: Any, table: Any, selection: "Selection | None" = None) -> None:
        """Writes the output files, prints `result`, and exits with status 3 if its diagnostics failed."""
        try:
            self._write_files(result, table, selection)
        finally:  # print the result even if a file cannot be written
            click.echo(result.format_text() + "\n")
        click.echo(f"Seed {result.seed}. {result.format_status()}", err=not result.passed)
        if not result.passed:
            raise click.exceptions.Exit(EXIT_DIAGNOSTICS_FAILED)

    def _write_files(self, result: Any, table: Any, selection: "Selection | None") -> None:
        for name, path in self.output_paths.items():
            if name == "json":
                write_output(path, json.dumps(result.to_json(), indent=1).encode() + b"\n")
            elif name == "csv":
                _write_csv(path, table)
            elif selection and name == "stacked":
                _write_csv(path, selection.stacked)
            elif selection:
                write_output(path, selection.cuts[selection.best].to_toml().encode())
        if self.run_directory or self.plot_directory:
            from cutstan import report

            if self.run_directory:
                report.keep_findings(result, self.run_directory)
            if self.plot_directory:
                report.save_plots(result, self.plot_directory)


def _list_cut_files(path: str) -> list[str]:
    files = sorted(map(str, Path(path).glob("*.toml"))) if os.path.isdir(path) else [path]
    if not files:
        raise CutstanError("The directory holds no .toml file.", Location(path))
    return files


def _write_csv(path: str, table: Any) -> None:
    """Prefixes an apostrophe to cut names that a spreadsheet would evaluate as formulas."""
    escaped_columns = {
        column: table[column].str.replace(r"^(?=[-=+@])", "'", regex=True)
        for column in table
        if column in _CUT_NAME_COLUMNS
    }
    with open_output(path) as file:
        table.assign(**escaped_columns).to_csv(file, index=False, compression=None)
