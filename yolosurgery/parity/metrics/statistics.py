"""How B departs from A over every candidate, for arithmetic too coarse to judge by its worst error.

Rounding scatters each output around A's value. A fault moves many of them one way, stretches them, or puts one
column in another's place. An image has thousands of candidates for each level, anchor and class, so those
show even when the model finds no object in it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.parity.decoding.layouts import EXTRAS
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.results import Aspect, Statistic

CENTRES, SIZES, OBJECTNESS, CLASSES, OTHERS = "box centres", "box sizes", "objectness", "class scores", "others"
_UNITS = {CENTRES: "cells", SIZES: "log ratio", OBJECTNESS: "logits", CLASSES: "logits"}
_MOST_COLUMNS_TO_CROSS = 1500
_ENOUGH = 20  # candidates that score clearly above what the file can resolve


class StatLimits(NamedTuple):
    """What rounding may do to one kind of output."""

    bias: float  # a column's mean difference
    local_bias: float  # the same on one level and anchor
    scale: float  # the difference in spread there
    noise: float  # a column's scatter
    mix_up: float = 1.5  # how much further it may be from its own counterpart than from another column

    def doubled(self) -> "StatLimits":
        """But for the bias, which is what tells a fault."""
        return StatLimits(self.bias, *(2 * limit for limit in self[1:]))


class _Moments:
    """Weighted sums of each column on both sides, for each group of candidates."""

    def __init__(self, crosses: bool) -> None:
        self.crosses = crosses
        self.sums: dict[str, Tensor] = {}  # the weights, a, b, a², b² and (b − a)²
        self.products: dict[str, Tensor] = {}  # each of b's columns with each of a's

    def add(self, group: str, weights: Tensor, a: Tensor, b: Tensor) -> None:
        weights, a, b = weights.double(), a.double(), b.double()
        terms = [weights @ term for term in (a, b, a * a, b * b, (b - a) ** 2)]
        self.sums[group] = self.sums.get(group, 0) + torch.stack([weights.sum().expand(a.shape[1]), *terms])
        if self.crosses and 1 < a.shape[1] <= _MOST_COLUMNS_TO_CROSS:
            self.products[group] = self.products.get(group, 0) + (b * weights[:, None]).T @ a

    def figures(self) -> "_Figures":
        sums = torch.stack(list(self.sums.values()), 1)
        a, b, aa, bb, dd = sums[1:] / sums[0]
        spreads = (aa - a * a).clamp(min=0), (bb - b * b).clamp(min=0)
        apart = None
        if self.products:
            together = torch.stack(list(self.products.values())) / sums[0, :, :1, None] - b[..., None] * a[:, None]
            apart = (spreads[1][..., None] + spreads[0][:, None] - 2 * together).mean(0).clamp(min=0)
        return _Figures(list(self.sums), b - a, (dd - (b - a) ** 2).clamp(min=0), *spreads, apart)


@dataclass(frozen=True)
class _Figures:
    """Each tensor is (groups, columns), but for `apart`: the variance of b's column minus each of a's."""

    groups: list[str]
    bias: Tensor
    scatter: Tensor
    variance_a: Tensor
    variance_b: Tensor
    apart: Tensor | None


def _resolution(scores: Tensor, beside: Tensor, coarsest: float) -> float:
    """A score that was quantised is zero below its first step, and so says nothing about smaller ones."""
    if (scores > 0).all():
        return 0.0
    positive = scores[scores > 0] if (scores > 0).any() else beside[beside > 0]
    return min(float(positive.min()), coarsest) if len(positive) else coarsest


def _as_logits(scores: Tensor, resolution: float) -> Tensor:
    """Flattened at both ends, where a difference changes no detection."""
    scores = scores.clamp(0, 1)
    return ((scores + max(2 * resolution, 1e-5)) / (1 - scores + max(2 * resolution, 2e-3))).log()


def _groups(prediction: Prediction, count: int) -> Iterator[tuple[str, slice]]:
    start = 0
    for level in prediction.levels:
        for anchor in range(level.anchors):
            name = f"stride {level.stride:g}" + (f", anchor {anchor}" if level.anchors > 1 else "")
            yield name, slice(start, start := start + level.height * level.width)
    if not prediction.levels:
        yield "", slice(0, count)


def _without_position(columns: Tensor, centres: Tensor) -> Tensor:
    """For each column, the box's x, its y or nothing: whichever it follows. A landmark moves with its box."""
    choices = torch.cat([torch.zeros_like(centres[:, :1]), centres], 1)
    return choices[:, (columns[:, :, None] - choices[:, None]).var(0).argmin(1)]


class Statistics:
    def __init__(self, coarsest_step: float, names: Sequence[str] | None = None) -> None:
        """`coarsest_step` is the most that this precision may round a score by."""
        self._coarsest, self._names = coarsest_step, names or ()
        self._moments: dict[str, _Moments] = {}
        self._is_coarse, self._resolved = False, 0

    @property
    def sees_objectness(self) -> bool:
        """False if a side rounds small scores to zero, and the inputs gave hardly any others."""
        return not self._is_coarse or self._resolved >= _ENOUGH

    def _add(self, name: str, group: str, weights: Tensor, a: Tensor, b: Tensor) -> None:
        crosses = name not in (CENTRES, SIZES)
        self._moments.setdefault(name, _Moments(crosses)).add(group, weights, a, b)

    def add(self, a: Prediction, b: Prediction) -> None:
        """Both have the same shapes, and no NaN."""
        for index in range(len(next(t for t in (a.boxes, a.classes, *a.others.values()) if t is not None))):
            one, other = a.image(index), b.image(index)
            if one.boxes is not None and one.classes is not None:
                self._add_candidates(one, other)
            elif one.classes is not None:
                self._add("logits", "", torch.ones(1), *self._centred_logits(one, other))
                continue
            for name, tensor in one.others.items():
                if name == "mask prototypes" or one.classes is None:
                    first, second = (self._as_columns(t[0]) for t in (tensor, other.others[name]))
                    self._add(name, "", torch.ones(len(first)), first, second)

    @staticmethod
    def _as_columns(tensor: Tensor) -> Tensor:
        return tensor.flatten(1).T if tensor.ndim == 3 else tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1)

    def _centred_logits(self, a: Prediction, b: Prediction) -> list[Tensor]:
        logits = [side.others["logits"] for side in (a, b) if "logits" in side.others]
        if len(logits) < 2:
            chances = [side.classes for side in (a, b) if side.classes is not None]
            step = max(_resolution(side, side, self._coarsest) for side in chances)
            logits = [(side.clamp(min=0) + max(2 * step, 1e-5)).log() for side in chances]
        return [side - side.mean(1, keepdim=True) for side in logits]

    def _add_candidates(self, a: Prediction, b: Prediction) -> None:
        assert a.boxes is not None and b.boxes is not None
        has_objectness = a.objectness is not None and b.objectness is not None
        classes = [t[0] for side in (a, b) if (t := side.classes if has_objectness else side.confidences) is not None]
        scores = {CLASSES: classes}
        if has_objectness:
            scores[OBJECTNESS] = [side.objectness[0] for side in (a, b) if side.objectness is not None]
        leading = scores.get(OBJECTNESS) or [side.amax(1, keepdim=True) for side in classes]
        steps = {
            name: max(_resolution(side, beside, self._coarsest) for side, beside in zip(sides, classes, strict=True))
            for name, sides in scores.items()
        }
        step = steps.get(OBJECTNESS, steps[CLASSES])
        self._is_coarse |= step > 1e-3
        self._resolved += int((leading[0] > 8 * step).sum()) if step > 1e-3 else 0

        # Likely objects count for more, but the square root leaves the rest enough to show a fault by themselves.
        weights = sum((side[:, 0].clamp(0, 1) + max(step, 1e-6)).sqrt() for side in leading) + torch.zeros(())
        boxes, levels = (a.boxes[0], b.boxes[0]), a.levels or b.levels
        strides, origins = torch.full_like(boxes[0][:, :1], 16.0), boxes[0][:, :2]
        if levels:
            strides = torch.cat([torch.full((level.candidates, 1), level.stride) for level in levels])
            origins = (torch.cat([level.cells() for level in levels]) + 0.5) * strides
        cells = torch.maximum(strides, boxes[0][:, 2:] / 4)  # a large box needs less precision
        columns = {
            CENTRES: [(side[:, :2] - origins) / cells for side in boxes],
            SIZES: [(side[:, 2:].clamp(min=0) + strides / 16).log() for side in boxes],
            **{name: [_as_logits(side, steps[name]) for side in scores[name]] for name in reversed(scores)},
        }
        for name, tensor in a.others.items():
            if tensor.ndim == 3:
                position = _without_position(tensor[0], boxes[0][:, :2]) if name == EXTRAS else 0
                columns[name] = [tensor[0] - position, b.others[name][0] - position]
        for group, rows in _groups(a if a.levels else b, len(weights)):
            for name, (first, second) in columns.items():
                self._add(name, group, weights[rows], first[rows], second[rows])

    def _column(self, name: str, index: int) -> str:
        if name in (CLASSES, "logits"):
            return repr(self._names[index]) if index < len(self._names) else f"class {index}"
        labels = {CENTRES: ("x", "y"), SIZES: ("width", "height"), OBJECTNESS: ("",)}
        return labels[name][index] if name in labels else f"channel {index}"

    def report(self, allowances: Mapping[str, StatLimits], scope: str) -> list[Statistic]:
        return [
            statistic
            for name, moments in self._moments.items()
            for statistic in self._judged(name, moments.figures(), allowances.get(name, allowances[OTHERS]), scope)
        ]

    def _judged(self, name: str, figures: _Figures, allowed: StatLimits, scope: str) -> Iterator[Statistic]:
        unit = torch.ones(figures.bias.shape[1], dtype=torch.float64)
        if name not in _UNITS:  # these have no scale of their own, so they count in shares of their spread
            variance = figures.variance_a.mean(0)
            floor = variance.mean() if name.startswith("mask") else variance.median() / 4  # a mask is their sum
            unit = (variance + floor).sqrt().clamp(min=1e-6)

        def worst(aspect: Aspect, values: Tensor, limit: float) -> Statistic:
            """`values` is (groups, columns); an axis of length one has been averaged."""
            group, column = divmod(int(values.abs().argmax()), values.shape[1])
            places = [self._column(name, column) if values.shape[1] == len(unit) else ""]
            places += [figures.groups[group] if len(values) > 1 else ""]
            value, where = float(values[group, column]), ", ".join(filter(None, places))
            return Statistic(scope, name, aspect, value, limit, _UNITS.get(name, "spreads"), where)

        noise = worst("noise", figures.scatter.mean(0, keepdim=True).sqrt() / unit, allowed.noise)
        slack = max(noise.value / allowed.noise, 1)  # more rounding brings more bias by chance
        stretch = (figures.variance_b.sqrt() - figures.variance_a.sqrt()) / unit
        yield worst("bias", figures.bias.mean(0, keepdim=True) / unit, allowed.bias * slack)
        if len(figures.groups) > 1:
            yield worst("local bias", figures.bias / unit, allowed.local_bias * slack)
        yield worst("scale", stretch.mean(1, keepdim=True) if len(unit) > 2 else stretch, allowed.scale * slack)
        yield noise
        if figures.apart is not None:
            rivals, nearest = figures.apart.clone().fill_diagonal_(torch.inf).min(1)
            ratios = (figures.apart.diagonal() / (rivals + (allowed.noise * unit / 10) ** 2)).sqrt()
            column = int(ratios.argmax())
            where = f"{self._column(name, column)} for {self._column(name, int(nearest[column]))}"
            yield Statistic(scope, name, "mix-up", float(ratios[column]), allowed.mix_up, "ratio", where)
