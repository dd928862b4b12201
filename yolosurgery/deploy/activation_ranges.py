"""Choosing the range that each activation's 8 bits cover, from its extremes on the calibration images."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from yolosurgery.errors import InputError
from yolosurgery.flags import flag

# A range ends where nine in ten images stay inside it, so that one outlier does not coarsen the scale for all.
_QUANTILE = 0.9
# An activation function is flat below these, so its input needs no lower values. SiLU is a Sigmoid and a Mul.
SIGMOID_FLOOR = -7.0
HARDSWISH_FLOOR = -3.0

Key = TypeVar("Key")  # whatever identifies a tensor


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


def share_ranges(
    ranges: Mapping[Key, ActivationRange], joined: Iterable[Collection[Key]]
) -> dict[Key, ActivationRange]:
    """Return the ranges, widened so that the tensors in each group of `joined` share one. The groups may overlap."""
    groups = {tensor: {tensor} for tensor in ranges}
    for members in joined:
        merged = set().union(*(groups[member] for member in members))
        groups.update(dict.fromkeys(merged, merged))
    shared = {}
    for tensor, group in groups.items():
        lows, highs = zip(*(ranges[member] for member in group), strict=True)
        shared[tensor] = ActivationRange(min(lows), max(highs))
    return shared
