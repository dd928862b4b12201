"""The command that a call stands for, to show on its page."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_REPEATED = ("images", "recover")


def _word(value: Any) -> str:
    if isinstance(value, str | os.PathLike | int | float):
        return str(value)
    if isinstance(value, Sequence | set):
        return ",".join(map(_word, value))
    return f"<{getattr(value, '__name__', type(value).__name__)} in Python>"


def _words(name: str, value: Any) -> Iterator[str]:
    flag = f"--{name.replace('_', '-')}"
    if name == "rename_class":
        values = [f"{old}={new}" for old, new in value.items()]
    else:
        values = list(value) if name in _REPEATED and isinstance(value, list | tuple) else [value]
    for each in values[:8]:
        yield from [flag] if each is True else [flag, _word(each)]
    yield from ["…"] * (len(values) > 8)


def command_line(command: str, arguments: Sequence[object], options: Mapping[str, Any]) -> str:
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    flags = (word for name, value in given.items() for word in _words(name, value))
    return shlex.join(["yolosurgery", command, *map(_word, arguments), *flags])
