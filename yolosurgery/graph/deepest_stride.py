"""Restoring the stride of a backbone that goes deeper than the coarsest detection level, as after --strides.

YOLOv5 pads images to the largest of `model.stride`, and a Concat fails on any image that is not a multiple of the
backbone's. train.py rebuilds a model with only the head's strides, so a fine-tuned file has lost that number.
"""

import torch
from torch import nn

from yolosurgery.errors import InputError
from yolosurgery.graph.cost import measure_strides
from yolosurgery.model.network import Network


def _may_go_deeper(network: Network) -> bool:
    """Return whether the neck upsamples more often than once between each two levels.

    This spares the usual model a trace of its shapes.
    """
    modules = (module for layer in network.layers[:-1] for module in layer.modules())
    upsamplings = sum(isinstance(module, nn.Upsample | nn.ConvTranspose2d) for module in modules)
    return upsamplings >= network.head.levels


def restore_deepest_stride(network: Network) -> list[str]:
    """Append the backbone's stride to `model.stride` if it is missing there, and return a note on that."""
    head = network.head
    recorded = network.largest_stride
    if not (head.is_anchored and recorded and network.is_wired and _may_go_deeper(network)):
        return []
    try:
        deepest = max(measure_strides(network), default=0.0)
    except InputError:  # the command that runs the model reports this
        return []
    if deepest <= recorded or not deepest.is_integer():
        return []
    network.root.stride = torch.tensor([*head.strides, deepest]).to(head.stride_tensor)
    return [
        f"Its images must be a multiple of {deepest:g} px, but its `stride` ends at {recorded:g}, so detect.py can "
        f"crash in a Concat. A converted file has {deepest:g} there."
    ]
