"""Reproducibility on a cluster: real worker processes give exactly the draws of a local run."""

import socket
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest
from support.fits import get_case_arguments, get_case_fit, load_case_model
from support.reference import case
from support.servers import CUTSTAN, start_dask_client, start_dask_worker, start_process, wait_until

import cutstan
from cutstan import CutModel, CutstanError


def sample(name, **settings):
    return load_case_model(name).sample(case(name) / "data.json", seed=1, **settings)


def list_plugins(client):
    return [name for name in client.cluster.scheduler.worker_plugins if name.startswith("cutstan")]


class OnFirstChildDraws:
    """Calls `callback` once, when the child's first draws have come."""

    def __init__(self, callback):
        self.callback = callback

    def update(self, module, phase, done, total):
        if module == "cancer" and done and self.callback:
            callback, self.callback = self.callback, None
            callback()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with start_dask_client() as client, ExitStack() as workers:
        for _ in range(2):
            workers.enter_context(start_dask_worker(client.scheduler.address, tmp_path_factory.mktemp("worker")))
        client.wait_for_workers(2)
        yield client


@pytest.mark.parametrize("name", ["hpv", "three_sources", "slice_each_chain"])
def test_two_workers_give_the_draws_of_a_local_run(client, name):
    fit = sample(name, client=client)
    assert (
        fit.draws().tobytes() == get_case_fit(name).draws().tobytes()
        and fit.run.reports == get_case_fit(name).run.reports
    )
    assert client.status == "running" and not list_plugins(client)


def test_the_data_are_sent_once_to_each_worker_and_both_run_tasks(client):
    size = 500_000
    code = """
    data { real y; vector[500000] z; }
    parameters { real phi; real theta; }
    model { y ~ normal(phi, 1); z ~ normal(phi + theta, 1); }
    """
    data = {"y": 1.0, "z": np.random.default_rng(1).normal(size=size)}
    done = client.run(lambda dask_worker: dask_worker.state.executed_count)
    sizes, send = [], client.map
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            client,
            "map",
            lambda *positional, **keywords: sizes.extend(map(len, positional[2])) or send(*positional, **keywords),
        )
        CutModel(stan_code=code, cut={"a": ["y"], "b": ["z"]}).sample(data, draws=200, seed=1, client=client)
    assert 0 < sum(sizes) < 8 * size / 10
    assert all(
        now > done[name] for name, now in client.run(lambda dask_worker: dask_worker.state.executed_count).items()
    )


def test_the_command_line_stores_a_run_from_a_scheduler(client, tmp_path):
    flags = ["--seed", "1", "--scheduler", client.scheduler.address, "--output", tmp_path]
    subprocess.run([*CUTSTAN, "sample", *get_case_arguments("hpv"), *flags], check=True, capture_output=True)
    assert cutstan.load(tmp_path).draws().tobytes() == get_case_fit("hpv").draws().tobytes()


def test_a_killed_client_leaves_nothing_on_the_cluster(client):
    with start_process(
        [*CUTSTAN, "sample", *get_case_arguments("hpv"), "--draws", 10**6, "--scheduler", client.scheduler.address]
    ) as run:
        wait_until(lambda: list_plugins(client))
        run.kill()
    wait_until(lambda: not list_plugins(client))


def test_a_programs_error_reads_as_it_does_locally(client):
    code = (case("hpv") / "model.stan").read_text() + "generated quantities { real<upper=-1> g = phi[1]; }"
    model, messages = CutModel(stan_code=code, cut=case("hpv") / "cut.toml"), []
    for cluster_arguments in (None, client):
        with pytest.raises(CutstanError) as caught:
            model.sample(case("hpv") / "data.json", draws=400, seed=1, client=cluster_arguments)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_a_worker_killed_midway_changes_no_draw_nor_does_one_that_joins_late(tmp_path):
    with start_dask_client() as client, ExitStack() as workers:

        def start(name):
            return workers.enter_context(start_dask_worker(client.scheduler.address, tmp_path / name))

        def kill_one():
            first.kill()
            first.wait()

        def replace_the_last():
            second.kill()
            start("late")

        first, second = start("first"), start("second")
        client.wait_for_workers(2)
        for callback in (kill_one, replace_the_last):
            fit = sample("hpv", draws=100_000, client=client, show_progress=(trigger := OnFirstChildDraws(callback)))
            assert (
                trigger.callback is None
                and fit.draws().tobytes() == get_case_fit("hpv", draws=100_000).draws().tobytes()
            )


def test_a_lost_scheduler_is_reported_and_the_run_resumes_locally(tmp_path):
    with (
        start_dask_client() as client,
        start_dask_worker(client.scheduler.address, tmp_path / "worker") as worker,
        ExitStack() as cleanup,
    ):
        cleanup.callback(worker.kill)  # without its scheduler, a worker can outlive SIGTERM
        trigger = OnFirstChildDraws(client.cluster.close)
        with pytest.raises(CutstanError, match="Dask scheduler is lost"):
            sample("hpv", draws=100_000, scheduler=client.scheduler.address, show_progress=trigger, output_dir=tmp_path)
    resumed = sample("hpv", draws=100_000, output_dir=tmp_path)
    assert resumed.draws().tobytes() == get_case_fit("hpv", draws=100_000).draws().tobytes()


def test_a_scheduler_that_does_not_answer_is_named(monkeypatch):
    monkeypatch.setattr("cutstan.execution.dask.client.CONNECT_TIMEOUT", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(CutstanError, match=r"Cannot reach a Dask scheduler at tcp://127\.0\.0\.1"):
            sample("hpv", scheduler=f"tcp://127.0.0.1:{closed.getsockname()[1]}")


@pytest.mark.parametrize(
    "cluster_arguments", [{"scheduler": ""}, {"client": "text"}, {"scheduler": "a", "client": object()}]
)
def test_invalid_cluster_arguments_raise(cluster_arguments):
    with pytest.raises(CutstanError, match=r"scheduler|client"):
        sample("hpv", **cluster_arguments)
