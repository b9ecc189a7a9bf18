"""The job lifecycle, tested against a real server."""

import io
import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import psutil
import pytest
from support.fits import get_case_fit
from support.reference import case, find_mismatches
from support.run_directories import stat_files
from support.servers import CUTSTAN, build_request, start_service, wait_until

import cutstan

LONG_REQUEST = build_request("hpv", draws=5_000_000, inner_length=1000, threads=1)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def server(directory):
    with start_service(directory, "--cores", 2) as running_server:
        yield running_server


@pytest.fixture(scope="module")
def hpv_job(server):
    job = server.submit_job(build_request("hpv", seed=1))
    assert server.wait_for_job(job)["state"] == "finished"
    return job


def fetch_draws(server, job, **query):
    return pd.read_csv(io.BytesIO(server.http.get(f"{job}/draws", params=query).content), engine="pyarrow")


def build_form_files(name):
    files = {"model": "model.stan", "cut": "cut.toml", "data": "data.json"}
    return [(field, (file, (case(name) / file).read_bytes())) for field, file in files.items()]


def test_hpv_matches_its_reference_and_a_local_run(server, hpv_job):
    draws = fetch_draws(server, hpv_job)
    assert find_mismatches(draws, json.loads((case("hpv") / "reference.json").read_text())) == []
    pd.testing.assert_frame_equal(draws, get_case_fit("hpv").draws_pd(), check_exact=True)
    job = server.http.get(hpv_job).json()
    assert job["passed"] and job["progress"]["cancer"] == {"phase": "done", "done": 4000, "total": 4000}


def test_parquet_draws_equal_csv_draws(server, hpv_job):
    query = {"var": ["theta", "phi[2]"]}
    response = server.http.get(f"{hpv_job}/draws", params={"format": "parquet", **query})
    pd.testing.assert_frame_equal(pd.read_parquet(io.BytesIO(response.content)), fetch_draws(server, hpv_job, **query))
    assert response.headers["Cutstan-Diagnostics"] == "passed"
    assert "Did you mean theta" in server.http.get(f"{hpv_job}/draws", params={"var": "thet"}).json()["detail"]


def test_summary_diagnostics_and_report(server, hpv_job):
    rows = pd.DataFrame(server.http.get(f"{hpv_job}/summary").json()["summary"]).set_index("variable")
    pd.testing.assert_frame_equal(rows, get_case_fit("hpv").summary(), check_names=False)
    diagnostics = server.http.get(f"{hpv_job}/diagnostics").json()
    assert diagnostics["passed"] and [row["module"] for row in diagnostics["modules"]] == ["prevalence", "cancer"]
    report = server.http.get(f"{hpv_job}/report")
    assert report.headers["content-type"].startswith("text/html") and "theta[2]" in report.text


def test_plan_and_translate(server):
    plan = server.http.post("/plan", json=build_request("hpv")).json()
    assert plan["formula"] == "p(phi | nhpv) p(theta | phi, ncases)"
    files = server.http.post("/translate", files=build_form_files("hpv")).json()["files"]
    assert "theta" in files["cancer.stan"] and "theta" not in files["prevalence.stan"]


def test_form_with_includes_matches_local_run(server):
    directory = case("slice_include_glm")
    include_paths = [path for path in directory.rglob("*.stan*") if path.name != "model.stan"]
    files = build_form_files(directory.name) + [
        ("include", (str(path.relative_to(directory)), path.read_bytes())) for path in include_paths
    ]
    job = server.http.post("/jobs", files=files, data={"seed": "1"}).headers["Location"]
    assert include_paths and server.wait_for_job(job)["passed"]
    pd.testing.assert_frame_equal(fetch_draws(server, job), get_case_fit(directory.name).draws_pd(), check_dtype=False)


def test_failed_diagnostics_mark_every_result(server):
    job = server.submit_job(build_request("hpv", draws=400, seed=1, inner_length=1, max_treedepth=1, iter_warmup=0))
    assert server.wait_for_job(job)["passed"] is False
    draws = server.http.get(f"{job}/draws")
    assert draws.headers["Cutstan-Diagnostics"] == "failed" and draws.text.startswith("# cutstan: diagnostics FAILED")
    assert server.http.get(f"{job}/summary").json()["failures"]


def test_concurrent_jobs_finish_within_core_limit(server):
    with ThreadPoolExecutor(50) as pool:
        requests = [build_request("hpv", seed=seed) for seed in range(8)]
        jobs = list(pool.map(server.submit_job, requests))

    def have_all_stopped():
        states = [job["state"] for job in server.http.get("/jobs").json()]
        assert states.count("running") <= 2
        return not {"queued", "running"} & set(states)

    wait_until(have_all_stopped, 0.2)
    assert [(job["state"], job["seed"]) for job in map(server.wait_for_job, jobs)] == [
        ("finished", seed) for seed in range(len(jobs))
    ]


def test_cancel_releases_cores_and_delete_removes_files(server, directory):
    running_job = server.submit_job(LONG_REQUEST | {"threads": 2})
    queued_job, next_job = server.submit_job(LONG_REQUEST), server.submit_job(build_request("hpv"))
    server.wait_for_draws(running_job)
    assert (
        server.http.get(f"{queued_job}/draws").status_code
        == server.http.post(f"{running_job}/resume").status_code
        == 409
    )
    assert [server.http.post(f"{job}/cancel").json()["state"] for job in (queued_job, running_job)] == ["cancelled"] * 2
    assert server.wait_for_job(next_job)["state"] == "finished" and not psutil.Process(server.process.pid).children()
    assert server.http.post(f"{running_job}/resume").json()["state"] == "running"
    assert server.http.delete(running_job).status_code == 204 and server.http.get(running_job).status_code == 404
    assert not (directory / running_job[1:]).exists() and not psutil.Process(server.process.pid).children()


def test_resuming_repairs_a_damaged_block(server, directory):
    job = server.submit_job(build_request("hpv", seed=1))
    server.wait_for_job(job)
    min((directory / job[1:]).glob("run/draws/cancer*/*")).write_bytes(b"")
    assert server.http.get(f"{job}/draws").status_code == 409
    server.http.post(f"{job}/resume")
    server.wait_for_job(job)
    pd.testing.assert_frame_equal(fetch_draws(server, job), get_case_fit("hpv").draws_pd(), check_exact=True)


def test_killed_worker_is_retried_and_crash_fails_only_its_job(server, hpv_job):
    job, server_process = server.submit_job(LONG_REQUEST), psutil.Process(server.process.pid)
    (first_worker,) = wait_until(server_process.children)
    first_worker.kill()
    (second_worker,) = wait_until(
        lambda: [child for child in server_process.children() if child != first_worker and "sample" in child.cmdline()]
    )
    server.wait_for_draws(job)
    second_worker.send_signal(signal.SIGABRT)
    assert "crashed" in server.wait_for_job(job)["error"] and "Aborted" in server.http.get(f"{job}/log").text
    assert server.http.get(f"{hpv_job}/diagnostics").status_code == 200


def test_second_server_on_same_directory_is_rejected(server, directory):
    result = subprocess.run([*CUTSTAN, "serve", "--dir", directory, "--port", "0"], capture_output=True, text=True)
    assert result.returncode == 2 and "Another server" in result.stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_stops_server_and_workers_without_traceback(tmp_path, signal_number):
    with start_service(tmp_path, stderr=subprocess.PIPE) as server, ThreadPoolExecutor(1) as pool:
        job = server.submit_job(LONG_REQUEST)
        pool.submit(server.wait_for_job, job)  # a request in flight
        server.wait_for_draws(job)
        (worker,) = psutil.Process(server.process.pid).children()
        server.process.send_signal(signal_number)
        assert server.process.wait() == 128 + signal_number
        assert "Traceback" not in server.process.stderr.read()
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_server_restart_preserves_jobs_and_blocks(tmp_path, stop):
    with start_service(tmp_path, "--cores", 2, token=None) as first_server:
        long_job = first_server.submit_job(build_request("hpv", draws=100_000, seed=1))
        short_jobs = [first_server.submit_job(build_request("hpv", seed=1)) for _ in range(2)]
        first_server.wait_for_draws(long_job, "cancer")
        workers, token = psutil.Process(first_server.process.pid).children(), first_server.http.headers["Authorization"]
        getattr(first_server.process, stop)()
    wait_until(lambda: all(not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE for worker in workers))
    run_directory = tmp_path / long_job[1:] / "run"
    stats_before = stat_files(run_directory, "prevalence*/*.parquet")
    with start_service(tmp_path, "--cores", 2, token=None) as second_server:
        assert second_server.http.headers["Authorization"] == token
        assert {second_server.wait_for_job(job)["state"] for job in (long_job, *short_jobs)} == {"finished"}
        pd.testing.assert_frame_equal(
            fetch_draws(second_server, short_jobs[-1]), get_case_fit("hpv").draws_pd(), check_exact=True
        )
    assert stats_before and stats_before.items() <= stat_files(run_directory).items()
    assert cutstan.load(run_directory).draws().tobytes() == get_case_fit("hpv", draws=100_000).draws().tobytes()
