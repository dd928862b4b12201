"""A quantised graph's kernels against the checkpoint's. Rounding moves a weight by one step at most."""

from collections.abc import Sequence

import torch

from yolosurgery.backends.runner import Kernel
from yolosurgery.model.network import Network
from yolosurgery.nn.block import norm_of
from yolosurgery.nn.convs import folded

_MOST_STEPS = 1.1  # half a step is rounding to the nearest; adaptive rounding may choose the other neighbour
_FP16_STEP = 1e-7  # the graph may have been made from fp16 weights, which hold nothing smaller
_RESEMBLES = 0.5  # a kernel with no counterpart this close belongs to a layer that was rewritten


def changed_kernel(network: Network, kernels: Sequence[Kernel]) -> str | None:
    """A sentence on the first of `kernels` that is close to one of the model's, but not its rounding."""
    own = {
        f"{path}.{name}": folded(conv, norm_of(module) if name == "conv" else None)[0].float().cpu()
        for path, module in network.root.named_modules()
        for name, conv in module.named_children()
        if isinstance(conv, torch.nn.Conv2d)
    }
    for weight, step in kernels:
        gaps = {n: float((w - weight).norm() / w.norm()) for n, w in own.items() if w.shape == weight.shape}
        name = min(gaps, key=lambda name: gaps[name], default=None)
        if name is None or not gaps[name] < _RESEMBLES:
            continue
        steps = float(((own[name] - weight).abs() / (step + _FP16_STEP)).max())
        if steps > _MOST_STEPS:
            return f"The quantised {name} is up to {steps:.3g} steps from the checkpoint's, and rounding explains one."
    return None
