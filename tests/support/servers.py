"""Real servers, on loopback only: `cutstan serve`, and a Dask scheduler with worker processes."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

from support.reference import case

CUTSTAN = [sys.executable, "-m", "cutstan"]
TERMINATION_TIMEOUT_SECONDS = 5
WAIT_TIMEOUT_SECONDS = 300
TOKEN = "a-token-for-the-tests"


def wait_until(condition, poll_interval=0.01):
    """Polls `condition` until it is truthy and returns its value. The timeout only prevents a hang."""
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition not met within {WAIT_TIMEOUT_SECONDS} seconds"
        time.sleep(poll_interval)
    return result


def reset_signals():
    """A test run that was started in the background, or under nohup, inherits these signals as ignored."""
    for signal_number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_DFL)


@contextmanager
def start_process(command, **options):
    """A child process that gets SIGTERM on exit from the block, and SIGKILL if it outlives that."""
    with subprocess.Popen(list(map(str, command)), preexec_fn=reset_signals, **options) as child:
        try:
            yield child
        finally:
            child.terminate()
            try:
                child.wait(TERMINATION_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()


def build_request(case_name, **settings):
    directory = case(case_name)
    texts = {"model": (directory / "model.stan").read_text(), "cut": (directory / "cut.toml").read_text()}
    return texts | {"data": json.loads((directory / "data.json").read_text())} | settings


class ServiceClient:
    def __init__(self, server, http):
        self.process, self.http = server, http

    def submit_job(self, request):
        response = self.http.post("/jobs", json=request)
        assert response.status_code == 202, response.text
        return f"/jobs/{response.json()['id']}"

    def wait_for_job(self, job_path):
        return self.http.get(job_path, params={"wait": 280}).json()

    def wait_for_draws(self, job_path, module="prevalence"):
        wait_until(lambda: self.http.get(job_path).json()["progress"].get(module, {}).get("done"))


@contextmanager
def start_service(directory, *flags, token=TOKEN, **options):
    import httpx

    environment = {key: value for key, value in os.environ.items() if key != "CUTSTAN_TOKEN"}
    command = [*CUTSTAN, "serve", "--dir", directory, "--port", 0, *flags, *(["--token", token] if token else [])]
    with start_process(command, stdout=subprocess.PIPE, text=True, env=environment, **options) as server:
        url = server.stdout.readline().split()[-1]
        headers = {"Authorization": f"Bearer {token or (directory / 'token').read_text().strip()}"}
        with httpx.Client(base_url=url, headers=headers, timeout=300, trust_env=False) as http:
            yield ServiceClient(server, http)


@contextmanager
def start_dask_client():
    """Yields the client of a new scheduler that has no workers."""
    from distributed import Client, LocalCluster

    loopback_options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with LocalCluster(n_workers=0, **loopback_options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def start_dask_worker(address, directory):
    """Starts a single-threaded worker process in `directory`."""
    loopback_options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    command = [sys.executable, "-m", "dask", "worker", address, "--nthreads", 1, "--no-nanny", *loopback_options]
    directory.mkdir(exist_ok=True)
    return start_process([*command, "--local-directory", directory], cwd=directory, stderr=subprocess.DEVNULL)
