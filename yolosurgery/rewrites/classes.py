"""Keeping some classes in a given order, and adding new ones: rows of the head are dropped, moved or put in.

Boxes, objectness, mask coefficients and the kept class scores do not depend on the other rows. A new class has zero
weights and a low bias, so it is silent, and its gradient is not zero. A classifier's kept logits are unchanged, and its
softmax is taken over other classes.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from yolosurgery.errors import RequestError, counted, some_of
from yolosurgery.flags import flag
from yolosurgery.graph.edit import SEPARATE_CONVS, Already, Edit, Outcome, Refusal, Site
from yolosurgery.graph.interface import Interface
from yolosurgery.graph.maker import Maker, picked
from yolosurgery.model import one_class
from yolosurgery.model.copies import clone
from yolosurgery.model.head import QUIET, Head
from yolosurgery.nn.block import Block
from yolosurgery.nn.stock import recognise
from yolosurgery.options import RewriteOptions
from yolosurgery.rewrites.class_names import find_class, listed_classes, name_updates
from yolosurgery.rewrites.own_head_classes import with_classes

_NOTE = (
    "An object of a dropped class can now take a kept label: a truck that also scored as a car is reported as one. "
    "Check on images that hold the dropped classes."
)
_CLASSIFIER_NOTE = "An image of a dropped class now takes a kept label: the softmax is over the kept classes only."
_TRAINING_NOTE = (
    "A new class finds nothing until it is trained. Train on images that are labelled for the old classes too, "
    "or the model learns that those are background."
)
_BELOW_THE_MEAN = 10.0  # a classifier's new logit, which gives it a share under 5e-5


def _silent_row(name: str, trained: Tensor, head: Head, count: int) -> Tensor:
    if head.task == "classify":  # its logits have no fixed level
        return trained.detach().float().mean(0) - _BELOW_THE_MEAN * (name == "bias")
    prior = math.log(0.6 / (count - 0.99))  # where YOLOv5 starts each class
    return torch.tensor(min(prior, QUIET) if name == "bias" else 0.0)


def _build(make: Maker, sources: Sequence[int | None]) -> list[Block]:
    head = Head(clone(make.layer))
    for module, rows in head.class_rows(sources):
        for name, old in list(module.named_parameters()):
            setattr(module, name, make.parameter(picked(old, rows, _silent_row(name, old, head, len(sources)))))
        setattr(module, "out_channels" if hasattr(module, "out_channels") else "out_features", len(rows))
    head.set_class_count(len(sources))
    return [head.module]


def _names(site: Site) -> list[str] | Refusal:
    """One for each of the head's classes, if those can be changed."""
    head, count, names = site.network.head, site.network.head.classes, site.network.names
    if (site.kind is None and not head.own) or count is None:
        reason = found if isinstance(found := recognise(site.layer), str) else "a part of it is not stock"
        return Refusal(f"it is not a stock head ({reason}). {site.way_out}")
    if not head.has_own_convs:
        return Refusal(SEPARATE_CONVS)
    if len(names) != count and count != 1:
        return Refusal(
            f"it has {counted(count, 'class')} but the model lists {len(names)} names. Leave that option out"
        )
    return names[:count]  # after --single-cls, YOLOv5 labels every box with the first


def _edit(site: Site, sources: Sequence[int | None], names: list[str]) -> Edit | Refusal:
    head, count = site.network.head, site.network.head.classes
    root, yaml = name_updates(site, names)
    root["nc"] = yaml["nc"] = len(sources)
    build = with_classes(head, sources) if head.own else partial(_build, sources=sources)
    if isinstance(build, Refusal):
        return build
    needs_copy = len(sources) == 1 and head.is_anchored and site.has_weights and not head.own
    if needs_copy or one_class.MARK in vars(site.network.root):
        root[one_class.MARK] = needs_copy
    if count == 1 < len(sources) and head.is_anchored and site.has_weights and not head.own:
        root[one_class.WAS_ALONE] = True
    weights = vars(site.network.root).get("class_weights")
    if isinstance(weights, Tensor) and weights.shape == (count,):
        root["class_weights"] = picked(weights, sources, weights.mean()).value()
    shown = ", ".join(names) if len(names) <= 4 else f"{len(names)} classes"
    return Edit(
        build, root=root, yaml=yaml, interface=Interface(sources), summary=(counted(count or 0, "class"), shown)
    )


def plan(site: Site, options: RewriteOptions) -> Outcome:
    if not site.is_head:
        return None
    if isinstance(names := _names(site), Refusal):
        return names
    head, kept = site.network.head, [find_class(one, names) for one in listed_classes(options.classes or (), names)]
    if twice := next((names[index] for index in kept if kept.count(index) > 1), None):
        raise RequestError(f"{flag('--classes')} names {twice!r} twice. Name each class once.")
    kept += [index for index in site.interface.added if index not in kept]
    if kept == list(range(len(names))):
        return Already("those are its classes")
    if set(kept) == set(site.interface.added) and (options.recover or not head.is_anchored):
        return Refusal("it would keep no trained class, and leave nothing to compare. Keep at least one")
    if isinstance(edit := _edit(site, kept, [names[index] for index in kept]), Refusal):
        return edit
    drops_some = site.has_weights and len(kept) < len(names)
    note = (_CLASSIFIER_NOTE if head.task == "classify" else _NOTE) if drops_some else None
    return replace(edit, note=f"{note} {one_class.IN_A_FORKS_HEAD}" if len(kept) == 1 and head.own else note)


def plan_added(site: Site, options: RewriteOptions) -> Outcome:
    if not site.is_head:
        return None
    if isinstance(names := _names(site), Refusal):
        return names
    added = list(options.add_classes or ())
    if names[-len(added) :] == added and options.classes is None:
        return Already("its classes end with those")
    for name in added:
        if name in names:
            advice = "Leave it out" if options.classes is None else f"List it in {flag('--classes')} instead"
            raise RequestError(f"{flag('--add-classes')} names {name!r}, which is class {names.index(name)}. {advice}.")
        if added.count(name) > 1:
            raise RequestError(f"{flag('--add-classes')} names {name!r} twice. Name each class once.")
    if isinstance(edit := _edit(site, [*range(len(names)), *[None] * len(added)], names + added), Refusal):
        return edit
    summary = counted(len(names), "class"), f"{len(names) + len(added)}, ending with {some_of(added, 4)}"
    alike = [(new, old) for new in added for old in names if new.casefold() == old.casefold()]
    notes = [f"The new class {new!r} is another than the trained {old!r}." for new, old in alike[:3]]
    if len(names) == 1 and site.network.head.own and site.has_weights:
        notes.append(one_class.LOWER_IT_YOURSELF)
    return replace(edit, summary=summary, note=" ".join(notes + [_TRAINING_NOTE] * site.has_weights) or None)
