"""How a graph takes its images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from yolosurgery.errors import InputError, counted
from yolosurgery.flags import flag
from yolosurgery.options import PixelFormat
from yolosurgery.results import TensorInfo
from yolosurgery.safety import limits

_CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class ImageInput:
    """A size is None where it is free."""

    tensor: TensorInfo
    pixels: PixelFormat
    is_channels_last: bool
    batch: int | None
    channels: int
    size: tuple[int | None, int | None]

    @classmethod
    def of(cls, inputs: Sequence[TensorInfo], pixels: PixelFormat) -> "ImageInput":
        taken = inputs[0] if len(inputs) == 1 else None
        if not taken or len(taken.shape) != 4 or not (taken.scale or taken.dtype in ("float32", "float16", "uint8")):
            found = ", ".join(f"{entry.dtype} {entry.shape}" for entry in inputs[:4])
            raise InputError(f"it takes {found or 'no input'}, not one batch of float or uint8 images. Export it so.")
        shape = taken.shape
        limits.enforce(math.prod(size or 1 for size in shape), limits.TENSOR_ELEMENTS, "its input's size")
        is_last = "nhwc" in pixels if shape[1] == shape[3] else shape[3] in _CHANNELS and shape[1] not in _CHANNELS
        batch, channels, height, width = (shape[axis] for axis in ((0, 3, 1, 2) if is_last else range(4)))
        needed = 1 if "gray" in pixels else 3
        if ("gray" in pixels or "bgr" in pixels) and channels not in (None, needed):
            raise InputError(
                f"it takes {counted(channels or 0, 'channel')}, which is not {pixels}. Check {flag('--input')}."
            )
        return cls(taken, pixels, is_last, batch, channels or needed, (height, width))

    @property
    def takes_bytes(self) -> bool:
        return "0-255" in self.pixels or (self.tensor.dtype == "uint8" and not self.tensor.scale)

    def feed(self, images: Tensor) -> np.ndarray:
        """An array of its own. For a gray input, the three colours of `images` are equal."""
        images = images.flip(1) if "bgr" in self.pixels else images[:, :1] if "gray" in self.pixels else images
        images = images * 255 if self.takes_bytes else images
        if np.dtype(self.tensor.dtype).kind != "f":
            bounds = np.iinfo(self.tensor.dtype)
            levels = (images / (self.tensor.scale or 1)).round() + (self.tensor.zero_point or 0)
            images = levels.clamp(bounds.min, bounds.max)
        images = images.permute(0, 2, 3, 1) if self.is_channels_last else images
        return np.array(images.numpy(), self.tensor.dtype, order="C")

    def __str__(self) -> str:
        words = {
            self.tensor.dtype: np.dtype(self.tensor.dtype).kind != "f",
            "0-255": "0-255" in self.pixels and self.tensor.dtype != "uint8",
            "BGR": "bgr" in self.pixels,
            "gray": "gray" in self.pixels,
            "channels last": self.is_channels_last,
        }
        size = "×".join(str(side or "any") for side in self.size[::-1])
        return " ".join(["input", size, *(word for word, is_so in words.items() if is_so)])
