"""A model's output in one layout, whichever head or file format produced it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from yolosurgery.nn.blocks import Block
from yolosurgery.nn.network import class_count, head_of
from yolosurgery.nn.stock import kind_of


def tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, list | tuple | dict):
        for item in output.values() if isinstance(output, dict) else output:
            yield from tensors_in(item)


@dataclass
class Prediction:
    boxes: Tensor | None = None  # (batch, boxes, 4): centre and size in pixels
    classes: Tensor | None = None  # (batch, boxes, classes), or a classifier's (batch, classes) probabilities
    objectness: Tensor | None = None  # (batch, boxes, 1); None where it is already folded into `classes`
    others: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def from_rows(cls, rows: Tensor, prototypes: Tensor | None = None) -> "Prediction":
        """YOLOv5's layout."""
        return cls._split(rows, 5, prototypes, rows[..., 4:5])

    @classmethod
    def from_columns(cls, columns: Tensor, prototypes: Tensor | None = None) -> "Prediction":
        """ultralytics' layout."""
        return cls._split(columns.transpose(1, 2), 4, prototypes, None)

    @classmethod
    def _split(cls, rows: Tensor, start: int, prototypes: Tensor | None, objectness: Tensor | None) -> "Prediction":
        if prototypes is None:
            return cls(rows[..., :4], rows[..., start:], objectness)
        end = rows.shape[2] - prototypes.shape[1]
        masks = {"mask coefficients": rows[..., end:], "mask prototypes": prototypes}
        return cls(rows[..., :4], rows[..., start:end], objectness, masks)

    @classmethod
    def from_logits(cls, logits: Tensor) -> "Prediction":
        return cls(classes=logits.softmax(1), others={"logits": logits})

    @classmethod
    def from_head(cls, network: Block, output: Any) -> "Prediction":
        """From what a model returns in eval mode, ours or a live one."""
        head, tensors = head_of(network), list(tensors_in(output))
        kind = kind_of(head)
        prototypes = tensors[1] if "proto" in head._modules and len(tensors) > 1 else None
        if kind in ("Detect", "Segment"):
            return cls.from_rows(tensors[0], prototypes)
        if kind in ("AnchorDetect", "AnchorFreeDetect"):
            return cls.from_columns(tensors[0], prototypes)
        if class_count(network):
            return cls.from_logits(tensors[-1])
        if tensors and tensors[0].ndim == 3 and "anchors" in head._buffers:  # a fork's head: boxes come first
            return cls(tensors[0][..., :4], others={"other outputs": tensors[0][..., 4:]})
        return cls(others={f"output {number}": tensor for number, tensor in enumerate(tensors)})

    @cached_property
    def confidences(self) -> Tensor | None:
        if self.classes is None or self.objectness is None:
            return self.classes
        return self.classes * self.objectness

    def keeping(self, classes: list[int] | None) -> "Prediction":
        if classes is None or self.classes is None:
            return self
        if "logits" in self.others:
            return self.from_logits(self.others["logits"][:, classes])
        return replace(self, classes=self.classes[..., classes])

    def image(self, index: int) -> "Prediction":
        def one(tensor: Tensor | None) -> Any:
            return None if tensor is None else tensor[index : index + 1]

        return Prediction(
            one(self.boxes), one(self.classes), one(self.objectness), {k: one(v) for k, v in self.others.items()}
        )

    def is_finite(self) -> bool:
        parts = (self.boxes, self.classes, self.objectness, *self.others.values())
        return all(torch.isfinite(part).all() for part in parts if part is not None)
