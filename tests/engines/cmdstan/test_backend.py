"""Five programs, compiled once for all these tests."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support.fits import load_case_model
from support.reference import case, find_mismatches
from support.stages import bind_model, make_stage, measure_difference

from cutstan.engines import Engines, _native
from cutstan.errors import CutstanError, Location
from cutstan.plan import Input

pytestmark = pytest.mark.cmdstan

COMPOSITE_TYPES = make_stage(
    """data { array[2] tuple(int, vector[2]) t; complex_vector[2] z; tuple(real, array[2] real) drawn;
           array[0] real none; }
    parameters { array[2] tuple(real<lower=0>, complex) a; row_stochastic_matrix[2, 3] P; }
    model { a[1].1 ~ exponential(drawn.2[2]); }
    generated quantities {
      array[2] tuple(int, vector[2]) t_again = t; complex_vector[2] z_again = z;
      tuple(real, array[2] real) drawn_again = drawn;
    }""",
    {"t": [{"1": 1, "2": np.array([2.0, 3.0])}, {"1": 4, "2": np.array([5.0, 6.0])}], "z": np.array([[7, 8], [9, 10]])},
    outputs={"t_again": 6, "z_again": 4, "drawn_again": 3, "a": 6},
)
COMPOSITE_TYPES = replace(
    COMPOSITE_TYPES, inputs=(Input("drawn", {"1": 11.0, "2": np.zeros(2)}, np.array([2, 1]), np.arange(2)),)
)
FAILING = make_stage(
    r"""data { real x; }
    transformed data { if (x < 0) reject("negative: \", x); }
    parameters { real a; }
    model {
      profile("\") { a ~ normal(0, 1 - a); }
      if (a < -1) a ~ normal([x][2], 1);
    }
    generated quantities { real z = normal_rng(a, x); print("*/ ??/ %s", x); }""",
    inputs={"x": 1.0},
    outputs={"z": 1},
    origins={line: Location("mine.stan", 10 * line) for line in range(1, 9)},
)
SOLVERS = make_stage(
    """functions {
      vector decay(real t, vector y, real k) { return -k * y; }
      real part(array[] real y, int start, int end, real m) { return -0.5 * dot_self(to_vector(y) - m); }
    }
    parameters { real k; }
    model {
      target += ode_bdf(decay, [1]', 0, {1.0}, k)[1, 1];
      target += reduce_sum(part, {1.0, 2, 3}, 1, k) + reduce_sum_static(part, {1.0, 2, 3}, 2, k);
    }"""
)


def get_hpv_stages():
    return load_case_model("hpv").plan(case("hpv") / "data.json").plan.stages


class RecordingProgress(list):
    def update(self, *update):
        self.append(update)


@pytest.fixture(scope="module")
def first_updates(tmp_path_factory):
    """Two runs race for an empty cache, which pytest-xdist's workers share."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setenv("CUTSTAN_CACHE", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "a cache"))
        stages, updates = [*get_hpv_stages(), COMPOSITE_TYPES, FAILING, SOLVERS], RecordingProgress()
        list(pool.map(lambda _: Engines("cmdstan", 1, updates).prepare(stages), range(2)))
        yield updates


@pytest.fixture
def engines(first_updates, monkeypatch):
    """With no compiler, so that compiling anything a second time fails."""
    monkeypatch.setenv("CXX", "no-such-compiler")
    return Engines("cmdstan")


def test_compiling_shows_progress_and_a_second_run_compiles_nothing(first_updates, engines):
    if "PYTEST_XDIST_WORKER" not in os.environ:  # there another worker may have filled the cache
        assert {("cancer", "compiling", 0, 1), ("cancer", "compiling", 1, 1)} <= set(first_updates)
    engines.prepare([*get_hpv_stages(), replace(SOLVERS, program="// edited\n" + SOLVERS.program)])
    with pytest.raises(CutstanError, match="no-such-compiler"):
        engines.prepare([make_stage("parameters { real another; }")])


def test_the_engines_agree(engines):
    rng = np.random.default_rng(1)
    for stage in (*get_hpv_stages(), FAILING):
        compiled, interpreted = (
            engines.target(stage),
            Engines("stanli").target(replace(stage, program=remove_index_error(stage))),
        )
        assert measure_difference(compiled, interpreted, rng.uniform(0.1, 0.3, (2, compiled.input_size)), rng) < 1e-10


def remove_index_error(stage):
    """stanli finds the index out of range before any draw reaches it."""
    return stage.program.replace("[x][2]", "x")


def test_hpv_matches_its_reference_for_any_number_of_threads(first_updates):
    """The programs that check the partition are compiled too."""
    settings = {"data": case("hpv") / "data.json", "seed": 1, "engine": "cmdstan"}
    one, two = (load_case_model("hpv").sample(threads=threads, **settings).draws_pd() for threads in (1, 2))
    assert one.equals(two)
    assert find_mismatches(one, json.loads((case("hpv") / "reference.json").read_text())) == []


def test_tuples_and_complex_numbers_keep_csv_order(engines):
    target = engines.target(COMPOSITE_TYPES)
    assert target.dimension == 10
    written = bind_model(target, [13, 12]).write(np.arange(10.0), 1)
    assert written == pytest.approx([*range(1, 14), 1, 1, 2, np.exp(3), 4, 5])


def test_auto_turns_to_cmdstan_for_what_stanli_refuses(engines):
    auto = Engines()
    assert bind_model(auto.target(COMPOSITE_TYPES), [2, 1]).log_density(np.zeros(10))[1][0] == pytest.approx(1 - 2)
    assert auto.used == {"child": "cmdstan"}
    assert set(auto.versions()) == {"stanli", "cmdstan"}


def test_failures_name_the_users_line_and_strings_stay_text(engines, capfd):
    model = engines.target(FAILING).borrow()
    assert not model.bind([-1])
    assert model.failure() == "negative: \\-1 (mine.stan, line 20)"
    assert model.bind([2])
    assert model.log_density([2.0])[0] == -np.inf
    assert model.failure().endswith("(mine.stan, line 50)")
    with pytest.raises(_native.ProgramError, match=r"out of range.*mine\.stan, line 60"):
        model.log_density([-2.0])
    capfd.readouterr()
    model.write([0.0], 1)
    assert capfd.readouterr() == ("", "*/ ??/ %s2\n")


def test_stiff_solvers_and_reductions_work_on_any_thread(engines):
    target = engines.target(SOLVERS)
    with ThreadPoolExecutor(2) as pool:
        for _, gradient in pool.map(lambda _: target.borrow().log_density([0.5]), range(4)):
            assert gradient == pytest.approx([-np.exp(-0.5) + 2 * (6 - 3 * 0.5)], rel=1e-6)


def test_a_cancelled_compilation_leaves_nothing_behind(monkeypatch, tmp_path):
    class CancellingProgress:
        def update(self, *_):
            if list(tmp_path.glob("*/*.cpp")):
                raise KeyboardInterrupt

    monkeypatch.setenv("CUTSTAN_CACHE", str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        Engines("cmdstan", 1, CancellingProgress()).prepare([SOLVERS])
    assert {path.suffix for path in tmp_path.iterdir()} <= {".lock"}
