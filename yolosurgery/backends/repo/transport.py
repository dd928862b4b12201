"""The one way to talk to another Python process: pickled messages over its stdin and stdout.

`ChildProcess` is our end. The child's end is `worker.Parent`, which needs only the standard library.
"""

import pickle
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from subprocess import (  # by name, since `worker.enter_repo` replaces `subprocess.Popen`
    PIPE,
    CompletedProcess,
    Popen,
    TimeoutExpired,
)
from typing import Any

from yolosurgery.backends.repo.worker import PICKLE_PROTOCOL

_END = object()


class ChildEnded(Exception):
    """The child exited, or wrote something that is no message. The text is the last line of its log."""


class ChildProcess:
    """A child process with a scratch folder, which also holds the log of all that it prints.

    A Ctrl-C in the terminal does not reach the child, so that the caller can decide what it means.
    """

    def __init__(
        self, command: Sequence[str], environment: Callable[[Path], Mapping[str, str]], cwd: Path | None = None
    ) -> None:
        """Start `command`. `environment` makes its variables from the scratch folder."""
        # On Windows, the log cannot be deleted while a process that the child started still has it open.
        self._scratch = tempfile.TemporaryDirectory(prefix="yolosurgery-", ignore_cleanup_errors=True)
        self.folder = Path(self._scratch.name)
        with open(self.folder / "log", "wb") as log:
            self._process = Popen(
                command,
                cwd=cwd,
                env=environment(self.folder),
                stdin=PIPE,
                stdout=PIPE,
                stderr=log,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        self._messages: SimpleQueue[Any] = SimpleQueue()
        # Pipes have no read timeout on every platform, and a queue has.
        threading.Thread(target=self._read_messages, daemon=True).start()

    def _read_messages(self) -> None:
        assert self._process.stdout
        with self._process.stdout as stream, suppress(Exception):  # EOFError, or anything for bytes that are no pickle
            while True:
                self._messages.put(pickle.load(stream))
        self._messages.put(_END)

    def send(self, message: Any) -> None:
        """Send a message. If the child has died, the next `receive` says so."""
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(pickle.dumps(message, PICKLE_PROTOCOL))
            self._process.stdin.flush()

    def receive(self, timeout: float | None) -> Any:
        """Return the child's next message. Raises TimeoutError after `timeout` seconds, or ChildEnded."""
        try:
            message = self._messages.get(timeout=timeout)
        except Empty:
            raise TimeoutError from None
        if message is _END:
            self._messages.put(_END)  # for any later call
            raise ChildEnded(self._last_log_line())
        return message

    def _last_log_line(self) -> str:
        lines = (self.folder / "log").read_text(errors="replace").strip().splitlines()
        return lines[-1] if lines else "it ended without a word"

    def close(self, grace_seconds: float = 0) -> None:
        """Close the child's stdin, give it some time to exit, then kill it and remove the scratch folder."""
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()
        with suppress(TimeoutExpired):
            self._process.wait(grace_seconds)
        self._process.kill()
        self._process.wait()
        self._scratch.cleanup()


def run_program(command: Sequence[str], stdin: bytes = b"", cwd: str | None = None) -> CompletedProcess[bytes]:
    """Run a program to its end, and capture its output. Unlike `subprocess.run`, this also works under --repo."""
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd=cwd) as process:
        try:
            stdout, stderr = process.communicate(stdin)
        finally:
            process.kill()  # if we were interrupted
    return CompletedProcess(command, process.returncode, stdout, stderr)
