"""The programs and the manifest that `translate` writes."""

import json
import shutil

import pytest
import stanli
from support.fits import load_case_model
from support.reference import case

from cutstan import CutModel
from cutstan.errors import CutstanError


@pytest.mark.parametrize("name", ["three_sources", "slice_each_chain", "slice_groups_only_downstream"])
def test_each_program_runs_and_reads_only_outputs_of_earlier_stages(name, tmp_path):
    load_case_model(name).translate(tmp_path, case(name) / "data.json")
    earlier_stages = set()
    for stage in json.loads((tmp_path / "manifest.json").read_text())["stages"]:
        assert all(set(entry["from"]) <= earlier_stages for entry in stage["takes"])
        if stage["kind"] == "sample":
            model = stanli.Model(stan_file=tmp_path / stage["program"], data=tmp_path / stage["data"])
            columns = model.sample(chains=1, warmup=20, samples=2, refresh=0)
            for entry in stage["hands_on"]:
                assert all(columns[local_label].size for _, local_label in entry.get("elements", [[0, entry["as"]]]))
        earlier_stages.add(stage["name"])


def test_translation_without_data_is_identical_or_rejected_if_data_dependent(tmp_path):
    load_case_model("hpv").translate(tmp_path / "with", case("hpv") / "data.json")
    load_case_model("hpv").translate(tmp_path / "without")
    for name in ("prevalence.stan", "cancer.stan"):
        assert (tmp_path / "with" / name).read_text() == (tmp_path / "without" / name).read_text()
    with pytest.raises(CutstanError, match="may depend on the data"):
        load_case_model("slice_groups_only_downstream").translate(tmp_path / "guess")


def test_module_name_cannot_escape_directory_or_overwrite_program(tmp_path):
    program = shutil.copy(case("hpv") / "model.stan", tmp_path)
    paths = CutModel(program, {"../up": ["nhpv"], "Up": ["ncases"]}).translate(tmp_path / "out")
    assert sorted(path.name for path in paths) == ["manifest.json", "up.stan", "up_2.stan"]
    with pytest.raises(CutstanError, match="would overwrite an input"):
        CutModel(program, {"model": ["nhpv"], "b": ["ncases"]}).translate(tmp_path)
