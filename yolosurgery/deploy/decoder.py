"""--decoder: generate Python and C that turn one graph's outputs into detections.

Both templates are filled from the same tables, which say where each level's boxes, scores and masks are.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import Tensor

from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.rendering import render
from yolosurgery.deploy.side_files import CHECKSUM_PREFIX, decoder_paths
from yolosurgery.model.head import ColumnGroup, Head
from yolosurgery.model.network import Network
from yolosurgery.options import PixelFormat
from yolosurgery.targets.toolchains import DeviceInput, Preset

_NO_ANCHORS = [[0.0, 0.0]]  # one placeholder, since the decoders loop over a level's anchors


class _OutputColumns(NamedTuple):
    """What one output holds for each anchor."""

    counts: Mapping[ColumnGroup, int]
    holds_logits: bool


class _PartLocation(NamedTuple):
    """Where one part of a level's candidates is. The templates write the fields in this order."""

    output: int
    first: int  # its first column, among one anchor's
    columns: int  # how many each anchor has in that output, of all parts
    is_logit: bool  # so the decoder applies a sigmoid


_ABSENT = _PartLocation(output=0, first=0, columns=0, is_logit=False)


class _LevelTable(NamedTuple):
    """What a decoder knows of one detection level."""

    stride: float
    width: int  # of its grid
    cells: int
    anchors: list[list[float]]
    box: _PartLocation
    score: _PartLocation
    mask: _PartLocation  # or a fork's extra columns


class _OutputTables(NamedTuple):
    """A graph's levels, and the shapes of the outputs that hold them, with channels first and no batch."""

    levels: list[_LevelTable]
    shapes: list[tuple[int, ...]]


def _describe_level(
    outputs: Sequence[_OutputColumns],
    first_output: int,
    *,
    stride: float,
    width: int,
    cells: int,
    anchors: list[list[float]],
) -> _LevelTable:
    """Return the table of a level whose `outputs` are numbered from `first_output`."""
    locations: dict[ColumnGroup, _PartLocation] = {}
    for number, output in enumerate(outputs, first_output):
        columns = sum(output.counts.values())
        first = 0
        for part, count in output.counts.items():
            is_logit = output.holds_logits and part in ("box", "score")
            locations[part] = _PartLocation(number, first, columns, is_logit)
            first += count
    mask = locations.get("mask") or locations.get("extra", _ABSENT)
    return _LevelTable(stride, width, cells, anchors, box=locations["box"], score=locations["score"], mask=mask)


def _describe_raw_outputs(head: Head, config: ExportConfig) -> _OutputTables:
    """Return the tables of a graph that ends before the decoding."""
    outputs = []
    for output_map in config.output_maps(head):
        counts = {part: head.columns[part] for part in output_map.parts}
        outputs.append(_OutputColumns(counts, holds_logits=not output_map.has_sigmoid))
    levels: list[_LevelTable] = []
    shapes: list[tuple[int, ...]] = []
    for index, stride in enumerate(head.strides):
        height, width = (int(side // stride) for side in config.size)
        anchors = _NO_ANCHORS if head.anchors is None else head.anchors[index].tolist()
        level = _describe_level(outputs, len(shapes), stride=stride, width=width, cells=height * width, anchors=anchors)
        levels.append(level)
        shapes += [(len(anchors) * sum(output.counts.values()), height, width) for output in outputs]
    return _OutputTables(levels, shapes)


def _describe_decoded_output(head: Head, config: ExportConfig) -> _OutputTables:
    """Return the tables of a graph that decodes its boxes, as a single level with one cell for each candidate."""
    raw_levels = _describe_raw_outputs(head, config).levels
    candidates = sum(level.cells * len(level.anchors) for level in raw_levels)
    score_columns = int(_has_objectness(head, config)) + (head.classes or 0)
    counts: dict[ColumnGroup, int] = {**head.columns, "box": 4, "score": score_columns}
    outputs = [_OutputColumns(counts, holds_logits=False)]
    level = _describe_level(outputs, 0, stride=1.0, width=candidates, cells=candidates, anchors=_NO_ANCHORS)
    return _OutputTables([level], [(sum(counts.values()), candidates)])


def _has_objectness(head: Head, config: ExportConfig) -> bool:
    """Return whether the scores start with an objectness. ultralytics' decoded layout has it multiplied in."""
    return head.is_anchored if config.raw else config.layout == "yolov5"


def _box_encoding(head: Head, config: ExportConfig) -> Literal["pixels", "anchors", "distances"]:
    """Return what the box columns hold, which selects the decoders' formula."""
    if not config.raw:
        return "pixels"
    return "anchors" if head.is_anchored else "distances"


def class_names(network: Network) -> list[str]:
    """Return exactly one name for each class. A class without one gets its number."""
    classes = network.head.classes
    numbers = map(str, range(len(network.names), classes or 0))
    return [*network.names, *numbers][:classes]


def _channel_means(sample: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> dict[int, list[float]]:
    """Return the channel means of each map that is as large as another output, so that a decoder can detect a swap."""
    outputs_by_size = Counter(map(math.prod, shapes))
    means = {}
    for index, shape in enumerate(shapes):
        if outputs_by_size[math.prod(shape)] > 1 and len(shape) == 3:
            by_channel = sample[index][0].flatten(1).mean(1)
            means[index] = [round(mean, 3) for mean in by_channel.tolist()]
    return means


def _output_variables(network: Network, config: ExportConfig, sample: Sequence[Tensor]) -> dict[str, Any]:
    """Return the template variables that describe the graph's outputs."""
    head = network.head
    levels, shapes = _describe_raw_outputs(head, config) if config.raw else _describe_decoded_output(head, config)
    if head.masks:  # a dynamic graph does not declare the prototypes' size, so it is taken from the sample
        shapes.append(tuple(sample[-1].shape[1:]))
    has_objectness = _has_objectness(head, config)
    first_class = int(has_objectness)
    # The extra columns may lie between the objectness and the classes.
    if head.extra_columns and config.has_classes_last(head):
        first_class += head.extra_columns
        levels = [level._replace(mask=level.mask._replace(first=level.score.first + 1)) for level in levels]
    return {
        "levels": levels,
        "shapes": shapes,
        "box_encoding": _box_encoding(head, config),
        "gives_rows": not config.raw and config.layout == "yolov5",
        "has_objectness": has_objectness,
        "first_class": first_class,
        "classes": head.classes,
        "names": class_names(network),
        "extras": head.extra_columns,
        "masks": head.masks,
        "bins": [0.0] if head.bins is None else head.bins.tolist(),
        "channel_means": _channel_means(sample, shapes),
    }


def _describe_pixels(pixels: PixelFormat, takes_fp16: bool) -> str:
    """Return a phrase such as "float32 RGB in 0..1, channels first"."""
    if "uint8" in pixels:
        dtype = "uint8"
    elif takes_fp16:
        dtype = "float16"
    else:
        dtype = "float32"
    if "gray" in pixels:
        colours = "gray"
    elif "bgr" in pixels:
        colours = "BGR"
    else:
        colours = "RGB"
    value_range = "0..255" if "0-255" in pixels else "0..1"
    channel_order = "last" if "nhwc" in pixels else "first"
    return f"{dtype} {colours} in {value_range}, channels {channel_order}"


def _device_variables(config: ExportConfig, preset: Preset | None) -> dict[str, Any]:
    """Return the template variables for the deployed model's input and memory layout, which a converter may change."""
    device_input = preset.device_input if preset else DeviceInput()
    pixels = config.pixels.with_words(*device_input.words)
    return {
        "input_words": pixels.words,
        "input_description": f"{_describe_pixels(pixels, config.takes_fp16)}.{device_input.remark}",
        "channels_last": bool(preset and preset.gives_channels_last and (config.raw or config.is_for_ultralytics)),
        "alignment": preset.channel_alignment if preset else 1,
    }


def _c_prefix(graph: Path) -> str:
    """Return a C identifier, made from the graph's name, that starts every name in the header."""
    prefix = re.sub(r"\W", "_", graph.stem, flags=re.ASCII)
    return prefix if prefix[:1].isalpha() else f"model_{prefix}"


def render_decoders(
    network: Network, config: ExportConfig, preset: Preset | None, graph: Path, sample: Sequence[Tensor]
) -> dict[Path, str]:
    """Return the source code of each decoder, by its path. `sample` holds the graph's outputs for one photo."""
    prefix = _c_prefix(graph)
    variables = {
        **_output_variables(network, config, sample),
        **_device_variables(config, preset),
        "config": config,
        "suffix": graph.suffix.lower(),
        "prefix": prefix,
        "PREFIX": prefix.upper(),
        "checksum": CHECKSUM_PREFIX,
    }
    return {path: render(f"decode{path.suffix}.jinja", **variables) for path in decoder_paths(graph)}
