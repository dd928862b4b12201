"""Applies Edits: to the model and its EMA, their wiring, the optimizer and the yaml."""

from collections import Counter
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from yolosurgery.errors import RequestError
from yolosurgery.graph.edit import Already, Edit, Outcome, Refusal, Site
from yolosurgery.graph.lint import lint
from yolosurgery.graph.maker import Derived, Maker
from yolosurgery.graph.optimizer import TrainingState, roles
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.network import IMAGE, class_names, has_stock_root, members, saved_layers, sources
from yolosurgery.nn.stock import class_name, class_path
from yolosurgery.nn.widths import input_widths
from yolosurgery.yamls.blueprint import Blueprint, yaml_key

Plan = Callable[[Site], Outcome]


@dataclass(frozen=True)
class Place:
    """Where a present layer comes from: a range of earlier layers, and whether it is still one of them."""

    origin: range
    is_new: bool = False

    def through(self, earlier: Sequence["Place"]) -> "Place":
        parts = earlier[self.origin.start : self.origin.stop]
        origin = range(parts[0].origin.start, parts[-1].origin.stop)
        return Place(origin, self.is_new or any(part.is_new for part in parts))


def untouched(count: int) -> list[Place]:
    return [Place(range(index, index + 1)) for index in range(count)]


def _rewired(raw: Any, old_index: int, new_index: int, output_of: dict[int, int]) -> Any:
    """A `from` entry after renumbering. Relative stays relative, since old parsers misread the other kind."""
    if not isinstance(raw, int):
        return [_rewired(source, old_index, new_index, output_of) for source in raw]
    source = output_of[sources(raw, old_index)[0]]
    return source - new_index if raw < 0 else source


def _stamp(layer: Block, like: Block, existing: set[int]) -> None:
    """Give a new layer the labels and the mode that YOLOv5's own layers have."""
    layer.type = ".".join(class_path(members(layer)[0]))
    layer.np = sum(parameter.numel() for parameter in layer.parameters())
    norms = [part for part in like.modules() if "running_mean" in part._buffers]
    for part in layer.modules():
        if id(part) not in existing:
            part.training = norms[0].training if norms and "running_mean" in part._buffers else like.training


class Engine:
    """Rewrites `networks` in place: a model, then its EMA if it has one. Tensors are replaced, never altered."""

    def __init__(
        self,
        networks: Sequence[Block],
        blueprint: Blueprint | None,
        training: TrainingState | None = None,
        has_weights: bool = True,
        exact_dtype: torch.dtype | None = torch.float32,
    ) -> None:
        self.networks = networks
        self.blueprint = blueprint
        self.training = training
        self.has_weights = has_weights
        self.exact_dtype = exact_dtype
        self.places = untouched(len(networks[0].model))
        self.original_names = class_names(networks[0])
        self.kept_classes: list[int] | None = None

    def survey(self, plan: Plan, network: Block = None) -> dict[int, Outcome]:
        """What a rewrite says of each layer. Nothing is built or changed."""
        network = self.networks[0] if network is None else network
        outcomes: dict[int, Outcome] = {}
        next_free = 0
        for index, widths in enumerate(input_widths(network)):
            if index < next_free:
                continue
            site = Site(network, index, self.places[index].origin.start, widths[0], self.has_weights, self.exact_dtype)
            site.original_names, site.kept_classes = self.original_names, self.kept_classes
            outcome = plan(site)
            if isinstance(outcome, Already):
                next_free = index + outcome.covers
            if isinstance(outcome, Edit):
                next_free = index + outcome.replaces
                if outcome.replaces != outcome.becomes and not has_stock_root(network):
                    outcome = Refusal(
                        f"the layers would be renumbered, and the model's root class {'.'.join(class_path(network))} "
                        "is not stock, so its forward may depend on their numbers"
                    )
            if outcome is not None:
                outcomes[index] = outcome
        return outcomes

    def describe(self, index: int) -> str:
        layer = members(self.networks[0].model[index])[0]
        return f"layer {self.places[index].origin.start} ({class_name(layer)})"

    def apply(self, plan: Plan, label: str) -> tuple[dict[int, Outcome], list[Place]]:
        """Make every Edit that `plan` returns. Gives its outcomes, and the new layers' places among the old."""
        surveys = [self.survey(plan, network) for network in self.networks]
        for outcomes in surveys:
            for index, outcome in outcomes.items():
                if isinstance(outcome, Refusal):
                    raise RequestError(f"{label} cannot be applied to {self.describe(index)}: {outcome.reason}.")
        edits = [{i: edit for i, edit in outcomes.items() if isinstance(edit, Edit)} for outcomes in surveys]
        if any(other.keys() != edits[0].keys() for other in edits):
            raise RequestError(f"{label} fits the model and its EMA differently. Pass --strip to keep the EMA alone.")
        places = untouched(len(self.places))
        if edits[0]:
            for network, its_edits in zip(self.networks, edits, strict=True):
                places = self._splice(network, its_edits, self.training if network is self.networks[0] else None)
                lint(network)
            self.kept_classes = next((e.kept_classes for e in edits[0].values() if e.kept_classes), self.kept_classes)
            self.places = [place.through(self.places) for place in places]
            if self.blueprint:
                self.blueprint.follow([place.origin for place in places], [place.is_new for place in places])
                for edit in edits[0].values():
                    self.blueprint.config.update(edit.yaml)
        return surveys[0], places

    def _splice(self, network: Block, edits: dict[int, Edit], training: TrainingState | None) -> list[Place]:
        old_layers, former = list(network.model), roles(network)
        existing = {id(module) for module in network.modules()}
        uses = Counter(parameter for _, parameter in network.named_parameters(remove_duplicate=False))
        lineage: dict[Tensor, Derived | None] = {}
        neighbours: dict[Tensor, Sequence[Tensor]] = {}

        built: dict[int, list[Block]] = {}
        for index, edit in edits.items():
            maker = Maker(network, old_layers[index : index + edit.replaces], seed=self.places[index].origin.start)
            built[index] = edit.build(maker)
            assert len(built[index]) == edit.becomes, "a rewrite built another number of layers than it announced"
            for parameter, derived in maker.lineage.items():
                if derived and any(uses[source] > 1 for source in derived.sources):
                    raise RequestError(f"{self.describe(index)} shares weights with another block. Untie them first.")
                if derived and all(source.is_leaf and source.grad is not None for source in derived.sources):
                    gradient = derived.arrange(*(source.grad for source in derived.sources))
                    parameter.grad = gradient.to(parameter.dtype).clone(memory_format=torch.contiguous_format)
            lineage.update(maker.lineage)
            neighbours.update(dict.fromkeys(maker.lineage, maker.neighbours))

        places = self._renumber(network, old_layers, edits, built, existing)
        for edit in edits.values():
            for name, value in edit.root.items():
                setattr(network, name, value)
        if training:
            training.follow(former, network, lineage, neighbours)
        return places

    @staticmethod
    def _renumber(
        network: Block,
        old_layers: list[Block],
        edits: dict[int, Edit],
        built: dict[int, list[Block]],
        existing: set[int],
    ) -> list[Place]:
        is_renumbered = any(edit.replaces != edit.becomes for edit in edits.values())
        layers: list[Block] = []
        places: list[Place] = []
        output_of = {IMAGE: IMAGE}
        index = 0
        while index < len(old_layers):
            old, edit, first = old_layers[index], edits.get(index), len(layers)
            origin = range(index, index + (edit.replaces if edit else 1))
            raw = vars(old).get("f", -1)
            for position, layer in enumerate(built.get(index, [old])):
                if layer is not old:
                    _stamp(layer, old, existing)
                if position == 0 and (is_renumbered or layer is not old):
                    layer.i, layer.f = first, _rewired(raw, index, first, output_of) if is_renumbered else raw
                elif position > 0 and edit:
                    inputs = [-1 if n == position - 1 else first + n for n in edit.wiring.get(position, ())]
                    layer.i, layer.f = first + position, inputs or -1
                layers.append(layer)
                places.append(Place(origin, layer is not old))
            # Readers of a removed layer get that layer's input.
            output_of[origin[-1]] = len(layers) - 1 if len(layers) > first else output_of[sources(raw, index)[0]]
            index = origin.stop
        network.model._modules.clear()
        network.model._modules.update((str(number), layer) for number, layer in enumerate(layers))
        if is_renumbered:
            network.save = saved_layers(layers)
        return places

    def write_yaml(self) -> None:
        """Bring the embedded yaml up to date. Raises if a row that was true can no longer be."""
        if self.blueprint:
            config = self.blueprint.written(self.networks[0])
            for network in self.networks:
                if key := yaml_key(network):
                    setattr(network, key, deepcopy(config))
