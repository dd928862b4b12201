"""A backbone that goes deeper than the coarsest detection level, as after --strides.

YOLOv5 pads images to the largest of `model.stride`, and a Concat fails on any image that is not a multiple of the
backbone's. train.py rebuilds a model with only the head's strides, so a fine-tuned file has lost that number.
"""

from contextlib import suppress

import torch
from torch import nn

from yolosurgery.errors import InputError
from yolosurgery.graph.cost import layer_strides
from yolosurgery.model.network import Network


def _may_go_deeper(network: Network) -> bool:
    """A neck upsamples once between each two levels. This spares the usual model a trace of its shapes."""
    parts = (part for layer in network.layers[:-1] for part in layer.modules())
    return sum(isinstance(part, nn.Upsample | nn.ConvTranspose2d) for part in parts) >= network.head.levels


def restore_deepest_stride(network: Network) -> list[str]:
    """Append the backbone's stride to `model.stride` if it is missing there, and return a note on that."""
    head, recorded = network.head, network.largest_stride
    if not (head.is_anchored and recorded and network.is_wired and _may_go_deeper(network)):
        return []
    deepest = 0.0
    with suppress(InputError):  # the command that runs the model says so
        deepest = max(layer_strides(network), default=0)
    if deepest <= recorded or not deepest.is_integer():
        return []
    network.root.stride = torch.tensor([*head.strides, deepest]).to(head.stride_tensor)
    return [
        f"Its images must be a multiple of {deepest:g} px, but its `stride` ends at {recorded:g}, so detect.py can "
        f"crash in a Concat. A converted file has {deepest:g} there."
    ]
