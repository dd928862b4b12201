"""A runner: anything that takes a batch of images and returns named arrays. Every comparison is of two of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from yolosurgery.nn import network as model
from yolosurgery.nn.blocks import Block, imagenet_normalised
from yolosurgery.nn.heads import pixel_anchors, scaled_anchors
from yolosurgery.nn.leaves import has_shape, is_count
from yolosurgery.nn.stock import kind_of
from yolosurgery.nn.widths import image_channels
from yolosurgery.results import ModelInfo

# Keypoint forks decode their extra columns in place, even in the raw maps that they return. So a model with such
# columns also gives what its head returns in training, under names that start with this.
UNDECODED = "undecoded"
Values = Literal["decoded", "logits", "sigmoids", "probabilities"]


@dataclass(frozen=True)
class Facts:
    """What a model records of itself. None where it does not."""

    channels: int
    task: str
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
    values: Values | None = None  # what a file says that its outputs hold

    @classmethod
    def of(cls, network: Block) -> "Facts":
        head, task, strides = model.head_of(network), model.task_of(network), model.strides_of(network)
        channels, names = image_channels(network), model.class_names(network) or None
        if _has_anchors(head):
            masks = head.nm if "proto" in head._modules and is_count(vars(head).get("nm")) else 0
            strides = head.stride.tolist()
            return cls(
                channels,
                "segment" if masks else "detect",
                names,
                head.nc,
                strides,
                max(strides),
                pixel_anchors(head).cpu(),
                scaled_anchors(head).cpu(),
                masks=masks,
                extras=max(head.no - 5 - head.nc - masks, 0),
            )
        if model.is_detector(network):
            bins = head.dfl.conv.weight.detach().flatten().float().cpu()
            return cls(channels, task, names, head.nc, strides, max(strides), bins=bins)
        largest = max(strides) if strides and task != "classify" else None
        return cls(channels, task, names, model.class_count(network), largest_stride=largest, values="logits")


def _has_anchors(head: Block) -> bool:
    """True of a fork's head too, if it keeps YOLOv5's counts, strides and anchors."""
    levels, count, classes, columns = (vars(head).get(name) for name in ("nl", "na", "nc", "no"))
    stored = head._buffers.get("anchor_grid")
    return (
        all(map(is_count, (levels, count, classes, columns)))
        and has_shape(head._buffers.get("anchors"), levels, count, 2)
        and has_shape(vars(head).get("stride"), levels)
        and (stored is None or stored.numel() == head.anchors.numel())
    )


def as_fed(network: Block, images: Tensor) -> Tensor:
    """Images in 0..1, as this model's own pipeline hands them to it."""
    is_normalised = model.task_of(network) == "classify" and kind_of(network) != "NormalisingClassifier"
    return imagenet_normalised(images) if is_normalised and images.shape[1] == 3 else images


def tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, list | tuple | dict):
        for item in output.values() if isinstance(output, dict) else output:
            yield from tensors_in(item)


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
    facts: Facts
    network: Block = None  # its modules, where it has any
    notes: tuple[str, ...] = ()
    doubt: str | None = None  # why it may not compute what the model's own code does

    def run(self, images: Tensor, with_layers: bool = False) -> Output:
        """`images` is RGB in 0..1. Raises RunError."""
        raise NotImplementedError

    def features(self, images: Tensor) -> Output:
        """With the input of every convolution, numbered in the order that they run, if those can be seen."""
        return self.run(images)

    def kernels(self) -> list[Kernel]:
        """Those that are quantised and can be seen."""
        return []

    def in_dtype(self, dtype: torch.dtype) -> "Runner | None":
        """The same model in other arithmetic, if it can be had."""
        return None

    def close(self) -> None:
        pass
