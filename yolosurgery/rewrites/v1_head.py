"""Moving v1.0's output convolutions from separate layers into Detect, where every later release has them."""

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
    network = make.network
    head = Head(clone(make.layer))
    head.adopt_convs([clone(network.layers[index]) for index in network.sources(make.layer.i)])
    return [head.module]


def plan(site: Site) -> Outcome:
    """Plan to remove a layer that is an output convolution of a v1.0 head, or to give that head all of those."""
    network = site.network
    if network.head.holds_convs:
        return None
    head_index = len(network.layers) - 1
    if site.index in network.sources(head_index):
        if site.kind is Conv2d and network.consumers(site.index) == [head_index] and isinstance(site.layer.f, int):
            return Edit(lambda make: [], becomes=0)
        return Refusal("it feeds a v1.0 head, but is not a convolution that only the head reads")
    if site.is_head:
        return Edit(_build, summary=("Detect after separate convolutions", "Detect with its own"), note=_NOTE)
    return None
