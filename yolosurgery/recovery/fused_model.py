"""The form in which a model is fitted and trained: each BatchNorm fused into the convolution before it.

A fused convolution is an affine map, y = W·patch + b, followed by an activation. The refit can solve for such a map,
and distillation can train it with no batch statistics. Afterwards `FusedModel.unfused_state_dict` splits each one back
into a convolution and a BatchNorm.

Shapes throughout this package use these words:

    positions   sampled (image, row, column) locations in a batch of feature maps
    taps        kernel height × kernel width
    inputs      a convolution's input channels in one group
    outputs     its output channels in one group
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from yolosurgery.data.images import Size
from yolosurgery.model.copies import bind_stock_forwards, eval_copy, stock_blocks, trainable_copy
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.nn import family
from yolosurgery.nn.activations import Activation
from yolosurgery.nn.block import Block, as_pair, batch_norm_of
from yolosurgery.nn.convs import fuse_conv_bn
from yolosurgery.nn.stock import Stock, kind_of
from yolosurgery.nn.torch_layers import BatchNorm2d, Conv2d
from yolosurgery.nn.yolo_activations import is_activation
from yolosurgery.recovery.conv_tracer import ConvBnActTracer
from yolosurgery.recovery.precision import Arithmetic

_MIN_GAIN = 1e-8  # unfusing divides by the gain
_MAX_UNFUSED_RMS = 100  # of an unfused convolution's output, so that fp16 can hold its variance


class Positions(NamedTuple):
    """Locations in a batch of feature maps, as three index tensors."""

    image: Tensor
    row: Tensor
    column: Tensor


def values_at(maps: Tensor, positions: Positions) -> Tensor:
    """Gather (positions, channels) from feature maps of (batch, channels, height, width)."""
    return maps.permute(0, 2, 3, 1)[positions.image, positions.row, positions.column]


@dataclass(frozen=True)
class FusedConv:
    """A convolution with its BatchNorm fused in, seen as one matrix for each group, and the activation after it."""

    conv: Block
    act: Block

    @property
    def has_pointwise_act(self) -> bool:
        """Whether the activation is elementwise, and so can be applied to sampled positions alone."""
        return is_activation(self.act) and Activation.of(self.act).is_pointwise

    def to_matrix(self, kernel: Tensor) -> Tensor:
        """Reshape the convolution's weight, or its gradient, to (groups, outputs, taps × inputs)."""
        groups = self.conv.groups
        return kernel.permute(0, 2, 3, 1).reshape(groups, len(kernel) // groups, -1)

    def to_kernel(self, matrix: Tensor) -> Tensor:
        """Reshape a matrix back to the shape of the convolution's weight. This is the inverse of `to_matrix`."""
        out_channels, inputs, height, width = self.conv.weight.shape
        return matrix.reshape(out_channels, height, width, inputs).permute(0, 3, 1, 2)

    def extract_patches(self, x: Tensor, positions: Positions) -> Tensor:
        """Return the patches of the input `x` that produce these output positions: im2col, for those alone.

        The result is (groups, positions, taps × inputs), so `patches @ to_matrix(weight).mT` is the convolution.
        """
        conv = self.conv
        top, left = as_pair(conv.padding)
        if top or left:
            mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
            x = functional.pad(x, (left, left, top, top), mode)
        rows = self._receptive_field(positions.row, axis=0)
        columns = self._receptive_field(positions.column, axis=1)
        windows = Positions(positions.image[:, None, None], rows[:, :, None], columns[:, None])
        patches = values_at(x, windows).flatten(1, 2)  # (positions, taps, channels)
        return patches.unflatten(2, (conv.groups, -1)).movedim(2, 0).flatten(2)

    def _receptive_field(self, coordinates: Tensor, axis: int) -> Tensor:
        """Map output coordinates on one axis to those that they read in the padded input: (positions, kernel size)."""
        kernel_size = as_pair(self.conv.kernel_size)[axis]
        stride = as_pair(self.conv.stride)[axis]
        dilation = as_pair(self.conv.dilation)[axis]
        return coordinates[:, None] * stride + torch.arange(kernel_size, device=coordinates.device) * dilation


class ChannelStats(NamedTuple):
    """The mean and variance of each channel of a fused convolution's output, before its activation."""

    mean: Tensor
    variance: Tensor


class _StopForward(Exception):
    pass


def _run_until_hook(root: Block, images: Tensor, register_hook: Callable[..., Any]) -> None:
    """Run the model, and stop it at the hook that `register_hook` adds.

    A fork's root may go on to process its head's output, which no longer has the form that it expects.
    """

    def stop(*_: Any) -> None:
        raise _StopForward

    with register_hook(stop), suppress(_StopForward):
        root(images)


def collect_layer_outputs(root: Block, images: Tensor) -> list[Any]:
    """Run the model, and return the output of each layer. The last is the head's."""
    outputs: list[Any] = []
    with ExitStack() as hooks:
        for layer in root.model:
            hooks.enter_context(layer.register_forward_hook(lambda module, inputs, output: outputs.append(output)))
        _run_until_hook(root, images, root.model[-1].register_forward_hook)
    return outputs


class _Chain(NamedTuple):
    """A convolution, or a BatchNorm that follows no convolution, with the modules that follow it."""

    first: Block
    norm: Block | None
    act: Block | None


def _stock_chains(blocks: Iterable[Stock]) -> Iterator[_Chain]:
    """Yield the chains of stock blocks, which name their parts `conv`, `bn` and `act`."""
    for parent in dict.fromkeys(block.module for block in blocks):
        children = parent._modules
        for key, child in children.items():
            if child is None or kind_of(child) not in (Conv2d, BatchNorm2d):
                continue
            if key == "conv":
                yield _Chain(child, batch_norm_of(parent), children.get("act"))
            elif key != "bn":
                yield _Chain(child, None, None)
            elif "conv" not in children:  # as in BottleneckCSP, whose BatchNorm follows a concatenation
                yield _Chain(child, None, children.get("act"))


def _fork_chains(unfused: Network, copy: Block, size: Size) -> Iterator[_Chain]:
    """Trace `unfused` to find the chains outside its stock blocks, and yield them as the modules of its `copy`."""
    traced = eval_copy(unfused.root)
    names = {module: name for name, module in traced.named_modules()}
    watched = [module for module in names if kind_of(module) in (Conv2d, BatchNorm2d) or is_activation(module)]
    tracer = ConvBnActTracer(traced, watched, torch.zeros(1, unfused.channels, *size))
    fusable = [module for module in watched if not is_activation(module) and tracer.is_fusable(module)]

    norm_after: dict[Block, Block] = {}
    for module in fusable:
        consumer = tracer.sole_consumer(module)
        if consumer is None or consumer not in fusable:
            continue
        if kind_of(module) is Conv2d and kind_of(consumer) is BatchNorm2d:
            norm_after[module] = consumer

    stock_modules = {block.module for block in stock_blocks(unfused.root)}
    for module in fusable:
        if module in norm_after.values() or unfused.root.get_submodule(names[module]) in stock_modules:
            continue
        norm = norm_after.get(module)
        consumer = tracer.sole_consumer(norm or module)
        yield _Chain(
            first=copy.get_submodule(names[module]),
            norm=copy.get_submodule(names[norm]) if norm else None,
            act=copy.get_submodule(names[consumer]) if consumer and is_activation(consumer) else None,
        )


def _identity_conv(norm: Block) -> Block:
    """Return a depthwise 1×1 identity convolution, into which a BatchNorm that follows none can be fused."""
    weight = nn.Parameter(torch.ones_like(norm.weight).view(-1, 1, 1, 1))
    return family.make_conv2d(weight, groups=len(norm.weight))


def _freeze_all_but_layer_weights(root: Block) -> None:
    """Freeze the parameters outside the layers, and those of activations, which several layers may share."""
    in_activations = {parameter for part in root.modules() if is_activation(part) for parameter in part.parameters()}
    trainable = set(root.model.parameters()) - in_activations
    for parameter in set(root.parameters()) - trainable:
        parameter.requires_grad_(False)


class FusedModel:
    """An fp32 copy of the network `unfused`, with its BatchNorms fused and a head that returns raw outputs.

    `convs` holds the trainable convolutions by their module names in `unfused`. `size` is the image size at which a
    fork's blocks are traced.
    """

    def __init__(self, unfused: Network, arithmetic: Arithmetic, size: Size) -> None:
        self.unfused = unfused
        self.arithmetic = arithmetic
        self.device = arithmetic.device
        is_stock = not unfused.describe_non_stock()
        is_channels_last = is_stock and arithmetic.supports_channels_last  # a fork may `view` its feature maps
        self._memory_format = torch.channels_last if is_channels_last else torch.contiguous_format

        self.root = trainable_copy(unfused.root, self.device).eval()
        _freeze_all_but_layer_weights(self.root)
        chains = list(_stock_chains(stock_blocks(self.root)))
        if not is_stock:
            chains.extend(_fork_chains(unfused, self.root, size))
        bind_stock_forwards(self.root)
        Head(self.root.model[-1]).return_raw_outputs(unfused.head)

        self.convs: dict[str, FusedConv] = {}
        self._norm_names: dict[str, str] = {}  # for each of `convs` that had a BatchNorm, the name of that
        names = {module: name for name, module in self.root.named_modules()}
        for chain in chains:
            if chain.first.weight.requires_grad:
                self._fuse(chain, names)
        for fused in self.convs.values():  # not `root.to`, which a live model extends to its cached grids
            fused.conv.to(memory_format=self._memory_format)

    def _fuse(self, chain: _Chain, names: Mapping[Block, str]) -> None:
        """Fuse the chain's BatchNorm, if it has one, and add the result to `convs`."""
        name = names[chain.first]
        is_lone_norm = kind_of(chain.first) is BatchNorm2d
        conv = _identity_conv(chain.first) if is_lone_norm else chain.first
        norm = chain.first if is_lone_norm else chain.norm
        if norm is not None:
            weight, bias = fuse_conv_bn(conv, norm)
            conv.weight = nn.Parameter(weight.detach().float().to(self.device))
            conv.bias = nn.Parameter(bias.detach().float().to(self.device))
            self._norm_names[name] = names[norm]
            self.root.set_submodule(names[norm], conv if is_lone_norm else nn.Identity())
        self.convs[name] = FusedConv(conv, chain.act or nn.Identity())

    def freeze(self) -> None:
        """Turn off gradients, and cast the convolutions' weights once, as autocast would for every batch."""
        self.root.requires_grad_(False)
        for fused in self.convs.values():
            fused.conv.to(self.arithmetic.dtype)

    def _preprocess(self, images: Tensor) -> Tensor:
        return self.unfused.normalise_input(images.to(self.device)).contiguous(memory_format=self._memory_format)

    def first_layer_input(self, images: Tensor) -> Tensor:
        """Return what the root hands to its first layer for these images. A fork's root may preprocess them."""
        first_layer = self.root.model[0]
        captured = []
        with first_layer.register_forward_pre_hook(lambda module, inputs: captured.append(inputs[0])):
            _run_until_hook(self.root, self._preprocess(images), first_layer.register_forward_pre_hook)
        return captured[0]

    def run_layer(self, index: int, outputs: Mapping[int, Any]) -> Any:
        """Run one layer, given the outputs of the earlier layers by their indices."""
        return self.root.model[index](self.unfused.input_of(index, outputs))

    def layer_outputs(self, images: Tensor) -> list[Any]:
        """Run on images in 0..1, and return each layer's output. The last is the head's list of raw outputs."""
        return collect_layer_outputs(self.root, self._preprocess(images))

    def unfused_state_dict(self, stats: Mapping[str, ChannelStats]) -> dict[str, Tensor]:
        """Return the current weights as a state dict for `unfused`, given the output statistics of each of `convs`.

        Each BatchNorm gets the true statistics of its input, so the model computes the same in train mode.
        """
        state = {name: parameter.detach().clone() for name, parameter in self.root.named_parameters()}
        for name, norm_name in self._norm_names.items():
            del state[f"{name}.bias"], state[f"{name}.weight"]
            state.update(self._unfuse(name, norm_name, stats[name]))
        return state

    def _unfuse(self, name: str, norm_name: str, stats: ChannelStats) -> dict[str, Tensor]:
        """Split one fused convolution into the tensors of a convolution and of a BatchNorm.

        For any gain g on each channel, y = W·x + b equals g·u + b with u = (W / g)·x. The convolution computes u, and
        the BatchNorm normalises u and then restores the mean and variance of y.
        """
        conv = self.convs[name].conv
        weight = conv.weight.detach()
        bias = conv.bias.detach()
        tensors = {}
        if name == norm_name:  # a lone BatchNorm, so u is its input
            gain = weight.flatten()
            gain = gain.where(gain.abs() > _MIN_GAIN, _MIN_GAIN)
        else:
            source_conv = self.unfused.root.get_submodule(name)
            # Filters keep their former L2 norm, which sets how fast fine-tuning will move them.
            source_norms = source_conv.weight.detach().to(weight).flatten(1).norm(dim=1)
            target_norms = source_norms.clamp(min=source_norms.mean() / 4 + 1e-3)
            gain = weight.flatten(1).norm(dim=1).clamp(min=_MIN_GAIN) / target_norms
            rms_without_bias = (stats.variance + (stats.mean - bias) ** 2).sqrt()
            gain = gain.maximum(rms_without_bias / _MAX_UNFUSED_RMS)
            tensors[f"{name}.weight"] = weight / gain.view(-1, 1, 1, 1)
            if source_conv.bias is not None:
                tensors[f"{name}.bias"] = torch.zeros_like(bias)
        running_var = stats.variance / gain**2
        eps = self.unfused.root.get_submodule(norm_name).eps
        tensors[f"{norm_name}.running_mean"] = (stats.mean - bias) / gain
        tensors[f"{norm_name}.running_var"] = running_var
        tensors[f"{norm_name}.weight"] = gain * (running_var + eps).sqrt()
        tensors[f"{norm_name}.bias"] = stats.mean
        return tensors
