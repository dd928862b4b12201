"""Inspect an ONNX graph: its opset and precision, its intermediate tensors, and its quantised weights."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from yolosurgery.backends.runner import Kernel
from yolosurgery.errors import InputError
from yolosurgery.results import Precision
from yolosurgery.safety import dependencies

_LAYER_NUMBER = re.compile(r"(?:^|[/.'])model\.(\d{1,4})(?:[/.']|$)")  # as in "/model.4/cv1/conv/Conv"
_DYNAMO_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_INTEGER_OPERATORS = re.compile(r"QuantizeLinear|Integer|QLinear|QGemm|MatMulNBits")
_DEQUANTISED_SUFFIX = "/as_float"


def read_model(path: Path) -> Any:
    """Load an `onnx.ModelProto` without its external data. Raises InputError if the file is damaged."""
    onnx = dependencies.import_onnx()
    try:
        model = onnx.load_model(str(path), format="protobuf", load_external_data=False)
    except Exception as error:  # protobuf's errors share no useful base class
        raise InputError("this is not an ONNX model, or it is truncated. Export or download it again.") from error
    names = (name for node in model.graph.node for name in (node.name, node.op_type, *node.input, *node.output))
    if any(isinstance(name, bytes) for name in names):  # protobuf gives bytes for a string that it cannot decode
        raise InputError("a name in it is not UTF-8. Export or download it again.")
    return model


def index_producers(graph: Any) -> dict[str, Any]:
    """Return the node that produces each tensor, by the tensor's name."""
    return {name: node for node in graph.node for name in node.output}


def index_initializers(graph: Any) -> dict[str, Any]:
    """Return the graph's initializers by name."""
    return {tensor.name: tensor for tensor in graph.initializer}


def opset_of(model: Any) -> int | None:
    """Return the version of the standard operator set."""
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), None)


def count_operators(graph: Any) -> Counter[str]:
    """Return how many operators of each type a graph has, with those inside any If or Loop, and without constants."""
    counts = Counter(node.op_type for node in graph.node if node.op_type != "Constant")
    subgraphs = (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
    return sum(map(count_operators, subgraphs), counts)


def _is_quantised(graph: Any) -> bool:
    """Return whether a graph has integer operators, or weights that are stored as integers."""
    initializers = index_initializers(graph)
    for node in graph.node:
        # A DequantizeLinear that only scales a uint8 image rounds nothing.
        dequantises_weights = node.op_type == "DequantizeLinear" and node.input[0] in initializers
        if dequantises_weights or _INTEGER_OPERATORS.search(node.op_type):
            return True
    return False


def has_signed_qlinear_convs(model: Any) -> bool:
    """Return whether a QLinearConv takes int8 activations, which the type of its input's zero point shows."""
    initializers = index_initializers(model.graph)
    zero_points = (initializers.get(node.input[2]) for node in model.graph.node if node.op_type == "QLinearConv")
    return any(tensor is not None and tensor.data_type == tensor.INT8 for tensor in zero_points)


def _find_data_types(graph: Any) -> set[int]:
    """Return the types of a graph's initializers, inputs, outputs and constants, and those that it casts to."""
    data_types = {tensor.data_type for tensor in graph.initializer}
    data_types.update(value.type.tensor_type.elem_type for value in (*graph.input, *graph.output))
    for node in graph.node:
        for attribute in node.attribute:
            data_types.add(attribute.i if node.op_type == "Cast" else attribute.t.data_type)
    return data_types


def detect_precision(model: Any) -> Precision:
    """Return the lowest precision that any part of the graph uses."""
    if _is_quantised(model.graph):
        return "int8"
    return "fp16" if dependencies.import_onnx().TensorProto.FLOAT16 in _find_data_types(model.graph) else "fp32"


def layer_of(node: Any) -> int | None:
    """Return the number of the YOLOv5 layer that a node was traced from, or None if that is not recorded.

    torch marks each node with its module: the TorchScript exporter in its name, and the dynamo one in its metadata.
    """
    scopes = [entry.value for entry in node.metadata_props if entry.key == _DYNAMO_SCOPES_KEY]
    if scopes:
        return _layer_in_path(scopes[0])
    return _layer_in_path(node.name) if node.name.startswith("/") else None


def _layer_in_path(module_path: str) -> int | None:
    """Return the layer number in a name such as `/model.24/m.0/Conv`, or None if it has none."""
    match = _LAYER_NUMBER.search(module_path)
    return int(match[1]) if match else None


def find_layer_outputs(model: Any) -> dict[int, str]:
    """Return the name of each layer's output, by layer number. The head's is left out, as it is compared anyway."""
    outputs = {}
    for node in model.graph.node:
        layer = None if node.op_type == "Constant" else layer_of(node)
        if layer is not None:
            outputs[layer] = node.output[0]  # the layer's last node wins
    if outputs:
        del outputs[max(outputs)]
    return outputs


def expose_conv_inputs(model: Any) -> dict[int, str]:
    """Return the names of the convolutions' inputs as floats, numbered in the order that they run.

    This covers ONNX's three ways to quantise: QDQ, ConvInteger and QLinearConv. For the last it adds a
    DequantizeLinear to `model`. The graph's own input is left out, unless it is read through such a node.
    """
    graph = model.graph
    producers = index_producers(graph)
    names: dict[str, None] = {}  # an ordered set
    for node in list(graph.node):
        producer = producers.get(node.input[0]) if node.input else None
        if producer is None:
            continue
        if node.op_type == "Conv":
            names[node.input[0]] = None
        elif node.op_type == "ConvInteger" and producer.op_type in ("DynamicQuantizeLinear", "QuantizeLinear"):
            names[producer.input[0]] = None
        elif node.op_type == "QLinearConv":
            name = node.input[0] + _DEQUANTISED_SUFFIX
            if name not in names:
                graph.node.append(
                    dependencies.import_onnx().helper.make_node("DequantizeLinear", node.input[:3], [name])
                )
                names[name] = None
    computed = [name for name in names if name in producers or name.endswith(_DEQUANTISED_SUFFIX)]
    return dict(enumerate(computed))


def _find_conv_integer_scale(conv: Any, producers: Mapping[str, Any], consumers: Mapping[str, Any]) -> str | None:
    """Return the name of a ConvInteger's weight scale, from `Mul(Cast(conv), Mul(input scale, weight scale))`."""
    cast = consumers.get(conv.output[0])
    if cast is None:
        return None
    rescaling = consumers.get(cast.output[0])
    if rescaling is None:
        return None
    scale_product = producers.get(rescaling.input[-1])
    if scale_product is None or scale_product.op_type != "Mul":
        return None
    return scale_product.input[-1]


def _find_quantised_weights(node: Any, producers: Mapping[str, Any], consumers: Mapping[str, Any]) -> Sequence[str]:
    """Return the names of a quantised convolution's weights, scale and any zero point. Any other node gives none."""
    if node.op_type == "QLinearConv":
        return node.input[3:6]
    if node.op_type == "Conv":
        producer = producers.get(node.input[1])
        if producer is not None and producer.op_type == "DequantizeLinear":
            return producer.input
    if node.op_type == "ConvInteger":
        scale_name = _find_conv_integer_scale(node, producers, consumers)
        if scale_name is not None:
            return [node.input[1], scale_name, *node.input[3:]]
    return ()


def read_quantised_kernels(model: Any, folder: Path) -> Iterator[Kernel]:
    """Yield the weights of each 2-D convolution that is quantised per tensor or per filter.

    `folder` holds the model's external data, if it has any.
    """
    graph = model.graph
    initializers = index_initializers(graph)
    producers = index_producers(graph)
    consumers = {name: node for node in graph.node for name in node.input}

    def read(name: str) -> torch.Tensor:
        array = dependencies.import_onnx().numpy_helper.to_array(initializers[name], str(folder))
        return torch.tensor(array.astype("float32"))

    for node in graph.node:
        names = _find_quantised_weights(node, producers, consumers)
        if not names or not all(name in initializers for name in names):
            continue
        quantised, scale, *zero_points = map(read, names)  # the zero point is optional
        if quantised.ndim != 4 or any(tensor.numel() not in (1, len(quantised)) for tensor in (scale, *zero_points)):
            continue
        scale = scale.view(-1, 1, 1, 1)
        zero_point = sum(tensor.view(-1, 1, 1, 1) for tensor in zero_points)
        yield Kernel((quantised - zero_point) * scale, scale)
