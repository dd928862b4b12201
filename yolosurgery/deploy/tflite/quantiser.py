"""Static INT8 quantisation of a TFLite graph, by LiteRT's quantisation specification.

Weights are symmetric, with a scale for each filter, and biases are corrected for their rounding. Activations are
asymmetric, with one scale for each tensor.

An operator that has no INT8 kernel stays in floats, between a DEQUANTIZE and a QUANTIZE. So does any box decoding,
since 8 bits cannot hold a coordinate.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from typing import Literal

import numpy as np
import torch

from yolosurgery.backends.litert_trial import open_interpreter
from yolosurgery.deploy.activation_ranges import (
    HARDSWISH_FLOOR,
    SIGMOID_FLOOR,
    ActivationRange,
    share_ranges,
    typical_ranges,
)
from yolosurgery.deploy.bias_correction import correct_bias
from yolosurgery.deploy.tflite.flatbuffer import serialise
from yolosurgery.deploy.tflite.graph import (
    CONVOLUTIONS,
    MAX_POOL_PADDING,
    Graph,
    Operator,
    QuantisationParameters,
    Tensor,
)
from yolosurgery.safety import dependencies

# These only move or select values, and their kernels need one scale for all their inputs and their output.
_SCALE_PRESERVING = {
    "CONCATENATION",
    "MAX_POOL_2D",
    "AVERAGE_POOL_2D",
    "RESIZE_NEAREST_NEIGHBOR",
    "RESIZE_BILINEAR",
    "PAD",
    "PADV2",
    "RESHAPE",
    "TRANSPOSE",
    "SLICE",
    "STRIDED_SLICE",
    "REDUCE_MAX",
}
_RESCALING = {*CONVOLUTIONS, "TRANSPOSE_CONV", "ADD", "SUB", "MUL", "MEAN", "RELU", "RELU6", "LEAKY_RELU", "HARD_SWISH"}
_FIXED_OUTPUTS = {"LOGISTIC": QuantisationParameters((1 / 256,), -128), "TANH": QuantisationParameters((1 / 128,), 0)}
_FLOORS = {"LOGISTIC": SIGMOID_FLOOR, "HARD_SWISH": HARDSWISH_FLOOR}
_INT8_MIN, _INT8_MAX = -128, 127
_MAX_BIAS = 1 << 30  # leaves the 32-bit accumulator room for the products
_MIN_SCALE = 1e-9
_MIN_RANGE = 1e-4  # for an activation that is always zero


def _parameters_for(value_range: ActivationRange) -> QuantisationParameters:
    scale = max(value_range.high - value_range.low, _MIN_RANGE) / (_INT8_MAX - _INT8_MIN)
    return QuantisationParameters((scale,), round(_INT8_MIN - value_range.low / scale))


def _quantise_constant(data: np.ndarray, parameters: QuantisationParameters) -> Tensor:
    stored = np.round(data / parameters.scales[0]) + parameters.zero_point
    return Tensor.constant(stored.clip(_INT8_MIN, _INT8_MAX), "int8", parameters)


def _quantise_filters(
    weight: np.ndarray, bias: np.ndarray, axis: int, input_scale: float, input_means: np.ndarray | None
) -> list[Tensor]:
    """Return a convolution's quantised weights and bias.

    `axis` is that of the weight's filters. With the mean of each input channel, the bias is corrected.
    """
    other_axes = tuple(other for other in range(weight.ndim) if other != axis)
    scales = np.abs(weight).max(other_axes).astype(np.float64) / _INT8_MAX
    scales = np.maximum(scales, np.abs(bias) / (input_scale * _MAX_BIAS))  # a nearly dead filter's bias must still fit
    scales = scales.clip(min=_MIN_SCALE).astype(np.float32)
    bias_scales = scales.astype(np.float64) * np.float32(input_scale)
    stored_weight = np.round(weight / np.expand_dims(scales, other_axes))
    if input_means is not None:
        error = stored_weight * np.expand_dims(scales, other_axes) - weight
        bias = correct_bias(bias, error.transpose(axis, 3 - axis, 1, 2), input_means)
    return [
        Tensor.constant(stored_weight, "int8", QuantisationParameters(tuple(scales.tolist()), axis=axis)),
        Tensor.constant(np.round(bias / bias_scales), "int32", QuantisationParameters(tuple(bias_scales.tolist()))),
    ]


def _is_activation(tensor: Tensor) -> bool:
    return tensor.data is None


def _measure(
    graph: Graph, tensors: list[Tensor], batches: Iterable[np.ndarray]
) -> tuple[np.ndarray, dict[Tensor, list[np.ndarray]]]:
    """Return these tensors' extremes, and the channel means of each convolution's input, on each batch.

    The extremes are the minimum and maximum, widened to include 0, as (batches, tensors, 2).
    """
    exposed = replace(graph, outputs={f"output{number}": tensor for number, tensor in enumerate(tensors)})
    interpreter = open_interpreter(dependencies.import_litert(), serialise(exposed), torch.get_num_threads())
    views = [interpreter.tensor(details["index"]) for details in interpreter.get_output_details()]
    input_index = interpreter.get_input_details()[0]["index"]
    conv_inputs = {operator.inputs[0] for operator in graph.operators if operator.op_type in CONVOLUTIONS}
    extremes = []
    means = defaultdict(list)
    for batch in batches:
        interpreter.set_tensor(input_index, batch)
        interpreter.invoke()
        extremes.append([(view().min(initial=0), view().max(initial=0)) for view in views])
        means[graph.input].append(_channel_means(batch))
        for tensor, view in zip(tensors, views, strict=True):
            if tensor in conv_inputs:
                means[tensor].append(_channel_means(view()))
    return np.array(extremes, np.float64), means


def _channel_means(feature_map: np.ndarray) -> np.ndarray:
    return feature_map.mean(1).mean((0, 1))  # numpy is far faster at summing whole rows than short runs of channels


class Quantiser:
    """Calibrates a graph once, and can then quantise any selection of its layers."""

    def __init__(self, graph: Graph, batches: Iterable[np.ndarray], full_range: np.ndarray, is_all_int8: bool) -> None:
        """Measure the activation ranges on `batches`.

        Args:
            graph: In fp32.
            batches: The calibration images, as the graph takes them.
            full_range: An input that spans black to white. It sets the range of the pixels themselves.
            is_all_int8: Whether the input, the outputs and all that follows the last convolutions are int8 too, as NPUs
                and microcontrollers need. Otherwise they stay in floats.
        """
        self._graph = graph
        self._is_all_int8 = is_all_int8
        conv_outputs = [operator.result for operator in graph.operators if operator.op_type in CONVOLUTIONS]
        body = graph.operators if is_all_int8 else graph.upstream_of(conv_outputs)
        has_kernel = {*_SCALE_PRESERVING, *_RESCALING, *_FIXED_OUTPUTS}
        self._quantisable = [
            operator for operator in body if operator.op_type in has_kernel and operator.result.dtype == "float32"
        ]
        used = [tensor for operator in self._quantisable for tensor in (*operator.inputs, operator.result)]
        tensors = [tensor for tensor in dict.fromkeys(used) if _is_activation(tensor) and tensor is not graph.input]
        conv_inputs = [operator.inputs[0] for operator in graph.operators if operator.op_type in CONVOLUTIONS]
        # The last convolutions, and all that follows them.
        self._head_operators = set(graph.operators) - set(graph.upstream_of(conv_inputs))
        extremes, means = _measure(graph, tensors, chain([full_range], batches))
        self._input_means = {tensor: np.mean(values[1:], 0) for tensor, values in means.items()}
        self._ranges = self._choose_ranges(tensors, extremes, full_range)

    def _choose_ranges(
        self, tensors: list[Tensor], extremes: np.ndarray, full_range: np.ndarray
    ) -> dict[Tensor, ActivationRange]:
        """Return each activation's range. The first batch of `extremes` is `full_range`."""
        graph = self._graph
        features = graph.downstream_of_convolutions()
        logits = {operator.result for operator in self._head_operators}
        consumers = graph.consumers()

        ranges = {graph.input: ActivationRange(min(float(full_range.min()), 0), float(full_range.max()))}
        for index, (tensor, (low, high)) in enumerate(zip(tensors, typical_ranges(extremes[1:]), strict=True)):
            if tensor not in features:
                low, high = extremes[0, index].tolist()
            elif tensor in logits:
                high = float(extremes[1:, index, 1].max())  # a clipped logit would cap the scores of the best objects
            ranges[tensor] = ActivationRange(max(low, self._floor_for(consumers[tensor])), high)
        for operator in self._quantisable:
            if operator.op_type == "PADV2" and operator.inputs[2].data == MAX_POOL_PADDING:
                ranges[operator.result] = ranges[operator.inputs[0]]  # the padding saturates to the lowest level
        return ranges

    def _floor_for(self, readers: list[Operator]) -> float:
        """Return the value below which these readers of one tensor give a constant, or -inf."""
        op_types = {reader.op_type for reader in readers}
        if all(reader in self._quantisable for reader in readers):
            for activation, floor in _FLOORS.items():
                if op_types - {"MUL"} == {activation}:  # a SiLU's MUL is flat where its LOGISTIC is
                    return floor
        return -math.inf

    @property
    def quantisable_layers(self) -> list[int]:
        """The numbers of the layers that have weights to quantise."""
        layers = {operator.layer for operator in self._quantisable if operator.op_type in CONVOLUTIONS}
        return sorted(layer for layer in layers if layer is not None)

    def _choose_parameters(self, chosen: set[Operator]) -> dict[Tensor, QuantisationParameters]:
        """Return each activation's scale.

        Those that a scale-preserving operator joins share one, over all their ranges.
        """
        joined = [
            [operator.result, *filter(_is_activation, operator.inputs)]
            for operator in chosen
            if operator.op_type in _SCALE_PRESERVING
        ]
        return {tensor: _parameters_for(shared) for tensor, shared in share_ranges(self._ranges, joined).items()}

    def quantise(self, takes_layer: Callable[[int | None], bool], box_channels: int | None = None) -> Graph:
        """Return the graph with the layers that `takes_layer` accepts in INT8.

        That gets None for an operator in no layer. A last convolution with `box_channels` outputs stays in floats.
        """
        chosen = {operator for operator in self._quantisable if takes_layer(operator.layer)}
        chosen -= {operator for operator in self._head_operators if operator.result.shape[-1] == box_channels}
        graph = self._graph
        rewriter = _Rewriter(self._choose_parameters(chosen), self._input_means)
        image = graph.input
        reads_image_in_int8 = all(reader in chosen for reader in graph.consumers()[image])
        if image.dtype == "uint8":
            image = rewriter.take_input_as(image, "uint8")
        elif reads_image_in_int8 and self._is_all_int8:
            image = rewriter.take_input_as(image, "int8")
        for operator in graph.operators:
            if operator.op_type == "CAST" and operator.inputs[0] is graph.input:
                rewriter.alias(operator.result, graph.input)
            elif operator in chosen:
                rewriter.add_in_int8(operator)
            else:
                rewriter.add_in_floats(operator)
        to_output = rewriter.as_computed if self._is_all_int8 else rewriter.in_floats
        outputs = {name: to_output(tensor) for name, tensor in graph.outputs.items()}
        return Graph(image, rewriter.operators, outputs)


class _Rewriter:
    """Copies operators in floats or in INT8, and converts each input that was computed in the other."""

    def __init__(self, parameters: dict[Tensor, QuantisationParameters], input_means: dict[Tensor, np.ndarray]) -> None:
        self._input_means = input_means
        self.operators: list[Operator] = []
        self._parameters = parameters
        self._computed: dict[Tensor, Tensor] = {}  # for a tensor of the fp32 graph, its quantised counterpart
        self._converted: dict[tuple[Tensor, QuantisationParameters | None], Tensor] = {}

    def as_computed(self, tensor: Tensor) -> Tensor:
        """Return the tensor as its producer gives it."""
        return self._computed.get(tensor, tensor)

    def _convert(self, tensor: Tensor, parameters: QuantisationParameters | None) -> Tensor:
        """Return the tensor in INT8 with these parameters, or in floats for None."""
        source = self.as_computed(tensor)
        if source.quantisation == parameters:
            return source
        if (source, parameters) not in self._converted:
            result = Tensor(source.shape, "int8" if parameters else "float32", quantisation=parameters)
            self.operators.append(Operator("QUANTIZE" if parameters else "DEQUANTIZE", [source], result))
            self._converted[source, parameters] = result
        return self._converted[source, parameters]

    def in_floats(self, tensor: Tensor) -> Tensor:
        """Return the tensor in floats."""
        return self._convert(tensor, None)

    def alias(self, tensor: Tensor, same: Tensor) -> None:
        """Let `tensor` stand for the values of `same`."""
        self._computed[tensor] = self.as_computed(same)

    def take_input_as(self, image: Tensor, dtype: Literal["int8", "uint8"]) -> Tensor:
        """Return a quantised input in place of `image`, with one level for each value of an 8-bit pixel."""
        parameters = self._parameters[image]
        if dtype == "uint8":
            parameters = QuantisationParameters(parameters.scales, parameters.zero_point - _INT8_MIN)
        self._computed[image] = Tensor(image.shape, dtype, quantisation=parameters)
        return self._computed[image]

    def add_in_floats(self, operator: Operator) -> None:
        """Add the operator as it is."""
        self.operators.append(replace(operator, inputs=[self.in_floats(tensor) for tensor in operator.inputs]))

    def _in_int8(self, tensor: Tensor, required: QuantisationParameters | None = None) -> Tensor:
        """Return an input in INT8: with the `required` parameters, or else with its own."""
        if tensor.dtype == "int32":  # a shape, or axes
            return tensor
        if tensor.data is not None:
            own_range = ActivationRange(float(tensor.data.min(initial=0)), float(tensor.data.max(initial=0)))
            return _quantise_constant(tensor.data, required or _parameters_for(own_range))
        computed = self.as_computed(tensor)
        own = computed.quantisation if computed.dtype == "int8" else self._parameters[tensor]
        return self._convert(tensor, required or own)

    def add_in_int8(self, operator: Operator) -> None:
        """Add the operator with quantised inputs, weights and output."""
        parameters = _FIXED_OUTPUTS.get(operator.op_type) or self._parameters[operator.result]
        if operator.op_type in CONVOLUTIONS:
            x, weight, bias = operator.inputs
            filter_axis = 3 if operator.op_type == "DEPTHWISE_CONV_2D" else 0
            inputs = self._conv_inputs(x, weight, bias, filter_axis, self._input_means.get(x))
        elif operator.op_type == "TRANSPOSE_CONV":
            shape, weight, x, bias = operator.inputs
            x, weight, bias = self._conv_inputs(x, weight, bias, filter_axis=0, input_means=None)
            inputs = [shape, weight, x, bias]
        else:
            required = parameters if operator.op_type in _SCALE_PRESERVING else None
            inputs = [self._in_int8(tensor, required) for tensor in operator.inputs]
        result = self._computed[operator.result] = Tensor(operator.result.shape, "int8", quantisation=parameters)
        self.operators.append(replace(operator, inputs=inputs, result=result))

    def _conv_inputs(
        self, x: Tensor, weight: Tensor, bias: Tensor, filter_axis: int, input_means: np.ndarray | None
    ) -> list[Tensor]:
        x = self._in_int8(x)
        assert x.quantisation and weight.data is not None and bias.data is not None
        return [x, *_quantise_filters(weight.data, bias.data, filter_axis, x.quantisation.scales[0], input_means)]
