"""What an ONNX file says of itself, and which of its tensors show the work inside it."""

import ast
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from yolosurgery.backends.runner import Facts, Kernel, Values
from yolosurgery.errors import InputError
from yolosurgery.model.network import listed_names
from yolosurgery.results import Precision, Task
from yolosurgery.safety import dependencies, limits

_LAYER = re.compile(r"(?:^|[/.'])model\.(\d{1,4})(?:[/.']|$)")
_INTEGER_OPERATORS = re.compile(r"QuantizeLinear|Integer|QLinear|QGemm|MatMulNBits")


def read_graph(path: Path) -> Any:
    onnx = dependencies.onnx()
    try:
        return onnx.load_model(str(path), format="protobuf", load_external_data=False)
    except Exception as error:  # protobuf's errors share no useful base class
        raise InputError("this is not an ONNX model, or it is truncated. Export or download it again.") from error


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


def _literal(metadata: dict[str, str], key: str) -> Any:
    """YOLOv5 writes metadata as Python literals."""
    if key not in metadata:
        return None
    limits.enforce(len(metadata[key]), limits.YAML_BYTES * 4, f"the length of its `{key}` metadata")
    try:
        return ast.literal_eval(metadata[key])
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise InputError(f"its `{key}` metadata is not a plain value. Export it again.") from error


def _numbers(metadata: dict[str, str], key: str) -> Tensor | None:
    value = _literal(metadata, key)
    try:
        numbers = None if value is None else torch.tensor(value, dtype=torch.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"its `{key}` metadata does not hold numbers. Export it again.") from error
    if numbers is not None and not (numbers.numel() and ((numbers >= 0) & (numbers < 1e6)).all()):
        raise InputError(f"its `{key}` metadata is empty or out of range. Export it again.")
    return numbers


def recorded_facts(metadata: dict[str, str], task: Task, channels: int) -> Facts:
    if "'nms': True" in metadata.get("args", "") or metadata.get("end2end") == "True":
        raise InputError("it has NMS built in, which hides the model's own outputs. Export it without.")
    anchors, strides, largest, bins, masks = (
        _numbers(metadata, key) for key in ("anchors", "strides", "stride", "bins", "masks")
    )
    if anchors is not None:
        has_other_levels = strides is not None and anchors.ndim and len(anchors) != strides.numel()
        if anchors.ndim < 2 or anchors[0].numel() % 2 or has_other_levels:
            raise InputError("its `anchors` metadata is not a list of sizes for each level. Export it again.")
    names, values = listed_names(_literal(metadata, "names")), metadata.get("values")
    return Facts(
        channels,
        task,
        names,
        len(names) if names else None,
        None if strides is None else strides.flatten().tolist(),
        None if largest is None or task == "classify" else float(largest.max()),
        None if anchors is None else anchors.reshape(len(anchors), -1, 2),
        bins=None if bins is None else bins.flatten(),
        masks=0 if masks is None else int(masks.max()),
        values=next((known for known in get_args(Values) if known == values), None),
    )


def layer_outputs(model: Any) -> dict[int, str]:
    """torch marks each node with its module: the tracing exporter in the node's name, its successor in metadata."""
    ends = {}
    for node in model.graph.node:
        scopes = [entry.value for entry in node.metadata_props if entry.key == "pkg.torch.onnx.name_scopes"]
        found = _LAYER.search(scopes[0] if scopes else node.name)
        if found and node.op_type != "Constant" and (scopes or node.name.startswith("/")):
            ends[int(found[1])] = node.output[0]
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
