"""Keeping a run's frozen layers frozen after a live rewrite has renumbered them.

train.py records `--freeze` before the model is rewritten, and on `--resume` applies those old numbers to the new
layers. The embedded yaml is all that it carries over from the model, so that is where we record what they meant.
"""

from collections.abc import Sequence
from typing import Any

from yolosurgery.graph.engine import Place
from yolosurgery.nn.blocks import Block

# Three lists of layer numbers: those that the run `asks` to freeze, those that it may or may not (`weightless` when
# it started, so we could not tell), and those that it `means`, as they are numbered now.
KEY = "freeze_renumbered"
Record = dict[str, list[int]]


def _weighted_layers(network: Block) -> set[int]:
    return {index for index, layer in enumerate(network.model) if list(layer.parameters())}


def frozen_layers(network: Block) -> set[int]:
    layers = network.model
    return {n for n in _weighted_layers(network) if not any(p.requires_grad for p in layers[n].parameters())}


def _record_of(network: Block) -> Record | None:
    config = vars(network).get("yaml")
    record: Any = config.get(KEY) if isinstance(config, dict) else None
    parts = [record.get(name) for name in ("asks", "weightless", "means")] if isinstance(record, dict) else [None]
    return record if all(isinstance(p, list) and all(type(n) is int for n in p) for p in parts) else None


def _store(networks: Sequence[Block], record: Record) -> None:
    for network in networks:
        if isinstance(vars(network).get("yaml"), dict):
            network.yaml = {**network.yaml, KEY: record}


def meant_by(network: Block, numbers: set[int]) -> set[int]:
    """The present layers that a run means when it freezes these `numbers`."""
    if (record := _record_of(network)) is None:
        return numbers
    telling = _weighted_layers(network) - set(record["weightless"])
    is_that_run = bool(numbers) and numbers & telling == set(record["asks"]) & telling
    return set(record["means"]) if is_that_run else numbers


def restore(network: Block) -> set[int] | None:
    """If the model was frozen by its old numbers, freeze the layers that they meant instead, and give those."""
    frozen = frozen_layers(network)
    meant = meant_by(network, frozen)
    changed = (meant ^ frozen) & _weighted_layers(network)
    for index in changed:
        network.model[index].requires_grad_(index not in meant)
    return meant if changed else None


def follow(networks: Sequence[Block], places: Sequence[Place]) -> None:
    """Renumber the record, if there is one."""
    if record := _record_of(networks[0]):
        means = [index for index, place in enumerate(places) if place.origin.start in record["means"]]
        _store(networks, {**record, "means": means})


def record(networks: Sequence[Block], original: Block, places: Sequence[Place]) -> list[int] | None:
    """Record what the numbers of the `original` model's frozen layers now mean, if that is new. Gives the layers."""
    asks, weighted, earlier = frozen_layers(original), _weighted_layers(original), _record_of(original)
    if not asks or asks == weighted or (earlier and set(earlier["means"]) & weighted == asks):
        return None
    frozen = frozen_layers(networks[0])
    means = [index for index, place in enumerate(places) if index in frozen or place.origin.start in asks]
    if set(means) == asks:
        return None
    weightless = sorted(set(range(len(original.model))) - weighted)
    _store(networks, {"asks": sorted(asks), "weightless": weightless, "means": means})
    return means
