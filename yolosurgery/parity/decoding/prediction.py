"""A model's output in one form, whichever head or file format produced it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.backends import ultralytics_tools as tools
from yolosurgery.backends.nms import MAX_DETECTIONS, non_max_suppression
from yolosurgery.graph.interface import Anchors
from yolosurgery.results import NmsSettings


class DetectionLevel(NamedTuple):
    """One detection level at one image size. Its candidates are ordered by anchor, then row, then column."""

    stride: float
    anchors: int
    height: int
    width: int

    @property
    def candidates(self) -> int:
        """The number of boxes that this level predicts."""
        return self.anchors * self.height * self.width

    def cell_indices(self) -> Tensor:
        """Return the x and y index of each candidate's grid cell: (candidates, 2)."""
        rows = torch.arange(self.height, device="cpu")
        columns = torch.arange(self.width, device="cpu")
        return torch.cartesian_prod(rows, columns).flip(1).repeat(self.anchors, 1)


def _top_k_threshold(scores: Tensor, k: int, minimum: float) -> float:
    """Return a threshold that at most `k` of the scores exceed, and that is no lower than `minimum`."""
    above = scores[scores > minimum]
    return minimum if len(above) <= k else float(above.topk(k).values[-1])


@dataclass(frozen=True)
class Prediction:
    """The decoded output for a batch of images. A part that the model does not give is None."""

    boxes: Tensor | None = None  # (batch, candidates, 4): centre and size in pixels
    classes: Tensor | None = None  # (batch, candidates, classes), or a classifier's (batch, classes) probabilities
    objectness: Tensor | None = None  # (batch, candidates, 1); None where `classes` is already multiplied by it
    auxiliary: dict[str, Tensor] = field(default_factory=dict)  # such as mask prototypes, by the names that reports use
    levels: Sequence[DetectionLevel] = ()  # finest first; empty if they are not known
    # Some graphs keep only each box's best class. `classes` then has one column, which holds that class's confidence.
    labels: Tensor | None = None  # (batch, candidates): the index of that class
    all_confidences: Tensor | None = None  # those of every class, if it was we who kept only the best
    is_after_nms: bool = False  # the candidates are final detections with `labels`. Rows with no score are padding

    @classmethod
    def from_logits(cls, logits: Tensor) -> "Prediction":
        """Return a classifier's prediction from its logits of (batch, classes), which it keeps as well."""
        return cls(classes=logits.softmax(1), auxiliary={"logits": logits})

    @cached_property
    def confidences(self) -> Tensor | None:
        """The class scores times the objectness, in the shape of `classes`."""
        if self.classes is None or self.objectness is None:
            return self.classes
        return self.classes * self.objectness

    @cached_property
    def best_confidences(self) -> Tensor:
        """The highest confidence of each candidate: (batch, candidates). With no classes, it is the objectness."""
        assert self.classes is not None
        has_classes = self.classes.shape[2] > 0
        highest = self.classes.amax(2) if has_classes else self.classes.new_ones(self.classes.shape[:2])
        return highest if self.objectness is None else highest * self.objectness[..., 0]

    def confidences_at(self, rows: Tensor | int) -> Tensor:
        """Return the confidences of these candidates in the first image, without computing those of the rest."""
        assert self.classes is not None
        if self.labels is not None:
            is_best = torch.arange(int(self.labels.max()) + 1, device="cpu") == self.labels[0, rows, None]
            return self.classes[0, rows] * is_best
        scores = self.classes[0, rows]
        return scores if self.objectness is None else scores * self.objectness[0, rows]

    def keep_best_class(self) -> "Prediction":
        """Return a detector's prediction with only the best class of each box."""
        if self.labels is not None or self.confidences is None:
            return self
        best, labels = self.confidences.max(2, keepdim=True)
        return replace(self, classes=best, objectness=None, labels=labels[..., 0], all_confidences=self.confidences)

    def apply_nms(self, settings: NmsSettings) -> "Prediction":
        """Return the first image's final detections, as a graph with these settings would give them."""
        limit = settings.max_det or MAX_DETECTIONS
        table, _ = self.run_nms(settings.conf, settings.iou, settings.multi_label, limit, settings.agnostic)
        boxes = tools.xyxy_to_xywh(table[None, :, :4])
        return Prediction(boxes, table[None, :, 4:5], labels=table[None, :, 5].long(), is_after_nms=True)

    def _best_detections(self, confidence: float, limit: int) -> tuple[Tensor, Tensor]:
        """Do what `run_nms` does for a prediction that has been through NMS: only sort and filter it."""
        assert self.boxes is not None and self.labels is not None
        scores, rows = self.best_confidences[0].sort(descending=True, stable=True)
        rows = rows[scores > confidence][:limit]
        columns = [tools.xywh_to_xyxy(self.boxes[0]), self.best_confidences[0, :, None], self.labels[0, :, None]]
        return torch.cat(columns, 1)[rows], rows

    def run_nms(
        self,
        confidence: float,
        iou: float,
        multi_label: bool,
        limit: int = MAX_DETECTIONS,
        agnostic: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Run NMS on the first image. Return (detections, 6) of corners, score and class, and each one's candidate.

        With `multi_label`, a box counts once for each class above the threshold, and not only for its best class.
        At most `limit` detections are returned.

        For speed, NMS first gets only the best candidates, and more only if those leave it short of its maximum. That
        is exact, because a box is suppressed only by better ones.
        """
        assert self.boxes is not None
        if self.is_after_nms:
            return self._best_detections(confidence, limit)
        best = self.best_confidences[0]
        considered = 2 * limit
        while True:
            threshold = _top_k_threshold(best, considered, confidence)
            rows = (best > threshold).nonzero().flatten()
            scores = self.confidences_at(rows)
            if multi_label:
                threshold = _top_k_threshold(scores.flatten(), considered, threshold)
            detections, survivors = non_max_suppression(
                self.boxes[0, rows], scores, threshold, iou, multi_label, limit, agnostic
            )
            if threshold == confidence or len(detections) == limit:
                return detections, rows[survivors]
            considered *= 3

    def _map_tensors(self, function: Callable[[Tensor], Tensor], levels: Sequence[DetectionLevel]) -> "Prediction":
        def apply(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else function(tensor)

        return replace(
            self,
            boxes=apply(self.boxes),
            classes=apply(self.classes),
            objectness=apply(self.objectness),
            auxiliary={name: function(tensor) for name, tensor in self.auxiliary.items()},
            levels=levels,
            labels=apply(self.labels),
            all_confidences=apply(self.all_confidences),
        )

    def select_classes(self, indices: Sequence[int] | None) -> "Prediction":
        """Return the prediction for these classes only, or all for None. A classifier's is normalised again."""
        if indices is None or self.classes is None:
            return self
        if self.labels is not None:
            is_selected, positions = (self.labels[..., None] == self.labels.new_tensor(indices)).max(2)
            return replace(self, classes=self.classes * is_selected[..., None], labels=positions)
        if "logits" in self.auxiliary:
            return self.from_logits(self.auxiliary["logits"][:, indices])
        scores = self.classes[..., indices]
        if self.boxes is None:
            scores = scores / scores.sum(1, keepdim=True).clamp(min=1e-30)
        return replace(self, classes=scores)

    def select_anchors(self, anchors: Anchors | None) -> "Prediction":
        """Return the candidates of these anchors only, in that order within each level, or all for None."""
        if anchors is None or self.boxes is None or not self.levels:
            return self
        lacks_an_anchor = any(
            index >= level.anchors for level in self.levels for index in anchors.get(level.stride, ())
        )
        if lacks_an_anchor:
            return self  # the comparison then reports the difference in shape

        all_rows = torch.arange(self.boxes.shape[1], device="cpu")
        rows_by_level = all_rows.split([level.candidates for level in self.levels])
        selected_rows = [all_rows[:0]]  # so that an empty selection can be concatenated too
        selected_levels = []
        for level, level_rows in zip(self.levels, rows_by_level, strict=True):
            if level.stride in anchors:
                indices = list(anchors[level.stride])
                selected_rows.append(level_rows.view(level.anchors, -1)[indices].flatten())
                selected_levels.append(level._replace(anchors=len(indices)))
        return self.select_rows(torch.cat(selected_rows), selected_levels)

    def select_rows(self, rows: Tensor, levels: Sequence[DetectionLevel] = ()) -> "Prediction":
        """Return a detector's prediction with only these candidates, which make up `levels` if those are given."""
        # Mask prototypes have four dimensions, and no row for each candidate.
        return self._map_tensors(lambda tensor: tensor[:, rows] if tensor.ndim < 4 else tensor, levels)

    def for_image(self, index: int) -> "Prediction":
        """Return the prediction for one image, as a batch of one."""
        return self._map_tensors(lambda tensor: tensor[index : index + 1], self.levels)

    def is_finite(self) -> bool:
        """Return whether no tensor holds NaN or infinity."""
        tensors = (self.boxes, self.classes, self.objectness, *self.auxiliary.values())
        # A finite sum proves it in a fraction of the time. Only a sum that overflowed needs the slow test.
        return all(tensor.sum().isfinite() or tensor.isfinite().all() for tensor in tensors if tensor is not None)
