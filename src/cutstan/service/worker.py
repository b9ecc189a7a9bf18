"""The process that parses, plans and runs a submitted program: `worker ACTION DIRECTORY LIMITS [THREADS]`.

It reads DIRECTORY/request.json, and writes JSON lines to stdout: progress messages, then the result.
"""

import faulthandler
import fcntl
import json
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cutstan._util.files import lock_directory
from cutstan._util.signals import TERMINATION_SIGNALS, TerminationHandler
from cutstan.errors import CutstanError
from cutstan.service.limits import MEGABYTE, Limits

REQUEST_FILE, RESPONSE_FILE, RUN_DIRECTORY, REPORT_FILE = "request.json", "answer.json", "run", "report.html"
PROGRESS_INTERVAL_SECONDS = 0.1  # the minimum between two messages for one module
SendMessage = Callable[[dict[str, Any]], None]


class _ProgressReporter:
    def __init__(self, send_message: SendMessage) -> None:
        self._send_message = send_message
        self._last_send_times: dict[str, float] = {}

    def update(self, module: str, phase: str, done: int, total: int) -> None:
        if phase == "done" or time.monotonic() > self._last_send_times.get(module, 0) + PROGRESS_INTERVAL_SECONDS:
            self._last_send_times[module] = time.monotonic()
            self._send_message({"module": module, "progress": {"phase": phase, "done": done, "total": total}})


def _read_request(directory: Path) -> tuple[Any, dict[str, Any] | None, dict[str, Any]]:
    """Returns the model, its converted data, and the other arguments.

    The cut and the data are parsed here, because `CutModel` would interpret a string as a path.
    """
    from cutstan.cut import parse_cut
    from cutstan.io.data import ConvertedData, parse_data, read_data
    from cutstan.model import CutModel
    from cutstan.syntax.includes import MemoryIncludeResolver

    request = json.loads((directory / REQUEST_FILE).read_bytes())
    cut, data = request.pop("cut"), request.pop("data")
    model = CutModel(
        stan_code=request.pop("model"),
        cut=parse_cut(cut.removeprefix("\ufeff"), "cut") if isinstance(cut, str) else cut,
        name=request.pop("name"),
        includes=MemoryIncludeResolver(request.pop("includes")),
    )
    if data is not None:
        values = parse_data(data.removeprefix("\ufeff"), "data") if isinstance(data, str) else read_data(data)
        data = ConvertedData(values)
    return model, data, {name: value for name, value in request.items() if value is not None}


def _run_plan_action(directory: Path) -> None:

    model, data, _ = _read_request(directory)
    summary = model.plan(data).summarize_plan()
    steps = [
        {
            "name": step.name,
            "observes": step.observes,
            "infers": step.infers,
            "copies": step.copies,
            "given": step.given,
            "influence": step.influence,
        }
        for step in summary.steps
    ]
    edges = [
        {"parent": edge.parent, "child": edge.child, "shares": edge.shares, "is_fixed": edge.is_fixed}
        for edge in summary.edges
    ]
    response = {
        "text": summary.text,
        "formula": summary.formula,
        "notes": summary.notes,
        "steps": steps,
        "edges": edges,
    }
    (directory / RESPONSE_FILE).write_text(json.dumps(response))


def _run_translate_action(directory: Path) -> None:
    model, data, _ = _read_request(directory)
    files = {path.name: path.read_text(encoding="utf-8") for path in model.translate(directory / "files", data)}
    (directory / RESPONSE_FILE).write_text(json.dumps({"files": files}))


def _run_report_action(directory: Path) -> None:
    from cutstan.fit.loading import load
    from cutstan.report import write_report

    write_report(load(directory / RUN_DIRECTORY), directory / REPORT_FILE)


def _run_sample_action(directory: Path, limits: Limits, threads: int, send_message: SendMessage) -> bool:
    model, data, arguments = _read_request(directory)
    column_count = model.plan(
        data or {}, seed=arguments["seed"], engine=arguments.get("engine", "auto")
    ).plan.column_count
    if (value_count := arguments["draws"] * column_count) > limits.max_values:
        raise CutstanError(
            f"{arguments['draws']:,} draws of {column_count:,} columns are {value_count:,} values. "
            f"This server's limit is {limits.max_values:,} (--max-values)."
        )
    arguments |= {
        "threads": threads,
        "output_dir": directory / RUN_DIRECTORY,
        "show_progress": _ProgressReporter(send_message),
    }
    return bool(model.sample(data, **arguments).passed)


def _set_resource_limits(limits: Limits) -> None:
    for resource_id, limit in (
        (resource.RLIMIT_DATA, limits.max_memory_megabytes * MEGABYTE),
        (resource.RLIMIT_CORE, 0),
    ):
        hard_limit = resource.getrlimit(resource_id)[1]
        resource.setrlimit(
            resource_id, (limit if hard_limit == resource.RLIM_INFINITY else min(limit, hard_limit),) * 2
        )
    faulthandler.enable()


def _request_signal_on_server_exit() -> None:
    """Requests SIGIO on end of file on stdin, which occurs when the server exits."""
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        os.read(0, 1)
        raise KeyboardInterrupt  # the server has already exited


def main(action: str, directory_name: str, limits_json: str, threads: str = "1") -> None:
    directory, limits = Path(directory_name), Limits(**json.loads(limits_json))
    message_stream = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # redirect library output to the log

    def send_message(message: dict[str, Any]) -> None:
        with suppress(BrokenPipeError):
            message_stream.write(json.dumps(message) + "\n")

    handler = TerminationHandler([*TERMINATION_SIGNALS, signal.SIGIO])
    out_of_memory_message = f"Out of memory: this server's limit is {limits.max_memory_megabytes:,} MB (--max-memory)."
    try:
        handler.install()
        _set_resource_limits(limits)
        _request_signal_on_server_exit()
        if action == "sample":
            with lock_directory(directory, busy_message=None):  # wait for a killed server's worker to exit
                send_message({"passed": _run_sample_action(directory, limits, int(threads), send_message)})
        else:
            {"plan": _run_plan_action, "translate": _run_translate_action, "report": _run_report_action}[action](
                directory
            )
            send_message({"passed": True})
    except CutstanError as error:
        error_message = str(error).replace(f"{directory}{os.sep}", "")[:10_000]
        send_message({"error": out_of_memory_message if "std::bad_alloc" in error_message else error_message})
    except MemoryError:
        send_message({"error": out_of_memory_message})
    except KeyboardInterrupt:
        pass  # the exit status encodes the signal
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(handler.exit_status or 0)  # without waiting for threads, which may be in native code


if __name__ == "__main__":
    main(*sys.argv[1:])
