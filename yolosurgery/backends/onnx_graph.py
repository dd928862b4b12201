"""What an ONNX file says of itself, and which of its tensors show the work inside it."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from yolosurgery.backends.runner import Kernel
from yolosurgery.errors import InputError
from yolosurgery.results import Precision
from yolosurgery.safety import dependencies

_LAYER = re.compile(r"(?:^|[/.'])model\.(\d{1,4})(?:[/.']|$)")
_INTEGER_OPERATORS = re.compile(r"QuantizeLinear|Integer|QLinear|QGemm|MatMulNBits")


def read_graph(path: Path) -> Any:
    onnx = dependencies.onnx()
    try:
        model = onnx.load_model(str(path), format="protobuf", load_external_data=False)
    except Exception as error:  # protobuf's errors share no useful base class
        raise InputError("this is not an ONNX model, or it is truncated. Export or download it again.") from error
    names = (name for node in model.graph.node for name in (node.name, node.op_type, *node.input, *node.output))
    if any(isinstance(name, bytes) for name in names):  # as protobuf gives what it cannot decode
        raise InputError("a name in it is not UTF-8. Export or download it again.")
    return model


def opset_of(model: Any) -> int | None:
    """Return the version of the standard operator set."""
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), None)


def precision_of(model: Any) -> Precision:
    graph, half = model.graph, dependencies.onnx().TensorProto.FLOAT16
    stored = {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        # A DequantizeLinear that only scales a uint8 image rounds nothing.
        if _INTEGER_OPERATORS.search(node.op_type) or (node.op_type == "DequantizeLinear" and node.input[0] in stored):
            return "int8"
    types = [tensor.data_type for tensor in graph.initializer]
    types += [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    types += [a.i if node.op_type == "Cast" else a.t.data_type for node in graph.node for a in node.attribute]
    return "fp16" if half in types else "fp32"


def layer_of(node: Any) -> int | None:
    """torch marks each node with its module: the tracing exporter in the node's name, its successor in metadata."""
    scopes = [entry.value for entry in node.metadata_props if entry.key == "pkg.torch.onnx.name_scopes"]
    found = _LAYER.search(scopes[0] if scopes else node.name)
    return int(found[1]) if found and (scopes or node.name.startswith("/")) else None


def layer_outputs(model: Any) -> dict[int, str]:
    nodes = (node for node in model.graph.node if node.op_type != "Constant")
    ends = {layer: node.output[0] for node in nodes if (layer := layer_of(node)) is not None}
    ends.pop(max(ends, default=0), None)  # the head, whose outputs are compared anyway
    return ends


def convolution_inputs(model: Any) -> dict[int, str]:
    """As floats, in any of ONNX's three ways to quantise. This may add nodes to `model`."""
    graph, helper = model.graph, dependencies.onnx().helper
    makers = {name: node for node in graph.node for name in node.output}
    names: dict[str, None] = {}
    for node in list(graph.node):
        source = makers.get(node.input[0]) if node.input else None
        if source is None:
            continue
        if node.op_type == "Conv":
            names[node.input[0]] = None
        elif node.op_type == "ConvInteger" and source.op_type in ("DynamicQuantizeLinear", "QuantizeLinear"):
            names[source.input[0]] = None
        elif node.op_type == "QLinearConv" and (name := f"{node.input[0]}/as_float") not in names:
            graph.node.append(helper.make_node("DequantizeLinear", node.input[:3], [name]))
            names[name] = None
    return dict(enumerate(name for name in names if name in makers or name.endswith("/as_float")))


def _integer_kernel(node: Any, makers: dict[str, Any], readers: dict[str, Any]) -> Sequence[str]:
    """The names of a quantised convolution's weights, their scale and their zero point."""
    if node.op_type == "QLinearConv":
        return node.input[3:6]
    source = makers.get(node.input[1]) if node.op_type == "Conv" else None
    if source is not None and source.op_type == "DequantizeLinear":
        return source.input
    cast = readers.get(node.output[0]) if node.op_type == "ConvInteger" else None
    scaling = cast and readers.get(cast.output[0])  # by the product of the input's scale and the weights'
    product = scaling and makers.get(scaling.input[-1])
    return [node.input[1], product.input[-1], *node.input[3:]] if product and product.op_type == "Mul" else ()


def quantised_kernels(model: Any, folder: Path) -> Iterator[Kernel]:
    graph, to_array = model.graph, dependencies.onnx().numpy_helper.to_array
    stored = {tensor.name: tensor for tensor in graph.initializer}
    makers = {name: node for node in graph.node for name in node.output}
    readers = {name: node for node in graph.node for name in node.input}
    for node in graph.node:
        names = _integer_kernel(node, makers, readers)
        if names and all(name in stored for name in names):
            levels, scale, *zero = (torch.tensor(to_array(stored[n], str(folder)).astype("float32")) for n in names)
            if levels.ndim == 4 and all(part.numel() in (1, len(levels)) for part in (scale, *zero)):
                step = scale.view(-1, 1, 1, 1)
                yield Kernel((levels - sum(part.view(-1, 1, 1, 1) for part in zero)) * step, step)
