"""Running a plan: no feedback, reproducibility, shapes of plans, storage, and cancellation."""

import json
import pickle
import signal
import threading

import numpy as np
import pytest
from scipy import stats
from support.plans import assert_follows, build_plan, make_program, sample_stages

from cutstan.errors import CutstanError
from cutstan.execution.draw_table import MemoryTaskStore
from cutstan.inference import thresholds
from cutstan.inference.run import run_plan
from cutstan.settings import Settings

FIRST = "first", make_program("real<lower=0> phi;", "phi ~ exponential(1); a ~ poisson(phi);", "int a;"), {"phi": ()}
OTHER = "other", make_program("real psi;", "psi ~ logistic(0, 1);"), {"psi": ()}
SECOND = (
    "second",
    make_program("real theta;", "theta ~ normal(psi, 1); b ~ poisson_log(theta + phi);", "int b; real phi; real psi;"),
    {"theta": ()},
)
LAST = "last", "data { real theta; } generated quantities { real y = normal_rng(theta, 1); }", {"y": ()}


def make_plan(a=3, b=5):
    return build_plan(FIRST, OTHER, SECOND, LAST, data={"a": a, "b": b})


def run_with_seed(plan, **keywords):
    settings = {name: keywords.pop(name) for name in ("threads", "draws", "child_draws") if name in keywords}
    return run_plan(plan, Settings(**{"draws": 1000, "seed": 7} | settings), **keywords)


class LifoExecutor:
    """Pickles each task, finishes the latest first, and is interrupted after `max_task_count` tasks."""

    capacity = 5

    def __init__(self, max_task_count=None):
        self.pending, self.done, self.max_task_count = [], [], max_task_count

    def open(self, create_context, thread_count):
        self.context = pickle.loads(pickle.dumps(create_context))(None)

    def submit(self, task):
        self.pending.append(task)

    def wait(self):
        if len(self.done) == self.max_task_count:
            raise KeyboardInterrupt
        self.done.append(task := self.pending.pop())
        return task, pickle.loads(pickle.dumps(task)).run(self.context)

    def release(self, stage):
        self.context.release(stage)

    def close(self):
        self.pending.clear()


def assert_identical(first, second):
    assert first.table.read().tobytes() == second.table.read().tobytes()
    assert json.dumps(first.reports, allow_nan=False) == json.dumps(second.reports)


def test_later_data_and_later_stages_leave_earlier_draws_bit_identical():
    base, changed = run_with_seed(make_plan()).table.read(), run_with_seed(make_plan(b=40)).table.read()
    assert np.array_equal(base[:, :2], changed[:, :2])
    assert not np.array_equal(base[:, 2], changed[:, 2])
    assert np.array_equal(run_with_seed(build_plan(OTHER)).table.read()[:, 0], base[:, 1])


def test_threads_and_the_order_of_tasks_change_nothing():
    expected = run_with_seed(make_plan(), threads=1)
    assert_identical(expected, run_with_seed(make_plan(), threads=5))
    assert_identical(expected, run_with_seed(make_plan(), executor=LifoExecutor()))


def test_the_size_of_blocks_changes_no_parents_or_generated_draw(monkeypatch):
    stages = build_plan(
        FIRST,
        ("g", "data { real phi; } generated quantities { real y = normal_rng(phi, 1); }", {"y": ()}),
        data={"a": 3},
    )
    expected = run_with_seed(stages, child_draws=3).table.read()
    monkeypatch.setattr(thresholds, "BLOCK_GRADIENTS", (50, 50))
    assert np.array_equal(run_with_seed(stages, child_draws=3).table.read(), expected)


@pytest.mark.parametrize("max_task_count", [3, 20, 40, 60])
def test_a_resumed_run_repeats_no_task_and_gives_the_same_draws(max_task_count):
    storage, first, second = MemoryTaskStore(), LifoExecutor(max_task_count), LifoExecutor()
    with pytest.raises(KeyboardInterrupt):
        run_with_seed(make_plan(), store=storage, executor=first)
    assert_identical(run_with_seed(make_plan(), store=storage, executor=second), run_with_seed(make_plan()))
    assert not {task.key for task in first.done} & {task.key for task in second.done}


def test_a_shared_storage_reuses_exactly_the_stages_that_are_unchanged():
    storage = MemoryTaskStore()
    run_with_seed(make_plan(), store=storage)
    for changed, recomputed in [
        (make_plan(), set()),
        (make_plan(b=6), {"second", "last"}),
        (make_plan(a=4), {"first", "second", "last"}),
    ]:
        workers = LifoExecutor()
        assert_identical(run_with_seed(changed, store=storage, executor=workers), run_with_seed(changed))
        assert {task.stage for task in workers.done} == recomputed


def test_independent_parents_are_independent():
    duplicate = "twin", OTHER[1].replace("psi", "chi"), {"chi": ()}
    _, draws = sample_stages(OTHER, duplicate)
    assert abs(np.corrcoef(draws["psi"], draws["chi"])[0, 1]) < 0.1


@pytest.mark.parametrize(("draws", "chains"), [(1, 4), (3, 4), (7, 1), (1001, 4)])
def test_there_are_exactly_as_many_rows_as_were_asked_for(draws, chains):
    result = run_plan(make_plan(), Settings(draws=draws, chains=chains, seed=1))
    assert result.table.read().shape == (draws, 4)
    assert np.isfinite(result.table.read()).all()
    assert np.ptp(np.bincount(result.chain_indices)) <= 1
    assert not result.failures


def test_rows_of_one_group_share_their_upstream_draw_and_nothing_else():
    result = run_with_seed(make_plan(), draws=1001, child_draws=4)
    phi, _, theta, _ = result.table.read().T
    is_same_group = np.diff(result.upstream_indices) == 0
    assert is_same_group.sum() == 1001 - 4 * 63
    assert (np.diff(phi)[is_same_group] == 0).all()
    assert (np.diff(theta) != 0).all()


def test_supplied_draws_are_kept_and_conditioned_on():
    stages = build_plan(
        ("outside", "", {"phi": ()}), ("m", make_program("real x;", "x ~ normal(phi, 1);", "real phi;"), {"x": ()})
    )
    phi = np.linspace(-9, 9, 1000)[:, None]
    table = run_with_seed(stages, external_draws={"outside": phi}).table.read()
    assert np.array_equal(table[:, :1], phi)
    assert_follows(table[:, 1] - table[:, 0], stats.norm())
    with pytest.raises(CutstanError, match="outside needs 1000 draws"):
        run_with_seed(stages, external_draws={"outside": phi[:10]})


def test_rejected_generated_quantities_are_nan_and_fail_the_run():
    text = 'data { real psi; } generated quantities { real y = psi; if (psi > 3) reject("too big"); }'
    result, draws = sample_stages(OTHER, ("g", text, {"y": ()}))
    assert np.array_equal(np.isnan(draws["y"]), draws["psi"] > 3)
    assert "too big" in str(result.failures[0])


def test_the_steps_of_a_module_are_reported_together():
    steps = [("step[0]", make_program("real x0;", "x0 ~ std_normal();"), {"x0": ()})]
    for t in range(1, 6):
        steps.append(
            (
                f"step[{t}]",
                make_program(f"real x{t};", f"x{t} ~ normal(x{t - 1}, 1);", f"real x{t - 1};"),
                {f"x{t}": ()},
            )
        )
    updates = []

    class Progress:
        def update(self, *arguments):
            updates.append(arguments)

    result = run_with_seed(build_plan(*steps), progress=Progress())
    assert_follows(result.table.read([5])[:, 0], stats.norm(0, 6**0.5))
    assert result.summarize_modules()["step"]["stages"] == 6
    assert [update for update in updates if update[1] == "done"] == updates[-1:] == [("step", "done", 6000, 6000)]


@pytest.fixture
def default_sigint_handler():
    """A background process inherits SIGINT as ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_stops_work_inside_the_core(default_sigint_handler):
    class Progress:
        def update(self, module, phase, done, total):
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()

    long_plan = build_plan(("m", make_program("vector[500] x;", "x ~ cauchy(0, 1);"), {"x": (500,)}))
    with pytest.raises(KeyboardInterrupt):
        run_plan(long_plan, Settings.from_json({"defaults": {"iter_warmup": 1_000_000}}), progress=Progress())
    for thread in threading.enumerate():
        if thread.name == "cutstan":
            thread.join(20)
            assert not thread.is_alive()


def test_options_for_an_unknown_module_raise():
    with pytest.raises(CutstanError, match="Did you mean second"):
        run_plan(make_plan(), Settings.from_json({"modules": {"secnod": {"thin": 2}}}))
