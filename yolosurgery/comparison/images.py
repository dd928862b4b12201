"""Finding images, and turning one into the tensor that both sides get."""

import glob
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from yolosurgery.backends import ultralytics_tools
from yolosurgery.errors import InputError, RequestError
from yolosurgery.files import PathLike
from yolosurgery.nn.widths import round_up
from yolosurgery.parity.probes import with_channels
from yolosurgery.parity.subject import Facts

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".mpo", ".dng", ".pfm", ".avif", ".jp2")
_GRAY = 114 / 255
ImageSize = int | tuple[int, int]


def images_under(folder: Path) -> list[Path]:
    found = (Path(name) for name in glob.iglob(os.path.join(glob.escape(str(folder)), "**", "*"), recursive=True))
    return sorted(path for path in found if path.suffix.lower() in SUFFIXES and not path.is_dir())


def find_images(source: PathLike) -> list[Path]:
    """A folder, searched all the way down; a file; or a glob."""
    path = Path(source)
    if os.path.isdir(path):
        found = images_under(path)
    elif os.path.isfile(path):
        found = [path]
    else:
        matches = map(Path, glob.iglob(str(source), recursive=True))
        found = sorted(match for match in matches if match.suffix.lower() in SUFFIXES)
    if not found:
        raise InputError(f"There are no images at {source}. Name a folder, a file or a quoted glob.")
    return found


@dataclass(frozen=True)
class InputFormat:
    size: tuple[int, int]  # height, width
    channels: int
    stride: int | None  # pad only to a multiple of this; None where a model needs exactly `size`
    crops: bool  # as classifiers do, in place of padding

    @classmethod
    def shared_by(cls, models: list[Facts], wanted: ImageSize | None) -> "InputFormat":
        is_classifier = all(facts.task == "classify" for facts in models)
        stride = int(min(max(32, *(facts.largest_stride or 0 for facts in models)), 1024))
        asked = (wanted, wanted) if isinstance(wanted, int) else wanted
        if asked is not None and (len(asked) != 2 or not all(type(side) is int and 0 < side <= 8192 for side in asked)):
            raise RequestError("--imgsz takes a size in pixels up to 8192, or a height and a width such as 384,640.")
        sides = []
        for axis in (0, 1):
            needed = {side for facts in models if (side := facts.fixed_size[axis])} | (
                {asked[axis]} if asked else set()
            )
            if len(needed) > 1:
                raise RequestError(
                    f"The models must get the same image, but its {('height', 'width')[axis]} would have to be "
                    f"{' and '.join(map(str, sorted(needed)))}. Leave out --imgsz, or export at one size."
                )
            sides.append(needed.pop() if needed else round_up(224 if is_classifier else 640, stride))
        if any(side % stride for side in sides) and not is_classifier:
            nearest = ",".join(dict.fromkeys(str(round_up(side, stride)) for side in sides))
            raise RequestError(f"The image size must be a multiple of the stride, {stride}. Use --imgsz {nearest}.")
        is_fixed = any(any(facts.fixed_size) for facts in models)
        return cls((sides[0], sides[1]), models[0].channels, None if is_fixed else stride, is_classifier)


@dataclass(frozen=True)
class Picture:
    rgb: Tensor  # (3, height, width) in 0..1
    content: Tensor  # left, top, right and bottom of the image within its padding
    channels: int = 3

    @cached_property
    def tensor(self) -> Tensor:
        """(1, channels, height, width), for the models."""
        return with_channels(self.rgb, self.channels)[None].contiguous()


def _centre_crop(image: np.ndarray, size: tuple[int, int]) -> Picture:
    scale = min(have / side for have, side in zip(image.shape, size, strict=False))
    rows, columns = (max(round(side * scale), 1) for side in size)
    middle = image[(image.shape[0] - rows) // 2 :, (image.shape[1] - columns) // 2 :][:rows, :columns]
    pixels = torch.from_numpy(np.ascontiguousarray(middle)).permute(2, 0, 1).float()
    return Picture(
        functional.interpolate(pixels[None], size, mode="bilinear")[0] / 255, torch.tensor([0, 0, *size[::-1]])
    )


def _letterboxed(image: np.ndarray, form: InputFormat, has_border: bool) -> Picture | None:
    """val.py puts a gray border round each image, which is worth about 0.01 mAP.

    It adds half a stride or more. Where the size is fixed, the image shrinks by a twentieth to make room.
    """
    height, width = (side - 2 * (side // 40) if has_border and not form.stride else side for side in form.size)
    scale = min(height / image.shape[0], width / image.shape[1])
    scaled = round(image.shape[0] * scale), round(image.shape[1] * scale)
    if min(scaled) < 1:
        return None
    rgb = torch.from_numpy(ultralytics_tools.letterbox(image, (height, width), form.stride)).permute(2, 0, 1) / 255
    if has_border:
        whole = [round_up(side + form.stride / 2, form.stride) for side in scaled] if form.stride else form.size
        rows, columns = ((side - have) // 2 for side, have in zip(whole, rgb.shape[1:], strict=True))
        rgb = functional.pad(rgb, (columns, columns, rows, rows), value=_GRAY)
    top, left = ((have - side) // 2 for have, side in zip(rgb.shape[1:], scaled, strict=True))
    return Picture(rgb, torch.tensor([left, top, left + scaled[1], top + scaled[0]], dtype=torch.float32))


def load_picture(path: Path, form: InputFormat, as_in_validation: bool = False) -> Picture | None:
    """None if the file is no usable image."""
    image = ultralytics_tools.read_image(path)
    if image is None:
        return None
    picture = _centre_crop(image, form.size) if form.crops else _letterboxed(image, form, as_in_validation)
    return picture and replace(picture, channels=form.channels)
