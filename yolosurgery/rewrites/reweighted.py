"""Other values for a model's tensors, as recovery found them. The layers keep their form."""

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
    for prefix, part in layer.named_modules(prefix=f"model.{index}"):
        for name, old in [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]:
            if (values := tensors.get(f"{prefix}.{name}")) is not None:
                new = torch.empty_like(old).copy_(values)
                # Nothing of the old parameter is left in it, but it takes that one's place in the optimizer.
                is_parameter = name in part._parameters
                setattr(part, name, make.parameter(Derived((old,), torch.zeros_like, new)) if is_parameter else new)
    return [layer]


def plan(site: Site, tensors: Mapping[str, Tensor]) -> Outcome:
    has_some = any(name.startswith(f"model.{site.index}.") for name in tensors)
    return Edit(partial(_build, tensors, site.index)) if has_some else None
