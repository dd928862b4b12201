"""The architectures that --prune can reach with stock yaml rows, and what each of them costs.

A row sets one width for several convolutions, and one count of bottlenecks for its block.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from yolosurgery.graph.channels import trace_stock_model
from yolosurgery.model.network import Network
from yolosurgery.nn.block import Block, layer_blocks, round_up
from yolosurgery.nn.stock import Stock, as_stock
from yolosurgery.options import ChannelPrices, PrunedParts

_WIDTH_STEP = 8
_LEAST_FRACTION_KEPT = 0.25  # of any width
MIN_BOTTLENECKS = 1  # in a block. YOLOv5's TensorFlow export cannot build one with none

ConvGroup = tuple[str, ...]  # the names of convolutions that are pruned together


class Consumer(NamedTuple):
    """Where a producer's channels lie in the input of one convolution that consumes them."""

    name: str  # the consumer's name
    channels: slice  # of its input channels


@dataclass(frozen=True)
class Architecture:
    """The widths and the depths of a pruned model."""

    widths: Mapping[str, int]  # output channels, by the name of the convolution
    depths: Mapping[str, int]  # by the name of a Sequential of bottlenecks, how many of its first ones stay

    def with_widths(self, widths: Mapping[str, int]) -> "Architecture":
        """Return a copy in which these convolutions have other widths."""
        return replace(self, widths={**self.widths, **widths})

    def with_depth(self, stack: str, depth: int) -> "Architecture":
        """Return a copy in which one block has another number of bottlenecks."""
        return replace(self, depths={**self.depths, stack: depth})


class Workload(NamedTuple):
    """What the convolutions of an architecture compute for one image."""

    macs: int
    output_values: int

    def price(self, prices: ChannelPrices) -> float:
        """Return the predicted latency, in units of the time of one MAC."""
        return self.macs + prices.activation_cost * self.output_values


def _connected_components(names: Iterable[str], links: Iterable[Sequence[str]]) -> list[ConvGroup]:
    """Partition the names into the groups that the links connect."""
    group_of: dict[str, ConvGroup] = {name: (name,) for name in names}
    for link in links:
        merged = tuple(dict.fromkeys(member for name in link for member in group_of[name]))
        group_of.update(dict.fromkeys(merged, merged))
    return list(dict.fromkeys(group_of.values()))


def _convs_by_row_width(repeats: Sequence[Stock]) -> Iterator[list[Block | None]]:
    """Yield, for each width that a layer's row sets, the convolutions that follow it in all the layer's repeats.

    None among them stands for the layer's input.
    """
    for in_each_repeat in zip(*(block.free_widths() for block in repeats), strict=False):
        yield [conv for convs in in_each_repeat for conv in convs]


def find_bottleneck_stacks(network: Network) -> dict[str, nn.Sequential]:
    """Return, by name, each Sequential of bottlenecks whose last ones can be dropped."""
    stacks = {}
    for index, layer in enumerate(network.layers):
        block = as_stock(layer)
        stack = block.bottlenecks() if block else None
        if stack is not None and len(stack) > MIN_BOTTLENECKS:
            stacks[f"model.{index}.m"] = stack
    return stacks


class PruningSpace:
    """Finds which widths and depths of a stock model can fall. `only` limits that to one of the two."""

    def __init__(self, network: Network, only: PrunedParts | None = None) -> None:
        self._network = network
        self._only = only
        self.trace, total_macs = trace_stock_model(network)
        self.total_macs = total_macs or 1
        stacks = {} if only == "channels" else find_bottleneck_stacks(network)
        self.full = Architecture(self.trace.widths, {name: len(stack) for name, stack in stacks.items()})
        self._full_macs = self.workload(self.full).macs

    @cached_property
    def width_groups(self) -> list[ConvGroup]:
        """The groups of convolutions that can be narrowed. Within a group, the widths must keep their proportions."""
        if self._only == "bottlenecks":
            return []
        names = {module: name for name, module in self._network.root.named_modules()}
        links = list(self.trace.summed_producers)
        fixed = set(self.trace.fixed_producers)
        set_by_rows = set()
        for layer in self._network.layers:
            producers = self._find_input_producers({names[module] for module in layer.modules()})
            blocks = [block for block in map(as_stock, layer_blocks(layer)) if block]
            if any(block.fixes_input for block in blocks):
                fixed.update(producers)
            for convs in _convs_by_row_width(blocks):
                tied = [names[conv] for conv in convs if conv is not None]
                set_by_rows.update(tied)
                follows_input = None in convs
                if follows_input:
                    tied += producers
                can_be_tied = set(tied) <= self.full.widths.keys() and (not follows_input or len(producers) == 1)
                if can_be_tied:
                    links += pairwise(tied)
                else:
                    fixed.update(tied)
        free = set_by_rows - fixed
        groups = _connected_components(self.full.widths, links)
        return [group for group in groups if set(group) <= free and self._are_whole_multiples(group)]

    @cached_property
    def summed_groups(self) -> list[ConvGroup]:
        """The convolutions that can be narrowed, each with any that a shortcut adds it to."""
        prunable = {name for group in self.width_groups for name in group}
        groups = _connected_components(self.full.widths, self.trace.summed_producers)
        return [summed for summed in groups if summed[0] in prunable]

    @cached_property
    def consumers_of(self) -> dict[str, list[Consumer]]:
        """The convolutions that consume each producer's channels."""
        consumers = defaultdict(list)
        for name in self.full.widths:
            start = 0
            for segment in self.trace.consumers[name]:
                consumers[segment.producer].append(Consumer(name, slice(start, start + segment.width)))
                start += segment.width
        return consumers

    def _find_input_producers(self, layer_modules: set[str]) -> list[str]:
        """Return the producers of a layer's input, as the first consumer among its modules sees them."""
        for name, segments in self.trace.consumers.items():
            if name in layer_modules:
                return [segment.producer for segment in segments]
        return []

    def _are_whole_multiples(self, group: ConvGroup) -> bool:
        base = min(self.full.widths[name] for name in group)
        return all(self.full.widths[name] % base == 0 for name in group)

    def narrowing_steps(self, group: ConvGroup, current: Architecture) -> list[dict[str, int]]:
        """Return the widths of a group's convolutions after each step down from `current`."""
        base = min(self.full.widths[name] for name in group)
        widest = round_up(min(current.widths[name] for name in group), _WIDTH_STEP) - _WIDTH_STEP
        narrowest = round_up(base * _LEAST_FRACTION_KEPT, _WIDTH_STEP)
        return [
            {name: self.full.widths[name] // base * width for name in group}
            for width in range(widest, narrowest - 1, -_WIDTH_STEP)
        ]

    def dropped_prefixes(self, architecture: Architecture) -> tuple[str, ...]:
        """Return how the names of the modules in the dropped bottlenecks start."""
        return tuple(
            f"{stack}.{index}."
            for stack, depth in architecture.depths.items()
            for index in range(depth, self.full.depths[stack])
        )

    @cached_property
    def _output_positions(self) -> dict[str, int]:
        """The height times the width of each convolution's output."""
        return {
            name: macs // math.prod(self._network.root.get_submodule(name).weight.shape[2:])
            for name, macs in self.trace.macs_per_channel_pair.items()
        }

    def workload(self, architecture: Architecture, multiple: int = 1) -> Workload:
        """Count the work of the ungrouped convolutions, with each width padded to a multiple."""
        dropped = self.dropped_prefixes(architecture)
        padded = {name: round_up(width, multiple) for name, width in architecture.widths.items()}
        macs = 0
        output_values = 0
        for name, width in padded.items():
            if not name.startswith(dropped):
                in_channels = sum(padded.get(segment.producer, segment.width) for segment in self.trace.consumers[name])
                macs += self.trace.macs_per_channel_pair[name] * width * in_channels
                output_values += self._output_positions[name] * width
        return Workload(macs, output_values)

    def fraction_saved(self, architecture: Architecture) -> float:
        """Return the fraction of the whole model's MACs that an architecture does without."""
        return (self._full_macs - self.workload(architecture).macs) / self.total_macs

    @property
    def smallest(self) -> Architecture:
        """The architecture that is pruned as far as it can be."""
        architecture = replace(self.full, depths=dict.fromkeys(self.full.depths, MIN_BOTTLENECKS))
        for group in self.width_groups:
            if steps := self.narrowing_steps(group, self.full):
                architecture = architecture.with_widths(steps[-1])
        return architecture

    @property
    def max_fraction(self) -> float:
        """The largest fraction of the model's MACs that pruning can remove."""
        return self.fraction_saved(self.smallest)
