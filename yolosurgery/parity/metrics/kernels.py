"""A quantised graph's kernels against the checkpoint's. Rounding moves a weight by one step at most."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from yolosurgery.backends.runner import Kernel
from yolosurgery.model.network import Network
from yolosurgery.nn.block import norm_of
from yolosurgery.nn.convs import folded
from yolosurgery.nn.stock import as_stock, kind_of
from yolosurgery.nn.torch_layers import BatchNorm2d

_MOST_STEPS = 1.1  # half a step is rounding to the nearest; adaptive rounding may choose the other neighbour
_FP16_STEP = 1e-7  # the graph may have been made from fp16 weights, which hold nothing smaller
_RESEMBLES = 0.5  # a kernel with no counterpart this close belongs to a layer that was rewritten


def _own_kernels(network: Network) -> Iterator[tuple[str, Tensor]]:
    """A fork's block may fold any BatchNorm beside a convolution into it, or none."""
    for path, module in network.root.named_modules():
        beside = [None, *(part for part in module.children() if kind_of(part) is BatchNorm2d)]
        for name, conv in module.named_children():
            if isinstance(conv, torch.nn.Conv2d):
                possible = (
                    [norm_of(module) if name == "conv" else None]
                    if as_stock(module) and type(module) is not torch.nn.Sequential
                    else beside
                )
                for norm in (norm for norm in possible if norm is None or norm.num_features == conv.out_channels):
                    yield f"{path}.{name}", folded(conv, norm)[0].float().cpu()


def _true_scale(weight: Tensor, scale: Tensor) -> Tensor:
    """Quantisers give an all-zero filter a placeholder scale such as 1, under which any weights would round to zero."""
    scale = scale.expand_as(weight)
    is_zero = (weight == 0).flatten(1).all(1)
    return scale.clamp(max=float(scale[~is_zero].max())) if not is_zero.all() else scale


def changed_kernel(network: Network, kernels: Sequence[Kernel]) -> str | None:
    """A sentence on the first of `kernels` that is close to one of the model's, but not its rounding."""
    own = list(_own_kernels(network))
    for weight, step in kernels:
        gaps = [(float((w - weight).norm() / w.norm()), n) for n, (_, w) in enumerate(own) if w.shape == weight.shape]
        gap, nearest = min(gaps, default=(1.0, 0))
        if not gap < _RESEMBLES:
            continue
        name, expected = own[nearest]
        steps = float(((expected - weight).abs() / (_true_scale(weight, step) + _FP16_STEP)).max())
        if steps > _MOST_STEPS:
            return f"The quantised {name} is up to {steps:.3g} steps from the checkpoint's, and rounding explains one."
    return None
