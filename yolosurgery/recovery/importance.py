"""Which positions and channels inside the teacher matter to its detections, by their Fisher information.

Near the teacher's outputs, the distillation loss is about ½·δᵀ·H·δ for a change δ in them. With J as the Jacobian of
the outputs with respect to some inner tensor, Jᵀ·H·J is that tensor's Fisher information (the Gauss-Newton matrix).
H is taken to be diagonal. Backpropagating √H times random signs then gives a gradient g with E[g·gᵀ] = Jᵀ·H·J, from
one backward pass and with no labels.

The refit samples positions by this measure, and `--prune` ranks channels and bottlenecks by it, as in Optimal Brain
Surgeon.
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
from yolosurgery.rewrites.pruning_planner import Ranking
from yolosurgery.rewrites.pruning_space import MIN_BOTTLENECKS, Consumer, find_bottleneck_stacks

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
    raw_outputs = loss.keep_foreground(raw_outputs)
    targets = [output.detach().float() for output in raw_outputs]
    signs = [_random_signs(target, generator) for target in targets]
    perturbed = [
        (target + _LOGIT_PERTURBATION * sign).requires_grad_() for target, sign in zip(targets, signs, strict=True)
    ]
    # The loss's slope is zero at the targets, so its slope here, over the perturbation, is its curvature.
    slopes = torch.autograd.grad(loss(perturbed, targets), perturbed)
    directions = [(slope.abs() / _LOGIT_PERTURBATION).sqrt() * sign for slope, sign in zip(slopes, signs, strict=True)]
    gradients = torch.autograd.grad(raw_outputs, inner_tensors, directions, materialize_grads=True)
    return [gradient.nan_to_num(0, 0, 0) for gradient in gradients]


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
        maps = [tensor for tensor in tensors_in(outputs[:-1]) if tensor.ndim == 4 and tensor.requires_grad]
        gradients = fisher_gradients(outputs[-1], maps, loss, generator)
    by_size = defaultdict(list)
    for gradient in gradients:
        fisher = torch.linalg.vector_norm(gradient, dim=1, dtype=torch.float32).square()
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
        """Return the statistics of some channels, in fp64 on the CPU, with `gate_fisher` summed over them."""
        parts = self.covariance[channels, channels], self.fisher[channels, channels], self.gate_fisher[channels].sum()
        return _InputStats(*(part.cpu().double() for part in parts))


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


def _scale_fisher(stats: _InputStats) -> Tensor:
    """Return the Fisher matrix, scaled to what the gates show. Only they see that neighbouring errors add up."""
    cost_if_independent = (stats.fisher.diagonal() * stats.covariance.diagonal()).sum().clamp(min=1e-300)
    return stats.fisher * (stats.gate_fisher / cost_if_independent)


def _damped(covariance: Tensor) -> Tensor:
    variance = covariance.diagonal()
    return covariance + torch.diag(_COVARIANCE_DAMPING * (variance + variance.mean()) + 1e-12)


class FisherImportance:
    """Estimates how much the loss grows if channels or bottlenecks are removed, and their consumers are refitted.

    Only the part that the remaining channels cannot predict is lost. The constructor runs the teacher on `batches`. It
    measures the input of each convolution, and that of each bottleneck beside the output of its block's last.
    """

    knows_bottlenecks = True

    def __init__(
        self, teacher: FusedModel, batches: Iterable[Tensor], loss: DistillationLoss, generator: torch.Generator
    ) -> None:
        self._stats: dict[str, _InputStats] = {}  # by the name of a convolution or of a bottleneck
        stacks = find_bottleneck_stacks(teacher.unfused)
        stack_of = {
            f"{name}.{index}": name for name, stack in stacks.items() for index in range(MIN_BOTTLENECKS, len(stack))
        }
        measured: dict[str, Tensor] = {}  # the inputs of convolutions, and the outputs of stacks of bottlenecks
        bottleneck_inputs: dict[str, Tensor] = {}

        def capture_input(name: str, conv: Any, arguments: tuple[Tensor]) -> Tensor:
            # A view is a separate node in the autograd graph, so it gets the gradient of this consumer alone.
            measured[name] = arguments[0].view_as(arguments[0])
            return measured[name]

        def capture_output(name: str, stack: Any, arguments: Any, output: Tensor) -> None:
            measured[name] = output

        def capture_bottleneck_input(name: str, bottleneck: Any, arguments: tuple[Tensor]) -> None:
            bottleneck_inputs[name] = arguments[0].detach()

        module = teacher.root.get_submodule
        with ExitStack() as hooks:
            for name, fused in teacher.convs.items():
                hooks.enter_context(fused.conv.register_forward_pre_hook(partial(capture_input, name)))
            for name in stacks:
                hooks.enter_context(module(name).register_forward_hook(partial(capture_output, name)))
            for name in stack_of:
                hooks.enter_context(module(name).register_forward_pre_hook(partial(capture_bottleneck_input, name)))
            for images in batches:
                with torch.enable_grad():
                    with teacher.arithmetic.autocast():
                        raw_outputs = teacher.layer_outputs(images.detach().requires_grad_())[-1]
                    gradients = fisher_gradients(raw_outputs, list(measured.values()), loss, generator)
                gradient_of = dict(zip(measured, gradients, strict=True))
                for name in measured.keys() & teacher.convs.keys():
                    self._add(name, measured[name], gradient_of[name])
                for name, stack in stack_of.items():
                    both = torch.cat([measured[stack], bottleneck_inputs[name]], 1)
                    self._add(name, both, torch.cat([gradient_of[stack], torch.zeros_like(gradient_of[stack])], 1))

    def _add(self, name: str, x: Tensor, gradient: Tensor) -> None:
        stats = _measure_input(x.detach().float(), gradient.float())
        self._stats[name] = self._stats[name].add(stats) if name in self._stats else stats

    def rank_channels(self, producers: Sequence[str], consumers: Sequence[Consumer]) -> Ranking:
        """Rank a set of channels by removing them one by one, as Optimal Brain Surgeon does weights.

        `consumers` say where those channels lie in their inputs, and all of them count at once.
        """
        stats = [self._stats[consumer.name].select(consumer.channels) for consumer in consumers]
        precision = torch.stack([_damped(each.covariance) for each in stats]).inverse()
        return _eliminate_greedily(precision, torch.stack([_scale_fisher(each) for each in stats]))

    def cost_of_depth(self, stack: str, depth: int) -> float:
        """Return the cost of the part of a stack's output that its first `depth` bottlenecks' output cannot predict."""
        stats = self._stats.get(f"{stack}.{depth}")
        if stats is None:  # it keeps them all
            return 0.0
        width = len(stats.covariance) // 2
        output = stats.select(slice(width))
        kept = stats.select(slice(width, None))
        cross_covariance = stats.covariance[width:, :width].cpu().double()
        explained = cross_covariance.T @ torch.linalg.solve(_damped(kept.covariance), cross_covariance)
        return float((_scale_fisher(output) * (output.covariance - explained)).sum())
