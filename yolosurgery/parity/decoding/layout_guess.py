"""Describing the output layout of one graph, with no other model's metadata to read it against."""

from collections.abc import Iterator

import torch

from yolosurgery.backends.runner import ModelMetadata
from yolosurgery.data.images import Size
from yolosurgery.errors import InputError, format_count
from yolosurgery.parity.decoding.labelled_boxes import AFTER_NMS, find_best_class_layouts, find_detection_layout
from yolosurgery.parity.decoding.layouts import recognise_layouts
from yolosurgery.parity.decoding.tensor_layouts import Arrays, spatial_axes, stride_for_cells

_USUAL_ANCHORS = 3
_USUAL_MASKS = 32
_BOX_AND_OBJECTNESS = 5  # columns


def _guessed_metadata(channels: int, strides: list[float], anchors: int, classes: int, masks: int = 0) -> ModelMetadata:
    """Return the metadata of a detector with such a head. Only the number of anchors matters, so their sizes are 1."""
    anchor_sizes = torch.ones(len(strides), anchors, 2)
    return ModelMetadata(channels, "detect", classes=classes, strides=strides, anchors=anchor_sizes, masks=masks)


def _guess_from_maps(arrays: Arrays, size: Size, channels: int) -> Iterator[ModelMetadata]:
    """Yield the heads that could give these feature maps, which do not show how their channels divide.

    The guesses are YOLOv5's usual ones: three anchors, and no masks or 32.
    """
    height, width = size
    possible_axes = {name: spatial_axes(array, size) for name, array in arrays.items()}
    maps = {name: array for name, array in arrays.items() if possible_axes[name]}
    if not maps:
        return
    for axis_choice in (-1, 0):  # where several axes could be the height: channels first, and then channels last
        map_strides = {name: height / array.shape[possible_axes[name][axis_choice]] for name, array in maps.items()}
        strides = sorted(set(map_strides.values()))
        coarsest = strides[-1]
        coarsest_values = sum(array[0].numel() for name, array in maps.items() if map_strides[name] == coarsest)
        values_per_cell = coarsest_values * coarsest**2 / (height * width)
        columns = values_per_cell / _USUAL_ANCHORS
        if not columns.is_integer():
            continue
        for masks in (0, _USUAL_MASKS):
            level_strides = strides[1:] if masks else strides  # the finest map would be the prototypes
            classes = int(columns) - _BOX_AND_OBJECTNESS - masks
            if classes > 0 and level_strides:
                yield _guessed_metadata(channels, level_strides, _USUAL_ANCHORS, classes, masks)


def _guess_from_anchor_rows(arrays: Arrays, size: Size, channels: int) -> Iterator[ModelMetadata]:
    """Yield the head that would give these outputs, if each could be (batch, anchors, cells, columns)."""
    shapes = [array.shape for array in arrays.values()]
    if all(len(shape) == 4 and shape[2] > 0 and shape[3] > _BOX_AND_OBJECTNESS for shape in shapes):
        strides = sorted(float(stride_for_cells(cells, size)) for _, _, cells, _ in shapes)
        _, anchors, _, columns = shapes[0]
        yield _guessed_metadata(channels, strides, anchors, classes=columns - _BOX_AND_OBJECTNESS)


def describe_layout(arrays: Arrays, size: Size, metadata: ModelMetadata) -> str:
    """Return a description of the outputs' layout. It starts with "probably" unless the metadata confirms it."""
    try:
        if after_nms := find_detection_layout("", arrays, size, metadata, peer_metadata=metadata):
            return after_nms.description if metadata.has_nms else f"probably {after_nms.description}"
    except InputError:
        return f"{AFTER_NMS}, in a form that we cannot read"

    layouts = find_best_class_layouts(arrays, size, metadata, peer_metadata=metadata)
    if layouts := layouts or next(recognise_layouts(arrays, size, metadata, peer_metadata=metadata), []):
        if metadata.values:
            return layouts[0].description
        if layouts[0].is_supported:
            return f"probably {layouts[0].description}"
        # The values lie in 0..1, and with no anchors the reading as sigmoids was not offered.
        return "probably rows of sigmoids with no grid, or normalised boxes"

    guesses = [
        *_guess_from_maps(arrays, size, metadata.channels),
        *_guess_from_anchor_rows(arrays, size, metadata.channels),
    ]
    for guess in guesses:
        if layouts := next(recognise_layouts(arrays, size, metadata, peer_metadata=guess), []):
            assert guess.anchors is not None
            anchors = format_count(guess.anchors.shape[1], "anchor")
            classes = format_count(guess.classes or 0, "class")
            return f"probably {layouts[0].description} (with {anchors} in a cell, {classes})"
    return "not one that we know. `yolosurgery verify` can tell more, from its checkpoint"
