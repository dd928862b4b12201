"""The orders in which a Focus can stack its four pixel phases.

A phase is the half-resolution image of the pixels at one offset within each 2×2 block.
"""

from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor

PHASES = ((0, 0), (1, 0), (0, 1), (1, 1))  # (row, column) offsets, in stock's order


class PhaseOrder(NamedTuple):
    """The channel order of a space-to-depth with 2×2 blocks."""

    phases: tuple[tuple[int, int], ...]
    by_channel: bool  # each channel's four phases are adjacent, as pixel_unshuffle leaves them

    def space_to_depth(self, x: Tensor) -> Tensor:
        """Rearrange (N, C, H, W) into (N, 4C, H/2, W/2), as a Focus does before its Conv.

        Applied to the kernel of a stride-2 convolution, it gives the kernel of the equivalent Focus.
        """
        phases = [x[..., row::2, column::2] for row, column in self.phases]
        if self.by_channel:
            return torch.stack(phases, 2).flatten(1, 2)
        return torch.cat(phases, 1)

    def depth_to_space(self, x: Tensor) -> Tensor:
        """Rearrange (N, 4C, H, W) into (N, C, 2H, 2W), which undoes the space-to-depth."""
        phases: Sequence[Tensor] = x.unflatten(1, (-1, 4)).unbind(2) if self.by_channel else x.chunk(4, 1)
        full_size = x.new_zeros(*phases[0].shape[:2], 2 * x.shape[2], 2 * x.shape[3])
        for (row, column), phase in zip(self.phases, phases, strict=True):
            full_size[..., row::2, column::2] = phase
        return full_size

    def __str__(self) -> str:
        offsets = ", ".join(f"({row},{column})" for row, column in self.phases)
        return f"{offsets} within each channel" if self.by_channel else offsets


STOCK_ORDER = PhaseOrder(PHASES, by_channel=False)
# All 48, with stock's first.
ORDERS = [PhaseOrder(phases, by_channel) for by_channel in (False, True) for phases in permutations(PHASES)]
