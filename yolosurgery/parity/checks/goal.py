"""Checks of whether one of `optimize`'s candidates meets the goal."""

from collections.abc import Iterator

from yolosurgery.parity.checks.accuracy import find_damaged_classes
from yolosurgery.parity.evidence import CandidateEvidence
from yolosurgery.parity.findings import failure
from yolosurgery.parity.tolerances import PROFILES
from yolosurgery.results import Finding

_MIN_ACCURACY_KEPT = 0.5  # whatever the goal


def check_speedup(evidence: CandidateEvidence) -> Iterator[Finding]:
    """Fail a candidate that is too slow."""
    if evidence.speedup < evidence.min_speedup:
        yield failure("too_slow", speedup=evidence.speedup, needed=evidence.min_speedup)


def check_accuracy_budget(evidence: CandidateEvidence) -> Iterator[Finding]:
    """Fail a candidate that loses more than --max-map-drop, or most of its accuracy."""
    overall = evidence.accuracy.overall
    metrics = {"mAP50-95": overall.map50_95, "mAP50": overall.map50}
    if evidence.is_classifier:
        metrics = {"top-1 accuracy": overall.map50_95}
    for metric, mean in metrics.items():
        if mean.b < _MIN_ACCURACY_KEPT * mean.a:
            yield failure("most_accuracy_lost", metric=metric, kept=mean.b / mean.a)
        elif -mean.difference > evidence.accuracy.max_drop:
            yield failure(
                "over_accuracy_budget", metric=metric, drop=-mean.difference, limit=evidence.accuracy.max_drop
            )


def check_single_classes(evidence: CandidateEvidence) -> Iterator[Finding]:
    """Fail a class that loses far more than the mean may. With only a goal for speed, the mean's own drop counts."""
    accuracy = evidence.accuracy
    limit = accuracy.max_drop
    if limit >= 1:
        limit = max(-accuracy.overall.map50_95.difference, PROFILES["int8"].max_map_drop)
    if damaged := find_damaged_classes(accuracy, limit):
        yield failure("class_suffers", classes=damaged)
