"""Running a model for comparison, without disturbing it or its host."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from yolosurgery.nn.blocks import Block, imagenet_normalised
from yolosurgery.nn.copies import for_inference, runnable
from yolosurgery.nn.network import task_of
from yolosurgery.nn.stock import kind_of
from yolosurgery.parity.prediction import Prediction, tensors_in


@contextmanager
def _without_tf32() -> Iterator[None]:
    saved = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = saved


@contextmanager
def full_precision(device: str = "cpu") -> Iterator[None]:
    """No gradients, no autocast, no TF32, and the caller's random state put back afterwards."""
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        torch.autocast(torch.device(device).type, enabled=False),
        nullcontext() if device == "cpu" else _without_tf32(),
    ):
        yield


def wants_normalised_input(network: Block) -> bool:
    return task_of(network) == "classify" and kind_of(network) != "NormalisingClassifier"


def as_fed(network: Block, images: Tensor) -> Tensor:
    """Images in 0..1, as this model's own pipeline hands them to it."""
    return imagenet_normalised(images) if images.shape[1] == 3 and wants_normalised_input(network) else images


@dataclass
class Trace:
    prediction: Prediction
    layers: dict[int, Tensor]  # the output of each layer that gives one tensor


class Runner:
    """An fp32 copy of a model in eval mode. A live model runs its own forward; one from a file runs ours."""

    def __init__(
        self, network: Block, device: str = "cpu", dtype: torch.dtype = torch.float32, fast: bool = False
    ) -> None:
        """`fast` fuses a stock model from a file, for long runs."""
        self.network = network
        self.device = device
        self.dtype = dtype
        self._layout = torch.channels_last if fast else torch.contiguous_format
        self._copy = (
            for_inference(network, device).to(memory_format=self._layout) if fast else runnable(network, device, dtype)
        )

    def __call__(self, images: Tensor) -> Prediction:
        with full_precision(self.device):
            output = self._copy(
                as_fed(self.network, images).to(self.device, self.dtype, copy=True, memory_format=self._layout)
            )
        return Prediction.from_head(self.network, [tensor.cpu() for tensor in tensors_in(output)])

    def trace(self, images: Tensor) -> Trace:
        layers: dict[int, Tensor] = {}

        def keep(index: int, module: Block, inputs: Any, output: Any) -> None:
            if isinstance(output, Tensor) and output.ndim == 4:
                layers[index] = output.cpu()

        hooks = [layer.register_forward_hook(partial(keep, index)) for index, layer in enumerate(self._copy.model)]
        try:
            return Trace(self(images), layers)
        finally:
            for hook in hooks:
                hook.remove()
