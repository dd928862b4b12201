"""The first two layers at half the width, with each two neighbouring columns side by side in the channels.

An NPU such as Rockchip's spends a cycle on each tap of each output pixel, with 32 channels in and 32 out whether
they are used or not. The 6×6 stem uses 3 of them in 36 taps. Here a one-hot 2×4 convolution packs 24 pixels' worth
into the channels, a 3×2 one gives two of the stem's outputs at once, and the next layer's 3×3 reads those as 3×2.
No weight changes its value. No yaml row can pad on one side, so this is for exported graphs only.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from yolosurgery.model.network import Network
from yolosurgery.nn import family
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block, pair, sequence
from yolosurgery.nn.convs import Conv
from yolosurgery.nn.stock import stock_kind


def _is_plain(layer: Block, kernel: int, padding: int) -> bool:
    if stock_kind(layer) is not Conv or not Activation.of(layer.act).is_pointwise:
        return False
    conv = layer.conv
    sides = list(map(pair, (conv.kernel_size, conv.stride, conv.padding, conv.dilation)))
    return sides == list(map(pair, (kernel, 2, padding, 1))) and conv.groups == 1 and conv.padding_mode == "zeros"


def can_pair(network: Network) -> bool:
    """And whether that pays: a wider stem fills the channels by itself."""
    layers = network.layers
    fits = (
        network.has_stock_root
        and network.readers(0) == [1]
        and _is_plain(layers[0], 6, 2)
        and _is_plain(layers[1], 3, 1)
    )
    return fits and layers[0].conv.out_channels <= 16 and layers[0].conv.in_channels <= 4


def _conv(weight: Tensor, bias: Tensor | None, stride: tuple[int, int], padding: tuple[int, int]) -> Block:
    offsets = None if bias is None else nn.Parameter(bias, False)
    return family.convolution(nn.Parameter(weight.contiguous(), False), offsets, stride, padding)


def _in_blocks(weight: Tensor, rows: int, columns: int) -> Tensor:
    """The kernel that does the same to an input whose blocks of this size have moved into the channels."""
    blocks = weight.unflatten(3, (-1, columns)).unflatten(2, (-1, rows))
    return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


def pair_columns(fused: Network) -> None:
    stem, following = (layer.conv for layer in fused.layers[:2])
    channels = stem.weight.shape[1]
    packing = torch.eye(8 * channels).view(-1, 2, 4, channels).permute(0, 3, 1, 2)
    both = torch.cat([functional.pad(stem.weight, padding) for padding in ((0, 2), (2, 0))])
    fused.layers[0].conv = sequence(
        _conv(packing, None, (2, 4), (0, 2)), _conv(_in_blocks(both, 2, 4), stem.bias.repeat(2), (1, 1), (1, 0))
    )
    reading = _in_blocks(functional.pad(following.weight, (1, 0)), 1, 2)
    fused.layers[1].conv = sequence(nn.ZeroPad2d((1, 0, 0, 0)), _conv(reading, following.bias, (2, 1), (1, 0)))
