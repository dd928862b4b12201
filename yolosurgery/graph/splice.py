"""Putting new layers into one network: their tensors' history, their numbers and their wiring."""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from yolosurgery.errors import RequestError
from yolosurgery.graph.edit import Build, Edit
from yolosurgery.graph.maker import Derived, Maker
from yolosurgery.graph.optimizer import TrainingState, roles
from yolosurgery.model.network import IMAGE, Network, absolute, saved_layers
from yolosurgery.nn.block import Block, class_path, layer_name, members
from yolosurgery.nn.torch_layers import norms


@dataclass(frozen=True)
class LayerOrigin:
    """Where a present layer comes from: a range of earlier layers, and whether it is still one of them.

    A layer that was added has an empty range, which starts at the next earlier layer.
    """

    origin: range
    is_new: bool = False
    is_comparable: bool = True  # False if it gives other channels than before, which its readers were rebuilt for

    def through(self, earlier: Sequence["LayerOrigin"]) -> "LayerOrigin":
        parts = earlier[self.origin.start : self.origin.stop]
        origin, is_new = range(parts[0].origin.start, parts[-1].origin.stop), any(part.is_new for part in parts)
        return LayerOrigin(origin, self.is_new or is_new, self.is_comparable and parts[-1].is_comparable)


def untouched(count: int) -> list[LayerOrigin]:
    return [LayerOrigin(range(index, index + 1)) for index in range(count)]


def _rewired(raw: Any, old_index: int, new_index: int, output_of: dict[int, int]) -> Any:
    """A `from` entry after renumbering. Relative stays relative, since old parsers misread the other kind."""
    if not isinstance(raw, int):
        return [_rewired(source, old_index, new_index, output_of) for source in raw]
    source = output_of[absolute(raw, old_index)[0]]
    return source - new_index if raw < 0 else source


def _stamp(layer: Block, like: Block, existing: set[int]) -> None:
    """Give a new layer the labels and the mode that YOLOv5's own layers have."""
    layer.type = ".".join(class_path(members(layer)[0]))
    layer.np = sum(parameter.numel() for parameter in layer.parameters())
    for part in layer.modules():
        if id(part) not in existing:
            part.training = next(iter(norms(like)), like).training if "running_mean" in part._buffers else like.training


def _with_other_channels(network: Network, edits: Mapping[int, Edit]) -> set[int]:
    """The layers of edits that have readers, and those such as Concat that hand their channels on."""
    found: set[int] = set()
    for index, edit in edits.items():
        reached = {index + edit.replaces - 1} if edit.readers else set()
        for later in range(index + edit.replaces, len(network.layers)) if reached else ():
            if later not in edit.readers and reached.intersection(network.sources(later)):
                reached.add(later)
        found |= reached
    return found


def _install(network: Network, layers: Sequence[Block]) -> None:
    network.root.model._modules.clear()
    network.root.model._modules.update((str(number), layer) for number, layer in enumerate(layers))


def _renumber(network: Network, edits: Mapping[int, Edit], built: Mapping[int, list[Block]]) -> list[LayerOrigin]:
    old_layers, existing = network.layers, {id(module) for module in network.root.modules()}
    is_renumbered = any(edit.replaces != edit.becomes or edit.kept_inputs for edit in edits.values())
    altered = _with_other_channels(network, edits)
    layers: list[Block] = []
    places: list[LayerOrigin] = []
    output_of = {IMAGE: IMAGE}
    index = 0
    while index < len(old_layers):
        old, edit, first = old_layers[index], edits.get(index), len(layers)
        origin = range(index, index + (edit.replaces if edit else 1))
        raw = vars(old).get("f", -1)
        raw = [raw[position] for position in edit.kept_inputs] if edit and edit.kept_inputs else raw
        for position, layer in enumerate(built.get(index, [old])):
            if layer is not old:
                _stamp(layer, old, existing)
            if position == 0 and (is_renumbered or layer is not old):
                layer.i, layer.f = first, _rewired(raw, index, first, output_of) if is_renumbered else raw
            elif position > 0 and edit:
                inputs = [-1 if n == position - 1 else first + n for n in edit.wiring.get(position, ())]
                layer.i, layer.f = first + position, inputs or -1
            layers.append(layer)
            places.append(LayerOrigin(origin, layer is not old, origin[-1] not in altered))
        # Readers of a removed layer get that layer's input.
        output_of[origin[-1]] = len(layers) - 1 if len(layers) > first else output_of[absolute(raw, index)[0]]
        index = origin.stop
    _install(network, layers)
    if is_renumbered:
        network.root.save = saved_layers(layers)
    return places


class _LayerBuilder:
    """Runs the builds for one network, and then lets its optimizer follow."""

    def __init__(self, network: Network, exact_dtype: torch.dtype | None, has_weights: bool = True) -> None:
        self._network, self._settings, self._former = network, (exact_dtype, has_weights), roles(network.root)
        self._uses = Counter(parameter for _, parameter in network.root.named_parameters(remove_duplicate=False))
        self._lineage: dict[Tensor, Derived | None] = {}
        self._neighbours: dict[Tensor, Sequence[Tensor]] = {}

    def run(self, build: Build, layers: Sequence[Block], number: int) -> list[Block]:
        maker = Maker(self._network, layers, number, *self._settings)
        built = build(maker)
        for parameter, derived in maker.lineage.items():
            if derived and any(self._uses[source] > 1 for source in derived.sources):
                name = f"layer {number} ({layer_name(layers[0])})"
                raise RequestError(f"{name} shares weights with another block. Untie them first.")
            if derived and all(source.is_leaf and source.grad is not None for source in derived.sources):
                gradient = derived.arrange(*(source.grad for source in derived.sources))
                parameter.grad = gradient.to(parameter.dtype).clone(memory_format=torch.contiguous_format)
        self._lineage.update(maker.lineage)
        self._neighbours.update(dict.fromkeys(maker.lineage, maker.neighbours))
        return built

    def finish(self, training: TrainingState | None) -> None:
        if training:
            training.follow(self._former, self._network.root, self._lineage, self._neighbours)


def splice(
    network: Network,
    edits: Mapping[int, Edit],
    numbers: Sequence[int],
    exact_dtype: torch.dtype | None,
    training: TrainingState | None,
    has_weights: bool,
) -> list[LayerOrigin]:
    """Make the edits, in place. `numbers` are those that the user knows the layers by."""
    workshop = _LayerBuilder(network, exact_dtype, has_weights)
    built: dict[int, list[Block]] = {}

    def run(build: Build, index: int, replaces: int = 1, becomes: int = 1) -> None:
        # A layer that an earlier edit rebuilt as its reader is taken as it is now, so that edits add up.
        layers = [built.get(n, [network.layers[n]])[0] for n in range(index, index + replaces)]
        built[index] = workshop.run(build, layers, numbers[index])
        assert len(built[index]) == becomes, "a rewrite built another number of layers than it announced"

    for index, edit in edits.items():
        run(edit.build, index, edit.replaces, edit.becomes)
        for reader, build in edit.readers.items():
            run(build, reader)
    places = _renumber(network, edits, built)
    for edit in edits.values():
        for name, value in edit.root.items():
            setattr(network.root, name, value)
    workshop.finish(training)
    return places


class Position(NamedTuple):
    """One layer of another architecture."""

    place: LayerOrigin
    reads: Any  # its `from`
    build: Build  # of a layer that `place` calls new


def lay_out(
    network: Network, positions: Sequence[Position], exact_dtype: torch.dtype | None, training: TrainingState | None
) -> None:
    """Give it these layers in place of its own."""
    workshop, existing = _LayerBuilder(network, exact_dtype), {id(module) for module in network.root.modules()}
    layers: list[Block] = []
    for place, _, build in positions:
        old = network.layers[place.origin.start] if place.origin else nn.Identity().train(network.root.training)
        layers += workshop.run(build, [old], place.origin.start) if place.is_new else [old]
        if place.is_new:
            _stamp(layers[-1], old, existing)
    for index, (layer, position) in enumerate(zip(layers, positions, strict=True)):
        layer.i, layer.f = index, copy(position.reads)
    _install(network, layers)
    network.root.save = saved_layers(layers)
    workshop.finish(training)
