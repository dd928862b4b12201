"""What was measured of a B that ends in NMS, and so gives only its detections."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from torch import Tensor

from yolosurgery.backends.runner import Output
from yolosurgery.errors import InputError, RequestError
from yolosurgery.flags import flag
from yolosurgery.parity.decoding.pairing import ModelPair
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.evidence import MAIN_SCOPE, VerificationEvidence
from yolosurgery.parity.metrics.black_box_stats import ConfidentBoxStats
from yolosurgery.parity.metrics.detections import Pairing
from yolosurgery.parity.metrics.nms_pairing import NmsPairing, Observed, pair_with_nms
from yolosurgery.parity.metrics.statistics import CENTRES, CLASSES, SIZES
from yolosurgery.results import DetectionCounts, NmsSettings, Statistic

# `export` first verifies the same graph without NMS, and then its NMS at a threshold that many boxes pass.
VerifiedBefore = Literal["nothing", "candidates", "candidates and NMS"]

_ROUND_CONFS = (0.001, 0.005, 0.01, 0.05, 0.1, 0.15, 0.2, 0.25)
_ROUND_IOUS = (0.45, 0.5, 0.6, 0.65, 0.7)


def check_nms_is_comparable(pair: ModelPair, given: Mapping[str, Any]) -> None:
    """Refuse an A that ends in NMS, and settings of NMS for a B that has none."""
    if pair.a.layout.is_after_nms:
        raise InputError(
            f"{pair.a.runner.info.path} ends in NMS, so it cannot serve as the reference. Name the checkpoint "
            "first, as A."
        )
    if pair.b.layout.is_after_nms and pair.a.layout.task not in ("detect", "segment"):
        raise InputError(
            f"{pair.b.runner.info.path} gives detections, and {pair.a.runner.info.path} is no detector whose outputs "
            "we can read. Name the checkpoint that it was exported from."
        )
    if given and not pair.b.layout.is_after_nms:
        raise RequestError(
            f"{flag('--conf')}, {flag('--iou')} and {flag('--max-det')} are for a B that ends in NMS, and "
            f"{pair.b.runner.info.path} does not. Leave them out."
        )


def _round_down(value: float) -> float:
    """Return the value with two significant digits, and never above it."""
    digits = 1 - math.floor(math.log10(value))
    return round(math.floor(value * 10**digits) / 10**digits, digits)


@dataclass
class NmsEvidence(VerificationEvidence):
    """The errors here are those of B's detections against the candidates of A's that they are."""

    stated: Mapping[str, Any] = field(default_factory=dict)  # the fields of NmsSettings that are recorded or given
    verified_before: VerifiedBefore = "nothing"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.observed = Observed()
        self.compared_detections = 0
        self.images_with_detections = 0
        self.detected_classes: set[int] = set()
        self.class_count = 0
        self.confident_boxes = ConfidentBoxStats()
        self._last_pairing: Pairing | None = None

    def pair_image(self, images: Tensor, a: Prediction, b: Prediction, **settings: Any) -> NmsPairing:
        """Pair one image's detections, without counting them. `settings` take the place of the stated ones."""
        size = images.shape[2], images.shape[3]
        return pair_with_nms(a, b, size, {**self.stated, **settings}, self.profile)

    def add(self, images: Tensor, output_a: Output, output_b: Output) -> tuple[Prediction, Prediction, float]:
        a = self.pair.a.decode(output_a, images)
        b = self.pair.b.decode(output_b, images).for_image(0)
        self.class_count = a.confidences_at(0).numel()
        paired = self.pair_image(images, a, b)
        self._last_pairing = paired.pairing
        self.observed = self.observed.merge(paired.observed)
        if not (a.is_finite() and b.is_finite()):  # such a box pairs with nothing, and would go unnoticed
            return a, b, self.outputs[0].errors.add(*[b if a.is_finite() else a] * 2)

        labels = paired.detections.labels
        assert labels is not None
        if not labels.numel():
            return a, b, 0.0
        self.compared_detections += labels.numel()
        self.images_with_detections += 1
        self.detected_classes.update(labels[0].tolist())
        self.confident_boxes.add(paired.candidates, paired.detections)
        return a, b, self.outputs[0].add(paired.candidates, paired.detections)

    def pair_detections(self, a: Prediction, b: Prediction) -> Pairing | None:
        return self._last_pairing

    def count_changes(self, inputs: Sequence[Tensor], found: Sequence[Prediction], **settings: Any) -> DetectionCounts:
        """Return how B's detections in further inputs, one prediction for each, pair with A's."""
        total = DetectionCounts()
        for images, b in zip(inputs, found, strict=True):
            total += self.pair_image(images, self.pair.a(images), b, **settings).pairing.counts
        return total

    @property
    def are_settings_inferred(self) -> bool:
        """Whether a threshold is neither recorded nor given."""
        return not self.stated.keys() >= {"conf", "iou"}

    @property
    def settings(self) -> NmsSettings:
        """B's settings: those that are stated, and for the others the round value that fits its detections."""
        exact = self.observed.usual_settings({})
        conf = max((conf for conf in _ROUND_CONFS if conf <= exact.conf), default=_round_down(exact.conf))
        iou = min(iou for iou in _ROUND_IOUS if iou >= exact.iou)
        is_capped = self.observed.most_detections >= 100 and self.observed.most_detections % 50 == 0
        max_det = self.observed.most_detections if is_capped else None
        return replace(replace(exact, conf=conf, iou=iou, max_det=max_det), **self.stated)

    @property
    def tightest_settings(self) -> NmsSettings:
        """The settings that come nearest to B's detections, whatever is stated or usual."""
        observed = self.observed
        iou = min(math.ceil(observed.highest_iou * 100) / 100, 0.99)
        conf = _round_down(min(observed.lowest_score, 0.99))
        return replace(self.settings, conf=conf, iou=iou, max_det=max(observed.most_detections, 1))

    @property
    def is_comparable_int8(self) -> bool:
        return False  # those checks compare every candidate

    @cached_property
    def statistics(self) -> list[Statistic]:
        """Below fp32, the statistics of the confident boxes, and those of any masks."""
        if self.profile.precision == "fp32" or not self.are_comparable or not self.confident_boxes.has_enough:
            return []
        # The limits over all candidates do not hold for boxes and scores that NMS has selected.
        over_all = self.outputs[0].statistics.report(self.profile.stat_limits, MAIN_SCOPE)
        others = [statistic for statistic in over_all if statistic.name not in (CENTRES, SIZES, CLASSES)]
        return [*self.confident_boxes.report(), *others]
