"""Channel counts, read from the blocks without running them."""

import math
from collections.abc import Sequence

from yolosurgery.nn.blocks import Block
from yolosurgery.nn.leaves import is_count
from yolosurgery.nn.network import IMAGE, has_stock_root, members, sources
from yolosurgery.nn.stock import class_path, kind_of, stock_kind

UNKNOWN_HOME = "unknown"  # of the empty block that stands for a yaml row that is not stock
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
    if kind_of(first) == "nn.BatchNorm2d":
        return first.num_features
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
    config = vars(network).get("yaml")
    written = config.get("ch", config.get("channels")) if isinstance(config, dict) else None
    return width_in(network.model[0]) or (written if written and is_count(written, 1, 4096) else 3)


def _is_unknown_row(layer: Block) -> bool:
    return class_path(layer)[0] == UNKNOWN_HOME


def input_widths(network: Block, as_built: bool = False) -> list[list[int | None]]:
    """For each layer, the channels of each of its inputs. None where a block that is not stock hides them.

    In a checkpoint, the weights of the layer after such a block tell. In a yaml, that layer was built for a
    made-up width, which only `as_built` gives.
    """
    if not has_stock_root(network):
        return [[width_in(layer)] for layer in network.model]
    produced: dict[int, int | None] = {IMAGE: image_channels(network)}
    weights_tell, result = as_built or not any(map(_is_unknown_row, network.model)), []
    for index, layer in enumerate(network.model):
        inputs = [produced[source] for source in sources(layer.f, index)]
        if inputs == [None] and weights_tell:
            inputs = [width_in(layer)]
        result.append(inputs)
        produced[index] = width_out(layer, inputs)
    return result


def unsized_layers(network: Block) -> set[int]:
    """The layers of a yaml whose sizes are unknown: its rows that are not stock, and the weights that read those."""
    unknown = {index for index, layer in enumerate(network.model) if _is_unknown_row(layer)}
    if not unknown:
        return unknown
    each = enumerate(zip(network.model, input_widths(network), strict=True))
    return unknown | {index for index, (layer, widths) in each if None in widths and list(layer.parameters())}
