"""Runners that show nothing but their outputs, and say nothing of themselves. They are taken to be like the model A."""

from collections.abc import Callable, Iterator, Mapping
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

_TELLING = 1024  # values in one array, for their few levels not to be chance


def shown_precision(arrays: list[Tensor]) -> Precision | None:
    """Rounding that comes last leaves its mark. Rounding further in leaves none."""
    large = [array for array in arrays if array.numel() >= _TELLING]
    if large and all(len(array.unique()) <= 256 for array in large):
        return "int8"
    return "fp16" if all(torch.equal(array.half().float(), array) for array in arrays) else None


def as_batch_of_one(arrays: Arrays, source: object) -> Arrays:
    if not arrays:
        raise InputError(f"{source} gives no arrays. It must give the model's outputs: one, or a list or dict of them.")
    if not any(array.dtype.kind == "f" for array in arrays.values()):
        held = ", ".join(sorted({str(array.dtype) for array in arrays.values()}))
        raise InputError(f"{source} gives {held}, and no floats. Dequantise each output: (q - zero_point) * scale.")
    return {name: a if a.ndim > 1 and len(a) == 1 else a[None] for name, a in arrays.items()}


class BlackBoxRunner(GraphRunner):
    def __init__(self, name: str, kind: Format, like: ModelMetadata, overrides: Overrides) -> None:
        pixels, (height, width) = overrides.pixels or PixelFormat(), overrides.size or (None, None)
        channels = 1 if "gray" in pixels else like.channels
        shape = [1, height, width, channels] if "nhwc" in pixels else [1, channels, height, width]
        image = ImageInput.of([TensorInfo("images", shape, "uint8" if "uint8" in pixels else "float32")], pixels)
        self._adopt(image, "classify" if like.task == "classify" else "detect", {})
        self.metadata = replace(self.metadata, may_give_normalised_boxes=True)
        self.info = ModelInfo(name, None, kind, overrides.precision or "fp32", str(image))
        self._is_settled = overrides.precision is not None

    def run(self, images: Tensor, with_layers: bool = False) -> Output:
        output = super().run(images)
        if not self._is_settled:
            shown = shown_precision([array for array in output.arrays.values() if array.is_floating_point()])
            self.info, self.is_precision_assumed = replace(self.info, precision=shown or "fp32"), shown is None
            self._is_settled = True
        return output


def _arrays_in(result: Any, name: str = "output") -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(result, Mapping):
        yield from (found for key, item in result.items() for found in _arrays_in(item, f"{name}.{key}"))
    elif isinstance(result, list | tuple):
        yield from (found for index, item in enumerate(result) for found in _arrays_in(item, f"{name}{index}"))
    elif isinstance(result, Tensor):
        yield name, (result.float() if result.is_floating_point() else result).numpy(force=True)
    elif hasattr(result, "__array__"):
        yield name, np.asarray(result)


class CallableRunner(BlackBoxRunner):
    """It gets one image at a time, as a numpy batch; a torch module gets a tensor."""

    def __init__(self, function: Callable[[Any], Any], like: ModelMetadata, overrides: Overrides) -> None:
        super().__init__(
            f"callable {getattr(function, '__name__', type(function).__name__)}", "callable", like, overrides
        )
        self._function = function

    def infer(self, batch: np.ndarray) -> tuple[Arrays, dict[int, np.ndarray]]:
        with torch.no_grad():
            result = self._function(torch.from_numpy(batch) if isinstance(self._function, torch.nn.Module) else batch)
        return as_batch_of_one(dict(_arrays_in(result)), self.info.path), {}

    def _failure(self, reason: str) -> str:
        return f"it raised an error ({reason}). It gets a numpy array, {self.input}; `input` and `imgsz` change that."
