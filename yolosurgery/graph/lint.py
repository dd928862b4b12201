"""The structural checks that say what a valid model is. They run after loading and after every rewrite."""

from yolosurgery.errors import InputError
from yolosurgery.flags import flag
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.stock import kind_of
from yolosurgery.safety import limits

_LARGEST_STRIDE = 1024


def unrunnable_advice() -> str:
    """Return the next step for a model whose layers do not fit together."""
    return f"Stock YOLOv5 could not run this model. If a fork can, pass {flag('--repo')} with the folder of its code."


def _layer_error(index: int, problem: str) -> InputError:
    return InputError(f"layer {index} {problem}. {unrunnable_advice()}")


def lint(network: Network) -> None:
    """Raise InputError if a model's wiring is broken, or if a stock file has a layer that does not fit its input."""
    check_wiring(network)
    if not network.is_from_file:
        return
    misfits = network.width_mismatches()
    # A fork may give a stock block's state another forward, and so other widths.
    if misfits and not network.describe_non_stock():
        raise InputError(f"{misfits[0]}. {unrunnable_advice()}")


def check_wiring(network: Network) -> None:
    """Raise InputError unless each layer reads feature maps that come before it, and the head has one on each level."""
    layer_count = len(network.layers)
    limits.enforce(layer_count, limits.LAYERS, "the number of layers")
    if not network.is_wired:
        return  # a fork's forward may wire the layers in any way
    saved_outputs = {index for index in network.root.save if type(index) is int}
    for index in range(layer_count):
        _check_layer_inputs(network, index, saved_outputs)
    _check_head_levels(network.head)


def _check_layer_inputs(network: Network, index: int, saved_outputs: set[int]) -> None:
    layers = network.layers
    layer = layers[index]
    number = vars(layer).get("i")
    if type(number) is not int or number != index:
        raise _layer_error(index, "is not numbered as its place")
    from_field = vars(layer).get("f")
    from_entries = from_field if isinstance(from_field, list | tuple) else [from_field]
    if not from_entries or not all(type(entry) is int for entry in from_entries):
        raise _layer_error(index, "does not say which layers it reads")
    for entry, source in zip(from_entries, network.sources(index), strict=True):
        reads_previous = entry == -1
        if not reads_previous and not 0 <= source < index:
            raise _layer_error(index, f"reads from layer {entry}, which does not come before it")
        if not reads_previous and source not in saved_outputs:
            raise _layer_error(index, f"reads from layer {source}, whose output the model does not keep")
        if index > 0 and Head(layers[source]).is_detector and kind_of(layer):
            raise _layer_error(index, f"reads from layer {source}, which gives boxes and no feature map")


def _check_head_levels(head: Head) -> None:
    if not (head.is_detector and head.block):
        return
    if isinstance(head.module.f, int) or len(head.module.f) != head.levels:
        raise _layer_error(head.module.i, f"has {head.levels} detection levels but another number of inputs")
    if not all(1 <= stride <= _LARGEST_STRIDE for stride in head.strides):
        raise _layer_error(head.module.i, f"has strides outside 1 to {_LARGEST_STRIDE}")


def _architecture_of(network: Network) -> object:
    """Return a value that is equal for two models with the same parameter shapes, layer classes and wiring."""
    shapes = [(name, tensor.shape) for name, tensor in network.root.named_parameters()]
    layers = [(type(layer), vars(layer).get("f")) for layer in network.layers]
    return shapes, layers, network.is_wired


def check_same_architecture(weights: Weights) -> None:
    """Raise InputError if the model and its EMA have different layers."""
    if weights.non_ema and _architecture_of(weights.non_ema) != _architecture_of(weights.predicting):
        raise InputError(
            f"the model and its EMA have different layers. Pass {flag('--strip', True)} to keep the EMA alone."
        )
