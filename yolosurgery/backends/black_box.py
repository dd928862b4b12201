"""Runners that show nothing but their outputs, and have no metadata: callables, and folders of saved tensors."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends.graph_runner import Arrays, GraphRunner, Overrides
from yolosurgery.backends.preprocessing import ImageInput
from yolosurgery.backends.runner import ModelMetadata, Output
from yolosurgery.errors import InputError
from yolosurgery.options import PixelFormat
from yolosurgery.results import Format, ModelInfo, Precision, TensorInfo

_MIN_VALUES = 1024  # in an array, for at most 256 distinct ones not to be chance


def infer_precision(arrays: Sequence[Tensor]) -> Precision | None:
    """Infer the precision from the output values. Internal quantisation cannot be detected, and gives None."""
    large = [array for array in arrays if array.numel() >= _MIN_VALUES]
    if large and all(len(array.unique()) <= 256 for array in large):
        return "int8"
    if all(torch.equal(array.half().float(), array) for array in arrays):
        return "fp16"
    return None


def add_batch_axis(arrays: Arrays, source: object) -> Arrays:
    """Return one image's outputs as a batch of one. Raises InputError, naming `source`, if none holds floats."""
    if not arrays:
        raise InputError(f"{source} gives no arrays. It must give the model's outputs: one, or a list or dict of them.")
    if not any(array.dtype.kind == "f" for array in arrays.values()):
        dtypes = ", ".join(sorted({str(array.dtype) for array in arrays.values()}))
        raise InputError(f"{source} gives {dtypes}, and no floats. Dequantise each output: (q - zero_point) * scale.")
    return {name: array if array.ndim > 1 and len(array) == 1 else array[None] for name, array in arrays.items()}


class BlackBoxRunner(GraphRunner):
    """A runner that takes one image at a time, and is assumed to have the task and the channels of `like`."""

    def __init__(self, name: str, kind: Format, like: ModelMetadata, overrides: Overrides) -> None:
        pixels = overrides.pixels or PixelFormat()
        height, width = overrides.size or (None, None)
        channels = pixels.channels_for(like.channels)
        shape = [1, height, width, channels] if "nhwc" in pixels else [1, channels, height, width]
        dtype = "uint8" if "uint8" in pixels else "float32"
        image_input = ImageInput.from_inputs([TensorInfo("images", shape, dtype)], pixels)
        self._set_input_and_metadata(image_input, "classify" if like.task == "classify" else "detect", {})
        self.metadata = replace(self.metadata, may_give_normalised_boxes=True)
        self.info = ModelInfo(name, None, kind, overrides.precision or "fp32", str(image_input))
        self.is_precision_assumed = overrides.precision is None

    def with_precision_from(self, output: Output) -> "BlackBoxRunner":
        if not self.is_precision_assumed:
            return self
        precision = infer_precision([array for array in output.arrays.values() if array.is_floating_point()])
        if precision is None:
            return self
        runner = copy.copy(self)
        runner.info = replace(self.info, precision=precision)
        runner.is_precision_assumed = False
        return runner


def _named_arrays(result: Any, name: str = "output") -> Iterator[tuple[str, np.ndarray]]:
    """Yield each array in any nest of lists and dicts, named after its position."""
    if isinstance(result, Mapping):
        for key, item in result.items():
            yield from _named_arrays(item, f"{name}.{key}")
    elif isinstance(result, list | tuple):
        for index, item in enumerate(result):
            yield from _named_arrays(item, f"{name}{index}")
    elif isinstance(result, Tensor):
        tensor = result.float() if result.is_floating_point() else result
        yield name, tensor.numpy(force=True)
    elif hasattr(result, "__array__"):
        yield name, np.asarray(result)


class CallableRunner(BlackBoxRunner):
    """Runs a function of the user's. It gets a numpy batch of one image, or a tensor if it is a torch module."""

    def __init__(self, function: Callable[[Any], Any], like: ModelMetadata, overrides: Overrides) -> None:
        name = getattr(function, "__name__", type(function).__name__)
        super().__init__(f"callable {name}", "callable", like, overrides)
        self._function = function

    def infer(self, batch: np.ndarray) -> tuple[Arrays, dict[int, np.ndarray]]:
        argument = torch.from_numpy(batch) if isinstance(self._function, torch.nn.Module) else batch
        with torch.no_grad():
            result = self._function(argument)
        return add_batch_axis(dict(_named_arrays(result)), self.info.path), {}

    def _describe_failure(self, reason: str) -> str:
        return f"it raised an error ({reason}). It gets a numpy array, {self.input}; `input` and `imgsz` change that."
