"""The levers that need training: ReLU, and pruning channels and bottlenecks.

Each promising kind of change first gets a trial, which is a refit and a few steps. Only a plan that is still expected
to beat the best candidate then gets the rest of the time. What pruning saves is hard to predict, so under a goal for
speed, a pruned model is trained only once a trial of that same architecture has been fast enough.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from statistics import median

import numpy as np
import torch

from yolosurgery.backends.torch_runner import TorchRunner
from yolosurgery.errors import InputError, ParityError, RequestError, format_count
from yolosurgery.graph.channels import trace_any_model
from yolosurgery.model.network import Network
from yolosurgery.options import OptimizeOptions, PrunedParts
from yolosurgery.rewrites import prune
from yolosurgery.rewrites.pruning_space import PruningSpace
from yolosurgery.search.explorer import Explorer, Unavailable
from yolosurgery.search.goal import MIN_SPEED_GAIN
from yolosurgery.search.photos import MIN_TRAINING_PHOTOS, PhotoSplit
from yolosurgery.search.prices import TimeModel, measure_time_model
from yolosurgery.search.sizes import area
from yolosurgery.search.training_plans import LIKELY_TIME_PER_MAC, Plan, Planner, ReluOption
from yolosurgery.search.variants import Speed, Trial, Variant

_TRIAL_STEPS = 20
_MIN_STEPS = 100
_MAX_PRUNING_TRIALS = 3
_EVALUATION_OVERHEAD = 1.15  # of a recovery's steps with its evaluations, over the steps alone
_TRIALS_PER_TRAINING = 3  # the time of a trial, a second refit, and at least as much for the steps
# A trial on a CPU takes about as long as this many forward passes of the fp32 baseline at the same size.
_PASSES_PER_TRIAL = 4000
_MAX_BASES = 4
_MIN_AREA_RATIO = 1.12  # between the sizes of two bases
_MAX_SAVING = 0.5
_LIKELY_RELU_SPEEDUP = 1.3  # the most that it gains on a CPU
_RELU_SHARES = (0.3, 0.6, 0.8)  # of all activation values, for ReLU in only some layers


def choose_relu_layers(network: Network, left_out: Sequence[int]) -> Iterator[tuple[tuple[int, ...] | None, float]]:
    """Yield ever larger sets of layers for ReLU, each with its share of the convolutions. The last is None, for all.

    ReLU saves time on each activation value, and costs accuracy in each convolution. So the layers with the largest
    feature maps come first. The sets before the last do not have the layers in `left_out`.
    """
    trace = trace_any_model(network, 4 * int(network.largest_stride or 32))
    values = np.zeros(len(network.layers) - 1)
    convs = np.zeros_like(values)
    for name, width in trace.widths.items():
        (layer,) = prune.find_layers([name])
        if layer < len(values) and layer not in left_out:
            values[layer] += width / max(trace.output_strides[name], 1) ** 2
            convs[layer] += 1
    order = sorted(np.flatnonzero(convs).tolist(), key=lambda layer: -values[layer] / convs[layer])
    counts = np.searchsorted(values[order].cumsum(), values.sum() * np.array(_RELU_SHARES)) + 1
    for count in sorted(set(counts[counts < len(order)].tolist())):
        yield tuple(sorted(order[:count])), float(convs[order[:count]].sum() / convs.sum())
    yield None, 1.0


class TrainedLevers:
    """Trains where that can beat the best candidate so far. The reason for not doing so is added to `notes`."""

    def __init__(
        self, explorer: Explorer, options: OptimizeOptions, network: Network, photos: PhotoSplit, notes: list[str]
    ) -> None:
        self._explorer = explorer
        self._clock = explorer.clock
        self._options = options
        self._network = network
        self._photos = photos
        self._notes = notes
        self._time_model: TimeModel | None = None
        self._trial_seconds = 0.0  # of the last trial
        self._step_seconds = math.inf
        self._pruning_trials = 0

    @cached_property
    def _prune_only(self) -> PrunedParts | None:
        parts: tuple[PrunedParts, ...] = ("channels", "bottlenecks")
        allowed = [part for part in parts if self._options.allows(part)]
        return allowed[0] if len(allowed) == 1 else None

    @cached_property
    def _space(self) -> PruningSpace | None:
        is_allowed = self._options.allows("channels") or self._options.allows("bottlenecks")
        if not is_allowed or prune.refuse_model(self._network, has_weights=True):
            return None
        space = PruningSpace(self._network, self._prune_only)
        return space if space.max_fraction > 0 else None

    @property
    def _time_per_mac(self) -> float:
        return max(self._time_model.time_per_mac, 0) if self._time_model else LIKELY_TIME_PER_MAC

    @property
    def _max_saving(self) -> float:
        if self._space is None:
            return 0
        return min(self._time_per_mac * prune.floor_to_percent(self._space.max_fraction), _MAX_SAVING)

    def run(self, baseline_seconds: float) -> None:
        """Plan, try and train. `baseline_seconds` is the time of one forward pass here, at the trained size."""
        if self._explorer.is_settled or not (self._options.allows("relu") or self._space):
            return
        if not self._photos.can_train:
            self._notes.append(
                f"ReLU and pruning were not tried. They need {MIN_TRAINING_PHOTOS} photos beside the scored ones."
            )
            return
        try:
            self._plan_and_train(baseline_seconds)
        except Unavailable as reason:
            self._notes.append(f"No model could be trained. {reason}")

    def _plan_and_train(self, baseline_seconds: float) -> None:
        explorer = self._explorer
        bases = self._measure_bases()
        hoped_for = [ReluOption(None, 1, _LIKELY_RELU_SPEEDUP)] if self._options.allows("relu") else []
        planner = Planner(explorer.goal, hoped_for, self._max_saving)
        plan = planner.propose(bases, explorer.best)
        if plan:
            scale = area(plan.base.size) / area(explorer.sizes.trained)
            has_gpu = str(self._options.device or "cuda") != "cpu" and torch.cuda.is_available()
            self._trial_seconds = 0 if has_gpu else _PASSES_PER_TRIAL * baseline_seconds * scale
            if not self._has_time_to_train():
                return
            planner.relu_options = self._time_relu(plan.base) if hoped_for else []

        while plan := planner.propose(bases, explorer.best):
            if plan.saving and self._time_model is None:
                self._time_model = self._measure_time_model(plan.base)
                self._tell_about_pruning(planner)
                continue
            is_speed_in_doubt = bool(plan.saving and explorer.goal.speedup)
            if planner.is_tried(plan) and not is_speed_in_doubt:
                self._train(plan)
                return
            if not self._has_time_to_train():
                return
            trial = self._try(plan)
            if self._passes_trial(plan, trial, planner, bases):
                # Training changes only the weights. Noise in a second timing could favour the trial over its result.
                self._train(plan, trial.speed)
                return
        trials = f" after {format_count(len(planner.difficulty), 'short trial')}" if planner.difficulty else ""
        aim = "beat the best candidate" if explorer.best else "meet the goal"
        self._notes.append(f"No time was spent on training: ReLU and pruning were not expected to {aim}{trials}.")

    def _tell_about_pruning(self, planner: Planner) -> None:
        planner.time_per_mac = self._time_per_mac
        planner.max_saving = self._max_saving if self._pruning_trials < _MAX_PRUNING_TRIALS else 0

    def _passes_trial(self, plan: Plan, trial: Trial, planner: Planner, bases: list[Trial]) -> bool:
        """Learn from a plan's trial, and return whether it meets a goal for speed and is still worth training."""
        explorer = self._explorer
        planner.learn(plan, trial)
        self._pruning_trials += bool(plan.saving)
        self._tell_about_pruning(planner)
        # The training is wasted if its result misses the goal when the file is timed again.
        if not explorer.goal.speedup or trial.speed.interval[0] < trial.speed.drift * explorer.goal.speedup:
            return False
        return planner.is_worth_training(plan, bases, explorer.best)

    def _has_time_to_train(self) -> bool:
        needed = _TRIALS_PER_TRAINING * self._trial_seconds
        if needed > self._clock.remaining:
            self._note_lack_of_time(needed)
        return needed <= self._clock.remaining

    def _note_lack_of_time(self, needed: float) -> None:
        minutes = math.ceil(2 * (self._clock.elapsed + needed) / 60)
        self._notes.append(
            f"ReLU or pruning might do better, but too little time was left to train. Try --minutes {minutes}."
        )

    def _measure_bases(self) -> list[Trial]:
        """Return the best untrained candidate, and its variant at some larger sizes. Training can only lose more."""
        explorer = self._explorer
        usable = [trial for trial in explorer.trials if not explorer.goal.why_unusable(trial)]
        start = explorer.best or max(usable, key=lambda trial: trial.speed.speedup, default=None)
        if start is None:
            return []
        bases = [start]
        ladder = next((ladder for ladder in explorer.ladders if start.size in ladder), [])
        for size in reversed(ladder):
            if len(bases) < _MAX_BASES and area(size) >= _MIN_AREA_RATIO * area(bases[-1].size):
                bases.append(explorer.measure(start.variant, size))
        return bases

    def _time_relu(self, base: Trial) -> list[ReluOption]:
        """Time ReLU in more and more layers, and return the options that are measurably faster."""
        options = []
        to_beat = MIN_SPEED_GAIN
        # Outside the quantised layers, an activation costs little.
        with self._explorer.timing_against(base.variant, base.size) as time_variant:
            for layers, share in choose_relu_layers(self._network, left_out=base.variant.float_layers):
                with suppress(Unavailable):
                    speedup = time_variant(base.variant.with_changes(act="relu", layers=layers), to_beat).speedup
                    if speedup > to_beat:
                        options.append(ReluOption(layers, share, speedup))
                        to_beat = MIN_SPEED_GAIN * speedup
        return options

    def _measure_time_model(self, base: Trial) -> TimeModel:
        assert self._space
        variant = Variant(int8=base.variant.int8)
        with self._explorer.timing_against(variant, base.size) as time_variant:

            def relative_time(network: Network) -> float:
                return 1 / time_variant(variant, model=TorchRunner.named("A pruned model", network)).speedup

            return measure_time_model(self._network, self._space, relative_time)

    def _variant_for(self, plan: Plan, steps: int) -> Variant:
        variant = plan.base.variant.with_changes(imgsz=plan.base.size, steps=steps)
        if plan.relu:
            variant = variant.with_changes(act="relu", layers=plan.relu.layers)
        if plan.saving:
            assert self._time_model and self._space
            fraction = math.ceil(100 * plan.pruned) / 100
            fraction = min(fraction, prune.floor_to_percent(self._space.max_fraction))
            variant = variant.with_changes(prune=fraction, prune_only=self._prune_only, prices=self._time_model.prices)
        return variant

    def _convert(self, variant: Variant, deadline_stops_it: bool) -> list[float]:
        """Make a variant's checkpoint, and return the time at which each step of its training ended."""
        clock = self._clock
        step_ends = []

        def on_progress(done: int, total: int, stage: str) -> None:
            clock.activity = stage
            clock.tick()
            if total == variant.changes.steps:
                step_ends.append(time.monotonic())
            if deadline_stops_it:
                clock.note_any_stop()
                clock.interrupts.stop_requested |= clock.stopped_by is not None

        try:
            self._explorer.builder.convert(variant.changes, on_progress)
        except (InputError, RequestError, ParityError) as error:
            raise Unavailable(str(error)) from error
        return step_ends

    def _try(self, plan: Plan) -> Trial:
        """Recover a plan briefly, measure it, and correct the time model by what it really saves."""
        start = time.monotonic()
        variant = self._variant_for(plan, _TRIAL_STEPS)
        step_ends = self._convert(variant, deadline_stops_it=False)
        trial = self._explorer.measure(variant, plan.base.size)
        if step_ends:  # it has none if this variant was tried before
            # The first steps are slower, since each of them updates the optimizer's preconditioners.
            self._step_seconds = median(np.diff(step_ends[-_TRIAL_STEPS // 2 :]).tolist() or [math.inf])
            self._trial_seconds = time.monotonic() - start
        if self._time_model and variant.changes.prune:
            saving = 1 - Plan(plan.base, plan.relu, 0).speedup / trial.speed.speedup
            self._time_model = self._time_model._replace(time_per_mac=saving / variant.changes.prune)
        return trial

    def _train(self, plan: Plan, speed: Speed | None = None) -> None:
        """Give a plan the rest of the time. Ctrl-C and the time limit end its training early, and keep the result."""
        clock = self._clock
        seconds_for_steps = clock.remaining - 1.2 * self._trial_seconds
        steps = int(seconds_for_steps / (_EVALUATION_OVERHEAD * self._step_seconds)) // 10 * 10
        if steps < _MIN_STEPS:
            self._note_lack_of_time(_TRIALS_PER_TRAINING * self._trial_seconds)
            return
        variant = self._variant_for(plan, steps)
        with clock.stoppable(False):
            self._convert(variant, deadline_stops_it=True)
            self._explorer.measure(variant, plan.base.size, speed)
        self._explorer.explore(variant)
