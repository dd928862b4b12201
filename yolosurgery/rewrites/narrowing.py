"""Choosing what --prune keeps: widths that stock rows can spell, and within each width, the best channels.

A row sets one width for several convolutions. Each of those keeps channels of its own, but for the ones that a
shortcut sums, which keep the same. Widths fall in steps of 8, always where that costs least for the work saved.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.graph import cost
from yolosurgery.graph.channels import trace
from yolosurgery.model.network import Network
from yolosurgery.nn.block import members, round_up
from yolosurgery.nn.stock import as_stock

STEP = 8
_LEAST_SHARE = 0.25  # of any width


class Tap(NamedTuple):
    """Where some channels lie in the input of a convolution."""

    reader: str
    lanes: slice


class Ranking(NamedTuple):
    order: Tensor  # the channels, the most dispensable first
    harm: Tensor  # of dropping each, once those before it are gone


Rank = Callable[[Sequence[str], Sequence[Tap]], Ranking]  # for the channels that these convolutions make together


class Selection(NamedTuple):
    """By module name, the channels that stay. A module that loses none is left out."""

    outputs: Mapping[str, Tensor]  # of convolutions and BatchNorms
    inputs: Mapping[str, Tensor]  # of convolutions


def _joined(names: Iterable[str], links: Iterable[Sequence[str]]) -> list[tuple[str, ...]]:
    """The names, in the sets that the links connect."""
    sets: dict[str, tuple[str, ...]] = {name: (name,) for name in names}
    for link in links:
        merged = tuple(dict.fromkeys(other for name in link for other in sets[name]))
        sets.update(dict.fromkeys(merged, merged))
    return list(dict.fromkeys(sets.values()))


class PruningPlanner:
    def __init__(self, network: Network) -> None:
        self.network, self.channels = network, trace(network)
        self.total = cost.total(cost.layer_costs(network)).multiply_adds or 1

    @cached_property
    def groups(self) -> list[tuple[str, ...]]:
        """The sets of convolutions that can narrow, each set in step."""
        reads, widths, links = self.channels.reads, self.channels.widths, list(self.channels.summed)
        names = {module: name for name, module in self.network.root.named_modules()}
        free, fixed = set(), set(self.channels.fixed)
        for layer in self.network.layers:
            own = {names[part] for part in layer.modules()}
            inputs = [run.maker or "" for run in next((runs for name, runs in reads.items() if name in own), [])]
            blocks = list(filter(None, map(as_stock, members(layer))))
            fixed.update(inputs if any(block.fixes_input for block in blocks) else ())
            for in_each_repeat in zip(*(block.free_widths() for block in blocks), strict=False):
                convs = [conv for in_one in in_each_repeat for conv in in_one]
                tied = [names[conv] for conv in convs if conv is not None]
                free.update(tied)
                tied += inputs if None in convs else []
                if set(tied) <= widths.keys() and (None not in convs or len(inputs) == 1):
                    links += pairwise(tied)
                else:
                    fixed.update(tied)
        groups = (group for group in _joined(widths, links) if set(group) <= free - fixed)
        return [group for group in groups if all(widths[name] % self._full(group) == 0 for name in group)]

    def _full(self, group: Sequence[str]) -> int:
        return min(self.channels.widths[name] for name in group)

    def _steps(self, group: Sequence[str]) -> Iterator[dict[str, int]]:
        """The widths of its convolutions after each step down."""
        full = self._full(group)
        for width in range(round_up(full, STEP) - STEP, round_up(full * _LEAST_SHARE, STEP) - 1, -STEP):
            yield {name: self.channels.widths[name] // full * width for name in group}

    def _work(self, widths: Mapping[str, int], convs: Iterable[str]) -> int:
        reads, work = self.channels.reads, self.channels.work
        return sum(work[c] * widths[c] * sum(widths.get(r.maker or "", r.width) for r in reads[c]) for c in convs)

    def _share_saved(self, widths: Mapping[str, int]) -> float:
        return (self._work(self.channels.widths, widths) - self._work(widths, widths)) / self.total

    @property
    def most(self) -> float:
        """The largest share of the multiply-adds that can go."""
        narrowest = {name: n for group in self.groups for step in self._steps(group) for name, n in step.items()}
        return self._share_saved(self.channels.widths | narrowest)

    def _taps(self) -> dict[str | None, list[Tap]]:
        taps = defaultdict(list)
        for reader in self.channels.widths:
            runs = self.channels.reads[reader]
            for run, end in zip(runs, accumulate(run.width for run in runs), strict=True):
                taps[run.maker].append(Tap(reader, slice(end - run.width, end)))
        return taps

    def choose(self, share: float, rank: Rank) -> Selection:
        """`share` is no more than `most`."""
        full, taps = self.channels.widths, self._taps()
        free = {name for group in self.groups for name in group}
        bundles = [bundle for bundle in _joined(full, self.channels.summed) if bundle[0] in free]
        rankings = {bundle: rank(bundle, [tap for name in bundle for tap in taps[name]]) for bundle in bundles}
        harm = {bundle[0]: ranking.harm.tolist() for bundle, ranking in rankings.items()}
        widths = dict(full)

        def price(needed: float, step: dict[str, int]) -> float:
            touched = {*step, *(tap.reader for name in step for tap in taps[name])}
            lost = sum(sum(harm[n][full[n] - widths[n] : full[n] - step[n]]) for n in step if n in harm)
            return lost / min(self._work(widths, touched) - self._work(widths | step, touched), needed)

        ladders = [list(self._steps(group)) for group in self.groups]
        while any(ladders) and (needed := (share - self._share_saved(widths)) * self.total) > 0:
            prices = {number: price(needed, ladder[0]) for number, ladder in enumerate(ladders) if ladder}
            widths.update(ladders[min(prices, key=prices.__getitem__)].pop(0))
        outputs = {
            name: ranking.order[full[name] - widths[name] :].sort().values
            for bundle, ranking in rankings.items()
            for name in bundle
            if widths[name] < full[name]
        }
        inputs = self._inputs(outputs)
        norms = {name: inputs.pop(name) for name in list(inputs) if name not in full}
        return Selection(outputs | norms, inputs)

    def _inputs(self, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        inputs = {}
        for reader, runs in self.channels.reads.items():
            if any(run.maker in outputs for run in runs):
                starts = accumulate((run.width for run in runs), initial=0)
                kept = [outputs.get(run.maker or "", torch.arange(run.width)) for run in runs]
                inputs[reader] = torch.cat([start + lanes for start, lanes in zip(starts, kept, strict=False)])
        return inputs
