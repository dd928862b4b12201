"""Keeping a model's embedded yaml true to its layers.

`train.py` rebuilds the model from this yaml and silently drops tensors that do not fit. So each row
is built and compared with its layer, before the rewrites and after them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from yolosurgery.errors import InputError, RequestError, UnsafeFileError, layer_list
from yolosurgery.model.copies import clone
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network, absolute
from yolosurgery.nn.activations import IDENTITY, Activation
from yolosurgery.nn.block import Block, class_name, is_count, layer_name, members
from yolosurgery.nn.class_probes import known_name
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.rows import Dialect
from yolosurgery.nn.stock import Width, kind_of, stock_kind, structure
from yolosurgery.yamls.parser import BadRow, Parser, Row, module_name, rows_of, scale_of
from yolosurgery.yamls.to_row import Speller


def _with_widths(network: Network) -> Iterator[tuple[Block, list[Width]]]:
    widths = [inputs for inputs, _ in network.widths(as_built=True)]
    if stock_kind(network.head.module) and network.head.input_widths:
        widths[-1] = [*network.head.input_widths]
    return zip(network.layers, widths, strict=True)


def _builds(parser: Parser, row: Row, layer: Block, widths: list[Width]) -> bool:
    parser.make.start_counting()
    try:
        return structure(parser.layer(row, [width or 0 for width in widths])) == structure(layer)
    except BadRow:
        return False


def _builds_but_for_activations(parser: Parser, row: Row, layer: Block, widths: list[Width]) -> bool:
    """Only a Conv's own row can name an activation. Inside any other block, all are the yaml's one."""
    if _builds(parser, row, layer, widths):
        return True
    rebuilt = clone(layer)
    for conv in list(conv_blocks(rebuilt)):
        conv.act = conv.act if Activation.of(conv.act) == IDENTITY else parser.make.activation.build()
    return _builds(parser, row, rebuilt, widths)


def _truths(network: Network, rows: list[Row], parser: Parser) -> Iterator[bool | None]:
    is_wired = network.is_wired
    for index, (row, (layer, widths)) in enumerate(zip(rows, _with_widths(network), strict=True)):
        if stock_kind(layer, but_activations=True) is None or (isinstance(row[2], str) and parser.kind(row) is None):
            yield None
        else:
            same_inputs = not is_wired or row[0] == [] or absolute(row[0], index) == network.sources(index)
            yield same_inputs and _builds(parser, row, layer, widths)


def _settings(config: dict[Any, Any], dialect: Dialect) -> object:
    """Everything outside a row that decides what the row builds."""
    return dialect, [repr(config.get(key)) for key in ("nc", "activation", "scales", "anchors", "channel_multiple")]


@dataclass(frozen=True)
class _Entry:
    row: Row
    in_backbone: bool
    was_true: bool | None  # None for a block that is not stock, which we cannot judge
    number: int  # that the user knows its layer by
    is_new: bool = False


@dataclass(frozen=True)
class ModelYaml:
    """A model's yaml, carried along while its layers are replaced."""

    config: dict[Any, Any]
    dialect: Dialect
    activation: Activation
    entries: Sequence[_Entry]
    read_as: object
    dropped_multiple: object = None

    @classmethod
    def read(
        cls, network: Network, dialects: Sequence[Dialect], numbers: Sequence[int] = ()
    ) -> tuple["ModelYaml | None", list[str]]:
        """The model's yaml in the dialect that fits it best, and what to say if it does not describe the model."""
        config, activation = network.yaml, network.usual_activation
        if config is None:
            return None, []
        judged: dict[Dialect, list[bool | None]] = {}
        try:
            rows = rows_of(config)
            if len(rows) != len(network.layers):
                raise InputError(f"it has {len(rows)} rows for {len(network.layers)} layers")
            for dialect in dialects:
                judged[dialect] = list(_truths(network, rows, Parser(config, dialect, activation)))
                if False not in judged[dialect]:
                    break
        except UnsafeFileError:
            raise
        except InputError as error:
            reason = str(error).partition(". ")[0].rstrip(".")
            return None, [f"The embedded yaml does not describe this model ({reason})."]
        dialect = min(judged, key=lambda dialect: judged[dialect].count(False))
        each = enumerate(zip(judged[dialect], numbers or range(len(rows)), strict=True))
        entries = [_Entry(rows[n], n < len(config["backbone"]), truth, number) for n, (truth, number) in each]
        untrue = sorted({entry.number for entry in entries if entry.was_true is False})
        shown = layer_list(untrue[:8]) + (" and more" if len(untrue) > 8 else "")
        remark = f"The embedded yaml does not describe {shown}; training from it would drop or change those."
        return cls(dict(config), dialect, activation, entries, _settings(config, dialect)), [remark] if untrue else []

    @property
    def untrue(self) -> set[int]:
        """The layers that their rows did not build, when it was read."""
        return {entry.number for entry in self.entries if entry.was_true is False}

    def with_settings(self, updates: Mapping[str, Any]) -> "ModelYaml":
        return replace(self, config={**self.config, **updates})

    def following(self, origins: Sequence[tuple[int, bool]]) -> "ModelYaml":
        """For a new list of layers. Each takes over the row of a present one, and may be another block."""
        entries = [replace(self.entries[n], is_new=self.entries[n].is_new or is_new) for n, is_new in origins]
        return replace(self, entries=entries)

    def with_rows(self, rows: Mapping[int, Sequence[Any]]) -> "ModelYaml":
        """Each has no `from`, which is the layer's own."""
        each = enumerate(self.entries)
        return replace(self, entries=[replace(e, row=[e.row[0], *rows[n]]) if n in rows else e for n, e in each])

    def without_channel_multiple(self) -> "ModelYaml":
        """Only today's master reads it. Without it, the rows are spelled for the multiple of 8 that all use."""
        config = dict(self.config)
        return replace(self, dropped_multiple=config.pop("channel_multiple", None), config=config)

    def for_parser(self, dialect: Dialect, network: Network) -> "ModelYaml":
        """The head's row reads `nc` and `anchors` from the yaml, and every row names a stock module in text."""
        entries, parser = [], Parser(self.config, self.dialect, self.activation)
        for entry, layer in zip(self.entries, network.layers, strict=True):
            is_renamed = known_name(members(layer)[0]) != layer_name(layer)
            is_renamed |= parser.kind(entry.row) is None and module_name(entry.row) != layer_name(layer)
            name = known_name(members(layer)[0]) if is_renamed else module_name(entry.row)
            entries.append(replace(entry, row=[*entry.row[:2], name, entry.row[3]], is_new=entry.is_new or is_renamed))
        if network.head.is_detector:
            row = entries[-1].row
            entries[-1] = replace(entries[-1], row=[*row[:3], ["nc", "anchors", *row[3][2:]]])
        return replace(self, dialect=dialect, entries=entries)

    def _with_room(self, network: Network) -> dict[Any, Any]:
        """ultralytics caps written widths, and full bottlenecks can be wider than any stock layer."""
        if not self.dialect.is_ultralytics or scale_of(self.config) is None:
            return self.config
        make = Parser(self.config, self.dialect).make
        each = zip(network.layers, network.widths(), self.entries, strict=True)
        widths = [width or 0 for layer, (_, width), entry in each if entry.is_new and list(layer.parameters())]
        needed = math.ceil(max(widths, default=0) / make.width_multiple)
        scales = {name: [*s[:2], needed] if isinstance(s, list) else s for name, s in self.config["scales"].items()}
        return {**self.config, "scales": scales} if needed > make.max_width else self.config

    def _unspellable(self, entry: _Entry, layer: Block) -> RequestError:
        advice = "Leave out the option that changes it."
        if is_count(self.dropped_multiple) and self.dropped_multiple % 8:
            advice = (
                f"Its width needs `channel_multiple: {self.dropped_multiple}`, which no release reads. "
                "Today's master does: use the model there, without --target."
            )
        return RequestError(
            f"The {class_name(layer)} at layer {entry.number} cannot be written as a yaml row for {self.dialect.name}, "
            f"so training would silently rebuild it as something else. {advice}"
        )

    def written(self, network: Network) -> dict[Any, Any]:
        """The yaml for the model as it is now. Rows that still hold are kept. Raises if a true one cannot stay so."""
        config = self._with_room(network)
        parser = Parser(config, self.dialect, self.activation)
        reads_the_same = _settings(config, self.dialect) == self.read_as
        is_wired, unsized = network.is_wired, network.unsized_layers()
        sections: dict[bool, list[Row]] = {True: [], False: []}
        for entry, (layer, widths) in zip(self.entries, _with_widths(network), strict=True):
            row = entry.row
            may_be_stale = entry.is_new or (entry.was_true and not reads_the_same)
            is_the_forks = parser.kind(row) is None and module_name(row) == layer_name(layer)
            if may_be_stale and not is_the_forks and not _builds(parser, row, layer, widths):
                if layer.i in unsized and (kind := kind_of(members(layer)[0])) and kind.row_follows_input:
                    raise self._unspellable(entry, layer)
                row = Speller(parser, row, layer).row()
                if entry.was_true and not _builds_but_for_activations(parser, row, layer, widths):
                    raise self._unspellable(entry, layer)
            if is_wired and (row[0] != [] or Head(layer).has_own_convs):
                row = [list(layer.f) if isinstance(layer.f, list) else layer.f, *row[1:]]
            sections[entry.in_backbone].append(row)
        return {**config, "backbone": sections[True], "head": sections[False]}

    def with_lost_activations(self, network: Network) -> list[int]:
        """The layers whose rows, as written into the model, build them rightly but for their activations."""
        if len({Activation.of(conv.act).in_yaml for conv in conv_blocks(network.root)} - {IDENTITY}) < 2:
            return []
        parser, rows = Parser(network.yaml or {}, self.dialect, self.activation), rows_of(network.yaml or {})
        return [
            entry.number
            for entry, row, (layer, widths) in zip(self.entries, rows, _with_widths(network), strict=True)
            if not _builds(parser, row, layer, widths) and _builds_but_for_activations(parser, row, layer, widths)
        ]

    def unportable_layers(self, network: Network, others: Sequence[Dialect]) -> list[int]:
        """The rewritten layers whose rows, as written into the model, one of the `others` would read differently."""
        config = network.yaml or {}
        parsers = [Parser(config, dialect, self.activation) for dialect in others if dialect != self.dialect]
        return [
            entry.number
            for entry, row, (layer, widths) in zip(self.entries, rows_of(config), _with_widths(network), strict=True)
            if entry.is_new and entry.was_true and len(row[3]) > 5  # they agree on shorter rows
            if not all(_builds(parser, row, layer, widths) for parser in parsers)
        ]
