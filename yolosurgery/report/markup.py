"""HTML and SVG that are safe by construction: a plain string is always text, and only `tag` makes markup."""

import base64
import html
import io
from collections.abc import Iterable, Sequence
from typing import Any

from PIL import Image

from yolosurgery.report.wording import printable


class Markup(str):
    """Already escaped."""


def _render(content: Any) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, Iterable) and not isinstance(content, str):
        return "".join(map(_render, content))
    return "" if content is None else html.escape(printable(content))


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """In attribute names, `class_` is `class` and `text_anchor` is `text-anchor`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_render(round(value, 1) if isinstance(value, float) else value)}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{written}>" + ("" if name in ("img", "meta") else f"{_render(children)}</{name}>"))


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> Markup:
    """A header that starts with '>' marks a column of numbers."""
    classes = ["number" if header[:1] == ">" else "" for header in headers]

    def line(cell: str, values: Sequence[Any]) -> Markup:
        return tag("tr", [tag(cell, value, class_=kind) for value, kind in zip(values, classes, strict=False)])

    head = line("th", [header.lstrip(">") for header in headers]) if any(headers) else None
    return tag("div", tag("table", head, [line("td", row) for row in rows]), class_="scroll")


def data_url(image: Image.Image, kind: str = "jpeg") -> Markup:
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=82)
    return Markup(f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}")
