"""An ONNX file as a runner, on ONNX Runtime."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends import onnx_graph, onnx_heads
from yolosurgery.backends.runner import Kernel, Output, Runner
from yolosurgery.errors import InputError, RunError, first_line
from yolosurgery.nn.roots import imagenet_normalised
from yolosurgery.results import ModelInfo, Task
from yolosurgery.safety import dependencies, files, limits

_INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}
# Without VNNI, x86's fast 8-bit kernels saturate. That is the host's error, and must not count as the file's.
ON_ANY_HOST = {"session.x64quantprecision": "1"}


def open_session(
    model: Path | bytes, device: str = "cpu", threads: int = 0, settings: Mapping[str, str] | None = None
) -> Any:
    runtime = dependencies.onnxruntime()
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the other side
    for key, value in (settings or {}).items():
        options.add_session_config_entry(key, value)
    providers: list[Any] = ["CPUExecutionProvider"]
    if device != "cpu" and "CUDAExecutionProvider" in runtime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": torch.device(device).index or 0, "use_tf32": 0}))
    try:
        return runtime.InferenceSession(model, options, providers=providers)
    except Exception as error:  # ONNX Runtime's errors share no useful base class
        raise InputError(f"ONNX Runtime cannot load it ({first_line(error)}). Export it again.") from error


@dataclass(frozen=True)
class ImageInput:
    """How a graph takes its images. A size is None where it is free."""

    name: str
    dtype: type
    is_channels_last: bool
    batch: int | None
    channels: int
    size: tuple[int | None, int | None]

    @classmethod
    def of(cls, session: Any) -> "ImageInput":
        inputs = session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _INPUT_TYPES:
            found = ", ".join(f"{entry.type} {entry.shape}" for entry in inputs[:4])
            raise InputError(f"it takes {found or 'no input'}, not one batch of float or uint8 images. Export it so.")
        shape = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape]
        limits.enforce(math.prod(size or 1 for size in shape), limits.TENSOR_ELEMENTS, "its input's size")
        is_last = shape[3] in (1, 3, 4) and shape[1] not in (1, 3, 4)
        batch, channels, height, width = (shape[axis] for axis in ((0, 3, 1, 2) if is_last else range(4)))
        return cls(inputs[0].name, _INPUT_TYPES[inputs[0].type], is_last, batch, channels or 3, (height, width))

    def feed(self, images: Tensor) -> dict[str, np.ndarray]:
        images = (images * 255).round().clamp(0, 255) if self.dtype is np.uint8 else images
        images = images.permute(0, 2, 3, 1) if self.is_channels_last else images
        return {self.name: np.ascontiguousarray(images.numpy(), self.dtype)}

    def __str__(self) -> str:
        words = ["×".join(str(side or "any") for side in self.size[::-1])]
        words += ["uint8"] if self.dtype is np.uint8 else []
        return " ".join(["input", *words, *(["channels last"] if self.is_channels_last else [])])


def _gives_one_row_an_image(session: Any) -> bool:
    shapes = [output.shape for output in session.get_outputs()]
    batch = session.get_inputs()[0].shape[0]
    return all(
        len(shape) >= 2 and set(shape[2:]) <= {1} and (shape[0] == batch or not isinstance(shape[0], int))
        for shape in shapes
    )


class OnnxRunner(Runner):
    def __init__(self, path: files.PathLike, device: str = "cpu", shown_as: files.PathLike | None = None) -> None:
        with files.reading(path) as readable:
            model = onnx_graph.read_graph(readable)
            self._session = open_session(readable, device, torch.get_num_threads(), ON_ANY_HOST)
            self._input = taken = ImageInput.of(self._session)
            metadata = {entry.key: entry.value for entry in model.metadata_props}
            task: Task = "classify" if _gives_one_row_an_image(self._session) else "detect"
            recorded = onnx_graph.recorded_facts(metadata, task, taken.channels)
            self.facts = replace(recorded, fixed_size=taken.size, fixed_batch=taken.batch)
        # ultralytics' classifiers, whose files name a task, take 0..1. One with a uint8 input normalises inside.
        self._is_normalised = task == "classify" and "task" not in metadata and taken.dtype is not np.uint8
        self._path = Path(path)
        self._opened_up: dict[Callable[[Any], dict[int, str]], tuple[Any, dict[int, str]]] = {}
        name = str(shown_as or path)
        self.info = ModelInfo(name, files.sha256(path), "onnx", onnx_graph.precision_of(model), str(taken))
        if device != "cpu" and len(self._session.get_providers()) == 1:
            self.notes = (f"{name} ran on the CPU: this ONNX Runtime has no CUDA provider.",)

    def run(self, images: Tensor, with_layers: bool = False) -> Output:
        if with_layers:
            return self._run(*self._showing(onnx_graph.layer_outputs), images)
        return self._run(self._session, {}, images)

    def features(self, images: Tensor) -> Output:
        return self._run(*self._showing(onnx_graph.convolution_inputs), images)

    def in_step(self, images: Tensor, handed_on: Mapping[int, Tensor]) -> Output:
        session, names = self._showing(onnx_heads.with_last_inputs_handed_on if handed_on else onnx_heads.last_inputs)
        rows = torch.arange(self._input.batch or len(images)) % len(images)
        given = {names[number] + onnx_heads.HANDED_ON: tensor[rows].numpy() for number, tensor in handed_on.items()}
        return self._run(session, names, images, given)

    def saturated(self, images: Tensor) -> Output | None:
        model = onnx_graph.read_graph(self._path)
        return self._run(self._opened(model), {}, images) if onnx_heads.saturate(model) else None

    def kernels(self) -> list[Kernel]:
        return list(onnx_graph.quantised_kernels(onnx_graph.read_graph(self._path), self._path.parent))

    def _opened(self, model: Any) -> Any:
        folder = {"session.model_external_initializers_file_folder_path": str(self._path.absolute().parent)}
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

    def _run(self, session: Any, inner: dict[int, str], images: Tensor, given: dict[str, Any] | None = None) -> Output:
        count, batch = len(images), self._input.batch or len(images)
        images = imagenet_normalised(images) if self._is_normalised and images.shape[1] == 3 else images
        feed = self._input.feed(images if batch == count else images[torch.arange(batch) % count])
        try:
            values = session.run(None, feed | (given or {}))
        except Exception as error:
            problem = f"ONNX Runtime cannot run it at this size ({first_line(error)})"
            raise RunError(f"{self.info.path}: {problem}.") from error
        arrays = {}
        for output, value in zip(session.get_outputs(), values, strict=True):
            if isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
                tensor = torch.from_numpy(value.astype(np.float32, copy=False) if value.dtype.kind == "f" else value)
                arrays[output.name] = tensor[:count] if tensor.shape[:1] == (batch,) else tensor
        maps = {number: arrays[name] for number, name in inner.items() if name in arrays}
        return Output(
            {output.name: arrays[output.name] for output in self._session.get_outputs() if output.name in arrays},
            {number: tensor for number, tensor in maps.items() if tensor.ndim == 4 and tensor.is_floating_point()},
        )
