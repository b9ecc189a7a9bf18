"""NumPyro on the CPU in float64, with the children vectorised over parent draws.

The parent and a pilot fit of the child (at the parent's mean) use NUTS. The children use HMC with
the pilot's metric and a fixed number of leapfrog steps, because a vectorised NUTS batch waits
for its deepest tree. Batches are spread over one host device per thread. Tracing and compiling
are done ahead of each stage and counted as setup.
"""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.util import constrain_fn, potential_energy
from problem import Data, Draws, Job, ToolOutput

from peers.numpyro_models import MODELS, Values

STEP_SIZE_FACTOR = 0.5  # the pilot's step is too long for the children that are narrower than the pilot
MAX_BATCH_SIZE = 50  # children per vectorised batch, and
MAX_BATCH_VALUES = 1_000_000  # the most data over them all: small enough to stay in cache
PILOT_DRAWS = 100


class Target:
    """A NumPyro model as functions of one flat unconstrained vector."""

    def __init__(self, model: Callable[[Values], None], data: Values) -> None:
        def trace_latents() -> Values:
            sites = handlers.trace(handlers.seed(model, 0)).get_trace(data)
            return {k: s["value"] for k, s in sites.items() if s["type"] == "sample" and not s["is_observed"]}

        zeros = {name: np.zeros(value.shape) for name, value in jax.eval_shape(trace_latents).items()}
        self.origin, unravel = ravel_pytree(zeros)
        self.potential = lambda q: potential_energy(model, (data,), {}, unravel(q))
        self.constrain = lambda q: constrain_fn(model, (data,), {}, unravel(q), return_deterministic=True)

    def run_nuts(self, key: jax.Array, warmup: int, draws: int, **tuning: Any) -> tuple[HMCState, jax.Array]:
        """The final state of one adaptive chain, and its unconstrained draws."""
        init, step = hmc(self.potential, algo="NUTS")
        start_key, key = jax.random.split(key)
        start = jax.random.uniform(start_key, self.origin.shape, minval=-2, maxval=2)
        state = init(start, warmup, trajectory_length=None, rng_key=key, **tuning)
        state, path = jax.lax.scan(lambda s, _: (s := step(s), s.z), state, length=warmup + draws)
        return state, path[warmup:]


class CompiledCallTimer:
    """Compiles each function once, outside the time that it adds to `seconds`."""

    def __init__(self) -> None:
        self.seconds: dict[Any, float] = {}
        self._compiled: dict[Any, Any] = {}

    def call(self, wrap: Any, function: Any, *arguments: Any) -> Any:
        if function not in self._compiled:
            self._compiled[function] = wrap(function).lower(*arguments).compile()
        start_time = perf_counter()
        result = jax.device_get(self._compiled[function](*arguments))
        self.seconds[function] = self.seconds.get(function, 0.0) + perf_counter() - start_time
        return result


def run(job: Job) -> ToolOutput:
    numpyro.set_host_device_count(job.threads)
    numpyro.enable_x64()
    numpyro.enable_validation(False)
    case, models, raw_data = job.case, MODELS[job.case.name], job.read_data()
    data = {name: np.asarray(value) for name, value in raw_data.items()}
    per_device, timer, start = job.draws // job.threads, CompiledCallTimer(), perf_counter()
    seeds = np.random.default_rng(job.seed)
    max_batch_size = min(
        MAX_BATCH_SIZE, max(1, MAX_BATCH_VALUES // sum(map(np.size, case.select_data("child", data).values())))
    )
    batch = max(size for size in range(1, max_batch_size + 1) if per_device % size == 0)  # a remainder compiles twice

    def make_keys() -> np.ndarray:
        return seeds.integers(2**32, size=(job.threads, 2), dtype=np.uint32)

    def merge_device_axis(parts: Values) -> Draws:
        return {name: values.reshape(job.draws, *values.shape[2:]) for name, values in parts.items()}

    def fit_parent(key: jax.Array) -> Values:
        target = Target(models.parent, data)
        _, path = target.run_nuts(key, 1000, per_device * case.thin, target_accept_prob=case.delta)
        return jax.vmap(target.constrain)(path[:: case.thin])

    def fit_pilot(key: jax.Array, inputs: Values) -> tuple[jax.Array, jax.Array, jax.Array]:
        target = Target(models.child, models.derive(data | inputs))
        state, path = target.run_nuts(key, 500, PILOT_DRAWS, dense_mass=case.dense, target_accept_prob=case.delta)
        root = jnp.linalg.cholesky if case.dense else jnp.sqrt
        return path, root(state.adapt_state.inverse_mass_matrix), state.adapt_state.step_size

    def fit_child(key: jax.Array, inputs: Values, pilot: tuple[jax.Array, ...]) -> Values:
        (start_key, jitter_key, key), (initial_points, scale, step_size) = jax.random.split(key, 3), pilot
        target = Target(models.child, models.derive(data | inputs))
        origin = jax.random.choice(start_key, initial_points)

        # Whitening by the pilot's metric spares every child its own copy of the dense matrix.
        def unwhiten(u: jax.Array) -> jax.Array:
            return origin + (scale @ u if case.dense else scale * u)

        init, step = hmc(lambda u: target.potential(unwhiten(u)), algo="HMC")
        fixed = {"adapt_step_size": False, "adapt_mass_matrix": False, "trajectory_length": None}
        state = init(target.origin, 0, num_steps=case.leapfrog_count, rng_key=key, **fixed)

        def transition(state: HMCState, size: jax.Array) -> tuple[HMCState, None]:
            return step(state._replace(adapt_state=state.adapt_state._replace(step_size=size))), None

        sizes = (
            STEP_SIZE_FACTOR * step_size * jax.random.uniform(jitter_key, (case.inner_length,), minval=0.5, maxval=1.5)
        )
        state, _ = jax.lax.scan(transition, state, sizes)
        return target.constrain(unwhiten(state.z))

    def fit_shard(key: jax.Array, upstream_draws: Values, step: Values, pilot: tuple[jax.Array, ...]) -> Values:
        rows = (jax.random.split(key, per_device), upstream_draws)
        return jax.lax.map(lambda row: fit_child(row[0], step | row[1], pilot), rows, batch_size=batch)

    def fit_children(step: Data, upstream_draws: Draws) -> Draws:
        step = {name: np.asarray(value) for name, value in step.items()}
        pilot = timer.call(
            jax.jit, fit_pilot, make_keys()[0], step | {name: item.mean(0) for name, item in upstream_draws.items()}
        )
        shards = {name: item.reshape(job.threads, per_device, *item.shape[1:]) for name, item in upstream_draws.items()}
        return merge_device_axis(
            timer.call(partial(jax.pmap, in_axes=(0, 0, None, None)), fit_shard, make_keys(), shards, step, pilot)
        )

    draws = case.sample_cut(
        raw_data, job.draws, lambda: merge_device_axis(timer.call(jax.pmap, fit_parent, make_keys())), fit_children
    )
    return ToolOutput(draws, perf_counter() - start - sum(timer.seconds.values()), timer.seconds[fit_shard])
