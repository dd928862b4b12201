"""Comparing a quantised graph's convolution weights with the checkpoint's.

Quantisation moves a weight by at most one step, which is the quantisation scale.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.backends.runner import Kernel
from yolosurgery.model.network import Network
from yolosurgery.nn.block import Block, batch_norm_of
from yolosurgery.nn.convs import fuse_conv_bn
from yolosurgery.nn.stock import as_stock, kind_of
from yolosurgery.nn.torch_layers import BatchNorm2d

_MAX_STEPS = 1.1  # half a step is rounding to the nearest; adaptive rounding may choose the other neighbour
_FP16_STEP = 1e-7  # the graph may have been made from fp16 weights, which hold nothing smaller
_MAX_MATCH_ERROR = 0.5  # relative; a kernel with no match this close belongs to a layer that was rewritten


class ChangedKernel(NamedTuple):
    """A convolution whose quantised weights are not a rounding of the checkpoint's."""

    name: str
    steps: float  # the largest difference, in quantisation steps


def _possible_norms(parent: Block, conv_name: str) -> list[Block | None]:
    """Return the BatchNorms that an exporter may have fused into a child convolution, with None for no fusing."""
    if as_stock(parent) and type(parent) is not torch.nn.Sequential:
        return [batch_norm_of(parent) if conv_name == "conv" else None]
    return [None, *(child for child in parent.children() if kind_of(child) is BatchNorm2d)]


def _fused_kernels(network: Network) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and the weights of each convolution, in each way that it may have been fused."""
    for path, parent in network.root.named_modules():
        for name, conv in parent.named_children():
            if not isinstance(conv, torch.nn.Conv2d):
                continue
            for norm in _possible_norms(parent, name):
                if norm is None or norm.num_features == conv.out_channels:
                    yield f"{path}.{name}", fuse_conv_bn(conv, norm)[0].float().cpu()


def _effective_scale(weight: Tensor, scale: Tensor) -> Tensor:
    """Cap the placeholder scale, such as 1, that quantisers give an all-zero filter.

    Any weights round to zero in it.
    """
    scale = scale.expand_as(weight)
    is_zero_filter = (weight == 0).flatten(1).all(1)
    if is_zero_filter.all():
        return scale
    return scale.clamp(max=float(scale[~is_zero_filter].max()))


def find_changed_kernel(network: Network, kernels: Sequence[Kernel]) -> ChangedKernel | None:
    """Return the first of a graph's kernels that is close to one of the model's, but is not its rounding."""
    candidates = list(_fused_kernels(network))
    for weight, scale in kernels:
        errors = [
            (float((expected - weight).norm() / expected.norm()), index)
            for index, (_, expected) in enumerate(candidates)
            if expected.shape == weight.shape
        ]
        error, nearest = min(errors, default=(1.0, 0))
        if not error < _MAX_MATCH_ERROR:
            continue
        name, expected = candidates[nearest]
        steps = float(((expected - weight).abs() / (_effective_scale(weight, scale) + _FP16_STEP)).max())
        if steps > _MAX_STEPS:
            return ChangedKernel(name, steps)
    return None
