"""--classes and --add-classes: the rows of the head's output layers are dropped, reordered or added.

Boxes, objectness, mask coefficients and the kept class scores do not depend on the other rows. A new class has zero
weights and a low bias, so it is silent, and its gradient is not zero. A classifier's kept logits are unchanged, and its
softmax is taken over other classes.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from yolosurgery.errors import RequestError, format_count, format_names
from yolosurgery.flags import flag
from yolosurgery.graph.edit import (
    Already,
    Build,
    Edit,
    Outcome,
    Refusal,
    Site,
    refuse_non_stock,
    refuse_separate_head_convs,
)
from yolosurgery.graph.interface import Interface
from yolosurgery.graph.maker import Maker, select_entries
from yolosurgery.model import one_class
from yolosurgery.model.copies import clone
from yolosurgery.model.head import SUPPRESSED_LOGIT, Head
from yolosurgery.model.network import DROP_OPTION_ADVICE
from yolosurgery.nn.block import Block
from yolosurgery.nn.stock import recognise
from yolosurgery.options import RewriteOptions
from yolosurgery.rewrites.class_names import find_class, plan_name_updates, split_class_list
from yolosurgery.rewrites.fork_head_classes import plan_fork_head

_DETECTOR_NOTE = (
    "An object of a dropped class can now take a kept label: a truck that also scored as a car is reported as one. "
    "Check on images that hold the dropped classes."
)
_CLASSIFIER_NOTE = "An image of a dropped class now takes a kept label: the softmax is over the kept classes only."
_TRAINING_NOTE = (
    "A new class finds nothing until it is trained. Train on images that are labelled for the old classes too, "
    "or the model learns that those are background."
)
_LOGIT_MARGIN = 10.0  # of a classifier's new logit below the mean, which gives it a probability under 5e-5
_MOST_NAMES_SHOWN = 4
_MOST_CASE_NOTES = 3


def _new_class_row(name: str, trained: Tensor, head: Head, class_count: int) -> Tensor:
    """Return the values of a new class in the output layer's parameter `name`, "weight" or "bias"."""
    if head.task == "classify":  # its logits have no fixed level
        mean_row = trained.detach().float().mean(0)
        return mean_row - _LOGIT_MARGIN if name == "bias" else mean_row
    prior = math.log(0.6 / (class_count - 0.99))  # where YOLOv5 starts each class
    return torch.tensor(min(prior, SUPPRESSED_LOGIT) if name == "bias" else 0.0)


def _build(make: Maker, old_classes: Sequence[int | None]) -> list[Block]:
    """Build a stock head with other classes. `old_classes` has the present index of each, or None if it is new."""
    head = Head(clone(make.layer))
    for module, rows in head.class_rows(old_classes):
        for name, trained in list(module.named_parameters()):
            filler = _new_class_row(name, trained, head, len(old_classes))
            setattr(module, name, make.parameter(select_entries(trained, rows, filler)))
        width_attribute = "out_channels" if hasattr(module, "out_channels") else "out_features"
        setattr(module, width_attribute, len(rows))
    head.set_class_count(len(old_classes))
    return [head.module]


def _refuse_head(site: Site) -> Refusal | None:
    """Return a refusal if this head's classes cannot be changed."""
    head = site.network.head
    if (site.kind is None and not head.fork_probe) or head.classes is None:
        recognised = recognise(site.layer)
        difference = recognised if isinstance(recognised, str) else "a part of it is not stock"
        return refuse_non_stock(site, f"it is not a stock head ({difference})")
    if not head.holds_convs:
        return refuse_separate_head_convs()
    name_count = len(site.network.names)
    if head.classes not in (name_count, 1):
        return Refusal(
            f"it has {format_count(head.classes, 'class')} but the model lists {name_count} names", DROP_OPTION_ADVICE
        )
    return None


def _head_class_names(site: Site) -> list[str]:
    """Return one name for each of the head's classes. After --single-cls, YOLOv5 labels every box with the first."""
    return site.network.names[: site.network.head.classes]


def _one_class_marks(site: Site, class_count: int) -> dict[str, Any]:
    """Return the attributes that record whether the model now has one class, or was trained with one."""
    head = site.network.head
    is_stock_anchored = head.is_anchored and site.has_weights and not head.fork_probe
    needs_training_copy = class_count == 1 and is_stock_anchored
    marks = {}
    if needs_training_copy or one_class.KEPT_ONE_CLASS in vars(site.network.root):
        marks[one_class.KEPT_ONE_CLASS] = needs_training_copy
    if head.classes == 1 and class_count > 1 and is_stock_anchored:
        marks[one_class.HAD_ONE_CLASS] = True
    return marks


def _plan_build(head: Head, old_classes: Sequence[int | None]) -> Build | Refusal:
    if head.fork_probe:
        return plan_fork_head(head, old_classes)
    return lambda make: _build(make, old_classes)


def _plan_new_classes(site: Site, old_classes: Sequence[int | None], names: list[str]) -> Edit | Refusal:
    """Plan to give the model these classes. `old_classes` has the present index of each, or None if it is new."""
    head = site.network.head
    root, yaml = plan_name_updates(site, names)
    build = _plan_build(head, old_classes)
    if isinstance(build, Refusal):
        return build
    root["nc"] = yaml["nc"] = len(old_classes)
    root.update(_one_class_marks(site, len(old_classes)))
    class_weights = vars(site.network.root).get("class_weights")
    if isinstance(class_weights, Tensor) and class_weights.shape == (head.classes,):
        root["class_weights"] = select_entries(class_weights, old_classes, class_weights.mean()).value()
    before = format_count(head.classes or 0, "class")
    after = ", ".join(names) if len(names) <= _MOST_NAMES_SHOWN else f"{len(names)} classes"
    return Edit(build, root=root, yaml=yaml, interface=Interface(old_classes), summary=(before, after))


def plan_selection(site: Site, options: RewriteOptions) -> Outcome:
    """Plan --classes: keep the listed classes in that order, and then any that --add-classes has just added."""
    if not site.is_head:
        return None
    if refusal := _refuse_head(site):
        return refusal
    head = site.network.head
    names = _head_class_names(site)
    kept = [find_class(wanted, names) for wanted in split_class_list(options.classes or (), names)]
    if repeated := next((names[index] for index in kept if kept.count(index) > 1), None):
        raise RequestError(f"{flag('--classes')} names {repeated!r} twice. Name each class once.")
    kept += [index for index in site.interface.added_classes if index not in kept]
    if kept == list(range(len(names))):
        return Already("those are its classes")
    if set(kept) == set(site.interface.added_classes) and (options.recover or not head.is_anchored):
        return Refusal("it would keep no trained class, and leave nothing to compare", "Keep at least one")

    edit = _plan_new_classes(site, kept, [names[index] for index in kept])
    if isinstance(edit, Refusal):
        return edit
    note = None
    if site.has_weights and len(kept) < len(names):
        note = _CLASSIFIER_NOTE if head.task == "classify" else _DETECTOR_NOTE
    if len(kept) == 1 and head.fork_probe:
        note = f"{note} {one_class.FORK_ONE_CLASS_NOTE}"
    return replace(edit, note=note)


def _check_names_are_new(added: list[str], names: list[str], options: RewriteOptions) -> None:
    for name in added:
        if name in names:
            advice = "Leave it out" if options.classes is None else f"List it in {flag('--classes')} instead"
            raise RequestError(f"{flag('--add-classes')} names {name!r}, which is class {names.index(name)}. {advice}.")
        if added.count(name) > 1:
            raise RequestError(f"{flag('--add-classes')} names {name!r} twice. Name each class once.")


def _notes_on_added(site: Site, added: list[str], names: list[str]) -> list[str]:
    notes = [
        f"The new class {new!r} is not the same as the trained {old!r}."
        for new in added
        for old in names
        if new.casefold() == old.casefold()
    ][:_MOST_CASE_NOTES]
    if site.has_weights:
        if len(names) == 1 and site.network.head.fork_probe:
            notes.append(one_class.FORK_SATURATED_BIAS_NOTE)
        notes.append(_TRAINING_NOTE)
    return notes


def plan_addition(site: Site, options: RewriteOptions) -> Outcome:
    """Plan --add-classes: append silent classes to the head."""
    if not site.is_head:
        return None
    if refusal := _refuse_head(site):
        return refusal
    names = _head_class_names(site)
    added = list(options.add_classes or ())
    if names[-len(added) :] == added and options.classes is None:
        return Already("its classes end with those")
    _check_names_are_new(added, names, options)

    old_classes = [*range(len(names)), *[None] * len(added)]
    edit = _plan_new_classes(site, old_classes, names + added)
    if isinstance(edit, Refusal):
        return edit
    before = format_count(len(names), "class")
    after = f"{len(old_classes)}, ending with {format_names(added, _MOST_NAMES_SHOWN)}"
    return replace(edit, summary=(before, after), note=" ".join(_notes_on_added(site, added, names)) or None)
