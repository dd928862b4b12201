"""`predict --out`: each image with its detections drawn, and its YOLO label file.

ultralytics' Annotator is not used, because it downloads a font for any class name that is not ASCII.
"""

import colorsys
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from yolosurgery.data.images import ImageFile, assign_unique_names
from yolosurgery.errors import OutputError, format_names
from yolosurgery.flags import flag
from yolosurgery.report.box_labels import Rectangle, place_labels
from yolosurgery.results import Detection, ImagePredictions
from yolosurgery.safety import files

_LABELS_FOLDER = "labels"
_KEPT_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")  # any other image becomes a PNG
_SAVE_OPTIONS = {"quality": 95, "compress_level": 1}  # each format reads its own
_GOLDEN_RATIO = 0.618  # steps of this fraction round the colour wheel keep neighbouring classes far apart
_MASK_OPACITY = 110  # of 255
_MAX_NAME_LENGTH = 40

Colour = tuple[int, int, int]


def _colour_of(label: int) -> Colour:
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.85, 0.75))
    return red, green, blue


@cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)


def _caption(detection: Detection) -> str:
    """Return a detection's name and score. Pillow's own font has only ASCII, so any other name becomes its number."""
    is_drawable = detection.name.isascii() and detection.name.isprintable()
    return f"{detection.name[:_MAX_NAME_LENGTH] if is_drawable else f'class {detection.label}'} {detection.score:.2f}"


def draw(pixels: np.ndarray, result: ImagePredictions, masks: Sequence[np.ndarray]) -> Image.Image:
    """Return an image with its masks, boxes and captions drawn. A classifier's answers go in the top left corner."""
    image = Image.fromarray(pixels)
    for detection, mask in zip(result.detections, masks, strict=False):
        opacity = Image.fromarray(mask * np.uint8(_MASK_OPACITY)).resize(image.size, Image.Resampling.BILINEAR)
        image.paste(_colour_of(detection.label), mask=opacity)

    canvas = ImageDraw.Draw(image)
    line_width = max(round(sum(image.size) / 700), 1)
    font = _font(max(6 * line_width, 11))
    caption_height = round(1.3 * font.size)
    scale = image.width / result.size[1]  # below 1 only for a huge JPEG, which was decoded at a smaller size
    outlines = []
    for rank, detection in enumerate(result.detections):
        row = Rectangle(0, (rank + 1) * caption_height, 0, (rank + 1) * caption_height)
        outlines.append(Rectangle(*(scale * side for side in detection.box)) if detection.box else row)
    captions = list(map(_caption, result.detections))
    widths = [font.getlength(caption) + 2 * line_width for caption in captions]
    places = place_labels(outlines, widths, caption_height, Rectangle(0, 0, *image.size))

    for detection, outline in reversed(list(zip(result.detections, outlines, strict=True))):  # the best is on top
        if detection.box:
            canvas.rectangle(outline, outline=_colour_of(detection.label), width=line_width)
    for detection, caption, place in zip(result.detections, captions, places, strict=True):
        if place:
            canvas.rectangle(place, fill=_colour_of(detection.label))
            canvas.text((place.left + line_width, place.top), caption, fill="white", font=font)
    return image


def format_labels(result: ImagePredictions) -> str:
    """Return a YOLO label file: the class, then its box's centre and size or its polygon, over the image's size.

    A classifier's lines have the score and the name, as those of classify/predict.py do.
    """
    height, width = result.size
    lines = []
    for detection in result.detections:
        if detection.box is None:
            lines.append(f"{detection.score:.2f} {' '.join(detection.name.split())}")
            continue
        left, top, right, bottom = detection.box
        points = [[(left + right) / 2, (top + bottom) / 2], [right - left, bottom - top]]
        if detection.polygon is not None:
            # YOLOv5 reads all lines of a file as polygons or none, so a mask with no area gets its box's corners.
            corners = [[left, top], [right, top], [right, bottom], [left, bottom]]
            points = detection.polygon if len(detection.polygon) >= 3 else corners
        lines.append(" ".join([str(detection.label), *(f"{x / width:g} {y / height:g}" for x, y in points)]))
    return "".join(f"{line}\n" for line in lines)


class AnnotationFolder:
    """The folder of --out. It has the layout of detect.py's: the images, and their label files in labels/."""

    def __init__(self, folder: Path, images: Sequence[Path], force: bool) -> None:
        """Choose a name for each image, and refuse to replace one of `images`, or any file without `force`."""
        self._folder = folder
        self._force = force
        self._stems = assign_unique_names({path: path.stem for path in images})
        if os.path.lexists(folder) and not os.path.isdir(folder):
            raise OutputError(f"{folder} is a file. Name a folder for {flag('--out')}.")
        existing = [path for image in images for path in self._paths_for(image) if os.path.lexists(path)]
        sources = set(map(os.path.realpath, images))
        if own := [path for path in existing if os.path.realpath(path) in sources]:
            raise OutputError(
                f"{own[0]} is one of the images to run on, and would be drawn over. Choose a folder outside them for "
                f"{flag('--out')}."
            )
        if existing and not force:
            raise OutputError(
                f"{folder} already holds {format_names([path.name for path in existing], 3)}. Pass "
                f"{flag('--force', True)} to replace them, or choose another folder."
            )

    def _paths_for(self, image: Path) -> tuple[Path, Path]:
        stem = self._stems[image]
        suffix = image.suffix if image.suffix.lower() in _KEPT_SUFFIXES else ".png"
        return self._folder / f"{stem}{suffix}", self._folder / _LABELS_FOLDER / f"{stem}.txt"

    def write(self, file: ImageFile, result: ImagePredictions, masks: Sequence[np.ndarray]) -> ImagePredictions:
        """Write one image and its label file, which is empty if nothing was found.

        Return the result with their paths.
        """
        image_path, label_path = self._paths_for(file.path)
        try:
            label_path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OutputError(f"Cannot write {self._folder}: {error.strerror}. Choose another path.") from error
        with files.atomic_write(image_path, self._force) as temporary:
            image_format = Image.registered_extensions()[image_path.suffix.lower()]
            draw(file.pixels, result, masks).save(temporary, image_format, **_SAVE_OPTIONS)
        with files.atomic_write(label_path, self._force) as temporary:
            temporary.write_text(format_labels(result), encoding="utf-8", errors="replace")
        return replace(result, drawing=str(image_path), labels=str(label_path))
