"""The four forms of one stem.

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

from yolosurgery.graph.edit import Already, Edit, LeftAlone, Outcome, Refusal, Site, unknown_width
from yolosurgery.graph.maker import Derived, Maker
from yolosurgery.model.probing import probe_new_focus
from yolosurgery.nn.activations import IDENTITY, Activation
from yolosurgery.nn.block import Block, ConvBlock, layer_name, norm_of, pair, round_up
from yolosurgery.nn.convs import Conv, Focus, folded
from yolosurgery.nn.phases import PHASES, STOCK_ORDER, Order
from yolosurgery.nn.stock import stock_kind
from yolosurgery.options import RewriteOptions, StemForm
from yolosurgery.rewrites.lanes import Lanes, span

_SHAPES = {
    "focus": "a Focus",
    "conv": "one convolution",
    "conv7": "one convolution with an odd kernel",
    "conv2-3": "a 2×2 convolution that slices for the second",
}
_PIXEL_STATISTICS = (0.45, 0.06)  # the rough mean and variance of photos scaled to 0..1


@dataclass(frozen=True)
class Stem:
    """A stem in any form, described by its `conv` form."""

    form: StemForm
    trained: ConvBlock  # the Conv block that holds the learned weights
    merged: Callable[[Tensor], Tensor]  # from those weights to the `conv` form's
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    channels: int
    problem: str | None = None  # why it cannot change form

    def trained_in(self, layers: Sequence[Block]) -> ConvBlock:
        return layers[0].conv if self.form == "focus" else layers[-1]

    @property
    def layers(self) -> int:
        return 2 if self.form == "conv2-3" else 1


def _scaled(sides: tuple[int, ...], factor: float) -> tuple[int, ...]:
    return tuple(int(side * factor) for side in pair(sides))


def _irregularity(conv: Block) -> str | None:
    for name, value in (("groups", 1), ("dilation", (1, 1)), ("padding_mode", "zeros")):
        if getattr(conv, name) != value:
            return f"its convolution has {name} {getattr(conv, name)}, and the identity needs {value}"
    return None


def _after_slicing(form: StemForm, trained: ConvBlock, channels: int, order: Order, problem: str | None = None) -> Stem:
    conv = trained.conv
    stride, padding = _scaled(conv.stride, 2), _scaled(conv.padding, 2)

    def merged(weight: Tensor) -> Tensor:
        return order.interleaved(weight[:, : 4 * channels])

    return Stem(form, trained, merged, stride, padding, channels, problem or _irregularity(conv))


def _two_layer_stem(site: Site) -> Stem | None:
    if site.width is None and site.index > 0:
        return None
    slicer, conv, following = site.layer, site.layer.conv, None
    shape = (pair(conv.kernel_size), pair(conv.stride), pair(conv.padding), conv.out_channels)
    if shape == ((2, 2), (2, 2), (0, 0), round_up(4 * conv.in_channels)) and Activation.of(slicer.act) == IDENTITY:
        following = site.sole_reader
    if following is None or stock_kind(following, but_activations=True) is not Conv or _irregularity(conv):
        return None
    problem = None
    for version in site.versions if site.has_weights else ():
        weight, bias = (tensor.cpu() for tensor in folded(version.conv, norm_of(version)))
        one_hot = torch.eye(conv.out_channels, 4 * conv.in_channels, dtype=torch.float64)[..., None, None]
        if not ((weight - STOCK_ORDER.interleaved(one_hot)).abs().max() < 2e-5 and bias.abs().max() < 2e-5):
            problem = "training has changed the fixed weights of its 2×2 convolution, so it no longer only slices"
    return _after_slicing("conv2-3", following, conv.in_channels, STOCK_ORDER, problem)


def _one_layer_stem(site: Site) -> Stem | str:
    """The layer as a stem, or why it is none."""
    conv = site.layer.conv
    kernel, stride, padding = pair(conv.kernel_size), pair(conv.stride), pair(conv.padding)
    parities = {side % 2 for side in (*kernel, *padding)}
    found = f"it is a {kernel[0]}×{kernel[1]} convolution with stride {stride[0]} and padding {padding[0]}"
    if reason := _irregularity(conv):
        return reason
    if all(side % 2 == 0 for side in stride) and parities == {0}:
        return Stem("conv", site.layer, lambda weight: weight, stride, padding, conv.in_channels)
    if all(side % 2 == 0 for side in stride) and parities == {1} and min(kernel) > 1:
        borders = (v.conv.weight[..., 0, :].any() or v.conv.weight[..., 0].any() for v in site.versions)
        is_padded = not any(borders) if site.has_weights else min(kernel) >= 7
        if is_padded or (site.index == 0 and kernel == (7, 7)):
            problem = None if is_padded else "the top row and left column of its 7×7 kernel are not zero"
            inner = tuple(side - 1 for side in padding)
            return Stem("conv7", site.layer, lambda w: w[..., 1:, 1:], stride, inner, conv.in_channels, problem)
    return f"{found}, and a Focus equals one whose kernel, stride and padding are all even"


def recognise(site: Site) -> Stem | str:
    if site.kind is Focus:
        return _after_slicing("focus", site.layer.conv, site.layer.conv.conv.in_channels // 4, Focus(site.layer).order)
    if site.kind is Conv:
        return _two_layer_stem(site) or _one_layer_stem(site)
    return "it is neither a stock Focus nor a stock Conv"


def _slicer(make: Maker, stem: Stem) -> Block:
    """Its width is padded to a multiple of 8, the only widths that a yaml can give."""
    lanes = Lanes(make, stem.trained, round_up(4 * stem.channels), stem.channels, kernel=2)
    sees_pixels = make.layer is make.network.layers[0] and make.network.head.task != "classify"
    statistics = _PIXEL_STATISTICS if sees_pixels else (0, 1)
    mean, variance = (torch.full((stem.channels,), value, dtype=torch.float64) for value in statistics)
    lanes.weight.zero_()
    for group, tap in enumerate(PHASES):
        where = span(group * stem.channels, stem.channels)
        lanes.pass_through(where, [(0, 1)], (mean, variance), tap=tap)
    return lanes.build(stride=2, padding=0, act=nn.Identity())


def _build(make: Maker, stem: Stem, form: StemForm | None) -> list[Block]:
    stem = replace(stem, trained=stem.trained_in(make.layers))

    def conv(reshape: Callable[[Tensor], Tensor], stride: tuple[int, ...], padding: tuple[int, ...]) -> Block:
        weight = Derived((stem.trained.conv.weight,), lambda stored: reshape(stem.merged(stored)))
        return make.with_weight(stem.trained, weight, stride, padding)

    if form == "conv":
        return [conv(lambda weight: weight, stem.stride, stem.padding)]
    if form == "conv7":
        return [conv(lambda w: functional.pad(w, (1, 0, 1, 0)), stem.stride, tuple(p + 1 for p in stem.padding))]
    halves = _scaled(stem.stride, 0.5), _scaled(stem.padding, 0.5)
    if form == "focus":
        focus = make.block(Focus, conv=conv(STOCK_ORDER.stacked, *halves))
        if not make.network.is_from_file:
            probe_new_focus(focus, stem.channels)
        if (order := Focus(focus).order) != STOCK_ORDER:
            focus.conv = conv(order.stacked, *halves)
        return [focus]
    spare = round_up(4 * stem.channels) - 4 * stem.channels
    return [
        _slicer(make, stem),
        conv(lambda w: functional.pad(STOCK_ORDER.stacked(w), (0, 0, 0, 0, 0, spare)), *halves),
    ]


def _may_be_a_focus(site: Site) -> bool:
    """Under another name, and as far as its state shows."""
    first = next((part for part in site.layer.modules() if isinstance(part, nn.Conv2d)), None)
    return "focus" in layer_name(site.layer).lower() or (
        first is not None and first.in_channels == 4 * site.network.channels
    )


def _of_a_forks_stem(site: Site, options: RewriteOptions) -> Outcome:
    if options.stem == "conv" and not _may_be_a_focus(site):
        return Already(f"there is no Focus: the stem is the fork's own {layer_name(site.layer)}")
    return Refusal(f"it is not known to compute what a stock Focus or Conv does. {site.way_out}")


def plan(site: Site, options: RewriteOptions) -> Outcome:
    if refusal := site.unreachable(Focus):
        return refusal
    if site.index == 0 and site.kind is None:
        return _of_a_forks_stem(site, options)
    stem = recognise(site)
    if isinstance(stem, str):
        if site.index > 0:
            return None
        if options.stem == "conv" and site.kind is Conv and max(site.layer.conv.kernel_size) <= 3:
            return Already("the first layer is a plain convolution")
        return LeftAlone(stem)
    if stem.form == options.stem:
        return Already(f"the first layer is {_SHAPES[stem.form]}", covers=stem.layers)
    if stem.problem:
        return Refusal(stem.problem)
    if options.stem == "conv2-3" and site.width is None:
        return unknown_width(site)
    becomes = 2 if options.stem == "conv2-3" else 1
    if (
        options.stem == "focus"
        and site.has_weights
        and not site.network.can_run
        and not site.network.is_ultralytics_own
    ):
        return Refusal(
            f"it is a fork's model, and that fork's Focus may stack the pixels in another order. {site.way_out}"
        )
    note = None
    if site.kind is Focus and (order := Focus(site.layer).order) != STOCK_ORDER:
        note = f"This fork's Focus stacks its pixel phases in the order {order}, and the new kernel follows that."
    return Edit(lambda make: _build(make, stem, options.stem), stem.layers, becomes, note=note)


def plan_for_stock(site: Site) -> Outcome:
    """A Focus in a fork's own order becomes a convolution, which means the same in every release."""
    is_reordered = site.kind is Focus and Focus(site.layer).order != STOCK_ORDER
    return plan(site, RewriteOptions(stem="conv")) if is_reordered else None
