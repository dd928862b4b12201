"""A quantised graph, one layer at a time.

Rounding in fifty layers adds up to as much as a fault in one. So each of the checkpoint's layers is given the
graph's own input to that layer. What then differs is one layer's rounding, which is small and known, and
at the head it leaves a wrong decoding nothing to hide in. Layers are found by their values, not their names.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from yolosurgery.model.network import Network
from yolosurgery.nn.block import layer_name
from yolosurgery.nn.stock import stock_kind
from yolosurgery.parity.decoding.pairing import ModelPair
from yolosurgery.parity.evidence import Differences
from yolosurgery.parity.metrics.errors import normalised_rms_error
from yolosurgery.parity.tolerances import ToleranceProfile
from yolosurgery.results import LayerDifference

_RESEMBLES = 0.8  # unrelated feature maps are 1.4 apart


@dataclass(frozen=True)
class InStep:
    layers: list[LayerDifference]  # the noise that each adds
    head: Differences | None  # None unless all that the head reads was found

    @property
    def typical_noise(self) -> float:
        return math.sqrt(sum(layer.error**2 for layer in self.layers) / len(self.layers)) if self.layers else math.inf


def _counterparts(views: Iterable[tuple[Mapping[int, Tensor], Mapping[int, Tensor]]]) -> dict[int, int]:
    """For each tap, the feature that is nearest to it in any view, and has no nearer tap."""
    gaps: dict[tuple[int, int], float] = {}
    for sides in views:
        a, b = ({n: t - t.mean((2, 3), keepdim=True) for n, t in side.items()} for side in sides)
        for i, j in ((i, j) for i in a for j in b if a[i].shape == b[j].shape):
            gaps[i, j] = min(normalised_rms_error(a[i], b[j]), gaps.get((i, j), math.inf))
    found: dict[int, int] = {}
    claimed: set[int] = set()
    for i, j in sorted((pair for pair in gaps if gaps[pair] < _RESEMBLES), key=lambda pair: gaps[pair]):
        if i not in found and j not in claimed:
            found[i] = j
        claimed.add(j)
    return found


def as_layers(layers: Mapping[int, Tensor], features: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """A graph's features, numbered as the layers that they resemble. Nothing if they differ too early to be told."""
    found = _counterparts([(layers, features)])
    return {index: features[found[index]] for index in sorted(found)} if min(found, default=2) < 2 else {}


def _depths(network: Network, found: Mapping[int, int]) -> list[int]:
    """For each layer, how many layers with weights have run since the two models were last put in step."""
    depths: list[int] = []
    for index, layer in enumerate(network.layers):
        behind = sum(depths[source] for source in network.sources(index) if source >= 0 and source not in found)
        depths.append(behind + any(True for _ in layer.parameters()))
    return depths


def compare_in_step(pair: ModelPair, inputs: Sequence[Tensor], standard: ToleranceProfile) -> InStep | None:
    """None unless one side takes features, and the other lets its own be seen. Two graphs meet only at the head."""
    own, other = sorted((pair.a, pair.b), key=lambda s: (not s.runner.network, s.runner.info.precision == "int8"))
    model, network = own.runner, own.runner.network
    # An image unlike those that it was calibrated on can drown a deep layer in noise, so there are several.
    views = [
        (model.run_with_taps(images, {}).layers, other.runner.run_with_conv_inputs(images).layers)
        for images in inputs[::3]
    ]
    if not all(views[0]) or (network and not network.is_wired):
        return None
    found, taps = _counterparts(views), set(views[0][0])
    del views
    if not found or (not network and found.keys() != taps):
        return InStep([], None)
    head, noises = Differences(standard, own.names or other.names), []
    for images in inputs:
        theirs = other.runner.run_with_conv_inputs(images)
        injected = {index: theirs.layers[number] for index, number in found.items()}
        ours = model.run_with_taps(images, injected)
        noises.append([normalised_rms_error(ours.layers[index], injected[index]) for index in sorted(found)])
        predictions = own.read(ours, images), other.read(theirs, images)
        head.add(*(predictions if own is pair.a else predictions[::-1]))
    if not network:
        return InStep([], head)
    # A fault is there in every image. Clipping, in an image unlike those that it was calibrated on, is not.
    depths, typical = _depths(network, found), torch.tensor(noises).quantile(0.25, 0).tolist()
    layers = [
        LayerDifference(index, index, layer_name(network.layers[index]), noise / math.sqrt(max(depths[index], 1)))
        for index, noise in zip(sorted(found), typical, strict=True)
        if stock_kind(network.layers[index])  # how much a fork's block may add is not known
    ]
    return InStep(layers, head if depths[-1] == 1 else None)
