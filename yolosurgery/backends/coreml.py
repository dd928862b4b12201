"""Run a Core ML .mlpackage: on Apple's runtime on macOS, and elsewhere operator by operator in torch."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from yolosurgery.backends.coreml_emulator import Emulator
from yolosurgery.backends.graph_runner import (
    SATURATING_LOGIT,
    Arrays,
    GraphRunner,
    InferenceResult,
    Node,
    Overrides,
    find_last_convs,
    guess_task,
)
from yolosurgery.backends.nms_emulator import emulate_nms
from yolosurgery.backends.preprocessing import ImageInput
from yolosurgery.backends.runner import Kernel, Output
from yolosurgery.errors import InputError, first_line, format_names
from yolosurgery.options import PixelFormat
from yolosurgery.results import NmsSettings, Precision, TensorInfo
from yolosurgery.safety import dependencies, files

_HAS_APPLE_RUNTIME = sys.platform == "darwin"
_CONTENT = Path("Data", "com.apple.CoreML")  # inside the package
_SPEC = _CONTENT / "model.mlmodel"
_DETECTIONS = "detections"  # the one array that stands for the two outputs of a pipeline's NMS


class _Package(NamedTuple):
    """The parts of an .mlpackage."""

    description: Any  # of the whole: its inputs, its outputs and its metadata
    program_spec: Any
    program: Any  # in MIL
    nms: Any  # the NonMaximumSuppression that follows it in a pipeline, or None


def _read_package(path: Path) -> _Package:
    """Read one ML program, or a pipeline of one and NMS. Raises InputError."""
    try:
        spec = _read_spec(path)
        stages = list(spec.pipeline.models) or [spec]
        kinds = [stage.WhichOneof("Type") for stage in stages]
        if kinds in (["mlProgram"], ["mlProgram", "nonMaximumSuppression"]):
            loader = import_module("coremltools.converters.mil.frontend.milproto.load")
            program = loader.load(stages[0], stages[0].specificationVersion, str(path / _CONTENT / "weights"))
            return _Package(
                spec.description, stages[0], program, stages[1].nonMaximumSuppression if stages[1:] else None
            )
    except Exception as error:  # protobuf's and coremltools' errors share no useful base class
        raise InputError(f"coremltools cannot read it ({first_line(error)}). Copy or export it again.") from error
    raise InputError(f"it holds a Core ML {format_names(list(map(str, kinds)))}, and no ML program. Export it as one.")


def _read_spec(path: Path) -> Any:
    spec = dependencies.import_coremltools().proto.Model_pb2.Model()
    spec.ParseFromString((path / _SPEC).read_bytes())
    return spec


def read_without_metadata(path: Path) -> list[bytes]:
    """Return a package's specification with its metadata removed, and then each of its files of weights."""
    spec = _read_spec(path)
    spec.description.ClearField("metadata")
    weights = sorted(part for part in (path / _CONTENT / "weights").glob("*") if part.is_file())
    return [spec.SerializeToString(deterministic=True), *(part.read_bytes() for part in weights)]


def add_metadata(path: Path, key: str, value: str) -> None:
    """Add an entry to a package's user-defined metadata, in place."""
    spec = _read_spec(path)
    spec.description.metadata.userDefined[key] = value
    (path / _SPEC).write_bytes(spec.SerializeToString(deterministic=True))


def _to_rows(confidences: np.ndarray, coordinates: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Turn the two outputs of Core ML's NMS into (1, boxes, 6) of corners in pixels, score and class index."""
    centres, sizes = np.split(coordinates * np.tile(size[::-1], 2), 2, axis=1)
    columns = [
        centres - sizes / 2,
        centres + sizes / 2,
        confidences.max(1, initial=0)[:, None],
        confidences.argmax(1)[:, None],
    ]
    return np.concatenate(columns, 1, dtype=np.float32)[None]


def _describe_image(feature: Any) -> tuple[TensorInfo, str]:
    """Return an image input as a tensor of bytes, and the name of its colour space."""
    if feature.type.WhichOneof("Type") != "imageType":
        raise InputError(f"its input `{feature.name}` is no image. Export it with an image input.")
    image = feature.type.imageType
    colours = image.ColorSpace.Name(image.colorSpace)
    return TensorInfo(
        feature.name, [1, 3 if colours in ("RGB", "BGR") else 1, image.height, image.width], "uint8"
    ), colours


class CoreMlRunner(GraphRunner):
    """An .mlpackage that takes one image. Runs that look inside it are always emulated."""

    def __init__(self, path: files.PathLike, overrides: Overrides) -> None:
        self._ct = ct = dependencies.import_coremltools()
        self.emulated = None if _HAS_APPLE_RUNTIME else "coreml"
        self.runtime = "Core ML's operators in torch" if self.emulated else "Core ML"
        with files.reading(path) as self._path:
            package = _read_package(self._path)
            self._nms = package.nms
            self._emulator = Emulator(package.program, ct.converters.mil.mil.types.fp16)
            if self.emulated:
                self._emulator.check_can_run()
            raw_metadata = dict(sorted(package.description.metadata.userDefined.items()))
            images = [_describe_image(feature) for feature in package.program_spec.description.input]
            self._is_bgr = any(colours == "BGR" for _, colours in images)
            # The image's colour space says which order the model takes. Only gray in place of colour needs
            # the metadata.
            recorded = self._find_pixel_format(self._path, raw_metadata, overrides)
            words = ["bgr"] * self._is_bgr + ["gray"] * ("gray" in recorded)
            image_input = ImageInput.from_inputs([tensor for tensor, _ in images], PixelFormat.parse(words or None))
            self.outputs = [TensorInfo(each.name, list(each.shape), "float32") for each in self._emulator.outputs]
            if self._nms:
                self.outputs = self._describe_nms_outputs()
            self._set_input_and_metadata(image_input, guess_task(image_input, self.outputs), raw_metadata)
        self.operators = self._emulator.counts + Counter(["NonMaximumSuppression"] if self._nms else [])
        self._finish_opening(self._path, "coreml", self._detect_precision(), overrides.display_path)

    def _describe_nms_outputs(self) -> list[TensorInfo]:
        shapes = {output.name: output.shape for output in self.outputs}
        if not shapes.keys() >= {self._nms.confidenceInputFeatureName, self._nms.coordinatesInputFeatureName}:
            raise InputError("its NMS reads outputs that its program does not give. Export it again.")
        classes = shapes[self._nms.confidenceInputFeatureName][-1]
        return [
            TensorInfo(self._nms.confidenceOutputFeatureName, [None, classes], "float32"),
            TensorInfo(self._nms.coordinatesOutputFeatureName, [None, 4], "float32"),
        ]

    def _emulate_nms(self, outputs: Arrays, size: Sequence[int]) -> np.ndarray:
        nms = self._nms
        boxes = outputs[nms.coordinatesInputFeatureName] * np.tile(size[::-1], 2)
        settings = NmsSettings(nms.confidenceThreshold, nms.iouThreshold, None, agnostic=not nms.pickTop.perClass)
        return emulate_nms(boxes, outputs[nms.confidenceInputFeatureName], settings)[None]

    @property
    def _convs(self) -> list[Any]:
        return [operator for operator in self._emulator.operators if operator.op_type == "conv"]

    def _detect_precision(self) -> Precision:
        if any(
            conv.weight.op.op_type in ("constexpr_affine_dequantize", "constexpr_lut_to_dense") for conv in self._convs
        ):
            return "int8"
        is_fp16 = any(conv.weight.dtype is self._ct.converters.mil.mil.types.fp16 for conv in self._convs)
        return "fp16" if is_fp16 else "fp32"

    @cached_property
    def _apple_model(self) -> Any:
        # The GPU and the Neural Engine compute in fp16 whatever the file says, which is the host's rounding.
        return self._ct.models.MLModel(str(self._path), compute_units=self._ct.ComputeUnit.CPU_ONLY)

    def infer(self, batch: np.ndarray) -> InferenceResult:
        if self.emulated:
            return self._emulate(batch)
        # Core ML takes a PIL image in its true colours, and reorders them itself for a BGR model.
        pixels = (batch[0, ::-1] if self._is_bgr else batch[0]).transpose(1, 2, 0)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        results = self._apple_model.predict({self.input.tensor.name: image})
        outputs = {output.name: results[output.name] for output in self.outputs}
        if self._nms:
            confidences, coordinates = outputs.values()
            outputs = {_DETECTIONS: _to_rows(confidences, coordinates, batch.shape[2:])}
        return outputs, {}

    def _emulate(
        self, batch: np.ndarray, intermediates: Sequence[Any] = (), replaced: Mapping[Any, float] | None = None
    ) -> InferenceResult:
        outputs = self._emulator.outputs
        values = [
            each.numpy()
            for each in self._emulator.run(torch.from_numpy(batch).float(), [*outputs, *intermediates], replaced)
        ]
        named = {output.name: value for output, value in zip(outputs, values, strict=False)}
        if self._nms:
            named = {_DETECTIONS: self._emulate_nms(named, batch.shape[2:])}
        return named, dict(enumerate(values[len(outputs) :]))

    def run_with_conv_inputs(self, images: Tensor) -> Output:
        conv_inputs = list(dict.fromkeys(conv.x for conv in self._convs))
        return self._run_inference(partial(self._emulate, intermediates=conv_inputs), images)

    def kernels(self) -> list[Kernel]:
        kernels = []
        for conv in self._convs:
            source = conv.weight.op
            if source.op_type == "constexpr_affine_dequantize" and source.axis.val == 0:
                scale = torch.tensor(np.asarray(source.scale.val, np.float32)).view(-1, 1, 1, 1)
                kernels.append(Kernel(self._emulator.constant(conv.weight), scale))
        return kernels

    def run_saturated(self, images: Tensor) -> Output | None:
        nodes = [
            Node("Conv" if operator.op_type == "conv" else "", operator.get_flattened_inputs(), operator.outputs)
            for operator in self._emulator.operators
        ]
        saturated = {conv.output[0]: SATURATING_LOGIT for conv in find_last_convs(nodes)}
        return self._run_inference(partial(self._emulate, replaced=saturated), images)
