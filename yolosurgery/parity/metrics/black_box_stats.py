"""Measurements for an INT8 model whose layers cannot be seen, such as a callable or a device's saved tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.metrics.errors import CONFIDENT, SCORES
from yolosurgery.parity.metrics.statistics import CENTRES, LOG_RATIO, SIZES
from yolosurgery.results import Aspect, Statistic

CONFIDENT_SCOPE = "confident"  # the `Statistic.scope` of ConfidentBoxStats
MIN_CONFIDENT_IMAGES = 6
MIN_CONFIDENT_BOXES = 100
_MIN_BOXES_ON_A_LEVEL = 50
# Times the median error. Right INT8 stays within 1.7 on images of what it finds; another image's outputs are
# beyond 3.2.
_OUTLIER_FACTOR = 3


class _OutputLimits(NamedTuple):
    """What rounding may do to one kind of output of the confident boxes."""

    columns: dict[int, str]  # in the errors of x, y, width, height and score
    unit: str
    bias: float
    local_bias: float  # on one level
    noise: float  # the mean absolute error


_LIMITS = {
    CENTRES: _OutputLimits({0: "x", 1: "y"}, "box lengths", bias=0.008, local_bias=0.015, noise=0.013),
    SIZES: _OutputLimits({2: "width", 3: "height"}, LOG_RATIO, bias=0.02, local_bias=0.03, noise=0.055),
    SCORES: _OutputLimits({4: ""}, "of 1", bias=0.03, local_bias=0.05, noise=0.055),
}


@dataclass
class _ErrorSums:
    """Running sums over some boxes, for each of x, y, width, height and score."""

    boxes: int
    signed: Tensor
    absolute: Tensor

    def __add__(self, other: "_ErrorSums") -> "_ErrorSums":
        return _ErrorSums(self.boxes + other.boxes, self.signed + other.signed, self.absolute + other.absolute)


class ConfidentBoxStats:
    """B's errors on the boxes that the models are confident of.

    Rounding moves these far less than it moves the background, so their limits are several times tighter than those
    over all candidates. But they exist only in images of what the model finds.
    """

    def __init__(self) -> None:
        self._images = 0
        self._by_stride: dict[float, _ErrorSums] = {}  # stride 0 if the levels are unknown

    def add(self, a: Prediction, b: Prediction) -> None:
        """Add one image's predictions, which must have the same shapes."""
        if a.boxes is None or b.boxes is None or a.confidences is None or b.confidences is None:
            return
        # Both models choose the boxes, since either alone would bias the score errors.
        best, labels = ((a.confidences[0] + b.confidences[0]) / 2).max(1)
        is_confident = best > CONFIDENT
        if not is_confident.any():
            return
        self._images += 1

        strides = torch.zeros_like(best)
        if levels := a.levels or b.levels:
            strides = torch.cat([torch.full((level.candidates,), level.stride) for level in levels])
        strides = strides[is_confident]
        boxes_a = a.boxes[0, is_confident]
        boxes_b = b.boxes[0, is_confident]
        min_size = strides[:, None].clamp(min=8)
        sizes_a = boxes_a[:, 2:].maximum(min_size)
        sizes_b = boxes_b[:, 2:].maximum(min_size)
        centre_errors = (boxes_b[:, :2] - boxes_a[:, :2]) / sizes_a
        size_errors = (sizes_b / sizes_a).log()
        score_errors = (b.confidences[0] - a.confidences[0]).gather(1, labels[:, None])[is_confident]
        errors = torch.cat([centre_errors, size_errors, score_errors], 1)

        for stride in strides.unique().tolist():
            on_level = errors[strides == stride]
            sums = _ErrorSums(len(on_level), on_level.sum(0), on_level.abs().sum(0))
            self._by_stride[stride] = self._by_stride[stride] + sums if stride in self._by_stride else sums

    @property
    def counts(self) -> tuple[int, int]:
        """The number of confident boxes, and of the images that have any."""
        return sum(sums.boxes for sums in self._by_stride.values()), self._images

    @property
    def has_enough(self) -> bool:
        """Whether there are enough confident boxes for the limits to hold."""
        boxes, images = self.counts
        return images >= MIN_CONFIDENT_IMAGES and boxes >= MIN_CONFIDENT_BOXES

    def report(self) -> Iterator[Statistic]:
        """Yield each statistic at its worst column and level. Call it only if `has_enough`."""
        first, *others = self._by_stride.values()
        total = sum(others, first)
        level_biases = {
            f"stride {stride:g}": sums.signed / sums.boxes
            for stride, sums in self._by_stride.items()
            if stride and sums.boxes >= _MIN_BOXES_ON_A_LEVEL
        }
        for name, limits in _LIMITS.items():
            yield _worst(name, "bias", {"": total.signed / total.boxes}, limits.bias)
            if level_biases:
                yield _worst(name, "local bias", level_biases, limits.local_bias)
            yield _worst(name, "noise", {"": total.absolute / total.boxes}, limits.noise)


def _worst(name: str, aspect: Aspect, means_by_group: Mapping[str, Tensor], limit: float) -> Statistic:
    values = {}
    for group, means in means_by_group.items():
        for column, label in _LIMITS[name].columns.items():
            values[", ".join(filter(None, (label, group)))] = float(means[column])
    where = max(values, key=lambda where: abs(values[where]))
    return Statistic(CONFIDENT_SCOPE, name, aspect, values[where], limit, _LIMITS[name].unit, where)


class OutlierImages:
    """Finds images on which B is much further from A than on the others.

    A graph computes the same way on every image. A device need not: it can drop a frame, or return an old buffer. A few
    such images vanish in any statistic over all of them.
    """

    def __init__(self) -> None:
        self._errors: list[float] = []
        self._errors_where_detections_changed: dict[str, float] = {}

    def add(self, name: str, a: Prediction, b: Prediction, detections_changed: bool) -> None:
        """Record one image's mean error in log box size."""
        if a.boxes is None or b.boxes is None or a.boxes.shape != b.boxes.shape:
            return
        log_sizes_a, log_sizes_b = (boxes[..., 2:].clamp(min=0).log1p() for boxes in (a.boxes, b.boxes))
        error = float((log_sizes_a - log_sizes_b).abs().mean())
        self._errors.append(error)
        # Images unlike the model's own are noisy too, but have no detections to change.
        if detections_changed:
            self._errors_where_detections_changed[name] = error

    def names(self) -> list[str]:
        """Return the names of the outliers."""
        limit = _OUTLIER_FACTOR * median(self._errors or [0])
        return [name for name, error in self._errors_where_detections_changed.items() if error > limit]
