"""A model whose output barely depends on its input still answers it, faintly. In fp64 that answer can be compared."""

import torch
from torch import Tensor

from yolosurgery.parity.decoding.pairing import ModelPair
from yolosurgery.parity.metrics.errors import relative_error

_HEARD = 1e-10  # as a share of a score, which fp64 holds to 1e-16


def response_error(pair: ModelPair, images: Tensor) -> float | None:
    """Between what a change from one image to the other does to each model, on the worst level. None if it is lost."""
    a, b = (side.runner.with_dtype(torch.float64) for side in (pair.a, pair.b))
    if a is None or b is None:
        return None
    precise = pair.with_runners(a, b)
    first, second = precise.a(images), precise.b(images)
    if first.confidences is None or second.confidences is None or not first.confidences.numel() or not first.levels:
        return None
    sizes = [level.candidates for level in first.levels]
    old, new = ((scores[0] / scores[1]).log().split(sizes) for scores in (first.confidences, second.confidences))
    return max(map(relative_error, old, new)) if all(level.abs().max() > _HEARD for level in old) else None
