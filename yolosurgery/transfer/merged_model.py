"""Several detectors as one stock model: an Identity passes the image to a branch for each, and one Detect reads all.

On each level, a Concat joins the branches' features, and the head has every source's anchors. An anchor's rows are its
source's, with zeros for the other branches' channels, and with the other sources' classes far below zero.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from yolosurgery.graph.interface import Interface
from yolosurgery.model import one_class, trained_size
from yolosurgery.model.copies import clone, wrap_like
from yolosurgery.model.head import Head
from yolosurgery.model.network import IMAGE, Network
from yolosurgery.nn.activations import SILU, Activation
from yolosurgery.nn.block import Block
from yolosurgery.nn.heads import Detect
from yolosurgery.nn.joins import Concat
from yolosurgery.nn.rows import Dialect, StandInBuilder
from yolosurgery.nn.stock import structure
from yolosurgery.nn.yolo_activations import is_activation
from yolosurgery.transfer.merged_classes import MergedClasses
from yolosurgery.yamls import build
from yolosurgery.yamls.parser import Parser, Row, rows_of

_ABSENT_CLASS_LOGIT = -12.0  # for a class that an anchor's source lacks: a score of 6e-6
_FIRST_CLASS_COLUMN = 5  # after the box and the objectness
_IMAGE_LAYER = 0  # the Identity that every branch starts from


@dataclass
class MergedBranch:
    """One source model, and where its parts are in the merged model."""

    network: Network
    classes: list[int | None]  # the merged index of each of its classes, or None for one that is dropped
    layers: list[int] = field(default_factory=list)  # the merged index of each of its layers but the head
    # By their indices in the source: the layers that an earlier branch has too, so that they are stored once,
    shared_layers: list[int] = field(default_factory=list)
    # and those with an earlier branch's weights, but with other inputs or other BatchNorm statistics.
    nearly_shared_layers: list[int] = field(default_factory=list)
    anchors: dict[float, list[int]] = field(default_factory=dict)  # by stride, the merged index of each of its anchors


class MergedModel(NamedTuple):
    """A merged model, with what became of each source."""

    network: Network
    branches: list[MergedBranch]
    padding_anchors: dict[float, list[int]]  # by stride, the silent anchors that give every level the same number

    def interface_for(self, branch: MergedBranch) -> Interface:
        """Return how the merged model's classes and anchors correspond to one source's."""
        source_class_of = {merged: source for source, merged in enumerate(branch.classes)}
        classes = [source_class_of.get(merged) for merged in range(len(self.network.names))]
        source_anchors = dict.fromkeys(branch.anchors, range(branch.network.head.candidates_per_cell))
        return Interface(classes, (source_anchors, branch.anchors), self.padding_anchors)


class _BranchLevel(NamedTuple):
    """One detection level of one source."""

    branch: MergedBranch
    level: int

    @property
    def head(self) -> Head:
        """The source's head."""
        return self.branch.network.head

    @property
    def feature_layer(self) -> int:
        """The merged index of the layer that this level reads."""
        network = self.branch.network
        head_inputs = network.sources(len(network.layers) - 1)
        return self.branch.layers[head_inputs[self.level]]


class _LevelAnchors(NamedTuple):
    """The anchors of one level of the merged head."""

    sizes: list[list[float]]  # the width and height of each
    padding: list[int]  # the indices of those that belong to no source


def head_class_names(network: Network) -> list[str]:
    """Return one name for each of a model's classes. After --single-cls, it lists more."""
    return network.names[: network.head.classes]


def _are_equal(a: dict[str, Tensor], b: dict[str, Tensor]) -> bool:
    """Return whether two state dicts have the same values, whatever their dtypes, devices and batch counts."""
    names = [name for name in a if not name.endswith("num_batches_tracked")]
    return a.keys() == b.keys() and all(torch.equal(a[name].cpu().double(), b[name].cpu().double()) for name in names)


def _settings_of(layer: Block) -> object:
    """Return a value that is equal for two layers with the same structure, activations and BatchNorm eps."""
    modules = [module for _, module in layer.named_modules(remove_duplicate=False)]
    activations = [Activation.of(module) for module in modules if is_activation(module)]
    epsilons = [vars(module)["eps"] for module in layer.modules() if "eps" in vars(module)]
    return structure(layer), activations, epsilons


def _have_equal_weights(a: Block, b: Block) -> bool:
    return _settings_of(a) == _settings_of(b) and _are_equal(dict(a.named_parameters()), dict(b.named_parameters()))


def _apply_multiples(network: Network, dialect: Dialect) -> list[Row]:
    """Return a model's yaml rows with its depth and width multiples applied, for a yaml in which both are 1."""
    config = network.yaml or {}
    parser = Parser(config, dialect)
    rows = []
    for from_field, count, name, arguments in rows_of(config):
        kind = parser.kind_of_row([from_field, count, name, arguments])
        if kind and kind.is_scaled(dialect.release) and not kind.takes_list:
            with suppress(ValueError, IndexError):  # such a row builds nothing, which the report says
                arguments = [parser.builder.scaled_width(arguments[0]), *arguments[1:]]
        rows.append([from_field, parser.scaled_count(count), name, arguments])
    return rows


class _Merger:
    """The layers and yaml rows of a merged model under construction."""

    def __init__(self, sources: Sequence[Network], classes: MergedClasses, dialect: Dialect) -> None:
        self.branches = [
            MergedBranch(source, class_map) for source, class_map in zip(sources, classes.class_maps, strict=True)
        ]
        self.layers: list[Block] = []
        self.rows: list[Row] = []
        self._inputs: list[list[int]] = []  # of each layer
        self._class_count = len(classes.names)
        self._dialect = dialect
        self._make = StandInBuilder(dialect, SILU)
        self._append(nn.Identity(), [IMAGE], [1, "nn.Identity", []])

    def _append(self, layer: Block, inputs: list[int], row: Sequence[Any], takes_list: bool = False) -> int:
        """Add a layer with its yaml row, which has no `from` yet, and return its index."""
        index = len(self.layers)
        if takes_list:
            from_field: Any = [-1 if source == index - 1 else source for source in inputs]
        else:
            from_field = inputs[0] - index
        self.layers.append(build.mark_layer(layer, index, from_field))
        self.rows.append([from_field, *row])
        self._inputs.append(inputs)
        return index

    def add_branch(self, branch: MergedBranch) -> None:
        """Add a source's layers but its head, reusing any of an earlier branch that compute the same."""
        network = branch.network
        earlier_layers = range(len(self.layers))
        rows = _apply_multiples(network, self._dialect)
        for index, (layer, row) in enumerate(zip(network.layers[:-1], rows, strict=False)):
            if index == 0 and type(layer) is nn.Identity:  # the source is a merged model itself
                branch.layers.append(_IMAGE_LAYER)
                continue
            inputs = [_IMAGE_LAYER if source == IMAGE else branch.layers[source] for source in network.sources(index)]
            with_equal_weights = [
                earlier
                for earlier in earlier_layers
                if earlier not in branch.layers and _have_equal_weights(self.layers[earlier], layer)
            ]
            duplicate = self._find_duplicate(layer, inputs, with_equal_weights)
            if duplicate is not None:
                branch.shared_layers.append(index)
                branch.layers.append(duplicate)
                continue
            has_parameters = next(layer.parameters(), None) is not None
            if with_equal_weights and has_parameters:
                branch.nearly_shared_layers.append(index)
            copy = clone(layer, lambda tensor: wrap_like(tensor, tensor.detach().cpu()))
            branch.layers.append(self._append(copy, inputs, row[1:], takes_list=not isinstance(layer.f, int)))

    def _find_duplicate(self, layer: Block, inputs: list[int], candidates: Sequence[int]) -> int | None:
        """Return the first of some merged layers that has these inputs and this layer's whole state."""
        for index in candidates:
            if self._inputs[index] == inputs and _are_equal(self.layers[index].state_dict(), layer.state_dict()):
                return index
        return None

    def _levels_at(self, stride: float) -> list[_BranchLevel]:
        """Return the level with this stride of each source that has one."""
        return [
            _BranchLevel(branch, branch.network.head.strides.index(stride))
            for branch in self.branches
            if stride in branch.network.head.strides
        ]

    def _feature_widths(self, stride: float) -> dict[int, int]:
        """Return the width of each merged layer that the sources read at this stride, by its index."""
        return {source.feature_layer: source.head.input_widths[source.level] for source in self._levels_at(stride)}

    def _assign_anchors(self, stride: float, anchor_count: int) -> _LevelAnchors:
        """Collect the sources' anchors at this stride, and record in each branch where its own are.

        They are repeated to make up `anchor_count`, and sorted by area, which is the order that YOLOv5 checks.
        """
        owners = []
        sizes = []
        for source in self._levels_at(stride):
            sides = source.head.yaml_anchors[source.level]
            sizes += [sides[start : start + 2] for start in range(0, len(sides), 2)]
            owners += [source.branch] * source.head.candidates_per_cell
        sizes = list(islice(cycle(sizes), anchor_count))
        by_area = sorted(range(anchor_count), key=lambda index: sizes[index][0] * sizes[index][1])
        for index, branch in enumerate(owners):
            branch.anchors.setdefault(stride, []).append(by_area.index(index))
        padding = [by_area.index(index) for index in range(len(owners), anchor_count)]
        return _LevelAnchors([sizes[index] for index in by_area], padding)

    def _fill_output_conv(self, conv: Block, stride: float, anchor_count: int) -> None:
        """Copy the sources' output convolutions at this stride into the merged head's."""
        widths = self._feature_widths(stride)
        first_channel_of = dict(zip(widths, accumulate(widths.values(), initial=0), strict=False))
        column_count = _FIRST_CLASS_COLUMN + self._class_count
        weight = conv.weight.data.zero_().view(anchor_count, column_count, -1)
        bias = conv.bias.data.zero_().view(anchor_count, column_count)
        bias[:, _FIRST_CLASS_COLUMN:] = _ABSENT_CLASS_LOGIT
        for source in self._levels_at(stride):
            source_conv = source.head.module.m[source.level]
            anchors = source.branch.anchors[stride]
            source_weight = source_conv.weight.detach().to(weight).view(len(anchors), -1, source_conv.in_channels)
            source_bias = source_conv.bias.detach().to(bias).view(len(anchors), -1)

            merged_column_of = _map_columns(source.branch.classes)
            source_columns = list(merged_column_of)
            merged_rows = (torch.tensor(anchors)[:, None], torch.tensor(list(merged_column_of.values())))
            start = first_channel_of[source.feature_layer]
            weight[..., start : start + source_conv.in_channels][merged_rows] = source_weight[:, source_columns]
            bias[merged_rows] = source_bias[:, source_columns]

    def _join_features(self, stride: float) -> int:
        """Return the index of the layer with all the features at this stride, adding a Concat if there are several."""
        feature_layers = list(self._feature_widths(stride))
        if len(feature_layers) == 1:
            return feature_layers[0]
        return self._append(Concat.build(self._make), feature_layers, [1, "Concat", [1]], takes_list=True)

    def add_head(self) -> dict[float, list[int]]:
        """Add the Concats and the Detect. Return the indices of the padding anchors, by stride."""
        source_heads = [branch.network.head for branch in self.branches]
        strides = sorted({stride for source_head in source_heads for stride in source_head.strides})
        anchor_count = max(
            sum(source.head.candidates_per_cell for source in self._levels_at(stride)) for stride in strides
        )
        anchors = {stride: self._assign_anchors(stride, anchor_count) for stride in strides}
        inputs = [self._join_features(stride) for stride in strides]
        widths = [sum(self._feature_widths(stride).values()) for stride in strides]

        anchor_sizes = [anchors[stride].sizes for stride in strides]
        head = Head(Detect.build(self._make, widths, self._class_count, anchor_sizes))
        head.set_strides(torch.tensor(strides))
        for level, stride in enumerate(strides):
            self._fill_output_conv(head.module.m[level], stride, anchor_count)
            head.suppress_anchors(level, anchors[stride].padding)
        source_dtypes = {parameter.dtype for source in source_heads for parameter in source.module.parameters()}
        if source_dtypes == {torch.float16}:
            head.module.m.half()
        self._append(head.module, inputs, [1, "Detect", ["nc", "anchors"]], takes_list=True)
        return {stride: anchors[stride].padding for stride in strides if anchors[stride].padding}


def _map_columns(class_map: Sequence[int | None]) -> dict[int, int]:
    """Return the merged head's column for each column of a source's head that is kept."""
    columns = {column: column for column in range(_FIRST_CLASS_COLUMN)}
    for source_class, merged_class in enumerate(class_map):
        if merged_class is not None:
            columns[_FIRST_CLASS_COLUMN + source_class] = _FIRST_CLASS_COLUMN + merged_class
    return columns


def _set_root_attributes(network: Network, sources: Sequence[Network], names: list[str]) -> None:
    """Give the merged model its strides and names, and what its sources record of their training."""
    root = network.root
    deepest_stride = max(source.largest_stride or 0 for source in sources)
    root.stride = torch.tensor(sorted({*network.head.strides, deepest_stride}))
    root.names = names
    if len(names) == 1 and any(map(one_class.has_trained_class_row, sources)):
        setattr(root, one_class.KEPT_ONE_CLASS, True)
    if any(source.head.classes == 1 or one_class.has_saturated_row(source) for source in sources):
        setattr(root, one_class.HAD_ONE_CLASS, True)
    size = sources[0].trained_size
    if size and all(source.trained_size == size for source in sources):
        trained_size.record(root, size)


def build_merged_model(sources: Sequence[Network], classes: MergedClasses, dialect: Dialect) -> MergedModel:
    """Build one model that predicts what all the sources do. Each is stock, with a yaml in this dialect."""
    merger = _Merger(sources, classes, dialect)
    for branch in merger.branches:
        merger.add_branch(branch)
    backbone_length = len(merger.rows)
    padding_anchors = merger.add_head()

    first = sources[0]
    config: dict[str, Any] = {
        "nc": len(classes.names),
        "ch": first.channels,
        "depth_multiple": 1.0,
        "width_multiple": 1.0,
    }
    if first.default_activation != SILU:
        config["activation"] = first.default_activation.yaml_text
    config["anchors"] = Head(merger.layers[-1]).yaml_anchors
    config["backbone"] = merger.rows[:backbone_length]
    config["head"] = merger.rows[backbone_length:]
    network = build.build_root(merger.layers, config, dialect)
    network.root.requires_grad_(False)
    _set_root_attributes(network, sources, classes.names)
    return MergedModel(network, merger.branches, padding_anchors)
