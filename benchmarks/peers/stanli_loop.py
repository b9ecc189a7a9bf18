"""A tuned Python loop over stanli, which runs Stan in process and needs no compiler.

Each program is parsed once and the fixed data are turned into JSON once. A pilot fit of the child at the parent's mean
gives a metric, a step size and starting points. Each child then makes a few NUTS transitions with no adaptation.
Workers are forked processes.
"""

import json
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import stanli
from problem import Case, Data, Draws, Job, ToolOutput

PILOT_DRAWS = 100
STEP_SIZE_FACTOR = 0.5  # the pilot's step is too long for the children that are narrower than the pilot
BATCHES_PER_WORKER = 4


class Program:
    """One of a case's programs, compiled once."""

    def __init__(self, case: Case, name: str) -> None:
        self.fast_math = name in case.fast_math
        self.mir = stanli.stan_to_mir(case.read_source(name), fast_math=self.fast_math)

    def instantiate(self, data: Data | str) -> stanli.Model:
        return stanli.Model(mir=self.mir, data=data, fast_math=self.fast_math)


@dataclass(frozen=True)
class Child:
    """All that a worker needs to fit the child for any parent draw."""

    program: Program
    data_json: str
    initial_points: np.ndarray
    tuning: Data

    def fit(self, first_seed: int, upstream_draws: Draws) -> Draws:
        """One draw for each upstream row."""
        rows = []
        for seed, values in enumerate(
            zip(*(column.tolist() for column in upstream_draws.values()), strict=True), first_seed
        ):
            data = f"{self.data_json[:-1]},{json.dumps(dict(zip(upstream_draws, values, strict=True)))[1:]}"
            start = self.initial_points[seed % len(self.initial_points)]
            fit = self.program.instantiate(data).sample(
                chains=1, parallel_chains=1, seed=seed, inits=start, **self.tuning
            )
            rows.append(fit.draws()[0])
        # The last fit's names serve for all the rows.
        return extract_variables(stanli.Fit(fit.names, np.concatenate(rows)[None], None, 0, 0))


def extract_variables(fit: stanli.Fit) -> Draws:
    return {name: fit[name] for name in fit.variables}


def concatenate_draws(parts: list[Draws]) -> Draws:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def fit_parent(job: Job, data: Data) -> Draws:
    case = job.case
    fit = (
        Program(case, "parent")
        .instantiate(case.select_data("parent", data))
        .sample(
            chains=2,
            parallel_chains=job.threads,
            samples=job.draws // 2 * case.thin,
            thin=case.thin,
            seed=job.seed,
            delta=case.delta,
            refresh=0,
        )
    )
    return extract_variables(fit)


def tune_child(job: Job, program: Program, data: Data, upstream_draws: Draws) -> Child:
    case = job.case
    metric = "dense_e" if case.dense else "diag_e"
    model = program.instantiate(data | {name: values.mean(0) for name, values in upstream_draws.items()})
    pilot = model.sample(
        chains=1, seed=job.seed + 1, warmup=500, samples=PILOT_DRAWS, metric=metric, delta=case.delta, refresh=0
    )
    declared = {name.split("[")[0] for name in model.constrained_names[: model.n_unconstrained]}
    values = {name: pilot[name] for name in declared}
    initial_points = [model.unconstrain({name: values[name][i] for name in declared}) for i in range(PILOT_DRAWS)]
    tuning = {
        "metric": metric,
        "inv_metric": pilot.inv_metric[0],
        "step_size": STEP_SIZE_FACTOR * float(pilot.step_size[0]),
    }
    tuning |= {"warmup": case.inner_length - 1, "samples": 1, "adapt_engaged": False, "refresh": 0}
    return Child(program, json.dumps(data), np.array(initial_points), tuning)


def run(job: Job) -> ToolOutput:
    import multiprocessing  # here, as stanli_frozen has no use for it

    data, start = job.read_data(), perf_counter()
    program = Program(job.case, "child")
    setup, child_seconds = perf_counter() - start, []
    length = -(-job.draws // (BATCHES_PER_WORKER * job.threads))

    def fit_children(step: Data, upstream_draws: Draws) -> Draws:
        child = tune_child(job, program, job.case.select_data("child", data) | step, upstream_draws)
        start_time, first_seed = perf_counter(), (1000 * job.seed + len(child_seconds)) * job.draws
        batches = [
            (first_seed + i, {name: values[i : i + length] for name, values in upstream_draws.items()})
            for i in range(0, job.draws, length)
        ]
        parts = pool.starmap(child.fit, batches, chunksize=1)
        child_seconds.append(perf_counter() - start_time)
        return concatenate_draws(parts)

    with multiprocessing.get_context("fork").Pool(job.threads) as pool:
        draws = job.case.sample_cut(data, job.draws, lambda: fit_parent(job, data), fit_children)
    return ToolOutput(draws, setup, sum(child_seconds))
