"""What was measured of two models. Each check takes one of these objects, and returns findings.

A is the reference, and B the model that is checked against it. Measurements that need further runs of the models are
cached properties, so they are made when a check first asks, and the order of the checks does not matter.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from yolosurgery.backends.runner import Output
from yolosurgery.parity import diagnosis
from yolosurgery.parity.decoding.pairing import ModelPair
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.metrics.black_box_stats import ConfidentBoxStats, OutlierImages
from yolosurgery.parity.metrics.class_choice import ClassChoiceStats
from yolosurgery.parity.metrics.detections import DetectionSummary, Pairing, pair_predictions
from yolosurgery.parity.metrics.errors import CONFIDENT, CONFIDENT_BOXES, ErrorAccumulator, differ_clearly
from yolosurgery.parity.metrics.kernels import ChangedKernel, find_changed_kernel
from yolosurgery.parity.metrics.layer_errors import measure_layer_errors
from yolosurgery.parity.metrics.layer_isolation import IsolatedLayers, isolate_layers
from yolosurgery.parity.metrics.sensitivity import is_input_independent
from yolosurgery.parity.metrics.statistics import CandidateStatistics
from yolosurgery.parity.tolerances import ToleranceProfile
from yolosurgery.results import Accuracy, Finding, LayerDifference, Measure, Recovery, SkippedImage, Statistic, Subject

MAIN_SCOPE = "model"  # the scope of the first set of outputs; a further set goes by the name of its layout
HEAD_SCOPE = "head"  # the scope of statistics for which both heads read the same features
BEST_CLASS = "the best class"  # the name of the one column of scores, where only that is kept
_TYPICAL_LAYER_NOISE = 0.065  # the most that the layers of a right INT8 model add, as an RMS over all of them


class OutputErrors:
    """The errors of one set of outputs. Most models have one set, but a graph may give decoded rows and raw maps."""

    def __init__(
        self,
        scope: str,
        profile: ToleranceProfile,
        class_names: list[str] | None = None,
        keeps_best_class: bool = False,
    ) -> None:
        column_names = [BEST_CLASS] if keeps_best_class else None
        self.scope = scope
        self.errors = ErrorAccumulator()
        self.statistics = CandidateStatistics(profile.score_resolution, column_names or class_names)
        self.confident_boxes = ConfidentBoxStats()
        self.class_choice = ClassChoiceStats(class_names)
        self._precision = profile.precision

    def add(self, a: Prediction, b: Prediction) -> float:
        """Compare the predictions for one batch, and return their worst score error."""
        score_error = self.errors.add(a, b)
        if self.errors.are_finite:
            self.class_choice.add(a, b)
        if self._precision != "fp32" and self.errors.are_finite:
            self.statistics.add(a, b)
            if self._precision == "int8":
                self.confident_boxes.add(a, b)
        return score_error


@dataclass
class Evidence:
    """The part of the evidence that a verification and a conversion share: the errors of the outputs."""

    profile: ToleranceProfile
    pair: ModelPair | None = None  # None if the whole model could not be run
    inputs: list[Tensor] = field(default_factory=list)  # a few batches, for further runs; the worst comes first
    dtype: torch.dtype = torch.float32  # that the models were run in

    def __post_init__(self) -> None:
        names = (self.pair.a.class_names or self.pair.b.class_names) if self.pair else None
        self.outputs = [OutputErrors(MAIN_SCOPE, self.profile, names, bool(self.pair and self.pair.a.keeps_best_class))]
        for further in self.pair.secondary_pairs if self.pair else ():
            graph = further.b if further.b.runner.network is None else further.a
            self.outputs.append(OutputErrors(graph.layout.name, self.profile, names))

    def add(self, images: Tensor, output_a: Output, output_b: Output) -> tuple[Prediction, Prediction, float]:
        """Compare both models' outputs for one batch. Return A's predictions, B's, and their worst score error."""
        assert self.pair
        for further, errors in zip(self.pair.secondary_pairs, self.outputs[1:], strict=True):
            errors.add(further.a.decode(output_a, images), further.b.decode(output_b, images))
        a = self.pair.a.decode(output_a, images)
        b = self.pair.b.decode(output_b, images)
        return a, b, self.outputs[0].add(a, b)

    def measures(self) -> Iterator[tuple[OutputErrors, Measure]]:
        """Yield the worst error of each kind of output, with its tolerance, and the set that it is from."""
        for outputs in self.outputs:
            for measure in outputs.errors.measures(self.profile.tolerances):
                yield outputs, replace(measure, tolerance=self.profile.raised.get(measure.name, measure.tolerance))

    def reported_measures(self) -> list[Measure]:
        """Return the measures as a report lists them, with the scope in the names of further sets."""
        return [
            measure if outputs.scope == MAIN_SCOPE else replace(measure, name=f"{outputs.scope}: {measure.name}")
            for outputs, measure in self.measures()
        ]

    @property
    def are_comparable(self) -> bool:
        """Whether the outputs have the same shapes, and no NaN or infinity. Finer measurements need that."""
        return all(outputs.errors.are_finite for outputs in self.outputs)

    @cached_property
    def is_input_independent(self) -> bool:
        """Whether A's output barely depends on the image, so that agreeing with it proves nothing."""
        return self.pair is not None and self.are_comparable and is_input_independent(self.pair.a, self.inputs)

    def layers_over_tolerance(self, layers: list[LayerDifference]) -> list[LayerDifference]:
        """Return those of `layers` whose error is too large."""
        tolerance = self.profile.layer_tolerance
        return [layer for layer in layers if tolerance is not None and layer.error > tolerance]


@dataclass
class VerificationEvidence(Evidence):
    """What `verify` and `export` measured on real images. Nothing is known of how B was made."""

    pair: ModelPair = field()
    images: int = 0  # that were compared
    crops: int = 0  # augmented crops of those, which were added for the statistics
    skipped: list[SkippedImage] = field(default_factory=list)
    accuracy: Accuracy | None = None  # with --data
    accuracy_at_trained_size: Accuracy | None = None  # with A at its trained size, if the comparison was at another
    highest_scores: Tensor | None = None  # (2, classes): of A and of B, among their confident boxes
    outliers: OutlierImages = field(default_factory=OutlierImages)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.detections = DetectionSummary((self.pair.a.class_names, self.pair.b.class_names))
        self._layer_errors: dict[bool, list[LayerDifference]] = {}
        self._first_two: list[tuple[torch.Size, Prediction]] = []  # of A's predictions, each with its image's shape

    def add(self, images: Tensor, output_a: Output, output_b: Output) -> tuple[Prediction, Prediction, float]:
        a, b, score_error = super().add(images, output_a, output_b)
        self._update_highest_scores(0, a)
        self._update_highest_scores(1, b)
        if len(self._first_two) < 2:
            self._first_two.append((images.shape, a))
        return a, b, score_error

    @cached_property
    def is_input_independent(self) -> bool:
        """Whether A's output barely depends on the image. The first two images mostly show that it does."""
        if len(self._first_two) == 2 and self.are_comparable:
            (first_shape, first), (second_shape, second) = self._first_two
            if first_shape == second_shape and differ_clearly(first, second):
                return False
        return super().is_input_independent

    def pair_detections(self, a: Prediction, b: Prediction) -> Pairing | None:
        """Pair the detections in the two predictions that `add` has just returned."""
        return pair_predictions(a, b, self.profile.score_margin)

    def _update_highest_scores(self, row: int, prediction: Prediction) -> None:
        if prediction.boxes is None or prediction.classes is None:
            return
        rows = (prediction.best_confidences[0] >= CONFIDENT).nonzero()[:, 0]
        scores = replace(prediction, labels=None).confidences_at(rows)  # with labels, the one column stays as it is
        if self.highest_scores is None:
            self.highest_scores = scores.new_zeros(2, scores.shape[1])
        if scores.shape[1] == self.highest_scores.shape[1]:
            self.highest_scores[row] = torch.cat([self.highest_scores[row, None], scores]).amax(0)

    @property
    def is_classification(self) -> bool:
        """Whether A is a classifier."""
        return self.pair.a.layout.task == "classify"

    @property
    def are_torch_models(self) -> bool:
        """Whether both are checkpoints or live models, and neither is a graph."""
        return bool(self.pair.a.runner.network and self.pair.b.runner.network)

    @property
    def has_few_detections(self) -> bool:
        """Whether there is less than one matched detection in each image, as in images unlike the model's own."""
        return self.detections.counts is not None and self.detections.counts.matched < self.images

    @property
    def is_comparable_int8(self) -> bool:
        """Whether the checks and the measurements for INT8 apply."""
        return self.profile.precision == "int8" and self.are_comparable

    @cached_property
    def isolated_layers(self) -> IsolatedLayers | None:
        """The error of each INT8 layer when both models give it the same input. None if B's layers are hidden."""
        if not self.is_comparable_int8:
            return None
        return isolate_layers(self.pair, self.inputs, self.profile.score_resolution)

    @cached_property
    def changed_kernel(self) -> ChangedKernel | None:
        """The first of an INT8 graph's kernels that is not a rounding of the checkpoint's."""
        model, graph = sorted((self.pair.a.runner, self.pair.b.runner), key=lambda runner: runner.network is None)
        if not self.is_comparable_int8 or model.network is None:
            return None
        return find_changed_kernel(model.network, graph.kernels())

    @cached_property
    def int8_mistake(self) -> Finding | None:
        """A common mistake that brings A closer to an INT8 B. Its effect can be as small as rounding's."""
        if not self.is_comparable_int8:
            return None
        return diagnosis.find_common_mistake(self.pair, self.typical_inputs, "int8")

    @property
    def typical_inputs(self) -> list[Tensor]:
        """The inputs, with the worst one, which is the least typical, last."""
        return self.inputs[::-1]

    @cached_property
    def statistics(self) -> list[Statistic]:
        """Below fp32, the statistics over all candidates, and then those of the head or of the confident boxes.

        Where only each box's best class is kept, that choice has a statistic in any precision.
        """
        if not self.are_comparable:
            return []
        class_choice = self.outputs[0].class_choice.report(MAIN_SCOPE, self.profile.max_class_regret)
        if self.profile.precision == "fp32":
            return class_choice
        isolated = self.isolated_layers
        limits = self.profile.stat_limits
        # Images unlike the calibration images overrun its ranges, and are clipped. That is no fault if each
        # layer is right.
        if self.has_few_detections and isolated and isolated.head and isolated.rms_noise <= _TYPICAL_LAYER_NOISE:
            limits = {name: limit.doubled() for name, limit in limits.items()}
        statistics = [each for outputs in self.outputs for each in outputs.statistics.report(limits, outputs.scope)]
        if isolated and isolated.head:
            statistics += isolated.head.report(self.profile.head_stat_limits, HEAD_SCOPE)
        if isolated is None and self.outputs[0].confident_boxes.has_enough:
            statistics += self.outputs[0].confident_boxes.report()
        return statistics + class_choice

    def layer_errors(self, outputs_differ: bool) -> list[LayerDifference]:
        """Return the error at each layer, on the worst input. In INT8, that is the noise that each layer adds.

        Looking inside a graph means loading it again. So that is done only to locate a difference in the outputs, or
        if the outputs prove nothing.
        """
        if self.isolated_layers:
            return self.isolated_layers.layers
        # A merged model runs its sources' layers one after another, so they do not pair up with one source's.
        if self.profile.tolerances.relative is None or self.pair.a.kept_anchors:
            return []
        if not (outputs_differ or self.is_input_independent or self.are_torch_models):
            return []
        search_unnamed = outputs_differ and not self.are_torch_models
        if search_unnamed not in self._layer_errors:
            self._layer_errors[search_unnamed] = measure_layer_errors(self.pair, self.inputs[0], search_unnamed)
        return self._layer_errors[search_unnamed]


class LayerProblem(NamedTuple):
    """What is wrong with a rewritten layer, where that has no size."""

    kind: Literal[
        "other_shape",
        "not_finite",
        "original_not_finite",
        "not_zero",
        "crashes",
        "constant",
        "miswired",
        "changed",
        "other_weights",
    ]
    detail: object = None  # the two shapes for "other_shape", and the error's first line for "crashes"


@dataclass
class ConversionEvidence(Evidence):
    """What `convert`, `rewrite` and `merge` measured on probe images. It is known which layers correspond."""

    subject: Subject = "model"
    in_repo: bool = False  # the new model was run by the user's own code
    is_merge: bool = False
    is_new_architecture: bool = False  # from --cfg or a merge, so that no block can be checked alone
    layers: list[LayerDifference] = field(default_factory=list)
    layer_problems: dict[int, LayerProblem] = field(default_factory=dict)
    crash: str | None = None  # the error that the new model raised
    was_run_whole: bool = True
    original_error: str | None = None  # why the original was not run whole; None if it has blocks that are not stock
    needs_whole_run: bool = False  # some layers changed together

    def measures(self) -> Iterator[tuple[OutputErrors, Measure]]:
        # The probes are noise and tiny photos, so their confident boxes mean nothing.
        return ((outputs, measure) for outputs, measure in super().measures() if measure.name != CONFIDENT_BOXES)


class DamagedLayer(NamedTuple):
    """A layer that a lossy rewrite changed more than it declared."""

    subject: Subject
    layer: int
    name: str
    problem: LayerProblem


@dataclass
class LossyEvidence:
    """What was measured of a lossy rewrite: whether it left the other layers alone, and how far the outputs moved."""

    damaged_layer: DamagedLayer | None = None
    errors: ErrorAccumulator = field(default_factory=ErrorAccumulator)
    crash: str | None = None  # the error that the new model raised


@dataclass(frozen=True)
class AccuracyEvidence:
    """The mAP of two models that are meant to differ."""

    accuracy: Accuracy
    images: int  # that were scored
    skipped: int
    reference: str = "A"  # what messages call the first model


@dataclass(frozen=True)
class RecoveryEvidence:
    """The figures of a recovered model."""

    recovery: Recovery
    has_masks: bool


@dataclass(frozen=True)
class CandidateEvidence:
    """The speed and the accuracy of one of `optimize`'s candidates, and the goal that it is held to."""

    speedup: float
    accuracy: Accuracy  # of the baseline and of the candidate; its `max_drop` is the goal's
    min_speedup: float
    is_classifier: bool = False  # so `accuracy` holds top-1 accuracies


@dataclass(frozen=True)
class ConversionScope:
    """What a conversion set out to do, which limits what its verdict can claim."""

    is_compared: bool = True  # False for a yaml, and for a state dict that was only loaded
    is_lossy: bool = False
    is_recovered: bool = False
    is_from_state_dict: bool = False
    drops_levels: bool = False  # --strides
    channels: int | None = None  # of the new model's images, if --channels changed them
