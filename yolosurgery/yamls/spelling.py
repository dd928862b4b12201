"""The row that would build a given layer. It is a proposal: the caller builds it to find out."""

import math
from collections.abc import Sequence
from typing import Any

from yolosurgery.nn.activations import IDENTITY, SILU, Activation
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.leaves import is_count, pair
from yolosurgery.nn.network import members
from yolosurgery.nn.stock import kind_of
from yolosurgery.nn.widths import width_out
from yolosurgery.yamls.constructors import same_padding
from yolosurgery.yamls.parser import HEADS, Parser, Row, module_name


def _size(value: Any) -> Any:
    rows, columns = pair(value)
    return rows if rows == columns else [rows, columns]


def _without_defaults(arguments: list[Any], defaults: list[Any]) -> list[Any]:
    while defaults and arguments[-1] == defaults[-1]:
        arguments, defaults = arguments[:-1], defaults[:-1]
    return arguments


class Speller:
    """Writes the rows for one layer's place. `former` is the row that stood there, whose numbers it prefers."""

    def __init__(self, parser: Parser, former: Row) -> None:
        self.parser = parser
        self.former = former

    def width(self, channels: int, former: Sequence[Any] = ()) -> int:
        """A written width that scales to `channels`."""
        parser = self.parser
        former = self.former[3][:1] if module_name(self.former) in parser.dialect.scaled else former
        exact = math.floor(channels / parser.width + 1e-9)
        # A multiple of the anchor count would stay unscaled for some number of classes, and fine-tuning
        # may choose that number. Widths round up, so one less gives the same layer.
        is_risky = parser.width != 1 and not parser.dialect.is_ultralytics and exact % 3 == 0
        candidates = [*former, *([exact - 1] if is_risky else []), exact, exact - 1, channels]
        return next((w for w in candidates if is_count(w) and parser.scaled_width(w) == channels), exact)

    def count(self, repeats: int) -> int:
        if repeats == 1 and module_name(self.former) != "C3":
            return 1
        guess = round(repeats / self.parser.depth)
        candidates = (self.former[1], guess, guess + 1, guess - 1)
        return next((n for n in candidates if n > 0 and self.parser.scaled_count(n) == repeats), repeats)

    def _activation(self, conv: Block) -> Any:
        activation = Activation.of(conv.act)
        if activation == self.parser.constructors.activation:
            return True
        return False if activation == IDENTITY else activation.spelling

    def _conv(self, block: Block, has_dilation: bool, always: int) -> list[Any]:
        conv = block.conv
        padding = _size(conv.padding)
        dilation = [_size(conv.dilation)] if has_dilation else []
        arguments = [self.width(conv.out_channels), _size(conv.kernel_size), _size(conv.stride), padding, conv.groups]
        defaults = [1, _size(same_padding(conv.kernel_size, conv.dilation)), 1, *([1] if has_dilation else []), True]
        return _without_defaults([*arguments, *dilation, self._activation(block)], defaults[always - 2 :])

    def _arguments(self, block: Block, kind: str | None) -> list[Any] | None:
        dialect = self.parser.dialect
        if kind in ("Conv", "DWConv"):
            return self._conv(block, dialect.has_dilation, always=3)
        if kind == "Focus":
            return self._conv(block.conv, False, always=2)
        if kind == "Bottleneck":
            first, second = block.cv1.conv, block.cv2.conv
            kernels = [[_size(first.kernel_size), _size(second.kernel_size)]] if dialect.is_ultralytics else []
            expansion = first.out_channels / second.out_channels
            return [self.width(second.out_channels), bool(block.add), second.groups, *kernels, expansion]
        if kind == "SPP":
            return [self.width(block.cv2.conv.out_channels), [_size(pool.kernel_size) for pool in block.m]]
        if kind == "SPPF":
            return [self.width(block.cv2.conv.out_channels), _size(block.m.kernel_size)]
        if kind == "nn.MaxPool2d":
            return [_size(block.kernel_size), _size(block.stride), _size(block.padding)]
        if kind == "Concat":
            return [block.d]
        if kind == "nn.ConvTranspose2d":
            is_scaled = kind in dialect.scaled
            widths = [self.width(block.out_channels)] if is_scaled else [block.in_channels, block.out_channels]
            sizes = map(_size, (block.kernel_size, block.stride, block.padding, block.output_padding))
            return [*widths, *sizes, block.groups, block.bias is not None]
        if kind == "FullBottleneck":
            activation = Activation.of(block.cv1.act)
            named = [] if activation == SILU else [activation.name.lower()]
            slope = [activation.slope] if activation.name == "LeakyReLU" else []
            return [block.cv1.conv.out_channels, bool(block.add), *named, *slope]
        return None

    def row(self, layer: Block) -> Row:
        """The number, module and arguments; `from` is left as it was."""
        block = members(layer)[0]
        kind, (origin, count, _, arguments) = kind_of(block), self.former
        spelled = self._arguments(block, kind)
        if spelled is not None:
            name = {"DWConv": "Conv", "FullBottleneck": "nn.FullBottleneck"}.get(kind or "", kind)
            is_repeated = kind in ("Bottleneck", "FullBottleneck") or len(members(layer)) > 1
            return [origin, self.count(len(members(layer))) if is_repeated else 1, name, spelled]
        # Any other kind keeps its row, of which only the class count or a width can have gone stale.
        name = module_name(self.former)
        if name == "Segment" and "npr" in vars(layer):
            return [origin, count, name, ["nc", *arguments[1:3], self.width(layer.npr, arguments[3:4])]]
        if name in HEADS:
            return [origin, count, name, ["nc", *arguments[1:]]]
        if name in self.parser.dialect.scaled and (channels := width_out(layer, [None])):
            return [origin, count, name, [self.width(channels), *arguments[1:]]]
        return self.former
