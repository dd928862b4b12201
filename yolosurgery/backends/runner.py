"""The runner interface: anything that takes a batch of images and returns named arrays.

Every comparison is between two runners, whether they are checkpoints, exported graphs, a fork's code or saved tensors.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from yolosurgery.model.network import Network
from yolosurgery.results import ModelInfo, Task

# Keypoint forks decode their extra columns in place, even in the raw maps that they return. So a model with such
# columns also gives what its head returns in training, under names that start with this.
UNDECODED = "undecoded"
Values = Literal["decoded", "logits", "sigmoids", "probabilities"]  # what a model's outputs hold
Emulated = Literal["coreml", "efficient_nms"]  # a whole Core ML program, or one plugin of TensorRT


@dataclass(frozen=True)
class ModelMetadata:
    """What a model records about itself. A field is None where it does not say."""

    channels: int
    task: Task
    names: list[str] | None = None
    classes: int | None = None
    strides: list[float] | None = None
    largest_stride: float | None = None
    anchors: Tensor | None = None  # (levels, anchors, 2), in pixels
    v6_anchors: Tensor | None = None  # those that v6.0 and later would use; an old file stores both
    bins: Tensor | None = None  # the DFL bins of an anchor-free head
    masks: int = 0  # mask coefficients
    extra_columns: int = 0  # a fork's extra columns, such as landmarks
    fixed_size: tuple[int | None, int | None] = (None, None)  # height and width
    fixed_batch: int | None = None
    values: Values | None = None
    is_gray: bool = False  # it takes one channel for a colour model's three, so both models must get gray images
    classes_come_last: bool | None = None  # whether the class scores follow the extra columns
    gives_undecoded: bool = False  # see UNDECODED
    may_give_normalised_boxes: bool = False  # as YOLOv5's own TFLite export does
    gives_normalised_boxes: bool = False  # its metadata says so
    trained_size: int | None = None  # the longest side of the images that it was trained on
    exported_size: tuple[int, int] | None = None  # from a graph's metadata, whether or not the graph fixes it
    has_nms: bool = False
    recorded_nms: Mapping[str, Any] = field(default_factory=dict)  # those fields of NmsSettings that it records
    gives_best_class: bool = False  # its metadata says that each box has one score and a class index
    has_own_decoding: bool = False  # its raw heads are a fork's, which YOLOv5's formula would decode wrongly

    @property
    def sees_colour(self) -> bool:
        """Whether the model takes colour images."""
        return self.channels > 1 and not self.is_gray

    @classmethod
    def from_network(cls, network: Network) -> "ModelMetadata":
        """Read the metadata of a torch model."""
        head = network.head
        if not head.strides:  # a classifier, or a head that we do not understand
            return cls(
                channels=network.channels,
                task=head.task,
                names=network.names or None,
                classes=head.classes,
                largest_stride=None if head.task == "classify" else network.largest_stride,
                values="logits",
                trained_size=network.trained_size,
            )
        return cls(
            channels=network.channels,
            task="segment" if head.masks else "detect",
            names=network.names or None,
            classes=head.classes,
            strides=network.strides,
            largest_stride=network.largest_stride,
            anchors=_on_cpu(head.anchors),
            v6_anchors=_on_cpu(head.v6_anchors),
            bins=_on_cpu(head.bins),
            masks=head.masks,
            extra_columns=head.extra_columns,
            classes_come_last=head.fork_probe.classes_come_last if head.fork_probe else None,
            gives_undecoded=bool(head.extra_columns or head.fork_probe),
            trained_size=network.trained_size,
        )


def _on_cpu(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.cpu()


@dataclass(frozen=True)
class Output:
    """The result of one run."""

    arrays: dict[str, Tensor]  # the model's outputs, by name
    layers: dict[int, Tensor] = field(default_factory=dict)  # the feature maps that were asked for, by number


class Kernel(NamedTuple):
    """The dequantised weights of a quantised convolution."""

    weight: Tensor
    scale: Tensor  # the quantisation scale, per tensor or per filter


class Runner:
    """The base class of all runners. Only `run` is required; the other methods let the checks look inside a model."""

    info: ModelInfo
    metadata: ModelMetadata
    network: Network | None = None  # its torch modules, if it has any
    runtime = "torch"  # its name, for messages
    emulated: Emulated | None = None  # what we compute in its place, since its own runtime is not available
    notes: tuple[str, ...] = ()
    focus_order_doubt: str | None = None  # why our Focus may not compute what the model's own code does
    is_precision_assumed: bool = False  # neither it nor its outputs show a precision, so fp32 is assumed
    has_declared_input: bool = False  # its metadata or the user gave --input
    declares_shapes: bool = False  # so a dimension that it leaves free is a promise to take any size
    is_our_own: bool = False  # `export` has just written it, so no other tool has edited it
    is_recording: bool = False  # it replays saved outputs, and so cannot run on new images

    def select_image(self, path: Path, images: Tensor) -> None:
        """Tell a recording which file `images` come from, before it is run on them."""

    @property
    def repeated_outputs(self) -> tuple[str, str] | None:
        """The names of two files of a recording that hold the same outputs for different images, if any do."""
        return None

    def run(self, images: Tensor, with_layers: bool = False) -> Output:
        """Run a batch of RGB images in 0..1, and with `with_layers` also return each layer's feature map.

        A model with fewer channels reads the first ones. Raises RunError.
        """
        raise NotImplementedError

    def free_memory(self) -> None:
        """Free any cached copy of the model. The next run makes it again."""

    def run_with_conv_inputs(self, images: Tensor) -> Output:
        """Run, and also return the input of every convolution, in execution order, if those are visible."""
        return self.run(images)

    def run_with_taps(self, images: Tensor, injected: Mapping[int, Tensor]) -> Output:
        """Run, and also return the taps: a torch model's layers, or the inputs of a graph's last convolutions.

        For each tap in `injected`, its consumers get that tensor in place of the tap's own output.
        """
        return self.run(images)

    def run_saturated(self, images: Tensor) -> Output | None:
        """Run a graph with its last convolutions forced to a very large logit. Return None if that cannot be done."""
        return None

    def kernels(self) -> list[Kernel]:
        """Return the quantised convolution weights that are visible."""
        return []

    def with_dtype(self, dtype: torch.dtype) -> "Runner | None":
        """Return a runner of the same model that computes in `dtype`, or None if there is none."""
        return None

    def with_precision_from(self, output: Output) -> "Runner":
        """Return this runner, with its precision inferred from one of its outputs if it declares none."""
        return self

    def close(self) -> None:
        """Release any process or files that the runner holds."""


def in_dtype(runner: Runner, dtype: torch.dtype) -> Runner:
    """Return a runner that computes in `dtype` if it can, and else as it does now."""
    if dtype == torch.float32:
        return runner
    return runner.with_dtype(dtype) or runner
