"""Loading the tensors that a recovery trained into a model, as an edit. The layers keep their form."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from yolosurgery.graph.edit import Edit, Outcome, Site
from yolosurgery.graph.maker import Derived, Maker
from yolosurgery.model.copies import clone
from yolosurgery.nn.block import Block


def _build(tensors: Mapping[str, Tensor], index: int, make: Maker) -> list[Block]:
    layer = clone(make.layer)
    for prefix, module in layer.named_modules(prefix=f"model.{index}"):
        for name, old in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            values = tensors.get(f"{prefix}.{name}")
            if values is None:
                continue
            new = torch.empty_like(old).copy_(values)
            if name in module._parameters:
                # Nothing of the old parameter is left in it, but it takes that one's place in the optimizer.
                new = make.parameter(Derived((old,), torch.zeros_like, fresh=new))
            setattr(module, name, new)
    return [layer]


def plan(site: Site, tensors: Mapping[str, Tensor]) -> Outcome:
    """Plan to give a layer its values among `tensors`, which are named as in the model's state dict."""
    if any(name.startswith(f"model.{site.index}.") for name in tensors):
        return Edit(partial(_build, tensors, site.index))
    return None
