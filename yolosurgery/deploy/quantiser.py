"""Static INT8 with ONNX Runtime's quantiser, on ranges that we choose.

- The last convolutions, and all after them, stay in floats. One scale cannot serve pixels and scores.
- A range ends where nine in ten images stay inside it, so that one odd image does not coarsen every step.
- An activation's input is cut off below where the activation is flat.
- Weights take 7 bits, since x86 processors without VNNI overflow on 8 and give a wrong model with no warning.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from yolosurgery.backends.graph_runner import last_convolutions
from yolosurgery.backends.onnx_graph import layer_of
from yolosurgery.backends.onnx_runtime import open_session
from yolosurgery.deploy.onnx_passes import up_to_first_convolution
from yolosurgery.errors import InputError
from yolosurgery.flags import flag
from yolosurgery.safety import dependencies

_WITHIN = 0.9
_FLAT_BELOW = {"Sigmoid": -7.0, "HardSwish": -3.0, "HardSigmoid": -3.0}  # SiLU is a Sigmoid and a Mul


@contextmanager
def _quietly() -> Iterator[None]:
    """The quantiser logs advice through the root logger, and so would also configure that."""
    root = logging.getLogger()
    disabled, guard = root.manager.disable, logging.NullHandler()
    logging.disable(logging.WARNING)
    root.addHandler(guard)
    try:
        yield
    finally:
        root.removeHandler(guard)
        logging.disable(disabled)


def _body(graph: Any) -> list[Any]:
    """The nodes that the last convolutions depend on."""
    needed, nodes = {node.input[0] for node in last_convolutions(graph.node)}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    return nodes[::-1]


class Quantiser:
    def __init__(self, model: Any, batches: Iterable[np.ndarray], full_range: np.ndarray) -> None:
        """`full_range` is an input from black to white, which sets the range of the pixels themselves."""
        self._model, self._full_range, self._body = model, full_range, _body(model.graph)
        self._ranges = self._measured(batches)

    def _measured(self, batches: Iterable[np.ndarray]) -> dict[str, tuple[float, float]]:
        onnx, graph = dependencies.onnx(), self._model.graph
        pixels = up_to_first_convolution(graph) - {next(n for n in graph.node if n.op_type == "Conv").output[0]}
        inferred = onnx.shape_inference.infer_shapes(self._model)
        kinds = {value.name: value.type.tensor_type.elem_type for value in inferred.graph.value_info}
        outputs = (node.output[0] for node in self._body if node.op_type != "Constant")
        names = [name for name in outputs if name not in pixels and kinds.get(name) == onnx.TensorProto.FLOAT]
        inferred.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        session = open_session(inferred.SerializeToString(), threads=torch.get_num_threads())
        runs = (session.run(names, {graph.input[0].name: batch}) for batch in batches)
        ends = np.array([[(tensor.min(initial=0), tensor.max(initial=0)) for tensor in run] for run in runs])
        if not np.isfinite(ends).all():
            raise InputError(
                f"The model gives NaN or infinity on {flag('--images')}, so it cannot be calibrated. Check its weights."
            )
        lows, highs = np.quantile(ends[..., 0], 1 - _WITHIN, 0), np.quantile(ends[..., 1], _WITHIN, 0)
        floors = {node.input[0]: _FLAT_BELOW[node.op_type] for node in self._body if node.op_type in _FLAT_BELOW}
        return {n: (max(low, floors.get(n, low)), high) for n, low, high in zip(names, lows, highs, strict=True)}

    @property
    def layers(self) -> list[int]:
        """Those with weights to quantise."""
        return sorted(
            {layer for node in self._body if node.op_type == "Conv" and (layer := layer_of(node)) is not None}
        )

    def quantised(self, takes_layer: Callable[[Any], bool]) -> bytes:
        tools = dependencies.require("onnxruntime.quantization", dependencies.ONNX_INSTALL)
        nodes = [node for node in self._body if takes_layer(layer_of(node))]
        used = {name for node in nodes for name in (*node.input, *node.output)} & self._ranges.keys()
        ranges = {n: [{"rmin": np.float32(self._ranges[n][0]), "rmax": np.float32(self._ranges[n][1])}] for n in used}
        feeds = iter([{self._model.graph.input[0].name: self._full_range}])
        reader = type("Reader", (tools.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})
        with TemporaryDirectory(prefix="yolosurgery-") as folder, _quietly():
            floats, integers = Path(folder, "floats.onnx"), Path(folder, "integers.onnx")
            floats.write_bytes(self._model.SerializeToString())
            tools.quantize_static(
                floats,
                integers,
                reader(),
                per_channel=True,
                reduce_range=True,
                activation_type=tools.QuantType.QUInt8,
                nodes_to_quantize=[node.name for node in nodes],
                extra_options={"TensorQuantOverrides": ranges},
            )
            return integers.read_bytes()
