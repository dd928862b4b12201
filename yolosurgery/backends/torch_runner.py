"""Running a checkpoint or a live model, without disturbing it or its host."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from yolosurgery.backends.runner import UNDECODED, ModelMetadata, Output, Runner
from yolosurgery.model.copies import eval_copy, for_inference
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.nn.block import Block, running, tensors_in
from yolosurgery.nn.precision import true_fp32
from yolosurgery.results import ModelInfo, Precision


@contextmanager
def full_precision(device: str = "cpu") -> Iterator[None]:
    """No gradients, no autocast, no TF32, and the caller's random state put back afterwards."""
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        torch.autocast("cpu" if device == "mps" else torch.device(device).type, enabled=False),
        true_fp32(),
    ):
        yield


def stored_precision(network: Network) -> Precision:
    """fp16 if that holds the convolution weights exactly, whatever dtype they are kept in."""
    weights = (parameter.detach() for parameter in network.root.parameters() if parameter.ndim > 1)
    return "fp16" if all(w.dtype == torch.float16 or torch.equal(w.half().to(w.dtype), w) for w in weights) else "fp32"


def _fetched(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float32))


def _named(prefix: str, output: Any) -> dict[str, Tensor]:
    return {f"{prefix}{number}": _fetched(tensor) for number, tensor in enumerate(tensors_in(output))}


@dataclass
class TorchRunner(Runner):
    """A copy of a model in eval mode. A live model runs its own forward; one from a file runs ours."""

    info: ModelInfo
    network: Network = field()
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    fused: bool = False  # for long runs of a stock model from a file
    raw_weights: Network | None = None  # if `network` is a checkpoint's EMA
    notes: tuple[str, ...] = ()
    doubt: str | None = None

    def __post_init__(self) -> None:
        self.metadata = ModelMetadata.of(self.network)

    @classmethod
    def named(cls, name: str, network: Network) -> "TorchRunner":
        return cls(ModelInfo(name, None, "live", "fp32", ""), network)

    @cached_property
    def _copy(self) -> Block:
        if self.fused:
            return for_inference(self.network.root, self.device).to(memory_format=torch.channels_last)
        return eval_copy(self.network.root, self.device, self.dtype)

    def with_dtype(self, dtype: torch.dtype) -> "TorchRunner":
        return replace(self, dtype=dtype, fused=False, device="cpu" if self.device == "mps" else self.device)

    def run_with_taps(self, images: Tensor, injected: Mapping[int, Tensor]) -> Output:
        return self.run(images, True, injected)

    def run(self, images: Tensor, with_layers: bool = False, injected: Mapping[int, Tensor] | None = None) -> Output:
        layers: dict[int, Tensor] = {}
        height, width = images.shape[2:]
        layout = torch.channels_last if self.fused else torch.contiguous_format

        def placed(tensor: Tensor) -> Tensor:
            return tensor.to(self.device, self.dtype, copy=True, memory_format=layout)

        def keep(index: int, module: Block, inputs: Any, output: Any) -> Tensor | None:
            if isinstance(output, Tensor) and output.ndim == 4:
                layers[index] = _fetched(output)
            return placed(injected[index]) if injected and index in injected else None

        model, batch = self._copy, placed(self.network.as_fed(images[:, : self.metadata.channels]))
        watched = enumerate(model.model) if with_layers else ()
        hooks = [layer.register_forward_hook(partial(keep, index)) for index, layer in watched]
        head, features = Network(model).head.module, []
        if self.metadata.gives_undecoded:
            hooks.append(head.register_forward_pre_hook(lambda module, inputs: features.extend(inputs[0])))
        try:
            with running(f"{self.info.path} cannot be run at {width}×{height}"), full_precision(self.device):
                arrays = _named("output", model(batch))
                if features:
                    arrays.update(_named(UNDECODED, Head(head).training_outputs(features)))
        finally:
            for hook in hooks:
                hook.remove()
        return Output(arrays, layers)
