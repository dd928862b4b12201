"""An ncnn .param file, with its .bin, as a runner.

The format declares no shapes, and pnnx writes files that cannot run. So each size is first tried in another process.
"""

import json
import math
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends import ncnn_files, ncnn_trial
from yolosurgery.backends.graph_metadata import exported_size, sizes_beside, yaml_beside
from yolosurgery.backends.graph_runner import (
    SATURATING_LOGIT,
    Arrays,
    GraphRunner,
    Overrides,
    in_natural_order,
    last_convolutions,
)
from yolosurgery.backends.preprocessing import ImageInput
from yolosurgery.backends.runner import Kernel, Output
from yolosurgery.errors import InputError, RunError
from yolosurgery.flags import flag
from yolosurgery.options import PixelFormat
from yolosurgery.results import TensorInfo
from yolosurgery.safety import dependencies, files

_PROBE = 128  # pixels: a multiple of every stride


class NcnnRunner(GraphRunner):
    runtime = "ncnn"

    def __init__(self, path: files.PathLike, overrides: Overrides) -> None:
        self._library = dependencies.ncnn()
        self._sound_shapes: set[tuple[int, ...]] = set()
        with files.reading(path) as readable:
            self._layers = layers = ncnn_files.read_layers(readable)
        with files.reading(readable.with_suffix(".bin")) as self._weights:
            precision = ncnn_files.precision_of(layers, self._weights)
        with files.reading(path):
            self._graph, raw_metadata = readable, sizes_beside(readable) | yaml_beside(readable)
            overrides = replace(overrides, size=overrides.size or exported_size(raw_metadata))
            pixels = self._find_pixels(readable, raw_metadata, overrides)
            inputs = [self._taken(n.output[0], pixels, overrides) for n in layers if n.kind == "Input"]
            image = ImageInput.of(inputs, pixels)
            is_classifier = any(layer.kind in ("InnerProduct", "Gemm") for layer in layers[-2:])
            self._adopt(image, "classify" if is_classifier else "detect", raw_metadata)
        unread = {name for n in layers for name in n.output} - {name for n in layers for name in n.input}
        self.outputs = [TensorInfo(name, [], "float32") for name in in_natural_order(unread)]
        self.operators = Counter(layer.kind for layer in layers if layer.kind not in ("Input", "Split"))
        self._identify(readable, "ncnn", precision)

    @cached_property
    def _net(self) -> Any:
        return ncnn_trial.loaded(self._library, str(self._graph), str(self._weights), torch.get_num_threads())[0]

    def _tried(self, name: str, shape: Sequence[int]) -> float:
        """How many times its input the first Reshape that does not fit wants; else 1."""
        first = next((layer for layer in self._layers if layer.kind == "Convolution"), None)
        wanted: list[Any] = [(first.input[0], first.kernel[1], None)] if first else []
        wanted += [(layer.input[0], None, layer.fixed_count) for layer in self._layers if layer.fixed_count]
        job = {"graph": str(self._graph), "weights": str(self._weights), "input": name, "shape": shape[1:]}
        command = [sys.executable, "-I", ncnn_trial.__file__]  # or it would import this file as ncnn
        done = subprocess.run(
            command, input=json.dumps({**job, "wanted": wanted, "path": sys.path}).encode(), capture_output=True
        )
        found: Any = {"unloadable": "graph"} if done.returncode else json.loads(done.stdout)
        if found.get("unloadable") == "weights":
            raise InputError(f"{self._weights.name} does not hold its weights, or is truncated. Convert it again.")
        if "unloadable" in found:
            raise InputError(
                f"ncnn {'fails or crashes on' if done.returncode else 'cannot load'} it. Check {flag('--imgsz')} and "
                f"{flag('--input')}; or convert it again, from a graph that was made with export "
                f"{flag('--for', 'ncnn')}."
            )
        if "reaching" in found:
            raise InputError(
                f"the images reach its first convolution as {'×'.join(map(str, found['reaching']))}, and that takes "
                f"{found['channels']} channels. Give verify the {flag('--input')} that the graph was exported with."
            )
        return found.get("ratio", 1)

    def _taken(self, name: str, pixels: PixelFormat, overrides: Overrides) -> TensorInfo:
        """The channels are told by the first convolution, unless a Focus comes before it."""
        channels = next((layer.kernel[1] for layer in self._layers if layer.kind == "Convolution"), 3)
        channels = 1 if "gray" in pixels else 3 if channels == 12 else channels
        is_last = any(layer.kind == "Permute" for layer in self._layers[:3])

        def shape(height: Any, width: Any) -> list[Any]:
            return [1, height, width, channels] if is_last else [1, channels, height, width]

        if overrides.size:
            return TensorInfo(name, shape(*overrides.size), "float32")
        if not any(layer.fixed_count for layer in self._layers):
            return TensorInfo(name, shape(None, None), "float32")
        area = _PROBE**2 * self._tried(name, shape(_PROBE, _PROBE))
        if (side := round(math.sqrt(area))) % 32 or not math.isclose(side**2, area) or side > 8192:
            raise InputError(
                f"it takes images of one size, which it does not record. Pass {flag('--imgsz')} HEIGHT,WIDTH."
            )
        self.notes = (*self.notes, f"An ncnn file records no size. Its shapes fit {side}×{side}; else pass --imgsz.")
        return TensorInfo(name, shape(side, side), "float32")

    @staticmethod
    def _extracted(extractor: Any, name: str) -> np.ndarray:
        status, values = extractor.extract(name)
        if status:
            raise InputError(
                f"ncnn cannot compute `{name}` (status {status}). Check {flag('--imgsz')}, or convert it again."
            )
        return np.array(values)[None]

    def _infer(self, inner: Sequence[str], given: Arrays, batch: np.ndarray) -> tuple[Arrays, dict[int, np.ndarray]]:
        if batch.shape not in self._sound_shapes:
            with files.reading(self._graph):
                if self._tried(self.input.tensor.name, batch.shape) != 1:
                    raise RunError(f"it was made for another size, or for a batch. Pass its size as {flag('--imgsz')}.")
            self._sound_shapes.add(batch.shape)
        extractor = self._net.create_extractor()
        extractor.set_light_mode(not inner)
        for name, values in {self.input.tensor.name: batch, **given}.items():
            extractor.input(name, self._library.Mat(values[0]).clone())
        outputs = {output.name: self._extracted(extractor, output.name) for output in self.outputs}
        maps = {name: self._extracted(extractor, name) for name in inner}
        return outputs, {number: self._dequantised(name, maps[name]) for number, name in enumerate(inner)}

    def _dequantised(self, name: str, values: np.ndarray) -> np.ndarray:
        """Between two convolutions with only a ReLU, ncnn2int8 leaves a blob as int8 levels."""
        step = self._requantised_blobs.get(name)
        return values if step is None else values.astype(np.float32) * np.float32(step)

    @cached_property
    def _requantised_blobs(self) -> dict[str, float]:
        """The scale of each blob that a convolution reads as int8 levels."""
        levels = {layer.output[0] for layer in self._layers if layer.is_quantised and layer.requantises}
        for layer in self._layers:
            if layer.kind == "Split" and layer.input[0] in levels:
                levels.update(layer.output)
        return {layer.input[0]: step for layer, _, step in self._quantised if layer.input[0] in levels}

    def infer(self, batch: np.ndarray) -> tuple[Arrays, dict[int, np.ndarray]]:
        return self._infer([], {}, batch)

    @cached_property
    def _quantised(self) -> list[tuple[ncnn_files.Layer, Kernel, float]]:
        return list(ncnn_files.quantised_convolutions(self._layers, self._weights))

    def run_with_conv_inputs(self, images: Tensor) -> Output:
        """An INT8 convolution rounds and clips its own input, so that is done here too."""
        read = [layer.input[0] for layer in self._layers if layer.op_type == "Conv"]
        output = self._run(partial(self._infer, read, {}), images)
        steps = {read.index(layer.input[0]): step for layer, _, step in self._quantised}
        rounded = {
            n: (t / steps[n]).round().clamp(-127, 127) * steps[n] for n, t in output.layers.items() if n in steps
        }
        return Output(output.arrays, output.layers | rounded)

    def kernels(self) -> list[Kernel]:
        return [kernel for _, kernel, _ in self._quantised]

    def run_saturated(self, images: Tensor) -> Output | None:
        last = last_convolutions(self._layers)
        if any(layer.number(9) for layer in last):  # an activation is fused into it
            return None
        names = [layer.output[0] for layer in last]
        maps = self._run(partial(self._infer, names, {}), images).layers
        given = {name: np.full(maps[number].shape, SATURATING_LOGIT, np.float32) for number, name in enumerate(names)}
        return self._run(partial(self._infer, [], given), images)
