"""C3 as untrained textbook bottlenecks, x + 1×1(3×3(1×1 x)), with the C3's depth and shortcut flag.

C3's weights do not fit this block, so the function changes. Where the C3 changed the width, a 1×1
Conv does that first, because a yaml parser assumes that a class it does not know keeps the width.
"""

import torch

from yolosurgery.graph.edit import Edit, Outcome, Site, unknown_width
from yolosurgery.graph.maker import Maker
from yolosurgery.nn import FullBottleneck
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block, repeated
from yolosurgery.nn.full_bottleneck import nearest_it_takes
from yolosurgery.options import RewriteOptions
from yolosurgery.rewrites.c3 import for_chosen_c3
from yolosurgery.rewrites.lanes import Lanes

_NOTE = (
    "The model now holds yolosurgery.nn.FullBottleneck: it loads only where yolosurgery is installed, "
    "and train.py builds it after one call of yolosurgery.register()."
)


def _fresh(make: Maker, width: int, shortcut: bool, activation: Activation) -> Block:
    with torch.device("meta"):
        block: Block = FullBottleneck(width, shortcut, *nearest_it_takes(activation))
    for unit in block.children():
        unit.conv.weight = make.parameter(make.random_weights(*unit.conv.weight.shape))
        unit.bn.num_batches_tracked = torch.zeros((), dtype=torch.long, device=unit.conv.weight.device)
        unit.bn = make.norm(unit.bn, *(make.tensor(torch.full((width,), fill)) for fill in (1.0, 0.0, 0.0, 1.0)))
    return block


def _plan(site: Site) -> Outcome:
    if site.width is None:
        return unknown_width(site)
    inputs, width = site.layer.cv1.conv.in_channels, site.layer.cv3.conv.out_channels

    def build(make: Maker) -> list[Block]:
        block = make.layer
        adapter = [Lanes(make, block.cv3, width, inputs).build()] if inputs != width else []
        activation = Activation.of(block.cv3.act)
        return [*adapter, repeated([_fresh(make, width, bool(block.m[0].add), activation) for _ in block.m])]

    return Edit(build, becomes=1 + (inputs != width), note=_NOTE)


def plan(site: Site, options: RewriteOptions) -> Outcome:
    return for_chosen_c3(site, options, _plan)
