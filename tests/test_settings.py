import json

import numpy as np
import pytest

from cutstan.errors import CutstanError
from cutstan.settings import Options, Settings


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"draws": 0}, "draws must be a whole number from 1 to"),
        ({"draws": 10**12}, "draws must be"),
        ({"chains": 2.5}, "chains must be"),
        ({"seed": True}, "seed must be"),
        ({"engine": "stanly"}, "Did you mean stanli"),
        ({"defaults": {"adapt_delta": 1}}, "between 0 and 1"),
        ({"defaults": {"inits": "zero"}}, "inits must be"),
        ({"defaults": {"inits": {"x": [[1], [1, 2]]}}}, "rectangular"),
        ({"modules": {"m": {"warmup": 5}}}, "Did you mean iter_warmup"),
        ({"modules": {"m": 5}}, "by name"),
    ],
)
def test_invalid_settings_raise_with_their_cause(values, message):
    with pytest.raises(CutstanError, match=message):
        Settings.from_json(values)


def test_settings_round_trip_through_json():
    settings = Settings.from_json({"draws": np.int64(9), "seed": None, "modules": {"m": {"inits": {"x": np.ones(2)}}}})
    assert Settings.from_json(json.loads(json.dumps(settings.to_json()))) == settings


def test_a_modules_options_override_the_defaults_one_by_one():
    settings = Settings.from_json({"defaults": {"thin": 2, "adapt_delta": 0.9}, "modules": {"m": {"thin": 3}}})
    assert settings.get_options("m") == Options(thin=3, adapt_delta=0.9)
    assert settings.get_options("other") == Options(thin=2, adapt_delta=0.9)


def test_the_json_keys_are_the_stored_spellings():
    options = {"iter_warmup": 9, "adapt_delta": 0.9, "max_treedepth": 5, "metric": "diag", "inits": 1.0}
    options |= {"inner_length": 3, "thin": 2}
    expected = {"draws": 8, "chains": 2, "seed": 1, "threads": 1, "engine": "stanli", "child_draws": 2}
    expected |= {"defaults": options, "modules": {"m": options}}
    assert Settings.from_json(expected).to_json() == expected
