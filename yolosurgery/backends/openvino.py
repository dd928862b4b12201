"""Run an OpenVINO model on the CPU."""

from collections import Counter
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends.graph_metadata import read_yaml_metadata
from yolosurgery.backends.graph_runner import (
    SATURATING_LOGIT,
    GraphRunner,
    InferenceResult,
    Node,
    Overrides,
    find_last_convs,
    guess_task,
)
from yolosurgery.backends.preprocessing import ImageInput
from yolosurgery.backends.runner import Kernel, Output
from yolosurgery.errors import InputError
from yolosurgery.results import Precision, TensorInfo
from yolosurgery.safety import dependencies, files

_CONVOLUTIONS = ("Convolution", "GroupConvolution")
_ONNX_OP_TYPES = {"Convolution": "Conv", "GroupConvolution": "Conv", "ShapeOf": "Shape"}  # all that we tell apart
_WEIGHT_SLOT = 1  # among a convolution's inputs
_MAX_REASON_LENGTH = 200


def _last_line(error: Exception) -> str:
    """Return the reason in an OpenVINO error. The lines before it only name places in OpenVINO's source."""
    lines = str(error).strip().splitlines()
    return lines[-1][:_MAX_REASON_LENGTH] if lines else "no reason given"


@cache
def _core() -> Any:
    """Return the process's only `Core`, which is never destroyed.

    Each Core swaps the stack that signal handlers run on, and two that end out of order leave a freed one in place.
    """
    core = dependencies.import_openvino().Core()
    core.set_property({"ENABLE_MMAP": False})  # on Windows, a mapped file can be neither replaced nor moved
    return core


def read_model(path: Path) -> Any:
    """Load an .xml or an .onnx file as an `openvino.Model`. Raises InputError if that fails."""
    try:
        return _core().read_model(files.to_utf8_path(path))
    except RuntimeError as error:
        advice = "Name a model's .xml, with its whole .bin beside it." if path.suffix != ".onnx" else "Leave that out."
        raise InputError(f"OpenVINO cannot load it ({_last_line(error)}). {advice}") from error


def read_onnx(serialised: bytes) -> Any:
    """Convert a serialised ONNX model to an `openvino.Model`. Raises InputError with OpenVINO's reason."""
    try:
        return _core().read_model(serialised)
    except RuntimeError as error:
        raise InputError(_last_line(error)) from error


def create_infer_request(model: Any) -> Any:
    """Compile a model for the CPU, and return an `InferRequest`. Raises InputError if that fails."""
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        # It would otherwise choose bf16 or fp16 on some processors, which is the host's rounding and not the file's.
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    try:
        compiled = _core().compile_model(model, "CPU", settings)
    except RuntimeError as error:
        raise InputError(f"OpenVINO cannot compile it for the CPU ({_last_line(error)}). Convert it again.") from error
    return compiled.create_infer_request()


def _to_tensor_info(number: int, port: Any) -> TensorInfo:
    """Describe one of a model's inputs or outputs, under the shortest of its names."""
    name = min(port.get_names(), key=len, default=f"output{number}")
    partial_shape = port.get_partial_shape()
    shape = []
    if partial_shape.rank.is_static:
        shape = [side.get_length() if side.is_static else None for side in partial_shape]
    return TensorInfo(name, shape, np.dtype(port.get_element_type().to_dtype()).name)


def _read_embedded_metadata(model: Any) -> dict[str, str]:
    """Return the ONNX metadata that the converter has carried into the model."""
    if not model.has_rt_info(["framework"]):
        return {}
    entries = model.get_rt_info(["framework"]).astype(dict)
    return {key: value.astype(str) for key, value in entries.items()}


def _find_producer(operator: Any, slot: int) -> Any:
    """Return the operator that produces an input, looking through changes of type."""
    producer = operator.input_value(slot).get_node()
    return _find_producer(producer, 0) if producer.get_type_name() == "Convert" else producer


def _find_convs(model: Any) -> list[Any]:
    return [operator for operator in model.get_ordered_ops() if operator.get_type_name() in _CONVOLUTIONS]


def _detect_precision(model: Any) -> Precision:
    """Return the lowest precision that any part of the model uses."""
    operators = model.get_ordered_ops()
    # NNCF either marks what to quantise, or has already stored the weights as integers with a scale.
    has_fake_quantize = any(operator.get_type_name() == "FakeQuantize" for operator in operators)
    weight_producers = {_find_producer(conv, _WEIGHT_SLOT).get_type_name() for conv in _find_convs(model)}
    if has_fake_quantize or "Multiply" in weight_producers:
        return "int8"
    element_types = {port.get_element_type().get_type_name() for operator in operators for port in operator.outputs()}
    return "fp16" if "f16" in element_types else "fp32"


def _read_quantised_kernel(conv: Any) -> Kernel | None:
    """Return a convolution's weights, if they are stored as a four-dimensional constant times a constant scale."""
    product = _find_producer(conv, _WEIGHT_SLOT)
    if product.get_type_name() != "Multiply":
        return None
    factors = [_find_producer(product, slot) for slot in (0, 1)]
    if any(factor.get_type_name() != "Constant" for factor in factors):
        return None
    quantised, scale = (torch.from_numpy(factor.get_data(dtype=np.float32, copy=True)) for factor in factors)
    return Kernel(quantised * scale, scale.abs()) if quantised.ndim == 4 else None


def _to_node(operator: Any) -> Node:
    """Describe an operator, with each tensor named after the operator that produces it."""
    inputs = [value.get_node().get_name() for value in operator.input_values()]
    return Node(_ONNX_OP_TYPES.get(operator.get_type_name(), ""), inputs, [operator.get_name()])


def _saturate_last_convs(model: Any) -> None:
    """Add a large constant to the output of each last convolution, in place."""
    operators = {operator.get_name(): operator for operator in model.get_ordered_ops()}
    for conv in find_last_convs([_to_node(operator) for operator in operators.values()]):
        port = operators[conv.output[0]].output(0)
        consumers = port.get_target_inputs()  # before the Add becomes one of them
        # Twice the logit, since the convolution's own bias is still added after it.
        offset = np.array(2 * SATURATING_LOGIT, port.get_element_type().to_dtype())
        saturated = dependencies.import_openvino().opset13.add(port, offset)
        for consumer in consumers:
            consumer.replace_source_output(saturated.output(0))


class OpenVinoRunner(GraphRunner):
    """An OpenVINO .xml file, with its .bin."""

    runtime = "OpenVINO"
    declares_shapes = True

    def __init__(self, path: files.PathLike, overrides: Overrides) -> None:
        dependencies.import_openvino()  # a missing package is reported before any problem with the file
        with files.reading(path) as readable_path:
            model = read_model(readable_path)
            raw_metadata = _read_embedded_metadata(model) | read_yaml_metadata(readable_path)
            inputs = [_to_tensor_info(number, port) for number, port in enumerate(model.inputs)]
            self.outputs = [_to_tensor_info(number, port) for number, port in enumerate(model.outputs)]
            image_input = ImageInput.from_inputs(
                inputs, self._find_pixel_format(readable_path, raw_metadata, overrides)
            )
            self._set_input_and_metadata(image_input, guess_task(image_input, self.outputs), raw_metadata)
            self._model = model
            self._request = create_infer_request(model)
        op_types = (operator.get_type_name() for operator in model.get_ordered_ops())
        self.operators = Counter(op_type for op_type in op_types if op_type not in ("Constant", "Parameter", "Result"))
        self._finish_opening(readable_path, "openvino", _detect_precision(model), overrides.display_path)

    def _run_request(self, request: Any, batch: np.ndarray) -> InferenceResult:
        """Run an InferRequest. Any results beyond the model's own outputs are intermediate feature maps."""
        values = request.infer([batch]).to_tuple()
        outputs = {output.name: value for output, value in zip(self.outputs, values, strict=False)}
        feature_maps = dict(enumerate(values[len(self.outputs) :]))
        return outputs, feature_maps

    def infer(self, batch: np.ndarray) -> InferenceResult:
        return self._run_request(self._request, batch)

    @cached_property
    def _request_with_conv_inputs(self) -> Any:
        model = self._model.clone()
        model.add_outputs([conv.input_value(0) for conv in _find_convs(model)])
        return create_infer_request(model)

    def run_with_conv_inputs(self, images: Tensor) -> Output:
        return self._run_inference(partial(self._run_request, self._request_with_conv_inputs), images)

    def kernels(self) -> list[Kernel]:
        kernels = (_read_quantised_kernel(conv) for conv in _find_convs(self._model))
        return [kernel for kernel in kernels if kernel is not None]

    def run_saturated(self, images: Tensor) -> Output | None:
        model = self._model.clone()
        _saturate_last_convs(model)
        return self._run_inference(partial(self._run_request, create_infer_request(model)), images)
