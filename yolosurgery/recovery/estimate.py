"""How much of the original's accuracy a lossy model keeps, estimated with no labels.

The original's confident detections, at its trained size, serve as pseudo-labels, and the new model's mAP50-95 against
those is mapped to a share of the real mAP. `benchmarks/recovery_verdicts.py` measures how well that holds.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends.runner import Runner
from yolosurgery.data.images import PreprocessedImage
from yolosurgery.graph.interface import ClassSelection
from yolosurgery.parity.metrics.accuracy import MapMeter, average_precision
from yolosurgery.parity.metrics.agreement import predictions
from yolosurgery.results import AccuracyEstimate, ClassEstimate

# Pseudo-labels count every move of a box as an error, and real labels are no more exact than the boxes.
_EXPONENT = 1.45
_FULL_WEIGHT = 10  # objects. A class with fewer counts for less in the mean
# The true loss can exceed the measured one by this many times 1 / sqrt(photos) of it. Few held-out photos miss the
# weak classes, and few training photos are overfitted.
_HELD_OUT_MARGIN = 2
_TRAINING_MARGIN = 4

Photos = Iterable[tuple[Path, PreprocessedImage]]


class _Scores:
    """One model's results against the pseudo-labels of some photos."""

    def __init__(
        self, model: Runner, kept: ClassSelection, photos: Photos, labels: Mapping[Path, Tensor], classes: int
    ) -> None:
        self.meter = MapMeter((0, 0), torch.arange(classes))
        self.answers: list[tuple[int, bool]] = []  # for a classifier: the original's, and whether the model gives it
        self.photos = 0
        for path, picture, prediction in predictions(model, photos, kept):
            self.photos += 1
            if prediction.boxes is not None:
                self.meter.add(prediction, labels[path], picture.content)
            elif len(labels[path]) and prediction.classes is not None:
                expected = int(labels[path][0, 0])
                self.answers.append((expected, int(prediction.classes.argmax()) == expected))


def _by_class(parts: Sequence[_Scores]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the classes, their numbers of objects, and their AP at each IoU. A classifier has its top-1 agreement."""
    if answers := [answer for part in parts for answer in part.answers]:
        expected, is_same = np.array(answers).T
        classes, counts = np.unique(expected, return_counts=True)
        return classes, counts, np.array([[is_same[expected == index].mean()] for index in classes])
    meters = [part.meter for part in parts]
    classes, counts = np.unique(np.concatenate([meter.truth for meter in meters]), return_counts=True)
    return classes, counts, average_precision(meters) if len(classes) else np.zeros((0, 1))


def _loss(parts: Sequence[_Scores]) -> float:
    """Return the estimated share of the accuracy that is lost."""
    classes, counts, precision = _by_class(parts)
    if not len(classes):
        return 1.0
    missed = 1 - float(np.average(precision.mean(1), weights=np.minimum(counts, _FULL_WEIGHT)))
    return missed if any(part.answers for part in parts) else missed**_EXPONENT


def estimate_accuracy(
    model: Runner,
    kept: ClassSelection,
    held_out: Photos,
    others: Photos,
    labels: Mapping[Path, Tensor],
    names: Sequence[str],
) -> AccuracyEstimate:
    """Estimate from the held-out photos, and from those together with `others`, and take the lower of the two."""
    unseen, seen = (_Scores(model, kept, photos, labels, len(names)) for photos in (held_out, others))
    on_held_out, on_all = _loss([unseen]), _loss([unseen, seen])
    most = max(
        on_held_out * (1 + _HELD_OUT_MARGIN / math.sqrt(unseen.photos)),
        on_all * (1 + _TRAINING_MARGIN / math.sqrt(unseen.photos + seen.photos)),
    )
    classes = [
        ClassEstimate(names[index], int(count), float(precision[0]))
        for index, count, precision in zip(*_by_class([unseen, seen]), strict=True)
    ]
    return AccuracyEstimate(1 - max(on_held_out, on_all), max(1 - most, 0), classes)
