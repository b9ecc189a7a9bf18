"""cutstan, at its default settings, as its users call it."""

import sys
from pathlib import Path
from time import perf_counter, process_time

import pandas as pd
import peak
from problem import Data, Job, ToolOutput


def run_python_api(job: Job, engine: str) -> ToolOutput:
    start, cpu_start = perf_counter(), process_time()
    from cutstan import CutModel
    from cutstan.engines import Engines
    from cutstan.inference import _sampler

    model = CutModel(stan_file=job.case.directory / "model.stan", cut=job.case.directory / "cut.toml")
    translation = model.plan(job.data_file)
    if engine == "cmdstan":
        Engines(engine, job.threads).prepare(translation.plan.stages)
    setup = perf_counter() - start
    fit = model.sample(translation.data, draws=job.draws, seed=job.seed, threads=job.threads, engine=engine)
    draws, cpu = fit.stan_variables(), process_time() - cpu_start

    def get_extra_metrics() -> Data:
        gradients = sum(report.get("gradients", 0) for report in fit.run.reports.values())
        return {
            "gradients_per_draw": gradients / job.draws,
            "gradient_share": _sampler.seconds_in_stan() / cpu,
            "draws_megabytes": 8e-6 * job.draws * translation.plan.column_count,
            "failures": [str(item) for item in fit.failures],
        }

    return ToolOutput(draws, setup, get_extra_metrics=get_extra_metrics)


def run_command_line(job: Job, directory: Path) -> tuple[pd.DataFrame, Data]:
    """The whole command, from starting Python to the CSV file on disk."""
    command = [str(Path(sys.executable).with_name("cutstan")), "sample", str(job.case.directory / "model.stan")]
    options = {"cut": job.case.directory / "cut.toml", "data": job.data_file, "csv": directory / "draws.csv"}
    options |= {"draws": job.draws, "seed": job.seed, "threads": job.threads}
    status, seconds, megabytes = peak.measure_command(
        [*command, *(f"--{key}={value}" for key, value in options.items())]
    )
    if status not in (0, 3):
        sys.exit(status)  # the command has printed the error
    failures = ["its diagnostics failed"] if status else []
    return pd.read_csv(options["csv"], comment="#"), {"seconds": seconds, "megabytes": megabytes, "failures": failures}
