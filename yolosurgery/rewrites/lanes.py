"""Assembling a wider Conv, lane by lane, from trained convolutions, pass-throughs and spare lanes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolosurgery.graph.maker import Maker, Piece, placed
from yolosurgery.nn.block import Block, ConvBlock, norm_of, pair

_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")
_NEARBY = 1 + torch.arange(-64, 65, dtype=torch.float64, device="cpu") / 2048


def span(start: int, count: int) -> slice:
    return slice(start, start + count)


def _pass_through_scale(variance: Tensor, eps: float, gain: float) -> tuple[Tensor, Tensor]:
    """A BatchNorm weight and a running variance near `variance` whose ratio is exactly `gain`.

    Of the pairs within 3%, this takes the one that fp16 holds best, because training scripts halve
    a model whenever they save it.
    """
    weights = (gain * (variance + eps).sqrt().unsqueeze(1) * _NEARBY).half().double()
    variances = (weights / gain) ** 2 - eps
    rounding = (variances.half().double() - variances).abs() / (variances + eps)
    best = rounding.masked_fill(variances < 0, torch.inf).argmin(1, keepdim=True)
    return weights.gather(1, best).flatten(), variances.gather(1, best).flatten()


class Lanes:
    """A Conv under construction, fused if `like` is. Lanes that are given no role stay random, and so can learn."""

    def __init__(self, make: Maker, like: ConvBlock, outputs: int, inputs: int, kernel: int = 1) -> None:
        self.make, self.like, self.norm = make, like, norm_of(like)
        self.weight = make.random_weights(outputs, inputs, kernel, kernel)
        ones, zeros = (torch.full((outputs,), fill, dtype=torch.float64, device="cpu") for fill in (1, 0))
        self.vectors = {"offset": zeros, "weight": ones, "bias": zeros.clone()}
        self.vectors.update(running_mean=zeros.clone(), running_var=ones.clone())
        self.pieces: dict[str, list[Piece]] = {"kernel": [], "offset": [], "weight": [], "bias": []}
        self._vector_dtype = torch.float16

    def take(self, start: int, conv: ConvBlock) -> None:
        """From lane `start` on, compute what `conv` does from the first input lanes."""
        lanes = span(start, conv.conv.out_channels)
        self.weight[lanes] = 0
        self.pieces["kernel"].append(Piece((lanes, span(0, conv.conv.in_channels)), conv.conv.weight))
        if conv.conv.bias is not None:
            self.pieces["offset"].append(Piece(lanes, conv.conv.bias))
        if self.norm is not None:
            for name in ("weight", "bias"):
                self.pieces[name].append(Piece(lanes, getattr(conv.bn, name)))
            for name in ("running_mean", "running_var"):
                self.vectors[name][lanes] = getattr(conv.bn, name).cpu().double()
            self._vector_dtype = torch.promote_types(self._vector_dtype, conv.bn.running_var.dtype)

    def silence(self, lanes: slice) -> None:
        """Output zero, while keeping random weights for a gradient to flow through."""
        if self.norm is None:
            self.weight[lanes] = 0
        self.vectors["weight"][lanes] = 0

    def pass_through(
        self,
        lanes: slice,
        reads: Sequence[tuple[int, int]],
        statistics: tuple[Tensor, Tensor],
        gain: float = 1.0,
        tap: tuple[int, int] | None = None,
    ) -> None:
        """Before the activation, output `gain` times a signed sum of inputs; `reads` is (first lane, sign) pairs.

        `statistics` is that sum's mean and variance, which keep the BatchNorm near the identity in training too.
        """
        if self.norm is None and gain != 1:
            self.weight = self.make.tensor(self.weight, self.make.exact_dtype)
        row, column = tap or (self.weight.shape[2] // 2,) * 2
        self.weight[lanes] = 0
        for start, sign in reads:
            self.weight[lanes, start:, row, column].diagonal().fill_(sign * (gain if self.norm is None else 1))
        if self.norm is not None:
            mean = statistics[0].clamp(-6e4, 6e4).half().double()
            scale, variance = _pass_through_scale(statistics[1], self.norm.eps, gain)
            for name, value in zip(_NORM_TENSORS, (scale, gain * mean, mean, variance), strict=True):
                self.vectors[name][lanes] = value
            self._vector_dtype = torch.promote_types(self._vector_dtype, self.make.exact_dtype or torch.float16)

    def build(self, stride: int = 1, padding: int | None = None, act: Block | None = None) -> ConvBlock:
        def vector(name: str, dtype: torch.dtype | None) -> Any:
            return placed(self.make.tensor(self.vectors[name], dtype), self.pieces.get(name, []))

        norm = self.norm and self.make.norm(self.norm, *(vector(name, self._vector_dtype) for name in _NORM_TENSORS))
        weight = placed(self.weight, self.pieces["kernel"])
        bias = None if self.like.conv.bias is None else vector("offset", self.weight.dtype)
        padding = self.weight.shape[2] // 2 if padding is None else padding
        return self.make.conv(self.like, weight, norm=norm, bias=bias, stride=stride, padding=padding, act=act)


def reading_lanes(make: Maker, conv: ConvBlock, inputs: int, pieces: Sequence[tuple[int, slice, int]]) -> Block:
    """`conv`, reading from `inputs` lanes. Each piece is (first new lane, present input lanes, sign)."""
    weight = conv.conv.weight
    blank = make.zeros(weight.shape[0], inputs, *weight.shape[2:]).to(weight.dtype)
    everything = slice(None)
    moved = [
        Piece((everything, span(start, part.stop - part.start)), weight, (everything, part), sign)
        for start, part, sign in pieces
    ]
    return make.with_weight(conv, placed(blank, moved), conv.conv.stride, conv.conv.padding)


def why_not_plain(block: ConvBlock, kernel: int) -> str | None:
    """Why a Conv block is not an ungrouped, size-preserving convolution with this kernel, if it is not."""
    conv = block.conv
    sides = {"kernel_size": pair(kernel), "stride": (1, 1), "padding": pair(kernel // 2), "dilation": (1, 1)}
    for name, value in {"groups": 1, **sides, "padding_mode": "zeros"}.items():
        found = getattr(conv, name)
        if (tuple(found) if isinstance(found, list) else found) != value:
            return f"one of its convolutions has {name} {found}, and the exact form needs {value}"
    return None
