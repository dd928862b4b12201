"""Which runtime opens which file."""

from pathlib import Path

from yolosurgery.backends.graph_runner import GraphRunner, Overrides
from yolosurgery.backends.litert import LiteRunner
from yolosurgery.backends.ncnn import NcnnRunner
from yolosurgery.backends.onnx_runtime import OnnxRunner
from yolosurgery.backends.openvino import OpenVinoRunner
from yolosurgery.safety import files

_ON_THE_CPU = {"litert": LiteRunner, "openvino": OpenVinoRunner, "ncnn": NcnnRunner}


def open_graph(path: files.PathLike, device: str = "cpu", overrides: Overrides | None = None) -> GraphRunner:
    if files.is_onnx(path):
        return OnnxRunner(path, device, overrides)
    runner = _ON_THE_CPU[files.RUNTIMES[Path(path).suffix.lower()]](path, overrides or Overrides())
    if device != "cpu":
        runner.notes = (*runner.notes, f"{path} ran on the CPU, as every {runner.runtime} model does here.")
    return runner
