"""Checks of whether a distilled model counts as recovered. docs/benchmarks.md has the figures behind the limits."""

from collections.abc import Iterator
from typing import Any

from yolosurgery.parity.checks.accuracy import map_drops, why_map_proves_little
from yolosurgery.parity.evidence import AccuracyEvidence, RecoveryEvidence
from yolosurgery.parity.findings import shortfall
from yolosurgery.results import Accuracy, Finding, Recovery

MIN_MAP_RATIO = 0.75  # of the original's mAP50-95
_DEAD_AP_RATIO = 1 / 3  # of a class's AP50
_MIN_INSTANCES = 3  # objects of a class that the original finds
_MIN_MASK_AGREEMENT = 0.5


def trusted_accuracy(recovery: Recovery) -> Accuracy | None:
    """Return the mAP on --data, unless the original scores too little there to measure anything against."""
    if recovery.accuracy is None or why_map_proves_little(AccuracyEvidence(recovery.accuracy, images=1, skipped=0)):
        return None
    return recovery.accuracy


def check_map_limit(evidence: RecoveryEvidence) -> Iterator[Finding]:
    """Fail a drop in mAP of more than --max-map-drop."""
    if evidence.recovery.accuracy:
        yield from map_drops(evidence.recovery.accuracy)


def check_training_helped(evidence: RecoveryEvidence) -> Iterator[Finding]:
    """Find a shortfall if no weights beat the unrecovered ones."""
    if evidence.recovery.best_step is None:
        yield shortfall("no_better_weights")


def check_accuracy_is_back(evidence: RecoveryEvidence) -> Iterator[Finding]:
    """Find a shortfall if too little of the mAP is back: as measured with labels, or else as estimated without."""
    estimate = evidence.recovery.estimate
    if accuracy := trusted_accuracy(evidence.recovery):
        mean_ap = accuracy.overall.map50_95
        if mean_ap.b < MIN_MAP_RATIO * mean_ap.a:
            yield shortfall("map_not_recovered", kept=mean_ap.b / mean_ap.a, needed=MIN_MAP_RATIO)
    elif estimate.kept < MIN_MAP_RATIO:
        yield shortfall("estimate_too_low", kept=estimate.kept, needed=MIN_MAP_RATIO)
    elif estimate.at_least < MIN_MAP_RATIO:
        yield shortfall("estimate_too_uncertain", at_least=estimate.at_least, needed=MIN_MAP_RATIO)


def check_no_class_is_lost(evidence: RecoveryEvidence) -> Iterator[Finding]:
    """Find a shortfall if a class is all but lost: by its labels if it has enough, and else by pseudo-labels."""
    accuracy = trusted_accuracy(evidence.recovery)
    labelled = accuracy.classes if accuracy else []
    measured = [entry for entry in labelled if entry.map50.a * entry.instances >= _MIN_INSTANCES]
    lost: list[dict[str, Any]] = [
        {"name": entry.name, "ap50_a": entry.map50.a, "ap50_b": entry.map50.b}
        for entry in measured
        if entry.map50.b < _DEAD_AP_RATIO * entry.map50.a
    ]
    measured_names = {entry.name for entry in measured}
    for estimate in evidence.recovery.estimate.classes:
        if (
            estimate.name not in measured_names
            and estimate.instances >= _MIN_INSTANCES
            and estimate.kept < _DEAD_AP_RATIO
        ):
            lost.append({"name": estimate.name, "kept": estimate.kept, "instances": estimate.instances})
    if lost:
        yield shortfall("classes_lost", classes=lost)


def check_masks_are_back(evidence: RecoveryEvidence) -> Iterator[Finding]:
    """Find a shortfall if a segmenter's agreement is low. That counts the masks' overlap, as box mAP does not."""
    agreement = evidence.recovery.after.score
    if evidence.has_masks and agreement < _MIN_MASK_AGREEMENT:
        yield shortfall("masks_not_recovered", agreement=agreement)
