"""An OpenVINO model as a runner, on the CPU."""

from collections import Counter
from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends.graph_metadata import yaml_beside
from yolosurgery.backends.graph_runner import (
    SATURATING_LOGIT,
    Arrays,
    GraphRunner,
    Node,
    Overrides,
    last_convolutions,
    task_of,
)
from yolosurgery.backends.preprocessing import ImageInput
from yolosurgery.backends.runner import Kernel, Output
from yolosurgery.errors import InputError
from yolosurgery.results import Precision, TensorInfo
from yolosurgery.safety import dependencies, files

_CONVOLUTIONS = ("Convolution", "GroupConvolution")


def _reason(error: Exception) -> str:
    """Its messages start with the places in its own source."""
    return next(reversed(str(error).strip().splitlines()), "no reason given")[:200]


@cache
def _core() -> Any:
    """One, for good. Each swaps the stack that signals run on, and two that end out of order leave a freed one."""
    return dependencies.openvino().Core()


def read_model(path: Path) -> Any:
    try:
        return _core().read_model(files.for_runtime(path))
    except RuntimeError as error:
        advice = "Name a model's .xml, with its whole .bin beside it." if path.suffix != ".onnx" else "Leave that out."
        raise InputError(f"OpenVINO cannot load it ({_reason(error)}). {advice}") from error


def request_for(model: Any) -> Any:
    # It would otherwise choose bf16 or fp16 on some processors, which is the host's rounding and not the file's.
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    try:
        compiled = _core().compile_model(model, "CPU", {**settings, "INFERENCE_NUM_THREADS": torch.get_num_threads()})
    except RuntimeError as error:
        raise InputError(f"OpenVINO cannot compile it for the CPU ({_reason(error)}). Convert it again.") from error
    return compiled.create_infer_request()


def _described(number: int, port: Any) -> TensorInfo:
    sides = port.get_partial_shape() if port.get_partial_shape().rank.is_static else ()
    name = min(port.get_names(), key=len, default=f"output{number}")
    shape = [side.get_length() if side.is_static else None for side in sides]
    return TensorInfo(name, shape, np.dtype(port.get_element_type().to_dtype()).name)


def _source(operator: Any, slot: int) -> Any:
    """The operator that feeds an input, looking through changes of type."""
    source = operator.input_value(slot).get_node()
    return _source(source, 0) if source.get_type_name() == "Convert" else source


def _convolutions(model: Any) -> list[Any]:
    return [operator for operator in model.get_ordered_ops() if operator.get_type_name() in _CONVOLUTIONS]


def _precision(model: Any) -> Precision:
    """NNCF either marks what to quantise, or has already stored the weights as integers to be scaled."""
    operators = model.get_ordered_ops()
    weights = {_source(convolution, 1).get_type_name() for convolution in _convolutions(model)}
    if "Multiply" in weights or any(operator.get_type_name() == "FakeQuantize" for operator in operators):
        return "int8"
    types = {port.get_element_type().get_type_name() for operator in operators for port in operator.outputs()}
    return "fp16" if "f16" in types else "fp32"


class OpenVinoRunner(GraphRunner):
    runtime = "OpenVINO"
    declares_shapes = True

    def __init__(self, path: files.PathLike, overrides: Overrides) -> None:
        self._library = dependencies.openvino()
        with files.reading(path) as readable:
            self._model = model = read_model(readable)
            carried = model.get_rt_info(["framework"]).astype(dict) if model.has_rt_info(["framework"]) else {}
            raw_metadata = {key: value.astype(str) for key, value in carried.items()} | yaml_beside(readable)
            inputs, self.outputs = ([_described(*port) for port in enumerate(p)] for p in (model.inputs, model.outputs))
            image = ImageInput.of(inputs, self._find_pixels(readable, raw_metadata, overrides))
            self._adopt(image, task_of(image, self.outputs), raw_metadata)
            self._request = request_for(model)
        kinds = (operator.get_type_name() for operator in model.get_ordered_ops())
        self.operators = Counter(kind for kind in kinds if kind not in ("Constant", "Parameter", "Result"))
        self._identify(readable, "openvino", _precision(model))

    def _infer(self, request: Any, batch: np.ndarray) -> tuple[Arrays, dict[int, np.ndarray]]:
        values = request.infer([batch]).to_tuple()
        outputs = {output.name: value for output, value in zip(self.outputs, values, strict=False)}
        return outputs, dict(enumerate(values[len(self.outputs) :]))

    def infer(self, batch: np.ndarray) -> tuple[Arrays, dict[int, np.ndarray]]:
        return self._infer(self._request, batch)

    def _changed(self, change: Callable[[Any], None]) -> Any:
        change(model := self._model.clone())
        return request_for(model)

    @cached_property
    def _opened_up(self) -> Any:
        return self._changed(lambda model: model.add_outputs([conv.input_value(0) for conv in _convolutions(model)]))

    def run_with_conv_inputs(self, images: Tensor) -> Output:
        return self._run(partial(self._infer, self._opened_up), images)

    def kernels(self) -> list[Kernel]:
        kernels = []
        for scaled in (_source(convolution, 1) for convolution in _convolutions(self._model)):
            parts = [_source(scaled, slot) for slot in (0, 1)] if scaled.get_type_name() == "Multiply" else []
            if [part.get_type_name() for part in parts] == ["Constant"] * 2:
                levels, step = (torch.from_numpy(part.get_data(dtype=np.float32, copy=True)) for part in parts)
                kernels += [Kernel(levels * step, step.abs())] if levels.ndim == 4 else []
        return kernels

    def run_saturated(self, images: Tensor) -> Output | None:
        def add_to_last_convolutions(model: Any) -> None:
            operators = {operator.get_name(): operator for operator in model.get_ordered_ops()}
            kinds = {**dict.fromkeys(_CONVOLUTIONS, "Conv"), "ShapeOf": "Shape"}
            nodes = [
                Node(kinds.get(op.get_type_name(), ""), [v.get_node().get_name() for v in op.input_values()], [name])
                for name, op in operators.items()
            ]
            for node in last_convolutions(nodes):
                port = operators[node.output[0]].output(0)
                readers, amount = (
                    port.get_target_inputs(),
                    np.array(2 * SATURATING_LOGIT, port.get_element_type().to_dtype()),
                )
                louder = self._library.opset13.add(port, amount)
                for reader in readers:
                    reader.replace_source_output(louder.output(0))

        return self._run(partial(self._infer, self._changed(add_to_last_convolutions)), images)
