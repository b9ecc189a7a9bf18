"""A trusted and a suspect sample of one mean, whose semi-modular posteriors and scores have closed forms."""

import numpy as np
from scipy.stats import norm

from cutstan import CutModel

BIAS_SD = 0.2
CUT = {"trusted": ["z"], "suspect": ["y"]}
PROGRAM = f"""
data {{
  int n_z, n_y;
  vector[n_z] z;
  vector[n_y] y;
}}
parameters {{
  real phi;
  real bias;
}}
model {{
  phi ~ normal(0, 2);
  bias ~ normal(0, {BIAS_SD});
  z ~ normal(phi, 1);
  y ~ normal(phi + bias, 1);
}}
"""


def create_model():
    return CutModel(stan_code=PROGRAM, cut=CUT)


def simulate_data(n_z, n_y, bias, seed=0):
    rng = np.random.default_rng(seed)
    return {"n_z": n_z, "n_y": n_y, "z": rng.normal(0, 1, n_z), "y": rng.normal(bias, 1, n_y)}


def compute_posterior(z, y, influence):
    """The mean and covariance of (phi, bias)."""
    first_stage_covariance = np.linalg.inv(np.diag([1 / 4 + len(z), BIAS_SD**-2]) + influence * len(y))
    mean, variance = (
        first_stage_covariance[0] @ (np.array([z.sum(), 0]) + influence * y.sum()),
        first_stage_covariance[0, 0],
    )
    precision = BIAS_SD**-2 + len(y)
    slope = np.array([1, -len(y) / precision])
    return slope * mean + [0, y.sum() / precision], variance * np.outer(slope, slope) + np.diag([0, 1 / precision])


def compute_loo_elpd(data, influence):
    """The exact log predictive density of each observation, by label."""
    scores = {}
    for name, coefficients in (("z", np.array([1, 0])), ("y", np.array([1, 1]))):
        for i, value in enumerate(data[name]):
            training_data = {**data, name: np.delete(data[name], i)}
            mean, covariance = compute_posterior(training_data["z"], training_data["y"], influence)
            scores[f"{name}[{i + 1}]"] = norm.logpdf(
                value, coefficients @ mean, np.sqrt(1 + coefficients @ covariance @ coefficients)
            )
    return scores
