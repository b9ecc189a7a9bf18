import pickle
import shutil

import pytest
from numpy.testing import assert_array_equal
from support.fits import load_case_model
from support.reference import case

from cutstan import CutModel, CutstanError, explore
from cutstan.engines import Engines


def test_a_model_pickles_after_sampling_without_its_cache_or_its_files(tmp_path):
    directory = shutil.copytree(case("slice_include_glm"), tmp_path / "model")
    model, data = CutModel(directory / "model.stan", directory / "cut.toml"), case("slice_include_glm") / "data.json"
    unused = pickle.dumps(model)
    fit = model.sample(data, seed=1)
    assert pickle.dumps(model) == unused
    shutil.rmtree(directory)
    assert_array_equal(pickle.loads(unused).sample(data, seed=1).draws(), fit.draws())


@pytest.mark.parametrize(
    "run",
    [
        lambda model, data, _: model.sample(data, seed=1, engine="stanli"),
        lambda model, data, directory: model.translate(directory, data, engine="stanli"),
        lambda model, data, _: explore.compare(model, data, seed=1, engine="stanli"),
    ],
    ids=["sample", "translate", "compare"],
)
def test_verification_uses_the_requested_engine(run, tmp_path, monkeypatch):
    engine_names, initialize = [], Engines.__init__

    def record_engine(self, engine="auto", *args, **kwargs):
        engine_names.append(engine)
        initialize(self, engine, *args, **kwargs)

    monkeypatch.setattr(Engines, "__init__", record_engine)
    run(load_case_model("biased_normal"), case("biased_normal") / "data.json", tmp_path)
    assert set(engine_names) == {"stanli"}


def test_an_unknown_engine_is_rejected_by_plan():
    with pytest.raises(CutstanError, match="Did you mean stanli"):
        load_case_model("hpv").plan(engine="stanly")
