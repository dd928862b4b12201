"""A stem for images with another number of channels.

If M makes the old image from the new one, the convolution with weights W M gives what W gave. For one channel, M
repeats it: exact for gray images. For more, M leaves out the extra ones, whose weights are zero and get a gradient.
"""

from functools import partial

import torch
from torch import Tensor, nn

from yolosurgery.errors import counted
from yolosurgery.graph.edit import Already, Edit, Outcome, Refusal, Site
from yolosurgery.graph.interface import Interface
from yolosurgery.graph.maker import Derived, Maker
from yolosurgery.model.copies import clone
from yolosurgery.model.network import LUMA
from yolosurgery.nn.block import Block
from yolosurgery.nn.class_probes import probe_of
from yolosurgery.nn.convs import Conv, Focus, conv_blocks
from yolosurgery.nn.stock import as_stock, stock_kind
from yolosurgery.options import RewriteOptions

_LOADERS = "YOLOv5's own image loaders always give three channels, so detect.py, val.py and train.py need yours."


def _mixing(old: int, new: int) -> Tensor | None:
    if (old, new) == (3, 1):
        return torch.ones(3, 1)
    if old == 1 and new >= 3:
        return torch.tensor([[*LUMA, *[0.0] * (new - 3)]])
    return torch.eye(old, new) if new > old else None


def _reading_the_image(layer: Block, channels: int) -> list[Block]:
    if isinstance(stem := as_stock(layer), Focus):
        return [stem.conv.conv] if stem.conv.conv.groups == 1 else []
    convs = [part for part in layer.modules() if isinstance(part, nn.Conv2d)]
    return [conv for conv in convs if conv.in_channels == channels and conv.groups == 1]


def _build(mixing: Tensor, make: Maker) -> list[Block]:
    layer = clone(make.layer)
    order = stem.order if isinstance(stem := as_stock(layer), Focus) else None
    only_moves = torch.equal(mixing, torch.eye(*mixing.shape))

    def mixed(weight: Tensor) -> Tensor:
        weight = weight if only_moves else make.tensor(weight, make.exact_dtype)  # fp16 would round the sums
        weight = order.interleaved(weight) if order else weight
        weight = (weight[:, :, None] * mixing.to(weight)[:, :, None, None]).sum(1)
        return order.stacked(weight) if order else weight

    for conv in _reading_the_image(layer, len(mixing)):
        conv.weight = make.parameter(Derived((conv.weight,), mixed))
        conv.in_channels = conv.weight.shape[1]
    for unit in conv_blocks(layer):
        if probe_of(unit).kind is Conv and unit.conv.weight in make.lineage:  # a fork's may keep its arguments
            restated = vars(make.block(Conv, conv=unit.conv))
            vars(unit).update({name: restated[name] for name in Conv(unit).extras() if type(restated.get(name)) is int})
    return [layer]


def _note(old: int, new: int) -> str:
    if new == 1:
        return f"It computes the same for gray images. What it loses without colour is not measured. {_LOADERS}"
    if new == 3 and old == 1:
        return "It sees a colour image as its luma, until it is trained."
    used = 3 if old == 1 and new > 3 else old
    return f"The channels after the first {used} count for nothing until it is trained. {_LOADERS}"


def plan(site: Site, options: RewriteOptions) -> Outcome:
    network, old, new = site.network, site.network.channels, options.channels or 0
    if site.index > 0:
        return None
    if old == new:
        return Already(f"it takes {counted(new, 'channel')}")
    if network.head.task == "classify":
        return Refusal("YOLOv5 normalises a classifier's images by the three colours, outside the model")
    if (mixing := _mixing(old, new)) is None:
        return Refusal(f"it reads {old} channels, and with {new} it could not compute the same. Give 1, or more than 3")
    for stem in (network.layers[index] for index in network.stems):
        if not stock_kind(stem, but_activations=True) and network.is_from_file:
            return Refusal(f"it is not stock, so we cannot tell what reads the image. {site.way_out}")
        if not _reading_the_image(stem, old):
            return Refusal("it does not start with an ungrouped convolution of the image")
    build, hands_on = partial(_build, mixing), network.stems != [0]
    key = "channels" if "channels" in (network.yaml or {}) else "ch"
    return Edit(
        (lambda make: [make.layer]) if hands_on else build,
        readers=dict.fromkeys(network.stems, build) if hands_on else {},
        yaml={key: new},
        interface=Interface(mixing=mixing),
        summary=(counted(old, "input channel"), str(new)),
        note=_note(old, new) if site.has_weights else None,
    )
