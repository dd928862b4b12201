"""Whoever waits for a recovery: they are shown its progress, and their Ctrl-C asks it to finish early."""

import signal
import threading

from yolosurgery.options import StageProgress
from yolosurgery.recovery.backup import Backup
from yolosurgery.safety.files import PathLike


class Onlooker:
    """A context round the whole command, so that neither a Ctrl-C nor a failure after the training loses it."""

    def __init__(self, progress: StageProgress | None = None, output: PathLike | None = None) -> None:
        self.backup = Backup(output)
        self._progress, self._is_listening, self.wants_to_stop = progress, False, False

    def __enter__(self) -> "Onlooker":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stop_listening()
        self.backup.after(error)

    def show(self, done: int, total: int, doing: str) -> None:
        if self._progress:
            self._progress(done, total, f"{doing}; finishing, and Ctrl-C aborts" if self.wants_to_stop else doing)

    def listen(self) -> None:
        """From now on there is work to lose. A host that handles or ignores the signal itself is left to do so."""
        is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if is_usual and threading.current_thread() is threading.main_thread():
            self._is_listening = True
            signal.signal(signal.SIGINT, self._on_ctrl_c)

    def _on_ctrl_c(self, *_: object) -> None:
        self.wants_to_stop = True
        self._stop_listening()

    def _stop_listening(self) -> None:
        if self._is_listening:
            signal.signal(signal.SIGINT, signal.default_int_handler)
