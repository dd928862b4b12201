"""How much of what the original finds a lossy model finds too. It is 1 for the same model, and never a verdict."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from yolosurgery.backends import ultralytics_tools as tools
from yolosurgery.backends.runner import Runner
from yolosurgery.data.images import InputFormat, Picture, load_picture
from yolosurgery.parity.detections import NMS_IOU, Sample, Samples, pair_predictions
from yolosurgery.parity.differences import CONFIDENT
from yolosurgery.parity.pair import Kept, pair_up
from yolosurgery.parity.prediction import Prediction
from yolosurgery.results import Agreement, ImageResult

_FAINTEST = 0.1  # well under what users show, so that a score crossing it moves the figure little
_LEAST_OVERLAP = 0.5
_MOST_CANDIDATES = 1000  # a ruined model can be sure of every one


def tamed(prediction: Prediction) -> Prediction:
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


def _shared_score(a: Prediction, b: Prediction, width: int) -> tuple[float, float]:
    """For one image: the score that both give to the same things, and the mean of their whole scores."""
    assert a.classes is not None and b.classes is not None
    if a.boxes is None or b.boxes is None:
        return float(a.classes.minimum(b.classes).sum()) if a.classes.argmax() == b.classes.argmax() else 0.0, 1.0
    (first, first_rows), (second, second_rows) = (
        tools.suppress(boxes[0], scores[0], _FAINTEST, NMS_IOU, every_label=False)
        for boxes, scores in ((a.boxes, a.classes), (b.boxes, b.classes))
    )
    overlaps = tools.box_iou(first[:, :4], second[:, :4]) * (first[:, 5:] == second[:, 5])
    credits = overlaps * (overlaps >= _LEAST_OVERLAP) * first[:, 4:5].minimum(second[:, 4])
    shared = 0.0
    while credits.numel() and (credit := float(credits.max())) > 0:
        one, other = divmod(int(credits.argmax()), len(second))
        credits[one], credits[:, other] = 0, 0
        if "mask prototypes" in a.others:
            ours = _masks(a, first_rows[one : one + 1], first[one : one + 1, :4], width)
            theirs = _masks(b, second_rows[other : other + 1], second[other : other + 1, :4], width)
            credit *= float(((ours & theirs).sum() + 1) / ((ours | theirs).sum() + 1))
        shared += credit
    return shared, float(first[:, 4].sum() + second[:, 4].sum()) / 2


def agreement(
    a: Runner, b: Runner, pictures: Iterable[tuple[Path, Picture]], kept: tuple[Kept, Kept]
) -> tuple[Agreement, Samples]:
    """Each of a classifier's answers counts alike, however rare, or always giving the usual one would score well."""
    pair, samples = None, Samples()
    sums: dict[int | None, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for path, picture in pictures:
        outputs = a.run(picture.tensor), b.run(picture.tensor)
        pair = pair or pair_up(a, b, picture.tensor, outputs, kept)
        first, second = (tamed(s.read(o, picture.tensor)) for s, o in zip((pair.a, pair.b), outputs, strict=True))
        shared, whole = _shared_score(first, second, picture.rgb.shape[2])
        pairing = pair_predictions(first, second, margin=0)
        assert pairing
        sums[pairing.boxes[0][0].label if first.boxes is None else None] += shared, whole
        samples.add(Sample(ImageResult(str(path), pairing.counts, whole - shared), picture, pairing))
    assert pair and samples.counts
    samples.names = pair.a.names, pair.b.names
    score = fmean(shared / whole if whole else 0.0 for shared, whole in sums.values())
    return Agreement(score, samples.counts), samples


def classes_found(model: Runner, paths: Iterable[Path], form: InputFormat, kept: Kept) -> Iterator[set[int]]:
    """In each image."""
    side = None
    for images in (load_picture(path, form).tensor for path in paths):
        output = model.run(images)
        side = side or pair_up(model, model, images, (output, output), (kept, kept)).a
        scores = tamed(side.read(output, images)).classes
        assert scores is not None
        best, classes = scores[0].max(-1)
        yield set(classes[best > CONFIDENT].tolist())
