"""Making recovered weights safe to fine-tune.

Before a BatchNorm, a filter's length does not change what it computes, but it sets how far SGD moves it. A solved
convolution can be a hundred times as touchy as a trained one, and train.py's usual rate would then wreck it.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from yolosurgery.model.copies import stock_blocks, trainable_copy, with_our_forward
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.nn.block import norm_of
from yolosurgery.nn.convs import Conv
from yolosurgery.nn.torch_layers import norms
from yolosurgery.recovery.fused_model import layer_outputs
from yolosurgery.recovery.importance import fisher_gradients
from yolosurgery.recovery.loss import Loss

_TOO_TOUCHY = 4  # times the original, over all Convs
_LARGEST = 1e4  # of a BatchNorm's variance, which fp16 has to hold


def _curvatures(network: Network, batches: Sequence[Tensor]) -> dict[str, float]:
    """Of the loss in train mode, summed over the weights of each Conv that has a BatchNorm."""
    device, seeded = str(batches[0].device), torch.Generator().manual_seed(0)
    model, loss = trainable_copy(network.root, device).eval(), Loss(network.head, device)
    stock = {block.module for block in stock_blocks(model) if isinstance(block, Conv)}
    with_our_forward(model)
    Head(model.model[-1]).stop_decoding(network.head)
    convs = {name: part for name, part in model.named_modules() if part in stock and norm_of(part)}
    for norm in norms(model):
        norm.train()
    totals = dict.fromkeys(convs, 0.0)
    for images in batches if convs else ():
        with torch.enable_grad():
            raw = layer_outputs(model, network.as_fed(images).contiguous())[-1]
            gradients = fisher_gradients(raw, [part.conv.weight for part in convs.values()], loss, seeded)
        for name, gradient in zip(convs, gradients, strict=True):
            totals[name] += float(gradient.square().sum())
    return totals


def steadied(network: Network, original: Network, batches: Sequence[Tensor]) -> dict[str, Tensor]:
    """The tensors to replace, if the model is far touchier than its original. The function stays."""
    known, own = sorted(_curvatures(original, batches).values()), _curvatures(network, batches)
    if not sum(own.values()) > _TOO_TOUCHY * sum(known) > 0:
        return {}
    usual, tensors = known[len(known) * 3 // 4], {}
    for name, curvature in own.items():
        conv, norm = network.root.get_submodule(name).conv, network.root.get_submodule(name).bn
        variance = norm.running_var.float()
        # Curvature falls with the factor's square, but the excess lies in few directions: its root is too little.
        wanted = min(curvature / max(usual, 1e-30), math.sqrt(_LARGEST / max(float(variance.max()), 1e-12)))
        if wanted >= 2:
            factor = 2 ** math.floor(math.log2(wanted))  # a power of two rounds nothing
            correction = ((variance + norm.eps / factor**2) / (variance + norm.eps)).sqrt()
            tensors.update({f"{name}.conv.{key}": factor * tensor.detach() for key, tensor in conv.named_parameters()})
            tensors[f"{name}.bn.weight"] = norm.weight.detach() * correction
            tensors[f"{name}.bn.running_mean"] = norm.running_mean * factor
            tensors[f"{name}.bn.running_var"] = variance * factor**2
    return tensors
