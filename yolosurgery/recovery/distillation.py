"""Knowledge distillation: training the student to reproduce the teacher's raw outputs on unlabelled images.

Forward passes run in mixed precision, with loss scaling for fp16. The learning rate warms up and then decays linearly.
It is also proportional to the square root of the running loss, since the further the student is from its teacher, the
larger the steps that it can use. What is measured and kept is an exponential moving average (EMA) of the weights, whose
horizon grows with the training.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import torch
from torch import Tensor

from yolosurgery.parity.layer_mapping import Span
from yolosurgery.recovery.fused_model import FusedModel
from yolosurgery.recovery.loss import DistillationLoss
from yolosurgery.recovery.optimizer import ShampooOptimizer, measure_activations
from yolosurgery.recovery.targets import HeadTargets

_BASE_LEARNING_RATE = 8e-4  # at a loss of 1
_WARM_UP_STEPS = 10
_RUNNING_LOSS_WEIGHT = 0.02  # of each new value in the loss's moving average
_MIN_LOSS_SCALE = 1 / 1024
_EMA_HORIZON = 0.1  # as a fraction of the steps so far
_SNAPSHOT_SAMPLES = 64  # the samples on which a snapshot measures the activation statistics


@dataclass(frozen=True)
class DistillationContext:
    """A teacher, its student and how they correspond: what both the refit and distillation work from."""

    teacher: FusedModel
    student: FusedModel
    spans: Sequence[Span]  # which of the student's layers stand for which of the teacher's
    kept_channels: Mapping[str, Tensor]  # for each pruned convolution, the teacher's output channels that remain
    teacher_loss: DistillationLoss  # for outputs in the shape of the teacher's head
    targets: HeadTargets
    generator: torch.Generator


class Distillation:
    """A training run of `steps` steps, of which `steps_done` have been taken. Call `calibrate_and_snapshot` first."""

    def __init__(self, context: DistillationContext, batches: Iterator[Tensor], steps: int) -> None:
        self.student = context.student
        self.steps = steps
        self.steps_done = 0
        self._teacher = context.teacher
        self._targets = context.targets
        self._generator = context.generator
        self._batches = batches
        self._loss = DistillationLoss(self.student.unfused.head, self.student.device)
        self._optimizer = ShampooOptimizer(self.student)
        self._ema = [parameter.detach().clone() for parameter in self._optimizer.parameters]
        self._running_loss = 0.0
        self._loss_scale = self.student.arithmetic.loss_scale

    @torch.enable_grad()
    def step(self) -> None:
        """Train on the next batch. If the gradients are not finite, skip the update and halve the loss scale."""
        images = next(self._batches)
        with self.student.arithmetic.autocast():
            with torch.no_grad():
                teacher_outputs = self._teacher.layer_outputs(images)[-1]
            student_outputs = self.student.layer_outputs(images)[-1]
        loss = self._loss(student_outputs, self._targets(teacher_outputs, student_outputs))
        gradients = torch.autograd.grad(loss * self._loss_scale, self._optimizer.parameters, materialize_grads=True)

        self.steps_done += 1
        self._update_running_loss(float(loss.detach()))
        has_stepped = self._optimizer.step(gradients, self._learning_rate(), self._loss_scale)
        if not has_stepped:
            self._loss_scale = max(self._loss_scale / 2, _MIN_LOSS_SCALE)
        self._update_ema()

    def _update_running_loss(self, loss: float) -> None:
        if math.isfinite(loss):
            clamped = min(max(loss, 0), 1)
            weight = max(1 / self.steps_done, _RUNNING_LOSS_WEIGHT)  # a plain mean over the first steps
            self._running_loss += (clamped - self._running_loss) * weight

    def _learning_rate(self) -> float:
        warm_up = min(self.steps_done / _WARM_UP_STEPS, 1)
        decay = 1 - (self.steps_done - 1) / self.steps
        schedule = warm_up * decay
        return _BASE_LEARNING_RATE * math.sqrt(self._running_loss) * schedule

    def _update_ema(self) -> None:
        weight = min(1 / (_EMA_HORIZON * self.steps_done), 1)
        for average, parameter in zip(self._ema, self._optimizer.parameters, strict=True):
            average.lerp_(parameter.detach(), weight)

    def _swap_with_ema(self) -> None:
        for index, parameter in enumerate(self._optimizer.parameters):
            parameter.data, self._ema[index] = self._ema[index], parameter.data

    def calibrate_and_snapshot(self) -> dict[str, Tensor]:
        """Measure the activation statistics, and return the EMA of the weights as an unfused state dict on the CPU.

        One measurement serves twice: it gives the state dict its BatchNorm statistics, and the optimizer the
        covariances that it cannot step without. The EMA has less noise than any one step's weights.
        """
        self._swap_with_ema()
        first_batch = next(self._batches)
        batch_count = max(_SNAPSHOT_SAMPLES // len(first_batch), 1)
        batches = chain([first_batch], islice(self._batches, batch_count - 1))
        stats = measure_activations(self.student, batches, self._generator)
        state = self.student.unfused_state_dict({name: conv_stats.output for name, conv_stats in stats.items()})
        self._swap_with_ema()
        self._optimizer.adapt(stats)
        return {name: tensor.cpu() for name, tensor in state.items()}  # so that they outlive a device that fails
