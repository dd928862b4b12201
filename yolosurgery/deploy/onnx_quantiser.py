"""Static INT8 quantisation with ONNX Runtime's quantiser, on activation ranges that we choose.

- The last convolutions, and everything after them, stay in floats. One scale cannot serve both pixels and scores.
- The ranges are those of `activation_ranges.py`.
- Weights take 7 bits, since x86 processors without VNNI overflow on 8 and give a wrong model with no warning.
- Each bias is corrected for that rounding.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from yolosurgery.backends.graph_runner import find_last_convs
from yolosurgery.backends.onnx_graph import layer_of
from yolosurgery.backends.onnx_runtime import open_session
from yolosurgery.deploy.activation_ranges import (
    HARDSWISH_FLOOR,
    SIGMOID_FLOOR,
    ActivationRange,
    share_ranges,
    typical_ranges,
)
from yolosurgery.deploy.bias_correction import correct_bias
from yolosurgery.deploy.onnx_passes import find_stem_tensors, find_upstream_nodes, replace_nodes
from yolosurgery.safety import dependencies

_MAX_WEIGHT = 64  # the largest integer weight under ONNX Runtime's `reduce_range`
_FLAT_BELOW = {"Sigmoid": SIGMOID_FLOOR, "HardSwish": HARDSWISH_FLOOR, "HardSigmoid": HARDSWISH_FLOOR}
# These only move or select values. With one scale for their inputs and their output, they need not requantise.
_SCALE_PRESERVING = ("Concat", "Resize", "MaxPool")


@contextmanager
def _silence_root_logger() -> Iterator[None]:
    """Hide the quantiser's advice. It goes through the root logger, and so would also configure that for the host."""
    root = logging.getLogger()
    previous_level = root.manager.disable
    null_handler = logging.NullHandler()
    logging.disable(logging.WARNING)
    root.addHandler(null_handler)
    try:
        yield
    finally:
        root.removeHandler(null_handler)
        logging.disable(previous_level)


def _find_body_nodes(graph: Any) -> list[Any]:
    """Return the nodes that the last convolutions depend on, in graph order. Only these are ever quantised."""
    return find_upstream_nodes(graph, (node.input[0] for node in find_last_convs(graph.node)))


def measure_tensors(
    model: Any, names: list[str], conv_inputs: list[str], batches: Iterable[np.ndarray]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the extremes of the named tensors, and the mean of each channel of `conv_inputs`.

    The extremes are each batch's minimum and maximum, widened to include 0, as (batches, tensors, 2). All these tensors
    are added to the outputs of `model`.
    """
    exposed = list(dict.fromkeys([*names, *conv_inputs]))
    model.graph.output.extend(dependencies.import_onnx().ValueInfoProto(name=name) for name in exposed)
    session = open_session(model.SerializeToString(), threads=torch.get_num_threads())
    extremes = []
    means = defaultdict(list)
    for batch in batches:
        tensors = dict(zip(exposed, session.run(exposed, {model.graph.input[0].name: batch}), strict=True))
        extremes.append([(tensors[name].min(initial=0), tensors[name].max(initial=0)) for name in names])
        for name in conv_inputs:
            means[name].append(tensors[name].mean((0, *range(2, tensors[name].ndim))))
    return np.array(extremes), {name: np.mean(values, 0) for name, values in means.items()}


def _rounding_error(weight: np.ndarray) -> np.ndarray:
    """Return what ONNX Runtime's rounding will add to each weight."""
    scales = np.abs(weight).max(tuple(range(1, weight.ndim)), keepdims=True) / _MAX_WEIGHT
    scales[scales == 0] = 1
    return np.round(weight / scales) * scales - weight


def _make_single_batch_reader(quantization: Any, feed: dict[str, np.ndarray]) -> Any:
    """Return a CalibrationDataReader that gives one batch. `quantization` is ONNX Runtime's module of that name."""
    feeds = iter([feed])

    class SingleBatchReader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    return SingleBatchReader()


class Quantiser:
    """Calibrates an fp32 graph once, and can then quantise any selection of its layers."""

    def __init__(self, model: Any, batches: Iterable[np.ndarray], full_range: np.ndarray) -> None:
        """Measure the activation ranges on `batches`.

        `full_range` is an input that spans black to white. It sets the range of the pixels themselves.
        """
        self._model = model
        self._full_range_input = full_range
        self._body_nodes = _find_body_nodes(model.graph)
        inferred_model = dependencies.import_onnx().shape_inference.infer_shapes(model)  # a copy
        names = self._find_activations(inferred_model)
        conv_inputs = list(dict.fromkeys(node.input[0] for node in self._body_nodes if node.op_type == "Conv"))
        extremes, self._input_means = measure_tensors(inferred_model, names, conv_inputs, batches)
        self._ranges = self._choose_ranges(names, extremes)

    def _find_activations(self, inferred_model: Any) -> list[str]:
        """Return the names of the body's float tensors, from the first convolution's output on."""
        graph = self._model.graph
        first_conv = next(node for node in graph.node if node.op_type == "Conv")
        before_first_conv = find_stem_tensors(graph) - {first_conv.output[0]}
        fp32 = dependencies.import_onnx().TensorProto.FLOAT
        floats = {value.name for value in inferred_model.graph.value_info if value.type.tensor_type.elem_type == fp32}
        outputs = (node.output[0] for node in self._body_nodes if node.op_type != "Constant")
        return [name for name in outputs if name in floats and name not in before_first_conv]

    def _choose_ranges(self, names: list[str], extremes: np.ndarray) -> dict[str, ActivationRange]:
        """Return the range of each activation, by its name."""
        ranges = typical_ranges(extremes)
        floors = {node.input[0]: _FLAT_BELOW[node.op_type] for node in self._body_nodes if node.op_type in _FLAT_BELOW}
        return {
            name: ActivationRange(max(low, floors.get(name, low)), high)
            for name, (low, high) in zip(names, ranges, strict=True)
        }

    @property
    def quantisable_layers(self) -> list[int]:
        """The numbers of the layers that have weights to quantise."""
        layers = {layer_of(node) for node in self._body_nodes if node.op_type == "Conv"}
        return sorted(layer for layer in layers if layer is not None)

    def _range_overrides(self, nodes: list[Any]) -> dict[str, list[dict[str, np.float32]]]:
        """Return the ranges of these nodes' tensors, as ONNX Runtime's `TensorQuantOverrides`."""
        names = {name for node in nodes for name in (*node.input, *node.output)}
        joined = [
            {*node.input, *node.output} & self._ranges.keys() for node in nodes if node.op_type in _SCALE_PRESERVING
        ]
        ranges = share_ranges(self._ranges, joined)
        # The quantiser removes a ReLU or a ReLU6, and leaves the clipping to the range of its output.
        for node in nodes:
            name = node.output[0]
            if node.op_type == "Relu" and name in ranges:
                ranges[name] = ranges[name]._replace(low=0)
            elif node.op_type == "Clip" and name in ranges:
                ranges[name] = self._ranges[name]
        overrides = {}
        for name in names & ranges.keys():
            low, high = ranges[name]
            overrides[name] = [{"rmin": np.float32(low), "rmax": np.float32(high)}]
        return overrides

    def _with_corrected_biases(self, nodes: list[Any]) -> Any:
        """Return a copy of the model in which these nodes' biases allow for the rounding of their weights."""
        helper = dependencies.import_onnx().numpy_helper
        model = deepcopy(self._model)
        constants = {tensor.name: tensor for tensor in model.graph.initializer}
        chosen = {node.name for node in nodes if node.op_type == "Conv"}
        for conv in model.graph.node:
            if conv.name not in chosen or len(conv.input) < 3 or not constants.keys() >= set(conv.input[1:]):
                continue
            weight, bias = (helper.to_array(constants[name]) for name in conv.input[1:])
            corrected = correct_bias(bias, _rounding_error(weight), self._input_means[conv.input[0]])
            conv.input[2] = f"{conv.name}/bias"  # a new tensor, since another convolution may share the old one
            model.graph.initializer.append(helper.from_array(corrected, conv.input[2]))
        replace_nodes(model.graph, list(model.graph.node))
        return model

    def quantise(self, takes_layer: Callable[[Any], bool]) -> bytes:
        """Quantise the layers that `takes_layer` accepts, and return the serialised graph.

        `takes_layer` gets a layer's number, or None for a node that belongs to no layer.
        """
        quantization = dependencies.require("onnxruntime.quantization", dependencies.ONNX_INSTALL)
        nodes = [node for node in self._body_nodes if takes_layer(layer_of(node))]
        reader = _make_single_batch_reader(quantization, {self._model.graph.input[0].name: self._full_range_input})
        with TemporaryDirectory(prefix="yolosurgery-") as folder, _silence_root_logger():
            float_path = Path(folder, "floats.onnx")
            int8_path = Path(folder, "integers.onnx")
            float_path.write_bytes(self._with_corrected_biases(nodes).SerializeToString())
            quantization.quantize_static(
                float_path,
                int8_path,
                reader,
                per_channel=True,
                reduce_range=True,
                activation_type=quantization.QuantType.QUInt8,
                nodes_to_quantize=[node.name for node in nodes],
                extra_options={"TensorQuantOverrides": self._range_overrides(nodes)},
            )
            return int8_path.read_bytes()
