"""Keeping a run's frozen layers frozen after a live rewrite has renumbered them.

train.py records `--freeze` before the model is rewritten, and on `--resume` applies those old numbers to the new
layers. The embedded yaml is all that it carries over from the model, so that is where we record what they meant.
"""

from collections.abc import Sequence
from typing import Any

from yolosurgery.errors import ranges
from yolosurgery.graph.splice import LayerOrigin
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights

# Three lists of layer numbers: those that the run `asks` to freeze, those that it may or may not (`weightless` when
# it started, so we could not tell), and those that it `means`, as they are numbered now.
KEY = "freeze_renumbered"
Record = dict[str, list[int]]


def _weighted_layers(network: Network) -> set[int]:
    return {index for index, layer in enumerate(network.layers) if list(layer.parameters())}


def frozen_layers(network: Network) -> set[int]:
    return {n for n in _weighted_layers(network) if not any(p.requires_grad for p in network.layers[n].parameters())}


def _record_of(network: Network) -> Record | None:
    record: Any = (network.yaml or {}).get(KEY)
    parts = [record.get(name) for name in ("asks", "weightless", "means")] if isinstance(record, dict) else [None]
    return record if all(isinstance(p, list) and all(type(n) is int for n in p) for p in parts) else None


def _store(weights: Weights, record: Record) -> None:
    for network in weights:
        if network.yaml_key == "yaml":
            network.root.yaml = {**network.root.yaml, KEY: record}


def _meant_by(network: Network, numbers: set[int]) -> set[int]:
    """The present layers that a run means when it freezes these `numbers`."""
    if (record := _record_of(network)) is None:
        return numbers
    telling = _weighted_layers(network) - set(record["weightless"])
    is_that_run = bool(numbers) and numbers & telling == set(record["asks"]) & telling
    return set(record["means"]) if is_that_run else numbers


def restore(network: Network) -> list[str]:
    """If the model was frozen by its old numbers, freeze the layers that they meant instead, and say so."""
    frozen = frozen_layers(network)
    meant = _meant_by(network, frozen)
    changed = (meant ^ frozen) & _weighted_layers(network)
    for index in changed:
        network.layers[index].requires_grad_(index not in meant)
    note = f"The run's --freeze has the old numbers of layers {ranges(meant)}, which are now frozen."
    return [note] if changed else []


def follow(weights: Weights, places: Sequence[LayerOrigin]) -> None:
    """Renumber the record, if there is one."""
    if record := _record_of(weights.trained):
        means = [index for index, place in enumerate(places) if place.origin.start in record["means"]]
        _store(weights, {**record, "means": means})


def record(weights: Weights, original: Network, places: Sequence[LayerOrigin]) -> list[str]:
    """Record what the numbers of the `original` model's frozen layers now mean, and say so, if that is new."""
    asks, weighted, earlier = frozen_layers(original), _weighted_layers(original), _record_of(original)
    if not asks or asks == weighted or (earlier and set(earlier["means"]) & weighted == asks):
        return []
    frozen = frozen_layers(weights.trained)
    means = [index for index, place in enumerate(places) if index in frozen or place.origin.start in asks]
    if set(means) == asks:
        return []
    weightless = sorted(set(range(len(original.layers))) - weighted)
    _store(weights, {"asks": sorted(asks), "weightless": weightless, "means": means})
    return [
        f"The frozen layers are now {ranges(means)}, and the run's --freeze has their old numbers. "
        "Keep this call in place for --resume, and it will freeze the same layers again."
    ]


def renumbered(frozen: Any, list_of_one_counts: bool, original: Network, places: Sequence[LayerOrigin]) -> Any:
    """A run's stored `freeze` option for the new layers. It is a count of leading layers, or a list of them."""
    numbers = frozen if isinstance(frozen, list) else [frozen]
    if not all(type(number) is int for number in numbers):
        return frozen
    is_count = type(frozen) is int or (list_of_one_counts and len(numbers) == 1)
    meant = _meant_by(original, set(range(min(numbers[0], len(original.layers))) if is_count else numbers))
    layers = [index for index, place in enumerate(places) if place.origin.start in meant]
    count = max(layers, default=-1) + 1
    return layers if not is_count else [count] if isinstance(frozen, list) else count
