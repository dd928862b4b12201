"""Making a checkpoint from a bare state dict and the yaml that it was trained with."""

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
from yolosurgery.errors import InputError, format_count
from yolosurgery.flags import flag
from yolosurgery.model.copies import eval_copy
from yolosurgery.model.network import Network, class_name_list
from yolosurgery.model.probing import isolated_run
from yolosurgery.nn import family
from yolosurgery.nn.activations import IDENTITY, LEGACY_LEAKY_RELU, SILU, Activation
from yolosurgery.nn.block import Block, catch_model_errors
from yolosurgery.nn.bottlenecks import BottleneckCSP
from yolosurgery.nn.convs import conv_blocks
from yolosurgery.nn.stock import kind_of
from yolosurgery.nn.torch_layers import batch_norms_in
from yolosurgery.transfer import architecture
from yolosurgery.transfer.architecture import Config, RepoParser

StateDict = Mapping[str, Tensor]

_FROM_LAYER_INDEX = re.compile(r"(?:^|\.)(\d+\..*)")
_NOT_WEIGHTS = ("num_batches_tracked", "anchor_grid", "total_ops", "total_params")
_USUAL_ACTIVATIONS = (
    SILU,
    LEGACY_LEAKY_RELU,
    Activation.named("ReLU"),
    Activation.named("Hardswish"),
    Activation.named("Mish"),
)
_CLEARLY_WORSE = 1.5  # times the best activation's mismatch with the BatchNorm statistics
_LONGEST_NAME_SHOWN = 80


def _normalise_prefixes(state: StateDict) -> dict[str, Tensor]:
    """Make each name start with `model.INDEX`. Wrappers such as DataParallel put their names before that."""
    normalised = {}
    for name, tensor in state.items():
        match = _FROM_LAYER_INDEX.search(str(name))
        normalised[f"model.{match[1]}" if match else name] = tensor
    return normalised


def _infer_class_count(network: Network, state: StateDict) -> int | None:
    """Return the number of classes that the head's stored biases imply, or None if this head does not show it.

    train.py takes that number from the data set, so the yaml's is often another.
    """
    head = network.head
    if not head.is_detector or not head.holds_convs or head.classes is None:
        return None
    for name, parameter in head.module.named_parameters(prefix=f"model.{len(network.layers) - 1}"):
        if name.endswith("bias") and name in state and state[name].numel() != len(parameter):
            surplus_rows = state[name].numel() - len(parameter)
            return head.classes + surplus_rows // head.candidates_per_cell
    return head.classes


def _fuse_as_stored(network: Network, state: StateDict) -> None:
    """Give the fused form to each Conv block that is fused in the state dict."""
    convs = set(conv_blocks(network.root))
    for name, block in list(network.root.named_modules()):
        if block in convs and f"{name}.conv.bias" in state and f"{name}.bn.weight" not in state:
            block.conv.bias = nn.Parameter(torch.zeros(block.conv.out_channels))
            del block.bn
            family.use_fused_forward(block, "fuseforward" if hasattr(type(block), "fuseforward") else "forward_fuse")


def _only_weights(state: StateDict) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in state.items() if not name.endswith(_NOT_WEIGHTS)}


def _load_strictly(network: Network, state: StateDict) -> None:
    """Load the state dict, or raise InputError if any weight is missing, left over or of another shape."""
    expected = _only_weights(network.root.state_dict())
    stored = _only_weights(state)
    problems = [f"{name} is missing" for name in expected if name not in stored]
    problems += [f"the yaml has no place for {name[:_LONGEST_NAME_SHOWN]}" for name in stored if name not in expected]
    problems += [
        f"{name} is {list(stored[name].shape)}, and the yaml's is {list(tensor.shape)}"
        for name, tensor in expected.items()
        if name in stored and stored[name].shape != tensor.shape
    ]
    if problems:
        raise InputError(
            f"The state dict does not fit the yaml in {format_count(len(problems), 'tensor')}: {problems[0]}. "
            f"{flag('--cfg')} has to be the yaml that it was trained with. Carry the result into an edited one in a "
            "second run."
        )
    batch_counts = {
        name: tensor for name, tensor in state.items() if name.endswith("num_batches_tracked") and tensor.ndim == 0
    }
    network.root.load_state_dict({**stored, **batch_counts}, strict=False, assign=True)
    network.root.requires_grad_(False)


def _measure_norm_mismatch(network: Network, activation: Activation | None = None) -> float:
    """Return how far the sample photos' statistics are from those that the BatchNorms recorded in training.

    If an `activation` is given, the model is run with that one in its Convs.
    """
    copy = eval_copy(network.root)
    if activation:
        for conv in list(conv_blocks(copy)):
            if Activation.of(conv.act) != IDENTITY:
                conv.act = activation.build()
    mismatches = []

    def measure(norm: Block, inputs: tuple[Tensor, ...]) -> None:
        by_channel = inputs[0].movedim(1, 0).flatten(1)
        variance, mean = torch.var_mean(by_channel, 1, correction=0)
        recorded_deviation = (norm.running_var + norm.eps).sqrt()
        mean_error = ((mean - norm.running_mean) / recorded_deviation).abs()
        scale_error = ((variance + norm.eps).sqrt() / recorded_deviation).log().abs()
        mismatches.append(float((mean_error + scale_error).mean().nan_to_num(math.inf)))

    with isolated_run(), ExitStack() as hooks, catch_model_errors("The model of this yaml cannot be run"):
        for norm in batch_norms_in(copy):
            hooks.enter_context(norm.register_forward_pre_hook(measure))
        copy(probes.make_photo_batch(network.channels, network.size_multiple))
    return sum(mismatches)


def _check_activation(network: Network) -> None:
    """Raise InputError if another activation than the yaml's fits the BatchNorm statistics far better.

    No tensor says which activation a model had, and many users change it in their code.
    """
    mismatch = _measure_norm_mismatch(network)
    mismatch_with = {activation: _measure_norm_mismatch(network, activation) for activation in _USUAL_ACTIVATIONS}
    best = min(mismatch_with, key=mismatch_with.__getitem__)
    if mismatch > _CLEARLY_WORSE * mismatch_with[best]:
        raise InputError(
            f"The yaml gives it {network.default_activation}, but its BatchNorm statistics fit {best} far better. "
            f"Add the activation that it was trained with to the yaml, such as `activation: {best.yaml_text}`."
        )


def _restore_csp_activations(network: Network, config: Config) -> None:
    """Give each BottleneckCSP that our parser built the LeakyReLU that it had before v6.0."""
    if not network.is_from_file:
        return
    blocks = [block for block in network.root.modules() if kind_of(block) is BottleneckCSP]
    if blocks and "activation" not in config:
        raise InputError(
            "These weights seem to be from v3.1 or earlier, and nothing in them says which activation they had. Add it "
            "to the yaml: `activation: nn.Hardswish()` for v3.1, `nn.LeakyReLU(0.1)` before, or `nn.SiLU()` after."
        )
    for block in blocks:
        block.act = LEGACY_LEAKY_RELU.build()


def _set_root_attributes(network: Network, stored_names: object) -> None:
    """Give the model the class names, class count and yaml anchors that train.py would have saved with it."""
    head = network.head
    class_count = head.classes or 0
    names = class_name_list(stored_names) or network.names
    if len(names) != class_count:
        names = [str(index) for index in range(class_count)]
    network.root.names = names
    network.root.nc = class_count
    config = dict(network.root.yaml)
    if head.is_anchored:
        config["anchors"] = head.yaml_anchors
    network.root.yaml = config


def build_checkpoint(content: Any, state: StateDict, config: Config, parser: RepoParser | None) -> Checkpoint:
    """Build a yaml's model, load a state dict into it, and return it as a finished checkpoint.

    `content` is all that the file holds, of which `state` is the weights. Without a `parser`, ours builds the model.
    """
    state = _normalise_prefixes(state)
    network = architecture.build_untrained(config, parser)
    class_count = _infer_class_count(network, state)
    if class_count is not None and class_count > 0 and class_count != network.head.classes:
        network = architecture.build_untrained({**config, "nc": class_count}, parser)
    _fuse_as_stored(network, state)
    _load_strictly(network, state)

    head = network.head
    anchor_grid = state.get(f"model.{len(network.layers) - 1}.anchor_grid")
    if anchor_grid is not None and head.anchors is not None and anchor_grid.numel() == head.anchors.numel():
        # Only releases before v6.0 store this, and they decode with it.
        head.set_anchors(anchor_grid.reshape(head.anchors.shape))
        _restore_csp_activations(network, config)
    if "activation" not in config and not network.describe_non_stock():
        _check_activation(network)
    _set_root_attributes(network, content.get("names"))

    notes = ["A state dict has no architecture to check against: the wiring and the activations are the yaml's."]
    if are_placeholders(network.names):
        notes.append("It has no class names either. --rename-class 0=name gives them.")
    entries = {"epoch": -1, "best_fitness": None, "model": network.root, "optimizer": None}
    return Checkpoint(entries, notes=tuple(notes))
