"""Example models, and cached fits that several test files share."""

import warnings
from functools import cache

from cutstan import CutModel, DiagnosticsWarning
from support.reference import case


def load_case_model(name, cut=None):
    return CutModel(stan_file=case(name) / "model.stan", cut=cut or case(name) / "cut.toml")


@cache
def get_case_fit(name, **settings):
    return load_case_model(name).sample(data=case(name) / "data.json", **{"seed": 1, **settings})


@cache
def get_failed_fit():
    """Returns a fit that fails its diagnostics, because it has no warm-up and a tree depth of 1."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DiagnosticsWarning)
        return get_case_fit("hpv", draws=400, iter_warmup=0, max_treedepth=1)


def get_case_arguments(name):
    """Returns the command-line arguments for the files of case `name`."""
    directory = case(name)
    return [str(directory / "model.stan"), "--cut", str(directory / "cut.toml"), "--data", str(directory / "data.json")]
