"""The classes of YOLOv5's own utils/activations.py."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from yolosurgery.nn.activations import TWINS
from yolosurgery.nn.block import ADAPTERS, Block, class_path, has_shape
from yolosurgery.nn.stock import Stock, Width, a, anything, as_stock, through
from yolosurgery.nn.torch_layers import Act

HOMES = ("utils.activations", "yolov5.utils.activations")


class YoloActivation(Stock, is_base=True):
    homes: ClassVar[Sequence[str]] = HOMES
    has_row, ultralytics_file = False, "conv"

    def width(self, x: Width) -> Width:
        return x


class Twin(YoloActivation, is_base=True):
    """It computes the same as one of torch's, which --target writes in its place."""

    @classmethod
    def paths(cls) -> list[tuple[str, str]]:
        names = [cls.name, *(name for name, twin in TWINS.items() if twin == cls.name)]
        return [(home, name) for home in cls.homes for name in names]

    @classmethod
    def path_in(cls, release: float | None) -> tuple[str, str]:
        return class_path(getattr(torch.nn, cls.name))


class SiLU(Twin):
    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(x)


class Hardswish(Twin):
    def forward(self, x: Tensor) -> Tensor:
        return functional.hardswish(x)


class Mish(Twin):
    def forward(self, x: Tensor) -> Tensor:
        return functional.mish(x)

    @classmethod
    def path_in(cls, release: float | None) -> tuple[str, str]:
        return (HOMES[0], cls.name) if release else super().path_in(release)  # torch before 1.9 lacks its own


class Learned(YoloActivation, is_base=True):
    """It has weights for each channel."""

    homes = (*HOMES, ADAPTERS)

    @classmethod
    def path_in(cls, release: float | None) -> tuple[str, str]:
        return HOMES[0] if release else ADAPTERS, cls.name


class FReLU(Learned):
    parts = {"conv": a("Conv2d"), "bn": a("BatchNorm2d", "SyncBatchNorm")}

    def forward(self, x: Tensor) -> Tensor:
        return torch.max(x, through(x, self.conv, self.bn))


class Acon(Learned, is_base=True):
    """Each channel moves between two slopes, as sharply as its `beta` says."""

    since = 6.0

    def fits(self) -> bool:
        return all(
            has_shape(self._parameters.get(key, self.p1), 1, self.p1.shape[1], 1, 1) for key in ("p1", "p2", "beta")
        )

    def switched(self, x: Tensor, beta: Tensor) -> Tensor:
        gap = x * (self.p1 - self.p2)
        return x * self.p2 + gap * (gap * beta).sigmoid()


class AconC(Acon):
    parts = dict.fromkeys(("p1", "p2", "beta"), anything)

    def forward(self, x: Tensor) -> Tensor:
        return self.switched(x, self.beta)


class MetaAconC(Acon):
    parts = {"p1": anything, "p2": anything, "fc1": a("Conv2d"), "fc2": a("Conv2d")}

    def forward(self, x: Tensor) -> Tensor:
        return self.switched(x, through(x.mean((2, 3), keepdim=True), self.fc1, self.fc2).sigmoid())


def is_activation(module: Block) -> bool:
    """One that we know."""
    return isinstance(as_stock(module), Act | YoloActivation)
