"""The command line that a call stands for, for its HTML page or to be run again."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from yolosurgery.flags import quote_for_shell
from yolosurgery.options import ChannelPrices, Options, PixelFormat
from yolosurgery.options.declaration import Option

_MAX_REPEATS = 8


def command_line(
    command: str, arguments: Sequence[object], options: Options, show_word: Callable[[str], str] = str
) -> str:
    """Return the command with its arguments, and a flag for each option that the caller gave.

    `show_word` may shorten each word before it is quoted.
    """
    words = ["yolosurgery", command, *map(_as_word, arguments)]
    for name, value in options.given.items():
        words += _flag_words(options.declared()[name], value)
    return " ".join(quote_for_shell(show_word(word)) for word in words)


def _as_word(value: Any) -> str:
    if isinstance(value, str | os.PathLike | int | float | PixelFormat | ChannelPrices):
        return str(value)
    if isinstance(value, frozenset):
        value = sorted(value)
    if isinstance(value, Sequence | set):
        return ",".join(map(_as_word, value))
    return f"<{getattr(value, '__name__', type(value).__name__)} in Python>"


def _flag_words(option: Option, value: Any) -> Iterator[str]:
    if option.is_switch:
        yield option.flag_name
        return
    values = [value]
    if option.name == "imgsz" and value[0] == value[1]:
        values = [value[0]]
    if option.declaration.repeated == "list" and isinstance(value, Mapping):
        values = [f"{key}={item}" for key, item in value.items()]
    elif option.declaration.repeated == "list" and isinstance(value, list | tuple):
        values = list(value)
    for each in values[:_MAX_REPEATS]:
        yield from (option.flag_name, _as_word(each))
    if len(values) > _MAX_REPEATS:
        yield "…"
