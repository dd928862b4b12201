"""Where each element of an edited model's tensors comes from.

A filter keeps its weight for every channel that is still there, wherever a concatenation has moved it, and has zero for
any other. So it gives what it gave, and its gradient for the new channels is not zero.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.block import Block, members
from yolosurgery.nn.convs import Focus
from yolosurgery.nn.heads import CACHED_GRIDS
from yolosurgery.nn.stock import as_stock
from yolosurgery.transfer.flows import Flows, Lane, is_convolution, is_depthwise
from yolosurgery.transfer.levels import Level
from yolosurgery.transfer.matching import parts_of


class Axis(NamedTuple):
    """Places along one dimension, in step."""

    new: list[int]
    old: list[int]
    gains: list[float] | None = None  # of the channels at those places

    @classmethod
    def common(cls, new: int, old: int, is_centred: bool = False) -> "Axis":
        shift = (new - old + 1) // 2 if is_centred else 0
        olds = [index for index in range(old) if 0 <= index + shift < new]
        return cls([index + shift for index in olds], olds)


def _grid(places: Sequence[list[int]], device: torch.device) -> tuple[Tensor, ...]:
    each = (torch.tensor(indices, dtype=torch.long, device=device) for indices in places)
    return tuple(indices.view(-1, *[1] * (len(places) - 1 - n)) for n, indices in enumerate(each))


@dataclass(frozen=True)
class Source:
    """Of one tensor: `scale * restacked(old) + offset`, at the places in `axes`."""

    name: str  # of the old tensor
    shapes: tuple[torch.Size, torch.Size]  # the old one's and the new one's
    axes: Sequence[Axis]
    filters: int | None = None  # the dimension along which each entry is wholly old or wholly new
    scale: Tensor | float = 1.0
    offset: float = 0.0
    restacked: Callable[[Tensor], Tensor] | None = None

    @property
    def count(self) -> int:
        return math.prod(len(axis.new) for axis in self.axes)

    @property
    def is_unchanged(self) -> bool:
        is_in_place = all(axis.new == axis.old for axis in self.axes) and self.count == math.prod(self.shapes[0])
        is_plain = isinstance(self.scale, float) and (self.scale, self.offset, self.restacked) == (1, 0, None)
        return is_in_place and is_plain and self.shapes[0] == self.shapes[1]

    def arrange(self, old: Tensor) -> Tensor:
        if self.is_unchanged:
            return old
        old, result = self.restacked(old) if self.restacked else old, old.new_zeros(self.shapes[1])
        taken = old[_grid([axis.old for axis in self.axes], old.device)]
        result[_grid([axis.new for axis in self.axes], old.device)] = taken * torch.as_tensor(self.scale).to(old)
        return result

    def rest_of(self, fresh: Tensor) -> Tensor:
        """What is added to the arranged tensor: `fresh` wherever that has nothing to say."""
        rest = fresh.detach().clone()
        if self.filters is None:
            rest[_grid([axis.new for axis in self.axes], rest.device)] = self.offset
        else:
            rest.movedim(self.filters, 0)[self.axes[self.filters].new] = 0
        return rest


class ModulePair(NamedTuple):
    """A module of the new model, and the one that it takes after."""

    new_name: str
    old_name: str
    new: Block
    old: Block
    level: Level | None = None  # if it serves one of a head's
    restacked: Callable[[Tensor], Tensor] | None = None  # between a Focus's kernel and a plain convolution's
    levels: Sequence[Level] = ()  # if it has a parameter for each


def _restacking(old: Block, new: Block) -> Callable[[Tensor], Tensor] | None:
    before, after = (as_stock(members(layer)[0]) for layer in (old, new))
    if isinstance(before, Focus) == isinstance(after, Focus):
        return None
    if isinstance(before, Focus):
        return before.order.interleaved
    assert isinstance(after, Focus)
    order = after.order
    return lambda kernel: order.stacked(functional.pad(kernel, (0, kernel.shape[3] % 2, 0, kernel.shape[2] % 2)))


def _in_heads(old: Network, new: Network, levels: Sequence[Level]) -> Iterator[ModulePair]:
    prefixes = [f"model.{len(network.layers) - 1}" for network in (new, old)]
    olds = dict(old.head.module.named_modules())
    for key, part in new.head.module.named_modules():
        first, _, rest = key.partition(".")
        number, dot, inner = rest.partition(".")
        level = levels[int(number)] if first in new.head.level_parts and rest else None
        old_key = f"{first}.{level.old}{dot}{inner}" if level else key
        if old_key in olds:
            names = (f"{prefix}.{k}".rstrip(".") for prefix, k in zip(prefixes, (key, old_key), strict=True))
            listed = levels if key in new.head.level_parts else ()
            yield ModulePair(next(names), next(names), part, olds[old_key], level, levels=listed)


def find_twins(old: Network, new: Network, layers: Mapping[int, int], levels: Sequence[Level]) -> list[ModulePair]:
    twins = []
    for index, origin in list(layers.items())[:-1]:
        olds = {key: (name, part) for key, name, part in parts_of(old.layers[origin], f"model.{origin}")}
        restacked = _restacking(old.layers[origin], new.layers[index])
        for key, name, part in parts_of(new.layers[index], f"model.{index}"):
            if key in olds:
                twins.append(ModulePair(name, olds[key][0], part, olds[key][1], restacked=restacked))
    return [*twins, *_in_heads(old, new, levels)]


def lanes_in_step(new: Sequence[Lane], old: Sequence[Lane], makers: Mapping[str | None, str | None]) -> Axis:
    """A lane follows its maker. One that now comes from elsewhere takes the place of one that is gone."""
    tests: list[Callable[[Lane, Lane], bool]] = [
        lambda a, b: makers.get(a.maker, "") == b.maker,
        lambda a, b: a.width == b.width,
        lambda a, b: True,
    ]
    pairs: dict[int, int] = {}
    for test, (n, lane), (o, former) in product(tests, enumerate(new), enumerate(old)):
        if n not in pairs and o not in pairs.values() and test(lane, former):
            pairs[n] = o
    starts = [[0, *accumulate(lane.width for lane in side)] for side in (new, old)]
    places = [(n, o, step) for n, o in sorted(pairs.items()) for step in range(min(new[n].width, old[o].width))]
    news, olds = [starts[0][n] + step for n, _, step in places], [starts[1][o] + step for _, o, step in places]
    return Axis(news, olds, [new[n].gain for n, _, _ in places])


def _tensors(module: Block) -> dict[str, Tensor]:
    own = {**module._parameters, **module._buffers}
    return {name: t for name, t in own.items() if t is not None and name not in ("anchors", *CACHED_GRIDS)}


class Sources:
    """By the name of each new tensor that has one."""

    def __init__(self, weights: Weights, twins: Sequence[ModulePair], flows: tuple[Flows, Flows]) -> None:
        self._weights, self._flows, self._twins = weights, flows, {pair.new_name: pair for pair in twins}
        self.makers: dict[str | None, str | None] = {None: None, **{pair.new_name: pair.old_name for pair in twins}}
        self.found = {name: source for pair in twins for name, source in self._of(pair)}
        for pair in twins:
            self._undo_gains(pair)

    def _channels(self, pair: ModulePair) -> Axis | None:
        old, new = self._flows[0].reads.get(pair.old_name), self._flows[1].reads.get(pair.new_name)
        return lanes_in_step(new, old, self.makers) if old and new and not pair.restacked else None

    def _of_anchors(self, level: Level, new: int, old: int) -> Axis | None:
        """For a dimension that has so many columns for each anchor."""
        columns = new // len(level.anchors)
        if (new, old) != (len(level.anchors) * columns, self._weights.trained.head.candidates_per_cell * columns):
            return None
        kept = [(n, o, column) for n, o in enumerate(level.anchors) if o is not None for column in range(columns)]
        return Axis([n * columns + c for n, _, c in kept], [o * columns + c for _, o, c in kept])

    def _source(self, pair: ModulePair, name: str, new: Tensor, old: Tensor) -> Source | None:
        module, is_kernel = pair.new, is_convolution(pair.new) and name == "weight"
        restacked = pair.restacked if is_kernel else None
        shape = restacked(old).shape if restacked else old.shape
        sides = enumerate(zip(new.shape, shape, strict=True))
        axes = [Axis.common(a, b, is_centred=is_kernel and dimension > 1) for dimension, (a, b) in sides]
        filters = (
            int(module.transposed and module.groups == 1) if is_kernel else 0 if name == "weight" and axes else None
        )
        if is_kernel and not (is_depthwise(module) and is_depthwise(pair.old)):
            is_grouped = max(module.groups, pair.old.groups) > 1
            if is_grouped and (module.groups, new.shape[:2]) != (pair.old.groups, shape[:2]):
                return None
            if not is_grouped:
                axes[1 - module.transposed] = self._channels(pair) or axes[1 - module.transposed]
        elif axes and (is_depthwise(module) or "running_mean" in module._buffers):
            axes[0] = (self._channels(pair) or axes[0])._replace(gains=None)
        if pair.level and is_convolution(module) and self._weights.trained.head.is_anchored:
            axes[0] = self._of_anchors(pair.level, len(new), len(old)) or axes[0]
        return Source(f"{pair.old_name}.{name}", (old.shape, new.shape), axes, filters, restacked=restacked)

    def _of(self, pair: ModulePair) -> Iterator[tuple[str, Source]]:
        olds = _tensors(pair.old)
        if is_convolution(pair.new) != is_convolution(pair.old):
            return
        for name, new in _tensors(pair.new).items():
            old_name = str(pair.levels[int(name)].old) if pair.levels else name
            old = olds.get(old_name)
            if old is not None and old.ndim == new.ndim and (source := self._source(pair, old_name, new, old)):
                yield f"{pair.new_name}.{name}", source

    def _undo_gains(self, pair: ModulePair) -> None:
        """A gate that starts half open halves its channels. Their readers make up for that."""
        kernel = self.found.get(f"{pair.new_name}.weight")
        scaled = [
            (n, axis.gains) for n, axis in enumerate(kernel.axes if kernel else ()) if set(axis.gains or [1]) != {1}
        ]
        for dimension, gains in scaled:
            assert kernel and gains
            if len(set(gains)) > 1 or not self._in_its_norm(pair, gains[0]):
                scale = 1 / torch.tensor(gains).view(-1, *[1] * (3 - dimension))
                self.found[f"{pair.new_name}.weight"] = replace(kernel, scale=scale)

    def _in_its_norm(self, conv: ModulePair, gain: float) -> bool:
        """If its BatchNorm's statistics can do it, no parameter has to change."""
        holder, _, key = conv.new_name.rpartition(".")
        norm = self._twins.get(f"{holder}.bn")
        if key != "conv" or not norm or conv.new.bias is not None or f"{norm.new_name}.running_var" not in self.found:
            return False
        offset = norm.old.eps * (gain**2 - 1)
        variances = (network.root.get_submodule(norm.old_name).running_var for network in self._weights)
        if any(gain**2 * float(variance.min()) + offset < 0 for variance in variances):
            return False
        mean, variance = (f"{norm.new_name}.running_{name}" for name in ("mean", "var"))
        self.found[mean] = replace(self.found[mean], scale=gain)
        self.found[variance] = replace(self.found[variance], scale=gain**2, offset=offset)
        return True
