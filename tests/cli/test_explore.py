import json
import shutil

import pandas as pd
import pytest
from click.testing import CliRunner
from support.reference import case

from cutstan import read_cut
from cutstan.cli import main

SMALL_RUN_OPTIONS = ["--seed", "1", "--draws", "400"]


def invoke_on_case(command, name, *extra_arguments, cut=None):
    directory = case(name)
    files = [directory / "model.stan", "--cut", cut or directory / "cut.toml", "--data", directory / "data.json"]
    return CliRunner().invoke(main, list(map(str, [command, *files, *extra_arguments])), catch_exceptions=False)


@pytest.mark.parametrize(("name", "flags", "expected_count"), [("hpv", [], 4), ("decide_condition", ["--no-merge"], 3)])
def test_cuts_writes_a_file_for_each_posterior(name, flags, expected_count, tmp_path):
    for _ in range(2):
        assert invoke_on_case("cuts", name, "--output", tmp_path, *flags).exit_code == 0
    files = sorted(tmp_path.iterdir())
    assert len(files) == expected_count
    for file in files:
        # The cancer data alone do not identify phi versus 1 - phi. That fit is bimodal and may fail diagnostics.
        may_fail_diagnostics = name == "hpv" and "[parameter.phi]" in file.read_text()
        result = invoke_on_case("sample", name, *SMALL_RUN_OPTIONS, "--csv", tmp_path / "draws.csv", cut=file)
        assert result.exit_code in ((0, 3) if may_fail_diagnostics else (0,))
        assert len(pd.read_csv(tmp_path / "draws.csv", comment="#")) == 400


def test_cuts_rejects_edited_files_and_exceeded_limit(tmp_path):
    assert invoke_on_case("cuts", "hpv", "--output", tmp_path / "none", "--limit", 3).exit_code == 2
    assert not (tmp_path / "none").exists()
    (tmp_path / "cut_1.toml").write_text("# edited")
    assert invoke_on_case("cuts", "hpv", "--output", tmp_path).exit_code == 2
    assert [file.read_text() for file in tmp_path.iterdir()] == ["# edited"]


def test_compare_reports_feedback_and_saves_result(tmp_path):
    result = invoke_on_case(
        "compare", "biased_normal", *SMALL_RUN_OPTIONS, "--csv", tmp_path / "t.csv", "--output", tmp_path / "run"
    )
    assert result.exit_code == 0
    assert "the data of biased pull phi up" in result.stdout
    assert set(pd.read_csv(tmp_path / "t.csv")["cut"]) == {"cut", "full Bayes", "plug-in"}
    assert (tmp_path / "run/findings/comparison.json").exists()


def test_select_ranks_a_directory_of_cuts(tmp_path):
    invoke_on_case("cuts", "biased_normal", "--output", tmp_path / "cuts")
    (tmp_path / "cuts/cut_1.toml").rename(tmp_path / "cuts/=listed.toml")
    outputs = [part for name in ("best", "stacked", "csv") for part in (f"--{name}", tmp_path / name)]
    result = invoke_on_case(
        "select", "biased_normal", *SMALL_RUN_OPTIONS, "--among", tmp_path / "cuts", "--predict", "reliable", *outputs
    )
    assert result.exit_code == 0
    assert [module.name for module in read_cut(tmp_path / "best").modules] == ["reliable", "biased"]
    assert pd.read_csv(tmp_path / "stacked").shape == (400, 3)
    assert "'=listed" in set(pd.read_csv(tmp_path / "csv")["cut"])


def test_sweep_writes_its_result_and_plots(tmp_path):
    flags = ["--influence", "0,1", "--folds", 2, "--json", tmp_path / "r.json", "--plots", tmp_path / "plots"]
    result = invoke_on_case("sweep", "decide_condition", *SMALL_RUN_OPTIONS, *flags)
    assert result.exit_code == 0
    assert len(json.loads((tmp_path / "r.json").read_text())["scores"]) == 2 * 3
    assert list((tmp_path / "plots").iterdir())


def test_failed_diagnostics_exit_3_with_the_result_still_written(tmp_path):
    result = invoke_on_case(
        "compare",
        "hpv",
        *SMALL_RUN_OPTIONS,
        "--iter-warmup",
        0,
        "--max-treedepth",
        1,
        "--thin",
        1,
        "--csv",
        tmp_path / "t",
    )
    assert (result.exit_code, (tmp_path / "t").exists()) == (3, True)
    assert "FAILED" in result.stderr


def test_output_cannot_overwrite_input(tmp_path):
    cut = shutil.copy(case("hpv") / "cut.toml", tmp_path)
    result = invoke_on_case("select", "hpv", "--best", cut, cut=cut)
    assert result.exit_code == 2
    assert "overwrite" in result.stderr


@pytest.mark.parametrize(
    "command_line",
    ["sweep --influence some", "sweep --folds all", "sweep --no-scores --best b", "select --search 5 --among c"],
)
def test_bad_flags_exit_2(command_line):
    command, *flags = command_line.split()
    assert invoke_on_case(command, "hpv", *flags).exit_code == 2
