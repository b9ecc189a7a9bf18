import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.reference import case, list_case_names

from cutstan.cut import Cut, Decision, Module, parse_cut, read_cut
from cutstan.errors import CutstanError

TWO_MODULE_CUT = '[[module]]\nname = "a"\nobserves = ["y"]\n\n[[module]]\nname = "b"\nobserves = ["z"]\n'


def test_all_input_forms_parse_to_same_cut():
    cut = read_cut(case("hpv") / "cut.toml")
    assert cut == Cut((Module("prevalence", ("nhpv",)), Module("cancer", ("ncases",))))
    assert cut == read_cut({"prevalence": ["nhpv"], "cancer": "ncases"})
    assert cut == read_cut({"prevalence": {"observes": ["nhpv"]}, "cancer": {"observes": ["ncases"], "influence": 0}})
    assert cut == read_cut(cut.to_dict()) == read_cut(cut) == pickle.loads(pickle.dumps(cut))


def test_short_form_accepts_decisions_and_module_named_module():
    cut = read_cut({"module": ["y"], "b": ["z"], "prior_only": "L[2]", "parameter": {"t": {"inferred_in": ["b"]}}})
    assert [module.name for module in cut.modules] == ["module", "b"]
    assert (cut.prior_only, cut.decisions) == (("L[2]",), {"t": Decision(("b",), "b")})


def test_all_cases_round_trip_through_toml():
    for name in list_case_names():
        cut = read_cut(case(name) / "cut.toml")
        assert parse_cut(cut.to_toml()) == cut


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.lists(st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1), min_size=2, max_size=3, unique=True),
    st.floats(0, 1),
)
def test_any_module_name_round_trips_through_toml(names, influence):
    sampler = {"adapt_delta": 0.95, "inits": {"theta": [1.0, 2.0]}}
    modules = tuple(Module(name, ("y[g == 1]",), "t in 1:T", influence, sampler) for name in names)
    cut = Cut(modules, ("L",), {"theta": Decision((names[0],), names[0], {names[1]: names[0]})})
    assert parse_cut(cut.to_toml()) == cut


def test_file_with_bom_and_crlf_parses_identically(tmp_path):
    path = tmp_path / "coupé.toml"
    path.write_text("# coupé\n" + TWO_MODULE_CUT, encoding="utf-8-sig", newline="\r\n")
    assert read_cut(path) == parse_cut(TWO_MODULE_CUT)


def test_module_names_are_unicode_normalized():
    assert parse_cut(TWO_MODULE_CUT.replace('"a"', '"e\u0301"')).modules[0].name == "é"


def test_locate_skips_comments_and_module_names():
    cut = parse_cut('# "y" is trusted\n[[module]]\nname = "y"\nobserves = ["y"]\n')
    assert cut.locate("y").line == 4


@pytest.mark.parametrize(
    ("text", "line", "expected_message"),
    [
        (TWO_MODULE_CUT + "influense = 0.5\n", 8, "Did you mean influence?"),
        (TWO_MODULE_CUT + "influence = 1.5\n", 8, "from 0 to 1"),
        (TWO_MODULE_CUT + "influence = nan\n", 8, "from 0 to 1"),
        (TWO_MODULE_CUT + 'prior_only = ["L"]\n', 8, "above the first"),
        (TWO_MODULE_CUT.replace('"b"', '"a"'), 6, "Two modules are named a"),
        (TWO_MODULE_CUT.replace('["z"]', "[z]"), 7, "Not valid TOML"),
        (TWO_MODULE_CUT.replace('"z"', "“z”"), 7, "straight quotes"),
        (TWO_MODULE_CUT.replace('["z"]', "[]"), 7, "observes nothing"),
        (TWO_MODULE_CUT.replace('name = "b"\n', ""), 5, "needs a name"),
        (TWO_MODULE_CUT.replace('"b"', r'"b\n"'), 6, "line break"),
        (TWO_MODULE_CUT.replace("[[module]]", "[[modules]]"), 1, "Did you mean module?"),
        ('[module]\nname = "a"\nobserves = ["y"]', 1, "[[module]]"),
        (TWO_MODULE_CUT + '[parameter.t]\ninferred_in = ["a", "bb"]', 9, "Did you mean b?"),
        (TWO_MODULE_CUT + '[parameter.t]\ninferred_in = ["a"]\nkeep = "b"', 8, "b has no version of t"),
        (TWO_MODULE_CUT + '[parameter.t]\ninferred_in = ["a", "b"]\ngiven = { b = "a" }', 8, "cannot also be given"),
        ("", 0, "no modules"),
        (TWO_MODULE_CUT + "sampler.inits" + ".a" * 2000 + " = 1", 0, "nested too deeply"),
        (TWO_MODULE_CUT + "influence = " + "[" * 200 + "]" * 200, 0, "nested too deeply"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_invalid_file_error_has_line_number(text, line, expected_message):
    with pytest.raises(CutstanError) as error_info:
        parse_cut(text, "my.toml")
    assert error_info.value.location[:2] == ("my.toml", line)
    assert expected_message in str(error_info.value)
