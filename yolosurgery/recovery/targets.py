"""What a student's head should give, where it has other levels or anchors than its teacher's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolosurgery.graph.interface import Interface
from yolosurgery.model.head import QUIET, Head

_EDGE = 1e-4  # of a sigmoid that is turned back into a logit


def _have_the_same_anchors(a: Head, b: Head) -> bool:
    return a.anchors is None or b.anchors is None or torch.equal(a.anchors.cpu(), b.anchors.cpu())


class Targets:
    def __init__(self, teacher: Head, student: Head, interface: Interface) -> None:
        self._teacher, self._student = teacher, student
        self.are_the_teachers = interface.anchors is None and _have_the_same_anchors(teacher, student)
        every = dict.fromkeys(teacher.strides, range(teacher.candidates_per_cell))
        self._anchors = interface.anchors or (every, every)

    def _resized(self, logits: Tensor, theirs: tuple[int, list[int]], ours: tuple[int, list[int]]) -> Tensor:
        """A box's side is its anchor's times the square of a sigmoid."""
        assert self._teacher.anchors is not None and self._student.anchors is not None
        ratio = (self._teacher.anchors[theirs] / self._student.anchors[ours]).to(logits)[..., None, None]
        return logits.where(ratio == 1, (logits.sigmoid() * ratio.sqrt()).logit(_EDGE))

    def __call__(self, taught: Sequence[Tensor], found: Sequence[Tensor]) -> list[Tensor]:
        """From the teacher's raw outputs. An anchor that only the student has stays as it is, and silent."""
        teacher, student = self._teacher, self._student
        if self.are_the_teachers:
            return list(taught)
        maps = [
            x.detach().float().clone().unflatten(1, (student.candidates_per_cell, -1)) for x in found[: student.levels]
        ]
        for level in maps if student.is_anchored else ():
            level[:, :, 4] = QUIET
        for stride in self._anchors[0]:
            theirs = teacher.strides.index(stride), list(self._anchors[0][stride])
            ours = student.strides.index(stride), list(self._anchors[1][stride])
            values = taught[theirs[0]].float().unflatten(1, (teacher.candidates_per_cell, -1))[:, theirs[1]]
            if student.is_anchored:
                values[:, :, 2:4] = self._resized(values[:, :, 2:4], theirs, ours)
            maps[ours[0]][:, ours[1]] = values
        return [*(level.flatten(1, 2) for level in maps), *taught[teacher.levels :]]
