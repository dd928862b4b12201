"""The raw maps of a fork's own head, for a graph that ends before the decoding.

Its code hands them over by anchor, in five dimensions, which NPUs do not take. So it is watched as it runs, and the
graph ends at the maps that it reshaped, or at the convolutions that made those.
"""

from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from yolosurgery.model.head import Head, Part
from yolosurgery.nn.heads import as_map


class _OpRecorder(TorchFunctionMode):
    def __init__(self, anchors: int, columns: int) -> None:
        super().__init__()
        self._by_anchor = [anchors, columns]
        self._calls: dict[Tensor, tuple[Any, tuple[Any, ...]]] = {}
        self.reshaped: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **(options or {}))
        if function in (Tensor.view, Tensor.reshape, torch.reshape):
            is_by_anchor = result.ndim == 5 and list(map(int, result.shape[1:3])) == self._by_anchor
            self.reshaped += [arguments[0]] if is_by_anchor and arguments[0].ndim == 4 else []
        elif function in (torch.conv2d, torch.cat):
            self._calls[result] = function, (*arguments, *(options or {}).values())
        elif isinstance(result, Tensor):
            self._calls.pop(result, None)  # it was changed in place
        return result

    def channels(self, whole: Tensor, wanted: Sequence[int]) -> Tensor:
        """From a convolution of their own, where that can be had: a quantiser then gives them their own scale."""
        function, arguments = self._calls.get(whole, (None, ()))
        if function is torch.conv2d and arguments[6:] == (1,):
            x, weight, bias, *geometry = arguments
            return torch.conv2d(x, weight[wanted], None if bias is None else bias[wanted], *geometry)
        if function is torch.cat and arguments[1:] == (1,):
            starts = [0, *accumulate(int(part.shape[1]) for part in arguments[0])]
            by_part = groupby(wanted, lambda channel: bisect(starts, channel) - 1)
            parts = [self.channels(arguments[0][n], [channel - starts[n] for channel in run]) for n, run in by_part]
        else:
            runs = [[n for _, n in run] for _, run in groupby(enumerate(wanted), lambda item: item[1] - item[0])]
            parts = [whole[:, run[0] : run[-1] + 1] for run in runs]
        return torch.cat(parts, 1) if parts[1:] else parts[0]


def own_maps(head: Head, groups: Sequence[Sequence[Part]], features: Sequence[Tensor]) -> list[Tensor]:
    """For each level a map for each group, then any prototypes. One group keeps the fork's order of columns."""
    with _OpRecorder(head.candidates_per_cell, sum(head.columns.values())) as trail:
        outputs = head.training_outputs(features)
    maps = (
        trail.reshaped[: head.levels]
        if len(trail.reshaped) >= head.levels
        else list(map(as_map, outputs[: head.levels]))
    )
    if groups[1:]:
        maps = [trail.channels(level, head.channels_of(group)) for level in maps for group in groups]
    return [*maps, *outputs[-1:] * bool(head.masks)]
