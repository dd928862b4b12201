"""Conv, and the blocks that are little more than a convolution."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_weights

from yolosurgery.nn.activations import IDENTITY, Activation
from yolosurgery.nn.block import COMMON, Block, ConvBlock, norm_of, pair
from yolosurgery.nn.class_probes import probe_of
from yolosurgery.nn.phases import Order
from yolosurgery.nn.precision import in_fp64
from yolosurgery.nn.rows import Builder, Speller, kernel_label, size
from yolosurgery.nn.stock import (
    NEVER,
    Flow,
    Stock,
    Width,
    a,
    added,
    any_module,
    anything,
    as_stock,
    run_of,
    stacked,
    through,
)
from yolosurgery.nn.torch_layers import GEOMETRY, BatchNorm2d, Conv2d, Convolution, ConvTranspose2d

CONV, CONV2D, NORM, ACT = a("Conv", "DWConv"), a("Conv2d"), a("BatchNorm2d", "SyncBatchNorm"), any_module
TWO_CONVS = {"cv1": CONV, "cv2": CONV}


def same_padding(kernel: Any, dilation: Any = 1) -> tuple[int, ...]:
    return tuple((d * (k - 1) + 1) // 2 for k, d in zip(pair(kernel), pair(dilation), strict=True))


def conv(
    make: Builder, c1: int, c2: int, k: Any = 1, s: Any = 1, p: Any = None, g: int = 1, d: Any = 1, act: Any = True
) -> ConvBlock:
    inner = Conv2d.build(make, c1, c2, k, s, same_padding(k, d) if p is None else p, d, g, bias=False)
    return make.block(Conv, conv=inner, bn=BatchNorm2d.build(make, c2), act=make.act(act))


def folded(inner: Block, norm: Block | None) -> tuple[Tensor, Tensor]:
    """The weight and bias, in fp64, of one convolution that does the work of `inner` and then `norm`."""
    weight = in_fp64(inner.weight.detach())
    bias = weight.new_zeros(len(weight)) if inner.bias is None else in_fp64(inner.bias.detach())
    if norm is None:
        return weight, bias
    scale, shift = in_fp64(norm.weight.detach()), in_fp64(norm.bias.detach())
    statistics = in_fp64(norm.running_mean), in_fp64(norm.running_var)
    return fuse_conv_bn_weights(weight, bias, *statistics, norm.eps, scale, shift)


class Conv(Stock):
    parts = {"conv": CONV2D, "act": ACT}
    optional = {
        "bn": lambda value: value is None or NORM(value),
        "forward": lambda value: getattr(value, "__name__", None) in ("fuseforward", "forward_fuse"),
    }
    ultralytics_file = "conv"

    def fits(self) -> bool:
        return ("forward" in vars(self.module)) == (norm_of(self.module) is None)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        return self.act(x if norm_of(self.module) is None else self.bn(x))

    def width(self, x: Width) -> Width:
        return through(x, self.conv, *filter(None, [norm_of(self.module)]))

    def free_widths(self) -> list[list[Block | None]]:
        return [[self.conv]]

    def label(self) -> str:
        return f"{self.name} {kernel_label(self.conv)}"

    @classmethod
    def build(cls, make: Builder, *arguments: Any) -> Block:
        if not make.dialect.has_dilation and len(arguments) > 6:
            arguments = (*arguments[:6], 1, *arguments[6:])
        return conv(make, *arguments)

    def arguments(self, write: Speller, has_dilation: bool, always: int) -> list[Any]:
        """Those at their defaults are left off the end, but for the first `always`."""
        inner, own = self.conv, Activation.of(self.act).in_yaml
        act = True if own == write.make.activation else False if own == IDENTITY else own.spelling
        sizes = map(size, (inner.kernel_size, inner.stride, inner.padding))
        values: list[Any] = [write.width(inner.out_channels), *sizes, inner.groups, size(inner.dilation), act]
        defaults = [None, 1, 1, size(same_padding(inner.kernel_size, inner.dilation)), 1, 1, True]
        if not has_dilation:
            del values[5], defaults[5]
        while len(values) > always and values[-1] == defaults[len(values) - 1]:
            values.pop()
        return values

    def spell(self, write: Speller) -> tuple[int, str, list[Any]]:
        return write.count(), "Conv", self.arguments(write, write.make.dialect.has_dilation, always=3)

    def structure(self) -> object:
        """Fusing is looked through."""
        geometry = [pair(vars(self.conv).get(name)) for name in GEOMETRY]
        weight = getattr(self.conv, "weight", None)  # a spoiled file may lack it
        return "Conv", geometry, getattr(weight, "shape", None), Activation.of(self.act).in_yaml

    def missing_from(self, release: float) -> str | None:
        loses_it_in_fusing = release < 7 and norm_of(self.module) and pair(self.conv.dilation) != (1, 1)
        return "a dilated Conv" if loses_it_in_fusing else None


def conv_blocks(module: Block) -> Iterator[ConvBlock]:
    return (part for part in module.modules() if "act" in part._modules and isinstance(as_stock(part), Conv))


class DWConv(Conv):
    row_follows_input, fixes_input, free_widths = True, True, Stock.free_widths

    @classmethod
    def build(cls, make: Builder, c1: int, c2: int, k: Any = 1, s: Any = 1, *rest: Any) -> Block:
        rest = rest if make.dialect.has_dilation else (1, *rest)
        return make.block(cls, **conv(make, c1, c2, k, s, None, math.gcd(c1, c2), *rest)._modules)

    @classmethod
    def path_in(cls, release: float | None) -> tuple[str, str]:
        return Conv.path_in(release) if release and release < 6 else super().path_in(release)  # it was a function


class DWConvTranspose2d(Convolution):
    parts = {"weight": anything, "bias": anything}
    optional = dict.fromkeys([*vars(nn.ConvTranspose2d(1, 1, 1, device="meta")), "_padding_repeated_twice"], anything)
    settings, scaled_from, since, ultralytics_file = GEOMETRY, 6.2, 6.2, "conv"

    def forward(self, x: Tensor) -> Tensor:
        geometry = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return functional.conv_transpose2d(x, self.weight, self.bias, *geometry)

    @classmethod
    def build(cls, make: Builder, c1: int, c2: int, k: Any = 1, s: Any = 1, p: Any = 0, op: Any = 0) -> Block:
        block = make.block(cls)
        vars(block).update(vars(ConvTranspose2d.build(make, c1, c2, k, s, p, op, math.gcd(c1, c2))))
        return block


class Focus(Stock):
    parts, ultralytics_file = {"conv": CONV}, "conv"

    @property
    def order(self) -> Order:
        return probe_of(self.module).order

    def forward(self, x: Tensor, order: Order | None = None) -> Tensor:
        return self.conv((order or self.order).stacked(x))

    def width(self, x: Width) -> Width:
        return through(x and 4 * x, self.conv)

    def input_width(self) -> Width:
        return self.conv.conv.in_channels // 4

    def free_widths(self) -> list[list[Block | None]]:
        return [[self.conv.conv]]

    def label(self) -> str:
        return f"Focus {kernel_label(self.conv.conv)}"

    @classmethod
    def build(
        cls, make: Builder, c1: int, c2: int, k: Any = 1, s: Any = 1, p: Any = None, g: int = 1, act: Any = True
    ) -> Block:
        return make.block(cls, conv=conv(make, 4 * c1, c2, k, s, p, g, act=act))

    def spell(self, write: Speller) -> tuple[int, str, list[Any]]:
        return write.count(), "Focus", Conv(self.conv).arguments(write, has_dilation=False, always=2)


class GhostConv(Stock):
    parts, since, experimental_until, ultralytics_file = TWO_CONVS, 5.0, 6.0, "conv"

    def forward(self, x: Flow) -> Flow:
        half = through(x, self.cv1)
        return stacked(half, through(half, self.cv2))

    @classmethod
    def build(cls, make: Builder, c1: int, c2: int, k: int = 1, s: int = 1, g: int = 1, act: Any = True) -> Block:
        half = c2 // 2
        cheap = conv(make, half, half, 5, g=half, act=act)
        return make.block(cls, cv1=conv(make, c1, half, k, s, g=g, act=act), cv2=cheap)


class MixConv2d(Stock):
    homes, parts = COMMON, {"m": run_of("Conv2d"), "bn": NORM, "act": ACT}
    experimental_until, ultralytics_file, fixes_input = NEVER, None, True

    def adds_input(self) -> bool:
        """The release that dropped the residual also changed the activation, so the state tells."""
        return isinstance(self.act, nn.LeakyReLU)

    def forward(self, x: Flow) -> Flow:
        y = through(stacked(*(through(x, branch) for branch in self.m)), self.bn, self.act)
        return added(x, y) if self.adds_input() else y

    @classmethod
    def build(cls, make: Builder, c1: int, c2: int, k: Any = (1, 3), s: int = 1) -> Block:
        norm = BatchNorm2d.build(make, c2)
        shares = torch.linspace(0, len(k) - 1e-6, c2).long().bincount().tolist()
        branches: list[Any] = [
            Conv2d.build(make, c1, share, side, s, side // 2, g=math.gcd(c1, share), bias=False)
            for side, share in zip(k, shares, strict=True)
        ]
        return make.block(cls, m=nn.ModuleList(branches), bn=norm, act=nn.SiLU())

    def missing_from(self, release: float) -> str | None:
        is_as_there = self.adds_input() == (release < 6.1)
        return None if is_as_there else f"a MixConv2d {'with' if self.adds_input() else 'without'} a residual"


class ConvPlus(Stock):
    homes, parts, has_row, since = COMMON, {"cv1": CONV2D, "cv2": CONV2D}, False, NEVER

    def forward(self, x: Flow) -> Flow:
        return added(through(x, self.cv1), through(x, self.cv2))
