"""The worst and the mean absolute error between predictions, accumulated over many inputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from yolosurgery.parity.decoding.layouts import EXTRA_COLUMNS, RAW_EXTRA_COLUMNS
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.results import Measure

CONFIDENT = 0.25  # YOLOv5's default threshold for showing a box
SILENT = 1e-3  # the least score that val.py counts
# Deep in an untrained model the activations fade to rounding noise, so a layer's error is relative to at least this.
MIN_LAYER_SCALE = 0.01
_CHUNK_ELEMENTS = 1 << 18  # which stay in the processor's cache

# The names of the outputs that have tolerances of their own. Reports show them.
BOXES = "boxes"
CONFIDENT_BOXES = "confident boxes"
SCORES = "scores"
SILENT_SCORES = "scores that must be silent"  # of classes or anchors that only the new model has


@dataclass(frozen=True)
class Tolerances:
    """Limits on the worst error. With None, the error is reported, but fails only if it is not finite."""

    boxes: float | None = None  # in pixels
    confident_boxes: float | None = None  # the same, for the boxes that A scores above CONFIDENT
    scores: float | None = None
    relative: float | None = None  # for layers, masks and logits, as a fraction of their largest value


FP32 = Tolerances(boxes=0.05, confident_boxes=0.05, scores=1e-4, relative=1e-4)


def _max(values: Tensor) -> float:
    """Return the largest value, with NaN counted as infinity."""
    largest = float(values.max()) if values.numel() else 0.0
    return math.inf if math.isnan(largest) else largest


def relative_error(reference: Tensor, other: Tensor, min_scale: float = 0) -> float:
    """Return the largest absolute error over the largest reference value. It is infinite for NaN or another shape."""
    if reference.shape != other.shape:
        return math.inf
    error = _max((reference - other).abs_())
    if error == 0:
        return 0.0
    scale = max(_max(reference.abs()), min_scale)
    return error / scale if math.isfinite(error) and 0 < scale < math.inf else math.inf


def normalised_rms_error(reference: Tensor, other: Tensor) -> float:
    """Return the RMS error over the reference's standard deviation. It is infinite for NaN or another shape."""
    if reference.shape != other.shape:
        return math.inf
    ratio = (reference - other).norm() / (reference - reference.mean()).norm().clamp(min=1e-12)
    return float(ratio.nan_to_num(math.inf, math.inf))


def shapes_of(a: Tensor | None, b: Tensor | None) -> list[list[int] | None]:
    """Return two shapes that differ, for a finding. The batch axis is left out unless only that differs."""
    only_batch_differs = a is not None and b is not None and a.shape[1:] == b.shape[1:]
    first_axis = 0 if only_batch_differs else 1
    return [None if tensor is None else list(tensor.shape[first_axis:]) for tensor in (a, b)]


def _absolute_errors(a: Tensor, b: Tensor) -> Iterator[Tensor]:
    """Yield |a − b| in chunks of rows."""
    a, b = torch.atleast_2d(a, b)
    chunks = a.numel() // _CHUNK_ELEMENTS + 1
    for chunk_a, chunk_b in zip(a.chunk(chunks, 1), b.chunk(chunks, 1), strict=True):
        yield (chunk_a - chunk_b).abs_()


@dataclass
class _RunningError:
    worst: float = 0.0
    total: float = 0.0
    count: int = 0


class ErrorAccumulator:
    """The worst and the mean absolute error of each kind of output, in constant memory."""

    def __init__(self) -> None:
        self._errors: dict[str, _RunningError] = {}
        self.shape_mismatches: dict[str, list[list[int] | None]] = {}  # by output: A's shape and B's

    def add(self, a: Prediction, b: Prediction) -> float:
        """Compare the predictions for one batch, and return their worst score error."""
        self._compare(BOXES, a.boxes, b.boxes)
        if a.objectness is not None and b.objectness is not None:
            objectness_error = self._compare(SCORES, a.objectness, b.objectness)
            score_error = max(objectness_error, self._compare(SCORES, a.classes, b.classes))
        else:
            score_error = self._compare(SCORES, a.confidences, b.confidences)
        if a.boxes is not None and b.boxes is not None and a.boxes.shape == b.boxes.shape and a.classes is not None:
            is_confident = a.best_confidences >= CONFIDENT
            if is_confident.any():
                self._compare(CONFIDENT_BOXES, a.boxes[is_confident], b.boxes[is_confident])
        for name in dict.fromkeys([*a.auxiliary, *b.auxiliary]):
            self._compare_relative(name, a.auxiliary.get(name), b.auxiliary.get(name))
        return score_error

    def add_silent(self, scores: Tensor) -> None:
        """Compare with zero the scores of classes or anchors that the other model lacks."""
        self._compare(SILENT_SCORES, torch.zeros_like(scores), scores)

    def _compare_relative(self, name: str, a: Tensor | None, b: Tensor | None) -> None:
        """Compare an output that has no natural unit, relative to A's largest value."""
        if name == "logits" and (a is None or b is None):
            return  # an export may keep only the softmax
        if name in (EXTRA_COLUMNS, RAW_EXTRA_COLUMNS) and a is not None and b is not None and a.shape == b.shape:
            column_scales = a.abs().amax((0, 1)).clamp(min=1)  # some columns are pixels, and some are scores
            a = a / column_scales
            b = b / column_scales
        scale = 1 if a is None else _max(a.abs())
        self._compare(name, a, b, scale if 0 < scale < math.inf else 1)

    def _compare(self, name: str, a: Tensor | None, b: Tensor | None, scale: float = 1) -> float:
        """Accumulate |a − b| / scale, and return its largest value. A missing or misshapen side is infinitely wrong."""
        if a is None and b is None:
            return 0.0
        if a is None or b is None or a.shape != b.shape:
            self.shape_mismatches[name] = shapes_of(a, b)
            chunks = iter([torch.tensor(math.inf)])
        else:
            chunks = _absolute_errors(a, b)
        running = self._errors.setdefault(name, _RunningError())
        worst = 0.0
        for chunk in chunks:
            worst = max(worst, _max(chunk) / scale)
            running.total += float(chunk.sum()) / scale
            running.count += chunk.numel()
        running.worst = max(running.worst, worst)
        return worst

    @property
    def are_finite(self) -> bool:
        """Whether every output so far had the same shape on both sides, and no NaN or infinity."""
        return all(math.isfinite(running.worst) for running in self._errors.values())

    def measures(self, tolerances: Tolerances) -> list[Measure]:
        """Return each output's errors with its tolerance: boxes and scores first, then the others by name."""
        limits = {
            BOXES: (tolerances.boxes, "px"),
            CONFIDENT_BOXES: (tolerances.confident_boxes, "px"),
            SCORES: (tolerances.scores, ""),
            SILENT_SCORES: (SILENT, ""),
        }
        measures = []
        for name in sorted(self._errors, key=lambda name: (name not in limits, name)):
            running = self._errors[name]
            tolerance, unit = limits.get(name, (tolerances.relative, "relative"))
            measures.append(Measure(name, running.worst, running.total / max(running.count, 1), tolerance, unit))
        return measures


def _fp32_measures(a: Prediction, b: Prediction) -> list[Measure]:
    errors = ErrorAccumulator()
    errors.add(a, b)
    return errors.measures(FP32)


def differ_clearly(a: Prediction, b: Prediction) -> bool:
    """Return whether two predictions differ anywhere by more than ten times fp32's tolerance."""
    return any(measure.worst > 10 * (measure.tolerance or 0) for measure in _fp32_measures(a, b))


def distance(a: Prediction, b: Prediction) -> float:
    """Return the sum of the outputs' mean errors.

    Each is in units of its fp32 tolerance, so pixels and scores add up.
    """
    total = sum(m.mean / (m.tolerance or 1) for m in _fp32_measures(a, b) if m.name != CONFIDENT_BOXES)
    return math.inf if math.isnan(total) else total
