import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal
from support.fits import get_case_arguments, get_case_fit
from support.reference import case, find_mismatches

from cutstan import load
from cutstan.cli import main
from cutstan.cut import parse_cut

HPV_ARGUMENTS = get_case_arguments("hpv")
REFERENCE = json.loads((case("hpv") / "reference.json").read_text())


def invoke_cli(*command_line):
    return CliRunner().invoke(main, list(map(str, command_line)), catch_exceptions=False)


def read_draws_csv(source):
    return pd.read_csv(source, comment="#", dtype=object).astype(float)


def test_sample_matches_python_draws_and_prints_summary(tmp_path):
    result = invoke_cli("sample", *HPV_ARGUMENTS, "--seed", 1, "--csv", tmp_path / "draws.csv")
    assert (result.exit_code, result.stderr) == (0, "")
    assert "theta[2]" in result.stdout and result.stdout.endswith("Diagnostics passed.\n")
    assert_array_equal(read_draws_csv(tmp_path / "draws.csv"), get_case_fit("hpv").draws_pd())
    assert find_mismatches(read_draws_csv(tmp_path / "draws.csv"), REFERENCE) == []


def test_csv_on_stdout_redirects_summary_to_stderr():
    result = invoke_cli("sample", *HPV_ARGUMENTS, "--seed", 1, "--csv", "-", "--rows", 3)
    assert_array_equal(read_draws_csv(io.StringIO(result.stdout)), get_case_fit("hpv").draws_pd())
    assert "theta[1]" in result.stderr and "12 more scalars" in result.stderr


def test_failed_diagnostics_exit_3_and_mark_the_draws(tmp_path):
    failing_options = ["--draws", 400, "--iter-warmup", 0, "--max-treedepth", 1]
    result = invoke_cli("sample", *HPV_ARGUMENTS, "--seed", 1, *failing_options, "--csv", tmp_path / "draws.csv")
    assert result.exit_code == 3 and result.stderr.count("Diagnostics FAILED") == 1
    assert (tmp_path / "draws.csv").read_text().startswith("# cutstan: diagnostics FAILED")
    assert len(read_draws_csv(tmp_path / "draws.csv")) == 400


def test_sampler_options_apply_to_named_module(tmp_path):
    (tmp_path / "inits.json").write_text(json.dumps({"phi": [0.1] * 13}))
    options = ["--set", "cancer.inner-length=7", "--iter-warmup", 300, "--inits", tmp_path / "inits.json"]
    assert invoke_cli("sample", *HPV_ARGUMENTS, "--seed", 1, *options, "--output", tmp_path / "run").exit_code == 0
    actual = load(tmp_path / "run").diagnostics()
    assert (actual.loc["cancer", "inner_length"], actual.loc["prevalence", "iter_warmup"]) == (7, 300)


def test_upstream_csv_draws_are_preserved_and_match_reference(tmp_path):
    data = {name: np.array(value) for name, value in json.loads((case("hpv") / "data.json").read_text()).items()}
    phi = np.random.default_rng(1).beta(1 + data["nhpv"], 1 + data["Npart"] - data["nhpv"], (6000, 13))
    frame = pd.DataFrame(phi, columns=[f"phi.{i + 1}" for i in range(13)])
    frame.assign(**{".chain": np.repeat([1, 2, 3], 2000)}).to_csv(tmp_path / "phi.csv")
    result = invoke_cli(
        "sample", *HPV_ARGUMENTS, "--seed", 1, "--upstream", f"prevalence={tmp_path / 'phi.csv'}", "--csv", "-"
    )
    draws = read_draws_csv(io.StringIO(result.stdout))
    assert (result.exit_code, draws["chain__"].max()) == (0, 3)
    assert_array_equal(draws.filter(like="phi"), phi)
    assert find_mismatches(draws, REFERENCE) == []


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        (
            ["sample", *HPV_ARGUMENTS, "--draws", 10**9, "--csv", "nowhere/draws.csv"],
            "The directory nowhere does not exist",
        ),
        (["sample", *HPV_ARGUMENTS, "--draws", 0], "draws must be"),
        (["sample", *HPV_ARGUMENTS, "--set", "cancr.thin=2"], "Did you mean cancer?"),
        (["sample", *HPV_ARGUMENTS, "--set", "cancer.adapt_detla=0.9"], "Did you mean adapt_delta?"),
        (["sample", *HPV_ARGUMENTS, "--set", "adapt_delta=0.9"], "--set cancer.adapt_delta"),
        (["sample", *HPV_ARGUMENTS, "--upstream", "draws.csv"], "--upstream prevalence="),
        (["sample", *HPV_ARGUMENTS[:3]], "N"),
        (["plan", *HPV_ARGUMENTS[:3], "--data", "absent.json"], "absent.json: Cannot read the data file"),
        (["plan", *get_case_arguments("refuse_misspelt_name")], "cut.toml, line 7"),
        (["report", "absent", "--output", "report.html"], "absent"),
        (["simple"], "Did you mean sample?"),
    ],
)
def test_bad_input_exits_2_with_the_cause_on_stderr(command_line, message):
    result = invoke_cli(*command_line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_missing_cut_prints_starter_cut():
    result = invoke_cli("plan", HPV_ARGUMENTS[0])
    assert result.exit_code == 2 and "--cut is missing" in result.stderr
    assert [module.observes for module in parse_cut(result.stdout).modules] == [("nhpv",), ("ncases",)]


def test_plan_explains_and_translate_lists_its_files(tmp_path):
    assert "p(phi | nhpv) p(theta | phi, ncases)" in invoke_cli("plan", *HPV_ARGUMENTS).stdout
    assert "cancer" in invoke_cli("plan", *HPV_ARGUMENTS, "--explain", "theta").stdout
    printed_paths = invoke_cli("translate", *HPV_ARGUMENTS, "--output", tmp_path).stdout.splitlines()
    assert sorted(printed_paths) == sorted(str(path) for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize("command", ["", *main.list_commands(None)])
def test_help_has_examples(command):
    assert f"  cutstan {command}" in invoke_cli(*command.split(), "--help").stdout


def test_small_run_imports_no_slow_library(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "cutstan", "sample", *HPV_ARGUMENTS, "--seed", "1"]
    result = subprocess.run([*command, "--csv", tmp_path / "draws.csv"], capture_output=True, text=True, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported_modules
    assert not imported_modules & {
        "pandas",
        "networkx",
        "cmdstanpy",
        "scipy",
        "matplotlib",
        "tqdm",
        "arviz_stats",
        "pyarrow",
    }
