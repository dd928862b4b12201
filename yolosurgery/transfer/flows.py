"""Where each channel that a model's convolutions read comes from, found by one run."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from yolosurgery.model.copies import eval_copy
from yolosurgery.model.network import Network
from yolosurgery.model.probing import undisturbed
from yolosurgery.nn.block import Block, running, tensors_in


class Lane(NamedTuple):
    """Adjacent channels that one convolution made, or the image."""

    maker: str | None
    width: int
    gain: float = 1.0  # by which a new block has scaled them since


@dataclass
class Flows:
    """Modules go by their names in the model."""

    reads: dict[str, list[Lane]] = field(default_factory=dict)
    gives: dict[str, list[Lane]] = field(default_factory=dict)
    inputs: dict[str, torch.Size] = field(default_factory=dict)  # of those that take one feature map
    strides: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of the first map that it takes, and gives


def is_convolution(module: Block) -> bool:
    return "transposed" in vars(module) and "weight" in module._parameters


def is_depthwise(module: Block) -> bool:
    return is_convolution(module) and 1 < module.groups == module.in_channels == module.out_channels


def _maps_in(values: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(values) if tensor.ndim == 4]


class _Tracer(TorchFunctionMode):
    """Any call that keeps the number of channels is taken to keep their order. The judge finds out if it does not."""

    def __init__(self, side: int, gains: Mapping[str, float]) -> None:
        super().__init__()
        self.found, self._side, self._gains = Flows(), side, gains
        self._lanes: dict[Tensor, list[Lane]] = {}

    def _of(self, tensor: Tensor) -> list[Lane]:
        return self._lanes.get(tensor) or [Lane(None, tensor.shape[1])]

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **(options or {}))
        if isinstance(result, Tensor) and result.ndim == 4:
            maps = _maps_in(arguments)
            alike = [x for x in maps if x in self._lanes and x.shape[1] == result.shape[1]]
            if function in (torch.cat, torch.concat) and sum(x.shape[1] for x in maps) == result.shape[1]:
                self._lanes[result] = [lane for x in maps for lane in self._of(x)]
            elif alike:
                self._lanes[result] = self._lanes[max(alike, key=lambda x: x.shape == result.shape)]
        return result

    def enter(self, name: str, module: Block, arguments: Any) -> None:
        if maps := _maps_in(arguments):
            self.found.reads[name], self.found.strides[name] = self._of(maps[0]), (self._side // maps[0].shape[2],)
        if len(arguments) == len(maps) == 1 and isinstance(arguments[0], Tensor):
            self.found.inputs[name] = maps[0].shape

    def leave(self, name: str, module: Block, arguments: Any, output: Any) -> None:
        if not (isinstance(output, Tensor) and output.ndim == 4 and name in self.found.reads):
            return
        if is_convolution(module) and not is_depthwise(module):
            self._lanes[output] = [Lane(name, output.shape[1])]
        if name in self._gains:
            self._lanes[output] = [lane._replace(gain=lane.gain * self._gains[name]) for lane in self.found.reads[name]]
        self.found.gives[name] = self._of(output)
        self.found.strides[name] += (self._side // output.shape[2],)


def trace_flows(network: Network, side: int, gains: Mapping[str, float] | None = None) -> Flows:
    """`gains` has the modules that only scale their input."""
    copy, tracer = eval_copy(network.root), _Tracer(side, gains or {})
    with undisturbed(), ExitStack() as hooks, running(f"It cannot be run on a {side}×{side} image"):
        for name, module in copy.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(tracer.enter, name)))
            hooks.enter_context(module.register_forward_hook(partial(tracer.leave, name)))
        with tracer:
            copy(torch.zeros(1, network.channels, side, side))
    return tracer.found
