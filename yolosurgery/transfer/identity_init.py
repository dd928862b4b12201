"""Starting a block that the original lacks, so that it disturbs as little as it can and still learns.

With its last weights at zero, a residual block is the identity, and a gate such as SE's scales by a constant. A plain
block can only copy its channels through its activations, which is exact for ReLU.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from yolosurgery.data import probes
from yolosurgery.model.copies import eval_copy, trainable_copy
from yolosurgery.model.network import Network
from yolosurgery.model.probing import noise
from yolosurgery.nn.block import Block, norm_of, running
from yolosurgery.nn.bottlenecks import C3, Bottleneck
from yolosurgery.nn.convs import Conv, conv_blocks
from yolosurgery.nn.stock import kind_of
from yolosurgery.nn.torch_layers import norms
from yolosurgery.transfer.flows import Flows

_NUDGE = 1e-7  # ReLU has no gradient at zero


def _newcomers(module: Block, name: str, carried: Collection[str]) -> Iterator[tuple[str, Block]]:
    """The outermost blocks with parameters, none of which has a source."""
    is_container = isinstance(module, nn.Sequential | nn.ModuleList)
    names = [f"{name}.{key}" for key, _ in module.named_parameters()]
    if names and not is_container and not any(key in carried for key in names):
        yield name, module
        return
    for key, child in module.named_children():
        yield from _newcomers(child, f"{name}.{key}", carried)


def _last_weighted(block: Block, x: Tensor) -> list[str]:
    """The modules whose outputs reach the block's with no other weights between."""
    copy = trainable_copy(block).eval().requires_grad_(False)
    outputs: dict[str, list[Tensor]] = {}

    def cut(name: str, module: Block, inputs: Any, output: Any) -> Tensor | None:
        if not isinstance(output, Tensor):
            return None
        outputs.setdefault(name, []).append(start := output.detach().requires_grad_())
        return start.clone()

    for name, part in copy.named_modules():
        if part._parameters.get("weight") is not None:
            part.register_forward_hook(partial(cut, name))
    with torch.enable_grad():
        if isinstance(result := copy(x.clone()), Tensor) and result.requires_grad:
            result.sum().backward()
    return [name for name, starts in outputs.items() if any(start.grad is not None for start in starts)]


def _zero(block: Block, names: list[str]) -> None:
    has_relu = any(isinstance(part, nn.ReLU | nn.ReLU6) for part in block.modules())
    for part in map(block.get_submodule, names):
        part.weight.zero_()
        if part._parameters.get("bias") is not None:
            part.bias.fill_(_NUDGE * has_relu)


def _gain_when_zeroed(block: Block, shape: torch.Size) -> float | None:
    """Zeroes its last weights, if it then only scales its input."""
    x, trial = noise(shape), trainable_copy(block).eval()
    _zero(trial, names := _last_weighted(block, x))
    y = trial(x.clone())
    if not isinstance(y, Tensor) or y.shape != x.shape:
        return None
    gain = round(float((y * x).sum() / (x * x).sum()), 5)
    if gain < 0.01 or not torch.allclose(y, gain * x, atol=1e-4):
        return None
    _zero(block, names)
    return gain


def _copying(block: Block) -> list[Block]:
    """Makes a plain block copy its channels, if it has room for them. Gives the BatchNorms that then must not act."""
    kind, convs = kind_of(block), list(conv_blocks(block))
    if kind not in (Conv, Bottleneck, C3) or any(unit.conv.groups > 1 or not norm_of(unit) for unit in convs):
        return []
    last = block.cv3 if kind is C3 else convs[-1]
    if convs[0].conv.in_channels > last.conv.out_channels:
        return []
    shortcuts = [part for part in block.modules() if kind_of(part) is Bottleneck and part.add]
    for bottleneck in shortcuts:
        _zero(bottleneck, ["cv2.bn"])
    convs = [unit for unit in convs if not any(unit in part.children() for part in shortcuts)]
    for unit in convs:
        weight, first = unit.conv.weight, len(block.cv1.conv.weight) if kind is C3 and unit is block.cv2 else 0
        rows = torch.arange(max(min(len(weight), weight.shape[1] - first), 0))
        weight[rows] = 0
        weight[rows, rows + first, weight.shape[2] // 2, weight.shape[3] // 2] = 1
    return [unit.bn for unit in convs]


def settle(network: Network, carried: Collection[str], flows: Flows) -> tuple[dict[str, float], set[str]]:
    """In place. Gives the gain of each block that now only scales, and the BatchNorms that must not act."""
    gains, transparent = {}, []
    for index, layer in enumerate(network.layers[:-1]):
        for name, block in _newcomers(layer, f"model.{index}", carried):
            with running(f"The new {name} cannot be run on its own"):
                gain = _gain_when_zeroed(block, flows.inputs[name]) if name in flows.inputs else None
            gains.update({name: gain} if gain else {})
            transparent += [] if gain else _copying(block)
    return gains, {name for name, part in network.root.named_modules() if part in transparent}


def calibrate(network: Network, known: Mapping[str, list[int]], transparent: Collection[str]) -> None:
    """In place: each BatchNorm gets the statistics of the sample photos, but for the channels in `known`.

    So a new channel has the same size in eval mode as in training, and a block that copies does so in both.
    """

    def measure(name: str, norm: Block, inputs: tuple[Tensor, ...]) -> None:
        is_new = torch.ones(norm.num_features, dtype=torch.bool)
        is_new[known.get(name, [])] = False
        variance, mean = torch.var_mean(inputs[0].movedim(1, 0).flatten(1), 1, correction=0)
        variance += variance.mean() / 10  # a few photos leave some channels nearly constant
        norm.running_mean[is_new], norm.running_var[is_new] = mean[is_new], variance[is_new]
        if name in transparent:
            norm.weight[:], norm.bias[:] = (variance + norm.eps).sqrt(), mean

    copy = eval_copy(network.root)  # on the same tensors
    batch_norms = set(norms(copy))
    with ExitStack() as hooks, running("The edited model cannot be run"):
        for name, part in copy.named_modules():
            if part in batch_norms:
                hooks.enter_context(part.register_forward_pre_hook(partial(measure, name)))
        copy(probes.photo_batch(network.channels, network.size_step))
