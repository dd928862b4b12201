"""The errors that we raise on purpose, and phrases for their messages. Any other exception is a bug."""

from collections.abc import Iterable, Sequence
from typing import Any

_MAX_QUOTED_CHARACTERS = 200


class YolosurgeryError(Exception):
    """The base class of our errors. The message names the cause and the next step."""

    def add_sentence(self, sentence: str) -> None:
        """Append a sentence to the message."""
        self.args = (f"{self} {sentence}",)


class InputError(YolosurgeryError):
    """A file or model cannot be used."""


class UnsafeFileError(InputError):
    """A file would run code, or is past one of the size limits."""


class RunError(InputError):
    """A model raised an error when it was run."""


class UndecidedError(InputError):
    """The evidence is too thin to say whether two models are the same. The message says what to supply."""

    def __init__(self, message: str, findings: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)  # the judge's, as `results.Finding`s


class RequestError(YolosurgeryError):
    """The options contradict each other, or ask for a form that this model cannot take."""


class OutputError(YolosurgeryError):
    """The result cannot be written where it was asked for."""


class ParityError(YolosurgeryError):
    """The result does not compute what the original did. Nothing was written or changed.

    `report` holds the measurements, if any were made.
    """

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


def first_line(error: BaseException) -> str:
    """Return the first line of another library's exception, short enough to quote inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:_MAX_QUOTED_CHARACTERS] if lines else type(error).__name__


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun: "1 class" or "3 classes"."""
    if count == 1:
        return f"1 {noun}"
    plural_suffix = "es" if noun.endswith("s") else "s"
    return f"{count} {noun}{plural_suffix}"


def format_names(names: Sequence[str], limit: int = 8) -> str:
    """Join up to `limit` names, and count the rest: "cat, dog and 3 more"."""
    shown = ", ".join(names[:limit])
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown


def format_size(size: Sequence[int]) -> str:
    """Return a (height, width) as a message shows it: "640 px" for a square, or else "640×384", width first."""
    height, width = size
    return f"{width} px" if height == width else f"{width}×{height}"


def format_layers(indices: Sequence[int | str]) -> str:
    """Return layer numbers with their noun: "layer 2" or "layers 2, 4"."""
    noun = "layers" if len(indices) > 1 else "layer"
    return f"{noun} {', '.join(map(str, indices))}"


def format_ranges(numbers: Iterable[int]) -> str:
    """Return the distinct numbers in order, with each run of three or more shortened: "0–3, 5, 6"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
