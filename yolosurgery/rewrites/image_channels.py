"""--channels: a stem for images with another number of channels.

If the mixing matrix M makes the old image from the new one, the convolution with weights W M gives what W gave. For one
channel, M repeats it: exact for gray images. For more, M leaves out the extra ones, whose weights are zero and get a
gradient.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from yolosurgery.errors import format_count
from yolosurgery.graph.edit import Already, Edit, Outcome, Refusal, Site, refuse_non_stock
from yolosurgery.graph.interface import Interface
from yolosurgery.graph.maker import Derived, Maker
from yolosurgery.model.copies import clone
from yolosurgery.model.network import LUMA
from yolosurgery.nn.block import Block
from yolosurgery.nn.class_probes import probe_of
from yolosurgery.nn.convs import Conv, Focus, conv_blocks
from yolosurgery.nn.stock import as_stock, fully_stock_kind
from yolosurgery.options import RewriteOptions

_LOADERS_NOTE = "YOLOv5's own image loaders always give three channels, so detect.py, val.py and train.py need yours."


def _mixing_matrix(old_channels: int, new_channels: int) -> Tensor | None:
    """Return M, of shape (old channels, new channels), or None if the new image cannot give the old one."""
    if old_channels == 3 and new_channels == 1:
        return torch.ones(3, 1)
    if old_channels == 1 and new_channels >= 3:
        unused = [0.0] * (new_channels - 3)
        return torch.tensor([[*LUMA, *unused]])
    if new_channels > old_channels:
        return torch.eye(old_channels, new_channels)
    return None


def _find_image_convs(layer: Block, channels: int) -> list[Block]:
    """Return the ungrouped convolutions in a stem that take the image."""
    block = as_stock(layer)
    convs: list[Any]
    if isinstance(block, Focus):
        convs = [block.conv.conv]
    else:
        convs = [part for part in layer.modules() if isinstance(part, nn.Conv2d) and part.in_channels == channels]
    return [conv for conv in convs if conv.groups == 1]


def _update_stored_arguments(layer: Block, make: Maker) -> None:
    """Update the constructor arguments that a fork's Conv keeps as attributes, in each Conv that has a new kernel."""
    for block in conv_blocks(layer):
        if probe_of(block).kind is not Conv or block.conv.weight not in make.lineage:
            continue
        rebuilt_state = vars(make.block(Conv, conv=block.conv))
        for name in Conv(block).extras():
            if type(rebuilt_state.get(name)) is int:
                vars(block)[name] = rebuilt_state[name]


def _build(mixing: Tensor, make: Maker) -> list[Block]:
    layer = clone(make.layer)
    block = as_stock(layer)
    phase_order = block.order if isinstance(block, Focus) else None
    only_adds_zeros = torch.equal(mixing, torch.eye(*mixing.shape))

    def mix_inputs(weight: Tensor) -> Tensor:
        if not only_adds_zeros:
            weight = make.tensor(weight, make.exact_dtype)  # fp16 would round the sums
        if phase_order:
            weight = phase_order.depth_to_space(weight)
        # (out, old, 1, height, width) times (old, new, 1, 1), summed over the old channels
        weight = (weight[:, :, None] * mixing.to(weight)[:, :, None, None]).sum(1)
        return phase_order.space_to_depth(weight) if phase_order else weight

    for conv in _find_image_convs(layer, len(mixing)):
        conv.weight = make.parameter(Derived((conv.weight,), mix_inputs))
        conv.in_channels = conv.weight.shape[1]
    _update_stored_arguments(layer, make)
    return [layer]


def _note(old_channels: int, new_channels: int) -> str:
    if new_channels == 1:
        return f"It computes the same for gray images. What it loses without colour is not measured. {_LOADERS_NOTE}"
    if old_channels == 1 and new_channels == 3:
        return "It sees a colour image as its luma, until it is trained."
    used = 3 if old_channels == 1 and new_channels > 3 else old_channels
    return f"The channels after the first {used} have no effect until the model is trained. {_LOADERS_NOTE}"


def plan(site: Site, options: RewriteOptions) -> Outcome:
    """Plan to change the input channels of every stem, as one edit of the first layer."""
    if site.index > 0:
        return None
    network = site.network
    old_channels = network.channels
    new_channels = options.channels or 0
    if old_channels == new_channels:
        return Already(f"it takes {format_count(new_channels, 'channel')}")
    if network.head.task == "classify":
        return Refusal("YOLOv5 normalises a classifier's images by the three colours, outside the model")
    mixing = _mixing_matrix(old_channels, new_channels)
    if mixing is None:
        return Refusal(
            f"it reads {old_channels} channels, and with {new_channels} it could not compute the same",
            "Give 1, or more than 3",
        )
    for index in network.stems:
        stem = network.layers[index]
        if not fully_stock_kind(stem, ignore_activations=True) and network.is_from_file:
            return refuse_non_stock(site, "it is not stock, so we cannot tell what reads the image")
        if not _find_image_convs(stem, old_channels):
            return Refusal("it does not start with an ungrouped convolution of the image")

    build = partial(_build, mixing)
    is_merged_model = network.stems != [0]  # its first layer only passes the image on
    yaml_key = "channels" if "channels" in (network.yaml or {}) else "ch"
    return Edit(
        (lambda make: [make.layer]) if is_merged_model else build,
        readers=dict.fromkeys(network.stems, build) if is_merged_model else {},
        yaml={yaml_key: new_channels},
        interface=Interface(mixing=mixing),
        summary=(format_count(old_channels, "input channel"), str(new_channels)),
        note=_note(old_channels, new_channels) if site.has_weights else None,
    )
