"""How a message names an option: as a flag on the command line, and as a keyword argument in Python."""

import json
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from keyword import iskeyword

_USES_KEYWORDS: ContextVar[bool] = ContextVar("uses_keywords", default=False)
_PLAIN_IN_CMD = re.compile(r"[\w.:\\/-]+", re.ASCII)


def flag(name: str, value: object = None, keyword: str | None = None) -> str:
    """Return an option as the caller would write it. Use this for every option that an error message names.

    | Call                       | Command line   | Python        |
    |----------------------------|----------------|---------------|
    | `flag("--imgsz")`          | `--imgsz`      | `imgsz=`      |
    | `flag("--stem", "conv")`   | `--stem conv`  | `stem="conv"` |
    | `flag("--strip", True)`    | `--strip`      | `strip=True`  |

    `keyword` is the Python name, if it does not follow from the flag.
    """
    if uses_keywords():
        return f"{keyword or _keyword(name)}={_python_literal(value)}"
    if value is None or value is True:
        return name
    if isinstance(value, tuple):
        return f"{name} {','.join(map(str, value))}"
    return f"{name} {value}"


def _keyword(name: str) -> str:
    identifier = name.removeprefix("--").replace("-", "_")
    return f"{identifier}_" if iskeyword(identifier) else identifier


def _python_literal(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, int | float | tuple):
        return repr(value)
    return json.dumps(str(value), ensure_ascii=False)


def quote_for_shell(text: str) -> str:
    """Return a text as one word for this system's shell."""
    if sys.platform != "win32":
        return shlex.quote(text)
    # cmd.exe has only double quotes. It expands %NAME% even inside them, so a percent sign is escaped outside.
    return text if _PLAIN_IN_CMD.fullmatch(text) else '"{}"'.format(text.replace('"', '""').replace("%", '"^%"'))


def uses_keywords() -> bool:
    """Return whether the running command was called from Python."""
    return _USES_KEYWORDS.get()


@contextmanager
def spelled_as_keywords(enabled: bool = True) -> Iterator[None]:
    """Make `flag` give keyword arguments inside this block, or flags if `enabled` is False."""
    token = _USES_KEYWORDS.set(enabled)
    try:
        yield
    finally:
        _USES_KEYWORDS.reset(token)


@dataclass(frozen=True)
class Label:
    """What asked for a rewrite: an option with its value, or a function of the user's."""

    name: str  # a flag such as "--stem", or the function's name
    value: object = None
    is_option: bool = True

    def __str__(self) -> str:
        """Return it as on the command line, which is how every report shows it."""
        with spelled_as_keywords(False):
            return self.for_error

    @property
    def for_error(self) -> str:
        """The label as the caller would write it."""
        return flag(self.name, self.value) if self.is_option else self.name
