"""Keeping and adding classes in a fork's own head, wherever its code puts them.

Gradients show which entries of which tensors reach the first class's column and no other. Each further class follows
that one. The narrowed head is then run beside the original, and is used only if it gives the kept columns.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from yolosurgery.errors import RunError
from yolosurgery.graph.edit import Build, Refusal
from yolosurgery.graph.maker import Derived, Maker, picked
from yolosurgery.model.copies import clone, eval_copy, trainable_copy
from yolosurgery.model.head import QUIET, Head
from yolosurgery.model.probing import noise, undisturbed
from yolosurgery.nn.block import Block, running, tensors_in

_COUNTS = re.compile(r"nc|no|no_\w+|\w*classes|channel")


@dataclass(frozen=True)
class _Cut:
    dimension: int
    entries: list[int | None]
    filler: float  # for a new class

    def of(self, tensor: Tensor) -> Derived:
        return picked(tensor, self.entries, torch.tensor(self.filler), self.dimension)


def _entries(size: int, firsts: Sequence[int], count: int, kept: Sequence[int | None]) -> list[int | None]:
    """All but the classes stay in place."""
    dropped = {first + n for first in firsts for n in range(1, count)}
    return [
        None if c is None else n + c for n in range(size) if n not in dropped for c in (kept if n in firsts else [0])
    ]


def _filler(module: Block, name: str) -> float:
    """What is neither a bias nor a kernel is taken for a gain. The judge finds out whether the class is silent."""
    is_kernel = isinstance(module.get_submodule(name.rpartition(".")[0]), nn.Conv2d)
    return QUIET if name.endswith("bias") else 0.0 if is_kernel else 1.0


def _cuts(head: Head, first_class: int, kept: Sequence[int | None]) -> dict[str, _Cut]:
    assert head.own and head.classes
    copy = Head(trainable_copy(head.module).eval())
    names, parameters = zip(*copy.module.named_parameters(), strict=True)
    with torch.enable_grad():
        maps = [level for level in copy.training_outputs(noise(list(head.own.inputs))) if level.ndim == 5]
        weights = noise([level.shape for level in maps])
        columns = sum((level * weight).flatten(0, 3).sum(0) for level, weight in zip(maps, weights, strict=True))
        assert isinstance(columns, Tensor)
        is_first = (torch.arange(len(columns)) == first_class).float()
        reaches = [
            torch.autograd.grad(columns, parameters, mask, True, materialize_grads=True)
            for mask in (is_first, 1 - is_first)
        ]
    cuts = {}
    for name, first, others in zip(names, *reaches, strict=True):
        for dimension, size in enumerate(first.shape):
            ours, theirs = (side.movedim(dimension, 0).reshape(size, -1).any(1) for side in (first, others))
            firsts = (ours & ~theirs).nonzero().flatten().tolist()
            if firsts and firsts[-1] + head.classes <= size:
                cuts[name] = _Cut(dimension, _entries(size, firsts, head.classes, kept), _filler(head.module, name))
    return cuts


def _narrowed(module: Block, cuts: dict[str, _Cut], kept: int, cut: Callable[[Tensor, _Cut], Tensor]) -> Block:
    copy = clone(module)
    classes, columns, anchors = copy.nc, copy.no, copy.na
    counts = {n * (classes + more): n * (kept + more) for n in (anchors, 1) for more in (columns - classes, 5, 0)}
    for prefix, part in copy.named_modules():
        for name, parameter in list(part.named_parameters(recurse=False)):
            if found := cuts.get(f"{prefix}.{name}".lstrip(".")):
                setattr(part, name, cut(parameter, found))
        if isinstance(part, nn.Conv2d):
            part.out_channels = len(part.weight)
        for name, value in vars(part).items():
            if _COUNTS.fullmatch(name) and type(value) is int:
                vars(part)[name] = counts.get(value, value)
    return copy


def _rows(module: Block, features: list[Tensor]) -> Tensor:
    with running("it does not run once it is narrowed"):
        return next(tensors_in(eval_copy(module)([x.clone() for x in features])))


def with_classes(head: Head, kept: Sequence[int | None]) -> Build | Refusal:
    assert head.own and head.classes
    instead = "Let its own train.py make a new head" if None in kept else "Filter the classes after the model instead"
    if head.own.classes_come_last is None:
        return Refusal(
            f"its code treats its {head.extras} extra columns as it treats the classes, so it does not show which "
            f"come first. {instead}"
        )
    first_class = 5 + head.extras * head.own.classes_come_last
    columns = _entries(head.module.no, [first_class], head.classes, kept)
    try:
        with undisturbed(), running("its columns cannot be followed to its weights"):
            cuts, features = _cuts(head, first_class, kept), noise(list(head.own.inputs))
            trial = _narrowed(head.module, cuts, len(kept), lambda tensor, cut: nn.Parameter(cut.of(tensor).value()))
            expected, found = _rows(head.module, features), _rows(trial, features)
    except RunError as error:
        return Refusal(f"{str(error).rstrip('.')}. {instead}")
    old = {place: column for place, column in enumerate(columns) if column is not None}
    is_shaped = found.shape == (*expected.shape[:-1], len(columns))
    if not (is_shaped and torch.allclose(expected[..., list(old.values())], found[..., list(old)], 1e-4, 1e-4)):
        return Refusal(f"its code gives other values once it has other classes. {instead}")
    return partial(_build, cuts, len(kept))


def _build(cuts: dict[str, _Cut], kept: int, make: Maker) -> list[Block]:
    return [_narrowed(make.layer, cuts, kept, lambda tensor, cut: make.parameter(cut.of(tensor)))]
