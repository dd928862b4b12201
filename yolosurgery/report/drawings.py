"""The pixels and the geometry that the page's templates draw."""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple
from unicodedata import east_asian_width

import torch
from markupsafe import Markup
from PIL import Image
from torch import Tensor

from yolosurgery.data.images import pixels_to_tensor, read_image
from yolosurgery.data.probes import sample_photos
from yolosurgery.graph.edit import Site
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.block import round_up
from yolosurgery.nn.phases import PHASES, STOCK_ORDER
from yolosurgery.parity.metrics.detections import Box, Status
from yolosurgery.report.box_labels import Rectangle, place_labels
from yolosurgery.results import LayerDifference
from yolosurgery.rewrites.stem import Stem, recognise_stem

_FILTERS_SHOWN = 32
_TOP_MARGIN = 14  # of a chart, in SVG units
_LINES_ACROSS_PHOTO = 30  # a label's font size is the photo's longer side over this
_LABEL_HEIGHT = 1.35  # these two are in font sizes
_CHARACTER_WIDTH = 0.58
_MAX_NAME_LENGTH = 24
_MAX_LABELS = 10  # on one photo; more would hide the boxes that differ


def data_url(rgb: Tensor, kind: str = "png") -> Markup:
    """Encode a (3, height, width) image in 0..1 as a URL that holds its bytes."""
    buffer = io.BytesIO()
    pixels = (rgb.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).contiguous()
    Image.fromarray(pixels.numpy()).save(buffer, kind, quality=82)
    return Markup(f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}")


class DrawnBox(NamedTuple):
    """A detection on a photo, with its label."""

    outline: Rectangle
    status: Status
    title: str  # with the whole class name
    text: str
    label: Rectangle | None  # None if there is no room
    font_size: float


def _text_width(text: str) -> float:
    """Estimate the width of a text in font sizes. Chinese and Japanese characters are twice as wide."""
    return _CHARACTER_WIDTH * sum(2 if east_asian_width(character) in "WF" else 1 for character in text)


def label_boxes(boxes: Sequence[Box], names: Sequence[str], height: int, width: int) -> list[DrawnBox]:
    """Lay out one model's detections on a photo. Those that differ come first, and so get room for their labels."""
    image = Rectangle(0.0, 0.0, float(width), float(height))
    font_size = max(height, width) / _LINES_ACROSS_PHOTO
    drawn = []
    for box in sorted(boxes, key=lambda box: (box.status == "matched", box.status == "borderline", -box.score)):
        name = names[box.label] if box.label < len(names) else str(box.label)
        short_name = name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…"
        ending = f"{box.score:.2f}" if box.status in ("matched", "borderline") else f"{box.score:.2f} {box.status}"
        outline = Rectangle(*box.corners) if box.corners else image
        drawn.append(DrawnBox(outline, box.status, f"{name} {ending}", f"{short_name} {ending}", None, font_size))
    labelled = drawn if len(drawn) <= _MAX_LABELS else [box for box in drawn if box.status != "matched"]
    widths = [font_size * (_text_width(box.text) + 0.5) for box in labelled]
    labels = place_labels([box.outline for box in labelled], widths, font_size * _LABEL_HEIGHT, image)
    return [box._replace(label=label) for box, label in zip_longest(drawn, labels)]


class LogAxis:
    """A vertical axis from 1e-9, at the SVG coordinate `bottom`, up to the largest layer error or the tolerance."""

    def __init__(self, layers: Sequence[LayerDifference], tolerance: float, bottom: float) -> None:
        values = [value for value in (tolerance, *(layer.error for layer in layers)) if value > 0]
        self._bottom = bottom
        self._low = -9
        self._high = max([-3, *(math.ceil(math.log10(min(value, 10))) for value in values)])
        self.exponents = range(self._low, self._high + 1, 1 if self._high - self._low < 8 else 2)

    def y(self, value: float) -> float:
        """Return the SVG coordinate of a value, clamped to the axis."""
        exponent = min(max(math.log10(value), self._low), self._high) if value > 0 else self._low
        return _TOP_MARGIN + (self._bottom - _TOP_MARGIN) * (self._high - exponent) / (self._high - self._low)


class PercentAxis:
    """A vertical axis over the part of 0 to 100% that holds the fractions, from the SVG coordinate `bottom` up."""

    def __init__(self, fractions: Sequence[float], bottom: float) -> None:
        step = next(step for step in (1, 2, 5, 10, 20) if max(fractions) - min(fractions) <= step * 0.05)
        low = min(math.floor(min(fractions) * 100 / step) * step, 100 - step)
        high = max(round_up(max(fractions) * 100, step), low + step)
        self._bottom = bottom
        self.ticks = range(low, high + 1, step)

    def y(self, fraction: float) -> float:
        """Return the SVG coordinate of a fraction."""
        low, high = self.ticks[0], self.ticks[-1]
        return _TOP_MARGIN + (self._bottom - _TOP_MARGIN) * (high - fraction * 100) / (high - low)


def changed_stems(networks: Sequence[Network | None]) -> list[Stem]:
    """Return both models' stems if they are of different forms, and else none."""
    found = [recognise_stem(Site(Weights(network))) for network in networks if network]
    stems = [stem for stem in found if isinstance(stem, Stem)]
    return stems if len({stem.form for stem in stems}) == 2 else []


def photo_phases() -> Iterator[tuple[tuple[int, int], Tensor]]:
    """Yield the four half-size images that Focus makes of a sample photo, each with its row and column offset."""
    photo = read_image(sample_photos()[-1])
    photo.thumbnail((128, 128))  # small enough for single pixels to show
    pixels = pixels_to_tensor(photo)
    for row, column in PHASES:
        yield (row, column), pixels[:, row::2, column::2]


def filters(stem: Stem) -> list[list[Tensor]]:
    """Return the stem's first filters as RGB patches, each scaled by its largest weight.

    A filter that reads the four pixel phases apart gives four patches, in reading order. Any other gives one.
    """
    weights = stem.trained.conv.weight.detach().float().cpu()[:_FILTERS_SHOWN]
    reads_phases = stem.form in ("focus", "conv2-3")
    if reads_phases:
        weights = STOCK_ORDER.space_to_depth(stem.to_conv_kernel(weights))
    weights = torch.nan_to_num(weights / weights.abs().amax((1, 2, 3), keepdim=True)) / 2 + 0.5
    if reads_phases:
        return [[_as_rgb(kernel.chunk(4)[phase]) for phase in (0, 2, 1, 3)] for kernel in weights]
    return [[_as_rgb(kernel)] for kernel in weights]


def _as_rgb(patch: Tensor) -> Tensor:
    return patch[:3] if len(patch) >= 3 else patch[:1].expand(3, -1, -1)
