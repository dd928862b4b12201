"""What follows the head's convolutions in an exported graph.

The decoding is written for the most particular readers. It has no tensor above four dimensions, no Split and
no broadcast, and does its arithmetic once for all levels, on constants that a static graph stores whole.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolosurgery.deploy.config import ExportConfig
from yolosurgery.model.head import Head, Part
from yolosurgery.nn.heads import cells


def _in_rows(raw: Tensor, anchors: int) -> Tensor:
    """A map as (batch, candidates, columns)."""
    batch, columns = raw.shape[0], int(raw.shape[1]) // anchors
    if anchors == 1:
        return raw.reshape(batch, columns, -1).transpose(1, 2)
    return raw.reshape(batch, anchors, columns, -1).transpose(2, 3).reshape(batch, -1, columns)


def _for_each_candidate(values: Sequence[Tensor], maps: Sequence[Tensor], anchors: int) -> Tensor:
    """(1, batch × candidates, 2), from each level's values for (anchors, height, width, 2) or less."""
    levels = [v.expand(anchors, m.shape[2], m.shape[3], 2).reshape(1, -1, 2) for v, m in zip(values, maps, strict=True)]
    return torch.cat(levels, 1).expand(maps[0].shape[0], -1, -1).reshape(1, -1, 2)


def _columns(table: Tensor, head: Head) -> dict[Part, Tensor]:
    parts, start = {}, 0
    for part, count in head.columns.items():
        parts[part] = table[..., start : (start := start + count)]
    return parts


def _anchored_boxes(box: Tensor, maps: Sequence[Tensor], head: Head) -> list[Tensor]:
    assert head.anchors is not None
    corners = [(cells(raw) - 0.5) * stride for raw, stride in zip(maps, head.strides, strict=True)]
    reaches = [torch.tensor(2.0 * stride) for stride in head.strides]
    largest = [4 * anchors.view(-1, 1, 1, 2) for anchors in head.anchors]
    corner, reach, size = (_for_each_candidate(v, maps, head.candidates_per_cell) for v in (corners, reaches, largest))
    shares = box.sigmoid()
    sides = shares[..., 2:]
    return [shares[..., :2] * reach + corner, sides * sides * size]


def _anchor_free_boxes(box: Tensor, maps: Sequence[Tensor], head: Head) -> list[Tensor]:
    assert head.bins is not None
    centres = [(cells(raw) + 0.5) * stride for raw, stride in zip(maps, head.strides, strict=True)]
    strides = [torch.tensor(float(stride)) for stride in head.strides]
    centre, stride = (_for_each_candidate(values, maps, 1) for values in (centres, strides))
    bins = len(head.bins)
    sides = (box.reshape(1, -1, bins).softmax(2) @ head.bins.view(bins, 1)).reshape(1, -1, 4)
    near, far = sides[..., :2], sides[..., 2:]
    return [(far - near) * (stride / 2) + centre, (near + far) * stride]


def _decoded(maps: Sequence[Tensor], head: Head, is_batch: bool) -> Tensor:
    """In the layout of the model's own code."""
    table = torch.cat([_in_rows(raw, head.candidates_per_cell) for raw in maps], 1)
    # The images of a batch follow each other in one table, because a constant in old OpenCV has no batch.
    parts = _columns(table.reshape(1, -1, int(table.shape[2])) if is_batch else table, head)
    boxes = (_anchored_boxes if head.is_anchored else _anchor_free_boxes)(parts["box"], maps, head)
    scores = parts["score"].sigmoid()
    if head.is_anchored and head.is_for_ultralytics:
        scores = scores[..., :1] * scores[..., 1:]
    rows = torch.cat([*boxes, scores, *([parts["mask"]] if head.masks else [])], 2)
    rows = rows.reshape(table.shape[0], -1, int(rows.shape[2])) if is_batch else rows
    return rows.transpose(1, 2) if head.is_for_ultralytics else rows


def ending(outputs: Sequence[Tensor], head: Head, form: ExportConfig) -> list[Tensor]:
    """`outputs` are the maps of each level in turn, then any prototypes."""
    kinds = form.maps(head) * head.levels
    maps, prototypes = outputs[: len(kinds)], outputs[len(kinds) :]
    if not form.raw:
        return [_decoded(maps, head, form.dynamic or form.batch > 1), *prototypes]
    return [*(raw.sigmoid() if kind.has_sigmoid else raw for raw, kind in zip(maps, kinds, strict=True)), *prototypes]
