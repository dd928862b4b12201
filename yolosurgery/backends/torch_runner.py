"""Running a checkpoint or a live model in torch, without disturbing it or its host."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from yolosurgery.backends.runner import UNDECODED, ModelMetadata, Output, Runner
from yolosurgery.model.copies import eval_copy, fused_eval_copy
from yolosurgery.model.focus_order import find_focus_order_problem
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.nn.block import Block, catch_model_errors, tensors_in
from yolosurgery.nn.precision import disable_tf32
from yolosurgery.results import ModelInfo, Precision


@contextmanager
def full_precision(device: str = "cpu") -> Iterator[None]:
    """Disable gradients, autocast and TF32, and restore the caller's random state afterwards."""
    autocast_device = "cpu" if device == "mps" else torch.device(device).type
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        torch.autocast(autocast_device, enabled=False),
        disable_tf32(),
    ):
        yield


def _stored_precision(network: Network) -> Precision:
    """Return fp16 if that holds the convolution weights exactly, whatever dtype they are kept in."""
    weights = (parameter.detach() for parameter in network.root.parameters() if parameter.ndim > 1)
    fit_fp16 = all(w.dtype == torch.float16 or torch.equal(w.half().to(w.dtype), w) for w in weights)
    return "fp16" if fit_fp16 else "fp32"


def _to_cpu(tensor: Tensor) -> Tensor:
    """Move a result to the CPU, in fp32 or wider."""
    return tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float32))


def _named_arrays(prefix: str, output: Any) -> dict[str, Tensor]:
    return {f"{prefix}{number}": _to_cpu(tensor) for number, tensor in enumerate(tensors_in(output))}


@dataclass
class TorchRunner(Runner):
    """Runs a copy of a model in eval mode. A live model runs its own forward, and one from a file runs ours."""

    info: ModelInfo
    network: Network = field()
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    fused: bool = False  # BatchNorm is folded in, which speeds up long runs of a stock model from a file
    raw_weights: Network | None = None  # the checkpoint's other model, if `network` is its EMA
    notes: tuple[str, ...] = ()
    focus_order_doubt: str | None = None

    def __post_init__(self) -> None:
        self.metadata = ModelMetadata.from_network(self.network)

    @classmethod
    def named(cls, name: str, network: Network) -> "TorchRunner":
        """Return a runner for a model inside a conversion. `name` is what messages call it."""
        return cls(ModelInfo(name, None, "live", "fp32", ""), network)

    @classmethod
    def for_report(
        cls, network: Network, name: str, sha256: str | None, device: str = "cpu", raw_weights: Network | None = None
    ) -> "TorchRunner":
        """Return a runner for one of the user's models, with all that a report says of it. A live one has no hash."""
        notes = [f"{name}: {warning}" for warning in network.anchor_warnings()]
        if non_finite := network.non_finite_tensors():
            notes.append(f"{name}: its {non_finite[0]} holds NaN or infinity.")
        info = ModelInfo(
            path=name,
            sha256=sha256,
            format="checkpoint" if sha256 else "live",
            precision=_stored_precision(network),
            detail="" if raw_weights is None else "its EMA",
        )
        return cls(
            info,
            network,
            device,
            fused=bool(sha256) and network.is_from_file,
            raw_weights=raw_weights,
            notes=tuple(notes),
            focus_order_doubt=find_focus_order_problem(network),
        )

    @cached_property
    def _model(self) -> Block:
        if self.fused:
            return fused_eval_copy(self.network.root, self.device).to(memory_format=torch.channels_last)
        return eval_copy(self.network.root, self.device, self.dtype)

    def free_memory(self) -> None:
        vars(self).pop("_model", None)

    def _to_device(self, tensor: Tensor) -> Tensor:
        """Copy a tensor for the model, which may change its input in place."""
        memory_format = torch.channels_last if self.fused else torch.contiguous_format
        return tensor.to(self.device, self.dtype, copy=True, memory_format=memory_format)

    def with_dtype(self, dtype: torch.dtype) -> "TorchRunner":
        device = "cpu" if self.device == "mps" else self.device  # MPS has no fp64
        return replace(self, dtype=dtype, fused=False, device=device)

    def run_with_taps(self, images: Tensor, injected: Mapping[int, Tensor]) -> Output:
        return self.run(images, True, injected)

    def run(self, images: Tensor, with_layers: bool = False, injected: Mapping[int, Tensor] | None = None) -> Output:
        model = self._model
        head = Network(model).head.module
        batch = self._to_device(self.network.normalise_input(images[:, : self.metadata.channels]))
        layers: dict[int, Tensor] = {}
        head_inputs: list[Tensor] = []

        def tap(index: int, module: Block, inputs: Any, output: Any) -> Tensor | None:
            if isinstance(output, Tensor) and output.ndim == 4:
                layers[index] = _to_cpu(output)
            return self._to_device(injected[index]) if injected and index in injected else None

        height, width = images.shape[2:]
        with ExitStack() as hooks:
            if with_layers:
                for index, layer in enumerate(model.model):
                    hooks.enter_context(layer.register_forward_hook(partial(tap, index)))
            if self.metadata.gives_undecoded:
                hooks.enter_context(
                    head.register_forward_pre_hook(lambda module, inputs: head_inputs.extend(inputs[0]))
                )
            with catch_model_errors(f"{self.info.path} cannot be run at {width}×{height}"), full_precision(self.device):
                arrays = _named_arrays("output", model(batch))
                if head_inputs:
                    arrays.update(_named_arrays(UNDECODED, Head(head).run_as_in_training(head_inputs)))
        return Output(arrays, layers)
