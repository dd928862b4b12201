"""Fitting one convolution, by weighted least squares, to what it should output."""

from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.nn.activations import IDENTITY, Activation
from yolosurgery.nn.block import Block
from yolosurgery.nn.precision import in_fp64
from yolosurgery.recovery.fused_model import FusedConv
from yolosurgery.recovery.precision import Arithmetic

_RIDGE = 1e-2  # of each input's variance
_ROUNDS = 6
_MOMENTUM = 0.6
_PIECEWISE_LINEAR = ("ReLU", "LeakyReLU")


class RegressionTarget(NamedTuple):
    """Both are (places, channels)."""

    before: Tensor  # a good guess at what should go into the activation
    after: Tensor  # what should come out, give or take a constant, which the next convolution's fit takes up


def _grouped(rows: Tensor, groups: int) -> Tensor:
    return rows.unflatten(1, (groups, -1)).movedim(1, 0)


def _bend(act: Block, lesson: RegressionTarget) -> tuple[Tensor, Tensor]:
    """For each channel, the gain and the shift under which a ReLU comes closest to the teacher's activation."""
    before, after = (side[:: len(side) // 2048 + 1] for side in lesson)
    after, fits = after - after.mean(0), []
    for shift in torch.linspace(-2, 4, 31).tolist():
        bent = act(before + shift)
        bent = bent - bent.mean(0)
        covariance = (bent * after).mean(0).clamp(min=0)
        gain = covariance / bent.square().mean(0).clamp(min=1e-12)
        fits.append(torch.stack([gain * covariance, gain, gain * shift]))
    best = torch.stack(fits)
    explained, gain, offset = best.gather(0, best[:, :1].argmax(0, keepdim=True).expand(1, 3, -1))[0]
    return gain.where(explained > 0, 1), offset


def _rescaled(weight: Tensor, gram: Tensor, moment: Tensor, taps: int) -> Tensor:
    """The present weights, with the best gain on each input channel. The layers before may have rescaled those."""
    groups, _, size = weight.shape
    normal = in_fp64(((weight.mT @ weight) * gram).view(groups, taps, size // taps, taps, -1).sum((1, 3)))
    wanted = in_fp64((weight * moment).sum(1).view(groups, taps, -1).sum(1))
    ridge = 1e-3 * normal.diagonal(0, 1, 2) + 1e-12
    gains = torch.linalg.solve(normal + torch.diag_embed(ridge), wanted + ridge).float().to(weight.device)
    return weight * gains.repeat(1, taps)[:, None]


def fit(unit: FusedConv, patches: Tensor, lesson: RegressionTarget, weights: Tensor, arithmetic: Arithmetic) -> None:
    """A ridge regression on `before`. Then Gauss-Newton rounds, which share its matrix, close in on `after`."""
    conv, activation = unit.conv, Activation.of(unit.act)
    lesson, present = RegressionTarget(lesson.before.float(), lesson.after.float()), unit.as_matrix(conv.weight)
    before, after = lesson
    if activation.name in _PIECEWISE_LINEAR and not torch.allclose(unit.act(before[:256].clone()), after[:256], 0.02):
        gain, offset = _bend(unit.act, lesson)
        before, present = before * gain + offset, present * gain.view(conv.groups, -1, 1)
    shares = (weights / weights.sum())[:, None]
    before, after, roots = _grouped(before, conv.groups), _grouped(after, conv.groups), shares.sqrt()
    x = patches.float()
    centre, bias = shares.T @ x, shares.T @ before
    x = x.sub_(centre).mul_(roots)
    gram, moment = x.mT @ x, (roots * (before - bias)).mT @ x
    variance = gram.diagonal(0, 1, 2)
    ridge = _RIDGE * (variance + 0.05 * variance.mean(1, keepdim=True)) + 1e-12
    inverse = torch.linalg.inv(in_fp64(gram + torch.diag_embed(ridge))).float().to(gram.device)
    prior = _rescaled(present, gram, moment, conv.weight[0, 0].numel())
    weight = first = (moment + prior * ridge[:, None]) @ inverse

    x, velocity, drift = x.to(patches.dtype), torch.zeros_like(weight), torch.zeros_like(bias)
    for _ in range(0 if activation == IDENTITY or not unit.is_pointwise else _ROUNDS):
        with arithmetic.mixed():
            inner = x @ weight.mT
        with torch.enable_grad():
            inner = (inner / roots + bias).requires_grad_()
            output = unit.act(inner.clone())
            (slope,) = torch.autograd.grad(output, inner, torch.ones_like(output))
        error = after - output.detach()
        error = (error - shares.T @ error) * slope / (shares.T @ slope.square()).sqrt().clamp(min=0.3)
        with arithmetic.mixed():
            pull = (roots * error).mT @ x
        velocity = _MOMENTUM * velocity + (pull + (first - weight) * ridge[:, None]) @ inverse
        drift = _MOMENTUM * drift + shares.T @ error
        weight, bias = weight + velocity, bias + drift
    conv.weight.copy_(unit.as_kernel(weight))
    if conv.bias is not None:
        conv.bias.copy_((bias - centre @ weight.mT).flatten())
