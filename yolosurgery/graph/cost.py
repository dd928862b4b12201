"""Parameter counts and MACs (multiply-adds). Shapes come from running an empty batch, which computes nothing."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from yolosurgery.errors import InputError, RunError
from yolosurgery.graph.lint import unrunnable_advice
from yolosurgery.model.copies import ShapeOnlyMode, eval_copy, shape_only_copy
from yolosurgery.model.network import IMAGE, Network
from yolosurgery.model.probing import isolated_run
from yolosurgery.nn.block import Block, batch_norm_of, catch_model_errors, round_up
from yolosurgery.nn.stock import fully_stock_kind, kind_of
from yolosurgery.nn.torch_layers import BatchNorm2d
from yolosurgery.results import Cost
from yolosurgery.safety import limits

COST_SIZE = 640  # the side of the image that MACs are counted for
_ALLOCATING_FUNCTIONS = (torch.conv2d, torch.conv_transpose2d, torch.cat, functional.interpolate, functional.pad)


def count_parameters(module: Block) -> int:
    """Count a module's parameters."""
    return sum(parameter.numel() for parameter in module.parameters())


def count_fused_parameters(module: Block) -> int:
    """Count a module's parameters after Conv-BatchNorm fusion, which turns each BatchNorm's two vectors into a bias."""
    unfused = [part for part in module.modules() if "conv" in part._modules and batch_norm_of(part) is not None]
    saved = sum(block.bn.num_features for block in unfused if kind_of(block.bn) is BatchNorm2d)
    return count_parameters(module) - saved


class MacCounter(TorchFunctionMode):
    """Counts the MACs of the torch calls made inside it, for one image, and enforces the limit on feature maps."""

    def __init__(self) -> None:
        super().__init__()
        self.macs = 0
        self._activation_elements = 0

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **(options or {}))
        if function in (torch.conv2d, torch.conv_transpose2d):
            x, weight = arguments[:2]
            # A kernel is applied once for each output position, or for each input position if it is transposed.
            positions = result.shape[2:] if function is torch.conv2d else x.shape[2:]
            self.macs += weight.numel() * math.prod(positions)
        elif function is functional.linear:
            x, weight = arguments[:2]
            tokens = x.shape[0] if x.ndim == 3 else 1
            self.macs += weight.numel() * tokens
        elif function is functional.multi_head_attention_forward:
            tokens, _, width = arguments[0].shape
            self.macs += tokens * width * (4 * width + 2 * tokens)  # four projections, then QKᵀ and its product with V
            self._activation_elements += tokens * tokens
        if function in _ALLOCATING_FUNCTIONS and result.ndim == 4:
            self._activation_elements += math.prod(result.shape[1:])
            limits.enforce(self._activation_elements, limits.ACTIVATION_ELEMENTS, "the size of its feature maps")
        return result


def make_empty_batch(network: Network) -> Tensor:
    """Return a batch of zero images, of the size that MACs are counted for."""
    size = round_up(COST_SIZE, network.size_multiple) if network.head.is_detector else COST_SIZE
    return torch.empty(0, network.channels, size, size, dtype=torch.float32)


def _count_fork_macs(network: Network) -> Sequence[int | None]:
    """Count each layer's MACs on a real image, since a fork's code may not take an empty batch.

    All are None if it cannot run that image.
    """
    from torch.utils.flop_counter import FlopCounterMode  # it loads Triton, which takes 70 MiB

    copy = Network(eval_copy(network.root))
    counter = FlopCounterMode(display=False)
    macs = [0] * len(copy.layers)

    def add_running_total(index: int, sign: int, *_: Any) -> None:
        macs[index] += sign * counter.get_total_flops() // 2

    for index, layer in enumerate(copy.layers):
        layer.register_forward_pre_hook(partial(add_running_total, index, -1))
        layer.register_forward_hook(partial(add_running_total, index, 1))
    try:
        with catch_model_errors("it takes no such image"), isolated_run(), sdpa_kernel(SDPBackend.MATH), counter:
            image_shape = make_empty_batch(network).shape[1:]
            copy.root(torch.zeros(1, *image_shape))
    except RunError:
        return [None] * len(macs)
    return macs


class _LayerRun(NamedTuple):
    """A layer's output for an empty batch, and its MACs. Both are None if the layer could not be run."""

    output: Any = None
    macs: int | None = None


def _run_layers(network: Network) -> Iterator[_LayerRun]:
    """Run each stock layer whose inputs are known on an empty batch."""
    outputs: dict[int, Any] = {IMAGE: make_empty_batch(network)}
    is_wired = network.is_wired
    counter = MacCounter()
    for index, layer in enumerate(network.layers):
        if is_wired:
            sources = network.sources(index)
            has_inputs = all(source in outputs for source in sources)
        else:
            has_inputs = index == 0  # a fork's forward may give the other layers anything
        if not (has_inputs and fully_stock_kind(layer)):
            yield _LayerRun()
            continue
        copy = shape_only_copy(layer)
        x = network.input_of(index, outputs) if is_wired else outputs[IMAGE]
        macs_before = counter.macs
        with (
            catch_model_errors(f"layer {index} does not fit its input", unrunnable_advice(), InputError),
            torch.no_grad(),
            ShapeOnlyMode(),
            counter,
        ):
            outputs[index] = copy(x)
        yield _LayerRun(outputs[index], counter.macs - macs_before)


def measure_strides(network: Network) -> list[float]:
    """Return the stride of each layer's feature map, leaving out those whose shape is unknown."""
    image_height = make_empty_batch(network).shape[2]
    outputs = (run.output for run in _run_layers(network))
    return [image_height / output.shape[2] for output in outputs if isinstance(output, Tensor) and output.ndim == 4]


def compute_layer_costs(network: Network, with_shapes: bool = True) -> list[Cost]:
    """Return each layer's parameter counts, and its MACs for one 640-pixel image.

    In a file, MACs are None from the first block that is not stock. Without `with_shapes`, nothing is run and all are.
    """
    layers = network.layers
    if with_shapes and not network.is_from_file and network.describe_non_stock():
        fork_macs = _count_fork_macs(network)
        return [_cost_of(layer, macs) for layer, macs in zip(layers, fork_macs, strict=True)]
    unsized = network.unsized_layers()
    runs = list(_run_layers(network)) if with_shapes else [_LayerRun()] * len(layers)
    return [
        Cost(None, None, None) if index in unsized else _cost_of(layer, runs[index].macs)
        for index, layer in enumerate(layers)
    ]


def _cost_of(layer: Block, macs: int | None) -> Cost:
    return Cost(count_parameters(layer), count_fused_parameters(layer), macs)


def sum_costs(costs: Sequence[Cost]) -> Cost:
    """Sum some costs. A figure is None if it is None in any of them."""
    return Cost(
        parameters=_sum_if_known([cost.parameters for cost in costs]),
        fused_parameters=_sum_if_known([cost.fused_parameters for cost in costs]),
        multiply_adds=_sum_if_known([cost.multiply_adds for cost in costs]),
    )


def _sum_if_known(counts: Sequence[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if len(known) == len(counts) else None
