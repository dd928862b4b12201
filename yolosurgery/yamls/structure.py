"""The part of a layer that a yaml row decides. Two layers with equal structure take each other's tensors."""

from typing import Any

from torch import nn

from yolosurgery.nn import activations
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.leaves import pair
from yolosurgery.nn.stock import class_name

# ultralytics' classes for these compute the same, and so stand for them in files made for it.
_ALIASES = {
    "DWConv": "Conv",
    "CrossConv": "Bottleneck",
    "C3SPP": "C3",
    "SyncBatchNorm": "BatchNorm2d",
    "NonDynamicallyQuantizableLinear": "Linear",
    **dict.fromkeys(("AnchorDetect", "Segment"), "Detect"),
}
_PAIRS = ("kernel_size", "stride", "padding", "dilation", "output_padding", "scale_factor")
_PLAIN = ("groups", "padding_mode", "mode", "size", "ceil_mode", "d", "gain", "nc", "na", "nl", "num_heads")


def _settings(module: Block) -> list[Any]:
    state = vars(module)
    pairs = [pair(state.get(name)) for name in _PAIRS if "nl" not in state]
    return [*pairs, *(state.get(name) for name in _PLAIN), bool(state.get("add")), state.get("n", 3)]


def structure(module: Block) -> Any:
    """Fusing is looked through, and so are activations that no yaml can set."""
    name = _ALIASES.get(class_name(module), class_name(module))
    if name in activations.NAMES:
        return Activation.of(module)
    if name == "Conv":
        return name, _settings(module.conv), module.conv.weight.shape, structure(module.act)
    if "dfl" in module._modules:  # ultralytics resizes the hidden layers of this head to fit what it loads
        return name, module.nc, [next(level.parameters()).shape[1] for level in module.cv2]
    shapes = {key: value.shape for key, value in module._parameters.items() if value is not None}
    children = {
        key: structure(child)
        for key, child in module._modules.items()
        if child is not None and (key != "act" or isinstance(module, nn.Sequential))
    }
    return name, _settings(module), shapes, children
