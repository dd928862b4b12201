"""Nearest-neighbour upsampling by s is a transposed s×s convolution of stride s that copies each channel.

The convolution is dense, with ones on its diagonal and no bias. A depthwise one would be less work, but converters
take that apart into an operator for each channel, and quantisers leave it in floats.
"""

from yolosurgery.graph.edit import Edit, LeftAlone, Outcome, Refusal, Site, unknown_width
from yolosurgery.graph.maker import Maker
from yolosurgery.nn import family
from yolosurgery.nn.block import Block, class_name, pair
from yolosurgery.nn.torch_layers import Upsample
from yolosurgery.options import RewriteOptions


def _has_upsample(layer: Block) -> bool:
    return any(class_name(part) == Upsample.name for part in layer.modules())


def plan(site: Site, options: RewriteOptions) -> Outcome:
    layer, width = site.layer, site.width
    if site.kind is not Upsample:
        if not _has_upsample(layer):
            return None
        return LeftAlone("the Upsample inside it has no yaml row, so training would put it back")
    if layer.mode not in ("nearest", "nearest-exact"):
        return Refusal(f"its mode is {layer.mode!r}, and only nearest-neighbour upsampling is a copy")
    if layer.size is not None or any(factor != int(factor) for factor in pair(layer.scale_factor)):
        return Refusal("it does not scale by a whole number")
    if width is None:
        return unknown_width(site)
    factors = tuple(map(int, pair(layer.scale_factor)))

    def build(make: Maker) -> list[Block]:
        weight = make.zeros(width, width, *factors)
        weight.diagonal().fill_(1)
        return [family.convolution(make.parameter(weight), stride=factors, transposed=True)]

    return Edit(build)
