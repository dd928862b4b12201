"""Which levels and anchors of an edited head are which of the original, and what size each anchor gets.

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

_FURTHER_ANCHORS = 1.25  # times a trained one, where the yaml gives only their number


@dataclass(frozen=True)
class Level:
    stride: float
    old: int | None
    anchors: list[int | None]  # for each, the old level's
    sizes: Tensor | None  # (anchors, 2) in pixels
    is_resized: bool = False  # a trained anchor has another size

    @property
    def new_anchors(self) -> list[int]:
        return [index for index, old in enumerate(self.anchors) if old is None]


def _written_anchors(network: Network) -> Tensor | None:
    try:
        return torch.tensor((network.yaml or {}).get("anchors"), dtype=torch.float32).view(network.head.levels, -1, 2)
    except (TypeError, ValueError, RuntimeError):
        return None


def _by_count(head: Head, stride: float, old: int | None, count: int) -> Level:
    assert head.anchors is not None
    nearest = min(range(head.levels), key=lambda n: max(head.strides[n] / stride, stride / head.strides[n]))
    trained = head.anchors[nearest].cpu() * stride / head.strides[nearest]
    sizes = [trained[n % len(trained)] * _FURTHER_ANCHORS ** (n // len(trained)) for n in range(count)]
    return Level(
        stride, old, [n if old is not None and n < len(trained) else None for n in range(count)], torch.stack(sizes)
    )


def _by_size(network: Network, stride: float, old: int | None, wanted: Tensor) -> Level:
    anchors: list[int | None] = [None] * len(wanted)
    if old is None:
        return Level(stride, old, anchors, wanted)
    assert network.head.anchors is not None
    trained, written, sizes = network.head.anchors[old].cpu(), _written_anchors(network), wanted.clone()
    for known in (trained, *([written[old]] if written is not None and written[old].shape == trained.shape else ())):
        for new, index in torch.isclose(wanted[:, None], known, rtol=2e-3).all(2).nonzero().tolist():
            if anchors[new] is None and index not in anchors:
                anchors[new], sizes[new] = index, trained[index]
    left = [index for index in range(len(trained)) if index not in anchors]
    resized = dict(zip((new for new, index in enumerate(anchors) if index is None), left, strict=False))
    return Level(stride, old, [resized.get(new, index) for new, index in enumerate(anchors)], sizes, bool(resized))


def _orders(sizes: Tensor, strides: Sequence[float]) -> list[Tensor]:
    """Stock reverses a yaml's anchors if they run against the strides. Its order is first; trained ones may differ."""
    areas = sizes.prod(2).mean(1)
    is_reversed = (areas[-1] - areas[0]) * (strides[-1] - strides[0]) < 0
    return [sizes.flip(0), sizes] if is_reversed else [sizes, sizes.flip(0)]


def match_levels(old: Network, new: Network, written: Any) -> list[Level]:
    """`written` is the new yaml's `anchors`."""
    strides, count = old.head.strides, new.head.candidates_per_cell
    if any(len(set(head.strides)) < head.levels for head in (old.head, new.head)):
        raise RequestError(
            f"{flag('--cfg')} tells a head's levels apart by their strides, and two have the same. Give each its own."
        )
    if not set(strides) & set(new.head.strides):
        raise RequestError("The yaml has no level with one of the model's strides, so no box would be kept. Keep one.")
    pairs = [(stride, strides.index(stride) if stride in strides else None) for stride in new.head.strides]
    if (sizes := new.head.anchors) is None:
        return [Level(stride, level, [None if level is None else 0], None) for stride, level in pairs]
    if type(written) is int:
        return [_by_count(old.head, stride, level, count) for stride, level in pairs]
    readings = (
        [_by_size(old, stride, level, wanted) for (stride, level), wanted in zip(pairs, order, strict=True)]
        for order in _orders(sizes, new.head.strides)
    )
    return min(readings, key=lambda levels: sum(level.is_resized for level in levels))


def interface_of(levels: list[Level], old: Head) -> Interface:
    as_it_was = [(index, list(range(old.candidates_per_cell))) for index in range(old.levels)]
    if [(level.old, level.anchors) for level in levels] == as_it_was:
        return Interface()
    kept = [level for level in levels if level.old is not None]
    olds = {level.stride: [index for index in level.anchors if index is not None] for level in kept}
    news = {level.stride: [n for n, index in enumerate(level.anchors) if index is not None] for level in kept}
    silent = {level.stride: level.new_anchors for level in levels if level.new_anchors}
    return Interface(anchors=(olds, news), silent_anchors=silent)
