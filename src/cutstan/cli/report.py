"""`cutstan report`."""

import click

from cutstan.storage.output_guard import OutputGuard


@click.command()
@click.argument("run_directory", metavar="RUN")
@click.option("--output", metavar="FILE", required=True, help="The HTML file to write.")
@click.option("--plots", metavar="DIR", help="Also save each plot as a file.")
@click.option(
    "--format", "plot_format", type=click.Choice(["png", "svg", "pdf"]), default="png", help="Plot file format."
)
def report(run_directory: str, output: str, plots: str | None, plot_format: str) -> None:
    """Write a self-contained HTML report on a stored run.

    \b
    Examples:
      cutstan sample model.stan --cut cut.toml --data data.json --output run
      cutstan report run --output report.html
      cutstan report run --output report.html --plots figures --format pdf
    """
    from cutstan.fit.loading import load
    from cutstan.report import read_saved_results, save_plots, write_report
    from cutstan.report.html import FIGURE_NAMES
    from cutstan.report.output_files import check_plot_paths

    fit, saved_results = load(run_directory), read_saved_results(run_directory)
    if plots:
        check_plot_paths(OutputGuard(), plots, FIGURE_NAMES, plot_format)
    write_report(fit, output, *saved_results)
    click.echo(output)
    for result in (fit, *saved_results) if plots else ():
        for path in save_plots(result, str(plots), plot_format):
            click.echo(path)
