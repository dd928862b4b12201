"""What a block needs to be built from a yaml row, and to be spelled as one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn

from yolosurgery.nn import family
from yolosurgery.nn.activations import IDENTITY, Activation
from yolosurgery.nn.block import Block, is_count, pair, round_up
from yolosurgery.nn.standin import stand_in_class
from yolosurgery.safety import limits

MAX_EXTENT = 255  # of a kernel, stride, padding or scale factor


@dataclass(frozen=True)
class Dialect:
    """How the yaml parsers of some releases read a row."""

    name: str
    release: float  # the first of them
    is_ultralytics: bool = False

    @property
    def has_dilation(self) -> bool:
        """Conv and DWConv take it just before `act`."""
        return self.release >= 7


V1, V2, V6_2, V7 = Dialect("v1.0", 1), Dialect("v2.0 to v6.1", 2), Dialect("v6.2", 6.2), Dialect("v7.0 and later", 7)
ULTRALYTICS_PARSER = Dialect("ultralytics", 7, is_ultralytics=True)
NEWEST_FIRST = (V7, V6_2, V2)


@dataclass
class Builder:
    """Makes the parts of blocks as one yaml's settings and one dialect would, with their weights left empty."""

    dialect: Dialect
    activation: Activation
    width_multiple: float = 1
    channel_multiple: int = 8
    max_width: float = math.inf
    unscaled_width: int | None = None  # YOLOv5 leaves a width alone when it equals anchors × (classes + 5)

    def __post_init__(self) -> None:
        self._shared_activation = self.activation.build()
        home = "ultralytics.nn.modules.conv" if self.dialect.is_ultralytics else "models.common"
        self.block = family.Family(stand_in_class(home, "Conv")).block
        self.start_counting()

    def start_counting(self) -> None:
        self._parameters = self._tensors = 0

    def multiplied(self, written: float) -> int:
        return round_up(min(written, self.max_width) * self.width_multiple, self.channel_multiple)

    def scaled_width(self, written: object) -> int:
        if not isinstance(written, int | float) or not 0 < written < 1 << 24:
            raise ValueError("its first argument must be a positive width")
        return int(written) if written == self.unscaled_width else self.multiplied(written)

    def empty(self, *shape: int) -> nn.Parameter:
        if not all(map(is_count, shape)):
            raise ValueError("widths and kernel sizes must be positive whole numbers")
        self._parameters += math.prod(shape)
        self._tensors += 1
        limits.enforce(math.prod(shape), limits.TENSOR_ELEMENTS, "the number of elements in one tensor")
        limits.enforce(self._parameters, limits.YAML_PARAMETERS, "the number of parameters that the yaml describes")
        limits.enforce(self._tensors, limits.MODULES, "the number of tensors that the yaml describes")
        return nn.Parameter(torch.empty(shape, dtype=torch.float32, device="cpu"))

    def act(self, act: object) -> nn.Module:
        if act is True:
            return self._shared_activation
        # ultralytics does not evaluate a row's strings, so a module named there has no effect.
        named = IDENTITY if self.dialect.is_ultralytics or not isinstance(act, str) else Activation.parse(act)
        if named is None:
            raise ValueError(f"the activation {str(act)[:40]!r} is not one that we know")
        return named.build()


class Speller(Protocol):
    """Chooses the numbers to write in one layer's row."""

    make: Builder
    former: tuple[int, str, list[Any]]  # the number, module and arguments of the row that stood there

    def width(self, channels: int, former: Sequence[Any] = ()) -> int: ...
    def count(self, follows_depth: bool = False) -> int: ...


def size(value: Any) -> int | list[int]:
    """A kernel, stride or padding as a row gives it."""
    rows, columns = pair(value)
    return rows if rows == columns else [rows, columns]


def kernel_label(module: Block) -> str:
    stride = pair(module.stride)[0]
    return "{}×{}".format(*pair(module.kernel_size)) + (f"/{stride}" if stride > 1 else "")
