"""Checks of a measured mAP: whether it dropped too far, overall or for one class, and whether it could have dropped."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from yolosurgery.parity.evidence import AccuracyEvidence, VerificationEvidence
from yolosurgery.parity.findings import doubt, failure
from yolosurgery.parity.tolerances import PROFILES
from yolosurgery.results import Accuracy, ClassAccuracy, Finding, MapComparison

_MIN_OBJECTS = 10  # of one class, for its own drop to fail
_CLASS_LIMIT_FACTOR = 3  # times the limit on the mean
_MAX_RELATIVE_DROP = 0.75  # of a class's AP. Losing that much is far more than any limit that it exceeds
_STANDARD_ERRORS = 3
_MIN_REFERENCE_MAP = 0.05  # a model that scores less has too little to lose

# What it takes for accuracy to settle a doubt about INT8 rounding.
MIN_LABELLED_IMAGES = 16
MIN_CLASSIFIED_IMAGES = 100  # for a classifier, whose top-1 answers stand in for labels
_MAX_ROUNDING_COST = 0.1  # of A's mAP. A larger loss settles nothing, whatever --max-map-drop allows

Remedy = Literal["accuracy_only", "more_images", "labelled_data"]


def _standard_error(ap: MapComparison, objects: int) -> float:
    """Return the standard error of a class's drop, as if each object that A finds were lost independently.

    It is never less than what one object is worth.
    """
    drop = -ap.difference
    return max(math.sqrt(drop * max(1 - drop / ap.a, 0) / objects), 1 / objects)


def _class_drop(entry: ClassAccuracy, limit: float) -> dict[str, Any] | None:
    """Return a class's figures if its AP drops by far more than both the limit and its own sampling noise."""
    for metric, ap in (("AP50", entry.map50), ("AP50-95", entry.map50_95)):
        drop = -ap.difference
        allowed = max(limit, min(_CLASS_LIMIT_FACTOR * limit, _MAX_RELATIVE_DROP * ap.a))
        if drop > allowed and drop > _STANDARD_ERRORS * _standard_error(ap, entry.instances):
            return {"name": entry.name, "metric": metric, "a": ap.a, "b": ap.b, "instances": entry.instances}
    return None


def find_damaged_classes(accuracy: Accuracy, limit: float) -> list[dict[str, Any]]:
    """Return the figures of each class that loses far more than the `limit` on the mean, the worst first."""
    if len(accuracy.classes) == 1:
        return []
    measurable = [entry for entry in accuracy.classes if entry.instances >= _MIN_OBJECTS]
    measurable.sort(key=lambda entry: entry.map50.difference)
    return [figures for entry in measurable if (figures := _class_drop(entry, limit))]


def map_drops(accuracy: Accuracy) -> list[Finding]:
    """Return a failure for each mean that drops by more than `accuracy.max_drop`, and one for damaged classes."""
    limit = accuracy.max_drop
    sizes = [accuracy.image_size_a, accuracy.image_size_b]
    failures = []
    for metric, mean_ap in (("mAP50", accuracy.overall.map50), ("mAP50-95", accuracy.overall.map50_95)):
        if -mean_ap.difference > limit:
            failures.append(failure("map_dropped", metric=metric, drop=-mean_ap.difference, limit=limit, sizes=sizes))

    if damaged := find_damaged_classes(accuracy, limit):
        failures.append(failure("class_ap_dropped", classes=damaged, limit=limit, sizes=sizes))
    return failures


def why_map_proves_little(evidence: AccuracyEvidence) -> Finding | None:
    """Return a doubt if a gate on this mAP could not have failed."""
    if evidence.skipped > evidence.images:
        return doubt("most_images_skipped", skipped=evidence.skipped, total=evidence.skipped + evidence.images)
    map50 = evidence.accuracy.overall.map50.a
    limit = evidence.accuracy.max_drop
    if map50 <= _MIN_REFERENCE_MAP:
        return doubt("reference_map_too_low", reference=evidence.reference, map50=map50)
    if map50 <= limit < math.inf:
        return doubt("map_limit_unreachable", reference=evidence.reference, map50=map50, limit=limit)
    return None


def check_map_gate(evidence: AccuracyEvidence) -> Iterator[Finding]:
    """Fail a drop in mAP between two models that are meant to differ, and doubt a gate that could not have failed."""
    yield from map_drops(evidence.accuracy)
    if reason := why_map_proves_little(evidence):
        yield reason


def _why_verified_map_proves_little(evidence: VerificationEvidence) -> Finding | None:
    assert evidence.accuracy
    return why_map_proves_little(AccuracyEvidence(evidence.accuracy, evidence.images, len(evidence.skipped)))


def check_map(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Fail a drop in mAP. A mAP that proves little is a doubt if the verdict relies on it, and else a note."""
    if evidence.accuracy is None:
        return
    yield from map_drops(evidence.accuracy)
    if reason := _why_verified_map_proves_little(evidence):
        is_relied_on = (
            evidence.profile.user.max_map_drop is not None
            or evidence.profile.precision == "int8"
            or len(evidence.skipped) > evidence.images
        )
        yield reason if is_relied_on else replace(reason, severity="note")


def check_map_at_trained_size(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Fail a B that keeps A's mAP at this image size, but loses too much against A at its trained size."""
    if evidence.accuracy and evidence.accuracy_at_trained_size and not map_drops(evidence.accuracy):
        yield from map_drops(evidence.accuracy_at_trained_size)


def _loses_more_than_rounding(evidence: VerificationEvidence) -> bool:
    """Return whether B loses more mAP than rounding explains.

    A loose --max-map-drop allows that, but explains nothing.
    """
    if evidence.accuracy is None or _why_verified_map_proves_little(evidence):
        return False
    default_limit = PROFILES[evidence.profile.precision].max_map_drop
    means = evidence.accuracy.overall.map50, evidence.accuracy.overall.map50_95
    return any(-mean_ap.difference > max(default_limit, _MAX_ROUNDING_COST * mean_ap.a) for mean_ap in means)


def is_accuracy_validated(evidence: VerificationEvidence) -> bool:
    """Return whether accuracy was measured well enough, and has held well enough, to settle doubts about rounding."""
    if evidence.accuracy is None:
        return evidence.is_classification and evidence.images >= MIN_CLASSIFIED_IMAGES
    if _why_verified_map_proves_little(evidence) or _loses_more_than_rounding(evidence):
        return False
    covers_a_third_of_the_classes = 3 * len(evidence.accuracy.classes) >= len(evidence.pair.a.class_names or ())
    return evidence.images >= MIN_LABELLED_IMAGES and covers_a_third_of_the_classes


def way_to_validate(evidence: VerificationEvidence) -> Remedy:
    """Return what the user can do about a doubt that accuracy has not settled."""
    if _loses_more_than_rounding(evidence):
        return "accuracy_only"
    return "more_images" if evidence.is_classification else "labelled_data"
