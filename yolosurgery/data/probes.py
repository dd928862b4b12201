"""Test inputs that need no files of the user's: seeded noise, two sample photos, and augmented crops of any image."""

from collections.abc import Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from yolosurgery.data.images import PreprocessedImage, convert_channels, pixels_to_tensor, read_image
from yolosurgery.errors import InputError
from yolosurgery.nn.block import round_up

# Each size is rounded up to the model's stride.
_SQUARE_SIDE = 192
_RECTANGLE_SIZE = (128, 224)  # height, width
_STATISTICS_SIDE = 320
_MIN_STRIDE = 32
# The sides of an augmented crop are 40% to 100% of the image's.
_MIN_CROP_FRACTION = 0.4
_CROP_FRACTION_RANGE = 0.6


def sample_photos() -> list[Path]:
    """Return the photos that ship with ultralytics, found without importing it."""
    spec = find_spec("ultralytics")
    photos = []
    if spec and spec.origin:
        photos = sorted((Path(spec.origin).parent / "assets").glob("*.jpg"))
    if not photos:
        raise InputError("The sample photos of the ultralytics package are missing. Run `pip install ultralytics`.")
    return photos


@cache
def _load_stretched(path: Path, height: int, width: int) -> Tensor:
    """Return a photo as (3, height, width) in 0..1, without regard to its aspect ratio."""
    return pixels_to_tensor(read_image(path, at_least=(height, width)).resize((width, height)))


def make_noise(*shape: int, signed: bool = False) -> Tensor:
    """Return noise that is seeded by its shape: uniform in 0..1, or standard normal if `signed`."""
    generator = torch.Generator().manual_seed(sum(shape))
    draw = torch.randn if signed else torch.rand
    return draw(shape, generator=generator, dtype=torch.float32, device="cpu")


def make_probe_batches(channels: int, stride: float) -> list[Tensor]:
    """Return a square batch and a rectangular one, each of one noise image and one photo, in 0..1."""
    photos = sample_photos()
    multiple = max(int(stride), _MIN_STRIDE)
    square_side = round_up(_SQUARE_SIDE, multiple)
    rectangle_height, rectangle_width = (round_up(side, multiple) for side in _RECTANGLE_SIZE)
    if rectangle_width == rectangle_height:  # a large stride has rounded it to a square
        rectangle_width *= 2

    result = []
    for index, (height, width) in enumerate([(square_side, square_side), (rectangle_height, rectangle_width)]):
        photo = _load_stretched(photos[index % len(photos)], height, width)
        result.append(torch.stack([make_noise(channels, height, width), convert_channels(photo, channels)]))
    return result


def make_photo_batch(channels: int, stride: int) -> Tensor:
    """Return the sample photos as one square batch in 0..1, for measuring a model's activation statistics."""
    side = round_up(_STATISTICS_SIDE, stride)
    return torch.stack([convert_channels(_load_stretched(path, side, side), channels) for path in sample_photos()])


def _crop_randomly(rgb: Tensor, generator: torch.Generator) -> Tensor:
    """Return a random crop of a (3, height, width) image, with the same aspect ratio."""
    size_draw, top_draw, left_draw = torch.rand(3, generator=generator, device="cpu").tolist()
    height, width = rgb.shape[1:]
    fraction = _MIN_CROP_FRACTION + _CROP_FRACTION_RANGE * size_draw
    crop_height = max(int(height * fraction), 1)
    crop_width = max(int(width * fraction), 1)
    top = int(top_draw * (height - crop_height))
    left = int(left_draw * (width - crop_width))
    return rgb[:, top : top + crop_height, left : left + crop_width]


def make_augmented_crops(images: Sequence[PreprocessedImage], count: int) -> Iterator[Tensor]:
    """Yield `count` augmented crops of the images, each as a batch of shape (1, channels, height, width).

    The crops are seeded, and enlarged to their image's padded size. The images take turns, and are mirrored in every
    other round, starting with the first.
    """
    generator = torch.Generator().manual_seed(0)
    for number in range(count):
        round_index, image_index = divmod(number, len(images))
        image = images[image_index]
        crop = _crop_randomly(image.unpadded, generator)
        enlarged = functional.interpolate(crop[None], image.rgb.shape[1:], mode="bilinear")
        if round_index % 2 == 0:
            enlarged = enlarged.flip(3)
        rounded = (enlarged * 255).round() / 255  # to 8 bits, so that a model with a uint8 input sees the same
        yield convert_channels(rounded, image.channels)


def describe(inputs: list[Tensor]) -> str:
    """Describe the probe batches for a report."""
    sizes = " and ".join(f"{batch.shape[3]}×{batch.shape[2]}" for batch in inputs)
    return f"seeded noise and photos at {sizes}"
