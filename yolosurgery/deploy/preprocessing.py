"""--input: a graph that takes the camera's own pixels.

Reordering, scaling and repeating the colours are linear and keep a zero border zero, so they move into the first
convolution's weights, exactly. Where that layer is of another kind, or a mean is subtracted, they stay as operators.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from yolosurgery.errors import RequestError, counted
from yolosurgery.flags import flag
from yolosurgery.model.network import IMAGE, Network
from yolosurgery.nn.block import Block
from yolosurgery.nn.convs import Conv, Focus
from yolosurgery.nn.phases import Order
from yolosurgery.nn.stock import as_stock, kind_of
from yolosurgery.options import PixelFormat


def check_pixels(pixels: PixelFormat, network: Network) -> None:
    if network.channels != 3 and ("bgr" in pixels or "gray" in pixels):
        raise RequestError(
            f"{flag('--input', 'bgr')} and gray are for colour models, and this one takes "
            f"{counted(network.channels, 'channel')}. Leave that word out."
        )


def example(pixels: PixelFormat, batch: int, channels: int, size: tuple[int, int]) -> Tensor:
    channels = pixels.channels_for(channels)
    shape = (batch, *size, channels) if "nhwc" in pixels else (batch, channels, *size)
    return torch.zeros(shape, dtype=torch.uint8 if "uint8" in pixels else torch.float32)


def _first_convolution(network: Network, copy: Network) -> Block | None:
    """If it alone reads the image, and reads all of its colours."""
    first, kind = copy.layers[0], kind_of(network.layers[0])
    conv = first.conv.conv if kind is Focus else first.conv if kind is Conv else None
    is_alone = network.has_stock_root and network.readers(IMAGE) == [0] and network.head.task != "classify"
    return conv if isinstance(conv, nn.Conv2d) and conv.groups == 1 and is_alone else None


def _fold(conv: Block, order: Order | None, pixels: PixelFormat) -> None:
    """`order` is that of a Focus."""
    weight = order.interleaved(conv.weight.double()) if order else conv.weight.double()
    weight = weight.flip(1) if "bgr" in pixels else weight.sum(1, keepdim=True) if "gray" in pixels else weight
    weight = order.stacked(weight) if order else weight
    conv.weight = nn.Parameter((weight / (255 if "0-255" in pixels else 1)).float(), False)


def beginning(original: Network, copy: Network, pixels: PixelFormat) -> Callable[[Tensor], Tensor]:
    """Folds what it can into `copy`, and gives what is left to do to the images."""
    conv = _first_convolution(original, copy) if pixels else None
    if conv is not None:
        stem = as_stock(original.layers[0])
        _fold(conv, stem.order if isinstance(stem, Focus) else None, pixels)

    def prepare(images: Tensor) -> Tensor:
        images = images.float() if "uint8" in pixels else images
        images = images.permute(0, 3, 1, 2) if "nhwc" in pixels else images
        if conv is not None or not pixels:
            return images
        if "bgr" in pixels or "gray" in pixels:
            images = torch.cat([images] * 3 if "gray" in pixels else [images[:, n : n + 1] for n in (2, 1, 0)], 1)
        return original.as_fed(images * (1 / 255) if "0-255" in pixels else images)

    return prepare
