"""Runs a Stan program on CmdStan as it is written, or on stanli with or without cutstan's safeguards."""

import mmap
import os
import pickle
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from enum import IntEnum

import numpy as np

from cutstan.engines import Engines, _native
from cutstan.engines.cmdstan.build import Builder
from cutstan.engines.cmdstan.toolchain import Toolchain
from cutstan.engines.stanc import try_compile
from cutstan.errors import CutstanError
from cutstan.plan import Output, Stage

CRASHED = "crashed"
CALL_TIMEOUT_SECONDS = 5
SEED = (7 << 32) + 11


class Outcome(IntEnum):
    """Of several outcomes, the largest counts."""

    REFUSED = 0  # with an error that the user sees
    AGREES = 1
    DIFFERS = 2  # silently, or with a crash


class CompileError(Exception):
    pass


class _UnoptimizedToolchain(Toolchain):
    """Compiles several times faster, and the reference is evaluated only a few times."""

    @property
    def identity(self):
        return Toolchain(None).identity + "-O0"

    def make_compile_command(self, source):
        return ["-O0" if word == "-O3" else word for word in super().make_compile_command(source)]


class _ReferenceBuilder(Builder):
    def _make_error(self, output, status):
        return CompileError(output)

    def _run(self, commands, directory):
        """Adds the number of each case whose branch of the switch holds an error."""
        try:
            super()._run(commands, directory)
        except CompileError as error:
            cases = []
            for name, line in re.findall(
                r"(stan_\w+\.hpp):(\d+):\d+: .*(?:error|required from here|requested here)", str(error)
            ):
                before = "\n".join((directory / name).read_text().split("\n")[: int(line)])
                if "log_prob_impl<propto__" not in before:
                    cases += re.findall(r"\(which, (\d+)\)", before)[-1:]
            raise CompileError(" ".join([str(error), *(f"case_{number}" for number in cases)])) from None


def compile_reference(text):
    """The library and its symbol."""
    builder = _ReferenceBuilder(_UnoptimizedToolchain(), 1, lambda: None)
    name = builder.make_name(text)
    builder.build({name: text})
    return str(builder.get_library_path(name)), name


def compile_batches(batches, format_program, jobs=1):
    """A library for each item of each batch, a dict from the number in a function's name to an item.

    `format_program` names each item's function `case_NUMBER`. Items that Stan Math cannot compile are left out.
    """

    def compile_batch(batch):
        while True:
            try:
                return dict.fromkeys(batch, compile_reference(format_program(batch)))
            except CompileError as error:
                failed = {int(number) for number in re.findall(r"case_(\d+)", str(error))} & batch.keys()
                if not failed or "error in 'module'" in str(error):
                    raise
                print(f"  CmdStan cannot compile cases {sorted(failed)}", flush=True)
                batch = {number: item for number, item in batch.items() if number not in failed}

    with ThreadPoolExecutor(jobs) as pool:
        return {number: library for result in pool.map(compile_batch, batches) for number, library in result.items()}


def _make_arrays(data):
    arrays = {name: np.asarray(value) for name, value in data.items()}
    return [_native.Array(name, value.shape, value.dtype.kind == "i", value) for name, value in arrays.items()]


def _make_mapping(outputs):
    return _native.IoMapping("", [], [_native.Output(name, np.arange(size)) for name, size in outputs.items()])


def make_reference_target(library, data, outputs):
    """`outputs` has the size of each variable to write."""
    return _native.make_cmdstan_target(*library, _make_arrays(data), {}, True, _make_mapping(outputs), 0)


def load_reference(library, data, outputs):
    return make_reference_target(library, data, outputs).borrow()


def load_raw_stanli(text, data, outputs, optimizes):
    """With no rewriting and no table. Raises CutstanError if stanli cannot construct it."""
    if (mir := try_compile(text)) is None:
        raise CutstanError("stanc rejects the program.")
    members = b"".join(array.to_json_member() for array in _make_arrays(data))
    check = _native.OptimizerCheck(not re.search("gate [<>]", text), 0, bool(outputs), False) if optimizes else None
    source = _native.StanliSource("", mir, members, bool(outputs), "_rng" in text, check, None)
    return _native.make_stanli_target(source, _make_mapping(outputs), 0).borrow()


def load_product(text, data, outputs, optimizes):
    """As a run would. Raises CutstanError if it would go to CmdStan."""
    columns = tuple(Output(name, np.arange(size), np.arange(size)) for name, size in outputs.items())
    stage = Stage("case", "case", "sample", text, data, (), columns)
    return Engines("stanli", to_sample=optimizes).target(stage).borrow()


def compare_both_modes(load, agrees, checks_optimized=True, excludes_false_errors=False):
    """`load(optimizes)` gives a model. A difference that the check of the optimizer finds is not a silent one.

    Nor is an error on a valid input, but `excludes_false_errors` keeps such a form out of the table.
    """
    model = None
    try:
        if not agrees(model := load(False)):
            return Outcome.DIFFERS
        if checks_optimized and not agrees(optimized := load(True)) and optimized.confirm():
            return Outcome.DIFFERS
        return Outcome.AGREES
    except CutstanError as error:
        # After construction it is too late for CmdStan to take over, and the message would blame a valid program.
        is_false_error = model is not None and isinstance(error, _native.ProgramError) and excludes_false_errors
        return Outcome.DIFFERS if is_false_error else Outcome.REFUSED
    except (RuntimeError, MemoryError) as error:
        # Made to use its interpreter, stanli drops the outputs with no warning if its own trial points are all invalid.
        return Outcome.REFUSED if "does not write" in str(error) else Outcome.DIFFERS


def are_close(actual, expected, tolerance):
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    scale = 1e-3 * (1 + np.abs(expected[np.isfinite(expected)]).max(initial=0))
    with np.errstate(invalid="ignore"):
        is_close = np.abs(actual - expected) <= tolerance * (scale + np.abs(expected))
    return bool((is_close | (actual == expected) | (np.isnan(actual) & np.isnan(expected))).all())


@contextmanager
def set_stanli_switch(name):
    if name:
        os.putenv(name, "1")
    try:
        yield
    finally:
        if name:
            os.unsetenv(name)


class CrashGuard:
    """Outlives the forked process that makes the calls. Once a call has crashed, all with its key get a subprocess."""

    def __init__(self):
        self._current_key, self._crashed_keys = mmap.mmap(-1, 64), set()

    def call(self, function, key):
        key = repr(key).encode().ljust(64)
        if key in self._crashed_keys:
            return call_in_subprocess(function, CALL_TIMEOUT_SECONDS)
        self._current_key[:] = key
        signal.setitimer(signal.ITIMER_VIRTUAL, CALL_TIMEOUT_SECONDS)
        try:
            return function()
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def record_crash(self):
        self._crashed_keys.add(self._current_key[:])


def call_in_subprocess(function, timeout_seconds):
    """The result, or CRASHED if the call ends the process or takes more CPU time than the timeout."""
    read_end, write_end = os.pipe()
    if (child := os.fork()) == 0:
        status = 1
        try:
            import faulthandler

            faulthandler.disable()
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            signal.setitimer(signal.ITIMER_VIRTUAL, timeout_seconds)
            try:
                result = function()
            except Exception as error:
                import traceback

                result = RuntimeError("".join(traceback.format_exception(error)))
            with os.fdopen(write_end, "wb") as pipe:
                pickle.dump(result, pipe)
            status = 0
        finally:
            os._exit(status)
    os.close(write_end)
    with os.fdopen(read_end, "rb") as pipe:
        message = pipe.read()
    result = CRASHED if os.waitpid(child, 0)[1] else pickle.loads(message)
    if isinstance(result, RuntimeError):
        raise result
    return result
