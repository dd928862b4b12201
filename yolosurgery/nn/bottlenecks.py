"""Bottlenecks, and the CSP blocks that run some beside a bypass."""

from typing import Any

import torch
from torch import nn

from yolosurgery.nn.activations import SILU, Activation
from yolosurgery.nn.block import COMMON, Block, class_name, pair, sequence
from yolosurgery.nn.convs import ACT, CONV, CONV2D, NORM, TWO_CONVS, GhostConv, conv
from yolosurgery.nn.full_bottleneck import FullBottleneck
from yolosurgery.nn.pools import SPP
from yolosurgery.nn.rows import Builder, Dialect, Speller, size
from yolosurgery.nn.stock import NEVER, Flow, Kind, Stock, a, added, flag, kind_of, run_of, stacked, through
from yolosurgery.nn.torch_layers import BatchNorm2d, Conv2d
from yolosurgery.nn.transformers import TransformerBlock

THREE_CONVS = {**TWO_CONVS, "cv3": CONV}


def _expansion(hidden: Block, last: Block) -> float:
    """A row's `e`. The product is rounded down, so a ratio that floats hold badly could lose a channel."""
    ratios = (round((hidden.out_channels + slack) / last.out_channels, 5) for slack in (0, 0.5))
    return next(e for e in ratios if int(last.out_channels * e) == hidden.out_channels)


def _bottleneck(
    make: Builder, c1: int, c2: int, add: bool = True, g: int = 1, k: Any = (3, 3), e: float = 0.5
) -> Block:
    hidden = int(c2 * float(e))
    first, second = conv(make, c1, hidden, k[0]), conv(make, hidden, c2, k[1], g=g)
    return make.block(Bottleneck, cv1=first, cv2=second, add=bool(add) and c1 == c2)


class Bottleneck(Stock):
    parts, settings, row_follows_input = {**TWO_CONVS, "add": flag}, ("add",), True

    def forward(self, x: Flow) -> Flow:
        y = through(x, self.cv1, self.cv2)
        return added(x, y) if self.add else y

    def free_widths(self) -> list[list[Block | None]]:
        return [[None, self.cv2.conv], [self.cv1.conv]]

    @classmethod
    def build(cls, make: Builder, c1: int, c2: int, add: bool = True, g: int = 1, *rest: Any) -> Block:
        """ultralytics' rows give the kernels too."""
        rest = rest if make.dialect.is_ultralytics else ((1, 3), *rest)
        return _bottleneck(make, c1, c2, add, g, *rest)

    def spell(self, write: Speller) -> tuple[int, str, list[Any]]:
        first, second = self.cv1.conv, self.cv2.conv
        kernels = [[size(first.kernel_size), size(second.kernel_size)]] if write.make.dialect.is_ultralytics else []
        arguments = [write.width(second.out_channels), bool(self.add), second.groups, *kernels]
        return write.count(follows_depth=True), "Bottleneck", [*arguments, _expansion(first, second)]

    def in_yolov5(self) -> Kind:
        return CrossConv if len(set(pair(self.cv1.conv.kernel_size))) > 1 else type(self)


class CrossConv(Bottleneck):
    homes, experimental_until, same_as, spell = COMMON, 6.2, "Bottleneck", Stock.spell
    fixes_input, free_widths = True, Stock.free_widths

    @classmethod
    def build(
        cls, make: Builder, c1: int, c2: int, k: int = 3, s: int = 1, g: int = 1, e: float = 1.0, add: bool = False
    ) -> Block:
        hidden = int(c2 * float(e))
        across, down = conv(make, c1, hidden, (1, k), (1, s)), conv(make, hidden, c2, (k, 1), (s, 1), g=g)
        return make.block(cls, cv1=across, cv2=down, add=bool(add) and c1 == c2)


class GhostBottleneck(Stock):
    parts = {"conv": run_of("GhostConv", "Conv", "DWConv", "Identity"), "shortcut": a("Sequential", "Identity")}
    since, experimental_until = 5.0, 6.0

    def forward(self, x: Flow) -> Flow:
        return added(through(x, self.shortcut), through(x, self.conv))

    @classmethod
    def build(cls, make: Builder, c1: int, c2: int, k: int = 3, s: int = 1) -> Block:
        half = c2 // 2
        middle: Block = conv(make, half, half, k, s, g=half, act=False) if s == 2 else nn.Identity()
        shortcut: Block = nn.Identity()
        if s == 2:
            shortcut = sequence(conv(make, c1, c1, k, s, g=c1, act=False), conv(make, c1, c2, act=False))
        main = sequence(GhostConv.build(make, c1, half), middle, GhostConv.build(make, half, c2, act=False))
        return make.block(cls, conv=main, shortcut=shortcut)


class Textbook(Stock):
    """Our own FullBottleneck."""

    name, homes, settings, scaled_from = "FullBottleneck", ("yolosurgery.nn",), ("add",), NEVER
    fixes_input = True
    parts = {**dict.fromkeys(THREE_CONVS, lambda unit: list(unit._modules) == ["conv", "bn", "act"]), "add": flag}

    def fits(self) -> bool:
        return all(CONV2D(unit.conv) and ACT(unit.act) for unit in self.children())

    def forward(self, x: Flow) -> Flow:
        y = through(x, self.cv1, self.cv2, self.cv3)
        return added(x, y) if self.add else y

    @classmethod
    def row_names(cls, dialect: Dialect) -> list[str]:
        return ["nn.FullBottleneck"]

    @classmethod
    def build(cls, make: Builder, channels: int, *rest: Any) -> Block:
        make.empty(channels, channels, 11)  # counts its weights against the limits
        with torch.device("meta"):
            block = FullBottleneck(channels, *rest)
        return block.to_empty(device="cpu")

    def spell(self, write: Speller) -> tuple[int, str, list[Any]]:
        activation = Activation.of(self.cv1.act)
        named = [] if activation == SILU else [activation.name.lower()]
        slope = [activation.slope] if activation.name == "LeakyReLU" else []
        arguments = [self.cv1.conv.out_channels, bool(self.add), *named, *slope]
        return write.count(follows_depth=True), "nn.FullBottleneck", arguments


class CrossStage(Stock, is_base=True):
    """Half of the channels go through `m`, and half round it."""

    takes_count = True

    def last(self) -> Block:
        return (self.cv4 if "cv4" in self._modules else self.cv3).conv

    def free_widths(self) -> list[list[Block | None]]:
        inner = [part for part in self.modules() if kind_of(part) is Conv2d and part is not self.last()]
        is_plain = run_of("Bottleneck", "CrossConv")(self.m) and len({part.out_channels for part in inner}) == 1
        return [[self.last()], *([inner] if is_plain else [])] if self.takes_count else []

    def spell(self, write: Speller) -> tuple[int, str, list[Any]]:
        count, name, (width, *given) = super().spell(write)
        e = _expansion(self.cv1.conv, self.last())
        if not self.takes_count or (e == 0.5 and len(given) < 3):
            return count, name, [width, *given]
        return count, name, [width, *given[:2], *[True, 1][len(given) :], e]

    def label(self) -> str:
        return f"{self.name} n={len(self.m)}" if class_name(self.m) == "Sequential" else self.name


class C3(CrossStage):
    parts = {**THREE_CONVS, "m": lambda inner: run_of("Bottleneck")(inner) or a("SPP")(inner)}

    def forward(self, x: Flow) -> Flow:
        return through(stacked(through(x, self.cv1, self.m), through(x, self.cv2)), self.cv3)

    @classmethod
    def inner(cls, make: Builder, c: int, n: Any, add: bool, g: int) -> Block:
        return sequence(*(_bottleneck(make, c, c, add, g, (1, 3), 1.0) for _ in range(n)))

    @classmethod
    def build(cls, make: Builder, c1: int, c2: int, n: Any = 1, add: bool = True, g: int = 1, e: float = 0.5) -> Block:
        hidden = int(c2 * float(e))
        convs = {"cv1": conv(make, c1, hidden), "cv2": conv(make, c1, hidden), "cv3": conv(make, 2 * hidden, c2)}
        return make.block(cls, **convs, m=cls.inner(make, hidden, n, add, g))

    def in_yolov5(self) -> Kind:
        return C3SPP if class_name(self.m) == "SPP" else type(self)


class C3x(C3):
    parts, scaled_from, since = {**THREE_CONVS, "m": run_of("CrossConv", "Bottleneck")}, 6.2, 6.2

    @classmethod
    def inner(cls, make: Builder, c: int, n: int, add: bool, g: int) -> Block:
        return sequence(*(CrossConv.build(make, c, c, 3, 1, g, 1.0, add) for _ in range(n)))


class C3Ghost(C3):
    parts, since = {**THREE_CONVS, "m": run_of("GhostBottleneck")}, 6.0

    @classmethod
    def inner(cls, make: Builder, c: int, n: int, add: bool, g: int) -> Block:
        return sequence(*(GhostBottleneck.build(make, c, c) for _ in range(n)))


class C3TR(C3):
    parts, since = {**THREE_CONVS, "m": a("TransformerBlock")}, 5.0

    @classmethod
    def inner(cls, make: Builder, c: int, n: int, add: bool, g: int) -> Block:
        return TransformerBlock.build(make, c, n)


class C3SPP(C3):
    parts, since, takes_count, same_as = {**THREE_CONVS, "m": a("SPP")}, 6.0, False, "C3"

    @classmethod
    def inner(cls, make: Builder, c: int, n: Any, add: bool, g: int) -> Block:
        return SPP.build(make, c, c, n)

    @classmethod
    def build(cls, make: Builder, c1: int, c2: int, k: Any = (5, 9, 13), n: int = 1, *rest: Any) -> Block:
        return super().build(make, c1, c2, k, *rest)


class BottleneckCSP(CrossStage):
    parts = {"cv1": CONV, "cv2": CONV2D, "cv3": CONV2D, "cv4": CONV, "bn": NORM, "act": ACT, "m": run_of("Bottleneck")}

    def forward(self, x: Flow) -> Flow:
        branches = through(x, self.cv1, self.m, self.cv3), through(x, self.cv2)
        return through(stacked(*branches), self.bn, self.act, self.cv4)

    @classmethod
    def build(cls, make: Builder, c1: int, c2: int, n: int = 1, add: bool = True, g: int = 1, e: float = 0.5) -> Block:
        hidden = int(c2 * float(e))
        bare = {name: Conv2d.build(make, c, hidden, 1, bias=False) for name, c in (("cv2", c1), ("cv3", hidden))}
        ending = {"cv4": conv(make, 2 * hidden, c2), "bn": BatchNorm2d.build(make, 2 * hidden), "act": nn.SiLU()}
        return make.block(cls, cv1=conv(make, c1, hidden), **bare, **ending, m=C3.inner(make, hidden, n, add, g))


class CrossCSP(BottleneckCSP):
    name, homes, parts, has_row = "C3", COMMON, {**BottleneckCSP.parts, "m": run_of("CrossConv")}, False
    label = Stock.label

    def missing_from(self, release: float) -> str:
        return "the C3 of v2.0 to v3.1"
