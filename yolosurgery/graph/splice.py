"""Putting new layers into one network: building them, renumbering and rewiring, and updating the optimizer."""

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
from yolosurgery.graph.optimizer import TrainingState, classify_parameters
from yolosurgery.model.network import IMAGE, Network, absolute_sources, saved_layers
from yolosurgery.nn.block import Block, class_path, layer_blocks, layer_name
from yolosurgery.nn.torch_layers import batch_norms_in


@dataclass(frozen=True)
class LayerOrigin:
    """Where a present layer comes from: a range of earlier layers, and whether it is still one of them.

    A layer that was added has an empty range, which starts at the next earlier layer.
    """

    old_layers: range  # the indices of those earlier layers
    is_rebuilt: bool = False  # False if it is still the old module
    is_comparable: bool = True  # False if its output channels changed, and its consumers were rebuilt for them

    def trace_back(self, earlier: Sequence["LayerOrigin"]) -> "LayerOrigin":
        """Return this layer's origin one step further back, given the origin of each earlier layer."""
        parents = earlier[self.old_layers.start : self.old_layers.stop]
        return LayerOrigin(
            range(parents[0].old_layers.start, parents[-1].old_layers.stop),
            is_rebuilt=self.is_rebuilt or any(parent.is_rebuilt for parent in parents),
            is_comparable=self.is_comparable and parents[-1].is_comparable,
        )


def make_unchanged_origins(count: int) -> list[LayerOrigin]:
    """Return the origins of `count` layers that are all as they were."""
    return [LayerOrigin(range(index, index + 1)) for index in range(count)]


class PlannedLayer(NamedTuple):
    """The plan for one layer of another architecture."""

    layer_origin: LayerOrigin  # among the present layers
    from_field: Any  # its `from` field
    build: Build  # used only if its origin says that it is new


class _LayerBuilder:
    """Runs the builds for one network, and collects what its optimizer needs to follow them."""

    def __init__(self, network: Network, exact_dtype: torch.dtype | None, has_weights: bool = True) -> None:
        self._network = network
        self._exact_dtype = exact_dtype
        self._has_weights = has_weights
        self._old_roles = classify_parameters(network.root)
        self._use_counts = Counter(parameter for _, parameter in network.root.named_parameters(remove_duplicate=False))
        self._lineage: dict[Tensor, Derived | None] = {}
        self._neighbours: dict[Tensor, Sequence[Tensor]] = {}

    def run(self, build: Build, layers: Sequence[Block], input_number: int) -> list[Block]:
        """Build the replacement of `layers`. The first one's number in the input seeds any random weights."""
        maker = Maker(
            self._network, layers, seed=input_number, exact_dtype=self._exact_dtype, has_weights=self._has_weights
        )
        new_layers = build(maker)
        for parameter, derived in maker.lineage.items():
            if derived is None:
                continue
            if any(self._use_counts[source] > 1 for source in derived.sources):
                name = f"layer {input_number} ({layer_name(layers[0])})"
                raise RequestError(f"{name} shares weights with another block. Untie them first.")
            if all(source.is_leaf and source.grad is not None for source in derived.sources):
                gradient = derived.arrange(*(source.grad for source in derived.sources))
                parameter.grad = gradient.to(parameter.dtype).clone(memory_format=torch.contiguous_format)
        self._lineage.update(maker.lineage)
        self._neighbours.update(dict.fromkeys(maker.lineage, maker.neighbours))
        return new_layers

    def update_optimizer(self, training: TrainingState | None) -> None:
        """Give the optimizer the new parameters, once the new layers are in the network."""
        if training:
            training.replace_parameters(self._old_roles, self._network.root, self._lineage, self._neighbours)


def _module_ids(network: Network) -> set[int]:
    return {id(module) for module in network.root.modules()}


def _label_new_layer(layer: Block, replaced: Block, existing_ids: set[int]) -> None:
    """Give a new layer YOLOv5's `type` and `np`, and give its new modules the mode of the layer that it replaces."""
    layer.type = ".".join(class_path(layer_blocks(layer)[0]))
    layer.np = sum(parameter.numel() for parameter in layer.parameters())
    replaced_norm = next(iter(batch_norms_in(replaced)), replaced)  # a frozen BatchNorm may be in eval mode alone
    for module in layer.modules():
        if id(module) not in existing_ids:
            module.training = replaced_norm.training if "running_mean" in module._buffers else replaced.training


def _install_layers(network: Network, layers: Sequence[Block]) -> None:
    network.root.model._modules.clear()
    network.root.model._modules.update((str(index), layer) for index, layer in enumerate(layers))


def _renumber_from_field(from_field: Any, old_index: int, new_index: int, new_index_of: dict[int, int]) -> Any:
    """Return a layer's `from` after renumbering. Relative stays relative, since old parsers misread the other kind."""
    if not isinstance(from_field, int):
        return [_renumber_from_field(entry, old_index, new_index, new_index_of) for entry in from_field]
    source = new_index_of[absolute_sources(from_field, old_index)[0]]
    return source - new_index if from_field < 0 else source


def _inner_from_field(edit: Edit, position: int, first_index: int) -> Any:
    """Return the `from` of an edit's new layer at `position`, which is not the first and so reads only its fellows."""
    sources = edit.wiring.get(position)
    if not sources:
        return -1
    return [-1 if source == position - 1 else first_index + source for source in sources]


def _layers_with_changed_channels(network: Network, edits: Mapping[int, Edit]) -> set[int]:
    """Return the layers whose edits rebuild their consumers, and those such as Concat that pass their channels on."""
    changed: set[int] = set()
    for index, edit in edits.items():
        if not edit.readers:
            continue
        reached = {index + edit.replaces - 1}
        for later in range(index + edit.replaces, len(network.layers)):
            if later not in edit.readers and reached.intersection(network.sources(later)):
                reached.add(later)
        changed |= reached
    return changed


def _insert_built_layers(
    network: Network, edits: Mapping[int, Edit], built: Mapping[int, list[Block]]
) -> list[LayerOrigin]:
    """Put the built layers in place of the old ones, renumber and rewire all, and return each one's origin."""
    old_layers = network.layers
    existing_ids = _module_ids(network)
    is_renumbered = any(edit.replaces != edit.becomes or edit.kept_inputs for edit in edits.values())
    with_changed_channels = _layers_with_changed_channels(network, edits)
    layers: list[Block] = []
    layer_origins: list[LayerOrigin] = []
    new_index_of = {IMAGE: IMAGE}  # for each old layer, the new one that gives its output
    index = 0
    while index < len(old_layers):
        old = old_layers[index]
        edit = edits.get(index)
        replaced = range(index, index + (edit.replaces if edit else 1))
        is_comparable = replaced[-1] not in with_changed_channels
        from_field = vars(old).get("f", -1)
        if edit and edit.kept_inputs:
            from_field = [from_field[position] for position in edit.kept_inputs]

        first_index = len(layers)
        replacements = built.get(index, [old])
        for position, layer in enumerate(replacements):
            is_rebuilt = layer is not old
            if is_rebuilt:
                _label_new_layer(layer, old, existing_ids)
            if position == 0 and (is_renumbered or is_rebuilt):
                layer.i = first_index
                layer.f = (
                    _renumber_from_field(from_field, index, first_index, new_index_of) if is_renumbered else from_field
                )
            elif position > 0 and edit:
                layer.i = first_index + position
                layer.f = _inner_from_field(edit, position, first_index)
            layers.append(layer)
            layer_origins.append(LayerOrigin(replaced, is_rebuilt, is_comparable))

        if replacements:
            new_index_of[replaced[-1]] = len(layers) - 1
        else:  # the consumers of a removed layer get that layer's input
            new_index_of[replaced[-1]] = new_index_of[absolute_sources(from_field, index)[0]]
        index = replaced.stop
    _install_layers(network, layers)
    if is_renumbered:
        network.root.save = saved_layers(layers)
    return layer_origins


def splice(
    network: Network,
    edits: Mapping[int, Edit],
    input_numbers: Sequence[int],
    exact_dtype: torch.dtype | None,
    training: TrainingState | None,
    has_weights: bool,
) -> list[LayerOrigin]:
    """Make the edits in place, and return each layer's origin among the layers before them.

    `input_numbers` are the numbers that the user knows the present layers by.
    """
    builder = _LayerBuilder(network, exact_dtype, has_weights)
    built: dict[int, list[Block]] = {}

    def current_layer(index: int) -> Block:
        """Return a layer as any earlier edit rebuilt it to consume other channels, so that edits add up."""
        return built[index][0] if index in built else network.layers[index]

    def run(build: Build, index: int, replaces: int = 1, becomes: int = 1) -> None:
        layers = [current_layer(replaced) for replaced in range(index, index + replaces)]
        built[index] = builder.run(build, layers, input_numbers[index])
        assert len(built[index]) == becomes, "a rewrite built another number of layers than it announced"

    for index, edit in edits.items():
        run(edit.build, index, edit.replaces, edit.becomes)
        for consumer, build in edit.readers.items():
            run(build, consumer)
    layer_origins = _insert_built_layers(network, edits, built)
    for edit in edits.values():
        for name, value in edit.root.items():
            setattr(network.root, name, value)
    builder.update_optimizer(training)
    return layer_origins


def replace_all_layers(
    network: Network,
    planned_layers: Sequence[PlannedLayer],
    exact_dtype: torch.dtype | None,
    training: TrainingState | None,
) -> None:
    """Give a network the planned layers in place of all its present ones."""
    builder = _LayerBuilder(network, exact_dtype)
    existing_ids = _module_ids(network)
    layers: list[Block] = []
    for layer_origin, _, build in planned_layers:
        old_index = layer_origin.old_layers.start
        # An added layer replaces nothing, and takes the model's mode.
        old = network.layers[old_index] if layer_origin.old_layers else nn.Identity().train(network.root.training)
        if layer_origin.is_rebuilt:
            (layer,) = builder.run(build, [old], old_index)
            _label_new_layer(layer, old, existing_ids)
            layers.append(layer)
        else:
            layers.append(old)
    for index, (layer, planned) in enumerate(zip(layers, planned_layers, strict=True)):
        layer.i = index
        layer.f = copy(planned.from_field)
    _install_layers(network, layers)
    network.root.save = saved_layers(layers)
    builder.update_optimizer(training)
