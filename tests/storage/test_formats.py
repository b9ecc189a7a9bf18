"""Every release must open the runs stored by earlier releases. Never regenerate a fixture; add one per format.

format-1 has two revisions, the second with a stage wide enough to be stacked. Its journals, which only resuming reads,
are omitted. format-1.csv has the draws of the same run, sampled in memory.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cutstan
from cutstan.report import read_saved_results, render_report
from cutstan.storage.layout import FORMAT_VERSION

FIXTURE_DIRECTORY = Path(__file__).parent


def test_each_format_has_a_stored_run():
    assert all(
        (FIXTURE_DIRECTORY / f"format-{version}" / "run.json").exists() for version in range(1, FORMAT_VERSION + 1)
    )


@pytest.mark.parametrize("revision", ["", "revision-1"])
def test_format_1_loads_draws_diagnostics_and_inputs(revision):
    fit, expected_draws = (
        cutstan.load(FIXTURE_DIRECTORY / "format-1" / revision),
        pd.read_csv(FIXTURE_DIRECTORY / "format-1.csv", engine="pyarrow"),
    )
    pd.testing.assert_frame_equal(fit.draws_pd()[list(expected_draws)], expected_draws, check_exact=True)
    assert fit.passed and fit.seed == 1 and fit.method_variables()["lp__"].shape == (4, 2)
    assert fit.summary(["phi", "theta"])["Module"].tolist() == ["first", "second"]
    assert fit.diagnostics()["kind"].tolist()[:2] == ["parent", "child"]
    assert fit.metadata.data["z"].tolist() == [1, 2, 3] and fit.metadata.cut.modules[1].observes == ("z",)


def test_format_1_loads_stacked_stage_and_renders_report():
    fit = cutstan.load(FIXTURE_DIRECTORY / "format-1")
    np.testing.assert_array_equal(fit.shifted, fit.theta[:, None] + np.arange(1, 258))
    assert "shifted[1]" in render_report(fit)


def test_resuming_with_other_sampler_version_is_rejected_and_preserves_draws(tmp_path):
    directory = shutil.copytree(FIXTURE_DIRECTORY / "format-1", tmp_path / "run")
    original_fit = cutstan.load(directory)
    model = cutstan.CutModel(directory / "revision-2" / "model.stan", directory / "revision-2" / "cut.toml")
    with pytest.raises(cutstan.CutstanError, match=r"cutstan 0\.1\.0, whose draws differ"):
        model.sample(original_fit.metadata.data, draws=8, chains=2, output_dir=directory)
    pd.testing.assert_frame_equal(cutstan.load(directory).draws_pd(), original_fit.draws_pd())


@pytest.mark.parametrize("name", ["external", "imputed"])
def test_release_0_2_0_runs_load_with_draws_and_exploration_results(name):
    """Each directory has the draws as that release's own CSV. The first also has a saved comparison."""
    directory = FIXTURE_DIRECTORY / "release-0.2.0" / name
    fit, expected = cutstan.load(directory), pd.read_csv(directory / "expected.csv", comment="#", dtype=object)
    np.testing.assert_array_equal(fit.draws_pd()[list(expected)], expected.astype(float))
    assert "supplied" in fit.diagnostics()["kind"].tolist() and fit.metadata.data["z"] == 2
    assert fit.metadata.versions["cutstan"] == "0.2.0" and fit.metadata.plan_summary.steps
    assert ("Does the cut matter?" in render_report(fit, read_saved_results(directory))) == (name == "external")
