"""Box mAP on a labelled data set, with the thresholds of YOLOv5's val.py and the metrics of ultralytics.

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
from yolosurgery.data.images import InputFormat
from yolosurgery.data.reader import ImageReader, LabelledImage
from yolosurgery.errors import InputError
from yolosurgery.options import Progress
from yolosurgery.parity.decoding.pairing import Predictor
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.results import Accuracy, ClassAccuracy, MapComparison, SkippedImage

_MIN_SCORE = 0.001
_NMS_IOU = 0.6


def detect_for_map(prediction: Prediction, min_score: float = _MIN_SCORE) -> Tensor:
    """Return the first image's detections after val.py's NMS, as rows of corners, score and class, best first."""
    return prediction.run_nms(min_score, _NMS_IOU, multi_label=True)[0]


class MapMeter:
    """Accumulates one model's detections against the labels, image by image."""

    def __init__(self, label_classes: Tensor, model_classes: Tensor | None = None) -> None:
        """Start with no images.

        Both arguments are lookup tables. `label_classes[i]` is the class under which a label of class i is scored, or
        -1 to ignore it. `model_classes` does the same for the model's detections, and None changes nothing.
        """
        self._label_classes = label_classes
        self._model_classes = model_classes
        # Flat buffers, because small tensors that are kept among large ones fragment the heap.
        self._true_positives = bytearray()
        self._scores = array("f")
        self._predicted_classes = array("f")
        self._true_classes = array("i")

    def add(self, prediction: Prediction, labels: Tensor, content_box: Tensor) -> None:
        """Score one image.

        `labels` has rows of class, x1, y1, x2, y2, with coordinates from 0 to 1. `content_box` is the x1, y1, x2, y2 of
        the image within the model's input, without the letterbox's padding.
        """
        top_left = content_box[:2].repeat(2)
        bottom_right = content_box[2:].repeat(2)
        classes = self._label_classes[labels[:, 0].long()]
        corners = labels[:, 1:] * (bottom_right - top_left) + top_left
        labels_in_pixels = torch.cat([classes[:, None].float(), corners], 1)[classes >= 0]

        detections = detect_for_map(prediction)
        if self._model_classes is not None:
            detections = detections[detections[:, 5] < len(self._model_classes)]  # a graph's class index can be any
            detections[:, 5] = self._model_classes[detections[:, 5].long()]
            detections = detections[detections[:, 5] >= 0]
        detections[:, :4] = detections[:, :4].clamp(top_left, bottom_right)

        self._true_classes.extend(classes[classes >= 0].tolist())
        self._true_positives += tools.find_true_positives(detections, labels_in_pixels).numpy().tobytes()
        self._scores.extend(detections[:, 4].tolist())
        self._predicted_classes.extend(detections[:, 5].tolist())

    @property
    def true_classes(self) -> np.ndarray:
        """The class of every labelled object so far."""
        return np.array(self._true_classes)

    def arrays(self) -> list[np.ndarray]:
        """Return each detection's true positives by IoU threshold, its score and its class; and `true_classes`."""
        # These are copies, because a buffer cannot grow while a view of it exists.
        true_positives = np.array(self._true_positives, dtype=bool).reshape(-1, len(tools.IOU_THRESHOLDS))
        return [true_positives, np.array(self._scores), np.array(self._predicted_classes), self.true_classes]


def average_precision(meters: Sequence[MapMeter]) -> np.ndarray:
    """Return the AP as (classes that have labels, IoU thresholds). Each meter holds some of one model's images."""
    arrays = zip(*(meter.arrays() for meter in meters), strict=True)
    return tools.average_precision(*map(np.concatenate, arrays))


@dataclass(frozen=True)
class MapEvaluator:
    """A model with its own preprocessing, and the meter that its detections go to."""

    model: Predictor
    input_format: InputFormat
    meter: MapMeter

    def add(self, image: LabelledImage, prediction: Prediction | None = None) -> None:
        """Score one image. Pass the `prediction` if the model has already run on it in this input format."""
        assert image.labels is not None
        preprocessed = image.file.preprocess(self.input_format)
        if prediction is None:
            # Saved tensors are looked up by the image's path. Other runners ignore this.
            self.model.runner.select_image(image.file.path, preprocessed.tensor)
            prediction = self.model(preprocessed.tensor)
        self.meter.add(prediction, image.labels, preprocessed.content_box)


def evaluate(evaluators: Sequence[MapEvaluator], dataset: Dataset, progress: Progress | None) -> list[SkippedImage]:
    """Score each model on the whole data set, and return the images that had to be skipped."""
    reader = ImageReader(dataset=dataset, progress=progress)
    for image in reader:
        for evaluator in evaluators:
            evaluator.add(image)
    return reader.skipped


def summarise_class(name: str, instances: int, ap_a: np.ndarray, ap_b: np.ndarray) -> ClassAccuracy:
    """Summarise APs whose last axis is the IoU threshold, from 0.5 up."""

    def means(a: np.ndarray, b: np.ndarray) -> MapComparison:
        return MapComparison(float(a.mean()), float(b.mean()), float(b.mean() - a.mean()))

    return ClassAccuracy(name, instances, map50=means(ap_a[..., 0], ap_b[..., 0]), map50_95=means(ap_a, ap_b))


def compare_map(
    a: MapEvaluator, b: MapEvaluator, names: Sequence[str], dataset: Dataset, max_drop: float | None
) -> Accuracy:
    """Return the mAP of two models that were scored on the same labels.

    `max_drop` is only recorded here, for the judge to apply. None sets no limit.
    """
    true_classes = a.meter.true_classes
    if not len(true_classes):
        raise InputError("The usable images hold no labels of the model's classes, so there is no mAP to compare.")
    if not np.array_equal(true_classes, b.meter.true_classes):
        raise InputError("The data set's images or labels changed while they were in use. Run the command again.")
    ap_a = average_precision([a.meter])
    ap_b = average_precision([b.meter])
    indices, counts = np.unique(true_classes, return_counts=True)
    classes = [
        summarise_class(names[index], int(count), ap_a[row], ap_b[row])
        for row, (index, count) in enumerate(zip(indices, counts, strict=True))
    ]
    return Accuracy(
        overall=summarise_class("all", len(true_classes), ap_a, ap_b),
        classes=classes,
        max_drop=math.inf if max_drop is None else max_drop,
        sources=list(map(str, dataset.sources)),
        image_size_a=list(a.input_format.size),
        image_size_b=list(b.input_format.size),
    )
