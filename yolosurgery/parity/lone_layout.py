"""The layout of a graph's outputs, with no other model to read them against."""

from collections.abc import Iterator

import torch

from yolosurgery.backends.runner import Facts
from yolosurgery.data.images import Size
from yolosurgery.errors import counted
from yolosurgery.parity.arrangements import Arrays, spatial_axes
from yolosurgery.parity.layouts import recognise

_USUAL_ANCHORS, _USUAL_MASKS = 3, 32


def _likely_heads(arrays: Arrays, size: Size, own: Facts) -> Iterator[Facts]:
    """Raw heads do not show how their channels divide. These are YOLOv5's usual ways."""
    for last in (False, True):
        maps = [(a, axes[0 if last else -1]) for a in arrays.values() if (axes := spatial_axes(a, size))]
        strides = sorted({size[0] / array.shape[axis] for array, axis in maps})
        coarsest = sum(a[0].numel() for a, axis in maps if size[0] / a.shape[axis] == strides[-1])
        for masks in (0, _USUAL_MASKS) if maps else ():
            columns = coarsest * strides[-1] ** 2 / (size[0] * size[1]) / _USUAL_ANCHORS
            levels = strides[bool(masks) :]
            if columns.is_integer() and columns > 5 + masks and levels:
                anchors = torch.ones(len(levels), _USUAL_ANCHORS, 2)
                classes = int(columns) - 5 - masks
                yield Facts(own.channels, "detect", classes=classes, strides=levels, anchors=anchors, masks=masks)


def describe_layout(arrays: Arrays, size: Size, own: Facts) -> str:
    if layouts := next(recognise(arrays, size, own, own), None):
        is_sure = own.values or own.task == "classify"
        # Boxes in shares of the image grow along the rows, which sigmoids with no grid do not.
        shares = next((layout for layout in layouts if "rows in shares" in layout.description), None)
        boxes = shares.read(arrays, size).boxes if shares else None
        if boxes is not None and boxes[0, :8, 1].max() < size[0] / 8 and boxes[0, :, :2].max() < 2 * max(size):
            return "probably decoded rows in shares of the image"
        return layouts[0].description if is_sure else f"probably {layouts[0].description}"
    for guess in _likely_heads(arrays, size, own):
        if layouts := next(recognise(arrays, size, own, guess), None):
            classes = counted(guess.classes or 0, "class")
            return f"probably {layouts[0].description} (with {_USUAL_ANCHORS} anchors in a cell, {classes})"
    return "not one that we know. `yolosurgery verify` can tell more, from its checkpoint"
