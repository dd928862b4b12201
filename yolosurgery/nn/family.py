"""Making new blocks from the classes that a model already uses, without calling their constructors.

Constructors differ between releases and draw random numbers; the instance state is the same everywhere.
"""

import sys
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from yolosurgery.errors import RequestError
from yolosurgery.nn.block import Block, ConvBlock, class_path
from yolosurgery.nn.standin import Attribute, StandIn, stand_in_class
from yolosurgery.nn.stock import Kind, Stock


def instance(cls: Any, **parts: Any) -> Block:
    block = cls.__new__(cls)
    nn.Module.__init__(block)
    for name, part in parts.items():
        setattr(block, name, part)
    return block


def _arguments(block: Block) -> list[object]:
    """Those that a Conv was built with."""
    conv = block._modules.get("conv")
    names = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "groups", "dilation")
    values = [getattr(conv, name) for name in names] if isinstance(conv, nn.Conv2d) else []
    return [*values, *(value[0] for value in values if isinstance(value, tuple))]


def like(examples: Sequence[Stock], **parts: Any) -> Block:
    """Of a fork's class, with whatever more that holds. Where it keeps its arguments, it gets its own."""
    block = instance(type(examples[0].module), **parts)
    for name, value in examples[0].extras().items():
        for place, argument in enumerate(_arguments(block)):
            kept = [(vars(example.module).get(name), _arguments(example.module)[place]) for example in examples]
            if all(type(stored) is type(true) and stored == true for stored, true in kept):
                value = argument
                break
        if name != "forward":
            setattr(block, name, deepcopy(value))
    return block


def fuse_forward(conv: ConvBlock, name: str) -> None:
    """Point a Conv without BatchNorm at its fused forward, as YOLOv5's own `fuse` does."""
    conv.forward = Attribute(conv, name) if isinstance(conv, StandIn) else getattr(conv, name)


def convolution(
    weight: nn.Parameter,
    bias: nn.Parameter | None = None,
    stride: Any = 1,
    padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    transposed: bool = False,
) -> Block:
    """A torch convolution around the given parameters."""
    widths = (weight.shape[0], weight.shape[1] * groups)
    inputs, outputs = widths if transposed else reversed(widths)
    cls: Any = nn.ConvTranspose2d if transposed else nn.Conv2d
    kernel = tuple(weight.shape[2:])
    conv = cls(inputs, outputs, kernel, stride, padding, groups=groups, dilation=dilation, bias=False, device="meta")
    conv._parameters.update(weight=weight, bias=bias)  # not assigned: YOLOv5's fusing leaves a bias that is no leaf
    return conv


def batch_norm(weight: nn.Parameter, bias: nn.Parameter, mean: Tensor, variance: Tensor, like: Block) -> Block:
    """A BatchNorm around the given tensors, with the class and settings of `like`."""
    cls: Any = type(like)
    norm = cls(len(weight), like.eps, like.momentum, device="meta")
    norm.weight, norm.bias, norm.running_mean, norm.running_var = weight, bias, mean, variance
    tracked = like._buffers.get("num_batches_tracked")
    norm.num_batches_tracked = None if tracked is None else tracked.clone()
    if hasattr(like, "process_group"):
        norm.process_group = like.process_group
    return norm


class Family:
    """The package whose classes a model is made of: `models`, `yolov5.models` or `ultralytics.nn`."""

    def __init__(self, member: type) -> None:
        self._member = member
        self._home = class_path(member)[0]

    def block(self, kind: Kind, **parts: Any) -> Block:
        home, name = kind.path_in(None) if self._home.startswith("ultralytics.nn.modules.") else (self._home, kind.name)
        if issubclass(self._member, StandIn):
            return instance(stand_in_class(home, name), **parts)
        # torch.hub may have replaced `models` in sys.modules since this model was built.
        namespace = vars(sys.modules[home]) if home.startswith("ultralytics.") else self._member.__init__.__globals__
        if name not in namespace:
            raise RequestError(f"This repo's {home} has no {name}. Use a newer YOLOv5, or leave that option out.")
        return instance(namespace[name], **parts)
