import json
import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fits import get_case_fit, load_case_model
from support.reference import case

import cutstan
from cutstan import CutModel, CutstanError
from cutstan.storage import task_store
from cutstan.storage.parquet import MAX_COLUMNS, BlockReader, write_block

WIDE_PROGRAM = """
data { int N; int K; real y; vector[N] z; }
parameters { real phi; real theta; }
model { y ~ normal(phi, 1); z ~ normal(phi + theta, 1); }
generated quantities { vector[K] shifted = theta + linspaced_vector(K, 1, K); }
"""


def sample_to_directory(name, directory, **settings):
    return load_case_model(name).sample(case(name) / "data.json", seed=1, output_dir=directory, **settings)


def sample_wide_model(directory, column_count, draws, observation_count=3):
    data = {"N": observation_count, "K": column_count, "y": 1.0, "z": np.linspace(0, 1, observation_count)}
    model = CutModel(stan_code=WIDE_PROGRAM, cut={"first": ["y"], "second": ["z"]})
    return model.sample(data, draws=draws, seed=1, output_dir=directory)


@pytest.mark.parametrize("name", ["hpv", "slice_each_chain", "influence_partial", "slice_empty_child_and_orphans"])
def test_loaded_fit_equals_in_memory_fit(name, tmp_path):
    sample_to_directory(name, tmp_path / "run")
    loaded_fit, in_memory_fit = cutstan.load(shutil.move(tmp_path / "run", tmp_path / "moved")), get_case_fit(name)
    pd.testing.assert_frame_equal(
        loaded_fit.draws_pd(inc_copies=True), in_memory_fit.draws_pd(inc_copies=True), check_exact=True
    )
    np.testing.assert_equal(loaded_fit.method_variables(), in_memory_fit.method_variables())
    np.testing.assert_equal(dict(loaded_fit.metadata.data), dict(in_memory_fit.metadata.data))
    assert (
        loaded_fit.run.reports == in_memory_fit.run.reports
        and loaded_fit.metadata.plan_summary.text == in_memory_fit.metadata.plan_summary.text
    )


def test_failed_diagnostics_are_stored(tmp_path):
    with pytest.warns(cutstan.DiagnosticsWarning):
        fit = sample_to_directory("hpv", tmp_path, draws=400, inner_length=1, max_treedepth=1, iter_warmup=0)
    assert cutstan.load(tmp_path).failures == fit.failures != []


def test_only_requested_variables_are_read(tmp_path):
    sample_to_directory("hpv", tmp_path)
    shutil.rmtree(next(tmp_path.glob("draws/prevalence-*")))
    np.testing.assert_array_equal(
        cutstan.load(tmp_path).stan_variable("theta"), get_case_fit("hpv").stan_variable("theta")
    )


def test_pandas_reads_stored_run_without_cutstan(tmp_path):
    fit = sample_wide_model(tmp_path, MAX_COLUMNS + 1, 1000)
    stages = json.loads((tmp_path / "revision-1" / "result.json").read_text())["stages"]
    np.testing.assert_array_equal(pd.read_parquet(tmp_path / stages["second"]["folder"])["theta"], fit.theta)
    for stage in stages.values():
        names = stage["names"] + stage["statistics"]
        parts = [pd.read_parquet(tmp_path / file).to_numpy() for file, _, _ in stage["blocks"]]
        frame = pd.DataFrame(np.vstack([part.reshape(-1, len(names), order="F") for part in parts]), columns=names)
        pd.testing.assert_frame_equal(frame[stage["names"]], fit.draws_pd(stage["names"]), check_exact=True)


@pytest.mark.parametrize("name", ["hpv", "slice_each_chain"])
def test_block_files_sort_in_row_order(name, tmp_path):
    sample_to_directory(name, tmp_path, chains=12, draws=24_000)
    for stage in json.loads((tmp_path / "revision-1" / "result.json").read_text())["stages"].values():
        assert sorted((tmp_path / stage["folder"]).iterdir()) == [tmp_path / file for file, _, _ in stage["blocks"]]


def test_large_data_are_stored_exactly(tmp_path):
    fit = sample_wide_model(tmp_path, 1, 400, observation_count=100_001)
    assert list(tmp_path.glob("revision-1/data-*.parquet"))
    np.testing.assert_array_equal(cutstan.load(tmp_path).metadata.data["z"], fit.metadata.data["z"])


def test_memory_does_not_grow_with_the_draws(tmp_path, monkeypatch):
    monkeypatch.setattr(task_store, "MAX_CACHE_BYTES", 1 << 20)
    tracemalloc.start()
    try:
        fit = sample_wide_model(tmp_path, 1000, 40_000)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * 1000 * 40_000 / 4
    np.testing.assert_array_equal(fit.draws("shifted[1000]", concat_chains=True)[:, 0], fit.theta + 1000)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sampled_from([1, 2, MAX_COLUMNS, MAX_COLUMNS + 1, 3000]), st.integers(1, 300), st.data())
def test_block_columns_round_trip_bitwise(tmp_path_factory, column_count, row_count, data):
    directory = tmp_path_factory.getbasetemp()
    draws = np.random.default_rng(row_count).integers(2**64, size=(column_count, row_count), dtype=np.uint64)
    columns = np.array(data.draw(st.lists(st.integers(0, column_count - 1), max_size=8)), np.int64)
    write_block(directory / "block", "block", draws.view(np.float64), list(map(str, range(column_count))))
    np.testing.assert_array_equal(BlockReader(directory).read("block", columns).view(np.uint64), draws[columns])


def test_invalid_run_directory_is_rejected(tmp_path):
    with pytest.raises(CutstanError, match="no such directory"):
        cutstan.load(tmp_path / "absent")
    with pytest.raises(CutstanError, match="not the directory of a stored run"):
        cutstan.load(tmp_path)
    (tmp_path / "run.json").write_text('{"format": "cutstan run", "version": 99, "revision": 1}')
    with pytest.raises(CutstanError, match="Upgrade cutstan"):
        cutstan.load(tmp_path)
