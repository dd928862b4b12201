"""Translating a model's yaml between YOLOv5 and the ultralytics package.

`yolo train` rebuilds a model from its yaml, and copies the tensors whose names and shapes fit. So the yaml of a file
for ultralytics describes the same backbone and neck, under ultralytics' anchor-free head.
"""

from typing import Any, NamedTuple

from yolosurgery.errors import InputError
from yolosurgery.model.network import Network
from yolosurgery.nn.activations import SILU
from yolosurgery.nn.block import Block, catch_model_errors, layer_blocks
from yolosurgery.nn.class_probes import stock_class_name
from yolosurgery.nn.row_types import Dialect
from yolosurgery.nn.rows import ULTRALYTICS_DIALECT, V7
from yolosurgery.nn.stock import Width, kind_of
from yolosurgery.yamls.model_yaml import row_builds, row_builds_but_for_activations
from yolosurgery.yamls.parser import Parser, Row, find_row_problem, find_scaling_problem, rows_of
from yolosurgery.yamls.to_row import LayerRowWriter

Config = dict[Any, Any]

_NORMALISATION_ROW = [-1, 1, "nn.Conv2d", [3, 3, 1]]  # the first layer of a stored classifier


class Translation(NamedTuple):
    """A yaml in another dialect."""

    config: Config  # it has no rows if the model had no usable yaml
    changed_layers: list[int]  # those that it would rebuild as something else, or not at all

    @property
    def has_rows(self) -> bool:
        """Whether a model can be built from it."""
        return "backbone" in self.config


def _has_row_for_each_layer(config: Config, network: Network, dialect: Dialect) -> bool:
    if find_row_problem(config) or find_scaling_problem(config, dialect):
        return False
    return len(rows_of(config)) == len(network.layers)


def _translate_row(parser: Parser, row: Row, layer: Block, widths: list[Width]) -> Row:
    """Return the row if it builds the layer for this parser too, or else one that does, if there is any."""
    if row_builds(parser, row, layer, widths):
        return row
    rewritten = LayerRowWriter(parser, row, layer).write_row()
    if not row_builds(parser, rewritten, layer, widths) and parser.builder.dialect.is_ultralytics:
        # ultralytics reads an activation in a row as none at all. The yaml's default is the lesser change.
        rewritten[3] = [True if str(argument).startswith("nn.") else argument for argument in rewritten[3]]
    return rewritten if row_builds_but_for_activations(parser, rewritten, layer, widths) else row


def _translate(config: Config, network: Network, dialect: Dialect, head_row: Row) -> Translation:
    """Return the yaml with each row as this dialect reads it, and with `head_row` as the last."""
    parser = Parser(config, dialect)
    rows = []
    changed_layers = []
    for row, layer, widths in list(zip(rows_of(config), network.layers, network.widths(), strict=True))[:-1]:
        with catch_model_errors(f"layer {layer.i} has a setting that no yaml row can hold", raises=InputError):
            rows.append(_translate_row(parser, row, layer, widths.inputs))
        kind = parser.kind_of_row(rows[-1])
        is_unknown_name = dialect.is_ultralytics and kind is not None and kind.same_as is not None
        if is_unknown_name or not row_builds(parser, rows[-1], layer, widths.inputs):
            changed_layers.append(layer.i)
    rows.append(head_row)
    backbone_length = len(config["backbone"])
    return Translation({**config, "backbone": rows[:backbone_length], "head": rows[backbone_length:]}, changed_layers)


def _detector_head_row(config: Config, network: Network, first_arguments: list[str]) -> Row:
    """Return the head's row. A segmenter's last two arguments are the same in both dialects."""
    head = network.head
    sources = network.sources(len(network.layers) - 1)
    if head.masks:
        return [sources, 1, "Segment", [*first_arguments, *rows_of(config)[-1][3][-2:]]]
    return [sources, 1, "Detect", list(first_arguments)]


def _draft_row(layer: Block) -> Row:
    """Return a row with what `to_row` takes from an old row: the repeats, and a C3's shortcut."""
    blocks = layer_blocks(layer)
    name = stock_class_name(blocks[0])
    kind = kind_of(blocks[0])
    if not (kind and kind.takes_count):
        return [-1, len(blocks), name, []]
    repeats = layer_blocks(blocks[0].m)
    return [-1, len(repeats), name, [None, bool(getattr(repeats[0], "add", True))]]


def _describe_classifier(network: Network) -> Translation:
    """Return a yaml for a stored classifier. YOLOv5 keeps none for a classifier, so its rows come from the layers."""
    config: Config = {"nc": network.head.classes, "channels": network.channels}
    if network.default_activation != SILU:
        config["activation"] = network.default_activation.yaml_text
    layers = network.layers
    if any(layer.f != -1 or kind_of(layer_blocks(layer)[0]) is None for layer in layers):
        return Translation(config, [])
    drafts = [_draft_row(layer) for layer in layers]
    head_row = [-1, 1, "Classify", ["nc"]]
    translation = _translate(
        {**config, "backbone": drafts[:-1], "head": drafts[-1:]}, network, ULTRALYTICS_DIALECT, head_row
    )
    translation.config["backbone"].insert(0, list(_NORMALISATION_ROW))
    return translation


def for_ultralytics(network: Network) -> Translation:
    """Return the yaml to store with a YOLOv5 model, from which `yolo train` builds its anchor-free counterpart."""
    if network.head.task == "classify":
        return _describe_classifier(network)
    config = dict(network.yaml or {})
    config.pop("ch", None)
    config["channels"] = network.channels
    config["nc"] = network.head.classes
    if not _has_row_for_each_layer(config, network, V7):
        return Translation({"channels": config["channels"], "nc": config["nc"]}, [])
    return _translate(config, network, ULTRALYTICS_DIALECT, _detector_head_row(config, network, ["nc"]))


def for_yolov5(network: Network) -> Config | None:
    """Return YOLOv5's yaml for a model that was read with the one of `for_ultralytics`, or None if it has none."""
    config = dict(network.yaml or {})
    if network.head.task == "classify" or not _has_row_for_each_layer(config, network, ULTRALYTICS_DIALECT):
        return None
    config.pop("channels", None)
    config["ch"] = network.channels
    config["anchors"] = network.head.yaml_anchors
    return _translate(config, network, V7, _detector_head_row(config, network, ["nc", "anchors"])).config
