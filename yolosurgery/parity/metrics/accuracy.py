"""Box mAP on a labelled data set, with the thresholds of YOLOv5's val.py and ultralytics' metrics.

Every model is scored as it is deployed: each image is letterboxed to the model's whole input size.
"""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends import ultralytics_tools as tools
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import InputFormat, PreprocessedImage, Size, UnusableImage, load_image
from yolosurgery.errors import InputError
from yolosurgery.options import Progress
from yolosurgery.parity.decoding.pairing import Predictor
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.results import Accuracy, ClassAccuracy, MapComparison, SkippedImage

CONFIDENCE, IOU = 0.001, 0.6


class MapMeter:
    """One model's detections against the labels, gathered image by image."""

    def __init__(self, size: Size, label_classes: Tensor, model_classes: Tensor | None = None) -> None:
        """Both tensors map class indices, of the labels and of the model, to the scored ones. -1 is not scored."""
        tools.prepare_for_many_boxes()
        self.size = size
        self._label_classes = label_classes
        self._model_classes = model_classes
        # Flat buffers, because small tensors kept among large ones fragment the heap.
        self._correct = bytearray()
        self._scores = array("f")
        self._classes = array("f")
        self._truth = array("i")

    def add(self, prediction: Prediction, labels: Tensor, content: Tensor) -> None:
        """Score one image. `labels` are normalised, and `content` is where the image lies in the model's input."""
        origin, end = content[:2].repeat(2), content[2:].repeat(2)
        classes = self._label_classes[labels[:, 0].long()]
        placed = torch.cat([classes[:, None].float(), labels[:, 1:] * (end - origin) + origin], 1)[classes >= 0]
        found, _ = prediction.detections(CONFIDENCE, IOU, every_label=True)
        if self._model_classes is not None:
            found[:, 5] = self._model_classes[found[:, 5].long()]
            found = found[found[:, 5] >= 0]
        found[:, :4] = found[:, :4].clamp(origin, end)
        self._truth.extend(classes[classes >= 0].tolist())
        self._correct += tools.correct_detections(found, placed).numpy().tobytes()
        self._scores.extend(found[:, 4].tolist())
        self._classes.extend(found[:, 5].tolist())

    @property
    def truth(self) -> np.ndarray:
        """The class of every labelled object so far."""
        return np.asarray(self._truth)

    def columns(self) -> list[np.ndarray]:
        """Return each detection's hits by IoU threshold, its score and its class; and `truth`."""
        correct = np.frombuffer(self._correct, dtype=bool).reshape(-1, len(tools.IOU_THRESHOLDS))
        return [correct, np.asarray(self._scores), np.asarray(self._classes), self.truth]


def average_precision(meters: Sequence[MapMeter]) -> np.ndarray:
    """Return (classes that have labels, IoU thresholds) over the images of all the meters, in class order."""
    columns = zip(*(meter.columns() for meter in meters), strict=True)
    return tools.average_precision(*map(np.concatenate, columns))


def _class_accuracy(name: str, instances: int, a: np.ndarray, b: np.ndarray) -> ClassAccuracy:
    def pair(first: np.ndarray, second: np.ndarray) -> MapComparison:
        return MapComparison(float(first.mean()), float(second.mean()), float(second.mean() - first.mean()))

    return ClassAccuracy(name, instances, pair(a[..., 0], b[..., 0]), pair(a, b))


def compare_map(a: MapMeter, b: MapMeter, names: Sequence[str], dataset: Dataset, max_drop: float | None) -> Accuracy:
    """Return the mAP of two models that were scored on the same labels."""
    if not len(a.truth):
        raise InputError("The usable images hold no labels of the model's classes, so there is no mAP to compare.")
    if not np.array_equal(a.truth, b.truth):
        raise InputError("The data set's images or labels changed while they were in use. Run the command again.")
    first, second = average_precision([a]), average_precision([b])
    indices, counts = np.unique(a.truth, return_counts=True)
    classes = [
        _class_accuracy(names[index], int(count), first[row], second[row])
        for row, (index, count) in enumerate(zip(indices, counts, strict=True))
    ]
    return Accuracy(
        overall=_class_accuracy("all", len(a.truth), first, second),
        classes=classes,
        max_drop=math.inf if max_drop is None else max_drop,
        sources=list(map(str, dataset.places)),
        image_size_a=list(a.size),
        image_size_b=list(b.size),
    )


@dataclass(frozen=True)
class ScoredModel:
    """A model with its own preprocessing, and the meter that its detections go to."""

    side: Predictor
    form: InputFormat
    meter: MapMeter


def score_models(models: Sequence[ScoredModel], dataset: Dataset, progress: Progress | None) -> list[SkippedImage]:
    """Run each model on the data set, and return the images that had to be skipped."""
    skipped = []
    for done, path in enumerate(dataset.images, 1):
        try:
            labels = dataset.labels(path)
            pictures: dict[InputFormat, PreprocessedImage] = {
                form: load_image(path, form) for form in {m.form for m in models}
            }
        except UnusableImage as problem:
            skipped.append(SkippedImage(str(path), str(problem)))
        else:
            for model in models:
                picture = pictures[model.form]
                model.side.runner.select_image(path, picture.tensor)
                model.meter.add(model.side(picture.tensor), labels, picture.content)
        if progress:
            progress(done, len(dataset.images))
    return skipped


def first_usable(dataset: Dataset, form: InputFormat) -> tuple[int, PreprocessedImage]:
    """Return the first of a data set's images that can be read, and its index."""
    reasons = []
    for index, path in enumerate(dataset.images):
        try:
            dataset.labels(path)
            return index, load_image(path, form)
        except UnusableImage as problem:
            reasons.append(f"{path}: {problem}")
    raise InputError(f"None of the {len(reasons)} images is usable ({reasons[0]}). Nothing was compared.")
