"""Listed updates of a hierarchical linear-Gaussian program, sampled end to end, against their closed forms."""

from dataclasses import replace

import numpy as np
from support.gaussian_dag import GaussianDag
from support.reference import Z_LIMIT, estimate_mean_error

from cutstan import CutModel
from cutstan.explore import cuts

PARAMETERS = ["mu", "t", "b", "next"]
MEANS = {
    "mu": {},
    "t": {"mu": 0.8},
    "b": {"mu": -0.5},
    "next": {"t": 1, "b": 1},
    "ya": {"t": 1.5},
    "yb": {"t": 1, "b": 2},
    "yc": {"b": 1, "mu": 1},
}
DATA = {"ya": 2.0, "yb": -3.0, "yc": 4.0}


def build_program():
    means = {node: " + ".join(f"{slope} * {p}" for p, slope in mean.items()) or "0" for node, mean in MEANS.items()}
    statements = " ".join(f"{node} ~ normal({mean}, 1);" for node, mean in means.items())
    return f"data {{ real {', '.join(DATA)}; }} parameters {{ real {', '.join(PARAMETERS)}; }} model {{ {statements} }}"


def test_updates_with_any_decisions_and_influence_match_their_closed_forms():
    linear_forms = {
        node: np.array([[*(mean.get(p, 0) - (p == node) for p in PARAMETERS), -DATA.get(node, 0)]])
        for node, mean in MEANS.items()
    }
    model, rng = CutModel(stan_code=build_program(), cut={name: [name] for name in DATA}), np.random.default_rng(0)
    actual = cuts(model, DATA).list_candidates(5000)
    for seed, index in enumerate(rng.integers(len(actual), size=30)):
        cut = actual[index].cut
        if seed % 2:
            cut = replace(cut, modules=tuple(replace(m, influence=rng.choice([0, 0.4, 1])) for m in cut.modules))
        candidate = model.with_cut(cut)
        mean, covariance = GaussianDag(PARAMETERS, linear_forms).compute_cut_moments(candidate.plan(DATA).factorisation)
        draws = candidate.sample(DATA, seed=seed).draws(PARAMETERS, concat_chains=True) - mean
        products = (draws[:, :, None] * draws[:, None] - covariance)[:, *np.triu_indices(len(mean))]
        for errors in (*draws.T, *products.T):
            assert abs(errors.mean()) < Z_LIMIT * estimate_mean_error(errors, np.inf), cut.to_toml()
