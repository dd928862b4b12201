"""Compute the first two layers at half the width, with each pair of neighbouring columns stacked in the channels.

An NPU such as Rockchip's spends a cycle on each kernel tap of each output pixel, with 32 channels in and 32 out
whether they are used or not. The 6×6 stem uses 3 input channels in 36 taps. The paired stem has three steps:

1. A one-hot 2×4 convolution does a space-to-depth, which packs 8 pixels into 24 channels.
2. A 3×2 convolution on those gives two neighbouring outputs of the stem at once.
3. The next layer's 3×3 kernel reads those pairs as a 3×2 kernel.

No weight changes its value. No yaml row can pad on one side only, so this is just for exported graphs.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from yolosurgery.model.network import Network
from yolosurgery.nn import family
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block, as_pair, make_sequential
from yolosurgery.nn.convs import Conv
from yolosurgery.nn.stock import fully_stock_kind

_NPU_CHANNELS = 32
_BLOCK_ROWS = 2  # the block of pixels that moves into the channels
_BLOCK_COLUMNS = 4
_BLOCK_PIXELS = _BLOCK_ROWS * _BLOCK_COLUMNS


def _is_stride_2_conv(layer: Block, kernel: int, padding: int) -> bool:
    """Return whether a layer is a stock, ungrouped Conv of this geometry, with a pointwise activation."""
    if fully_stock_kind(layer) is not Conv or not Activation.of(layer.act).is_pointwise:
        return False
    conv = layer.conv
    return (
        as_pair(conv.kernel_size) == as_pair(kernel)
        and as_pair(conv.stride) == as_pair(2)
        and as_pair(conv.padding) == as_pair(padding)
        and as_pair(conv.dilation) == as_pair(1)
        and conv.groups == 1
        and conv.padding_mode == "zeros"
    )


def can_pair_stem(network: Network) -> bool:
    """Return whether the stem can be paired, and gains from it. A wider stem fills the NPU's channels by itself."""
    layers = network.layers
    if not network.has_stock_root or network.consumers(0) != [1]:
        return False
    if not (_is_stride_2_conv(layers[0], kernel=6, padding=2) and _is_stride_2_conv(layers[1], kernel=3, padding=1)):
        return False
    stem = layers[0].conv
    return 2 * stem.out_channels <= _NPU_CHANNELS and _BLOCK_PIXELS * stem.in_channels <= _NPU_CHANNELS


def _make_conv(weight: Tensor, bias: Tensor | None, stride: tuple[int, int], padding: tuple[int, int]) -> Block:
    weight_parameter = nn.Parameter(weight.contiguous(), requires_grad=False)
    bias_parameter = None if bias is None else nn.Parameter(bias, requires_grad=False)
    return family.make_conv2d(weight_parameter, bias_parameter, stride, padding)


def _space_to_depth_kernel(weight: Tensor, rows: int, columns: int) -> Tensor:
    """Return the kernel that computes the same on an input whose rows × columns blocks have moved into the channels.

    (filters, channels, height, width) becomes (filters, rows × columns × channels, height / rows, width / columns).
    """
    blocks = weight.unflatten(3, (-1, columns)).unflatten(2, (-1, rows))
    return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


def pair_stem(fused: Network) -> None:
    """Replace the first two convolutions, in place. BatchNorm must be fused, and the stem must be pairable."""
    stem = fused.layers[0].conv
    second = fused.layers[1].conv

    channels = stem.weight.shape[1]
    one_hot = torch.eye(_BLOCK_PIXELS * channels).view(-1, _BLOCK_ROWS, _BLOCK_COLUMNS, channels).permute(0, 3, 1, 2)
    space_to_depth = _make_conv(one_hot, None, stride=(_BLOCK_ROWS, _BLOCK_COLUMNS), padding=(0, 2))

    # Two neighbouring outputs see 6×6 windows that are 2 pixels apart, so both lie in one 6×8 window.
    left_kernel = functional.pad(stem.weight, (0, 2))
    right_kernel = functional.pad(stem.weight, (2, 0))
    paired_kernel = _space_to_depth_kernel(torch.cat([left_kernel, right_kernel]), _BLOCK_ROWS, _BLOCK_COLUMNS)
    paired_conv = _make_conv(paired_kernel, stem.bias.repeat(2), stride=(1, 1), padding=(1, 0))
    fused.layers[0].conv = make_sequential(space_to_depth, paired_conv)

    # With a column of zeros on its left, the 3×3 kernel covers two whole pairs.
    second_kernel = _space_to_depth_kernel(functional.pad(second.weight, (1, 0)), 1, 2)
    second_conv = _make_conv(second_kernel, second.bias, stride=(2, 1), padding=(1, 0))
    fused.layers[1].conv = make_sequential(nn.ZeroPad2d((1, 0, 0, 0)), second_conv)
