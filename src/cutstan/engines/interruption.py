"""Keeps the main thread responsive to signals while a Stan program runs, which may take any length of time."""

import threading
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_CLEANUP_TIMEOUT_SECONDS = 0.4
_thread_state = threading.local()


def call_interruptibly(function: Callable[[], Result]) -> Result:
    """Calls `function` on a daemon thread and waits. If a signal handler raises, that thread is abandoned."""
    if threading.current_thread() is not threading.main_thread():
        return function()
    results: list[Result] = []
    errors: list[BaseException] = []
    is_cancelled, is_finished = threading.Event(), threading.Event()

    def run() -> None:
        _thread_state.is_cancelled = is_cancelled
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)
        is_finished.set()

    try:
        threading.Thread(target=run, daemon=True).start()
        is_finished.wait()
    except BaseException:
        is_cancelled.set()
        is_finished.wait(_CLEANUP_TIMEOUT_SECONDS)
        raise
    if errors:
        raise errors.pop()
    return results[0]


def raise_if_cancelled() -> None:
    """Ends the work of a thread that `call_interruptibly` has abandoned."""
    is_cancelled = getattr(_thread_state, "is_cancelled", None)
    if is_cancelled is not None and is_cancelled.is_set():
        raise KeyboardInterrupt
