"""Pairing up two models' detections after NMS."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from yolosurgery.backends import ultralytics_tools as tools
from yolosurgery.data.images import PreprocessedImage
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.metrics.errors import CONFIDENT
from yolosurgery.results import DetectionCounts, ImageResult

NMS_IOU = 0.45  # detect.py's default
SAME_OBJECT_IOU = 0.7
_WORST_IMAGES = 4


@dataclass(frozen=True)
class Box:
    corners: tuple[float, ...]
    score: float
    label: int
    status: str  # one of DetectionCounts' fields


@dataclass(frozen=True)
class Pairing:
    counts: DetectionCounts
    boxes: tuple[list[Box], list[Box]]


@dataclass(frozen=True)
class Sample:
    result: ImageResult
    picture: PreprocessedImage
    pairing: Pairing | None


class Samples:
    """The counts over all images, and the worst few for the diagnosis and the report page."""

    def __init__(self) -> None:
        self.names: Sequence[list[str] | None] = (None, None)  # of each side's classes
        self.counts: DetectionCounts | None = None
        self.worst: list[Sample] = []

    def add(self, sample: Sample) -> None:
        if sample.pairing:
            totals = zip(astuple(self.counts or DetectionCounts()), astuple(sample.result.counts), strict=True)
            self.counts = DetectionCounts(*map(sum, totals))
        self.worst.append(sample)
        self.worst.sort(key=lambda sample: (sample.result.counts.changed, sample.result.score_error), reverse=True)
        del self.worst[_WORST_IMAGES:]


def _coincide(first: Tensor, second: Tensor) -> Tensor:
    """For each pair, whether the corners are within a twentieth of the box's length. IoU fails on very thin boxes."""
    length = (first[:, 2:] - first[:, :2]).amax(1, keepdim=True)
    return (first[:, None] - second).abs().amax(2) <= length / 20 + 0.5


class _Side:
    def __init__(self, prediction: Prediction) -> None:
        assert prediction.boxes is not None
        self.boxes, self.scores_of = prediction.boxes[0], prediction.confidences_of
        self.found, self.rows = prediction.detections(CONFIDENT, NMS_IOU, every_label=False)
        self.status: dict[int, str] = {}

    def nearly_has(self, row: int, detection: Tensor, margin: float) -> bool:
        """Whether, before NMS, this side gave that very box a score within `margin`."""
        if row >= len(self.boxes) or detection[5] >= len(self.scores_of(row)):
            return False
        is_same_box = _coincide(tools.corners(self.boxes[row : row + 1]), detection[None, :4])
        return bool(is_same_box and abs(self.scores_of(row)[int(detection[5])] - detection[4]) <= margin)

    def unpaired(self) -> list[int]:
        return [index for index in range(len(self.found)) if index not in self.status]


def _pair(a: _Side, b: _Side, overlaps: Tensor, status: str) -> int:
    """Greedily, the best overlap first."""
    candidates = (overlaps >= SAME_OBJECT_IOU).nonzero().tolist()
    paired = 0
    for first, second in sorted(candidates, key=lambda pair: -float(overlaps[pair[0], pair[1]])):
        if first not in a.status and second not in b.status:
            a.status[first] = b.status[second] = status
            paired += 1
    return paired


def pair_detections(first: Prediction, second: Prediction, margin: float) -> Pairing:
    """`margin` is how far rounding may move a score."""
    a, b, counts = _Side(first), _Side(second), DetectionCounts()
    overlaps = tools.box_iou(a.found[:, :4], b.found[:, :4])
    overlaps[(a.rows[:, None] == b.rows) & _coincide(a.found[:, :4], b.found[:, :4])] = 1
    counts.matched = _pair(a, b, overlaps * (a.found[:, 5:] == b.found[:, 5]), "matched")
    # Rounding can move a score across the threshold, swap two close classes, or change which box NMS keeps.
    for side, other in ((a, b), (b, a)):
        for index in side.unpaired():
            if other.nearly_has(int(side.rows[index]), side.found[index], margin):
                side.status[index] = "borderline"
                counts.borderline += 1
    counts.relabelled = _pair(a, b, overlaps, "relabelled")
    counts.lost, counts.gained = len(a.unpaired()), len(b.unpaired())

    def boxes(side: _Side, otherwise: str) -> list[Box]:
        rows = enumerate(side.found.tolist())
        return [Box(tuple(row[:4]), row[4], int(row[5]), side.status.get(index, otherwise)) for index, row in rows]

    return Pairing(counts, (boxes(a, "lost"), boxes(b, "gained")))


def pair_top_classes(first: Tensor, second: Tensor, margin: float) -> Pairing:
    """A classifier's one answer for an image, from each side's probabilities."""
    a, b = int(first.argmax()), int(second.argmax())
    is_close = first.shape == second.shape and torch.allclose(first, second, rtol=0, atol=margin)
    status = "matched" if a == b else "borderline" if is_close else "relabelled"
    answers = [Box((), float(first[a]), a, status)], [Box((), float(second[b]), b, status)]
    return Pairing(DetectionCounts(**{status: 1}), answers)


def pair_predictions(a: Prediction, b: Prediction, margin: float) -> Pairing | None:
    """None unless both are detectors or both classifiers."""
    if a.classes is None or b.classes is None or (a.boxes is None) != (b.boxes is None):
        return None
    return pair_top_classes(a.classes[0], b.classes[0], margin) if a.boxes is None else pair_detections(a, b, margin)
