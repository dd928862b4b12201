"""SPPF(k) is SPP(k, 2k−1, 3k−2): pooling twice with a stride-1 window of k sees a window of 2k−1.

The pools must be square, odd, stride 1 and padded to keep the size. No weights change.
"""

from torch import nn

from yolosurgery.graph.edit import Already, Edit, Outcome, Refusal, Site
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.leaves import pair
from yolosurgery.options import Request


def pool(size: int) -> nn.MaxPool2d:
    return nn.MaxPool2d(size, 1, size // 2)


def window(module: Block) -> int | None:
    """The size of a max pool that is square, odd and keeps the size of its input."""
    size = pair(module.kernel_size)[0]
    settings = (module.kernel_size, module.stride, module.padding, module.dilation)
    is_regular = list(map(pair, settings)) == list(map(pair, (size, 1, size // 2, 1)))
    return size if is_regular and size % 2 and not module.return_indices else None


def windows(site: Site) -> list[int] | Refusal:
    """The window of each pooled branch of an SPP or SPPF."""
    layer = site.layer
    sizes = [window(module) for module in (layer.m if site.kind == "SPP" else [layer.m])]
    regular = [size for size in sizes if size is not None]
    if regular != sizes:
        return Refusal("its pools are not square, odd, of stride 1 and padded to keep the size")
    if getattr(layer, "add", False):
        return Refusal("it adds its input to its output, which no other form does")
    if site.kind == "SPP":
        return regular
    return [stage * (regular[0] - 1) + 1 for stage in range(1, getattr(layer, "n", 3) + 1)]


def plan(site: Site, request: Request) -> Outcome:
    if refusal := site.unreachable("SPP", "SPPF"):
        return refusal
    if site.kind not in ("SPP", "SPPF"):
        return None
    if site.kind.lower() == request.spp:
        return Already(f"it is an {site.kind}")
    sizes, convs = windows(site), {"cv1": site.layer.cv1, "cv2": site.layer.cv2}
    if isinstance(sizes, Refusal):
        return sizes
    if request.spp == "spp":
        return Edit(lambda make: [make.block("SPP", **convs, m=nn.ModuleList(map(pool, sizes)))])
    first = sizes[0]
    if sizes != (needed := [first, 2 * first - 1, 3 * first - 2]):
        return Refusal(f"its pools are {sizes}, and an SPPF that starts at {first} computes {needed}")
    return Edit(lambda make: [make.block("SPPF", **convs, m=pool(first))])
