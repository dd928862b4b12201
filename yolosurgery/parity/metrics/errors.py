"""The worst and the mean difference between predictions, gathered over many inputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.results import Measure

CONFIDENT = 0.25  # YOLOv5's default threshold for showing a box
# Deep in an untrained model the values fade to rounding noise, so a whole model's layers are scaled by at least this.
MIN_LAYER_SCALE = 0.01
_AT_A_TIME = 1 << 18  # elements, which stay in the processor's cache


@dataclass(frozen=True)
class Tolerances:
    """None reports a figure without letting it decide."""

    boxes: float | None  # pixels
    confident_boxes: float | None
    scores: float | None
    relative: float | None  # layers, masks and logits, as a share of the largest value


_MUST_BE_SILENT = "scores that must be silent"
SILENT = 1e-3  # the least score that val.py counts
FP32 = Tolerances(boxes=0.05, confident_boxes=0.05, scores=1e-4, relative=1e-4)


def _largest(values: Tensor) -> float:
    largest = float(values.max()) if values.numel() else 0.0
    return math.inf if math.isnan(largest) else largest


def relative_error(reference: Tensor, other: Tensor, least_scale: float = 0) -> float:
    """The largest difference as a share of the largest reference value. Infinite for NaN or another shape."""
    if reference.shape != other.shape:
        return math.inf
    difference, scale = _largest((reference - other).abs_()), max(_largest(reference.abs()), least_scale)
    if difference == 0:
        return 0.0
    return difference / scale if math.isfinite(difference) and 0 < scale < math.inf else math.inf


def normalised_rms_error(reference: Tensor, other: Tensor) -> float:
    """The root mean square difference, over the reference's deviation. Infinite for NaN or another shape."""
    if reference.shape != other.shape:
        return math.inf
    share = (reference - other).norm() / (reference - reference.mean()).norm().clamp(min=1e-12)
    return float(share.nan_to_num(math.inf, math.inf))


def shape_difference(a: Tensor | None, b: Tensor | None) -> str:
    first = 0 if a is not None and b is not None and a.shape[1:] == b.shape[1:] else 1  # the batch, only if it is that
    shown = ("absent" if tensor is None else "×".join(map(str, tensor.shape[first:])) for tensor in (a, b))
    return "{} against {}".format(*shown)


def _differences(a: Tensor, b: Tensor) -> Iterator[Tensor]:
    """Absolute, and some rows at a time."""
    a, b = torch.atleast_2d(a, b)
    pieces = a.numel() // _AT_A_TIME + 1
    return ((one - other).abs_() for one, other in zip(a.chunk(pieces, 1), b.chunk(pieces, 1), strict=True))


class ErrorAccumulator:
    """The worst and mean difference of each kind of output, in constant memory."""

    def __init__(self) -> None:
        self._figures: dict[str, tuple[float, float, int]] = {}
        self._other_shapes: dict[str, str] = {}

    def _compare(self, name: str, a: Tensor | None, b: Tensor | None, scale: float = 1) -> float:
        if a is None and b is None:
            return 0.0
        if a is None or b is None or a.shape != b.shape:
            self._other_shapes[name], parts = shape_difference(a, b), iter([torch.tensor(math.inf)])
        else:
            parts = _differences(a, b)
        largest, (worst, total, count) = 0.0, self._figures.get(name, (0.0, 0.0, 0))
        for part in parts:
            largest = max(largest, _largest(part) / scale)
            total, count = total + float(part.sum()) / scale, count + part.numel()
        self._figures[name] = max(worst, largest), total, count
        return largest

    def add(self, a: Prediction, b: Prediction) -> float:
        """Returns the worst difference in scores for this pair."""
        self._compare("boxes", a.boxes, b.boxes)
        if a.objectness is not None and b.objectness is not None:
            scores = [(a.objectness, b.objectness), (a.classes, b.classes)]
        else:
            scores = [(a.confidences, b.confidences)]
        worst = max(self._compare("scores", *pair) for pair in scores)
        if a.boxes is not None and b.boxes is not None and a.boxes.shape == b.boxes.shape and a.classes is not None:
            is_confident = a.best >= CONFIDENT
            if is_confident.any():
                self._compare("confident boxes", a.boxes[is_confident], b.boxes[is_confident])
        for name in dict.fromkeys([*a.others, *b.others]):
            first, second = a.others.get(name), b.others.get(name)
            if name == "logits" and (first is None or second is None):
                continue  # an export may keep only the softmax
            if "extra columns" in name and first is not None and second is not None and first.shape == second.shape:
                sizes = first.abs().amax((0, 1)).clamp(min=1)  # some are pixels, and some are scores
                first, second = first / sizes, second / sizes
            scale = 1 if first is None else _largest(first.abs())
            self._compare(name, first, second, scale if 0 < scale < math.inf else 1)
        return worst

    def add_silent(self, scores: Tensor) -> None:
        """Those of classes or anchors that the other model lacks."""
        self._compare(_MUST_BE_SILENT, torch.zeros_like(scores), scores)

    def measures(self, tolerances: Tolerances) -> list[Measure]:
        limits = {
            "boxes": (tolerances.boxes, "px"),
            "confident boxes": (tolerances.confident_boxes, "px"),
            "scores": (tolerances.scores, ""),
            _MUST_BE_SILENT: (SILENT, ""),
        }
        return [
            Measure(name, worst, total / max(count, 1), *limits.get(name, (tolerances.relative, "relative")))
            for name, (worst, total, count) in sorted(self._figures.items(), key=lambda f: (f[0] not in limits, f[0]))
        ]

    def describe_excess(self, measure: Measure) -> str:
        if measure.name in self._other_shapes:
            return f"{measure.name} differ in shape: {self._other_shapes[measure.name]}"
        if not math.isfinite(measure.worst):
            return f"{measure.name} hold NaN or infinity"
        if measure.name == _MUST_BE_SILENT:
            return f"{measure.name} reach {measure.worst:.3g}, over the limit of {SILENT:g}"
        unit = " px" if measure.unit == "px" else ""
        return (
            f"{measure.name} differ by {measure.worst:.3g}{unit}, over the tolerance of {measure.tolerance:.3g}{unit}"
        )


def tells_apart(a: Prediction, b: Prediction) -> bool:
    """Whether two inputs' predictions differ clearly. If not, the signal has died and any model would pass."""
    tally = ErrorAccumulator()
    tally.add(a, b)
    return any(measure.worst > 10 * (measure.tolerance or 0) for measure in tally.measures(FP32))


def distance(a: Prediction, b: Prediction) -> float:
    """The mean differences, in fp32 tolerances so that pixels and scores add up."""
    tally = ErrorAccumulator()
    tally.add(a, b)
    total = sum(m.mean / (m.tolerance or 1) for m in tally.measures(FP32) if m.name != "confident boxes")
    return math.inf if math.isnan(total) else total
