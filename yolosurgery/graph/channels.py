"""Channel tracing: run a model once to find which convolution produces each channel that a module consumes.

The tracer assumes that any call which keeps the number of channels also keeps their order. That is enough for --cfg,
because the parity check catches a wrong guess. Pruning has no such check, so the tracer also marks as fixed the
producers of every input to a call that it does not know to keep channels apart. An unforeseen block can then only make
a model less prunable, never wrong.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from yolosurgery.graph.cost import MacCounter, make_empty_batch
from yolosurgery.model.copies import ShapeOnlyMode, eval_copy, shape_only_copy
from yolosurgery.model.network import Network
from yolosurgery.model.probing import isolated_run
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block, catch_model_errors, tensors_in

NO_PRODUCER = ""  # for the image, and for channels that cannot be traced to one convolution
_CHANNELWISE_FUNCTIONS = {"max_pool2d", "avg_pool2d", "interpolate", "pad", "dropout"}


class ChannelSegment(NamedTuple):
    """Adjacent channels of a feature map: all the outputs of one convolution, or some that have no producer."""

    producer: str
    width: int
    gain: float = 1.0  # the factor by which new modules have scaled them since
    is_certain: bool = False  # the producer is an ungrouped convolution, and no step since then was a guess


@dataclass
class ChannelTrace:
    """What one run of a model showed. Keys are module names, in the order that the modules ran."""

    # For each module that takes a feature map. If it takes several, these describe the first.
    inputs: dict[str, list[ChannelSegment]] = field(default_factory=dict)
    outputs: dict[str, list[ChannelSegment]] = field(default_factory=dict)
    input_strides: dict[str, int] = field(default_factory=dict)
    output_strides: dict[str, int] = field(default_factory=dict)
    input_shapes: dict[str, torch.Size] = field(default_factory=dict)  # only if that map is its sole argument

    # The inputs of the modules that pruning can narrow: ungrouped convolutions and BatchNorms.
    consumers: dict[str, list[ChannelSegment]] = field(default_factory=dict)
    # For each ungrouped convolution: its output channels, and its MACs between one input and one output channel.
    widths: dict[str, int] = field(default_factory=dict)
    macs_per_channel_pair: dict[str, int] = field(default_factory=dict)

    summed_producers: list[tuple[str, str]] = field(default_factory=list)  # as by a shortcut
    fixed_producers: set[str] = field(default_factory=set)  # which must keep all their channels


class StockTrace(NamedTuple):
    """The channel trace of a stock model, and the MACs of the same run."""

    channels: ChannelTrace
    total_macs: int


def is_convolution(module: Block) -> bool:
    """Return whether a module of any class is a convolution, plain or transposed, whose weight is a parameter."""
    return "transposed" in vars(module) and "weight" in module._parameters


def is_depthwise(module: Block) -> bool:
    """Return whether a module is a convolution with one filter for each of its input channels."""
    return is_convolution(module) and 1 < module.groups == module.in_channels == module.out_channels


def has_running_stats(module: Block) -> bool:
    """Return whether a module keeps a running mean, as a BatchNorm does."""
    return "running_mean" in module._buffers


def _is_ungrouped_convolution(module: Block) -> bool:
    return is_convolution(module) and module.groups == 1 and not module.transposed


def _is_consumer(module: Block) -> bool:
    """Return whether pruning can drop some of a module's input channels."""
    return _is_ungrouped_convolution(module) or has_running_stats(module)


def _is_feature_map(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4


def _feature_maps_in(values: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(values) if tensor.ndim == 4]


class _ChannelTracer(TorchFunctionMode):
    """Follows channel segments through torch calls, and records them at each module's input and output."""

    def __init__(self, gains: Mapping[str, float]) -> None:
        super().__init__()
        self._gains = gains
        self._trace = ChannelTrace()
        self._segments: dict[Tensor, list[ChannelSegment]] = {}
        self._image_height = 0
        self._is_inside_consumer = False

    def run(self, model: Block, images: Tensor) -> ChannelTrace:
        """Run the model once, and return its trace."""
        self._image_height = images.shape[2]
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._before_module, name)))
                hooks.enter_context(module.register_forward_hook(partial(self._after_module, name)))
            with self:
                output = model(images)
        self._fix_producers(output)
        return self._trace

    def _segments_of(self, feature_map: Tensor) -> list[ChannelSegment]:
        return self._segments.get(feature_map) or [ChannelSegment(NO_PRODUCER, feature_map.shape[1])]

    def _fix_producers(self, values: Any) -> None:
        for tensor in tensors_in(values):
            self._trace.fixed_producers.update(segment.producer for segment in self._segments.get(tensor, ()))

    def _before_module(self, name: str, module: Block, arguments: Any) -> None:
        self._is_inside_consumer = _is_consumer(module)
        feature_maps = _feature_maps_in(arguments)
        if not feature_maps:
            return
        first = feature_maps[0]
        self._trace.inputs[name] = self._segments_of(first)
        self._trace.input_strides[name] = self._image_height // first.shape[2]
        if len(arguments) == 1 and arguments[0] is first:
            self._trace.input_shapes[name] = first.shape

    def _after_module(self, name: str, module: Block, arguments: Any, output: Any) -> None:
        self._is_inside_consumer = False
        trace = self._trace
        if name not in trace.inputs or not _is_feature_map(output):
            return
        shape = output.shape
        width = shape[1]
        is_ungrouped = _is_ungrouped_convolution(module)
        if _is_consumer(module):
            trace.consumers[name] = trace.inputs[name]
        if is_ungrouped:
            trace.widths[name] = width
            trace.macs_per_channel_pair[name] = math.prod(module.weight.shape[2:]) * math.prod(shape[2:])
        if is_convolution(module) and not is_depthwise(module):
            self._segments[output] = [ChannelSegment(name, width, is_certain=is_ungrouped)]
        if name in self._gains:
            gain = self._gains[name]
            self._segments[output] = [segment._replace(gain=segment.gain * gain) for segment in trace.inputs[name]]
        trace.outputs[name] = self._segments_of(output)
        trace.output_strides[name] = self._image_height // shape[2]

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **(options or {}))
        if _is_feature_map(result):
            self._follow_call(function, arguments, result)
        elif next(tensors_in(result), None) is not None:
            self._fix_producers(arguments)
        return result

    def _follow_call(self, function: Any, arguments: Any, result: Tensor) -> None:
        """Record the segments of the feature map that a call returned."""
        segments = self._infer_segments(function, _feature_maps_in(arguments), result)
        if function is Tensor.add and self._is_aligned_sum(arguments):
            left, right = map(self._segments_of, arguments)
            self._trace.summed_producers += [(a.producer, b.producer) for a, b in zip(left, right, strict=True)]
        elif not self._keeps_channels_apart(function, arguments):
            self._fix_producers(arguments)
            segments = [segment._replace(is_certain=False) for segment in segments]
        if segments:
            self._segments[result] = segments

    def _infer_segments(self, function: Any, inputs: list[Tensor], result: Tensor) -> list[ChannelSegment]:
        """Return the likeliest segments of a call's result, or none if no input accounts for its width."""
        width = result.shape[1]
        if function in (torch.cat, torch.concat) and sum(x.shape[1] for x in inputs) == width:
            return [segment for x in inputs for segment in self._segments_of(x)]
        candidates = [x for x in inputs if x in self._segments and x.shape[1] == width]
        if not candidates:
            return []
        # Prefer an input of the result's own shape to one that was broadcast, such as an attention gate.
        return self._segments[max(candidates, key=lambda x: x.shape == result.shape)]

    def _is_aligned_sum(self, terms: Any) -> bool:
        """Return whether a sum adds two feature maps whose segments are certain and line up."""
        if len(terms) != 2 or not all(map(_is_feature_map, terms)):
            return False
        left, right = map(self._segments_of, terms)
        have_same_widths = [segment.width for segment in left] == [segment.width for segment in right]
        return have_same_widths and all(segment.is_certain for segment in left + right)

    def _keeps_channels_apart(self, function: Any, arguments: Any) -> bool:
        """Return whether a call is known to work as well with some of its input channels removed."""
        if self._is_inside_consumer:
            return True
        if function is torch.cat:
            return arguments[1:] in ((1,), (-3,))
        return getattr(function, "__name__", None) in _CHANNELWISE_FUNCTIONS


def trace_stock_model(network: Network) -> StockTrace:
    """Trace a model that is stock throughout on an empty batch, which computes nothing."""
    model = shape_only_copy(network.root)
    pointwise_activations = [module for module in model.modules() if Activation.of(module).is_pointwise]
    for activation in pointwise_activations:
        vars(activation)["forward"] = lambda x: x  # the tracer would not know the calls inside it
    images = make_empty_batch(network)
    with torch.no_grad(), ShapeOnlyMode(), MacCounter() as counter:
        channels = _ChannelTracer(gains={}).run(model, images)
    return StockTrace(channels, counter.macs)


def trace_any_model(network: Network, image_size: int, gains: Mapping[str, float] | None = None) -> ChannelTrace:
    """Trace a model on one square image, since a fork's code may not take an empty batch.

    `gains` names the modules that only scale their input, each with its factor. Activations count as unknown calls
    here, so this trace is of no use for pruning.
    """
    model = eval_copy(network.root)
    with isolated_run(), catch_model_errors(f"It cannot be run on a {image_size}×{image_size} image"):
        images = torch.zeros(1, network.channels, image_size, image_size)
        return _ChannelTracer(gains or {}).run(model, images)
