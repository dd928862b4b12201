"""Training the student to give the teacher's raw outputs."""

import math
from collections.abc import Iterator
from itertools import chain, islice

import torch
from torch import Tensor

from yolosurgery.recovery.loss import Loss
from yolosurgery.recovery.optimizer import Optimizer, survey
from yolosurgery.recovery.pupil import DistillationContext

# The further the student is from its teacher, the larger the steps that it can use. So this goes with the loss's root.
_RATE = 8e-4
_WARM_UP = 10
_SURVEYED_VIEWS = 64
_AVERAGED = 0.1  # of the steps so far


class Distillation:
    def __init__(self, pupil: DistillationContext, batches: Iterator[Tensor], steps: int) -> None:
        self.teacher, self.student, self._seeded = pupil.teacher, pupil.student, pupil.seeded
        self.loss, self._targets = Loss(self.student.source.head, self.student.device), pupil.targets
        self.batches, self.steps, self.done = batches, steps, 0
        self._optimizer = Optimizer(self.student)
        self._averages = [parameter.detach().clone() for parameter in self._optimizer.parameters]
        self._usual_loss = 0.0
        self._scale = self.student.arithmetic.loss_scale

    @torch.enable_grad()
    def step(self) -> None:
        images, parameters = next(self.batches), self._optimizer.parameters
        with self.student.arithmetic.mixed():
            with torch.no_grad():
                wanted = self.teacher.outputs(images)[-1]
            found = self.student.outputs(images)[-1]
        loss = self.loss(found, self._targets(wanted, found))
        gradients = torch.autograd.grad(loss * self._scale, parameters, materialize_grads=True)
        self.done += 1
        if math.isfinite(value := float(loss.detach())):
            self._usual_loss += (min(max(value, 0), 1) - self._usual_loss) * max(1 / self.done, 0.02)
        schedule = min(self.done / _WARM_UP, 1) * (1 - (self.done - 1) / self.steps)
        if not self._optimizer.step(gradients, _RATE * math.sqrt(self._usual_loss) * schedule, self._scale):
            self._scale = max(self._scale / 2, 1 / 1024)
        for average, parameter in zip(self._averages, parameters, strict=True):
            average.lerp_(parameter.detach(), min(1 / (_AVERAGED * self.done), 1))

    def _swap_with_averages(self) -> None:
        for number, parameter in enumerate(self._optimizer.parameters):
            parameter.data, self._averages[number] = self._averages[number], parameter.data

    def snapshot(self) -> dict[str, Tensor]:
        """The state dict of the recent weights' average, which has less noise than any of them.

        This also fits the optimizer to what now passes through the student, so it comes before the first step.
        """
        self._swap_with_averages()
        first = next(self.batches)
        batches = chain([first], islice(self.batches, max(_SURVEYED_VIEWS // len(first) - 1, 0)))
        surveys = survey(self.student, batches, self._seeded)
        tensors = self.student.tensors({name: found.spread for name, found in surveys.items()})
        self._swap_with_averages()
        self._optimizer.adapt(surveys)
        return {name: tensor.cpu() for name, tensor in tensors.items()}  # they outlive a device that fails
