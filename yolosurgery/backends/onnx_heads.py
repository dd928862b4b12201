"""Changing a graph at its last convolutions, to try what follows them on inputs of our choosing."""

from typing import Any

import numpy as np

from yolosurgery.backends.graph_runner import SATURATING_LOGIT, last_convolutions
from yolosurgery.safety import dependencies

HANDED_ON = "/handed_on"


def last_inputs(model: Any) -> dict[int, str]:
    """What the last convolutions read, if that is in floats."""
    last = last_convolutions(model.graph.node)
    are_floats = all(node.op_type == "Conv" for node in last)
    return dict(enumerate(dict.fromkeys(node.input[0] for node in last))) if are_floats else {}


def with_last_inputs_handed_on(model: Any) -> dict[int, str]:
    """Each becomes an fp32 input of the graph, under its name and HANDED_ON."""
    onnx, names, graph = dependencies.onnx(), last_inputs(model), model.graph
    kinds = {tensor.name: tensor.data_type for tensor in graph.initializer}
    graph.input.extend(
        onnx.helper.make_tensor_value_info(n + HANDED_ON, onnx.TensorProto.FLOAT, None) for n in names.values()
    )
    for node in last_convolutions(graph.node):
        given, node.input[0] = node.input[0] + HANDED_ON, node.output[0] + "/input"
        kind = kinds.get(node.input[1], onnx.TensorProto.FLOAT)
        graph.node.insert(0, onnx.helper.make_node("Cast", [given], [node.input[0]], to=kind))
    return names


def saturate(model: Any) -> bool:
    """Gives each last convolution a large bias, if that can be done."""
    onnx, graph = dependencies.onnx(), model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    makers = {name: node for node in graph.node for name in node.output}
    for node in last_convolutions(graph.node):
        if node.op_type == "ConvInteger":  # it takes no bias, so one is added to its output
            name, node.output[0] = node.output[0], node.output[0] + "/unsaturated"
            graph.initializer.append(onnx.numpy_helper.from_array(np.array(1 << 30, np.int32), name + "/loud"))
            graph.node.append(onnx.helper.make_node("Add", [node.output[0], name + "/loud"], [name]))
            continue
        weights, slot = (node.input[3], 8) if node.op_type == "QLinearConv" else (node.input[1], 2)
        kernel = stored.get(makers[weights].input[0] if weights in makers and makers[weights].input else weights)
        if kernel is None:
            return False
        kind = np.float16 if kernel.data_type == onnx.TensorProto.FLOAT16 and weights in stored else np.float32
        bias = (
            np.full(kernel.dims[0], 1 << 30, np.int32) if slot == 8 else np.full(kernel.dims[0], SATURATING_LOGIT, kind)
        )
        graph.initializer.append(onnx.numpy_helper.from_array(bias, node.output[0] + "/loud"))
        del node.input[slot:]
        node.input.append(node.output[0] + "/loud")
    return True
