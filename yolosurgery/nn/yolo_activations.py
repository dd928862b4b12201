"""The activations that YOLOv5 defines in utils/activations.py."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from yolosurgery.nn.activations import TORCH_EQUIVALENTS
from yolosurgery.nn.block import ADAPTER_MODULE, Block, Conv2dLike, class_path, has_shape
from yolosurgery.nn.convs import is_batch_norm, is_conv2d
from yolosurgery.nn.stock import Stock, Width, as_stock, is_anything, run_through
from yolosurgery.nn.torch_layers import TorchActivation

_ACTIVATIONS_MODULE = "utils.activations"


class YoloActivation(Stock, is_base=True):
    """An activation of YOLOv5's own."""

    python_modules: ClassVar[Sequence[str]] = (_ACTIVATIONS_MODULE, f"yolov5.{_ACTIVATIONS_MODULE}")
    has_row = False
    ultralytics_file: ClassVar[str | None] = "conv"

    def width(self, x: Width) -> Width:
        return x


class TorchEquivalent(YoloActivation, is_base=True):
    """An activation that computes the same as torch's class of this name, which --target writes in its place."""

    @classmethod
    def class_paths(cls) -> list[tuple[str, str]]:
        aliases = [name for name, torch_name in TORCH_EQUIVALENTS.items() if torch_name == cls.name]
        return [(module, name) for module in cls.python_modules for name in (cls.name, *aliases)]

    @classmethod
    def path_in(cls, release: float | None) -> tuple[str, str]:
        return class_path(getattr(torch.nn, cls.name))


class SiLU(TorchEquivalent):
    """YOLOv5's SiLU, also called Swish."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(x)


class Hardswish(TorchEquivalent):
    """YOLOv5's Hardswish."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.hardswish(x)


class Mish(TorchEquivalent):
    """YOLOv5's Mish. It stays in files for YOLOv5, because torch has none before 1.9."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.mish(x)

    @classmethod
    def path_in(cls, release: float | None) -> tuple[str, str]:
        return (_ACTIVATIONS_MODULE, cls.name) if release else super().path_in(release)


class LearnedActivation(YoloActivation, is_base=True):
    """An activation with weights for each channel. ultralytics has none of these."""

    python_modules = (*YoloActivation.python_modules, ADAPTER_MODULE)  # where 0.2.0 put them for ultralytics
    ultralytics_file = None

    @classmethod
    def path_in(cls, release: float | None) -> tuple[str, str]:
        return _ACTIVATIONS_MODULE, cls.name


class FReLU(LearnedActivation):
    """The funnel activation: the maximum of the input and a depthwise convolution of it."""

    parts = {"conv": is_conv2d, "bn": is_batch_norm}

    conv: Conv2dLike
    bn: Block

    def forward(self, x: Tensor) -> Tensor:
        return torch.max(x, run_through(x, self.conv, self.bn))


class Acon(LearnedActivation, is_base=True):
    """An ACON activation: each channel switches between the slopes `p1` and `p2`, as sharply as `beta` says."""

    since = 6.0

    p1: Tensor
    p2: Tensor

    def is_consistent(self) -> bool:
        channels = self.p1.shape[1]
        # A MetaAconC has no `beta`, so `p1` is checked again in its place.
        tensors = [self._parameters.get(name, self.p1) for name in ("p1", "p2", "beta")]
        return all(has_shape(tensor, 1, channels, 1, 1) for tensor in tensors)

    def activate(self, x: Tensor, beta: Tensor) -> Tensor:
        """Apply the activation with this switching factor."""
        difference = x * (self.p1 - self.p2)
        return x * self.p2 + difference * (difference * beta).sigmoid()


class AconC(Acon):
    """ACON-C, whose `beta` is a parameter."""

    parts = dict.fromkeys(("p1", "p2", "beta"), is_anything)

    beta: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return self.activate(x, self.beta)


class MetaAconC(Acon):
    """Meta-ACON-C, which computes `beta` from the mean of each channel."""

    parts = {"p1": is_anything, "p2": is_anything, "fc1": is_conv2d, "fc2": is_conv2d}

    fc1: Conv2dLike
    fc2: Conv2dLike

    def forward(self, x: Tensor) -> Tensor:
        channel_means = x.mean((2, 3), keepdim=True)
        beta = run_through(channel_means, self.fc1, self.fc2).sigmoid()
        return self.activate(x, beta)


def is_activation(module: Block) -> bool:
    """Return whether the module is an activation that we know: one of torch's, or one of YOLOv5's."""
    return isinstance(as_stock(module), TorchActivation | YoloActivation)
