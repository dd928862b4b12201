"""ONNX files on ONNX Runtime: YOLOv5's own export, raw heads, and ultralytics' layout."""

import ast
import os
import re
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolosurgery import files, limits
from yolosurgery.errors import InputError, RequestError, first_line
from yolosurgery.nn import heads
from yolosurgery.nn.blocks import imagenet_normalised
from yolosurgery.nn.network import listed_names
from yolosurgery.parity.prediction import Prediction
from yolosurgery.parity.running import Trace
from yolosurgery.parity.subject import Facts, Subject
from yolosurgery.results import ModelInfo

_INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_LAYER_SCOPE = re.compile(r"/model\.(\d{1,4})/")
_QUANTISED = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "ConvInteger")


def require(name: str) -> Any:
    # Unless told so before it starts, ONNX Runtime stores a device identifier and uploads usage events.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return import_module(name)
    except ImportError as error:
        raise RequestError(f"ONNX files need the {name} package. Run: pip install onnx onnxruntime") from error


def read_graph(path: Path) -> Any:
    onnx = require("onnx")
    try:
        graph = onnx.load_model(str(path), format="protobuf", load_external_data=False)
    except Exception as error:  # protobuf's errors share no useful base class
        raise InputError("this is not an ONNX model, or it is truncated. Export or download it again.") from error
    return graph


def open_session(model: Path | bytes, device: str = "cpu", threads: int = 0) -> Any:
    runtime = require("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the other side
    providers: list[Any] = ["CPUExecutionProvider"]
    if device != "cpu" and "CUDAExecutionProvider" in runtime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": torch.device(device).index or 0, "use_tf32": 0}))
    try:
        return runtime.InferenceSession(model, options, providers=providers)
    except Exception as error:  # nor do ONNX Runtime's
        raise InputError(f"ONNX Runtime cannot load it ({first_line(error)}). Export it again.") from error


def image_input(session: Any) -> tuple[str, type, list[int | None]]:
    """The input's name, type, and size along each axis where that is fixed."""
    inputs = session.get_inputs()
    if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _INPUT_TYPES:
        raise InputError("it does not take one float image batch (N, C, H, W). Use a graph without preprocessing.")
    shape = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape]
    if shape[3] in (1, 3) and shape[1] not in (1, 3):
        raise InputError("it takes its image with channels last. Use the graph from before that conversion.")
    limits.enforce(
        float(np.prod([size or 1 for size in shape], dtype=float)), limits.TENSOR_ELEMENTS, "its input's size"
    )
    return inputs[0].name, _INPUT_TYPES[inputs[0].type], shape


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
        return None if value is None else torch.tensor(value, dtype=torch.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"its `{key}` metadata does not hold numbers. Export it again.") from error


def _precision(graph: Any, input_type: type) -> str:
    onnx = require("onnx")
    if any(node.op_type in _QUANTISED for node in graph.graph.node):
        return "int8"
    has_halves = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in graph.graph.initializer)
    return "fp16" if has_halves or input_type is np.float16 else "fp32"


class OnnxSubject(Subject):
    def __init__(self, path: files.PathLike, device: str = "cpu", shown_as: files.PathLike | None = None) -> None:
        with files.reading(path) as readable:
            graph = read_graph(readable)
            self._session = open_session(readable, device)
            self._input, self._type, shape = image_input(self._session)
            self._metadata = {entry.key: entry.value for entry in graph.metadata_props}
            facts = self._facts(shape)
        self._path, self._batch = Path(path), shape[0]
        self._borrowed: Facts | None = None
        size = "×".join(str(side or "any") for side in (shape[3], shape[2]))
        info = ModelInfo(
            str(shown_as or path), files.sha256(path), "onnx", _precision(graph, self._type), f"input {size}"
        )
        super().__init__(info, facts)
        if device != "cpu" and len(self._session.get_providers()) == 1:
            self.notes.append(f"{info.path} ran on the CPU: this ONNX Runtime has no CUDA provider.")

    def _facts(self, shape: list[int | None]) -> Facts:
        ranks = [len(output.shape) for output in self._session.get_outputs()]
        task = "classify" if ranks == [2] else "segment" if ranks == [3, 4] or "masks" in self._metadata else "detect"
        anchors, strides, largest = (_numbers(self._metadata, key) for key in ("anchors", "strides", "stride"))
        if anchors is not None and (anchors.ndim < 2 or not anchors.numel() or anchors[0].numel() % 2):
            raise InputError("its `anchors` metadata is not a list of sizes for each level. Export it again.")
        return Facts(
            shape[1] or 3,
            task,
            listed_names(_literal(self._metadata, "names")),
            None if strides is None else strides.flatten().tolist(),
            float(largest.max()) if largest is not None and largest.numel() and task != "classify" else None,
            None if anchors is None else anchors.reshape(len(anchors), -1, 2),
            (shape[2], shape[3]),
        )

    def learn_from(self, other: Facts) -> None:
        self._borrowed = other
        if other.task == "segment" and len(self._session.get_outputs()) == len(other.strides or ()) + 1:
            self.facts.task = "segment"

    @property
    def _is_from_ultralytics(self) -> bool:
        return "task" in self._metadata

    def _unusable(self, why: str) -> InputError:
        return InputError(f"{self.info.path}: {why}")

    def _run(self, session: Any, images: Tensor) -> list[Tensor]:
        count = len(images)
        if self.facts.task == "classify" and not self._is_from_ultralytics and images.shape[1] == 3:
            images = imagenet_normalised(images)
        batch = images if self._batch in (None, count) else images[torch.arange(self._batch or count) % count]
        try:
            arrays = session.run(None, {self._input: batch.numpy().astype(self._type, copy=False)})
            return [torch.from_numpy(array[:count].astype(np.float32, copy=False)) for array in arrays]
        except Exception as error:
            raise self._unusable(f"ONNX Runtime cannot run it at this size ({first_line(error)}).") from error

    def __call__(self, images: Tensor) -> Prediction:
        return self._prediction(self._run(self._session, images), images.shape[2])

    def trace(self, images: Tensor) -> Trace:
        """torch names each node after its module, so the last node of `/model.4/` is that layer's output."""
        model = read_graph(self._path)
        scopes = ((_LAYER_SCOPE.search(node.name), node) for node in model.graph.node if node.op_type != "Constant")
        ends = {int(scope[1]): node.output[0] for scope, node in scopes if scope}
        ends.pop(max(ends, default=0), None)  # the head, whose outputs are compared anyway
        layers = {}
        if ends and not any(tensor.external_data for tensor in model.graph.initializer):
            del model.graph.output[:]
            for name in ends.values():
                model.graph.output.add().name = name
            layers = dict(zip(ends, self._run(open_session(model.SerializeToString()), images), strict=True))
        return Trace(self(images), {index: output for index, output in layers.items() if output.ndim == 4})

    def _prediction(self, outputs: list[Tensor], height: int) -> Prediction:
        first = outputs[0]
        if self.facts.task == "classify":
            return Prediction(classes=first) if self._is_from_ultralytics else Prediction.from_logits(first)
        if first.ndim in (4, 5):
            return self._decoded(outputs, height)
        has_nms = "'nms': True" in self._metadata.get("args", "") or self._metadata.get("end2end") == "True"
        if first.ndim != 3 or min(first.shape[1:]) < 5 or has_nms:
            raise self._unusable("its outputs are not YOLOv5's. If NMS is built in, export it without.")
        prototypes = outputs[1] if self.facts.task == "segment" else None
        names = self.facts.names or (self._borrowed and self._borrowed.names) or []
        width = len(names) + 4 + (0 if prototypes is None else prototypes.shape[1])
        is_rows = first.shape[2] == width + 1 or (first.shape[1] != width and first.shape[1] > first.shape[2])
        layout = Prediction.from_rows if is_rows and not self._is_from_ultralytics else Prediction.from_columns
        return layout(first, prototypes)

    def _decoded(self, outputs: list[Tensor], height: int) -> Prediction:
        """Raw heads: (batch, anchors × columns, h, w), or old exports' (batch, anchors, h, w, columns)."""
        prototypes = outputs.pop() if self.facts.task == "segment" else None
        maps = [raw.permute(0, 1, 4, 2, 3).flatten(1, 2) if raw.ndim == 5 else raw for raw in outputs]
        if not maps or any(raw.ndim != 4 for raw in maps):
            raise self._unusable("its outputs are not YOLOv5's. Export it with `yolosurgery export`.")
        order = self.facts.strides or (self._borrowed and self._borrowed.strides) or []
        by_stride = {height / raw.shape[2]: raw for raw in maps}
        if sorted(by_stride) == sorted(order):
            maps = [by_stride[stride] for stride in order]
        strides = torch.tensor([height / raw.shape[2] for raw in maps])
        if (bins := _numbers(self._metadata, "bins")) is not None:
            return Prediction.from_columns(heads.decode_anchor_free(maps, strides, bins.flatten()))
        anchors = self.facts.anchors
        if anchors is None and self._borrowed:
            anchors = self._borrowed.anchors
            note = (
                f"{self.info.path} records no anchors, so it was decoded with the other model's. Check your decoder's."
            )
            self.notes += [note] * (note not in self.notes)
        masks = 0 if prototypes is None else prototypes.shape[1]
        if (
            anchors is None
            or len(anchors) != len(maps)
            or not all(_holds(raw, anchors.shape[1], masks) for raw in maps)
        ):
            raise self._unusable(
                "it ends at raw heads, and no anchors that fit them are known. Compare it with its .pt."
            )
        return Prediction.from_rows(heads.decode(maps, anchors, strides, masks), prototypes)


def _holds(raw: Tensor, anchors: int, masks: int) -> bool:
    return raw.shape[1] % anchors == 0 and raw.shape[1] // anchors > 5 + masks
