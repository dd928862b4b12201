"""Bottlenecks, and the CSP blocks that run some beside a bypass."""

from typing import Any

import torch
from torch import nn

from yolosurgery.nn.activations import SILU, Activation
from yolosurgery.nn.block import COMMON_MODULES, Block, Conv2dLike, ConvLike, as_pair, class_name, make_sequential
from yolosurgery.nn.convs import THREE_CONVS, TWO_CONVS, GhostConv, build_conv, is_batch_norm, is_conv, is_conv2d
from yolosurgery.nn.full_bottleneck import FullBottleneck
from yolosurgery.nn.pools import SPP
from yolosurgery.nn.row_types import Dialect, PartBuilder, RowBody, RowWriter, to_row_size
from yolosurgery.nn.stock import (
    NEVER,
    Kind,
    MapOrWidth,
    Stock,
    add_maps,
    concat_maps,
    is_a,
    is_flag,
    is_module,
    is_sequence_of,
    kind_of,
    run_through,
)
from yolosurgery.nn.torch_layers import BatchNorm2d, Conv2d
from yolosurgery.nn.transformers import TransformerBlock

_YOLOV5_KERNELS = (1, 3)  # of a Bottleneck's two Convs


def _expansion_ratio(hidden: Conv2dLike, output: Conv2dLike) -> float:
    """Return the `e` for a row, such that `int(output channels * e)` gives the hidden channels.

    The product is rounded down, so the plain ratio could lose a channel. Half a channel more is then added.
    """
    ratios = (round((hidden.out_channels + slack) / output.out_channels, 5) for slack in (0, 0.5))
    return next(ratio for ratio in ratios if int(output.out_channels * ratio) == hidden.out_channels)


def _build_bottleneck(
    make: PartBuilder, c1: int, c2: int, shortcut: bool = True, g: int = 1, k: Any = (3, 3), e: float = 0.5
) -> Block:
    """Build a Bottleneck from the arguments that it takes in ultralytics."""
    hidden = int(c2 * float(e))
    cv1 = build_conv(make, c1, hidden, k[0])
    cv2 = build_conv(make, hidden, c2, k[1], g=g)
    return make.block(Bottleneck, cv1=cv1, cv2=cv2, add=bool(shortcut) and c1 == c2)


class Bottleneck(Stock):
    """Two Convs, with a residual if `add` is set."""

    parts = {**TWO_CONVS, "add": is_flag}
    settings = ("add",)
    row_follows_input = True

    cv1: ConvLike
    cv2: ConvLike
    add: bool

    def forward(self, x: MapOrWidth) -> MapOrWidth:
        y = run_through(x, self.cv1, self.cv2)
        return add_maps(x, y) if self.add else y

    def free_widths(self) -> list[list[Block | None]]:
        return [[None, self.cv2.conv], [self.cv1.conv]]

    @classmethod
    def build(cls, make: PartBuilder, c1: int, c2: int, shortcut: bool = True, g: int = 1, *rest: Any) -> Block:
        # Only ultralytics' rows give the kernels, which come before `e`.
        if not make.dialect.is_ultralytics:
            rest = (_YOLOV5_KERNELS, *rest)
        return _build_bottleneck(make, c1, c2, shortcut, g, *rest)

    def to_row(self, writer: RowWriter) -> RowBody:
        first = self.cv1.conv
        second = self.cv2.conv
        arguments: list[Any] = [writer.written_width(second.out_channels), bool(self.add), second.groups]
        if writer.builder.dialect.is_ultralytics:
            arguments.append([to_row_size(first.kernel_size), to_row_size(second.kernel_size)])
        arguments.append(_expansion_ratio(first, second))
        return RowBody(writer.written_number(follows_depth=True), "Bottleneck", arguments)

    def in_yolov5(self) -> Kind:
        has_oblong_kernel = len(set(as_pair(self.cv1.conv.kernel_size))) > 1
        return CrossConv if has_oblong_kernel else type(self)


class CrossConv(Bottleneck):
    """A Bottleneck of a 1×k and a k×1 Conv."""

    python_modules = COMMON_MODULES
    fixes_input = True
    experimental_until = 6.2
    same_as = "Bottleneck"

    def free_widths(self) -> list[list[Block | None]]:
        return []

    @classmethod
    def build(
        cls,
        make: PartBuilder,
        c1: int,
        c2: int,
        k: int = 3,
        s: int = 1,
        g: int = 1,
        e: float = 1.0,
        shortcut: bool = False,
    ) -> Block:
        hidden = int(c2 * float(e))
        horizontal = build_conv(make, c1, hidden, (1, k), (1, s))
        vertical = build_conv(make, hidden, c2, (k, 1), (s, 1), g=g)
        return make.block(cls, cv1=horizontal, cv2=vertical, add=bool(shortcut) and c1 == c2)

    def to_row(self, writer: RowWriter) -> RowBody:
        return Stock.to_row(self, writer)  # its arguments are not a Bottleneck's


class GhostBottleneck(Stock):
    """GhostNet's bottleneck: two GhostConvs and a residual. At stride 2, each branch has a depthwise Conv too."""

    parts = {
        "conv": is_sequence_of("GhostConv", "Conv", "DWConv", "Identity"),
        "shortcut": is_a("Sequential", "Identity"),
    }
    since = 5.0
    experimental_until = 6.0

    conv: Block
    shortcut: Block

    def forward(self, x: MapOrWidth) -> MapOrWidth:
        return add_maps(run_through(x, self.shortcut), run_through(x, self.conv))

    @classmethod
    def build(cls, make: PartBuilder, c1: int, c2: int, k: int = 3, s: int = 1) -> Block:
        half = c2 // 2
        downsample: Block = nn.Identity()
        shortcut: Block = nn.Identity()
        if s == 2:
            downsample = build_conv(make, half, half, k, s, g=half, act=False)
            shortcut = make_sequential(
                build_conv(make, c1, c1, k, s, g=c1, act=False), build_conv(make, c1, c2, act=False)
            )
        main = make_sequential(GhostConv.build(make, c1, half), downsample, GhostConv.build(make, half, c2, act=False))
        return make.block(cls, conv=main, shortcut=shortcut)


def _is_conv_bn_act(value: Any) -> bool:
    return list(value._modules) == ["conv", "bn", "act"]


class FullBottleneckKind(Stock):
    """The kind of our own `FullBottleneck`."""

    name = "FullBottleneck"
    python_modules = ("yolosurgery.nn",)
    ultralytics_file = None
    parts = {"cv1": _is_conv_bn_act, "cv2": _is_conv_bn_act, "cv3": _is_conv_bn_act, "add": is_flag}
    settings = ("add",)
    scaled_since = NEVER
    fixes_input = True

    cv1: ConvLike
    cv2: ConvLike
    cv3: ConvLike
    add: bool

    def is_consistent(self) -> bool:
        return all(is_conv2d(child.conv) and is_module(child.act) for child in self.children())

    def forward(self, x: MapOrWidth) -> MapOrWidth:
        y = run_through(x, self.cv1, self.cv2, self.cv3)
        return add_maps(x, y) if self.add else y

    @classmethod
    def row_names(cls, dialect: Dialect) -> list[str]:
        return ["nn.FullBottleneck"]

    @classmethod
    def build(cls, make: PartBuilder, channels: int, *rest: Any) -> Block:
        kernel_taps = 1 + 9 + 1
        make.empty_parameter(channels, channels, kernel_taps)  # counts its weights against the limits
        with torch.device("meta"):
            block = FullBottleneck(channels, *rest)
        return block.to_empty(device="cpu")

    def to_row(self, writer: RowWriter) -> RowBody:
        arguments: list[Any] = [self.cv1.conv.out_channels, bool(self.add)]
        activation = Activation.of(self.cv1.act)
        if activation != SILU:
            arguments.append(activation.name.lower())
        if activation.name == "LeakyReLU":
            arguments.append(activation.slope)
        return RowBody(writer.written_number(follows_depth=True), "nn.FullBottleneck", arguments)


class CrossStage(Stock, is_base=True):
    """A cross-stage partial (CSP) block: half of the channels go through `m`, and half bypass it."""

    takes_count = True

    cv1: ConvLike

    def output_conv(self) -> Conv2dLike:
        """Return the convolution that merges the two halves."""
        last = self.cv4 if "cv4" in self._modules else self.cv3
        return last.conv

    def free_widths(self) -> list[list[Block | None]]:
        if not self.takes_count:
            return []
        output = self.output_conv()
        hidden = [part for part in self.modules() if kind_of(part) is Conv2d and part is not output]
        repeats_bottlenecks = is_sequence_of("Bottleneck", "CrossConv")(self.m)
        if repeats_bottlenecks and len({part.out_channels for part in hidden}) == 1:
            return [[output], hidden]
        return [[output]]

    def bottlenecks(self) -> nn.Sequential | None:
        return self.m if self.takes_count and self.has_row and class_name(self.m) == "Sequential" else None

    def to_row(self, writer: RowWriter) -> RowBody:
        row = super().to_row(writer)
        if (bottlenecks := self.bottlenecks()) is not None:
            row = row._replace(number=writer.written_count(len(bottlenecks)))
        width, *given = row.arguments  # `given` is as much of [shortcut, g, e] as the old row had
        expansion = _expansion_ratio(self.cv1.conv, self.output_conv())
        is_default_expansion = expansion == 0.5 and len(given) < 3
        if is_default_expansion or not self.takes_count:
            return row._replace(arguments=[width, *given])
        shortcut = given[0] if len(given) > 0 else True
        groups = given[1] if len(given) > 1 else 1
        return row._replace(arguments=[width, shortcut, groups, expansion])

    def label(self) -> str:
        return f"{self.name} n={len(self.m)}" if class_name(self.m) == "Sequential" else self.name


class C3(CrossStage):
    """The CSP block with three Convs. In ultralytics, a C3SPP is a C3 too."""

    parts = {**THREE_CONVS, "m": lambda value: is_sequence_of("Bottleneck")(value) or is_a("SPP")(value)}

    cv2: ConvLike
    cv3: ConvLike

    def forward(self, x: MapOrWidth) -> MapOrWidth:
        main = run_through(x, self.cv1, self.m)
        bypass = run_through(x, self.cv2)
        return run_through(concat_maps(main, bypass), self.cv3)

    @classmethod
    def build_inner(cls, make: PartBuilder, channels: int, n: Any, shortcut: bool, g: int) -> Block:
        """Build `m`, which is all that the variants of C3 change."""
        bottlenecks = [
            _build_bottleneck(make, channels, channels, shortcut, g, _YOLOV5_KERNELS, e=1.0) for _ in range(n)
        ]
        return make_sequential(*bottlenecks)

    @classmethod
    def build(
        cls, make: PartBuilder, c1: int, c2: int, n: Any = 1, shortcut: bool = True, g: int = 1, e: float = 0.5
    ) -> Block:
        hidden = int(c2 * float(e))
        return make.block(
            cls,
            cv1=build_conv(make, c1, hidden),
            cv2=build_conv(make, c1, hidden),
            cv3=build_conv(make, 2 * hidden, c2),
            m=cls.build_inner(make, hidden, n, shortcut, g),
        )

    def in_yolov5(self) -> Kind:
        return C3SPP if class_name(self.m) == "SPP" else type(self)


class C3x(C3):
    """A C3 of CrossConvs."""

    parts = {**THREE_CONVS, "m": is_sequence_of("CrossConv", "Bottleneck")}
    scaled_since = 6.2
    since = 6.2

    @classmethod
    def build_inner(cls, make: PartBuilder, channels: int, n: int, shortcut: bool, g: int) -> Block:
        return make_sequential(*(CrossConv.build(make, channels, channels, g=g, shortcut=shortcut) for _ in range(n)))


class C3Ghost(C3):
    """A C3 of GhostBottlenecks."""

    parts = {**THREE_CONVS, "m": is_sequence_of("GhostBottleneck")}
    since = 6.0

    @classmethod
    def build_inner(cls, make: PartBuilder, channels: int, n: int, shortcut: bool, g: int) -> Block:
        return make_sequential(*(GhostBottleneck.build(make, channels, channels) for _ in range(n)))


class C3TR(C3):
    """A C3 with a transformer in place of its Bottlenecks."""

    parts = {**THREE_CONVS, "m": is_a("TransformerBlock")}
    since = 5.0

    @classmethod
    def build_inner(cls, make: PartBuilder, channels: int, n: int, shortcut: bool, g: int) -> Block:
        return TransformerBlock.build(make, channels, n)


class C3SPP(C3):
    """A C3 with an SPP in place of its Bottlenecks."""

    parts = {**THREE_CONVS, "m": is_a("SPP")}
    takes_count = False
    since = 6.0
    same_as = "C3"

    @classmethod
    def build_inner(cls, make: PartBuilder, channels: int, n: Any, shortcut: bool, g: int) -> Block:
        return SPP.build(make, channels, channels, k=n)

    @classmethod
    def build(cls, make: PartBuilder, c1: int, c2: int, k: Any = (5, 9, 13), n: int = 1, *rest: Any) -> Block:
        # `n` has no effect in YOLOv5, so the pools' sizes take its place on the way to `build_inner`.
        return super().build(make, c1, c2, k, *rest)


class BottleneckCSP(CrossStage):
    """The CSP block that C3 replaced. Its two halves end in bare convolutions, and share one BatchNorm."""

    parts = {
        "cv1": is_conv,
        "cv2": is_conv2d,
        "cv3": is_conv2d,
        "cv4": is_conv,
        "bn": is_batch_norm,
        "act": is_module,
        "m": is_sequence_of("Bottleneck"),
    }

    cv2: Conv2dLike
    cv3: Conv2dLike
    cv4: ConvLike
    bn: Block
    act: Block

    def forward(self, x: MapOrWidth) -> MapOrWidth:
        main = run_through(x, self.cv1, self.m, self.cv3)
        bypass = run_through(x, self.cv2)
        return run_through(concat_maps(main, bypass), self.bn, self.act, self.cv4)

    @classmethod
    def build(
        cls, make: PartBuilder, c1: int, c2: int, n: int = 1, shortcut: bool = True, g: int = 1, e: float = 0.5
    ) -> Block:
        hidden = int(c2 * float(e))
        kernels = (3, 3) if make.dialect.is_ultralytics else _YOLOV5_KERNELS
        bottlenecks = [_build_bottleneck(make, hidden, hidden, shortcut, g, kernels, e=1.0) for _ in range(n)]
        return make.block(
            cls,
            cv1=build_conv(make, c1, hidden),
            cv2=Conv2d.build(make, c1, hidden, 1, bias=False),
            cv3=Conv2d.build(make, hidden, hidden, 1, bias=False),
            cv4=build_conv(make, 2 * hidden, c2),
            bn=BatchNorm2d.build(make, 2 * hidden),
            act=nn.SiLU(),
            m=make_sequential(*bottlenecks),
        )


class CrossCSP(BottleneckCSP):
    """A BottleneckCSP of CrossConvs, which v2.0 to v3.1 called C3."""

    name = "C3"
    python_modules = COMMON_MODULES
    parts = {**BottleneckCSP.parts, "m": is_sequence_of("CrossConv")}
    has_row = False

    def label(self) -> str:
        return class_name(self.module)

    def missing_from(self, release: float) -> str:
        return "the C3 of v2.0 to v3.1"
