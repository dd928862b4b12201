"""The inputs that parity is measured on: seeded noise and real photos."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from yolosurgery.errors import InputError
from yolosurgery.nn.widths import round_up

SHAPES = ((192, 192), (128, 224))


def sample_photos() -> list[Path]:
    """The photos that ship with ultralytics, found without importing it."""
    spec = find_spec("ultralytics")
    photos = sorted((Path(spec.origin).parent / "assets").glob("*.jpg")) if spec and spec.origin else []
    if not photos:
        raise InputError("The sample photos of the ultralytics package are missing. Run `pip install ultralytics`.")
    return photos


@cache
def _photo(path: Path, height: int, width: int) -> Tensor:
    with Image.open(path) as image:
        image.draft("RGB", (width, height))  # decodes at a fraction of the size
        pixels = np.array(image.convert("RGB").resize((width, height)))
    return torch.from_numpy(pixels).permute(2, 0, 1).float() / 255


def with_channels(rgb: Tensor, channels: int) -> Tensor:
    """An RGB image (channels third from last) as gray, or with further channels that differ from the first three."""
    if channels == 1:
        return rgb.mean(-3, keepdim=True)
    copies = [rgb.roll(17 * turn, -1) for turn in range(-(-channels // 3))]
    return torch.cat(copies, -3)[..., :channels, :, :]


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


def describe(inputs: list[Tensor]) -> str:
    sizes = " and ".join(f"{batch.shape[3]}×{batch.shape[2]}" for batch in inputs)
    return f"seeded noise and photos at {sizes}"
