"""A whole command in a process of its own, where a repo's code may be imported.

That code changes global state, prints, and may hang or exit. None of it reaches the caller's process.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from subprocess import PIPE, Popen, TimeoutExpired
from typing import IO, Any, TypeVar

import torch

from yolosurgery import notices
from yolosurgery.backends.repo.loader import RepoLoader
from yolosurgery.backends.repo.runner import Repo, last_log_line
from yolosurgery.errors import YolosurgeryError
from yolosurgery.flags import flag
from yolosurgery.nn import class_probes
from yolosurgery.safety.memory import plain_out_of_memory

Result = TypeVar("Result")
Work = Callable[[RepoLoader | None, Any], Result]  # it also takes the function to call with its progress

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_DEAF_TO_CTRL_C: dict[str, Any] = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}
_TO_CLEAN_UP = 3  # seconds


def _relay(stream: IO[bytes], messages: SimpleQueue[tuple[str, Any]]) -> None:
    with stream, suppress(EOFError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(stream))
    messages.put(("ended", None))


def _outcome(repo: Repo, process: Popen[bytes], progress: Any, log: Path) -> Any:
    assert process.stdin
    messages: SimpleQueue[tuple[str, Any]] = SimpleQueue()
    threading.Thread(target=_relay, args=(process.stdout, messages), daemon=True).start()
    step = None
    while True:
        try:
            kind, content = messages.get(timeout=step and repo.timeout)
            if kind == "progress" and progress:
                progress(*content)
            if kind == "notice":
                notices.announce(content)
        except Empty:
            raise repo.too_slow(step or "") from None
        except KeyboardInterrupt:
            if step:
                raise
            with suppress(OSError):
                process.stdin.write(b"!")  # the command decides: a recovery finishes early
                process.stdin.flush()
            continue
        if kind == "result":
            return content
        if kind == "error":
            raise content
        if kind == "ended":
            raise repo.failure(step or "be used", last_log_line(log))
        step = content if kind == "step" else step


def with_repo(repo: Repo | None, work: Work[Result], progress: Any = None) -> Result:
    """Without a repo, `work` runs here. With one, it and its result have to pickle."""
    if repo is None:
        with class_probes.probe_scope():
            return work(None, progress)
    with tempfile.TemporaryDirectory(prefix="yolosurgery-") as folder, open(Path(folder, "log"), "wb") as log:
        command = [sys.executable, "-c", _START, *(os.path.abspath(entry) for entry in sys.path)]
        pipes: dict[str, Any] = {"stdin": PIPE, "stdout": PIPE, "stderr": log}
        process = Popen(command, env=repo.environment(Path(folder)), **_DEAF_TO_CTRL_C, **pipes)
        assert process.stdin
        try:
            with suppress(OSError):  # it has died, and its log will say why
                pickle.dump((repo, work, torch.get_num_threads()), process.stdin)
                process.stdin.flush()
            return _outcome(repo, process, progress, Path(log.name))
        finally:
            with suppress(OSError):
                process.stdin.close()  # which stops it
            with suppress(TimeoutExpired):
                process.wait(_TO_CLEAN_UP)
            process.kill()
            process.wait()


def _interrupt_when_told(requests: IO[bytes]) -> None:
    """A byte is a Ctrl-C. The end means that nobody waits any more, and takes two, to stop a recovery."""
    while requests.read(1):
        signal.raise_signal(signal.SIGINT)
    while True:
        signal.raise_signal(signal.SIGINT)
        threading.Event().wait(1)


def serve() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever the repo prints is not an answer

    def send(kind: str, content: Any) -> None:
        answers.write(pickle.dumps((kind, content)))
        answers.flush()

    @contextmanager
    def step(doing: str) -> Iterator[None]:
        send("step", doing)
        try:
            yield
        finally:
            send("step", None)

    repo, work, threads = pickle.load(requests)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_interrupt_when_told, args=(requests,), daemon=True).start()
    torch.set_num_threads(threads)
    try:
        with class_probes.probe_scope(), notices.redirected(partial(send, "notice")), plain_out_of_memory():
            send("result", work(RepoLoader(repo, step), lambda *state: send("progress", state)))
    except (YolosurgeryError, KeyboardInterrupt) as error:
        send("error", error)
    except Exception:
        send("error", RuntimeError(f"In the process for {flag('--repo')}:\n{traceback.format_exc()}"))
    finally:
        os._exit(0)  # without waiting for any thread of the repo's
