"""Several detectors as one stock model: an Identity hands the image to each one's layers, and one Detect reads all.

On each level, a Concat joins the streams' features, and the head has every source's anchors. An anchor's rows are its
source's, with zeros for the other streams' channels, and with the other sources' classes far below zero.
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
from yolosurgery.model.copies import clone, like
from yolosurgery.model.head import Head
from yolosurgery.model.network import IMAGE, Network
from yolosurgery.nn.activations import SILU, Activation
from yolosurgery.nn.block import Block
from yolosurgery.nn.heads import Detect
from yolosurgery.nn.joins import Concat
from yolosurgery.nn.rows import Builder, Dialect
from yolosurgery.nn.stock import structure
from yolosurgery.nn.yolo_activations import is_activation
from yolosurgery.transfer.merged_classes import MergedClasses
from yolosurgery.yamls import build
from yolosurgery.yamls.parser import Parser, Row, rows_of

_ABSENT = -12.0  # the logit of a class that an anchor's source lacks: a score of 6e-6


@dataclass
class MergedBranch:
    """What became of one source."""

    network: Network
    classes: list[int | None]  # its own, among the merged model's; None for one that is dropped
    layers: list[int] = field(default_factory=list)  # likewise, without its head
    shared: list[int] = field(default_factory=list)  # its own numbers for those that an earlier source has too
    nearly_shared: list[int] = field(default_factory=list)  # those that differ only in their BatchNorm statistics
    anchors: dict[float, list[int]] = field(default_factory=dict)


class Merged(NamedTuple):
    network: Network
    streams: list[MergedBranch]
    padding: dict[float, list[int]]  # the anchors that only fill a level up

    def interface(self, stream: MergedBranch) -> Interface:
        own, count = {new: old for old, new in enumerate(stream.classes)}, stream.network.head.candidates_per_cell
        anchors = dict.fromkeys(stream.anchors, range(count)), stream.anchors
        return Interface([own.get(index) for index in range(len(self.network.names))], anchors, self.padding)


def names_of(network: Network) -> list[str]:
    return network.names[: network.head.classes]


def _are_equal(a: dict[str, Tensor], b: dict[str, Tensor]) -> bool:
    names = [name for name in a if not name.endswith("num_batches_tracked")]
    return a.keys() == b.keys() and all(torch.equal(a[name].cpu().double(), b[name].cpu().double()) for name in names)


def _have_equal_weights(a: Block, b: Block) -> bool:
    def outline(layer: Block) -> object:
        acts = [Activation.of(part) for _, part in layer.named_modules(remove_duplicate=False) if is_activation(part)]
        return structure(layer), acts, [vars(part).get("eps") for part in layer.modules() if "eps" in vars(part)]

    return outline(a) == outline(b) and _are_equal(dict(a.named_parameters()), dict(b.named_parameters()))


def _unscaled_rows(network: Network, dialect: Dialect) -> list[Row]:
    """For a yaml whose two multiples are 1."""
    parser, rows = Parser(network.yaml or {}, dialect), []
    for origin, count, name, arguments in rows_of(network.yaml or {}):
        kind = parser.kind([origin, count, name, arguments])
        if kind and kind.is_scaled(dialect.release) and not kind.takes_list:
            with suppress(ValueError, IndexError):  # such a row builds nothing, which the report says
                arguments = [parser.make.scaled_width(arguments[0]), *arguments[1:]]
        rows.append([origin, parser.scaled_count(count), name, arguments])
    return rows


class _Merger:
    def __init__(self, sources: Sequence[Network], classes: MergedClasses, dialect: Dialect) -> None:
        self.make, self.dialect = Builder(dialect, SILU), dialect
        self.names = classes.names
        self.streams = [MergedBranch(*each) for each in zip(sources, classes.of_sources, strict=True)]
        self.layers: list[Block] = []
        self.rows: list[Row] = []
        self.inputs: list[list[int]] = []
        self.append(nn.Identity(), [IMAGE], [1, "nn.Identity", []])

    def append(self, layer: Block, inputs: list[int], row: Sequence[Any], takes_list: bool = False) -> int:
        index = len(self.layers)
        origin = [-1 if n == index - 1 else n for n in inputs] if takes_list else inputs[0] - index
        self.layers.append(build.label(layer, index, origin))
        self.rows.append([origin, *row])
        self.inputs.append(inputs)
        return index

    def add_layers(self, stream: MergedBranch) -> None:
        network, earlier = stream.network, range(len(self.layers))
        for index, (layer, row) in enumerate(
            zip(network.layers[:-1], _unscaled_rows(network, self.dialect), strict=False)
        ):
            inputs = [0 if source == IMAGE else stream.layers[source] for source in network.sources(index)]
            if index == 0 and type(layer) is nn.Identity:  # it is a merged model itself
                stream.layers.append(0)
                continue
            alike = [n for n in earlier if n not in stream.layers and _have_equal_weights(self.layers[n], layer)]
            same = (
                n
                for n in alike
                if self.inputs[n] == inputs and _are_equal(self.layers[n].state_dict(), layer.state_dict())
            )
            if (twin := next(same, None)) is not None:
                stream.shared.append(index)
            elif alike and any(True for _ in layer.parameters()):
                stream.nearly_shared.append(index)
            own = clone(layer, lambda tensor: like(tensor, tensor.detach().cpu()))
            stream.layers.append(
                self.append(own, inputs, row[1:], not isinstance(layer.f, int)) if twin is None else twin
            )

    def _features(self, stride: float) -> dict[int, int]:
        """The layers that the sources read on one level, with their widths."""
        features = {}
        for stream, level in self._having(stride):
            network = stream.network
            features[stream.layers[network.sources(len(network.layers) - 1)[level]]] = network.head.input_widths[level]
        return features

    def _having(self, stride: float) -> list[tuple[MergedBranch, int]]:
        return [(s, s.network.head.strides.index(stride)) for s in self.streams if stride in s.network.head.strides]

    def _anchors(self, stride: float, count: int) -> tuple[list[list[float]], list[int]]:
        """By area, which is the order that YOLOv5 checks. Also gives the places of those that only fill it up."""
        owners = [
            (stream, n) for stream, _ in self._having(stride) for n in range(stream.network.head.candidates_per_cell)
        ]
        sizes_by_level = [stream.network.head.listed_anchors[level] for stream, level in self._having(stride)]
        sizes = [level[n : n + 2] for level in sizes_by_level for n in range(0, len(level), 2)]
        sizes = list(islice(cycle(sizes), count))
        order = sorted(range(count), key=lambda n: sizes[n][0] * sizes[n][1])
        for n, (stream, _) in enumerate(owners):
            stream.anchors.setdefault(stride, []).append(order.index(n))
        return [sizes[n] for n in order], [order.index(n) for n in range(len(owners), count)]

    def _fill(self, conv: Block, stride: float, count: int) -> None:
        features = self._features(stride)
        starts = dict(zip(features, accumulate(features.values(), initial=0), strict=False))
        weight, bias = conv.weight.data.zero_().view(count, 5 + len(self.names), -1), conv.bias.data.view(count, -1)
        bias.zero_()[:, 5:] = _ABSENT
        for stream, level in self._having(stride):
            network, own = stream.network, stream.network.head.module.m[level]
            start = starts[stream.layers[network.sources(len(network.layers) - 1)[level]]]
            anchors = stream.anchors[stride]
            columns = {n: n for n in range(5)}  # from the source's to the merged head's
            columns.update((5 + old, 5 + new) for old, new in enumerate(stream.classes) if new is not None)
            rows = torch.tensor(anchors)[:, None], torch.tensor(list(columns.values()))
            own_weight = own.weight.detach().to(weight).view(len(anchors), -1, own.in_channels)
            weight[..., start : start + own.in_channels][rows] = own_weight[:, list(columns)]
            bias[rows] = own.bias.detach().to(bias).view(len(anchors), -1)[:, list(columns)]

    def add_head(self) -> dict[float, list[int]]:
        strides = sorted({stride for stream in self.streams for stride in stream.network.head.strides})
        count = max(sum(s.network.head.candidates_per_cell for s, _ in self._having(stride)) for stride in strides)
        levels, inputs = {stride: self._anchors(stride, count) for stride in strides}, []
        for features in map(self._features, strides):
            joined = list(features)
            inputs.append(
                self.append(Concat.build(self.make), joined, [1, "Concat", [1]], True) if joined[1:] else joined[0]
            )
        widths = [sum(self._features(stride).values()) for stride in strides]
        head = Head(Detect.build(self.make, widths, len(self.names), [sizes for sizes, _ in levels.values()]))
        head.set_strides(torch.tensor(strides))
        for level, stride in enumerate(strides):
            self._fill(head.module.m[level], stride, count)
            head.silence(level, levels[stride][1])
        if all(p.dtype == torch.float16 for stream in self.streams for p in stream.network.head.module.parameters()):
            head.module.m.half()
        self.append(head.module, inputs, [1, "Detect", ["nc", "anchors"]], True)
        return {stride: padding for stride, (_, padding) in levels.items() if padding}


def merged_model(sources: Sequence[Network], classes: MergedClasses, dialect: Dialect) -> Merged:
    """Each source is stock, with a yaml in this dialect."""
    merger, first = _Merger(sources, classes, dialect), sources[0]
    for stream in merger.streams:
        merger.add_layers(stream)
    backbone, padding = len(merger.rows), merger.add_head()
    config: dict[str, Any] = {
        "nc": len(merger.names),
        "ch": first.channels,
        "depth_multiple": 1.0,
        "width_multiple": 1.0,
    }
    config |= {} if first.usual_activation == SILU else {"activation": first.usual_activation.spelling}
    config |= {
        "anchors": Head(merger.layers[-1]).listed_anchors,
        "backbone": merger.rows[:backbone],
        "head": merger.rows[backbone:],
    }
    network = build.around(merger.layers, config, dialect)
    network.root.requires_grad_(False)
    deepest = max(source.largest_stride or 0 for source in sources)
    network.root.stride = torch.tensor(sorted({*network.head.strides, deepest}))
    network.root.names = merger.names
    if len(merger.names) == 1 and any(map(one_class.has_scoring_row, sources)):
        setattr(network.root, one_class.MARK, True)
    if any(source.head.classes == 1 or one_class.has_saturated_row(source) for source in sources):
        setattr(network.root, one_class.WAS_ALONE, True)
    if first.trained_size and all(source.trained_size == first.trained_size for source in sources):
        trained_size.record(network.root, first.trained_size)
    return Merged(network, merger.streams, padding)
