"""The distillation targets for a student's head, which may have other levels or anchors than its teacher's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolosurgery.graph.interface import Interface
from yolosurgery.model.head import SUPPRESSED_LOGIT, Head

_LOGIT_EPS = 1e-4  # a sigmoid is clamped this far inside 0..1 before it is turned back into a logit


def _have_same_anchors(teacher: Head, student: Head) -> bool:
    if teacher.anchors is None or student.anchors is None:
        return True
    return torch.equal(teacher.anchors.cpu(), student.anchors.cpu())


def _convert_size_logits(logits: Tensor, teacher_anchors: Tensor, student_anchors: Tensor) -> Tensor:
    """Return the logits that give the same box sizes with the student's anchors.

    A box's side is its anchor's times (2·σ(logit))², so the sigmoid scales by the root of the anchors' ratio. `logits`
    is (batch, anchors, 2, height, width), and each set of anchors is (anchors, 2).
    """
    ratio = (teacher_anchors / student_anchors).to(logits)[..., None, None]
    converted = (logits.sigmoid() * ratio.sqrt()).logit(_LOGIT_EPS)
    return logits.where(ratio == 1, converted)


def _split_anchors(raw_map: Tensor, head: Head) -> Tensor:
    """Reshape one level's map to (batch, anchors, columns, height, width)."""
    return raw_map.unflatten(1, (head.candidates_per_cell, -1))


class HeadTargets:
    """Maps the teacher's raw outputs to the targets for the student's. `interface` says which anchors correspond."""

    def __init__(self, teacher: Head, student: Head, interface: Interface) -> None:
        self._teacher = teacher
        self._student = student
        # Whether the teacher's outputs are the targets as they stand.
        self.is_identity = interface.anchors is None and _have_same_anchors(teacher, student)
        all_anchors = dict.fromkeys(teacher.strides, range(teacher.candidates_per_cell))
        self._teacher_indices, self._student_indices = interface.anchors or (all_anchors, all_anchors)

    def __call__(self, teacher_outputs: Sequence[Tensor], student_outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return targets in the shapes of `student_outputs`.

        For an anchor that only the student has, the target is its current output with a negligible objectness.
        """
        if self.is_identity:
            return list(teacher_outputs)
        student_maps = student_outputs[: self._student.levels]
        targets = [_split_anchors(raw_map.detach().float().clone(), self._student) for raw_map in student_maps]
        if self._student.is_anchored:
            for target in targets:
                target[:, :, 4] = SUPPRESSED_LOGIT
        for stride in self._teacher_indices:
            self._copy_shared_anchors(stride, teacher_outputs, targets)
        prototypes = teacher_outputs[self._teacher.levels :]
        return [*(target.flatten(1, 2) for target in targets), *prototypes]

    def _copy_shared_anchors(self, stride: float, teacher_outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """Write the teacher's outputs at one stride into `targets`, for the anchors that both heads have."""
        teacher_level = self._teacher.strides.index(stride)
        student_level = self._student.strides.index(stride)
        teacher_indices = list(self._teacher_indices[stride])
        student_indices = list(self._student_indices[stride])
        values = _split_anchors(teacher_outputs[teacher_level].float(), self._teacher)[:, teacher_indices]
        if self._student.is_anchored:
            assert self._teacher.anchors is not None and self._student.anchors is not None
            values[:, :, 2:4] = _convert_size_logits(
                values[:, :, 2:4],
                self._teacher.anchors[teacher_level, teacher_indices],
                self._student.anchors[student_level, student_indices],
            )
        targets[student_level][:, student_indices] = values
