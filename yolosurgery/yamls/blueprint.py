"""Keeping a model's embedded yaml true to its layers.

`train.py` rebuilds the model from this yaml and silently drops tensors that do not fit. So each row
is built and compared with its layer, before the rewrites and after them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from yolosurgery.errors import InputError, RequestError
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.leaves import is_count
from yolosurgery.nn.network import DETECTION_HEADS, has_stock_root, layer_list, layer_name, sources, usual_activation
from yolosurgery.nn.stock import class_name, kind_of, stock_kind
from yolosurgery.nn.widths import input_widths, unsized_layers, width_out
from yolosurgery.yamls.dialects import Dialect
from yolosurgery.yamls.parser import BadRow, Parser, Row, module_name, rows_of, scale_of
from yolosurgery.yamls.spelling import Speller
from yolosurgery.yamls.structure import structure


def yaml_key(network: Block) -> str | None:
    """The attribute that holds the yaml: v1.0 called it `md`, and classifiers have none."""
    return next((key for key in ("yaml", "md") if isinstance(vars(network).get(key), dict)), None)


def _widths(network: Block) -> list[list[int | None]]:
    widths = input_widths(network, as_built=True)
    head = network.model[-1]
    if stock_kind(head) in DETECTION_HEADS and (levels := head._modules.get("m") or head._modules.get("cv2")):
        widths[-1] = [next(level.parameters()).shape[1] for level in levels]
    return widths


def _builds(parser: Parser, row: Row, layer: Block, widths: list[int | None]) -> bool:
    parser.constructors.start_counting_anew()
    try:
        return structure(parser.layer(row, [width or 0 for width in widths])) == structure(layer)
    except BadRow:
        return False


@dataclass(frozen=True)
class _Entry:
    row: Row
    in_backbone: bool
    was_true: bool | None  # None for a block that is not stock, which we cannot judge
    is_new: bool = False


class Blueprint:
    """A model's yaml, carried along while its layers are replaced."""

    def __init__(self, network: Block, config: dict[Any, Any], dialects: Sequence[Dialect]) -> None:
        rows = rows_of(config)
        if len(rows) != len(network.model):
            raise InputError(f"it has {len(rows)} rows for {len(network.model)} layers")
        self.config = dict(config)
        self.activation = usual_activation(network)
        judged: dict[Dialect, list[bool | None]] = {}
        for dialect in dialects:
            judged[dialect] = self._judge(network, rows, Parser(config, dialect, self.activation))
            if False not in judged[dialect]:
                break
        self.dialect = min(judged, key=lambda dialect: judged[dialect].count(False))
        self.entries = [
            _Entry(row, index < len(config["backbone"]), verdict)
            for index, (row, verdict) in enumerate(zip(rows, judged[self.dialect], strict=True))
        ]
        self._read_as = self._settings()
        self._dropped_multiple: Any = None

    def _settings(self) -> Any:
        """Everything outside a row that decides what the row builds."""
        keys = ("nc", "activation", "scales", "anchors", "channel_multiple")
        return self.dialect, [repr(self.config.get(key)) for key in keys]

    def drop_channel_multiple(self) -> None:
        """Only today's master reads it. Without it, the rows are spelled for the multiple of 8 that all use."""
        self._dropped_multiple = self.config.pop("channel_multiple", None)

    @staticmethod
    def _judge(network: Block, rows: list[Row], parser: Parser) -> list[bool | None]:
        is_wired = has_stock_root(network)

        def describes(index: int, row: Row, layer: Block, widths: list[int | None]) -> bool | None:
            if stock_kind(layer) is None or (isinstance(row[2], str) and not parser.knows(row)):
                return None
            same_inputs = not is_wired or row[0] == [] or sources(row[0], index) == sources(layer.f, index)
            return same_inputs and _builds(parser, row, layer, widths)

        each = zip(rows, network.model, _widths(network), strict=True)
        return [describes(index, *parts) for index, parts in enumerate(each)]

    @property
    def untrue_layers(self) -> list[int]:
        return [index for index, entry in enumerate(self.entries) if entry.was_true is False]

    def follow(self, origins: Sequence[range], changed: Sequence[bool]) -> None:
        """Take on a new list of layers, each of which comes from a range of the present ones."""
        self.entries = [
            replace(self.entries[origin[-1]], is_new=self.entries[origin[-1]].is_new or is_changed)
            for origin, is_changed in zip(origins, changed, strict=True)
        ]

    def _lift_width_cap(self, network: Block) -> None:
        """ultralytics caps written widths, and full bottlenecks can be wider than any stock layer."""
        if not self.dialect.is_ultralytics or scale_of(self.config) is None:
            return
        parser = Parser(self.config, self.dialect)
        new = [layer for layer, entry in zip(network.model, self.entries, strict=True) if entry.is_new]
        needed = math.ceil(max((width_out(layer, [None]) or 0 for layer in new), default=0) / parser.width)
        if needed > parser.max_width:
            self.config["scales"] = {
                name: [*scale[:2], needed] if isinstance(scale, list) else scale
                for name, scale in self.config["scales"].items()
            }

    def _unspellable(self, layer: Block) -> RequestError:
        advice = "Leave out the option that changes it."
        if is_count(self._dropped_multiple) and self._dropped_multiple % 8:
            advice = (
                f"Its width needs `channel_multiple: {self._dropped_multiple}`, which no release reads. "
                "Today's master does: use the model there, without --target."
            )
        return RequestError(
            f"Layer {layer.i} ({class_name(layer)}) cannot be written as a yaml row for {self.dialect.name}, "
            f"so training would silently rebuild it as something else. {advice}"
        )

    def written(self, network: Block) -> dict[Any, Any]:
        """The yaml for the model as it is now. Rows that still hold are kept as they were."""
        self._lift_width_cap(network)
        parser = Parser(self.config, self.dialect, self.activation)
        is_wired, reads_the_same = has_stock_root(network), self._settings() == self._read_as
        unsized = unsized_layers(network)
        sections: dict[bool, list[Row]] = {True: [], False: []}
        for entry, layer, widths in zip(self.entries, network.model, _widths(network), strict=True):
            row = entry.row
            may_be_stale = entry.is_new or (entry.was_true and not reads_the_same)
            if may_be_stale and not _builds(parser, row, layer, widths):
                if layer.i in unsized and layer_name(layer) in ("DWConv", "Bottleneck"):
                    raise self._unspellable(layer)  # its groups, or its shortcut, depend on the width of its input
                row = Speller(parser, row).row(layer)
                if entry.was_true and not _builds(parser, row, layer, widths):
                    raise self._unspellable(layer)
            if is_wired and (row[0] != [] or "m" in layer._modules):
                row = [list(layer.f) if isinstance(layer.f, list) else layer.f, *row[1:]]
            sections[entry.in_backbone].append(row)
        return {**self.config, "backbone": sections[True], "head": sections[False]}

    def unportable_layers(self, network: Block, config: dict[Any, Any], others: Sequence[Dialect]) -> list[int]:
        """The new layers whose rows one of the `others` parsers would read differently."""
        parsers = [Parser(config, dialect, self.activation) for dialect in others if dialect != self.dialect]
        each = zip(self.entries, rows_of(config), network.model, _widths(network), strict=True)
        return [
            layer.i
            for entry, row, layer, widths in each
            if entry.is_new
            and entry.was_true
            and (module_name(row), len(row[3]) > 5) in (("Conv", True), ("nn.ConvTranspose2d", True))
            and not all(_builds(parser, row, layer, widths) for parser in parsers)
        ]

    def describe_untrue(self) -> str | None:
        if not self.untrue_layers:
            return None
        shown = layer_list(self.untrue_layers[:8]) + (" and more" if len(self.untrue_layers) > 8 else "")
        return f"The embedded yaml does not describe {shown}; training from it would drop or change those."

    def use_named_head_arguments(self, network: Block) -> None:
        """Make the head's row read `nc` and `anchors` from the yaml, and every row name its module in text."""
        self.entries = [replace(e, row=[*e.row[:2], module_name(e.row), e.row[3]]) for e in self.entries]
        if kind_of(network.model[-1]) in DETECTION_HEADS:
            head = self.entries[-1]
            self.entries[-1] = replace(head, row=[*head.row[:3], ["nc", "anchors", *head.row[3][2:]]])
