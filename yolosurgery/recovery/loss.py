"""How far a student's raw outputs are from its teacher's, counted by what that would do to the detections."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from yolosurgery.model.head import Head

_BOXES = 15.0
_SMALL_ERROR = 0.1  # of a box's size; past this, an error counts in proportion and not squared
_EVERYWHERE = 0.05  # for the logits of all candidates, which keeps those that the photos never raise
_MASKS = 4.0
_EXTRAS = 4.0  # a fork's further columns, whose meaning we do not know
_NEGLIGIBLE = 1e-3  # a candidate with a lower score has no box or class worth matching


def _divergence(student: Tensor, teacher: Tensor) -> Tensor:
    """Between the chances that two logits give."""
    return functional.softplus(student) - functional.softplus(teacher) - teacher.sigmoid() * (student - teacher)


def _softmax_divergence(student: Tensor, teacher: Tensor) -> Tensor:
    return (teacher.softmax(-1) * (teacher.log_softmax(-1) - student.log_softmax(-1))).sum(-1)


def _of_box_errors(errors: Tensor) -> Tensor:
    return _BOXES * 2 * _SMALL_ERROR * ((errors.square().sum(-1) + _SMALL_ERROR**2).sqrt() - _SMALL_ERROR)


class Loss:
    def __init__(self, head: Head, device: str) -> None:
        self.head, anchors, bins = head, head.anchors, head.bins
        self.bins = None if bins is None else bins.to(device)
        self.anchors = (
            None if anchors is None else anchors.to(device) / torch.tensor(head.strides).to(device)[:, None, None]
        )

    def __call__(self, student: Sequence[Tensor], teacher: Sequence[Tensor]) -> Tensor:
        ours, theirs = ([output.float() for output in side] for side in (student, teacher))
        if not self.head.is_detector:
            apart = ours[0] - theirs[0]
            return 4 * _softmax_divergence(ours[0] / 2, theirs[0] / 2).mean() + _EVERYWHERE * apart.var(1).mean()
        levels, of_level = self.head.levels, self._anchor_free if self.anchors is None else self._anchored
        metric = self._mask_metric(theirs[-1]) if self.head.masks else None
        parts = [of_level(n, ours[n].movedim(1, -1), theirs[n].movedim(1, -1), metric) for n in range(levels)]
        total, scores = (torch.stack(column).sum() for column in zip(*parts, strict=True))
        squares = [functional.mse_loss(ours[n], theirs[n], reduction="sum") for n in range(levels)]
        loss = total / (scores + 1) + _EVERYWHERE * torch.stack(squares).sum() / sum(t.numel() for t in theirs[:levels])
        if self.head.masks:
            loss = loss + _MASKS * functional.mse_loss(ours[-1], theirs[-1]) / theirs[-1].var().clamp(min=1e-6)
        return loss

    @staticmethod
    def _mask_metric(prototypes: Tensor) -> Tensor:
        """Turns mask coefficients into the mean square of the mask that they give."""
        rows = prototypes[..., ::4, ::4].movedim(1, -1).flatten(0, 2)
        return rows.T @ rows / len(rows)

    def _anchored(self, level: int, ours: Tensor, theirs: Tensor, metric: Tensor | None) -> tuple[Tensor, Tensor]:
        """The summed loss of one level's candidates, and their summed scores."""
        assert self.anchors is not None and self.head.classes
        anchors, end = self.anchors[level], 5 + self.head.classes
        ours, theirs = (side.unflatten(3, (len(anchors), -1)) for side in (ours, theirs))
        objectness, scores = _divergence(ours[..., 4], theirs[..., 4]).sum(), theirs[..., 4].sigmoid()
        live = (scores > _NEGLIGIBLE).nonzero(as_tuple=True)
        ours, theirs, scores = ours[live], theirs[live], scores[live]
        sizes = (2 * theirs[:, 2:4].sigmoid()) ** 2 * anchors[live[3]]
        moved = 3 * (ours[:, :2].sigmoid() - theirs[:, :2].sigmoid()) / sizes.clamp(min=0.5)
        grown = 2 * (functional.logsigmoid(ours[:, 2:4]) - functional.logsigmoid(theirs[:, 2:4]))
        each = _of_box_errors(torch.cat([moved, grown], 1)) + _divergence(ours[:, 5:end], theirs[:, 5:end]).sum(1)
        if self.head.extras:
            each = each + _EXTRAS * functional.smooth_l1_loss(ours[:, end:], theirs[:, end:], reduction="none").mean(1)
        if metric is not None:
            error, size = (((c @ metric) * c).sum(1) for c in (ours[:, end:] - theirs[:, end:], theirs[:, end:]))
            each = each + _MASKS * error / (size + 1)
        return objectness + scores @ each, scores.sum()

    def _anchor_free(self, level: int, ours: Tensor, theirs: Tensor, metric: Tensor | None) -> tuple[Tensor, Tensor]:
        assert self.bins is not None
        start = 4 * len(self.bins)
        classes, scores = (
            _divergence(ours[..., start:], theirs[..., start:]).sum(),
            theirs[..., start:].amax(3).sigmoid(),
        )
        live = scores > _NEGLIGIBLE
        ours, theirs = (side[live][:, :start].unflatten(1, (4, len(self.bins))) for side in (ours, theirs))
        near, far = ours.softmax(2) @ self.bins, theirs.softmax(2) @ self.bins
        sizes = (far[:, :2] + far[:, 2:]).clamp(min=0.5).repeat(1, 2)
        each = _of_box_errors(1.5 * (near - far) / sizes) + _softmax_divergence(ours, theirs).mean(1)
        return classes + scores[live] @ each, scores[live].sum()
