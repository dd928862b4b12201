"""Render code from the Jinja templates.

The filters `c`, `sh`, `py` and `path` quote any text as a literal of their language, so that a class name or a path
can never become code.
"""

import os
import string
from functools import cache
from typing import Any

from yolosurgery.flags import quote_for_shell

_PLAIN_IN_C = (string.ascii_letters + string.digits + " _-.").encode()


def _quote_for_c(text: str) -> str:
    """Return a C string literal in UTF-8. Octal escapes end by themselves, unlike hex ones, and leave no trigraph."""
    characters = (chr(byte) if byte in _PLAIN_IN_C else f"\\{byte:03o}" for byte in text.encode(errors="replace"))
    return f'"{"".join(characters)}"'


def _quote_path_for_shell(path: object) -> str:
    """Return a path as one shell word that no program can take for an option."""
    text = str(path)
    return quote_for_shell(os.path.join(".", text) if text.startswith("-") else text)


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
    environment.filters.update(c=_quote_for_c, sh=_quote_path_for_shell, py=ascii, path=_quote_path_for_python)
    return environment


def render(template: str, **variables: Any) -> str:
    """Return the text of a file in `templates/`, with these variables filled in."""
    return _environment().get_template(template).render(variables)
