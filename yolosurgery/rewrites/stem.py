"""--stem: the four forms of one stem.

Focus stacks the pixel phases (dy, dx) = (0,0), (1,0), (0,1), (1,1) as groups g of C channels, then
convolves with kernel k, stride s and padding p.

- `conv` is one convolution with kernel 2k, stride 2s, padding 2p and W'[o, c, 2i+dy, 2j+dx] = W[o, gC+c, i, j].
- `conv7` is that kernel with a zero row on top and a zero column on the left, and one more of padding.
- `conv2-3` is Focus with its slicing done by a fixed one-hot 2×2 convolution of stride 2.

The convolution must be ungrouped, undilated and zero-padded. BatchNorm and activation do not change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from yolosurgery.graph.edit import (
    Already,
    Edit,
    LeftAlone,
    Outcome,
    Refusal,
    Site,
    refuse_lookalike,
    refuse_non_stock,
    refuse_unknown_width,
)
from yolosurgery.graph.maker import Derived, Maker
from yolosurgery.model.probing import probe_new_focus
from yolosurgery.nn.activations import IDENTITY, Activation
from yolosurgery.nn.block import Block, ConvBlock, as_pair, batch_norm_of, layer_name, round_up
from yolosurgery.nn.convs import Conv, Focus, fuse_conv_bn
from yolosurgery.nn.phases import PHASES, STOCK_ORDER, PhaseOrder
from yolosurgery.nn.stock import fully_stock_kind
from yolosurgery.options import RewriteOptions, StemForm
from yolosurgery.rewrites.conv_builder import ConvBuilder, Moments, SignedInput, channel_slice

_FORM_DESCRIPTIONS = {
    "focus": "a Focus",
    "conv": "one convolution",
    "conv7": "one convolution with an odd kernel",
    "conv2-3": "a 2×2 convolution that slices for the second",
}
# Roughly, for photos scaled to 0..1.
_PIXEL_MEAN = 0.45
_PIXEL_VARIANCE = 0.06
_SLICER_TOLERANCE = 2e-5  # of its fused weights and biases, from one-hot and zero

KernelTransform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Stem:
    """A stem in any form, described by its `conv` form."""

    form: StemForm
    trained: ConvBlock  # the Conv block that holds the learned kernel
    to_conv_kernel: KernelTransform  # from that kernel to the `conv` form's
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    channels: int  # of its input
    obstacle: str | None = None  # why it cannot change form

    def find_trained_block(self, layers: Sequence[Block]) -> ConvBlock:
        """Return the block with the learned kernel among the same stem's layers in the model or its EMA."""
        return layers[0].conv if self.form == "focus" else layers[-1]


def _layer_count(form: StemForm | None) -> int:
    return 2 if form == "conv2-3" else 1


def _scale_sides(sides: tuple[int, ...], factor: float) -> tuple[int, ...]:
    return tuple(int(side * factor) for side in as_pair(sides))


def _find_obstacle(conv: Block) -> str | None:
    """Return why the identity does not hold for a convolution, or None if it does."""
    for name, value in (("groups", 1), ("dilation", (1, 1)), ("padding_mode", "zeros")):
        if getattr(conv, name) != value:
            return f"its convolution has {name} {getattr(conv, name)}, and the identity needs {value}"
    return None


def _describe_sliced_stem(form: StemForm, trained: ConvBlock, channels: int, order: PhaseOrder) -> Stem:
    """Describe a stem whose trained Conv reads the four pixel phases, stacked in `order`."""

    def to_conv_kernel(weight: Tensor) -> Tensor:
        return order.depth_to_space(weight[:, : 4 * channels])  # any further inputs only pad the width

    stride = _scale_sides(trained.conv.stride, 2)
    padding = _scale_sides(trained.conv.padding, 2)
    return Stem(form, trained, to_conv_kernel, stride, padding, channels, obstacle=_find_obstacle(trained.conv))


def _has_slicer_shape(block: ConvBlock) -> bool:
    """Return whether a Conv block has the settings of the first layer of `conv2-3`."""
    conv = block.conv
    return (
        as_pair(conv.kernel_size) == (2, 2)
        and as_pair(conv.stride) == (2, 2)
        and as_pair(conv.padding) == (0, 0)
        and conv.out_channels == round_up(4 * conv.in_channels)
        and Activation.of(block.act) == IDENTITY
        and _find_obstacle(conv) is None
    )


def _has_slicer_weights(block: ConvBlock) -> bool:
    """Return whether a Conv block with that shape does nothing but stack the pixel phases."""
    conv = block.conv
    weight, bias = fuse_conv_bn(conv, batch_norm_of(block))
    one_hot = torch.eye(conv.out_channels, 4 * conv.in_channels, dtype=torch.float64)[..., None, None]
    weight_error = (weight.cpu() - STOCK_ORDER.depth_to_space(one_hot)).abs().max()
    bias_error = bias.cpu().abs().max()
    return bool(weight_error < _SLICER_TOLERANCE and bias_error < _SLICER_TOLERANCE)


def _recognise_two_convs(site: Site) -> Stem | None:
    """Return a Conv layer and the next one as a `conv2-3` stem, or None if they are not one."""
    if site.width is None and site.index > 0:
        return None
    trained = site.sole_consumer if _has_slicer_shape(site.layer) else None
    if trained is None or fully_stock_kind(trained, ignore_activations=True) is not Conv:
        return None
    stem = _describe_sliced_stem("conv2-3", trained, site.layer.conv.in_channels, STOCK_ORDER)
    if site.has_weights and not all(map(_has_slicer_weights, site.versions)):
        return replace(
            stem, obstacle="training has changed the fixed weights of its 2×2 convolution, so it no longer only slices"
        )
    return stem


def _has_zero_border(site: Site) -> bool:
    """Return whether the top row and left column of a Conv's kernel are zero. For a yaml, its size has to tell."""
    if not site.has_weights:
        return min(as_pair(site.layer.conv.kernel_size)) >= 7
    kernels = [version.conv.weight for version in site.versions]
    return not any(kernel[..., 0, :].any() or kernel[..., 0].any() for kernel in kernels)


def _recognise_one_conv(site: Site) -> Stem | str:
    """Return a Conv layer as a `conv` or `conv7` stem, or why it is neither."""
    conv = site.layer.conv
    if obstacle := _find_obstacle(conv):
        return obstacle
    kernel = as_pair(conv.kernel_size)
    stride = as_pair(conv.stride)
    padding = as_pair(conv.padding)
    has_even_stride = all(side % 2 == 0 for side in stride)
    parities = {side % 2 for side in (*kernel, *padding)}
    if has_even_stride and parities == {0}:
        return Stem("conv", site.layer, lambda weight: weight, stride, padding, conv.in_channels)
    if has_even_stride and parities == {1} and min(kernel) > 1:
        inner_padding = tuple(side - 1 for side in padding)
        stem = Stem("conv7", site.layer, lambda weight: weight[..., 1:, 1:], stride, inner_padding, conv.in_channels)
        if _has_zero_border(site):
            return stem
        if site.index == 0 and kernel == (7, 7):
            return replace(stem, obstacle="the top row and left column of its 7×7 kernel are not zero")
    return (
        f"it is a {kernel[0]}×{kernel[1]} convolution with stride {stride[0]} and padding {padding[0]}, and a Focus "
        "equals one whose kernel, stride and padding are all even"
    )


def recognise_stem(site: Site) -> Stem | str:
    """Return the stem that starts at this layer, or why there is none."""
    if site.kind is Focus:
        trained = site.layer.conv
        return _describe_sliced_stem("focus", trained, trained.conv.in_channels // 4, Focus(site.layer).order)
    if site.kind is Conv:
        return _recognise_two_convs(site) or _recognise_one_conv(site)
    return "it is neither a stock Focus nor a stock Conv"


def _build_slicer(make: Maker, stem: Stem) -> Block:
    """Build the first layer of `conv2-3`. Its width is padded to a multiple of 8, which a yaml row can give."""
    # A classifier's images are normalised, as is roughly the input of a deeper layer.
    sees_raw_pixels = make.layer is make.network.layers[0] and make.network.head.task != "classify"
    moments = Moments(
        mean=torch.full((stem.channels,), _PIXEL_MEAN if sees_raw_pixels else 0, dtype=torch.float64),
        variance=torch.full((stem.channels,), _PIXEL_VARIANCE if sees_raw_pixels else 1, dtype=torch.float64),
    )
    builder = ConvBuilder(make, stem.trained, round_up(4 * stem.channels), stem.channels, kernel=2)
    builder.zero_kernel()
    for group, phase in enumerate(PHASES):
        outputs = channel_slice(group * stem.channels, stem.channels)
        builder.pass_through(outputs, [SignedInput(start=0)], moments, kernel_position=phase)
    return builder.build(stride=2, padding=0, act=nn.Identity())


def _build(make: Maker, stem: Stem, form: StemForm | None) -> list[Block]:
    stem = replace(stem, trained=stem.find_trained_block(make.layers))

    def build_conv(from_conv_kernel: KernelTransform, stride: tuple[int, ...], padding: tuple[int, ...]) -> Block:
        weight = Derived((stem.trained.conv.weight,), lambda stored: from_conv_kernel(stem.to_conv_kernel(stored)))
        return make.conv_with_weight(stem.trained, weight, stride, padding)

    if form == "conv":
        return [build_conv(lambda kernel: kernel, stem.stride, stem.padding)]
    if form == "conv7":
        padding = tuple(side + 1 for side in stem.padding)
        return [build_conv(lambda kernel: functional.pad(kernel, (1, 0, 1, 0)), stem.stride, padding)]

    half_stride = _scale_sides(stem.stride, 0.5)
    half_padding = _scale_sides(stem.padding, 0.5)
    if form == "focus":
        focus = make.block(Focus, conv=build_conv(STOCK_ORDER.space_to_depth, half_stride, half_padding))
        if not make.network.is_from_file:  # only running a live repo's Focus shows its order of phases
            probe_new_focus(focus, stem.channels)
        order = Focus(focus).order
        if order != STOCK_ORDER:
            focus.conv = build_conv(order.space_to_depth, half_stride, half_padding)
        return [focus]

    unused_inputs = round_up(4 * stem.channels) - 4 * stem.channels

    def to_padded_phases(kernel: Tensor) -> Tensor:
        return functional.pad(STOCK_ORDER.space_to_depth(kernel), (0, 0, 0, 0, 0, unused_inputs))

    return [_build_slicer(make, stem), build_conv(to_padded_phases, half_stride, half_padding)]


def _may_be_a_focus(site: Site) -> bool:
    """Return whether a fork's layer looks like a Focus, by its name or by the width of its first convolution."""
    if "focus" in layer_name(site.layer).lower():
        return True
    first_conv = next((module for module in site.layer.modules() if isinstance(module, nn.Conv2d)), None)
    return first_conv is not None and first_conv.in_channels == 4 * site.network.channels


def _plan_fork_stem(site: Site, options: RewriteOptions) -> Outcome:
    if options.stem == "conv" and not _may_be_a_focus(site):
        return Already(f"there is no Focus: the stem is the fork's own {layer_name(site.layer)}")
    return refuse_non_stock(site, "it is not known to compute what a stock Focus or Conv does")


def _note_on_phase_order(site: Site) -> str | None:
    if not _is_reordered_focus(site):
        return None
    order = Focus(site.layer).order
    return f"This fork's Focus stacks its pixel phases in the order {order}, and the new kernel follows that."


def _is_reordered_focus(site: Site) -> bool:
    return site.kind is Focus and Focus(site.layer).order != STOCK_ORDER


def plan(site: Site, options: RewriteOptions) -> Outcome:
    """Plan to give a stem another form. A deeper layer that has the shape of a stem counts as one."""
    if refusal := refuse_lookalike(site, Focus):
        return refusal
    if site.index == 0 and site.kind is None:
        return _plan_fork_stem(site, options)
    form = options.stem
    stem = recognise_stem(site)
    if isinstance(stem, str):
        if site.index > 0:
            return None
        if form == "conv" and site.kind is Conv and max(site.layer.conv.kernel_size) <= 3:
            return Already("the first layer is a plain convolution")
        return LeftAlone(stem)
    if stem.form == form:
        return Already(f"the first layer is {_FORM_DESCRIPTIONS[stem.form]}", _layer_count(form))
    if stem.obstacle:
        return Refusal(stem.obstacle)
    if form == "conv2-3" and site.width is None:
        return refuse_unknown_width(site)
    if form == "focus" and site.has_weights and not (site.network.can_run or site.network.is_ultralytics_model):
        return refuse_non_stock(
            site, "it is a fork's model, and that fork's Focus may stack the pixels in another order"
        )
    return Edit(
        lambda make: _build(make, stem, form),
        replaces=_layer_count(stem.form),
        becomes=_layer_count(form),
        note=_note_on_phase_order(site),
    )


def plan_for_stock(site: Site) -> Outcome:
    """Plan to turn a Focus with a fork's order of phases into a convolution, which every release runs alike."""
    return plan(site, RewriteOptions(stem="conv")) if _is_reordered_focus(site) else None
