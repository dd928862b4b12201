"""A runner: anything that takes a batch of images and returns named arrays. Every comparison is of two of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from yolosurgery.model.network import Network
from yolosurgery.results import ModelInfo, Task

# Keypoint forks decode their extra columns in place, even in the raw maps that they return. So a model with such
# columns also gives what its head returns in training, under names that start with this.
UNDECODED = "undecoded"
Values = Literal["decoded", "logits", "sigmoids", "probabilities"]


@dataclass(frozen=True)
class ModelMetadata:
    """What a model records of itself. None where it does not."""

    channels: int
    task: Task
    names: list[str] | None = None
    classes: int | None = None
    strides: list[float] | None = None
    largest_stride: float | None = None
    anchors: Tensor | None = None  # (levels, anchors, 2), in pixels
    later_anchors: Tensor | None = None  # what v6.0 and later would use; an old file stores both
    bins: Tensor | None = None  # the distances that an anchor-free head chooses among
    masks: int = 0
    extras: int = 0  # a fork's further columns, such as landmarks
    fixed_size: tuple[int | None, int | None] = (None, None)
    fixed_batch: int | None = None
    values: Values | None = None  # what a file says that its outputs hold
    is_gray: bool = False  # it takes one channel for a colour model's three, so both sides must get gray images
    classes_come_last: bool | None = None  # after the extra columns
    gives_undecoded: bool = False
    may_give_normalised_boxes: bool = False  # boxes as shares of the image, as YOLOv5's own TFLite export does
    trained_size: int | None = None  # the longest side of the images that it was trained on
    exported_size: tuple[int, int] | None = None  # that a graph's metadata gives, whether or not the graph fixes it
    has_nms: bool = False

    @property
    def sees_colour(self) -> bool:
        return self.channels > 1 and not self.is_gray

    @classmethod
    def of(cls, network: Network) -> "ModelMetadata":
        head, strides, channels, names = network.head, network.strides, network.channels, network.names or None
        size = network.trained_size
        if not head.strides:
            largest = network.largest_stride if head.task != "classify" else None
            return cls(
                channels, head.task, names, head.classes, largest_stride=largest, values="logits", trained_size=size
            )
        anchors, later, bins = (t if t is None else t.cpu() for t in (head.anchors, head.later_anchors, head.bins))
        task: Task = "segment" if head.masks else "detect"
        known = strides, network.largest_stride, anchors, later, bins, head.masks, head.extras
        order, is_own = head.own.classes_come_last if head.own else None, bool(head.extras or head.own)
        return cls(
            channels,
            task,
            names,
            head.classes,
            *known,
            classes_come_last=order,
            gives_undecoded=is_own,
            trained_size=size,
        )


@dataclass(frozen=True)
class Output:
    arrays: dict[str, Tensor]
    layers: dict[int, Tensor] = field(default_factory=dict)  # the feature maps that were asked for, by number


class Kernel(NamedTuple):
    """A quantised convolution's weights."""

    weight: Tensor
    step: Tensor  # between its levels, for all of it or for each filter


class Runner:
    info: ModelInfo
    metadata: ModelMetadata
    network: Network | None = None  # its modules, where it has any
    notes: tuple[str, ...] = ()
    doubt: str | None = None  # why it may not compute what the model's own code does
    is_precision_assumed: bool = False  # neither it nor its values say, so fp32 stands in
    has_declared_input: bool = False  # its metadata or the user gave --input
    declares_shapes: bool = False  # so a side that it leaves free is a promise to take any size
    is_recording: bool = False  # it has outputs only for the images that it is told of

    def select_image(self, path: Path, images: Tensor) -> None:
        """Told which file `images` come from, before it is run on them."""

    def run(self, images: Tensor, with_layers: bool = False) -> Output:
        """`images` is RGB in 0..1. A model with fewer channels reads the first ones. Raises RunError."""
        raise NotImplementedError

    def run_with_conv_inputs(self, images: Tensor) -> Output:
        """With the input of every convolution, numbered in the order that they run, if those can be seen."""
        return self.run(images)

    def run_with_taps(self, images: Tensor, injected: Mapping[int, Tensor]) -> Output:
        """With its taps: a model's layers, or what a graph's last convolutions read.

        Each tap in `injected` passes that tensor to its readers, in place of its own output.
        """
        return self.run(images)

    def run_saturated(self, images: Tensor) -> Output | None:
        """What a graph gives when its last convolutions give as much as they can."""
        return None

    def kernels(self) -> list[Kernel]:
        """Those that are quantised and can be seen."""
        return []

    def with_dtype(self, dtype: torch.dtype) -> "Runner | None":
        """The same model in other arithmetic, if it can be had."""
        return None

    def close(self) -> None:
        pass
