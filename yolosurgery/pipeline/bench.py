"""Timing models side by side, in interleaved rounds."""

import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from yolosurgery.backends import timed_calls
from yolosurgery.backends.formats import open_graph
from yolosurgery.backends.graph_runner import GraphRunner, Overrides
from yolosurgery.backends.image_size import announce_assumed_size, common_input_format, is_size_assumed, size_step
from yolosurgery.backends.open_model import name_of, open_model, require_checkpoint
from yolosurgery.backends.repo.loader import RepoLoader
from yolosurgery.backends.runner import ModelMetadata
from yolosurgery.backends.timed_calls import ForwardPass
from yolosurgery.data import probes
from yolosurgery.data.images import Size
from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.onnx_writer import build_onnx_model
from yolosurgery.errors import InputError, RequestError, RunError, format_size
from yolosurgery.flags import flag
from yolosurgery.model.network import Network
from yolosurgery.options import BenchOptions, Progress
from yolosurgery.results import Benchmark, Timing
from yolosurgery.safety import files

WARM_UP = 5  # rounds
_RESOLUTION = 0.02  # two loads of one model can differ this much in speed, through where their memory falls


def time_models(groups: Sequence[Sequence[str]], options: BenchOptions, loader: RepoLoader | None) -> Benchmark:
    """Time `options.models` once for each group, which names a runtime for each of them."""
    device = str(options.device)
    names = list(map(name_of, options.models))
    models = [_open(model, loader, options.imgsz) for model in options.models]
    metadata = [ModelMetadata.from_network(model) if isinstance(model, Network) else model.metadata for model in models]
    for name, each in zip(names, metadata, strict=True):
        if (each.fixed_batch or 1) > 1:
            raise InputError(
                f"{name} takes batches of {each.fixed_batch}, and bench times one image. Export it for one."
            )
    sizes, notes = _choose_sizes(names, metadata, options.imgsz)

    timings = []
    with tempfile.TemporaryDirectory(prefix="yolosurgery-") as folder, timed_calls.match_onnxruntime_settings(device):

        def prepare_call(index: int, runtime: str) -> ForwardPass:
            model = models[index]
            images = probes.make_noise(1, metadata[index].channels, *sizes[index])
            if isinstance(model, Network):
                if runtime == "torch":
                    return timed_calls.make_torch_forward(model, images, device)
                path = Path(folder, f"{index}.onnx")
                if not path.exists():
                    path.write_bytes(build_onnx_model(model, ExportConfig(sizes[index])).SerializeToString())
                model = open_graph(path)
            with files.reading(model.info.path):
                return timed_calls.make_runtime_forward(model, runtime, images, device)

        for runtimes in groups:
            calls = [prepare_call(index, runtime) for index, runtime in enumerate(runtimes)]
            times = time_interleaved(calls, options.rounds, options.progress)
            for name, runtime, row, size in zip(names, runtimes, times, sizes, strict=True):
                timings.append(replace(summarise(name, runtime, row, reference=times[0]), image_size=list(size)))
    return Benchmark(device, list(sizes[0]), torch.get_num_threads(), options.rounds, timings, notes)


def time_interleaved(calls: Sequence[ForwardPass], rounds: int, progress: Progress | None = None) -> np.ndarray:
    """Return milliseconds as (calls, rounds). Each round runs every call once, and starts with a different one."""
    all_rounds = WARM_UP + rounds
    times = np.zeros((len(calls), all_rounds))
    for number in range(all_rounds):
        for index in np.roll(np.arange(len(calls)), number).tolist():
            start = time.perf_counter()
            calls[index]()
            times[index, number] = (time.perf_counter() - start) * 1000
        if progress:
            progress(number + 1, all_rounds)
    return times[:, WARM_UP:]


def summarise(model: str, runtime: str, times: np.ndarray, reference: np.ndarray) -> Timing:
    """Return one model's median time, and its ratio to `reference`, taken round by round so that drift cancels."""
    ratios = np.sort(times / reference)
    count = len(ratios)
    # The sign test's 95% interval for a median, which assumes nothing about how timings are distributed.
    outside = max(math.floor((count - 1.96 * math.sqrt(count)) / 2) - 1, 0)
    low = float(ratios[outside])
    high = float(ratios[count - 1 - outside])
    lower_quartile, median, upper_quartile = np.percentile(times, [25, 50, 75]).tolist()
    return Timing(
        model=model,
        runtime=runtime,
        median_ms=median,
        quartiles_ms=(lower_quartile, upper_quartile),
        ratio=float(np.median(ratios)),
        ratio_interval=(low, high),
        within_noise=low <= 1 + _RESOLUTION and high >= 1 - _RESOLUTION,
    )


def _open(source: object, loader: RepoLoader | None, size: Size | None) -> Network | GraphRunner:
    if files.is_path(source) and files.is_graph(source):
        return open_graph(source, overrides=Overrides(size=size))
    require_checkpoint(source)
    try:
        model = open_model(source, loader, size)
    except RunError:
        if loader is None:
            raise
        model = open_model(source)  # a stock checkpoint beside a fork's may be of another release than the repo
        if not model.network.can_run:
            raise
    model.require_runnable()
    return model.network


def _choose_sizes(
    names: Sequence[str], models: Sequence[ModelMetadata], imgsz: Size | None
) -> tuple[list[Size], list[str]]:
    """Return each model's image size, and notes on those that are assumed.

    That is its fixed size, --imgsz, its trained size, or else the size of a model of the same task beside it.
    """
    sizes: dict[int, Size] = {}
    for index, model in enumerate(models):
        if not is_size_assumed([model], imgsz):
            sizes[index] = common_input_format([model], None if all(model.fixed_size) else imgsz).size
    if imgsz and imgsz not in sizes.values():
        raise RequestError(
            f"Every model has a fixed size, and none has {format_size(imgsz)}. Leave out {flag('--imgsz')}."
        )

    notes = []
    for index, model in enumerate(models):
        if index in sizes:
            continue
        step = size_step([model])
        of_same_task = [sizes[other] for other in sorted(sizes) if models[other].task == model.task]
        borrowed = next((size for size in of_same_task if all(side % step == 0 for side in size)), None)
        sizes[index] = common_input_format([model], borrowed).size
        notes += announce_assumed_size(names[index], [model], None, sizes[index])
    return [sizes[index] for index in range(len(models))], notes
