"""Keeping a run's frozen layers frozen after a live rewrite has renumbered them.

train.py records `--freeze` before the model is rewritten, and on `--resume` applies those old numbers to the new
layers. The embedded yaml is all that it carries over from the model, so that is where we record what they meant.
"""

from collections.abc import Collection, Sequence
from typing import Any

from yolosurgery.errors import format_ranges
from yolosurgery.graph.splice import LayerOrigin
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights

KEY = "freeze_renumbered"  # in the yaml

# Three lists of layer numbers, under keys that checkpoints store:
# - "asks": those that the run asks to freeze, as it numbers them;
# - "weightless": those that had no parameters when it started, so we could not tell whether it asks for them;
# - "means": the layers that it means, as they are numbered now.
FreezeRecord = dict[str, list[int]]
_RECORD_KEYS = ("asks", "weightless", "means")


def _layers_with_parameters(network: Network) -> set[int]:
    return {index for index, layer in enumerate(network.layers) if list(layer.parameters())}


def _frozen_layers(network: Network) -> set[int]:
    """Return the layers that have parameters, none of which is trained."""
    layers = network.layers
    return {
        index
        for index in _layers_with_parameters(network)
        if not any(parameter.requires_grad for parameter in layers[index].parameters())
    }


def _is_list_of_ints(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _read_record(network: Network) -> FreezeRecord | None:
    """Return the record in a model's yaml, or None if it is absent or malformed."""
    stored = (network.yaml or {}).get(KEY)
    if isinstance(stored, dict) and all(_is_list_of_ints(stored.get(key)) for key in _RECORD_KEYS):
        return stored
    return None


def _write_record(weights: Weights, freeze_record: FreezeRecord) -> None:
    for network in weights:
        if network.yaml_key == "yaml":
            network.root.yaml = {**network.root.yaml, KEY: freeze_record}


def _layers_meant_by(network: Network, numbers: set[int]) -> set[int]:
    """Return the present layers that a run means when it freezes these numbers."""
    freeze_record = _read_record(network)
    if freeze_record is None or not numbers:
        return numbers
    comparable = _layers_with_parameters(network) - set(freeze_record["weightless"])
    is_recorded_run = numbers & comparable == set(freeze_record["asks"]) & comparable
    return set(freeze_record["means"]) if is_recorded_run else numbers


def _layers_made_from(old_layers: Collection[int], layer_origins: Sequence[LayerOrigin]) -> list[int]:
    return [index for index, layer_origin in enumerate(layer_origins) if layer_origin.old_layers.start in old_layers]


def restore_frozen_layers(network: Network) -> list[str]:
    """If the model was frozen by its old numbers, freeze the layers that they meant instead, and return a note."""
    frozen = _frozen_layers(network)
    meant = _layers_meant_by(network, frozen)
    wrongly_set = (meant ^ frozen) & _layers_with_parameters(network)
    if not wrongly_set:
        return []
    for index in wrongly_set:
        network.layers[index].requires_grad_(index not in meant)
    return [f"The run's --freeze has the old numbers of layers {format_ranges(meant)}, which are now frozen."]


def renumber_record(weights: Weights, layer_origins: Sequence[LayerOrigin]) -> None:
    """Renumber the layers in the model's freeze record, if it has one."""
    if freeze_record := _read_record(weights.trained):
        meant = _layers_made_from(freeze_record["means"], layer_origins)
        _write_record(weights, {**freeze_record, "means": meant})


def record_frozen_layers(weights: Weights, original: Network, layer_origins: Sequence[LayerOrigin]) -> list[str]:
    """Record which layers the `original` model's frozen ones have become, and return a note if that is news."""
    asked = _frozen_layers(original)
    with_parameters = _layers_with_parameters(original)
    if not asked or asked == with_parameters:
        return []
    earlier_record = _read_record(original)
    if earlier_record and set(earlier_record["means"]) & with_parameters == asked:
        return []
    meant = sorted(_frozen_layers(weights.trained).union(_layers_made_from(asked, layer_origins)))
    if set(meant) == asked:
        return []
    weightless = sorted(set(range(len(original.layers))) - with_parameters)
    _write_record(weights, {"asks": sorted(asked), "weightless": weightless, "means": meant})
    return [
        f"The frozen layers are now {format_ranges(meant)}, and the run's --freeze has their old numbers. "
        "Keep this call in place for --resume, and it will freeze the same layers again."
    ]


def renumber_freeze_option(
    freeze: Any, list_of_one_is_count: bool, original: Network, layer_origins: Sequence[LayerOrigin]
) -> Any:
    """Return a run's stored `freeze` option, renumbered for the new layers and in the form that it had.

    The option is a count of leading layers, or a list of layers. YOLOv5's train.py takes a list of one number for a
    count, which `list_of_one_is_count` says. Any other value is returned as it is.
    """
    numbers = freeze if isinstance(freeze, list) else [freeze]
    if not _is_list_of_ints(numbers):
        return freeze
    is_count = type(freeze) is int or (list_of_one_is_count and len(numbers) == 1)
    asked = set(range(min(numbers[0], len(original.layers)))) if is_count else set(numbers)
    layers = _layers_made_from(_layers_meant_by(original, asked), layer_origins)
    if not is_count:
        return layers
    count = max(layers, default=-1) + 1
    return [count] if isinstance(freeze, list) else count
