"""Channel counts, read from the blocks without running them."""

import math
from collections.abc import Sequence

from yolosurgery.nn.blocks import Block
from yolosurgery.nn.network import IMAGE, has_stock_root, members, sources
from yolosurgery.nn.stock import kind_of, stock_kind

_CONVOLUTIONS = ("nn.Conv2d", "nn.ConvTranspose2d", "DWConvTranspose2d")
# The child whose output is the block's output.
_EXITS = {
    **dict.fromkeys(("Conv", "DWConv", "Focus", "GhostBottleneck"), "conv"),
    **dict.fromkeys(("Bottleneck", "CrossConv", "SPP", "SPPF", "ConvPlus"), "cv2"),
    **dict.fromkeys(("C3", "C3x", "C3TR", "C3SPP", "C3Ghost", "FullBottleneck", "Proto"), "cv3"),
    **dict.fromkeys(("BottleneckCSP", "CrossCSP"), "cv4"),
}


def round_up(width: float, multiple: int = 8) -> int:
    return math.ceil(width / multiple) * multiple


def width_in(layer: Block) -> int | None:
    """The channels that a stock layer takes, if its weights fix them."""
    first = members(layer)[0]
    if stock_kind(first) is None:
        return None
    if kind_of(first) == "Focus":
        return first.conv.conv.in_channels // 4
    return next((part.in_channels for part in first.modules() if kind_of(part) in _CONVOLUTIONS), None)


def width_out(block: Block, inputs: Sequence[int | None]) -> int | None:
    kind = kind_of(block)
    if kind in _CONVOLUTIONS:
        return block.out_channels
    if kind in _EXITS:
        return width_out(getattr(block, _EXITS[kind]), [None])
    if kind == "nn.Sequential":
        width = inputs[0]
        for part in block:
            width = width_out(part, [width])
        return width
    if kind == "GhostConv":
        return 2 * (width_out(block.cv1, [None]) or 0) or None
    if kind == "MixConv2d":
        return block.bn.num_features if kind_of(block.bn) else None
    known = [width for width in inputs if width is not None]
    if kind is None or len(known) < len(inputs):
        return None
    if kind == "Concat":
        return sum(known)
    if kind in ("Contract", "Expand"):
        return known[0] * block.gain**2 if kind == "Contract" else known[0] // block.gain**2
    return known[0] // block.upscale_factor**2 if kind == "nn.PixelShuffle" else known[0]


def image_channels(network: Block) -> int:
    return width_in(network.model[0]) or 3


def input_widths(network: Block) -> list[list[int | None]]:
    """For each layer, the channels of each of its inputs. None where a block that is not stock hides them."""
    if not has_stock_root(network):
        return [[width_in(layer)] for layer in network.model]
    produced: dict[int, int | None] = {IMAGE: image_channels(network)}
    result = []
    for index, layer in enumerate(network.model):
        inputs = [produced[source] for source in sources(layer.f, index)]
        if inputs == [None]:
            inputs = [width_in(layer)]
        result.append(inputs)
        produced[index] = width_out(layer, inputs)
    return result
