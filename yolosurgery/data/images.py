"""Decoding images, and turning one into the tensor that a model gets."""

import glob
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO
from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, JpegImagePlugin, UnidentifiedImageError
from torch import Tensor
from torch.nn import functional

from yolosurgery.errors import InputError, first_line
from yolosurgery.model.network import LUMA
from yolosurgery.nn.block import round_up
from yolosurgery.safety import dependencies

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".mpo", ".dng", ".pfm", ".avif", ".jp2")
GRAY = 114  # what YOLOv5 pads with
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_MOST_JPEG_PIXELS = 1 << 30
_TOO_LARGE = "it has too many pixels to decode safely; scale it down"
Size = tuple[int, int]  # height, width
ImageSize = int | Size


class UnusableImage(InputError):
    """One image, or its labels. A comparison skips it and names it."""


def images_under(folder: Path) -> list[Path]:
    found = (Path(name) for name in glob.iglob(os.path.join(glob.escape(str(folder)), "**", "*"), recursive=True))
    return sorted(path for path in found if path.suffix.lower() in SUFFIXES and not path.is_dir())


def calibration_names(paths: Sequence[Path]) -> dict[Path, str]:
    """Each image's own name with no ending, made unique and without the spaces that end a path in RKNN's lists."""
    names: dict[Path, str] = {}
    taken: set[str] = set()
    for path in dict.fromkeys(paths):
        stem = re.sub(r"\s", "_", path.stem)
        choices = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
        names[path] = next(name for name in choices if name.casefold() not in taken)
        taken.add(names[path].casefold())
    return names


def _opened(source: Path | BytesIO) -> Image.Image:
    """Open an image without decoding it. A JPEG that is past Pillow's limit is set to decode at a fraction."""
    # Once imported, ultralytics has replaced `open` with one that runs pip when it meets a file that is no image.
    pillows_own = getattr(sys.modules.get("ultralytics.utils.patches"), "_image_open", Image.open)
    try:
        return pillows_own(source)
    except Image.DecompressionBombError as error:
        try:
            jpeg = JpegImagePlugin.JpegImageFile(source if isinstance(source, Path) else BytesIO(source.getvalue()))
        except SyntaxError:
            raise UnusableImage(_TOO_LARGE) from error
    if jpeg.width * jpeg.height > _MOST_JPEG_PIXELS:
        jpeg.close()
        raise UnusableImage(_TOO_LARGE)
    jpeg.draft("RGB", (jpeg.width // 8, jpeg.height // 8))
    return jpeg


def _decoded(source: Path | BytesIO, at_least: Size | None) -> Image.Image:
    with _opened(source) as opened:
        opened.draft("RGB", at_least and at_least[::-1])
        return ImageOps.exif_transpose(opened) or opened


def _whole(path: Path, at_least: Size | None) -> Image.Image:
    """A JPEG that lacks only its end marker reads the same whatever is put before one. One cut short does not."""
    try:
        return _decoded(path, at_least)
    except OSError:
        if not (stored := path.read_bytes()).startswith(_JPEG_START):
            raise
        image, other = (_decoded(BytesIO(stored + filling + _JPEG_END), at_least) for filling in (b"", b"\x5a" * 256))
        if image != other:
            raise
        return image


def read_image(path: Path, at_least: Size | None = None) -> Image.Image:
    """RGB, turned as its EXIF says. With `at_least`, a JPEG may be decoded at a fraction of its size."""
    try:
        image = _whole(path, at_least)
    except FileNotFoundError as error:
        raise UnusableImage("there is no such file") from error
    except UnidentifiedImageError as error:
        is_tiff = path.suffix.lower() in (".tif", ".tiff", ".dng")
        what = "a TIFF of 8 or 16 unsigned bits" if is_tiff else "an image in a format that Pillow reads"
        raise UnusableImage(f"it is not {what}") from error
    except (OSError, ValueError, SyntaxError) as error:
        raise UnusableImage(f"it cannot be read ({getattr(error, 'strerror', None) or first_line(error)})") from error
    if image.mode in ("I", "F"):
        raise UnusableImage("its pixels are signed or floating-point, so white is not defined; save it with 8 bits")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def as_tensor(pixels: Image.Image | np.ndarray) -> Tensor:
    """(3, height, width) in 0..1."""
    return torch.from_numpy(np.array(pixels)).permute(2, 0, 1).float() / 255


def with_channels(rgb: Tensor, channels: int) -> Tensor:
    """An RGB image (channels third from last) as gray, or with further channels that differ from the first three."""
    if channels == 1:
        return ((rgb * rgb.new_tensor(LUMA).view(3, 1, 1)).sum(-3, keepdim=True) * 255).round() / 255
    copies = [rgb.roll(17 * turn, -1) for turn in range(-(-channels // 3))]
    return torch.cat(copies, -3)[..., :channels, :, :]


@dataclass(frozen=True)
class InputFormat:
    size: Size
    channels: int
    stride: int | None  # pad only to a multiple of this; None where a model needs exactly `size`
    crops: bool  # as classifiers do, in place of padding
    is_gray: bool = False  # with its three colours equal


@dataclass(frozen=True)
class PreprocessedImage:
    rgb: Tensor  # (3, height, width) in 0..1
    content: Tensor  # left, top, right and bottom of the image within its padding
    channels: int = 3
    in_colour: Tensor | None = None  # if `rgb` was made gray

    @cached_property
    def tensor(self) -> Tensor:
        """(1, channels, height, width), for the models."""
        return with_channels(self.rgb, self.channels)[None].contiguous()

    def as_seen_by(self, channels: int, is_gray: bool) -> Tensor:
        """For one model on its own, which keeps the colours if it takes them."""
        rgb = self.rgb if is_gray or self.in_colour is None else self.in_colour
        return with_channels(rgb, channels)[None].contiguous()

    @property
    def unpadded(self) -> Tensor:
        left, top, right, bottom = map(int, self.content)
        return self.rgb[:, top:bottom, left:right]


def _centre_crop(image: np.ndarray, form: InputFormat) -> PreprocessedImage:
    scale = min(have / side for have, side in zip(image.shape, form.size, strict=False))
    rows, columns = (max(round(side * scale), 1) for side in form.size)
    middle = image[(image.shape[0] - rows) // 2 :, (image.shape[1] - columns) // 2 :][:rows, :columns]
    pixels = dependencies.opencv().resize(middle, form.size[::-1])
    return PreprocessedImage(as_tensor(pixels), torch.tensor([0, 0, *form.size[::-1]]), form.channels)


def _letterboxed(image: np.ndarray, form: InputFormat) -> PreprocessedImage:
    """Scaled as val.py scales, and centred on gray."""
    cv2 = dependencies.opencv()
    scale = min(side / have for side, have in zip(form.size, image.shape, strict=False))
    height, width = (min(math.ceil(have * scale), side) for side, have in zip(form.size, image.shape, strict=False))
    pixels = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
    rows, columns = form.size
    if form.stride:
        rows, columns = round_up(height, form.stride), round_up(width, form.stride)
    top, left = (rows - height) // 2, (columns - width) // 2
    rgb = functional.pad(as_tensor(pixels), (left, columns - width - left, top, rows - height - top), value=GRAY / 255)
    return PreprocessedImage(
        rgb, torch.tensor([left, top, left + width, top + height], dtype=torch.float32), form.channels
    )


class ImageFile:
    """An image file that is decoded once, however many models preprocess it. Raises UnusableImage."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._pixels = np.asarray(read_image(path))
        self._preprocessed: dict[InputFormat, PreprocessedImage] = {}

    def preprocessed(self, input_format: InputFormat) -> PreprocessedImage:
        """Return the image letterboxed, or centre-cropped for a classifier."""
        if input_format not in self._preprocessed:
            resize = _centre_crop if input_format.crops else _letterboxed
            image = resize(self._pixels, input_format)
            if input_format.is_gray:
                image = replace(image, rgb=with_channels(image.rgb, 1).repeat(3, 1, 1), in_colour=image.rgb)
            self._preprocessed[input_format] = image
        return self._preprocessed[input_format]


def load_image(path: Path, input_format: InputFormat) -> PreprocessedImage:
    """Decode and preprocess one image. Raises UnusableImage."""
    return ImageFile(path).preprocessed(input_format)


def usable_images(paths: Iterable[Path], form: InputFormat) -> Iterator[tuple[Path, PreprocessedImage]]:
    """Yield each image that can be read, with its path."""
    for path in paths:
        try:
            yield path, load_image(path, form)
        except UnusableImage:
            continue
