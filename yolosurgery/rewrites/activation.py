"""Every activation replaced with another. No identity holds: the weights stay, and the model needs training."""

from collections.abc import Iterator
from typing import NamedTuple

from yolosurgery.errors import layer_list
from yolosurgery.graph.edit import Already, Edit, Outcome, Refusal, Site
from yolosurgery.graph.engine import Draft
from yolosurgery.graph.maker import Maker
from yolosurgery.model.copies import clone
from yolosurgery.nn.activations import ACROSS_CHANNELS, IDENTITY, Activation
from yolosurgery.nn.block import Block, class_name, class_path, members
from yolosurgery.nn.bottlenecks import BottleneckCSP
from yolosurgery.nn.class_probes import probe_of
from yolosurgery.nn.convs import Conv, Focus, MixConv2d, conv_blocks
from yolosurgery.nn.stock import as_stock, kind_of
from yolosurgery.nn.yolo_activations import is_activation
from yolosurgery.options import RewriteOptions

_FORMS = {"relu": "ReLU", "relu6": "ReLU6", "leaky": "LeakyReLU", "hardswish": "Hardswish"}
_GATES = ("Sigmoid", "Hardsigmoid", "Tanh", "Softplus", "Softsign", "LogSigmoid", "Hardtanh", *ACROSS_CHANNELS)
_CSP_NOTE = (
    "BottleneckCSP ignores the yaml for its own activation, so training puts that one back "
    "(SiLU from v6.1, LeakyReLU before). Run --act again on the trained file."
)


class _Slot(NamedTuple):
    holder: Block
    name: str
    why_left: str | None = None

    @property
    def act(self) -> Block:
        return self.holder._modules[self.name]


def _is_formula(module: Block) -> bool:
    """A fork's module with no weights, such as a hard sigmoid. An activation inside it is part of that formula."""
    return as_stock(module) is None and not module.state_dict() and not class_path(module)[0].startswith("torch.")


def _slots(module: Block, is_in_a_forks_block: bool = False) -> Iterator[_Slot]:
    is_in_a_forks_block = is_in_a_forks_block or as_stock(module) is None
    for name, child in module._modules.items():
        if child is None or (kind_of(child) and Activation.of(child) == IDENTITY):
            continue
        if is_activation(child):
            is_gate = is_in_a_forks_block and Activation.of(child).name in _GATES
            is_gate = is_gate or name in probe_of(module).in_formulas
            yield _Slot(module, name, "it gates or weighs" if is_gate else None)
        elif as_stock(child) is None and (name == "act" or (_is_formula(child) and _has_activation(child))):
            yield _Slot(module, name, "it is the fork's own")
        else:
            yield from _slots(child, is_in_a_forks_block)


def _has_activation(module: Block) -> bool:
    return any(is_activation(part) or probe_of(part).activations for part in module.modules())


def _replaced(layer: Block) -> list[_Slot]:
    return [] if _is_formula(layer) else [slot for slot in _slots(layer) if slot.why_left is None]


def _is_chosen(number: int, options: RewriteOptions) -> bool:
    return not options.layers or number in options.layers


def _suits_the_yaml(site: Site, options: RewriteOptions, wanted: Activation) -> bool:
    """A Conv's row can name its own activation. The yaml's has to be that of the other blocks."""
    others = (layer for n, layer in enumerate(site.network.layers) if not _is_chosen(n, options))
    blocks = (layer for layer in others if kind_of(members(layer)[0]) not in (Conv, Focus))
    return all(Activation.of(conv.act) in (wanted, IDENTITY) for block in blocks for conv in conv_blocks(block))


def plan(site: Site, options: RewriteOptions) -> Outcome:
    if not _is_chosen(site.original_index, options):
        return None
    wanted = Activation.named(_FORMS[options.act or ""], *[float(options.slope or 0.1)] * (options.act == "leaky"))
    if site.kind is None and list(site.layer.parameters()) and site.network.is_from_file:
        return Refusal(f"it is not stock, so we cannot tell what its activations do. {site.way_out}")
    is_one = is_activation(site.layer) and Activation.of(site.layer).name not in (IDENTITY.name, *_GATES)
    slots = [] if is_activation(site.layer) else _replaced(site.layer)
    acts = [site.layer] if is_one else [slot.act for slot in slots]
    if all(Activation.of(act) == wanted for act in acts):
        return Already(f"the activation is {wanted}") if acts else None
    if any(kind_of(slot.holder) is MixConv2d and Activation.of(slot.act) != wanted for slot in slots):
        return Refusal("the activation of a MixConv2d is all that tells which release's forward it needs")

    def build(make: Maker) -> list[Block]:
        layer = clone(make.layer)
        replacements: dict[Block, Block] = {}  # v7.0 shares one instance among its Convs
        for slot in _replaced(layer):
            slot.holder._modules[slot.name] = replacements.setdefault(slot.act, wanted.build())
        return [wanted.build() if is_one else layer]

    note = _CSP_NOTE if site.kind and issubclass(site.kind, BottleneckCSP) else None
    yaml = {"activation": wanted.spelling} if _suits_the_yaml(site, options, wanted) else {}
    return Edit(build, yaml=yaml, summary=("activations", str(wanted)), note=note)


def _left_in(layer: Block) -> Iterator[str]:
    if is_activation(layer):
        yield from [f"{class_name(layer)}, as it gates or weighs"] * (Activation.of(layer).name in _GATES)
    elif _is_formula(layer):
        yield from [f"{class_name(layer)}, as it is the fork's own"] * _has_activation(layer)
    else:
        slots = list(_slots(layer))
        yield from (f"{class_name(slot.act)}, as {slot.why_left}" for slot in slots if slot.why_left)
        accounted = {part for slot in slots for part in slot.act.modules()}
        for part in layer.modules():
            called = () if part in accounted else sorted(probe_of(part).activations)
            yield from (f"{name}(), which the code of {class_name(part)} calls" for name in called)


def left(draft: Draft, options: RewriteOptions) -> list[str]:
    places: dict[str, dict[int, None]] = {}
    for number, layer in zip(draft.numbers, draft.weights.trained.layers, strict=True):
        for what in _left_in(layer) if _is_chosen(number, options) else ():
            places.setdefault(what, {})[number] = None
    return [f"--act left {what} ({layer_list(list(numbers))})." for what, numbers in places.items()]
