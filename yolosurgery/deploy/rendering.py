"""Code from templates. Each filter turns any text into a literal of its language, so that it stays text."""

import os
import shlex
from functools import cache
from typing import Any


def in_c(text: str) -> str:
    """Octal escapes end by themselves, and leave no trigraph."""
    plain = (
        chr(b) if chr(b).isalnum() and b < 128 or b in b" _-." else f"\\{b:03o}" for b in text.encode(errors="replace")
    )
    return f'"{"".join(plain)}"'


def in_shell(path: object) -> str:
    return shlex.quote(os.path.join(".", str(path)) if str(path).startswith("-") else str(path))


@cache
def _templates() -> Any:
    from jinja2 import Environment, PackageLoader, StrictUndefined  # a plain export does without

    blocks: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    templates = Environment(loader=PackageLoader("yolosurgery.deploy"), undefined=StrictUndefined, **blocks)
    templates.filters.update(c=in_c, sh=in_shell, py=ascii, path=lambda path: ascii(str(path)))
    return templates


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)
