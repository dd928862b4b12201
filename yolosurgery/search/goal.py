"""The goal: which candidates meet it, and which of those is the best."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from yolosurgery.parity.evidence import CandidateEvidence
from yolosurgery.parity.judge import Verdict, judge_candidate
from yolosurgery.report.findings import sentence
from yolosurgery.results import Accuracy
from yolosurgery.search.variants import Trial

# Smaller differences are within the noise, so the candidate that was tried first, which is the simpler, wins.
MIN_SPEED_GAIN = 1.02
MIN_ACCURACY_GAIN = 0.002
_UNUSABLE = ("most_accuracy_lost", "class_suffers")


def _suits_more_object_sizes(trial: Trial, other: Trial) -> bool:
    """Return whether a candidate keeps a detection level that another drops, or else has a higher and wider input."""
    if trial.variant.changes.strides != other.variant.changes.strides:
        return trial.variant.changes.strides is None
    return all(side > other_side for side, other_side in zip(trial.size, other.size, strict=True))


def _is_as_accurate(trial: Trial, other: Trial) -> bool:
    """Return whether a candidate is as accurate as another, within the noise."""
    if trial.conservative_drop <= other.conservative_drop + MIN_ACCURACY_GAIN:
        return True
    # The gain from confidence depends on the objects' sizes. So does the loss from dropping a level, so against a
    # candidate with fewer levels, the gain counts.
    keeps_more_levels = bool(other.variant.changes.strides) and not trial.variant.changes.strides
    return keeps_more_levels and trial.drop <= other.drop + MIN_ACCURACY_GAIN


def _is_faster(trial: Trial, other: Trial) -> bool:
    return trial.speed.speedup > other.speed.speedup * MIN_SPEED_GAIN


def _wins_tie_in_accuracy(trial: Trial, other: Trial) -> bool:
    """Return whether a candidate is better than another that is as accurate, within the noise."""
    # Later photos may have objects of other sizes, so a loss that depends on those is the less certain one.
    if _suits_more_object_sizes(other, trial):
        return False
    return _suits_more_object_sizes(trial, other) or (
        _is_faster(trial, other) and trial.conservative_drop <= other.conservative_drop
    )


def _wins_on_speed(trial: Trial, other: Trial) -> bool:
    """Return whether a candidate is faster than another, or as fast and more accurate."""
    is_more_accurate = trial.drop < other.drop - MIN_ACCURACY_GAIN
    return _is_faster(trial, other) or (is_more_accurate and trial.speed.speedup >= other.speed.speedup)


@dataclass
class Goal:
    """A speed-up to reach at the least loss, or a loss to stay within at the most speed. Both may be set."""

    speedup: float | None
    is_classifier: bool
    # The selection's images may flatter the candidates. This much of the allowed drop is then held back.
    held_back: float = 0

    @property
    def min_speedup(self) -> float:
        """The speed-up that a candidate needs. With only a goal for accuracy, it has to be measurably faster."""
        return self.speedup or MIN_SPEED_GAIN

    def judge(self, speedup: float, accuracy: Accuracy) -> Verdict:
        """Judge one speed-up and one accuracy, which holds the allowed drop."""
        return judge_candidate(CandidateEvidence(speedup, accuracy, self.min_speedup, self.is_classifier))

    def allowed_drop(self, trial: Trial) -> float:
        """Return the drop that a candidate may have on the images for selection."""
        return trial.accuracy.max_drop - self.held_back

    def is_accurate_enough(self, trial: Trial) -> bool:
        """Return whether a candidate would meet the goal if it were fast enough."""
        accuracy = replace(trial.accuracy, max_drop=self.allowed_drop(trial))
        return not self.judge(self.min_speedup, accuracy).failed

    def is_met_by(self, trial: Trial) -> bool:
        """Return whether a candidate meets the goal, even at the slow end of its timing's interval."""
        is_fast_enough = trial.speed.interval[0] >= self.min_speedup
        return is_fast_enough and not trial.rejection and self.is_accurate_enough(trial)

    def why_unusable(self, trial: Trial) -> str | None:
        """Return why a candidate should not be used for any goal, if there is a reason."""
        verdict = self.judge(self.min_speedup, replace(trial.accuracy, max_drop=float("inf")))
        reasons = (sentence(finding) for finding in verdict.findings if finding.code in _UNUSABLE)
        return trial.rejection or next(reasons, None)

    def best_of(self, trials: Sequence[Trial]) -> Trial | None:
        """Return the best of the candidates that meet the goal. They are in the order in which they were tried."""
        contenders = list(filter(self.is_met_by, trials))
        if self.speedup and contenders:
            most_accurate = min(contenders, key=lambda trial: trial.conservative_drop)
            contenders = [trial for trial in contenders if _is_as_accurate(trial, most_accurate)]
        wins = _wins_tie_in_accuracy if self.speedup else _wins_on_speed
        best = None
        for trial in contenders:
            if best is None or wins(trial, best):
                best = trial
        return best

    def nearest_of(self, trials: Sequence[Trial]) -> Trial | None:
        """Return the fastest candidate that is accurate enough, or else the most accurate that is fast enough."""
        faster = [trial for trial in trials if trial.speed.speedup > MIN_SPEED_GAIN and not self.why_unusable(trial)]
        if self.speedup and (accurate := list(filter(self.is_accurate_enough, faster))):
            return max(accurate, key=lambda trial: trial.speed.speedup)
        fast = [trial for trial in faster if trial.speed.speedup >= self.min_speedup]
        return min(fast or faster, key=lambda trial: trial.drop, default=None)
