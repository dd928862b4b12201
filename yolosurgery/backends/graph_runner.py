"""What all runners without modules share: graphs in a runtime, callables and saved tensors."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends import graph_metadata
from yolosurgery.backends.preprocessing import ImageInput
from yolosurgery.backends.runner import Output, Runner
from yolosurgery.data.images import Size
from yolosurgery.errors import RunError, YolosurgeryError, first_line
from yolosurgery.nn.roots import imagenet_normalised
from yolosurgery.options import PixelFormat
from yolosurgery.results import Format, ModelInfo, Precision, Task, TensorInfo
from yolosurgery.safety import files

Arrays = dict[str, np.ndarray]
Inference = Callable[[np.ndarray], tuple[Arrays, dict[int, np.ndarray]]]  # the outputs, and feature maps by number
CONVOLUTIONS = ("Conv", "ConvInteger", "QLinearConv")
# In ONNX, TensorRT's plugins, LiteRT, OpenVINO and ncnn.
_NMS = re.compile(r"non_?max_?suppression|nms|detection_?(output|postprocess)", re.IGNORECASE)
SATURATING_LOGIT = 30.0  # a logit whose sigmoid is 1 in any precision


@dataclass(frozen=True)
class Overrides:
    """What the user says of a runner. None leaves it to the file."""

    pixels: PixelFormat | None = None
    size: Size | None = None
    precision: Precision | None = None


class Node(NamedTuple):
    """An operator of any format, in ONNX's terms."""

    op_type: str
    input: Sequence[Any]
    output: Sequence[Any]


def last_convolutions(nodes: Sequence[Any]) -> list[Any]:
    """Those whose output reaches no other."""
    feeding: set[Any] = set()
    last = []
    for node in reversed(nodes):
        is_read = not feeding.isdisjoint(node.output)
        last += [node] if node.op_type in CONVOLUTIONS and not is_read else []
        if node.op_type != "Shape" and (is_read or node.op_type in CONVOLUTIONS):
            feeding.update(node.input)
    return last[::-1]


def in_natural_order(names: Iterable[str]) -> list[str]:
    """`out2` before `out10`. Converters shuffle the outputs, but number them as they were."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))


def task_of(image: ImageInput, outputs: Sequence[TensorInfo]) -> Task:
    """A classifier gives one row for each image."""
    shapes = [output.shape for output in outputs]
    are_rows = all(len(s) >= 2 and set(s[2:]) <= {1} and s[0] in (image.batch, None) for s in shapes)
    return "classify" if are_rows else "detect"


class GraphRunner(Runner):
    runtime: str  # its name, for messages
    reuses_buffers = True  # for the outputs of its next run
    input: ImageInput
    outputs: Sequence[TensorInfo]  # as far as the file declares them
    raw_metadata: Mapping[str, str]
    operators: Mapping[str, int]
    opset: int | None = None  # these two are ONNX's
    ir_version: int | None = None

    def infer(self, batch: np.ndarray) -> tuple[Arrays, dict[int, np.ndarray]]:
        """An Inference. Quantised outputs come as the numbers that they stand for."""
        raise NotImplementedError

    def _find_pixels(self, path: Path, raw_metadata: dict[str, str], overrides: Overrides) -> PixelFormat:
        if overrides.pixels is not None:
            return overrides.pixels
        if "values" in raw_metadata:  # our own metadata has come through
            return graph_metadata.recorded_pixels(raw_metadata.get("input"))
        pixels, source = graph_metadata.pixels_beside(path)
        if pixels:
            self.notes = (*self.notes, f"{source} says that {path.name} takes --input {pixels}, so it was fed that.")
        return pixels

    def _adopt(self, image: ImageInput, task: Task, raw_metadata: dict[str, str]) -> None:
        is_gray = "gray" in image.pixels
        metadata = graph_metadata.recorded_facts(raw_metadata, task, 3 if is_gray else image.channels)
        self.metadata = replace(metadata, fixed_size=image.size, fixed_batch=image.batch, is_gray=is_gray)
        self.input, self.raw_metadata, self.has_declared_input = image, raw_metadata, bool(image.pixels)
        # ultralytics' classifiers, whose files name a task, take 0..1. One that takes plain pixels normalises inside.
        self._is_normalised = task == "classify" and not ("task" in raw_metadata or image.takes_bytes or image.pixels)

    def _identify(self, path: Path, kind: Format, precision: Precision, shown_as: object = None) -> None:
        """Finish opening a file, once its operators are known."""
        self.info = ModelInfo(str(shown_as or path), files.sha256(path), kind, precision, str(self.input))
        if any(_NMS.search(operator) for operator in self.operators):
            self.metadata = replace(self.metadata, has_nms=True)
        if self.metadata.has_nms:  # its rows of detections have the shape of a classifier's logits
            self.metadata = replace(self.metadata, task="detect")
            self._is_normalised = False

    def batch_of(self, images: Tensor) -> np.ndarray:
        """What the runtime is handed. A fixed batch is filled with repeats."""
        images = images[:, : self.metadata.channels]
        images = imagenet_normalised(images) if self._is_normalised and images.shape[1] == 3 else images
        return self.input.feed(images[torch.arange(self.input.batch or len(images)) % len(images)])

    def run(self, images: Tensor, with_layers: bool = False) -> Output:
        return self._run(self.infer, images)

    def _run(self, inference: Inference, images: Tensor) -> Output:
        batch = self.batch_of(images)
        try:
            arrays, maps = inference(batch)
        except YolosurgeryError:
            raise
        except Exception as error:  # no runtime's errors share a useful base class
            raise RunError(f"{self.info.path}: {self._failure(first_line(error))}") from error

        def converted(array: np.ndarray) -> Tensor:
            own: Any = np.array if self.reuses_buffers else np.asarray
            tensor = torch.from_numpy(own(array, np.float32 if array.dtype.kind == "f" else None))
            return tensor[: len(images)] if tensor.shape[:1] == (len(batch),) else tensor

        return Output(
            {name: converted(array) for name, array in arrays.items() if array.dtype.kind in "fiub"},
            {number: converted(array) for number, array in maps.items() if array.ndim == 4 and array.dtype.kind == "f"},
        )

    def _failure(self, reason: str) -> str:
        failure = f"{self.runtime} cannot run it at this size ({reason})."
        if self.declares_shapes and not all(self.metadata.fixed_size):
            failure += (
                " It declares a free image size, but its grid may have been traced as a constant."
                " Export it for one fixed size, or with `yolosurgery export --dynamic`."
            )
        return failure
