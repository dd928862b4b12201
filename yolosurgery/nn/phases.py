"""The orders in which a Focus can stack the four phases of its pixels."""

from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor

PHASES = ((0, 0), (1, 0), (0, 1), (1, 1))  # (row, column) offsets, in stock's order


class Order(NamedTuple):
    phases: tuple[tuple[int, int], ...]
    by_channel: bool  # each channel's four phases are adjacent, as pixel_unshuffle leaves them

    def stacked(self, x: Tensor) -> Tensor:
        """What a Focus hands to its Conv. Of a kernel for the whole pixels, it gives that Conv's kernel."""
        parts = [x[..., row::2, column::2] for row, column in self.phases]
        return torch.stack(parts, 2).flatten(1, 2) if self.by_channel else torch.cat(parts, 1)

    def interleaved(self, x: Tensor) -> Tensor:
        """The inverse of `stacked`."""
        groups: Sequence[Tensor] = x.unflatten(1, (-1, 4)).unbind(2) if self.by_channel else x.chunk(4, 1)
        whole = x.new_zeros(*groups[0].shape[:2], 2 * x.shape[2], 2 * x.shape[3])
        for (row, column), group in zip(self.phases, groups, strict=True):
            whole[..., row::2, column::2] = group
        return whole

    def __str__(self) -> str:
        offsets = ", ".join(f"({row},{column})" for row, column in self.phases)
        return f"{offsets} within each channel" if self.by_channel else offsets


STOCK_ORDER = Order(PHASES, False)
ORDERS = [Order(phases, by_channel) for by_channel in (False, True) for phases in permutations(PHASES)]  # stock's first
