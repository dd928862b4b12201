"""Keeping a model's embedded yaml true to its layers.

`train.py` rebuilds the model from this yaml and silently drops tensors that do not fit. So each row
is built and compared with its layer, before the rewrites and after them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from yolosurgery.errors import RequestError, format_layers
from yolosurgery.flags import flag
from yolosurgery.model.copies import clone
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network, absolute_sources
from yolosurgery.nn.activations import IDENTITY, Activation
from yolosurgery.nn.block import Block, class_name, is_count, layer_blocks, layer_name
from yolosurgery.nn.class_probes import stock_class_name
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.row_types import Dialect
from yolosurgery.nn.stock import Width, fully_stock_kind, kind_of, structure
from yolosurgery.yamls.parser import (
    BadRow,
    Parser,
    Row,
    find_row_problem,
    find_scaling_problem,
    module_name,
    rows_of,
    scale_name,
)
from yolosurgery.yamls.to_row import LayerRowWriter

_MAX_LISTED_LAYERS = 8  # in a note
_PORTABLE_ARGUMENT_COUNT = 5  # the dialects agree on a row with no more arguments than this


def _layers_with_input_widths(network: Network) -> Iterator[tuple[Block, list[Width]]]:
    """Pair each layer with the input widths that it was built for."""
    input_widths = [widths.inputs for widths in network.widths(as_built=True)]
    if fully_stock_kind(network.head.module) and network.head.input_widths:
        input_widths[-1] = [*network.head.input_widths]
    return zip(network.layers, input_widths, strict=True)


def row_builds(parser: Parser, row: Row, layer: Block, widths: list[Width]) -> bool:
    """Return whether the row builds a layer of the same structure as this one."""
    parser.builder.reset_size_counters()
    try:
        return structure(parser.build_layer(row, [width or 0 for width in widths])) == structure(layer)
    except (BadRow, RuntimeError):  # the second is from a tensor in place of a number
        return False


def row_builds_but_for_activations(parser: Parser, row: Row, layer: Block, widths: list[Width]) -> bool:
    """Return whether the row builds this layer, at least once its Convs have the yaml's default activation.

    Only a Conv's own row can name an activation. Inside any other block, all are the default.
    """
    if row_builds(parser, row, layer, widths):
        return True
    with_default_activation = clone(layer)
    for conv in list(conv_blocks(with_default_activation)):
        if Activation.of(conv.act) != IDENTITY:
            conv.act = parser.builder.activation.build()
    return row_builds(parser, row, with_default_activation, widths)


def _match_rows(network: Network, rows: list[Row], parser: Parser) -> Iterator[bool | None]:
    """Yield whether each row describes its layer and that layer's inputs, or None where either is not stock."""
    is_wired = network.is_wired
    for index, (row, (layer, widths)) in enumerate(zip(rows, _layers_with_input_widths(network), strict=True)):
        source, _, module, _ = row
        names_unknown_block = isinstance(module, str) and parser.kind_of_row(row) is None
        if fully_stock_kind(layer, ignore_activations=True) is None or names_unknown_block:
            yield None
            continue
        has_same_inputs = not is_wired or source == [] or absolute_sources(source, index) == network.sources(index)
        yield has_same_inputs and row_builds(parser, row, layer, widths)


def _global_settings(config: dict[Any, Any], dialect: Dialect) -> object:
    """Return a comparable value for what, outside a row, decides what the row builds and may be changed."""
    return dialect, [repr(config.get(key)) for key in ("nc", "activation", "scales", "anchors", "channel_multiple")]


def _unusable_yaml_note(cause: str) -> str:
    return f"The embedded yaml does not describe this model ({cause})."


def _mismatched_layers_note(numbers: list[int]) -> str:
    listed = format_layers(numbers[:_MAX_LISTED_LAYERS])
    if len(numbers) > _MAX_LISTED_LAYERS:
        listed += " and more"
    return f"The embedded yaml does not describe {listed}; training from it would drop or change those."


@dataclass(frozen=True)
class _Entry:
    """The row of one present layer, and what is known of it."""

    row: Row
    in_backbone: bool
    matched: bool | None  # whether it described its layer when read; None for a block that is not stock
    number: int  # that the user knows its layer by
    is_rebuilt: bool = False  # whether its layer has been replaced since


@dataclass(frozen=True)
class ModelYaml:
    """A model's yaml, carried along while its layers are replaced. Each change returns a new one."""

    config: dict[Any, Any]  # its sections still hold the rows as they were read
    dialect: Dialect
    activation: Activation  # the default, if `config` names none
    entries: Sequence[_Entry]  # one for each present layer
    settings_when_read: object
    dropped_channel_multiple: object = None

    @classmethod
    def read(
        cls, network: Network, dialects: Sequence[Dialect], numbers: Sequence[int] = ()
    ) -> tuple["ModelYaml | None", list[str]]:
        """Return a model's embedded yaml in the dialect that fits best, and a note if it does not describe the model.

        The yaml is None if the model has none that can be used. `numbers` gives the number to show for each layer, if
        that is not its index.
        """
        config = network.yaml
        activation = network.default_activation
        if config is None:
            return None, []
        problem = find_row_problem(config)
        if problem:
            return None, [_unusable_yaml_note(problem.cause)]
        rows = rows_of(config)
        if len(rows) != len(network.layers):
            return None, [_unusable_yaml_note(f"it has {len(rows)} rows for {len(network.layers)} layers")]

        matches_by_dialect: dict[Dialect, list[bool | None]] = {}
        for dialect in dialects:
            problem = find_scaling_problem(config, dialect)
            if problem:
                return None, [_unusable_yaml_note(problem.cause)]
            matches_by_dialect[dialect] = list(_match_rows(network, rows, Parser(config, dialect, activation)))
            if False not in matches_by_dialect[dialect]:
                break
        best_dialect = min(matches_by_dialect, key=lambda dialect: matches_by_dialect[dialect].count(False))

        matches_and_numbers = zip(matches_by_dialect[best_dialect], numbers or range(len(rows)), strict=True)
        entries = [
            _Entry(rows[index], in_backbone=index < len(config["backbone"]), matched=matched, number=number)
            for index, (matched, number) in enumerate(matches_and_numbers)
        ]
        model_yaml = cls(
            config=dict(config),
            dialect=best_dialect,
            activation=activation,
            entries=entries,
            settings_when_read=_global_settings(config, best_dialect),
        )
        mismatched = sorted(model_yaml.mismatched_layers)
        notes = [_mismatched_layers_note(mismatched)] if mismatched else []
        return model_yaml, notes

    @property
    def mismatched_layers(self) -> set[int]:
        """The numbers of the layers that their rows did not describe when the yaml was read."""
        return {entry.number for entry in self.entries if entry.matched is False}

    # Following the changes to the model.

    def with_settings(self, updates: Mapping[str, Any]) -> "ModelYaml":
        """Return a copy with these top-level keys set."""
        return replace(self, config={**self.config, **updates})

    def with_layer_origins(self, origins: Sequence[tuple[int, bool]]) -> "ModelYaml":
        """Return a copy for a new list of layers.

        For each new layer, `origins` has the index of the present layer whose row it takes over, and whether it
        replaces that layer.
        """
        entries = []
        for index, is_rebuilt in origins:
            entry = self.entries[index]
            entries.append(replace(entry, is_rebuilt=entry.is_rebuilt or is_rebuilt))
        return replace(self, entries=entries)

    def with_rows(self, rows: Mapping[int, Sequence[Any]]) -> "ModelYaml":
        """Return a copy in which the layers at these indices have this [number, module, args]. `from` stays."""
        entries = [
            replace(entry, row=[entry.row[0], *rows[index]]) if index in rows else entry
            for index, entry in enumerate(self.entries)
        ]
        return replace(self, entries=entries)

    def without_channel_multiple(self) -> "ModelYaml":
        """Return a copy without `channel_multiple`, which only YOLOv5's master branch reads.

        Its rows are then written for the multiple of 8 that all releases use.
        """
        config = dict(self.config)
        channel_multiple = config.pop("channel_multiple", None)
        return replace(self, config=config, dropped_channel_multiple=channel_multiple)

    def for_dialect(self, dialect: Dialect, network: Network) -> "ModelYaml":
        """Return a copy for another dialect.

        Every row gives its module's stock name as text, and the head's row reads `nc` and `anchors` from the yaml.
        """
        parser = Parser(self.config, self.dialect, self.activation)
        entries = [
            _with_stock_name(entry, layer, parser) for entry, layer in zip(self.entries, network.layers, strict=True)
        ]
        if network.head.is_detector:
            head_row = entries[-1].row
            arguments = ["nc", "anchors", *head_row[3][2:]]
            entries[-1] = replace(entries[-1], row=[*head_row[:3], arguments])
        return replace(self, dialect=dialect, entries=entries)

    # Writing it.

    def to_config(self, network: Network) -> dict[Any, Any]:
        """Return the yaml for the model as it is now. Rows that still describe their layers are kept.

        Raises RequestError if a row did describe its layer, and none can describe what took that layer's place.
        """
        config = self._config_with_enough_max_width(network)
        parser = Parser(config, self.dialect, self.activation)
        settings_changed = _global_settings(config, self.dialect) != self.settings_when_read
        is_wired = network.is_wired
        unsized_layers = network.unsized_layers()
        backbone: list[Row] = []
        head: list[Row] = []
        for entry, (layer, widths) in zip(self.entries, _layers_with_input_widths(network), strict=True):
            row = entry.row
            may_be_stale = entry.is_rebuilt or (entry.matched and settings_changed)
            names_forks_block = parser.kind_of_row(row) is None and module_name(row) == layer_name(layer)
            if may_be_stale and not names_forks_block and not row_builds(parser, row, layer, widths):
                row = self._rewrite_row(parser, entry, layer, widths, is_unsized=layer.i in unsized_layers)
            keeps_empty_source = row[0] == [] and not Head(layer).holds_convs  # as v1.0's head has
            if is_wired and not keeps_empty_source:
                source = list(layer.f) if isinstance(layer.f, list) else layer.f
                row = [source, *row[1:]]
            section = backbone if entry.in_backbone else head
            section.append(row)
        return {**config, "backbone": backbone, "head": head}

    def _config_with_enough_max_width(self, network: Network) -> dict[Any, Any]:
        """Return the config, with ultralytics' cap on written widths raised if a new layer needs that.

        Full bottlenecks can be wider than any stock layer.
        """
        if not self.dialect.is_ultralytics or scale_name(self.config) is None:
            return self.config
        builder = Parser(self.config, self.dialect).builder
        new_widths = [
            widths.output or 0
            for layer, widths, entry in zip(network.layers, network.widths(), self.entries, strict=True)
            if entry.is_rebuilt and list(layer.parameters())
        ]
        needed = math.ceil(max(new_widths, default=0) / builder.width_multiple)
        if needed <= builder.max_width:
            return self.config
        scales = {
            name: [*scale[:2], needed] if isinstance(scale, list) else scale
            for name, scale in self.config["scales"].items()
        }
        return {**self.config, "scales": scales}

    def _rewrite_row(self, parser: Parser, entry: _Entry, layer: Block, widths: list[Width], is_unsized: bool) -> Row:
        """Return a new row for a layer. With `is_unsized`, its input width is only a placeholder."""
        kind = kind_of(layer_blocks(layer)[0])
        if is_unsized and kind and kind.row_follows_input:
            raise self._no_row_error(entry, layer)
        row = LayerRowWriter(parser, entry.row, layer).write_row()
        if entry.matched and not row_builds_but_for_activations(parser, row, layer, widths):
            raise self._no_row_error(entry, layer)
        return row

    def _no_row_error(self, entry: _Entry, layer: Block) -> RequestError:
        advice = "Leave out the option that changes it."
        if is_count(self.dropped_channel_multiple) and self.dropped_channel_multiple % 8:
            advice = (
                f"Its width needs `channel_multiple: {self.dropped_channel_multiple}`, which no release reads. "
                f"Only YOLOv5's master branch does: use the model there, without {flag('--target')}."
            )
        return RequestError(
            f"The {class_name(layer)} at layer {entry.number} cannot be written as a yaml row for {self.dialect.name}, "
            f"so training would silently rebuild it as something else. {advice}"
        )

    # Checking the yaml that was written into a model.

    def layers_losing_activations(self, network: Network) -> list[int]:
        """Return the numbers of the layers that the model's embedded yaml builds rightly but for their activations."""
        activations = {Activation.of(conv.act).yaml_equivalent for conv in conv_blocks(network.root)} - {IDENTITY}
        if len(activations) < 2:
            return []
        config = network.yaml or {}
        parser = Parser(config, self.dialect, self.activation)
        rows = rows_of(config)
        return [
            entry.number
            for entry, row, (layer, widths) in zip(self.entries, rows, _layers_with_input_widths(network), strict=True)
            if not row_builds(parser, row, layer, widths) and row_builds_but_for_activations(parser, row, layer, widths)
        ]

    def unportable_layers(self, network: Network, others: Sequence[Dialect]) -> list[int]:
        """Return the numbers of the rewritten layers whose embedded rows one of the `others` would read differently."""
        config = network.yaml or {}
        parsers = [Parser(config, dialect, self.activation) for dialect in others if dialect != self.dialect]
        rows = rows_of(config)
        numbers = []
        for entry, row, (layer, widths) in zip(self.entries, rows, _layers_with_input_widths(network), strict=True):
            may_differ = entry.is_rebuilt and entry.matched and len(row[3]) > _PORTABLE_ARGUMENT_COUNT
            if may_differ and not all(row_builds(parser, row, layer, widths) for parser in parsers):
                numbers.append(entry.number)
        return numbers


def _with_stock_name(entry: _Entry, layer: Block, parser: Parser) -> _Entry:
    """Return the entry with its module as text. If that changes the name, the row counts as new."""
    source, number = entry.row[:2]
    arguments = entry.row[3]
    stock_name = stock_class_name(layer_blocks(layer)[0])
    is_stock_under_another_name = stock_name != layer_name(layer)
    names_another_unknown_block = parser.kind_of_row(entry.row) is None and module_name(entry.row) != layer_name(layer)
    if is_stock_under_another_name or names_another_unknown_block:
        return replace(entry, row=[source, number, stock_name, arguments], is_rebuilt=True)
    return replace(entry, row=[source, number, module_name(entry.row), arguments])
