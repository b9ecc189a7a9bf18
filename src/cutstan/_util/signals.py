"""Termination signals, for the processes that cutstan owns: the command line and the service's workers."""

import os
import signal
import threading
import time
from collections.abc import Iterable

TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
CLEANUP_TIMEOUT_SECONDS = 0.8  # so that a signal ends the process within a second


class TerminationHandler:
    """Turns the first of `signal_numbers` into KeyboardInterrupt on the main thread, so that `finally` blocks run.

    Those blocks stop compilers and remove temporary files. If they have not finished within the timeout, or the main
    thread is in native code and never sees the exception, a watchdog thread ends the process.
    """

    def __init__(self, signal_numbers: Iterable[int] = TERMINATION_SIGNALS) -> None:
        self.exit_status: int | None = None  # 128 + the signal number, once a signal has arrived
        # A signal that was inherited as ignored, as under nohup, stays ignored.
        self._signal_numbers = {number for number in signal_numbers if signal.getsignal(number) != signal.SIG_IGN}

    def install(self) -> None:
        read_descriptor, write_descriptor = os.pipe()
        os.set_blocking(write_descriptor, False)
        signal.set_wakeup_fd(write_descriptor, warn_on_full_buffer=False)
        threading.Thread(target=self._run_watchdog, args=(read_descriptor,), daemon=True).start()
        for signal_number in self._signal_numbers:
            signal.signal(signal_number, self._handle_signal)

    def _handle_signal(self, signal_number: int, _frame: object) -> None:
        if self.exit_status is None:  # a repeated signal must not interrupt the cleanup
            self.exit_status = 128 + signal_number
            raise KeyboardInterrupt

    def _run_watchdog(self, wakeup_descriptor: int) -> None:
        """The interpreter writes each signal's number to the wakeup pipe at once, whatever the main thread is doing."""
        while (signal_number := os.read(wakeup_descriptor, 1)[0]) not in self._signal_numbers:
            pass
        time.sleep(CLEANUP_TIMEOUT_SECONDS)
        os._exit(128 + signal_number)
