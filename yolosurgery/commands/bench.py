"""Timing models side by side."""

import math
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import numpy as np
import torch

from yolosurgery.backends import timed_calls
from yolosurgery.backends.onnx_export import write_onnx
from yolosurgery.backends.onnx_runtime import OnnxRunner
from yolosurgery.backends.runner import Facts
from yolosurgery.backends.timed_calls import ForwardPass
from yolosurgery.commands.export import exportable
from yolosurgery.data import probes
from yolosurgery.data.images import ImageSize
from yolosurgery.errors import RequestError
from yolosurgery.options import DEFAULT_OPSET, Progress, Runtime
from yolosurgery.parity.opening import checked_device
from yolosurgery.parity.pair import input_format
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


def bench(
    *models: PathLike,
    runtimes: Sequence[Runtime] = (),
    device: str | int = "cpu",
    imgsz: ImageSize | None = None,
    rounds: int = 30,
    progress: Progress | None = None,
) -> Benchmark:
    """Time one image through each checkpoint or ONNX file. Checkpoints are exported for the ONNX runtimes."""
    has_onnx = any(map(files.is_onnx, models))
    runtimes = list(dict.fromkeys(runtimes)) or ["onnxruntime" if has_onnx else "torch"]
    if not models or not set(runtimes) <= set(get_args(Runtime)) or rounds < MIN_ROUNDS:
        raise RequestError(
            f"bench takes models, runtimes out of {', '.join(get_args(Runtime))}, and {MIN_ROUNDS} rounds or more."
        )
    if has_onnx and "torch" in runtimes:
        raise RequestError("PyTorch cannot run an ONNX file. Use --runtime onnxruntime or openvino.")
    where, threads = checked_device(device), torch.get_num_threads()
    networks = [None if files.is_onnx(path) else exportable(path) for path in models]
    facts = [OnnxRunner(p).facts if n is None else Facts.of(n) for p, n in zip(models, networks, strict=True)]
    size = input_format(facts, imgsz).size
    timings = []
    with tempfile.TemporaryDirectory(prefix="yolosurgery-") as folder:

        def prepare(index: int, runtime: str) -> ForwardPass:
            network, images = networks[index], probes.noise(1, facts[index].channels, *size)
            if network and runtime == "torch":
                return timed_calls.on_torch(network, images, where)
            graph = Path(models[index]) if network is None else Path(folder, f"{index}.onnx")
            if network and not graph.exists():
                write_onnx(network, graph, size, DEFAULT_OPSET)
            load = timed_calls.on_onnxruntime if runtime == "onnxruntime" else timed_calls.on_openvino
            with files.reading(models[index]):
                return load(graph, images, where, threads)

        for runtime in runtimes:
            times = interleave([prepare(index, runtime) for index in range(len(models))], rounds, progress)
            timings += [summarise(str(path), runtime, row, times[0]) for path, row in zip(models, times, strict=True)]
    return Benchmark(where, list(size), threads, rounds, timings)
