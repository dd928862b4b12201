"""Choosing which change is worth training, from what it is expected to save and to lose.

The expected losses are fractions of the baseline's accuracy, after a full recovery. They start from those of an easy
model, and a short trial then scales them to the user's.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from yolosurgery.search.goal import MIN_ACCURACY_GAIN, Goal
from yolosurgery.search.variants import Trial

Kind = Literal["relu", "prune"]

_RELU_LOSS = 0.045  # with ReLU in every layer
_PRUNING_LOSS = 0.35  # times the fraction of the MACs that is removed, to the power below
_PRUNING_EXPONENT = 1.5
_OPTIMISM = 0.6  # until a trial has shown otherwise, a change may lose only this much of the above
_LOSS_AFTER_TRAINING = 0.45  # of the loss after a trial
_MIN_SAVING = 0.05  # of the time, for pruning
_MIN_SPEED_GAIN = 1.05
LIKELY_TIME_PER_MAC = 0.85  # the fraction of the time that pruning saves, over the fraction of the MACs
_SPEED_MARGIN = 1.04  # over the goal, since a candidate has to meet it at the slow end of its interval


class ReluOption(NamedTuple):
    """ReLU in some layers."""

    layers: tuple[int, ...] | None  # None for all
    share: float  # of the model's activation functions
    speedup: float


@dataclass(frozen=True)
class Plan:
    """Lossy changes to an untrained candidate."""

    base: Trial
    relu: ReluOption | None
    saving: float  # the fraction of the time that pruning has to save
    time_per_mac: float = LIKELY_TIME_PER_MAC

    @property
    def pruned(self) -> float:
        """The fraction of the MACs that pruning has to remove."""
        return self.saving / self.time_per_mac if self.saving else 0

    @property
    def losses(self) -> dict[Kind, float]:
        """What each of its changes would lose in an easy model."""
        losses: dict[Kind, float] = {"relu": _RELU_LOSS * self.relu.share} if self.relu else {}
        if self.saving:
            losses["prune"] = _PRUNING_LOSS * self.pruned**_PRUNING_EXPONENT
        return losses

    @property
    def speedup(self) -> float:
        """Its expected speed-up over the baseline."""
        return self.base.speed.speedup * (self.relu.speedup if self.relu else 1) / (1 - self.saving)


@dataclass
class Planner:
    """Proposes the most promising plan, and learns from each trial."""

    goal: Goal
    relu_options: Sequence[ReluOption]
    max_saving: float  # of the time, by pruning
    time_per_mac: float = LIKELY_TIME_PER_MAC
    difficulty: dict[Kind, float] = field(default_factory=dict)  # each tried kind's loss, over an easy model's

    def is_tried(self, plan: Plan) -> bool:
        """Return whether trials have measured every kind of change in a plan."""
        return plan.losses.keys() <= self.difficulty.keys()

    def _factor(self, kind: Kind) -> float:
        """Return a kind's difficulty. A model that takes one kind badly is unlikely to take the other well."""
        return self.difficulty.get(kind, _OPTIMISM * max([1, *self.difficulty.values()]))

    def _expected_loss(self, base: Trial, losses: Mapping[Kind, float]) -> float:
        accuracy = base.accuracy.overall.map50_95.a
        return accuracy * sum(self._factor(kind) * loss for kind, loss in losses.items())

    def expected_drop(self, plan: Plan) -> float:
        """Return a plan's likely drop from the baseline, after a full recovery."""
        return plan.base.drop + self._expected_loss(plan.base, plan.losses)

    def learn(self, plan: Plan, trial: Trial) -> None:
        """Set the difficulty of the kinds that a trial was the first to have, and correct what its ReLU saves."""
        if plan.relu and not plan.saving:
            timed = plan.relu._replace(speedup=trial.speed.speedup / plan.base.speed.speedup)
            self.relu_options = [timed if option == plan.relu else option for option in self.relu_options]
        known = {kind: loss for kind, loss in plan.losses.items() if kind in self.difficulty}
        new = {kind: loss for kind, loss in plan.losses.items() if kind not in known}
        if not new:
            return
        loss = _LOSS_AFTER_TRAINING * (trial.drop - plan.base.drop) - self._expected_loss(plan.base, known)
        factor = loss / (plan.base.accuracy.overall.map50_95.a * sum(new.values()))
        self.difficulty |= dict.fromkeys(new, max(factor, 0.1))

    def _plans_from(self, base: Trial) -> Iterator[Plan]:
        """Yield, with no ReLU and with each option of it, the pruning that the goal needs or allows."""
        for relu in (None, *self.relu_options):
            without_pruning = Plan(base, relu, 0)
            if self.goal.speedup:
                aim = _SPEED_MARGIN * base.speed.drift * self.goal.speedup
                needed = 1 - without_pruning.speedup / aim
                saving = max(needed, _MIN_SAVING) if needed > 0 else 0
            else:
                slack = self.goal.allowed_drop(base) - self.expected_drop(without_pruning)
                loss_at_full_pruning = self._expected_loss(base, {"prune": _PRUNING_LOSS})
                pruned = (max(slack, 0) / loss_at_full_pruning) ** (1 / _PRUNING_EXPONENT)
                saving = min(0.95 * pruned * self.time_per_mac, self.max_saving)
                saving = saving if saving >= _MIN_SAVING else 0
            if saving <= self.max_saving and (relu or saving):
                yield Plan(base, relu, saving, self.time_per_mac)

    def propose(self, bases: Sequence[Trial], best: Trial | None) -> Plan | None:
        """Return the best plan that could meet the goal and beat the best candidate so far, if there is one."""
        plans = [plan for base in bases for plan in self._plans_from(base)]
        plans = [plan for plan in plans if self.expected_drop(plan) <= self.goal.allowed_drop(plan.base)]
        if self.goal.speedup:
            to_beat = best.drop - MIN_ACCURACY_GAIN if best else math.inf
            promising = [plan for plan in plans if self.expected_drop(plan) < to_beat]
            return min(promising, key=self.expected_drop, default=None)
        to_beat = _MIN_SPEED_GAIN * (best.speed.speedup if best else 1)
        return max((plan for plan in plans if plan.speedup > to_beat), key=lambda plan: plan.speedup, default=None)

    def is_worth_training(self, plan: Plan, bases: Sequence[Trial], best: Trial | None) -> bool:
        """Return whether a plan that is fast enough may beat the best candidate, and no other is clearly better."""
        drop = self.expected_drop(plan)
        if drop > self.goal.allowed_drop(plan.base) or (best and drop >= best.drop - MIN_ACCURACY_GAIN):
            return False
        other = self.propose(bases, best)
        return other is None or drop <= self.expected_drop(other) + MIN_ACCURACY_GAIN
