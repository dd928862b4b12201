"""--nms in TFLite: follow a graph's decoded candidates with the built-in NON_MAX_SUPPRESSION_V4.

That operator takes one image and one class. So each image of a batch gets its own, and each box is first shifted by its
class, so that boxes of two classes cannot overlap. The corners stay normalised, as in ultralytics' TFLite files.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from yolosurgery.deploy.tflite.graph import Graph, Operator, Tensor
from yolosurgery.results import NmsSettings

_INT32 = 2  # the schema's TensorType


class _Operators:
    """Appends operators to a list. Any input that is not a tensor becomes a constant, as int32 or as fp32."""

    def __init__(self, operators: Sequence[Operator]) -> None:
        self.operators = list(operators)

    def add(
        self, op_type: str, inputs: Sequence[Any], shape: Sequence[int], dtype: str = "float32", **options: Any
    ) -> Tensor:
        self.operators.append(Operator(op_type, list(map(_to_tensor, inputs)), Tensor(tuple(shape), dtype), options))
        return self.operators[-1].result

    def elementwise(self, op_type: str, *inputs: Any, dtype: str = "float32") -> Tensor:
        shape = np.broadcast_shapes(*(tuple(_to_tensor(value).shape) for value in inputs))
        return self.add(op_type, inputs, shape, dtype)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return self.add("RESHAPE", [x, shape], shape)

    def columns(self, rows: Tensor, start: int, stop: int) -> Tensor:
        shape = [rows.shape[0], stop - start]
        return self.add("SLICE", [rows, [0, start], shape], shape)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return parts[0] if len(parts) == 1 else self.add("CONCATENATION", parts, shape, axis=axis)


def _to_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return Tensor.constant(value, "float32" if np.asarray(value).dtype.kind == "f" else "int32")


def _detect_in_one_image(ops: _Operators, rows: Tensor, classes: int, settings: NmsSettings) -> Tensor:
    """Return (1, max_det, columns) from (candidates, 4 + classes + further columns)."""
    assert settings.max_det
    count, width = rows.shape
    centres = ops.columns(rows, 0, 2)
    half_sizes = ops.elementwise("MUL", ops.columns(rows, 2, 4), 0.5)
    corners = ops.concat([ops.elementwise(op_type, centres, half_sizes) for op_type in ("SUB", "ADD")], 1)
    class_scores = ops.columns(rows, 4, 4 + classes)
    scores = ops.add("REDUCE_MAX", [class_scores, [1]], [count], keepDims=False)
    indices = ops.add("ARG_MAX", [class_scores, [1]], [count], "int32", outputType=_INT32)
    labels = ops.reshape(ops.elementwise("CAST", indices), [count, 1])

    reach = ops.add("REDUCE_MAX", [ops.elementwise("ABS", corners), [0, 1]], [1, 1], keepDims=True)
    shifted = ops.elementwise("ADD", corners, ops.elementwise("MUL", labels, ops.elementwise("MUL", reach, 2.0)))
    inputs = [shifted, scores, settings.max_det, float(settings.iou), float(settings.conf)]
    kept = ops.add("NON_MAX_SUPPRESSION_V4", inputs, [settings.max_det], "int32")
    kept_count = Tensor((), "int32")
    ops.operators[-1] = replace(ops.operators[-1], more_results=[kept_count])

    others = [ops.columns(rows, 4 + classes, width)] if width > 4 + classes else []
    table = ops.concat([corners, ops.reshape(scores, [count, 1]), labels, *others], 1)
    detections = ops.add("GATHER", [table, kept], [settings.max_det, table.shape[1]], axis=0)
    is_kept = ops.elementwise("LESS", np.arange(settings.max_det)[:, None], kept_count, dtype="bool")
    return ops.reshape(ops.elementwise("MUL", detections, ops.elementwise("CAST", is_kept)), [1, *detections.shape])


def add_nms(graph: Graph, classes: int, settings: NmsSettings) -> Graph:
    """Return a graph whose first output is the detections, from one that gives floats in ultralytics' layout."""
    name, candidates = next(iter(graph.outputs.items()))
    batch, width, count = candidates.shape
    ops = _Operators(graph.operators)
    producer = next(operator for operator in graph.operators if operator.result is candidates)
    if producer.op_type == "TRANSPOSE" and np.asarray(producer.inputs[1].data).tolist() == [0, 2, 1]:
        rows = producer.inputs[0]
    else:
        rows = ops.add("TRANSPOSE", [candidates, [0, 2, 1]], [batch, count, width])

    detections = []
    for image in range(batch):
        of_image = rows if batch == 1 else ops.add("SLICE", [rows, [image, 0, 0], [1, count, width]], [1, count, width])
        detections.append(_detect_in_one_image(ops, ops.reshape(of_image, [count, width]), classes, settings))
    outputs = {**graph.outputs, name: ops.concat(detections, 0)}
    extended = Graph(graph.input, ops.operators, outputs)
    return replace(extended, operators=extended.upstream_of(list(outputs.values())))
