import json
import pickle
import subprocess
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import tools
from support.fits import get_case_fit, get_failed_fit, load_case_model
from support.reference import case, find_mismatches

from cutstan import CutFit, CutModel, CutstanError, DiagnosticsWarning
from cutstan.engines import csv_text
from cutstan.fit import csv, summary
from cutstan.fit.csv import write_csv
from cutstan.metadata import ModelMetadata
from cutstan.plan import Variable

SHAPES_PROGRAM = """
data { real y; array[2] real z; }
parameters { real a; real b; }
model { a ~ std_normal(); b ~ std_normal(); y ~ normal(a, 1); z ~ normal(a + b, 1); }
generated quantities {
  matrix[2, 3] m = [[11, 12, 13], [21, 22, 23]] + a;
  int is_positive = a > 0;
  vector[0] nothing;
  real endless = positive_infinity();
  array[2] real log_lik = {normal_lpdf(z[1] | a + b, 1), normal_lpdf(z[2] | a + b, 1)};
}
"""


@cache
def get_shapes_fit():
    return CutModel(stan_code=SHAPES_PROGRAM, cut={"one": ["y"], "two": ["z"]}).sample(
        data={"y": 1, "z": [2, 3]}, seed=1
    )


def test_draw_accessors_are_consistent():
    fit = get_shapes_fit()
    frame, m = fit.draws_pd(), fit.stan_variable("m")
    assert list(frame.columns[:7]) == ["chain__", "iter__", "draw__", "a", "b", "m[1,1]", "m[2,1]"]
    assert frame.iloc[1001, :3].tolist() == [2, 2, 1002]
    assert_allclose(m - fit.a[:, None, None], np.broadcast_to([[11, 12, 13], [21, 22, 23]], (4000, 2, 3)))
    assert_array_equal(frame["m[1,3]"], m[:, 0, 2])
    assert_array_equal(fit.draws()[:, 2], frame[frame.chain__ == 3][list(fit.column_names)])
    assert list(fit.draws_pd(["chain__", "m[2, 1]", "b"]).columns) == ["chain__", "m[2,1]", "b"]
    assert fit.stan_variables()["nothing"].shape == (4000, 0)
    assert_array_equal(pickle.loads(pickle.dumps(fit)).b, fit.b)


def test_unknown_variable_raises_with_a_suggestion():
    with pytest.raises(CutstanError, match="Did you mean theta"):
        get_case_fit("hpv").draws_pd("thetta")
    with pytest.raises(CutstanError, match=r"no theta\[3\]"):
        get_case_fit("hpv").summary("theta[3]")


def test_the_summary_matches_numpy_and_arviz_and_names_the_modules():
    import arviz

    fit = get_case_fit("hpv")
    actual, expected = fit.summary(), arviz.summary(fit.to_arviz(), round_to="none")
    assert actual["Module"].tolist() == ["prevalence"] * 13 + ["cancer"] * 2
    assert_allclose(actual[["5%", "50%", "95%"]].T, np.percentile(fit.draws(concat_chains=True), [5, 50, 95], axis=0))
    assert_allclose(actual[["Mean", "StdDev"]], expected[["mean", "sd"]])
    assert_allclose(
        actual[["MCSE", "ESS_bulk", "ESS_tail"]], expected[["mcse_mean", "ess_bulk", "ess_tail"]], rtol=0.05
    )
    assert_allclose(actual["R_hat"], expected["r_hat"], atol=1e-3)


@pytest.mark.filterwarnings("error")
def test_a_summary_and_a_csv_are_independent_of_chunking_and_threads(monkeypatch):
    fit = get_case_fit("hpv")
    expected = (
        summary.compute_statistics(fit.run, fit.metadata, np.arange(15)),
        b"".join(csv.iterate_csv_chunks(fit.run, fit.metadata)),
    )
    monkeypatch.setattr(summary, "_VALUES_PER_CHUNK", 7 * fit.num_draws)
    monkeypatch.setattr(summary, "_VALUES_PER_THREAD", 2 * fit.num_draws)
    monkeypatch.setattr(csv, "_VALUES_PER_CHUNK", 1)
    np.testing.assert_equal(summary.compute_statistics(fit.run, fit.metadata, np.arange(15)), expected[0])
    assert b"".join(csv.iterate_csv_chunks(fit.run, fit.metadata)) == expected[1]


def test_csv_numbers_use_the_shortest_form_and_preserve_integers():
    rows = [[0.1, 100_000, -0.0, 1e300], [-np.nan, -np.inf, -2.2250738585072014e-308, 1 - 2**53]]
    assert csv_text(rows) == b"0.1,100000,-0,1e+300\nnan,-inf,-2.2250738585072014e-308,-9007199254740991\n"


def test_the_summary_handles_values_that_are_constant_or_infinite():
    assert get_shapes_fit().summary().loc["endless", ["Mean", "50%"]].tolist() == [np.inf, np.inf]


def test_the_mcse_allows_for_draws_that_share_an_upstream_draw():
    fit = get_case_fit("hpv", draws=20_000, child_draws=10)
    row = fit.summary("theta[2]").iloc[0]  # 98% of its variance comes from upstream
    assert row["MCSE"] > 2 * row["StdDev"] / np.sqrt(fit.num_draws)


def test_auxiliary_copies_are_excluded_by_default():
    fit = get_case_fit("decide_keep_first")
    (copy,) = set(fit.stan_variables(inc_copies=True)) - set(fit.stan_variables())
    assert copy not in fit.draws_pd() and copy not in fit.summary().index
    assert fit.summary(inc_copies=True).loc[[copy, "theta"], "Module"].tolist() == ["green", "red"]


def test_unequal_chains_are_truncated_with_a_warning_only_in_per_chain_arrays():
    fit = get_case_fit("hpv", draws=4002)
    assert fit.draws_pd()["chain__"].value_counts(sort=False).tolist() == [1001, 1001, 1000, 1000]
    with pytest.warns(UserWarning, match="2 draws are left out"):
        assert fit.draws("theta")[0, 2].tolist() == fit.theta[2002].tolist()


def test_failed_diagnostics_appear_in_every_output_format(tmp_path):
    fit = get_failed_fit()
    with pytest.warns(DiagnosticsWarning, match="Module prevalence"):
        fit.warn_if_failed()
    assert not fit.diagnostics().loc["prevalence", "passed"] and not fit.draws_pd().attrs["diagnostics_passed"]
    write_csv(fit.run, fit.metadata, tmp_path / "draws.csv")
    files = [tmp_path / "draws.csv", tmp_path / fit.save_csvfiles(tmp_path)[0]]
    for text in (fit.diagnose(), repr(fit), fit._repr_html_(), *(path.read_text() for path in files)):
        assert "FAILED" in text
    assert "FAILED" not in get_case_fit("hpv").diagnose()


@pytest.mark.parametrize(
    "get_fit", [get_shapes_fit, lambda: get_case_fit("hpv", draws=20_000, child_draws=10)], ids=["short", "long"]
)
def test_the_csv_round_trips_exactly(tmp_path, get_fit):
    write_csv(get_fit().run, get_fit().metadata, tmp_path / "draws.csv")
    table = pd.read_csv(tmp_path / "draws.csv", dtype=object).astype(float)
    pd.testing.assert_frame_equal(table, get_fit().draws_pd(), check_dtype=False, check_exact=True)
    assert [path.name for path in tmp_path.iterdir()] == ["draws.csv"]


@pytest.mark.filterwarnings("ignore:from_csv is deprecated")
def test_cmdstanpy_reads_the_stan_csv_files_and_none_is_overwritten(tmp_path):
    from cmdstanpy import from_csv

    paths = get_shapes_fit().save_csvfiles(tmp_path / "new")
    for source in (paths, tmp_path / "new"):
        assert from_csv(source).chains == 4
        assert_array_equal(from_csv(source).stan_variable("m"), get_shapes_fit().m)
    with pytest.raises(CutstanError, match="exists already"):
        get_shapes_fit().save_csvfiles(tmp_path / "new")


@pytest.mark.cmdstan
def test_stansummary_reads_the_stan_csv_files(tmp_path):
    command = [
        tools.require_cmdstan() / "bin" / "stansummary",
        "--sig_figs=8",
        f"--csv_filename={tmp_path / 'summary'}",
    ]
    subprocess.run([*command, *get_case_fit("hpv").save_csvfiles(tmp_path)], check=True, capture_output=True)
    expected = pd.read_csv(tmp_path / "summary", comment="#", index_col=0)
    assert expected.loc["theta[2]", "Mean"] == pytest.approx(get_case_fit("hpv").theta[:, 1].mean())


def test_arviz_gets_chains_statistics_data_and_the_users_names():
    import arviz
    import matplotlib

    matplotlib.use("agg")
    fit = get_shapes_fit()
    data = fit.to_arviz(coords={"site": ["north", "south"]}, dims={"m": ["site"], "z": ["site"], "log_lik": ["site"]})
    assert_array_equal(data.posterior["m"].sel(site="south", chain=1), fit.m[1000:2000, 1])
    assert data.posterior["is_positive"].dtype == np.int64 and "log_lik" not in data.posterior
    assert_array_equal(data.log_likelihood["log_lik"].sel(site="north").values.ravel(), fit.log_lik[:, 0])
    assert data.observed_data["z"].sel(site="south") == 3 and data.observed_data["y"] == 1
    assert_array_equal(data.sample_stats["energy"].T, fit.method_variables("one")["energy__"])
    assert data.sample_stats["diverging"].dtype == bool
    assert arviz.plot_trace(data, var_names=["a", "b"]).shape == (2, 2)
    with pytest.raises(CutstanError, match="coords and dims do not fit"):
        fit.to_arviz(coords={"site": ["north"]}, dims={"m": ["site"]})


def test_metadata_round_trips_through_json():
    fit = get_case_fit("decide_keep_first")
    metadata = ModelMetadata.from_json(json.loads(json.dumps(fit.metadata.to_json())), fit.metadata.data)
    assert (metadata.cut, metadata.variables, metadata.plan_summary) == (
        fit.metadata.cut,
        fit.metadata.variables,
        fit.metadata.plan_summary,
    )
    pd.testing.assert_frame_equal(CutFit(fit.run, metadata).summary(), fit.summary())


def test_notebook_html_escapes_module_names():
    model = load_case_model("hpv", {"<b>": ["nhpv"], "<script>": ["ncases"]})
    data = case("hpv") / "data.json"
    for subject in (model.plan(data), model.sample(data=data, seed=1)):
        assert "&lt;script&gt;" in subject._repr_html_() and "<script>" not in subject._repr_html_()


@pytest.mark.filterwarnings("ignore:from_csv is deprecated")
def test_hpv_from_a_cmdstanpy_fit_keeps_those_draws_and_matches_the_reference(tmp_path):
    from cmdstanpy import from_csv

    paths = get_case_fit("hpv").save_csvfiles(tmp_path)
    data = json.loads((case("hpv") / "data.json").read_text())
    del data["nhpv"], data["Npart"]
    for source in (from_csv(paths), paths, get_case_fit("hpv"), get_case_fit("hpv").to_arviz()):
        fit = load_case_model("hpv").sample(data=data, upstream={"prevalence": source}, seed=2)
        assert_array_equal(fit.draws("phi"), get_case_fit("hpv").draws("phi"))
        assert find_mismatches(fit.draws_pd(), json.loads((case("hpv") / "reference.json").read_text())) == []


def test_tuples_and_complex_numbers_keep_their_structure():
    number = Variable("c", (2,), 0, component_labels=("c[real]", "c[imag]"))
    pair = Variable("t", (3,), 2, component_labels=("t.1", "t.2[1]", "t.2[2]"))
    fit = CutFit(
        get_shapes_fit().run, replace(get_shapes_fit().metadata, variables=(number, pair))
    )  # the same columns, renamed
    assert_array_equal(fit.c, get_shapes_fit().a + 1j * get_shapes_fit().b)
    first, second = fit.t[7]
    assert [first, *second] == get_shapes_fit().draws(concat_chains=True)[7, 2:5].tolist()
    assert list(fit.to_arviz().posterior) == [*number.component_labels, *pair.component_labels]
