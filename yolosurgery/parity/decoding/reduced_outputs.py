"""Recognising outputs that were reduced after the head: by NMS, by a top-k, or to the best class.

Their shapes can pass for a layout that we know, and the comparison would then fail a correct file. So they get no
verdict. They are looked for twice:

- before a layout is chosen, `gives_best_class` looks for class indices among the values;
- after decoding, `describe_reduction` explains a shape that differs from the other model's.
"""

from torch import Tensor

from yolosurgery.backends.runner import Runner
from yolosurgery.errors import UndecidedError
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.decoding.tensor_layouts import BOX_COLUMNS, Arrays

AFTER_NMS = "detections after NMS"
BEST_CLASS = "boxes with their best score and class index"
_BEST_CLASS_COLUMNS = 6  # the box, the score and the class index


def reduced_outputs_error(runner: Runner, description: str) -> UndecidedError:
    """Return the error that refuses to compare a file whose outputs have this description."""
    return UndecidedError(
        f"{runner.info.path} gives {description}, and not every candidate's scores, so we cannot compare it. "
        "Export it without that step, or use `yolosurgery export`."
    )


def _are_whole_numbers(values: Tensor) -> bool:
    return not values.is_floating_point() or bool((values == values.round()).all())


def _holds_class_indices(values: Tensor, num_classes: int | None) -> bool:
    """Return whether all values are whole numbers from 0, and below `num_classes` if that is known."""
    if values.numel() == 0 or not _are_whole_numbers(values):
        return False
    return bool(values.min() >= 0) and (num_classes is None or bool(values.max() < num_classes))


def find_class_index_array(arrays: Arrays, num_classes: int | None) -> str | None:
    """Return the name of the class indices, if the outputs are three separate arrays: boxes, scores and indices."""
    boxes = [array for array in arrays.values() if array.ndim == 3 and array.shape[2] == BOX_COLUMNS]
    if not boxes:
        return None
    batch, candidates, _ = boxes[0].shape
    one_value_per_box = ((batch, candidates), (batch, candidates, 1))
    names = [name for name, array in arrays.items() if tuple(array.shape) in one_value_per_box]
    index_names = [name for name in names if _holds_class_indices(arrays[name], num_classes)]
    return index_names[0] if len(names) == 2 and len(index_names) == 1 else None


def _ends_in_class_index(array: Tensor, num_classes: int | None) -> bool:
    """Return whether the array has rows of a box, a score and a class index."""
    if array.ndim != 3 or array.shape[2] != _BEST_CLASS_COLUMNS:
        return False
    scores = array[..., 4]
    last_column = array[..., 5]
    if num_classes in (1, None) and (last_column == 1).all():
        return False  # a one-class model has six columns too, and its class score rounds to 1
    if _are_whole_numbers(scores):
        return False  # an INT8 output that shares one scale with the boxes rounds all scores, which is a fault
    return _holds_class_indices(last_column, num_classes)


def gives_best_class(arrays: Arrays, num_classes: int | None) -> bool:
    """Return whether the outputs hold class indices, in a separate array or as the last of six columns."""
    if find_class_index_array(arrays, num_classes):
        return True
    return any(_ends_in_class_index(array, num_classes) for array in arrays.values())


def _is_descending(scores: Tensor) -> bool:
    return bool((scores.diff() <= 0).all())


def describe_reduction(runner: Runner, prediction: Prediction, peer_prediction: Prediction) -> str | None:
    """Return how a file's outputs may have been reduced, if that would explain why their shape is not its peer's."""
    if prediction.classes is None or peer_prediction.classes is None:
        return None

    if prediction.boxes is None:  # it was read as a classifier
        width = prediction.classes.shape[-1]
        matches_metadata = runner.metadata.classes == width
        matches_peer = peer_prediction.boxes is None and peer_prediction.classes.shape[-1] == width
        if matches_metadata or matches_peer:
            return None
        return f"rows of {width} values, perhaps {AFTER_NMS} or a top-k"

    candidates = prediction.boxes.shape[1]
    if peer_prediction.boxes is None or peer_prediction.boxes.shape[1] <= candidates:
        return None
    is_sorted_by_confidence = _is_descending(prediction.best_confidences)
    is_sorted_by_objectness = prediction.objectness is not None and _is_descending(prediction.objectness[..., 0])
    fits_no_grid = not prediction.levels
    if is_sorted_by_confidence or is_sorted_by_objectness or fits_no_grid:
        return f"only {candidates} candidates, perhaps after a top-k"
    return None  # its candidates fill a grid, so it has lost a level or an anchor, which is a fault
