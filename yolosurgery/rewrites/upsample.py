"""--upsample deconv: nearest-neighbour upsampling by s is a transposed s×s convolution of stride s that copies.

The convolution is dense, with ones on its diagonal and no bias. A depthwise one would need fewer MACs, but converters
take that apart into an operator for each channel, and quantisers leave it in floats.
"""

from functools import partial

from yolosurgery.graph.edit import Edit, LeftAlone, Outcome, Refusal, Site, refuse_unknown_width
from yolosurgery.graph.maker import Maker
from yolosurgery.nn import family
from yolosurgery.nn.block import Block, as_pair, class_name
from yolosurgery.nn.torch_layers import Upsample
from yolosurgery.options import RewriteOptions


def _has_upsample(layer: Block) -> bool:
    return any(class_name(module) == Upsample.name for module in layer.modules())


def _build(width: int, factors: tuple[int, ...], make: Maker) -> list[Block]:
    weight = make.zeros(width, width, *factors)
    weight.diagonal().fill_(1)
    return [family.make_conv2d(make.parameter(weight), stride=factors, transposed=True)]


def plan(site: Site, options: RewriteOptions) -> Outcome:
    """Plan to replace an Upsample layer with a ConvTranspose2d."""
    layer = site.layer
    if site.kind is not Upsample:
        if _has_upsample(layer):
            return LeftAlone("the Upsample inside it has no yaml row, so training would put it back")
        return None
    if layer.mode not in ("nearest", "nearest-exact"):
        return Refusal(f"its mode is {layer.mode!r}, and only nearest-neighbour upsampling is a copy")
    factors = as_pair(layer.scale_factor)
    if layer.size is not None or any(factor != int(factor) for factor in factors):
        return Refusal("it does not scale by a whole number")
    if site.width is None:
        return refuse_unknown_width(site)
    return Edit(partial(_build, site.width, tuple(map(int, factors))))
