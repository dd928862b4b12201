"""What every command shares: `--json`, exit codes, and a process that cleans up after itself."""

import gc
import json
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import wraps
from typing import Any, NoReturn

import click

from yolosurgery.errors import ParityError, YolosurgeryError
from yolosurgery.results import Document, Failure
from yolosurgery.wording import printable

DIFFERENT, UNUSABLE, INTERRUPTED = 1, 2, 130


def _emit(document: Document, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(document.to_json(), indent=2, allow_nan=False))
    elif not isinstance(document, Failure):
        from yolosurgery.cli.terminal import show

        show(document)


def fail(error: BaseException, message: str, as_json: bool, status: int = UNUSABLE) -> NoReturn:
    _emit(Failure(type(error).__name__, message), as_json)
    click.echo(f"Error: {printable(message)}", err=True)
    sys.exit(status)


def _import_torch() -> None:
    """torch makes a great many objects that live until exit. Collecting among them is wasted time."""
    if "torch" not in sys.modules:
        gc.disable()
        import torch  # noqa: F401

        gc.freeze()
        gc.enable()


def reporting(command: Callable[..., Document]) -> Callable[..., None]:
    """Turn a function that returns a report into a command that prints it and sets the exit status."""

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON document on stdout, and all else on stderr.")
    @wraps(command)
    def run(as_json: bool, **arguments: Any) -> None:
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary files are removed
        try:
            _import_torch()
            with redirect_stdout(sys.stderr):
                document = command(**arguments)
        except ParityError as error:
            if error.report is None:
                fail(error, str(error), as_json, DIFFERENT)
            document = error.report
        except YolosurgeryError as error:
            fail(error, str(error), as_json)
        except KeyboardInterrupt as error:
            fail(error, "Interrupted. No partial file was left.", as_json, INTERRUPTED)
        finally:
            signal.signal(signal.SIGTERM, previous)
        _emit(document, as_json)
        if not getattr(document, "passed", True):
            sys.exit(DIFFERENT)

    return run


class Group(click.Group):
    """Reports a mistake in the options as JSON too, when that was asked for."""

    def invoke(self, ctx: click.Context) -> Any:
        as_json = "--json" in ctx.args
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            _emit(Failure("RequestError", error.format_message()), as_json)
            raise
