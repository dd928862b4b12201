"""Which convolution makes each channel that another one reads, found by running an empty batch.

Any call that is not known to leave channels apart fixes those that it is given. So an unforeseen block can
only make a model less prunable, never wrong.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from yolosurgery.graph.cost import empty_batch
from yolosurgery.model.copies import ShapesOnly, shape_only_copy
from yolosurgery.model.network import Network
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import tensors_in

_EACH_CHANNEL_ALONE = {"batch_norm", "max_pool2d", "avg_pool2d", "interpolate", "pad", "dropout"}


class Run(NamedTuple):
    """Adjacent channels of a feature map: all those of one convolution, or some that no convolution makes alone."""

    maker: str | None
    width: int


@dataclass
class Channels:
    """Modules go by their names in the model, in the order that they run."""

    reads: dict[str, list[Run]] = field(default_factory=dict)  # by each ungrouped convolution, and each BatchNorm
    widths: dict[str, int] = field(default_factory=dict)  # of each ungrouped convolution's output
    work: dict[str, int] = field(default_factory=dict)  # its multiply-adds between one input and one output channel
    summed: list[tuple[str, str]] = field(default_factory=list)  # by a shortcut
    fixed: set[str | None] = field(default_factory=set)


class _Tracer(TorchFunctionMode):
    def __init__(self, owners: dict[Tensor, str]) -> None:
        super().__init__()
        self.found, self._owners = Channels(), owners
        self._runs: dict[Tensor, list[Run]] = {}

    def fix(self, values: Any) -> None:
        self.found.fixed.update(run.maker for tensor in tensors_in(values) for run in self._runs.get(tensor, ()))

    def _runs_of(self, tensor: Tensor) -> list[Run]:
        return self._runs.get(tensor) or [Run(None, tensor.shape[1])]

    def _sum(self, first: list[Run], second: list[Run]) -> bool:
        makers = [(one.maker, other.maker) for one, other in zip(first, second, strict=False) if one.maker]
        pairs = [(one, other) for one, other in makers if one and other]
        is_in_step = len(pairs) == len(first) and [run.width for run in first] == [run.width for run in second]
        self.found.summed += pairs if is_in_step else []
        return is_in_step

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **(options or {}))
        x: Any = arguments[0] if arguments else None
        if not isinstance(result, Tensor) or result.ndim != 4:
            self.fix(arguments if next(tensors_in(result), None) is not None else ())
        elif function in (torch.conv2d, functional.batch_norm) and arguments[1] not in self._owners:
            self.fix(arguments)  # a plain attribute, which no state dict holds
        elif function is torch.conv2d and arguments[1].shape[1] == x.shape[1]:
            name, kernel = self._owners[arguments[1]], arguments[1].shape[2:]
            self.found.reads[name], self._runs[result] = self._runs_of(x), [Run(name, result.shape[1])]
            self.found.widths[name], self.found.work[name] = result.shape[1], math.prod(kernel + result.shape[2:])
        elif function.__name__ in _EACH_CHANNEL_ALONE:
            self._runs[result] = self._runs_of(x)
            if function is functional.batch_norm:
                self.found.reads[self._owners[arguments[1]]] = self._runs_of(x)
        elif function is torch.cat and arguments[1:] in ((1,), (-3,)):
            self._runs[result] = [run for part in x for run in self._runs_of(part)]
        elif function is Tensor.add and self._sum(*map(self._runs_of, arguments)):
            self._runs[result] = self._runs_of(x)
        else:
            self.fix(arguments)
        return result


def trace(network: Network) -> Channels:
    """For a model that is stock throughout."""
    copy = shape_only_copy(network.root)
    for part in [part for part in copy.modules() if Activation.of(part).is_pointwise]:
        vars(part)["forward"] = lambda x: x
    tensors = [*copy.named_parameters(), *copy.named_buffers()]
    with (
        torch.no_grad(),
        ShapesOnly(),
        _Tracer({tensor: name.rpartition(".")[0] for name, tensor in tensors}) as tracer,
    ):
        output = copy(empty_batch(network))
    tracer.fix(output)
    return tracer.found
