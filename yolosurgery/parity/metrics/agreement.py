"""Agreement: how much of what the original detects a lossy model detects too, measured without labels.

Detections of one class are paired by IoU. Each pair earns its lower score times its IoU, and the sum is divided by the
mean of the two models' summed scores. It is 1 only for the same model. It ranks weights, and is never a verdict.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from yolosurgery.backends import ultralytics_tools as tools
from yolosurgery.backends.runner import Runner
from yolosurgery.data.images import PreprocessedImage
from yolosurgery.graph.interface import ClassSelection
from yolosurgery.parity.decoding.pairing import Predictor, match_outputs
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.metrics.detections import NMS_IOU, ComparedImage, DetectionSummary, pair_predictions
from yolosurgery.parity.metrics.errors import CONFIDENT
from yolosurgery.results import Agreement, ImageResult

Images = Iterable[tuple[Path, PreprocessedImage]]

_MIN_SCORE = 0.1  # well under what users show, so that a score that crosses it moves the agreement little
_MIN_IOU = 0.5
_MAX_CANDIDATES = 1000  # a ruined model can be confident of every one, and NMS would then be slow


def _top_candidates(prediction: Prediction) -> Prediction:
    """Zero the scores of all but one image's best candidates, and of any with NaN."""
    assert prediction.confidences is not None
    scores = prediction.confidences.nan_to_num(0)
    if prediction.boxes is None:
        return Prediction(classes=scores)
    scores = scores * prediction.boxes.isfinite().all(2, keepdim=True)
    threshold = scores[0].amax(1).topk(min(_MAX_CANDIDATES, scores.shape[1])).values[-1]
    is_top = scores.amax(2, keepdim=True) >= threshold
    return replace(prediction, classes=scores * is_top, objectness=None)


def predict_each(
    model: Runner, images: Images, classes: ClassSelection
) -> Iterator[tuple[Path, PreprocessedImage, Prediction]]:
    """Yield each image with the model's top candidates for it, of the selected classes."""
    predictor: Predictor | None = None
    for path, image in images:
        output = model.run(image.tensor)
        if predictor is None:
            predictor = match_outputs(model, model, image.tensor, (output, output), (classes, classes)).a
        yield path, image, _top_candidates(predictor.decode(output, image.tensor))


def _instance_masks(prediction: Prediction, rows: Tensor, corners: Tensor, image_width: int) -> Tensor:
    """Return boolean masks of (detections, pixels), cropped to their boxes as YOLOv5 crops them."""
    prototypes = prediction.auxiliary["mask prototypes"][0]
    _, height, width = prototypes.shape
    left, top, right, bottom = (corners * width / image_width).T[..., None, None]
    y = torch.arange(height)[:, None]
    x = torch.arange(width)
    is_in_box = (x >= left) & (x < right) & (y >= top) & (y < bottom)
    logits = prediction.auxiliary["mask coefficients"][0, rows] @ prototypes.flatten(1)
    return (logits > 0) & is_in_box.flatten(1)


class _Result(NamedTuple):
    """What one model gives for one image."""

    table: Tensor  # (detections, 6) of corners, score and class; or a classifier's probabilities
    masks: Tensor | None = None

    @property
    def is_classification(self) -> bool:
        return self.table.ndim == 1


def _postprocess(prediction: Prediction, image: PreprocessedImage) -> _Result:
    assert prediction.classes is not None
    if prediction.boxes is None:
        return _Result(prediction.classes[0])
    table, rows = prediction.run_nms(_MIN_SCORE, NMS_IOU, multi_label=False)
    if "mask prototypes" not in prediction.auxiliary:
        return _Result(table)
    return _Result(table, _instance_masks(prediction, rows, table[:, :4], image.rgb.shape[2]))


class _ImageAgreement(NamedTuple):
    """One image's part in the agreement."""

    shared: float  # the score that both models give to the same objects
    total: float  # the mean of the two models' summed scores
    group: int = 0  # for a classifier, the original's answer


def _compare(a: _Result, b: _Result) -> _ImageAgreement:
    if a.is_classification:
        answer = int(a.table.argmax())
        shared = float(a.table.minimum(b.table).sum()) if answer == b.table.argmax() else 0.0
        return _ImageAgreement(shared, 1.0, answer)

    overlaps = tools.box_iou(a.table[:, :4], b.table[:, :4]) * (a.table[:, 5:] == b.table[:, 5])
    credits = overlaps * (overlaps >= _MIN_IOU) * a.table[:, 4:5].minimum(b.table[:, 4])
    shared = 0.0
    while credits.numel() and credits.max() > 0:  # greedily, the best pair first
        i, j = divmod(int(credits.argmax()), len(b.table))
        credit = float(credits[i, j])
        credits[i] = 0
        credits[:, j] = 0
        if a.masks is not None and b.masks is not None:
            intersection = (a.masks[i] & b.masks[j]).sum()
            union = (a.masks[i] | b.masks[j]).sum()
            credit *= float((intersection + 1) / (union + 1))
        shared += credit
    return _ImageAgreement(shared, float(a.table[:, 4].sum() + b.table[:, 4].sum()) / 2)


def _overall(images: Iterable[_ImageAgreement]) -> float:
    """Average over the groups, so that a classifier cannot score well by always giving the commonest answer."""
    shared: dict[int, float] = defaultdict(float)
    total: dict[int, float] = defaultdict(float)
    for image in images:
        shared[image.group] += image.shared
        total[image.group] += image.total
    return fmean(shared[group] / total[group] if total[group] else 0.0 for group in total)


class AgreementMetric:
    """Holds the original's detections on some images, and scores other models against them."""

    def __init__(self, original: Runner, images: Images, classes: ClassSelection) -> None:
        """Run the original once. `images` is iterated again for every score."""
        self.original = original  # replace it to run the same model on another device
        self._images = images
        self._classes = classes
        self._expected = list(self._results(original, classes))

    @property
    def has_detections(self) -> bool:
        """Whether the original finds anything. If it does not, the score means nothing."""
        return any(len(result.table) for result in self._expected)

    def _results(self, model: Runner, classes: ClassSelection) -> Iterator[_Result]:
        for _, image, prediction in predict_each(model, self._images, classes):
            yield _postprocess(prediction, image)

    def score(self, model: Runner, classes: ClassSelection) -> float:
        """Return the model's agreement, from 0 to 1. `classes` selects those of its classes that the original has."""
        return _overall(map(_compare, self._expected, self._results(model, classes)))

    def score_in_detail(self, model: Runner, classes: ClassSelection) -> tuple[Agreement, DetectionSummary]:
        """Return the agreement with the counts of paired detections, and the worst images.

        The original runs again, because pairing needs its candidates before NMS, which are too large to keep.
        """
        summary = DetectionSummary([selected_names(self.original, self._classes), selected_names(model, classes)])
        originals = predict_each(self.original, self._images, self._classes)
        others = predict_each(model, self._images, classes)
        agreements = []
        for expected, (path, image, a), (_, _, b) in zip(self._expected, originals, others, strict=True):
            agreement = _compare(expected, _postprocess(b, image))
            agreements.append(agreement)
            pairing = pair_predictions(a, b, margin=0)
            assert pairing
            result = ImageResult(str(path), pairing.counts, agreement.total - agreement.shared)
            summary.add(ComparedImage(result, image, pairing))
        assert summary.counts
        return Agreement(_overall(agreements), summary.counts), summary


def selected_names(model: Runner, classes: ClassSelection) -> list[str]:
    """Return the names of a model's selected classes."""
    names = model.metadata.names or []
    return [names[index] for index in classes] if classes else names


def pseudo_labels(model: Runner, images: Images, classes: ClassSelection) -> Iterator[tuple[Path, Tensor]]:
    """Yield each image's confident detections as labels: the class, then corners in normalised coordinates.

    A classifier's answer has no corners.
    """
    for path, image, prediction in predict_each(model, images, classes):
        assert prediction.classes is not None
        if prediction.boxes is None:
            scores, answers = prediction.classes.max(1)
            yield path, answers[scores > CONFIDENT, None].float()
            continue
        table, _ = prediction.run_nms(CONFIDENT, NMS_IOU, multi_label=False)
        origin = image.content_box[:2].repeat(2)
        end = image.content_box[2:].repeat(2)
        corners = ((table[:, :4] - origin) / (end - origin)).clamp(0, 1)
        yield path, torch.cat([table[:, 5:], corners], 1)
