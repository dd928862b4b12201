"""The output layers: their convolutions, and the decoding of those into boxes and scores.

Grids are computed afresh on every call, so a stale cache in a file cannot reach a result.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolosurgery.nn.blocks import Block


def scaled_anchors(head: Block) -> Tensor:
    """The anchors that v6.0 and later decode with, in pixels."""
    return head.anchors.float() * head.stride.float().to(head.anchors.device).view(-1, 1, 1)


def pixel_anchors(head: Block) -> Tensor:
    """The anchors that the head's own release decodes with: (levels, anchors, 2), in pixels."""
    stored = head._buffers.get("anchor_grid")
    return scaled_anchors(head) if stored is None else stored.float().reshape(head.nl, head.na, 2)


def raw_maps(head: Block, features: Sequence[Tensor]) -> list[Tensor]:
    """The 4-D output of each level's convolutions."""
    if "dfl" in head._modules:
        return [torch.cat([box(x), cls(x)], 1) for box, cls, x in zip(head.cv2, head.cv3, features, strict=True)]
    if "m" not in head._modules:  # v1.0 keeps the convolutions as layers of their own
        return list(features)
    return [conv(x) for conv, x in zip(head.m, features, strict=True)]


def _cells(like: Tensor) -> Tensor:
    """(height, width, 2): the x and y of each cell of a feature map."""
    rows, columns = (torch.arange(size, device=like.device).to(like.dtype) for size in like.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y], 2)


def decode(maps: Sequence[Tensor], anchors: Tensor, strides: Tensor, masks: int = 0) -> Tensor:
    """(batch, boxes, columns): centre, size, objectness, class scores, then `masks` coefficients."""
    levels = []
    count = int(anchors.shape[1])
    for level, raw in enumerate(maps):
        columns = int(raw.shape[1]) // count
        values = raw.reshape(raw.shape[0], count, columns, raw.shape[2], raw.shape[3]).permute(0, 1, 3, 4, 2)
        centre, size, scores = values[..., : columns - masks].sigmoid().split([2, 2, columns - masks - 4], 4)
        centre = (2 * centre + (_cells(raw) - 0.5)) * strides[level].to(raw)
        size = (2 * size) ** 2 * anchors[level].to(raw).view(1, count, 1, 1, 2)
        coefficients = [values[..., columns - masks :]] if masks else []
        levels.append(torch.cat([centre, size, scores, *coefficients], 4).flatten(1, 3))
    return torch.cat(levels, 1)


def decode_anchor_free(maps: Sequence[Tensor], strides: Tensor, bins: Tensor) -> Tensor:
    """(batch, 4 + classes, boxes), from each side's distribution over the distances in `bins`."""
    levels = []
    count = len(bins)
    for level, raw in enumerate(maps):
        sides, scores = raw.flatten(2).split([4 * count, int(raw.shape[1]) - 4 * count], 1)
        chances = sides.reshape(sides.shape[0], 4, count, sides.shape[2]).softmax(2)
        near, far = (chances * bins.view(1, 1, count, 1)).sum(2).chunk(2, 1)
        centre = (_cells(raw) + 0.5).flatten(0, 1).T + (far - near) / 2
        boxes = torch.cat([centre, near + far], 1) * strides[level].to(raw)
        levels.append(torch.cat([boxes, scores.sigmoid()], 1))
    return torch.cat(levels, 2)


def detect(head: Block, features: list[Tensor]) -> tuple[Any, ...]:
    """As YOLOv5 returns it in eval mode: predictions, prototypes if it segments, then the raw maps."""
    maps = raw_maps(head, features)
    rows = decode(maps, pixel_anchors(head), head.stride, getattr(head, "nm", 0))
    return (rows, head.proto(features[0]), maps) if "proto" in head._modules else (rows, maps)


def detect_for_ultralytics(head: Block, features: list[Tensor]) -> tuple[Any, ...]:
    """The anchor-based head in ultralytics' layout: channels first, objectness folded into the scores."""
    rows, *rest = detect(head, features)
    parts = [rows[..., :4], rows[..., 4:5] * rows[..., 5 : 5 + head.nc]]
    if "proto" in head._modules:
        return (torch.cat([*parts, rows[..., 5 + head.nc :]], 2).transpose(1, 2), rest[0]), rest[1]
    return torch.cat(parts, 2).transpose(1, 2), rest[0]


def detect_anchor_free(head: Block, features: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    maps = raw_maps(head, features)
    return decode_anchor_free(maps, head.stride, head.dfl.conv.weight.flatten()), maps


def classify(head: Block, x: Tensor | list[Tensor]) -> Tensor:
    features = head.conv(torch.cat(x, 1) if isinstance(x, list) else x)
    return head.linear(head.drop(head.pool(features).flatten(1)))


def classify_for_ultralytics(head: Block, x: Tensor | list[Tensor]) -> tuple[Tensor, Tensor]:
    logits = classify(head, x)
    return logits.softmax(1), logits


def classify_pooled(head: Block, x: Tensor | list[Tensor]) -> Tensor:
    """Classify as it was before v6.2."""
    pooled = [head.aap(part) for part in (x if isinstance(x, list) else [x])]
    return head.conv(torch.cat(pooled, 1)).flatten(1)
