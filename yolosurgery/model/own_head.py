"""What a fork's head does with its columns, as its own code shows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolosurgery.errors import RunError
from yolosurgery.model.head import Head
from yolosurgery.nn.block import running, tensors_in
from yolosurgery.nn.class_probes import ForkHead
from yolosurgery.nn.heads import Detect, as_map


def _in_rows(maps: Sequence[Tensor]) -> Tensor:
    return torch.cat([level.flatten(1, 3) for level in maps], 1)


def _same_columns(a: Tensor, b: Tensor) -> list[bool]:
    return torch.isclose(a, b.to(a), 1e-4, 1e-4).flatten(0, 1).all(0).tolist()


def own_head(head: Head, features: Sequence[Tensor]) -> ForkHead | None:
    """None unless it gives YOLOv5's maps in training, and their rows in eval mode."""
    module, classes = head.module, head.classes or 0
    try:
        with running("it cannot be run alone"):
            maps = head.training_outputs([x.clone() for x in features])[: head.levels]
            rows = next(tensors_in(module([x.clone() for x in features])), None)
    except RunError:
        return None
    are_yolos = [(level.ndim, level.shape[1], level.shape[-1]) for level in maps if level.ndim > 1] == [
        (5, module.na, module.no)
    ] * head.levels
    if not are_yolos or rows is None or rows.shape != _in_rows(maps).shape or (head.masks and head.extras):
        return None
    is_share = _same_columns(rows, _in_rows(maps).sigmoid())
    first, last = all(is_share[5 : 5 + classes]), all(is_share[5 + head.extras :][:classes])
    if not (first or last):
        return None
    stock = Detect(module).decoded(list(map(as_map, maps)))
    come_last = None if first and last and head.extras else not first
    return ForkHead(come_last, all(_same_columns(rows, stock)[:5]), tuple(x.shape for x in features))
