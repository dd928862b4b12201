"""Choosing what --prune keeps: the widths and depths, and within each width, the best channels.

The planner always takes the step that loses the least importance for the time that it saves. A step narrows the
convolutions of one row's width, or drops a block's last bottleneck. Each convolution keeps its own choice of channels,
but for the ones that a shortcut sums, which keep the same.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from yolosurgery.options import ChannelPrices
from yolosurgery.rewrites.pruning_space import MIN_BOTTLENECKS, Architecture, Consumer, ConvGroup, PruningSpace

# The part of a price that ignores the padding to a multiple. Without it, some steps would save nothing at all.
_UNPADDED_WEIGHT = 0.02


class Ranking(NamedTuple):
    """The order in which to prune a producer's channels."""

    order: Tensor  # the channels, the least important first
    importance: Tensor  # of each in that order: the cost of dropping it once those before it are gone


class Importance(Protocol):
    """Estimates how much the loss grows if parts of a model are removed. Both methods use the same unit."""

    knows_bottlenecks: bool  # if not, they go only when no channel can

    def rank_channels(self, producers: Sequence[str], consumers: Sequence[Consumer]) -> Ranking:
        """Rank the channels that these producers sum into, given all their consumers."""

    def cost_of_depth(self, stack: str, depth: int) -> float:
        """Return the cost of keeping only the first `depth` bottlenecks of a Sequential."""


class Selection(NamedTuple):
    """The indices of the channels that stay, by module name. A module that loses none is left out."""

    outputs: Mapping[str, Tensor]  # of convolutions and BatchNorms
    inputs: Mapping[str, Tensor]  # of convolutions
    depths: Mapping[str, int]  # for each Sequential that loses bottlenecks, how many of its first ones stay


class PruningPlanner:
    """Chooses an architecture and its channels, for a given saving in MACs."""

    def __init__(self, space: PruningSpace, importance: Importance, prices: ChannelPrices) -> None:
        self._space = space
        self._importance = importance
        self._prices = prices
        self._rankings: dict[ConvGroup, Ranking] = {}
        for summed in space.summed_groups:
            consumers = [consumer for name in summed for consumer in space.consumers_of[name]]
            self._rankings[summed] = importance.rank_channels(summed, consumers)
        # Summed convolutions lose the same channels, which are counted once, for the first of them.
        self._cost_of_dropping = {
            summed[0]: [0, *ranking.importance.cumsum(0).tolist()] for summed, ranking in self._rankings.items()
        }

    def choose_architecture(self, fraction: float) -> Architecture:
        """Step down until `fraction` of the MACs is saved, which is at most the space's `max_fraction`."""
        current = self._space.full
        while self._space.fraction_saved(current) < fraction:
            current = self._take_best_step(current, fraction)
        return current

    def _take_best_step(self, current: Architecture, fraction: float) -> Architecture:
        saved_so_far = self._space.fraction_saved(current)
        price = self._price(current)

        def loss_per_saving(step: Architecture) -> float:
            # Saving more MACs than are needed counts for nothing.
            useful_part = min((fraction - saved_so_far) / (self._space.fraction_saved(step) - saved_so_far), 1)
            return self._added_loss(current, step) / ((price - self._price(step)) * useful_part)

        # A width between two multiples saves hardly any time. So it is only for the last step, or if no other is left.
        steps = list(self._steps_from(current, self._prices.multiple))
        finer_steps = list(self._steps_from(current, multiple=1))
        steps += [step for step in finer_steps if self._space.fraction_saved(step) >= fraction]
        return min(steps or finer_steps, key=loss_per_saving)

    def _steps_from(self, current: Architecture, multiple: int) -> Iterator[Architecture]:
        """Yield each group's next width that is a multiple of this, and each block's next lower depth."""
        for group in self._space.width_groups:
            for widths in self._space.narrowing_steps(group, current):
                if all(width % multiple == 0 for width in widths.values()):
                    yield current.with_widths(widths)
                    break
        for stack, depth in current.depths.items():
            if depth > MIN_BOTTLENECKS and (multiple == 1 or self._importance.knows_bottlenecks):
                yield current.with_depth(stack, depth - 1)

    def _price(self, architecture: Architecture) -> float:
        padded = self._space.workload(architecture, self._prices.multiple).price(self._prices)
        return padded + _UNPADDED_WEIGHT * self._space.workload(architecture).price(self._prices)

    def _added_loss(self, current: Architecture, step: Architecture) -> float:
        """Return the importance that one step loses."""
        full = self._space.full
        gone = self._space.dropped_prefixes(current)
        loss = 0.0
        for name, costs in self._cost_of_dropping.items():
            if not name.startswith(gone):
                loss += costs[full.widths[name] - step.widths[name]] - costs[full.widths[name] - current.widths[name]]
        for stack, depth in step.depths.items():
            if depth < current.depths[stack]:
                cost = self._importance.cost_of_depth(stack, depth) - self._importance.cost_of_depth(stack, depth + 1)
                loss += max(cost, 0)
        return loss

    def select(self, architecture: Architecture) -> Selection:
        """Return the channels and the bottlenecks that an architecture keeps."""
        full = self._space.full
        outputs = {}
        for summed, ranking in self._rankings.items():
            for name in summed:
                if dropped := full.widths[name] - architecture.widths[name]:
                    outputs[name] = ranking.order[dropped:].sort().values
        conv_inputs = {}
        norm_channels = {}
        for name, kept in self._find_kept_inputs(outputs):
            if name in full.widths:
                conv_inputs[name] = kept
            else:  # a BatchNorm, whose outputs are its inputs
                norm_channels[name] = kept
        depths = {stack: depth for stack, depth in architecture.depths.items() if depth < full.depths[stack]}
        return Selection(outputs | norm_channels, conv_inputs, depths)

    def _find_kept_inputs(self, kept_outputs: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yield each consumer of a pruned producer, with the indices of the input channels that it keeps."""
        for name, segments in self._space.trace.consumers.items():
            if not any(segment.producer in kept_outputs for segment in segments):
                continue
            kept = []
            start = 0
            for segment in segments:
                kept.append(start + kept_outputs.get(segment.producer, torch.arange(segment.width)))
                start += segment.width
            yield name, torch.cat(kept)
