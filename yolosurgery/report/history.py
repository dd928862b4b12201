"""A file's history, as `inspect` shows it."""

from collections.abc import Sequence
from typing import Any

from yolosurgery.model.history import UNKNOWN_STEP
from yolosurgery.report.tables import Row
from yolosurgery.results import HistoryStep

HEADERS = ("history", "source's SHA-256", "version", "verdict")
_SHORT_HASH = 12  # characters


def _format_option(name: str, value: Any) -> str:
    flag = "--" + name.rstrip("_").replace("_", "-")
    if value is True:
        return flag
    if isinstance(value, dict):
        return " ".join(f"{flag} {old}={new}" for old, new in value.items())
    return f"{flag} {','.join(map(str, value)) if isinstance(value, list) else value}"


def rows(history: Sequence[HistoryStep], has_whole_hashes: bool) -> list[Row]:
    """Return a row for each step, the oldest first."""
    length = None if has_whole_hashes else _SHORT_HASH
    result = []
    for step in history:
        branch = "".join(f"merged model {number + 1}: " for number in step.branch)
        action = " ".join([step.command, *(_format_option(name, value) for name, value in step.options.items())])
        if step.command == UNKNOWN_STEP.command:
            action = "changed elsewhere, as by training"
        sources = ", ".join(digest[:length] if digest else "a live model" for digest in step.source_sha256)
        result.append([branch + action, sources, step.version or "", step.verdict or "not checked"])
    return result


def caption(history: Sequence[HistoryStep]) -> str:
    """Return a sentence on what a history, which is not empty, says of the file as it is now."""
    if history[-1].verdict is None:
        return "No verdict above holds for the model as it is now. `yolosurgery verify` measures it."
    return (
        "A verdict covers one step, and not the loss from dropped levels or a smaller size. This is only what the file "
        "says of itself. `yolosurgery verify` measures it."
    )
