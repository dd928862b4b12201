"""The `focus_phases` function: the space-to-depth split that Focus makes of an image."""

import os
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from yolosurgery.data.images import read_image
from yolosurgery.errors import InputError
from yolosurgery.nn.phases import PHASES
from yolosurgery.safety import files


def focus_phases(image: Any) -> list[Any]:
    """Return the four half-size images that Focus stacks, at (row, column) offsets (0,0), (1,0), (0,1) and (1,1).

    Takes a tensor (..., height, width), an array (height, width, ...), a PIL image or a path, and gives
    four of the same kind; a path gives PIL images. An odd last row or column is left out.
    """
    if isinstance(image, str | os.PathLike):
        with files.reading(image) as path:
            image = read_image(path)
    if isinstance(image, Image.Image):
        pixels = np.asarray(image if image.mode in ("L", "RGB", "RGBA") else image.convert("RGB"))
        return [Image.fromarray(phase) for phase in focus_phases(pixels)]
    if not isinstance(image, Tensor | np.ndarray) or image.ndim < 2:
        raise InputError("focus_phases takes a tensor, an array, a PIL image or the path of an image.")
    if isinstance(image, Tensor):
        whole = image[..., : image.shape[-2] // 2 * 2, : image.shape[-1] // 2 * 2]
        return [whole[..., row::2, column::2] for row, column in PHASES]
    even = image[: image.shape[0] // 2 * 2, : image.shape[1] // 2 * 2]
    return [even[row::2, column::2] for row, column in PHASES]
