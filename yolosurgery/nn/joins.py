"""Blocks that join feature maps or rearrange them."""

import torch
from torch import Tensor
from torch.nn import functional

from yolosurgery.nn.block import COMMON_MODULES, Block, is_count
from yolosurgery.nn.row_types import PartBuilder, RowBody, RowWriter
from yolosurgery.nn.stock import NEVER, Stock, Width, add_maps, concat_maps, is_flag, is_small_count


class Concat(Stock):
    """The concatenation of its inputs along dimension `d`."""

    parts = {"d": lambda value: is_count(value, -3, 3)}
    takes_list = True
    settings = ("d",)
    scaled_since = NEVER
    ultralytics_file = "conv"

    d: int

    def forward(self, x: list[Tensor]) -> Tensor:
        return torch.cat(x, self.d)

    def width(self, x: list[Width]) -> Width:
        # Along any other dimension, the widths have to agree, as for a sum.
        is_along_channels = self.d in (1, -3)
        return concat_maps(*x) if is_along_channels else add_maps(*x)

    @classmethod
    def build(cls, make: PartBuilder, dimension: int = 1) -> Block:
        return make.block(cls, d=dimension)

    def to_row(self, writer: RowWriter) -> RowBody:
        return RowBody(writer.written_number(), "Concat", [self.d])


class Sum(Stock):
    """The sum of its inputs. If `weight` is set, each but the first has a learned weight between 0 and 2."""

    python_modules = COMMON_MODULES
    parts = {"weight": is_flag, "iter": lambda value: isinstance(value, range)}
    optional_parts = {"w": lambda value: isinstance(value, Tensor)}
    takes_list = True
    has_row = False
    experimental_until = NEVER
    ultralytics_file = None

    weight: bool
    iter: range
    w: Tensor

    def forward(self, x: list[Tensor]) -> Tensor:
        if self.weight:
            terms = [x[index + 1] * (2 * self.w[index].sigmoid()) for index in self.iter]
        else:
            terms = [x[index + 1] for index in self.iter]
        return add_maps(x[0], *terms)

    def width(self, x: list[Width]) -> Width:
        return add_maps(*x)


class Contract(Stock):
    """A space-to-depth, with blocks of `gain` × `gain` pixels."""

    python_modules = COMMON_MODULES
    parts = {"gain": is_small_count}
    settings = ("gain",)
    scaled_since = NEVER
    ultralytics_file = None

    gain: int

    def forward(self, x: Tensor) -> Tensor:
        gain = self.gain
        phases = [x[..., row::gain, column::gain] for row in range(gain) for column in range(gain)]
        return torch.cat(phases, 1)

    def width(self, x: Width) -> Width:
        return x and x * self.gain**2

    @classmethod
    def build(cls, make: PartBuilder, gain: int = 2) -> Block:
        return make.block(cls, gain=gain)


class Expand(Contract):
    """A depth-to-space, which undoes a Contract."""

    def forward(self, x: Tensor) -> Tensor:
        phase_count = self.gain**2
        by_phase = x.unflatten(1, (phase_count, x.shape[1] // phase_count))
        by_channel = by_phase.transpose(1, 2).flatten(1, 2)  # the order that pixel_shuffle takes
        return functional.pixel_shuffle(by_channel, self.gain)

    def width(self, x: Width) -> Width:
        return x and x // self.gain**2


class Flatten(Stock):
    """The Flatten that the first releases defined for themselves."""

    python_modules = COMMON_MODULES
    has_row = False
    since = NEVER

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(1)

    def width(self, x: Width) -> Width:
        return None
