"""The `bench` command."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from yolosurgery.backends.device import resolve_device
from yolosurgery.backends.open_model import is_graph, name_of, resolve_export_folder
from yolosurgery.backends.repo.process import run_with_repo
from yolosurgery.backends.repo.settings import Repo
from yolosurgery.commands.entry_points import takes_any_number
from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.options import BenchOptions
from yolosurgery.pipeline.bench import time_models
from yolosurgery.results import Benchmark
from yolosurgery.safety import files


@takes_any_number(BenchOptions)
def bench(options: BenchOptions) -> Benchmark:
    """Time one image through each file or live model. Those in torch are exported for the ONNX runtimes.

    `runtimes` are for those and for ONNX files. A .tflite, .xml or .param file runs in its own.
    Each model runs at its fixed size, else at `imgsz`, else at the size that it was trained at.
    """
    models = [resolve_export_folder(model) for model in options.models]
    runtimes = options.runtimes or ["onnxruntime" if any(map(is_graph, models)) else "torch"]
    # Each group has one runtime for each model, and is timed in interleaved rounds.
    groups = list(dict.fromkeys(tuple(_runtime_for(model, runtime) for model in models) for runtime in runtimes))
    options = replace(options, models=models, device=resolve_device(options.device))
    return run_with_repo(Repo.from_options(options, models), partial(time_models, groups), options)


def _runtime_for(model: object, requested: str) -> str:
    """Return the runtime that a model is timed in. A format other than ONNX has only its own."""
    if files.is_path(model) and files.is_graph(model) and not files.is_onnx(model):
        return files.RUNTIME_BY_SUFFIX[Path(model).suffix.lower()]
    if requested in ("litert", "ncnn"):
        raise RequestError(
            f"{requested} cannot run {name_of(model)}. `yolosurgery export --for {requested}` shows how to convert it."
        )
    if requested == "torch" and is_graph(model):
        raise RequestError(
            "PyTorch cannot run an ONNX file. Choose onnxruntime or openvino with "
            f"{flag('--runtime', keyword='runtimes')}."
        )
    return requested
