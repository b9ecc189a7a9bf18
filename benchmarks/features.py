"""Times the features around sampling through each interface that has them, on a small and a large input.

Python is timed with its imports done, the command line as a whole command, and HTTP against a running server.
"""

import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.fits import get_case_arguments
from support.servers import CUTSTAN, build_request, start_service

import cutstan
from cutstan import explore
from cutstan.report import write_report

SMALL_DRAW_COUNT, LARGE_DRAW_COUNT = 4_000, 100_000


def time_action(action):
    if action is None:
        return "-"
    start_time = time.perf_counter()
    action()
    return f"{time.perf_counter() - start_time:.2f}"


def make_command_action(*command_line):
    def run():
        process = subprocess.run([*CUTSTAN, *map(str, command_line)], capture_output=True, text=True)
        if process.returncode not in (0, 3):
            sys.exit(process.stderr)

    return run


def iterate_features(case, draws, directory, server):
    """Each feature's name, and how Python, the command line and HTTP do it. Later ones read what earlier ones store."""
    files, settings = get_case_arguments(case), {"draws": draws, "seed": 1}
    model, data, flags = cutstan.CutModel(files[0], cut=files[2]), files[4], [*files, "--draws", draws, "--seed", 1]
    run, jobs = directory / "run", []

    def submit_job():
        jobs.append(server.submit_job(build_request(case, threads=2, **settings)))
        if error := server.wait_for_job(jobs[0])["error"]:
            sys.exit(error)

    def make_fetch_action(endpoint):
        return lambda: server.http.get(f"{jobs[0]}/{endpoint}").raise_for_status()

    yield "cuts", lambda: list(explore.cuts(model, data)), make_command_action("cuts", *files), None
    yield "compare", lambda: explore.compare(model, data, **settings), make_command_action("compare", *flags), None
    if draws == SMALL_DRAW_COUNT:
        yield "select", lambda: explore.select(model, data, **settings), make_command_action("select", *flags), None
    yield (
        "stored run",
        lambda: model.sample(data, output_dir=run, **settings),
        make_command_action("sample", *flags, "--output", directory / "other"),
        submit_job,
    )
    yield "load and summary", lambda: cutstan.load(run).summary(), None, make_fetch_action("summary")
    yield (
        "report with plots",
        lambda: write_report(cutstan.load(run), directory / "a.html"),
        make_command_action("report", run, "--output", directory / "b.html"),
        make_fetch_action("report"),
    )
    yield "to_arviz", lambda: cutstan.load(run).to_arviz(), None, None


def main():
    import arviz  # noqa: F401 (so that the first row does not pay for the import)

    warnings.simplefilter("ignore", cutstan.DiagnosticsWarning)
    print("| Feature | Case, draws | Python | Command | HTTP |\n|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        start_service(Path(temp_directory, "jobs"), "--cores", 2) as server,
    ):
        for case, draws in (("biased_normal", SMALL_DRAW_COUNT), ("hpv", LARGE_DRAW_COUNT)):
            (directory := Path(temp_directory, case)).mkdir()
            for name, *actions in iterate_features(case, draws, directory, server):
                print(f"| {name} | {case}, {draws:,} | {' | '.join(map(time_action, actions))} |", flush=True)


if __name__ == "__main__":
    main()
