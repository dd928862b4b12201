"""Where, and in which channels, an error inside the teacher would change its detections."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from yolosurgery.nn.block import tensors_in
from yolosurgery.recovery.fused_model import FusedModel
from yolosurgery.recovery.loss import Loss
from yolosurgery.rewrites.narrowing import Ranking, Tap

_NUDGE = 0.3  # of a logit


def fisher_gradients(
    raw: Sequence[Tensor], inner: Sequence[Tensor], loss: Loss, seeded: torch.Generator
) -> list[Tensor]:
    """Of a random mix of the outputs, in which each counts by the loss's curvature. So their squares estimate the
    Fisher information, and need no labels."""
    targets = [output.detach().float() for output in raw]
    signs = [torch.randint(2, t.shape, generator=seeded, dtype=torch.int8).to(t) * 2 - 1 for t in targets]
    nudged = [(target + _NUDGE * sign).requires_grad_() for target, sign in zip(targets, signs, strict=True)]
    slopes = torch.autograd.grad(loss(nudged, targets), nudged)
    mix = [(slope.abs() / _NUDGE).sqrt() * sign for slope, sign in zip(slopes, signs, strict=True)]
    found = torch.autograd.grad(raw, inner, mix, materialize_grads=True)
    return [gradient.float().nan_to_num(0, 0, 0) for gradient in found]


def _emphasis(energy: Tensor) -> Tensor:
    """The root and the floor keep a few objects from being all that counts."""
    root = energy.sqrt()
    return root / root.mean().clamp(min=1e-30) + 0.1


def saliency(teacher: FusedModel, images: Tensor, loss: Loss, seeded: torch.Generator) -> dict[Any, Tensor]:
    """For each size of feature map, how much each of its places matters: (images, height, width)."""
    with torch.enable_grad():
        with teacher.arithmetic.mixed():
            *maps, raw = teacher.outputs(images.detach().requires_grad_())
        inner = [output for output in tensors_in([maps, raw]) if output.ndim == 4 and output.requires_grad]
        gradients = fisher_gradients(raw, inner, loss, seeded)
    by_size = defaultdict(list)
    for energy in (gradient.square().sum(1) for gradient in gradients):
        by_size[energy.shape[1:]].append(energy / energy.mean().clamp(min=1e-30))
    return {size: _emphasis(torch.stack(energies).mean(0)) for size, energies in by_size.items()}


class Importance:
    """What dropping a channel costs once its readers are refitted: only what the other channels cannot stand in for."""

    def __init__(self, teacher: FusedModel, batches: Iterable[Tensor], loss: Loss, seeded: torch.Generator) -> None:
        # For each convolution's input: the covariance of its channels, that of their gradients, and the Fisher
        # information of a gate on each channel.
        self._sums: dict[str, list[Any]] = {}
        inputs: dict[str, Tensor] = {}

        def keep(name: str, conv: Any, arguments: tuple[Tensor]) -> Tensor:
            inputs[name] = arguments[0].view_as(arguments[0])  # a tensor of its own gets this reader's gradient alone
            return inputs[name]

        hooks = [unit.conv.register_forward_pre_hook(partial(keep, name)) for name, unit in teacher.units.items()]
        for images in batches:
            with torch.enable_grad():
                with teacher.arithmetic.mixed():
                    raw = teacher.outputs(images.detach().requires_grad_())[-1]
                gradients = fisher_gradients(raw, list(inputs.values()), loss, seeded)
            for (name, x), gradient in zip(inputs.items(), gradients, strict=True):
                figures = self._figures(x.detach().float(), gradient)
                self._sums[name] = [a + b for a, b in zip(self._sums.get(name, [0] * 3), figures, strict=True)]
        for hook in hooks:
            hook.remove()

    @staticmethod
    def _figures(x: Tensor, gradient: Tensor) -> list[Tensor]:
        gates = ((x - x.mean((0, 2, 3), keepdim=True)) * gradient).sum((2, 3)).square().sum(0)
        x, gradient = (side.movedim(1, -1).flatten(0, 2) for side in (x, gradient))
        weights = _emphasis(gradient.square().sum(1))[:, None]
        x = (x - (weights * x).sum(0) / weights.sum()) * (weights / weights.sum()).sqrt()
        return [x.T @ x, gradient.T @ gradient, gates]

    def rank(self, makers: Sequence[str], taps: Sequence[Tap]) -> Ranking:
        """Drops channels one by one, as Optimal Brain Surgeon does weights, for all their readers at once."""
        each = [(self._sums[tap.reader], tap.lanes) for tap in taps]
        covariance, pull = (torch.stack([sums[n][lanes, lanes] for sums, lanes in each]).cpu().double() for n in (0, 1))
        variance = covariance.diagonal(0, 1, 2)
        # Errors at neighbouring places add up, which only the gates show. So they set each tap's scale.
        gates = torch.stack([sums[2][lanes].sum() for sums, lanes in each]).cpu().double()
        pull *= (gates / (pull.diagonal(0, 1, 2) * variance).sum(1).clamp(min=1e-300))[:, None, None]
        precision = (
            covariance + torch.diag_embed(1e-3 * (variance + variance.mean(1, keepdim=True)) + 1e-12)
        ).inverse()
        is_gone, order, harm = torch.zeros(variance.shape[1], dtype=torch.bool), [], []
        for _ in range(len(is_gone)):
            costs = (pull.diagonal(0, 1, 2) / precision.diagonal(0, 1, 2)).sum(0).masked_fill(is_gone, torch.inf)
            lane = int(costs.argmin())
            is_gone[lane] = True
            order.append(lane)
            harm.append(float(costs[lane]))
            # The others take over this channel's part, in the shares of its regression on them.
            shares = -precision[:, :, lane, None] / precision[:, lane, lane, None, None]
            pull.baddbmm_(shares, pull[:, lane, None].clone())
            pull.baddbmm_(pull[:, :, lane, None].clone(), shares.mT)
            precision.baddbmm_(shares, precision[:, lane, None].clone())
        return Ranking(torch.tensor(order), torch.tensor(harm, dtype=torch.float64))
