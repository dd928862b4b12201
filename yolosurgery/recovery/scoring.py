"""Scoring a candidate against the baseline on some photos: by their labels, or by an estimate if they have none."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from yolosurgery.backends.image_size import deployed_format, size_step
from yolosurgery.backends.runner import Runner
from yolosurgery.data.dataset import Dataset
from yolosurgery.data.images import LETTERBOX_GRAY, InputFormat, Size, preprocess_pixels, shrink_pixels
from yolosurgery.data.reader import ImageReader
from yolosurgery.errors import InputError, RequestError, format_count
from yolosurgery.flags import flag
from yolosurgery.parity.decoding.pairing import Predictor
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.decoding.single_model import find_predictor
from yolosurgery.parity.evidence import AccuracyEvidence
from yolosurgery.parity.judge import judge_accuracy
from yolosurgery.parity.metrics.accuracy import MapEvaluator, MapMeter, compare_map, summarise_class
from yolosurgery.parity.metrics.estimated_map import SHIFT, ClassScores, PseudoLabels, find_detections
from yolosurgery.report.findings import require_decided
from yolosurgery.results import Accuracy, ClassAccuracy, SkippedImage

_MIN_OBJECTS = 4  # that the original finds
_MIN_OBJECTS_PER_PHOTO = 0.1
_KEPT_SCALE = 1.5  # a photo is kept in memory at up to this many times the scale of the largest input

Tick = Callable[..., None]  # called for each photo, to show progress or to stop


class Photo(NamedTuple):
    """A decoded photo, with its labels if it is a data set's."""

    pixels: np.ndarray
    labels: Tensor | None


def load_photos(
    paths: Sequence[Path], dataset: Dataset | None, largest: InputFormat, tick: Tick
) -> tuple[list[Photo], list[SkippedImage]]:
    """Decode some photos, with their labels if they are of `dataset`. Also return those that cannot be used."""
    if dataset:
        reader = ImageReader(dataset=replace(dataset, images=list(paths)), progress=tick)
    else:
        reader = ImageReader(paths, progress=tick)
    photos = [
        Photo(shrink_pixels(image.file.pixels, _KEPT_SCALE * largest.scale_of(image.file.pixels)), image.labels)
        for image in reader
    ]
    return photos, reader.skipped


class Scorer:
    """Scores candidates on one part of the photos. Call `start` first."""

    def __init__(
        self, photos: Sequence[Photo], original: Runner, trained: Size, max_drop: float | None, tick: Tick
    ) -> None:
        self.photos = photos
        self._original = original
        self._trained = trained
        self._max_drop = math.inf if max_drop is None else max_drop
        self._tick = tick
        self._is_gray = False  # whether even a colour model is given gray images
        class_numbers = map(str, range(original.metadata.classes or 0))
        self._names = original.metadata.names or list(class_numbers)

    def start(self, baseline: Runner) -> Accuracy:
        """Score the baseline, and return its comparison with itself. Raises if the photos could show no loss."""
        raise NotImplementedError

    def compare(self, candidate: Runner, size: Size) -> Accuracy:
        """Return the accuracy of the baseline, and that of a candidate at its size."""
        raise NotImplementedError

    def compare_resized(self, original: Runner, size: Size) -> Accuracy:
        """Compare the baseline with the original, or its unquantised export, at another size.

        The result is that of `compare`. But an estimate needs the original's scores at each size, and so reuses these.
        """
        return self.compare(original, size)

    def gain_from_confidence(self, size: Size) -> float:
        """Return how much an estimate at this size was lowered because the original is more confident there."""
        return 0

    def _input_format(self, model: Runner, size: Size) -> InputFormat:
        input_format = deployed_format([model.metadata], size)
        return replace(input_format, is_gray=True) if self._is_gray else input_format

    def _predictor(self, model: Runner, size: Size) -> Predictor:
        image = preprocess_pixels(self.photos[0].pixels, self._input_format(model, size))
        return find_predictor(model, None, image.tensor)

    def _predict(self, model: Runner, size: Size, is_shifted: bool = False) -> Iterator[tuple[Prediction, Tensor]]:
        """Yield the prediction for each photo, with the box that the photo fills in the model's input."""
        predictor = self._predictor(model, size)
        input_format = self._input_format(model, size)
        for photo in self.photos:
            self._tick()
            image = preprocess_pixels(photo.pixels, input_format)
            if is_shifted:
                padding = (SHIFT, size_step([model.metadata]) - SHIFT) * 2
                shifted = functional.pad(image.tensor, padding, value=LETTERBOX_GRAY / 255)
                yield predictor(shifted), image.content_box + SHIFT
            else:
                yield predictor(image.tensor), image.content_box

    def _accuracy(self, overall: ClassAccuracy, classes: list[ClassAccuracy], size: Size) -> Accuracy:
        return Accuracy(overall, classes, self._max_drop, image_size_a=list(self._trained), image_size_b=list(size))


class LabelScorer(Scorer):
    """Measures real mAP."""

    def __init__(
        self,
        photos: Sequence[Photo],
        original: Runner,
        trained: Size,
        max_drop: float | None,
        tick: Tick,
        dataset: Dataset,
    ) -> None:
        super().__init__(photos, original, trained, max_drop, tick)
        self._dataset = dataset

    def _evaluate(self, model: Runner, size: Size) -> MapEvaluator:
        meter = MapMeter(self._dataset.map_classes_to_model(self._names))
        for photo, (prediction, content_box) in zip(self.photos, self._predict(model, size), strict=True):
            assert photo.labels is not None
            meter.add(prediction, photo.labels, content_box)
        return MapEvaluator(self._predictor(model, size), self._input_format(model, size), meter)

    def start(self, baseline: Runner) -> Accuracy:
        self._baseline = self._evaluate(baseline, self._trained)
        accuracy = compare_map(self._baseline, self._baseline, self._names, self._dataset, self._max_drop)
        evidence = AccuracyEvidence(accuracy, len(self.photos), skipped=0, reference="the original")
        require_decided(judge_accuracy(evidence), opening="No candidate could be judged.")
        return accuracy

    def compare(self, candidate: Runner, size: Size) -> Accuracy:
        return compare_map(self._baseline, self._evaluate(candidate, size), self._names, self._dataset, self._max_drop)


class PseudoLabelScorer(Scorer):
    """Estimates a detector's mAP, as `parity.metrics.estimated_map` describes."""

    def _detect(self, model: Runner, size: Size, is_shifted: bool = False) -> list[Tensor]:
        return [find_detections(*result) for result in self._predict(model, size, is_shifted)]

    def _score(self, model: Runner, size: Size) -> ClassScores:
        return self._labels.score(self._detect(model, size))

    def _score_original(self, original: Runner, size: Size) -> ClassScores:
        """Return the original's scores at a size. They are measured once, with whichever runner of it comes first."""
        if size not in self._original_scores:
            self._original_scores[size] = self._score(original, size)
        return self._original_scores[size]

    def _estimate(self, resized: ClassScores, candidate: ClassScores, size: Size) -> Accuracy:
        baseline = self._original_scores[self._trained]
        return self._accuracy(*self._labels.compare(baseline, resized, candidate), size)

    def start(self, baseline: Runner) -> Accuracy:
        self._labels = PseudoLabels(self._detect(self._original, self._trained, is_shifted=True), self._names)
        objects = int(self._labels.confident_objects.sum())
        if objects < max(_MIN_OBJECTS, _MIN_OBJECTS_PER_PHOTO * len(self.photos)):
            raise InputError(
                f"The model finds {format_count(objects, 'object')} in {len(self.photos)} of the photos, so they "
                f"cannot show what a faster one loses. Give {flag('--images')} photos of what it was trained on."
            )
        self._is_gray = baseline.metadata.is_gray  # at other sizes, the original stands in for the baseline
        self._original_scores: dict[Size, ClassScores] = {}
        return self.compare_resized(baseline, self._trained)

    def compare_resized(self, original: Runner, size: Size) -> Accuracy:
        resized = self._score_original(original, size)
        return self._estimate(resized, resized, size)

    def compare(self, candidate: Runner, size: Size) -> Accuracy:
        return self._estimate(self._score_original(self._original, size), self._score(candidate, size), size)

    def gain_from_confidence(self, size: Size) -> float:
        baseline = self._original_scores[self._trained]
        return self._labels.gain_from_confidence(baseline, self._score_original(self._original, size))


class ClassifierScorer(Scorer):
    """Estimates a classifier's top-1 accuracy, as the mean probability that the baseline gives to its answers."""

    def _probabilities(self, model: Runner, size: Size) -> np.ndarray:
        rows = [prediction.classes for prediction, _ in self._predict(model, size) if prediction.classes is not None]
        return torch.cat(rows).numpy()

    def _estimate(self, probabilities: np.ndarray, size: Size) -> Accuracy:
        expected = self._baseline.argmax(1)
        before = self._baseline.max(1, keepdims=True)
        after = np.take_along_axis(self._baseline, probabilities.argmax(1)[:, None], 1)
        classes = [
            summarise_class(self._names[index], count, before[expected == index], after[expected == index])
            for index, count in enumerate(np.bincount(expected).tolist())
            if count
        ]
        return self._accuracy(summarise_class("all", len(expected), before, after), classes, size)

    def start(self, baseline: Runner) -> Accuracy:
        self._baseline = self._probabilities(baseline, self._trained)
        if len(set(self._baseline.argmax(1))) == 1:
            raise InputError(
                f"The model gives one answer for all of {len(self.photos)} photos, so they cannot show what a faster "
                f"one loses. Give {flag('--images')} photos of all its classes."
            )
        return self._estimate(self._baseline, self._trained)

    def compare(self, candidate: Runner, size: Size) -> Accuracy:
        return self._estimate(self._probabilities(candidate, size), size)


def make_scorer(
    photos: Sequence[Photo],
    original: Runner,
    trained: Size,
    max_drop: float | None,
    tick: Tick,
    dataset: Dataset | None,
) -> Scorer:
    """Return the scorer for this model, with or without labels."""
    is_classifier = original.metadata.task == "classify"
    if dataset and is_classifier:
        raise RequestError(
            f"{flag('--data')} measures box mAP, which does not apply to a classifier. Use {flag('--images')}."
        )
    if dataset:
        return LabelScorer(photos, original, trained, max_drop, tick, dataset)
    return (ClassifierScorer if is_classifier else PseudoLabelScorer)(photos, original, trained, max_drop, tick)
