"""`cutstan plan` and `cutstan translate`: the commands that analyse a cut without sampling."""

import click

from cutstan.cli.options import create_output_guard, engine_option, load_model, model_options


@click.command()
@model_options
@engine_option
@click.option("--explain", metavar="NAME", multiple=True, help="Explain why a variable belongs to its module.")
@click.option("--plots", metavar="DIR", help="Save plots of the model's graph and of the modules' order.")
def plan(
    stan_file: str,
    cut: str | None,
    data: str | None,
    include_paths: tuple[str, ...],
    engine: str,
    explain: tuple[str, ...],
    plots: str | None,
) -> None:
    """Show the modules, their order and the factorisation.

    \b
    Examples:
      cutstan plan model.stan > cut.toml
      cutstan plan model.stan --cut cut.toml --data data.json --plots figures
      cutstan plan model.stan --cut cut.toml --data data.json --explain theta
    """
    model = load_model(stan_file, cut, include_paths)
    if plots:
        from cutstan.report.output_files import check_plot_paths, save_plots

        check_plot_paths(create_output_guard(model, [data]), plots, ["graph", "order"])
    translation = model.plan(data, engine=engine)
    click.echo("\n\n".join(translation.explain(name) for name in explain) if explain else str(translation))
    if plots:
        for path in save_plots(translation, plots):
            click.echo(f"Wrote {path}", err=True)


@click.command()
@model_options
@engine_option
@click.option("--output", metavar="DIR", required=True, help="The directory for the programs and their manifest.")
def translate(
    stan_file: str, cut: str | None, data: str | None, include_paths: tuple[str, ...], engine: str, output: str
) -> None:
    """Write one standalone Stan program per module.

    \b
    Example:
      cutstan translate model.stan --cut cut.toml --data data.json --output modules
    """
    for path in load_model(stan_file, cut, include_paths).translate(output, data, engine=engine):
        click.echo(path)
