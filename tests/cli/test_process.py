"""The command as a process: signals, and standard streams that cannot be written."""

import os
import pty
import signal
import subprocess
import sys
import termios

import psutil
import pytest
from support.fits import get_case_arguments
from support.servers import CUTSTAN, start_process, wait_until

HPV_ARGUMENTS = get_case_arguments("hpv")
parametrize_signals = pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])


@parametrize_signals
def test_signal_during_progress_display_leaves_no_partial_file(tmp_path, signal_number):
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [*CUTSTAN, "sample", *HPV_ARGUMENTS, "--thin", "10000", "--csv", tmp_path / "draws.csv"]
    with start_process(command, stderr=terminal) as child, open(controller, "rb", buffering=0) as terminal_output:
        os.close(terminal)
        output = b""
        while b"prevalence:" not in output:
            output += terminal_output.read(4096)
        child.send_signal(signal_number)
        while b"Interrupted." not in output:
            output += terminal_output.read(4096)
        assert child.wait() == 128 + signal_number and b"Traceback" not in output
    assert list(tmp_path.iterdir()) == []


@parametrize_signals
def test_signal_terminates_process_blocked_in_native_code(signal_number):
    program = (
        "import hashlib; from cutstan._util.signals import TerminationHandler; TerminationHandler().install(); "
        "print(flush=True); hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1)"
    )
    with start_process([sys.executable, "-c", program], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child_process = psutil.Process(child.pid)
        cpu_seconds = child_process.cpu_times().user
        wait_until(lambda: child_process.cpu_times().user > cpu_seconds + 0.05)
        child.send_signal(signal_number)
        assert child.wait() == 128 + signal_number


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    "command_line", [["--help"], ["plan", *HPV_ARGUMENTS], ["sample", *HPV_ARGUMENTS, "--seed", "1", "--csv", "-"]]
)
def test_full_stdout_is_reported_and_broken_pipe_is_silent(command_line):
    with open("/dev/full", "wb") as full_device:
        result = subprocess.run([*CUTSTAN, *command_line], stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (2, "Error: Cannot write the output: No space left on device.\n")
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "wb") as pipe:
        result = subprocess.run([*CUTSTAN, *command_line], stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert result.returncode != 0 and result.stderr == ""
