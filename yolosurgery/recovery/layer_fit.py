"""Refitting one layer: the teacher's is watched at some places, and the student's is solved while it runs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from yolosurgery.nn.block import Block, members
from yolosurgery.nn.bottlenecks import C3
from yolosurgery.nn.full_bottleneck import FullBottleneck
from yolosurgery.nn.stock import kind_of
from yolosurgery.parity.layer_mapping import Span
from yolosurgery.recovery import textbook
from yolosurgery.recovery.fused_model import FusedModel, Positions, at
from yolosurgery.recovery.pupil import DistillationContext
from yolosurgery.recovery.regression import RegressionTarget, fit
from yolosurgery.recovery.textbook import LayerTarget

_PLACES = 32_000
_PATCH_ELEMENTS = 1 << 26


def _only_shifts(module: Block) -> bool:
    """These are not solved for, but their bias takes up any constant that their input has gained."""
    return isinstance(module, nn.Linear | nn.ConvTranspose2d) and module.bias is not None


def _channel_means(module: Block, output: Tensor) -> Tensor:
    return output.float().movedim(-1 if isinstance(module, nn.Linear) else 1, 0).flatten(1).mean(1)


def _fitted_in(model: FusedModel, layers: range) -> dict[str, Block]:
    named = (pair for n in layers for pair in model.root.model[n].named_modules(prefix=f"model.{n}"))
    return {name: part for name, part in named if name in model.units or _only_shifts(part)}


class LayerFit:
    def __init__(self, pupil: DistillationContext, span: Span, saliency: Sequence[Mapping[Any, Tensor]]) -> None:
        """`saliency` is for each batch of the views."""
        self._pupil, self._span, self._saliency = pupil, span, saliency
        self._old, self._new = f"model.{span.old.start}", f"model.{span.new[-1]}"
        self._ours = _fitted_in(pupil.student, span.new)
        self._places: dict[Any, tuple[Positions, Tensor]] = {}  # for each size of feature map, with their weights
        self._outputs: dict[str, tuple[Tensor, Any]] = {}  # of the teacher's units at those, with that size
        self._activated: dict[str, Tensor] = {}  # where that takes the whole map
        self._means: dict[str, Tensor] = {}  # of its other modules
        self._block_input = torch.empty(0)

    @property
    def _is_textbook(self) -> bool:
        is_fresh = isinstance(members(self._pupil.student.root.model[self._span.new[-1]])[0], FullBottleneck)
        return is_fresh and kind_of(self._pupil.teacher.source.layers[self._span.old.start]) is C3

    @property
    def is_possible(self) -> bool:
        """Whether each of its parts has one in the teacher's layer to take after, and that is no narrower."""
        theirs = {
            self._new + name.removeprefix(self._old): p
            for name, p in _fitted_in(self._pupil.teacher, self._span.old).items()
        }
        if not self._ours or self._is_textbook or len(self._span.old) > 1 or list(theirs) != list(self._ours):
            return bool(self._ours) and self._is_textbook
        widths = ((len(part.weight), len(theirs[name].weight), name) for name, part in self._ours.items())
        return all(ours == own or (ours < own and name in self._pupil.student.units) for ours, own, name in widths)

    def _sampled(self, output: Tensor) -> Positions:
        """Places that matter more are likelier, and weigh more only once they are certain."""
        if (size := output.shape[2:]) not in self._places:
            count = min(_PLACES, _PATCH_ELEMENTS // max(part.weight[0].numel() for part in self._ours.values()))
            known = [maps[size] for maps in self._saliency if size in maps]
            weights = torch.cat(known) if known else torch.ones_like(output[:, 0], dtype=torch.float32)
            chances = (weights * (count / weights.sum())).clamp(max=1)
            is_drawn = torch.rand(chances.shape, generator=self._pupil.seeded).to(chances) < chances
            image, row, column = is_drawn.nonzero(as_tuple=True)
            self._places[size] = (image, row, column), (weights / chances)[is_drawn]
        return self._places[size][0]

    def watch(self, x: Any) -> None:
        teacher = self._pupil.teacher

        def record(name: str, module: Block, inputs: Any, output: Tensor) -> None:
            if name in teacher.units:
                ours = self._ours.get(self._new + name.removeprefix(self._old))
                kept = self._pupil.channels.get(
                    name, slice(None if ours is None or self._is_textbook else len(ours.weight))
                )
                self._outputs[name] = at(output, self._sampled(output))[:, kept], output.shape[2:]
                if not (unit := teacher.units[name]).is_pointwise:
                    self._activated[name] = at(unit.act(output.clone()), self._sampled(output))[:, kept]
            else:
                self._means[self._new + name.removeprefix(self._old)] = _channel_means(module, output)

        with ExitStack() as hooks:
            for name, part in _fitted_in(teacher, self._span.old).items():
                hooks.enter_context(part.register_forward_hook(partial(record, name)))
            teacher.root.model[self._span.old.start](x)

    def _lesson(self, name: str) -> RegressionTarget:
        before = self._outputs[name][0].float()
        after = self._activated.get(name)
        return RegressionTarget(
            before, self._pupil.teacher.units[name].act(before.clone()) if after is None else after.float()
        )

    def _exercises(self) -> Iterator[tuple[str, LayerTarget, Any]]:
        """For each of the student's units, in the order that they run: its exercise, and the size of its output."""
        span = self._span
        blocks = members(self._pupil.student.root.model[span.new[-1]])
        if self._is_textbook:
            names = [f"{self._new}.{number}" for number in range(len(blocks))] if blocks[1:] else [self._new]
            adapter, size = (
                f"model.{span.new.start}" if span.new[1:] else None,
                self._outputs[f"{self._old}.cv3.conv"][1],
            )
            found = textbook.exercises(lambda conv: self._lesson(f"{self._old}.{conv}.conv"), adapter, names, blocks[0])
            return ((name, exercise, size) for name, exercise in found)
        each = self._outputs.items()
        return (
            (self._new + name.removeprefix(self._old), LayerTarget(self._lesson(name)), size)
            for name, (_, size) in each
        )

    def follow(self, x: Any) -> None:
        student, exercises = self._pupil.student, self._exercises()

        def solve(conv: Block, inputs: tuple[Tensor]) -> None:
            with student.arithmetic.mixed(enabled=False):
                name, exercise, size = next(exercises)
                unit, (places, weights), lesson = student.units[name], self._places[size], exercise.lesson
                assert unit.conv is conv, "the student's convolutions run in another order than their exercises"
                if exercise.opens_block:
                    self._block_input = at(inputs[0], places).float()
                if exercise.joins_shortcut:
                    added = self._block_input - self._block_input.mean(0)
                    lesson = RegressionTarget(lesson.before - added, lesson.after - added)
                fit(unit, unit.patches(inputs[0], places), lesson, weights, student.arithmetic)

        def shift(name: str, module: Block, inputs: Any, output: Tensor) -> Tensor:
            module.bias += self._means[name] - _channel_means(module, output)
            return module.forward(*inputs)

        with ExitStack() as hooks:
            for name, part in self._ours.items():
                if name in student.units:
                    hooks.enter_context(part.register_forward_pre_hook(solve))
                else:
                    hooks.enter_context(part.register_forward_hook(partial(shift, name)))
            for index in self._span.new:
                x = student.root.model[index](x)
