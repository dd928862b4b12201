"""Large max pools as chains of 3×3 ones: n of those, at stride 1, see a window of 2n+1.

An SPP or SPPF becomes rows of its own: its first Conv, one chain of pools, a Concat that taps the
chain at each of its windows, and its second Conv.
"""

from yolosurgery.graph.edit import Edit, Outcome, Refusal, Site, unknown_width
from yolosurgery.graph.maker import Maker
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block, pair, round_up
from yolosurgery.nn.joins import Concat
from yolosurgery.nn.pools import SPP, SPPF, Pyramid, pool, window
from yolosurgery.nn.stock import kind_of
from yolosurgery.nn.torch_layers import MaxPool2d
from yolosurgery.options import RewriteOptions
from yolosurgery.rewrites.lanes import Lanes, reading_lanes, span, why_not_plain
from yolosurgery.rewrites.spp import windows


def _has_large_pool(layer: Block) -> bool:
    return any(kind_of(part) is MaxPool2d and max(pair(part.kernel_size)) > 3 for part in layer.modules())


def _unrolled(make: Maker, taps: list[int]) -> list[Block]:
    first, last = make.layer.cv1, make.layer.cv2
    hidden = first.conv.out_channels
    width = round_up(hidden)  # the only widths that a yaml row can have
    if width != hidden:
        lanes = Lanes(make, first, width, first.conv.in_channels)
        lanes.take(0, first)
        first = lanes.build()
        pieces = [(branch * width, span(branch * hidden, hidden), 1) for branch in range(len(taps))]
        last = reading_lanes(make, last, width * len(taps), pieces)
    return [first, *(pool(3) for _ in range(max(taps))), make.block(Concat, d=1), last]


def plan(site: Site, options: RewriteOptions) -> Outcome:
    if not _has_large_pool(site.layer):
        return None
    if refusal := site.unreachable(SPP, SPPF):
        return refusal
    if site.kind is MaxPool2d and (size := window(site.layer)):
        return Edit(lambda make: [pool(3) for _ in range(size // 2)], becomes=size // 2)
    if not site.kind or not isinstance(block := site.kind(site.layer), Pyramid):
        return Refusal(
            f"it has a pool above 3×3, but is not a stock SPP, SPPF or size-keeping MaxPool2d. {site.way_out}"
        )
    sizes = windows(block)
    if isinstance(sizes, Refusal):
        return sizes
    if reason := why_not_plain(site.layer.cv1, 1) or why_not_plain(site.layer.cv2, 1):
        return Refusal(reason)
    if site.layer.cv1.conv.out_channels % 8 and not Activation.of(site.layer.cv1.act).is_pointwise:
        return Refusal("its first Conv has to be widened to a multiple of 8, and its activation is sized to it")
    if site.width is None:  # the first Conv's row spells out half of it
        return unknown_width(site)
    taps = [0, *(size // 2 for size in sizes)]
    return Edit(lambda make: _unrolled(make, taps), becomes=max(taps) + 3, wiring={max(taps) + 1: taps})
