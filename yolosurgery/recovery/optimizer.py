"""The optimizer for distillation: Shampoo on the outputs of each convolution, over whitened inputs.

A step is sized by how far it moves the convolution's output, as a share of that output's spread. So one rate
suits every layer of every model, however its weights are scaled.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yolosurgery.nn.precision import in_fp64
from yolosurgery.recovery.fused_model import ChannelStats, FusedConv, FusedModel
from yolosurgery.recovery.precision import Arithmetic

_MOMENTUM = 0.8
_DAMPING = 0.02  # of each input's variance
_REFRESH = 10  # steps between two measurements of the gradients' own spread
_CLIP = 1.5  # times the usual gradient norm
_PLACES = 256  # of each batch


class ActivationStats(NamedTuple):
    """What passes through one unit. The covariance of its patches is taken as the product of the last two."""

    spread: ChannelStats
    centre: Tensor  # (groups, 1, inputs)
    channels: Tensor  # (groups, inputs, inputs)
    taps: Tensor  # (taps, taps)


@torch.no_grad()
def survey(model: FusedModel, batches: Iterable[Tensor], seeded: torch.Generator) -> dict[str, ActivationStats]:
    seen: dict[str, list[list[Tensor]]] = {name: [] for name in model.units}

    def look(name: str, conv: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        image, row, column = (
            torch.randint(n, (_PLACES,), generator=seeded).to(model.device) for n in output[:, 0].shape
        )
        with model.arithmetic.mixed(enabled=False):
            x = model.units[name].patches(inputs[0], (image, row, column)).float()
            x = x.unflatten(2, (-1, conv.weight.shape[1]))
            centre, rows = x.mean((1, 2))[:, None], output.movedim(1, -1).flatten(0, 2).float()
            by_channel = x.flatten(1, 2) - (centre if conv.bias is not None else centre.zero_())
            by_tap = by_channel.view(x.shape).movedim(2, 0).flatten(1)
            covariances = by_channel.mT @ by_channel / by_channel.shape[1], by_tap @ by_tap.T
            seen[name].append([rows.mean(0), rows.square().mean(0), centre, *covariances])

    with ExitStack() as hooks, model.arithmetic.mixed():
        for name, unit in model.units.items():
            hooks.enter_context(unit.conv.register_forward_hook(partial(look, name)))
        for images in batches:
            model.outputs(images)
    means = {name: [torch.stack(part).mean(0) for part in zip(*parts, strict=True)] for name, parts in seen.items()}
    return {
        name: ActivationStats(ChannelStats(mean, (square - mean**2).clamp(min=0)), *rest)
        for name, (mean, square, *rest) in means.items()
    }


def _damped_inverse(covariance: Tensor) -> Tensor:
    variance = covariance.diagonal(0, -2, -1)
    floor = _DAMPING * (variance + 0.1 * variance.mean(-1, keepdim=True)) + 1e-12
    return in_fp64(covariance + torch.diag_embed(floor)).inverse().float().to(covariance.device)


class _UnitStep:
    def __init__(self, unit: FusedConv, arithmetic: Arithmetic) -> None:
        self.unit, self.history = unit, torch.zeros(())
        self._arithmetic = arithmetic

    def adapt(self, found: ActivationStats) -> None:
        variance, taps = found.spread.variance, len(found.taps)
        self.deviation = (variance + 0.1 * variance.mean()).sqrt().view(self.unit.conv.groups, -1, 1)
        self.centre, self.channels = found.centre.repeat(1, 1, taps), _damped_inverse(found.channels)
        self.taps = _damped_inverse(found.taps * taps / found.taps.trace().clamp(min=1e-30)) if taps > 1 else None

    def _whitened(self, gradient: Tensor) -> Tensor:
        groups, outputs, _ = gradient.shape
        rows = gradient.reshape(groups, -1, self.channels.shape[1]) @ self.channels
        rows = rows if self.taps is None else self.taps @ rows.view(groups * outputs, len(self.taps), -1)
        return rows.view(gradient.shape)

    def _refresh(self, products: Tensor) -> None:
        """Evens out the directions among the outputs, and scales a usual step to one deviation."""
        products = products * self.deviation * self.deviation.mT
        self.history = 0.8 * self.history + 0.2 * products
        values, vectors = torch.linalg.eigh(in_fp64(self.history))  # in fp32 it can fail on one of low rank
        gains, vectors = (values.clamp(min=0) / values.mean().clamp(min=1e-300) + 1e-3).rsqrt().float(), vectors.float()
        evening = ((vectors * gains[:, None]) @ vectors.mT).to(products.device)
        size = ((evening @ products) * evening).sum().div(self.deviation.numel()).clamp(min=0).sqrt()
        self.evening = evening * self.deviation * self.deviation.mT / (size + 1e-20)
        if self._arithmetic.half == torch.bfloat16:  # fp16 lacks the range
            self.evening = self.evening.bfloat16()

    def take(self, rate: float, gradient: Tensor, bias: tuple[Tensor, Tensor] | None, refresh: bool) -> None:
        """`bias` has the bias's gradient, and its step in deviations."""
        conv, gradient = self.unit.conv, self.unit.as_matrix(gradient)
        if bias:
            gradient = gradient.baddbmm(bias[0].view_as(self.deviation), self.centre, alpha=-1)
        whitened = self._whitened(gradient)
        if refresh:
            self._refresh(whitened @ gradient.mT)
        step = (self.evening @ whitened.to(self.evening.dtype)).float()
        conv.weight.sub_(self.unit.as_kernel(step), alpha=rate)
        if bias:  # the mean output moves only as the bias's own gradient says
            shift = (bias[1].view_as(self.deviation) * self.deviation).baddbmm(step, self.centre.mT, alpha=-1)
            conv.bias.sub_(shift.flatten(), alpha=rate)


class Optimizer:
    """Call `adapt` before the first step."""

    def __init__(self, model: FusedModel) -> None:
        self._steps = {name: _UnitStep(unit, model.arithmetic) for name, unit in model.units.items()}
        self.parameters: list[Any] = [parameter for parameter in model.root.parameters() if parameter.requires_grad]
        self._momenta = {parameter: torch.zeros_like(parameter) for parameter in self.parameters}
        kernels = {unit.conv.weight for unit in model.units.values()}
        self._squares = {p: torch.zeros_like(p) for p in self.parameters if p not in kernels}
        self._taken, self._usual_norm = 0, math.inf

    def adapt(self, surveys: Mapping[str, ActivationStats]) -> None:
        for name, step in self._steps.items():
            step.adapt(surveys[name])

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], rate: float, scale: float = 1) -> bool:
        """The gradients are `scale` times the true ones. Takes no step, and says so, if they are not finite."""
        norm = float(torch.stack([gradient.norm() for gradient in gradients]).norm()) / scale
        if not math.isfinite(norm):
            return False
        clipped = min(norm, _CLIP * self._usual_norm) or 1e-30
        self._usual_norm = 0.9 * self._usual_norm + 0.1 * clipped if self._taken else clipped
        self._taken += 1
        ahead, evened = {}, {}
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            gradient = gradient.mul_(clipped / max(norm, 1e-30) / scale)
            momentum = self._momenta[parameter].lerp_(gradient, 1 - _MOMENTUM)
            if parameter in self._squares:  # as in Adam
                square = self._squares[parameter].lerp_(gradient.square(), max(0.01, 1 / self._taken))
                evened[parameter] = momentum / (square.sqrt() + 1e-20)
            ahead[parameter] = gradient.lerp_(momentum, _MOMENTUM)  # as Nesterov looks ahead
        for step in self._steps.values():
            conv = step.unit.conv
            bias = None if conv.bias is None else (ahead[conv.bias], evened.pop(conv.bias))
            step.take(rate, ahead[conv.weight], bias, self._taken <= _REFRESH or self._taken % _REFRESH == 0)
        for parameter, direction in evened.items():  # of linear layers and attention
            parameter.sub_(direction * parameter.square().mean().sqrt(), alpha=rate)
        return True
