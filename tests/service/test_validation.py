"""Request validation, authentication and resource limits."""

import json
import subprocess
import sys

import httpx
import psutil
import pytest
from support.reference import case
from support.servers import CUTSTAN, TOKEN, build_request, start_service, wait_until

HPV_REQUEST = build_request("hpv")
INFINITE_LOOP = "real x = 0; while (x > -1) { x = sin(x); }"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def server(directory):
    limits = {"body": 1, "draws": 100_000, "values": 1_000_000, "memory": 1000, "queue": 2}
    with start_service(
        directory, "--cores", 1, *(f"--max-{name}={value}" for name, value in limits.items())
    ) as running_server:
        yield running_server


def get_error_detail(response, status=422):
    assert response.status_code == status, response.text
    return response.json()["detail"]


def build_request_with_quantities(code):
    return HPV_REQUEST | {"model": HPV_REQUEST["model"] + f"generated quantities {{ {code} }}"}


def test_server_listens_only_on_loopback(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [connection.laddr.ip for connection in sockets if connection.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


@pytest.mark.parametrize("header", [None, "Bearer", "Bearer wrong", TOKEN, f"Bearer {TOKEN}x", "Bearer é".encode()])
def test_every_route_requires_token(server, header):
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [("get", "/openapi.json"), *((method, path) for path in paths for method in paths[path])]
    headers = {"Authorization": header} if header else {}
    with httpx.Client(base_url=server.http.base_url, headers=headers, trust_env=False) as anonymous_client:
        assert {anonymous_client.request(method, path).status_code for method, path in routes} == {401}


def test_generated_token_is_private_and_empty_token_is_rejected(tmp_path):
    with start_service(tmp_path / "jobs", token=None) as server:
        assert server.http.get("/jobs").json() == []
    assert not (tmp_path / "jobs" / "token").stat().st_mode & 0o077
    command = [*CUTSTAN, "serve", "--dir", tmp_path, "--port", "0", "--token", ""]
    assert subprocess.run(command, capture_output=True, timeout=120).returncode == 2


@pytest.mark.parametrize("route", ["/plan", "/translate", "/jobs"])
def test_include_resolves_only_uploaded_files(server, route, tmp_path):
    server_file = tmp_path / "private.stan"
    server_file.write_text("// the server's own\n")
    for name in (str(server_file), "../" * 20 + str(server_file), server_file.name):
        request = HPV_REQUEST | {
            "model": f'#include "{name}"\n{HPV_REQUEST["model"]}',
            "name": str(tmp_path / "model.stan"),
        }
        assert "not among the files given" in get_error_detail(server.http.post(route, json=request))


@pytest.mark.parametrize(("field", "file"), [("model", "model.stan"), ("cut", "cut.toml"), ("data", "data.json")])
def test_text_field_is_not_interpreted_as_path(server, field, file):
    assert "line 1" in get_error_detail(server.http.post("/plan", json=HPV_REQUEST | {field: str(case("hpv") / file)}))


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"output_dir": "elsewhere"},
        {"upstream": {"prevalence": "draws.csv"}},
        {"scheduler": "here"},
        {"cpp_options": {"CXXFLAGS": "-O0"}},
        {"inits": "inits.json"},
        {"modules": {"cancer": {"inits": "inits.json"}}},
        {"draws": 0},
        {"draws": "many"},
    ],
)
def test_unknown_or_invalid_settings_are_rejected(server, invalid_fields):
    assert any(
        word in get_error_detail(server.http.post("/jobs", json=HPV_REQUEST | invalid_fields))
        for word in (*invalid_fields, "inits")
    )


def test_names_cannot_cause_path_traversal(server, directory):
    traversal_fields = {"name": "../../model.stan", "includes": {"../../escaped.stan": ""}}
    request = HPV_REQUEST | traversal_fields | {"cut": {"../../../a": ["nhpv"], "/b": ["ncases"]}}
    paths_before = set(directory.parent.iterdir())
    assert all("/" not in name for name in server.http.post("/translate", json=request).json()["files"])
    assert server.wait_for_job(server.submit_job(request))["passed"]
    assert set(directory.parent.iterdir()) == paths_before and not list(directory.rglob("*escaped*"))
    assert {path.name for path in directory.iterdir()} == {".lock", ".scratch", "jobs"}
    assert server.http.delete("/jobs/%2E%2E").status_code == 404


def test_oversized_body_is_rejected_with_or_without_content_length(server):
    body = json.dumps(HPV_REQUEST | {"model": HPV_REQUEST["model"] + " " * 1_000_000}).encode()
    assert "--max-body" in get_error_detail(server.http.post("/jobs", content=body), 413)
    assert "--max-body" in get_error_detail(server.http.post("/jobs", content=iter([body])), 413)


def test_deep_nesting_is_rejected(server):
    body = '{"model": "", "cut": "", "data": {"y": ' + "[" * 100_000 + "]" * 100_000 + "}}"
    assert "recursion limit" in get_error_detail(server.http.post("/plan", content=body))
    assert "nested" in get_error_detail(
        server.http.post("/plan", json=build_request_with_quantities(f"real g = {'(' * 9999}1{')' * 9999};"))
    )


def test_too_many_draws_or_values_are_rejected(server):
    assert "--max-draws" in get_error_detail(server.http.post("/jobs", json=HPV_REQUEST | {"draws": 100_001}))
    assert "--cores" in get_error_detail(server.http.post("/jobs", json=HPV_REQUEST | {"threads": 2}))
    assert "--max-values" in server.wait_for_job(server.submit_job(HPV_REQUEST | {"draws": 100_000}))["error"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_job_exceeding_memory_limit_fails(server):
    # Two vectors of 720 MB exceed --max-memory, but not the limit on elements, which is checked first.
    job = server.submit_job(
        build_request_with_quantities("real g = sum(cumulative_sum(rep_vector(theta[1], 90000000)));")
    )
    assert "--max-memory" in server.wait_for_job(job)["error"]


def test_submission_to_full_queue_is_rejected(server):
    jobs = [server.submit_job(HPV_REQUEST | {"draws": 60_000, "inner_length": 10_000}) for _ in range(3)]
    assert "--max-queue" in get_error_detail(server.http.post("/jobs", json=HPV_REQUEST), 429)
    for job in reversed(jobs):
        server.http.delete(job)


def test_nonterminating_program_times_out(tmp_path):
    nonterminating_request = HPV_REQUEST | {
        "model": HPV_REQUEST["model"].replace("parameters {", f"transformed data {{ {INFINITE_LOOP} }} parameters {{")
    }
    nonterminating_request["model"] = nonterminating_request["model"].replace("theta[1] +", "x * theta[1] +")
    with start_service(tmp_path, "--max-seconds=1", "--max-plan-seconds=1") as server:
        job = server.submit_job(nonterminating_request)
        assert "--max-plan-seconds" in get_error_detail(server.http.post("/translate", json=nonterminating_request))
        assert "--max-seconds" in server.wait_for_job(job)["error"]
        assert not psutil.Process(server.process.pid).children()


def test_nonterminating_worker_exits_with_server(tmp_path):
    with start_service(tmp_path) as server:
        # Each loop stays below the limit on iterations, and only integers change, so the autodiff tape does not grow.
        inner = "int j = 0; while (j < count) j += 1;"
        loop = f"int count = 900000 + (theta[1] > 0); int i = 0; while (i < count) {{ i += 1; {inner} }} real x = i;"
        server.submit_job(
            HPV_REQUEST | {"model": HPV_REQUEST["model"].replace("model {", f"model {{ {loop} target += x;")}
        )
        (worker,) = wait_until(psutil.Process(server.process.pid).children)
        wait_until(lambda: worker.cpu_times().user > 1.5)
        server.process.kill()
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_invalid_program_error_names_line(server):
    assert (
        "line 16"
        in server.wait_for_job(
            server.submit_job(HPV_REQUEST | {"model": HPV_REQUEST["model"].replace("beta(", "bta(")})
        )["error"]
    )


def test_schemathesis_finds_no_server_error(tmp_path):
    with start_service(tmp_path / "jobs", "--cores", 2) as server:
        job = server.submit_job(HPV_REQUEST)
        server.wait_for_job(job)
        options = ["--header", f"Authorization: Bearer {TOKEN}", "--generation-deterministic", "--request-timeout=120"]
        options += ["--checks", "not_a_server_error,status_code_conformance,response_schema_conformance"]
        options += ["--max-examples", "5"]
        program = "from schemathesis.cli import schemathesis; schemathesis()"
        command = [sys.executable, "-c", program, "run", str(server.http.base_url.join("/openapi.json")), *options]
        configurations = [("", ["--phases", "examples,fuzzing"])]
        configurations += [(f'[parameters]\nid = "{job.rpartition("/")[2]}"', ["--include-method", "GET"])]
        for config, flags in reversed(configurations):
            (tmp_path / "schemathesis.toml").write_text(config)
            result = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True)
            assert result.returncode == 0, result.stdout + result.stderr
