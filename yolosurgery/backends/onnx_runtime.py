"""An ONNX file as a runner, on ONNX Runtime."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends import onnx_graph, onnx_heads
from yolosurgery.backends.graph_runner import Arrays, GraphRunner, Overrides, task_of
from yolosurgery.backends.preprocessing import ImageInput
from yolosurgery.backends.runner import Kernel, Output
from yolosurgery.errors import InputError, first_line
from yolosurgery.results import TensorInfo
from yolosurgery.safety import dependencies, files

# Without VNNI, x86's fast 8-bit kernels saturate. That is the host's error, and must not count as the file's.
ON_ANY_HOST = {"session.x64quantprecision": "1"}


def open_session(
    model: Path | bytes,
    device: str = "cpu",
    threads: int = 0,
    settings: Mapping[str, str] | None = None,
    optimised: bool = True,
    hoards_memory: bool = False,
) -> Any:
    runtime = dependencies.onnxruntime()
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the other side
    options.enable_cpu_mem_arena = options.enable_mem_pattern = hoards_memory
    if not optimised:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in (settings or {}).items():
        options.add_session_config_entry(key, value)
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.startswith("cuda") and "CUDAExecutionProvider" in runtime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": torch.device(device).index or 0, "use_tf32": 0}))
    try:
        return runtime.InferenceSession(
            model if isinstance(model, bytes) else files.for_runtime(model),
            options,
            providers=providers,
            enable_fallback=False,
        )
    except Exception as error:  # ONNX Runtime's errors share no useful base class
        raise InputError(f"ONNX Runtime cannot load it ({first_line(error)}). Export it again.") from error


def _described(value: Any) -> TensorInfo:
    dtype = value.type.removeprefix("tensor(").removesuffix(")")
    shape = [size if isinstance(size, int) and size > 0 else None for size in value.shape]
    return TensorInfo(value.name, shape, {"float": "float32", "double": "float64"}.get(dtype, dtype))


class OnnxRunner(GraphRunner):
    runtime, reuses_buffers = "ONNX Runtime", False
    declares_shapes = True

    def __init__(
        self, path: files.PathLike, device: str = "cpu", overrides: Overrides | None = None, shown_as: object = None
    ) -> None:
        with files.reading(path) as self._path:
            model = onnx_graph.read_graph(self._path)
            self._session = open_session(self._path, device, torch.get_num_threads(), ON_ANY_HOST)
            raw_metadata = {entry.key: entry.value for entry in model.metadata_props}
            pixels = self._find_pixels(self._path, raw_metadata, overrides or Overrides())
            image = ImageInput.of(list(map(_described, self._session.get_inputs())), pixels)
            self.outputs = list(map(_described, self._session.get_outputs()))
            self._adopt(image, task_of(image, self.outputs), raw_metadata)
        self.operators = Counter(node.op_type for node in model.graph.node if node.op_type != "Constant")
        self.opset, self.ir_version = onnx_graph.opset_of(model), model.ir_version
        self._identify(self._path, "onnx", onnx_graph.precision_of(model), shown_as or path)
        self._opened_up: dict[Callable[[Any], dict[int, str]], tuple[Any, dict[int, str]]] = {}
        if device != "cpu" and len(self._session.get_providers()) == 1:
            self.notes = (f"{self.info.path} ran on the CPU: this ONNX Runtime has no provider for {device}.",)

    def infer(self, batch: np.ndarray) -> tuple[Arrays, dict[int, np.ndarray]]:
        return self._infer(self._session, {}, {}, batch)

    def run(self, images: Tensor, with_layers: bool = False) -> Output:
        if with_layers:
            return self._run(partial(self._infer, *self._showing(onnx_graph.layer_outputs), {}), images)
        return super().run(images)

    def run_with_conv_inputs(self, images: Tensor) -> Output:
        return self._run(partial(self._infer, *self._showing(onnx_graph.convolution_inputs), {}), images)

    def run_with_taps(self, images: Tensor, injected: Mapping[int, Tensor]) -> Output:
        session, names = self._showing(onnx_heads.with_last_inputs_handed_on if injected else onnx_heads.last_inputs)
        rows = torch.arange(self.input.batch or len(images)) % len(images)
        given = {names[number] + onnx_heads.HANDED_ON: tensor[rows].numpy() for number, tensor in injected.items()}
        return self._run(partial(self._infer, session, names, given), images)

    def run_saturated(self, images: Tensor) -> Output | None:
        model = onnx_graph.read_graph(self._path)
        is_changed = onnx_heads.saturate(model)
        return self._run(partial(self._infer, self._opened(model), {}, {}), images) if is_changed else None

    def kernels(self) -> list[Kernel]:
        return list(onnx_graph.quantised_kernels(onnx_graph.read_graph(self._path), self._path.parent))

    def _opened(self, model: Any) -> Any:
        folder = {
            "session.model_external_initializers_file_folder_path": files.for_runtime(self._path.absolute().parent)
        }
        with files.reading(self._path):
            return open_session(model.SerializeToString(), "cpu", torch.get_num_threads(), ON_ANY_HOST | folder)

    def _showing(self, choose: Callable[[Any], dict[int, str]]) -> tuple[Any, dict[int, str]]:
        """A session that also returns the tensors that `choose` names."""
        if choose not in self._opened_up:
            names = choose(model := onnx_graph.read_graph(self._path))
            for name in set(names.values()) - {output.name for output in model.graph.output}:
                model.graph.output.add().name = name
            self._opened_up[choose] = self._opened(model), names
        return self._opened_up[choose]

    def _infer(
        self, session: Any, inner: dict[int, str], given: Arrays, batch: np.ndarray
    ) -> tuple[Arrays, dict[int, np.ndarray]]:
        values = zip(session.get_outputs(), session.run(None, {self.input.tensor.name: batch, **given}), strict=True)
        arrays = {output.name: value for output, value in values if isinstance(value, np.ndarray)}
        outputs = {output.name: arrays[output.name] for output in self.outputs if output.name in arrays}
        return outputs, {number: arrays[name] for number, name in inner.items() if name in arrays}
