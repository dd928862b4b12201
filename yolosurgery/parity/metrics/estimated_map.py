"""A faster model's drop in mAP, estimated with no labels. `benchmarks/optimize.py` measures how well that holds.

The original's detections at its trained size are the pseudo-labels. Two things keep them from flattering it:

- They are taken from a shifted copy of each image. The baseline then misses them by about as much as it misses real
  labels, and a candidate's boxes are not wrong merely for being other ones.
- Each counts as the square of its score, which stands for the probability that it is a real object.

The drop is the sum of two steps: from the baseline to the original at the candidate's size, and from there to the
candidate. Resizing gives other boxes, many of which are as good, so only part of its disagreement is a real loss.
Changed weights only add noise, so all of their disagreement is a real loss.

Each step is measured in two ways, and the larger figure counts. One is the AP against the pseudo-labels. The other is
each class's summed probability, which shows objects that are lost altogether, as when they become too small. It counts
for less after a change of weights, which tends to lower all scores alike, and AP depends only on their order.

A model can also be more accurate at a smaller size, if the objects are larger than those that it learned from. The
pseudo-labels cannot show that, but its best scores rise. A gain that is estimated from that rise in confidence is
subtracted from the first step.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends import ultralytics_tools as tools
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.metrics.accuracy import detect_for_map, summarise_class
from yolosurgery.parity.metrics.errors import CONFIDENT
from yolosurgery.results import ClassAccuracy

ESTIMATE_ERROR = 0.02  # in mAP50-95: a usual bound on the estimate's error, for drops and gains under 0.05
SHIFT = 12  # pixels, down and to the right: no whole number of cells on any level
_MIN_LABEL_SCORE = 0.05
_MIN_DETECTION_SCORE = 0.01
# A class's confidence is the sum of its scores to this power. YOLOv5 trains a score to predict its box's IoU, and the
# high power lets the well-placed boxes dominate.
_CONFIDENCE_POWER = 4
_CONFIDENCE_PRIOR = 1  # added to that sum, so that a few doubtful detections cannot multiply it
_MAX_RATIO = 2  # caps the factor by which a class's summed probability or confidence can rise
_RARE_SHARE = 0.25  # of the mean number of objects in a class
_ENOUGH_OBJECTS = 20  # a class with this many is never rare
_THRESHOLDS = tools.IOU_THRESHOLDS.numpy()


class _Factors(NamedTuple):
    """The real drop in AP for each unit of a measured one."""

    ap: float
    probability: float
    confidence: float  # a rise in it lowers the drop


# These are fitted to the mAP of the candidates in benchmarks/optimize.py.
_RESIZING = _Factors(ap=0.37, probability=0.7, confidence=0.55)
_CHANGED_WEIGHTS = _Factors(ap=1, probability=0.3, confidence=0)


def find_detections(prediction: Prediction, content_box: Tensor) -> Tensor:
    """Return one image's detections as rows of corners from 0 to 1, score and class, best first."""
    detections = detect_for_map(prediction, _MIN_DETECTION_SCORE)
    origin = content_box[:2].repeat(2)
    end = content_box[2:].repeat(2)
    detections[:, :4] = ((detections[:, :4] - origin) / (end - origin)).clamp(0, 1)
    return detections


def _probabilities(detections: np.ndarray) -> np.ndarray:
    scores = detections[:, 4]
    return np.where(scores > _MIN_LABEL_SCORE, scores**2, 0)


def _credits(detections: Tensor, labels: Tensor) -> np.ndarray:
    """Return the probability of the pseudo-label that each detection finds, as (detections, IoU thresholds)."""
    credits = np.zeros((len(detections), len(_THRESHOLDS)), np.float32)
    labels = labels[labels[:, 4] > _MIN_LABEL_SCORE]
    if not len(detections) or not len(labels):
        return credits
    # box_iou adds a constant to the union, which would count for a small box in coordinates from 0 to 1.
    overlaps = tools.box_iou(1000 * detections[:, :4], 1000 * labels[:, :4]) * (detections[:, 5:] == labels[:, 5])
    best_overlaps, best_labels = (values.numpy() for values in overlaps.max(1))
    probabilities = _probabilities(labels.numpy())
    for column, threshold in enumerate(_THRESHOLDS):
        (close,) = np.nonzero(best_overlaps >= threshold)
        found, first_finders = np.unique(best_labels[close], return_index=True)  # the best score takes each label
        credits[close[first_finders], column] = probabilities[found]
    return credits


def _weigh_classes(objects: np.ndarray) -> np.ndarray:
    """Return each class's weight in the mean, from its expected number of objects.

    A rare class counts for less. One object can move its AP by a tenth, which would otherwise decide the search.
    """
    return np.minimum(objects / np.clip(_RARE_SHARE * objects.mean(), 1, _ENOUGH_OBJECTS), 1)


class ClassScores(NamedTuple):
    """One model's results for every class."""

    ap: np.ndarray  # (classes, IoU thresholds)
    probability: np.ndarray  # (classes,): of its own detections, summed
    confidence: np.ndarray  # (classes,)


class _Drop(NamedTuple):
    """An estimated drop in AP."""

    overall: np.ndarray  # (IoU thresholds,)
    by_class: np.ndarray  # (classes, IoU thresholds)


class PseudoLabels:
    """The original's detections in some images, which other models are scored against."""

    def __init__(self, detections: list[Tensor], names: list[str]) -> None:
        """`detections` has what `find_detections` gives for each shifted image."""
        self._detections = detections
        self._names = names
        rows = torch.cat(detections).numpy()
        self._objects = self._sum_by_class(rows, _probabilities(rows))  # the expected number in each class
        self._class_weights = _weigh_classes(self._objects)
        self.confident_objects = self._sum_by_class(rows, rows[:, 4] > CONFIDENT).astype(int)

    def _sum_by_class(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(rows[:, 5].astype(int), values, len(self._names))

    def score(self, detections: list[Tensor]) -> ClassScores:
        """Score a model by its detections in the same images."""
        credits = np.concatenate([_credits(*pair) for pair in zip(detections, self._detections, strict=True)])
        rows = torch.cat(detections).numpy()
        best_first = np.argsort(-rows[:, 4], kind="stable")
        ap = np.zeros((len(self._names), len(_THRESHOLDS)))
        for index in np.flatnonzero(self._objects):
            found = credits[best_first[rows[best_first, 5] == index]]
            precision = found.cumsum(0) / np.arange(1, len(found) + 1)[:, None]
            envelope = np.maximum.accumulate(precision[::-1])[::-1]
            ap[index] = (envelope * found).sum(0) / self._objects[index]
        confidence = self._sum_by_class(rows, rows[:, 4] ** _CONFIDENCE_POWER) + _CONFIDENCE_PRIOR
        return ClassScores(ap, self._sum_by_class(rows, _probabilities(rows)), confidence)

    def _mean(self, by_class: np.ndarray) -> np.ndarray:
        return np.average(by_class, 0, self._class_weights)

    def _estimate_drop(self, before: ClassScores, after: ClassScores, factors: _Factors) -> _Drop:
        kept = np.minimum((after.probability + 1e-9) / (before.probability + 1e-9), _MAX_RATIO)[:, None]
        rise = np.minimum(after.confidence / before.confidence, _MAX_RATIO)[:, None] - 1

        def combine(ap_before: np.ndarray, ap_after: np.ndarray, kept: np.ndarray, rise: np.ndarray) -> np.ndarray:
            loss = np.maximum(factors.ap * (ap_before - ap_after), factors.probability * ap_before * (1 - kept))
            return loss - factors.confidence * ap_before * np.maximum(rise, 0)

        by_class = before.ap, after.ap, kept, rise
        return _Drop(combine(*map(self._mean, by_class)), combine(*by_class))

    def gain_from_confidence(self, baseline: ClassScores, resized: ClassScores) -> float:
        """Return how much a rise in confidence lowers the estimated drop in mAP50-95 at another size."""
        with_gain = self._estimate_drop(baseline, resized, _RESIZING)
        without_gain = self._estimate_drop(baseline, resized, _RESIZING._replace(confidence=0))
        return float((without_gain.overall - with_gain.overall).mean())

    def compare(
        self, baseline: ClassScores, resized: ClassScores, candidate: ClassScores
    ) -> tuple[ClassAccuracy, list[ClassAccuracy]]:
        """Return the estimated accuracy of the baseline and the candidate: overall, and for each class that is found.

        `resized` has the scores of the original at the candidate's size.
        """
        resizing = self._estimate_drop(baseline, resized, _RESIZING)
        changes = self._estimate_drop(resized, candidate, _CHANGED_WEIGHTS)

        def summarise(name: str, instances: int, before: np.ndarray, drop: np.ndarray) -> ClassAccuracy:
            return summarise_class(name, int(instances), before, np.clip(before - drop, 0, 1))

        overall_drop = resizing.overall + changes.overall
        overall = summarise("all", self.confident_objects.sum(), self._mean(baseline.ap), overall_drop)
        class_drops = resizing.by_class + changes.by_class
        columns = zip(self._names, self.confident_objects, baseline.ap, class_drops, strict=True)
        return overall, [summarise(*figures) for figures in columns if figures[1]]
