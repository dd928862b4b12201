"""The distillation loss: the distance between a student's raw outputs and its teacher's, by its effect on detections.

For a detector, it is the sum of these terms:

- The KL divergence of the objectness, over all candidates. An anchor-free head has none, so its class scores are used.
- For each candidate, weighted by the teacher's score: a pseudo-Huber loss on the box error relative to the box's size,
  the KL divergence of the classes (or of an anchor-free head's distance bins), and the errors of any mask coefficients
  and extra columns. This term and the first are divided by one more than the sum of the teacher's scores.
- A small mean squared error on all logits.
- For a segmenter, the mean squared error of the mask prototypes, relative to their variance.

For a classifier, it is the KL divergence of the softmax at a temperature of 2, and a small term on the logits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from yolosurgery.model.head import Head

_BOX_WEIGHT = 15.0
_MASK_WEIGHT = 4.0
_EXTRAS_WEIGHT = 4.0  # for a fork's extra columns, whose meaning we do not know
_LOGIT_WEIGHT = 0.05  # this term preserves the logits that the photos never raise, such as an absent class's
_HUBER_DELTA = 0.1  # as a fraction of a box's size. Larger errors count linearly, and not squared
_CENTRE_WEIGHT = 1.5  # of an error in a box's centre or edge, against one in the logarithm of its size
_MIN_BOX_SIZE = 0.5  # in cells, for dividing errors by
_MIN_SCORE = 1e-3  # a candidate with a lower score has no box or class worth matching
_TEMPERATURE = 2
_FOREGROUND_CELLS = 400  # on each level, for each image of a batch


class _LevelLoss(NamedTuple):
    """Two sums over the candidates of one detection level."""

    loss: Tensor
    teacher_score: Tensor


def _binary_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """Return KL(teacher ‖ student) between the sigmoids of two tensors of logits, element by element."""
    return functional.softplus(student) - functional.softplus(teacher) - teacher.sigmoid() * (student - teacher)


def _softmax_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """Return KL(teacher ‖ student) between the softmaxes of two tensors of logits, over their last axis."""
    terms = functional.kl_div(student.log_softmax(-1), teacher.log_softmax(-1), reduction="none", log_target=True)
    return terms.sum(-1)


def _box_loss(errors: Tensor) -> Tensor:
    """Return the weighted pseudo-Huber loss of each box, from its relative errors of (candidates, 4)."""
    smooth_norm = (errors.square().sum(-1) + _HUBER_DELTA**2).sqrt()
    return _BOX_WEIGHT * 2 * _HUBER_DELTA * (smooth_norm - _HUBER_DELTA)


def _prototype_gram(prototypes: Tensor) -> Tensor:
    """Return the Gram matrix, (masks, masks), of prototypes of (batch, masks, height, width), on every fourth pixel."""
    pixels = prototypes[..., ::4, ::4].movedim(1, -1).flatten(0, 2)
    return pixels.T @ pixels / len(pixels)


def _mask_mean_square(coefficients: Tensor, gram: Tensor) -> Tensor:
    """Return cᵀ·G·c for each row c of coefficients: the mean square of the mask that it gives, without building it."""
    return ((coefficients @ gram) * coefficients).sum(1)


def _classifier_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the loss between two tensors of logits, each (batch, classes)."""
    difference = student - teacher
    divergence = _softmax_kl(student / _TEMPERATURE, teacher / _TEMPERATURE).mean()
    # The variance ignores an offset common to all logits, as the softmax does.
    return _TEMPERATURE**2 * divergence + _LOGIT_WEIGHT * difference.var(1).mean()


class DistillationLoss:
    """The distillation loss for raw outputs in the shape of one head."""

    def __init__(self, head: Head, device: str) -> None:
        self._head = head
        self._bins = None if head.bins is None else head.bins.to(device)
        self._anchors: Tensor | None = None  # (levels, anchors, 2), in cells
        if head.anchors is not None:
            strides = torch.tensor(head.strides).to(device)
            self._anchors = head.anchors.to(device) / strides[:, None, None]

    def __call__(self, student: Sequence[Tensor], teacher: Sequence[Tensor]) -> Tensor:
        """Return the scalar loss in fp32.

        Each argument has a map of (batch, channels, height, width) for each level, and then any mask prototypes. For a
        classifier it has the logits alone.
        """
        student = [output.float() for output in student]
        teacher = [output.float() for output in teacher]
        if self._head.is_detector:
            return self._detector_loss(student, teacher)
        return _classifier_loss(student[0], teacher[0])

    def keep_foreground(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return raw outputs with only the highest-scoring cells of each level, as maps of (1, channels, cells, 1).

        Nearly all of the loss comes from those, and it does not depend on where a cell lies.
        """
        if not self._head.is_detector:
            return list(outputs)
        kept = []
        for raw_map in outputs[: self._head.levels]:
            cells = raw_map.movedim(1, -1).flatten(0, 2)
            if self._anchors is None:
                assert self._bins is not None
                logits = cells.detach()[:, 4 * len(self._bins) :]
            else:
                logits = cells.detach().unflatten(1, (self._anchors.shape[1], -1))[..., 4]
            count = min(len(cells), _FOREGROUND_CELLS * len(raw_map))
            kept.append(cells[logits.amax(1).topk(count).indices].T[None, :, :, None])
        return [*kept, *outputs[self._head.levels :]]

    def _detector_loss(self, student: Sequence[Tensor], teacher: Sequence[Tensor]) -> Tensor:
        levels = range(self._head.levels)
        mask_gram = _prototype_gram(teacher[-1]) if self._head.masks else None
        level_losses = []
        for level in levels:
            student_map = student[level].movedim(1, -1)
            teacher_map = teacher[level].movedim(1, -1)
            if self._anchors is None:
                level_losses.append(self._anchor_free_loss(student_map, teacher_map))
            else:
                level_losses.append(self._anchored_loss(student_map, teacher_map, self._anchors[level], mask_gram))
        candidate_loss = torch.stack([sums.loss for sums in level_losses]).sum()
        teacher_score = torch.stack([sums.teacher_score for sums in level_losses]).sum()

        squared_errors = [functional.mse_loss(student[level], teacher[level], reduction="sum") for level in levels]
        logit_count = sum(teacher[level].numel() for level in levels)
        loss = candidate_loss / (teacher_score + 1) + _LOGIT_WEIGHT * torch.stack(squared_errors).sum() / logit_count
        if self._head.masks:
            prototype_error = functional.mse_loss(student[-1], teacher[-1])
            loss = loss + _MASK_WEIGHT * prototype_error / teacher[-1].var().clamp(min=1e-6)
        return loss

    def _anchored_loss(self, student: Tensor, teacher: Tensor, anchors: Tensor, mask_gram: Tensor | None) -> _LevelLoss:
        """Sum the loss over one level of YOLOv5's head. Each map is (batch, height, width, anchors × columns).

        The columns are x, y, width, height, objectness, the classes, and then any extra columns or mask coefficients.
        """
        assert self._head.classes
        classes = slice(5, 5 + self._head.classes)
        rest = slice(classes.stop, None)
        student = student.unflatten(3, (len(anchors), -1))
        teacher = teacher.unflatten(3, (len(anchors), -1))
        objectness_loss = _binary_kl(student[..., 4], teacher[..., 4]).sum()

        scores = teacher[..., 4].sigmoid()
        foreground = (scores > _MIN_SCORE).nonzero(as_tuple=True)  # the image, row, column and anchor of each
        student = student[foreground]  # (candidates, columns)
        teacher = teacher[foreground]
        scores = scores[foreground]

        # YOLOv5 decodes a centre as 2·σ(t) plus a constant, and a size as (2·σ(t))² times the anchor's.
        sizes = (2 * teacher[:, 2:4].sigmoid()) ** 2 * anchors[foreground[3]]
        centre_errors = 2 * _CENTRE_WEIGHT * (student[:, :2].sigmoid() - teacher[:, :2].sigmoid())
        centre_errors = centre_errors / sizes.clamp(min=_MIN_BOX_SIZE)
        log_size_errors = 2 * (functional.logsigmoid(student[:, 2:4]) - functional.logsigmoid(teacher[:, 2:4]))
        losses = _box_loss(torch.cat([centre_errors, log_size_errors], 1))
        losses = losses + _binary_kl(student[:, classes], teacher[:, classes]).sum(1)
        if self._head.extra_columns:
            extras_errors = functional.smooth_l1_loss(student[:, rest], teacher[:, rest], reduction="none")
            losses = losses + _EXTRAS_WEIGHT * extras_errors.mean(1)
        if mask_gram is not None:
            mask_errors = _mask_mean_square(student[:, rest] - teacher[:, rest], mask_gram)
            mask_energies = _mask_mean_square(teacher[:, rest], mask_gram)
            losses = losses + _MASK_WEIGHT * mask_errors / (mask_energies + 1)
        return _LevelLoss(objectness_loss + scores @ losses, scores.sum())

    def _anchor_free_loss(self, student: Tensor, teacher: Tensor) -> _LevelLoss:
        """Sum the loss over one level of ultralytics' head. Each map is (batch, height, width, 4 × bins + classes)."""
        assert self._bins is not None
        bin_count = len(self._bins)
        box_columns = 4 * bin_count
        class_loss = _binary_kl(student[..., box_columns:], teacher[..., box_columns:]).sum()

        scores = teacher[..., box_columns:].amax(3).sigmoid()
        is_foreground = scores > _MIN_SCORE
        scores = scores[is_foreground]
        student_logits = student[is_foreground][:, :box_columns].unflatten(1, (4, bin_count))  # (candidates, 4, bins)
        teacher_logits = teacher[is_foreground][:, :box_columns].unflatten(1, (4, bin_count))

        # The expected distance from the cell's centre to the box's left, top, right and bottom edge.
        student_distances = student_logits.softmax(2) @ self._bins
        teacher_distances = teacher_logits.softmax(2) @ self._bins
        sizes = (teacher_distances[:, :2] + teacher_distances[:, 2:]).clamp(min=_MIN_BOX_SIZE).repeat(1, 2)
        edge_errors = _CENTRE_WEIGHT * (student_distances - teacher_distances) / sizes
        losses = _box_loss(edge_errors) + _softmax_kl(student_logits, teacher_logits).mean(1)
        return _LevelLoss(class_loss + scores @ losses, scores.sum())
