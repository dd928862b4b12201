"""How much of what the original finds a lossy model finds too. It is 1 for the same model, and never a verdict."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends import ultralytics_tools as tools
from yolosurgery.backends.runner import Runner
from yolosurgery.data.images import PreprocessedImage
from yolosurgery.graph.interface import ClassSelection
from yolosurgery.parity.decoding.pairing import match_outputs
from yolosurgery.parity.decoding.prediction import Prediction
from yolosurgery.parity.metrics.detections import NMS_IOU, Sample, Samples, pair_predictions
from yolosurgery.parity.metrics.errors import CONFIDENT
from yolosurgery.results import Agreement, ImageResult

_FAINTEST = 0.1  # well under what users show, so that a score crossing it moves the figure little
_LEAST_OVERLAP = 0.5
_MOST_CANDIDATES = 1000  # a ruined model can be sure of every one


def _tamed(prediction: Prediction) -> Prediction:
    """One image's best candidates, with no NaN."""
    scores, boxes = prediction.confidences, prediction.boxes
    assert scores is not None
    if boxes is None:
        return Prediction(classes=scores.nan_to_num(0))
    scores = scores.nan_to_num(0) * boxes.isfinite().all(2, keepdim=True)
    best = scores[0].amax(1).topk(min(_MOST_CANDIDATES, scores.shape[1])).values[-1]
    return Prediction(boxes, scores * (scores.amax(2, keepdim=True) >= best), others=prediction.others)


def _masks(prediction: Prediction, rows: Tensor, corners: Tensor, width: int) -> Tensor:
    """(detections, pixels), cut to their boxes as YOLOv5 cuts them."""
    prototypes = prediction.others["mask prototypes"][0]
    left, top, right, bottom = (corners * prototypes.shape[2] / width).T[..., None, None]
    y, x = torch.arange(prototypes.shape[1])[:, None], torch.arange(prototypes.shape[2])
    is_inside = (x >= left) & (x < right) & (y >= top) & (y < bottom)
    return (prediction.others["mask coefficients"][0, rows] @ prototypes.flatten(1) > 0) & is_inside.flatten(1)


class _Found(NamedTuple):
    """In one image."""

    rows: Tensor  # each detection's corners, score and class; or a classifier's probabilities
    masks: Tensor | None = None

    @classmethod
    def of(cls, prediction: Prediction, width: int) -> "_Found":
        assert prediction.classes is not None
        if prediction.boxes is None:
            return cls(prediction.classes[0])
        found, rows = prediction.detections(_FAINTEST, NMS_IOU, every_label=False)
        has_masks = "mask prototypes" in prediction.others
        return cls(found, _masks(prediction, rows, found[:, :4], width) if has_masks else None)


def _shared_score(a: _Found, b: _Found) -> tuple[float, float]:
    """The score that both give to the same things, and the mean of their whole scores."""
    first, second = a.rows, b.rows
    if first.ndim == 1:
        return float(first.minimum(second).sum()) if first.argmax() == second.argmax() else 0.0, 1.0
    overlaps = tools.box_iou(first[:, :4], second[:, :4]) * (first[:, 5:] == second[:, 5])
    credits = overlaps * (overlaps >= _LEAST_OVERLAP) * first[:, 4:5].minimum(second[:, 4])
    shared = 0.0
    while credits.numel() and (credit := float(credits.max())) > 0:
        one, other = divmod(int(credits.argmax()), len(second))
        credits[one], credits[:, other] = 0, 0
        if a.masks is not None and b.masks is not None:
            ours, theirs = a.masks[one], b.masks[other]
            credit *= float(((ours & theirs).sum() + 1) / ((ours | theirs).sum() + 1))
        shared += credit
    return shared, float(first[:, 4].sum() + second[:, 4].sum()) / 2


def _score(pairs: Iterable[tuple[_Found, _Found]]) -> float:
    """Each of a classifier's answers counts alike, however rare, or always giving the usual one would score well."""
    sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for a, b in pairs:
        sums[int(a.rows.argmax()) if a.rows.ndim == 1 else 0] += _shared_score(a, b)
    return fmean(shared / whole if whole else 0.0 for shared, whole in sums.values())


def predictions(
    model: Runner, photos: Iterable[tuple[Path, PreprocessedImage]], kept: ClassSelection
) -> Iterator[tuple[Path, PreprocessedImage, Prediction]]:
    """Yield each photo with the model's best candidates for it."""
    side = None
    for path, picture in photos:
        output = model.run(picture.tensor)
        side = side or match_outputs(model, model, picture.tensor, (output, output), (kept, kept)).a
        yield path, picture, _tamed(side.read(output, picture.tensor))


class AgreementMetric:
    """What the original finds in some photos, for other models to be held against."""

    def __init__(
        self, original: Runner, photos: Iterable[tuple[Path, PreprocessedImage]], kept: ClassSelection
    ) -> None:
        """`photos` is gone through many times."""
        self._original, self._photos, self._kept = original, photos, kept
        self._found = list(self._found_by(original, kept))

    @property
    def has_findings(self) -> bool:
        return any(len(found.rows) for found in self._found)

    def _predictions(self, model: Runner, kept: ClassSelection) -> Iterator[Prediction]:
        return (prediction for _, _, prediction in predictions(model, self._photos, kept))

    def _found_by(self, model: Runner, kept: ClassSelection) -> Iterator[_Found]:
        each = zip(self._predictions(model, kept), self._photos, strict=True)
        return (_Found.of(prediction, picture.rgb.shape[2]) for prediction, (_, picture) in each)

    def use_original(self, original: Runner) -> None:
        """Run the same model in another way from now on, such as on another device."""
        self._original = original

    def score(self, model: Runner, kept: ClassSelection) -> float:
        return _score(zip(self._found, self._found_by(model, kept), strict=True))

    def agreement(self, model: Runner, kept: ClassSelection) -> tuple[Agreement, Samples]:
        samples, sides, pairs = Samples(), ((self._original, self._kept), (model, kept)), []
        each = zip(self._photos, self._found, *(self._predictions(*side) for side in sides), strict=True)
        for (path, picture), expected, a, b in each:
            pairs.append((expected, _Found.of(b, picture.rgb.shape[2])))
            shared, whole = _shared_score(*pairs[-1])
            pairing = pair_predictions(a, b, margin=0)
            assert pairing
            samples.add(Sample(ImageResult(str(path), pairing.counts, whole - shared), picture, pairing))
        assert samples.counts
        samples.names = [kept_names(*side) for side in sides]
        return Agreement(_score(pairs), samples.counts), samples


def kept_names(model: Runner, kept: ClassSelection) -> list[str]:
    names = model.metadata.names or []
    return [names[index] for index in kept] if kept else names


def pseudo_labels(
    model: Runner, photos: Iterable[tuple[Path, PreprocessedImage]], kept: ClassSelection
) -> Iterator[tuple[Path, Tensor]]:
    """Yield each photo's confident detections as labels: the class, then corners as shares of the image.

    A classifier's answer has no corners.
    """
    for path, picture, prediction in predictions(model, photos, kept):
        assert prediction.classes is not None
        if prediction.boxes is None:
            best, answers = prediction.classes.max(1)
            yield path, answers[best > CONFIDENT, None].float()
            continue
        found, _ = prediction.detections(CONFIDENT, NMS_IOU, every_label=False)
        origin, end = picture.content[:2].repeat(2), picture.content[2:].repeat(2)
        corners = ((found[:, :4] - origin) / (end - origin)).clamp(0, 1)
        yield path, torch.cat([found[:, 5:], corners], 1)
