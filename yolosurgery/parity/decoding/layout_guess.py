"""The layout of a graph's outputs, with no other model to read them against."""

import math
from collections.abc import Iterator

import torch

from yolosurgery.backends.runner import ModelMetadata
from yolosurgery.data.images import Size
from yolosurgery.errors import counted
from yolosurgery.parity.decoding import reduced_outputs
from yolosurgery.parity.decoding.layouts import recognise
from yolosurgery.parity.decoding.tensor_layouts import Arrays, spatial_axes

_USUAL_ANCHORS, _USUAL_MASKS = 3, 32


def _likely_heads(arrays: Arrays, size: Size, own: ModelMetadata) -> Iterator[ModelMetadata]:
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
                yield ModelMetadata(
                    own.channels, "detect", classes=classes, strides=levels, anchors=anchors, masks=masks
                )


def _likely_anchor_rows(arrays: Arrays, size: Size, own: ModelMetadata) -> Iterator[ModelMetadata]:
    """Guess a head from outputs of (batch, anchors, cells, columns)."""
    shapes = [array.shape for array in arrays.values()]
    if all(len(shape) == 4 and shape[2] and shape[3] > 5 for shape in shapes):
        strides = sorted(float(round(math.sqrt(size[0] * size[1] / shape[2]))) for shape in shapes)
        anchors = torch.ones(len(strides), shapes[0][1], 2)
        yield ModelMetadata(own.channels, "detect", classes=shapes[0][3] - 5, strides=strides, anchors=anchors)


def describe_layout(arrays: Arrays, size: Size, own: ModelMetadata) -> str:
    """Return words for the layout. They start with "probably" unless the graph's metadata vouches for it."""
    if own.has_nms:
        return reduced_outputs.NMS
    if not own.values and reduced_outputs.gives_best_class(arrays, own.classes):
        return f"probably {reduced_outputs.BEST_CLASS}"
    if layouts := next(recognise(arrays, size, own, own), None):
        if own.values:
            return layouts[0].description
        if layouts[0].is_accepted:
            return f"probably {layouts[0].description}"
        # With no anchors, the only other reading of such values is as sigmoids.
        return "probably rows of sigmoids with no grid, or normalised boxes"
    for guess in (*_likely_heads(arrays, size, own), *_likely_anchor_rows(arrays, size, own)):
        if layouts := next(recognise(arrays, size, own, guess), None):
            classes = counted(guess.classes or 0, "class")
            assert guess.anchors is not None
            anchors = counted(guess.anchors.shape[1], "anchor")
            return f"probably {layouts[0].description} (with {anchors} in a cell, {classes})"
    return "not one that we know. `yolosurgery verify` can tell more, from its checkpoint"
