"""Statistics of B's error over every candidate box, for precisions too coarse to judge by the worst error.

Rounding scatters each output around A's value. A fault moves many of them one way (bias), stretches them (scale), or
puts one column in another's place (mix-up). An image has thousands of candidates for each level, anchor and class, so
those show even when the model finds no object in it.

The candidates are grouped by level and anchor, and a column is one coordinate, class or channel of an output.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.parity.decoding.layouts import EXTRA_COLUMNS
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.results import Aspect, Statistic

# The kinds of output. Reports show these names.
CENTRES = "box centres"
SIZES = "box sizes"
OBJECTNESS = "objectness"
CLASSES = "class scores"
LOGITS = "logits"
OTHERS = "others"  # the key of the limits for any other kind
_PROTOTYPES = "mask prototypes"
_MASK_OUTPUTS = (_PROTOTYPES, "mask coefficients")

LOG_RATIO = "log ratio"
_UNITS = {CENTRES: "cells", SIZES: LOG_RATIO, OBJECTNESS: "logits", CLASSES: "logits"}
_COLUMN_LABELS = {CENTRES: ("x", "y"), SIZES: ("width", "height"), OBJECTNESS: ("",)}
_MAX_CROSSED_COLUMNS = 1500  # the mix-up statistic takes a matrix of columns × columns
_COARSE_RESOLUTION = 1e-3
_MIN_RESOLVED = 20  # candidates that score clearly above a coarse resolution


class StatLimits(NamedTuple):
    """What rounding may do to one kind of output."""

    bias: float  # a column's mean error
    local_bias: float  # the same within one level and anchor
    scale: float  # the change in standard deviation within one level and anchor
    noise: float  # the standard deviation of a column's error
    mix_up: float = 1.5  # a column's distance from A's same column, over its distance from the nearest other

    def doubled(self) -> "StatLimits":
        """Return these limits doubled, except for the bias, which is what shows a fault."""
        return StatLimits(self.bias, *(2 * limit for limit in self[1:]))


class _Columns(NamedTuple):
    """One kind of output of one image, as (rows, columns) for each model."""

    a: Tensor
    b: Tensor


@dataclass(frozen=True)
class _GroupStats:
    """The weighted statistics of one kind of output. The tensors are (groups, columns) unless noted."""

    groups: list[str]
    bias: Tensor  # the mean of b − a
    error_variance: Tensor  # the variance of b − a
    variance_a: Tensor
    variance_b: Tensor
    cross_variance: Tensor | None  # (columns, columns): the variance of B's column i minus A's column j


class _Moments:
    """Running weighted moments of one kind of output, for each group of candidates."""

    def __init__(self, tracks_mix_ups: bool) -> None:
        self._tracks_mix_ups = tracks_mix_ups
        self._sums: dict[str, Tensor] = {}  # (6, columns): of the weights, a, b, a², b² and (b − a)²
        self._products: dict[str, Tensor] = {}  # (columns, columns): of each of B's columns with each of A's

    def add(self, group: str, weights: Tensor, a: Tensor, b: Tensor) -> None:
        weights = weights.double()
        a = a.double()
        b = b.double()
        columns = a.shape[1]
        sums = [weights @ term for term in (a, b, a * a, b * b, (b - a) ** 2)]
        self._sums[group] = self._sums.get(group, 0) + torch.stack([weights.sum().expand(columns), *sums])
        if self._tracks_mix_ups and 1 < columns <= _MAX_CROSSED_COLUMNS:
            self._products[group] = self._products.get(group, 0) + (b * weights[:, None]).T @ a

    def stats(self) -> _GroupStats:
        sums = torch.stack(list(self._sums.values()), 1)
        total_weight = sums[0]
        mean_a, mean_b, mean_square_a, mean_square_b, mean_square_error = sums[1:] / total_weight
        variance_a = (mean_square_a - mean_a * mean_a).clamp(min=0)
        variance_b = (mean_square_b - mean_b * mean_b).clamp(min=0)
        bias = mean_b - mean_a
        cross_variance = None
        if self._products:
            mean_products = torch.stack(list(self._products.values())) / total_weight[:, :1, None]
            covariance = mean_products - mean_b[..., None] * mean_a[:, None]
            cross_variance = (variance_b[..., None] + variance_a[:, None] - 2 * covariance).mean(0).clamp(min=0)
        error_variance = (mean_square_error - bias**2).clamp(min=0)
        return _GroupStats(list(self._sums), bias, error_variance, variance_a, variance_b, cross_variance)


def _resolution(scores: Tensor, fallback: Tensor, coarsest: float) -> float:
    """Estimate the quantisation step of scores that were rounded to zero, as their smallest positive value.

    It is 0 if none is zero. If all are, the `fallback` scores of the same output give the step.
    """
    if (scores > 0).all():
        return 0.0
    positive = scores[scores > 0] if (scores > 0).any() else fallback[fallback > 0]
    return min(float(positive.min()), coarsest) if len(positive) else coarsest


def _to_logits(scores: Tensor, resolution: float) -> Tensor:
    """Return logits that flatten near 0 and 1, where an error changes no detection."""
    scores = scores.clamp(0, 1)
    return ((scores + max(2 * resolution, 1e-5)) / (1 - scores + max(2 * resolution, 2e-3))).log()


def _groups(prediction: Prediction, candidates: int) -> Iterator[tuple[str, slice]]:
    """Yield the name and the rows of each level and anchor, or one group of all rows if the levels are unknown."""
    if not prediction.levels:
        yield "", slice(0, candidates)
    start = 0
    for level in prediction.levels:
        for anchor in range(level.anchors):
            name = f"stride {level.stride:g}" + (f", anchor {anchor}" if level.anchors > 1 else "")
            end = start + level.height * level.width
            yield name, slice(start, end)
            start = end


def _position_component(columns: Tensor, centres: Tensor) -> Tensor:
    """Return for each column the box's x, its y or zero, whichever it follows. A landmark moves with its box."""
    choices = torch.cat([torch.zeros_like(centres[:, :1]), centres], 1)
    return choices[:, (columns[:, :, None] - choices[:, None]).var(0).argmin(1)]


def _as_rows(tensor: Tensor) -> Tensor:
    """Reshape one image's output to (rows, columns). The columns of a feature map are its channels."""
    if tensor.ndim == 3:
        return tensor.flatten(1).T
    return tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1)


def _box_columns(a: Prediction, b: Prediction) -> dict[str, _Columns]:
    """Return the centres as offsets from their cells, and the sizes as logarithms."""
    assert a.boxes is not None and b.boxes is not None
    boxes = a.boxes[0], b.boxes[0]
    if levels := a.levels or b.levels:
        strides = torch.cat([torch.full((level.candidates, 1), level.stride) for level in levels])
        origins = (torch.cat([level.cell_indices() for level in levels]) + 0.5) * strides
    else:
        strides = torch.full_like(boxes[0][:, :1], 16.0)
        origins = boxes[0][:, :2]
    cell_sizes = torch.maximum(strides, boxes[0][:, 2:] / 4)  # a large box needs less precision
    return {
        CENTRES: _Columns(*((side[:, :2] - origins) / cell_sizes for side in boxes)),
        SIZES: _Columns(*((side[:, 2:].clamp(min=0) + strides / 16).log() for side in boxes)),
    }


def _score_columns(a: Prediction, b: Prediction) -> dict[str, _Columns]:
    """Return objectness and class scores apart if both models give them so, and else their product."""
    assert a.classes is not None and b.classes is not None
    if a.objectness is not None and b.objectness is not None:
        return {OBJECTNESS: _Columns(a.objectness[0], b.objectness[0]), CLASSES: _Columns(a.classes[0], b.classes[0])}
    assert a.confidences is not None and b.confidences is not None
    return {CLASSES: _Columns(a.confidences[0], b.confidences[0])}


def _other_columns(a: Prediction, b: Prediction) -> dict[str, _Columns]:
    """Return the other outputs that have a row for each candidate, such as mask coefficients and landmarks."""
    assert a.boxes is not None
    columns = {}
    for name, tensor in a.auxiliary.items():
        if tensor.ndim == 3:
            position = _position_component(tensor[0], a.boxes[0, :, :2]) if name == EXTRA_COLUMNS else 0
            columns[name] = _Columns(tensor[0] - position, b.auxiliary[name][0] - position)
    return columns


class CandidateStatistics:
    """Accumulates the statistics of each kind of output, in constant memory."""

    def __init__(self, coarsest_resolution: float, class_names: Sequence[str] | None = None) -> None:
        """`coarsest_resolution` is the largest step that this precision may round a score to."""
        self._coarsest_resolution = coarsest_resolution
        self._class_names = class_names or ()
        self._moments: dict[str, _Moments] = {}
        self._has_coarse_scores = False
        self._resolved_candidates = 0

    @property
    def resolves_objectness(self) -> bool:
        """Whether objectness was compared. It was not if a model rounds nearly all of these scores to zero."""
        return not self._has_coarse_scores or self._resolved_candidates >= _MIN_RESOLVED

    def add(self, a: Prediction, b: Prediction) -> None:
        """Add a batch of predictions, which must have the same shapes and no NaN."""
        any_output = next(tensor for tensor in (a.boxes, a.classes, *a.auxiliary.values()) if tensor is not None)
        for index in range(len(any_output)):
            self._add_image(a.for_image(index), b.for_image(index))

    def _add_image(self, a: Prediction, b: Prediction) -> None:
        if a.classes is None:  # a head that we do not know
            for name in a.auxiliary:
                self._add_unweighted(name, a, b)
        elif a.boxes is None:
            self._accumulate(LOGITS, "", torch.ones(1), self._centred_logits(a, b))
        else:
            self._add_candidates(a, b)
            if _PROTOTYPES in a.auxiliary:
                self._add_unweighted(_PROTOTYPES, a, b)

    def _accumulate(self, name: str, group: str, weights: Tensor, columns: _Columns) -> None:
        if name not in self._moments:
            self._moments[name] = _Moments(tracks_mix_ups=name not in (CENTRES, SIZES))
        self._moments[name].add(group, weights, columns.a, columns.b)

    def _add_unweighted(self, name: str, a: Prediction, b: Prediction) -> None:
        columns = _Columns(_as_rows(a.auxiliary[name][0]), _as_rows(b.auxiliary[name][0]))
        self._accumulate(name, "", torch.ones(len(columns.a)), columns)

    def _centred_logits(self, a: Prediction, b: Prediction) -> _Columns:
        """Return a classifier's logits less their mean, from its probabilities if a model gives only those."""
        if LOGITS in a.auxiliary and LOGITS in b.auxiliary:
            logits = [a.auxiliary[LOGITS], b.auxiliary[LOGITS]]
        else:
            assert a.classes is not None and b.classes is not None
            resolution = max(_resolution(side, side, self._coarsest_resolution) for side in (a.classes, b.classes))
            logits = [(side.clamp(min=0) + max(2 * resolution, 1e-5)).log() for side in (a.classes, b.classes)]
        return _Columns(*(side - side.mean(1, keepdim=True) for side in logits))

    def _add_candidates(self, a: Prediction, b: Prediction) -> None:
        scores = _score_columns(a, b)
        resolutions = {}
        for name, both in scores.items():
            resolution_a = _resolution(both.a, scores[CLASSES].a, self._coarsest_resolution)
            resolution_b = _resolution(both.b, scores[CLASSES].b, self._coarsest_resolution)
            resolutions[name] = max(resolution_a, resolution_b)

        if OBJECTNESS in scores:
            objectness = scores[OBJECTNESS]
            resolution = resolutions[OBJECTNESS]
        else:  # the best class score stands in
            objectness = _Columns(*(side.amax(1, keepdim=True) for side in scores[CLASSES]))
            resolution = resolutions[CLASSES]
        if resolution > _COARSE_RESOLUTION:
            self._has_coarse_scores = True
            self._resolved_candidates += int((objectness.a > 8 * resolution).sum())

        # Likely objects count for more, but the square root leaves the rest enough to show a fault by themselves.
        weight_a, weight_b = ((side[:, 0].clamp(0, 1) + max(resolution, 1e-6)).sqrt() for side in objectness)
        weights = weight_a + weight_b

        columns = _box_columns(a, b)
        for name, both in scores.items():
            columns[name] = _Columns(*(_to_logits(side, resolutions[name]) for side in both))
        columns.update(_other_columns(a, b))
        for group, rows in _groups(a if a.levels else b, len(weights)):
            for name, both in columns.items():
                self._accumulate(name, group, weights[rows], _Columns(both.a[rows], both.b[rows]))

    def report(self, limits: Mapping[str, StatLimits], scope: str) -> list[Statistic]:
        """Return each statistic of each kind of output, at its worst column and group, with its limit."""
        statistics: list[Statistic] = []
        for name, moments in self._moments.items():
            statistics += self._report_output(name, moments.stats(), limits.get(name, limits[OTHERS]), scope)
        return statistics

    def _report_output(self, name: str, stats: _GroupStats, limits: StatLimits, scope: str) -> Iterator[Statistic]:
        unit = _unit_of_each_column(name, stats)

        def worst(aspect: Aspect, values: Tensor, limit: float) -> Statistic:
            """Pick the largest of (groups, columns) values. An axis of length one has been averaged."""
            group, column = divmod(int(values.abs().argmax()), values.shape[1])
            column_label = self._column_label(name, column) if values.shape[1] == len(unit) else ""
            group_label = stats.groups[group] if len(values) > 1 else ""
            where = ", ".join(filter(None, (column_label, group_label)))
            return Statistic(
                scope, name, aspect, float(values[group, column]), limit, _UNITS.get(name, "spreads"), where
            )

        noise = worst("noise", stats.error_variance.mean(0, keepdim=True).sqrt() / unit, limits.noise)
        slack = max(noise.value / limits.noise, 1)  # more rounding noise brings more bias by chance
        yield worst("bias", stats.bias.mean(0, keepdim=True) / unit, limits.bias * slack)
        if len(stats.groups) > 1:
            yield worst("local bias", stats.bias / unit, limits.local_bias * slack)

        deviation_change = (stats.variance_b.sqrt() - stats.variance_a.sqrt()) / unit
        if len(unit) > 2:  # x and y, or width and height, are kept apart
            deviation_change = deviation_change.mean(1, keepdim=True)
        yield worst("scale", deviation_change, limits.scale * slack)
        yield noise

        if stats.cross_variance is not None:
            to_nearest_other, nearest = stats.cross_variance.clone().fill_diagonal_(torch.inf).min(1)
            floor = (limits.noise * unit / 10) ** 2  # for columns that are nearly equal in A
            ratios = (stats.cross_variance.diagonal() / (to_nearest_other + floor)).sqrt()
            column = int(ratios.argmax())
            where = f"{self._column_label(name, column)} for {self._column_label(name, int(nearest[column]))}"
            yield Statistic(scope, name, "mix-up", float(ratios[column]), limits.mix_up, "ratio", where)

    def _column_label(self, name: str, index: int) -> str:
        if name in (CLASSES, LOGITS):
            return repr(self._class_names[index]) if index < len(self._class_names) else f"class {index}"
        return _COLUMN_LABELS[name][index] if name in _COLUMN_LABELS else f"channel {index}"


def _unit_of_each_column(name: str, stats: _GroupStats) -> Tensor:
    """Return each column's unit of error: 1, or A's standard deviation for an output with no natural unit."""
    if name in _UNITS:
        return torch.ones(stats.bias.shape[1], dtype=torch.float64)
    variance = stats.variance_a.mean(0)
    # The floor keeps a nearly constant column from deciding. A mask is a sum over columns, so there it is higher.
    floor = variance.mean() if name in _MASK_OUTPUTS else variance.median() / 4
    return (variance + floor).sqrt().clamp(min=1e-6)
