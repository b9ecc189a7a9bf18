import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

# Nested loops, which the limit on while loops does not end.
ENDLESS_PROGRAM = """
import signal
from support.stages import make_stage
from cutstan.engines import Engines
signal.signal(signal.SIGINT, signal.default_int_handler)
program = '''transformed data { real x = 0; print("started");
  for (i in 1:2000000000) for (j in 1:2000000000) x = sin(x + j); }
parameters { real a; } model { a ~ normal(x, 1); }'''
try:
    Engines("stanli").target(make_stage(program))
except KeyboardInterrupt:
    raise SystemExit(42)
"""
COMPILATION = """
from support.stages import make_stage
from cutstan.engines import Engines
Engines("cmdstan").prepare([make_stage("parameters { real a; }")])
"""


def start_python(code, **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    return subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True, env=environment)


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def test_an_interrupt_ends_a_call_that_is_inside_a_stan_loop():
    process = start_python(ENDLESS_PROGRAM)
    try:
        assert process.stderr.readline() == "started\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 42
    finally:
        process.kill()


@pytest.mark.cmdstan
def test_a_compiler_and_its_directory_do_not_outlive_a_killed_process(tmp_path):
    def find_compilers():
        children = psutil.Process(process.pid).children(recursive=True)
        return children if list(tmp_path.glob("*/*.cpp")) and len(children) > 2 else []

    process = start_python(COMPILATION, CUTSTAN_CACHE=str(tmp_path))
    try:
        compilers = wait_until(find_compilers)
    finally:
        process.kill()
    wait_until(lambda: not list(tmp_path.glob("building-*")))
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in compilers), 5)
    assert not list(tmp_path.glob("*.so"))
