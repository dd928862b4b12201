"""Run an ONNX file on ONNX Runtime."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends import onnx_graph, onnx_heads
from yolosurgery.backends.graph_runner import Arrays, GraphRunner, InferenceResult, Overrides, guess_task
from yolosurgery.backends.nms_emulator import EfficientNms
from yolosurgery.backends.preprocessing import ImageInput
from yolosurgery.backends.runner import Kernel, Output
from yolosurgery.errors import InputError, first_line
from yolosurgery.results import TensorInfo
from yolosurgery.safety import dependencies, files

# Without VNNI, x86's fast 8-bit kernels saturate. That is the host's error, and must not count as the file's.
PORTABLE_INT8_SETTINGS = {"session.x64quantprecision": "1"}
_LOG_FATAL_ONLY = 4
_NUMPY_DTYPES = {"float": "float32", "double": "float64"}  # where ONNX's name differs

# Takes an `onnx.ModelProto`, which it may edit, and returns the names of some of its tensors by number.
_TensorSelector = Callable[[Any], dict[int, str]]


class _SessionWithIntermediates(NamedTuple):
    """An InferenceSession, and the names, by number, of the intermediate tensors that it also returns."""

    session: Any
    intermediates: dict[int, str]


def _choose_providers(runtime: Any, device: str) -> list[Any]:
    """Return the execution providers for a device: CUDA without TF32 if it is asked for and available, then the CPU."""
    if device.startswith("cuda") and "CUDAExecutionProvider" in runtime.get_available_providers():
        cuda_options = {"device_id": torch.device(device).index or 0, "use_tf32": 0}
        return [("CUDAExecutionProvider", cuda_options), "CPUExecutionProvider"]
    return ["CPUExecutionProvider"]


def open_session(
    model: Path | bytes,
    device: str = "cpu",
    threads: int = 0,
    settings: Mapping[str, str] | None = None,
    use_memory_arena: bool = False,
) -> Any:
    """Return an InferenceSession for a file or a serialised model. Raises InputError if it cannot be loaded.

    Args:
        threads: For each operator. 0 leaves the number to ONNX Runtime.
        settings: Further session config entries.
        use_memory_arena: Keep memory from run to run, which is faster but holds on to it.
    """
    runtime = dependencies.import_onnxruntime()
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.log_severity_level = _LOG_FATAL_ONLY
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the other model
    options.enable_cpu_mem_arena = use_memory_arena
    options.enable_mem_pattern = use_memory_arena
    for key, value in (settings or {}).items():
        options.add_session_config_entry(key, value)
    providers = _choose_providers(runtime, device)
    try:
        source = model if isinstance(model, bytes) else files.to_utf8_path(model)
        return runtime.InferenceSession(source, options, providers=providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no useful base class
        raise InputError(f"ONNX Runtime cannot load it ({first_line(error)}). Export it again.") from error


def runs_on_cpu_only(session: Any) -> bool:
    """Return whether a session has no provider but the CPU's, which every session has."""
    return len(session.get_providers()) == 1


def _to_tensor_info(value: Any) -> TensorInfo:
    """Describe one of a session's inputs or outputs."""
    dtype = value.type.removeprefix("tensor(").removesuffix(")")
    shape = [size if isinstance(size, int) and size > 0 else None for size in value.shape]
    return TensorInfo(value.name, shape, _NUMPY_DTYPES.get(dtype, dtype))


class OnnxRunner(GraphRunner):
    """An ONNX file, on the CPU or on CUDA. Runs that look inside the graph are always on the CPU."""

    runtime = "ONNX Runtime"
    reuses_buffers = False
    declares_shapes = True

    def __init__(self, path: files.PathLike, device: str = "cpu", overrides: Overrides | None = None) -> None:
        overrides = overrides or Overrides()
        with files.reading(path) as self._path:
            model = onnx_graph.read_model(self._path)
            # The setting makes weights unsigned, and no QLinearConv kernel takes those with signed activations.
            self._settings = {} if onnx_graph.has_signed_qlinear_convs(model) else PORTABLE_INT8_SETTINGS
            self.operators = onnx_graph.count_operators(model.graph)
            self._plugin = EfficientNms.cut_from(model)
            if self._plugin:
                self.emulated = "efficient_nms"
                self._session = self._open_edited(model)
            else:
                self._session = open_session(self._path, device, torch.get_num_threads(), self._settings)
            raw_metadata = {entry.key: entry.value for entry in model.metadata_props}
            pixels = self._find_pixel_format(self._path, raw_metadata, overrides)
            image_input = ImageInput.from_inputs(
                [_to_tensor_info(value) for value in self._session.get_inputs()], pixels
            )
            self._session_outputs = [_to_tensor_info(value) for value in self._session.get_outputs()]
            self.outputs = self._plugin.describe_outputs(image_input.batch) if self._plugin else self._session_outputs
            self._set_input_and_metadata(image_input, guess_task(image_input, self.outputs), raw_metadata)
        self.opset = onnx_graph.opset_of(model)
        self.ir_version = model.ir_version
        self._finish_opening(self._path, "onnx", onnx_graph.detect_precision(model), overrides.display_path)
        self._sessions_by_selector: dict[_TensorSelector, _SessionWithIntermediates] = {}
        if device != "cpu" and runs_on_cpu_only(self._session):
            self.notes = (f"{self.info.path} ran on the CPU: this ONNX Runtime has no provider for {device}.",)

    def infer(self, batch: np.ndarray) -> InferenceResult:
        return self._run_session(self._session, batch)

    def run(self, images: Tensor, with_layers: bool = False) -> Output:
        if with_layers:
            return self._run_with_intermediates(images, onnx_graph.find_layer_outputs)
        return super().run(images)

    def run_with_conv_inputs(self, images: Tensor) -> Output:
        return self._run_with_intermediates(images, onnx_graph.expose_conv_inputs)

    def run_with_taps(self, images: Tensor, injected: Mapping[int, Tensor]) -> Output:
        if not injected:
            return self._run_with_intermediates(images, onnx_heads.find_last_conv_inputs)
        session, names = self._session_with_intermediates(onnx_heads.make_last_conv_inputs_injectable)
        indices = self._batch_indices(len(images))
        feeds = {
            names[number] + onnx_heads.INJECTED_SUFFIX: tensor[indices].numpy() for number, tensor in injected.items()
        }
        return self._run_inference(partial(self._run_session, session, intermediates=names, injected=feeds), images)

    def run_saturated(self, images: Tensor) -> Output | None:
        model = self._read_runnable_model()
        if not onnx_heads.saturate_last_convs(model):
            return None
        return self._run_inference(partial(self._run_session, self._open_edited(model)), images)

    def kernels(self) -> list[Kernel]:
        return list(onnx_graph.read_quantised_kernels(onnx_graph.read_model(self._path), self._path.parent))

    def _read_runnable_model(self) -> Any:
        """Read the graph again, without any plugin that ONNX Runtime lacks."""
        model = onnx_graph.read_model(self._path)
        EfficientNms.cut_from(model)
        return model

    def _open_edited(self, model: Any) -> Any:
        """Return a CPU session for an edited copy of the graph. External data is still read from beside the file."""
        folder = files.to_utf8_path(self._path.absolute().parent)
        settings = {**self._settings, "session.model_external_initializers_file_folder_path": folder}
        with files.reading(self._path):
            return open_session(model.SerializeToString(), threads=torch.get_num_threads(), settings=settings)

    def _session_with_intermediates(self, select: _TensorSelector) -> _SessionWithIntermediates:
        """Return a session that also gives the tensors that `select` names. It is opened once for each selector."""
        if select not in self._sessions_by_selector:
            model = self._read_runnable_model()
            intermediates = select(model)
            output_names = {output.name for output in model.graph.output}
            for name in set(intermediates.values()) - output_names:
                model.graph.output.add().name = name
            self._sessions_by_selector[select] = _SessionWithIntermediates(self._open_edited(model), intermediates)
        return self._sessions_by_selector[select]

    def _run_with_intermediates(self, images: Tensor, select: _TensorSelector) -> Output:
        session, intermediates = self._session_with_intermediates(select)
        return self._run_inference(partial(self._run_session, session, intermediates=intermediates), images)

    def _run_session(
        self,
        session: Any,
        batch: np.ndarray,
        intermediates: Mapping[int, str] | None = None,
        injected: Arrays | None = None,
    ) -> InferenceResult:
        """Run a session on `batch` and any `injected` inputs. Outputs that are not tensors are dropped."""
        values = session.run(None, {self.input.tensor.name: batch, **(injected or {})})
        arrays = {
            output.name: value
            for output, value in zip(session.get_outputs(), values, strict=True)
            if isinstance(value, np.ndarray)
        }
        outputs = {output.name: arrays[output.name] for output in self._session_outputs if output.name in arrays}
        if self._plugin:
            outputs = self._plugin.run(outputs)
        feature_maps = {number: arrays[name] for number, name in (intermediates or {}).items() if name in arrays}
        return outputs, feature_maps
