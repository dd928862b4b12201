"""--spp pool3: large max pools as chains of 3×3 ones. n of those, at stride 1, see a window of 2n+1.

An SPP or SPPF becomes several layers: its first Conv, one chain of pools, a Concat that reads the
chain at each of its windows, and its second Conv.
"""

from functools import partial

from yolosurgery.graph.edit import (
    Edit,
    Outcome,
    Refusal,
    Site,
    refuse_lookalike,
    refuse_non_stock,
    refuse_unknown_width,
)
from yolosurgery.graph.maker import Maker
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block, as_pair, round_up
from yolosurgery.nn.joins import Concat
from yolosurgery.nn.pools import SPP, SPPF, make_max_pool, regular_pool_size
from yolosurgery.nn.stock import kind_of
from yolosurgery.nn.torch_layers import MaxPool2d
from yolosurgery.options import RewriteOptions
from yolosurgery.rewrites.conv_builder import ConvBuilder, InputMove, channel_slice, move_inputs, refuse_unless_plain
from yolosurgery.rewrites.spp import as_pyramid, pool_windows


def _has_large_pool(layer: Block) -> bool:
    return any(kind_of(module) is MaxPool2d and max(as_pair(module.kernel_size)) > 3 for module in layer.modules())


def _make_pool_chain(length: int) -> list[Block]:
    return [make_max_pool(3) for _ in range(length)]


def _build_pyramid(depths: list[int], make: Maker) -> list[Block]:
    """Build an SPP or SPPF as separate layers. `depths` has the number of 3×3 pools for each branch."""
    first = make.layer.cv1
    last = make.layer.cv2
    hidden = first.conv.out_channels
    padded = round_up(hidden)  # a yaml row can only give a multiple of 8
    if padded != hidden:
        builder = ConvBuilder(make, first, padded, first.conv.in_channels)
        builder.copy_conv(0, first)
        first = builder.build()
        branches = range(len(depths))
        moves = [InputMove(channel_slice(branch * hidden, hidden), new_start=branch * padded) for branch in branches]
        last = move_inputs(make, last, padded * len(depths), moves)
    return [first, *_make_pool_chain(max(depths)), make.block(Concat, d=1), last]


def plan(site: Site, options: RewriteOptions) -> Outcome:
    """Plan to replace a large MaxPool2d, or an SPP or SPPF that has one, with layers that pool 3×3."""
    layer = site.layer
    if not _has_large_pool(layer):
        return None
    if refusal := refuse_lookalike(site, SPP, SPPF):
        return refusal
    if site.kind is MaxPool2d and (size := regular_pool_size(layer)):
        length = size // 2
        return Edit(lambda make: _make_pool_chain(length), becomes=length)

    pyramid = as_pyramid(site)
    if pyramid is None:
        return refuse_non_stock(site, "it has a pool above 3×3, but is not a stock SPP, SPPF or size-keeping MaxPool2d")
    sizes = pool_windows(pyramid)
    if isinstance(sizes, Refusal):
        return sizes
    if refusal := refuse_unless_plain(layer.cv1, 1) or refuse_unless_plain(layer.cv2, 1):
        return refusal
    if layer.cv1.conv.out_channels % 8 and not Activation.of(layer.cv1.act).is_pointwise:
        return Refusal("its first Conv has to be widened to a multiple of 8, and its activation is sized to it")
    if site.width is None:  # the first Conv's row has to give half of it
        return refuse_unknown_width(site)

    # The first Conv is new layer 0, so each branch's depth is also the position of the layer that ends it.
    depths = [0, *(size // 2 for size in sizes)]
    concat_position = max(depths) + 1
    return Edit(partial(_build_pyramid, depths), becomes=concat_position + 2, wiring={concat_position: depths})
