"""RECOVERED means that three quarters of the accuracy is back, and that no measured class is dead."""

from dataclasses import replace

import pytest

import yolosurgery
from yolosurgery.recovery import outcome
from yolosurgery.results import AccuracyEstimate, ClassEstimate, MapComparison


@pytest.fixture(scope="module")
def mild(shared, crops, tmp_path_factory):
    new = tmp_path_factory.mktemp("mild") / "new.pt"
    return yolosurgery.convert(shared("crops_n"), new, act="hardswish", recover=crops, data=crops, steps=0)


def test_a_mild_change_is_recovered_with_labels_and_without(mild):
    change = mild.recovery.accuracy.overall.map50_95
    assert mild.verdict == "RECOVERED" and change.b > 0.9 * change.a
    assert not list(outcome.shortfalls(replace(mild.recovery, accuracy=None), has_masks=False))


def test_a_heavy_change_on_few_photos_is_not(shared, crops, converted, brief):
    converted(shared("crops_n"), prune=0.5, recover=crops, data=crops, steps=2, imgsz=192)
    report, change = converted.report, converted.report.recovery.accuracy.overall.map50_95
    assert report.verdict == "CHANGED" and change.b < 0.75 * change.a
    assert "What would help" in str(report) and "--imgsz 320" in " ".join(report.recovery.remedies)
    assert "estimate is below the 75%" in next(outcome.shortfalls(replace(report.recovery, accuracy=None), False))


def test_a_dead_class_by_its_labels(mild):
    accuracy = mild.recovery.accuracy
    dead = replace(accuracy.classes[2], map50=MapComparison(0.775, 0.005, -0.77))
    recovery = replace(mild.recovery, accuracy=replace(accuracy, classes=[*accuracy.classes[:2], dead]))
    (reason,) = outcome.shortfalls(recovery, has_masks=False)
    assert "'green_chilli' (AP50 0.775 to 0.005)" in reason


@pytest.mark.parametrize(
    ("estimate", "words"),
    [
        (AccuracyEstimate(0.9, 0.85, [ClassEstimate("soya", 20, 0.05)]), "all but lost 'soya'"),
        (AccuracyEstimate(0.8, 0.6, []), "From so few photos"),
    ],
)
def test_without_labels(mild, estimate, words):
    (reason,) = outcome.shortfalls(replace(mild.recovery, accuracy=None, estimate=estimate), has_masks=False)
    assert words in reason
