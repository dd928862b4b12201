"""Box arithmetic and accuracy metrics, taken from ultralytics. Every use of its non-public API is in this file."""

import os
import sys
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from yolosurgery.safety import dependencies

IOU_THRESHOLDS = torch.linspace(0.5, 0.95, 10)
_OFFLINE_ENVIRONMENT = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
_AP_POSITION = 5  # among the results of `ap_per_class`


class _UltralyticsParts(NamedTuple):
    """The modules and the one method that we use."""

    metrics: Any
    ops: Any
    match_predictions: Any


@cache
def _import_ultralytics() -> _UltralyticsParts:
    """Import ultralytics without its side effects.

    Left to itself, the import looks up DNS names and changes the environment. It also replaces Pillow's `open` with
    one that runs pip when it meets a damaged image.
    """
    original_environment = dict(os.environ)
    original_open = Image.open
    dependencies.import_opencv()
    if "ultralytics" not in sys.modules:
        os.environ.update(_OFFLINE_ENVIRONMENT)
    try:
        from ultralytics.engine.validator import BaseValidator
        from ultralytics.utils import metrics, ops
    finally:
        Image.open = original_open
        for name in (*_OFFLINE_ENVIRONMENT, "OMP_NUM_THREADS"):
            os.environ.pop(name, None)
        os.environ.update(original_environment)
    return _UltralyticsParts(metrics, ops, BaseValidator.match_predictions)


def xywh_to_xyxy(centred: Tensor) -> Tensor:
    """Convert boxes from centre and size (xywh) to corners (xyxy)."""
    return _import_ultralytics().ops.xywh2xyxy(centred)


def xyxy_to_xywh(corners: Tensor) -> Tensor:
    """Convert boxes from corners (xyxy) to centre and size (xywh). This needs no import of ultralytics."""
    top_left, bottom_right = corners.split(2, -1)
    return torch.cat([(top_left + bottom_right) / 2, bottom_right - top_left], -1)


def box_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU of every pair of xyxy boxes, as (len(first), len(second))."""
    return _import_ultralytics().metrics.box_iou(first, second)


def find_true_positives(detections: Tensor, labels: Tensor) -> Tensor:
    """Match detections to labels, and return which are true positives, as (detections, IoU thresholds).

    `detections` are rows of (x1, y1, x2, y2, score, class), and `labels` are rows of (class, x1, y1, x2, y2).
    """
    ious = box_iou(labels[:, 1:], detections[:, :4])
    if not ious.numel():
        return torch.zeros(len(detections), len(IOU_THRESHOLDS), dtype=torch.bool)
    # The method reads only `iouv` from its validator, and a real one would want a data set and a folder to save in.
    validator = SimpleNamespace(iouv=IOU_THRESHOLDS)
    return _import_ultralytics().match_predictions(validator, detections[:, 5], labels[:, 0], ious)


def average_precision(correct: np.ndarray, scores: np.ndarray, classes: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the AP of each labelled class, in class order, as (classes, IoU thresholds).

    The first three arguments give each detection's true positives, score and class. `truth` is each label's class.
    """
    return _import_ultralytics().metrics.ap_per_class(correct, scores, classes, truth)[_AP_POSITION]
