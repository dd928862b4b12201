"""Matching the layers of an edited architecture to the original's, by what they are and not by their numbers.

The two lists are aligned in order, as a diff aligns lines. A layer that was moved past others is found afterwards.
"""

import math
from collections.abc import Callable, Mapping
from itertools import product
from typing import NamedTuple

import torch

from yolosurgery.graph.channels import ChannelTrace
from yolosurgery.model.network import IMAGE, Network
from yolosurgery.nn.block import Block, layer_blocks
from yolosurgery.nn.class_probes import stock_class_name
from yolosurgery.nn.convs import Focus
from yolosurgery.nn.stock import kind_of

# The terms of a pair's score, beside the fraction of their parameters that overlap, which is at most 1.
_SAME_CLASS_BONUS = 1.0
_SAME_NEIGHBOUR_BONUS = 0.1
_WEAK_MATCH = 0.5  # the whole score of equal layers with no parameters, or of equal shapes at other strides
_LEAST_SCORE_IF_MOVED = 1
_TIE_TOLERANCE = 1e-9


class NamedModule(NamedTuple):
    """A module, with its name in the model."""

    name: str
    module: Block


def key_modules(layer: Block, prefix: str) -> dict[str, NamedModule]:
    """Return a layer's modules, by keys that stay the same when it is repeated or is wrapped in a Focus.

    Their names start with `prefix`.
    """
    names = {module: name for name, module in layer.named_modules(prefix=prefix)}
    by_key = {}
    for repeat, member in enumerate(layer_blocks(layer)):
        block = member.conv if kind_of(member) is Focus else member
        for key, module in block.named_modules(prefix=str(repeat)):
            by_key[key] = NamedModule(names[module], module)
    return by_key


class _LayerSignature(NamedTuple):
    """What a layer is matched by."""

    class_name: str
    strides: tuple[int | None, int | None]  # of its input and its output
    shapes: Mapping[tuple[str, str], torch.Size]  # of its parameters, by their module's key and their name

    @property
    def parameter_count(self) -> int:
        """The number of elements in its parameters."""
        return sum(map(math.prod, self.shapes.values()))


def _list_signatures(network: Network, trace: ChannelTrace) -> list[_LayerSignature]:
    """Return the signature of each layer but the head."""
    signatures = []
    for index, layer in enumerate(network.layers[:-1]):
        shapes = {
            (key, name): parameter.shape
            for key, (_, module) in key_modules(layer, "").items()
            for name, parameter in module.named_parameters(recurse=False)
        }
        strides = (trace.input_strides.get(f"model.{index}"), trace.output_strides.get(f"model.{index}"))
        signatures.append(_LayerSignature(stock_class_name(layer_blocks(layer)[0]), strides, shapes))
    return signatures


def _score_similarity(old: _LayerSignature, new: _LayerSignature) -> float:
    """Return how alike two layers are, or zero if the one cannot stand for the other."""
    if not (old.shapes and new.shapes):
        return _WEAK_MATCH if old == new else 0.0
    if old.strides != new.strides:
        return _WEAK_MATCH if old.shapes == new.shapes else 0.0
    overlap = 0
    for key in old.shapes.keys() & new.shapes.keys():
        if len(old.shapes[key]) == len(new.shapes[key]):
            overlap += math.prod(map(min, old.shapes[key], new.shapes[key]))
    if not overlap:
        return 0.0
    score = overlap / max(old.parameter_count, new.parameter_count)
    return score + _SAME_CLASS_BONUS if old.class_name == new.class_name else score


def _align(score: Callable[[int, int], float], old_count: int, new_count: int) -> dict[int, int]:
    """Return the order-preserving pairs with the highest total score, as old indices by new ones.

    Of two pairs that are as good, the earlier wins.
    """
    # best[old][new] is the highest total for the layers from those two on.
    best = [[0.0] * (new_count + 1) for _ in range(old_count + 1)]
    for old, new in product(reversed(range(old_count)), reversed(range(new_count))):
        best[old][new] = max(best[old + 1][new], best[old][new + 1], best[old + 1][new + 1] + score(old, new))
    pairs = {}
    old = new = 0
    while old < old_count and new < new_count:
        pair_score = score(old, new)
        if pair_score and best[old + 1][new + 1] + pair_score > best[old][new] - _TIE_TOLERANCE:
            pairs[new] = old
            old += 1
            new += 1
        elif best[old][new + 1] >= best[old + 1][new]:
            new += 1
        else:
            old += 1
    return pairs


def _list_neighbours(network: Network) -> list[set[int]]:
    """Return, for each layer, those that it reads and those that read it."""
    return [{*network.sources(index), *network.consumers(index)} for index in range(len(network.layers))]


def match_layers(old: Network, new: Network, old_trace: ChannelTrace, new_trace: ChannelTrace) -> dict[int, int]:
    """Return the old index of each new layer that has one, in order. The two heads always match."""
    old_signatures = _list_signatures(old, old_trace)
    new_signatures = _list_signatures(new, new_trace)
    old_count = len(old_signatures)  # which is also the head's index
    new_count = len(new_signatures)
    similarity = [[_score_similarity(a, b) for b in new_signatures] for a in old_signatures]

    # A first alignment tells which neighbours two layers have in common, which decides between equal layers.
    first_pairs = _align(lambda old_index, new_index: similarity[old_index][new_index], old_count, new_count)
    first_pairs |= {IMAGE: IMAGE, new_count: old_count}
    old_neighbours = _list_neighbours(old)
    new_neighbours = [{first_pairs.get(index) for index in neighbours} for neighbours in _list_neighbours(new)]

    def score_with_wiring(old_index: int, new_index: int) -> float:
        score = similarity[old_index][new_index]
        if not score:
            return 0.0
        return score + _SAME_NEIGHBOUR_BONUS * len(old_neighbours[old_index] & new_neighbours[new_index])

    pairs = _align(score_with_wiring, old_count, new_count)
    for new_index, old_index in product(range(new_count), range(old_count)):
        are_unmatched = new_index not in pairs and old_index not in pairs.values()
        if are_unmatched and similarity[old_index][new_index] >= _LEAST_SCORE_IF_MOVED:
            pairs[new_index] = old_index
    pairs[new_count] = old_count
    return dict(sorted(pairs.items()))
