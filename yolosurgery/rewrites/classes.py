"""Keeping some classes, in a given order: the head's output rows for the others are dropped.

Boxes, objectness, mask coefficients and the kept class scores do not depend on those rows. A
classifier's kept logits are unchanged, and its softmax is taken over fewer of them.
"""

from torch import Tensor

from yolosurgery.errors import RequestError
from yolosurgery.graph.edit import Already, Edit, Outcome, Refusal, Site
from yolosurgery.graph.maker import Derived, Maker
from yolosurgery.nn import one_class
from yolosurgery.nn.blocks import Block
from yolosurgery.nn.copies import clone
from yolosurgery.nn.network import ANCHORED_HEADS, CLASSIFIER_HEADS, class_count, class_names
from yolosurgery.nn.stock import why_not_stock
from yolosurgery.options import Request
from yolosurgery.rewrites.class_names import find_class, name_updates

_NOTE = (
    "An object of a dropped class can now take a kept label: a truck that also scored as a car is reported as one. "
    "Check on images that hold the dropped classes."
)
_CLASSIFIER_NOTE = "An image of a dropped class now takes a kept label: the softmax is over the kept classes only."


def _keep_rows(make: Maker, module: Block, rows: list[int]) -> None:
    for name, parameter in list(module.named_parameters()):
        setattr(module, name, make.parameter(Derived((parameter,), lambda tensor: tensor[rows])))
    setattr(module, "out_channels" if hasattr(module, "out_channels") else "out_features", len(rows))


def _build(make: Maker, site: Site, kept: list[int]) -> list[Block]:
    head = clone(site.layer)
    if site.kind in CLASSIFIER_HEADS:
        _keep_rows(make, head._modules.get("linear", head.conv), kept)
        return [head]
    if site.kind in ANCHORED_HEADS:
        columns = [*range(5), *(5 + index for index in kept), *range(5 + head.nc, head.no)]
        for conv in head.m:
            _keep_rows(make, conv, [anchor * head.no + column for anchor in range(head.na) for column in columns])
    else:
        for branch in head.cv3:
            _keep_rows(make, branch[-1], kept)
    head.no, head.nc = head.no - head.nc + len(kept), len(kept)
    return [head]


def plan(site: Site, request: Request) -> Outcome:
    if not site.is_head:
        return None
    network, count, names = site.network, class_count(site.network), class_names(site.network)
    if site.kind is None or count is None:
        return Refusal(f"it is not a stock head ({why_not_stock(site.layer) or 'a part of it is not stock'})")
    if site.kind == "Detect" and "m" not in site.layer._modules:
        return Refusal("v1.0 keeps the head's convolutions as separate layers. Add --target to bring them in")
    if len(names) != count:
        return Refusal(f"it has {count} classes but the model lists {len(names)} names, so they cannot be matched up")
    kept = [find_class(wanted, names) for wanted in request.classes or ()]
    if twice := next((names[index] for index in kept if kept.count(index) > 1), None):
        raise RequestError(f"--classes names {twice!r} twice. Name each class once.")
    if kept == list(range(count)):
        return Already("those are its classes")
    root, yaml = name_updates(network, [names[index] for index in kept])
    root["nc"] = yaml["nc"] = len(kept)
    if len(kept) == 1 and site.kind in ANCHORED_HEADS and site.has_weights:
        root[one_class.MARK] = True
    weights = vars(network).get("class_weights")
    if isinstance(weights, Tensor) and weights.shape == (count,):
        root["class_weights"] = weights[kept]
    shown = ", ".join(names[index] for index in kept) if len(kept) <= 4 else f"{len(kept)} classes"
    summary = f"{count} classes", shown
    note = _CLASSIFIER_NOTE if site.kind in CLASSIFIER_HEADS else _NOTE
    return Edit(
        lambda make: _build(make, site, kept),
        root=root,
        yaml=yaml,
        kept_classes=kept,
        summary=summary,
        note=note if site.has_weights and len(kept) < count else None,
    )
