"""v1.0's output convolutions, moved from layers of their own into Detect, where every later release has them."""

from torch import nn

from yolosurgery.graph.edit import Edit, Outcome, Refusal, Site
from yolosurgery.graph.maker import Maker
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.copies import clone
from yolosurgery.nn.network import head_of, sources
from yolosurgery.nn.stock import kind_of

_NOTE = (
    "v1.0 lists its detection levels from coarse to fine, and that order is kept. "
    "Later releases weight the objectness loss by position, so they fine-tune this model with the weights reversed."
)


def plan(site: Site) -> Outcome:
    head, layers = head_of(site.network), site.network.model
    if kind_of(head) != "Detect" or "m" in head._modules:
        return None
    feeding = sources(head.f, head.i)
    if site.index in feeding:
        readers = [layer for layer in layers if site.index in sources(layer.f, layer.i)]
        if site.kind != "nn.Conv2d" or readers != [head] or not isinstance(site.layer.f, int):
            return Refusal("it feeds a v1.0 head, but is not a convolution that only the head reads")
        return Edit(lambda make: [], becomes=0)
    if not site.is_head:
        return None

    def build(make: Maker) -> list[Block]:
        merged = clone(head)
        merged.m = nn.ModuleList(clone(layers[index]) for index in feeding)
        for conv in merged.m:
            for label in ("i", "f", "type", "np"):
                vars(conv).pop(label, None)
        return [merged]

    return Edit(build, summary=("Detect after separate convolutions", "Detect with its own"), note=_NOTE)
