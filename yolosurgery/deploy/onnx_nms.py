"""--nms in ONNX: replace a graph's decoded candidates with its final detections.

YOLOv5's score is objectness × class score, so a candidate whose objectness is below the threshold cannot pass. The
sparse head computes the objectness everywhere, and the other columns only in the cells where it can pass. It takes as
many cells as the fullest image of the batch needs, so it stays exact however crowded that is. Any other head is decoded
in full.

Either gives a table of (batch, candidates, columns): the corners, the best score, its class index, and any further
columns. All of this is computed in fp32.
"""

import math
from typing import Any

import numpy as np
from torch import nn

from yolosurgery.backends.graph_runner import find_last_convs
from yolosurgery.deploy.onnx_nodes import NodeWriter
from yolosurgery.deploy.onnx_passes import find_upstream_nodes, replace_nodes
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.nn.heads import FIRST_CLASS_COLUMN, OBJECTNESS_COLUMN
from yolosurgery.results import NmsSettings
from yolosurgery.safety import dependencies

MAX_CANDIDATES = 30_000  # the best that go into NMS, as in YOLOv5's
_SCORE = 4  # these two are columns of the table
_LABEL = 5
_LOGIT_SLACK = 0.01  # below the threshold, since the objectness is computed twice and may round differently


def _count_above(nodes: NodeWriter, values: str, threshold: float) -> str:
    """Return, as (1,), the most of (batch, count) values that exceed the threshold in any image. It is at least 1."""
    counts = nodes.reduce("ReduceSum", nodes.cast(nodes.add("Greater", values, threshold), "FLOAT"), 1, keepdims=False)
    most = nodes.reduce("ReduceMax", counts, 0, keepdims=True)
    return nodes.add("Max", most, [1.0])


def _top_k(nodes: NodeWriter, values: str, k: Any) -> list[str]:
    return nodes.add_with_outputs("TopK", [values, k], 2, axis=1)


def _gather_rows(nodes: NodeWriter, table: str, indices: str, columns: int) -> str:
    """Return the rows of (batch, candidates, columns) that (batch, count) indices name."""
    expanded = nodes.add("Expand", nodes.add("Reshape", indices, [0, -1, 1]), [1, 1, columns])
    return nodes.add("GatherElements", table, expanded, axis=1)


def _make_columns(nodes: NodeWriter, centres: str, half_sizes: str, score: str, label: str, others: list[str]) -> str:
    """Concatenate the table's columns along axis 1."""
    corners = [nodes.add("Sub", centres, half_sizes), nodes.add("Add", centres, half_sizes)]
    return nodes.add("Concat", *corners, score, nodes.cast(label, "FLOAT"), *others, axis=1)


def _decode_level_sparsely(nodes: NodeWriter, features: str, head: Head, level: int, conf: float) -> str:
    """Return (batch, columns, candidates) for those cells of one level in which some anchor can pass the threshold."""
    assert head.anchors is not None and head.classes
    conv = head.level_convs[level]
    anchors = head.candidates_per_cell
    channels = conv.in_channels
    # As (columns, anchors, channels), so that each column of all anchors is one block of the product.
    weight = conv.weight.detach().float().cpu().view(anchors, -1, channels).transpose(0, 1).numpy()
    bias = conv.bias.detach().float().cpu().view(anchors, -1).T.numpy()
    columns = len(weight)

    features = nodes.cast(features, "FLOAT")
    objectness = nodes.add("Conv", features, weight[OBJECTNESS_COLUMN, :, :, None, None], bias[OBJECTNESS_COLUMN])
    by_cell = nodes.add("Reshape", nodes.reduce("ReduceMax", objectness, 1, keepdims=True), [0, -1])
    lowest_logit = math.log(max(conf, 1e-30) / (1 - conf)) - _LOGIT_SLACK
    _, cells = _top_k(nodes, by_cell, nodes.cast(_count_above(nodes, by_cell, lowest_logit), "INT64"))

    in_each_channel = nodes.add("Expand", nodes.add("Reshape", cells, [0, 1, -1]), [1, channels, 1])
    selected = nodes.add("GatherElements", nodes.add("Reshape", features, [0, 0, -1]), in_each_channel, axis=2)
    product = nodes.add("Add", nodes.add("MatMul", weight.reshape(-1, channels), selected), bias.reshape(-1, 1))
    logits = nodes.add("Reshape", product, [0, columns, anchors, -1])

    cells = nodes.add("Reshape", cells, [0, 1, 1, -1])
    width = nodes.slice(nodes.add("Shape", features), 0, 3, 4)
    cell_y = nodes.add("Div", cells, width)
    cell_x = nodes.add("Sub", cells, nodes.add("Mul", cell_y, width))
    grid = nodes.add("Sub", nodes.cast(nodes.add("Concat", cell_x, cell_y, axis=1), "FLOAT"), 0.5)

    sigmoids = nodes.add("Sigmoid", nodes.slice(logits, 1, 0, FIRST_CLASS_COLUMN))
    offsets = nodes.add("Mul", nodes.slice(sigmoids, 1, 0, 2), 2.0)
    centres = nodes.add("Mul", nodes.add("Add", offsets, grid), float(head.strides[level]))
    size_sigmoids = nodes.slice(sigmoids, 1, 2, 4)
    max_half_sizes = 2 * head.anchors[level].cpu().T.numpy()[:, :, None]
    half_sizes = nodes.add("Mul", nodes.add("Mul", size_sigmoids, size_sigmoids), max_half_sizes)

    first_mask = FIRST_CLASS_COLUMN + head.classes
    class_logits = nodes.slice(logits, 1, FIRST_CLASS_COLUMN, first_mask)
    best = nodes.add("Sigmoid", nodes.reduce("ReduceMax", class_logits, 1, keepdims=True))
    score = nodes.add("Mul", nodes.slice(sigmoids, 1, OBJECTNESS_COLUMN, FIRST_CLASS_COLUMN), best)
    label = nodes.add("ArgMax", class_logits, axis=1)
    masks = [nodes.slice(logits, 1, first_mask, columns)] if head.masks else []
    return nodes.add("Reshape", _make_columns(nodes, centres, half_sizes, score, label, masks), [0, 0, -1])


def _reduce_to_best_class(nodes: NodeWriter, candidates: str, head: Head) -> str:
    """Return (batch, columns, candidates) of the table, from every candidate in ultralytics' layout."""
    candidates = nodes.cast(candidates, "FLOAT")
    first_other = 4 + (head.classes or 0)
    other_count = head.extra_columns + head.masks
    scores = nodes.slice(candidates, 1, 4, first_other)
    return _make_columns(
        nodes,
        centres=nodes.slice(candidates, 1, 0, 2),
        half_sizes=nodes.add("Mul", nodes.slice(candidates, 1, 2, 4), 0.5),
        score=nodes.reduce("ReduceMax", scores, 1, keepdims=True),
        label=nodes.add("ArgMax", scores, axis=1),
        others=[nodes.slice(candidates, 1, first_other, first_other + other_count)] if other_count else [],
    )


def _column(nodes: NodeWriter, table: str, column: int) -> str:
    """Return one column of the table, as (batch, candidates)."""
    return nodes.add("Reshape", nodes.slice(table, 2, column, column + 1), [0, -1])


def _keep_best_candidates(nodes: NodeWriter, table: str, columns: int, conf: float) -> str:
    scores = _column(nodes, table, _SCORE)
    count = nodes.add("Min", _count_above(nodes, scores, conf), [float(MAX_CANDIDATES)])
    return _gather_rows(nodes, table, _top_k(nodes, scores, nodes.cast(count, "INT64"))[1], columns)


def _suppress(nodes: NodeWriter, table: str, columns: int, classes: int, settings: NmsSettings) -> str:
    """Return (batch, max_det, columns): the rows that NMS keeps, the best first, and then zeros."""
    assert settings.max_det
    scores = _column(nodes, table, _SCORE)
    # Each class gets its own row of scores. Shifting the boxes by their class instead would round them.
    labels = nodes.add("Reshape", nodes.cast(_column(nodes, table, _LABEL), "INT32"), [0, 1, -1])
    is_own_class = nodes.add("Equal", labels, np.arange(classes, dtype=np.int32)[:, None])
    by_class = nodes.add("Where", is_own_class, nodes.add("Reshape", scores, [0, 1, -1]), 0.0)
    corners = nodes.slice(table, 2, 0, 4)
    selected = nodes.add("NonMaxSuppression", corners, by_class, [settings.max_det], [settings.iou], [settings.conf])

    # Those are rows of image, class and candidate, for the whole batch.
    places = nodes.add("Gather", selected, [0, 2], axis=1)
    kept_scores = nodes.add("ScatterND", nodes.add("Mul", scores, 0.0), places, nodes.add("GatherND", scores, places))
    best_scores, best = _top_k(nodes, nodes.add("Pad", kept_scores, [0, 0, 0, settings.max_det]), [settings.max_det])
    rows = _gather_rows(nodes, nodes.add("Pad", table, [0, 0, 0, 0, settings.max_det, 0]), best, columns)
    is_kept = nodes.add("Greater", nodes.add("Reshape", best_scores, [0, -1, 1]), 0.0)
    return nodes.add("Reshape", nodes.add("Where", is_kept, rows, 0.0), [0, settings.max_det, columns])


def _find_head_inputs(model: Any, traced: Any, network: Network) -> list[str] | None:
    """Return the tensor that each level's convolution reads, or None unless this is YOLOv5's own head."""
    head = network.head
    if not (network.has_stock_root and head.is_anchored) or head.fork_probe:
        return None
    is_pointwise = (
        isinstance(conv, nn.Conv2d)
        and conv.bias is not None
        and conv.groups == 1
        and set(conv.kernel_size + conv.stride) == {1}
        for conv in head.level_convs
    )
    # The quantiser may reorder the nodes, so the levels' order comes from the graph as it was traced.
    convs = find_last_convs(find_upstream_nodes(traced.graph, [traced.graph.output[0].name]))
    if not all(is_pointwise) or not len(convs) == len(head.level_convs) == head.levels:
        return None
    inputs = {node.name: node.input[0] for node in model.graph.node if node.op_type == "Conv"}
    return [inputs[conv.name] for conv in convs]


def add_nms(model: Any, traced: Any, network: Network, settings: NmsSettings, has_fixed_shapes: bool) -> None:
    """Make the first output of an `onnx.ModelProto` its detections, in place.

    Args:
        model: A graph in ultralytics' layout, in any precision.
        traced: The same graph before it was quantised.
        network: What both were traced from.
        settings: Of the NMS.
        has_fixed_shapes: Give every candidate to NMS, so that no shape before it depends on the image.
    """
    graph = model.graph
    head = network.head
    output = graph.output[0]
    columns = _LABEL + 1 + head.extra_columns + head.masks
    nodes = NodeWriter(model, f"/model.{len(network.layers) - 1}/nms")
    head_inputs = None if has_fixed_shapes else _find_head_inputs(model, traced, network)

    candidates = f"{output.name}/candidates"
    for node in graph.node:
        node.output[:] = [candidates if name == output.name else name for name in node.output]
    if head_inputs:
        levels = [
            _decode_level_sparsely(nodes, name, head, level, settings.conf) for level, name in enumerate(head_inputs)
        ]
        transposed = nodes.add("Concat", *levels, axis=2)
    else:
        transposed = _reduce_to_best_class(nodes, candidates, head)
    table = nodes.add("Transpose", transposed, perm=[0, 2, 1])
    if not has_fixed_shapes:
        table = _keep_best_candidates(nodes, table, columns, settings.conf)
    _suppress(nodes, table, columns, head.classes or 0, settings)
    nodes.nodes[-1].output[0] = output.name

    tensor_type = output.type.tensor_type
    tensor_type.elem_type = dependencies.import_onnx().TensorProto.FLOAT
    tensor_type.shape.dim[1].dim_value = settings.max_det
    tensor_type.shape.dim[2].dim_value = columns
    graph.node.extend(nodes.nodes)
    replace_nodes(graph, find_upstream_nodes(graph, [value.name for value in graph.output]))
