"""Outputs that were reduced after the head: by NMS, by a top-k, or to the best class.

Their shapes can pass for a layout that we know, and the comparison would then fail a right file. So they are recognised
first, and get no verdict.
"""

from torch import Tensor

from yolosurgery.backends.runner import Runner
from yolosurgery.errors import UndecidedError
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.decoding.tensor_layouts import Arrays

NMS = "detections after NMS"
BEST_CLASS = "boxes with their best score and class index"
_BOX, _BEST_CLASS_ROW = 4, 6


def not_compared(runner: Runner, what: str) -> UndecidedError:
    """Return the refusal of a file whose outputs are `what`."""
    return UndecidedError(
        f"{runner.info.path} gives {what}, and not every candidate's scores, so we cannot compare it. "
        "Export it without that step, or use `yolosurgery export`."
    )


def _holds_indices(column: Tensor, classes: int | None) -> bool:
    is_whole = bool((column == column.round()).all()) if column.is_floating_point() else True
    if not is_whole or column.numel() == 0:
        return False
    return bool(column.min() >= 0) and (classes is None or bool(column.max() < classes))


def separate_class_index(arrays: Arrays, classes: int | None) -> str | None:
    """Return the name of the class indices, if the outputs are boxes, scores and those."""
    boxes = [array for array in arrays.values() if array.ndim == 3 and array.shape[2] == _BOX]
    if not boxes:
        return None
    rows = tuple(boxes[0].shape[:2])
    columns = [name for name, array in arrays.items() if tuple(array.shape) in (rows, (*rows, 1))]
    indices = [name for name in columns if _holds_indices(arrays[name], classes)]
    return indices[0] if len(columns) == 2 and len(indices) == 1 else None


def gives_best_class(arrays: Arrays, classes: int | None) -> bool:
    """Return whether the outputs hold class indices, in an array of their own or as the last of six columns."""
    if separate_class_index(arrays, classes):
        return True
    for array in arrays.values():
        if array.ndim == 3 and array.shape[2] == _BEST_CLASS_ROW:
            scores, last = array[..., 4], array[..., 5]
            # A one-class model's class score rounds to 1. Where the scores are whole too, INT8 has ruined both.
            if _holds_indices(last, classes) and not (last == 1).all() and not _holds_indices(scores, None):
                return True
    return False


def reduction(runner: Runner, found: Prediction, expected: Prediction) -> str | None:
    """Return what a file's outputs may be, if their shape is not the other side's and nothing explains that."""
    if found.classes is None or expected.classes is None:
        return None
    if found.boxes is None:
        is_vouched_for = runner.metadata.classes == found.classes.shape[-1]
        is_alike = expected.boxes is None and expected.classes.shape[-1] == found.classes.shape[-1]
        return (
            None
            if is_alike or is_vouched_for
            else f"rows of {found.classes.shape[-1]} values, perhaps {NMS} or a top-k"
        )
    if expected.boxes is None or expected.boxes.shape[1] <= found.boxes.shape[1]:
        return None
    is_sorted = bool((found.best.diff() <= 0).all()) or (
        found.objectness is not None and bool((found.objectness[..., 0].diff() <= 0).all())
    )
    return f"only {found.boxes.shape[1]} candidates, perhaps after a top-k" if is_sorted or not found.levels else None
