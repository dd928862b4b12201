"""Get the raw maps of a fork's head, for a graph that ends before the decoding.

The fork's code returns them as (batch, anchors, height, width, columns), and NPUs do not take five dimensions. So
its torch calls are recorded as it runs, and the graph ends at the maps that it reshaped, or at the convolutions that
produced those.
"""

from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from yolosurgery.model.head import ColumnGroup, Head
from yolosurgery.nn.heads import to_raw_map

_CONV_GROUPS_POSITION = 6  # in conv2d(input, weight, bias, stride, padding, dilation, groups)


class _Call(NamedTuple):
    """A recorded call of a torch function. The values of any keyword arguments follow the positional ones."""

    function: Any
    arguments: tuple[Any, ...]

    @property
    def is_ungrouped_conv(self) -> bool:
        """Whether it is a convolution with groups=1."""
        return self.function is torch.conv2d and self.arguments[_CONV_GROUPS_POSITION:] == (1,)

    @property
    def is_channel_concat(self) -> bool:
        """Whether it is a concatenation along dimension 1."""
        return self.function is torch.cat and self.arguments[1:] == (1,)


def _consecutive_slices(channels: Sequence[int]) -> list[slice]:
    """Return one slice for each run of consecutive numbers."""
    slices: list[slice] = []
    for channel in channels:
        if slices and slices[-1].stop == channel:
            slices[-1] = slice(slices[-1].start, channel + 1)
        else:
            slices.append(slice(channel, channel + 1))
    return slices


class _OpRecorder(TorchFunctionMode):
    """Records which maps a head reshapes by anchor, and which convolution or concatenation produced each tensor."""

    def __init__(self, anchors: int, columns: int) -> None:
        super().__init__()
        self._anchors_and_columns = [anchors, columns]
        self._producers: dict[Tensor, _Call] = {}
        self.reshaped_maps: list[Tensor] = []  # as they were before the reshape

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function in (Tensor.view, Tensor.reshape, torch.reshape):
            is_by_anchor = result.ndim == 5 and list(map(int, result.shape[1:3])) == self._anchors_and_columns
            if is_by_anchor and args[0].ndim == 4:
                self.reshaped_maps.append(args[0])
        elif function in (torch.conv2d, torch.cat):
            self._producers[result] = _Call(function, (*args, *kwargs.values()))
        elif isinstance(result, Tensor):
            self._producers.pop(result, None)  # a recorded tensor that is returned again was changed in place
        return result

    def select_channels(self, source: Tensor, channels: Sequence[int]) -> Tensor:
        """Return `source[:, channels]`.

        Where possible they are computed by a convolution of their own, so that a quantiser gives them their own scale.
        """
        producer = self._producers.get(source)
        if producer and producer.is_ungrouped_conv:
            x, weight, bias, *settings = producer.arguments
            return torch.conv2d(x, weight[channels], None if bias is None else bias[channels], *settings)
        if producer and producer.is_channel_concat:
            pieces = self._select_from_concat(producer.arguments[0], channels)
        else:
            pieces = [source[:, run] for run in _consecutive_slices(channels)]
        return torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]

    def _select_from_concat(self, inputs: Sequence[Tensor], channels: Sequence[int]) -> list[Tensor]:
        """Return these channels of a concatenation in pieces, each selected from the input that holds it."""
        starts = [0, *accumulate(int(tensor.shape[1]) for tensor in inputs)]
        pieces = []
        for index, run in groupby(channels, lambda channel: bisect(starts, channel) - 1):
            local_channels = [channel - starts[index] for channel in run]
            pieces.append(self.select_channels(inputs[index], local_channels))
        return pieces


def compute_raw_maps(head: Head, groups: Sequence[Sequence[ColumnGroup]], features: Sequence[Tensor]) -> list[Tensor]:
    """Run a fork's head, and return a map for each level and group of parts, followed by any mask prototypes.

    A single group keeps the fork's order of columns.
    """
    with _OpRecorder(head.candidates_per_cell, sum(head.columns.values())) as recorder:
        outputs = head.run_as_in_training(features)
    if len(recorder.reshaped_maps) >= head.levels:
        maps = recorder.reshaped_maps[: head.levels]
    else:
        maps = [to_raw_map(output) for output in outputs[: head.levels]]
    if len(groups) > 1:
        maps = [recorder.select_channels(level, head.channels_of(group)) for level in maps for group in groups]
    prototypes = outputs[-1:] if head.masks else []
    return [*maps, *prototypes]
