"""Building a wider Conv block, a range of channels at a time, from trained convolutions and pass-throughs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yolosurgery.graph.edit import Refusal
from yolosurgery.graph.maker import Maker, Piece, assemble_pieces
from yolosurgery.nn.block import Block, ConvBlock, as_pair, batch_norm_of

_NORM_TENSORS = ("bn.weight", "bn.bias", "bn.running_mean", "bn.running_var")
_NEARBY_FACTORS = 1 + torch.arange(-64, 65, dtype=torch.float64, device="cpu") / 2048
_FP16_LIMIT = 6e4  # a little under the largest fp16 number


class Moments(NamedTuple):
    """The mean and the variance of each of some channels."""

    mean: Tensor
    variance: Tensor


class SignedInput(NamedTuple):
    """A term of a sum: the input channels from `start` on, times `sign`."""

    start: int
    sign: int = 1


class InputMove(NamedTuple):
    """Some of a kernel's input channels, to be put from channel `new_start` on, times `sign`."""

    old_channels: slice
    new_start: int
    sign: int = 1


def channel_slice(start: int, count: int) -> slice:
    """Return the slice of `count` channels from `start` on."""
    return slice(start, start + count)


def _choose_norm_scale(variance: Tensor, eps: float, gain: float) -> tuple[Tensor, Tensor]:
    """Return a BatchNorm weight, and a running variance near `variance`, that together scale by exactly `gain`.

    Of the pairs within 3%, this takes the one that fp16 holds best, because training scripts convert
    a model to fp16 whenever they save it.
    """
    weights = (gain * (variance + eps).sqrt().unsqueeze(1) * _NEARBY_FACTORS).half().double()  # (channels, candidates)
    variances = (weights / gain) ** 2 - eps
    rounding_errors = (variances.half().double() - variances).abs() / (variances + eps)
    best = rounding_errors.masked_fill(variances < 0, torch.inf).argmin(1, keepdim=True)
    return weights.gather(1, best).flatten(), variances.gather(1, best).flatten()


class ConvBuilder:
    """A Conv block under construction, with the settings of `like`, and fused if that is.

    Output channels that are given no role keep random weights, and so can learn.
    """

    def __init__(self, make: Maker, like: ConvBlock, out_channels: int, in_channels: int, kernel: int = 1) -> None:
        self._make = make
        self._like = like
        self._norm = batch_norm_of(like)
        self._weight = make.random_weights(out_channels, in_channels, kernel, kernel)

        def filled(value: int) -> Tensor:
            return torch.full((out_channels,), value, dtype=torch.float64, device="cpu")

        # By their names in a Conv's state dict: the new values, and the trained parameters to write over those.
        self._vectors = {
            "conv.bias": filled(0),
            "bn.weight": filled(1),
            "bn.bias": filled(0),
            "bn.running_mean": filled(0),
            "bn.running_var": filled(1),
        }
        self._pieces: dict[str, list[Piece]] = {name: [] for name in ("conv.weight", *self._vectors)}
        self._norm_dtype = torch.float16  # the narrowest that holds the BatchNorm's tensors

    def copy_conv(self, start: int, trained: ConvBlock) -> None:
        """Make the output channels from `start` on compute what `trained` does, from the first input channels."""
        outputs = channel_slice(start, trained.conv.out_channels)
        inputs = channel_slice(0, trained.conv.in_channels)
        self._weight[outputs] = 0
        self._pieces["conv.weight"].append(Piece((outputs, inputs), trained.conv.weight))
        if trained.conv.bias is not None:
            self._pieces["conv.bias"].append(Piece(outputs, trained.conv.bias))
        if self._norm is not None:
            norm = trained.bn
            self._pieces["bn.weight"].append(Piece(outputs, norm.weight))
            self._pieces["bn.bias"].append(Piece(outputs, norm.bias))
            self._vectors["bn.running_mean"][outputs] = norm.running_mean.cpu().double()
            self._vectors["bn.running_var"][outputs] = norm.running_var.cpu().double()
            self._norm_dtype = torch.promote_types(self._norm_dtype, norm.running_var.dtype)

    def zero_outputs(self, outputs: slice) -> None:
        """Make these channels zero. Behind a BatchNorm they keep random weights, for a gradient to flow through."""
        if self._norm is None:
            self._weight[outputs] = 0
        self._vectors["bn.weight"][outputs] = 0

    def zero_kernel(self) -> None:
        """Drop the random weights, so that the channels that get no role are zero."""
        self._weight.zero_()

    def pass_through(
        self,
        outputs: slice,
        terms: Sequence[SignedInput],
        moments: Moments,
        gain: float = 1.0,
        kernel_position: tuple[int, int] | None = None,
    ) -> None:
        """Make some channels, before the activation, `gain` times a signed sum of input channels.

        Args:
            outputs: The output channels.
            terms: The terms of the sum. Each has as many channels as `outputs`.
            moments: Those of the sum, which keep the BatchNorm near the identity in training too.
            gain: The factor, which the BatchNorm applies if there is one, and otherwise the kernel.
            kernel_position: The row and column of the kernel that reads the terms. By default, its centre.
        """
        kernel_gain = gain if self._norm is None else 1
        if kernel_gain != 1:
            self._weight = self._make.tensor(self._weight, self._make.exact_dtype)
        centre = self._weight.shape[2] // 2
        row, column = kernel_position or (centre, centre)
        self._weight[outputs] = 0
        for start, sign in terms:
            self._weight[outputs, start:, row, column].diagonal().fill_(sign * kernel_gain)
        if self._norm is None:
            return
        mean = moments.mean.clamp(-_FP16_LIMIT, _FP16_LIMIT).half().double()
        scale, variance = _choose_norm_scale(moments.variance, self._norm.eps, gain)
        self._vectors["bn.weight"][outputs] = scale
        self._vectors["bn.bias"][outputs] = gain * mean
        self._vectors["bn.running_mean"][outputs] = mean
        self._vectors["bn.running_var"][outputs] = variance
        self._norm_dtype = torch.promote_types(self._norm_dtype, self._make.exact_dtype or torch.float16)

    def _assemble_vector(self, name: str, dtype: torch.dtype) -> Any:
        return assemble_pieces(self._make.tensor(self._vectors[name], dtype), self._pieces[name])

    def build(self, stride: int = 1, padding: int | None = None, act: Block | None = None) -> ConvBlock:
        """Make the Conv block. By default, it keeps the size of its input and has the activation of `like`."""
        norm = None
        if self._norm is not None:
            norm_tensors = [self._assemble_vector(name, self._norm_dtype) for name in _NORM_TENSORS]
            norm = self._make.norm(self._norm, *norm_tensors)
        weight = assemble_pieces(self._weight, self._pieces["conv.weight"])
        bias = None if self._like.conv.bias is None else self._assemble_vector("conv.bias", self._weight.dtype)
        if padding is None:
            padding = self._weight.shape[2] // 2
        return self._make.conv(self._like, weight, norm=norm, bias=bias, stride=stride, padding=padding, act=act)


def move_inputs(make: Maker, block: ConvBlock, in_channels: int, moves: Sequence[InputMove]) -> Block:
    """Rebuild a Conv block for an input of `in_channels`, with its weights moved as given and zeros elsewhere."""
    weight = block.conv.weight
    zeros = make.zeros(weight.shape[0], in_channels, *weight.shape[2:]).to(weight.dtype)
    all_filters = slice(None)
    pieces = []
    for old_channels, new_start, sign in moves:
        new_channels = channel_slice(new_start, old_channels.stop - old_channels.start)
        pieces.append(Piece((all_filters, new_channels), weight, (all_filters, old_channels), sign))
    return make.conv_with_weight(block, assemble_pieces(zeros, pieces), block.conv.stride, block.conv.padding)


def refuse_unless_plain(block: ConvBlock, kernel: int) -> Refusal | None:
    """Return a refusal unless a Conv block is an ungrouped, size-preserving convolution with this kernel."""
    required = {
        "groups": 1,
        "kernel_size": as_pair(kernel),
        "stride": (1, 1),
        "padding": as_pair(kernel // 2),
        "dilation": (1, 1),
        "padding_mode": "zeros",
    }
    for name, value in required.items():
        found = getattr(block.conv, name)
        comparable = tuple(found) if isinstance(found, list) else found
        if comparable != value:
            return Refusal(f"one of its convolutions has {name} {found}, and the exact form needs {value}")
    return None
