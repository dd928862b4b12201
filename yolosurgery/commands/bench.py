"""Timing models side by side."""

import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeGuard, get_args

import numpy as np
import torch

from yolosurgery.backends import timed_calls
from yolosurgery.backends.formats import open_graph
from yolosurgery.backends.graph_runner import GraphRunner, Overrides
from yolosurgery.backends.image_size import (
    announce_assumed_size,
    checked_size,
    common_input_format,
    is_size_assumed,
    size_step,
)
from yolosurgery.backends.open_model import checked_device, is_path, model_file, name_of, open_runnable, repo_for
from yolosurgery.backends.repo.loader import RepoLoader
from yolosurgery.backends.repo.process import with_repo
from yolosurgery.backends.runner import ModelMetadata
from yolosurgery.backends.timed_calls import ForwardPass
from yolosurgery.checkpoint.checkpoint import load
from yolosurgery.data import probes
from yolosurgery.data.images import ImageSize, Size
from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.onnx_writer import onnx_model
from yolosurgery.errors import InputError, RequestError, RunError, size_text
from yolosurgery.flags import flag
from yolosurgery.model.network import Network
from yolosurgery.options import Progress, Runtime
from yolosurgery.results import Benchmark, Timing
from yolosurgery.safety import files
from yolosurgery.safety.files import PathLike

WARM_UP = 5
MIN_ROUNDS = 6  # the fewest that give a 95% interval for a median
RESOLUTION = 0.02  # two loads of one model can differ this much, through where their memory falls


def interleave(calls: Sequence[ForwardPass], rounds: int, progress: Progress | None = None) -> np.ndarray:
    """Milliseconds, (calls, rounds). Each round runs every call once, and starts with a different one."""
    times = np.zeros((len(calls), WARM_UP + rounds))
    for turn in range(times.shape[1]):
        for index in np.roll(np.arange(len(calls)), turn).tolist():
            start = time.perf_counter()
            calls[index]()
            times[index, turn] = (time.perf_counter() - start) * 1000
        if progress:
            progress(turn + 1, times.shape[1])
    return times[:, WARM_UP:]


def summarise(model: str, runtime: str, times: np.ndarray, reference: np.ndarray) -> Timing:
    """The ratio is taken round by round, so that a slow spell of the machine cancels out."""
    ratios, count = np.sort(times / reference), len(times)
    # The sign test's interval for a median: it assumes nothing about how timings are distributed.
    outside = max(math.floor((count - 1.96 * math.sqrt(count)) / 2) - 1, 0)
    low, high = float(ratios[outside]), float(ratios[count - 1 - outside])
    lower, median, upper = np.percentile(times, [25, 50, 75]).tolist()
    is_noise = low <= 1 + RESOLUTION and high >= 1 - RESOLUTION
    return Timing(model, runtime, median, (lower, upper), float(np.median(ratios)), (low, high), is_noise)


def _is_graph(model: object) -> TypeGuard[PathLike]:
    return is_path(model) and files.is_graph(model)


def _runtime_for(model: object, wanted: str) -> str:
    if _is_graph(model) and not files.is_onnx(model):
        return files.RUNTIMES[Path(model).suffix.lower()]
    if wanted in ("litert", "ncnn"):
        raise RequestError(
            f"{wanted} cannot run {name_of(model)}. `yolosurgery export --for {wanted}` shows how to convert it."
        )
    if wanted == "torch" and _is_graph(model):
        raise RequestError(f"PyTorch cannot run an ONNX file. Use {flag('--runtime', 'onnxruntime')} or openvino.")
    return wanted


def _opened(model: object, own: RepoLoader | None, size: Size | None) -> Network | GraphRunner:
    """A stock checkpoint beside a fork's may be of another release than the repo."""
    if _is_graph(model):
        return open_graph(model, overrides=Overrides(size=size))
    try:
        return open_runnable(model, own, size).weights.predicting
    except RunError:
        if not (own and is_path(model) and load(model).weights.predicting.can_run):
            raise
        return open_runnable(model, None, size).weights.predicting


def _sizes(names: Sequence[str], models: Sequence[ModelMetadata], imgsz: Size | None) -> tuple[list[Size], list[str]]:
    """Return each model's size: its fixed one, --imgsz, its trained one, or else that of a model beside it."""
    is_fixed = [all(metadata.fixed_size) for metadata in models]
    sizes = [
        None if is_size_assumed([metadata], imgsz) else common_input_format([metadata], None if fixed else imgsz).size
        for metadata, fixed in zip(models, is_fixed, strict=True)
    ]
    if imgsz and imgsz not in sizes:
        raise RequestError(
            f"Every model has a fixed size, and none has {size_text(imgsz)}. Leave out {flag('--imgsz')}."
        )
    notes = []
    for index, (name, metadata) in enumerate(zip(names, models, strict=True)):
        if sizes[index] is None:
            alike = (size for size, other in zip(sizes, models, strict=True) if size and other.task == metadata.task)
            beside = next((size for size in alike if not any(side % size_step([metadata]) for side in size)), None)
            sizes[index] = common_input_format([metadata], beside).size
            notes += announce_assumed_size(name, [metadata], None, sizes[index])
    return [size for size in sizes if size], notes


def _timed(
    models: Sequence[object],
    plans: Sequence[Sequence[str]],
    where: str,
    imgsz: Size | None,
    rounds: int,
    own: RepoLoader | None,
    progress: Progress | None,
) -> Benchmark:
    opened, names = [_opened(model, own, imgsz) for model in models], list(map(name_of, models))
    metadata = [ModelMetadata.of(model) if isinstance(model, Network) else model.metadata for model in opened]
    for name, known in zip(names, metadata, strict=True):
        if (known.fixed_batch or 1) > 1:
            raise InputError(
                f"{name} takes batches of {known.fixed_batch}, and bench times one image. Export it for one."
            )
    sizes, notes = _sizes(names, metadata, imgsz)
    timings = []
    with tempfile.TemporaryDirectory(prefix="yolosurgery-") as folder, timed_calls.same_arithmetic(where):

        def prepare(index: int, runtime: str) -> ForwardPass:
            model, images = opened[index], probes.noise(1, metadata[index].channels, *sizes[index])
            if isinstance(model, Network):
                if runtime == "torch":
                    return timed_calls.on_torch(model, images, where)
                if not (graph := Path(folder, f"{index}.onnx")).exists():
                    graph.write_bytes(onnx_model(model, ExportConfig(sizes[index])).SerializeToString())
                model = open_graph(graph)
            with files.reading(model.info.path):
                return timed_calls.on_runtime(model, runtime, images, where)

        for plan in plans:
            times = interleave([prepare(*each) for each in enumerate(plan)], rounds, progress)
            for name, runtime, row, size in zip(names, plan, times, sizes, strict=True):
                timings.append(replace(summarise(name, runtime, row, times[0]), image_size=list(size)))
    return Benchmark(where, list(sizes[0]), torch.get_num_threads(), rounds, timings, notes)


def bench(
    *models: object,
    runtimes: Sequence[Runtime] = (),
    device: str | int = "cpu",
    imgsz: ImageSize | None = None,
    rounds: int = 30,
    repo: PathLike | None = None,
    python: PathLike | None = None,
    timeout: float | None = None,
    progress: Progress | None = None,
) -> Benchmark:
    """Time one image through each file or live model. Those in torch are exported for the ONNX runtimes.

    `runtimes` are for those and for ONNX files. A .tflite, .xml or .param file runs in its own.
    Each model runs at its fixed size, else at `imgsz`, else at the size that it was trained at.
    """
    models = tuple(map(model_file, models))
    runtimes = list(dict.fromkeys(runtimes)) or ["onnxruntime" if any(map(_is_graph, models)) else "torch"]
    if not models:
        raise RequestError("bench needs a model. Name one or more.")
    if unknown := set(runtimes) - set(get_args(Runtime)):
        raise RequestError(f"There is no runtime {unknown.pop()!r}. Choose from {', '.join(get_args(Runtime))}.")
    if rounds < MIN_ROUNDS:
        raise RequestError(f"{flag('--rounds', rounds)} is too few to show the spread. Use {MIN_ROUNDS} or more.")
    plans = list(dict.fromkeys(tuple(_runtime_for(model, wanted) for model in models) for wanted in runtimes))
    work = partial(_timed, models, plans, checked_device(device), checked_size(imgsz), rounds)
    return with_repo(repo_for(models, repo, python, timeout), work, progress)
