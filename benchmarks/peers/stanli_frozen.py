"""stanli without a model build per parent draw, which is most of stanli_loop's time on a small child.

`frozen.stan` is the child with the upstream variables as its last parameters, unbounded. They start
at the parent's draw and are held there by an inverse metric of almost zero. One model then serves
every draw, as many chains of one native call. The frozen momenta hide U-turns, so the depth is capped.
"""

from time import perf_counter

import numpy as np
from problem import Data, Draws, Job, ToolOutput

from peers.stanli_loop import Program, concatenate_draws, fit_parent, tune_child

MAX_DEPTH = 3
FROZEN_INVERSE_MASS = 1e-30  # inverse mass: a upstream value moves by about 1e-14
CHAINS_PER_CALL = 500
SHORT_RUN_DRAWS = 40_000  # draws


def run(job: Job) -> ToolOutput:
    case, data, start = job.case, job.read_data(), perf_counter()
    child, frozen = Program(case, "child"), Program(case, "frozen")
    inner_length = case.frozen_inner_length if job.draws <= SHORT_RUN_DRAWS else case.inner_length
    setup, child_seconds = perf_counter() - start, []

    def fit_children(step: Data, upstream_draws: Draws) -> Draws:
        fixed = case.select_data("child", data) | step
        pilot, model = tune_child(job, child, fixed, upstream_draws), frozen.instantiate(fixed)
        start_time, free_count = perf_counter(), pilot.initial_points.shape[1]
        inv_metric = FROZEN_INVERSE_MASS * np.eye(model.n_unconstrained)
        inv_metric[:free_count, :free_count] = pilot.tuning["inv_metric"]
        tuning = pilot.tuning | {"inv_metric": inv_metric, "max_depth": MAX_DEPTH, "warmup": inner_length - 1}
        inits = np.column_stack([np.resize(pilot.initial_points, (job.draws, free_count)), *upstream_draws.values()])
        parts = []
        for i in range(0, job.draws, CHAINS_PER_CALL):
            batch, seed = inits[i : i + CHAINS_PER_CALL], (1000 * job.seed + len(child_seconds)) * job.draws + i
            fit = model.sample(chains=len(batch), parallel_chains=job.threads, seed=seed, inits=batch, **tuning)
            parts.append({name: fit[name] for name in fit.variables if name not in upstream_draws})
        child_seconds.append(perf_counter() - start_time)
        return concatenate_draws(parts)

    return ToolOutput(
        case.sample_cut(data, job.draws, lambda: fit_parent(job, data), fit_children), setup, sum(child_seconds)
    )
