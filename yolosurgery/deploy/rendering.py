"""Render code from the Jinja templates.

The filters `c`, `sh`, `py` and `path` quote any text as a literal of their language, so that a class name or a path
can never become code.
"""

import os
import re
import shlex
import string
import sys
from functools import cache
from typing import Any

_PLAIN_IN_C = (string.ascii_letters + string.digits + " _-.").encode()
_PLAIN_IN_CMD = re.compile(r"[\w.:\\/-]+", re.ASCII)


def _quote_for_c(text: str) -> str:
    """Return a C string literal in UTF-8. Octal escapes end by themselves, unlike hex ones, and leave no trigraph."""
    characters = (chr(byte) if byte in _PLAIN_IN_C else f"\\{byte:03o}" for byte in text.encode(errors="replace"))
    return f'"{"".join(characters)}"'


def _quote_for_shell(path: object) -> str:
    """Return a path as one shell word that no program can take for an option."""
    text = str(path)
    if text.startswith("-"):
        text = os.path.join(".", text)
    if sys.platform != "win32":
        return shlex.quote(text)
    # cmd.exe has only double quotes. It expands %NAME% even inside them, so a percent sign is escaped outside.
    return text if _PLAIN_IN_CMD.fullmatch(text) else '"{}"'.format(text.replace("%", '"^%"'))


def _quote_path_for_python(path: object) -> str:
    return ascii(str(path))


@cache
def _environment() -> Any:
    from jinja2 import Environment, PackageLoader, StrictUndefined  # imported late: a plain export does not need it

    environment = Environment(
        loader=PackageLoader("yolosurgery.deploy"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(c=_quote_for_c, sh=_quote_for_shell, py=ascii, path=_quote_path_for_python)
    return environment


def render(template: str, **variables: Any) -> str:
    """Return the text of a file in `templates/`, with these variables filled in."""
    return _environment().get_template(template).render(variables)
