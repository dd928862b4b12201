"""Measuring a candidate's speed against the baseline's: in its runtime, or with the user's cost function."""

import math
import sys
from numbers import Real
from typing import Protocol

import numpy as np
import torch

from yolosurgery.backends import timed_calls
from yolosurgery.backends.formats import open_graph
from yolosurgery.backends.graph_runner import Overrides
from yolosurgery.backends.image_size import deployed_format
from yolosurgery.backends.timed_calls import ForwardPass
from yolosurgery.data.images import Size, preprocess_pixels
from yolosurgery.deploy.destination import Destination
from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.options import OptimizeOptions
from yolosurgery.options.optimize import CostFunction
from yolosurgery.pipeline.bench import summarise, time_interleaved
from yolosurgery.pipeline.export import WrittenGraph
from yolosurgery.safety import files
from yolosurgery.search.clock import Clock
from yolosurgery.search.variants import Speed
from yolosurgery.targets.file_formats import ONNX, format_for
from yolosurgery.targets.toolchains import PRESETS

_ONNX_RUNTIMES = ("onnxruntime", "openvino", "opencv")
# Rounds are timed in batches. Each batch runs the baseline for about this long.
_BATCH_SECONDS = 0.6
_MIN_ROUNDS = 10
_MAX_ROUNDS = 100
_MAX_BATCHES = 4
_USE_A_COST = "From Python, pass `cost=` a function that times a candidate's file on your device."


class CannotRun(Exception):
    """The cost function says that the device cannot run a candidate."""


class SpeedMeter(Protocol):
    """Compares graphs with one baseline."""

    baseline: Speed

    def measure(self, graph: WrittenGraph, size: Size, threshold: float | None = None, is_final: bool = False) -> Speed:
        """Return a graph's speed. May raise CannotRun.

        It takes longer if it is not yet clear on which side of `threshold` the speed-up lies, and for the final figure.
        """

    def against(self, graph: WrittenGraph, size: Size) -> "SpeedMeter":
        """Return a meter that has this graph as its baseline. May raise CannotRun."""


def choose_runtime(options: OptimizeOptions, destination: Destination) -> str | None:
    """Return the runtime to time the candidates in, or None for `cost=`. Raises if theirs does not run here."""
    if options.cost:
        return None
    file_format = destination.format
    if file_format.name == "rknn" or (file_format.name == "coreml" and sys.platform != "darwin"):
        raise RequestError(f"{file_format.title} is only simulated here, so it cannot be timed. {_USE_A_COST}")
    if file_format is not ONNX or options.for_ is None:
        return files.RUNTIME_BY_SUFFIX[file_format.suffix]
    if options.for_ in _ONNX_RUNTIMES:
        return options.for_
    title = PRESETS[options.for_].title
    if options.for_ in ("litert", "ncnn"):
        raise RequestError(f"{title} runs no ONNX file. End the output's name in {format_for(options.for_).suffix}.")
    raise RequestError(f"A graph for {title} cannot be timed here. {_USE_A_COST} Or leave out {flag('--for')}.")


class RuntimeMeter:
    """Times each graph in rounds that alternate with the baseline, so that a change in the machine's load cancels."""

    def __init__(
        self, runtime: str, threads: int | None, pixels: np.ndarray, baseline: WrittenGraph, size: Size, clock: Clock
    ) -> None:
        """`pixels` is a photo to time the graphs on, since NMS takes longer for more detections."""
        self._runtime = runtime
        self._threads = threads or torch.get_num_threads()
        self._pixels = pixels
        self._baseline_graph = baseline
        self._baseline_size = size
        self._clock = clock
        with timed_calls.limit_threads(self._threads):
            self._run_baseline = self._open(baseline, size)
            milliseconds = float(np.median(time_interleaved([self._run_baseline], _MIN_ROUNDS, clock.tick)))
        self.baseline = Speed(milliseconds, 1, (1, 1))

    def _open(self, graph: WrittenGraph, size: Size) -> ForwardPass:
        runner = open_graph(graph.path, overrides=Overrides(is_our_own=True))
        image = preprocess_pixels(self._pixels, deployed_format([runner.metadata], size))
        return timed_calls.make_runtime_forward(runner, self._runtime, image.tensor, "cpu")

    def measure(self, graph: WrittenGraph, size: Size, threshold: float | None = None, is_final: bool = False) -> Speed:
        rounds = min(max(round(1000 * _BATCH_SECONDS / self.baseline.cost), _MIN_ROUNDS), _MAX_ROUNDS)
        batches = []
        with timed_calls.limit_threads(self._threads):
            calls = [] if is_final else [self._run_baseline, self._open(graph, size)]
            for _ in range(_MAX_BATCHES):
                if is_final:  # two loads of one model differ in speed, so this figure is from several
                    calls = [self._open(self._baseline_graph, self._baseline_size), self._open(graph, size)]
                batches.append(time_interleaved(calls, rounds, self._clock.tick))
                speed = self._summarise(np.concatenate(batches, 1))
                is_unclear = threshold is not None and speed.interval[0] < threshold < speed.interval[1]
                if not (is_final or is_unclear):
                    break
        return speed

    def against(self, graph: WrittenGraph, size: Size) -> "RuntimeMeter":
        return RuntimeMeter(self._runtime, self._threads, self._pixels, graph, size, self._clock)

    def _summarise(self, times: np.ndarray) -> Speed:
        timing = summarise("", self._runtime, times[1], reference=times[0])
        low, high = timing.ratio_interval
        return Speed(self.baseline.cost * timing.ratio, 1 / timing.ratio, (1 / high, 1 / low))


class CostMeter:
    """Asks the user's function for each file's cost. That is taken as exact. The constructor may raise CannotRun."""

    def __init__(self, cost: CostFunction, baseline: WrittenGraph) -> None:
        self._cost = cost
        self.baseline = Speed(self._cost_of(baseline), 1, (1, 1))

    def against(self, graph: WrittenGraph, size: Size) -> "CostMeter":
        return CostMeter(self._cost, graph)

    def _cost_of(self, graph: WrittenGraph) -> float:
        cost = self._cost(graph.path)
        if cost is not None and not isinstance(cost, Real):
            raise RequestError(f"`cost` has to return a number or None, and returned a {type(cost).__name__}.")
        if cost is None or not 0 < cost < math.inf:
            raise CannotRun
        return float(cost)

    def measure(self, graph: WrittenGraph, size: Size, threshold: float | None = None, is_final: bool = False) -> Speed:
        cost = self._cost_of(graph)
        speedup = self.baseline.cost / cost
        return Speed(cost, speedup, (speedup, speedup))
