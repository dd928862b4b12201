"""Pairing two models' detections after NMS, to count those that were matched, lost, gained or relabelled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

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

Status = Literal["matched", "lost", "gained", "relabelled", "borderline"]


@dataclass(frozen=True)
class Box:
    """One detection, for the report page. A classifier's answer has no corners."""

    corners: tuple[float, ...]
    score: float
    label: int
    status: Status


@dataclass(frozen=True)
class Pairing:
    """How the detections of one image pair up."""

    counts: DetectionCounts
    boxes: tuple[list[Box], list[Box]]  # A's and B's


@dataclass(frozen=True)
class ComparedImage:
    """One image with both models' detections."""

    result: ImageResult
    image: PreprocessedImage
    pairing: Pairing | None


class DetectionSummary:
    """The counts over all images, and the worst few images for the diagnosis and the report page."""

    def __init__(self, names: Sequence[list[str] | None]) -> None:
        self.names = names  # of A's classes and of B's
        self.counts: DetectionCounts | None = None  # None if the models have no detections to pair
        self.worst: list[ComparedImage] = []

    def add(self, compared: ComparedImage) -> None:
        """Count one image, and keep it if it is among the worst."""
        if compared.pairing:
            self.counts = (self.counts or DetectionCounts()) + compared.result.counts
        self.worst.append(compared)
        self.worst.sort(key=lambda each: (each.result.counts.changed, each.result.score_error), reverse=True)
        del self.worst[_WORST_IMAGES:]


def corners_coincide(first: Tensor, second: Tensor) -> Tensor:
    """Return for each two boxes whether their corners are within 5% of the longer side.

    IoU fails on very thin boxes.
    """
    longer_side = (first[:, 2:] - first[:, :2]).amax(1, keepdim=True)
    return (first[:, None] - second).abs().amax(2) <= longer_side / 20 + 0.5


class DetectionTable:
    """One model's detections in one image, each with its status once that is known."""

    def __init__(self, prediction: Prediction, table: Tensor, rows: Tensor) -> None:
        """`table` has the corners, score and class of each detection, and `rows` the candidate that it came from."""
        self._prediction = prediction
        self.table = table
        self.rows = rows
        self.status: dict[int, Status] = {}

    def has_candidate_like(self, row: int, detection: Tensor, margin: float, is_class_tied: bool) -> bool:
        """Return whether, before NMS, this model's candidate `row` was that box, with a score within `margin`."""
        assert self._prediction.boxes is not None
        boxes = self._prediction.boxes[0]
        if row >= len(boxes):
            return False
        scores = self._prediction.confidences_at(row)
        label = int(detection[5])
        if self._prediction.labels is not None and is_class_tied:  # it keeps one class, and either is right
            label = int(scores.argmax())
        if label >= len(scores):
            return False
        is_same_box = corners_coincide(tools.xywh_to_xyxy(boxes[row : row + 1]), detection[None, :4])
        return bool(is_same_box and abs(scores[label] - detection[4]) <= margin)

    def unpaired(self) -> list[int]:
        """Return the detections that have no status yet."""
        return [index for index in range(len(self.table)) if index not in self.status]

    def boxes(self, unpaired_status: Status) -> list[Box]:
        """Return the detections for the report page. Those with no status get `unpaired_status`."""
        return [
            Box(tuple(corners), score, int(label), self.status.get(index, unpaired_status))
            for index, (*corners, score, label) in enumerate(self.table.tolist())
        ]


def pair_greedily(a: DetectionTable, b: DetectionTable, overlaps: Tensor, status: Status) -> int:
    """Give `status` to unpaired detections that overlap, the highest IoU first. Return the number of pairs."""
    candidates = (overlaps >= SAME_OBJECT_IOU).nonzero().tolist()
    pairs = 0
    for i, j in sorted(candidates, key=lambda indices: -float(overlaps[indices[0], indices[1]])):
        if i not in a.status and j not in b.status:
            a.status[i] = status
            b.status[j] = status
            pairs += 1
    return pairs


def _is_class_tied(predictions: Sequence[Prediction], row: int, margin: float) -> bool:
    """Return whether the two best classes of a candidate are within `margin`, where only the best one was kept."""
    tables = (each.all_confidences for each in predictions)
    scores = next((table[0, row] for table in tables if table is not None and row < table.shape[1]), None)
    return scores is not None and int((scores >= scores.max() - margin).sum()) > 1


def pair_detections(prediction_a: Prediction, prediction_b: Prediction, margin: float) -> Pairing:
    """Pair two detectors' boxes in one image. `margin` is how far rounding may move a score."""
    both = prediction_a, prediction_b
    a, b = (DetectionTable(each, *each.run_nms(CONFIDENT, NMS_IOU, multi_label=False)) for each in both)
    overlaps = tools.box_iou(a.table[:, :4], b.table[:, :4])
    is_same_candidate = (a.rows[:, None] == b.rows) & corners_coincide(a.table[:, :4], b.table[:, :4])
    overlaps[is_same_candidate] = 1
    is_same_class = a.table[:, 5:] == b.table[:, 5]

    counts = DetectionCounts(matched=pair_greedily(a, b, overlaps * is_same_class, "matched"))
    # Rounding can move a score across the threshold, swap two close classes, or change which box NMS keeps.
    for detections, others in ((a, b), (b, a)):
        for index in detections.unpaired():
            row = int(detections.rows[index])
            if others.has_candidate_like(row, detections.table[index], margin, _is_class_tied(both, row, margin)):
                detections.status[index] = "borderline"
                counts.borderline += 1
    counts.relabelled = pair_greedily(a, b, overlaps, "relabelled")
    counts.lost = len(a.unpaired())
    counts.gained = len(b.unpaired())
    return Pairing(counts, (a.boxes("lost"), b.boxes("gained")))


def _pair_top_classes(probabilities_a: Tensor, probabilities_b: Tensor, margin: float) -> Pairing:
    """Pair two classifiers' top-1 answers for one image."""
    label_a = int(probabilities_a.argmax())
    label_b = int(probabilities_b.argmax())
    status: Status = "relabelled"
    if label_a == label_b:
        status = "matched"
    elif probabilities_a.shape == probabilities_b.shape and torch.allclose(
        probabilities_a, probabilities_b, rtol=0, atol=margin
    ):
        status = "borderline"
    answer_a = Box((), float(probabilities_a[label_a]), label_a, status)
    answer_b = Box((), float(probabilities_b[label_b]), label_b, status)
    return Pairing(DetectionCounts(**{status: 1}), ([answer_a], [answer_b]))


def pair_predictions(a: Prediction, b: Prediction, margin: float) -> Pairing | None:
    """Pair the results of two detectors or two classifiers for one image. Return None for any other two models."""
    if a.classes is None or b.classes is None or (a.boxes is None) != (b.boxes is None):
        return None
    if a.boxes is None:
        return _pair_top_classes(a.classes[0], b.classes[0], margin)
    return pair_detections(a, b, margin)
