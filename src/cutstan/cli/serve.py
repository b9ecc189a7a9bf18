"""`cutstan serve`."""

from collections.abc import Callable
from pathlib import Path

import click

from cutstan.errors import create_missing_extra_error
from cutstan.service.limits import Limits


def _create_limit_option(
    flag: str, field_name: str, metavar: str, help_text: str
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    default = getattr(Limits, field_name)
    value_type = click.IntRange(1, 10**12)
    return click.option(
        flag, field_name, type=value_type, default=default, metavar=metavar, help=f"{help_text}  [default: {default}]"
    )


@click.command()
@click.option(
    "--dir", "directory", default="cutstan-jobs", metavar="DIR", help="Job directory.  [default: cutstan-jobs]"
)
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="[default: 127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 selects a free port.  [default: 8000]")
@click.option("--token", envvar="CUTSTAN_TOKEN", help="Or set CUTSTAN_TOKEN.  [default: generated, in DIR/token]")
@click.option("--cores", type=click.IntRange(1), metavar="N", help="Shared by the jobs.  [default: every core]")
@_create_limit_option("--max-body", "max_body_megabytes", "MB", "Maximum request size.")
@_create_limit_option("--max-draws", "max_draws", "N", "Maximum draws per job.")
@_create_limit_option("--max-values", "max_values", "N", "Maximum draws times columns per job.")
@_create_limit_option("--max-memory", "max_memory_megabytes", "MB", "Maximum memory per process.")
@_create_limit_option("--max-seconds", "job_timeout_seconds", "S", "Timeout of a job.")
@_create_limit_option(
    "--max-plan-seconds", "plan_timeout_seconds", "S", "Timeout of a plan, a translation or a report."
)
@_create_limit_option("--max-queue", "max_queue_length", "N", "Maximum number of queued jobs.")
def serve(directory: str, host: str, port: int, token: str | None, cores: int | None, **limits: int) -> None:
    """Serve plans, translations and runs over HTTP. Jobs resume when the server restarts.

    \b
    Example:
      cutstan serve --dir jobs &
      curl -H "Authorization: Bearer $(cat jobs/token)" http://127.0.0.1:8000/jobs \\
        -F model=@model.stan -F cut=@cut.toml -F data=@data.json
    """
    from cutstan.settings import Settings

    try:
        from cutstan.service import server
    except ModuleNotFoundError as error:
        raise create_missing_extra_error("service", "The service", error) from None
    core_count = Settings(threads=cores).thread_count
    server.serve(Path(directory).expanduser().absolute(), host, port, token, Limits(cores=core_count, **limits))
