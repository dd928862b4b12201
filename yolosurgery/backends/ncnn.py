"""An ncnn .param file, with its .bin, as a runner.

The format declares no shapes, and a layer that is given the wrong one may read past its input. So before the
first run at any size, each Reshape is checked against what reaches it.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends import ncnn_files
from yolosurgery.backends.feeding import ImageInput
from yolosurgery.backends.graph_runner import LOUD, Arrays, GraphRunner, Hints, in_natural_order, last_convolutions
from yolosurgery.backends.recorded import yaml_beside
from yolosurgery.backends.runner import Kernel, Output
from yolosurgery.errors import InputError, RunError
from yolosurgery.options import Pixels
from yolosurgery.results import TensorInfo
from yolosurgery.safety import dependencies, files

_PROBE = 128  # pixels: a multiple of every stride


class NcnnRunner(GraphRunner):
    runtime = "ncnn"

    def __init__(self, path: files.PathLike, hints: Hints) -> None:
        self._library = dependencies.ncnn()
        self._sound_shapes: set[tuple[int, ...]] = set()
        with files.reading(path) as readable:
            self._layers = layers = ncnn_files.read_layers(readable)
        with files.reading(readable.with_suffix(".bin")) as self._weights:
            precision = ncnn_files.precision_of(layers, self._weights)
        with files.reading(path):
            self._net = self._loaded(readable, self._weights)
            metadata = yaml_beside(readable)
            pixels = self._find_pixels(readable, metadata, hints)
            image = ImageInput.of([self._taken(name, pixels, hints) for name in self._net.input_names()], pixels)
            is_classifier = any(layer.kind in ("InnerProduct", "Gemm") for layer in layers[-2:])
            self._adopt(image, "classify" if is_classifier else "detect", metadata)
        self.outputs = [TensorInfo(name, [], "float32") for name in in_natural_order(self._net.output_names())]
        self.operators = Counter(layer.kind for layer in layers if layer.kind not in ("Input", "Split"))
        self._identify(readable, "ncnn", precision)

    def _loaded(self, graph: Path, weights: Path) -> Any:
        net = self._library.Net()
        net.opt.num_threads, net.opt.use_vulkan_compute = torch.get_num_threads(), False
        for shortcut in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
            setattr(net.opt, f"use_{shortcut}", False)  # that rounding is the host's, and not the file's
        if net.load_param(str(graph)):
            raise InputError("ncnn cannot load it. Convert it again, from a graph made with export --for ncnn.")
        if net.load_model(str(weights)):
            raise InputError(f"{weights.name} does not hold its weights, or is truncated. Convert it again.")
        return net

    def _taken(self, name: str, pixels: Pixels, hints: Hints) -> TensorInfo:
        """The channels are told by the first convolution, unless a Focus comes before it."""
        channels = next((layer.kernel[1] for layer in self._layers if layer.kind == "Convolution"), 3)
        channels = 1 if "gray" in pixels else 3 if channels == 12 else channels

        def shape(height: Any, width: Any) -> list[Any]:
            return [1, height, width, channels] if "nhwc" in pixels else [1, channels, height, width]

        if not any(layer.fixed_count for layer in self._layers):
            return TensorInfo(name, shape(None, None), "float32")
        if hints.size:
            return TensorInfo(name, shape(*hints.size), "float32")
        area = _PROBE**2 * next(self._misfits(np.zeros(shape(_PROBE, _PROBE), np.float32)), 1)
        if (side := round(math.sqrt(area))) % 32 or not math.isclose(side**2, area) or side > 8192:
            raise InputError("it takes images of one size, which it does not record. Pass --imgsz HEIGHT,WIDTH.")
        self.notes = (*self.notes, f"An ncnn file records no size. Its shapes fit {side}×{side}; else pass --imgsz.")
        return TensorInfo(name, shape(side, side), "float32")

    def _extractor(self, batch: np.ndarray) -> Any:
        extractor = self._net.create_extractor()
        extractor.input(self._net.input_names()[0], self._library.Mat(batch[0]).clone())
        return extractor

    @staticmethod
    def _extracted(extractor: Any, name: str) -> np.ndarray:
        status, values = extractor.extract(name)
        if status:
            raise InputError(f"ncnn cannot compute `{name}` (status {status}). Check --imgsz, or convert it again.")
        return np.array(values)[None]

    def _misfits(self, batch: np.ndarray) -> Iterator[float]:
        """How many times its input a Reshape wants, where that is not once. Stop at the first."""
        for layer in self._layers:
            wanted = layer.fixed_count
            if wanted and (given := self._extracted(self._extractor(batch), layer.input[0]).size) != wanted:
                yield wanted / given

    def _infer(self, inner: Sequence[str], given: Arrays, batch: np.ndarray) -> tuple[Arrays, dict[int, np.ndarray]]:
        if batch.shape not in self._sound_shapes and any(self._misfits(batch)):
            raise RunError(f"{self.info.path} was made for images of another size. Pass that as --imgsz.")
        self._sound_shapes.add(batch.shape)
        extractor = self._extractor(batch)
        extractor.set_light_mode(not inner)
        for name, values in given.items():
            extractor.input(name, self._library.Mat(values[0]).clone())
        outputs = {output.name: self._extracted(extractor, output.name) for output in self.outputs}
        return outputs, {number: self._extracted(extractor, name) for number, name in enumerate(inner)}

    def infer(self, batch: np.ndarray) -> tuple[Arrays, dict[int, np.ndarray]]:
        return self._infer([], {}, batch)

    @cached_property
    def _quantised(self) -> list[tuple[ncnn_files.Layer, Kernel, float]]:
        return list(ncnn_files.quantised_convolutions(self._layers, self._weights))

    def features(self, images: Tensor) -> Output:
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

    def saturated(self, images: Tensor) -> Output | None:
        last = last_convolutions(self._layers)
        if any(layer.number(9) for layer in last):  # an activation is fused into it
            return None
        names = [layer.output[0] for layer in last]
        maps = self._run(partial(self._infer, names, {}), images).layers
        given = {name: np.full(maps[number].shape, LOUD, np.float32) for number, name in enumerate(names)}
        return self._run(partial(self._infer, [], given), images)
