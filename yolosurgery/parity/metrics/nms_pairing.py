"""Pairing the detections of a graph that ends in NMS with those of a model that gives every candidate.

Rounding can change which of two close boxes NMS keeps, and that changes others in turn. So B's detections need not
equal A's. They must be a valid result of NMS on A's candidates, give or take rounding:

- each of B's is one of A's candidates, scores above the threshold, and overlaps no other by more than the IoU;
- each of A's is among B's, or is suppressed by one of them, or scores too low to be kept.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yolosurgery.backends import ultralytics_tools as tools
from yolosurgery.data.images import Size
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.metrics.detections import (
    SAME_OBJECT_IOU,
    DetectionTable,
    Pairing,
    corners_coincide,
    pair_greedily,
)
from yolosurgery.parity.tolerances import ToleranceProfile
from yolosurgery.results import DetectionCounts, NmsSettings

# Settings that nobody has stated may be any that are usual: from detect.py's defaults to val.py's and ultralytics'.
_USUAL = NmsSettings()
_HIGHEST_USUAL_IOU = 0.7
_LOWEST_USUAL_MAX_DET = 100

_ALL_DETECTIONS = 1 << 20
_SCORE_FLOOR = 1e-6  # the absolute error of a runtime's sigmoid
_CANDIDATE_SCORE_RATIO = 4  # a candidate is looked for down to this many times below B's lowest score
# How far rounding may move a corner when NMS measures an overlap. Most exporters first shift each box by its class.
_CORNER_MARGINS = {"fp32": 0.1, "fp16": 1.0, "int8": 1.0}


class Observed(NamedTuple):
    """What a graph's detections show of its NMS. The defaults are those of no detections."""

    lowest_score: float = 1.0
    highest_iou: float = 0.0  # between two detections of one class
    most_detections: int = 0
    is_multi_label: bool = False

    def merge(self, other: "Observed") -> "Observed":
        """Return what the detections of both show together."""
        return Observed(
            min(self.lowest_score, other.lowest_score),
            max(self.highest_iou, other.highest_iou),
            max(self.most_detections, other.most_detections),
            self.is_multi_label or other.is_multi_label,
        )

    def usual_settings(self, stated: Mapping[str, Any]) -> NmsSettings:
        """Return the stated settings. For each of the others, take the usual value that is nearest to what was seen."""
        seen = NmsSettings(
            conf=min(_USUAL.conf, self.lowest_score * (1 - 1e-6)),
            iou=min(max(_USUAL.iou, self.highest_iou), _HIGHEST_USUAL_IOU),
            max_det=None,
            multi_label=self.is_multi_label,
        )
        return replace(seen, **stated)


@dataclass(frozen=True)
class NmsPairing:
    """How one image's detections pair up, and the boxes whose errors can be measured."""

    pairing: Pairing
    candidates: Prediction  # those of A's that B's detections are, with the score of the class that B gives
    detections: Prediction  # those detections, in the same order
    observed: Observed


def _clip(corners: Tensor, size: Size) -> Tensor:
    """Cut boxes off at the image's edges, as some exporters do."""
    return corners.clamp(min=0).minimum(corners.new_tensor(size[::-1] * 2))


def _scores_for(a: Prediction, rows: Tensor, labels: Tensor) -> Tensor:
    """Return (rows, labels): each candidate's confidence in each class. A class that A lacks scores 0."""
    scores = a.confidences_at(rows)
    exists = labels < scores.shape[1]
    return scores[:, labels * exists] * exists


class _Nearest(NamedTuple):
    """For each of B's detections, the candidate of A's that is most like it."""

    rows: Tensor
    corners: Tensor
    scores: Tensor  # of the detection's class
    distances: Tensor  # the largest error of a corner over the box's size, plus the relative error of the score


def _find_nearest(a: Prediction, found: Tensor, size: Size | None) -> _Nearest:
    assert a.boxes is not None
    best = a.best_confidences[0].nan_to_num()
    lowest = float(found[:, 4].min()) if len(found) else 1.0
    rows = (best >= min(lowest / _CANDIDATE_SCORE_RATIO, float(best.max()))).nonzero()[:, 0]
    corners = tools.xywh_to_xyxy(a.boxes[0, rows])
    compared, detected = (_clip(boxes, size) if size else boxes for boxes in (corners, found[:, :4]))
    sizes = (found[:, 2:4] - found[:, :2]).amax(1) + 1
    scores = _scores_for(a, rows, found[:, 5].long())
    distances = torch.cdist(compared, detected, p=torch.inf) / sizes + (scores - found[:, 4]).abs() / found[:, 4] / 4
    nearest_distances, nearest = distances.nan_to_num(torch.inf).min(0)
    own_scores = scores.gather(0, nearest[None])[0]
    return _Nearest(rows[nearest], corners[nearest], own_scores, nearest_distances)


def distance_to_candidates(a: Prediction, b: Prediction) -> float:
    """Return how far B's detections are from the nearest of A's candidates, on average. With none, it is infinite."""
    found, _ = b.run_nms(0, 1, multi_label=False, limit=_ALL_DETECTIONS)
    return float(_find_nearest(a, found, None).distances.mean()) if len(found) else torch.inf


class _Pairer:
    """Pairs the detections of one image."""

    def __init__(
        self, a: Prediction, b: Prediction, size: Size, stated: Mapping[str, Any], profile: ToleranceProfile
    ) -> None:
        self._a = a
        self._b = b
        self._size = size
        self._profile = profile
        self._found = DetectionTable(b, *b.run_nms(0, 1, multi_label=False, limit=_ALL_DETECTIONS))
        found = self._found.table
        self._nearest = nearest = _find_nearest(a, found, size)
        clipped = _clip(found[:, :4], size)
        clipped_candidates = _clip(nearest.corners, size)
        self._is_candidate = (tools.box_iou(clipped, clipped_candidates).diagonal() >= SAME_OBJECT_IOU) | (
            corners_coincide(clipped, clipped_candidates).diagonal()
        )
        self._has_right_score = (nearest.scores - found[:, 4]).abs() <= self._score_margin(found[:, 4])

        # Whether B clipped its boxes before NMS or after is not known, so each overlap is measured both ways.
        self._is_same_class = found[:, 5:] == found[:, 5]
        overlaps = tools.box_iou(found[:, :4], found[:, :4]).minimum(tools.box_iou(nearest.corners, nearest.corners))
        self._overlaps = overlaps.fill_diagonal_(0)
        self.observed = self._observe()
        self._settings = settings = self.observed.usual_settings(stated)
        limit = settings.max_det or max(len(found), _LOWEST_USUAL_MAX_DET)
        self._is_full = len(found) >= limit
        expected = a.run_nms(settings.conf, settings.iou, settings.multi_label, limit, settings.agnostic)
        self._expected = DetectionTable(a, *expected)

    def _score_margin(self, scores: Tensor) -> Tensor:
        """Return how far rounding may move each score. It moves a logit, and so moves a small score in proportion."""
        return self._profile.score_margin * (4 * scores).clamp(max=1) + _SCORE_FLOOR

    def _iou_margin(self, corners: Tensor) -> Tensor:
        shorter_sides = (corners[:, 2:4] - corners[:, :2]).amin(1).clamp(min=1e-3)
        return self._profile.score_margin + 2 * _CORNER_MARGINS[self._profile.precision] / shorter_sides

    def _observe(self) -> Observed:
        found = self._found.table
        if not len(found):
            return Observed()
        best_scores = self._a.best_confidences[0, self._nearest.rows]
        is_lesser_class = best_scores - self._nearest.scores > 2 * self._score_margin(best_scores)
        shares_its_box = (self._nearest.rows[:, None] == self._nearest.rows) & ~self._is_same_class
        return Observed(
            lowest_score=float(found[:, 4].min()),
            highest_iou=float((self._overlaps * self._is_same_class).nan_to_num().max()),
            most_detections=len(found),
            is_multi_label=bool((is_lesser_class & self._has_right_score & shares_its_box.any(1)).any()),
        )

    def _may_be_kept(self) -> Tensor:
        """Return for each of B's detections whether NMS may have kept it."""
        found = self._found.table
        is_above_threshold = found[:, 4] >= self._settings.conf - self._score_margin(found[:, 4])
        competes = self._is_same_class | self._settings.agnostic
        is_overlapped = (competes & (self._overlaps > self._settings.iou + self._iou_margin(found)[:, None])).any(1)
        return self._is_candidate & self._has_right_score & is_above_threshold & ~is_overlapped

    def _may_be_dropped(self, clipped_overlaps: Tensor) -> Tensor:
        """Return for each of A's detections whether NMS may have dropped it."""
        expected = self._expected.table
        found = self._found.table
        least_scores = expected[:, 4] - self._score_margin(expected[:, 4])
        cutoff = self.observed.lowest_score if self._is_full else self._settings.conf
        overlaps = clipped_overlaps.maximum(tools.box_iou(expected[:, :4], self._nearest.corners))
        is_overlapped = overlaps > self._settings.iou - self._iou_margin(expected)[:, None]
        may_be_that_class = _scores_for(self._a, self._expected.rows, found[:, 5].long()) >= least_scores[:, None]
        if self._settings.multi_label:
            may_be_that_class = expected[:, 5:] == found[:, 5]
        is_outscored = found[:, 4] >= least_scores[:, None]
        is_suppressed = is_overlapped & is_outscored & (may_be_that_class | self._settings.agnostic)
        return (least_scores <= cutoff) | is_suppressed.any(1)

    def pair(self) -> Pairing:
        """Give each detection of both models its status."""
        a = self._expected
        b = self._found
        overlaps = tools.box_iou(_clip(a.table[:, :4], self._size), _clip(b.table[:, :4], self._size))
        overlaps[(a.rows[:, None] == self._nearest.rows) & self._is_candidate] = 1
        may_match = a.table[:, 5:] == b.table[:, 5]
        if self._profile.precision != "int8":  # the worst errors are absolute, and so blind to small scores
            may_match &= self._has_right_score

        counts = DetectionCounts(matched=pair_greedily(a, b, overlaps * may_match, "matched"))
        for detections, is_borderline in ((a, self._may_be_dropped(overlaps)), (b, self._may_be_kept())):
            for index in detections.unpaired():
                if is_borderline[index]:
                    detections.status[index] = "borderline"
                    counts.borderline += 1
        counts.relabelled = pair_greedily(a, b, overlaps * (a.table[:, 5:] != b.table[:, 5]), "relabelled")
        counts.lost = len(a.unpaired())
        counts.gained = len(b.unpaired())
        return Pairing(counts, (a.boxes("lost"), b.boxes("gained")))

    def comparable_boxes(self) -> tuple[Prediction, Prediction]:
        """Return A's candidates and B's detections that are the same boxes, each with one score."""
        kept = self._is_candidate
        found = self._found.table[kept]

        def select(prediction: Prediction, rows: Tensor, corners: Tensor, scores: Tensor) -> Prediction:
            auxiliary = prediction.select_rows(rows).auxiliary
            boxes = tools.xyxy_to_xywh(_clip(corners, self._size))[None]
            labels = found[None, :, 5].long()
            return Prediction(boxes, scores[None, :, None], auxiliary=auxiliary, labels=labels, is_after_nms=True)

        nearest = self._nearest
        return (
            select(self._a, nearest.rows[kept], nearest.corners[kept], nearest.scores[kept]),
            select(self._b, self._found.rows[kept], found[:, :4], found[:, 4]),
        )


def pair_with_nms(
    a: Prediction, b: Prediction, size: Size, stated: Mapping[str, Any], profile: ToleranceProfile
) -> NmsPairing:
    """Pair one image's detections. `stated` has the fields of NmsSettings that B records, or that the user gave."""
    pairer = _Pairer(a, b, size, stated, profile)
    return NmsPairing(pairer.pair(), *pairer.comparable_boxes(), pairer.observed)
