"""--decoder: Python and C that turn this graph's outputs into detections. Both are driven by the same tables."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.rendering import render
from yolosurgery.deploy.side_files import CHECKSUM, decoder_paths
from yolosurgery.model.head import Head, Part
from yolosurgery.model.network import Network
from yolosurgery.options import PixelFormat
from yolosurgery.targets.toolchains import DeviceInput, Preset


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


def _places(groups: list[tuple[dict[Part, int], bool]], first_output: int) -> list[_Place]:
    """Each group is one output's columns, and whether they are logits."""
    found: dict[Part, _Place] = {}
    for output, (columns, is_logit) in enumerate(groups, first_output):
        first = 0
        for part, count in columns.items():
            found[part] = _Place(output, first, sum(columns.values()), is_logit and part in ("box", "score"))
            first += count
    return [found["box"], found["score"], found.get("mask") or found.get("extra", _Place(0, 0, 0, False))]


def _raw_levels(head: Head, form: ExportConfig) -> tuple[list[_Level], list[tuple[int, ...]]]:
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


def _tables(network: Network, form: ExportConfig) -> dict[str, Any]:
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


def _input(form: ExportConfig, preset: Preset | None) -> tuple[PixelFormat, str]:
    """Return what the deployed model takes, as words of --input and in a phrase. A converter may change it."""
    device = preset.device_input if preset else DeviceInput()
    pixels = PixelFormat.parse([*form.pixels.words, *device.words] or None)
    kind = "uint8" if "uint8" in pixels else "float16" if form.half and "0-255" not in pixels else "float32"
    colours = "gray" if "gray" in pixels else "BGR" if "bgr" in pixels else "RGB"
    values = "0..255" if "0-255" in pixels else "0..1"
    layout = "last" if "nhwc" in pixels else "first"
    return pixels, f"{kind} {colours} in {values}, channels {layout}.{device.remark}"


def _channel_means(sample: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> dict[int, list[float]]:
    """Return the usual values of each output that has as many as another, so that a decoder can tell them apart."""
    counts = Counter(map(math.prod, shapes))
    return {
        index: [round(mean, 3) for mean in sample[index][0].flatten(1).mean(1).tolist()]
        for index, shape in enumerate(shapes)
        if counts[math.prod(shape)] > 1 and len(shape) == 3
    }


def decoder_sources(
    network: Network, form: ExportConfig, preset: Preset | None, graph: Path, sample: Sequence[Tensor]
) -> dict[Path, str]:
    """Return the text of each decoder. `sample` is what the graph gives for a photo."""
    tables = _tables(network, form)
    if network.head.masks:  # a dynamic graph does not declare the prototypes' size
        tables["shapes"].append(tuple(sample[-1].shape[1:]))
    prefix = re.sub(r"\W", "_", graph.stem, flags=re.ASCII)
    prefix = prefix if prefix[:1].isalpha() else f"model_{prefix}"
    pixels, input_phrase = _input(form, preset)
    values = {
        **tables,
        "form": form,
        "p": prefix,
        "P": prefix.upper(),
        "checksum": CHECKSUM,
        "input_words": pixels.words,
        "input_phrase": input_phrase,
        "channels_last": bool(preset and preset.gives_channels_last),
        "alignment": preset.channel_alignment if preset else 1,
        "means": _channel_means(sample, tables["shapes"]),
    }
    return {path: render(f"decode{path.suffix}.jinja", **values) for path in decoder_paths(graph)}
