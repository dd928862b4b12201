"""Comparing a quantised graph with its checkpoint, one layer at a time.

The rounding of fifty layers adds up to as much as a fault in one. So each of the checkpoint's layers is given the
graph's own input to that layer. What then differs is one layer's rounding, which is small and known. At the head, that
leaves a wrong decoding nothing to hide in. Layers are matched by their values, since converters rename them.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from yolosurgery.model.network import Network
from yolosurgery.nn.block import layer_name
from yolosurgery.nn.stock import fully_stock_kind
from yolosurgery.parity.decoding.pairing import ModelPair, Predictor
from yolosurgery.parity.metrics.errors import ErrorAccumulator, normalised_rms_error
from yolosurgery.parity.metrics.statistics import CandidateStatistics
from yolosurgery.results import LayerDifference

FeatureMaps = Mapping[int, Tensor]
_MAX_MATCH_ERROR = 0.8  # normalised RMS error; unrelated feature maps are 1.4 apart


@dataclass(frozen=True)
class IsolatedLayers:
    """The result of giving each layer the same input in both models."""

    layers: list[LayerDifference]  # the noise that each layer adds
    head: CandidateStatistics | None  # None unless every input of the head was matched

    @property
    def rms_noise(self) -> float:
        """The root mean square of the layers' noise."""
        if not self.layers:
            return math.inf
        return math.sqrt(sum(layer.error**2 for layer in self.layers) / len(self.layers))


def _centred(maps: FeatureMaps) -> dict[int, Tensor]:
    return {number: tensor - tensor.mean((2, 3), keepdim=True) for number, tensor in maps.items()}


def _match_feature_maps(runs: Iterable[tuple[FeatureMaps, FeatureMaps]]) -> dict[int, int]:
    """Match each tap of one model to the other's feature map that is nearest to it in any run, and to no other tap."""
    errors: dict[tuple[int, int], float] = {}
    for taps, features in runs:
        features = _centred(features)
        for tap, tap_values in _centred(taps).items():
            for feature, feature_values in features.items():
                if tap_values.shape == feature_values.shape:
                    error = normalised_rms_error(tap_values, feature_values)
                    errors[tap, feature] = min(error, errors.get((tap, feature), math.inf))

    matches: dict[int, int] = {}
    claimed: set[int] = set()
    for tap, feature in sorted(errors, key=errors.__getitem__):
        if errors[tap, feature] >= _MAX_MATCH_ERROR:
            break
        if tap not in matches and feature not in claimed:
            matches[tap] = feature
        claimed.add(feature)
    return matches


def number_as_layers(layers: FeatureMaps, features: FeatureMaps) -> dict[int, Tensor]:
    """Return a graph's feature maps under the numbers of the layers that they resemble.

    The result is empty if neither of the first two layers has a match, since the models then differ too early to tell.
    """
    matches = _match_feature_maps([(layers, features)])
    if 0 not in matches and 1 not in matches:
        return {}
    return {index: features[matches[index]] for index in sorted(matches)}


def _depths_since_injection(network: Network, injected: Collection[int]) -> list[int]:
    """Return for each layer how many layers with weights have run since an injected feature map, itself included."""
    depths: list[int] = []
    for index, layer in enumerate(network.layers):
        before = sum(depths[source] for source in network.sources(index) if source >= 0 and source not in injected)
        has_weights = next(layer.parameters(), None) is not None
        depths.append(before + has_weights)
    return depths


def _reference_first(pair: ModelPair) -> list[Predictor]:
    """Order the two models so that the one to inject into comes first: a torch model, or else a graph in floats."""
    return sorted((pair.a, pair.b), key=lambda model: (not model.runner.network, model.runner.info.precision == "int8"))


def isolate_layers(pair: ModelPair, inputs: Sequence[Tensor], score_resolution: float) -> IsolatedLayers | None:
    """Inject the quantised model's feature maps into the reference, and measure each layer's error and the head's.

    Return None if the quantised model hides its feature maps, or the reference takes none. A graph as the reference
    takes them only at its head.
    """
    reference, quantised = _reference_first(pair)
    network = reference.runner.network
    # An image unlike the calibration images can drown a deep layer in noise, so the matching uses several.
    runs = [
        (reference.runner.run_with_taps(images, {}).layers, quantised.runner.run_with_conv_inputs(images).layers)
        for images in inputs[::3]
    ]
    taps = set(runs[0][0])
    if not taps or not runs[0][1] or (network and not network.is_wired):
        return None
    matches = _match_feature_maps(runs)
    if not matches or (not network and matches.keys() != taps):
        return IsolatedLayers([], None)
    runs.clear()  # they are large

    head = CandidateStatistics(score_resolution, reference.class_names or quantised.class_names)
    head_errors = ErrorAccumulator()
    noise_by_input = []
    for images in inputs:
        quantised_output = quantised.runner.run_with_conv_inputs(images)
        injected = {tap: quantised_output.layers[feature] for tap, feature in matches.items()}
        reference_output = reference.runner.run_with_taps(images, injected)
        noise_by_input.append(
            [normalised_rms_error(reference_output.layers[tap], injected[tap]) for tap in sorted(matches)]
        )
        predictions = [reference.decode(reference_output, images), quantised.decode(quantised_output, images)]
        if reference is not pair.a:
            predictions.reverse()
        head_errors.add(*predictions)
        if head_errors.are_finite:
            head.add(*predictions)
    if not network:
        return IsolatedLayers([], head)

    # A fault shows in every image, and clipping only in some. So each layer is judged by its lower quartile.
    typical_noise = torch.tensor(noise_by_input).quantile(0.25, 0).tolist()
    depths = _depths_since_injection(network, matches)
    layers = []
    for index, noise in zip(sorted(matches), typical_noise, strict=True):
        if fully_stock_kind(network.layers[index]):  # how much noise a fork's block may add is not known
            noise_per_layer = noise / math.sqrt(max(depths[index], 1))
            layers.append(LayerDifference(index, index, layer_name(network.layers[index]), noise_per_layer))
    return IsolatedLayers(layers, head if depths[-1] == 1 else None)
