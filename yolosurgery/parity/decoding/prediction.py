"""A model's output in one form, whichever head or file format produced it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yolosurgery.backends import ultralytics_tools as tools
from yolosurgery.graph.interface import Anchors


class DetectionLevel(NamedTuple):
    """One detection level at one image size. Its candidates run by anchor, then row, then column."""

    stride: float
    anchors: int
    height: int
    width: int

    @property
    def candidates(self) -> int:
        return self.anchors * self.height * self.width

    def cells(self) -> Tensor:
        """(candidates, 2): the x and y of each one's cell."""
        rows, columns = (torch.arange(size, device="cpu") for size in (self.height, self.width))
        return torch.cartesian_prod(rows, columns).flip(1).repeat(self.anchors, 1)


def _below_the_best(scores: Tensor, count: int, least: float) -> float:
    """A threshold that at most `count` of them exceed, and no lower than `least`."""
    above = scores[scores > least]
    return least if len(above) <= count else float(above.topk(count).values[-1])


@dataclass(frozen=True)
class Prediction:
    boxes: Tensor | None = None  # (batch, candidates, 4): centre and size in pixels
    classes: Tensor | None = None  # (batch, candidates, classes), or a classifier's (batch, classes) probabilities
    objectness: Tensor | None = None  # (batch, candidates, 1); None where it is already folded into `classes`
    others: dict[str, Tensor] = field(default_factory=dict)
    levels: Sequence[DetectionLevel] = ()  # finest first; empty if they are not known

    @classmethod
    def from_logits(cls, logits: Tensor) -> "Prediction":
        return cls(classes=logits.softmax(1), others={"logits": logits})

    @cached_property
    def confidences(self) -> Tensor | None:
        if self.classes is None or self.objectness is None:
            return self.classes
        return self.classes * self.objectness

    @cached_property
    def best(self) -> Tensor:
        """(batch, candidates): the highest confidence of each."""
        assert self.classes is not None
        highest = self.classes.amax(2) if self.classes.shape[2] else self.classes.new_ones(self.classes.shape[:2])
        return highest if self.objectness is None else highest * self.objectness[..., 0]

    def confidences_of(self, rows: Tensor | int) -> Tensor:
        """In the first image."""
        assert self.classes is not None
        return self.classes[0, rows] if self.objectness is None else self.classes[0, rows] * self.objectness[0, rows]

    def detections(self, confidence: float, iou: float, every_label: bool) -> tuple[Tensor, Tensor]:
        """Of the first image: corners, score and class after NMS, and the row that each came from.

        A box is suppressed only by better ones. So if the best already give all that are kept, no other matters.
        """
        boxes, best, count = self.boxes, self.best[0], 2 * tools.MOST_FOUND
        assert boxes is not None
        while True:
            least = _below_the_best(best, count, confidence)
            scores = self.confidences_of(rows := (best > least).nonzero().flatten())
            least = _below_the_best(scores.flatten(), count, least) if every_label else least
            found, kept = tools.suppress(boxes[0, rows], scores, least, iou, every_label)
            if least == confidence or len(found) == tools.MOST_FOUND:
                return found, rows[kept]
            count *= 3

    def keeping(self, classes: Sequence[int] | None) -> "Prediction":
        if classes is None or self.classes is None:
            return self
        if "logits" in self.others:
            return self.from_logits(self.others["logits"][:, classes])
        kept = self.classes[..., classes]
        return replace(self, classes=kept / kept.sum(1, keepdim=True).clamp(min=1e-30) if self.boxes is None else kept)

    def of_anchors(self, chosen: Anchors | None) -> "Prediction":
        """Only these candidates, in that order within each level."""
        if chosen is None or self.boxes is None or not self.levels:
            return self
        if any(index >= level.anchors for level in self.levels for index in chosen.get(level.stride, ())):
            return self  # and its shape then tells
        every = torch.arange(self.boxes.shape[1], device="cpu").split([level.candidates for level in self.levels])
        each = [(level, part) for level, part in zip(self.levels, every, strict=True) if level.stride in chosen]
        parts = [part.view(level.anchors, -1)[list(chosen[level.stride])].flatten() for level, part in each]
        rows = torch.cat([every[0][:0], *parts])

        def some(tensor: Tensor | None) -> Any:
            return tensor[:, rows] if tensor is not None and tensor.ndim == 3 else tensor

        levels = [level._replace(anchors=len(chosen[level.stride])) for level, _ in each]
        others = {name: some(tensor) for name, tensor in self.others.items()}
        return Prediction(some(self.boxes), some(self.classes), some(self.objectness), others, levels)

    def image(self, index: int) -> "Prediction":
        def one(tensor: Tensor | None) -> Any:
            return None if tensor is None else tensor[index : index + 1]

        others = {name: one(tensor) for name, tensor in self.others.items()}
        return Prediction(one(self.boxes), one(self.classes), one(self.objectness), others, self.levels)

    def is_finite(self) -> bool:
        parts = (self.boxes, self.classes, self.objectness, *self.others.values())
        return all(torch.isfinite(part).all() for part in parts if part is not None)
