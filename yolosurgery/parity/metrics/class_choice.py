"""Comparing the class indices of a graph that keeps only each box's best class.

Rounding may swap two classes whose scores are close, so indices are not compared for equality. The regret of a choice
is the log ratio of the best score to the chosen class's score, in the model that has every class's score. It is near
zero for a swap of close classes, and large for a wrong one.
"""

from collections import Counter
from collections.abc import Sequence

import torch

from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.metrics.errors import CONFIDENT
from yolosurgery.results import Statistic

CLASS_INDICES = "class indices"
_MIN_SCORE = 1e-5  # below this, a runtime's sigmoid is too coarse to rank the classes
_MAX_REGRET = 3.0  # also that of any other choice, if neither model has every class's score
_PRIOR_BOXES = 4  # with no regret, added to each class so that one noisy box does not decide


class ClassChoiceStats:
    """Accumulates the regret of one model's choices, by the class that the other model finds best."""

    def __init__(self, class_names: Sequence[str] | None) -> None:
        self._class_names = class_names or ()
        self._boxes: Counter[int] = Counter()
        self._regrets: dict[tuple[int, int], float] = {}  # the sum, by the best class and the chosen one

    def add(self, a: Prediction, b: Prediction) -> None:
        """Add a batch of predictions of the same shapes. Any that hold every class's score are left out."""
        if a.labels is None or b.labels is None or a.is_after_nms:
            return
        reference, chooser = (b, a) if a.all_confidences is None and b.all_confidences is not None else (a, b)
        assert reference.labels is not None and chooser.labels is not None
        minimum = CONFIDENT if reference.all_confidences is None else _MIN_SCORE
        is_ranked = (a.best_confidences > minimum) & (b.best_confidences > minimum)
        self._boxes.update(dict(enumerate(torch.bincount(reference.labels[is_ranked]).tolist())))

        differs = is_ranked & (reference.labels != chooser.labels)
        chosen = chooser.labels[differs]
        regrets = torch.full(chosen.shape, _MAX_REGRET, device="cpu")
        if reference.all_confidences is not None:
            scores = reference.all_confidences[differs]
            exists = chosen < scores.shape[1]
            chosen_scores = scores.gather(1, (chosen * exists)[:, None])[:, 0] * exists
            regrets = (scores.amax(1) / chosen_scores).log().clamp(max=_MAX_REGRET)
        pairs = zip(reference.labels[differs].tolist(), chosen.tolist(), strict=True)
        for pair, regret in zip(pairs, regrets.tolist(), strict=True):
            self._regrets[pair] = self._regrets.get(pair, 0) + regret

    @property
    def seen_classes(self) -> set[int]:
        """The classes that were the best of some candidate. No other's index was compared."""
        return {index for index, boxes in self._boxes.items() if boxes}

    def report(self, scope: str, limit: float) -> list[Statistic]:
        """Return the mean regret of the class where it is largest, or nothing if no indices were compared."""
        if not self._boxes:
            return []
        means: dict[int, float] = {}
        for (best, _), regret in self._regrets.items():
            means[best] = means.get(best, 0) + regret / (self._boxes[best] + _PRIOR_BOXES)
        if not means:
            return [Statistic(scope, CLASS_INDICES, "mix-up", 0.0, limit, "ratio", "")]
        worst = max(means, key=means.__getitem__)
        _, chosen = max((pair for pair in self._regrets if pair[0] == worst), key=self._regrets.__getitem__)
        where = f"{self._name(chosen)} for {self._name(worst)}"
        return [Statistic(scope, CLASS_INDICES, "mix-up", means[worst], limit, "ratio", where)]

    def _name(self, index: int) -> str:
        return repr(self._class_names[index]) if index < len(self._class_names) else f"class {index}"
