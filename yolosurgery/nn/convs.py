"""YOLOv5's Conv, and the blocks that are little more than a convolution."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_weights

from yolosurgery.nn.activations import IDENTITY, Activation
from yolosurgery.nn.block import COMMON_MODULES, Block, Conv2dLike, ConvBlock, ConvLike, as_pair, batch_norm_of
from yolosurgery.nn.class_probes import probe_of
from yolosurgery.nn.phases import PhaseOrder
from yolosurgery.nn.precision import to_fp64
from yolosurgery.nn.row_types import PartBuilder, RowBody, RowWriter, to_row_size
from yolosurgery.nn.stock import (
    NEVER,
    MapOrWidth,
    Stock,
    Width,
    add_maps,
    as_stock,
    concat_maps,
    is_a,
    is_anything,
    is_module,
    is_sequence_of,
    run_through,
)
from yolosurgery.nn.torch_layers import GEOMETRY, BatchNorm2d, Conv2d, Convolution, ConvTranspose2d, kernel_label

is_conv = is_a("Conv", "DWConv")
is_conv2d = is_a("Conv2d")
is_batch_norm = is_a("BatchNorm2d", "SyncBatchNorm")
TWO_CONVS = {"cv1": is_conv, "cv2": is_conv}
THREE_CONVS = {**TWO_CONVS, "cv3": is_conv}

_DILATION_POSITION = 6  # in Conv's arguments: c1, c2, k, s, p, g, d, act


def same_padding(kernel: Any, dilation: Any = 1) -> tuple[int, ...]:
    """Return the padding that keeps a feature map's size at stride 1, as YOLOv5's `autopad` does."""
    return tuple((d * (k - 1) + 1) // 2 for k, d in zip(as_pair(kernel), as_pair(dilation), strict=True))


def build_conv(
    make: PartBuilder, c1: int, c2: int, k: Any = 1, s: Any = 1, p: Any = None, g: int = 1, d: Any = 1, act: Any = True
) -> ConvBlock:
    """Build a Conv with uninitialised weights, from the arguments that it takes in v7.0."""
    padding = same_padding(k, d) if p is None else p
    conv2d = Conv2d.build(make, c1, c2, k, s, padding, d=d, g=g, bias=False)
    return make.block(Conv, conv=conv2d, bn=BatchNorm2d.build(make, c2), act=make.build_activation(act))


def fuse_conv_bn(conv2d: Block, norm: Block | None) -> tuple[Tensor, Tensor]:
    """Fuse a convolution with the BatchNorm after it, if any. Return the weight and the bias, in fp64."""
    weight = to_fp64(conv2d.weight.detach())
    bias = weight.new_zeros(len(weight)) if conv2d.bias is None else to_fp64(conv2d.bias.detach())
    if norm is None:
        return weight, bias
    scale = to_fp64(norm.weight.detach())
    shift = to_fp64(norm.bias.detach())
    mean = to_fp64(norm.running_mean)
    variance = to_fp64(norm.running_var)
    return fuse_conv_bn_weights(weight, bias, mean, variance, norm.eps, scale, shift)


class Conv(Stock):
    """A convolution, a BatchNorm and an activation. A fused one has no BatchNorm, and its `forward` is replaced."""

    parts = {"conv": is_conv2d, "act": is_module}
    optional_parts = {
        "bn": lambda value: value is None or is_batch_norm(value),
        "forward": lambda value: getattr(value, "__name__", None) in ("fuseforward", "forward_fuse"),
    }
    ultralytics_file = "conv"

    conv: Conv2dLike
    act: Block

    def is_consistent(self) -> bool:
        has_fused_forward = "forward" in vars(self.module)
        is_fused = batch_norm_of(self.module) is None
        return has_fused_forward == is_fused

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        if batch_norm_of(self.module) is not None:
            x = self.bn(x)
        return self.act(x)

    def width(self, x: Width) -> Width:
        width = run_through(x, self.conv)
        norm = batch_norm_of(self.module)
        return run_through(width, norm) if norm else width

    def free_widths(self) -> list[list[Block | None]]:
        return [[self.conv]]

    def label(self) -> str:
        return f"{self.name} {kernel_label(self.conv)}"

    @classmethod
    def build(cls, make: PartBuilder, *arguments: Any) -> Block:
        if not make.dialect.has_dilation and len(arguments) > _DILATION_POSITION:
            arguments = (*arguments[:_DILATION_POSITION], 1, *arguments[_DILATION_POSITION:])
        return build_conv(make, *arguments)

    def row_arguments(self, writer: RowWriter, has_dilation: bool, min_length: int) -> list[Any]:
        """Return the arguments of its row. Trailing defaults are left off, down to `min_length` arguments."""
        conv2d = self.conv
        default_padding = same_padding(conv2d.kernel_size, conv2d.dilation)
        values_and_defaults: list[tuple[Any, Any]] = [
            (writer.written_width(conv2d.out_channels), None),
            (to_row_size(conv2d.kernel_size), 1),
            (to_row_size(conv2d.stride), 1),
            (to_row_size(conv2d.padding), to_row_size(default_padding)),
            (conv2d.groups, 1),
        ]
        if has_dilation:
            values_and_defaults.append((to_row_size(conv2d.dilation), 1))
        values_and_defaults.append((self._act_argument(writer.builder.activation), True))

        while len(values_and_defaults) > min_length:
            value, default = values_and_defaults[-1]
            if value != default:
                break
            values_and_defaults.pop()
        return [value for value, _ in values_and_defaults]

    def _act_argument(self, yaml_default: Activation) -> bool | str:
        activation = Activation.of(self.act).yaml_equivalent
        if activation == yaml_default:
            return True
        if activation == IDENTITY:
            return False
        return activation.yaml_text

    def to_row(self, writer: RowWriter) -> RowBody:
        arguments = self.row_arguments(writer, writer.builder.dialect.has_dilation, min_length=3)
        return RowBody(writer.written_number(), "Conv", arguments)

    def structure(self) -> object:
        """Return a comparable value for all that a row decides. It is the same whether or not the Conv is fused."""
        geometry = [as_pair(vars(self.conv).get(name)) for name in GEOMETRY]
        weight = getattr(self.conv, "weight", None)  # a corrupt file may lack it
        return "Conv", geometry, getattr(weight, "shape", None), Activation.of(self.act).yaml_equivalent

    def missing_from(self, release: float) -> str | None:
        # Before v7.0, YOLOv5 drops the dilation when it fuses a Conv.
        if release < 7 and batch_norm_of(self.module) and as_pair(self.conv.dilation) != (1, 1):
            return "a dilated Conv"
        return None


def conv_blocks(module: Block) -> Iterator[ConvBlock]:
    """Yield every stock Conv and DWConv in a module, including the module itself."""
    return (part for part in module.modules() if "act" in part._modules and isinstance(as_stock(part), Conv))


class DWConv(Conv):
    """A depthwise Conv, whose number of groups is the greatest common divisor of its widths."""

    row_follows_input = True
    fixes_input = True

    def free_widths(self) -> list[list[Block | None]]:
        return []

    @classmethod
    def build(cls, make: PartBuilder, c1: int, c2: int, k: Any = 1, s: Any = 1, *dilation_and_act: Any) -> Block:
        if not make.dialect.has_dilation:
            dilation_and_act = (1, *dilation_and_act)
        groups = math.gcd(c1, c2)
        as_conv = build_conv(make, c1, c2, k, s, None, groups, *dilation_and_act)
        return make.block(cls, **as_conv._modules)

    @classmethod
    def path_in(cls, release: float | None) -> tuple[str, str]:
        if release and release < 6:  # DWConv was then a function that returned a Conv
            return Conv.path_in(release)
        return super().path_in(release)


class DWConvTranspose2d(Convolution):
    """A depthwise transposed convolution. YOLOv5's class is a subclass of torch's, and so has its attributes."""

    parts = {"weight": is_anything, "bias": is_anything}
    optional_parts = dict.fromkeys(
        [*vars(nn.ConvTranspose2d(1, 1, 1, device="meta")), "_padding_repeated_twice"], is_anything
    )
    settings = GEOMETRY
    scaled_since = 6.2
    since = 6.2
    ultralytics_file = "conv"

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv_transpose2d(
            x, self.weight, self.bias, self.stride, self.padding, self.output_padding, self.groups, self.dilation
        )

    @classmethod
    def build(
        cls, make: PartBuilder, c1: int, c2: int, k: Any = 1, s: Any = 1, p: Any = 0, output_padding: Any = 0
    ) -> Block:
        block = make.block(cls)
        transposed = ConvTranspose2d.build(make, c1, c2, k, s, p, output_padding, g=math.gcd(c1, c2))
        vars(block).update(vars(transposed))
        return block


class Focus(Stock):
    """A space-to-depth with 2×2 blocks, then a Conv. It is the stem of the releases before v6.0."""

    parts = {"conv": is_conv}
    ultralytics_file = "conv"

    conv: ConvLike

    @property
    def order(self) -> PhaseOrder:
        """The order in which it stacks its pixel phases: stock's, unless a probe of its class showed another."""
        return probe_of(self.module).order

    def forward(self, x: Tensor, order: PhaseOrder | None = None) -> Tensor:
        """Compute the block's output, with the phases in `order` if that is given."""
        order = order or self.order
        return self.conv(order.space_to_depth(x))

    def width(self, x: Width) -> Width:
        return run_through(x and 4 * x, self.conv)

    def input_width(self) -> Width:
        return self.conv.conv.in_channels // 4

    def free_widths(self) -> list[list[Block | None]]:
        return [[self.conv.conv]]

    def label(self) -> str:
        return f"Focus {kernel_label(self.conv.conv)}"

    @classmethod
    def build(
        cls, make: PartBuilder, c1: int, c2: int, k: Any = 1, s: Any = 1, p: Any = None, g: int = 1, act: Any = True
    ) -> Block:
        return make.block(cls, conv=build_conv(make, 4 * c1, c2, k, s, p, g, act=act))

    def to_row(self, writer: RowWriter) -> RowBody:
        arguments = Conv(self.conv).row_arguments(writer, has_dilation=False, min_length=2)
        return RowBody(writer.written_number(), "Focus", arguments)


class GhostConv(Stock):
    """GhostNet's convolution: a Conv makes half of the output, and a depthwise 5×5 on that half makes the rest."""

    parts = TWO_CONVS
    since = 5.0
    experimental_until = 6.0
    ultralytics_file = "conv"

    cv1: ConvLike
    cv2: ConvLike

    def forward(self, x: MapOrWidth) -> MapOrWidth:
        half = run_through(x, self.cv1)
        return concat_maps(half, run_through(half, self.cv2))

    @classmethod
    def build(cls, make: PartBuilder, c1: int, c2: int, k: int = 1, s: int = 1, g: int = 1, act: Any = True) -> Block:
        half = c2 // 2
        depthwise = build_conv(make, half, half, 5, g=half, act=act)
        primary = build_conv(make, c1, half, k, s, g=g, act=act)
        return make.block(cls, cv1=primary, cv2=depthwise)


class MixConv2d(Stock):
    """Convolutions of several kernel sizes side by side, then a BatchNorm and an activation."""

    python_modules = COMMON_MODULES
    parts = {"m": is_sequence_of("Conv2d"), "bn": is_batch_norm, "act": is_module}
    fixes_input = True
    experimental_until = NEVER
    ultralytics_file = None

    bn: Block
    act: Block

    def adds_input(self) -> bool:
        """Return whether it has a residual. The release that dropped that also replaced its LeakyReLU."""
        return isinstance(self.act, nn.LeakyReLU)

    def forward(self, x: MapOrWidth) -> MapOrWidth:
        branches = [run_through(x, branch) for branch in self.m]
        y = run_through(concat_maps(*branches), self.bn, self.act)
        return add_maps(x, y) if self.adds_input() else y

    @classmethod
    def build(cls, make: PartBuilder, c1: int, c2: int, k: Any = (1, 3), s: int = 1) -> Block:
        norm = BatchNorm2d.build(make, c2)
        # The output channels are divided evenly among the kernels, with YOLOv5's rounding.
        branch_widths = torch.linspace(0, len(k) - 1e-6, c2).long().bincount().tolist()
        branches: list[Any] = [
            Conv2d.build(make, c1, width, kernel, s, p=kernel // 2, g=math.gcd(c1, width), bias=False)
            for kernel, width in zip(k, branch_widths, strict=True)
        ]
        return make.block(cls, m=nn.ModuleList(branches), bn=norm, act=nn.SiLU())

    def missing_from(self, release: float) -> str | None:
        release_adds_input = release < 6.1
        if self.adds_input() == release_adds_input:
            return None
        return f"a MixConv2d {'with' if self.adds_input() else 'without'} a residual"


class ConvPlus(Stock):
    """The sum of a vertical and a horizontal convolution, from the first releases."""

    python_modules = COMMON_MODULES
    parts = {"cv1": is_conv2d, "cv2": is_conv2d}
    has_row = False
    since = NEVER

    cv1: Conv2dLike
    cv2: Conv2dLike

    def forward(self, x: MapOrWidth) -> MapOrWidth:
        return add_maps(run_through(x, self.cv1), run_through(x, self.cv2))
