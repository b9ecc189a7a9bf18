"""Ctrl-C ends a process whose worker threads are in native code."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import signal, sys
from support.plans import build_plan
from cutstan.inference.run import run_plan
from cutstan.settings import Settings

signal.signal(signal.SIGINT, signal.default_int_handler)  # the test runner may have inherited it as ignored
try:
    run_plan(build_plan(("m", sys.argv[1], {"x": ()})), Settings(seed=1, threads=int(sys.argv[2])))
except KeyboardInterrupt:
    sys.exit(130)
"""
LOOP = 'print("looping"); real total = {start}; while (total < 1e300) total = sin(total);'
PROGRAMS = {
    "transformed_data": f"transformed data {{ {LOOP.format(start=1)} }} parameters {{ real x; }} model {{ }}",
    "model": f"parameters {{ real x; }} model {{ x ~ std_normal(); {LOOP.format(start='x')} }}",
}


@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize("block", PROGRAMS)
def test_ctrl_c_ends_a_process_in_an_infinite_stan_loop(block, thread_count):
    command = [sys.executable, "-c", SCRIPT, PROGRAMS[block], str(thread_count)]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "looping" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == 130
        finally:
            process.kill()
