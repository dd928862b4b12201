"""Run a .tflite file on LiteRT."""

import ast
import json
import sys
import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends import litert_trial
from yolosurgery.backends.graph_metadata import read_yaml_metadata, to_raw_metadata
from yolosurgery.backends.graph_runner import (
    SATURATING_INT32,
    SATURATING_LOGIT,
    GraphRunner,
    InferenceResult,
    Node,
    Overrides,
    find_last_convs,
    guess_task,
    sort_naturally,
)
from yolosurgery.backends.preprocessing import ImageInput
from yolosurgery.backends.repo.transport import run_program
from yolosurgery.backends.runner import Kernel, Output
from yolosurgery.errors import InputError, first_line
from yolosurgery.results import Precision, TensorInfo
from yolosurgery.safety import dependencies, files, limits

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_WEIGHT_SLOT = 1  # among a convolution's inputs
_BIAS_SLOT = 2

_TensorDetails = dict[str, Any]  # as the interpreter's `get_tensor_details` gives them


def _read_packed_metadata(path: Path) -> dict[str, str]:
    """Return the raw metadata in a zip archive appended to the file: YOLOv5's Python literal, or ultralytics' JSON."""
    if not zipfile.is_zipfile(path):
        return {}
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.filename.endswith(("meta.txt", "metadata.json")):
                    limits.enforce(entry.file_size, limits.YAML_BYTES * 4, "the length of its metadata")
                    parse: Any = json.loads if entry.filename.endswith(".json") else ast.literal_eval
                    return to_raw_metadata(parse(archive.read(entry).decode()))
    except (zipfile.BadZipFile, ValueError, SyntaxError, TypeError, RecursionError) as error:
        raise InputError("the metadata that is packed with it is damaged. Convert it again.") from error
    return {}


def _check_does_not_crash(path: Path) -> None:
    """Run the file in another process first. Raises InputError if that dies."""
    command = [sys.executable, "-I", litert_trial.__file__, str(path.absolute()), *sys.path]
    if run_program(command).returncode:
        raise InputError("LiteRT crashes on it, so it is damaged. Copy or export it again.")


def _to_node(operator: dict[str, Any]) -> Node:
    op_type = "Conv" if operator["op_name"] in _CONVOLUTIONS else operator["op_name"]
    return Node(op_type, operator["inputs"], operator["outputs"])


def _to_tensor_info(name: str, details: _TensorDetails) -> TensorInfo:
    shape = details["shape"].tolist()
    dtype = np.dtype(details["dtype"]).name
    scale, zero_point = details["quantization"]
    if not scale:
        return TensorInfo(name, shape, dtype)
    return TensorInfo(name, shape, dtype, scale=float(scale), zero_point=int(zero_point))


def _read_dequantised(interpreter: Any, details: _TensorDetails) -> np.ndarray:
    """Return a tensor's current values, dequantised if it has a scale."""
    array = interpreter.get_tensor(details["index"])
    scale, zero_point = details["quantization"]
    if not scale:
        return array
    return (array.astype(np.float32) - zero_point) * np.float32(scale)


def _make_saturating_bias(bias: _TensorDetails) -> np.ndarray:
    """Return values for a bias tensor that stand for the saturating logit, as far as its type allows."""
    value = SATURATING_LOGIT
    if np.dtype(bias["dtype"]).kind != "f":
        value = SATURATING_LOGIT / bias["quantization_parameters"]["scales"]
    return np.full(bias["shape"], np.minimum(value, SATURATING_INT32), bias["dtype"])


class LiteRtRunner(GraphRunner):
    """A .tflite file, on the CPU."""

    runtime = "LiteRT"
    gives_channels_last = True

    def __init__(self, path: files.PathLike, overrides: Overrides) -> None:
        self._litert = dependencies.import_litert()
        with files.reading(path) as self._path:
            if not overrides.is_our_own:
                _check_does_not_crash(self._path)
            self._interpreter = self._open_interpreter(preserve_tensors=False)
            self._tensor_details = {details["index"]: details for details in self._interpreter.get_tensor_details()}
            operators = [op for op in self._interpreter._get_ops_details() if op["op_name"] != "DELEGATE"]
            self._nodes = [_to_node(operator) for operator in operators]
            self.operators = Counter(operator["op_name"] for operator in operators)
            self._output_details = self._find_outputs()
            self.outputs = [_to_tensor_info(name, details) for name, details in self._output_details.items()]
            raw_metadata = _read_packed_metadata(self._path) or read_yaml_metadata(self._path)
            inputs = [_to_tensor_info(details["name"], details) for details in self._interpreter.get_input_details()]
            image_input = ImageInput.from_inputs(inputs, self._find_pixel_format(self._path, raw_metadata, overrides))
            self._set_input_and_metadata(image_input, guess_task(image_input, self.outputs), raw_metadata)
        self.metadata = replace(self.metadata, may_give_normalised_boxes=True)
        self._finish_opening(self._path, "tflite", self._detect_precision(), overrides.display_path)

    def _open_interpreter(self, preserve_tensors: bool) -> Any:
        """Load the file into a new interpreter. With `preserve_tensors`, every tensor can be read after a run."""
        try:
            content = self._path.read_bytes()
            return litert_trial.open_interpreter(self._litert, content, torch.get_num_threads(), preserve_tensors)
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"LiteRT cannot load it ({first_line(error)}). Name a whole .tflite file, from before any compiler "
                "for an NPU such as Vela or the Edge TPU's."
            ) from error

    @cached_property
    def _interpreter_with_intermediates(self) -> Any:
        return self._open_interpreter(preserve_tensors=True)

    def _find_outputs(self) -> dict[str, _TensorDetails]:
        """Return the outputs by name. The names in a sole signature are preferred, since they are the ONNX graph's."""
        signatures = list(self._interpreter.get_signature_list())
        if len(signatures) == 1:
            outputs = self._interpreter.get_signature_runner(signatures[0]).get_output_details()
        else:
            outputs = {details["name"]: details for details in self._interpreter.get_output_details()}
        return {name: outputs[name] for name in sort_naturally(outputs)}

    @property
    def _convs(self) -> list[Node]:
        return [node for node in self._nodes if node.op_type == "Conv"]

    def _find_stored_tensor(self, index: int) -> _TensorDetails:
        """Return the tensor that stores a convolution's weights or bias, looking through a DEQUANTIZE."""
        for node in self._nodes:
            if node.op_type == "DEQUANTIZE" and index in node.output:
                return self._tensor_details[node.input[0]]
        return self._tensor_details[index]

    def _find_weight_tensors(self) -> list[_TensorDetails]:
        return [self._find_stored_tensor(conv.input[_WEIGHT_SLOT]) for conv in self._convs]

    def _detect_precision(self) -> Precision:
        """Return the lowest precision that any convolution's weights are stored in."""
        dtypes = {np.dtype(details["dtype"]) for details in self._find_weight_tensors()}
        if any(dtype.kind != "f" for dtype in dtypes):
            return "int8"
        return "fp16" if np.dtype(np.float16) in dtypes else "fp32"

    def _invoke(self, interpreter: Any, batch: np.ndarray, intermediates: Sequence[int] = ()) -> InferenceResult:
        """Run an interpreter. `intermediates` are the indices of the feature maps to return, with channels first."""
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], batch)
        interpreter.invoke()
        outputs = {name: _read_dequantised(interpreter, details) for name, details in self._output_details.items()}
        feature_maps = {
            number: _read_dequantised(interpreter, self._tensor_details[index]).transpose(0, 3, 1, 2)
            for number, index in enumerate(intermediates)
        }
        return outputs, feature_maps

    def infer(self, batch: np.ndarray) -> InferenceResult:
        return self._invoke(self._interpreter, batch)

    def run_with_conv_inputs(self, images: Tensor) -> Output:
        # Converters move a convolution's padding into an operator before it. The map without that border is wanted.
        before_padding = {node.output[0]: node.input[0] for node in self._nodes if node.op_type in ("PAD", "PADV2")}
        conv_inputs = (before_padding.get(conv.input[0], conv.input[0]) for conv in self._convs)
        intermediates = list(dict.fromkeys(conv_inputs))
        inference = partial(self._invoke, self._interpreter_with_intermediates, intermediates=intermediates)
        return self._run_inference(inference, images)

    def kernels(self) -> list[Kernel]:
        kernels = []
        for details in self._find_weight_tensors():
            quantisation = details["quantization_parameters"]
            if not len(quantisation["scales"]) or quantisation["quantized_dimension"] != 0:
                continue
            scale = torch.tensor(quantisation["scales"]).view(-1, 1, 1, 1)
            zero_point = torch.tensor(quantisation["zero_points"]).view(-1, 1, 1, 1)
            channels_last = torch.tensor(self._interpreter_with_intermediates.get_tensor(details["index"]))
            quantised = channels_last.permute(0, 3, 1, 2)
            kernels.append(Kernel((quantised - zero_point) * scale, scale))
        return kernels

    def run_saturated(self, images: Tensor) -> Output | None:
        interpreter = self._open_interpreter(preserve_tensors=True)  # a new one, since its biases are overwritten
        for conv in find_last_convs(self._nodes):
            has_bias = len(conv.input) > _BIAS_SLOT and conv.input[_BIAS_SLOT] >= 0
            if not has_bias:
                return None
            bias = self._find_stored_tensor(conv.input[_BIAS_SLOT])
            interpreter.set_tensor(bias["index"], _make_saturating_bias(bias))
        return self._run_inference(partial(self._invoke, interpreter), images)
