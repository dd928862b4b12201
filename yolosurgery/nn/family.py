"""Making new blocks from the classes that a model already uses, without calling their constructors.

Constructors differ between releases and draw random numbers; the instance state is the same everywhere.
"""

import sys
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from yolosurgery.errors import RequestError
from yolosurgery.nn.block import Block, ConvBlock, KindLike, class_path
from yolosurgery.nn.standin import MethodReference, StandIn, stand_in_class
from yolosurgery.nn.stock import Stock

_CONV2D_ARGUMENTS = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "groups", "dilation")


def new_module(cls: Any, **parts: Any) -> Block:
    """Create a module of this class with these children and attributes, without calling its constructor."""
    block = cls.__new__(cls)
    nn.Module.__init__(block)
    for name, part in parts.items():
        setattr(block, name, part)
    return block


def _conv_arguments(block: Block) -> list[object]:
    """Return the values that a Conv's constructor may have been given. Each pair comes again as a scalar."""
    conv = block._modules.get("conv")
    if not isinstance(conv, nn.Conv2d):
        return []
    values = [getattr(conv, name) for name in _CONV2D_ARGUMENTS]
    scalars = [value[0] for value in values if isinstance(value, tuple)]
    return values + scalars


def _stores_argument(examples: Sequence[Stock], name: str, position: int) -> bool:
    """Return whether, in every example, the attribute `name` equals the Conv argument at this position."""
    stored_values = [vars(example.module).get(name) for example in examples]
    arguments = [_conv_arguments(example.module)[position] for example in examples]
    return all(
        type(stored) is type(argument) and stored == argument
        for stored, argument in zip(stored_values, arguments, strict=True)
    )


def new_fork_block(examples: Sequence[Stock], **parts: Any) -> Block:
    """Create a block of the same fork's class as `examples`, with a copy of the first one's extra attributes.

    An attribute in which the class stores a constructor argument, such as the kernel size, gets the new block's value.
    """
    block = new_module(type(examples[0].module), **parts)
    for name, value in examples[0].extras().items():
        for position, argument in enumerate(_conv_arguments(block)):
            if _stores_argument(examples, name, position):
                value = argument
                break
        if name != "forward":
            setattr(block, name, deepcopy(value))
    return block


def use_fused_forward(conv: ConvBlock, name: str) -> None:
    """Point a Conv without BatchNorm at its fused forward method, `name`, as YOLOv5's `fuse` does."""
    conv.forward = MethodReference(conv, name) if isinstance(conv, StandIn) else getattr(conv, name)


def make_conv2d(
    weight: nn.Parameter,
    bias: nn.Parameter | None = None,
    stride: Any = 1,
    padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    transposed: bool = False,
) -> Block:
    """Create an `nn.Conv2d`, or an `nn.ConvTranspose2d`, that holds these very parameters."""
    cls: Any
    if transposed:
        cls = nn.ConvTranspose2d
        in_channels = weight.shape[0]
        out_channels = weight.shape[1] * groups
    else:
        cls = nn.Conv2d
        in_channels = weight.shape[1] * groups
        out_channels = weight.shape[0]
    kernel = tuple(weight.shape[2:])
    conv = cls(
        in_channels, out_channels, kernel, stride, padding, groups=groups, dilation=dilation, bias=False, device="meta"
    )
    # Assignment would refuse a bias that is not a leaf tensor, which is what YOLOv5's fusing leaves.
    conv._parameters.update(weight=weight, bias=bias)
    return conv


def make_batch_norm(weight: nn.Parameter, bias: nn.Parameter, mean: Tensor, variance: Tensor, like: Block) -> Block:
    """Create a BatchNorm that holds these very tensors, with the class and settings of `like`."""
    cls: Any = type(like)
    norm = cls(len(weight), like.eps, like.momentum, device="meta")
    norm.weight = weight
    norm.bias = bias
    norm.running_mean = mean
    norm.running_var = variance
    batches_tracked = like._buffers.get("num_batches_tracked")
    norm.num_batches_tracked = None if batches_tracked is None else batches_tracked.clone()
    if hasattr(like, "process_group"):
        norm.process_group = like.process_group
    return norm


class ClassFamily:
    """The package whose classes a model is made of: `models`, `yolov5.models` or `ultralytics.nn`.

    `member` is any of those classes, such as the model's Conv.
    """

    def __init__(self, member: type) -> None:
        self._member = member
        self._member_module = class_path(member)[0]

    def block(self, kind: KindLike, **parts: Any) -> Block:
        """Create a block of this package's class for `kind`, with these children and attributes."""
        return new_module(self._find_class(kind), **parts)

    def _find_class(self, kind: KindLike) -> type:
        if self._member_module.startswith("ultralytics.nn.modules."):
            module, name = kind.path_in(None)
        else:
            module = self._member_module
            name = kind.name
        if issubclass(self._member, StandIn):
            return stand_in_class(module, name)
        if module.startswith("ultralytics."):
            namespace = vars(sys.modules[module])
        else:
            # torch.hub may have replaced `models` in sys.modules since this model was built.
            namespace = self._member.__init__.__globals__
        if name not in namespace:
            raise RequestError(f"This repo's {module} has no {name}. Use a newer YOLOv5, or leave that option out.")
        return namespace[name]
