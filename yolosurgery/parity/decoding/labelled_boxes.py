"""Output layouts in which each box has one score and a class index.

They hold either the best class of every candidate, as DeepStream's parser takes it, or the detections after NMS.
Exporters hand over the same table in several forms:

    rows           (batch, boxes, 6 + further columns) or (boxes, 6): the box, the score and the class index
    indexed rows   (boxes, 7), with the number of each box's image first
    apart          the boxes, the scores and the class indices in two or three outputs
    with a count   those three, and the number of valid boxes in each image, as TensorRT's EfficientNMS gives them
"""

import re
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from yolosurgery.backends.runner import ModelMetadata
from yolosurgery.backends.ultralytics_tools import xyxy_to_xywh
from yolosurgery.data.images import Size
from yolosurgery.errors import InputError
from yolosurgery.parity.decoding.layouts import EXTRA_COLUMNS, OutputLayout, recognise_layouts
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.decoding.tensor_layouts import (
    BOX_COLUMNS,
    Arrays,
    fills_a_grid,
    spatial_axes,
    to_channels_first,
)
from yolosurgery.safety import limits

AFTER_NMS = "detections after NMS"
_SCORE = 4  # these two are columns of the table
_LABEL = 5
_TABLE_COLUMNS = 6
_MAX_NORMALISED = 4  # a normalised corner may lie outside 0..1, but no box in pixels stays below this
_MAX_BATCH = 1024
_MAX_INDEXED_ROWS = 10_000
_COUNT_NAME = re.compile("num|count|valid", re.IGNORECASE)


def _are_whole_numbers(values: Tensor) -> bool:
    return not values.is_floating_point() or bool((values == values.round()).all())


def _find_count(arrays: Arrays, batch: int) -> str | None:
    """Return the name of the output that counts each image's valid boxes. With one box, only its name can tell."""
    names = [name for name, array in arrays.items() if array.numel() == batch and _are_whole_numbers(array)]
    return min(names, key=lambda name: not _COUNT_NAME.search(name), default=None)


def _split_by_image(indexed_rows: Tensor) -> Tensor:
    """Turn (boxes, 7), with each box's image first, into (batch, boxes, 6), with zeros for the other images' boxes."""
    images = indexed_rows[:, 0]
    batch = int(images.max().clamp(0, _MAX_BATCH)) + 1 if len(images) else 1
    return indexed_rows[:, 1:] * (images == torch.arange(batch, device="cpu")[:, None])[..., None]


def _read_table(arrays: Arrays, further_columns: int) -> Tensor | None:
    """Return (batch, boxes, columns) of the box, the score, the class index and any further columns.

    Return None if the arrays have none of the forms. Which column is the score and which the index is seen from the
    values on every call, since an image with no detections shows neither.
    """
    arrays = {name: array for name, array in arrays.items() if array.ndim < 4}
    tables = [name for name, array in arrays.items() if array.ndim > 1 and array.shape[-1] >= BOX_COLUMNS]
    if not tables or len(arrays) > 4:
        return None
    boxes = arrays.pop(max(tables, key=lambda name: (arrays[name].ndim, arrays[name].numel()))).float()
    boxes = boxes if boxes.ndim == 3 else boxes[None]
    batch, length, _ = boxes.shape

    counts = None
    if len(arrays) == 3 and (count_name := _find_count(arrays, batch)):
        counts = arrays.pop(count_name).reshape(batch, 1, 1)
    if any(array.numel() != batch * length for array in arrays.values()):
        return None
    table = torch.cat([boxes, *(array.float().reshape(batch, length, 1) for array in arrays.values())], 2)
    if counts is not None:  # what follows the valid boxes may be left over from another image
        table = torch.where(torch.arange(length, device="cpu")[:, None] < counts, table, 0)

    if table.shape[2] == _TABLE_COLUMNS + 1 and batch == 1 and not further_columns:
        if length > _MAX_INDEXED_ROWS or not _are_whole_numbers(table[..., 0]):
            return None
        table = _split_by_image(table[0])
    if table.shape[2] != _TABLE_COLUMNS + further_columns:
        return None
    if not _are_whole_numbers(table[..., _LABEL]) and _are_whole_numbers(table[..., _SCORE]):
        table[..., [_SCORE, _LABEL]] = table[..., [_LABEL, _SCORE]]
    return table


def _ends_in_class_index(table: Tensor, classes: int | None) -> bool:
    """Return whether the sixth column holds class indices, and is not a one-class model's class score."""
    labels = table[..., _LABEL]
    if not _are_whole_numbers(labels):
        return False
    if classes in (1, None) and labels.numel() and (labels == 1).all():
        return False  # that score rounds to 1
    return bool((labels < (classes or limits.CLASSES)).all())


def _holds_every_candidate(table: Tensor, size: Size, metadata: ModelMetadata, peer_metadata: ModelMetadata) -> bool:
    """Return whether the rows fill a head's grid, and are neither sorted by their scores nor padded."""
    if not fills_a_grid(table.shape[1], size, metadata, peer_metadata):
        return False
    is_sorted = bool((table[..., _SCORE].diff() <= 0).all()) and bool(table[..., _SCORE].any())
    return not is_sorted and bool(table[:, -1, :BOX_COLUMNS].any())


# Detections after NMS


@dataclass(frozen=True)
class _DetectionDecoder:
    """Decodes the outputs of NMS into a prediction."""

    path: str  # for errors
    metadata: ModelMetadata
    masks: int
    extras: int
    prototypes_name: str | None

    def __call__(self, arrays: Arrays, size: Size) -> Prediction:
        table = _read_table(arrays, self.extras + self.masks)
        if table is None:
            raise InputError(f"{self.path}: its outputs change their form from image to image. Export it again.")
        is_padding = (table[..., _SCORE, None] <= 0) | (table[..., _LABEL, None] < 0)
        table = torch.where(is_padding, 0, table)
        corners, scores, labels, extras, coefficients = table.split([BOX_COLUMNS, 1, 1, self.extras, self.masks], 2)
        if (corners[..., 2:] < corners[..., :2]).any() or not _are_whole_numbers(labels.nan_to_num()):
            raise InputError(
                f"{self.path} gives {AFTER_NMS}, but not as left, top, right, bottom, score and class index. Export it "
                "in that form, or without NMS."
            )
        auxiliary = {EXTRA_COLUMNS: extras} if self.extras else {}
        if self.prototypes_name:
            auxiliary["mask coefficients"] = coefficients
            auxiliary["mask prototypes"] = self._to_prototypes(arrays[self.prototypes_name])
        return Prediction(
            boxes=xyxy_to_xywh(self._to_pixels(corners, size)),
            classes=scores,
            auxiliary=auxiliary,
            labels=labels[..., 0].nan_to_num().clamp(max=limits.CLASSES).long(),
            is_after_nms=True,
        )

    def _to_pixels(self, corners: Tensor, size: Size) -> Tensor:
        looks_normalised = self.metadata.may_give_normalised_boxes and bool((corners < _MAX_NORMALISED).all())
        if self.metadata.gives_normalised_boxes or looks_normalised:
            return corners * corners.new_tensor(size[::-1] * 2)
        return corners

    def _to_prototypes(self, array: Tensor) -> Tensor:
        is_channels_first = array.shape[1] == self.masks and not self.metadata.gives_normalised_boxes
        is_channels_last = array.shape[3] == self.masks and not is_channels_first
        return to_channels_first(array, 1 if is_channels_last else 2)


def _count_masks(prototypes: Tensor | None, size: Size, metadata: ModelMetadata, peer_metadata: ModelMetadata) -> int:
    if prototypes is None:
        return 0
    return (
        metadata.masks
        or peer_metadata.masks
        or to_channels_first(prototypes, spatial_axes(prototypes, size)[-1]).shape[1]
    )


def find_detection_layout(
    path: str, arrays: Arrays, size: Size, metadata: ModelMetadata, peer_metadata: ModelMetadata
) -> OutputLayout | None:
    """Return the layout of a file's outputs if they are detections after NMS.

    Raises InputError if the file is known to have NMS, and its outputs have none of the forms.
    """
    if metadata.task == "classify" or (metadata.values and not metadata.has_nms):
        return None
    prototypes_name = next(
        (name for name, array in arrays.items() if array.ndim == 4 and spatial_axes(array, size)), None
    )
    masks = _count_masks(arrays.get(prototypes_name or ""), size, metadata, peer_metadata)
    extras = metadata.extra_columns or peer_metadata.extra_columns
    table = _read_table(arrays, extras + masks)
    if table is None and metadata.has_nms:
        shapes = ", ".join("×".join(map(str, array.shape)) for array in arrays.values())
        raise InputError(
            f"{path} has NMS inside, but its outputs ({shapes}) are in no form that we can read. Export it without "
            "NMS, or use `yolosurgery export --nms`."
        )
    if table is None:
        return None
    if not metadata.has_nms:
        has_labels = _ends_in_class_index(table, metadata.classes or peer_metadata.classes)
        if not has_labels or _holds_every_candidate(table, size, metadata, peer_metadata):
            return None

    table_count = len(arrays) - (prototypes_name is not None)
    details = [f"in {table_count} outputs"] if table_count > 1 else []
    return OutputLayout(
        decode=_DetectionDecoder(path, metadata, masks, extras, prototypes_name),
        name=AFTER_NMS,
        task="segment" if masks else "detect",
        values="decoded",
        array_names=[name for name, array in arrays.items() if array.ndim < 4 or name == prototypes_name],
        details=[*details, "mask prototypes"] if masks else details,
        is_after_nms=True,
    )


# The best class of every candidate


def _as_one_array(arrays: Arrays) -> Arrays:
    table = _read_table(arrays, further_columns=0)
    assert table is not None
    return {"table": table}


def _decode_best_class(rows_layout: OutputLayout, arrays: Arrays, size: Size) -> Prediction:
    prediction = rows_layout.decode(_as_one_array(arrays), size)
    labels = prediction.auxiliary[EXTRA_COLUMNS][..., 0].nan_to_num().clamp(0, limits.CLASSES).long()
    return replace(prediction, auxiliary={}, labels=labels)


def find_best_class_layouts(
    arrays: Arrays, size: Size, metadata: ModelMetadata, peer_metadata: ModelMetadata
) -> list[OutputLayout]:
    """Return the layouts that a file's outputs could have, if they hold each candidate's best score and class index.

    The table is read as the rows of a one-class model with one extra column. So every order of the candidates, and
    every encoding of the boxes, is found as it is for other rows.
    """
    table = None if metadata.task == "classify" else _read_table(arrays, further_columns=0)
    if table is None:
        return []
    if not metadata.gives_best_class:
        # An INT8 output that shares one scale with the boxes rounds all scores to whole numbers, which is a fault.
        has_scores = not _are_whole_numbers(table[..., _SCORE])
        has_labels = _ends_in_class_index(table, metadata.classes or peer_metadata.classes)
        if metadata.values or not (has_scores and has_labels):
            return []

    own, peer = (replace(each, classes=1, extra_columns=1, masks=0) for each in (metadata, peer_metadata))
    names = [name for name, array in arrays.items() if array.ndim < 4]
    details = [f"in {len(names)} outputs"] if len(names) > 1 else []
    return [
        replace(
            layout,
            decode=partial(_decode_best_class, layout),
            name="best score and class index" if layout.is_supported else layout.name,
            array_names=names,
            details=[*details, "boxes as corners"] if layout.has_corners else details,
            gives_best_class=True,
        )
        for layout in next(recognise_layouts(_as_one_array(arrays), size, own, peer), [])
    ]
