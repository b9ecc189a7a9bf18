import numpy as np
import pytest
from support.fits import load_case_model
from support.reference import case

from cutstan import CutstanError, read_cut
from cutstan.explore import cuts
from cutstan.explore.candidates import read_named_cuts


def test_hpv_has_four_posteriors_and_the_declared_cut_is_first():
    model = load_case_model("hpv")
    space = cuts(model, case("hpv") / "data.json")
    actual = list(space)
    assert (len(actual), space.count()) == (4, 7)
    assert actual[0].cut == model.cut
    assert actual[0].formula == "p(phi | nhpv) p(theta | phi, ncases)"
    assert [module.observes for module in actual[-1].cut.modules] == [("nhpv", "ncases")]


def test_each_candidate_formula_matches_its_plan():
    model, data = load_case_model("decide_given_copy"), case("decide_given_copy") / "data.json"
    actual = cuts(model, data).list_candidates()
    assert (
        len({candidate.name for candidate in actual})
        == len({candidate.formula for candidate in actual})
        == len(actual)
        > 50
    )
    for index in np.linspace(0, len(actual) - 1, 15).astype(int):
        candidate = actual[index]
        assert model.with_cut(read_cut(candidate.cut.to_dict())).plan(data).factorisation.formula() == candidate.formula


def test_the_steps_of_an_each_module_are_not_rearranged():
    with pytest.raises(CutstanError, match="cannot be merged and reordered"):
        cuts(load_case_model("slice_each_chain"), case("slice_each_chain") / "data.json")


def test_duplicate_cut_names_get_a_numeric_suffix():
    files = [case(name) / "cut.toml" for name in ("decide_keep_first", "decide_keep_second")]
    assert list(read_named_cuts([*files, {"a": ["y"], "b": ["z"]}])) == ["cut", "cut (2)", "a > b"]
