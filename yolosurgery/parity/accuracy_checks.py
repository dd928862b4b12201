"""What a measured mAP says: whether it dropped too far, overall or for one class, and whether it could have."""

import math
from collections.abc import Iterator

from yolosurgery.errors import size_text, some_of
from yolosurgery.results import Accuracy, ClassAccuracy, MapComparison

ENOUGH_OBJECTS = 10  # of one class, for its own drop to fail a gate
_CLASS_LIMIT_FACTOR = 3  # times the limit on the mean
_MAX_RELATIVE_DROP = 0.75  # of a class's AP. Losing that much is far more than any limit that it exceeds
_STANDARD_ERRORS = 3
_MIN_REFERENCE_MAP = 0.05  # a model that scores less has too little to lose


def _standard_error(change: MapComparison, objects: int) -> float:
    """Return the standard error of a class's drop, as if each object that A finds were lost independently.

    It is never less than what one object is worth.
    """
    drop = -change.difference
    return max(math.sqrt(drop * max(1 - drop / change.a, 0) / objects), 1 / objects)


def _class_drop(entry: ClassAccuracy, limit: float) -> str | None:
    """Return words for the class's drop, if that is far more than both the limit and its own noise."""
    for metric, change in (("AP50", entry.map50), ("AP50-95", entry.map50_95)):
        drop = -change.difference
        allowed = max(limit, min(_CLASS_LIMIT_FACTOR * limit, _MAX_RELATIVE_DROP * change.a))
        if drop > allowed and drop > _STANDARD_ERRORS * _standard_error(change, entry.instances):
            return f"{entry.name!r} ({metric} {change.a:.3f} to {change.b:.3f} on {entry.instances} objects)"
    return None


def _sizes(accuracy: Accuracy) -> str:
    if accuracy.image_size_a == accuracy.image_size_b:
        return ""
    return f" from {size_text(accuracy.image_size_a)} to {size_text(accuracy.image_size_b)}"


def map_failures(accuracy: Accuracy) -> Iterator[str]:
    """Yield a sentence for each mean that drops by more than the limit, and one that names the damaged classes."""
    limit = accuracy.max_drop
    for metric, change in (("mAP50", accuracy.overall.map50), ("mAP50-95", accuracy.overall.map50_95)):
        if -change.difference > limit:
            yield f"{metric} drops by {-change.difference:.4f}{_sizes(accuracy)}, more than the {limit:g} allowed."
    measured = [entry for entry in accuracy.classes if entry.instances >= ENOUGH_OBJECTS]
    measured.sort(key=lambda entry: entry.map50.difference)
    damaged = [words for entry in measured if (words := _class_drop(entry, limit))]
    if damaged and len(accuracy.classes) > 1:
        subject = "These classes lose" if damaged[1:] else "This class loses"
        yield f"{subject} far more than the {limit:g} allowed{_sizes(accuracy)}: {some_of(damaged, 4)}."


def why_map_proves_little(accuracy: Accuracy, used: int, skipped: int, original: str = "A") -> str | None:
    """Return why a gate on this mAP could not have failed, if that is so."""
    if skipped > used:
        return f"{skipped} of the {skipped + used} images were skipped, so the mAP proves little. Mend them."
    reached, limit = accuracy.overall.map50.a, accuracy.max_drop
    subject = f"{original[0].upper()}{original[1:]}'s mAP50"
    if reached <= _MIN_REFERENCE_MAP:
        return (
            f"{subject} is only {reached:.4f}, so it could not drop. "
            f"Use the data set that {original} was trained for, with its classes under the same names."
        )
    if reached <= limit < math.inf:
        return f"{subject} is {reached:.4f}, so it could not drop by {limit:g}. Pass a smaller --max-map-drop."
    return None
