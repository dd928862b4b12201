"""SPPF(k) is SPP(k, 2k−1, 3k−2): pooling twice with a stride-1 window of k sees a window of 2k−1.

The pools must be square, odd, stride 1 and padded to keep the size. No weights change.
"""

from torch import nn

from yolosurgery.graph.edit import Already, Edit, Outcome, Refusal, Site
from yolosurgery.nn.pools import SPP, SPPF, Pyramid, pool
from yolosurgery.options import RewriteOptions

_NOTE = "SPPF exists from YOLOv5 v6.0 on; earlier releases will not load this file."


def windows(block: Pyramid) -> list[int] | Refusal:
    """The window of each pooled branch."""
    if None in block.windows():
        return Refusal("its pools are not square, odd, of stride 1 and padded to keep the size")
    if block.adds_input():
        return Refusal("it adds its input to its output, which no other form does")
    return list(filter(None, block.windows()))


def plan(site: Site, options: RewriteOptions) -> Outcome:
    if refusal := site.unreachable(SPP, SPPF):
        return refusal
    if not site.kind or not isinstance(block := site.kind(site.layer), Pyramid):
        return None
    if block.name.lower() == options.spp:
        return Already(f"it is an {block.name}")
    if isinstance(sizes := windows(block), Refusal):
        return sizes
    if options.spp == "spp":
        return Edit(
            lambda make: [make.block(SPP, cv1=make.layer.cv1, cv2=make.layer.cv2, m=nn.ModuleList(map(pool, sizes)))]
        )
    first, note = sizes[0], None if options.target else _NOTE
    if sizes != (needed := [first, 2 * first - 1, 3 * first - 2]):
        return Refusal(f"its pools are {sizes}, and an SPPF that starts at {first} computes {needed}")
    return Edit(lambda make: [make.block(SPPF, cv1=make.layer.cv1, cv2=make.layer.cv2, m=pool(first))], note=note)
