"""Every activation replaced with another. No identity holds: the weights stay, and the model needs training."""

from yolosurgery.graph.edit import Already, Edit, Outcome, Refusal, Site
from yolosurgery.graph.maker import Maker
from yolosurgery.model.copies import clone
from yolosurgery.nn.activations import IDENTITY, NAMES, Activation
from yolosurgery.nn.block import Block, class_name
from yolosurgery.nn.bottlenecks import BottleneckCSP
from yolosurgery.nn.convs import MixConv2d
from yolosurgery.nn.stock import kind_of
from yolosurgery.options import Request

_FORMS = {"relu": "ReLU", "leaky": "LeakyReLU", "hardswish": "Hardswish"}
_CSP_NOTE = (
    "BottleneckCSP ignores the yaml for its own activation, so training puts that one back "
    "(SiLU from v6.1, LeakyReLU before). Run --act again on the trained file."
)


def _holders(layer: Block) -> list[Block]:
    """The modules whose `act` is an activation."""
    acts = ((part, part._modules.get("act")) for part in layer.modules())
    return [part for part, act in acts if act is not None and kind_of(act) and Activation.of(act) != IDENTITY]


def plan(site: Site, request: Request) -> Outcome:
    wanted = Activation(_FORMS[request.act or ""], float(request.slope or 0.1) if request.act == "leaky" else 0.0)
    if site.kind is None and list(site.layer.parameters()):
        return Refusal("it is not stock, so we cannot tell where its activations are")
    if class_name(site.layer) in NAMES and Activation.of(site.layer) not in (wanted, IDENTITY):
        return Refusal("it is an activation with a row of its own. Change that row in the yaml")
    holders = _holders(site.layer) if site.kind else []
    stale = [part for part in holders if Activation.of(part.act) != wanted]
    if not stale:
        return Already(f"the activation is {wanted}") if holders else None
    if any(kind_of(part) is MixConv2d for part in stale):
        return Refusal("the activation of a MixConv2d is all that tells which release's forward it needs")

    def build(make: Maker) -> list[Block]:
        layer = clone(make.layer)
        replacements: dict[Block, Block] = {}  # v7.0 shares one instance among its Convs
        for part in _holders(layer):
            part.act = replacements.setdefault(part.act, wanted.build())
        return [layer]

    note = _CSP_NOTE if site.kind and issubclass(site.kind, BottleneckCSP) else None
    return Edit(build, yaml={"activation": wanted.spelling}, summary=("activations", str(wanted)), note=note)
