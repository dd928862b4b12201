"""Writing ONNX nodes by hand, for what tracing cannot give."""

from typing import Any

import numpy as np

from yolosurgery.backends.onnx_graph import opset_of
from yolosurgery.safety import dependencies

_AXES_AS_INPUT_FROM = {"ReduceSum": 13, "ReduceMax": 18}  # the opset in which each moved them out of its attributes


class NodeWriter:
    """Collects new nodes for a model, and adds their constants to it. A tensor is its name."""

    def __init__(self, model: Any, scope: str) -> None:
        """Every new name starts with `scope`."""
        self.nodes: list[Any] = []
        self.scope = scope
        self._onnx = dependencies.import_onnx()
        self._graph = model.graph
        self._opset = opset_of(model) or 0
        self._count = 0

    def _new_name(self, kind: str) -> str:
        self._count += 1
        return f"{self.scope}/{kind}_{self._count}"

    def constant(self, values: Any) -> str:
        """Add an initializer. Python's integers become int64, and its floats fp32."""
        array = np.asarray(values)
        if not isinstance(values, np.ndarray | np.generic):
            array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        name = self._new_name("constant")
        self._graph.initializer.append(self._onnx.numpy_helper.from_array(array, name))
        return name

    def add_with_outputs(self, op_type: str, inputs: Any, count: int, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs. Any input that is not a name becomes a constant."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        name = self._new_name(op_type)
        outputs = [f"{name}_output_{index}" for index in range(count)]
        self.nodes.append(self._onnx.helper.make_node(op_type, names, outputs, name, **attributes))
        return outputs

    def add(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node with one output."""
        return self.add_with_outputs(op_type, inputs, 1, **attributes)[0]

    def cast(self, x: str, dtype: str) -> str:
        """Convert to the type that `onnx.TensorProto` has under this name."""
        return self.add("Cast", x, to=getattr(self._onnx.TensorProto, dtype))

    def slice(self, x: str, axis: int, start: int, stop: int) -> str:
        """Return `x[..., start:stop]` along one axis."""
        return self.add("Slice", x, [start], [stop], [axis])

    def reduce(self, op_type: str, x: str, axis: int, keepdims: bool) -> str:
        """Reduce along one axis, in the form that the model's opset has."""
        if self._opset >= _AXES_AS_INPUT_FROM[op_type]:
            return self.add(op_type, x, [axis], keepdims=int(keepdims))
        return self.add(op_type, x, axes=[axis], keepdims=int(keepdims))
