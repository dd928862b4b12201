"""Applies a rewrite's edits: to the model and its EMA, their wiring, the optimizer and the yaml."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch

from yolosurgery.errors import ParityError, RequestError
from yolosurgery.flags import Label, flag
from yolosurgery.graph.edit import Already, Edit, Outcome, Plan, Refusal, Site
from yolosurgery.graph.interface import Interface
from yolosurgery.graph.lint import check_wiring
from yolosurgery.graph.optimizer import TrainingState
from yolosurgery.graph.splice import LayerOrigin, Position, lay_out, splice, untouched
from yolosurgery.model.weights import Weights
from yolosurgery.nn.block import class_path, layer_name
from yolosurgery.nn.rows import Dialect
from yolosurgery.nn.stock import stock_kind, structure
from yolosurgery.yamls.model_yaml import ModelYaml


@dataclass(frozen=True)
class Draft:
    """A model on its way through the rewrites. Its layers are swapped in place; no tensor is ever altered."""

    weights: Weights
    places: Sequence[LayerOrigin]  # of its layers, among the input's
    original_names: Sequence[str]
    misfits: int  # layers whose widths do not fit in the input, as in some forks
    model_yaml: ModelYaml | None = None
    training: TrainingState | None = None
    has_weights: bool = True  # False for a yaml
    exact_dtype: torch.dtype | None = torch.float32
    interface: Interface = Interface()

    @classmethod
    def of(cls, weights: Weights, has_weights: bool = True) -> "Draft":
        model = weights.trained
        return cls(weights, untouched(len(model.layers)), model.names, len(model.misfits()), has_weights=has_weights)

    @property
    def numbers(self) -> list[int]:
        """Those that the user knows its layers by."""
        return [place.origin.start for place in self.places]

    @property
    def labels(self) -> list[int | str]:
        """Those numbers, for a report. A layer that was added has none in the input."""
        return [place.origin.start if place.origin else f"{n} of the yaml" for n, place in enumerate(self.places)]

    def layer_map(self, count: int) -> list[list[int]]:
        """For each of the input's `count` layers, those that it has become."""
        return [[new for new, place in enumerate(self.places) if old in place.origin] for old in range(count)]

    def describe(self, index: int) -> str:
        return f"layer {self.labels[index]} ({layer_name(self.weights.trained.layers[index])})"


def survey(draft: Draft, plan: Plan) -> dict[int, Outcome]:
    """What a rewrite says of each layer. Nothing is built or changed."""
    network, numbers, next_free = draft.weights.trained, draft.numbers, 0
    outcomes: dict[int, Outcome] = {}
    for index, (inputs, _) in enumerate(network.widths()):
        if index < next_free:
            continue
        classes = draft.original_names, draft.interface
        outcome = plan(site := Site(draft.weights, index, numbers[index], inputs[0], draft.has_weights, *classes))
        if isinstance(outcome, Already):
            next_free = index + outcome.covers
        if isinstance(outcome, Edit):
            next_free = index + outcome.replaces
            if outcome.replaces != outcome.becomes and not network.may_be_renumbered:
                outcome = Refusal(
                    f"the layers would be renumbered, and the model's root class {'.'.join(class_path(network.root))} "
                    f"is not stock, so its forward may depend on their numbers. {site.way_out}"
                )
        if outcome is not None:
            outcomes[index] = outcome
    return outcomes


def _fits_both(weights: Weights, index: int, outcome: Outcome) -> bool:
    """Whether the layers that an outcome speaks of are the same blocks in the EMA, for which nobody planned."""
    indices = [*range(index, index + outcome.replaces), *outcome.readers] if isinstance(outcome, Edit) else [index]
    return not weights.raw or all(
        (stock_kind(one), structure(one)) == (stock_kind(other), structure(other))
        for one, other in ((weights.raw.layers[n], weights.predicting.layers[n]) for n in indices)
    )


def accepted(draft: Draft, outcomes: dict[int, Outcome], label: Label) -> dict[int, Edit]:
    """The edits of a survey. Raises if any layer refuses."""
    for index, outcome in outcomes.items():
        if isinstance(outcome, Refusal):
            raise RequestError(f"{label.for_error} cannot be applied to {draft.describe(index)}: {outcome.reason}.")
        if not _fits_both(draft.weights, index, outcome):
            raise RequestError(
                f"{label.for_error} fits the model and its EMA differently. Pass {flag('--strip', True)} to keep the "
                "EMA alone."
            )
    return {index: edit for index, edit in outcomes.items() if isinstance(edit, Edit)}


def apply(draft: Draft, edits: dict[int, Edit], label: Label) -> tuple[Draft, list[LayerOrigin]]:
    """Also gives the new layers' places among those just before."""
    for network in draft.weights:
        training = draft.training if network is draft.weights.trained else None
        places = splice(network, edits, draft.numbers, draft.exact_dtype, training, draft.has_weights)
        check_wiring(network)
        if len(misfits := network.misfits()) > draft.misfits:
            raise ParityError(f"After {label.for_error}, {misfits[-1]}. Nothing was written or changed.")
    model_yaml = draft.model_yaml and draft.model_yaml.following([(place.origin[-1], place.is_new) for place in places])
    interface = draft.interface
    for index, edit in edits.items():
        made = (number for number, place in enumerate(places) if place.origin.start == index)
        model_yaml = model_yaml and model_yaml.with_settings(edit.yaml).with_rows(
            dict(zip(made, edit.rows, strict=False))
        )
        interface = interface.then(edit.interface)
    overall = [place.through(draft.places) for place in places]
    return replace(draft, places=overall, model_yaml=model_yaml, interface=interface), places


def rearrange(
    draft: Draft,
    positions: Sequence[Position],
    config: Mapping[Any, Any],
    interface: Interface,
    parsers: Sequence[Dialect],
) -> tuple[Draft, list[str]]:
    """Give a draft that is as it was read a whole other architecture. Also gives notes on its yaml."""
    if not all(_fits_both(draft.weights, index, None) for index in range(len(draft.places))):
        raise RequestError(
            f"The model and its EMA have different blocks. Pass {flag('--strip', True)} to keep the EMA alone."
        )
    for network in draft.weights:
        lay_out(network, positions, draft.exact_dtype, draft.training if network is draft.weights.trained else None)
        check_wiring(network)
        network.root.yaml = deepcopy(dict(config))
    draft = replace(draft, places=[position.place for position in positions], interface=interface)
    model_yaml, notes = ModelYaml.read(draft.weights.trained, parsers, draft.numbers)
    return replace(draft, model_yaml=model_yaml, misfits=len(draft.weights.trained.misfits())), notes


def write_yaml(draft: Draft) -> None:
    """Bring the embedded yaml up to date. Raises if a row that was true can no longer be."""
    if draft.model_yaml:
        config = draft.model_yaml.written(draft.weights.trained)
        for network in draft.weights:
            if key := network.yaml_key:
                setattr(network.root, key, deepcopy(config))
