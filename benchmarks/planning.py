"""How the time and memory of planning grow with the observations, and with the steps of an `each` module.

python benchmarks/planning.py
"""

import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import peak

from cutstan import CutModel

ROWS_PROGRAM = """data { int N; vector[N] y; vector[N] x; array[N] int source; }
parameters { real mu; real slope; real bias; }
model { mu ~ normal(0, 1); slope ~ normal(0, 1); bias ~ normal(0, 1); LIKELIHOOD }"""
VECTORISED = "y ~ normal(mu + slope * x + bias * (to_vector(source) - 1), 1);"
LOOP = "for (n in 1:N) { if (source[n] == 1) y[n] ~ normal(mu + slope * x[n], 1); else y[n] ~ normal(mu + bias, 1); }"
CHAIN_PROGRAM = """data { int T; array[T] vector[10] X; } parameters { vector[T] state; }
model { state[1] ~ normal(0, 1); state[2:T] ~ normal(state[1:(T - 1)], 1);
for (t in 1:T) X[t] ~ normal(state[t], 1); }"""


def measure_planning(shape: str, size: int) -> tuple[float, float]:
    """The seconds from the program's text to its Plan, and the megabytes by which that raises the peak."""
    rng = np.random.default_rng(1)
    if shape == "each":
        code, data = CHAIN_PROGRAM, {"T": size, "X": rng.normal(size=(size, 10))}
        cut = {"module": [{"name": "step", "each": "t in 1:T", "observes": ["X[t]"]}]}
    else:
        code = ROWS_PROGRAM.replace("LIKELIHOOD", VECTORISED if shape == "rows, vectorised" else LOOP)
        data = {"N": size, "y": rng.normal(size=size), "x": rng.normal(size=size), "source": rng.integers(1, 3, size)}
        cut = {"trial": ["y[source == 1]"], "registry": ["y[source == 2]"]}
    start = time.perf_counter()
    model = CutModel(stan_code=code, cut=cut)
    baseline_megabytes = peak.get_peak_megabytes()
    assert len(model.plan(data).plan.stages) > 1
    return time.perf_counter() - start, peak.get_peak_megabytes() - baseline_megabytes


def main() -> None:
    print("| Shape | Size | Seconds | MB | Ten times the size: seconds | MB |\n|---|---|---|---|---|---|")
    for shape, size in (("rows, vectorised", 100_000), ("rows, in a loop", 100_000), ("each", 1000)):
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            small, large = pool.map(measure_planning, [shape] * 2, [size, 10 * size])
        print(f"| {shape} | {size:,} | {small[0]:.2f} | {small[1]:.0f} | {large[0]:.2f} | {large[1]:.0f} |", flush=True)


if __name__ == "__main__":
    main()
