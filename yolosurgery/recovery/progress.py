"""A recovery's contact with whoever waits for it: its progress, and their Ctrl-C, which asks it to finish early."""

import signal
import threading

from yolosurgery.options import StageProgress


class InterruptHandler:
    """Turns the first Ctrl-C after `install` into a request to stop. A second one raises KeyboardInterrupt as usual."""

    def __init__(self) -> None:
        self.stop_requested = False
        self._is_installed = False

    def install(self) -> None:
        """Start catching Ctrl-C, unless the host program handles or ignores that signal itself."""
        has_default_handler = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if has_default_handler and threading.current_thread() is threading.main_thread():
            self._is_installed = True
            signal.signal(signal.SIGINT, self._request_stop)

    def uninstall(self) -> None:
        """Restore the default handler."""
        if self._is_installed:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            self._is_installed = False

    def _request_stop(self, *_: object) -> None:
        self.stop_requested = True
        self.uninstall()


class ProgressReporter:
    """A progress callback that passes on to the user's, if any, and says when a Ctrl-C has been received."""

    def __init__(self, callback: StageProgress | None, interrupts: InterruptHandler) -> None:
        self._callback = callback
        self._interrupts = interrupts

    def __call__(self, done: int, total: int, stage: str) -> None:
        if self._interrupts.stop_requested:
            stage += "; finishing, and Ctrl-C aborts"
        if self._callback:
            self._callback(done, total, stage)
