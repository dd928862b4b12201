"""Edit an ONNX graph at its last convolutions, so that what follows them can be run on values that we choose."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from yolosurgery.backends.graph_runner import SATURATING_INT32, SATURATING_LOGIT, find_last_convs
from yolosurgery.backends.onnx_graph import index_initializers, index_producers
from yolosurgery.safety import dependencies

INJECTED_SUFFIX = "/injected"
_BIAS_SUFFIX = "/saturating_bias"
# The positions of the weights and the bias among a node's inputs.
_CONV_SLOTS = (1, 2)
_QLINEAR_CONV_SLOTS = (3, 8)


def find_last_conv_inputs(model: Any) -> dict[int, str]:
    """Return the names of the last convolutions' inputs, numbered. There are none if any of those is quantised."""
    last_convs = find_last_convs(model.graph.node)
    if any(conv.op_type != "Conv" for conv in last_convs):
        return {}
    distinct_names = dict.fromkeys(conv.input[0] for conv in last_convs)
    return dict(enumerate(distinct_names))


def make_last_conv_inputs_injectable(model: Any) -> dict[int, str]:
    """Make the last convolutions read new fp32 inputs of the graph, and return the tensors that they read before.

    Each new input has the old tensor's name, followed by INJECTED_SUFFIX.
    """
    onnx = dependencies.import_onnx()
    fp32 = onnx.TensorProto.FLOAT
    graph = model.graph
    names = find_last_conv_inputs(model)
    data_types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for name in names.values():
        graph.input.append(onnx.helper.make_tensor_value_info(name + INJECTED_SUFFIX, fp32, None))
    for conv in find_last_convs(graph.node):
        injected_name = conv.input[0] + INJECTED_SUFFIX
        cast_name = conv.output[0] + "/input"
        conv.input[0] = cast_name
        weight_type = data_types.get(conv.input[1], fp32)
        graph.node.insert(0, onnx.helper.make_node("Cast", [injected_name], [cast_name], to=weight_type))
    return names


def _saturate_conv_integer(graph: Any, conv: Any) -> None:
    """Add a large constant to a ConvInteger's output, since that operator takes no bias."""
    onnx = dependencies.import_onnx()
    output_name = conv.output[0]
    bias_name = output_name + _BIAS_SUFFIX
    conv.output[0] = output_name + "/unsaturated"
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(SATURATING_INT32, np.int32), bias_name))
    graph.node.append(onnx.helper.make_node("Add", [conv.output[0], bias_name], [output_name]))


def _saturate_bias(graph: Any, conv: Any, initializers: Mapping[str, Any], producers: Mapping[str, Any]) -> bool:
    """Give a Conv or a QLinearConv a large bias. Return False if its weights, which give the size, are not stored."""
    onnx = dependencies.import_onnx()
    is_qlinear = conv.op_type == "QLinearConv"
    weight_slot, bias_slot = _QLINEAR_CONV_SLOTS if is_qlinear else _CONV_SLOTS
    weight_name = conv.input[weight_slot]
    producer = producers.get(weight_name)  # such as a DequantizeLinear or a Cast
    stored_name = producer.input[0] if producer is not None and producer.input else weight_name
    weight = initializers.get(stored_name)
    if weight is None:
        return False
    filters = weight.dims[0]
    bias: np.ndarray
    if is_qlinear:
        bias = np.full(filters, SATURATING_INT32, np.int32)
    else:
        computes_in_fp16 = weight.data_type == onnx.TensorProto.FLOAT16 and weight_name in initializers
        bias = np.full(filters, SATURATING_LOGIT, np.float16 if computes_in_fp16 else np.float32)
    bias_name = conv.output[0] + _BIAS_SUFFIX
    graph.initializer.append(onnx.numpy_helper.from_array(bias, bias_name))
    del conv.input[bias_slot:]
    conv.input.append(bias_name)
    return True


def saturate_last_convs(model: Any) -> bool:
    """Give each last convolution a bias that saturates any sigmoid after it. Return whether that could be done."""
    graph = model.graph
    initializers = index_initializers(graph)
    producers = index_producers(graph)
    for conv in find_last_convs(graph.node):
        if conv.op_type == "ConvInteger":
            _saturate_conv_integer(graph, conv)
        elif not _saturate_bias(graph, conv, initializers, producers):
            return False
    return True
