"""The search's time limit, its Ctrl-C and its progress."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from yolosurgery.options import StageProgress
from yolosurgery.recovery.progress import InterruptHandler

_SECONDS_BETWEEN_UPDATES = 0.5


class SearchStopped(BaseException):
    """Ends the search at once. Like KeyboardInterrupt, it passes through the handlers for a model's errors."""


class Clock:
    """Keeps the time. Call `tick` often: it reports progress, and inside `stoppable` it can end the search."""

    def __init__(self, minutes: float, progress: StageProgress | None) -> None:
        self.interrupts = InterruptHandler()
        self.stopped_by: Literal["time", "interrupt"] | None = None
        self.best = ""  # the best candidate so far, in words
        self.activity = "reading the photos"
        self.limit = 60 * minutes
        self._progress = progress
        self._start = time.monotonic()
        self._last_update = ("", 0.0)
        self._may_raise = False

    @property
    def elapsed(self) -> float:
        """The seconds since the command started."""
        return time.monotonic() - self._start

    @property
    def remaining(self) -> float:
        """The seconds that are left."""
        return self.limit - self.elapsed

    def tick(self, *_: object) -> None:
        """Report progress, and raise SearchStopped if it is time to. This serves as any stage's progress callback."""
        text = f"best: {self.best}; {self.activity}" if self.best else self.activity
        last_text, last_time = self._last_update
        if self._progress and (text != last_text or self.elapsed - last_time > _SECONDS_BETWEEN_UPDATES):
            self._last_update = text, self.elapsed
            self._progress(round(min(self.elapsed, self.limit)), max(round(self.limit), 1), text)
        if not self._may_raise:
            return
        self.note_any_stop()
        if self.stopped_by:
            raise SearchStopped

    def note_any_stop(self) -> None:
        """Set `stopped_by` after a Ctrl-C, or once the time is up."""
        if not self.stopped_by and self.interrupts.stop_requested:
            self.stopped_by = "interrupt"
        elif not self.stopped_by and self.remaining <= 0:
            self.stopped_by = "time"

    def catch_interrupt(self) -> None:
        """Make the next Ctrl-C end only the search, if it is the first."""
        if not self.interrupts.stop_requested:
            self.interrupts.install()

    @contextmanager
    def stoppable(self, enabled: bool = True) -> Iterator[None]:
        """Let `tick` raise inside this block, or keep it from raising if not `enabled`."""
        previous = self._may_raise
        self._may_raise = enabled
        try:
            yield
        finally:
            self._may_raise = previous
