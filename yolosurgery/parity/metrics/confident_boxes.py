"""How B departs from A on the boxes that they are sure of, for INT8 whose layers cannot be seen.

Rounding moves these far less than it moves the background, so their limits are several times tighter than those over
all candidates. But they exist only in images of what the model finds.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.metrics.errors import CONFIDENT
from yolosurgery.parity.metrics.statistics import CENTRES, SIZES
from yolosurgery.results import Aspect, Statistic

SCOPE, SCORES = "confident", "scores"
ENOUGH_IMAGES, _ENOUGH_BOXES, _ENOUGH_ON_A_LEVEL = 6, 100, 50
# The columns, the unit, and what rounding may cause: the bias, that on one level, and the mean absolute difference.
_KINDS = {
    CENTRES: ({0: "x", 1: "y"}, "box lengths", 0.008, 0.015, 0.013),
    SIZES: ({2: "width", 3: "height"}, "log ratio", 0.02, 0.03, 0.055),
    SCORES: ({4: ""}, "of 1", 0.03, 0.05, 0.055),
}


class ConfidentBoxStats:
    def __init__(self) -> None:
        self._images = 0
        self._sums: dict[float, Tensor] = defaultdict(
            lambda: torch.zeros(3, 5, device="cpu")
        )  # 1, d and |d|, by stride

    def add(self, a: Prediction, b: Prediction) -> None:
        """Of one image, with the same shapes. Both sides choose the boxes, since either alone would bias the scores."""
        if a.boxes is None or b.boxes is None or a.confidences is None or b.confidences is None:
            return
        best, labels = ((a.confidences[0] + b.confidences[0]) / 2).max(1)
        is_sure, levels = best > CONFIDENT, a.levels or b.levels
        strides = (
            torch.cat([torch.full((n.candidates,), n.stride) for n in levels]) if levels else torch.zeros_like(best)
        )
        first, second, strides = a.boxes[0, is_sure], b.boxes[0, is_sure], strides[is_sure]
        sizes = [side[:, 2:].maximum(strides[:, None].clamp(min=8)) for side in (first, second)]
        scores = (b.confidences[0] - a.confidences[0]).gather(1, labels[:, None])[is_sure]
        differences = torch.cat([(second[:, :2] - first[:, :2]) / sizes[0], (sizes[1] / sizes[0]).log(), scores], 1)
        self._images += bool(is_sure.any())
        for stride in strides.unique().tolist():
            own = differences[strides == stride]
            self._sums[stride] += torch.stack([torch.ones_like(own), own, own.abs()]).sum(1)

    @property
    def are_enough(self) -> bool:
        return self._images >= ENOUGH_IMAGES and sum(int(sums[0, 0]) for sums in self._sums.values()) >= _ENOUGH_BOXES

    def report(self) -> Iterator[Statistic]:
        whole = torch.stack(list(self._sums.values())).sum(0)
        levels = {f"stride {s:g}": sums for s, sums in self._sums.items() if s and sums[0, 0] >= _ENOUGH_ON_A_LEVEL}
        for name, (columns, unit, bias, local_bias, noise) in _KINDS.items():
            figures: list[tuple[Aspect, dict[str, Tensor], int, float]] = [
                ("bias", {"": whole}, 1, bias),
                ("local bias", levels, 1, local_bias),
                ("noise", {"": whole}, 2, noise),
            ]
            for aspect, groups, row, limit in figures:
                found = {
                    ", ".join(filter(None, (label, group))): float(sums[row, column] / sums[0, column])
                    for group, sums in groups.items()
                    for column, label in columns.items()
                }
                if found:
                    where = max(found, key=lambda place: abs(found[place]))
                    yield Statistic(SCOPE, name, aspect, found[where], limit, unit, where)
