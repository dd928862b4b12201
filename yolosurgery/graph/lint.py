"""What a valid model is. Checked after loading and after every rewrite."""

from yolosurgery.errors import InputError
from yolosurgery.flags import flag
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.stock import kind_of
from yolosurgery.safety import limits


def unrunnable_advice() -> str:
    """Return the next step for a model whose layers do not fit together."""
    return f"Stock YOLOv5 could not run this model. If a fork can, pass {flag('--repo')} with the folder of its code."


def _broken(index: int, what: str) -> InputError:
    return InputError(f"layer {index} {what}. {unrunnable_advice()}")


def lint(network: Network) -> None:
    check_wiring(network)
    # A fork may give a stock block's state another forward, and so other widths.
    if network.is_from_file and (misfits := network.misfits()) and not network.unknown_parts():
        raise InputError(f"{misfits[0]}. {unrunnable_advice()}")


def check_wiring(network: Network) -> None:
    layers, head = network.layers, network.head
    limits.enforce(len(layers), limits.LAYERS, "the number of layers")
    if not network.is_wired:
        return  # its own forward may wire the layers in any way
    saved = {index for index in network.root.save if type(index) is int}
    for index, layer in enumerate(layers):
        number, origin = vars(layer).get("i"), vars(layer).get("f")
        if type(number) is not int or number != index:
            raise _broken(index, "is not numbered as its place")
        raw = origin if isinstance(origin, list | tuple) else [origin]
        if not raw or not all(type(source) is int for source in raw):
            raise _broken(index, "does not say which layers it reads")
        for written, source in zip(raw, network.sources(index), strict=True):
            if written != -1 and not 0 <= source < index:
                raise _broken(index, f"reads from layer {written}, which does not come before it")
            if written != -1 and source not in saved:
                raise _broken(index, f"reads from layer {source}, whose output the model does not keep")
            if index and Head(layers[source]).is_detector and kind_of(layer):
                raise _broken(index, f"reads from layer {source}, which gives boxes and no feature map")
    if head.is_detector and head.block:
        if isinstance(head.module.f, int) or len(head.module.f) != head.levels:
            raise _broken(head.module.i, f"has {head.levels} detection levels but another number of inputs")
        if not all(1 <= stride <= 1024 for stride in head.strides):
            raise _broken(head.module.i, "has strides outside 1 to 1024")


def check_same_architecture(weights: Weights) -> None:
    def outline(network: Network) -> object:
        shapes = [(name, tensor.shape) for name, tensor in network.root.named_parameters()]
        return shapes, [(type(layer), vars(layer).get("f")) for layer in network.layers], network.is_wired

    if weights.raw and outline(weights.raw) != outline(weights.predicting):
        raise InputError(
            f"the model and its EMA have different layers. Pass {flag('--strip', True)} to keep the EMA alone."
        )
