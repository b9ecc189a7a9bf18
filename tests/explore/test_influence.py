import json

import numpy as np
import pytest
from support import two_samples
from support.fits import load_case_model
from support.reference import case

from cutstan import CutModel, CutstanError
from cutstan.explore import sweep

# The HPV model, with each population's survey and follow-up divided into equal parts.
SPLIT_HPV_PROGRAM = """
data {
  int N, R;
  array[R] int population, nhpv, Npart, ncases;
  vector[R] Npop;
}
parameters {
  vector<lower=0, upper=1>[N] phi;
  vector[2] theta;
}
model {
  theta ~ normal(0, sqrt(1000));
  nhpv ~ binomial(Npart, phi[population]);
  ncases ~ poisson_log(log(Npop / 1000) + theta[1] + theta[2] * phi[population]);
}
"""


def get_best_influence(result, score="elpd"):
    return result.scores.set_index("influence").groupby("module")[score].idxmax().to_dict()


def test_sweep_marginals_match_their_closed_forms():
    data = two_samples.simulate_data(10, 40, bias=2)
    result = sweep(two_samples.create_model(), data, 5, scores=False, seed=1)
    assert list(result.fits) == [0, 0.25, 0.5, 0.75, 1]
    for influence, rows in result.path.groupby("influence"):
        mean, covariance = two_samples.compute_posterior(data["z"], data["y"], influence)
        assert (abs(rows["mean"] - mean) < 4.5 * rows["mcse"]).all()
        np.testing.assert_allclose(rows["sd"], np.sqrt(np.diag(covariance)), rtol=0.07)
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["scores"] is None


def test_split_hpv_counts_select_influence_0_and_1():
    """Carmona and Nicholls' question, asked by cross-validation: a held-out part leaves the rest of its population."""
    hpv_data, rng, part_count = json.loads((case("hpv") / "data.json").read_text()), np.random.default_rng(0), 5
    part_sizes = [[len(part) for part in np.array_split(range(count), part_count)] for count in hpv_data["Npart"]]
    data = {
        "N": 13,
        "R": 13 * part_count,
        "population": np.repeat(np.arange(1, 14), part_count),
        "Npart": np.ravel(part_sizes),
        "nhpv": np.ravel(
            [rng.multivariate_hypergeometric(*pair) for pair in zip(part_sizes, hpv_data["nhpv"], strict=True)]
        ),
        "ncases": rng.multinomial(hpv_data["ncases"], [1 / part_count] * part_count).ravel(),
        "Npop": np.repeat(hpv_data["Npop"], part_count) / part_count,
    }
    model = CutModel(stan_code=SPLIT_HPV_PROGRAM, cut={"prevalence": ["nhpv"], "cancer": ["ncases"]})
    result = sweep(model, data, [0, 0.1, 0.3, 1], seed=1, draws=2000)
    assert get_best_influence(result) == {"prevalence": 0, "cancer": 1}


@pytest.mark.filterwarnings("ignore:(?s).*unreliable scores")
def test_hpv_scores_of_whole_populations_and_waic():
    result = sweep(load_case_model("hpv"), case("hpv") / "data.json", [0, 0.3, 1], seed=1)
    assert get_best_influence(result, "waic") == {"prevalence": 0, "cancer": 1}
    scores = result.scores.set_index(["module", "influence"])
    # In the cut, a prevalence that has lost its one count is uniform, and so is that count.
    uniform = -np.log1p(json.loads((case("hpv") / "data.json").read_text())["Npart"]).sum()
    assert abs(scores["elpd"]["prevalence", 0] - uniform) < 4.5 * scores["mcse"]["prevalence", 0]
    assert scores["elpd"]["prevalence", 0.3] > scores["elpd"]["prevalence", 1]
    assert scores["elpd"]["cancer", 1] > scores["elpd"]["cancer", 0]
    assert scores["unreliable"]["cancer", 0] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"influence": [0, 2]}, "from 0 to 1"),
        ({"influence": 0.5}, "from 0 to 1"),
        ({"temper": "trusted"}, "Temper suspect"),
        ({"temper": "suspec"}, "Did you mean suspect"),
    ],
)
def test_bad_arguments_are_rejected(arguments, message):
    with pytest.raises(CutstanError, match=message):
        sweep(two_samples.create_model(), two_samples.simulate_data(4, 4, 0), **arguments)
