"""Constant folding for a static ONNX graph: whatever does not depend on the pixel values becomes an initializer.

It needs only the onnx package, so that formats which have their own runtime do without ONNX Runtime. onnxslim folds to
the same operators, but it would be a new dependency, and adds over half a second to an export.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from yolosurgery.backends.onnx_graph import opset_of
from yolosurgery.deploy.onnx_passes import replace_nodes
from yolosurgery.safety import dependencies

_MAX_SHAPE_ELEMENTS = 64  # a larger constant is data, and shape inference does not read it


class _Folder:
    """Walks a graph once, and knows of each tensor either its value or its type."""

    def __init__(self, model: Any) -> None:
        self._onnx = dependencies.import_onnx()
        self._opset = opset_of(model)
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._types = {value.name: value.type for value in model.graph.input}

    def _static_shape(self, name: str) -> list[int] | None:
        if name not in self._types or not self._types[name].tensor_type.HasField("shape"):
            return None
        dimensions = self._types[name].tensor_type.shape.dim
        is_static = all(dimension.HasField("dim_value") for dimension in dimensions)
        return [dimension.dim_value for dimension in dimensions] if is_static else None

    def _evaluate(self, node: Any, inputs: dict[str, np.ndarray]) -> None:
        reference = dependencies.require("onnx.reference", dependencies.ONNX_INSTALL)
        # Given a bare node, the evaluator ignores the opset, and misreads operators that have changed since.
        values_in, values_out = (
            [self._onnx.ValueInfoProto(name=name) for name in names] for names in (inputs, node.output)
        )
        graph = self._onnx.helper.make_graph([node], "node", values_in, values_out)
        values = reference.ReferenceEvaluator(graph, opsets={"": self._opset}).run(None, inputs)
        for name, value in zip(node.output, values, strict=True):
            self.constants[name] = self._onnx.numpy_helper.from_array(np.asarray(value), name)

    def _infer_types(self, node: Any, inputs: list[str]) -> None:
        """Record the types of a node's outputs. Where they cannot be inferred, later Shape nodes stay in the graph."""
        onnx = self._onnx
        constants = {name: self.constants[name] for name in inputs if name in self.constants}
        types = {
            name: onnx.helper.make_tensor_type_proto(each.data_type, each.dims) for name, each in constants.items()
        }
        types.update({name: self._types[name] for name in inputs if name in self._types})
        if types.keys() != set(inputs):
            return
        small = {name: each for name, each in constants.items() if np.prod(each.dims) <= _MAX_SHAPE_ELEMENTS}
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError):
            schema = onnx.defs.get_schema(node.op_type, self._opset, node.domain)
            self._types.update(onnx.shape_inference.infer_node_outputs(schema, node, types, small))

    def fold(self, node: Any) -> bool:
        """Compute the node's outputs if they are constant, and return whether they were."""
        inputs = [name for name in node.input if name]  # "" is an omitted input
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            self.constants[node.output[0]] = node.attribute[0].t
            return True
        if node.op_type == "Shape" and (shape := self._static_shape(inputs[0])) is not None:
            self._evaluate(node, {inputs[0]: np.broadcast_to(np.float32(0), shape)})
            return True
        has_subgraph = any(attribute.HasField("g") for attribute in node.attribute)
        if not has_subgraph and all(name in self.constants for name in inputs):
            self._evaluate(node, {name: self._onnx.numpy_helper.to_array(self.constants[name]) for name in inputs})
            return True
        self._infer_types(node, inputs)
        return False


def fold_constants(model: Any) -> None:
    """Replace the nodes that compute shapes, grids and other constants by their values, in place."""
    graph = model.graph
    folder = _Folder(model)
    kept_nodes = [node for node in graph.node if not folder.fold(node)]
    stored = {tensor.name for tensor in graph.initializer}
    for name in dict.fromkeys(name for node in kept_nodes for name in node.input):
        if name in folder.constants and name not in stored:
            graph.initializer.append(folder.constants[name])
            graph.initializer[-1].name = name
    replace_nodes(graph, kept_nodes)
