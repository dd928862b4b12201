"""Whether a lossy model counts as recovered, and if not, what would help."""

from collections.abc import Iterator

from yolosurgery.errors import some_of
from yolosurgery.options import DEFAULT_STEPS
from yolosurgery.parity.accuracy_checks import why_map_proves_little
from yolosurgery.results import Accuracy, Recovery

MIN_MAP_RATIO = 0.75  # of the original's mAP50-95
_DEAD_AP_RATIO = 1 / 3  # of a class's AP50
_MIN_INSTANCES = 3  # objects of a class that the original finds
_MIN_MASK_AGREEMENT = 0.5  # agreement, which counts the masks' overlap as box mAP does not
_PLENTY_OF_PHOTOS = 500


def _trusted_accuracy(recovery: Recovery) -> Accuracy | None:
    """Return the mAP on --data, unless the original scores too little there to measure anything against."""
    accuracy = recovery.accuracy
    return accuracy if accuracy and not why_map_proves_little(accuracy, used=1, skipped=0) else None


def _dead_classes(recovery: Recovery) -> dict[str, str]:
    """Return words for each class that is all but lost: by its labels if it has enough, else by pseudo-labels."""
    accuracy = _trusted_accuracy(recovery)
    labelled = accuracy.classes if accuracy else []
    measured = [entry for entry in labelled if entry.map50.a * entry.instances >= _MIN_INSTANCES]
    dead = {
        entry.name: f"AP50 {entry.map50.a:.3f} to {entry.map50.b:.3f}"
        for entry in measured
        if entry.map50.b < _DEAD_AP_RATIO * entry.map50.a
    }
    by_labels = {entry.name for entry in measured}
    for estimate in recovery.estimate.classes:
        if estimate.name not in by_labels and estimate.instances >= _MIN_INSTANCES and estimate.kept < _DEAD_AP_RATIO:
            dead[estimate.name] = f"{estimate.kept:.0%} of the original's {estimate.instances} detections"
    return dead


def shortfalls(recovery: Recovery, has_masks: bool) -> Iterator[str]:
    """Yield a sentence for each reason why the model does not count as recovered."""
    accuracy, estimate = _trusted_accuracy(recovery), recovery.estimate
    if recovery.best_step is None:
        yield "Recovery found no better weights than those that it started from."
    if accuracy:
        change = accuracy.overall.map50_95
        if change.b < MIN_MAP_RATIO * change.a:
            yield f"It keeps {change.b / change.a:.1%} of the original's mAP50-95, and needs {MIN_MAP_RATIO:.0%}."
    elif estimate.kept < MIN_MAP_RATIO:
        yield f"The estimate is below the {MIN_MAP_RATIO:.0%} that it needs."
    elif estimate.at_least < MIN_MAP_RATIO:
        yield f"From so few photos, the estimate does not show that it keeps {MIN_MAP_RATIO:.0%}."
    if dead := _dead_classes(recovery):
        yield f"It has all but lost {some_of([f'{name!r} ({words})' for name, words in dead.items()], 5)}."
    if has_masks and recovery.after.score < _MIN_MASK_AGREEMENT:
        yield f"Its agreement, which counts the masks, is only {recovery.after.score:.0%}."


def remedies(recovery: Recovery, is_pruned: bool, trained_size: int | None) -> Iterator[str]:
    """Yield what would help a model that does not count as recovered, the most specific first."""
    estimate = recovery.estimate
    if not _trusted_accuracy(recovery) and estimate.kept >= MIN_MAP_RATIO:
        yield "--data with labelled images, to measure it"
    if dead := list(_dead_classes(recovery)):
        yield f"more photos of {some_of(dead, 5)}"
    if trained_size and max(recovery.image_size) < trained_size:
        yield f"the trained size, --imgsz {trained_size}"
    if recovery.photos < _PLENTY_OF_PHOTOS:
        yield f"more photos than {recovery.photos + recovery.held_out}"
    yield f"--steps {max(DEFAULT_STEPS, 2 * recovery.steps)}"
    yield "a smaller --prune" if is_pruned else "fine-tuning on labels with train.py"
