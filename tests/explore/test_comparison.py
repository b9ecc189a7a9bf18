import json

import numpy as np
import pytest
from support import two_samples
from support.fits import load_case_model
from support.reference import case

from cutstan import CutstanError
from cutstan.explore import compare

DATA = two_samples.simulate_data(10, 40, bias=2)


def test_shifts_and_ratios_match_their_closed_forms():
    result = compare(two_samples.create_model(), DATA, seed=1)
    (cut_mean, covariance), (full_mean, full_covariance) = (
        two_samples.compute_posterior(DATA["z"], DATA["y"], power) for power in (0, 1)
    )
    sd = np.sqrt(np.diag(covariance))
    rows = result.table.set_index(["cut", "variable"])
    assert (
        abs(rows.loc["full Bayes", "shift"] - (full_mean - cut_mean) / sd)
        < 4.5 * rows.loc["full Bayes", "shift_mcse"] + 0.2
    ).all()
    np.testing.assert_allclose(rows.loc["full Bayes", "sd_ratio"], np.sqrt(np.diag(full_covariance)) / sd, rtol=0.08)
    conditional_sd = np.sqrt(1 / np.linalg.inv(covariance)[1, 1])
    np.testing.assert_allclose(rows.loc["plug-in", "sd_ratio"], [0, conditional_sd / sd[1]], rtol=0.08)
    assert "the data of suspect pull phi up by" in result.findings[0]
    assert result.passed
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["pulls"][0]["module"] == "suspect"


def test_consistent_data_have_no_feedback_effect():
    consistent_data = DATA | {"y": DATA["y"] - DATA["y"].mean() + DATA["z"].mean()}
    assert "shift no mean" in compare(two_samples.create_model(), consistent_data, seed=1).findings[0]


def test_feedback_effect_is_attributed_to_the_conflicting_module():
    data = {"N": 12} | {name: np.linspace(-1, 1, 12) for name in ("ya", "yb", "vb", "yc", "vc")}
    data["yc"] = data["yc"] + 4
    model = load_case_model("decide_given_copy", {"one": ["ya"], "two": ["yb", "vb"], "three": ["yc", "vc"]})
    feedback_effects = compare(model, data, seed=1, draws=1000).pulls.set_index(["module", "variable"])["shift"]
    assert abs(feedback_effects["two", "theta"]) < 0.25
    # yc - vc measures theta + b / 2, and b has only its prior while two is cut off.
    precision = 1 / (2 / 12 + 1)
    assert feedback_effects["three", "theta"] == pytest.approx(
        4 * precision / (12.25 + precision) * 12.25**0.5, abs=0.2
    )


def test_any_cuts_can_be_compared_and_share_their_common_factors():
    other_cuts = {"second": case("decide_keep_second") / "cut.toml"}
    result = compare(
        load_case_model("decide_condition"), case("decide_condition") / "data.json", other_cuts, seed=1, draws=1000
    )
    rows = result.table.set_index(["cut", "variable"])
    assert rows.loc[("second", "theta"), "shift"] == pytest.approx((2.2925 - 0.3082) / 0.2857, rel=0.1)
    assert result.fits["second"].run.reports["blue"] is result.fits["cut"].run.reports["blue"]


def test_one_module_has_no_plug_in():
    result = compare(two_samples.create_model().with_cut({"all": ["y", "z"]}), DATA, seed=1, draws=400)
    assert list(result.fits) == ["cut", "full Bayes"]
    assert "no plug-in" in str(result)


def test_a_misspelt_variable_is_rejected():
    with pytest.raises(CutstanError, match="Did you mean phi"):
        compare(two_samples.create_model(), DATA, vars="phii", draws=100)
