"""Initialising the modules that the original lacks as near the identity as they can be while they still learn.

With its last weights at zero, a residual block is the identity, and a gate such as SE's scales by a constant. A plain
block can only copy its channels through its activations, which is exact for ReLU.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from yolosurgery.data import probes
from yolosurgery.graph.channels import ChannelTrace
from yolosurgery.model.copies import eval_copy, trainable_copy
from yolosurgery.model.network import Network
from yolosurgery.model.probing import seeded_noise
from yolosurgery.nn.block import Block, ConvBlock, batch_norm_of, catch_model_errors
from yolosurgery.nn.bottlenecks import C3, Bottleneck
from yolosurgery.nn.convs import Conv, conv_blocks
from yolosurgery.nn.stock import kind_of
from yolosurgery.nn.torch_layers import batch_norms_in

_BIAS_BEFORE_RELU = 1e-7  # ReLU has no gradient at zero
_LEAST_GAIN = 0.01  # that consumers are rescaled for


class IdentityInit(NamedTuple):
    """How the new modules start, by module name."""

    gains: dict[str, float]  # of each new module that now only scales its input
    identity_norms: set[str]  # the BatchNorms of blocks that copy their channels, which must leave values unchanged


def _find_new_modules(module: Block, name: str, transferred: Collection[str]) -> Iterator[tuple[str, Block]]:
    """Yield the outermost blocks that have parameters, none of which is among the `transferred` tensors."""
    is_container = isinstance(module, nn.Sequential | nn.ModuleList)
    parameter_names = [f"{name}.{key}" for key, _ in module.named_parameters()]
    if parameter_names and not is_container and not any(key in transferred for key in parameter_names):
        yield name, module
        return
    for key, child in module.named_children():
        yield from _find_new_modules(child, f"{name}.{key}", transferred)


def _find_last_weighted_modules(block: Block, x: Tensor) -> list[str]:
    """Return the names of the modules with weights whose outputs reach the block's through no other weights."""
    copy = trainable_copy(block).eval().requires_grad_(False)
    leaves: dict[str, list[Tensor]] = {}

    def detach_output(name: str, module: Block, inputs: Any, output: Any) -> Tensor | None:
        """Make an output a leaf of the autograd graph, so that no gradient passes to the modules before."""
        if not isinstance(output, Tensor):
            return None
        leaf = output.detach().requires_grad_()
        leaves.setdefault(name, []).append(leaf)
        return leaf.clone()

    for name, module in copy.named_modules():
        if module._parameters.get("weight") is not None:
            module.register_forward_hook(partial(detach_output, name))
    with torch.enable_grad():
        result = copy(x.clone())
        if isinstance(result, Tensor) and result.requires_grad:
            result.sum().backward()
    return [name for name, outputs in leaves.items() if any(leaf.grad is not None for leaf in outputs)]


def _zero_modules(block: Block, names: list[str]) -> None:
    has_relu = any(isinstance(module, nn.ReLU | nn.ReLU6) for module in block.modules())
    for name in names:
        module = block.get_submodule(name)
        module.weight.zero_()
        if module._parameters.get("bias") is not None:
            module.bias.fill_(_BIAS_BEFORE_RELU if has_relu else 0.0)


def _try_zero_init(block: Block, input_shape: torch.Size) -> float | None:
    """Zero a block's last weights if it then only scales its input, and return that gain. Otherwise, return None."""
    x = seeded_noise(input_shape)
    last_modules = _find_last_weighted_modules(block, x)
    trial = trainable_copy(block).eval()
    _zero_modules(trial, last_modules)
    y = trial(x.clone())
    if not isinstance(y, Tensor) or y.shape != x.shape:
        return None
    gain = round(float((y * x).sum() / (x * x).sum()), 5)  # by least squares
    if gain < _LEAST_GAIN or not torch.allclose(y, gain * x, atol=1e-4):
        return None
    _zero_modules(block, last_modules)
    return gain


def _set_dirac_kernel(conv: ConvBlock, first_input: int) -> None:
    """Make a Conv's first filters copy its input channels from `first_input` on. Any further filters stay random."""
    weight = conv.conv.weight
    out_channels, in_channels, height, width = weight.shape
    filters = torch.arange(max(min(out_channels, in_channels - first_input), 0))
    weight[filters] = 0
    weight[filters, filters + first_input, height // 2, width // 2] = 1


def _try_dirac_init(block: Block) -> list[Block]:
    """Make a stock Conv, Bottleneck or C3 copy its channels, if it has room for them.

    Return the BatchNorms that then must leave values unchanged, which are none if the block was left as it was.
    """
    kind = kind_of(block)
    convs = list(conv_blocks(block))
    if kind not in (Conv, Bottleneck, C3) or any(conv.conv.groups > 1 or not batch_norm_of(conv) for conv in convs):
        return []
    last = block.cv3 if kind is C3 else convs[-1]
    if convs[0].conv.in_channels > last.conv.out_channels:
        return []
    residual_blocks = [module for module in block.modules() if kind_of(module) is Bottleneck and module.add]
    for bottleneck in residual_blocks:
        _zero_modules(bottleneck, ["cv2.bn"])
    in_residual_blocks = {child for bottleneck in residual_blocks for child in bottleneck.children()}
    copying_convs = [conv for conv in convs if conv not in in_residual_blocks]
    for conv in copying_convs:
        is_bypass = kind is C3 and conv is block.cv2  # which takes the channels after those of cv1
        _set_dirac_kernel(conv, first_input=len(block.cv1.conv.weight) if is_bypass else 0)
    return [conv.bn for conv in copying_convs]


def initialise_new_modules(network: Network, transferred: Collection[str], trace: ChannelTrace) -> IdentityInit:
    """Initialise, in place, each block before the head that has none of the `transferred` tensors."""
    gains = {}
    identity_norms = set()
    for index, layer in enumerate(network.layers[:-1]):
        for name, block in _find_new_modules(layer, f"model.{index}", transferred):
            gain = None
            if name in trace.input_shapes:
                with catch_model_errors(f"The new {name} cannot be run on its own"):
                    gain = _try_zero_init(block, trace.input_shapes[name])
            if gain:
                gains[name] = gain
            else:
                identity_norms.update(_try_dirac_init(block))
    return IdentityInit(gains, {name for name, module in network.root.named_modules() if module in identity_norms})


def calibrate_norms(
    network: Network, transferred_channels: Mapping[str, list[int]], identity_norms: Collection[str]
) -> None:
    """Set each BatchNorm's statistics to those of the sample photos, in place, but for its transferred channels.

    So a new channel has the same scale in eval mode as in training, and a block that copies does so in both.
    """

    def calibrate(name: str, norm: Block, inputs: tuple[Tensor, ...]) -> None:
        is_new = torch.ones(norm.num_features, dtype=torch.bool)
        is_new[transferred_channels.get(name, [])] = False
        by_channel = inputs[0].movedim(1, 0).flatten(1)
        variance, mean = torch.var_mean(by_channel, 1, correction=0)
        variance += variance.mean() / 10  # a few photos leave some channels nearly constant
        norm.running_mean[is_new] = mean[is_new]
        norm.running_var[is_new] = variance[is_new]
        if name in identity_norms:
            norm.weight[:] = (variance + norm.eps).sqrt()
            norm.bias[:] = mean

    copy = eval_copy(network.root)  # which shares the network's tensors
    batch_norms = set(batch_norms_in(copy))
    with ExitStack() as hooks, catch_model_errors("The edited model cannot be run"):
        for name, module in copy.named_modules():
            if module in batch_norms:
                hooks.enter_context(module.register_forward_pre_hook(partial(calibrate, name)))
        copy(probes.make_photo_batch(network.channels, network.size_multiple))
