"""Which layer of an edited architecture is which of the original, by what they are and not by their numbers.

The two lists are aligned in order, as a diff aligns lines. A layer that was moved past others is found afterwards.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import NamedTuple

import torch

from yolosurgery.model.network import IMAGE, Network
from yolosurgery.nn.block import Block, members
from yolosurgery.nn.class_probes import known_name
from yolosurgery.nn.convs import Focus
from yolosurgery.nn.stock import kind_of
from yolosurgery.transfer.flows import Flows

_SAME_CLASS, _WEIGHTLESS, _SAME_NEIGHBOUR = 1.0, 0.5, 0.1  # beside 1 for tensors that all fit


def parts_of(layer: Block, prefix: str) -> Iterator[tuple[str, str, Block]]:
    """Its modules, each with a key that neither repeats nor a Focus's wrapping change, and with its true name."""
    names = {part: name for name, part in layer.named_modules(prefix=prefix)}
    for number, member in enumerate(members(layer)):
        block = member.conv if kind_of(member) is Focus else member
        yield from ((key, names[part], part) for key, part in block.named_modules(prefix=str(number)))


class _Outline(NamedTuple):
    name: str
    strides: tuple[int, ...] | None
    shapes: Mapping[tuple[str, str], torch.Size]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


def _outlines(network: Network, flows: Flows) -> list[_Outline]:
    outlines = []
    for index, layer in enumerate(network.layers[:-1]):
        parts = parts_of(layer, "")
        shapes = {(key, name): p.shape for key, _, part in parts for name, p in part.named_parameters(recurse=False)}
        outlines.append(_Outline(known_name(members(layer)[0]), flows.strides.get(f"model.{index}"), shapes))
    return outlines


def _likeness(old: _Outline, new: _Outline) -> float:
    """Zero if the one cannot stand for the other."""
    if not (old.shapes and new.shapes):
        return _WEIGHTLESS * (old == new)
    if old.strides != new.strides:
        return _WEIGHTLESS * (old.shapes == new.shapes)
    common = [key for key in old.shapes.keys() & new.shapes.keys() if len(old.shapes[key]) == len(new.shapes[key])]
    shared = sum(math.prod(map(min, old.shapes[key], new.shapes[key])) for key in common)
    return shared and shared / max(old.size, new.size) + _SAME_CLASS * (old.name == new.name)


def _aligned(score: Callable[[int, int], float], old_count: int, new_count: int) -> dict[int, int]:
    """The pairs in order with the highest total. Of two that are as good, the earlier wins."""
    best = [[0.0] * (new_count + 1) for _ in range(old_count + 1)]
    for old, new in product(reversed(range(old_count)), reversed(range(new_count))):
        best[old][new] = max(best[old + 1][new], best[old][new + 1], best[old + 1][new + 1] + score(old, new))
    pairs, old, new = {}, 0, 0
    while old < old_count and new < new_count:
        if score(old, new) and best[old + 1][new + 1] + score(old, new) > best[old][new] - 1e-9:
            pairs[new], old, new = old, old + 1, new + 1
        elif best[old][new + 1] >= best[old + 1][new]:
            new += 1
        else:
            old += 1
    return pairs


def _neighbours(network: Network) -> list[set[int]]:
    return [{*network.sources(index), *network.readers(index)} for index in range(len(network.layers))]


def match_layers(old: Network, new: Network, flows: tuple[Flows, Flows]) -> dict[int, int]:
    """From new layers to old ones."""
    olds, news = _outlines(old, flows[0]), _outlines(new, flows[1])
    likeness, ends = [[_likeness(a, b) for b in news] for a in olds], {IMAGE: IMAGE, len(news): len(olds)}
    first = ends | _aligned(lambda a, b: likeness[a][b], len(olds), len(news))
    around_old, around_new = _neighbours(old), [{first.get(n) for n in near} for near in _neighbours(new)]

    def with_wiring(a: int, b: int) -> float:
        return likeness[a][b] and likeness[a][b] + _SAME_NEIGHBOUR * len(around_old[a] & around_new[b])

    pairs = _aligned(with_wiring, len(olds), len(news))
    for b, a in product(range(len(news)), range(len(olds))):
        if b not in pairs and a not in pairs.values() and likeness[a][b] >= 1:
            pairs[b] = a
    return dict(sorted({**pairs, len(news): len(olds)}.items()))
