"""Choosing the range that each activation's 8 bits cover, from its extremes on the calibration images."""

from typing import NamedTuple

import numpy as np

from yolosurgery.errors import InputError
from yolosurgery.flags import flag

# A range ends where nine in ten images stay inside it, so that one outlier does not coarsen the scale for all.
_QUANTILE = 0.9
# An activation function is flat below these, so its input needs no lower values. SiLU is a Sigmoid and a Mul.
SIGMOID_FLOOR = -7.0
HARDSWISH_FLOOR = -3.0


class ActivationRange(NamedTuple):
    """The interval that a tensor's quantised values cover. It includes 0."""

    low: float
    high: float


def typical_ranges(extremes: np.ndarray) -> list[ActivationRange]:
    """Return a range for each tensor, from its minimum and maximum on each batch: (batches, tensors, 2)."""
    if not np.isfinite(extremes).all():
        raise InputError(
            f"The model gives NaN or infinity on {flag('--images')}, so it cannot be calibrated. Check its weights."
        )
    lows = np.quantile(extremes[..., 0], 1 - _QUANTILE, axis=0)
    highs = np.quantile(extremes[..., 1], _QUANTILE, axis=0)
    return [ActivationRange(float(low), float(high)) for low, high in zip(lows, highs, strict=True)]
