"""Run an ncnn .param file, with its .bin.

The format declares no shapes, and pnnx writes files that cannot run. So each size is first tried in another process.
"""

import json
import math
import sys
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends import ncnn_files, ncnn_trial
from yolosurgery.backends.graph_metadata import parse_exported_size, read_export_sizes, read_yaml_metadata
from yolosurgery.backends.graph_runner import (
    SATURATING_LOGIT,
    Arrays,
    GraphRunner,
    InferenceResult,
    Overrides,
    find_last_convs,
    sort_naturally,
)
from yolosurgery.backends.ncnn_files import NcnnLayer, QuantisedConv
from yolosurgery.backends.preprocessing import ImageInput
from yolosurgery.backends.repo.transport import run_program
from yolosurgery.backends.runner import Kernel, Output
from yolosurgery.data.images import Size
from yolosurgery.errors import InputError, RunError
from yolosurgery.flags import flag
from yolosurgery.options import PixelFormat
from yolosurgery.results import TensorInfo
from yolosurgery.safety import dependencies, files

_TRIAL_SIDE = 128  # pixels: a multiple of every stride
_SIDE_MULTIPLE = 32  # a side that is worked out must be a multiple of this,
_MAX_SIDE = 8192  # and at most this
_FOCUS_CHANNELS = 12  # what a Focus makes of three colours
_INT8_LIMIT = 127


class _BlobExpectation(NamedTuple):
    """What the trial run checks of one blob, before it lets a layer read it."""

    name: str
    channels: int | None = None
    element_count: int | None = None


def _find_output_names(layers: Sequence[NcnnLayer]) -> list[str]:
    """Return the names of the blobs that no layer reads."""
    produced = {name for layer in layers for name in layer.output}
    consumed = {name for layer in layers for name in layer.input}
    return sort_naturally(produced - consumed)


def _extract(extractor: Any, name: str) -> np.ndarray:
    """Compute a blob, and return it with a batch axis."""
    status, values = extractor.extract(name)
    if status:
        raise InputError(
            f"ncnn cannot compute `{name}` (status {status}). Check {flag('--imgsz')}, or convert it again."
        )
    return np.array(values)[None]


class NcnnRunner(GraphRunner):
    """An ncnn model, on the CPU, one image at a time."""

    runtime = "ncnn"

    def __init__(self, path: files.PathLike, overrides: Overrides) -> None:
        self._ncnn = dependencies.import_ncnn()
        self._checked_shapes: set[tuple[int, ...]] = set()
        with files.reading(path) as self._param_path:
            self._layers = ncnn_files.read_layers(self._param_path)
        with files.reading(self._param_path.with_suffix(".bin")) as self._weights_path:
            precision = ncnn_files.detect_precision(self._layers, self._weights_path)
        with files.reading(path):
            raw_metadata = read_export_sizes(self._param_path) | read_yaml_metadata(self._param_path)
            size = overrides.size or parse_exported_size(raw_metadata)
            pixels = self._find_pixel_format(self._param_path, raw_metadata, overrides)
            input_names = [layer.output[0] for layer in self._layers if layer.layer_type == "Input"]
            image_input = ImageInput.from_inputs(
                [self._deduce_input(name, pixels, size) for name in input_names], pixels
            )
            is_classifier = any(layer.layer_type in ("InnerProduct", "Gemm") for layer in self._layers[-2:])
            self._set_input_and_metadata(image_input, "classify" if is_classifier else "detect", raw_metadata)
        self.outputs = [TensorInfo(name, [], "float32") for name in _find_output_names(self._layers)]
        layer_types = (layer.layer_type for layer in self._layers)
        self.operators = Counter(layer_type for layer_type in layer_types if layer_type not in ("Input", "Split"))
        self._finish_opening(self._param_path, "ncnn", precision, overrides.display_path)

    @cached_property
    def _net(self) -> Any:
        threads = torch.get_num_threads()
        return ncnn_trial.load_net(self._ncnn, str(self._param_path), str(self._weights_path), threads).net

    @property
    def _first_conv(self) -> NcnnLayer | None:
        return next((layer for layer in self._layers if layer.layer_type == "Convolution"), None)

    def _blob_expectations(self) -> list[_BlobExpectation]:
        """Return the channels that the first convolution takes, and the element count that each fixed Reshape takes."""
        expectations = []
        if conv := self._first_conv:
            expectations.append(_BlobExpectation(conv.input[0], channels=conv.kernel_shape.channels))
        for layer in self._layers:
            if layer.fixed_element_count:
                expectations.append(_BlobExpectation(layer.input[0], element_count=layer.fixed_element_count))
        return expectations

    def _run_trial(self, input_name: str, shape: Sequence[int]) -> float:
        """Run the model on a batch of this shape in another process. Raises InputError if it cannot run at any size.

        Returns 1 if the shape fits. Otherwise it returns the elements that the first mismatched Reshape takes,
        divided by those that it got.
        """
        job = {
            "graph": str(self._param_path),
            "weights": str(self._weights_path),
            "input": input_name,
            "shape": shape[1:],
            "expectations": self._blob_expectations(),
            "path": sys.path,
        }
        command = [sys.executable, "-I", ncnn_trial.__file__]  # without -I, it would import this file as ncnn
        process = run_program(command, json.dumps(job).encode())
        has_crashed = process.returncode != 0
        result = {} if has_crashed else json.loads(process.stdout)
        if result.get("unloadable") == "weights":
            raise InputError(f"{self._weights_path.name} does not hold its weights, or is truncated. Convert it again.")
        if has_crashed or "unloadable" in result:
            raise InputError(
                f"ncnn {'fails or crashes on' if has_crashed else 'cannot load'} it. Check {flag('--imgsz')} and "
                f"{flag('--input')}; or make it with `yolosurgery export`."
            )
        if "shape" in result:
            raise InputError(
                f"the images reach its first convolution as {'×'.join(map(str, result['shape']))}, and that takes "
                f"{result['channels']} channels. Give verify the {flag('--input')} that the graph was exported with."
            )
        return result.get("ratio", 1)

    def _input_shape(self, pixels: PixelFormat, height: int | None, width: int | None) -> list[Any]:
        """Return the shape of a batch of one image. The first layers show its channels and their position."""
        conv_channels = self._first_conv.kernel_shape.channels if self._first_conv else 3
        channels = pixels.channels_for(3 if conv_channels == _FOCUS_CHANNELS else conv_channels)
        is_channels_last = any(layer.layer_type == "Permute" for layer in self._layers[:3])
        return [1, height, width, channels] if is_channels_last else [1, channels, height, width]

    def _deduce_square_side(self, input_name: str, pixels: PixelFormat) -> int:
        """Return the side of the square image that fits the fixed Reshapes. Raises InputError if none does."""
        ratio = self._run_trial(input_name, self._input_shape(pixels, _TRIAL_SIDE, _TRIAL_SIDE))
        area = _TRIAL_SIDE**2 * ratio
        side = round(math.sqrt(area))
        if side % _SIDE_MULTIPLE or not math.isclose(side**2, area) or side > _MAX_SIDE:
            raise InputError(
                f"it takes images of one size, which it does not record. Pass {flag('--imgsz')} HEIGHT,WIDTH."
            )
        return side

    def _deduce_input(self, name: str, pixels: PixelFormat, size: Size | None) -> TensorInfo:
        """Describe an input blob, which the file does not. `size` is the user's or the metadata's, if any."""
        if size:
            shape = self._input_shape(pixels, *size)
        elif any(layer.fixed_element_count for layer in self._layers):
            side = self._deduce_square_side(name, pixels)
            note = f"An ncnn file records no size. Its shapes fit {side}×{side}; else pass --imgsz."
            self.notes = (*self.notes, note)
            shape = self._input_shape(pixels, side, side)
        else:
            shape = self._input_shape(pixels, None, None)
        return TensorInfo(name, shape, "float32")

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise unless a batch of this shape is safe to run in this process. Each shape is tried once."""
        if shape in self._checked_shapes:
            return
        with files.reading(self._param_path):
            if self._run_trial(self.input.tensor.name, shape) != 1:
                raise RunError(f"it was made for another size, or for a batch. Pass its size as {flag('--imgsz')}.")
        self._checked_shapes.add(shape)

    def _run_net(
        self, batch: np.ndarray, intermediates: Sequence[str] = (), injected: Arrays | None = None
    ) -> InferenceResult:
        """Run the model, and also return the blobs named in `intermediates`. `injected` blobs replace computed ones."""
        self._check_shape(batch.shape)
        extractor = self._net.create_extractor()
        extractor.set_light_mode(not intermediates)  # light mode frees each blob once it has been read
        for name, values in {self.input.tensor.name: batch, **(injected or {})}.items():
            extractor.input(name, self._ncnn.Mat(values[0]).clone())
        outputs = {output.name: _extract(extractor, output.name) for output in self.outputs}
        blobs = {name: _extract(extractor, name) for name in intermediates}
        feature_maps = {number: self._dequantise(name, blobs[name]) for number, name in enumerate(intermediates)}
        return outputs, feature_maps

    @cached_property
    def _quantised_convs(self) -> list[QuantisedConv]:
        return list(ncnn_files.read_quantised_convs(self._layers, self._weights_path))

    @cached_property
    def _int8_blob_scales(self) -> dict[str, float]:
        """The scale of each int8 blob. ncnn2int8 leaves one between two convolutions that have only a ReLU between."""
        int8_blobs = {layer.output[0] for layer in self._layers if layer.requantises}
        for layer in self._layers:
            if layer.layer_type == "Split" and layer.input[0] in int8_blobs:
                int8_blobs.update(layer.output)
        input_scales = {conv.layer.input[0]: conv.input_scale for conv in self._quantised_convs}
        return {name: scale for name, scale in input_scales.items() if name in int8_blobs}

    def _dequantise(self, name: str, values: np.ndarray) -> np.ndarray:
        """Return a blob's values as real numbers."""
        scale = self._int8_blob_scales.get(name)
        return values if scale is None else values.astype(np.float32) * np.float32(scale)

    def infer(self, batch: np.ndarray) -> InferenceResult:
        return self._run_net(batch)

    def run_with_conv_inputs(self, images: Tensor) -> Output:
        conv_inputs = [layer.input[0] for layer in self._layers if layer.op_type == "Conv"]
        output = self._run_inference(partial(self._run_net, intermediates=conv_inputs), images)
        # An INT8 convolution rounds and clips its own input, so the same is done here.
        scales = {conv_inputs.index(conv.layer.input[0]): conv.input_scale for conv in self._quantised_convs}
        feature_maps = dict(output.layers)
        for number, scale in scales.items():
            if number in feature_maps:
                quantised = (feature_maps[number] / scale).round().clamp(-_INT8_LIMIT, _INT8_LIMIT)
                feature_maps[number] = quantised * scale
        return Output(output.arrays, feature_maps)

    def kernels(self) -> list[Kernel]:
        return [conv.kernel for conv in self._quantised_convs]

    def run_saturated(self, images: Tensor) -> Output | None:
        last_convs = find_last_convs(self._layers)
        if any(conv.has_fused_activation for conv in last_convs):
            return None
        # One run finds the shapes of their outputs, and a second replaces those outputs.
        names = [conv.output[0] for conv in last_convs]
        maps = self._run_inference(partial(self._run_net, intermediates=names), images).layers
        saturated = {
            name: np.full(maps[number].shape, SATURATING_LOGIT, np.float32) for number, name in enumerate(names)
        }
        return self._run_inference(partial(self._run_net, injected=saturated), images)
