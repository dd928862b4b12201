"""NMS and accuracy metrics, from ultralytics. Every call into it that is no public API of its own is here."""

import os
import sys
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from yolosurgery.safety import dependencies

_OFFLINE = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
MOST_FOUND = 300  # in one image, as in val.py
IOU_THRESHOLDS = torch.linspace(0.5, 0.95, 10)


@cache
def _ultralytics() -> Any:
    """Left to itself, importing ultralytics looks up DNS names and changes the environment.

    It also replaces Pillow's `open` with one that runs pip when it meets a damaged image.
    """
    environment, open_image = dict(os.environ), Image.open
    dependencies.opencv()
    if "ultralytics" not in sys.modules:
        os.environ.update(_OFFLINE)
    try:
        from ultralytics.engine.validator import BaseValidator
        from ultralytics.utils import metrics, nms, ops
    finally:
        Image.open = open_image
        for name in (*_OFFLINE, "OMP_NUM_THREADS"):
            os.environ.pop(name, None)
        os.environ.update(environment)
    match = BaseValidator.match_predictions
    return SimpleNamespace(match=match, metrics=metrics, nms=nms, ops=ops)


def prepare_for_many_boxes() -> None:
    """ultralytics uses torchvision's compiled NMS only if that is imported, which takes a second or two."""
    import_module("torchvision")


def suppress(boxes: Tensor, scores: Tensor, confidence: float, iou: float, every_label: bool) -> tuple[Tensor, Tensor]:
    """One image's detections (corners, score, class) after NMS, and the row that each came from."""
    # NMS takes an input with six boxes for the output of an end-to-end model, so there are always more.
    columns = torch.cat([torch.cat([boxes, scores], 1), boxes.new_zeros(7, 4 + scores.shape[1])]).T[None]
    columns = columns.double()  # NMS shifts each box by its class, which in fp32 would round it by its class's number
    found, kept = _ultralytics().nms.non_max_suppression(
        columns, confidence, iou, multi_label=every_label, max_det=MOST_FOUND, max_time_img=1e9, return_idxs=True
    )
    return found[0].to(boxes), kept[0].flatten().long()


def corners(centred: Tensor) -> Tensor:
    return _ultralytics().ops.xywh2xyxy(centred)


def box_iou(first: Tensor, second: Tensor) -> Tensor:
    return _ultralytics().metrics.box_iou(first, second)


def correct_detections(detections: Tensor, labels: Tensor) -> Tensor:
    """For each detection and IoU threshold, whether it finds one of `labels` (class, corners)."""
    overlaps = box_iou(labels[:, 1:], detections[:, :4])
    if not overlaps.numel():
        return torch.zeros(len(detections), len(IOU_THRESHOLDS), dtype=torch.bool)
    # The method reads only `iouv` from its validator, and a real one would want a data set and a folder to save in.
    return _ultralytics().match(SimpleNamespace(iouv=IOU_THRESHOLDS), detections[:, 5], labels[:, 0], overlaps)


def average_precision(correct: np.ndarray, scores: np.ndarray, classes: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """(classes in `truth`, IoU thresholds), in class order."""
    return _ultralytics().metrics.ap_per_class(correct, scores, classes, truth)[5]
