"""--c3 full-fresh: C3 as untrained FullBottlenecks, x + 1×1(3×3(1×1 x)), with the C3's depth and shortcut flag.

C3's weights do not fit this block, so the function changes. Where the C3 changed the width, a 1×1
Conv does that first, because a yaml parser assumes that a class it does not know keeps the width.
"""

import torch

from yolosurgery.graph.edit import Edit, Outcome, Site, refuse_unknown_width
from yolosurgery.graph.maker import Maker
from yolosurgery.nn import FullBottleneck
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block, layer_of_repeats
from yolosurgery.nn.full_bottleneck import activation_arguments
from yolosurgery.options import RewriteOptions
from yolosurgery.rewrites.c3 import plan_if_selected_c3
from yolosurgery.rewrites.conv_builder import ConvBuilder

_NOTE = (
    "The model now holds yolosurgery.nn.FullBottleneck: it loads only where yolosurgery is installed, "
    "and train.py builds it after one call of yolosurgery.register()."
)


def _build_bottleneck(make: Maker, width: int, shortcut: bool, activation: Activation) -> Block:
    """Make a FullBottleneck with random kernels and with BatchNorms as torch initialises them."""
    with torch.device("meta"):
        block: Block = FullBottleneck(width, shortcut, *activation_arguments(activation))

    def filled(value: float) -> torch.Tensor:
        return make.tensor(torch.full((width,), value))

    for conv in block.children():
        conv.conv.weight = make.parameter(make.random_weights(*conv.conv.weight.shape))
        conv.bn.num_batches_tracked = torch.zeros((), dtype=torch.long, device=conv.conv.weight.device)
        conv.bn = make.norm(conv.bn, weight=filled(1.0), bias=filled(0.0), mean=filled(0.0), variance=filled(1.0))
    return block


def _plan_c3(site: Site) -> Outcome:
    if site.width is None:
        return refuse_unknown_width(site)
    in_channels = site.layer.cv1.conv.in_channels
    out_channels = site.layer.cv3.conv.out_channels
    changes_width = in_channels != out_channels

    def build(make: Maker) -> list[Block]:
        c3 = make.layer
        projection = [ConvBuilder(make, c3.cv3, out_channels, in_channels).build()] if changes_width else []
        activation = Activation.of(c3.cv3.act)
        has_shortcuts = bool(c3.m[0].add)
        bottlenecks = [_build_bottleneck(make, out_channels, has_shortcuts, activation) for _ in c3.m]
        return [*projection, layer_of_repeats(bottlenecks)]

    return Edit(build, becomes=2 if changes_width else 1, note=_NOTE)


def plan(site: Site, options: RewriteOptions) -> Outcome:
    """Plan to replace a C3 with untrained FullBottlenecks."""
    return plan_if_selected_c3(site, options, _plan_c3)
