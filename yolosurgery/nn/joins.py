"""Blocks that join feature maps or rearrange them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from yolosurgery.nn.block import COMMON, Block, is_count
from yolosurgery.nn.rows import Builder, Speller
from yolosurgery.nn.stock import NEVER, Stock, Width, added, flag, small, stacked


class Concat(Stock):
    parts, settings = {"d": lambda value: is_count(value, -3, 3)}, ("d",)
    takes_list, scaled_from, ultralytics_file = True, NEVER, "conv"

    def forward(self, x: list[Tensor]) -> Tensor:
        return torch.cat(x, self.d)

    def width(self, x: list[Width]) -> Width:
        return stacked(*x) if self.d in (1, -3) else added(*x)

    @classmethod
    def build(cls, make: Builder, dimension: int = 1) -> Block:
        return make.block(cls, d=dimension)

    def spell(self, write: Speller) -> tuple[int, str, list[Any]]:
        return write.count(), "Concat", [self.d]


class Sum(Stock):
    parts = {"weight": flag, "iter": lambda value: isinstance(value, range)}
    optional = {"w": lambda value: isinstance(value, Tensor)}
    homes, takes_list, has_row, experimental_until, ultralytics_file = COMMON, True, False, NEVER, None

    def forward(self, x: list[Tensor]) -> Tensor:
        terms = (x[n + 1] * (2 * self.w[n].sigmoid()) if self.weight else x[n + 1] for n in self.iter)
        return added(x[0], *terms)

    def width(self, x: list[Width]) -> Width:
        return added(*x)


class Contract(Stock):
    homes, parts, settings, scaled_from, ultralytics_file = COMMON, {"gain": small}, ("gain",), NEVER, None

    def forward(self, x: Tensor) -> Tensor:
        offsets = range(self.gain)
        return torch.cat([x[..., row :: self.gain, column :: self.gain] for row in offsets for column in offsets], 1)

    def width(self, x: Width) -> Width:
        return x and x * self.gain**2

    @classmethod
    def build(cls, make: Builder, gain: int = 2) -> Block:
        return make.block(cls, gain=gain)


class Expand(Contract):
    def forward(self, x: Tensor) -> Tensor:
        by_channel = x.unflatten(1, (self.gain**2, x.shape[1] // self.gain**2)).transpose(1, 2).flatten(1, 2)
        return functional.pixel_shuffle(by_channel, self.gain)

    def width(self, x: Width) -> Width:
        return x and x // self.gain**2


class Flatten(Stock):
    homes, has_row, since = COMMON, False, NEVER

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(1)

    def width(self, x: Width) -> Width:
        return None
