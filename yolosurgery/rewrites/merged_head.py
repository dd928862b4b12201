"""v1.0's output convolutions, moved from layers of their own into Detect, where every later release has them."""

from yolosurgery.graph.edit import Edit, Outcome, Refusal, Site
from yolosurgery.graph.maker import Maker
from yolosurgery.model.copies import clone
from yolosurgery.model.head import Head
from yolosurgery.nn.block import Block
from yolosurgery.nn.torch_layers import Conv2d

_NOTE = (
    "v1.0 lists its detection levels from coarse to fine, and that order is kept. "
    "Later releases weight the objectness loss by position, so they fine-tune this model with the weights reversed."
)


def _build(make: Maker) -> list[Block]:
    merged, network = Head(clone(make.layer)), make.network
    merged.take_convs([clone(network.layers[index]) for index in network.sources(make.layer.i)])
    return [merged.module]


def plan(site: Site) -> Outcome:
    network, last = site.network, len(site.network.layers) - 1
    if network.head.has_own_convs:
        return None
    if site.index in network.sources(last):
        if site.kind is not Conv2d or network.readers(site.index) != [last] or not isinstance(site.layer.f, int):
            return Refusal("it feeds a v1.0 head, but is not a convolution that only the head reads")
        return Edit(lambda make: [], becomes=0)
    summary = "Detect after separate convolutions", "Detect with its own"
    return Edit(_build, summary=summary, note=_NOTE) if site.is_head else None
