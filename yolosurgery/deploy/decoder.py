"""--decoder: Python and C that turn this graph's outputs into detections. Both are driven by the same tables."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from yolosurgery.deploy.form import GraphForm
from yolosurgery.deploy.rendering import render
from yolosurgery.model.head import Head, Part
from yolosurgery.model.network import Network

_LANGUAGES = ("py", "h")


class _Place(NamedTuple):
    """Where one part of a level's candidates is."""

    output: int
    first: int  # among an anchor's columns
    columns: int  # that each anchor has in that output
    is_logit: bool


class _Level(NamedTuple):
    stride: float
    width: int
    cells: int
    anchors: list[list[float]]
    box: _Place
    score: _Place
    mask: _Place  # or a fork's extra columns


def decoder_paths(graph: Path) -> list[Path]:
    return [graph.with_name(f"{graph.stem}_decode.{ending}") for ending in _LANGUAGES]


def is_our_decoder(path: Path) -> bool:
    with suppress(OSError), open(path, "rb") as stream:
        return b"Written by yolosurgery" in stream.readline(200)
    return False


def _places(groups: list[tuple[dict[Part, int], bool]], first_output: int) -> list[_Place]:
    """Each group is one output's columns, and whether they are logits."""
    found: dict[Part, _Place] = {}
    for output, (columns, is_logit) in enumerate(groups, first_output):
        first = 0
        for part, count in columns.items():
            found[part] = _Place(output, first, sum(columns.values()), is_logit and part in ("box", "score"))
            first += count
    return [found["box"], found["score"], found.get("mask") or found.get("extra", _Place(0, 0, 0, False))]


def _raw_levels(head: Head, form: GraphForm) -> tuple[list[_Level], list[tuple[int, ...]]]:
    """Also gives each output's shape."""
    groups = [({part: head.columns[part] for part in kind.parts}, not kind.has_sigmoid) for kind in form.maps(head)]
    levels: list[_Level] = []
    shapes: list[tuple[int, ...]] = []
    for index, stride in enumerate(head.strides):
        height, width = (int(side // stride) for side in form.size)
        anchors = [[0.0, 0.0]] if head.anchors is None else head.anchors[index].tolist()
        levels.append(_Level(stride, width, height * width, anchors, *_places(groups, len(shapes))))
        shapes += [(len(anchors) * sum(columns.values()), height, width) for columns, _ in groups]
    return levels, shapes


def _tables(network: Network, form: GraphForm) -> dict[str, Any]:
    head = network.head
    levels, shapes = _raw_levels(head, form)
    has_objectness = head.is_anchored and (form.raw or not head.is_for_ultralytics)
    if not form.raw:  # one level, of boxes that need no more decoding
        count = sum(level.cells * len(level.anchors) for level in levels)
        columns: dict[Part, int] = {**head.columns, "box": 4, "score": has_objectness + (head.classes or 0)}
        levels = [_Level(1.0, count, count, [[0.0, 0.0]], *_places([(columns, False)], 0))]
        shapes = [(sum(columns.values()), count)]
    skipped = head.extras * form.has_classes_last(head)
    if skipped:  # they follow the objectness
        levels = [level._replace(mask=level.mask._replace(first=level.score.first + 1)) for level in levels]
    return {
        "levels": levels,
        "first_class": has_objectness + skipped,
        "extras": head.extras,
        "shapes": shapes,
        "boxes": "pixels" if not form.raw else "anchors" if head.is_anchored else "distances",
        "rows": not form.raw and not head.is_for_ultralytics,
        "objectness": int(has_objectness),
        "classes": head.classes,
        "names": [*network.names, *map(str, range(len(network.names), head.classes or 0))][: head.classes],
        "masks": head.masks,
        "bins": [0.0] if head.bins is None else head.bins.tolist(),
    }


def decoder_sources(
    network: Network, form: GraphForm, graph: Path, prototypes: tuple[int, ...], channels_last: bool
) -> dict[Path, str]:
    """`prototypes` is their shape, if the model segments. `channels_last` is how the toolchain will hand maps over."""
    tables = _tables(network, form)
    tables["shapes"] += [prototypes] if prototypes else []
    prefix = re.sub(r"\W", "_", graph.stem, flags=re.ASCII)
    prefix = prefix if prefix[:1].isalpha() else f"model_{prefix}"
    values = {**tables, "form": form, "p": prefix, "P": prefix.upper(), "channels_last": channels_last}
    return {path: render(f"decode{path.suffix}.jinja", **values) for path in decoder_paths(graph)}
