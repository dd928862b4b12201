"""A bare state dict and the yaml that it was trained with, as a checkpoint."""

import math
import re
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from yolosurgery.checkpoint.checkpoint import Checkpoint
from yolosurgery.data import probes
from yolosurgery.data.class_names import are_placeholders
from yolosurgery.errors import InputError, counted
from yolosurgery.flags import flag
from yolosurgery.model.copies import eval_copy
from yolosurgery.model.network import Network, listed_names
from yolosurgery.model.probing import undisturbed
from yolosurgery.nn import family
from yolosurgery.nn.activations import IDENTITY, OLD_LEAKY, SILU, Activation
from yolosurgery.nn.block import Block, running
from yolosurgery.nn.bottlenecks import BottleneckCSP
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.stock import kind_of
from yolosurgery.nn.torch_layers import norms
from yolosurgery.transfer import architecture
from yolosurgery.transfer.architecture import Config, OwnParser

State = Mapping[str, Tensor]
_NOT_WEIGHTS = ("num_batches_tracked", "anchor_grid", "total_ops", "total_params")
_USUAL_ACTIVATIONS = (
    SILU,
    OLD_LEAKY,
    Activation.named("ReLU"),
    Activation.named("Hardswish"),
    Activation.named("Mish"),
)
_CLEARLY_WORSE = 1.5


def _unprefixed(state: State) -> dict[str, Tensor]:
    """Wrappers such as DataParallel put their own names before `model.0`."""
    found = (re.search(r"(?:^|\.)(\d+\..*)", str(name)) for name in state)
    return {f"model.{match[1]}" if match else name: t for match, (name, t) in zip(found, state.items(), strict=True)}


def _classes(network: Network, state: State) -> int | None:
    """train.py takes their number from the data set, so the yaml's is often another."""
    head = network.head
    if not head.is_detector or not head.has_own_convs or head.classes is None:
        return None
    biases = head.module.named_parameters(prefix=f"model.{len(network.layers) - 1}")
    surplus = (state[name].numel() - len(p) for name, p in biases if name.endswith("bias") and name in state)
    return head.classes + next(filter(None, surplus), 0) // head.candidates_per_cell


def _fuse_as(network: Network, state: State) -> None:
    convs = set(conv_blocks(network.root))
    for name, unit in list(network.root.named_modules()):
        if unit in convs and f"{name}.conv.bias" in state and f"{name}.bn.weight" not in state:
            unit.conv.bias = nn.Parameter(torch.zeros(unit.conv.out_channels))
            del unit.bn
            family.fuse_forward(unit, "fuseforward" if hasattr(type(unit), "fuseforward") else "forward_fuse")


def _load(network: Network, state: State) -> None:
    wanted, stored = (
        {n: t for n, t in s.items() if not n.endswith(_NOT_WEIGHTS)} for s in (network.root.state_dict(), state)
    )
    problems = [f"{name} is missing" for name in wanted if name not in stored]
    problems += [f"the yaml has no place for {name[:80]}" for name in stored if name not in wanted]
    problems += [
        f"{name} is {list(stored[name].shape)}, and the yaml's is {list(tensor.shape)}"
        for name, tensor in wanted.items()
        if name in stored and stored[name].shape != tensor.shape
    ]
    if problems:
        raise InputError(
            f"The state dict does not fit the yaml in {counted(len(problems), 'tensor')}: {problems[0]}. "
            f"{flag('--cfg')} has to be the yaml that it was trained with. Carry the result into an edited one in a "
            "second run."
        )
    counts = {name: t for name, t in state.items() if name.endswith("num_batches_tracked") and not t.ndim}
    network.root.load_state_dict({**stored, **counts}, strict=False, assign=True)
    network.root.requires_grad_(False)


def _surprise(network: Network, activation: Activation | None = None) -> float:
    """How far the sample photos are from what its BatchNorms recorded in training."""
    copy, distances = eval_copy(network.root), []
    for conv in list(conv_blocks(copy)) if activation else ():
        conv.act = activation.build() if activation and Activation.of(conv.act) != IDENTITY else conv.act

    def measure(norm: Block, inputs: tuple[Tensor, ...]) -> None:
        variance, mean = torch.var_mean(inputs[0].movedim(1, 0).flatten(1), 1, correction=0)
        spread = (norm.running_var + norm.eps).sqrt()
        apart = ((mean - norm.running_mean) / spread).abs() + ((variance + norm.eps).sqrt() / spread).log().abs()
        distances.append(float(apart.mean().nan_to_num(math.inf)))

    with undisturbed(), ExitStack() as hooks, running("The model of this yaml cannot be run"):
        for norm in norms(copy):
            hooks.enter_context(norm.register_forward_pre_hook(measure))
        copy(probes.photo_batch(network.channels, network.size_step))
    return sum(distances)


def _check_activation(network: Network) -> None:
    """No tensor says which it is, and many change it in their code. The wrong one shows in the statistics."""
    own, others = _surprise(network), {each: _surprise(network, each) for each in _USUAL_ACTIVATIONS}
    best = min(others, key=others.__getitem__)
    if own > _CLEARLY_WORSE * others[best]:
        raise InputError(
            f"The yaml gives it {network.usual_activation}, but its BatchNorm statistics fit {best} far better. "
            f"Add the activation that it was trained with to the yaml, such as `activation: {best.spelling}`."
        )


def _restore_old_activations(network: Network, config: Config) -> None:
    blocks = [block for block in network.root.modules() if kind_of(block) is BottleneckCSP and network.is_from_file]
    if blocks and "activation" not in config:
        raise InputError(
            "These weights seem to be from v3.1 or earlier, and nothing in them says which activation they had. Add it "
            "to the yaml: `activation: nn.Hardswish()` for v3.1, `nn.LeakyReLU(0.1)` before, or `nn.SiLU()` after."
        )
    for block in blocks:
        block.act = OLD_LEAKY.build()


def checkpoint_of(content: Any, state: State, config: Config, parser: OwnParser | None) -> Checkpoint:
    """`content` is all that the file holds, of which `state` is the weights."""
    state = _unprefixed(state)
    network = architecture.untrained(config, parser)
    if (classes := _classes(network, state)) and classes > 0 and classes != network.head.classes:
        network = architecture.untrained({**config, "nc": classes}, parser)
    _fuse_as(network, state)
    _load(network, state)
    head, grid = network.head, state.get(f"model.{len(network.layers) - 1}.anchor_grid")
    if grid is not None and head.anchors is not None and grid.numel() == head.anchors.numel():  # from before v6.0
        head.set_anchors(grid.reshape(head.anchors.shape))
        _restore_old_activations(network, config)
    if "activation" not in config and not network.unknown_parts():
        _check_activation(network)
    names, count = listed_names(content.get("names")) or network.names, head.classes or 0
    network.root.names = names if len(names) == count else [str(index) for index in range(count)]
    network.root.nc = count
    network.root.yaml = {**network.root.yaml, **({"anchors": head.listed_anchors} if head.is_anchored else {})}
    note = "A state dict has no architecture to check against: the wiring and the activations are the yaml's."
    unnamed = ["It has no class names either. --rename-class 0=name gives them."] * are_placeholders(network.names)
    return Checkpoint(
        {"epoch": -1, "best_fitness": None, "model": network.root, "optimizer": None}, notes=(note, *unnamed)
    )
