"""Box mAP of two models on one data set, with the settings of YOLOv5's val.py and ultralytics' metrics."""

from array import array

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends import ultralytics_tools as tools
from yolosurgery.errors import InputError
from yolosurgery.parity.prediction import Prediction
from yolosurgery.results import Accuracy, ClassAccuracy, MapComparison

CONFIDENCE, IOU = 0.001, 0.6


class _Record:
    """One model's detections. Flat buffers, because small tensors kept among large ones fragment the heap."""

    def __init__(self) -> None:
        self.correct, self.scores, self.classes = bytearray(), array("f"), array("f")

    def add(self, prediction: Prediction, labels: Tensor, content: Tensor, as_scored: Tensor | None) -> None:
        found, _ = prediction.detections(CONFIDENCE, IOU, every_label=True)
        if as_scored is not None:
            found[:, 5] = as_scored[found[:, 5].long()]
            found = found[found[:, 5] >= 0]
        found[:, :4] = found[:, :4].clamp(content[:2].repeat(2), content[2:].repeat(2))
        self.correct += tools.correct_detections(found, labels).numpy().tobytes()
        self.scores.extend(found[:, 4].tolist())
        self.classes.extend(found[:, 5].tolist())

    def average_precision(self, truth: np.ndarray) -> np.ndarray:
        correct = np.frombuffer(self.correct, dtype=bool).reshape(-1, len(tools.IOU_THRESHOLDS))
        return tools.average_precision(correct, np.asarray(self.scores), np.asarray(self.classes), truth)


def _accuracy(name: str, instances: int, a: np.ndarray, b: np.ndarray) -> ClassAccuracy:
    def pair(first: np.ndarray, second: np.ndarray) -> MapComparison:
        return MapComparison(float(first.mean()), float(second.mean()), float(second.mean() - first.mean()))

    return ClassAccuracy(name, instances, pair(a[..., 0], b[..., 0]), pair(a, b))


class AccuracyTally:
    def __init__(self, names: list[str], model_indices: Tensor, second_as_first: Tensor | None = None) -> None:
        """`second_as_first` has the first model's class for each of the second's, or -1, unless they are in step."""
        tools.prepare_for_many_boxes()
        self._names, self._indices, self._as_scored = names, model_indices, (None, second_as_first)
        self._records = _Record(), _Record()
        self._truth = array("i")

    def add(self, predictions: tuple[Prediction, Prediction], labels: Tensor, content: Tensor) -> None:
        """`content` is where the image lies in the models' input."""
        origin, extent = content[:2].repeat(2), (content[2:] - content[:2]).repeat(2)
        classes = self._indices[labels[:, 0].long()]
        placed = torch.cat([classes[:, None].float(), labels[:, 1:] * extent + origin], 1)[classes >= 0]
        self._truth.extend(classes[classes >= 0].tolist())
        for record, prediction, as_scored in zip(self._records, predictions, self._as_scored, strict=True):
            record.add(prediction, placed, content, as_scored)

    def result(self, max_drop: float, sources: list[str]) -> Accuracy:
        truth = np.asarray(self._truth)
        if not len(truth):
            raise InputError("The usable images hold no labels of the model's classes, so there is no mAP to compare.")
        a, b = (record.average_precision(truth) for record in self._records)
        indices, counts = np.unique(truth, return_counts=True)
        classes = [
            _accuracy(self._names[index], int(count), a[row], b[row])
            for row, (index, count) in enumerate(zip(indices, counts, strict=True))
        ]
        return Accuracy(_accuracy("all", len(truth), a, b), classes, max_drop, sources)
