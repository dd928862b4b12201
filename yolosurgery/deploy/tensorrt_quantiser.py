"""Static INT8 quantisation in the form that TensorRT takes, with Q/DQ operators where NVIDIA's guide puts them.

- Every scale is symmetric: one for each activation, and one for each filter.
- Each convolution's input and weights are quantised. Its output is not, so that TensorRT can fuse the bias and the
  activation, and the head's logits come out in floats.
- A shortcut reads the quantised tensor too, so that the sum can be fused into the convolution before it.
- Biases stay in floats. Each is corrected for the rounding of its filter.
"""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

import numpy as np

from yolosurgery.backends.onnx_graph import index_initializers, layer_of
from yolosurgery.deploy.activation_ranges import typical_ranges
from yolosurgery.deploy.bias_correction import correct_bias
from yolosurgery.deploy.onnx_nodes import NodeWriter
from yolosurgery.deploy.onnx_passes import replace_nodes
from yolosurgery.deploy.onnx_quantiser import measure_tensors
from yolosurgery.safety import dependencies

_INT8_MAX = 127
_MIN_SCALE = 1e-12  # TensorRT takes only positive scales


def _find_convs(graph: Any) -> list[Any]:
    """Return the convolutions whose weights and bias are stored."""
    initializers = index_initializers(graph)
    return [node for node in graph.node if node.op_type == "Conv" and initializers.keys() >= set(node.input[1:])]


class TensorRtQuantiser:
    """Calibrates an fp32 graph once, and can then quantise any selection of its layers."""

    def __init__(self, model: Any, batches: Iterable[np.ndarray], full_range: np.ndarray) -> None:
        """Measure the activation ranges on `batches`.

        `full_range` is an input that spans black to white. It sets the range of the pixels themselves.
        """
        self._model = model
        self._convs = _find_convs(model.graph)
        names = list(dict.fromkeys(conv.input[0] for conv in self._convs))
        extremes, self._input_means = measure_tensors(deepcopy(model), names, names, batches)
        ranges = typical_ranges(extremes)
        ranges[:1] = typical_ranges(measure_tensors(deepcopy(model), names[:1], [], [full_range])[0])
        self._scales = {
            name: max(-low, high, _MIN_SCALE) / _INT8_MAX for name, (low, high) in zip(names, ranges, strict=True)
        }

    @property
    def quantisable_layers(self) -> list[int]:
        """The numbers of the layers that have weights to quantise."""
        return sorted({layer for layer in map(layer_of, self._convs) if layer is not None})

    def _quantise_activation(self, nodes: NodeWriter, name: str) -> str:
        parameters = nodes.constant(np.float32(self._scales[name])), nodes.constant(np.int8(0))
        return nodes.add("DequantizeLinear", nodes.add("QuantizeLinear", name, *parameters), *parameters)

    def _quantise_weights(self, nodes: NodeWriter, conv: Any, constants: dict[str, Any]) -> None:
        weight, *bias = (dependencies.import_onnx().numpy_helper.to_array(constants[name]) for name in conv.input[1:])
        scales = (np.abs(weight).max(tuple(range(1, weight.ndim)), keepdims=True) / _INT8_MAX).clip(min=_MIN_SCALE)
        stored = np.round(weight / scales).astype(np.int8)
        conv.input[1] = nodes.add("DequantizeLinear", stored, scales.ravel(), np.zeros(len(weight), np.int8), axis=0)
        if bias:
            corrected = correct_bias(bias[0], stored * scales - weight, self._input_means[conv.input[0]])
            conv.input[2] = nodes.constant(corrected)

    def quantise(self, takes_layer: Callable[[Any], bool]) -> bytes:
        """Quantise the layers that `takes_layer` accepts, and return the serialised graph.

        `takes_layer` gets a layer's number, or None for a node that belongs to no layer.
        """
        model = deepcopy(self._model)
        graph = model.graph
        constants = index_initializers(graph)
        chosen = {conv.name for conv in self._convs if takes_layer(layer_of(conv))}
        nodes = NodeWriter(model, "/int8")
        dequantised: dict[str, str] = {}  # by the tensor that each stands for
        for node in graph.node:
            if node.name in chosen:
                self._quantise_weights(nodes, node, constants)
                if node.input[0] not in dequantised:
                    dequantised[node.input[0]] = self._quantise_activation(nodes, node.input[0])
                node.input[0] = dequantised[node.input[0]]
            elif node.op_type == "Add" and takes_layer(layer_of(node)):
                node.input[:] = [dequantised.get(name, name) for name in node.input]
            nodes.nodes.append(node)
        replace_nodes(graph, nodes.nodes)
        return model.SerializeToString()
