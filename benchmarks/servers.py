"""What the store, Dask and the service add to a run of about ten seconds, and a stored run's peak memory.

Each figure is the wall time of a whole `cutstan sample`, or for the service that from submitting to the job's end.
Dask has a worker process for each thread, and its workers and the server are running before the clock starts.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import peak

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.fits import get_case_arguments
from support.servers import CUTSTAN, build_request, start_dask_client, start_dask_worker, start_service

OVERHEAD_GOALS = {"store": 0.1, "service": 0.1, "dask": 0.2}
CALIBRATION_DRAWS = {"pkpd": 4_000, "propensity": 10_000, "longitudinal": 20_000, "hpv": 200_000}
WIDE_CHILD = """
data { real y; vector[200] z; }
parameters { real phi; vector[200] theta; }
model { phi ~ normal(0, 1); y ~ normal(phi, 1); theta ~ normal(0, 1); z ~ normal(phi + theta, 1); }
"""


def measure_sample(files, draws, threads, *flags):
    """Wall seconds and peak megabytes."""
    settings = ["--draws", draws, "--threads", threads, "--seed", 1, "--rows", 0]
    status, seconds, megabytes = peak.measure_command([*CUTSTAN, "sample", *files, *settings, *flags])
    if status not in (0, 3):
        sys.exit("The run failed.")
    return seconds, megabytes


def measure_stored_run(files, draws, threads, directory):
    try:
        return measure_sample(files, draws, threads, "--output", directory / "run")
    finally:
        shutil.rmtree(directory / "run", ignore_errors=True)


def measure_service_job(server, request):
    start_time = time.perf_counter()
    state = server.wait_for_job(job := server.submit_job(request))
    seconds = time.perf_counter() - start_time
    if state["state"] != "finished":
        sys.exit(state["error"])
    server.http.delete(job)
    return seconds, None


def calibrate_draw_count(case, seconds, threads):
    """Scales up from a short run, whose start-up and tuning do not grow with the draws."""
    draws = CALIBRATION_DRAWS[case]
    short_seconds, long_seconds = (
        measure_sample(get_case_arguments(case), item, threads)[0] for item in (draws // 10, draws)
    )
    return max(int(round(0.9 * draws * (seconds - short_seconds) / max(long_seconds - short_seconds, 0.1), -3)), 1000)


def report_overheads(options, directory):
    with start_dask_client() as client, ExitStack() as stack:
        address, threads = client.scheduler.address, options.threads
        for index in range(threads):
            stack.enter_context(start_dask_worker(address, directory / f"worker{index}"))
        server = stack.enter_context(start_service(directory / "jobs", "--cores", threads, "--max-draws", 10**9))
        client.wait_for_workers(threads)
        measure_sample(get_case_arguments("hpv"), 4000, threads, "--scheduler", address)  # the workers import cutstan
        print(
            "case         draws  plain s",
            *(f"{f'{name} (goal {goal:.0%})':>20}" for name, goal in OVERHEAD_GOALS.items()),
        )
        for case in options.cases:
            files, draws = (
                get_case_arguments(case),
                options.draws or calibrate_draw_count(case, options.seconds, threads),
            )
            runners = {
                "plain": partial(measure_sample, files, draws, threads),
                "store": partial(measure_stored_run, files, draws, threads, directory),
                "service": partial(
                    measure_service_job, server, build_request(case, draws=draws, threads=threads, seed=1)
                ),
                "dask": partial(measure_sample, files, draws, threads, "--scheduler", address),
            }
            rounds = [{name: runner()[0] for name, runner in runners.items()} for _ in range(options.rounds)]
            min_seconds = {name: min(item[name] for item in rounds) for name in runners}
            cells = (
                f"{min_seconds[name]:11.2f} s {min_seconds[name] / min_seconds['plain'] - 1:+6.1%}"
                for name in OVERHEAD_GOALS
            )
            print(f"{case:10}{draws:8} {min_seconds['plain']:8.2f}", *cells, flush=True)


def report_memory(options, directory):
    (directory / "wide.stan").write_text(WIDE_CHILD)
    (directory / "cut.toml").write_text(
        "".join(f'[[module]]\nname = "{name}"\nobserves = ["{name}"]\n' for name in "yz")
    )
    (directory / "data.json").write_text(json.dumps({"y": 1, "z": [i / 100 for i in range(200)]}))
    files = [directory / "wide.stan", "--cut", directory / "cut.toml", "--data", directory / "data.json"]
    print("A stored child of 200 parameters (goal: under 1,000 MB)")
    for draws in (250_000, 1_000_000):
        seconds, megabytes = measure_stored_run(files, draws, options.threads, directory)
        print(f"{draws:9,} draws: {seconds:5.1f} s, peak {megabytes:.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=list(CALIBRATION_DRAWS), default=["pkpd", "hpv"])
    parser.add_argument("--seconds", type=float, default=10, help="of a plain run")
    parser.add_argument("--draws", type=int, help="in place of --seconds")
    parser.add_argument("--rounds", type=int, default=2, help="the best of which is shown")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--no-memory", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if options.cases:
            report_overheads(options, Path(directory))
        if not options.no_memory:
            report_memory(options, Path(directory))


if __name__ == "__main__":
    main()
