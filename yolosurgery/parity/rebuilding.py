"""Whether a repo's own parser, which its train.py rebuilds a model with, still makes the layers from the yaml."""

from collections.abc import Sequence
from copy import deepcopy

from yolosurgery.errors import RunError, ranges
from yolosurgery.model.network import Network
from yolosurgery.model.probing import undisturbed
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block, running
from yolosurgery.nn.yolo_activations import is_activation


def _shapes(layer: Block) -> object:
    return {name: parameter.shape for name, parameter in layer.named_parameters() if ".act." not in f".{name}"}


def _activations(layer: Block) -> object:
    return {Activation.of(part) for part in layer.modules() if is_activation(part)}


_ASPECTS = {_shapes: "other tensors", _activations: "other activations"}


def _rebuilt(network: Network) -> list[Block] | None:
    try:
        with running("its parser fails"), undisturbed():
            return Network(type(network.root)(deepcopy(network.yaml))).layers  # type: ignore[call-arg]
    except (RunError, TypeError):  # its constructor may take other arguments
        return None


def notes_on_rebuilding(old: Network, new: Network, numbers: Sequence[int]) -> list[str]:
    """For live models. There is nothing to say if the parser did not make the old one either."""
    before = _rebuilt(old) if old.yaml and not old.is_fused else None
    held = [aspect for aspect in _ASPECTS if before and list(map(aspect, before)) == list(map(aspect, old.layers))]
    if _shapes not in held:
        return []
    after, lead = _rebuilt(new), "The model predicts rightly, but this repo's train.py rebuilds it from its yaml"
    if after is None or len(after) != len(new.layers):
        return [f"{lead}, and its parser does not read the new rows. To fine-tune, train the loaded model itself."]
    notes = []
    for aspect, what in ((aspect, _ASPECTS[aspect]) for aspect in held):
        if layers := [n for n, a, b in zip(numbers, after, new.layers, strict=True) if aspect(a) != aspect(b)]:
            notes.append(
                f"{lead}, which gives {what} in layers {ranges(layers)}. Change its code before you fine-tune."
            )
    return notes
