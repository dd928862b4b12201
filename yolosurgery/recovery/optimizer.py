"""The optimizer for distillation: Shampoo on the outputs of each convolution, over whitened inputs.

With G as a convolution's gradient after Nesterov momentum, a matrix of (outputs, taps × inputs) for each group, the
update is

    W ← W − learning rate · P · G · C⁻¹

- C is the covariance of the convolution's input patches, so C⁻¹ whitens the inputs, as in K-FAC. It is approximated by
  the Kronecker product of a covariance between taps and one between channels, which `measure_activations` estimates.
- P is Shampoo's left preconditioner: the inverse square root of a moving average of G·C⁻¹·Gᵀ.

P is scaled so that a step changes each output channel by about the learning rate times that channel's standard
deviation. So one learning rate suits every layer of every model, however its weights are scaled. Biases, and the
parameters of linear layers and attention, are normalised as in Adam.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yolosurgery.nn.precision import to_fp64
from yolosurgery.recovery.fused_model import ChannelStats, FusedConv, FusedModel, Positions
from yolosurgery.recovery.precision import Arithmetic

_MOMENTUM = 0.8
_SECOND_MOMENT_WEIGHT = 0.01  # of each new squared gradient in its moving average: Adam's 1 − β₂
_INPUT_DAMPING = 0.02  # as a fraction of each input's variance
_EIGENVALUE_DAMPING = 1e-3  # as a fraction of the mean eigenvalue
_VARIANCE_FLOOR = 0.1  # this fraction of the mean variance is added to each channel's, for those that barely vary
_PRECONDITIONER_INTERVAL = 10  # steps between two updates of P. It is also updated on each of the first this many
_CLIP_RATIO = 1.5  # the gradient norm is clipped to this many times its moving average
_POSITIONS_PER_BATCH = 256  # for the input covariances


class ActivationStats(NamedTuple):
    """The statistics of one fused convolution's output and input."""

    output: ChannelStats
    input_mean: Tensor  # (groups, 1, inputs). Zero if the convolution has no bias, since it cannot then be centred
    channel_covariance: Tensor  # (groups, inputs, inputs)
    tap_covariance: Tensor  # (taps, taps), up to a constant factor


class _BatchMoments(NamedTuple):
    """What one batch contributes to `ActivationStats`, in a form that can be averaged."""

    output_mean: Tensor
    output_mean_square: Tensor
    input_mean: Tensor
    channel_covariance: Tensor
    tap_covariance: Tensor


def _random_positions(maps: Tensor, generator: torch.Generator) -> Positions:
    def draw(limit: int) -> Tensor:
        return torch.randint(limit, (_POSITIONS_PER_BATCH,), generator=generator).to(maps.device)

    batch, _, height, width = maps.shape
    return Positions(draw(batch), draw(height), draw(width))


def _batch_moments(fused: FusedConv, x: Tensor, output: Tensor, positions: Positions) -> _BatchMoments:
    """Measure the input `x` at `positions`, and the output everywhere."""
    inputs = fused.conv.weight.shape[1]
    patches = (
        fused.extract_patches(x, positions).float().unflatten(2, (-1, inputs))
    )  # (groups, positions, taps, inputs)
    input_mean = patches.mean((1, 2))[:, None]
    if fused.conv.bias is None:
        input_mean.zero_()
    by_channel = patches.flatten(1, 2) - input_mean  # (groups, positions × taps, inputs)
    by_tap = by_channel.view(patches.shape).movedim(2, 0).flatten(1)  # (taps, groups × positions × inputs)
    output_rows = output.movedim(1, -1).flatten(0, 2).float()
    return _BatchMoments(
        output_mean=output_rows.mean(0),
        output_mean_square=output_rows.square().mean(0),
        input_mean=input_mean,
        channel_covariance=by_channel.mT @ by_channel / by_channel.shape[1],
        tap_covariance=by_tap @ by_tap.T,
    )


def _average_moments(batches: Sequence[_BatchMoments]) -> ActivationStats:
    mean = _BatchMoments(*(torch.stack(values).mean(0) for values in zip(*batches, strict=True)))
    output_variance = (mean.output_mean_square - mean.output_mean**2).clamp(min=0)
    return ActivationStats(
        output=ChannelStats(mean.output_mean, output_variance),
        input_mean=mean.input_mean,
        channel_covariance=mean.channel_covariance,
        tap_covariance=mean.tap_covariance,
    )


@torch.no_grad()
def measure_activations(
    model: FusedModel, batches: Iterable[Tensor], generator: torch.Generator
) -> dict[str, ActivationStats]:
    """Run the model on batches of images, and return the statistics of each fused convolution by its name."""
    moments: dict[str, list[_BatchMoments]] = {name: [] for name in model.convs}

    def record(name: str, conv: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        positions = _random_positions(output, generator)
        with model.arithmetic.autocast(enabled=False):
            moments[name].append(_batch_moments(model.convs[name], inputs[0], output, positions))

    with ExitStack() as hooks, model.arithmetic.autocast():
        for name, fused in model.convs.items():
            hooks.enter_context(fused.conv.register_forward_hook(partial(record, name)))
        for images in batches:
            model.layer_outputs(images)
    return {name: _average_moments(of_each_batch) for name, of_each_batch in moments.items()}


def _damped_inverse(covariance: Tensor) -> Tensor:
    """Invert a covariance matrix, or a batch of them, after adding a little to its diagonal."""
    variance = covariance.diagonal(0, -2, -1)
    damping = _INPUT_DAMPING * (variance + _VARIANCE_FLOOR * variance.mean(-1, keepdim=True)) + 1e-12
    return to_fp64(covariance + torch.diag_embed(damping)).inverse().float().to(covariance.device)


def _inverse_square_root(matrices: Tensor) -> Tensor:
    """Return the damped inverse square roots of a batch of symmetric matrices, up to one common factor."""
    eigenvalues, eigenvectors = torch.linalg.eigh(to_fp64(matrices))  # in fp32 it can fail on a matrix of low rank
    relative_eigenvalues = eigenvalues.clamp(min=0) / eigenvalues.mean().clamp(min=1e-300)
    gains = (relative_eigenvalues + _EIGENVALUE_DAMPING).rsqrt().float()
    eigenvectors = eigenvectors.float()
    return ((eigenvectors * gains[:, None]) @ eigenvectors.mT).to(matrices.device)


class _BiasUpdate(NamedTuple):
    """The two forms of a bias's gradient that its convolution's update needs."""

    gradient: Tensor  # after Nesterov momentum
    direction: Tensor  # Adam's normalised step, which is taken in standard deviations of the output


class _ConvUpdater:
    """The preconditioners of one fused convolution, and the update that applies them."""

    def __init__(self, fused: FusedConv, arithmetic: Arithmetic) -> None:
        self.conv = fused.conv
        self._fused = fused
        self._arithmetic = arithmetic
        self._gram_average = torch.zeros(())  # of G·C⁻¹·Gᵀ. It becomes (groups, outputs, outputs)

    def adapt(self, stats: ActivationStats) -> None:
        """Set the input whitening and the output scale from new statistics."""
        variance = stats.output.variance
        floored_variance = variance + _VARIANCE_FLOOR * variance.mean()
        self._output_std = floored_variance.sqrt().view(self.conv.groups, -1, 1)  # (groups, outputs, 1)
        taps = len(stats.tap_covariance)
        self._patch_mean = stats.input_mean.repeat(1, 1, taps)  # (groups, 1, taps × inputs)
        self._channel_inverse = _damped_inverse(stats.channel_covariance)
        self._tap_inverse: Tensor | None = None
        if taps > 1:
            # The channels' factor carries the scale, so this one is normalised to a mean variance of 1.
            normalised = stats.tap_covariance * taps / stats.tap_covariance.trace().clamp(min=1e-30)
            self._tap_inverse = _damped_inverse(normalised)

    def _whiten(self, gradient: Tensor) -> Tensor:
        """Return G·C⁻¹, applying one Kronecker factor at a time. Both are (groups, outputs, taps × inputs)."""
        groups, outputs, _ = gradient.shape
        inputs = self._channel_inverse.shape[1]
        whitened = gradient.reshape(groups, -1, inputs) @ self._channel_inverse
        if self._tap_inverse is not None:
            whitened = self._tap_inverse @ whitened.view(groups * outputs, len(self._tap_inverse), -1)
        return whitened.view(gradient.shape)

    def _update_preconditioner(self, gram: Tensor) -> None:
        """Recompute P from this step's G·C⁻¹·Gᵀ, which is (groups, outputs, outputs).

        The work is done in units of each output's standard deviation, and P is scaled so that this step has an RMS of
        one such unit.
        """
        std = self._output_std
        gram = gram * std * std.mT
        self._gram_average = 0.8 * self._gram_average + 0.2 * gram
        inverse_root = _inverse_square_root(self._gram_average)
        step_energy = ((inverse_root @ gram) * inverse_root).sum()  # the trace of root · gram · root
        step_rms = step_energy.div(std.numel()).clamp(min=0).sqrt()
        self._preconditioner = inverse_root * std * std.mT / (step_rms + 1e-20)
        if self._arithmetic.half_dtype == torch.bfloat16:  # fp16 lacks the range
            self._preconditioner = self._preconditioner.bfloat16()

    def step(
        self, learning_rate: float, gradient: Tensor, bias: _BiasUpdate | None, updates_preconditioner: bool
    ) -> None:
        """Update the convolution's weight, whose gradient is given, and its bias if it has one."""
        gradient = self._fused.to_matrix(gradient)
        if bias is not None:  # take the gradient with respect to centred inputs
            gradient = gradient.baddbmm(bias.gradient.view_as(self._output_std), self._patch_mean, alpha=-1)
        whitened = self._whiten(gradient)
        if updates_preconditioner:
            self._update_preconditioner(whitened @ gradient.mT)
        weight_step = (self._preconditioner @ whitened.to(self._preconditioner.dtype)).float()
        self.conv.weight.sub_(self._fused.to_kernel(weight_step), alpha=learning_rate)
        if bias is not None:
            bias_step = bias.direction.view_as(self._output_std) * self._output_std
            # Cancel what the weight's step does to the mean output, so that only the bias's gradient moves that.
            bias_step = bias_step.baddbmm(weight_step, self._patch_mean.mT, alpha=-1)
            self.conv.bias.sub_(bias_step.flatten(), alpha=learning_rate)


class ShampooOptimizer:
    """Updates the trainable `parameters` of a fused model. Call `adapt` before the first step."""

    def __init__(self, model: FusedModel) -> None:
        self.parameters: list[Any] = [parameter for parameter in model.root.parameters() if parameter.requires_grad]
        self._updaters = {name: _ConvUpdater(fused, model.arithmetic) for name, fused in model.convs.items()}
        self._momenta = {parameter: torch.zeros_like(parameter) for parameter in self.parameters}
        conv_weights = {fused.conv.weight for fused in model.convs.values()}
        self._second_moments = {
            parameter: torch.zeros_like(parameter) for parameter in self.parameters if parameter not in conv_weights
        }
        self._step_count = 0
        self._average_norm = math.inf  # of the clipped gradients

    def adapt(self, stats: Mapping[str, ActivationStats]) -> None:
        """Fit each convolution's input whitening and step size to the result of `measure_activations`."""
        for name, updater in self._updaters.items():
            updater.adapt(stats[name])

    def _clip_norm(self, norm: float) -> float:
        """Return the norm to scale this step's gradient to, and add it to the moving average."""
        clipped = min(norm, _CLIP_RATIO * self._average_norm) or 1e-30
        self._average_norm = 0.9 * self._average_norm + 0.1 * clipped if self._step_count else clipped
        return clipped

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], learning_rate: float, loss_scale: float = 1) -> bool:
        """Update the parameters and return True, or return False and change nothing if a gradient is not finite.

        `gradients` are in the order of `parameters`, and `loss_scale` times the true ones. They are overwritten.
        """
        norm = float(torch.stack([gradient.norm() for gradient in gradients]).norm()) / loss_scale
        if not math.isfinite(norm):
            return False
        gradient_scale = self._clip_norm(norm) / max(norm, 1e-30) / loss_scale
        self._step_count += 1

        nesterov_gradients = {}
        adam_directions = {}
        second_moment_weight = max(_SECOND_MOMENT_WEIGHT, 1 / self._step_count)  # a plain mean over the first steps
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            gradient.mul_(gradient_scale)
            momentum = self._momenta[parameter].lerp_(gradient, 1 - _MOMENTUM)
            if parameter in self._second_moments:
                second_moment = self._second_moments[parameter].lerp_(gradient.square(), second_moment_weight)
                adam_directions[parameter] = momentum / (second_moment.sqrt() + 1e-20)
            nesterov_gradients[parameter] = gradient.lerp_(momentum, _MOMENTUM)

        is_early = self._step_count <= _PRECONDITIONER_INTERVAL
        updates_preconditioner = is_early or self._step_count % _PRECONDITIONER_INTERVAL == 0
        for updater in self._updaters.values():
            conv = updater.conv
            bias = None
            if conv.bias is not None:
                bias = _BiasUpdate(nesterov_gradients[conv.bias], adam_directions.pop(conv.bias))
            updater.step(learning_rate, nesterov_gradients[conv.weight], bias, updates_preconditioner)

        # What is left belongs to no fused convolution, as in linear layers and attention.
        for parameter, direction in adam_directions.items():
            parameter_rms = parameter.square().mean().sqrt()
            parameter.sub_(direction * parameter_rms, alpha=learning_rate)
        return True
