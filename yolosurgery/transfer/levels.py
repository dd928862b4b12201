"""Matching the levels and anchors of an edited head to the original's, and choosing each anchor's size.

A yaml goes on listing the anchors that training started from. So only those that the user changed replace trained ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.graph.interface import Interface
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network

_EXTRA_ANCHOR_SCALE = 1.25  # times a trained one, where the yaml gives only their number
_ANCHOR_TOLERANCE = 2e-3  # relative; fp16 keeps three digits


@dataclass(frozen=True)
class LevelMatch:
    """One detection level of the new head, and what it takes from the old head."""

    stride: float
    old_level: int | None  # the one with the same stride, if any
    old_anchors: list[int | None]  # for each anchor, the old level's that it takes over, or None if it is added
    anchor_sizes: Tensor | None  # (anchors, 2) in pixels; None for an anchor-free head
    is_resized: bool = False  # whether a trained anchor gets another size

    @property
    def added_anchors(self) -> list[int]:
        """The indices of the anchors that have no trained weights."""
        return [new for new, old in enumerate(self.old_anchors) if old is None]

    @property
    def kept_anchors(self) -> dict[int, int]:
        """The old index of each anchor that has trained weights, by its new index."""
        return {new: old for new, old in enumerate(self.old_anchors) if old is not None}


def _read_yaml_anchors(network: Network) -> Tensor | None:
    """Return the anchors that a model's yaml lists, (levels, anchors, 2), or None if it lists none."""
    listed = (network.yaml or {}).get("anchors")
    try:
        return torch.tensor(listed, dtype=torch.float32).view(network.head.levels, -1, 2)
    except (TypeError, ValueError, RuntimeError):
        return None


def _match_by_count(old_head: Head, stride: float, old_level: int | None, count: int) -> LevelMatch:
    """Match a level for which the yaml gives only a number of anchors. Their sizes come from the nearest old level."""
    assert old_head.anchors is not None

    def stride_ratio(level: int) -> float:
        return max(old_head.strides[level] / stride, stride / old_head.strides[level])

    nearest = min(range(old_head.levels), key=stride_ratio)
    trained = old_head.anchors[nearest].cpu() * stride / old_head.strides[nearest]
    sizes = []
    old_anchors = []
    for index in range(count):
        repeat, source = divmod(index, len(trained))
        sizes.append(trained[source] * _EXTRA_ANCHOR_SCALE**repeat)
        old_anchors.append(index if old_level is not None and repeat == 0 else None)
    return LevelMatch(stride, old_level, old_anchors, torch.stack(sizes))


def _match_by_size(old: Network, stride: float, old_level: int | None, wanted: Tensor) -> LevelMatch:
    """Match a level for which the yaml lists anchor sizes.

    A size that the model has, or that its yaml lists, stands for that trained anchor. The other sizes take over the
    remaining trained anchors in order, and any beyond those are added.
    """
    old_anchors: list[int | None] = [None] * len(wanted)
    if old_level is None:
        return LevelMatch(stride, old_level, old_anchors, wanted)
    assert old.head.anchors is not None
    trained = old.head.anchors[old_level].cpu()
    known_sizes = [trained]
    in_yaml = _read_yaml_anchors(old)
    if in_yaml is not None and in_yaml[old_level].shape == trained.shape:
        known_sizes.append(in_yaml[old_level])

    sizes = wanted.clone()
    for known in known_sizes:
        is_same = torch.isclose(wanted[:, None], known, rtol=_ANCHOR_TOLERANCE).all(2)  # (new anchors, old anchors)
        for new_index, old_index in is_same.nonzero().tolist():
            if old_anchors[new_index] is None and old_index not in old_anchors:
                old_anchors[new_index] = old_index
                sizes[new_index] = trained[old_index]

    unmatched_new = [index for index, source in enumerate(old_anchors) if source is None]
    unmatched_old = [index for index in range(len(trained)) if index not in old_anchors]
    for new_index, old_index in zip(unmatched_new, unmatched_old, strict=False):
        old_anchors[new_index] = old_index
    return LevelMatch(stride, old_level, old_anchors, sizes, is_resized=bool(unmatched_new and unmatched_old))


def _candidate_orders(sizes: Tensor, strides: Sequence[float]) -> list[Tensor]:
    """Return a yaml's anchors in both orders of levels, with the one that stock YOLOv5 would use first.

    Stock reverses them if their areas run against the strides. A trained model's may be in the other order.
    """
    areas = sizes.prod(2).mean(1)
    is_reversed = (areas[-1] - areas[0]) * (strides[-1] - strides[0]) < 0
    return [sizes.flip(0), sizes] if is_reversed else [sizes, sizes.flip(0)]


def match_levels(old: Network, new: Network, yaml_anchors: Any) -> list[LevelMatch]:
    """Match each level of the new head to the old one with its stride. `yaml_anchors` is the new yaml's `anchors`."""
    old_strides = old.head.strides
    new_strides = new.head.strides
    if any(len(set(head.strides)) < head.levels for head in (old.head, new.head)):
        raise RequestError(
            f"{flag('--cfg')} tells a head's levels apart by their strides, and two have the same. Give each its own."
        )
    if not set(old_strides) & set(new_strides):
        raise RequestError("The yaml has no level with one of the model's strides, so no box would be kept. Keep one.")
    old_levels = {stride: old_strides.index(stride) if stride in old_strides else None for stride in new_strides}

    sizes = new.head.anchors
    if sizes is None:  # an anchor-free level has one candidate in each cell
        return [
            LevelMatch(stride, level, old_anchors=[None if level is None else 0], anchor_sizes=None)
            for stride, level in old_levels.items()
        ]
    if type(yaml_anchors) is int:
        count = new.head.candidates_per_cell
        return [_match_by_count(old.head, stride, level, count) for stride, level in old_levels.items()]

    def match_all(ordered_sizes: Tensor) -> list[LevelMatch]:
        return [
            _match_by_size(old, stride, old_levels[stride], wanted)
            for stride, wanted in zip(new_strides, ordered_sizes, strict=True)
        ]

    candidates = map(match_all, _candidate_orders(sizes, new_strides))
    return min(candidates, key=lambda levels: sum(level.is_resized for level in levels))


def describe_interface(levels: list[LevelMatch], old_head: Head) -> Interface:
    """Return how the new head's anchors correspond to the old head's, for the parity check."""
    all_anchors = list(range(old_head.candidates_per_cell))
    has_same_levels = [level.old_level for level in levels] == list(range(old_head.levels))
    if has_same_levels and all(level.old_anchors == all_anchors for level in levels):
        return Interface()
    kept_levels = [level for level in levels if level.old_level is not None]
    in_old = {level.stride: list(level.kept_anchors.values()) for level in kept_levels}
    in_new = {level.stride: list(level.kept_anchors) for level in kept_levels}
    silent = {level.stride: level.added_anchors for level in levels if level.added_anchors}
    return Interface(anchors=(in_old, in_new), silent_anchors=silent)
