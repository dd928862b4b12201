"""Choosing the output layout of one model that is run for its predictions, and not to be compared."""

from dataclasses import replace

import torch
from torch import Tensor

from yolosurgery.backends.runner import Runner
from yolosurgery.errors import InputError
from yolosurgery.flags import flag
from yolosurgery.parity.decoding.pairing import Predictor, match_outputs
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.metrics.errors import normalised_rms_error

# Decoded centres cover the image evenly, so their standard deviation is 0.29 of its side. With no grid, it is far less.
_MIN_CENTRE_SPREAD = 0.22
_MAX_OFFSET_ERROR = 0.8  # normalised RMS error. INT8 rounding gives about 0.2, and unrelated models 1.4


def _has_plausible_boxes(prediction: Prediction, images: Tensor) -> bool:
    """Return whether the boxes look like pixels, and not like undecoded values."""
    assert prediction.boxes is not None
    if prediction.is_after_nms:
        return True
    spread = prediction.boxes[0, :, :2].std(0) / torch.tensor([images.shape[3], images.shape[2]])
    return bool(spread.max() > _MIN_CENTRE_SPREAD)


def _offsets_in_cells(prediction: Prediction) -> Tensor:
    """Return where each box's centre lies in its cell. No anchor affects that."""
    assert prediction.boxes is not None
    strides = torch.cat([torch.full((level.candidates, 1), level.stride) for level in prediction.levels])
    cells = torch.cat([level.cell_indices() for level in prediction.levels])
    return prediction.boxes[0, :, :2] / strides - cells


def _decodes_otherwise(own: Prediction, by_yolov5: Prediction) -> bool:
    """Return whether a checkpoint's own boxes differ from those that YOLOv5's formula makes of its raw heads."""
    assert own.boxes is not None and by_yolov5.boxes is not None
    return not torch.allclose(own.boxes, by_yolov5.boxes, rtol=1e-2, atol=0.1)


def _read_by_itself(runner: Runner, images: Tensor) -> Predictor:
    output = runner.run(images)
    metadata = runner.metadata
    is_self_describing = runner.network is not None or metadata.values is not None
    advice = f"Pass {flag('--weights')} with the checkpoint that it was exported from."
    unreadable = InputError(
        f"{runner.info.path} does not give decoded boxes, and does not record how to decode its outputs. Its anchors "
        f"cannot be guessed, since training changes them. {advice}"
    )
    try:
        predictor = match_outputs(runner, runner, images, [output, output], (None, None)).a
    except InputError as error:
        if is_self_describing:
            raise
        raise unreadable from error
    prediction = predictor.decode(output, images)
    if not is_self_describing and prediction.boxes is not None and not _has_plausible_boxes(prediction, images):
        raise unreadable
    return predictor


def _read_with_weights(runner: Runner, weights: Runner, images: Tensor) -> Predictor:
    outputs = [weights.run(images), runner.run(images)]
    pair = match_outputs(weights, runner, images, outputs, (None, None))
    if pair.b.layout.is_after_nms:
        return pair.b  # it needs only the names
    # A fork's raw heads are paired with the checkpoint's raw heads. Only its own rows show what its decoding gives.
    expected = replace(_read_by_itself(weights, images), keeps_best_class=pair.a.keeps_best_class)(images)
    found = pair.b.decode(outputs[1], images)
    is_other_model = expected.classes is None or found.classes is None or expected.classes.shape != found.classes.shape
    if not is_other_model and expected.levels and found.levels:
        error = normalised_rms_error(_offsets_in_cells(expected), _offsets_in_cells(found))
        is_other_model = error > _MAX_OFFSET_ERROR or _decodes_otherwise(expected, pair.a.decode(outputs[0], images))
    if is_other_model:
        raise InputError(
            f"{runner.info.path} does not compute what {weights.info.path} does, so that file's anchors and names may "
            f"not be its own. Check {flag('--weights')} and {flag('--input')}; `yolosurgery verify` tells how they "
            "differ."
        )
    return pair.b


def find_predictor(runner: Runner, weights: Runner | None, images: Tensor) -> Predictor:
    """Find a runner's layout from its output for `images`. Raises InputError if that would take a guess.

    `weights` is the checkpoint that a graph came from, which gives the anchors and settles any ambiguous layout.
    """
    predictor = _read_with_weights(runner, weights, images) if weights else _read_by_itself(runner, images)
    if predictor.layout.task == "unknown":
        raise InputError(f"{runner.info.path} has a head whose outputs we cannot read. Use its own repo's detect.py.")
    if predictor.layout.contradiction:
        raise InputError(f"{runner.info.path}: {predictor.layout.contradiction}. Export it again.")
    if predictor.layout.values != "decoded" and runner.metadata.has_own_decoding:
        raise InputError(
            f"{runner.info.path} has raw heads that a fork decodes in its own way. Export it with no option for its "
            "heads, so that the graph does the decoding."
        )
    return predictor
