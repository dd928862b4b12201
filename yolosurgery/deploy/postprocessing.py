"""The operators that follow the head's convolutions in an exported graph: box decoding, or at most a Sigmoid.

The decoding is written for the most restrictive runtimes. It has no tensor above four dimensions, no Split and no
broadcast. It does its arithmetic once for all levels, on constants that a static graph stores at full size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.data.images import Size
from yolosurgery.deploy.config import ExportConfig
from yolosurgery.model.head import ColumnGroup, Head
from yolosurgery.nn.heads import FIRST_CLASS_COLUMN, OBJECTNESS_COLUMN, cell_grid
from yolosurgery.options import Layout


class _Grid(NamedTuple):
    """The candidates of all levels, in the order of the rows."""

    maps: Sequence[Tensor]  # one of each level, for its height and width
    anchors: int
    # For TFLite's layout, the image's height and width. Boxes are then divided by those, and each cell's anchors are
    # neighbours. With None, boxes are in pixels, and each anchor's cells are neighbours.
    normalised_by: Size | None

    def to_rows(self, raw_map: Tensor) -> Tensor:
        """Turn (batch, anchors × columns, height, width) into (batch, candidates, columns)."""
        batch = raw_map.shape[0]
        columns = int(raw_map.shape[1]) // self.anchors
        if self.normalised_by:  # with channels last in memory, this moves nothing
            return raw_map.permute(0, 2, 3, 1).reshape(batch, -1, columns)
        if self.anchors == 1:
            return raw_map.reshape(batch, columns, -1).transpose(1, 2)
        return raw_map.reshape(batch, self.anchors, columns, -1).transpose(2, 3).reshape(batch, -1, columns)

    def lengths(self, level_values: Sequence[Tensor]) -> Tensor:
        """Return an (x, y) constant for each candidate, as (1, batch × candidates, 2).

        Each level's values are in pixels, and must broadcast to (anchors, height, width, 2).
        """
        levels = []
        for values, raw_map in zip(level_values, self.maps, strict=True):
            expanded = values.expand(self.anchors, raw_map.shape[2], raw_map.shape[3], 2)
            levels.append((expanded.permute(1, 2, 0, 3) if self.normalised_by else expanded).reshape(1, -1, 2))
        one_image = torch.cat(levels, 1)
        if self.normalised_by:
            one_image = one_image / torch.tensor(self.normalised_by[::-1])
        return one_image.expand(self.maps[0].shape[0], -1, -1).reshape(1, -1, 2)


def _slice_into_parts(rows: Tensor, head: Head) -> dict[ColumnGroup, Tensor]:
    """Return the box, score and mask columns of the rows."""
    parts = {}
    start = 0
    for part, count in head.columns.items():
        parts[part] = rows[..., start : start + count]
        start += count
    return parts


def _decode_anchored_boxes(sigmoids: Tensor, grid: _Grid, head: Head) -> list[Tensor]:
    """Return the centres and the sizes, by YOLOv5's formula with its constants multiplied out.

    centre = (2σ(xy) − 0.5 + cell) × stride, and size = (2σ(wh))² × anchor.
    """
    assert head.anchors is not None
    level_offsets = [
        (cell_grid(raw_map) - 0.5) * stride for raw_map, stride in zip(grid.maps, head.strides, strict=True)
    ]
    level_scales = [torch.tensor(2.0 * stride) for stride in head.strides]
    level_max_sizes = [4 * anchors.view(-1, 1, 1, 2) for anchors in head.anchors]
    offset = grid.lengths(level_offsets)
    scale = grid.lengths(level_scales)
    max_size = grid.lengths(level_max_sizes)
    size_sigmoids = sigmoids[..., 2:]
    centres = sigmoids[..., :2] * scale + offset
    sizes = size_sigmoids * size_sigmoids * max_size
    return [centres, sizes]


def _decode_anchor_free_boxes(logits: Tensor, grid: _Grid, head: Head) -> list[Tensor]:
    """Return the centres and the sizes, from each side's distribution over distances (DFL)."""
    assert head.bins is not None
    level_centres = [
        (cell_grid(raw_map) + 0.5) * stride for raw_map, stride in zip(grid.maps, head.strides, strict=True)
    ]
    level_strides = [torch.tensor(float(stride)) for stride in head.strides]
    cell_centre = grid.lengths(level_centres)
    stride = grid.lengths(level_strides)
    bin_count = len(head.bins)
    probabilities = logits.reshape(1, -1, bin_count).softmax(2)
    distances = (probabilities @ head.bins.view(bin_count, 1)).reshape(1, -1, 4)
    left_top = distances[..., :2]
    right_bottom = distances[..., 2:]
    centres = (right_bottom - left_top) * (stride / 2) + cell_centre
    sizes = (left_top + right_bottom) * stride
    return [centres, sizes]


def _arrange_columns(
    boxes: Sequence[Tensor], scores: Tensor, others: Sequence[Tensor], head: Head, layout: Layout
) -> Tensor:
    """Return each candidate's columns in a layout.

    `boxes` are the centres and the sizes. `scores` start with the objectness if the head has anchors. `others` are any
    extra columns and mask coefficients.
    """
    if layout == "yolov5":
        objectness = [] if head.is_anchored else [torch.ones_like(scores[..., :1])]
        return torch.cat([*boxes, *objectness, scores, *others], 2)
    class_scores = scores[..., 1:] if head.is_anchored else scores
    if layout == "ultralytics":
        confidences = scores[..., :1] * class_scores if head.is_anchored else class_scores
        return torch.cat([*boxes, confidences, *others], 2)
    centres, sizes = boxes
    half_sizes = sizes * 0.5
    best, labels = class_scores.max(2, keepdim=True)
    confidence = scores[..., :1] * best if head.is_anchored else best
    return torch.cat([centres - half_sizes, centres + half_sizes, confidence, labels.float()], 2)


def _decode(maps: Sequence[Tensor], head: Head, config: ExportConfig) -> Tensor:
    """Return the decoded candidates as (batch, candidates, columns), or for ultralytics as the transpose of that."""
    output_maps = config.output_maps(head)
    grid = _Grid(maps[:: len(output_maps)], head.candidates_per_cell, config.size if config.normalised else None)
    is_batched = config.dynamic or config.batch > 1
    # Runtimes fuse a Sigmoid into the convolution just before it, but that is only right if every column takes one.
    has_early_sigmoid = head.is_anchored and not head.masks
    if has_early_sigmoid:
        maps = [raw_map.sigmoid() for raw_map in maps]
    parts = {}
    for index, output_map in enumerate(output_maps):
        raw_rows = torch.cat([grid.to_rows(raw_map) for raw_map in maps[index :: len(output_maps)]], 1)
        # The images of a batch follow each other in one table, because a constant in old OpenCV has no batch axis.
        table = raw_rows.reshape(1, -1, int(raw_rows.shape[2])) if is_batched else raw_rows
        parts.update(_slice_into_parts(table, head) if len(output_maps) == 1 else {output_map.parts[0]: table})
    if head.is_anchored:
        boxes = _decode_anchored_boxes(parts["box"] if has_early_sigmoid else parts["box"].sigmoid(), grid, head)
    else:
        boxes = _decode_anchor_free_boxes(parts["box"], grid, head)
    scores = parts["score"] if has_early_sigmoid else parts["score"].sigmoid()
    rows = _arrange_columns(boxes, scores, [parts["mask"]] if head.masks else [], head, config.layout)
    if is_batched:
        rows = rows.reshape(raw_rows.shape[0], -1, int(rows.shape[2]))
    return rows.transpose(1, 2) if config.is_for_ultralytics else rows


def rearrange_rows(rows: Tensor, head: Head, config: ExportConfig) -> Tensor:
    """Return the rows that a fork's own code has decoded, in the config's layout and units."""
    if config.normalised:
        height, width = config.size
        rows = rows * torch.tensor([1 / width, 1 / height] * 2 + [1.0] * (int(rows.shape[2]) - 4))
    if config.layout == "yolov5":
        return rows
    score_columns = head.columns["score"]
    if head.classes_come_last:
        first_class = FIRST_CLASS_COLUMN + head.extra_columns
        scores = torch.cat([rows[..., OBJECTNESS_COLUMN:FIRST_CLASS_COLUMN], rows[..., first_class:]], 2)
        others = [rows[..., FIRST_CLASS_COLUMN:first_class]]
    else:
        scores = rows[..., OBJECTNESS_COLUMN : OBJECTNESS_COLUMN + score_columns]
        others = [rows[..., OBJECTNESS_COLUMN + score_columns :]] if head.extra_columns or head.masks else []
    rows = _arrange_columns([rows[..., :2], rows[..., 2:4]], scores, others, head, config.layout)
    return rows.transpose(1, 2) if config.is_for_ultralytics else rows


def postprocess(head_outputs: Sequence[Tensor], head: Head, config: ExportConfig) -> list[Tensor]:
    """Return the graph's outputs. `head_outputs` are the raw maps of each level in turn, then any mask prototypes."""
    output_maps = config.output_maps(head) * head.levels
    maps = head_outputs[: len(output_maps)]
    prototypes = head_outputs[len(output_maps) :]
    if not config.raw:
        return [_decode(maps, head, config), *prototypes]
    outputs = [
        raw_map.sigmoid() if output_map.has_sigmoid else raw_map
        for raw_map, output_map in zip(maps, output_maps, strict=True)
    ]
    return [*outputs, *prototypes]
