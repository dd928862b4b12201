"""Masks that torch.nn.utils.prune left on a model, as plain zeros in its weights."""

from collections import OrderedDict
from typing import NamedTuple

from torch import Tensor, nn

from yolosurgery.nn.block import Block

NOTE = "The masks of torch.nn.utils.prune were folded into the weights. Training no longer holds those at zero."


class Masked(NamedTuple):
    original: Tensor
    mask: Tensor


def _fold(module: Block, name: str) -> tuple[Tensor, Masked] | None:
    original, mask = module._parameters.get(f"{name}_orig"), module._buffers.get(f"{name}_mask")
    if original is None or mask is None or original.shape != mask.shape or not original.is_floating_point():
        return None
    parameter = nn.Parameter(original.detach() * mask.to(original), original.requires_grad)
    # torch registers a weight before its bias, and a saved optimizer knows them by position.
    others = [(key, value) for key, value in module._parameters.items() if value is not original]
    others.insert(0 if name == "weight" else len(others), (name, parameter))
    module._parameters.clear()
    module._parameters.update(others)
    del module._buffers[f"{name}_mask"]
    vars(module).pop(name, None)
    return parameter, Masked(original, mask)


def fold_masks(model: Block) -> dict[Tensor, Masked]:
    """In place. Gives what each new parameter was made of."""
    made = {}
    for module in model.modules():
        for key, hook in list(module._forward_pre_hooks.items()):
            if folded := _fold(module, str(getattr(hook, "_tensor_name", None))):
                made[folded[0]] = folded[1]
                hooks = module._forward_pre_hooks.items()
                module._forward_pre_hooks = OrderedDict(item for item in hooks if item[0] != key)
    return made
