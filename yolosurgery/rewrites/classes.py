"""Keeping some classes, in a given order: the head's output rows for the others are dropped.

Boxes, objectness, mask coefficients and the kept class scores do not depend on those rows. A
classifier's kept logits are unchanged, and its softmax is taken over fewer of them.
"""

from functools import partial

from torch import Tensor

from yolosurgery.errors import RequestError, counted
from yolosurgery.graph.edit import Already, Edit, Outcome, Refusal, Site
from yolosurgery.graph.maker import Derived, Maker
from yolosurgery.model import one_class
from yolosurgery.model.copies import clone
from yolosurgery.model.head import Head
from yolosurgery.nn.block import Block
from yolosurgery.nn.stock import recognise
from yolosurgery.options import Request
from yolosurgery.rewrites.class_names import find_class, listed_classes, name_updates
from yolosurgery.rewrites.own_head_classes import narrowing

_NOTE = (
    "An object of a dropped class can now take a kept label: a truck that also scored as a car is reported as one. "
    "Check on images that hold the dropped classes."
)
_CLASSIFIER_NOTE = "An image of a dropped class now takes a kept label: the softmax is over the kept classes only."


def _keep_rows(make: Maker, module: Block, rows: list[int]) -> None:
    for name, parameter in list(module.named_parameters()):
        setattr(module, name, make.parameter(Derived((parameter,), lambda tensor: tensor[rows])))
    setattr(module, "out_channels" if hasattr(module, "out_channels") else "out_features", len(rows))


def _build(make: Maker, kept: list[int]) -> list[Block]:
    head = Head(clone(make.layer))
    for module, rows in head.class_rows(kept):
        _keep_rows(make, module, rows)
    head.set_class_count(len(kept))
    return [head.module]


def plan(site: Site, request: Request) -> Outcome:
    if not site.is_head:
        return None
    head, count, names = site.network.head, site.network.head.classes, site.network.names
    if (site.kind is None and not head.own) or count is None:
        reason = found if isinstance(found := recognise(site.layer), str) else "a part of it is not stock"
        return Refusal(f"it is not a stock head ({reason}). {site.way_out}")
    if not head.has_own_convs:
        return Refusal("v1.0 keeps the head's convolutions as separate layers. Add --target to bring them in")
    if len(names) != count:
        return Refusal(f"it has {counted(count, 'class')} but the model lists {len(names)} names. Leave out --classes")
    kept = [find_class(wanted, names) for wanted in listed_classes(request.classes or (), names)]
    if twice := next((names[index] for index in kept if kept.count(index) > 1), None):
        raise RequestError(f"--classes names {twice!r} twice. Name each class once.")
    if kept == list(range(count)):
        return Already("those are its classes")
    root, yaml = name_updates(site, [names[index] for index in kept])
    root["nc"] = yaml["nc"] = len(kept)
    build = narrowing(head, kept) if head.own else partial(_build, kept=kept)
    if isinstance(build, Refusal):
        return build
    if len(kept) == 1 and head.is_anchored and site.has_weights and not head.own:
        root[one_class.MARK] = True
    weights = vars(site.network.root).get("class_weights")
    if isinstance(weights, Tensor) and weights.shape == (count,):
        root["class_weights"] = weights[kept]
    shown = ", ".join(names[index] for index in kept) if len(kept) <= 4 else f"{len(kept)} classes"
    summary, drops_some = (f"{count} classes", shown), site.has_weights and len(kept) < count
    note = (_CLASSIFIER_NOTE if head.task == "classify" else _NOTE) if drops_some else None
    note = f"{note} {one_class.IN_A_FORKS_HEAD}" if len(kept) == 1 and head.own else note
    return Edit(build, root=root, yaml=yaml, kept_classes=kept, summary=summary, note=note)
