"""What a valid model is. Checked after loading and after every rewrite."""

from yolosurgery.errors import InputError
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.network import DETECTION_HEADS, has_stock_root, head_of, sources
from yolosurgery.nn.stock import kind_of
from yolosurgery.safety import limits


def _broken(index: int, what: str) -> InputError:
    return InputError(f"layer {index} {what}. YOLOv5 could not run this model either: get a fresh copy.")


def lint(network: Block) -> None:
    limits.enforce(len(network.model), limits.LAYERS, "the number of layers")
    if not has_stock_root(network):
        return  # its own forward may wire the layers in any way
    saved = {index for index in network.save if type(index) is int}
    for index, layer in enumerate(network.model):
        number, origin = vars(layer).get("i"), vars(layer).get("f")
        if type(number) is not int or number != index:
            raise _broken(index, "is not numbered as its place")
        raw = origin if isinstance(origin, list | tuple) else [origin]
        if not raw or not all(type(source) is int for source in raw):
            raise _broken(index, "does not say which layers it reads")
        for written, source in zip(raw, sources(list(raw), index), strict=True):
            if written != -1 and not 0 <= source < index:
                raise _broken(index, f"reads from layer {written}, which does not come before it")
            if written != -1 and source not in saved:
                raise _broken(index, f"reads from layer {source}, whose output the model does not keep")
    head = head_of(network)
    if kind_of(head) in DETECTION_HEADS:
        if isinstance(head.f, int) or len(head.f) != head.nl:
            raise _broken(head.i, f"has {head.nl} detection levels but another number of inputs")
        if not all(1 <= stride <= 1024 for stride in head.stride.tolist()):
            raise _broken(head.i, "has strides outside 1 to 1024")


def check_same_architecture(model: Block, ema: Block) -> None:
    def outline(network: Block) -> list[object]:
        return [(name, tensor.shape) for name, tensor in network.named_parameters()] + [
            (type(layer), vars(layer).get("f")) for layer in network.model
        ]

    if outline(model) != outline(ema) or has_stock_root(model) != has_stock_root(ema):
        raise InputError("the model and its EMA have different layers. Pass --strip to keep the EMA alone.")
