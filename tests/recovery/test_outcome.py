"""RECOVERED means that three quarters of the accuracy is back, and that no measured class is dead."""

from dataclasses import replace

import pytest

import yolosurgery
from tests.built import briefly
from yolosurgery.parity.evidence import RecoveryEvidence
from yolosurgery.parity.judge import judge_recovery


def codes_without_labels(recovery):
    verdict = judge_recovery(RecoveryEvidence(replace(recovery, accuracy=None), has_masks=False))
    return [finding.code for finding in verdict.findings]


@pytest.fixture(scope="module")
def mild(shared, crops, tmp_path_factory):
    new = tmp_path_factory.mktemp("mild") / "new.pt"
    with briefly():
        return yolosurgery.convert(shared("crops_n"), new, act="hardswish", recover=crops, data=crops, steps=0)


def test_a_mild_change_is_recovered_with_labels_and_without(mild):
    change = mild.recovery.accuracy.overall.map50_95
    assert mild.verdict == "RECOVERED"
    assert change.b > 0.9 * change.a
    assert codes_without_labels(mild.recovery) == []


def test_a_heavy_change_on_few_photos_is_not(shared, crops, convert, brief):
    _, report = convert(shared("crops_n"), prune=0.5, recover=crops, data=crops, steps=2, imgsz=192)
    report, change = report, report.recovery.accuracy.overall.map50_95
    assert report.verdict == "CHANGED"
    assert change.b < 0.75 * change.a
    assert "What would help" in str(report)
    assert "--imgsz 320" in " ".join(report.recovery.remedies)
    assert any(note.startswith("A smaller input does better") and "128 px" in note for note in report.notes)
    assert "estimate_too_low" in codes_without_labels(report.recovery)
