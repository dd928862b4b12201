"""Changes to a traced graph, in place."""

from collections import Counter
from typing import Any

import numpy as np

from yolosurgery.backends.onnx_runtime import open_session
from yolosurgery.safety import dependencies


def keep_nodes(graph: Any, nodes: list[Any]) -> None:
    """These and no others, without the stored tensors that none of them reads."""
    read = {name for node in nodes for name in node.input}
    stored = [tensor for tensor in graph.initializer if tensor.name in read]
    del graph.node[:], graph.initializer[:], graph.value_info[:]
    graph.node.extend(nodes)
    graph.initializer.extend(stored)


def fold_constants(model: Any, images: np.ndarray) -> None:
    """In a static graph, whatever does not depend on the pixels becomes a stored tensor: shapes, grids and sizes."""
    onnx, graph = dependencies.onnx(), model.graph
    varying, nodes = {graph.input[0].name}, []
    for node in graph.node:
        if node.op_type != "Shape" and not varying.isdisjoint(node.input):
            varying.update(node.output)
            nodes.append(node)
    known = {*varying, *(tensor.name for tensor in graph.initializer), ""}
    names = list(dict.fromkeys(name for node in nodes for name in node.input if name not in known))
    if names:
        own = len(graph.output)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        session = open_session(model.SerializeToString(), optimised=False)
        values = session.run(names, {graph.input[0].name: images})
        graph.initializer.extend(map(onnx.numpy_helper.from_array, values, names))
        del graph.output[own:]
    keep_nodes(graph, nodes)


def pad_in_convolutions(model: Any) -> None:
    """A convolution can add its own zero border, on one side too. RKNN crashes on a Pad that it has to move there."""
    graph, to_array = model.graph, dependencies.onnx().numpy_helper.to_array
    stored = {tensor.name: tensor for tensor in graph.initializer}
    readers = Counter(name for node in graph.node for name in node.input)
    pads = {node.output[0]: node for node in graph.node if node.op_type == "Pad" and readers[node.output[0]] == 1}
    moved = set()
    for conv in graph.node:
        pad = pads.get(conv.input[0]) if conv.op_type == "Conv" else None
        if pad is None or any(attribute.s != b"constant" for attribute in pad.attribute):
            continue
        sides, *fill = (to_array(stored[name]) for name in pad.input[1:] if name)
        if not np.any(fill) and sides.min() >= 0 and not sides[[0, 1, 4, 5]].any():
            own = next(attribute.ints for attribute in conv.attribute if attribute.name == "pads")
            own[:], conv.input[0] = (sides[[2, 3, 6, 7]] + own).tolist(), pad.input[0]
            moved.add(pad.output[0])
    keep_nodes(graph, [node for node in graph.node if node.output[0] not in moved])


def up_to_first_convolution(graph: Any) -> set[str]:
    last = next(index for index, node in enumerate(graph.node) if node.op_type == "Conv")
    names = {*graph.node[last].input, *graph.node[last].output}
    for node in reversed(graph.node[:last]):
        names.update(node.input if names.intersection(node.output) else ())
    return names


def to_fp16(model: Any, keeps_stem: bool) -> None:
    """fp16 throughout, but for a Resize's scales, and for the first convolution if `keeps_stem`."""
    onnx, graph = dependencies.onnx(), model.graph
    single, half = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
    stem = up_to_first_convolution(graph) if keeps_stem else set()
    kept = stem | {name for node in graph.node if node.op_type == "Resize" for name in node.input[1:]}

    def narrow(tensor: Any) -> None:
        if tensor.data_type == single:
            values = onnx.numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))

    for tensor in graph.initializer:
        if tensor.name not in kept:
            narrow(tensor)
    for value in (*graph.input, *graph.output):
        if value.name not in kept and value.type.tensor_type.elem_type == single:
            value.type.tensor_type.elem_type = half
    nodes, casts = [], set()
    for node in graph.node:
        if kept.isdisjoint(node.output):
            for attribute in node.attribute:
                narrow(attribute.t)
                if node.op_type == "Cast" and attribute.name == "to" and attribute.i == single:
                    attribute.i = half
            for slot, name in enumerate(node.input):
                if name in stem:
                    nodes += [] if name in casts else [onnx.helper.make_node("Cast", [name], [f"{name}/half"], to=half)]
                    casts.add(name)
                    node.input[slot] = f"{name}/half"
        nodes.append(node)
    keep_nodes(graph, nodes)
