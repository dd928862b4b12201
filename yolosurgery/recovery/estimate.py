"""How much of the original's accuracy a lossy model keeps, estimated with no labels.

The original's confident detections, at its trained size, serve as pseudo-labels. The new model's mAP50-95 against those
is then mapped to a fraction of the real mAP. `benchmarks/recovery_verdicts.py` measures how well that holds.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends.runner import Runner
from yolosurgery.graph.interface import ClassSelection
from yolosurgery.parity.metrics.accuracy import MapMeter, average_precision
from yolosurgery.parity.metrics.agreement import Images, predict_each
from yolosurgery.results import AccuracyEstimate, ClassEstimate

# The real loss is (1 − mAP against pseudo-labels) to this power. It is smaller, because pseudo-labels count every move
# of a box as an error, and real labels are no more exact than the boxes.
_EXPONENT = 1.45
_FULL_WEIGHT = 10  # objects. A class with fewer counts for less in the mean
# The true loss can exceed the measured one by this many times 1 / sqrt(photos) of it. Few held-out photos miss the
# weak classes, and few training photos are overfitted.
_HELD_OUT_MARGIN = 2
_TRAINING_MARGIN = 4


class _PseudoLabelScores:
    """One model's results against the pseudo-labels of some photos."""

    def __init__(
        self, model: Runner, classes: ClassSelection, photos: Images, labels: Mapping[Path, Tensor], class_count: int
    ) -> None:
        self.meter = MapMeter(torch.arange(class_count))
        self.answers: list[tuple[int, bool]] = []  # for a classifier: the original's, and whether the model gives it
        self.photos = 0
        for path, image, prediction in predict_each(model, photos, classes):
            self.photos += 1
            if prediction.boxes is not None:
                self.meter.add(prediction, labels[path], image.content_box)
            elif len(labels[path]) and prediction.classes is not None:
                expected = int(labels[path][0, 0])
                self.answers.append((expected, int(prediction.classes.argmax()) == expected))


class _ClassScores(NamedTuple):
    """The results for each class that has pseudo-labels."""

    classes: np.ndarray
    instances: np.ndarray
    precision: np.ndarray  # (classes, IoU thresholds) of AP; or (classes, 1) of a classifier's top-1 agreement


def _scores_by_class(parts: Sequence[_PseudoLabelScores]) -> _ClassScores:
    if answers := [answer for part in parts for answer in part.answers]:
        expected, is_same = np.array(answers).T
        classes, instances = np.unique(expected, return_counts=True)
        return _ClassScores(classes, instances, np.array([[is_same[expected == index].mean()] for index in classes]))
    meters = [part.meter for part in parts]
    classes, instances = np.unique(np.concatenate([meter.true_classes for meter in meters]), return_counts=True)
    return _ClassScores(classes, instances, average_precision(meters) if len(classes) else np.zeros((0, 1)))


def _estimated_loss(parts: Sequence[_PseudoLabelScores]) -> float:
    """Return the estimated fraction of the accuracy that is lost."""
    scores = _scores_by_class(parts)
    if not len(scores.classes):
        return 1.0
    missed = 1 - float(np.average(scores.precision.mean(1), weights=np.minimum(scores.instances, _FULL_WEIGHT)))
    is_classifier = any(part.answers for part in parts)
    return missed if is_classifier else missed**_EXPONENT


def estimate_accuracy(
    model: Runner,
    classes: ClassSelection,
    held_out: Images,
    training_sample: Images,
    labels: Mapping[Path, Tensor],
    names: Sequence[str],
) -> AccuracyEstimate:
    """Estimate from the held-out photos, and from those together with some training photos, and take the lower."""
    unseen = _PseudoLabelScores(model, classes, held_out, labels, len(names))
    seen = _PseudoLabelScores(model, classes, training_sample, labels, len(names))
    loss_on_held_out = _estimated_loss([unseen])
    loss_on_all = _estimated_loss([unseen, seen])
    loss_bound = max(
        loss_on_held_out * (1 + _HELD_OUT_MARGIN / math.sqrt(unseen.photos)),
        loss_on_all * (1 + _TRAINING_MARGIN / math.sqrt(unseen.photos + seen.photos)),
    )
    by_class = [
        ClassEstimate(names[index], int(instances), float(precision[0]))
        for index, instances, precision in zip(*_scores_by_class([unseen, seen]), strict=True)
    ]
    return AccuracyEstimate(
        kept=1 - max(loss_on_held_out, loss_on_all), at_least=max(1 - loss_bound, 0), classes=by_class
    )
