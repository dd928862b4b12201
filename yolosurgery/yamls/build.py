"""A whole model from a yaml, with its weights left empty."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from yolosurgery.errors import InputError
from yolosurgery.model.copies import ShapesOnly, eval_copy
from yolosurgery.model.head import Head
from yolosurgery.model.network import IMAGE, UNKNOWN_HOME, Network, absolute, output_width, saved_layers
from yolosurgery.nn import family
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block, class_path, is_count, running, sequence
from yolosurgery.nn.rows import NEWEST_FIRST, ULTRALYTICS_PARSER, V1, Dialect
from yolosurgery.nn.standin import stand_in_class
from yolosurgery.nn.stock import Width
from yolosurgery.yamls import text
from yolosurgery.yamls.parser import BadRow, Parser, Row, module_name, rows_of

# What a layer is built for when a block that is not stock hides its input. `Network.widths` never passes it on.
_MADE_UP_WIDTH = 16


def read(path: Path) -> Network:
    return build(read_config(path))


def read_config(path: Path) -> dict[Any, Any]:
    config = text.read(path)
    # ultralytics takes the scale from the file's name.
    scale = re.search(r"yolov?\d+([nslmx])", path.stem)
    if scale and isinstance(config.get("scales"), dict) and scale[1] in config["scales"]:
        config["scale"] = scale[1]
    return config


def dialects_for(config: dict[Any, Any]) -> tuple[Dialect, ...]:
    """The parsers that this yaml could be meant for, newest first."""
    rows = rows_of(config)
    if "anchors" not in config and rows and module_name(rows[-1]) in ("Detect", "Segment") and len(rows[-1][3]) != 2:
        return (ULTRALYTICS_PARSER,)
    if rows and module_name(rows[-1]) == "Detect" and (rows[-1][0] == [] or _feeds_head_itself(rows)):
        return (V1,)
    return NEWEST_FIRST


def _feeds_head_itself(rows: list[Row]) -> bool:
    return len(rows) > 1 and module_name(rows[-2]) == "nn.Conv2d"


def build(config: dict[Any, Any]) -> Network:
    text.refuse_code(config)
    if config.get("activation") and Activation.parse(config["activation"]) is None:
        raise InputError(f"its activation {str(config['activation'])[:40]!r} is not one that we know. Use nn.SiLU().")
    errors = []
    for dialect in dialects_for(config):
        try:
            return _build_in(config, dialect)
        except BadRow as error:
            errors.append(error)
    raise InputError(f"{errors[0]}. Correct that row.")


def _build_in(config: dict[Any, Any], dialect: Dialect) -> Network:
    parser, rows = Parser(config, dialect), rows_of(config)
    channels = config.get("ch", config.get("channels", 3))
    if not rows or not is_count(channels, 1, 4096):
        raise InputError("the yaml needs at least one row, and `ch`, if given, must be the number of input channels.")
    if not dialect.is_ultralytics and (absent := sorted({"depth_multiple", "width_multiple"} - config.keys())):
        raise InputError(f"the yaml has no `{absent[0]}`, which YOLOv5 needs. Add it.")
    produced: dict[int, Width] = {IMAGE: channels}
    layers: list[Block] = []
    for index, row in enumerate(rows):
        origin = list(row[0]) if isinstance(row[0], tuple) else row[0]
        if origin == []:  # v1.0's head finds its own convolutions
            origin = [i for i in reversed(range(index)) if module_name(rows[i]) == "nn.Conv2d"]
        inputs = absolute(origin, index)
        if not inputs or not all(0 <= source < index or origin == -1 for source in inputs):
            raise InputError(f"row {index} reads from {origin}, which is not an earlier layer. Correct its `from`.")
        widths = [produced[source] for source in inputs]
        try:
            layer = _layer(parser, row, widths)
        except BadRow as error:
            raise BadRow(f"row {index}: {error}") from error
        produced[index], _ = output_width(layer, widths, not isinstance(origin, int))
        layers.append(label(layer, index, origin))

    network = around(layers, config, dialect)
    if network.head.is_detector and not network.unknown_parts():
        _measure_strides(network)
    return network


def around(layers: Sequence[Block], config: dict[Any, Any], dialect: Dialect) -> Network:
    """The model of these layers, which have their numbers and their `from`."""
    if dialect.is_ultralytics:
        root = stand_in_class("ultralytics.nn.tasks", "DetectionModel")
    else:
        root = stand_in_class("models.yolo", "SegmentationModel" if Head(layers[-1]).masks else "Model")
    model = family.instance(root, yaml=config, model=sequence(*layers), save=saved_layers(layers), inplace=True)
    network = Network(model.eval())
    if network.head.is_detector:
        model.nc = network.head.classes
        model.names = config.get("names") or [str(index) for index in range(model.nc)]
    return network


def label(layer: Block, index: int, origin: Any) -> Block:
    """As YOLOv5's parser marks each layer."""
    layer.i, layer.f, layer.type = index, origin, ".".join(class_path(layer))
    layer.np = sum(parameter.numel() for parameter in layer.parameters())
    return layer


def _layer(parser: Parser, row: Row, widths: list[Width]) -> Block:
    if parser.kind(row) is None:
        return family.instance(stand_in_class(UNKNOWN_HOME, module_name(row)))
    # The row's groups are among these numbers, and must divide its input.
    small = [argument for argument in row[3][1:] if is_count(argument, 1, 4096)]
    try:
        return parser.layer(row, [width or _MADE_UP_WIDTH for width in widths])
    except BadRow:
        if None not in widths:
            raise
        return parser.layer(row, [width or math.lcm(_MADE_UP_WIDTH, *small) for width in widths])


def _measure_strides(network: Network) -> None:
    size, problem, advice = 1024, "its layers do not fit together", "Check the `from` column."
    if misfits := network.misfits():
        raise InputError(f"{problem}: {misfits[0]}. {advice}")
    with running(problem, advice, InputError), ShapesOnly():
        maps = eval_copy(network.root)(torch.empty(0, network.channels, size, size))[-1]  # an empty batch costs nothing
    network.root.stride = torch.tensor([size / level.shape[2] for level in maps])
    network.head.set_strides(network.root.stride)
