"""--c3 full: C3 as stock Conv, Bottleneck and Conv rows with no branch, computing the same.

C3 is cv3(cat(m(cv1 x), cv2 x)). The first Conv stacks cv1 and cv2 into main channels and bypass channels b.
Main channels keep their weights and read only main channels, and b travels beside them:

1. With shortcuts the residual carries b, so the 3×3 outputs zero on those channels. This needs act(0) = 0.
2. Without, b has to pass each activation. act(b) − act(−b) is b for SiLU, GELU and Hardswish and
   (1 + slope)·b for LeakyReLU, so both are carried and the next convolution subtracts them.
   ReLU leaves its own output as it is, so there one copy is enough.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.flags import flag
from yolosurgery.graph.edit import Edit, Outcome, Refusal, Site
from yolosurgery.graph.maker import Maker
from yolosurgery.model.copies import eval_copy
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block, ConvBlock, batch_norm_of, layer_of_repeats, round_up
from yolosurgery.nn.bottlenecks import Bottleneck
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.yolo_activations import is_activation
from yolosurgery.options import RewriteOptions
from yolosurgery.rewrites.c3 import plan_if_selected_c3
from yolosurgery.rewrites.conv_builder import (
    ConvBuilder,
    InputMove,
    Moments,
    SignedInput,
    channel_slice,
    move_inputs,
    refuse_unless_plain,
)

_TEST_POINTS = torch.linspace(-50, 50, 1001, dtype=torch.float64, device="cpu")
_LEAST_SLOPE = 0.1  # of act(b) − act(−b), which the next convolution divides by
_BOTTLENECK_KERNELS = {"cv1": 1, "cv2": 3}


class _BypassEncoding(NamedTuple):
    """How b passes an activation: b = gain · Σ sign · act(sign · b), with one copy of its channels for each sign."""

    signs: tuple[int, ...]
    gain: float


_ONE_COPY = _BypassEncoding(signs=(1,), gain=1.0)


def _as_fp64_function(act: Block) -> Callable[[Tensor], Tensor]:
    """Return a pointwise activation as a function of fp64 values in any shape."""
    copy = eval_copy(act, dtype=torch.float64)
    return lambda values: copy(values.reshape(-1, 1).clone()).detach().view(values.shape)


def _find_bypass_encoding(act: Block) -> _BypassEncoding | None:
    """Return how b can pass this activation unchanged (case 2), or None if it cannot."""
    function = _as_fp64_function(act)
    values = function(_TEST_POINTS)
    if torch.equal(function(values), values):
        return _ONE_COPY
    odd_part = values - function(-_TEST_POINTS)
    slope = float(odd_part[-1] / _TEST_POINTS[-1])
    if slope > _LEAST_SLOPE and torch.allclose(odd_part, slope * _TEST_POINTS, rtol=0, atol=1e-7):
        return _BypassEncoding(signs=(1, -1), gain=1 / slope)
    return None


def _estimate_output_moments(conv: ConvBlock) -> Moments:
    """Estimate the moments of a Conv's output by quadrature, taking its BatchNorm's input to be Gaussian.

    They are empty for a fused Conv, whose replacement has no BatchNorm to need them.
    """
    norm = batch_norm_of(conv)
    if norm is None:
        return Moments(torch.zeros(0), torch.zeros(0))

    def as_column(vector: Tensor) -> Tensor:
        return vector.detach().cpu().double()[:, None]

    running_var = as_column(norm.running_var)
    deviation = as_column(norm.weight) * (running_var / (running_var + norm.eps)).sqrt()
    z_scores = torch.linspace(-6, 6, 121, dtype=torch.float64, device="cpu")
    probabilities = (-(z_scores**2) / 2).softmax(0)
    outputs = _as_fp64_function(conv.act)(as_column(norm.bias) + deviation * z_scores)  # (channels, z_scores)
    mean = outputs @ probabilities
    variance = (outputs - mean[:, None]) ** 2 @ probabilities
    return Moments(mean, variance)


def _build(make: Maker) -> list[Block]:
    c3 = make.layer
    has_shortcuts = bool(c3.m[0].add)
    encoding = _ONE_COPY if has_shortcuts else _find_bypass_encoding(c3.cv1.act)
    assert encoding, "the plan has checked this"
    main_width = max(conv.conv.out_channels for conv in (c3.cv1, *conv_blocks(c3.m)))
    bypass_width = c3.cv2.conv.out_channels
    copies = [SignedInput(main_width + number * bypass_width, sign) for number, sign in enumerate(encoding.signs)]
    width = round_up(main_width + len(copies) * bypass_width)
    bypass_moments = _estimate_output_moments(c3.cv2)

    def pass_bypass_through(builder: ConvBuilder, incoming: Sequence[SignedInput]) -> None:
        """Give each copy its sign times b, which is the signed sum of the `incoming` copies."""
        for start, sign in copies:
            terms = [SignedInput(copy.start, sign * copy.sign) for copy in incoming]
            moments = Moments(sign * bypass_moments.mean, bypass_moments.variance)
            builder.pass_through(channel_slice(start, bypass_width), terms, moments, encoding.gain)

    stacked_convs = ConvBuilder(make, c3.cv1, width, c3.cv1.conv.in_channels)
    stacked_convs.copy_conv(0, c3.cv1)
    stacked_convs.copy_conv(main_width, c3.cv2)
    first = stacked_convs.build()

    incoming = copies[:1]  # the first Conv gives b itself
    bottlenecks = []
    for bottleneck in c3.m:
        convs = {}
        for name, kernel in _BOTTLENECK_KERNELS.items():
            trained = getattr(bottleneck, name)
            builder = ConvBuilder(make, trained, width, width, kernel)
            builder.copy_conv(0, trained)
            if not has_shortcuts:  # case 2
                pass_bypass_through(builder, incoming)
                incoming = copies
            elif name == "cv2":  # case 1
                builder.zero_outputs(channel_slice(main_width, bypass_width))
            convs[name] = builder.build()
        bottlenecks.append(make.block(Bottleneck, **convs, add=has_shortcuts))

    main_outputs = c3.m[-1].cv2.conv.out_channels  # cv3 reads these, and then b
    moves = [InputMove(channel_slice(0, main_outputs), new_start=0)]
    moves += [InputMove(channel_slice(main_outputs, bypass_width), start, sign) for start, sign in copies]
    return [first, layer_of_repeats(bottlenecks), move_inputs(make, c3.cv3, width, moves)]


def _refuse_structure(c3: Block) -> Refusal | None:
    """Return a refusal if a C3's convolutions are not plain, or cannot be stacked into wider ones."""
    inner = [(getattr(bottleneck, name), kernel) for bottleneck in c3.m for name, kernel in _BOTTLENECK_KERNELS.items()]
    for conv, kernel in ((c3.cv1, 1), (c3.cv2, 1), (c3.cv3, 1), *inner):
        if refusal := refuse_unless_plain(conv, kernel):
            return refusal
    convs = _widened_convs(c3)
    activations = {Activation.of(conv.act) for conv in convs}
    if len(activations) > 1:
        names = " and ".join(sorted(map(str, activations)))
        return Refusal(f"it mixes the activations {names}, and a Conv has only one")
    norm_settings = {(getattr(batch_norm_of(conv), "eps", None), conv.conv.bias is None) for conv in convs}
    if len(norm_settings) > 1:
        return Refusal("its convolutions differ in BatchNorm eps or in being fused, so they cannot be stacked")
    if len({bool(bottleneck.add) for bottleneck in c3.m}) > 1:
        return Refusal("only some of its bottlenecks have a shortcut")
    return None


def _widened_convs(c3: Block) -> list[ConvBlock]:
    """Return the Convs whose activations the bypass meets: all but cv3."""
    return [c3.cv1, c3.cv2, *(getattr(bottleneck, name) for bottleneck in c3.m for name in _BOTTLENECK_KERNELS)]


def _refuse_activation(c3: Block) -> Refusal | None:
    """Return a refusal if the one activation of a C3 does not allow case 1 or case 2, whichever it needs."""
    acts = [conv.act for conv in _widened_convs(c3)]
    activation = Activation.of(c3.cv1.act)
    if not (activation.is_pointwise and all(map(is_activation, acts))):
        return Refusal(
            f"its activation {activation} is not known to treat every channel alike, which the wider Convs need"
        )
    function = _as_fp64_function(c3.cv1.act)
    expected = function(_TEST_POINTS)
    if not all(torch.equal(_as_fp64_function(act)(_TEST_POINTS), expected) for act in acts):
        return Refusal(f"its Convs have each learned another {activation}, and a Conv has only one")
    has_shortcuts = c3.m[0].add
    if has_shortcuts and function(_TEST_POINTS.new_zeros(1)) != 0:
        return Refusal(
            f"its activation {activation} is not zero at zero, which the channels that bypass its bottlenecks need"
        )
    if not has_shortcuts and _find_bypass_encoding(c3.cv1.act) is None:
        return Refusal(
            f"it has no shortcuts, and its activation {activation} cannot pass a value through unchanged "
            "(SiLU, GELU, Hardswish and the ReLUs can)",
            f"{flag('--layers')} can choose the blocks that have shortcuts",
        )
    return None


def _plan_c3(site: Site) -> Outcome:
    for c3 in site.versions:
        if refusal := _refuse_structure(c3) or _refuse_activation(c3):
            return refusal
    return Edit(_build, becomes=3)


def plan(site: Site, options: RewriteOptions) -> Outcome:
    """Plan to replace a C3 with a Conv, a row of Bottlenecks and a Conv that compute the same."""
    return plan_if_selected_c3(site, options, _plan_c3)
