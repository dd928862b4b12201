"""Finding images, and turning one into the tensor that both sides get."""

import glob
import os
from dataclasses import dataclass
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
    tensor: Tensor  # (1, channels, height, width), for the models
    content: Tensor  # left, top, right and bottom of the image within its padding


def _with_border(rgb: Tensor, content: tuple[int, int], stride: int) -> Tensor:
    """val.py pads by at least half a stride, which is worth about 0.01 mAP."""
    rows, columns = (
        (round_up(side + stride / 2, stride) - have) // 2 for side, have in zip(content, rgb.shape[1:], strict=True)
    )
    return functional.pad(rgb, (columns, columns, rows, rows), value=_GRAY)


def load_picture(path: Path, form: InputFormat, as_in_validation: bool = False) -> Picture | None:
    image = ultralytics_tools.read_image(path)
    if image is None:
        return None
    height, width = image.shape[:2]
    scale = (max if form.crops else min)(form.size[0] / height, form.size[1] / width)
    scaled = round(height * scale), round(width * scale)
    if min(scaled) < 1:
        return None
    if form.crops:
        rows, columns = (
            max(min(round(side / scale), have), 1) for side, have in zip(form.size, (height, width), strict=True)
        )
        middle = image[(height - rows) // 2 :, (width - columns) // 2 :][:rows, :columns]
        pixels = torch.from_numpy(np.ascontiguousarray(middle)).permute(2, 0, 1).float()
        rgb = functional.interpolate(pixels[None], form.size, mode="bilinear")[0] / 255
    else:
        rgb = torch.from_numpy(ultralytics_tools.letterbox(image, form.size, form.stride)).permute(2, 0, 1) / 255
        if as_in_validation and form.stride:
            rgb = _with_border(rgb, scaled, form.stride)
    top, left = ((have - side) // 2 for have, side in zip(rgb.shape[1:], scaled, strict=True))
    content = torch.tensor([left, top, left + scaled[1], top + scaled[0]], dtype=torch.float32)
    return Picture(rgb, with_channels(rgb, form.channels)[None].contiguous(), content)
