"""What was measured of two models, for the judge to decide on."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from yolosurgery.backends.runner import Output
from yolosurgery.parity.decoding.pairing import ModelPair
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.metrics.confident_boxes import ConfidentBoxStats
from yolosurgery.parity.metrics.errors import CONFIDENT, FP32, ErrorAccumulator
from yolosurgery.parity.metrics.statistics import Statistics
from yolosurgery.parity.strays import OutlierImages
from yolosurgery.parity.tolerances import ToleranceProfile
from yolosurgery.results import Accuracy, DetectionCounts, LayerDifference


class Differences:
    """Between one set of outputs on each side, in constant memory."""

    def __init__(self, standard: ToleranceProfile, names: list[str] | None = None) -> None:
        self.tally = ErrorAccumulator()
        self.statistics = Statistics(standard.score_step, names)
        self.sightings = ConfidentBoxStats()
        self._standard = standard

    def add(self, a: Prediction, b: Prediction) -> float:
        """Returns the worst difference in scores."""
        score_error = self.tally.add(a, b)
        if self._standard.allowances and all(math.isfinite(m.worst) for m in self.tally.measures(FP32)):
            self.statistics.add(a, b)
            self.sightings.add(a, b)
        return score_error


@dataclass
class Evidence:
    standard: ToleranceProfile
    pair: ModelPair | None = None  # None if the whole model cannot be run
    inputs: list[Tensor] = field(default_factory=list)  # a few, for a closer look; the worst one first
    layers: list[LayerDifference] | None = None  # if the caller knows which layers correspond; each must then agree
    layer_remarks: dict[int, str] = field(default_factory=dict)  # what is wrong where an error has no size
    counts: DetectionCounts | None = None
    accuracy: Accuracy | None = None
    accuracy_at_trained_size: Accuracy | None = None  # with A at its trained size, if the comparison was at another
    highest_scores: Tensor | None = None  # (side, class), among the confident boxes
    strays: OutlierImages = field(default_factory=OutlierImages)
    images: int = 0
    skipped: int = 0

    def __post_init__(self) -> None:
        names = (self.pair.a.names or self.pair.b.names) if self.pair else None
        self.outputs = Differences(self.standard, names)
        self.further = [Differences(self.standard, names) for _ in (self.pair.further if self.pair else ())]

    def _note_highest_scores(self, *predictions: Prediction) -> None:
        for side, prediction in enumerate(predictions):
            if prediction.boxes is None or prediction.classes is None or self.layers is not None:
                continue
            scores = prediction.confidences_of((prediction.best[0] >= CONFIDENT).nonzero()[:, 0])
            if self.highest_scores is None:
                self.highest_scores = scores.new_zeros(len(predictions), scores.shape[1])
            if scores.shape[1] == self.highest_scores.shape[1]:
                self.highest_scores[side] = torch.cat([self.highest_scores[side, None], scores]).amax(0)

    def add(self, images: Tensor, a: Output, b: Output) -> tuple[Prediction, Prediction, float]:
        """Gives both predictions, and the worst difference in their scores."""
        assert self.pair
        for pair, differences in zip(self.pair.further, self.further, strict=True):
            differences.add(pair.a.read(a, images), pair.b.read(b, images))
        first, second = self.pair.a.read(a, images), self.pair.b.read(b, images)
        self._note_highest_scores(first, second)
        return first, second, self.outputs.add(first, second)
