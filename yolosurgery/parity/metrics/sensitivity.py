"""Whether a model's output depends on its input. If it does not, any other such model would pass for it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolosurgery.parity.decoding.pairing import ModelPair, Predictor
from yolosurgery.parity.metrics.errors import differ_clearly, relative_error

_MIN_RESPONSE = 1e-10  # the relative change in a score, which fp64 holds to 1e-16


def is_input_independent(model: Predictor, inputs: Sequence[Tensor]) -> bool:
    """Return whether different images give the same predictions, as they do in many untrained models."""
    for images in inputs[:2]:
        if len(images) > 1:
            batch = model(images)
            predictions = batch.for_image(0), batch.for_image(1)
        else:
            predictions = model(images), model(1 - images.flip(2, 3))
        if differ_clearly(*predictions):
            return False
    return True


def measure_response_error(pair: ModelPair, images: Tensor) -> float | None:
    """Compare two input-independent models by their tiny response to a change of image, in fp64.

    The response is the log ratio of each score between the batch's first two images. Return its relative error on the
    worst level, or None if the response cannot be measured even in fp64.
    """
    a = pair.a.runner.with_dtype(torch.float64)
    b = pair.b.runner.with_dtype(torch.float64)
    if a is None or b is None:
        return None
    fp64_pair = pair.with_runners(a, b)
    prediction_a = fp64_pair.a(images)
    scores_a = prediction_a.confidences
    scores_b = fp64_pair.b(images).confidences
    if scores_a is None or scores_b is None or not scores_a.numel() or not prediction_a.levels:
        return None
    level_sizes = [level.candidates for level in prediction_a.levels]
    responses_a = (scores_a[0] / scores_a[1]).log().split(level_sizes)
    responses_b = (scores_b[0] / scores_b[1]).log().split(level_sizes)
    if not all(response.abs().max() > _MIN_RESPONSE for response in responses_a):
        return None
    return max(map(relative_error, responses_a, responses_b))
