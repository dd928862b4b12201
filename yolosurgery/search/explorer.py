"""Measuring candidates, and finding the input size at which a variant serves the goal best.

It assumes that a smaller input is faster, about in proportion to its area. It also assumes that a smaller input is no
more accurate, until a candidate has clearly gained accuracy.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

import numpy as np

from yolosurgery.backends.runner import Runner
from yolosurgery.data.images import Size
from yolosurgery.errors import ParityError, RequestError, UndecidedError
from yolosurgery.recovery.scoring import Scorer
from yolosurgery.search.builder import CandidateBuilder
from yolosurgery.search.clock import Clock
from yolosurgery.search.goal import MIN_ACCURACY_GAIN, MIN_SPEED_GAIN, Goal
from yolosurgery.search.latency import CannotRun, SpeedMeter
from yolosurgery.search.sizes import Ladder, Sizes, area
from yolosurgery.search.variants import Speed, Trial, Variant

_NEAR_MISS = 0.96  # a size is tried if its predicted speed-up is at least this much of the goal's
_MAX_TRIALS_PER_LADDER = 6
_SHRINK_STEP = 0.87  # of the area, from one size to the next while smaller ones gain accuracy
_SAFE_ZOOM = 0.9  # below this, a candidate that loses nothing was probably lucky in its photos


class Unavailable(Exception):
    """This model, format or device does not take a variant. The message says why."""


class RelativeTimer(Protocol):
    """Times a variant beside another one."""

    def __call__(self, variant: Variant, to_beat: float | None = None, model: Runner | None = None) -> Speed:
        """Return its speed over the other's. A close call on `to_beat` gets more rounds. Raises Unavailable.

        `model` takes the place of the variant's checkpoint.
        """


class Explorer:
    """Holds every measurement of one search."""

    def __init__(
        self,
        goal: Goal,
        builder: CandidateBuilder,
        meter: SpeedMeter,
        scorer: Scorer,
        sizes: Sizes,
        ladders: list[Ladder],
        clock: Clock,
    ) -> None:
        self.goal = goal
        self.builder = builder
        self.sizes = sizes
        self.ladders = ladders
        self.clock = clock
        self.trials: list[Trial] = []  # in the order that they were tried
        self._meter = meter
        self._scorer = scorer
        self._speeds: dict[Variant, dict[Size, Speed]] = defaultdict(dict)

    @property
    def best(self) -> Trial | None:
        """The best candidate so far that meets the goal."""
        return self.goal.best_of(self.trials)

    @property
    def is_settled(self) -> bool:
        """Whether the best candidate meets a goal for speed at no measurable loss, so that none can beat it."""
        best = self.best
        if not (self.goal.speedup and best):
            return False
        return best.conservative_drop < MIN_ACCURACY_GAIN and self.sizes.zoom(best.size) > _SAFE_ZOOM

    def add(self, trial: Trial) -> None:
        """Record a candidate."""
        self.trials.append(trial)
        self.set_speed(trial, trial.speed)
        if best := self.best:
            self.clock.best = f"{best.description} ({best.speed.speedup:.2f}×, loses {max(best.drop, 0):.3f})"

    def set_speed(self, trial: Trial, speed: Speed) -> None:
        """Record a candidate's speed, in place of any earlier measurement."""
        trial.speed = speed
        self._speeds[trial.variant][trial.size] = speed

    @contextmanager
    def _trying(self, variant: Variant, size: Size) -> Iterator[None]:
        self.clock.activity = f"trying {variant.describe(size)}"
        try:
            yield
        except (RequestError, ParityError, UndecidedError) as error:
            raise Unavailable(str(error)) from error
        except CannotRun as error:
            raise Unavailable("`cost` gave no positive number for it.") from error

    def time(self, variant: Variant, size: Size) -> Speed:
        """Return a candidate's speed, without scoring it. Raises Unavailable."""
        if size not in self._speeds[variant]:
            with self._trying(variant, size), self.builder.write(variant, size, only_to_time=True) as graph:
                self._speeds[variant][size] = self._meter.measure(graph, size)
        return self._speeds[variant][size]

    @contextmanager
    def timing_against(self, reference: Variant, size: Size) -> Iterator[RelativeTimer]:
        """Yield a function that times other variants beside this one, at one size. Raises Unavailable.

        That resolves a small difference better than two speed-ups over the baseline do, which other load can move.
        """
        with ExitStack() as stack:
            with self._trying(reference, size):
                graph = stack.enter_context(self.builder.write(reference, size, only_to_time=True))
                meter = self._meter.against(graph, size)

            def time(variant: Variant, to_beat: float | None = None, model: Runner | None = None) -> Speed:
                with self._trying(variant, size), self.builder.write(variant, size, True, model) as other:
                    return meter.measure(other, size, to_beat)

            yield time

    def expect(self, variant: Variant, size: Size, speedup: float) -> None:
        """Record a likely speed-up of a variant, so that `explore` need not time it first."""
        self._speeds[variant].setdefault(size, Speed(self._meter.baseline.cost / speedup, speedup, (speedup, speedup)))

    def measure(self, variant: Variant, size: Size, speed: Speed | None = None) -> Trial:
        """Return a candidate. The first call scores it, and times it unless `speed` is given. Raises Unavailable."""
        if known := next((trial for trial in self._trials_of(variant) if trial.size == size), None):
            return known
        with self._trying(variant, size), self.builder.write(variant, size) as graph:
            speed = speed or self._meter.measure(graph, size, self.goal.min_speedup)
            compare = self._scorer.compare_resized if variant == Variant() else self._scorer.compare
            trial = Trial(variant, size, speed, compare(graph.runner, size), graph.file_bytes)
        trial.gain_from_confidence = self._scorer.gain_from_confidence(size)
        trial.rejection = self.builder.convert(variant.changes).damage
        self.add(trial)
        return trial

    def _trials_of(self, variant: Variant) -> list[Trial]:
        return [trial for trial in self.trials if trial.variant == variant]

    def predict_speedup(self, variant: Variant, size: Size) -> float:
        """Return a candidate's likely speed-up, from the variant's timing at the most similar size."""
        times = {area(known): 1 / speed.speedup for known, speed in self._speeds[variant].items()}
        fixed_area = 0.0  # the part of the time that does not fall with the size, in pixels
        if len(times) > 1:
            slope, intercept = np.polyfit(list(times), list(times.values()), 1)
            fixed_area = min(max(intercept / slope, 0), max(times)) if slope > 0 else 0
        nearest = min(times, key=lambda known: abs(known - area(size)))
        return (nearest + fixed_area) / (area(size) + fixed_area) / times[nearest]

    def explore(self, variant: Variant, for_speed: bool = False) -> None:
        """Measure a variant at the sizes where it could be the best so far. Raises Unavailable.

        With `for_speed`, or with no goal for speed, that is the smallest size that is accurate enough. Otherwise it is
        the largest that is fast enough.
        """
        choose = self._halve_the_range if for_speed or not self.goal.speedup else self._largest_fast_size
        if not self._speeds[variant]:
            self.time(variant, self.best.size if self.best else self.ladders[0][0])
        for ladder in self.ladders:
            for _ in range(_MAX_TRIALS_PER_LADDER):
                size = choose(variant, self._open_sizes(variant, ladder))
                if size is None or self.is_settled:
                    break
                self.measure(variant, size)
        if self.goal.speedup:
            self._shrink_while_it_gains(variant)

    def _shrink_while_it_gains(self, variant: Variant) -> None:
        """Try ever smaller sizes if the best candidate is clearly more accurate than the baseline."""
        while (best := self.best) and best.variant == variant and best.has_clear_gain:
            ladder = next((ladder for ladder in self.ladders if best.size in ladder), [])
            smaller = [size for size in ladder if area(size) <= _SHRINK_STEP * area(best.size)]
            if not smaller or self.measure(variant, smaller[0]) is not self.best:
                return

    def _open_sizes(self, variant: Variant, ladder: Ladder) -> Ladder:
        """Return the untried sizes that show the photos larger than one at which the variant loses too much."""
        own = self._trials_of(variant)
        # No variant is more accurate than the unchanged model in floats.
        too_lossy = [trial for trial in (*own, *self._trials_of(Variant())) if not self.goal.is_accurate_enough(trial)]
        least_zoom = max((self.sizes.zoom(trial.size) for trial in too_lossy), default=0)
        tried = {trial.size for trial in own}
        return [size for size in ladder if size not in tried and self.sizes.zoom(size) > least_zoom]

    def _largest_fast_size(self, variant: Variant, sizes: Ladder) -> Size | None:
        to_beat = [self.best, *filter(self.goal.is_met_by, self._trials_of(variant))]
        least_zoom = max((self.sizes.zoom(trial.size) for trial in to_beat if trial), default=0)
        for size in sizes:
            is_fast_enough = self.predict_speedup(variant, size) >= _NEAR_MISS * self.goal.min_speedup
            if is_fast_enough and self.sizes.zoom(size) > least_zoom:
                return size
        return None

    def _halve_the_range(self, variant: Variant, sizes: Ladder) -> Size | None:
        accurate = [trial for trial in self.trials if not trial.rejection and self.goal.is_accurate_enough(trial)]
        to_beat = MIN_SPEED_GAIN * max((trial.speed.speedup for trial in accurate), default=0)
        faster = [size for size in sizes if self.predict_speedup(variant, size) > to_beat]
        return faster[(len(faster) - 1) // 2] if faster else None
