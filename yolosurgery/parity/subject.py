"""One side of a comparison: something that turns images into predictions, and says what it knows of itself."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from yolosurgery.errors import InputError, first_line
from yolosurgery.nn import network as model
from yolosurgery.nn.blocks import RUN_ERRORS, Block
from yolosurgery.nn.heads import pixel_anchors, scaled_anchors
from yolosurgery.nn.stock import kind_of
from yolosurgery.nn.widths import image_channels
from yolosurgery.parity.prediction import Prediction
from yolosurgery.parity.running import Runner, Trace
from yolosurgery.results import ModelInfo


@dataclass
class Facts:
    """None where the model does not record it."""

    channels: int
    task: str
    names: list[str] | None = None
    strides: list[float] | None = None
    largest_stride: float | None = None
    anchors: Tensor | None = None  # (levels, anchors, 2), in pixels
    fixed_size: tuple[int | None, int | None] = (None, None)
    later_anchors: Tensor | None = None  # what v6.0 and later would use; an old file stores both

    @classmethod
    def of(cls, network: Block) -> "Facts":
        head, is_detector = model.head_of(network), model.is_detector(network)
        strides, is_anchored = model.strides_of(network), kind_of(head) in model.ANCHORED_HEADS
        return cls(
            image_channels(network),
            model.task_of(network),
            model.class_names(network) or None,
            strides if is_detector else None,
            max(strides) if strides and model.task_of(network) != "classify" else None,
            pixel_anchors(head).cpu() if is_anchored else None,
            later_anchors=scaled_anchors(head).cpu() if is_anchored else None,
        )


@dataclass
class Subject:
    info: ModelInfo
    facts: Facts
    network: Block = None  # its modules, where it has any
    notes: list[str] = field(default_factory=list)

    def __call__(self, images: Tensor) -> Prediction:
        """`images` is RGB in 0..1."""
        raise NotImplementedError

    def trace(self, images: Tensor) -> Trace:
        """With the output of each layer that can be seen."""
        raise NotImplementedError

    def learn_from(self, other: Facts) -> None:
        """Take from the other side whatever this one needs for decoding and does not record."""

    def close(self) -> None:
        pass


def stored_precision(network: Block) -> str:
    """fp16 if that holds the convolution weights exactly, whatever dtype they are kept in."""
    weights = (parameter.detach() for parameter in network.parameters() if parameter.ndim > 1)
    return "fp16" if all(w.dtype == torch.float16 or torch.equal(w.half().to(w.dtype), w) for w in weights) else "fp32"


@dataclass
class ModuleSubject(Subject):
    """A checkpoint or a live model, run in fp32."""

    device: str = "cpu"
    raw_weights: Block = None  # if `network` is a checkpoint's EMA

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self.network, self.device, fast=self.info.format == "checkpoint")

    def __call__(self, images: Tensor) -> Prediction:
        try:
            return self._runner(images)
        except RUN_ERRORS as error:
            size = f"{images.shape[3]}×{images.shape[2]}"
            raise InputError(f"{self.info.path} cannot be run at {size} ({first_line(error)}).") from error

    def trace(self, images: Tensor) -> Trace:
        return self._runner.trace(images)
