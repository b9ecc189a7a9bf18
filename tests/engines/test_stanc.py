import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from cutstan.engines import check_program
from cutstan.engines.stanc import try_compile
from cutstan.errors import CutstanError, Location


def test_a_type_error_is_reported_at_the_users_line_with_stancs_advice():
    text = "parameters { real a; }\nmodel {\n  a ~ normal([1],\n    {[1]});\n}"
    origin = Location("mine.stan", 40, 3, "a ~ normal([1], {[1]});")
    with pytest.raises(CutstanError) as raised:
        check_program(text, {1: Location("mine.stan", 2), 3: origin})
    assert raised.value.location == origin
    assert "Ill-typed" in raised.value.cause
    assert "Available signatures" in raised.value.hint
    assert "'string'" not in str(raised.value)


def test_without_origins_the_line_is_the_texts_own():
    with pytest.raises(CutstanError, match=r'line 2: Identifier "a" not in scope'):
        check_program("model {\n  a ~ normal(0, 1);\n}")


def test_stancs_warnings_are_not_printed(capfd):
    check_program("parameters { real a; } model { a ~ normal(0, 3 / 2); ; }")
    assert capfd.readouterr() == ("", "")


FORK_DURING_COMPILATION = """
import os, threading
from cutstan.engines import check_program
def compile_programs(offset):
    for n in range(offset, offset + 30):
        check_program(f"parameters {{ real a; }} model {{ a ~ normal({n}, 1); }}")
compile_programs(0)
threading.Thread(target=compile_programs, args=(100,)).start()
child = os.fork()
compile_programs(200)
os._exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_a_fork_during_a_compilation_leaves_stanc_usable_in_both_processes():
    assert subprocess.run([sys.executable, "-c", FORK_DURING_COMPILATION], timeout=120).returncode == 0


def test_threads_each_get_the_result_of_their_own_program():
    texts = [f"parameters {{ real a; }} model {{ {'ab'[n % 2]} ~ cauchy({n}, 1); }}" for n in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert [mir is not None for mir in pool.map(try_compile, texts)] == [True, False] * 8
