"""The arguments and exit codes that the commands share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import click

from cutstan.errors import CutstanError
from cutstan.storage.output_guard import OutputGuard

if TYPE_CHECKING:
    from cutstan.model import CutModel

EXIT_BAD_INPUT = 2
EXIT_DIAGNOSTICS_FAILED = 3
EXIT_INTERRUPTED = 130  # 128 + SIGINT
EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE

Command = TypeVar("Command", bound=Callable[..., Any])


def combine_decorators(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Returns one decorator that is equivalent to stacking `decorators` in the given order."""

    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


model_options = combine_decorators(
    click.argument("stan_file", metavar="MODEL"),
    click.option("--cut", metavar="CUT", help="The cut, as a TOML file. Without it, a starter cut is printed."),
    click.option("--data", metavar="DATA", help="The data, as a JSON or Rdump file."),
    click.option("--include-path", "include_paths", metavar="DIR", multiple=True, help="A directory for #include."),
)

engine_option = click.option(
    "--engine", type=click.Choice(["auto", "stanli", "cmdstan"]), default="auto", help="[default: auto]"
)

sampling_options = combine_decorators(
    click.option("--draws", type=int, metavar="N", help="Draws over all chains.  [default: 4000]"),
    click.option("--chains", type=int, metavar="C", help="[default: 4]"),
    click.option("--seed", type=int, metavar="S", help="[default: random]"),
    click.option("--threads", type=int, metavar="T", help="Never changes the draws.  [default: every core]"),
    engine_option,
    click.option("--child-draws", type=int, metavar="K", help="Child draws per upstream draw.  [default: 1]"),
    click.option("--iter-warmup", type=int, metavar="N", help="Warm-up iterations per chain."),
    click.option("--adapt-delta", type=float, metavar="P", help="Target acceptance rate of warm-up."),
    click.option("--max-treedepth", type=int, metavar="D", help="Maximum tree depth of NUTS."),
    click.option("--metric", type=click.Choice(["diag", "dense", "low_rank"]), help="[default: chosen per module]"),
    click.option("--inits", metavar="RADIUS|FILE", help="Initial values: a radius, or a JSON or Rdump file."),
    click.option("--inner-length", type=int, metavar="N", help="Transitions per child draw.  [default: by audit]"),
    click.option("--thin", type=int, metavar="N", help="Keep every Nth draw of a parent."),
    click.option(
        "--set",
        "modules",
        metavar="MODULE.OPTION=VALUE",
        multiple=True,
        help="One of the seven options above, for one module: --set cancer.adapt_delta=0.95",
    ),
    click.option("--progress/--no-progress", "show_progress", default=None, help="[default: on a terminal]"),
)


def load_model(stan_file: str, cut: str | None, include_paths: Sequence[str] = ()) -> "CutModel":
    """Loads the model. If `cut` is None, prints a starter cut and raises CutstanError."""
    from cutstan.model import CutModel, create_starter_cut

    if cut is None:
        click.echo(create_starter_cut(stan_file, include_paths).rstrip())
        hint = "Save the starter cut as cut.toml, put the most trusted module first, and pass --cut cut.toml."
        raise CutstanError("--cut is missing.", hint=hint)
    return CutModel(stan_file=stan_file, cut=cut, include_paths=include_paths)


def create_output_guard(
    model: "CutModel", other_inputs: Iterable[str | None], run_directory: str | None = None
) -> OutputGuard:
    return OutputGuard([*model.input_paths, *filter(None, other_inputs)], run_directory)


def parse_sampling_flags(flags: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the `CutModel.sample` arguments set in `flags`, and the paths of the initial-value files."""
    arguments = {name: value for name, value in flags.items() if value is not None and name != "modules"}
    inits_files: list[str] = []

    def parse_value(option: str, text: str) -> Any:
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(text)
        if option != "inits":
            return text
        from cutstan.io.data import read_data

        inits_files.append(text)
        return read_data(text)

    if "inits" in arguments:
        arguments["inits"] = parse_value("inits", arguments["inits"])
    for assignment in flags.get("modules", ()):
        qualified_option, _, text = assignment.rpartition("=")
        module, _, option = qualified_option.rpartition(".")
        if not module:
            raise CutstanError(f"Cannot read --set {assignment}.", hint="Write it as --set cancer.adapt_delta=0.95.")
        option = option.replace("-", "_")
        arguments.setdefault("modules", {}).setdefault(module, {})[option] = parse_value(option, text)
    return arguments, inits_files
