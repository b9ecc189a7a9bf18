"""The textbook loop: one CmdStan process per parent draw, default warm-up, one draw kept.

Both programs are compiled afresh. Every child costs the same on average, so a few hundred draws give the rate.
"""

import logging
import multiprocessing
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter

import numpy as np
from cmdstanpy import CmdStanModel, compile_stan_file
from problem import Draws, Job, ToolOutput


def run(job: Job) -> ToolOutput:
    logging.getLogger("cmdstanpy").disabled = True
    case, data = job.case, job.read_data()
    child_data = case.select_data("child", data)
    shared_options = {"adapt_delta": case.delta, "show_progress": False}

    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(job.threads) as pool:
        start = perf_counter()
        sources = [Path(directory, f"{program}.stan") for program in ("parent", "child")]
        for path in sources:
            path.write_text(case.read_source(path.stem), encoding="utf-8")
        # In processes, as compiling changes the working directory.
        with multiprocessing.get_context("fork").Pool(min(job.threads, 2)) as compilers:
            parent, child = (CmdStanModel(exe_file=item) for item in compilers.map(compile_stan_file, sources))
        compile_end = perf_counter()

        upstream = parent.sample(
            case.select_data("parent", data),
            chains=4,
            parallel_chains=job.threads,
            iter_sampling=job.draws // 4 * case.thin,
            thin=case.thin,
            seed=job.seed,
            **shared_options,
        ).stan_variables()
        parent_end = perf_counter()

        def fit_child(i: int) -> Draws:
            inputs = child_data | {name: upstream[name][i] for name in case.upstream_names}
            with tempfile.TemporaryDirectory() as output:
                seed = job.seed * job.draws + i
                return child.sample(
                    inputs, chains=1, iter_warmup=1000, iter_sampling=1, seed=seed, output_dir=output, **shared_options
                ).stan_variables()

        rows = list(pool.map(fit_child, range(job.draws)))
        downstream = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
        return ToolOutput(upstream | downstream, compile_end - start, perf_counter() - parent_end)
