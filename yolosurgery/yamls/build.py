"""Building a whole model from a yaml, with its weights left uninitialised."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from yolosurgery.errors import InputError
from yolosurgery.model.copies import ShapeOnlyMode, eval_copy
from yolosurgery.model.head import Head
from yolosurgery.model.network import (
    IMAGE,
    MAX_IMAGE_CHANNELS,
    UNKNOWN_MODULE,
    Network,
    absolute_sources,
    infer_output_width,
    saved_layers,
)
from yolosurgery.nn import family
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block, catch_model_errors, class_path, is_count, make_sequential
from yolosurgery.nn.row_types import Dialect
from yolosurgery.nn.rows import ULTRALYTICS_DIALECT, V1, YOLOV5_DIALECTS
from yolosurgery.nn.standin import stand_in_class
from yolosurgery.nn.stock import Width
from yolosurgery.yamls import text
from yolosurgery.yamls.parser import BadRow, Parser, Row, module_name, rows_of

# What a layer is built for when a block that is not stock hides its input. `Network.widths` never passes it on.
_PLACEHOLDER_WIDTH = 16
_MAX_GROUPS = 4096
_STRIDE_PROBE_SIZE = 1024  # the side of the image on which strides are measured


def read(path: Path) -> Network:
    """Read a model yaml, and build its model."""
    return build(read_config(path))


def read_config(path: Path) -> dict[Any, Any]:
    """Read a model yaml. As in ultralytics, a file name such as yolov5s.yaml chooses among its `scales`."""
    config = text.read(path)
    match = re.search(r"yolov?\d+([nslmx])", path.stem)
    if match and isinstance(config.get("scales"), dict) and match[1] in config["scales"]:
        config["scale"] = match[1]
    return config


def dialects_for(config: dict[Any, Any]) -> tuple[Dialect, ...]:
    """Return the dialects that a yaml could be written in, newest first. Its head's row shows which."""
    rows = rows_of(config)
    if not rows:
        return YOLOV5_DIALECTS
    head_source, _, _, head_arguments = rows[-1]
    head_name = module_name(rows[-1])
    is_anchor_free = "anchors" not in config and len(head_arguments) != 2
    if head_name in ("Detect", "Segment") and is_anchor_free:
        return (ULTRALYTICS_DIALECT,)
    # In v1.0, the head's convolutions are rows of their own, and its `from` may be empty.
    follows_bare_conv = len(rows) > 1 and module_name(rows[-2]) == "nn.Conv2d"
    if head_name == "Detect" and (head_source == [] or follows_bare_conv):
        return (V1,)
    return YOLOV5_DIALECTS


def build(config: dict[Any, Any]) -> Network:
    """Build a yaml's model of stand-ins, in the newest dialect that can. Raises InputError if none can.

    A row that is not stock becomes an empty layer.
    """
    text.refuse_code(config)
    if config.get("activation") and Activation.parse(config["activation"]) is None:
        raise InputError(f"its activation {str(config['activation'])[:40]!r} is not one that we know. Use nn.SiLU().")
    errors = []
    for dialect in dialects_for(config):
        try:
            return _build_in_dialect(config, dialect)
        except BadRow as error:
            errors.append(error)
    raise InputError(f"{errors[0]}. Correct that row.")


def _build_in_dialect(config: dict[Any, Any], dialect: Dialect) -> Network:
    parser = Parser(config, dialect)
    rows = rows_of(config)
    channels = config.get("ch", config.get("channels", 3))
    if not rows or not is_count(channels, 1, MAX_IMAGE_CHANNELS):
        raise InputError("the yaml needs at least one row, and `ch`, if given, must be the number of input channels.")
    if not dialect.is_ultralytics:
        for key in ("depth_multiple", "width_multiple"):
            if key not in config:
                raise InputError(f"the yaml has no `{key}`, which YOLOv5 needs. Add it.")

    network = build_root(_build_layers(parser, rows, channels), config, dialect)
    if network.head.is_detector and not network.describe_non_stock():
        _measure_strides(network)
    return network


def _build_layers(parser: Parser, rows: list[Row], channels: int) -> list[Block]:
    output_widths: dict[int, Width] = {IMAGE: channels}
    layers = []
    for index, row in enumerate(rows):
        source = _read_source(rows, index)
        widths = [output_widths[earlier] for earlier in absolute_sources(source, index)]
        try:
            layer = _build_layer(parser, row, widths)
        except BadRow as error:
            raise BadRow(f"row {index}: {error}") from error
        output_widths[index] = infer_output_width(layer, widths, is_list=not isinstance(source, int)).width
        layers.append(mark_layer(layer, index, source))
    return layers


def _read_source(rows: list[Row], index: int) -> int | list[int]:
    """Return a row's `from` as its layer's `f`. Raises InputError unless it names earlier layers."""
    source = rows[index][0]
    if isinstance(source, tuple):
        source = list(source)
    if source == []:  # v1.0's head finds its own convolutions
        source = [earlier for earlier in reversed(range(index)) if module_name(rows[earlier]) == "nn.Conv2d"]
    indices = absolute_sources(source, index)
    names_earlier_layers = bool(indices) and all(0 <= earlier < index for earlier in indices)
    if source != -1 and not names_earlier_layers:  # in the first row, -1 is the image
        raise InputError(f"row {index} reads from {source}, which is not an earlier layer. Correct its `from`.")
    return source


def _build_layer(parser: Parser, row: Row, widths: list[Width]) -> Block:
    """Build a row's layer, with a placeholder for each unknown input width."""
    if parser.kind_of_row(row) is None:
        return family.new_module(stand_in_class(UNKNOWN_MODULE, module_name(row)))
    try:
        return parser.build_layer(row, [width or _PLACEHOLDER_WIDTH for width in widths])
    except BadRow:
        if None not in widths:
            raise
        # The row's groups are among these numbers, and must divide its input.
        possible_groups = [argument for argument in row[3][1:] if is_count(argument, 1, _MAX_GROUPS)]
        divisible_width = math.lcm(_PLACEHOLDER_WIDTH, *possible_groups)
        return parser.build_layer(row, [width or divisible_width for width in widths])


def mark_layer(layer: Block, index: int, origin: Any) -> Block:
    """Set the attributes that YOLOv5's parser gives each layer, with `origin` as its `from`, and return the layer."""
    layer.i = index
    layer.f = origin
    layer.type = ".".join(class_path(layer))
    layer.np = sum(parameter.numel() for parameter in layer.parameters())
    return layer


def build_root(layers: Sequence[Block], config: dict[Any, Any], dialect: Dialect) -> Network:
    """Put layers, which already have their index and their `from`, in a new root that embeds this yaml."""
    if dialect.is_ultralytics:
        root_class = stand_in_class("ultralytics.nn.tasks", "DetectionModel")
    else:
        root_class = stand_in_class("models.yolo", "SegmentationModel" if Head(layers[-1]).masks else "Model")
    root = family.new_module(
        root_class, yaml=config, model=make_sequential(*layers), save=saved_layers(layers), inplace=True
    )
    network = Network(root.eval())
    if network.head.is_detector:
        root.nc = network.head.classes
        root.names = config.get("names") or [str(index) for index in range(root.nc)]
    return network


def _measure_strides(network: Network) -> None:
    """Set a detector's strides from the sizes of its raw maps. Raises InputError if it cannot run."""
    problem = "its layers do not fit together"
    advice = "Check the `from` column."
    mismatches = network.width_mismatches()
    if mismatches:
        raise InputError(f"{problem}: {mismatches[0]}. {advice}")
    with catch_model_errors(problem, advice, InputError), ShapeOnlyMode():
        empty_batch = torch.empty(0, network.channels, _STRIDE_PROBE_SIZE, _STRIDE_PROBE_SIZE)  # costs nothing to run
        maps = eval_copy(network.root)(empty_batch)[-1]
    network.root.stride = torch.tensor([_STRIDE_PROBE_SIZE / level.shape[2] for level in maps])
    network.head.set_strides(network.root.stride)
