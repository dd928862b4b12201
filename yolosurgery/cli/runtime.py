"""What every command shares: `--json`, exit codes, and a process that cleans up after itself."""

import atexit
import ctypes
import errno
import gc
import io
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout, suppress
from datetime import timedelta
from functools import wraps
from typing import Any, NoReturn

import click

from yolosurgery import notices
from yolosurgery.errors import ParityError, UndecidedError, YolosurgeryError
from yolosurgery.report.encodings import ASCII_FALLBACK
from yolosurgery.report.formatting import printable
from yolosurgery.results import Document, Failure
from yolosurgery.safety.memory import translate_out_of_memory

# The exit statuses.
DIFFERENT = 1
UNUSABLE = 2
OUR_BUG = 3
INTERRUPTED = 130

# glibc's numbers for `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_LOG_INTERVAL = 10  # seconds between two lines of progress, where stderr is no terminal


def _print(text: str) -> bool:
    """Print to stdout, and return False if that failed.

    A reader that has closed its pipe, as `head` does, is no failure.
    """
    try:
        click.echo(text, color=True)
    except OSError as error:
        _abandon_stdout()
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # the second is a closed pipe on Windows
            _complain(f"The report cannot be printed ({error.strerror}). Any file that it names was written.")
            return False
    return True


def _abandon_stdout() -> None:
    """Point stdout at the null device, or Python would try to flush its buffer again as it exits."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _complain(message: str) -> None:
    with suppress(OSError):
        click.echo(f"Error: {printable(message)}", err=True)


def _show_notice(message: str) -> None:
    with suppress(OSError):
        # `print` goes through rich, while that shows a bar.
        print("Note:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr, flush=True)


def _emit(document: Document, as_json: bool, verbose: bool = False) -> bool:
    """Print a report, and return False if that failed."""
    if as_json:
        return _print(json.dumps(document.to_json(), indent=2, allow_nan=False))
    if isinstance(document, Failure):
        return True
    from rich.console import Console

    from yolosurgery.report.terminal import as_text

    console = Console()
    return _print(as_text(document, console.encoding, console, verbose))


def fail(error: BaseException, message: str, as_json: bool, status: int = UNUSABLE) -> NoReturn:
    """Report an error, and exit with `status`."""
    findings = error.findings if isinstance(error, UndecidedError) else []
    _emit(Failure(type(error).__name__, message, findings), as_json)
    _complain(message)
    sys.exit(status)


@contextmanager
def _treat_termination_as_ctrl_c() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM and the like, so that temporary files are removed.

    A signal that is ignored, as under nohup, stays so.
    """
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
    with ExitStack() as stack:
        for number in numbers:
            if signal.getsignal(number) != signal.SIG_IGN:
                previous_handler = signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, previous_handler)
        yield


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory. It otherwise unmaps each large tensor, and the next pays for every page again."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


@contextmanager
def exit_without_teardown() -> Iterator[None]:
    """End the process soon after a `sys.exit` in this block. Freeing torch's objects one by one takes 0.3 s or more.

    Threads are still joined, and the exit handlers that were registered inside the block still run.
    """
    status = None

    def end_process() -> None:
        if isinstance(status, int):
            for stream in filter(None, (sys.stdout, sys.stderr)):
                with suppress(OSError, ValueError):
                    stream.flush()
            os._exit(status)

    atexit.register(end_process)  # handlers run in reverse order, so this one is the last
    try:
        yield
    except SystemExit as ending:
        status = ending.code
        raise


def _import_torch() -> None:
    """Import torch with the garbage collector off. Its many objects live until exit, so collecting them is wasted."""
    if "torch" not in sys.modules:
        gc.disable()
        import torch  # noqa: F401

        gc.freeze()
        gc.set_threshold(100_000)  # a model is many small objects too
        gc.enable()


@contextmanager
def _scratch_settings() -> Iterator[None]:
    """Send the settings and caches that libraries write on import to a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="yolosurgery-") as folder:
        settings = dict.fromkeys(("YOLO_CONFIG_DIR", "MPLCONFIGDIR", "TORCHINDUCTOR_CACHE_DIR"), folder)
        settings["YOLO_VERBOSE"] = "false"
        names = settings.keys() - os.environ.keys()
        os.environ.update({name: settings[name] for name in names})
        try:
            yield
        finally:
            for name in names:
                del os.environ[name]


@contextmanager
def progress_bar(label: str = "", shows_count: bool = True) -> Iterator[Callable[..., None]]:
    """Yield a progress callback that draws a bar on stderr, or prints a line now and then if that is a log.

    A count that starts again, or has another total, is a new stage. Without `shows_count`, only a percentage
    is shown.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    is_log = not console.is_terminal
    last_line_time = time.monotonic()
    bar = Progress(
        *Progress.get_default_columns(),
        *[MofNCompleteColumn()] * shows_count,
        console=console,
        transient=True,
        auto_refresh=False,
        disable=is_log,
        speed_estimate_period=600,  # a long stage has pauses, which a short memory of its speed would miss
    )
    with nullcontext() if is_log else bar:  # rich 13 ends even a disabled bar with an empty line
        bar.add_task(label, visible=False)
        (task,) = bar.tasks

        def advance(done: int, total: int, stage: str = label) -> None:
            nonlocal last_line_time
            if total != task.total or done < task.completed:
                bar.reset(task.id, total=total, completed=done, description=stage)
            bar.update(task.id, completed=done, description=stage, visible=True, refresh=True)
            if is_log and time.monotonic() - last_line_time > _LOG_INTERVAL:
                last_line_time = time.monotonic()
                time_left = f", {timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
                count = f"{done}/{total}" if shows_count else f"{task.percentage:.0f}%"
                click.echo(f"{stage}: {count}{time_left}", err=True)

        yield advance


def reporting(command: Callable[..., Document]) -> Callable[..., None]:
    """Turn a function that returns a report into a command that prints it and sets the exit status."""

    @click.option("--json", "as_json", is_flag=True, help="Print the report as JSON. Everything else goes to stderr.")
    @click.option("-v", "--verbose", is_flag=True, help="Also print the diagnostics and the details.")
    @wraps(command)
    def run(as_json: bool, verbose: bool, **arguments: Any) -> None:
        try:
            with _treat_termination_as_ctrl_c(), redirect_stdout(sys.stderr), _scratch_settings():
                _import_torch()
                with notices.redirect(_show_notice), translate_out_of_memory():
                    document = command(**arguments)
        except ParityError as error:
            if error.report is None:
                fail(error, str(error), as_json, DIFFERENT)
            document = error.report
        except YolosurgeryError as error:
            fail(error, str(error), as_json)
        except KeyboardInterrupt as error:
            fail(error, "Interrupted. No partial file was left.", as_json, INTERRUPTED)
        is_printed = _emit(document, as_json, verbose)
        if page := arguments.get("report"):
            _show_notice(f"The report page is {page}.")
        if not getattr(document, "passed", True):
            sys.exit(DIFFERENT)
        if not is_printed:
            sys.exit(UNUSABLE)

    return run


class Group(click.Group):
    """The click group. It gives a bug of ours its own exit status, and reports a usage error as JSON too if asked."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors=ASCII_FALLBACK)
        try:
            # On Windows, click would expand a glob that was quoted for --images.
            return super().main(*arguments, **{**options, "windows_expand_args": False})
        except OSError as error:  # from printing --help
            _abandon_stdout()
            _complain(f"Nothing can be printed ({error.strerror}).")
            sys.exit(UNUSABLE)

    def invoke(self, ctx: click.Context) -> Any:
        given = list(ctx.args)
        as_json = "--json" in given
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            _emit(Failure("RequestError", error.format_message()), as_json)
            raise
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except Exception as error:
            if isinstance(error, OSError) and {"-h", "--help"} & set(given):
                raise
            for line in traceback.format_exc().splitlines():
                click.echo(printable(line), err=True)
            fail(
                error, "This is a bug in yolosurgery, and no verdict. Please report the lines above.", as_json, OUR_BUG
            )
