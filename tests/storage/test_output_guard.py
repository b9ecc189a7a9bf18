"""No output replaces an input, a file of a stored run, or a Stan program that cutstan did not write."""

import json
import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.reference import case
from support.run_directories import stat_files

from cutstan import CutModel, CutstanError, load
from cutstan.cli import main
from cutstan.report import save_plots, write_report

MODEL_ARGUMENTS = "model.stan --cut cut.toml --data data.json"
SAMPLE_COMMAND = f"sample {MODEL_ARGUMENTS} --seed 1"


def invoke_cli(command):
    return CliRunner().invoke(main, command.split(), catch_exceptions=False)


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    """A working directory with a program that includes a file, its other inputs, links to them, and a stored run."""
    monkeypatch.chdir(tmp_path)
    for name in ("cut.toml", "data.json"):
        shutil.copy(case("hpv") / name, name)
    Path("model.stan").write_text("#include library.txt\n" + (case("hpv") / "model.stan").read_text())
    Path("library.txt").write_text("// included\n")
    Path("other.stan").write_text("// hand-written\n")
    Path("inits").write_text('{"theta": [0, 0]}')
    os.link("data.json", "hard_link")
    os.symlink("cut.toml", "symbolic_link")
    assert invoke_cli(f"{SAMPLE_COMMAND} --output run --stan-csv chains").exit_code == 0
    os.symlink("run/revision-1", "linked_revision")
    os.mkdir("plots")
    for name in ("graph.png", "comparison.png"):
        os.symlink("../data.json", f"plots/{name}")


@pytest.mark.parametrize(
    "command",
    [
        *(f"{SAMPLE_COMMAND} --csv {path}" for path in ("data.json", "run/../cut.toml", "library.txt", "other.stan")),
        *(
            f"{SAMPLE_COMMAND} --csv {path}"
            for path in ("hard_link", "symbolic_link", "run/run.json", "run/draws/new.csv")
        ),
        f"{SAMPLE_COMMAND} --csv linked_revision/plan.json",
        f"{SAMPLE_COMMAND} --inits inits --csv inits",
        f"{SAMPLE_COMMAND} --set cancer.inits=inits --csv inits",
        f"{SAMPLE_COMMAND} --upstream prevalence=chains --csv chains/model_cut_2.csv",
        f"{SAMPLE_COMMAND} --output new --csv new/run.json",
        f"{SAMPLE_COMMAND} --output run/revision-1",
        f"{SAMPLE_COMMAND} --stan-csv run/tuning",
        f"compare {MODEL_ARGUMENTS} --json run/revision-1/result.json",
        f"compare {MODEL_ARGUMENTS} --plots plots",
        f"select {MODEL_ARGUMENTS} --best library.txt",
        f"plan {MODEL_ARGUMENTS} --plots plots",
        f"cuts {MODEL_ARGUMENTS} --output run/draws",
        f"translate {MODEL_ARGUMENTS} --output run/tuning",
        *(f"report run --output {path}" for path in ("run/run.json", "model.stan", "data.json", "symbolic_link")),
        "report run --output report.html --plots plots",
    ],
)
def test_command_rejects_protected_path_before_writing(command, tmp_path):
    stats_before = stat_files(tmp_path)
    result = invoke_cli(command)
    assert result.exit_code == 2 and "would overwrite" in result.stderr
    assert stat_files(tmp_path) == stats_before


def test_python_functions_reject_protected_paths(tmp_path):
    model, stats_before = CutModel("model.stan", "cut.toml"), stat_files(tmp_path)
    fit = model.sample("data.json", seed=1)
    for write_output in (
        lambda: write_report(fit, "library.txt"),
        lambda: write_report(load("run"), "run/revision-1/inputs.json"),
        lambda: save_plots(model.plan("data.json"), "plots"),
        lambda: fit.save_csvfiles("run/draws"),
        lambda: model.with_cut({"other": ["nhpv"], "cancer": ["ncases"]}).translate("."),
    ):
        with pytest.raises(CutstanError, match="would overwrite"):
            write_output()
    assert stat_files(tmp_path) == stats_before


def test_commands_replace_their_own_earlier_outputs():
    commands = [f"{SAMPLE_COMMAND} --output run --csv run/draws.csv", "report run --output run/revision-1/report.html"]
    commands += [f"cuts {MODEL_ARGUMENTS} --output cuts", f"translate {MODEL_ARGUMENTS} --output ."]
    assert [invoke_cli(command).exit_code for command in commands * 2] == [0] * 8


@pytest.mark.parametrize("has_checksums", [True, False], ids=["current manifest", "manifest of 0.2.0"])
def test_translate_replaces_an_outdated_program_but_not_a_hand_written_one(has_checksums):
    def run_translate():
        if not has_checksums and os.path.exists("manifest.json"):
            manifest = json.loads(Path("manifest.json").read_text())
            Path("manifest.json").write_text(
                json.dumps({key: manifest[key] for key in manifest.keys() - {"checksums"}})
            )
        return invoke_cli(f"translate {MODEL_ARGUMENTS} --output .").exit_code

    assert run_translate() == 0
    Path("model.stan").write_text(Path("model.stan").read_text().replace("sqrt(1000)", "77"))
    assert run_translate() == 0 and "77" in Path("cancer.stan").read_text()
    edited_text = Path("cancer.stan").read_text() + "// edited\n" if has_checksums else "// hand-written\n"
    Path("cancer.stan").write_text(edited_text)
    assert run_translate() == 2 and Path("cancer.stan").read_text() == edited_text


def test_repairing_run_does_not_rewrite_input_file():
    cut = Path("run/revision-1/cut.toml")
    cut.write_text(commented_text := f"# a comment\n{cut.read_text()}")
    CutModel("model.stan", cut).sample("data.json", output_dir="run")
    assert cut.read_text() == commented_text
