"""Differences between predictions, gathered over many inputs, and the tolerances they are held to."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from yolosurgery.parity.prediction import Prediction
from yolosurgery.results import Measure

CONFIDENT = 0.25  # YOLOv5's default threshold for showing a box


@dataclass(frozen=True)
class Tolerances:
    """None reports a figure without letting it decide."""

    boxes: float | None  # pixels
    confident_boxes: float | None
    scores: float | None
    relative: float | None  # layers, masks and logits, as a share of the largest value


FP32 = Tolerances(boxes=0.05, confident_boxes=0.05, scores=1e-4, relative=1e-4)


def _largest(values: Tensor) -> float:
    largest = float(values.max()) if values.numel() else 0.0
    return math.inf if math.isnan(largest) else largest


def relative_error(reference: Tensor, other: Tensor) -> float:
    """The largest difference as a share of the largest reference value. Infinite for NaN or another shape."""
    if reference.shape != other.shape:
        return math.inf
    difference, scale = _largest((reference - other).abs_()), _largest(reference.abs())
    if difference == 0:
        return 0.0
    return difference / scale if math.isfinite(difference) and 0 < scale < math.inf else math.inf


class Tally:
    """The worst and mean difference of each kind of output, in constant memory."""

    def __init__(self) -> None:
        self._figures: dict[str, tuple[float, float, int]] = {}

    def _record(self, name: str, differences: Tensor) -> None:
        worst, total, count = self._figures.get(name, (0.0, 0.0, 0))
        self._figures[name] = (
            max(worst, _largest(differences)),
            total + float(differences.sum()),
            count + differences.numel(),
        )

    def _compare(self, name: str, a: Tensor | None, b: Tensor | None, scale: float = 1) -> Tensor | None:
        if a is None and b is None:
            return None
        if a is None or b is None or a.shape != b.shape:
            self._record(name, torch.tensor(math.inf))
            return None
        differences = (a - b).abs_()
        self._record(name, differences if scale == 1 else differences / scale)
        return differences

    def add(self, a: Prediction, b: Prediction) -> None:
        boxes = self._compare("boxes", a.boxes, b.boxes)
        if a.objectness is not None and b.objectness is not None:
            self._compare("scores", a.objectness, b.objectness)
            self._compare("scores", a.classes, b.classes)
        else:
            self._compare("scores", a.confidences, b.confidences)
        if boxes is not None and a.classes is not None:
            best = a.classes.amax(2) * (1 if a.objectness is None else a.objectness[..., 0])
            if (is_confident := best >= CONFIDENT).any():
                self._record("confident boxes", boxes[is_confident])
        for name in dict.fromkeys([*a.others, *b.others]):
            if name != "logits" or (name in a.others and name in b.others):  # an export may keep only the softmax
                scale = _largest(a.others[name].abs()) if name in a.others else 1
                self._compare(name, a.others.get(name), b.others.get(name), scale if 0 < scale < math.inf else 1)

    def measures(self, tolerances: Tolerances, subject: str = "model") -> list[Measure]:
        limits = {
            "boxes": (tolerances.boxes, "px"),
            "confident boxes": (tolerances.confident_boxes, "px"),
            "scores": (tolerances.scores, ""),
        }
        return [
            Measure(name, worst, total / max(count, 1), *limits.get(name, (tolerances.relative, "relative")), subject)
            for name, (worst, total, count) in sorted(self._figures.items(), key=lambda item: item[0] not in limits)
        ]


def tells_apart(a: Prediction, b: Prediction) -> bool:
    """Whether two inputs' predictions differ clearly. If not, the signal has died and any model would pass."""
    tally = Tally()
    tally.add(a, b)
    return any(measure.worst > 10 * (measure.tolerance or 0) for measure in tally.measures(FP32))
