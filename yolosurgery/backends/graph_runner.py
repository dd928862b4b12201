"""The base of every runner that has no torch modules: graphs in a runtime, callables and saved tensors."""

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
from yolosurgery.nn.roots import normalise_imagenet
from yolosurgery.options import PixelFormat
from yolosurgery.results import Format, ModelInfo, Precision, Task, TensorInfo
from yolosurgery.safety import files

Arrays = dict[str, np.ndarray]
InferenceResult = tuple[Arrays, dict[int, np.ndarray]]  # the outputs by name, and intermediate feature maps by number
Inference = Callable[[np.ndarray], InferenceResult]

SATURATING_LOGIT = 30.0  # its sigmoid is 1 in any precision
SATURATING_INT32 = 1 << 30  # a quantised bias that saturates its convolution, and leaves room in the accumulator
_CONV_OP_TYPES = ("Conv", "ConvInteger", "QLinearConv")
# As ONNX, TensorRT's plugins, LiteRT, OpenVINO and ncnn name it.
_NMS_OPERATOR = re.compile(r"non_?max_?suppression|nms|detection_?(output|postprocess)", re.IGNORECASE)


@dataclass(frozen=True)
class Overrides:
    """What the user has said of a model, in place of what its file says. None leaves it to the file."""

    pixels: PixelFormat | None = None
    size: Size | None = None
    precision: Precision | None = None
    display_path: object = None  # what reports call the file, if its path is only a temporary one
    is_our_own: bool = False  # it has just been written, so it needs no trial run in another process


class Node(NamedTuple):
    """An operator of any format, with the attributes of an ONNX node."""

    op_type: str
    input: Sequence[Any]
    output: Sequence[Any]


def find_last_convs(nodes: Sequence[Any]) -> list[Any]:
    """Return the convolutions whose values reach no other convolution. `nodes` are in topological order."""
    upstream_of_conv: set[Any] = set()  # the tensors that some convolution's input is computed from
    last_convs = []
    for node in reversed(nodes):
        is_conv = node.op_type in _CONV_OP_TYPES
        reaches_conv = not upstream_of_conv.isdisjoint(node.output)
        if is_conv and not reaches_conv:
            last_convs.append(node)
        if node.op_type != "Shape" and (is_conv or reaches_conv):
            upstream_of_conv.update(node.input)
    return last_convs[::-1]


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Sort names so that `out2` comes before `out10`. Converters shuffle the outputs, but keep their numbers."""

    def pad_numbers(name: str) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)

    return sorted(names, key=pad_numbers)


def guess_task(image_input: ImageInput, outputs: Sequence[TensorInfo]) -> Task:
    """Return "classify" if every output has one row for each image, and otherwise "detect"."""

    def is_one_row_per_image(shape: Sequence[int | None]) -> bool:
        return len(shape) >= 2 and shape[0] in (image_input.batch, None) and all(side == 1 for side in shape[2:])

    return "classify" if all(is_one_row_per_image(output.shape) for output in outputs) else "detect"


class GraphRunner(Runner):
    """A runner that hands a numpy batch to a runtime. Subclasses set the input and metadata, and define `infer`."""

    reuses_buffers = True  # the next run overwrites the arrays that `infer` returned, so they must be copied
    gives_channels_last = False  # in the feature maps among its outputs, as a rule
    input: ImageInput
    outputs: Sequence[TensorInfo]  # as far as the file declares them
    raw_metadata: Mapping[str, str]
    operators: Mapping[str, int]  # how many there are of each type
    opset: int | None = None  # only for ONNX
    ir_version: int | None = None  # only for ONNX

    def infer(self, batch: np.ndarray) -> InferenceResult:
        """Run the model on a preprocessed batch. Quantised outputs are returned dequantised."""
        raise NotImplementedError

    def _find_pixel_format(self, path: Path, raw_metadata: dict[str, str], overrides: Overrides) -> PixelFormat:
        """Return the pixel format that the user gave, or else the one in the metadata, or else the export JSON's."""
        if overrides.pixels is not None:
            return overrides.pixels
        if "values" in raw_metadata:  # our own metadata has survived the conversion
            return graph_metadata.parse_pixel_format(raw_metadata.get("input"))
        export_json = graph_metadata.find_export_json(path)
        if export_json is None:
            return PixelFormat()
        pixels = graph_metadata.parse_pixel_format(export_json.content.get("input"))
        if pixels:
            note = f"{export_json.path} says that {path.name} takes --input {pixels}, so it was fed that."
            self.notes = (*self.notes, note)
        return pixels

    def _set_input_and_metadata(self, image_input: ImageInput, task: Task, raw_metadata: dict[str, str]) -> None:
        """Set the runner's input, and parse its metadata."""
        is_gray = "gray" in image_input.pixels
        model_channels = 3 if is_gray else image_input.channels  # a gray graph stands for a colour model
        metadata = graph_metadata.parse_metadata(raw_metadata, task, model_channels)
        self.metadata = replace(metadata, fixed_size=image_input.size, fixed_batch=image_input.batch, is_gray=is_gray)
        self.input = image_input
        self.raw_metadata = raw_metadata
        self.has_declared_input = bool(image_input.pixels)
        # YOLOv5's classifiers take ImageNet-normalised images. ultralytics', whose files name a task, take 0..1.
        # One that takes plain pixels does the normalising inside.
        takes_plain_pixels = "task" in raw_metadata or image_input.takes_0_to_255 or bool(image_input.pixels)
        self._needs_imagenet_normalisation = task == "classify" and not takes_plain_pixels

    def _finish_opening(
        self, path: Path, file_format: Format, precision: Precision, display_path: object = None
    ) -> None:
        """Set `info`, and detect built-in NMS. The input, the metadata and `operators` must be set already."""
        self.info = ModelInfo(
            path=str(display_path or path),
            sha256=files.sha256(path),
            format=file_format,
            precision=precision,
            detail=str(self.input),
        )
        if self.metadata.has_nms or any(_NMS_OPERATOR.search(operator) for operator in self.operators):
            # Its rows of detections have the shape of a classifier's logits, so the task may have been guessed wrongly.
            self.metadata = replace(self.metadata, has_nms=True, task="detect")
            self._needs_imagenet_normalisation = False

    def _batch_indices(self, image_count: int) -> Tensor:
        """Return which image goes in each place of the batch. They repeat in turn, to fill a fixed batch."""
        return torch.arange(self.input.batch or image_count) % image_count

    def preprocess(self, images: Tensor) -> np.ndarray:
        """Preprocess RGB images in 0..1 into the array that the runtime takes. A fixed batch is filled with repeats."""
        images = images[:, : self.metadata.channels]
        if self._needs_imagenet_normalisation and images.shape[1] == 3:
            images = normalise_imagenet(images)
        return self.input.to_array(images[self._batch_indices(len(images))])

    def run(self, images: Tensor, with_layers: bool = False) -> Output:
        return self._run_inference(self.infer, images)

    def _run_inference(self, inference: Inference, images: Tensor) -> Output:
        """Preprocess `images`, call `inference`, and return its numeric outputs and float feature maps as tensors."""
        batch = self.preprocess(images)
        try:
            outputs, feature_maps = inference(batch)
        except YolosurgeryError:
            raise
        except Exception as error:  # no runtime's errors share a useful base class
            raise RunError(f"{self.info.path}: {self._describe_failure(first_line(error))}") from error

        def to_tensor(array: np.ndarray) -> Tensor:
            dtype = np.float32 if array.dtype.kind == "f" else None
            tensor = torch.from_numpy(np.array(array, dtype) if self.reuses_buffers else np.asarray(array, dtype))
            # After NMS, the first axis may count the detections.
            has_batch_axis = tensor.shape[:1] == (len(batch),) and (tensor.ndim > 2 or not self.metadata.has_nms)
            return tensor[: len(images)] if has_batch_axis else tensor  # without the repeats that filled the batch

        arrays = {name: to_tensor(array) for name, array in outputs.items() if array.dtype.kind in "fiub"}
        layers = {
            number: to_tensor(array)
            for number, array in feature_maps.items()
            if array.ndim == 4 and array.dtype.kind == "f"
        }
        return Output(arrays, layers)

    def _describe_failure(self, reason: str) -> str:
        """Return the message for a run that failed. `reason` is the runtime's own."""
        message = f"{self.runtime} cannot run it at this size ({reason})."
        if self.declares_shapes and not all(self.metadata.fixed_size):
            message += (
                " It declares a free image size, but its grid may have been traced as a constant."
                " Export it for one fixed size, or with `yolosurgery export --dynamic`."
            )
        return message
