"""Rescaling recovered filters so that they are safe to fine-tune.

Before a BatchNorm, a filter's scale does not change what the model computes, but it sets how far SGD moves it: scaling
the filter by k divides the loss's curvature in its weights by k². A convolution that was solved by least squares can
have a hundred times the curvature of a trained one, and train.py's usual learning rate would then wreck it.

Curvature is measured as the trace of the Fisher information. High-curvature filters are scaled up, and their BatchNorm
is adjusted to match.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from yolosurgery.model.copies import bind_stock_forwards, stock_blocks, trainable_copy
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.nn.block import Block, batch_norm_of
from yolosurgery.nn.convs import Conv
from yolosurgery.nn.torch_layers import batch_norms_in
from yolosurgery.recovery.fused_model import collect_layer_outputs
from yolosurgery.recovery.importance import fisher_gradients
from yolosurgery.recovery.loss import DistillationLoss

_MAX_CURVATURE_RATIO = 4  # of the model's total curvature to the original's
_MAX_VARIANCE = 1e4  # of a BatchNorm's running variance, which fp16 has to hold


def _measure_curvatures(network: Network, batches: Sequence[Tensor]) -> dict[str, float]:
    """Return the loss's curvature in train mode, summed over the weights, for each stock Conv that has a BatchNorm."""
    device = str(batches[0].device)
    generator = torch.Generator().manual_seed(0)
    loss = DistillationLoss(network.head, device)
    model = trainable_copy(network.root, device).eval()
    stock_convs = {block.module for block in stock_blocks(model) if isinstance(block, Conv)}
    bind_stock_forwards(model)
    Head(model.model[-1]).return_raw_outputs(network.head)
    for norm in batch_norms_in(model):
        norm.train()

    weights = {
        name: part.conv.weight for name, part in model.named_modules() if part in stock_convs and batch_norm_of(part)
    }
    if not weights:
        return {}
    curvatures = dict.fromkeys(weights, 0.0)
    for images in batches:
        with torch.enable_grad():
            raw_outputs = collect_layer_outputs(model, network.normalise_input(images).contiguous())[-1]
            gradients = fisher_gradients(raw_outputs, list(weights.values()), loss, generator)
        for name, gradient in zip(weights, gradients, strict=True):
            curvatures[name] += float(gradient.float().square().sum())
    return curvatures


def _scale_filters(name: str, block: Block, factor: int) -> dict[str, Tensor]:
    """Return the tensors of a Conv block whose filters are `factor` times as large, and whose function is the same."""
    norm = block.bn
    variance = norm.running_var.float()
    eps_correction = ((variance + norm.eps / factor**2) / (variance + norm.eps)).sqrt()  # eps does not scale
    tensors = {f"{name}.conv.{key}": factor * tensor.detach() for key, tensor in block.conv.named_parameters()}
    tensors[f"{name}.bn.weight"] = norm.weight.detach() * eps_correction
    tensors[f"{name}.bn.running_mean"] = norm.running_mean * factor
    tensors[f"{name}.bn.running_var"] = variance * factor**2
    return tensors


def rescale_high_curvature_filters(network: Network, original: Network, batches: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return the tensors that rescale the high-curvature filters of `network` without changing its function.

    The result is empty unless the total curvature, measured on `batches` of images, is far above the original's.
    """
    original_curvatures = sorted(_measure_curvatures(original, batches).values())
    curvatures = _measure_curvatures(network, batches)
    allowed_total = _MAX_CURVATURE_RATIO * sum(original_curvatures)
    needs_rescaling = sum(curvatures.values()) > allowed_total > 0
    if not needs_rescaling:
        return {}

    upper_quartile = original_curvatures[len(original_curvatures) * 3 // 4]
    tensors = {}
    for name, curvature in curvatures.items():
        block = network.root.get_submodule(name)
        # Curvature falls with the square of the factor. But the excess lies in a few directions, so its square root
        # would be too small a factor.
        excess = curvature / max(upper_quartile, 1e-30)
        largest_variance = float(block.bn.running_var.float().max())
        max_factor = math.sqrt(_MAX_VARIANCE / max(largest_variance, 1e-12))
        factor = min(excess, max_factor)
        if factor >= 2:
            power_of_two = 2 ** math.floor(math.log2(factor))  # which adds no rounding error
            tensors.update(_scale_filters(name, block, power_of_two))
    return tensors
