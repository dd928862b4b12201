"""Fitting one convolution to its target outputs, by weighted least squares.

With xᵢ as the input patch at position i, wᵢ as its weight and zᵢ as the target before the activation, a ridge
regression first minimises

    Σᵢ wᵢ·‖W·xᵢ + b − zᵢ‖²  +  Σⱼ λⱼ·‖Wⱼ − Pⱼ‖²

where j runs over the columns of W, and λⱼ is a small fraction of the variance of input j. The penalty pulls towards a
prior P and not towards zero. P is the current weights, with the best gain on each input channel.

What matters in the end is the output after the activation, and the student's activation may not be the teacher's. So a
few Gauss-Newton iterations with momentum then reduce the error after it. They all reuse the ridge regression's Cholesky
factor in place of the true Gauss-Newton matrix, which would differ for each output channel and each iteration.

Each group of a grouped convolution is a separate problem, and they are solved as one batch.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.nn.activations import IDENTITY, Activation
from yolosurgery.nn.block import Block
from yolosurgery.nn.precision import to_fp64
from yolosurgery.recovery.fused_model import FusedConv
from yolosurgery.recovery.precision import Arithmetic

_RIDGE = 1e-2  # as a fraction of each input's variance
_VARIANCE_FLOOR = 0.05  # this fraction of the mean variance is added to each input's, for those that barely vary
_PRIOR_RIDGE = 1e-3  # pulls the prior's gains towards 1
_GAUSS_NEWTON_ITERATIONS = 6
_MOMENTUM = 0.6
_MIN_SLOPE_RMS = 0.3  # limits the step of a channel whose activation is flat nearly everywhere

_HOMOGENEOUS_ACTIVATIONS = ("ReLU", "LeakyReLU")  # act(g·x) = g·act(x) for any g ≥ 0
_SHIFT_GRID = (-2, 4, 31)  # the first and the last shift to try before such an activation, and their number
_POSITIONS_FOR_SHIFT_SEARCH = 2048
_POSITIONS_FOR_ACTIVATION_CHECK = 256
_GRAM_BLOCK_COLUMNS = 256


class RegressionTarget(NamedTuple):
    """What a convolution should output at the sampled positions. Both tensors are (positions, channels)."""

    pre_activation: Tensor  # a good guess at what should go into the activation
    post_activation: Tensor  # what should come out, up to a constant, which the next convolution's fit absorbs


class _Affine(NamedTuple):
    """A gain and an offset for each channel."""

    gain: Tensor
    offset: Tensor


def _split_groups(values: Tensor, groups: int) -> Tensor:
    """Reshape (positions, channels) to (groups, positions, outputs)."""
    return values.unflatten(1, (groups, -1)).movedim(1, 0)


def _activation_fits(act: Block, target: RegressionTarget) -> bool:
    """Return whether `act` already maps the one target to the other, as it does if the teacher has the same."""
    head = slice(_POSITIONS_FOR_ACTIVATION_CHECK)
    return torch.allclose(act(target.pre_activation[head].clone()), target.post_activation[head], rtol=0.02)


def _match_activation(act: Block, target: RegressionTarget) -> _Affine:
    """Find, for each channel, the affine map of its input under which a ReLU comes closest to the teacher's activation.

    This is a grid search over the shift s. For each s, the best gain g in g·act(z + s) is a one-dimensional regression,
    and g·act(z + s) equals act(g·z + g·s).
    """
    step = len(target.pre_activation) // _POSITIONS_FOR_SHIFT_SEARCH + 1
    inputs = target.pre_activation[::step]
    wanted = target.post_activation[::step]
    wanted = wanted - wanted.mean(0)

    explained_variances = []
    gains = []
    offsets = []
    for shift in torch.linspace(*_SHIFT_GRID).tolist():
        activated = act(inputs + shift)
        activated = activated - activated.mean(0)
        covariance = (activated * wanted).mean(0).clamp(min=0)
        gain = covariance / activated.square().mean(0).clamp(min=1e-12)
        explained_variances.append(gain * covariance)
        gains.append(gain)
        offsets.append(gain * shift)

    best_shift = torch.stack(explained_variances).argmax(0, keepdim=True)  # (1, channels)

    def at_best_shift(values: list[Tensor]) -> Tensor:
        return torch.stack(values).gather(0, best_shift)[0]

    explains_something = at_best_shift(explained_variances) > 0
    return _Affine(at_best_shift(gains).where(explains_something, 1), at_best_shift(offsets))


def _fit_prior(weight: Tensor, covariance: Tensor, cross_covariance: Tensor, taps: int) -> Tensor:
    """Return `weight` with the least-squares gain on each input channel, since earlier fits may have rescaled those.

    `covariance` is that of the patches. `cross_covariance` is between the targets and the patches, shaped as `weight`.
    """
    groups, _, patch_size = weight.shape
    inputs = patch_size // taps
    # The normal equations for one gain on each column of the weight, summed over the taps of each channel.
    normal_matrix = to_fp64(((weight.mT @ weight) * covariance).view(groups, taps, inputs, taps, inputs).sum((1, 3)))
    right_side = to_fp64((weight * cross_covariance).sum(1).view(groups, taps, inputs).sum(1))
    ridge = _PRIOR_RIDGE * normal_matrix.diagonal(0, 1, 2) + 1e-12
    gains = torch.linalg.solve(normal_matrix + torch.diag_embed(ridge), right_side + ridge).float().to(weight.device)
    return weight * gains.repeat(1, taps)[:, None]


def _gram_matrix(design: Tensor) -> Tensor:
    """Return `design.mT @ design`. It is symmetric, so only the blocks on and above the diagonal are computed."""
    groups, _, columns = design.shape
    gram = design.new_empty(groups, columns, columns)
    for start in range(0, columns, _GRAM_BLOCK_COLUMNS):
        block = slice(start, start + _GRAM_BLOCK_COLUMNS)
        rows = design[:, :, block].mT @ design[:, :, start:]
        gram[:, block, start:] = rows
        gram[:, start:, block] = rows.mT
    return gram


class _Solution(NamedTuple):
    """An affine map of centred patches."""

    weight: Tensor  # (groups, outputs, taps × inputs)
    bias: Tensor  # (groups, 1, outputs)


class _LeastSquares:
    """One convolution's weighted patches, with the Cholesky factor that both stages of the fit use.

    Its methods take targets of (groups, positions, outputs).
    """

    def __init__(self, patches: Tensor, position_weights: Tensor) -> None:
        self._patch_dtype = patches.dtype
        self._weights = (position_weights / position_weights.sum())[:, None]  # (positions, 1)
        self._root_weights = self._weights.sqrt()
        x = patches.float()
        self.patch_mean = self._weighted_mean(x)  # (groups, 1, taps × inputs)
        self._design = x.sub_(self.patch_mean).mul_(self._root_weights)  # in place, as this is the largest tensor
        self._covariance = _gram_matrix(self._design)

        variance = self._covariance.diagonal(0, 1, 2)
        ridge = _RIDGE * (variance + _VARIANCE_FLOOR * variance.mean(1, keepdim=True)) + 1e-12
        self._ridge = ridge[:, None]  # (groups, 1, taps × inputs)
        regularised = to_fp64(self._covariance)
        regularised.diagonal(0, 1, 2).add_(to_fp64(ridge))
        # Patches that are not finite give a fit that is not finite, which the evaluation rejects.
        self._factor = torch.linalg.cholesky_ex(regularised).L.float()

    def _times_inverse(self, rows: Tensor) -> Tensor:
        """Multiply (groups, outputs, taps × inputs) by the inverse of the regularised covariance."""
        whitened = torch.linalg.solve_triangular(self._factor.mT, rows.to(self._factor), upper=True, left=False)
        return torch.linalg.solve_triangular(self._factor, whitened, upper=False, left=False).to(rows.device)

    def _weighted_mean(self, values: Tensor) -> Tensor:
        return self._weights.T @ values

    def solve_ridge(self, target: Tensor, current_weight: Tensor, taps: int) -> _Solution:
        """Solve the ridge regression on the target before the activation."""
        target_mean = self._weighted_mean(target)
        cross_covariance = (self._root_weights * (target - target_mean)).mT @ self._design
        prior = _fit_prior(current_weight, self._covariance, cross_covariance, taps)
        return _Solution(self._times_inverse(cross_covariance + prior * self._ridge), target_mean)

    def refine(self, start: _Solution, act: Block, target: Tensor, arithmetic: Arithmetic) -> _Solution:
        """Run the Gauss-Newton iterations on the target after `act`. Their ridge penalty pulls towards `start`."""
        self._design = self._design.to(self._patch_dtype)  # the two large products run in mixed precision
        weight, bias = start
        weight_velocity = torch.zeros_like(weight)
        bias_velocity = torch.zeros_like(bias)
        for _ in range(_GAUSS_NEWTON_ITERATIONS):
            with arithmetic.autocast():
                weighted_output = self._design @ weight.mT
            error = self._backpropagate_error(weighted_output / self._root_weights + bias, act, target)
            with arithmetic.autocast():
                data_term = (self._root_weights * error).mT @ self._design
            ridge_term = (start.weight - weight) * self._ridge
            weight_velocity = _MOMENTUM * weight_velocity + self._times_inverse(data_term + ridge_term)
            bias_velocity = _MOMENTUM * bias_velocity + self._weighted_mean(error)
            weight = weight + weight_velocity
            bias = bias + bias_velocity
        return _Solution(weight, bias)

    def _backpropagate_error(self, pre_activation: Tensor, act: Block, target: Tensor) -> Tensor:
        """Return the centred error after the activation, times the activation's slope over that slope's RMS."""
        with torch.enable_grad():
            pre_activation.requires_grad_()
            output = act(pre_activation.clone())
            (slope,) = torch.autograd.grad(output, pre_activation, torch.ones_like(output))
        error = target - output.detach()
        slope_rms = self._weighted_mean(slope.square()).sqrt().clamp(min=_MIN_SLOPE_RMS)
        return (error - self._weighted_mean(error)) * slope / slope_rms


def fit_conv(
    fused: FusedConv, patches: Tensor, target: RegressionTarget, position_weights: Tensor, arithmetic: Arithmetic
) -> None:
    """Overwrite the convolution's weight and bias with those that best map `patches` to `target`.

    `patches` is (groups, positions, taps × inputs), and may be overwritten. `position_weights` is (positions,).
    """
    conv = fused.conv
    activation = Activation.of(fused.act)
    target = RegressionTarget(target.pre_activation.float(), target.post_activation.float())
    pre_activation = target.pre_activation
    current_weight = fused.to_matrix(conv.weight)
    if activation.name in _HOMOGENEOUS_ACTIVATIONS and not _activation_fits(fused.act, target):
        gain, offset = _match_activation(fused.act, target)
        pre_activation = pre_activation * gain + offset
        current_weight = current_weight * gain.view(conv.groups, -1, 1)

    problem = _LeastSquares(patches, position_weights)
    taps = conv.weight[0, 0].numel()
    solution = problem.solve_ridge(_split_groups(pre_activation, conv.groups), current_weight, taps)
    if activation != IDENTITY and fused.has_pointwise_act:
        solution = problem.refine(solution, fused.act, _split_groups(target.post_activation, conv.groups), arithmetic)

    conv.weight.copy_(fused.to_kernel(solution.weight))
    if conv.bias is not None:
        conv.bias.copy_((solution.bias - problem.patch_mean @ solution.weight.mT).flatten())
