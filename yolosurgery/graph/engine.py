"""The rewrite engine: it applies edits to the model and its EMA, their wiring, the optimizer and the yaml."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch

from yolosurgery.errors import ParityError, RequestError
from yolosurgery.flags import Label, flag
from yolosurgery.graph.edit import Already, Edit, Outcome, Plan, Refusal, Site, refuse_non_stock
from yolosurgery.graph.interface import Interface
from yolosurgery.graph.lint import check_wiring
from yolosurgery.graph.optimizer import TrainingState
from yolosurgery.graph.splice import LayerOrigin, PlannedLayer, make_unchanged_origins, replace_all_layers, splice
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.block import class_path, layer_name
from yolosurgery.nn.rows import Dialect
from yolosurgery.nn.stock import fully_stock_kind, structure
from yolosurgery.yamls.model_yaml import ModelYaml


@dataclass(frozen=True)
class Draft:
    """A model on its way through the rewrites. Its layers are swapped in place; no tensor is ever altered."""

    weights: Weights
    layer_origins: Sequence[LayerOrigin]  # each layer's origin among the input's layers
    original_names: Sequence[str]  # the input's class names
    known_misfits: int  # how many layers did not fit the width of their input to begin with, as in some forks
    model_yaml: ModelYaml | None = None
    training: TrainingState | None = None
    has_weights: bool = True  # False for a yaml
    exact_dtype: torch.dtype | None = torch.float32  # for constants that fp16 cannot hold; None keeps the model's
    interface: Interface = Interface()

    @classmethod
    def from_weights(cls, weights: Weights, has_weights: bool = True) -> "Draft":
        """Start a draft from a model that no rewrite has touched."""
        network = weights.trained
        return cls(
            weights,
            make_unchanged_origins(len(network.layers)),
            original_names=network.names,
            known_misfits=len(network.width_mismatches()),
            has_weights=has_weights,
        )

    @property
    def input_numbers(self) -> list[int]:
        """Each layer's number in the input, which is what the user knows it by."""
        return [layer_origin.old_layers.start for layer_origin in self.layer_origins]

    @property
    def layer_labels(self) -> list[int | str]:
        """Each layer's number for a report: that in the input or, if --cfg added the layer, that in the yaml."""
        return [
            layer_origin.old_layers.start if layer_origin.old_layers else f"{index} of the yaml"
            for index, layer_origin in enumerate(self.layer_origins)
        ]

    def layer_map(self, count: int) -> list[list[int]]:
        """Return, for each of the input's `count` layers, the indices of the layers that it has become."""
        return [
            [new for new, layer_origin in enumerate(self.layer_origins) if old in layer_origin.old_layers]
            for old in range(count)
        ]

    def describe(self, index: int) -> str:
        """Name a layer for a message, as in "layer 3 (C3)"."""
        return f"layer {self.layer_labels[index]} ({layer_name(self.weights.trained.layers[index])})"

    def training_state_of(self, network: Network) -> TrainingState | None:
        """Return the optimizer's state if it steps this network. An EMA has none."""
        return self.training if network is self.weights.trained else None


def survey(draft: Draft, plan: Plan) -> dict[int, Outcome]:
    """Offer each layer to a rewrite's `plan`, and return the outcomes by layer index. Nothing is built or changed."""
    network = draft.weights.trained
    input_numbers = draft.input_numbers
    outcomes: dict[int, Outcome] = {}
    next_uncovered = 0  # an outcome may cover several layers
    for index, (input_widths, _) in enumerate(network.widths()):
        if index < next_uncovered:
            continue
        site = Site(
            draft.weights,
            index,
            original_index=input_numbers[index],
            width=input_widths[0],
            has_weights=draft.has_weights,
            original_names=draft.original_names,
            interface=draft.interface,
        )
        outcome = plan(site)
        if isinstance(outcome, Already):
            next_uncovered = index + outcome.layer_count
        if isinstance(outcome, Edit):
            next_uncovered = index + outcome.replaces
            if outcome.replaces != outcome.becomes and not network.may_be_renumbered:
                outcome = _refuse_renumbering(site)
        if outcome is not None:
            outcomes[index] = outcome
    return outcomes


def _refuse_renumbering(site: Site) -> Refusal:
    root_class = ".".join(class_path(site.network.root))
    return refuse_non_stock(
        site,
        f"the layers would be renumbered, and the model's root class {root_class} is not stock, so its forward may "
        "depend on their numbers",
    )


def _are_alike_in_ema(weights: Weights, indices: Iterable[int]) -> bool:
    """Return whether these layers are the same blocks in the EMA, which no plan looked at, as in the model."""
    if not weights.non_ema:
        return True
    for index in indices:
        in_model = weights.non_ema.layers[index]
        in_ema = weights.predicting.layers[index]
        if fully_stock_kind(in_model) != fully_stock_kind(in_ema) or structure(in_model) != structure(in_ema):
            return False
    return True


def accept_edits(draft: Draft, outcomes: dict[int, Outcome], label: Label) -> dict[int, Edit]:
    """Return the edits among a survey's outcomes. Raise RequestError if a layer refused, or differs in the EMA."""
    for index, outcome in outcomes.items():
        if isinstance(outcome, Refusal):
            raise RequestError(f"{label.for_error} cannot be applied to {draft.describe(index)}: {outcome.message}.")
        indices = outcome.touched_layers(index) if isinstance(outcome, Edit) else [index]
        if not _are_alike_in_ema(draft.weights, indices):
            raise RequestError(
                f"{label.for_error} fits the model and its EMA differently. Pass {flag('--strip', True)} to keep the "
                "EMA alone."
            )
    return {index: edit for index, edit in outcomes.items() if isinstance(edit, Edit)}


def apply(draft: Draft, edits: dict[int, Edit], label: Label) -> tuple[Draft, list[LayerOrigin]]:
    """Make the edits in the draft's networks, in place.

    Return the new draft, and each layer's origin among the layers just before these edits.
    """
    for network in draft.weights:
        layer_origins = splice(
            network,
            edits,
            input_numbers=draft.input_numbers,
            exact_dtype=draft.exact_dtype,
            training=draft.training_state_of(network),
            has_weights=draft.has_weights,
        )
        check_wiring(network)
        misfits = network.width_mismatches()
        if len(misfits) > draft.known_misfits:
            raise ParityError(f"After {label.for_error}, {misfits[-1]}. Nothing was written or changed.")
    model_yaml = draft.model_yaml and _edit_yaml(draft.model_yaml, edits, layer_origins)
    interface = draft.interface
    for edit in edits.values():
        interface = interface.then(edit.interface)
    origins_in_input = [layer_origin.trace_back(draft.layer_origins) for layer_origin in layer_origins]
    return replace(draft, layer_origins=origins_in_input, model_yaml=model_yaml, interface=interface), layer_origins


def _edit_yaml(model_yaml: ModelYaml, edits: Mapping[int, Edit], layer_origins: Sequence[LayerOrigin]) -> ModelYaml:
    """Return the yaml with a row for each layer after the edits, and with the settings and rows that they give."""
    inherited_rows = [(layer_origin.old_layers[-1], layer_origin.is_rebuilt) for layer_origin in layer_origins]
    model_yaml = model_yaml.with_layer_origins(inherited_rows)
    for index, edit in edits.items():
        new_layers = [new for new, layer_origin in enumerate(layer_origins) if layer_origin.old_layers.start == index]
        given_rows = dict(zip(new_layers, edit.rows, strict=False))
        model_yaml = model_yaml.with_settings(edit.yaml).with_rows(given_rows)
    return model_yaml


def replace_architecture(
    draft: Draft,
    positions: Sequence[PlannedLayer],
    config: Mapping[Any, Any],
    interface: Interface,
    parsers: Sequence[Dialect],
) -> tuple[Draft, list[str]]:
    """Give a draft that no rewrite has touched another architecture, in place, with `config` as its yaml.

    Return the new draft, and notes on any rows that do not describe their layers.
    """
    if not _are_alike_in_ema(draft.weights, range(len(draft.layer_origins))):
        raise RequestError(
            f"The model and its EMA have different blocks. Pass {flag('--strip', True)} to keep the EMA alone."
        )
    for network in draft.weights:
        replace_all_layers(network, positions, draft.exact_dtype, draft.training_state_of(network))
        check_wiring(network)
        network.root.yaml = deepcopy(dict(config))
    draft = replace(draft, layer_origins=[planned.layer_origin for planned in positions], interface=interface)
    model_yaml, notes = ModelYaml.read(draft.weights.trained, parsers, draft.input_numbers)
    return replace(draft, model_yaml=model_yaml, known_misfits=len(draft.weights.trained.width_mismatches())), notes


def write_yaml(draft: Draft) -> None:
    """Update the yaml that the networks embed. Raise if a row that described its layer no longer can."""
    if not draft.model_yaml:
        return
    config = draft.model_yaml.to_config(draft.weights.trained)
    for network in draft.weights:
        if key := network.yaml_key:
            setattr(network.root, key, deepcopy(config))
