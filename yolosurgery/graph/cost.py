"""Parameters and multiply-adds. Shapes come from running an empty batch, which computes nothing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from yolosurgery.errors import InputError, RunError
from yolosurgery.graph.lint import unrunnable_advice
from yolosurgery.model.copies import ShapesOnly, eval_copy, shape_only_copy
from yolosurgery.model.network import IMAGE, Network
from yolosurgery.model.probing import undisturbed
from yolosurgery.nn.block import Block, norm_of, round_up, running
from yolosurgery.nn.stock import kind_of, stock_kind
from yolosurgery.nn.torch_layers import BatchNorm2d
from yolosurgery.results import Cost
from yolosurgery.safety import limits

COST_SIZE = 640
_MAKE_MAPS = (torch.conv2d, torch.conv_transpose2d, torch.cat, functional.interpolate, functional.pad)


def parameters(module: Block) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def fused_parameters(module: Block) -> int:
    """As after fusing, which turns the two vectors of a convolution's BatchNorm into one bias."""
    units = [part for part in module.modules() if "conv" in part._modules and norm_of(part) is not None]
    return parameters(module) - sum(unit.bn.num_features for unit in units if kind_of(unit.bn) is BatchNorm2d)


class _Counter(TorchFunctionMode):
    """Counts, for one image, the work of the calls that multiply and the size of the maps that they make."""

    def __init__(self) -> None:
        super().__init__()
        self.work = self.elements = 0

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **(options or {}))
        if function in (torch.conv2d, torch.conv_transpose2d):
            cells = result if function is torch.conv2d else arguments[0]
            self.work += arguments[1].numel() * math.prod(cells.shape[2:])
        elif function is functional.linear:
            self.work += arguments[1].numel() * (arguments[0].shape[0] if arguments[0].ndim == 3 else 1)
        elif function is functional.multi_head_attention_forward:
            tokens, _, width = arguments[0].shape
            self.work += tokens * width * (4 * width + 2 * tokens)
            self.elements += tokens * tokens
        if function in _MAKE_MAPS and result.ndim == 4:
            self.elements += math.prod(result.shape[1:])
            limits.enforce(self.elements, limits.ACTIVATION_ELEMENTS, "the size of its feature maps")
        return result


def empty_batch(network: Network) -> Tensor:
    size = round_up(COST_SIZE, network.size_step) if network.head.is_detector else COST_SIZE
    return torch.empty(0, network.channels, size, size, dtype=torch.float32)


def _work_in_own_code(network: Network) -> list[int | None]:
    """A fork's code may not take an empty batch, so this runs a real image and counts what torch multiplies."""
    from torch.utils.flop_counter import FlopCounterMode  # it loads Triton, which takes 70 MiB

    copy, counter = Network(eval_copy(network.root)), FlopCounterMode(display=False)
    work = [0] * len(copy.layers)

    def count(index: int, sign: int, *_: Any) -> None:
        work[index] += sign * counter.get_total_flops() // 2

    for index, layer in enumerate(copy.layers):
        layer.register_forward_pre_hook(partial(count, index, -1))
        layer.register_forward_hook(partial(count, index, 1))
    try:
        with running("it takes no such image"), undisturbed(), sdpa_kernel(SDPBackend.MATH), counter:
            copy.root(torch.zeros(1, *empty_batch(network).shape[1:]))
    except RunError:
        return [None] * len(work)
    return [*work]


def _traced(network: Network, with_shapes: bool) -> Iterator[tuple[Any, int | None]]:
    """Yield each layer's output for an empty batch, and its multiply-adds. Both are None where they are unknown."""
    outputs: dict[int, Any] = {IMAGE: empty_batch(network)}
    is_wired, counter = network.is_wired, _Counter()
    for index, layer in enumerate(network.layers):
        inputs = network.sources(index) if is_wired else [IMAGE if index == 0 else index]
        if not (with_shapes and stock_kind(layer) and all(source in outputs for source in inputs)):
            yield None, None
            continue
        copy, before = shape_only_copy(layer), counter.work
        x = network.input_of(index, outputs) if is_wired else outputs[inputs[0]]
        with (
            running(f"layer {index} does not fit its input", unrunnable_advice(), InputError),
            torch.no_grad(),
            ShapesOnly(),
            counter,
        ):
            outputs[index] = copy(x)
        yield outputs[index], counter.work - before


def layer_strides(network: Network) -> list[float]:
    """Return the stride of each feature map whose shape is known."""
    side = empty_batch(network).shape[2]
    outputs = (output for output, _ in _traced(network, with_shapes=True))
    return [side / output.shape[2] for output in outputs if isinstance(output, Tensor) and output.ndim == 4]


def layer_costs(network: Network, with_shapes: bool = True) -> list[Cost]:
    """Multiply-adds are for a 640-pixel image. In a file, they are unknown from the first block that is not stock."""
    if with_shapes and not network.is_from_file and network.unknown_parts():
        each = zip(network.layers, _work_in_own_code(network), strict=True)
        return [Cost(parameters(layer), fused_parameters(layer), work) for layer, work in each]
    unsized, costs = network.unsized_layers(), []
    for index, (layer, (_, work)) in enumerate(zip(network.layers, _traced(network, with_shapes), strict=True)):
        counts = (None, None, None) if index in unsized else (parameters(layer), fused_parameters(layer), work)
        costs.append(Cost(*counts))
    return costs


def total(costs: Sequence[Cost]) -> Cost:
    columns = zip((0, 0, 0), *map(astuple, costs), strict=True)
    return Cost(*(None if None in column else sum(column) for column in columns))
