"""Measuring two runners against each other on real images: their outputs, their detections and their mAP."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from yolosurgery.backends.image_size import common_input_format, deployed_format, trained_size
from yolosurgery.backends.runner import Output, Runner, in_dtype
from yolosurgery.data import probes
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import InputFormat, PreprocessedImage, Size
from yolosurgery.data.reader import ImageReader, LabelledImage
from yolosurgery.errors import RequestError
from yolosurgery.flags import flag
from yolosurgery.graph.interface import ClassSelection
from yolosurgery.options import Progress
from yolosurgery.parity.decoding.pairing import ModelPair, match_outputs
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.evidence import VerificationEvidence
from yolosurgery.parity.metrics.accuracy import MapEvaluator, MapMeter, compare_map
from yolosurgery.parity.metrics.detections import ComparedImage
from yolosurgery.parity.nms_evidence import NmsEvidence, VerifiedBefore, check_nms_is_comparable
from yolosurgery.parity.tolerances import ToleranceProfile, UserTolerances, choose_profile, comparison_precision
from yolosurgery.results import DetectionCounts, ImageResult, NmsSettings, Precision

_KEPT_INPUTS = 8  # for the checks that run the models again
# Below fp32, the statistics need this many inputs, and augmented crops make up for too few images.
_MIN_INPUTS = 16
_MIN_CLASSIFIER_INPUTS = 64  # each gives only one row


@dataclass(frozen=True)
class ImageComparison:
    """Two models and the images to compare them on. A is the reference."""

    a: Runner
    b: Runner
    images: Sequence[Path] = ()
    dataset: Dataset | None = None  # its images are compared too, and also give the mAP
    imgsz: Size | None = None
    user_tolerances: UserTolerances = UserTolerances()
    classes: tuple[ClassSelection, ClassSelection] | None = None  # of A and of B; by default they pair by name
    limits_drop_from_trained_size: bool = False  # --max-map-drop also applies against A at its trained size
    progress: Progress | None = None
    nms: Mapping[str, Any] = field(default_factory=dict)  # the fields of NmsSettings that the user gave, for B's NMS
    verified_before: VerifiedBefore = "nothing"  # of a B that ends in NMS

    @cached_property
    def input_format(self) -> InputFormat:
        """The preprocessing that both models get."""
        return common_input_format([self.a.metadata, self.b.metadata], self.imgsz)

    @cached_property
    def trained_format(self) -> InputFormat | None:
        """A's preprocessing at its trained size, if it can run at that and the comparison is at another."""
        size = trained_size([self.a.metadata, self.b.metadata])
        if size in (None, self.input_format.size) or any(self.a.metadata.fixed_size):
            return None
        return deployed_format([self.a.metadata], size)

    @cached_property
    def scored_dataset(self) -> Dataset | None:
        """The data set as A is scored on it. For a model of one class, every label may count as that class."""
        return self.dataset and self.dataset.adapt_to_model(self.a.metadata.names or [], self.a.metadata.classes)

    def scored_names(self, pair: ModelPair) -> list[str]:
        """Return the names of the classes that the mAP is for."""
        assert self.scored_dataset
        return pair.a.class_names or pair.b.class_names or self.scored_dataset.names

    def measure(self, dtype: torch.dtype = torch.float32, precision: Precision | None = None) -> VerificationEvidence:
        """Run both models on every image, and return the evidence.

        Torch models run in `dtype`. `precision` chooses the tolerances, in place of the models' own precision.
        """
        evidence = _Measurement(self, dtype, precision).run()
        if self.dataset and isinstance(evidence, NmsEvidence) and not evidence.accuracy:
            # A's mAP needs B's settings, which only that first pass has shown.
            scored = _Measurement(self, dtype, precision, evidence.settings).run()
            evidence.accuracy = scored.accuracy
            evidence.accuracy_at_trained_size = scored.accuracy_at_trained_size
        return evidence


class _Measurement:
    """One pass of an ImageComparison."""

    def __init__(
        self,
        comparison: ImageComparison,
        dtype: torch.dtype,
        precision: Precision | None,
        inferred_nms: NmsSettings | None = None,
    ) -> None:
        self._comparison = comparison
        self._inferred_nms = inferred_nms
        self._dtype = dtype
        self._precision = precision
        self._a = in_dtype(comparison.a, dtype)
        self._b = in_dtype(comparison.b, dtype)
        self._deployed_format = replace(comparison.input_format, stride=None)
        self._min_inputs = _MIN_CLASSIFIER_INPUTS if comparison.input_format.is_centre_cropped else _MIN_INPUTS
        self._crop_sources: list[PreprocessedImage] = []
        self._evaluators: list[MapEvaluator] = []  # of A and of B; then of A at its trained size, if that is another

    def run(self) -> VerificationEvidence:
        comparison = self._comparison
        reader = ImageReader(comparison.images, comparison.scored_dataset, comparison.progress)
        evidence = None
        for source in reader:
            is_labelled = source.labels is not None
            image = source.file.preprocess(self._deployed_format if is_labelled else comparison.input_format)
            if not is_labelled and (image.unpadded == image.unpadded[:, :1, :1]).all():
                reader.skip(source.file.path, "it is all one colour, so it shows little of a model")
                continue
            self._b.select_image(source.file.path, image.tensor)
            output_b = self._b.run(image.tensor)  # first, since a runtime needs more memory while it runs than A does
            outputs = [self._a.run(image.tensor), output_b]
            evidence = evidence or self._start(image, outputs)
            outputs = evidence.pair.drop_unread_arrays(outputs)
            self._compare_image(evidence, source, image, outputs)

        assert evidence, "the reader raises if it skipped every image"
        evidence.images = reader.used
        evidence.skipped = reader.skipped
        evidence.inputs = [compared.image.tensor for compared in evidence.detections.worst]
        self._add_crops(evidence)
        if self._evaluators:
            self._add_accuracy(evidence)
        return evidence

    def _start(self, image: PreprocessedImage, outputs: Sequence[Output]) -> VerificationEvidence:
        """Find both models' output layouts and precision from the first image, and return the empty evidence."""
        comparison = self._comparison
        pair = match_outputs(self._a, self._b, image.tensor, outputs, comparison.classes)
        check_nms_is_comparable(pair, comparison.nms)
        pair = pair.with_precision_of_b(outputs[1])
        self._b = pair.b.runner
        profile = choose_profile(
            self._precision or comparison_precision(self._a, self._b),
            max(comparison.input_format.size),
            comparison.user_tolerances,
            has_normalised_boxes=pair.a.layout.is_normalised or pair.b.layout.is_normalised,
        )
        if pair.b.layout.is_after_nms:
            return self._start_with_nms(profile, pair)
        if comparison.scored_dataset:
            self._evaluators = self._make_evaluators(pair, comparison.scored_dataset)
        return VerificationEvidence(profile, pair, dtype=self._dtype)

    def _start_with_nms(self, profile: ToleranceProfile, pair: ModelPair) -> NmsEvidence:
        """Return the empty evidence on a B that ends in NMS. A is scored after the same NMS, once that is known."""
        comparison = self._comparison
        recorded = self._b.metadata.recorded_nms
        stated = {**recorded, **comparison.nms}
        settings = (
            replace(NmsSettings(max_det=None), **stated) if recorded.keys() >= {"conf", "iou"} else self._inferred_nms
        )
        if settings and comparison.scored_dataset:
            with_nms = replace(pair, a=replace(pair.a, nms=settings))
            self._evaluators = self._make_evaluators(with_nms, comparison.scored_dataset)
        return NmsEvidence(profile, pair, dtype=self._dtype, stated=stated, verified_before=comparison.verified_before)

    def _make_evaluators(self, pair: ModelPair, dataset: Dataset) -> list[MapEvaluator]:
        """Score each model as it is deployed: with all of its anchors, and in colour if it takes colour."""
        if not {pair.a.layout.task, pair.b.layout.task} <= {"detect", "segment"}:
            raise RequestError(
                f"{flag('--data')} measures box mAP, which needs two detectors whose outputs we know. Use "
                f"{flag('--images')}."
            )
        label_classes = dataset.map_classes_to_model(self._comparison.scored_names(pair))
        evaluators = []
        for model in (pair.a, pair.b):
            is_gray = self._deployed_format.is_gray and not model.runner.metadata.sees_colour
            input_format = replace(self._deployed_format, is_gray=is_gray)
            evaluators.append(MapEvaluator(replace(model, kept_anchors=None), input_format, MapMeter(label_classes)))
        if trained_format := self._comparison.trained_format:
            evaluators.append(MapEvaluator(evaluators[0].model, trained_format, MapMeter(label_classes)))
        return evaluators

    def _compare_image(
        self, evidence: VerificationEvidence, source: LabelledImage, image: PreprocessedImage, outputs: Sequence[Output]
    ) -> None:
        path = source.file.path
        a, b, score_error = evidence.add(image.tensor, *outputs)
        pairing = evidence.pair_detections(a, b)
        counts = pairing.counts if pairing else DetectionCounts()
        evidence.detections.add(ComparedImage(ImageResult(str(path), counts, score_error), image, pairing))
        has_candidates = not b.is_after_nms
        if evidence.profile.precision == "int8" and has_candidates:
            evidence.outliers.add(path.name, a, b, detections_changed=counts.changed > 0)
        takes_crops = evidence.profile.precision != "fp32" and has_candidates and not self._b.is_recording
        if takes_crops and len(self._crop_sources) < self._min_inputs:
            self._crop_sources.append(image)
        if source.labels is not None:
            self._score_image(evidence.pair, source, image, outputs, (a, b))

    def _score_image(
        self,
        pair: ModelPair,
        source: LabelledImage,
        image: PreprocessedImage,
        outputs: Sequence[Output],
        compared: Sequence[Prediction],
    ) -> None:
        """Add one image to each mAP, with the outputs that the comparison already has wherever those apply."""
        for index, evaluator in enumerate(self._evaluators):
            if evaluator.input_format != self._deployed_format:
                evaluator.add(source)
            elif pair.a.kept_anchors or evaluator.model.nms:  # what was compared is not what is scored
                evaluator.add(source, evaluator.model.decode(outputs[index], image.tensor))
            else:
                evaluator.add(source, compared[index])

    def _add_crops(self, evidence: VerificationEvidence) -> None:
        """Compare augmented crops until the statistics have enough inputs, and keep some for the checks."""
        if not self._crop_sources:
            return
        evidence.crops = max(self._min_inputs - evidence.images, 0)
        for number, crop in enumerate(
            probes.make_augmented_crops(self._crop_sources, max(evidence.crops, _KEPT_INPUTS))
        ):
            if number < evidence.crops:
                evidence.add(crop, self._a.run(crop), self._b.run(crop))
            if len(evidence.inputs) < _KEPT_INPUTS:
                evidence.inputs.append(crop)

    def _add_accuracy(self, evidence: VerificationEvidence) -> None:
        comparison = self._comparison
        dataset = comparison.scored_dataset
        assert dataset
        names = comparison.scored_names(evidence.pair)
        a, b, *at_trained_size = self._evaluators
        evidence.accuracy = compare_map(a, b, names, dataset, evidence.profile.max_map_drop)
        if at_trained_size:
            limit = comparison.user_tolerances.max_map_drop if comparison.limits_drop_from_trained_size else None
            evidence.accuracy_at_trained_size = compare_map(at_trained_size[0], b, names, dataset, limit)
