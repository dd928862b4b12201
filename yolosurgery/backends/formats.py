"""Choose the runtime that opens a graph file."""

from importlib import import_module
from pathlib import Path

from yolosurgery.backends.graph_runner import GraphRunner, Overrides
from yolosurgery.errors import InputError
from yolosurgery.safety import files

# The class of each runner, by its module. Each is imported when a file needs it, so that commands start sooner.
_CPU_ONLY_RUNNERS = {
    "litert": "LiteRtRunner",
    "openvino": "OpenVinoRunner",
    "ncnn": "NcnnRunner",
    "coreml": "CoreMlRunner",
}


def open_graph(path: files.PathLike, device: str = "cpu", overrides: Overrides | None = None) -> GraphRunner:
    """Open a graph file on the runtime that its extension names. Only ONNX files can run on another device."""
    if files.is_onnx(path):
        from yolosurgery.backends.onnx_runtime import OnnxRunner

        return OnnxRunner(path, device, overrides)
    runtime = files.RUNTIME_BY_SUFFIX[Path(path).suffix.lower()]
    if runtime not in _CPU_ONLY_RUNNERS:
        raise InputError(
            f"{path} runs only on a Rockchip NPU: RKNN's simulator cannot load a compiled file. `yolosurgery export` "
            "verifies one as it is built. To check the device, save its outputs and pass their folder to `verify`."
        )
    runner_class = getattr(import_module(f"yolosurgery.backends.{runtime}"), _CPU_ONLY_RUNNERS[runtime])
    runner: GraphRunner = runner_class(path, overrides or Overrides())
    if device != "cpu":
        runner.notes = (*runner.notes, f"{path} ran on the CPU, as every {runner.runtime} model does here.")
    return runner
