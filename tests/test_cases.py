"""The cases with known answers, from the program's text to its draws."""

import json
import warnings

import numpy as np
import pytest
from support.fits import get_case_fit, load_case_model
from support.reference import case, find_mismatches, list_case_names

from cutstan import DiagnosticsWarning
from cutstan.errors import CutstanError
from cutstan.io.data import read_data

REFERENCE_CASES = [
    name for name in list_case_names() if (case(name) / "reference.json").exists() and not name.startswith("hard_")
]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.cmdstan) if name.startswith("compiled_") else name
        for name in REFERENCE_CASES
    ],
)
def test_the_draws_match_the_reference(name):
    fit = get_case_fit(name)
    assert fit.passed, fit.diagnose()
    assert not find_mismatches(fit.draws_pd(), json.loads((case(name) / "reference.json").read_text()))


@pytest.mark.parametrize("name", list_case_names("refuse_*"))
def test_invalid_input_raises_with_the_offending_name(name):
    with warnings.catch_warnings(), pytest.raises((CutstanError, DiagnosticsWarning)) as exception_info:
        warnings.simplefilter("error", DiagnosticsWarning)
        load_case_model(name).sample(case(name) / "data.json", seed=1)
    expected = json.loads((case(name) / "refusal.json").read_text())
    assert exception_info.type is not DiagnosticsWarning or expected.get("may_flag")
    assert all(word in str(exception_info.value) for word in expected["must_mention"])


@pytest.mark.parametrize(
    ("name", "later", "rows"),
    [
        ("hpv", "ncases", ...),
        ("slice_diamond", "yd", ...),
        ("slice_each_chain", "X", 4),
        ("slice_ranges_split_vector", "y", -1),
    ],
)
def test_a_later_modules_data_leave_the_earlier_draws_bit_identical(name, later, rows):
    before, data = get_case_fit(name), read_data(case(name) / "data.json")
    data[later] = np.array(data[later])
    data[later][rows] += 3
    after = load_case_model(name).sample(data, seed=1)
    is_last = np.array(before.metadata.inferred_in) == before.metadata.plan_summary.steps[-1].name
    is_same = (before.draws(concat_chains=True) == after.draws(concat_chains=True)).all(axis=0)
    assert is_same[~is_last].all() and not is_same[is_last].any()


@pytest.mark.parametrize("name", ["three_sources", "slice_each_chain", "influence_chain"])
def test_a_seed_gives_the_same_draws_on_any_number_of_threads(name):
    np.testing.assert_array_equal(get_case_fit(name, threads=1).draws(), get_case_fit(name, threads=3).draws())
