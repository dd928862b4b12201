"""Which positions and channels inside the teacher matter to its detections, by their Fisher information.

Near the teacher's outputs, the distillation loss is about ½·δᵀ·H·δ for a change δ in them. With J as the Jacobian of
the outputs with respect to some inner tensor, Jᵀ·H·J is that tensor's Fisher information (the Gauss-Newton matrix).
H is taken to be diagonal. Backpropagating √H times random signs then gives a gradient g with E[g·gᵀ] = Jᵀ·H·J, from
one backward pass and with no labels.

The refit samples positions by this measure, and `--prune` ranks channels by it, as in Optimal Brain Surgeon.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yolosurgery.nn.block import tensors_in
from yolosurgery.recovery.fused_model import FusedModel
from yolosurgery.recovery.loss import DistillationLoss
from yolosurgery.rewrites.pruning_planner import Consumer, Ranking

# For each height and width of feature map, how much each position matters: (batch, height, width).
Saliency = Mapping[torch.Size, Tensor]

_LOGIT_PERTURBATION = 0.3  # the finite difference from which H is estimated
_WEIGHT_FLOOR = 0.1  # added to the weights of all positions, whose mean is 1 before that
_COVARIANCE_DAMPING = 1e-3


def _random_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randint(2, like.shape, generator=generator, dtype=torch.int8).to(like) * 2 - 1


def fisher_gradients(
    raw_outputs: Sequence[Tensor], inner_tensors: Sequence[Tensor], loss: DistillationLoss, generator: torch.Generator
) -> list[Tensor]:
    """Return a random gradient for each of `inner_tensors`, whose square estimates its Fisher information.

    `raw_outputs` are the head's, with their autograd graph. Values that are not finite become zero.
    """
    targets = [output.detach().float() for output in raw_outputs]
    signs = [_random_signs(target, generator) for target in targets]
    perturbed = [
        (target + _LOGIT_PERTURBATION * sign).requires_grad_() for target, sign in zip(targets, signs, strict=True)
    ]
    # The loss's slope is zero at the targets, so its slope here, over the perturbation, is its curvature.
    slopes = torch.autograd.grad(loss(perturbed, targets), perturbed)
    directions = [(slope.abs() / _LOGIT_PERTURBATION).sqrt() * sign for slope, sign in zip(slopes, signs, strict=True)]
    gradients = torch.autograd.grad(raw_outputs, inner_tensors, directions, materialize_grads=True)
    return [gradient.float().nan_to_num(0, 0, 0) for gradient in gradients]


def _position_weights(fisher: Tensor) -> Tensor:
    """Turn each position's Fisher information into a weight. The root and the floor stop a few objects dominating."""
    root = fisher.sqrt()
    return root / root.mean().clamp(min=1e-30) + _WEIGHT_FLOOR


def compute_saliency(
    teacher: FusedModel, images: Tensor, loss: DistillationLoss, generator: torch.Generator
) -> Saliency:
    """Return how much each position matters for one batch, averaged over the layer outputs of each size."""
    with torch.enable_grad():
        with teacher.arithmetic.autocast():
            # The teacher's weights are frozen, so it is the images that make autograd record a graph.
            outputs = teacher.layer_outputs(images.detach().requires_grad_())
        maps = [tensor for tensor in tensors_in(outputs) if tensor.ndim == 4 and tensor.requires_grad]
        gradients = fisher_gradients(outputs[-1], maps, loss, generator)
    by_size = defaultdict(list)
    for gradient in gradients:
        fisher = gradient.square().sum(1)
        by_size[fisher.shape[1:]].append(fisher / fisher.mean().clamp(min=1e-30))
    return {size: _position_weights(torch.stack(layers).mean(0)) for size, layers in by_size.items()}


class _InputStats(NamedTuple):
    """The statistics of one convolution's input channels, summed over batches."""

    covariance: Tensor  # (channels, channels), with each position weighted by how much it matters
    fisher: Tensor  # (channels, channels): the second moment of the gradients, one position at a time
    gate_fisher: Tensor  # (channels,): the Fisher information of a gate that scales a whole centred channel

    def add(self, batch: "_InputStats") -> "_InputStats":
        """Return the sums with one more batch."""
        return _InputStats(*(total + value for total, value in zip(self, batch, strict=True)))

    def select(self, channels: slice) -> "_InputStats":
        """Return the statistics of some channels, with `gate_fisher` summed over them."""
        return _InputStats(
            self.covariance[channels, channels], self.fisher[channels, channels], self.gate_fisher[channels].sum()
        )


def _measure_input(x: Tensor, gradient: Tensor) -> _InputStats:
    """Measure one batch of a convolution's input and its gradient, both (batch, channels, height, width)."""
    gate_gradients = ((x - x.mean((0, 2, 3), keepdim=True)) * gradient).sum((2, 3))  # (batch, channels)
    rows = x.movedim(1, -1).flatten(0, 2)  # (positions, channels)
    gradient_rows = gradient.movedim(1, -1).flatten(0, 2)
    weights = _position_weights(gradient_rows.square().sum(1))[:, None]
    mean = (weights * rows).sum(0) / weights.sum()
    rows = (rows - mean) * (weights / weights.sum()).sqrt()
    return _InputStats(
        covariance=rows.T @ rows, fisher=gradient_rows.T @ gradient_rows, gate_fisher=gate_gradients.square().sum(0)
    )


def _eliminate_greedily(precision: Tensor, fisher: Tensor) -> Ranking:
    """Remove the cheapest channel again and again. Both arguments are (consumers, channels, channels), and overwritten.

    `precision` is the inverse covariance, so 1 / precision[j, j] is the variance of channel j that a regression on the
    others leaves unexplained. That times fisher[j, j], summed over the consumers, is the cost of removing j.
    """
    channel_count = precision.shape[1]
    is_removed = torch.zeros(channel_count, dtype=torch.bool)
    order = []
    removal_costs = []
    for _ in range(channel_count):
        costs = (fisher.diagonal(0, 1, 2) / precision.diagonal(0, 1, 2)).sum(0).masked_fill(is_removed, torch.inf)
        channel = int(costs.argmin())
        is_removed[channel] = True
        order.append(channel)
        removal_costs.append(float(costs[channel]))
        # The other channels now stand in for this one, by its regression coefficients on them. So they inherit its
        # gradient, in the rows and the columns of `fisher`, and it drops out of `precision` by a Schur complement.
        coefficients = -precision[:, :, channel, None] / precision[:, channel, channel, None, None]
        fisher.baddbmm_(coefficients, fisher[:, channel, None].clone())
        fisher.baddbmm_(fisher[:, :, channel, None].clone(), coefficients.mT)
        precision.baddbmm_(coefficients, precision[:, channel, None].clone())
    return Ranking(torch.tensor(order), torch.tensor(removal_costs, dtype=torch.float64))


class ChannelImportance:
    """Ranks channels for pruning, by how much the loss grows if a channel is removed and its consumers are refitted.

    Only the part of a channel that the other channels cannot predict is lost. The constructor runs the teacher on
    `batches`, and measures the input of each of its convolutions.
    """

    def __init__(
        self, teacher: FusedModel, batches: Iterable[Tensor], loss: DistillationLoss, generator: torch.Generator
    ) -> None:
        self._stats: dict[str, _InputStats] = {}
        inputs: dict[str, Tensor] = {}

        def capture_input(name: str, conv: Any, arguments: tuple[Tensor]) -> Tensor:
            # A view is a separate node in the autograd graph, so it gets the gradient of this consumer alone.
            inputs[name] = arguments[0].view_as(arguments[0])
            return inputs[name]

        with ExitStack() as hooks:
            for name, fused in teacher.convs.items():
                hooks.enter_context(fused.conv.register_forward_pre_hook(partial(capture_input, name)))
            for images in batches:
                with torch.enable_grad():
                    with teacher.arithmetic.autocast():
                        raw_outputs = teacher.layer_outputs(images.detach().requires_grad_())[-1]
                    gradients = fisher_gradients(raw_outputs, list(inputs.values()), loss, generator)
                for (name, x), gradient in zip(inputs.items(), gradients, strict=True):
                    stats = _measure_input(x.detach().float(), gradient)
                    self._stats[name] = self._stats[name].add(stats) if name in self._stats else stats

    def rank(self, producers: Sequence[str], taps: Sequence[Consumer]) -> Ranking:
        """Rank a set of channels by removing them one by one, as Optimal Brain Surgeon does weights.

        `taps` says where those channels lie in the input of each of their consumers, and all consumers count at once.
        `producers` is part of the `ChannelRanker` signature, and is not needed here.
        """
        consumers = [self._stats[tap.name].select(tap.channels) for tap in taps]
        covariance = torch.stack([stats.covariance for stats in consumers]).cpu().double()
        fisher = torch.stack([stats.fisher for stats in consumers]).cpu().double()
        gate_fisher = torch.stack([stats.gate_fisher for stats in consumers]).cpu().double()
        variance = covariance.diagonal(0, 1, 2)  # (consumers, channels)

        # Errors at neighbouring positions add up, which only the gates show. So they set each consumer's scale.
        cost_if_independent = (fisher.diagonal(0, 1, 2) * variance).sum(1).clamp(min=1e-300)
        fisher *= (gate_fisher / cost_if_independent)[:, None, None]

        damping = _COVARIANCE_DAMPING * (variance + variance.mean(1, keepdim=True)) + 1e-12
        precision = (covariance + torch.diag_embed(damping)).inverse()
        return _eliminate_greedily(precision, fisher)
