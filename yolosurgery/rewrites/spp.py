"""--spp sppf and --spp spp. SPPF(k) is SPP(k, 2k−1, 3k−2): pooling twice with a stride-1 window of k sees 2k−1.

The pools must be square, odd, stride 1 and padded to keep the size. No weights change.
"""

from functools import partial

from torch import nn

from yolosurgery.graph.edit import Already, Edit, Outcome, Refusal, Site, refuse_lookalike
from yolosurgery.graph.maker import Maker
from yolosurgery.nn.block import Block
from yolosurgery.nn.pools import SPP, SPPF, Pyramid, make_max_pool
from yolosurgery.options import RewriteOptions

_SPPF_NOTE = "SPPF exists from YOLOv5 v6.0 on; earlier releases will not load this file."


def as_pyramid(site: Site) -> Pyramid | None:
    """Return the layer as a stock SPP or SPPF, or None if it is neither."""
    block = site.kind(site.layer) if site.kind else None
    return block if isinstance(block, Pyramid) else None


def pool_windows(pyramid: Pyramid) -> list[int] | Refusal:
    """Return the window that each pooled branch sees, or a refusal if no other form can compute the block."""
    windows = pyramid.windows()
    if None in windows:
        return Refusal("its pools are not square, odd, of stride 1 and padded to keep the size")
    if pyramid.adds_input():
        return Refusal("it adds its input to its output, which no other form does")
    return [size for size in windows if size]


def _build_spp(sizes: list[int], make: Maker) -> list[Block]:
    pools = nn.ModuleList(map(make_max_pool, sizes))
    return [make.block(SPP, cv1=make.layer.cv1, cv2=make.layer.cv2, m=pools)]


def _build_sppf(size: int, make: Maker) -> list[Block]:
    return [make.block(SPPF, cv1=make.layer.cv1, cv2=make.layer.cv2, m=make_max_pool(size))]


def plan(site: Site, options: RewriteOptions) -> Outcome:
    """Plan to turn an SPP into an SPPF, or the reverse."""
    if refusal := refuse_lookalike(site, SPP, SPPF):
        return refusal
    pyramid = as_pyramid(site)
    if pyramid is None:
        return None
    if pyramid.name.lower() == options.spp:
        return Already(f"it is an {pyramid.name}")
    sizes = pool_windows(pyramid)
    if isinstance(sizes, Refusal):
        return sizes
    if options.spp == "spp":
        return Edit(partial(_build_spp, sizes))
    first = sizes[0]
    sppf_sizes = [first, 2 * first - 1, 3 * first - 2]
    if sizes != sppf_sizes:
        return Refusal(f"its pools are {sizes}, and an SPPF that starts at {first} computes {sppf_sizes}")
    return Edit(partial(_build_sppf, first), note=None if options.target else _SPPF_NOTE)
