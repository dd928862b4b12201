"""Passes that change a traced ONNX graph in place."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from yolosurgery.backends.graph_runner import find_last_convs
from yolosurgery.safety import dependencies

# A Pad lists the starts of (batch, channels, height, width), and then their ends.
_BATCH_AND_CHANNEL_PADS = [0, 1, 4, 5]
_SPATIAL_PADS = [2, 3, 6, 7]


def replace_nodes(graph: Any, nodes: list[Any]) -> None:
    """Make `nodes` the graph's only nodes. Drop the initializers that none of them reads, and all inferred shapes."""
    used_names = {name for node in nodes for name in _inputs_with_subgraphs(node)}
    for index in reversed(range(len(graph.initializer))):  # in place, since a new list would copy every weight
        if graph.initializer[index].name not in used_names:
            del graph.initializer[index]
    del graph.node[:]
    del graph.value_info[:]
    graph.node.extend(nodes)


def replace_name_prefix(graph: Any, old: str, new: str) -> None:
    """Replace a prefix in the names of all nodes and tensors, in any subgraphs too."""

    def rename(name: str) -> str:
        return new + name.removeprefix(old) if name.startswith(old) else name

    for named in (*graph.node, *graph.initializer, *graph.value_info, *graph.output):
        named.name = rename(named.name)
    for node in graph.node:
        node.input[:] = list(map(rename, node.input))
        node.output[:] = list(map(rename, node.output))
        for attribute in node.attribute:
            if attribute.HasField("g"):
                replace_name_prefix(attribute.g, old, new)


def _zero_border(pad: Any, initializers: Mapping[str, Any]) -> np.ndarray | None:
    """Return a Pad's top, left, bottom and right, or None if it does anything but add zeros round the image."""
    if any(attribute.s != b"constant" for attribute in pad.attribute):
        return None
    to_array = dependencies.import_onnx().numpy_helper.to_array
    amounts, *fill_value = (to_array(initializers[name]) for name in pad.input[1:] if name)
    if np.any(fill_value) or amounts.min() < 0 or amounts[_BATCH_AND_CHANNEL_PADS].any():
        return None
    return amounts[_SPATIAL_PADS]


def fuse_pads_into_convs(model: Any) -> None:
    """Move each zero Pad that only a Conv reads into that Conv's `pads`, which may be asymmetric.

    RKNN crashes on a Pad that it has to move there itself. The constants must have been folded already.
    """
    graph = model.graph
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    consumer_counts = Counter(name for node in graph.node for name in node.input)
    pads = {node.output[0]: node for node in graph.node if node.op_type == "Pad"}
    fused_outputs = set()
    for conv in graph.node:
        if conv.op_type != "Conv" or conv.input[0] not in pads or consumer_counts[conv.input[0]] != 1:
            continue
        pad = pads[conv.input[0]]
        border = _zero_border(pad, initializers)
        if border is None:
            continue
        conv_pads = next(attribute.ints for attribute in conv.attribute if attribute.name == "pads")
        conv_pads[:] = (border + conv_pads).tolist()
        conv.input[0] = pad.input[0]
        fused_outputs.add(pad.output[0])
    replace_nodes(graph, [node for node in graph.node if node.output[0] not in fused_outputs])


def find_stem_tensors(graph: Any) -> set[str]:
    """Return the names of the first Conv's output and of every tensor that it is computed from."""
    conv_index = next(index for index, node in enumerate(graph.node) if node.op_type == "Conv")
    conv = graph.node[conv_index]
    names = {*conv.input, *conv.output}
    for node in reversed(graph.node[:conv_index]):
        if names.intersection(node.output):
            names.update(node.input)
    return names


def _tensor_to_fp16(tensor: Any) -> None:
    """Convert a TensorProto, if it is in fp32."""
    onnx = dependencies.import_onnx()
    if tensor.data_type == onnx.TensorProto.FLOAT:
        values = onnx.numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))


def _attributes_to_fp16(node: Any) -> None:
    """Convert a node's fp32 constants, and make a Cast to fp32 one to fp16."""
    types = dependencies.import_onnx().TensorProto
    for attribute in node.attribute:
        _tensor_to_fp16(attribute.t)
        if node.op_type == "Cast" and attribute.name == "to" and attribute.i == types.FLOAT:
            attribute.i = types.FLOAT16


def find_upstream_nodes(graph: Any, names: Iterable[str]) -> list[Any]:
    """Return the nodes that these tensors are computed by, in graph order."""
    needed = set(names)
    nodes = []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(_inputs_with_subgraphs(node))
            nodes.append(node)
    return nodes[::-1]


def _inputs_with_subgraphs(node: Any) -> Iterator[str]:
    """Yield the tensors that a node reads. The branches of an If read some without listing them."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _inputs_with_subgraphs(inner)


def _separate_fp32_tail(model: Any) -> set[str]:
    """Cast each float tensor that leaves the convolutions to fp32, and return the tensors that follow those."""
    onnx = dependencies.import_onnx()
    fp32 = onnx.TensorProto.FLOAT
    graph = model.graph
    inferred = onnx.shape_inference.infer_shapes(model).graph
    floats = {value.name for value in (*inferred.value_info, *graph.output) if value.type.tensor_type.elem_type == fp32}
    body = find_upstream_nodes(graph, (conv.output[0] for conv in find_last_convs(graph.node)))
    body_names = {name for node in body for name in node.output}
    tail = [node for node in graph.node if body_names.isdisjoint(node.output)]
    tail_names = {name for node in tail for name in (*node.input, *node.output)} | {
        value.name for value in graph.output
    }

    renamed = {name: f"{name}/half" for name in sorted(body_names & tail_names & floats)}
    for node in body:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
    casts = [onnx.helper.make_node("Cast", [half], [name], to=fp32) for name, half in renamed.items()]
    replace_nodes(graph, [*body, *casts, *tail])
    return tail_names


def to_fp16(model: Any, keep_fp32_stem: bool, keep_fp32_interface: bool = False) -> None:
    """Convert a graph to fp16, with its inputs and outputs.

    A Resize's scales stay in fp32, as ONNX requires. With `keep_fp32_stem`, so does all up to the first Conv's output.
    With `keep_fp32_interface`, so do the input and all that follows the last convolutions.

    ONNX Runtime's `convert_float_to_float16` is slower, and for a dynamic graph or an fp32 stem it appends extra Casts
    out of topological order, which onnx.checker rejects and which misplaces the ends of the layers.
    """
    onnx = dependencies.import_onnx()
    fp16 = onnx.TensorProto.FLOAT16
    graph = model.graph
    stem_names = find_stem_tensors(graph) if keep_fp32_stem else set()
    resize_settings = {name for node in graph.node if node.op_type == "Resize" for name in node.input[1:]}
    fp32_names = stem_names | resize_settings
    if keep_fp32_interface:
        tail_names = _separate_fp32_tail(model)
        # The convolutions may read these too, and then need a Cast as they do after an fp32 stem.
        stem_names |= {
            value.name for value in graph.input if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        }
        stem_names |= {
            each.name for each in graph.initializer if each.name in tail_names and each.data_type == each.FLOAT
        }
        fp32_names |= stem_names | tail_names

    for tensor in graph.initializer:
        if tensor.name not in fp32_names:
            _tensor_to_fp16(tensor)
    for value in (*graph.input, *graph.output):
        if value.name not in fp32_names and value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            value.type.tensor_type.elem_type = fp16

    nodes = []
    already_cast = set()
    for node in graph.node:
        if fp32_names.isdisjoint(node.output):
            _attributes_to_fp16(node)
            for slot, name in enumerate(node.input):
                if name not in stem_names:
                    continue
                fp16_name = f"{name}/half"
                if name not in already_cast:
                    nodes.append(onnx.helper.make_node("Cast", [name], [fp16_name], to=fp16))
                    already_cast.add(name)
                node.input[slot] = fp16_name
        nodes.append(node)
    replace_nodes(graph, nodes)
