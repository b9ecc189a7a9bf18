"""The progress callback protocol, and its default implementation: a tqdm bar per module."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol, cast

DISPLAY_DELAY_SECONDS = 0.5  # shorter runs display nothing and avoid importing tqdm


class Progress(Protocol):
    def update(self, module: str, phase: str, done: int, total: int) -> None:
        """Called often, from the thread that runs the plan. An exception raised here stops the run.

        `phase` is "warm-up", "tuning", "audit", "sampling" or, last, "done". `done` of `total` counts the draws of
        all the module's stages, and decreases when a stage is restarted.
        """


class ProgressBars:
    def __init__(self, delay_seconds: float = DISPLAY_DELAY_SECONDS) -> None:
        self._display_start_time = time.monotonic() + delay_seconds
        self._bars: dict[str, Any] = {}

    def update(self, module: str, phase: str, done: int, total: int) -> None:
        if time.monotonic() < self._display_start_time:
            return
        if module not in self._bars:
            from tqdm.auto import tqdm

            self._bars[module] = tqdm(desc=module, total=total, initial=done, postfix=phase, unit="", miniters=0)
        bar = self._bars[module]
        is_new_phase = phase != bar.postfix
        bar.total = total
        bar.set_postfix_str(phase, refresh=False)
        if done < bar.n:  # the stage was restarted
            bar.reset(total)
        bar.update(done - bar.n)
        if is_new_phase:
            bar.refresh()

    def close(self) -> None:
        for bar in self._bars.values():
            bar.close()


@contextmanager
def open_progress_bars(show: bool | Progress | None = None) -> Iterator[Progress | None]:
    """Yields the Progress that `show` selects. None selects bars only on a terminal or in Jupyter."""
    if hasattr(show, "update"):  # a user-supplied Progress
        yield cast("Progress", show)
        return
    if show is None:
        show = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    bars = ProgressBars()
    try:
        yield bars if show else None
    finally:
        bars.close()
