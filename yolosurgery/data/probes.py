"""The inputs that need no files of the user's: seeded noise, two photos, and further views of any picture."""

from collections.abc import Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from yolosurgery.data.images import PreprocessedImage, as_tensor, read_image, with_channels
from yolosurgery.errors import InputError
from yolosurgery.nn.block import round_up

SHAPES = ((192, 192), (128, 224))
_FOR_STATISTICS = 320


def sample_photos() -> list[Path]:
    """The photos that ship with ultralytics, found without importing it."""
    spec = find_spec("ultralytics")
    photos = sorted((Path(spec.origin).parent / "assets").glob("*.jpg")) if spec and spec.origin else []
    if not photos:
        raise InputError("The sample photos of the ultralytics package are missing. Run `pip install ultralytics`.")
    return photos


@cache
def _photo(path: Path, height: int, width: int) -> Tensor:
    return as_tensor(read_image(path, at_least=(height, width)).resize((width, height)))


def noise(*shape: int, signed: bool = False) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    draw = torch.randn if signed else torch.rand
    return draw(shape, generator=generator, dtype=torch.float32, device="cpu")


def batches(channels: int, stride: float) -> list[Tensor]:
    """A square batch and an oblong one, each of one noise image and one photo, in 0..1."""
    photos = sample_photos()
    result = []
    for number, sides in enumerate(SHAPES):
        height, width = (round_up(side, max(int(stride), 32)) for side in sides)
        width *= 2 if number and width == height else 1
        photo = with_channels(_photo(photos[number % len(photos)], height, width), channels)
        result.append(torch.stack([noise(channels, height, width), photo]))
    return result


def photo_batch(channels: int, stride: int) -> Tensor:
    side = round_up(_FOR_STATISTICS, stride)
    return torch.stack([with_channels(_photo(path, side, side), channels) for path in sample_photos()])


def views(pictures: Sequence[PreprocessedImage], count: int) -> Iterator[Tensor]:
    """`count` more inputs: seeded crops of the pictures, enlarged to their size, and every other one mirrored."""
    generator = torch.Generator().manual_seed(0)
    for number in range(count):
        picture = pictures[number % len(pictures)]
        zoom, down, across = torch.rand(3, generator=generator, device="cpu").tolist()
        source = picture.unpadded
        rows, columns = (max(int(side * (0.4 + 0.6 * zoom)), 1) for side in source.shape[1:])
        top, left = int(down * (source.shape[1] - rows)), int(across * (source.shape[2] - columns))
        crop = source[None, :, top : top + rows, left : left + columns]
        view = functional.interpolate(crop, picture.rgb.shape[1:], mode="bilinear")
        view = view.flip(3) if number // len(pictures) % 2 == 0 else view
        yield with_channels((view * 255).round() / 255, picture.channels)  # whole levels, for a uint8 input


def describe(inputs: list[Tensor]) -> str:
    sizes = " and ".join(f"{batch.shape[3]}×{batch.shape[2]}" for batch in inputs)
    return f"seeded noise and photos at {sizes}"
