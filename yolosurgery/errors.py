"""The errors that we raise on purpose, and phrases for their messages. Any other exception is a bug."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any


class YolosurgeryError(Exception):
    """Base class. The message names the cause and the next step."""


class InputError(YolosurgeryError):
    """A file or model cannot be used."""


class UnsafeFileError(InputError):
    """A file would run code, or is past one of the size limits."""


class RunError(InputError):
    """A model raised an error when it was run."""


class UndecidedError(InputError):
    """The evidence is too thin to say whether two models are the same. The message says what to supply."""


class RequestError(YolosurgeryError):
    """The options contradict each other, or ask for a form that this model cannot take."""


class OutputError(YolosurgeryError):
    """The result cannot be written where it was asked for."""


class ParityError(YolosurgeryError):
    """The result does not compute what the original did. Nothing was written or changed."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


def first_line(error: BaseException) -> str:
    """A foreign exception, short enough to quote inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}{'es' if noun.endswith('s') else 's'}"


def some_of(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def size_text(size: Sequence[int]) -> str:
    """Return a height and a width as a message shows them."""
    height, width = size
    return f"{width} px" if height == width else f"{width}×{height}"


def layer_list(indices: Sequence[int | str]) -> str:
    return f"{'layers' if len(indices) > 1 else 'layer'} {', '.join(map(str, indices))}"


def ranges(numbers: Iterable[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
