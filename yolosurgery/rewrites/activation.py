"""--act: replace every activation with another. No identity holds: the weights stay, and the model needs training."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from yolosurgery.errors import format_layers
from yolosurgery.graph.edit import Already, Edit, Outcome, Refusal, Site, refuse_non_stock
from yolosurgery.graph.engine import Draft
from yolosurgery.graph.maker import Maker
from yolosurgery.model.copies import clone
from yolosurgery.nn.activations import CROSS_CHANNEL_NAMES, IDENTITY, Activation
from yolosurgery.nn.block import Block, class_name, class_path, layer_blocks
from yolosurgery.nn.bottlenecks import BottleneckCSP
from yolosurgery.nn.class_probes import probe_of
from yolosurgery.nn.convs import Conv, Focus, MixConv2d, conv_blocks
from yolosurgery.nn.stock import as_stock, kind_of
from yolosurgery.nn.yolo_activations import is_activation
from yolosurgery.options import RewriteOptions

_CLASS_OF_FORM = {"relu": "ReLU", "relu6": "ReLU6", "leaky": "LeakyReLU", "hardswish": "Hardswish"}
_DEFAULT_SLOPE = 0.1
_GATES = ("Sigmoid", "Hardsigmoid", "Tanh", "Softplus", "Softsign", "LogSigmoid", "Hardtanh", *CROSS_CHANNEL_NAMES)
_KEPT_AS_GATE = "it gates or weighs"
_KEPT_AS_CUSTOM = "it is the fork's own"
_CSP_NOTE = (
    "BottleneckCSP ignores the yaml for its own activation, so training puts that one back "
    "(SiLU from v6.1, LeakyReLU before). Run --act again on the trained file."
)


class _ActivationSlot(NamedTuple):
    """A child of some module that is an activation."""

    parent: Block
    name: str
    reason_to_keep: str | None = None

    @property
    def act(self) -> Block:
        """The activation that is there now."""
        return self.parent._modules[self.name]


def _is_fork_formula(module: Block) -> bool:
    """Return whether this is a fork's module with no weights, such as a hard sigmoid.

    An activation inside it is part of that formula.
    """
    is_from_torch = class_path(module)[0].startswith("torch.")
    return as_stock(module) is None and not module.state_dict() and not is_from_torch


def _has_activation(module: Block) -> bool:
    """Return whether a module contains an activation, or its code calls one."""
    return any(is_activation(part) or probe_of(part).activation_calls for part in module.modules())


def _is_gate(act: Block) -> bool:
    return Activation.of(act).name in _GATES


def _find_slots(module: Block, is_in_fork_block: bool = False) -> Iterator[_ActivationSlot]:
    """Yield each activation below a module, but for identities."""
    is_in_fork_block = is_in_fork_block or as_stock(module) is None
    for name, child in module._modules.items():
        if child is None or (kind_of(child) and Activation.of(child) == IDENTITY):
            continue
        if is_activation(child):
            is_kept = (is_in_fork_block and _is_gate(child)) or name in probe_of(module).formula_children
            yield _ActivationSlot(module, name, _KEPT_AS_GATE if is_kept else None)
        elif as_stock(child) is None and (name == "act" or (_is_fork_formula(child) and _has_activation(child))):
            yield _ActivationSlot(module, name, _KEPT_AS_CUSTOM)
        else:
            yield from _find_slots(child, is_in_fork_block)


def _replaceable_slots(layer: Block) -> list[_ActivationSlot]:
    if _is_fork_formula(layer):
        return []
    return [slot for slot in _find_slots(layer) if slot.reason_to_keep is None]


def _is_selected(number: int, options: RewriteOptions) -> bool:
    return not options.layers or number in options.layers


def _wanted_activation(options: RewriteOptions) -> Activation:
    name = _CLASS_OF_FORM[options.act or ""]
    if options.act == "leaky":
        return Activation.named(name, float(options.slope or _DEFAULT_SLOPE))
    return Activation.named(name)


def _can_be_yaml_default(site: Site, options: RewriteOptions, wanted: Activation) -> bool:
    """Return whether the yaml's `activation` can become `wanted` without changing a layer that --layers leaves out.

    The row of a Conv or a Focus can name its activation. Every other block takes the yaml's.
    """
    for index, layer in enumerate(site.network.layers):
        if _is_selected(index, options) or kind_of(layer_blocks(layer)[0]) in (Conv, Focus):
            continue
        if any(Activation.of(conv.act) not in (wanted, IDENTITY) for conv in conv_blocks(layer)):
            return False
    return True


def _build(wanted: Activation, make: Maker) -> list[Block]:
    if is_activation(make.layer):
        return [wanted.build()]
    layer = clone(make.layer)
    replacements: dict[Block, Block] = {}  # v7.0 shares one instance among its Convs, and so will the result
    for slot in _replaceable_slots(layer):
        slot.parent._modules[slot.name] = replacements.setdefault(slot.act, wanted.build())
    return [layer]


def plan(site: Site, options: RewriteOptions) -> Outcome:
    """Plan to replace the activations in a layer, or the layer itself if it is one."""
    if not _is_selected(site.original_index, options):
        return None
    layer = site.layer
    wanted = _wanted_activation(options)
    if site.kind is None and list(layer.parameters()) and site.network.is_from_file:
        return refuse_non_stock(site, "it is not stock, so we cannot tell what its activations do")

    if is_activation(layer):
        slots = []
        is_kept = Activation.of(layer).name == IDENTITY.name or _is_gate(layer)
        present = [] if is_kept else [layer]
    else:
        slots = _replaceable_slots(layer)
        present = [slot.act for slot in slots]
    if not present:
        return None
    if all(Activation.of(act) == wanted for act in present):
        return Already(f"the activation is {wanted}")
    if any(kind_of(slot.parent) is MixConv2d and Activation.of(slot.act) != wanted for slot in slots):
        return Refusal("the activation of a MixConv2d is all that tells which release's forward it needs")

    return Edit(
        partial(_build, wanted),
        yaml={"activation": wanted.yaml_text} if _can_be_yaml_default(site, options, wanted) else {},
        summary=("activations", str(wanted)),
        note=_CSP_NOTE if site.kind and issubclass(site.kind, BottleneckCSP) else None,
    )


def _describe_kept(layer: Block) -> Iterator[str]:
    """Yield a phrase for each activation in a layer that --act does not replace."""
    if is_activation(layer):
        if _is_gate(layer):
            yield f"{class_name(layer)}, as {_KEPT_AS_GATE}"
        return
    if _is_fork_formula(layer):
        if _has_activation(layer):
            yield f"{class_name(layer)}, as {_KEPT_AS_CUSTOM}"
        return
    slots = list(_find_slots(layer))
    for slot in slots:
        if slot.reason_to_keep:
            yield f"{class_name(slot.act)}, as {slot.reason_to_keep}"
    inside_slots = {module for slot in slots for module in slot.act.modules()}
    for module in layer.modules():
        if module not in inside_slots:
            for function in sorted(probe_of(module).activation_calls):
                yield f"{function}(), which the code of {class_name(module)} calls"


def notes_on_kept(draft: Draft, options: RewriteOptions) -> list[str]:
    """Return a note for each kind of activation that --act does not replace, with the layers that have it."""
    layers_with: dict[str, list[int]] = {}
    for number, layer in zip(draft.input_numbers, draft.weights.trained.layers, strict=True):
        if not _is_selected(number, options):
            continue
        for phrase in _describe_kept(layer):
            numbers = layers_with.setdefault(phrase, [])
            if number not in numbers:
                numbers.append(number)
    return [f"--act left {phrase} ({format_layers(numbers)})." for phrase, numbers in layers_with.items()]
