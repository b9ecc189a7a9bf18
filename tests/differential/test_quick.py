"""A small part of the comparison with CmdStan, through the path that a run takes."""

import re

import numpy as np
import pytest

from differential import suite
from differential.probes import list_probes
from differential.runners import Outcome, load_product, load_raw_stanli

pytestmark = pytest.mark.cmdstan

# stanli 0.24 computes each of these wrongly in some context.
FAULTY_SIGNATURES = (
    "gp_exp_quad_cov(vector[], real, real[])",
    "student_t_lccdf(vector, real, real, real)",
)


@pytest.fixture(scope="module")
def probes():
    candidates = list_probes()
    quick = [probe for probe in candidates if not re.search("beta_.*binomial|wiener|hypergeometric", probe.form.name)]
    sample = [quick[index] for index in np.random.default_rng(1).choice(len(quick), 25, replace=False)]
    return list(dict.fromkeys([*(probe for probe in candidates if str(probe.form) in FAULTY_SIGNATURES), *sample]))


def test_signatures_agree_or_are_refused_although_stanli_alone_differs(probes):
    alone = suite.run_probes(1, load_raw_stanli, probes=probes)
    assert {str(form) for (form, _), outcome in alone.items() if outcome is Outcome.DIFFERS} >= set(FAULTY_SIGNATURES)
    outcomes = list(suite.run_probes(1, load_product, probes=probes).values())
    assert Outcome.DIFFERS not in outcomes
    assert outcomes.count(Outcome.AGREES) > len(outcomes) / 2


def test_random_snippets_agree_or_are_refused():
    results = suite.run_snippets(range(2_000_000, 2_000_100))
    assert [(result.seed, result.placement) for result in results if result.outcome is Outcome.DIFFERS] == []
    assert len({result.seed for result in results if result.outcome is Outcome.AGREES}) > 50
