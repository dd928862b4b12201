"""Choosing what --prune keeps: widths that stock yaml rows can express, and within each width, the best channels.

A row sets one width for several convolutions. Each of those keeps its own choice of channels, but for the ones that a
shortcut sums, which keep the same. Widths fall in steps of 8, always where that loses the least importance per MAC.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.graph.channels import trace_stock_model
from yolosurgery.model.network import Network
from yolosurgery.nn.block import Block, layer_blocks, round_up
from yolosurgery.nn.stock import Stock, as_stock

_WIDTH_STEP = 8
_LEAST_FRACTION_KEPT = 0.25  # of any width

Widths = Mapping[str, int]  # output channels, by the name of the convolution
ConvGroup = tuple[str, ...]  # the names of convolutions that are pruned together


class Consumer(NamedTuple):
    """Where a producer's channels lie in the input of one convolution that consumes them."""

    name: str  # the consumer's name
    channels: slice  # of its input channels


class Ranking(NamedTuple):
    """The order in which to prune a producer's channels."""

    order: Tensor  # the channels, the least important first
    importance: Tensor  # of each in that order: the cost of dropping it once those before it are gone


# Ranks the channels that these producers sum into, given all their consumers.
ChannelRanker = Callable[[Sequence[str], Sequence[Consumer]], Ranking]


class Selection(NamedTuple):
    """The indices of the channels that stay, by module name. A module that loses none is left out."""

    outputs: Mapping[str, Tensor]  # of convolutions and BatchNorms
    inputs: Mapping[str, Tensor]  # of convolutions


def _connected_components(names: Iterable[str], links: Iterable[Sequence[str]]) -> list[ConvGroup]:
    """Partition the names into the groups that the links connect."""
    group_of: dict[str, ConvGroup] = {name: (name,) for name in names}
    for link in links:
        merged = tuple(dict.fromkeys(member for name in link for member in group_of[name]))
        group_of.update(dict.fromkeys(merged, merged))
    return list(dict.fromkeys(group_of.values()))


class PruningPlanner:
    """Finds how far a stock model can be pruned, and which channels to keep for a given saving in MACs."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._trace, total_macs = trace_stock_model(network)
        self._total_macs = total_macs or 1
        self._full_widths = self._trace.widths

    @cached_property
    def width_groups(self) -> list[ConvGroup]:
        """The groups of convolutions that can be narrowed. Within a group, the widths must keep their proportions."""
        names = {module: name for name, module in self._network.root.named_modules()}
        links = list(self._trace.summed_producers)
        fixed = set(self._trace.fixed_producers)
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
                can_be_tied = set(tied) <= self._full_widths.keys() and (not follows_input or len(producers) == 1)
                if can_be_tied:
                    links += pairwise(tied)
                else:
                    fixed.update(tied)
        free = set_by_rows - fixed
        groups = _connected_components(self._full_widths, links)
        return [group for group in groups if set(group) <= free and self._are_whole_multiples(group)]

    def _find_input_producers(self, layer_modules: set[str]) -> list[str]:
        """Return the producers of a layer's input, as the first consumer among its modules sees them."""
        for name, segments in self._trace.consumers.items():
            if name in layer_modules:
                return [segment.producer for segment in segments]
        return []

    def _base_width(self, group: ConvGroup) -> int:
        return min(self._full_widths[name] for name in group)

    def _are_whole_multiples(self, group: ConvGroup) -> bool:
        return all(self._full_widths[name] % self._base_width(group) == 0 for name in group)

    def _narrowing_steps(self, group: ConvGroup) -> list[dict[str, int]]:
        """Return the widths of a group's convolutions after each step down."""
        base = self._base_width(group)
        widest = round_up(base, _WIDTH_STEP) - _WIDTH_STEP
        narrowest = round_up(base * _LEAST_FRACTION_KEPT, _WIDTH_STEP)
        return [
            {name: self._full_widths[name] // base * width for name in group}
            for width in range(widest, narrowest - 1, -_WIDTH_STEP)
        ]

    def _count_macs(self, widths: Widths, convs: Iterable[str]) -> int:
        """Count the MACs of some convolutions if the model had these widths."""
        macs = 0
        for name in convs:
            in_channels = sum(widths.get(segment.producer, segment.width) for segment in self._trace.consumers[name])
            macs += self._trace.macs_per_channel_pair[name] * widths[name] * in_channels
        return macs

    def _fraction_saved(self, widths: Widths) -> float:
        convs = widths.keys()
        return (self._count_macs(self._full_widths, convs) - self._count_macs(widths, convs)) / self._total_macs

    @property
    def max_fraction(self) -> float:
        """The largest fraction of the model's MACs that pruning can remove."""
        widths = dict(self._full_widths)
        for group in self.width_groups:
            if steps := self._narrowing_steps(group):
                widths.update(steps[-1])
        return self._fraction_saved(widths)

    @cached_property
    def _consumers_of(self) -> dict[str, list[Consumer]]:
        """The convolutions that consume each producer's channels."""
        consumers = defaultdict(list)
        for name in self._full_widths:
            start = 0
            for segment in self._trace.consumers[name]:
                consumers[segment.producer].append(Consumer(name, slice(start, start + segment.width)))
                start += segment.width
        return consumers

    def select_channels(self, fraction: float, rank: ChannelRanker) -> Selection:
        """Choose the channels to keep so that `fraction` of the MACs goes, which is at most `max_fraction`."""
        rankings = self._rank_channels(rank)
        widths = self._choose_widths(fraction, rankings)
        outputs = {}
        for summed, ranking in rankings.items():
            for name in summed:
                if dropped := self._full_widths[name] - widths[name]:
                    outputs[name] = ranking.order[dropped:].sort().values
        conv_inputs = {}
        norm_channels = {}
        for name, kept in self._find_kept_inputs(outputs):
            if name in self._full_widths:
                conv_inputs[name] = kept
            else:  # a BatchNorm, whose outputs are its inputs
                norm_channels[name] = kept
        return Selection(outputs | norm_channels, conv_inputs)

    def _rank_channels(self, rank: ChannelRanker) -> dict[ConvGroup, Ranking]:
        """Rank the channels of each prunable convolution, together with any that it is summed with."""
        prunable = {name for group in self.width_groups for name in group}
        rankings = {}
        for summed in _connected_components(self._full_widths, self._trace.summed_producers):
            if summed[0] in prunable:
                consumers = [consumer for name in summed for consumer in self._consumers_of[name]]
                rankings[summed] = rank(summed, consumers)
        return rankings

    def _choose_widths(self, fraction: float, rankings: Mapping[ConvGroup, Ranking]) -> Widths:
        """Greedily take the step that loses the least importance per MAC, until `fraction` of the MACs is saved."""
        # Summed convolutions lose the same channels, which are counted once, for the first of them.
        importances = {summed[0]: ranking.importance.tolist() for summed, ranking in rankings.items()}
        widths = dict(self._full_widths)

        def loss_per_mac(step: dict[str, int], macs_needed: float) -> float:
            loss = sum(
                sum(importances[name][self._full_widths[name] - widths[name] : self._full_widths[name] - step[name]])
                for name in step
                if name in importances
            )
            affected = {*step, *(consumer.name for name in step for consumer in self._consumers_of[name])}
            macs_saved = self._count_macs(widths, affected) - self._count_macs(widths | step, affected)
            return loss / min(macs_saved, macs_needed)  # saving more than is needed counts for nothing

        steps_left = [self._narrowing_steps(group) for group in self.width_groups]
        while any(steps_left):
            macs_needed = (fraction - self._fraction_saved(widths)) * self._total_macs
            if macs_needed <= 0:
                break
            losses = {index: loss_per_mac(steps[0], macs_needed) for index, steps in enumerate(steps_left) if steps}
            cheapest = min(losses, key=losses.__getitem__)
            widths.update(steps_left[cheapest].pop(0))
        return widths

    def _find_kept_inputs(self, kept_outputs: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yield each consumer of a pruned producer, with the indices of the input channels that it keeps."""
        for name, segments in self._trace.consumers.items():
            if not any(segment.producer in kept_outputs for segment in segments):
                continue
            kept = []
            start = 0
            for segment in segments:
                kept.append(start + kept_outputs.get(segment.producer, torch.arange(segment.width)))
                start += segment.width
            yield name, torch.cat(kept)


def _convs_by_row_width(repeats: Sequence[Stock]) -> Iterator[list[Block | None]]:
    """Yield, for each width that a layer's row sets, the convolutions that follow it in all the layer's repeats.

    None among them stands for the layer's input.
    """
    for in_each_repeat in zip(*(block.free_widths() for block in repeats), strict=False):
        yield [conv for convs in in_each_repeat for conv in convs]
