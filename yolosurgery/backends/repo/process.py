"""Running a whole command in a process of its own, where a repo's code may be imported.

That code changes global state, prints, and may hang or exit. None of it reaches the caller's process.

The child sends (kind, content) messages: "step" with the action that the repo's code has begun, or None when it is
over; "progress" and "notice" to pass on; and last a "result" or an "error". Any message to the child is a Ctrl-C.
"""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch

from yolosurgery import notices
from yolosurgery.backends.repo.loader import RepoLoader
from yolosurgery.backends.repo.settings import Repo
from yolosurgery.backends.repo.transport import ChildEnded, ChildProcess
from yolosurgery.backends.repo.worker import Parent
from yolosurgery.errors import YolosurgeryError
from yolosurgery.flags import spelled_as_keywords, uses_keywords
from yolosurgery.nn import class_probes
from yolosurgery.options import RepoOptions
from yolosurgery.safety.memory import translate_out_of_memory

Result = TypeVar("Result")
CommandOptions = TypeVar("CommandOptions", bound=RepoOptions)

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_CLEAN_UP_SECONDS = 3


def run_with_repo(
    repo: Repo | None, command: Callable[[CommandOptions, RepoLoader | None], Result], options: CommandOptions
) -> Result:
    """Call `command(options, loader)`: here with no loader, or in a child process with that of `repo`.

    For the child, the command, its options and its result have to pickle. `options.progress` is called here.
    """
    if repo is None:
        with class_probes.probe_scope():
            return command(options, None)

    progress = getattr(options, "progress", None)
    if progress:
        options = _with_progress(options, None)
    child = ChildProcess([sys.executable, "-c", _START, *map(os.path.abspath, sys.path)], repo.environment)
    try:
        child.send((repo, command, options, progress is not None, torch.get_num_threads(), uses_keywords()))
        return _wait_for_result(repo, child, progress)
    finally:
        child.close(_CLEAN_UP_SECONDS)


def _with_progress(options: Any, progress: Callable[..., None] | None) -> Any:
    return replace(options, progress=progress)


def _wait_for_result(repo: Repo, child: ChildProcess, progress: Callable[..., None] | None) -> Any:
    """Pass on the child's messages until its result. Only the steps of the repo's own code have a time limit."""
    step: str | None = None
    while True:
        try:
            kind, content = child.receive(repo.timeout if step else None)
            if kind == "step":
                step = content
            elif kind == "progress" and progress:
                progress(*content)
            elif kind == "notice":
                notices.announce(content)
        except TimeoutError:
            raise repo.timeout_error(step or "") from None
        except ChildEnded as ended:
            raise repo.run_error(step or "be used", str(ended)) from None
        except KeyboardInterrupt:
            if step:
                raise
            child.send("interrupt")  # the command decides what that means: a recovery finishes early
            continue
        if kind == "result":
            return content
        if kind == "error":
            raise content


def _relay_interrupts(parent: Parent) -> None:
    """Raise SIGINT for each message. Once the parent has gone, repeat it, since a recovery takes two to abort."""
    with suppress(EOFError):
        while True:
            parent.receive()
            signal.raise_signal(signal.SIGINT)
    while True:
        signal.raise_signal(signal.SIGINT)
        threading.Event().wait(1)


def serve() -> None:
    """Run one command as the child of `run_with_repo`."""
    parent = Parent()

    @contextmanager
    def timed_step(action: str) -> Iterator[None]:
        parent.send(("step", action))
        try:
            yield
        finally:
            parent.send(("step", None))

    repo, command, options, has_progress, threads, as_keywords = parent.receive()
    if has_progress:
        options = _with_progress(options, lambda *state: parent.send(("progress", state)))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_relay_interrupts, args=(parent,), daemon=True).start()
    torch.set_num_threads(threads)
    try:
        with (
            class_probes.probe_scope(),
            spelled_as_keywords(as_keywords),
            notices.redirect(lambda notice: parent.send(("notice", notice))),
            translate_out_of_memory(),
        ):
            parent.send(("result", command(options, RepoLoader(repo, timed_step))))
    except (YolosurgeryError, KeyboardInterrupt) as error:
        parent.send(("error", error))
    except Exception:
        parent.send(("error", RuntimeError(f"In the process for --repo:\n{traceback.format_exc()}")))
    finally:
        os._exit(0)  # without waiting for any thread of the repo's
