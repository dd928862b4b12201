"""Probing a fork's head, to find what its code does with each column."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolosurgery.errors import RunError
from yolosurgery.model.head import Head
from yolosurgery.nn.block import catch_model_errors, tensors_in
from yolosurgery.nn.class_probes import ForkHead
from yolosurgery.nn.heads import FIRST_CLASS_COLUMN, Detect, to_raw_map


def _has_yolov5_layout(head: Head, maps: Sequence[Tensor]) -> bool:
    """Return whether there is one (batch, anchors, height, width, columns) map for each level."""
    return len(maps) == head.levels and all(
        level.ndim == 5 and level.shape[1] == head.module.na and level.shape[-1] == head.module.no for level in maps
    )


def _compare_columns(first: Tensor, second: Tensor) -> list[bool]:
    """Return, for each column of two (batch, candidates, columns) tensors, whether they agree throughout."""
    is_close = torch.isclose(first, second.to(first), rtol=1e-4, atol=1e-4)
    return is_close.flatten(0, 1).all(0).tolist()


def probe_fork_head(head: Head, features: Sequence[Tensor]) -> ForkHead | None:
    """Run a head that is not stock on these feature maps, and return how it treats its columns.

    The result is None unless the head gives YOLOv5's maps in training, and their rows of candidates in eval mode.
    """
    try:
        with catch_model_errors("it cannot be run alone"):
            maps = head.run_as_in_training([x.clone() for x in features])[: head.levels]
            eval_output = head.module([x.clone() for x in features])
            candidates = next(tensors_in(eval_output), None)
    except RunError:
        return None
    if candidates is None or not _has_yolov5_layout(head, maps):
        return None
    logits = torch.cat([level.flatten(1, 3) for level in maps], 1)
    if candidates.shape != logits.shape or (head.masks and head.extra_columns):
        return None

    # The classes' columns are those that hold the sigmoid of their logits.
    classes = head.classes or 0
    is_sigmoid = _compare_columns(candidates, logits.sigmoid())
    may_come_first = all(is_sigmoid[FIRST_CLASS_COLUMN:][:classes])
    may_come_last = all(is_sigmoid[FIRST_CLASS_COLUMN + head.extra_columns :][:classes])
    if not may_come_first and not may_come_last:
        return None
    is_ambiguous = may_come_first and may_come_last and head.extra_columns > 0

    stock_candidates = Detect(head.module).decode([to_raw_map(level) for level in maps])
    return ForkHead(
        classes_come_last=None if is_ambiguous else not may_come_first,
        decodes_as_stock=all(_compare_columns(candidates, stock_candidates)[:FIRST_CLASS_COLUMN]),
        input_shapes=tuple(x.shape for x in features),
    )
