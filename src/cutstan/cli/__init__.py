"""The `cutstan` command. Results go to stdout; progress and errors go to stderr."""

import atexit
import errno
import io
import os
import sys
import warnings
from contextlib import suppress
from importlib import import_module
from typing import Any

import click

from cutstan._util.signals import TerminationHandler
from cutstan._version import __version__
from cutstan.cli.options import EXIT_BAD_INPUT, EXIT_BROKEN_PIPE, EXIT_DIAGNOSTICS_FAILED, EXIT_INTERRUPTED
from cutstan.errors import CutstanError, DiagnosticsWarning, suggest_name

# A command's module is imported only when it runs.
_COMMAND_MODULES = {
    "plan": "translate",
    "translate": "translate",
    "sample": "sample",
    "report": "report",
    "compare": "explore",
    "cuts": "explore",
    "sweep": "explore",
    "select": "explore",
    "serve": "serve",
}


_WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)


class _CommandGroup(click.Group):
    """Imports commands lazily and maps exceptions to exit codes."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Without arguments, acts as the process entry point: installs signal handlers and exits the process.

        It bypasses interpreter shutdown, which would join a thread blocked in native code, or free that thread's data.
        """
        if args or kwargs:
            return self.main(*args, **kwargs)
        handler, exit_status = TerminationHandler(), 1
        atexit.register(lambda: _exit_process(handler.exit_status or exit_status))  # runs after the libraries' handlers
        try:
            handler.install()
            self.main()
        except SystemExit as exit_request:
            exit_status = int(exit_request.code or 0)
        except KeyboardInterrupt:
            exit_status = EXIT_INTERRUPTED
        except OSError as error:  # from --help or --version, or from printing an error
            exit_status = _report_os_error(error)
        except Exception:
            sys.excepthook(*sys.exc_info())
        if handler.exit_status or exit_status not in (0, EXIT_DIAGNOSTICS_FAILED):  # threads may still be running
            _exit_process(handler.exit_status or exit_status)
        sys.exit(exit_status)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMAND_MODULES:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"There is no command {cmd_name}. {suggest_name(cmd_name, _COMMAND_MODULES)}")
        command: click.Command = getattr(import_module(f"cutstan.cli.{_COMMAND_MODULES[cmd_name]}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")  # some consoles cannot encode the formulae
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DiagnosticsWarning)  # the commands print the status themselves
                warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
                return super().invoke(ctx)
        except CutstanError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(EXIT_BAD_INPUT)
        except MemoryError:
            click.echo("Error: Out of memory. Reduce --draws, or store the draws on disk with --output.", err=True)
            ctx.exit(EXIT_BAD_INPUT)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(EXIT_INTERRUPTED)
        except OSError as error:
            ctx.exit(_report_os_error(error))


def _report_os_error(error: OSError) -> int:
    """Prints `error`, unless it is a broken pipe, and returns the exit status."""
    if isinstance(error, BrokenPipeError):
        return EXIT_BROKEN_PIPE
    is_stream_error = error.errno in _WRITE_ERRNOS and error.filename is None
    with suppress(OSError):
        click.echo(
            f"Error: Cannot write the output: {error.strerror}." if is_stream_error else f"Error: {error}", err=True
        )
    return EXIT_BAD_INPUT


def _exit_process(exit_status: int) -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError, ValueError):  # commands flush as they write, so any failure has been reported
            stream.flush()
    os._exit(exit_status)


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="cutstan")
def main() -> None:
    """Cut posteriors from an unchanged joint Stan program.

    \b
    Examples:
      cutstan plan model.stan > cut.toml         # print a starter cut file
      cutstan plan model.stan --cut cut.toml --data data.json
      cutstan sample model.stan --cut cut.toml --data data.json --output run
      cutstan report run --output report.html

    \b
    Exit codes:
      0  success; the diagnostics passed
      2  bad input, or an invalid cut
      3  the diagnostics failed; the draws are still written, and marked
    """
