"""Incompatible inputs are rejected, editing a later module adds a revision, and results are never overwritten."""

import json

import numpy as np
import pytest
from support.reference import case
from support.run_directories import stat_files

import cutstan
from cutstan import CutModel, CutstanError

PROGRAM = (case("hpv") / "model.stan").read_text()
DATA = json.loads((case("hpv") / "data.json").read_text())
CUT = {"prevalence": ["nhpv"], "cancer": ["ncases"]}
EDITED_PROGRAM = "// A new comment, which moves every line.\n" + PROGRAM.replace("sqrt(1000)", "5")


def sample_hpv(run_directory, code=PROGRAM, cut=CUT, data=DATA, **settings):
    return CutModel(stan_code=code, cut=cut).sample(
        data, output_dir=run_directory, **{"draws": 1000, "seed": 1, **settings}
    )


@pytest.fixture
def run_directory(tmp_path):
    sample_hpv(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"seed": 2}, "seed = 1, not 2"),
        ({"draws": 2000}, "draws = 1000, not 2000"),
        ({"chains": 2}, "chains = 4, not 2"),
        ({"data": DATA | {"nhpv": [1, *DATA["nhpv"][1:]]}}, "nhpv changed"),
        ({"data": DATA | {"ncases": [1, *DATA["ncases"][1:]]}}, "ncases changed"),
        ({"code": PROGRAM.replace("beta(1, 1)", "beta(2, 2)")}, "another program"),
        ({"cut": {"all": ["nhpv", "ncases"]}}, "another cut"),
        ({"adapt_delta": 0.9}, "the defaults, not adapt_delta=0.9"),
        ({"upstream": {"prevalence": {"phi": np.full((1000, 13), 0.1)}}, "chains": 4}, "upstream draws"),
    ],
)
def test_incompatible_inputs_are_rejected_without_modifying_files(run_directory, overrides, expected_message):
    stats_before = stat_files(run_directory)
    with pytest.raises(CutstanError, match=expected_message):
        sample_hpv(run_directory, **overrides)
    assert stat_files(run_directory) == stats_before


def test_different_upstream_draws_are_rejected(tmp_path):
    phi = np.random.default_rng(1).beta(20, 200, (1000, 13))
    sample_hpv(tmp_path, upstream={"prevalence": {"phi": phi}})
    np.testing.assert_array_equal(cutstan.load(tmp_path).stan_variable("phi"), phi)
    with pytest.raises(CutstanError, match="other upstream draws for prevalence"):
        sample_hpv(tmp_path, upstream={"prevalence": {"phi": phi[::-1]}})


def test_repeating_finished_run_writes_nothing(run_directory):
    stats_before = stat_files(run_directory)
    assert sample_hpv(run_directory, seed=None, threads=1).seed == 1
    assert stat_files(run_directory) == stats_before


@pytest.mark.parametrize(
    "edit",
    [
        {"code": EDITED_PROGRAM},
        {"code": PROGRAM.replace("beta(1, 1);", "beta(1, 1);  // flat")},
        {"code": PROGRAM + "generated quantities { real ratio = exp(theta[2]); }"},
        {"code": PROGRAM.replace("data {", "data { real s;").replace("sqrt(1000)", "s"), "data": DATA | {"s": 5}},
        {"modules": {"cancer": {"inner_length": 20}}},
    ],
)
def test_editing_a_later_module_reuses_the_parent_and_keeps_the_earlier_run(run_directory, edit, capsys):
    original_draws, stats_before = cutstan.load(run_directory).draws(), stat_files(run_directory)
    sample_hpv(run_directory, **edit)
    assert "Reusing the stored prevalence" in capsys.readouterr().err
    assert [path.name for path, file_stat in stats_before.items() if stat_files(run_directory)[path] != file_stat] == [
        "run.json"
    ]
    assert len(list(run_directory.glob("draws/prevalence-*"))) == 1
    np.testing.assert_array_equal(cutstan.load(run_directory).draws(), sample_hpv(None, **edit).draws())
    np.testing.assert_array_equal(cutstan.load(run_directory / "revision-1").draws(), original_draws)


def test_reverting_edit_restores_revision_and_exploration_results(run_directory):
    original_draws = cutstan.load(run_directory).draws()
    (run_directory / "findings").mkdir()
    (run_directory / "findings" / "sweep.json").write_text("{}")
    sample_hpv(run_directory, EDITED_PROGRAM)
    assert not (run_directory / "findings").exists()
    sample_hpv(run_directory)
    assert (run_directory / "findings" / "sweep.json").exists() and not (run_directory / "revision-3").exists()
    np.testing.assert_array_equal(cutstan.load(run_directory).draws(), original_draws)


def test_failed_run_accepts_corrected_inputs(tmp_path):
    code = (
        PROGRAM.replace("data {", "data { real upper_bound;")
        + "generated quantities { real<upper=upper_bound> g = phi[1]; }"
    )
    with pytest.raises(CutstanError, match="cannot compute"):
        sample_hpv(tmp_path, code, data=DATA | {"upper_bound": -1})
    with pytest.raises(CutstanError, match="ended in an error"):
        cutstan.load(tmp_path)
    stats_before = stat_files(tmp_path / "draws", "prevalence*/*")
    sample_hpv(tmp_path, code, data=DATA | {"upper_bound": 1})
    assert cutstan.load(tmp_path).passed and stats_before.items() <= stat_files(tmp_path).items()


def test_unrelated_files_are_preserved(tmp_path):
    (tmp_path / "model.stan").write_text("user content")
    sample_hpv(tmp_path)
    assert (tmp_path / "model.stan").read_text() == "user content"


@pytest.mark.parametrize("name", ["run.json", "draws", "revision-1"])
def test_directory_with_conflicting_file_is_rejected(tmp_path, name):
    (tmp_path / name).write_text('{"user content": 1}')
    with pytest.raises(CutstanError, match="cutstan run"):
        sample_hpv(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"user content": 1}']


def test_module_name_cannot_cause_path_traversal(tmp_path):
    sample_hpv(tmp_path / "a" / "run", cut={"../../up": ["nhpv"], "β/γ": ["ncases"]})
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    assert list(cutstan.load(tmp_path / "a" / "run").run.reports) == ["../../up", "β/γ"]
