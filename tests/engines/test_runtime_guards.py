"""Programs on which Stan itself would crash the process or never return."""

import pytest
from support.stages import bind_model, make_stage

from cutstan.engines import Engines, _native
from cutstan.errors import Location

PROGRAM = """data { int which; } parameters { real a; } generated quantities {
  int one = a > 0; int result = 0;
  if (which == 1) result = (-2147483647 - one) %/% -one;
  if (which == 2) result = 7 %/% (1 - one);
  if (which == 3) result = (-2147483647 - one) / -one;
  if (which == 4) { while (one) result = 1 - result; }
  if (which == 5) result = (-2147483647 - one) % -one + 10 * (-7 %/% (1 + one)) + 100 * (-7 % (1 + one));
}"""
ENGINES = ["stanli", pytest.param("cmdstan", marks=pytest.mark.cmdstan)]


def write_result(engine, which):
    origins = {line: Location("mine.stan", line) for line in range(1, 9)}
    stage = make_stage(PROGRAM, {"which": which}, outputs={"result": 1}, origins=origins)
    return bind_model(Engines(engine).target(stage)).write([1.0], 1)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("which", "message"), [(1, "overflows"), (2, "by zero"), (3, "overflows"), (4, "while loop")])
def test_the_run_stops_with_the_users_line(engine, which, message):
    with pytest.raises(_native.ProgramError, match=rf"{message}.*mine\.stan, line {which + 2}"):
        write_result(engine, which)


@pytest.mark.parametrize("engine", ENGINES)
def test_valid_divisions_keep_their_values(engine):
    assert write_result(engine, 5) == [0 - 30 - 100]
