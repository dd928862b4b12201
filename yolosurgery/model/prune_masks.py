"""Folding the masks that torch.nn.utils.prune left on a model into plain zeros in its weights."""

from collections import OrderedDict
from typing import NamedTuple

from torch import Tensor, nn

from yolosurgery.nn.block import Block

NOTE = "The masks of torch.nn.utils.prune were folded into the weights. Training no longer holds those at zero."


class MaskedParameter(NamedTuple):
    """The two tensors that torch.nn.utils.prune keeps in place of a parameter."""

    original: Tensor
    mask: Tensor


def _find_masked_parameter(module: Block, name: str) -> MaskedParameter | None:
    original = module._parameters.get(f"{name}_orig")
    mask = module._buffers.get(f"{name}_mask")
    if original is None or mask is None or original.shape != mask.shape or not original.is_floating_point():
        return None
    return MaskedParameter(original, mask)


def _fold_mask(module: Block, name: str, masked: MaskedParameter) -> nn.Parameter:
    """Replace a masked parameter's two tensors with their product, and return that."""
    original, mask = masked
    parameter = nn.Parameter(original.detach() * mask.to(original), original.requires_grad)
    parameters = [(key, value) for key, value in module._parameters.items() if value is not original]
    # torch registers a weight before its bias, and a saved optimizer knows them by position.
    position = 0 if name == "weight" else len(parameters)
    parameters.insert(position, (name, parameter))
    module._parameters.clear()
    module._parameters.update(parameters)
    del module._buffers[f"{name}_mask"]
    vars(module).pop(name, None)
    return parameter


def fold_masks(model: Block) -> dict[Tensor, MaskedParameter]:
    """Fold every pruning mask into its parameter, in place. Return what each new parameter was made from."""
    sources: dict[Tensor, MaskedParameter] = {}
    for module in model.modules():
        for hook_id, hook in list(module._forward_pre_hooks.items()):
            name = str(getattr(hook, "_tensor_name", None))
            masked = _find_masked_parameter(module, name)
            if masked is None:
                continue
            sources[_fold_mask(module, name, masked)] = masked
            other_hooks = [(key, value) for key, value in module._forward_pre_hooks.items() if key != hook_id]
            module._forward_pre_hooks = OrderedDict(other_hooks)
    return sources
