"""--input: build the preprocessing into the graph, so that it takes pixels as a camera gives them.

Reordering, scaling and repeating the colours are linear and keep a zero border zero, so they fold exactly into the
first convolution's weights. Where that layer is of another kind, or a mean is subtracted, they stay as operators.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from yolosurgery.deploy.config import ExportConfig
from yolosurgery.errors import RequestError, format_count
from yolosurgery.flags import flag
from yolosurgery.model.network import IMAGE, Network
from yolosurgery.nn.block import Block
from yolosurgery.nn.convs import Conv, Focus
from yolosurgery.nn.phases import PhaseOrder
from yolosurgery.nn.roots import IMAGENET_MEAN_STD
from yolosurgery.nn.stock import as_stock, kind_of
from yolosurgery.options import PixelFormat


def check_pixel_format(pixels: PixelFormat, network: Network) -> None:
    """Raise RequestError if `bgr` or `gray` is asked of a model that does not take three channels."""
    if network.channels != 3 and ("bgr" in pixels or "gray" in pixels):
        raise RequestError(
            f"{flag('--input', 'bgr')} and gray are for colour models, and this one takes "
            f"{format_count(network.channels, 'channel')}. Leave that word out."
        )


class Normalisation(NamedTuple):
    """The graph takes (pixel − mean) / std in each channel, for pixels in 0..255."""

    mean: list[float]
    std: list[float]


def input_normalisation(network: Network, config: ExportConfig) -> Normalisation:
    """Return the normalisation that is left to the graph's caller."""
    if network.expects_normalised and not config.normalises_inside:
        mean, std = ([round(255 * value, 3) for value in values] for values in IMAGENET_MEAN_STD)
        return Normalisation(mean, std)
    channels = config.pixels.channels_for(network.channels)
    divisor = 1 if "0-255" in config.pixels else 255
    return Normalisation(mean=[0] * channels, std=[divisor] * channels)


def make_example_input(pixels: PixelFormat, batch: int, model_channels: int, size: tuple[int, int]) -> Tensor:
    """Return a batch of zeros, of the shape and type that the graph will take."""
    channels = pixels.channels_for(model_channels)
    shape = (batch, *size, channels) if "nhwc" in pixels else (batch, channels, *size)
    return torch.zeros(shape, dtype=torch.uint8 if "uint8" in pixels else torch.float32)


def _find_foldable_conv(original: Network, copy: Network) -> Block | None:
    """Return the first convolution of `copy`, if it is the image's only consumer and each filter reads every colour."""
    if not original.has_stock_root or original.consumers(IMAGE) != [0]:
        return None
    if original.head.task == "classify":  # its preprocessing may subtract a mean
        return None
    stem_kind = kind_of(original.layers[0])
    if stem_kind is Focus:
        conv = copy.layers[0].conv.conv
    elif stem_kind is Conv:
        conv = copy.layers[0].conv
    else:
        return None
    return conv if isinstance(conv, nn.Conv2d) and conv.groups == 1 else None


def _fold_into_weight(conv: Block, focus_order: PhaseOrder | None, pixels: PixelFormat) -> None:
    """Fold the colour order and the scale into a convolution. `focus_order` is given if it belongs to a Focus."""
    weight = conv.weight.double()
    if focus_order:
        weight = focus_order.depth_to_space(weight)  # so that dimension 1 holds just the colours
    if "bgr" in pixels:
        weight = weight.flip(1)
    elif "gray" in pixels:
        weight = weight.sum(1, keepdim=True)
    if focus_order:
        weight = focus_order.space_to_depth(weight)
    divisor = 255 if "0-255" in pixels else 1
    conv.weight = nn.Parameter((weight / divisor).float(), requires_grad=False)


def _to_unit_rgb(images: Tensor, pixels: PixelFormat) -> Tensor:
    """Convert float images with channels first to RGB in 0..1, with operators."""
    if "gray" in pixels:
        images = torch.cat([images] * 3, 1)
    elif "bgr" in pixels:
        images = torch.cat([images[:, channel : channel + 1] for channel in (2, 1, 0)], 1)
    if "0-255" in pixels:
        images = images * (1 / 255)
    return images


def fold_preprocessing(original: Network, copy: Network, config: ExportConfig) -> Callable[[Tensor], Tensor]:
    """Fold as much preprocessing as possible into the weights of `copy`, and return a function that does the rest."""
    pixels = config.pixels
    conv = _find_foldable_conv(original, copy) if pixels else None
    if conv is not None:
        stem = as_stock(original.layers[0])
        _fold_into_weight(conv, stem.order if isinstance(stem, Focus) else None, pixels)
    needs_operators = config.normalises_inside and conv is None

    def preprocess(images: Tensor) -> Tensor:
        if "uint8" in pixels:
            images = images.float()
        if "nhwc" in pixels:
            images = images.permute(0, 3, 1, 2)
        if needs_operators:
            images = original.normalise_input(_to_unit_rgb(images, pixels))
        return images

    return preprocess
