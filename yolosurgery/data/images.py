"""Decoding image files, and preprocessing them into the tensor that a model takes."""

import glob
import math
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.nn import functional

from yolosurgery.errors import InputError, first_line
from yolosurgery.model.network import LUMA
from yolosurgery.nn.block import round_up
from yolosurgery.safety import dependencies

Size = tuple[int, int]  # height, width
ImageSize = int | Size  # one number for a square

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".mpo", ".dng", ".pfm", ".avif", ".jp2")
LETTERBOX_GRAY = 114  # what YOLOv5 pads a letterboxed image with
_JPEG_START_MARKER = b"\xff\xd8"
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_FILLER = b"\x5a" * 256  # arbitrary data, with no marker in it
_MAX_JPEG_PIXELS = 1 << 30
_MAX_JPEG_REDUCTION = 8  # libjpeg can decode at down to 1/8 of each side
_REDUCTION_KEY = "yolosurgery_reduction"  # in the `info` of an image that had to be decoded at a smaller size
_TOO_LARGE = "it has too many pixels to decode safely; scale it down"
_PIXEL_LIMIT_LOCK = threading.Lock()  # so that no other thread of ours opens an image while the limit is lifted
_EXTRA_CHANNEL_SHIFT = 17  # pixels


class UnusableImageError(InputError):
    """One image or its labels cannot be used. A comparison skips that image and names it."""


def find_images_in_folder(folder: Path) -> list[Path]:
    """Return the image files in a folder and its subfolders, sorted. Hidden ones are left out."""
    pattern = os.path.join(glob.escape(str(folder)), "**", "*")
    paths = map(Path, glob.iglob(pattern, recursive=True))
    return sorted(path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir())


def assign_unique_names(wanted: Mapping[Path, str]) -> dict[Path, str]:
    """Return each path's wanted name, with a number if an earlier one has it. Case does not count, as on Windows."""
    names: dict[Path, str] = {}
    taken: set[str] = set()
    for path, stem in wanted.items():
        name = stem
        number = 1
        while name.casefold() in taken:
            number += 1
            name = f"{stem}-{number}"
        names[path] = name
        taken.add(name.casefold())
    return names


def assign_calibration_names(paths: Sequence[Path]) -> dict[Path, str]:
    """Return a name for each image in a calibration set. Whitespace becomes "_", since it ends a path in a list."""
    return assign_unique_names({path: re.sub(r"\s", "_", path.stem) for path in paths})


def _open_image(source: Path | BytesIO) -> Image.Image:
    """Open an image without decoding it. A JPEG that is past Pillow's limit is set to decode at a reduced size."""
    # Once imported, ultralytics has replaced `open` with one that runs pip when it meets a file that is no image.
    unpatched_open = getattr(sys.modules.get("ultralytics.utils.patches"), "_image_open", Image.open)
    with _PIXEL_LIMIT_LOCK:
        with suppress(Image.DecompressionBombError):
            return unpatched_open(source)
        # Pillow has only a global limit. It is lifted just for reading a JPEG's header.
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            jpeg = unpatched_open(source, formats=["JPEG"])
        except UnidentifiedImageError as error:
            raise UnusableImageError(_TOO_LARGE) from error
        finally:
            Image.MAX_IMAGE_PIXELS = limit
    if jpeg.width * jpeg.height > _MAX_JPEG_PIXELS:
        jpeg.close()
        raise UnusableImageError(_TOO_LARGE)
    jpeg.draft("RGB", (jpeg.width // _MAX_JPEG_REDUCTION, jpeg.height // _MAX_JPEG_REDUCTION))
    jpeg.info[_REDUCTION_KEY] = _MAX_JPEG_REDUCTION
    return jpeg


def _decode(source: Path | BytesIO, at_least: Size | None) -> Image.Image:
    with _open_image(source) as image:
        image.draft("RGB", at_least[::-1] if at_least else None)  # Pillow's sizes are (width, height)
        return ImageOps.exif_transpose(image) or image


def _decode_file(path: Path, at_least: Size | None) -> Image.Image:
    """Decode an image file. A JPEG may lack its end marker, but none of its data.

    One that lacks only the marker decodes the same whatever is put before a new one. One that is cut short does not.
    """
    try:
        return _decode(path, at_least)
    except OSError:
        data = path.read_bytes()
        if not data.startswith(_JPEG_START_MARKER):
            raise
        repaired = _decode(BytesIO(data + _JPEG_END_MARKER), at_least)
        with_filler = _decode(BytesIO(data + _JPEG_FILLER + _JPEG_END_MARKER), at_least)
        if repaired != with_filler:
            raise
        return repaired


def read_image(path: Path, at_least: Size | None = None) -> Image.Image:
    """Decode an image to 8-bit RGB, with its EXIF orientation applied. Raises UnusableImageError.

    With `at_least`, a JPEG may be decoded at a fraction of its size that is no smaller than that, which is faster.
    """
    try:
        image = _decode_file(path, at_least)
    except FileNotFoundError as error:
        raise UnusableImageError("there is no such file") from error
    except UnidentifiedImageError as error:
        is_tiff = path.suffix.lower() in (".tif", ".tiff", ".dng")
        expected = "a TIFF of 8 or 16 unsigned bits" if is_tiff else "an image in a format that Pillow reads"
        raise UnusableImageError(f"it is not {expected}") from error
    except (OSError, ValueError, SyntaxError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise UnusableImageError(f"it cannot be read ({reason})") from error
    if image.mode in ("I", "F"):
        raise UnusableImageError(
            "its pixels are signed or floating-point, so white is not defined; save it with 8 bits"
        )
    if image.mode.startswith("I;16"):
        high_bytes = np.asarray(image) >> 8
        image = Image.fromarray(high_bytes.astype(np.uint8))
    return image.convert("RGB")


def pixels_to_tensor(pixels: Image.Image | np.ndarray) -> Tensor:
    """Convert 8-bit pixels of shape (height, width, 3) to a float tensor of shape (3, height, width) in 0..1."""
    return torch.from_numpy(np.array(pixels)).permute(2, 0, 1).float() / 255


def convert_channels(rgb: Tensor, channels: int) -> Tensor:
    """Convert RGB of shape (..., 3, height, width) to a model's number of input channels.

    One channel is the luma, rounded to 8 bits. Channels past the third are copies that are shifted sideways, so that no
    two are the same.
    """
    if channels == 1:
        luma = (rgb * rgb.new_tensor(LUMA).view(3, 1, 1)).sum(-3, keepdim=True)
        return (luma * 255).round() / 255
    copies = [rgb.roll(_EXTRA_CHANNEL_SHIFT * index, -1) for index in range(math.ceil(channels / 3))]
    return torch.cat(copies, -3)[..., :channels, :, :]


@dataclass(frozen=True)
class InputFormat:
    """How an image is preprocessed for a model."""

    size: Size
    channels: int
    stride: int | None  # pad only to a multiple of this; None where a model needs exactly `size`
    is_centre_cropped: bool  # centre-crop as classifiers do, in place of letterboxing
    is_gray: bool = False  # convert to gray, and repeat that in all three colour channels
    resizes_as_detect: bool = False  # detect.py rounds the size and interpolates otherwise than val.py

    def scale_of(self, pixels: np.ndarray) -> float:
        """Return the scale at which an image fits the size, or covers it if it is centre-cropped."""
        ratios = [side / image_side for side, image_side in zip(self.size, pixels.shape, strict=False)]
        return max(ratios) if self.is_centre_cropped else min(ratios)


@dataclass(frozen=True)
class PreprocessedImage:
    """An image that has been letterboxed or centre-cropped to an input format."""

    rgb: Tensor  # (3, height, width) in 0..1
    content_box: Tensor  # left, top, right and bottom of the image within its padding, in pixels
    channels: int = 3  # that the model takes
    colour_rgb: Tensor | None = None  # `rgb` as it was before, if it was converted to gray

    @cached_property
    def tensor(self) -> Tensor:
        """The image as a batch of shape (1, channels, height, width), which both models of a comparison get."""
        return convert_channels(self.rgb, self.channels)[None].contiguous()

    def to_model_input(self, channels: int, is_gray: bool) -> Tensor:
        """Return the batch for one model that is run on its own. Unless `is_gray`, it gets the original colours."""
        rgb = self.rgb if is_gray or self.colour_rgb is None else self.colour_rgb
        return convert_channels(rgb, channels)[None].contiguous()

    @property
    def unpadded(self) -> Tensor:
        """The part of `rgb` that is not letterbox padding."""
        left, top, right, bottom = map(int, self.content_box)
        return self.rgb[:, top:bottom, left:right]


def _centre_crop(pixels: np.ndarray, input_format: InputFormat) -> PreprocessedImage:
    """Cut out the largest centred region that has the input's aspect ratio, and resize it to the input's size."""
    image_height, image_width = pixels.shape[:2]
    input_height, input_width = input_format.size
    scale = min(image_height / input_height, image_width / input_width)
    crop_height = max(round(input_height * scale), 1)
    crop_width = max(round(input_width * scale), 1)
    top = (image_height - crop_height) // 2
    left = (image_width - crop_width) // 2
    crop = pixels[top : top + crop_height, left : left + crop_width]
    resized = dependencies.import_opencv().resize(crop, (input_width, input_height))
    content_box = torch.tensor([0, 0, input_width, input_height])
    return PreprocessedImage(pixels_to_tensor(resized), content_box, input_format.channels)


def _letterbox(pixels: np.ndarray, input_format: InputFormat) -> PreprocessedImage:
    """Resize to fit the input's size exactly as val.py or detect.py does, and centre the result on gray padding."""
    cv2 = dependencies.import_opencv()
    image_height, image_width = pixels.shape[:2]
    input_height, input_width = input_format.size
    scale = input_format.scale_of(pixels)
    to_whole = round if input_format.resizes_as_detect else math.ceil
    height = min(max(to_whole(image_height * scale), 1), input_height)
    width = min(max(to_whole(image_width * scale), 1), input_width)
    interpolation = cv2.INTER_AREA if scale < 1 and not input_format.resizes_as_detect else cv2.INTER_LINEAR
    resized = cv2.resize(pixels, (width, height), interpolation=interpolation)

    stride = input_format.stride
    padded_height = round_up(height, stride) if stride else input_height
    padded_width = round_up(width, stride) if stride else input_width
    top = (padded_height - height) // 2
    left = (padded_width - width) // 2
    padding = (left, padded_width - width - left, top, padded_height - height - top)
    rgb = functional.pad(pixels_to_tensor(resized), padding, value=LETTERBOX_GRAY / 255)
    content_box = torch.tensor([left, top, left + width, top + height], dtype=torch.float32)
    return PreprocessedImage(rgb, content_box, input_format.channels)


def preprocess_pixels(pixels: np.ndarray, input_format: InputFormat) -> PreprocessedImage:
    """Letterbox 8-bit RGB of (height, width, 3), or centre-crop it for a classifier."""
    resize = _centre_crop if input_format.is_centre_cropped else _letterbox
    image = resize(pixels, input_format)
    if not input_format.is_gray:
        return image
    return replace(image, rgb=convert_channels(image.rgb, 1).repeat(3, 1, 1), colour_rgb=image.rgb)


def shrink_pixels(pixels: np.ndarray, scale: float) -> np.ndarray:
    """Scale an image down, to keep it in less memory. A scale of 1 or more leaves it as it is."""
    if scale >= 1:
        return pixels
    cv2 = dependencies.import_opencv()
    height, width = (math.ceil(side * scale) for side in pixels.shape[:2])
    return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)


class ImageFile:
    """An image file that is decoded once, however many models preprocess it. Raises UnusableImageError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        image = read_image(path)
        reduction = image.info.get(_REDUCTION_KEY, 1)
        self.size: Size = (image.height * reduction, image.width * reduction)  # as stored, to within that reduction
        self.pixels = np.asarray(image)  # (height, width, 3)
        self._preprocessed: dict[InputFormat, PreprocessedImage] = {}

    def preprocess(self, input_format: InputFormat) -> PreprocessedImage:
        """Return the image letterboxed, or centre-cropped for a classifier."""
        if input_format not in self._preprocessed:
            self._preprocessed[input_format] = preprocess_pixels(self.pixels, input_format)
        return self._preprocessed[input_format]


def load_image(path: Path, input_format: InputFormat) -> PreprocessedImage:
    """Decode and preprocess one image. Raises UnusableImageError."""
    return ImageFile(path).preprocess(input_format)


def load_usable_images(paths: Iterable[Path], input_format: InputFormat) -> Iterator[tuple[Path, PreprocessedImage]]:
    """Yield the path and the preprocessed image of each file that can be read. The others are skipped."""
    for path in paths:
        try:
            yield path, load_image(path, input_format)
        except UnusableImageError:
            continue
