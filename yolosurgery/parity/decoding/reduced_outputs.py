"""Recognising outputs that hold only some of the candidates, or that are no classifier's though they have its shape.

Their shapes can pass for a layout that we know, and the comparison would then fail a correct file. So they get no
verdict.
"""

from torch import Tensor

from yolosurgery.backends.runner import Runner
from yolosurgery.errors import UndecidedError
from yolosurgery.parity.decoding.prediction import Prediction


def reduced_outputs_error(runner: Runner, description: str) -> UndecidedError:
    """Return the error that refuses to compare a file whose outputs have this description."""
    return UndecidedError(
        f"{runner.info.path} gives {description}, and not every candidate's scores, so we cannot compare it. "
        "Export it without that step, or use `yolosurgery export`."
    )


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
        return f"rows of {width} values, perhaps after a top-k"

    candidates = prediction.boxes.shape[1]
    if peer_prediction.boxes is None or peer_prediction.boxes.shape[1] <= candidates:
        return None
    is_sorted_by_confidence = _is_descending(prediction.best_confidences)
    is_sorted_by_objectness = prediction.objectness is not None and _is_descending(prediction.objectness[..., 0])
    fits_no_grid = not prediction.levels
    if is_sorted_by_confidence or is_sorted_by_objectness or fits_no_grid:
        return f"only {candidates} candidates, perhaps after a top-k"
    return None  # its candidates fill a grid, so it has lost a level or an anchor, which is a fault
