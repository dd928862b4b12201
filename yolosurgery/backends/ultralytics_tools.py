"""NMS and accuracy metrics, taken from ultralytics. Every use of its non-public API is in this file."""

import os
import sys
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from yolosurgery.safety import dependencies

MAX_DETECTIONS = 300  # detections in one image, as in val.py
IOU_THRESHOLDS = torch.linspace(0.5, 0.95, 10)
_OFFLINE_ENVIRONMENT = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
# ultralytics' NMS takes an input with six boxes for the output of an end-to-end model, so there must always be more.
_PADDING_BOXES = 7
_NO_TIME_LIMIT = 1e9  # seconds
_AP_POSITION = 5  # among the results of `ap_per_class`


class _UltralyticsParts(NamedTuple):
    """The modules and the one method that we use."""

    metrics: Any
    nms: Any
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
        from ultralytics.utils import metrics, nms, ops
    finally:
        Image.open = original_open
        for name in (*_OFFLINE_ENVIRONMENT, "OMP_NUM_THREADS"):
            os.environ.pop(name, None)
        os.environ.update(original_environment)
    return _UltralyticsParts(metrics, nms, ops, BaseValidator.match_predictions)


def enable_compiled_nms() -> None:
    """Import torchvision, which takes a second or two. Only then does ultralytics use its compiled NMS."""
    import_module("torchvision")


def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    confidence: float,
    iou: float,
    multi_label: bool,
    limit: int = MAX_DETECTIONS,
    agnostic: bool = False,
) -> tuple[Tensor, Tensor]:
    """Run NMS on one image's candidates: `boxes` as (candidates, 4) in xywh, and `scores` as (candidates, classes).

    A box may be kept for several classes, or only for its best one, as `multi_label` says. Returns the detections
    as rows of (x1, y1, x2, y2, score, class), and the index of the candidate that each came from.
    """
    rows = torch.cat([boxes, scores], 1)
    padding = boxes.new_zeros(_PADDING_BOXES, rows.shape[1])
    # NMS shifts each box by its class. In fp32, that would round a box according to its class's number.
    prediction = torch.cat([rows, padding]).T[None].double()
    detections, indices = _import_ultralytics().nms.non_max_suppression(
        prediction,
        confidence,
        iou,
        agnostic=agnostic,
        multi_label=multi_label,
        max_det=limit,
        max_time_img=_NO_TIME_LIMIT,
        return_idxs=True,
    )
    return detections[0].to(boxes), indices[0].flatten().long()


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
