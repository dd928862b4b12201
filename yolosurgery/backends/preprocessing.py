"""Work out how a graph takes its images, and convert ours to that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from yolosurgery.errors import InputError, format_count
from yolosurgery.flags import flag
from yolosurgery.options import PixelFormat
from yolosurgery.results import TensorInfo
from yolosurgery.safety import limits

_USUAL_CHANNEL_COUNTS = (1, 3, 4)
_IMAGE_DTYPES = ("float32", "float16", "uint8")  # or any quantised type
_MAX_INPUTS_LISTED = 4


def _is_image_batch(tensor: TensorInfo) -> bool:
    return len(tensor.shape) == 4 and (bool(tensor.scale) or tensor.dtype in _IMAGE_DTYPES)


def _has_channels_last(shape: Sequence[int | None], pixels: PixelFormat) -> bool:
    """Return whether an input is NHWC. Its shape decides, unless it reads the same both ways."""
    if shape[1] == shape[3]:
        return "nhwc" in pixels
    return shape[3] in _USUAL_CHANNEL_COUNTS and shape[1] not in _USUAL_CHANNEL_COUNTS


@dataclass(frozen=True)
class ImageInput:
    """A graph's image input: its tensor, layout and pixel format. A dynamic batch or side is None."""

    tensor: TensorInfo
    pixels: PixelFormat
    is_channels_last: bool
    batch: int | None
    channels: int
    size: tuple[int | None, int | None]  # height, width

    @classmethod
    def from_inputs(cls, inputs: Sequence[TensorInfo], pixels: PixelFormat) -> "ImageInput":
        """Interpret a graph's inputs. Raises InputError unless they are one batch of images that fits `pixels`."""
        if len(inputs) != 1 or not _is_image_batch(inputs[0]):
            found = ", ".join(f"{tensor.dtype} {tensor.shape}" for tensor in inputs[:_MAX_INPUTS_LISTED])
            raise InputError(
                f"it takes {found or 'no input'}, not one batch of float or uint8 images. Export it with such an input."
            )
        tensor = inputs[0]
        limits.enforce(math.prod(size or 1 for size in tensor.shape), limits.TENSOR_ELEMENTS, "its input's size")
        is_channels_last = _has_channels_last(tensor.shape, pixels)
        if is_channels_last:
            batch, height, width, channels = tensor.shape
        else:
            batch, channels, height, width = tensor.shape
        expected_channels = pixels.channels_for(3)
        if ("gray" in pixels or "bgr" in pixels) and channels not in (None, expected_channels):
            raise InputError(
                f"it takes {format_count(channels or 0, 'channel')}, which is not {pixels}. Check {flag('--input')}."
            )
        return cls(
            tensor=tensor,
            pixels=pixels,
            is_channels_last=is_channels_last,
            batch=batch,
            channels=channels or expected_channels,
            size=(height, width),
        )

    @property
    def takes_0_to_255(self) -> bool:
        """Whether its pixels run from 0 to 255, and not from 0 to 1."""
        return "0-255" in self.pixels or (self.tensor.dtype == "uint8" and not self.tensor.scale)

    @property
    def _is_integer(self) -> bool:
        return np.dtype(self.tensor.dtype).kind != "f"

    def to_array(self, images: Tensor) -> np.ndarray:
        """Convert a batch of RGB in 0..1, with channels first, to a new array that the graph takes.

        For a gray input, the three colours of `images` must be equal.
        """
        if "bgr" in self.pixels:
            images = images.flip(1)
        elif "gray" in self.pixels:
            images = images[:, :1]
        if self.takes_0_to_255:
            images = images * 255
        if self._is_integer:
            bounds = np.iinfo(self.tensor.dtype)
            quantised = (images / (self.tensor.scale or 1)).round() + (self.tensor.zero_point or 0)
            images = quantised.clamp(bounds.min, bounds.max)
        if self.is_channels_last:
            images = images.permute(0, 2, 3, 1)
        return np.array(images.numpy(), self.tensor.dtype, order="C")

    def __str__(self) -> str:
        """Return a phrase such as "input 640×480 uint8 BGR channels last"."""
        height, width = self.size
        words = ["input", f"{width or 'any'}×{height or 'any'}"]
        if self._is_integer:
            words.append(self.tensor.dtype)
        if "0-255" in self.pixels and self.tensor.dtype != "uint8":
            words.append("0-255")
        if "bgr" in self.pixels:
            words.append("BGR")
        if "gray" in self.pixels:
            words.append("gray")
        if self.is_channels_last:
            words.append("channels last")
        return " ".join(words)
