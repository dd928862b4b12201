"""The operators that follow the head's convolutions in an exported graph: box decoding, or at most a Sigmoid.

The decoding is written for the most restrictive runtimes. It has no tensor above four dimensions, no Split and no
broadcast. It does its arithmetic once for all levels, on constants that a static graph stores at full size.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolosurgery.deploy.config import ExportConfig
from yolosurgery.model.head import ColumnGroup, Head
from yolosurgery.nn.heads import cell_grid


def _map_to_rows(raw_map: Tensor, anchors: int) -> Tensor:
    """Turn (batch, anchors × columns, height, width) into (batch, candidates, columns)."""
    batch = raw_map.shape[0]
    columns = int(raw_map.shape[1]) // anchors
    if anchors == 1:
        return raw_map.reshape(batch, columns, -1).transpose(1, 2)
    return raw_map.reshape(batch, anchors, columns, -1).transpose(2, 3).reshape(batch, -1, columns)


def _expand_to_candidates(level_values: Sequence[Tensor], maps: Sequence[Tensor], anchors: int) -> Tensor:
    """Return an (x, y) constant for each candidate, as (1, batch × candidates, 2).

    Each level's values must broadcast to (anchors, height, width, 2).
    """
    levels = [
        values.expand(anchors, raw_map.shape[2], raw_map.shape[3], 2).reshape(1, -1, 2)
        for values, raw_map in zip(level_values, maps, strict=True)
    ]
    one_image = torch.cat(levels, 1)
    return one_image.expand(maps[0].shape[0], -1, -1).reshape(1, -1, 2)


def _slice_into_parts(rows: Tensor, head: Head) -> dict[ColumnGroup, Tensor]:
    """Return the box, score and mask columns of the rows."""
    parts = {}
    start = 0
    for part, count in head.columns.items():
        parts[part] = rows[..., start : start + count]
        start += count
    return parts


def _decode_anchored_boxes(logits: Tensor, maps: Sequence[Tensor], head: Head) -> list[Tensor]:
    """Return the centres and the sizes in pixels, by YOLOv5's formula with its constants multiplied out.

    centre = (2σ(xy) − 0.5 + cell) × stride, and size = (2σ(wh))² × anchor.
    """
    assert head.anchors is not None
    level_offsets = [(cell_grid(raw_map) - 0.5) * stride for raw_map, stride in zip(maps, head.strides, strict=True)]
    level_scales = [torch.tensor(2.0 * stride) for stride in head.strides]
    level_max_sizes = [4 * anchors.view(-1, 1, 1, 2) for anchors in head.anchors]
    offset = _expand_to_candidates(level_offsets, maps, head.candidates_per_cell)
    scale = _expand_to_candidates(level_scales, maps, head.candidates_per_cell)
    max_size = _expand_to_candidates(level_max_sizes, maps, head.candidates_per_cell)
    sigmoids = logits.sigmoid()
    size_sigmoids = sigmoids[..., 2:]
    centres = sigmoids[..., :2] * scale + offset
    sizes = size_sigmoids * size_sigmoids * max_size
    return [centres, sizes]


def _decode_anchor_free_boxes(logits: Tensor, maps: Sequence[Tensor], head: Head) -> list[Tensor]:
    """Return the centres and the sizes in pixels, from each side's distribution over distances (DFL)."""
    assert head.bins is not None
    level_centres = [(cell_grid(raw_map) + 0.5) * stride for raw_map, stride in zip(maps, head.strides, strict=True)]
    level_strides = [torch.tensor(float(stride)) for stride in head.strides]
    cell_centre = _expand_to_candidates(level_centres, maps, anchors=1)
    stride = _expand_to_candidates(level_strides, maps, anchors=1)
    bin_count = len(head.bins)
    probabilities = logits.reshape(1, -1, bin_count).softmax(2)
    distances = (probabilities @ head.bins.view(bin_count, 1)).reshape(1, -1, 4)
    left_top = distances[..., :2]
    right_bottom = distances[..., 2:]
    centres = (right_bottom - left_top) * (stride / 2) + cell_centre
    sizes = (left_top + right_bottom) * stride
    return [centres, sizes]


def _decode(maps: Sequence[Tensor], head: Head, is_batched: bool) -> Tensor:
    """Return the decoded candidates, in the layout that the model's own code gives.

    That is (batch, candidates, columns) for YOLOv5, and (batch, columns, candidates) for ultralytics.
    """
    raw_rows = torch.cat([_map_to_rows(raw_map, head.candidates_per_cell) for raw_map in maps], 1)
    # The images of a batch follow each other in one table, because a constant in old OpenCV has no batch axis.
    table = raw_rows.reshape(1, -1, int(raw_rows.shape[2])) if is_batched else raw_rows
    parts = _slice_into_parts(table, head)
    decode_boxes = _decode_anchored_boxes if head.is_anchored else _decode_anchor_free_boxes
    boxes = decode_boxes(parts["box"], maps, head)
    scores = parts["score"].sigmoid()
    if head.is_anchored and head.is_for_ultralytics:
        scores = scores[..., :1] * scores[..., 1:]  # that layout has no objectness column
    columns = [*boxes, scores]
    if head.masks:
        columns.append(parts["mask"])
    rows = torch.cat(columns, 2)
    if is_batched:
        rows = rows.reshape(raw_rows.shape[0], -1, int(rows.shape[2]))
    return rows.transpose(1, 2) if head.is_for_ultralytics else rows


def postprocess(head_outputs: Sequence[Tensor], head: Head, config: ExportConfig) -> list[Tensor]:
    """Return the graph's outputs. `head_outputs` are the raw maps of each level in turn, then any mask prototypes."""
    output_maps = config.output_maps(head) * head.levels
    maps = head_outputs[: len(output_maps)]
    prototypes = head_outputs[len(output_maps) :]
    if not config.raw:
        return [_decode(maps, head, is_batched=config.dynamic or config.batch > 1), *prototypes]
    outputs = [
        raw_map.sigmoid() if output_map.has_sigmoid else raw_map
        for raw_map, output_map in zip(maps, output_maps, strict=True)
    ]
    return [*outputs, *prototypes]
